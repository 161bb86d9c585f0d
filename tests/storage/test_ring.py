"""`callmesh keys`, and rings as people really save them."""

import json
import stat

import pytest
from click.testing import CliRunner

from callmesh.cli import main
from callmesh.errors import SetupError
from callmesh.storage.ring import Ring


def keys(*arguments, code=0):
    result = CliRunner().invoke(main, ["keys", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.fixture
def path(tmp_path):
    keys("new", tmp_path / "ring.json")
    return tmp_path / "ring.json"


def test_a_new_ring_is_private_and_its_listing_has_no_secret(path):
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    listed = keys("list", path).stdout
    assert Ring(str(path)).current.id in listed
    assert json.loads(path.read_text())["keys"][0]["secret"] not in listed


def test_a_rotation_keeps_the_old_key_and_the_digests(path):
    before = Ring(str(path))
    sealed = before.current.encrypt(b"text", b"context")
    keys("new", path)
    after = Ring(str(path))
    assert after.current.id != before.current.id
    assert after.key(before.current.id).decrypt(sealed, b"context") == b"text"
    assert (after.id, after.digest("run", "a")) == (before.id, before.digest("run", "a"))
    assert before.key(after.current.id).id == after.current.id  # it reads the file again


def test_a_standby_key_encrypts_only_once_it_is_used(path):
    first = Ring(str(path)).current.id
    keys("new", path, "--standby")
    listed = json.loads(keys("list", path, "-o", "json").stdout)
    assert [key["encrypts"] for key in listed] == [True, False]
    assert Ring(str(path)).current.id == first
    keys("use", path, listed[1]["id"])
    assert Ring(str(path)).current.id == listed[1]["id"]
    assert "has no key" in keys("use", path, "typo", code=2).stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_ring_that_an_editor_has_saved_is_the_same_ring(path, encoding):
    before = Ring(str(path))
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert Ring(str(path)).current.id == before.current.id


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda text: "", "not a key ring"),
        (lambda text: text[:-30], "not a key ring"),
        (lambda text: "[]", "not a key ring"),
        (lambda text: text.replace('"secret": "', '"secret": "AAAA'), "32 bytes"),
        (lambda text: text.replace('"current": "', '"current": "0'), "lacks its current key"),
    ],
)
def test_a_damaged_ring_is_named_and_never_replaced(path, change, why):
    secret = json.loads(path.read_text())["keys"][0]["secret"]
    path.write_text(damaged := change(path.read_text()))
    error = keys("new", path, code=2).stderr
    assert why in error
    assert secret not in error
    assert path.read_text() == damaged


def test_a_ring_that_is_not_there_is_named(tmp_path):
    with pytest.raises(SetupError, match=r"cannot read the key ring .*absent"):
        Ring(str(tmp_path / "absent"))
    assert "cannot write" in keys("new", tmp_path / "absent" / "ring", code=2).stderr
