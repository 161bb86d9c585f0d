"""SeaweedFS, while it stops, answers 404 to everything and lists nothing. This store does too."""

import pytest
from obstore.store import MemoryStore

from callmesh.errors import StoreDown
from callmesh.storage.bucket import Bucket, Missing


class Stopping:
    def __init__(self):
        self.store, self.false_answers = MemoryStore(), 0

    def __getattr__(self, name):
        if not self.false_answers:
            return getattr(self.store, name)
        self.false_answers -= 1
        return self._nothing if name == "list" else self._not_found

    def _nothing(self, *_, **__):
        return []

    def _not_found(self, *_, **__):
        raise FileNotFoundError("404")


@pytest.fixture
def bucket():
    bucket = Bucket("s3://blobs", "mesh")
    bucket._opened = Stopping()
    bucket.put("keys/a", b"kept")
    return bucket


@pytest.mark.parametrize(
    "ask", [lambda b: b.get("keys/a"), lambda b: list(b.list("keys")), lambda b: b.put("b", b"")]
)
def test_a_store_that_has_nothing_at_all_is_down(bucket, ask):
    bucket._opened.false_answers = 100
    with pytest.raises(StoreDown):
        ask(bucket)


def test_an_object_is_asked_for_again_if_the_store_has_just_come_up(bucket):
    bucket._opened.false_answers = 1
    assert bucket.get("keys/a") == b"kept"


def test_a_store_that_is_up_is_believed(bucket):
    with pytest.raises(Missing):
        bucket.get("keys/b")
    assert list(bucket.list("subjects")) == []
