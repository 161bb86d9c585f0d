"""Reading and correcting dead letters."""

import pytest
from playwright.sync_api import expect

from console.mesh import button, outcome, states_shown, unique
from on_kafka.rig import until

pytestmark = pytest.mark.full


def redrive(page):
    button(page, "Redrive").click()
    button(page, "Redrive 1").click()


def runs_with(mesh, words):
    return mesh.api.get("/runs", words=words, status="completed")["runs"]


def test_each_group_says_its_cause_in_plain_words(mesh, visit):
    for value in b"nope", b"{\n\n nope", {"id": "a"}, b'{"id": "\xe9"}':
        mesh.rejected(value)
    mesh.rig.produce("desk.requests", b"{}")
    for name in "'laser'", "'inkjet'":
        mesh.ticket(f"hold printer {name}")
    page = visit("letters")
    for title in (
        "1 record for answer does not have the right fields",
        "1 record for answer is not in UTF-8",
        "1 record is not one of callmesh's messages",
        "2 calls to write failed",
    ):
        expect(page.get_by_role("heading", name=title, exact=True)).to_be_visible()
    expect(page.get_by_role("heading", name="for answer is not JSON").first).to_be_visible()
    expect(page.get_by_text("For example: printer 'inkjet' is broken")).to_be_visible()


def test_a_correction_that_is_still_invalid_is_refused_and_can_be_corrected_again(mesh, visit):
    page, word = visit(f"letters/{mesh.rejected({'id': 'T-bad'})}"), unique("mended")
    value = page.get_by_label("Value")
    value.fill("{")
    button(page, "Redrive").click()
    expect(page.get_by_role("dialog")).to_contain_text("is not JSON")
    button(page, "Close").click()
    value.fill('{"id": "T-bad", "body": ""}')
    redrive(page)
    assert "subject and body are both missing" in outcome(page, "refused")[1]
    assert "done" not in states_shown(page)
    page.get_by_role("link", name="Correct the new letter").click()
    expect(value).to_have_value('{"id": "T-bad", "body": ""}')
    value.fill(f'{{"id": "T-bad", "body": "{word}"}}')
    redrive(page)
    outcome(page, "done")
    until(lambda: runs_with(mesh, word))


@pytest.mark.parametrize(
    ("text", "codec", "choice"),
    [
        ("Déjà payé €5", "cp1252", None),
        ("Größe", "utf-16", None),
        ("Привет", "cp1251", "windows-1251"),
    ],
)
def test_a_letter_that_is_not_utf_8_can_be_corrected(text, codec, choice, mesh, visit):
    record = f'{{"id": "{codec}", "body": "{text}"}}'
    page = visit(f"letters/{mesh.rejected(record.encode(codec))}")
    if choice:
        page.get_by_label("Encoding").select_option(choice)
        page.reload()
    expect(page.get_by_label("Value")).to_have_value(record)
    redrive(page)
    (run,) = until(lambda: runs_with(mesh, text))
    assert mesh.run(run["run_id"])["text"] == f"You said: {text}"


def test_a_framed_letter_is_redriven_byte_for_byte(mesh, visit):
    record = b"\0\0\0\0\x07\xff\x01"
    page = visit(f"letters/{mesh.rejected(record)}")
    expect(page.get_by_text("It was written with schema 7.")).to_be_visible()
    redrive(page)
    assert "give its Topic format=" in outcome(page, "refused")[1]
    assert [letter.value() for letter in mesh.rig.read("dlq")].count(record) == 2


def test_a_group_is_redriven_only_as_far_as_it_was_counted(mesh, visit):
    gate = unique("gate")
    mesh.ticket(f"hold {gate}")
    page = visit("letters")
    button(page.locator("section", has_text=gate), "Redrive").click()
    expect(button(page, "Redrive 1")).to_be_visible()
    later = mesh.ticket(f"hold {gate}")
    expect(page.locator("section", has_text=gate)).to_contain_text("2 calls")
    mesh.rig.open_gate(gate)
    button(page, "Redrive 1").click()
    outcome(page, "done")
    expect(page.locator("section.card", has_text=gate)).to_contain_text("1 call")
    assert mesh.run(later)["result"] is None
