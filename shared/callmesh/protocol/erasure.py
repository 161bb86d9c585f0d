"""Which data key a message or row is under, and what remains of it once that key is erased.

Most leave nothing. But a run's row must go on answering repeats, and whoever waits for a call must
hear that it is over. So those are also kept without their values, where an erasure does not reach.
"""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_core import from_json, to_json

from callmesh.protocol.messages import Failure, Request
from callmesh.protocol.records import Headers, Record

# A reader adds these to a row or message.
ERASED_HEADER = "callmesh_erased"  # has the data key
OUTDATED_HEADER = "callmesh_outdated"  # it is in clear, or under a ring key that is not in use
# The core adds this to a record for a user's topic, in case that becomes a dead letter.
DATA_KEY_HEADER = "callmesh_dataKey"
NEVER_WRITTEN = ERASED_HEADER, OUTDATED_HEADER, DATA_KEY_HEADER

# It is the second field of whatever has one, so that nothing needs parsing to find it.
_DATA_KEY = re.compile(rb'\{"v":\d,"data_key":"([0-9a-f]{24})"').match
_WITH_REMAINS = re.compile(
    rb'\{"v":\d,"data_key":"\w{24}",(?:"expires_at":[^,]+,)?"(?:request|message|capability)"'
).match
_TEXTS_OF_WORK = "tries", "parked", "dormant", "failed_at"
_FAILURE = {"kind": "cancelled", "message": "its subject's data has been erased"}


def erased_failure() -> Failure:
    return Failure.model_validate(_FAILURE)


def erased_request(request: Request) -> Request:
    return replace(request, input=None, data_key=None, erased=True)


def data_key_of(encoded: bytes | None) -> str | None:
    found = _DATA_KEY(encoded) if encoded else None
    return found[1].decode() if found else None


def without_data_key(encoded: bytes) -> bytes:
    with suppress(ValueError):
        if isinstance(message := from_json(encoded), dict) and message.pop("data_key", None):
            return to_json(message)
    return encoded


def data_key_headers(data_key: str | None) -> Headers:
    return [(DATA_KEY_HEADER, data_key.encode())] if data_key else []


def data_key_in(record: Record) -> str | None:
    found = re.fullmatch(rb"[0-9a-f]{24}", record.header(DATA_KEY_HEADER) or b"")
    return found[0].decode() if found else None


def leaves_nothing(record: Record) -> bool:
    return record.value is None and record.header(ERASED_HEADER) is not None


def remains_of(encoded: bytes) -> bytes | None:
    try:
        remains = _remains(from_json(encoded)) if _WITH_REMAINS(encoded) else None
    except (ValueError, KeyError, TypeError, AttributeError):  # a bad record that is passed on
        return None
    return None if remains is None else to_json(remains)


def _remains(whole: dict[str, Any]) -> dict[str, Any] | None:
    match whole.get("type"):
        case "request":
            return _without(whole, "input") | {"erased": True}
        case "reply":
            return _ended(_without(whole, "early_events"))
        case "answer":
            return _without(whole, "value", "comment")
        case "run" | "job" if whole["type"] == "run" or "parent" not in whole["request"]:
            row = _without(whole, *_TEXTS_OF_WORK) | {"request": _remains(whole["request"])}
            return row | {"outcome": _ended(whole["outcome"])} if "outcome" in row else row
        case "deferred" if message := _remains(whole["message"]):
            return whole | {"message": message}
    return None


def _ended(outcome: dict[str, Any]) -> dict[str, Any]:
    return _without(outcome, "output", "traceback") | {"failure": _FAILURE}


def _without(whole: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: part for name, part in whole.items() if name not in names}


def spelled_alike(subject: str) -> str:
    """One person's e-mail address comes in any case. Other ids may differ only by case."""
    return subject.strip().lower() if "@" in subject else subject.strip()
