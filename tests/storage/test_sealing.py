"""Records and blobs as they are stored: what opens, what is refused, and what an erasure leaves."""

import base64
import json
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV

from callmesh.disk.rocks import RocksStore
from callmesh.disk.slots import Slot
from callmesh.errors import SetupError, StoreDown
from callmesh.protocol.big import Big
from callmesh.protocol.blobs import BlobLost, reference_in
from callmesh.protocol.erasure import ERASED_HEADER, OUTDATED_HEADER, data_key_headers
from callmesh.protocol.limits import MAX_LETTER_BYTES
from callmesh.protocol.messages import Reply, Request, Signal, decode_message
from callmesh.protocol.records import Record
from callmesh.protocol.values import BadValue
from callmesh.settings import Settings
from callmesh.storage.cipher import LETTER_OVERHEAD_BYTES
from callmesh.storage.ring import RingFile
from callmesh.storage.storage import Storage

REQUESTS, STATE, DLQ = "callmesh.desk.requests", "callmesh.desk.state", "callmesh.dlq"
SAMPLE = Path(__file__).parents[1] / "formats" / "v2" / "encrypted.json"


@pytest.fixture
def settings(tmp_path):
    RingFile.new().write(tmp_path / "ring")
    (tmp_path / "my blobs").mkdir()
    return Settings(keys=str(tmp_path / "ring"), blobs=(tmp_path / "my blobs").as_uri())


@pytest.fixture
def storage(settings):
    return Storage(settings)


def test_a_record_opens_with_the_cipher_and_the_layout_that_the_manual_gives(storage, settings):
    sealed = storage.cipher.seal(Record(REQUESTS, 0, b"id", b'"text"')).value
    (key,) = json.loads(Path(settings.keys).read_text())["keys"]
    head, nonce, body = sealed[:29], sealed[29:41], sealed[41:]
    assert head == b"\xcaCM1\x00" + storage.ring.current.id.encode()
    assert (
        AESGCMSIV(base64.b64decode(key["secret"])).decrypt(nonce, body, head + b"id") == b'"text"'
    )


def test_no_nonce_is_used_twice_by_one_process_or_by_two(settings):
    ciphers, record = [Storage(settings).cipher for _ in range(2)], Record(STATE, 0, b"id", b"{}")
    assert len({each.seal(record).value[29:41] for each in ciphers * 500}) == 1000


@pytest.mark.parametrize("topic", ["callmesh.registry", "callmesh.results", "other.desk.replies"])
def test_only_our_own_topics_values_are_encrypted(storage, topic):
    record = Record(topic, 0, b"id", b"text", [("a", b"b")])
    marked = record._replace(headers=[*record.headers, *data_key_headers("0" * 24)])
    assert storage.cipher.seal(marked) == record


def test_a_dead_letter_shows_nothing_and_comes_back_whole(storage):
    headers = [("é", None), ("empty", b""), ("twice", b"1"), ("twice", b"2")]
    for key, value in (b"key", b"\xff" * MAX_LETTER_BYTES), (None, None), (b"", b""):
        letter = Record(DLQ, None, key, value, headers)
        sealed = storage.cipher.seal(letter)
        assert (sealed.key, sealed.headers) == (None, ())
        assert sealed.size <= letter.size + LETTER_OVERHEAD_BYTES
        assert storage.cipher.open(sealed) == letter


def test_a_record_that_is_altered_or_moved_to_another_key_is_refused(storage):
    sealed = storage.cipher.seal(Record(REQUESTS, 0, b"id", b"{}"))
    flipped = sealed.value[:-1] + bytes([sealed.value[-1] ^ 1])
    cuts = [sealed._replace(value=sealed.value[:n]) for n in (4, 5, 29, 35)]
    for record in sealed._replace(value=flipped), sealed._replace(key=b"other"), *cuts:
        with pytest.raises(BadValue, match="cannot be decrypted"):
            decode_message(storage.cipher.open(record).value)


def test_a_row_in_clear_or_under_an_old_key_is_marked_to_be_written_again(storage, settings):
    row = Record(STATE, 0, b"owner", b"{}")
    old = storage.cipher.seal(row)
    ring = RingFile.read(Path(settings.keys))
    ring.current = ring.add_key()
    ring.write(Path(settings.keys))
    cipher = Storage(settings).cipher
    opened = cipher.open_all([row, old, cipher.seal(row)])
    assert [each.value for each in opened] == [b"{}"] * 3
    assert [each.header(OUTDATED_HEADER) for each in opened] == [b"", b"", None]


async def test_what_remains_of_erased_messages(storage, settings):
    about = {"capability": "a", "call_id": "1", "data_key": await storage.new_data_key()}
    messages = [
        Request(**about, input="text", parent="run"),
        Reply(**about, output="text", attempt=2),
        Signal(**about, name="go", value="text"),
    ]
    sealed = [storage.cipher.seal(Record(REQUESTS, 0, b"1", each.encode())) for each in messages]
    assert [decode_message(r.value) for r in Storage(settings).cipher.open_all(sealed)] == messages

    storage.data_keys.erase([about["data_key"]])
    written_later = [storage.cipher.seal(Record(REQUESTS, 0, b"1", m.encode())) for m in messages]
    for records in sealed, written_later:
        request, reply, signal = Storage(settings).cipher.open_all(records)
        assert decode_message(request.value) == Request(**about, parent="run", erased=True)
        reply = decode_message(reply.value)
        assert (reply.output, reply.attempt, reply.status) == (None, 2, "cancelled")
        assert (signal.value, signal.header(ERASED_HEADER)) == (None, about["data_key"].encode())


