"""Big values and erasures, in a mesh with a key ring and a blob store."""

import json

import pytest
from playwright.sync_api import expect

from console.mesh import Mesh, button, go, status_badge
from on_kafka.rig import Rig

pytestmark = pytest.mark.full

BIG = "x" * 1_200_000


@pytest.fixture(scope="module")
def _mesh(brokers, tmp_path_factory):
    with Rig(brokers, folder := tmp_path_factory.mktemp("vault")) as rig:
        rig.cli("keys", "new", ring := str(folder / "ring"))
        rig.env |= {"CALLMESH_KEYS": ring, "CALLMESH_BLOBS": (folder / "blobs").as_uri()}
        yield Mesh(rig, "gateway.vault:service")


def downloaded(page, name):
    with page.expect_download() as download:
        button(page, f"Download the {name}").click()
    return json.loads(download.value.path().read_bytes())


def test_a_big_value_shows_its_size_and_can_be_downloaded(mesh, visit):
    run_id, shown = (
        mesh.call("sign", {"text": BIG, "pin": "4711"}),
        {"text": BIG, "pin": "[secret]"},
    )
    page = visit(f"inbox/{mesh.question_of(run_id)}")
    expect(page.get_by_text("A value of 1.2 MB")).to_be_visible()
    assert downloaded(page, "input") == shown
    button(page, "Approve").click()

    go(page, f"runs/{mesh.wait_for(run_id, 'completed')}")
    assert downloaded(page, "output") == shown
    page.locator("details.call summary").click()
    expect(page.locator("details.call").get_by_text("A value of 1.2 MB")).to_have_count(2)
    assert "callmesh:blob" not in page.content()

    name = mesh.run(run_id)["result"]["output"]["callmesh:blob"]
    (mesh.rig.folder / "blobs" / mesh.rig.namespace / "blobs" / name).unlink()
    button(page, "Download the output").last.click()
    expect(page.get_by_role("alert").last).to_contain_text("is missing")


def test_an_erased_run_loses_its_text_while_it_is_on_the_screen(mesh, visit):
    run_id = mesh.call("case", {"customer": "ann", "verb": "fail", "text": "zebra"})
    page = visit(f"runs/{mesh.wait_for(run_id, 'failed')}")
    expect(button(page, "Retry from the failure")).to_be_visible()
    expect(page.locator("pre").get_by_text("zebra")).to_be_visible()

    mesh.rig.cli("erase", "ann", "--by=dpo", "--reason=asked by letter")
    expect(page.get_by_text("Its events have been erased")).to_be_visible()
    expect(status_badge(page)).to_have_text("cancelled")
    expect(button(page, "Retry from the failure")).to_have_count(0)
    expect(page.get_by_text("zebra")).to_have_count(0)

    go(page, "activity")
    row = page.get_by_role("row").filter(has_text="erase the data of subject")
    expect(row).to_contain_text("asked by letter")
    expect(row.get_by_role("link")).to_have_count(0)
