"""Any record of ours, decoded for reading."""

from typing import Any
from urllib.parse import unquote

from pydantic_core import from_json

from callmesh.protocol.headers import REPLY_PARTITION
from callmesh.protocol.letters import DEAD_LETTER_HEADER
from callmesh.protocol.records import SEALED, Record
from callmesh.views.letters import text_or_base64

Decoded = dict[str, Any]


def decode_record(record: Record) -> Decoded:
    return {
        "topic": record.topic,
        "partition": record.partition,
        "offset": record.offset,
        "timestamp": record.timestamp,
        "key": text_or_base64(record.key),
        "value": _json_or_text(record.value),
        "headers": {name: _header(name, value) for name, value in record.headers},
    }


def _json_or_text(data: bytes | None) -> Any:
    if data and data.startswith(SEALED):
        return f"({len(data):,} encrypted bytes, which need CALLMESH_KEYS)"
    try:
        return from_json(data or b"", allow_inf_nan=False)
    except ValueError:
        return text_or_base64(data)


def _header(name: str, value: bytes | None) -> Any:
    if name == REPLY_PARTITION and value is not None and len(value) == 4:
        return int.from_bytes(value, "big")
    return _json_or_text(value) if name == DEAD_LETTER_HEADER else text_or_base64(value)


class RunFilter:
    """Accepts the records of a run and of the calls below it, learning of new calls as it goes."""

    def __init__(self, run_id: str, below: set[str]) -> None:
        self._ids = {run_id, *below}

    def __call__(self, record: Decoded) -> bool:
        value, letter = record["value"], record["headers"].get(DEAD_LETTER_HEADER)
        for part in value, _field(value, "request"), _field(letter, "call"):
            names = [_field(part, name) for name in ("call_id", "run_id", "root", "parent")]
            if any(isinstance(name, str) and name in self._ids for name in names):
                if isinstance(names[0], str):
                    self._ids.add(names[0])
                return True
        key = record["key"]
        if not isinstance(key, str) or not record["topic"].endswith((".state", ".history")):
            return False
        return any(unquote(part) in self._ids for part in key.split("/")[1:3])


def _field(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None
