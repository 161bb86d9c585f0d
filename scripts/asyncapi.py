"""Describes the topics that other programs use, in AsyncAPI 3. The state topics are private."""

from typing import Any, NamedTuple

from callmesh.protocol import headers
from callmesh.protocol.audit import ACTION_HEADER
from callmesh.protocol.base import FORMAT_VERSION


class Channel(NamedTuple):
    address: str
    description: str
    messages: tuple[str, ...]
    actions: tuple[str, ...]  # the mesh's


_BOTH = "send", "receive"
_CHANNELS = {
    "requests": Channel("{service}.requests", "New work for a service.", ("request",), _BOTH),
    "replies": Channel(
        "{service}.replies", "To a service's runs.", ("reply", "progress", "idle"), _BOTH
    ),
    "control": Channel(
        "{service}.control",
        "What must be read even when a service is full.",
        (
            "request",
            "cancel",
            "signal",
            "answer",
            "pause_run",
            "retry_run",
            "release",
            "probe",
            "query",
            "call_closed",
            "locate",
            "lease",
            "handback",
            "steps",
            "tick",
        ),
        _BOTH,
    ),
    "registry": Channel(
        "registry",
        "Who serves what.",
        ("capability", "heartbeat", "pause", "condition", "recall"),
        _BOTH,
    ),
    "clientReplies": Channel("replies", "Replies to clients.", ("reply", "report"), ("send",)),
    "events": Channel("events", "Progress, keyed by its root call.", ("event",), ("send",)),
    "deadLetters": Channel("dlq", "What could not be handled.", ("dead_letter",), ("send",)),
    "handled": Channel("dlq.handled", "Letters redriven or discarded.", ("handled",), ("send",)),
    "audit": Channel("audit", "Who asked a gateway for what, and outcomes.", ("audit",), ("send",)),
    "tickets": Channel(
        "tickets", "Triage's input, bare or a CloudEvent.", ("ticket",), ("receive",)
    ),
    "results": Channel("results", "Triage's output.", ("result",), ("send",)),
}
_PARAMETERS = {"namespace": {"default": "callmesh"}, "service": {"description": "Its name."}}
_HEADERS = {
    headers.CORRELATION_ID: "Up to 256 opaque bytes, which the reply echoes.",
    headers.REPLY_TOPIC: "Where the reply goes. Without it there is none.",
    headers.REPLY_PARTITION: "Four bytes, big-endian.",
    headers.FOR_PARTITION: "The partition that it is for, if it travels on another. Decimal text.",
    ACTION_HEADER: "JSON that names an operator's action. The worker writes a receipt for it.",
    headers.TRACEPARENT: "W3C trace context.",
}


def document(schemas: dict[tuple[str, str], dict[str, Any]]) -> dict[str, Any]:
    """`schemas` has each JSON Schema by its folder and name."""
    public = {name: schema for (folder, name), schema in schemas.items() if folder != "rows"}
    components: dict[str, Any] = {}
    for name, schema in public.items():
        components |= _as_components(schema.get("$defs", {})) | {name: _as_components(schema)}
    sent = dict.fromkeys(name for channel in _CHANNELS.values() for name in channel.messages)
    return {
        "asyncapi": "3.0.0",
        "info": {
            "title": "callmesh",
            "version": str(FORMAT_VERSION),
            "description": "Read every topic with isolation.level=read_committed.",
        },
        "defaultContentType": "application/json",
        "servers": {"local": {"host": "127.0.0.1:9092", "protocol": "kafka"}},
        "channels": {name: _channel(channel) for name, channel in _CHANNELS.items()}
        | {"caller": {"address": None, "messages": _messages(["reply"])}},
        "operations": {
            f"{action}{name[0].upper()}{name[1:]}": _operation(name, action)
            for name, channel in _CHANNELS.items()
            for action in channel.actions
        },
        "components": {"messages": {name: _message(name) for name in sent}, "schemas": components},
    }


def _channel(channel: Channel) -> dict[str, Any]:
    address = "{namespace}." + channel.address
    return {
        "address": address,
        "description": channel.description,
        "parameters": {name: p for name, p in _PARAMETERS.items() if f"{{{name}}}" in address},
        "messages": _messages(channel.messages),
    }


def _operation(channel: str, action: str) -> dict[str, Any]:
    operation: dict[str, Any] = {"action": action, "channel": {"$ref": f"#/channels/{channel}"}}
    if action == "receive" and "request" in _CHANNELS[channel].messages:
        operation["reply"] = {
            "address": {"location": f"$message.header#/{headers.REPLY_TOPIC}"},
            "channel": {"$ref": "#/channels/caller"},
        }
    if action == "receive" and channel != "registry":
        group = {"type": "string", "description": "{namespace}.{service}"}
        operation["bindings"] = {"kafka": {"groupId": group}}
    return operation


def _message(name: str) -> dict[str, Any]:
    payload = _schema(name)
    if name == "dead_letter":
        header = {"type": "object", "properties": {"callmesh_deadLetter": payload}}
        return {"description": "The original record, with one more header.", "headers": header}
    if name == "result":
        output = {"anyOf": [_schema("resolution"), {"type": "null"}]}
        return {
            "payload": {"allOf": [payload, {"properties": {"output": output}}]},
            "bindings": {"kafka": {"key": {"type": "string", "description": "The ticket's id."}}},
        }
    if name not in ("request", "reply", "answer"):
        return {"payload": payload}
    names = [headers.CORRELATION_ID] if name == "reply" else _HEADERS
    described = {header: {"type": "string", "description": _HEADERS[header]} for header in names}
    return {
        "payload": payload,
        "headers": {"type": "object", "properties": described},
        "correlationId": {"location": f"$message.header#/{headers.CORRELATION_ID}"},
    }


def _messages(names: Any) -> dict[str, Any]:
    return {name: {"$ref": f"#/components/messages/{name}"} for name in names}


def _schema(name: str) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{name}"}


def _as_components(node: Any) -> Any:
    """AsyncAPI's schemas are draft 7, and share their definitions."""
    if isinstance(node, list):
        return [_as_components(item) for item in node]
    if not isinstance(node, dict):
        return node
    # pydantic's discriminator is OpenAPI's. Each member's constant `type` says as much.
    dropped = "$defs", "$schema", "discriminator"
    kept = {k: _as_components(v) for k, v in node.items() if k not in dropped}
    if "$ref" in kept:
        kept |= _schema(kept["$ref"].rpartition("/")[2])
    if "prefixItems" in kept:
        kept["items"] = kept.pop("prefixItems")
    return kept
