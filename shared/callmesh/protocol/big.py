"""A value that is too big for a record, in memory and as a stream of JSON.

Most big values are documents, whose bulk is a few long texts. Those are never copied whole: they
are set apart from the rest of the value, and are hashed, written and read a slice at a time.
Encoding such a value in one go would take twice its size again, and hold up the worker.

The stream is plain JSON. Each long text has a line to itself, which is how a reader finds it.
"""

import hashlib
import itertools
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json

_LONG_CHARACTERS = 1000
_SLICE_CHARACTERS = 2**20
_LONGEST_ESCAPE = len(r"\u0000")

# It stands in for each long text. Nobody outside this process can guess it.
_GAP = uuid.uuid4().hex
_GAP_JSON = f'"{_GAP}"'.encode()

# By `id`: texts and their hashes. It keeps each text, so that the id stays its own.
Hashes = dict[int, tuple[str, bytes]]


@dataclass(slots=True, eq=False, repr=False)
class Big:
    outline: bytes  # the JSON, with a gap for each long text
    texts: list[str]
    _digest: str | None = None

    @classmethod
    def of(cls, data: Any) -> "Big":
        texts: list[str] = []

        def set_apart(text: str) -> str:
            if len(text) < _LONG_CHARACTERS:
                return text
            texts.append(text)
            return _GAP

        return cls(to_json(_with_texts(data, set_apart)), texts)

    @classmethod
    def read(cls, chunks: Iterable[bytes]) -> "Big":
        """Raises `ValueError` unless `pieces` wrote them, though they may be cut anywhere."""
        between, texts = [], []
        for number, line in itertools.groupby(_with_line_numbers(chunks), lambda each: each[0]):
            parts = (part for _, part in line)
            if number % 2:
                texts.append(_read_text(parts))
            else:
                between.append(b"".join(parts))
        return cls(_GAP_JSON.join(between), texts)

    def data(self) -> Any:
        """With new lists and dictionaries each time, so that its taker may change them."""
        data, texts = from_json(self.outline), iter(self.texts)
        return _with_texts(data, lambda t: next(texts) if t == _GAP else t) if self.texts else data

    def json(self) -> bytes:
        return b"".join(self.pieces()) if self.texts else self.outline

    def pieces(self) -> Iterator[bytes]:
        for between, text in itertools.zip_longest(self.outline.split(_GAP_JSON), self.texts):
            for at in range(0, len(between), _SLICE_CHARACTERS):
                yield between[at : at + _SLICE_CHARACTERS]
            if text is not None:
                yield b'\n"'
                yield from (to_json(part)[1:-1] for part in _slices(text))
                yield b'"\n'

    @property
    def size(self) -> int:
        """Of its JSON in bytes, without the escapes in its long texts."""
        outline = len(self.outline) - len(self.texts) * len(_GAP)
        return outline + sum(map(_bytes_in, self.texts))

    def digest(self, hashes: Hashes | None = None) -> str:
        """Equal for equal JSON. Journals and references hold it, so it must never change."""
        if self._digest is None:
            hashes = {} if hashes is None else hashes
            whole = hashlib.sha256(self.outline.replace(_GAP_JSON, b"\n"))
            for text in self.texts:
                if id(text) not in hashes:
                    hashes[id(text)] = text, _hash(text)
                whole.update(hashes[id(text)][1])
            self._digest = whole.hexdigest()
        return self._digest


def _with_texts(data: Any, replace: Callable[[str], str]) -> Any:
    if isinstance(data, str):
        return replace(data)
    if isinstance(data, dict):
        return {key: _with_texts(item, replace) for key, item in data.items()}
    return [_with_texts(item, replace) for item in data] if isinstance(data, list) else data


def _slices(text: str) -> Iterator[str]:
    return (text[at : at + _SLICE_CHARACTERS] for at in range(0, len(text), _SLICE_CHARACTERS))


def _bytes_in(text: str) -> int:
    return len(text) if text.isascii() else sum(len(part.encode()) for part in _slices(text))


def _hash(text: str) -> bytes:
    hasher = hashlib.sha256()
    for part in _slices(text):
        hasher.update(part.encode())
    return hasher.digest()


def _with_line_numbers(chunks: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    number = 0
    for chunk in chunks:
        for number, part in enumerate(chunk.split(b"\n"), number):  # noqa: B020
            yield number, part


def _read_text(parts: Iterable[bytes]) -> str:
    """Of a JSON string. CPython adds to `text` in place, so there is never a second copy."""
    text, unread = "", b""
    for part in parts:
        unread += part
        if len(unread) > _SLICE_CHARACTERS:
            start, unread = _split_between_characters(unread)
            text += start
    last = from_json(unread)
    if not isinstance(last, str):
        raise ValueError("a line that should hold a text does not")
    text += last
    return text


def _split_between_characters(opened: bytes) -> tuple[str, bytes]:
    """Most of a JSON string's start as text, and the rest as the start of another."""
    for end in range(len(opened) - 1, len(opened) - 2 - _LONGEST_ESCAPE, -1):
        try:
            return from_json(opened[:end] + b'"'), b'"' + opened[end:]
        except ValueError:
            continue
    raise ValueError("a text is not valid JSON")