async def test_a_key_that_is_lost_is_not_taken_for_erased(storage, settings):
    request = Request(capability="a", call_id="1", data_key=await storage.new_data_key())
    sealed = storage.cipher.seal(Record(REQUESTS, 0, b"1", request.encode()))
    storage.bucket.delete(f"keys/{request.data_key}")
    cipher = Storage(settings).cipher
    assert cipher.open_all([sealed]) == [sealed]
    with pytest.raises(SetupError, match="is missing from"):
        cipher.open(sealed, strict=True)
    with pytest.raises(SetupError, match="is missing from"):
        cipher.seal(Record(REQUESTS, 0, b"1", request.encode()))


async def test_a_blob_that_cannot_be_decrypted_says_why(storage, settings):
    ref = storage.blobs.write(Big.of("text"), data_key := await storage.new_data_key(), {})
    with pytest.raises(BlobLost, match="set CALLMESH_KEYS"):
        Storage(Settings(blobs=settings.blobs)).blobs.read(ref)
    storage.data_keys.erase([data_key])
    with pytest.raises(BlobLost, match="has been erased"):
        storage.blobs.read(ref)


@pytest.mark.parametrize("encrypted", [False, True])
def test_any_change_to_a_blob_is_noticed(settings, tmp_path, encrypted):
    blobs = Storage(settings if encrypted else Settings(blobs=settings.blobs)).blobs
    ref = blobs.write(Big.of({"a": "text " * 300_000, "b": "other " * 300_000}), None, {})
    file = tmp_path / "my blobs" / "callmesh" / "blobs" / ref.name
    whole = file.read_bytes()
    assert (b"text text text" in whole) != encrypted
    first_frame = 4 + int.from_bytes(whole[:4])
    changes = [b"", whole[:-1], whole + b"1", whole * 9, whole[:first_frame]]
    changes += [whole[:at] + b"?" + whole[at + 1 :] for at in (0, 2, 9, 10**6, len(whole) - 1)]
    for changed in set(changes) - {whole}:
        file.write_bytes(changed)
        with pytest.raises(BlobLost, match="has been altered"):
            blobs.read(ref)
    file.unlink()
    with pytest.raises(BlobLost, match="is missing"):
        blobs.read(ref)
    (tmp_path / "my blobs").rename(tmp_path / "away")
    with pytest.raises(StoreDown):
        blobs.read(ref)


@pytest.mark.parametrize(
    "url", ["/var/blobs", "http://127.0.0.1/x", "file://blobs", "file:blobs", "s3://", "s3://a:b@c"]
)
def test_a_url_that_names_no_store_is_refused(url):
    with pytest.raises(SetupError, match="CALLMESH_BLOBS"):
        Storage(Settings(blobs=url))


def test_a_local_store_is_thrown_away_when_its_key_changes(tmp_path):
    def kept(key_id):
        slot = Slot(str(tmp_path), "desk", key_id)
        found = slot.store.get("row")
        slot.store.write({"row": b"text"})
        slot.store.close()
        slot._lock.close()
        return found is not None, len(list(slot.folder.glob("store-*")))

    found = [kept(key_id) for key_id in (None, None, "a", "a", "b", None)]
    assert found == [(each, 1) for each in (False, True, False, True, False, False)]


def test_a_purge_takes_deleted_rows_out_of_the_stores_files(tmp_path):
    store, marker = RocksStore(tmp_path), bytes(range(100, 140))

    def is_on_disk():
        return any(marker in file.read_bytes() for file in tmp_path.iterdir())

    for purges_between in False, True:
        store.write({"row": marker, "other": b"stays"})
        if purges_between:
            store.purge()
        store.write({"row": None})
        assert is_on_disk()
        store.purge()
        assert not is_on_disk()
    assert store.get("other") == b"stays"


def test_what_this_format_has_stored_still_opens(tmp_path):
    """The sample is never rewritten. Its ring protects nothing else."""
    sample = json.loads(SAMPLE.read_text())
    for name, content in sample["files"].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(base64.b64decode(content))
    storage = Storage(Settings(keys=str(tmp_path / "ring"), blobs=(tmp_path / "store").as_uri()))
    for topic, sealed, clear in sample["records"]:
        record = Record(topic, 0, None if topic == DLQ else b"1", base64.b64decode(sealed))
        assert storage.cipher.open(record).value.decode() == clear
    for reference in sample["references"]:
        assert storage.blobs.read(reference_in(reference)).data() == ["text " * 300]
    assert storage.ring.digest("subject", "ada") == sample["subject"]
