"""Finds a record's payload. Opens CloudEvents 1.0, in both modes of their Kafka binding."""

import base64
import codecs
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from callmesh.protocol.framing import DecodedRecord, frame_of
from callmesh.protocol.headers import traceparent_in, traceparent_of
from callmesh.protocol.records import Record
from callmesh.protocol.values import BadValue

_REQUIRED = ("specversion", "id", "source", "type")


class Payload(NamedTuple):
    data: bytes | None
    traceparent: str | None
    event_id: tuple[bytes, bytes] | None = None  # what names it, if its JSON does not


def payload_of(record: Record) -> Payload:
    """A CloudEvent is named by its source and id, and any other decoded record by its data."""
    if not isinstance(record, DecodedRecord):
        _refuse_framed(record)
        return _opened(record, record.value)
    if isinstance(record.decoded, BadValue):
        raise record.decoded
    payload = _opened(record, record.decoded.json)
    # No CloudEvent has an empty source.
    return payload._replace(event_id=payload.event_id or (b"", record.decoded.identity))


def _refuse_framed(record: Record) -> None:
    if (frame := frame_of(record)) is None:
        return
    try:
        from_json(record.value or b"")  # with its schema's id in a header, it may be plain JSON
    except ValueError:
        raise BadValue(
            f"the record is not JSON, and seems to be framed for a Schema Registry (schema "
            f'{frame.schema_id}): give its Topic format="avro", "protobuf" or "json-schema"'
        ) from None


def _opened(record: Record, value: bytes | None) -> Payload:
    """A record that is no CloudEvent is its own payload."""
    traceparent = traceparent_of(record)
    if record.header("ce_specversion") is not None:
        source, event_id = record.header("ce_source"), record.header("ce_id")
        if not (source and event_id):
            raise BadValue("the CloudEvent lacks its ce_source or ce_id header")
        traceparent = traceparent or traceparent_in(record.header("ce_traceparent"))
        return Payload(value, traceparent, (source, event_id))
    declared = (record.header("content-type") or b"").lower().startswith(b"application/cloudevents")
    # By shape too: an envelope has an `id` and a `subject`, and could pass for an input.
    envelope = _object_in(value) if value and (declared or b'"specversion"' in value) else {}
    if missing := [name for name in _REQUIRED if not _is_text(envelope.get(name))]:
        if declared:
            raise BadValue(f"the record is not one CloudEvent in JSON: it has no {missing[0]}")
        return Payload(value, traceparent)
    traceparent = traceparent or traceparent_in(str(envelope.get("traceparent")).encode())
    names = envelope["source"].encode(), envelope["id"].encode()
    return Payload(_data_in(envelope), traceparent, names)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value)


def _object_in(value: bytes) -> dict[str, Any]:
    try:
        parsed = from_json(value.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _data_in(envelope: dict[str, Any]) -> bytes:
    try:
        if "data" in envelope:
            return to_json(envelope["data"])
        if "data_base64" in envelope:
            return base64.b64decode(envelope["data_base64"], validate=True)
    except (ValueError, TypeError) as error:
        raise BadValue(f"the CloudEvent's data cannot be read: {error}") from None
    raise BadValue("the CloudEvent has no data")
