"""The store gives what was written, or refuses. A worker that gets a slot can believe it."""

import os
import random
import shutil
import subprocess
import sys
import time

import pytest

from callmesh import SetupError
from callmesh.disk.rocks import RocksStore, StoreDamaged
from callmesh.disk.slots import Slot
from callmesh.testing.store import MemoryStore

LAST = "\U0010ffff"


def contents(store):
    return {key: store.get(key) for key in store.keys("0", "1")}


def release(slot):
    slot.store.close()
    slot._lock.close()


def test_it_behaves_as_the_simulators_store_does(tmp_path):
    chance, real, model = random.Random(1), RocksStore(tmp_path), MemoryStore()

    def key():
        return "0" + "".join(chance.choices(["a", "b", " ", "/", "é", "\0", "🙂"], k=3))

    for _ in range(400):
        writes = {key(): chance.choice([None, b"", b"\0value"]) for _ in range(5)}
        start, stop = sorted([key(), key()[:2] + LAST])
        is_cleared = chance.random() < 0.05
        for store in real, model:
            store.clear(start, stop) if is_cleared else store.write(writes)
        assert list(real.keys(start, stop)) == list(model.keys(start, stop))
    real.close()
    assert contents(RocksStore(tmp_path)) == model.values != {}


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    """A store with tables and a log, as a kill leaves it, and its contents after each write."""
    folder, chance = tmp_path_factory.mktemp("store"), random.Random(2)
    store, states = RocksStore(folder / "open"), [{}]
    for number in range(40):
        writes = {f"0{chance.randrange(300)}": chance.randbytes(200) for _ in range(20)}
        store.write(writes)
        states.append(states[-1] | writes)
        if number in (10, 20, 30):
            store._db.flush()
    shutil.copytree(folder / "open", folder / "crashed")
    return folder / "crashed", states


def flip(file, chance):
    data = bytearray(file.read_bytes())
    if data:
        data[chance.randrange(len(data))] ^= 0x10
    file.write_bytes(data)


def cut_short(file, chance):
    os.truncate(file, chance.randint(0, file.stat().st_size))


def delete(file, _):
    file.unlink()


@pytest.mark.parametrize("harm", [flip, cut_short, delete])
def test_a_damaged_store_is_refused_or_is_as_it_once_was(crashed, harm, tmp_path):
    original, states = crashed
    chance, outcomes = random.Random(3), set()
    for number, name in enumerate(sorted(file.name for file in original.iterdir()) * 4):
        copy = shutil.copytree(original, tmp_path / str(number))
        harm(copy / name, chance)
        try:
            store = RocksStore(copy)
            assert contents(store) in states, name
            store.close()
            outcomes.add("believed")
        except StoreDamaged:
            outcomes.add("refused")
    assert outcomes == {"believed", "refused"}


def test_a_slot_builds_a_damaged_store_afresh(tmp_path, caplog):
    slot = Slot(str(tmp_path), "ns.desk")
    slot.store.write({"0": b"row"})
    release(slot)
    (slot.store.folder / "CURRENT").write_text("nonsense")
    assert contents(Slot(str(tmp_path), "ns.desk").store) == {}
    assert "is built again from Kafka" in caplog.text


def test_workers_that_share_a_folder_each_get_a_store_and_a_restart_finds_its_own(tmp_path):
    first, second = (Slot(str(tmp_path), "ns.desk") for _ in range(2))
    first.store.write({"0": b"first"})
    assert contents(second.store) == {}
    release(first)
    assert contents(Slot(str(tmp_path), "ns.desk").store) == {"0": b"first"}
    assert first.folder.stat().st_mode & 0o077 == 0


def test_a_store_that_was_abandoned_days_ago_is_deleted_unless_it_is_open(tmp_path):
    abandoned, idle = Slot(str(tmp_path), "old.desk"), Slot(str(tmp_path), "idle.desk")
    release(abandoned)
    for path in tmp_path.rglob("*"):
        os.utime(path, (time.time() - 3 * 86_400,) * 2)
    Slot(str(tmp_path), "ns.desk")
    assert (abandoned.store.folder.exists(), idle.store.folder.exists()) == (False, True)


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(
        SetupError, match=r"cannot keep a store in .*file/state.*CALLMESH_STATE_DIR"
    ):
        Slot(str(tmp_path / "file" / "state"), "ns.desk")


def test_with_no_setting_and_no_cache_folder_it_uses_a_temporary_one(tmp_path):
    (tmp_path / "file").touch()
    env = os.environ | {"TMPDIR": str(tmp_path), "HOME": str(tmp_path / "file")}
    env.pop("XDG_CACHE_HOME", None)
    code = "from callmesh.disk.slots import Slot; print(Slot(None, 'ns.desk').folder)"
    said = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert said.strip() == str(tmp_path / f"callmesh-state-{os.getuid()}" / "ns.desk.0")
