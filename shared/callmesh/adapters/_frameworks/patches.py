"""One string of bytes as the changes from another, so that a long history is stored only once.

It knows no format. A history mostly grows at its end, or loses its start, so a few long matches
cover nearly all of it. The search is built for those, and stores the rest as it is.
"""

from base64 import b64decode, b64encode
from typing import Any

# Each piece is `[start, length]` of the old bytes, text, or `{"base64": ...}`.
Patch = list[Any]

_PROBE_BYTES = 32
_LEAST_MATCH_BYTES = 256
LEAST_PATCHED_BYTES = 2000  # less is cheaper to store than to look for
_MAX_SEARCHES = 500  # each may read all the old bytes


def patch_between(old: bytes, new: bytes) -> Patch:
    patch: Patch = []
    done = at = old_at = 0
    stride = _LEAST_MATCH_BYTES
    for _ in range(_MAX_SEARCHES if len(new) >= LEAST_PATCHED_BYTES else 0):
        if at + _PROBE_BYTES > len(new):
            break
        if (found := _find(old, new[at : at + _PROBE_BYTES], old_at)) >= 0:
            before = _common_before(old, found, new, at, at - done)
            length = before + _common_after(old, found, new, at)
            if length >= _LEAST_MATCH_BYTES:
                patch += [*_literal(new[done : at - before]), [found - before, length]]
                done = at = at - before + length
                old_at, stride = found - before + length, _LEAST_MATCH_BYTES
                continue
        # Longer strides pass over only such matches as are small beside what is new.
        at, stride = at + stride, stride * 2
    return patch + _literal(new[done:])


def apply(patch: Patch, document: bytearray) -> None:
    """In place, so that what has not moved costs nothing."""
    moved, end = [], 0
    for piece in patch:
        if isinstance(piece, list):
            start, length = piece
            if start != end:
                moved.append((end, bytes(document[start : start + length])))
            end += length
        else:
            data = piece.encode() if isinstance(piece, str) else b64decode(piece["base64"])
            moved.append((end, data))
            end += len(data)
    for start, data in moved:
        document[start : start + len(data)] = data
    del document[end:]


def _find(old: bytes, probe: bytes, likely: int) -> int:
    found = old.find(probe, likely)
    return found if found >= 0 else old.find(probe, 0, likely + len(probe))


def _common_after(old: bytes, old_at: int, new: bytes, at: int) -> int:
    most, length, stride = min(len(old) - old_at, len(new) - at), 0, 256
    while stride and length < most:
        end = min(length + stride, most)
        if old.startswith(new[at + length : at + end], old_at + length):
            length, stride = end, stride * 2
        else:
            most, stride = end - 1, (end - length) // 2
    return length


def _common_before(old: bytes, old_at: int, new: bytes, at: int, most: int) -> int:
    most = min(most, old_at)
    return _common_after(old[old_at - most : old_at][::-1], 0, new[at - most : at][::-1], 0)


def _literal(data: bytes) -> Patch:
    """As text where it is text, so that people can read the row."""
    try:
        return [data.decode()] if data else []
    except UnicodeDecodeError:
        return [{"base64": b64encode(data).decode()}]
