import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import from_json, to_json

from callmesh.adapters._frameworks.patches import apply, patch_between

BLOCKS = [random.Random(seed).randbytes(size) for seed, size in enumerate([1, 50, 200, 3000])]
BLOCKS += [b"a" * 500, "é🙂\n".encode() * 90]
documents = st.lists(st.sampled_from(BLOCKS), max_size=12).map(b"".join)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(documents, documents)
def test_a_patch_turns_the_old_bytes_into_the_new(old, new):
    apply(from_json(to_json(patch_between(old, new))), document := bytearray(old))
    assert document == new


@pytest.mark.parametrize(
    "change",
    [
        lambda old: old + b"more",
        lambda old: b"\x01\x02" + old[2:] + b"more",
        lambda old: old[5000:] + b"more",
        lambda old: old[:500_000] + b"edited" + old[500_100:],
        lambda old: old + old + old,
    ],
)
def test_a_small_change_to_a_long_history_is_a_small_patch(change):
    old = random.Random(0).randbytes(1_000_000)
    assert len(to_json(patch_between(old, change(old)))) < 200
