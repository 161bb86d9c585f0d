"""Reads Avro's logical types, where fastavro's own readers would lose data.

They round a decimal that has more digits than its schema says. They also fail a whole record for a
date that Python lacks, or a UUID that is none, even in a field that the workflow does not declare.
fastavro has one table of readers for the process, so ours go under names of their own.
"""

import json
from decimal import Decimal
from typing import Any

from fastavro.read import LOGICAL_READERS

from callmesh.kafka.schemas.to_json import OutOfRange
from callmesh.protocol.schemas import ResolvedSchema

_PREFIX = "callmesh-exact-"
_FASTAVROS: dict[str, Any] = dict(LOGICAL_READERS)


def with_our_readers(resolved: ResolvedSchema) -> ResolvedSchema:
    references = [
        each.model_copy(update={"text": _renamed(each.text)}) for each in resolved.references
    ]
    return resolved.model_copy(update={"text": _renamed(resolved.text), "references": references})


def logical_value(datum: Any, node: Any, _reader_schema: object = None) -> Any:
    """From what Avro stores, which is returned as it is if `node` has no logical type."""
    logical = str(node.get("logicalType")).removeprefix(_PREFIX)
    if (read := _FASTAVROS.get(f"{node['type']}-{logical}")) is None:
        return datum
    if logical == "decimal":
        return Decimal(f"{int.from_bytes(datum, signed=True)}E{-node.get('scale', 0)}")
    try:
        return read(datum, node, None)
    except (ValueError, OverflowError):
        return OutOfRange(datum) if isinstance(datum, int) else datum


def _renamed(schema: str) -> str:
    def rename(node: dict[str, Any]) -> dict[str, Any]:
        if f"{node.get('type')}-{node.get('logicalType')}" in _FASTAVROS:
            node["logicalType"] = _PREFIX + node["logicalType"]
        return node

    return json.dumps(json.loads(schema, object_hook=rename))


LOGICAL_READERS.update({key.replace("-", f"-{_PREFIX}", 1): logical_value for key in _FASTAVROS})
