"""What a list shows of a run's input and output, whatever their types."""

from typing import Any, NamedTuple

from pydantic_core import from_json

from callmesh_gateway.conversation import SAID_IN

_TITLE_IN = "subject", "title", *SAID_IN
_CUSTOMER_IN = "requester", "customer", "email", "from", "user"
_LABELS = "decision", "category", "priority"
_RULINGS = {"approve": "approved", "edit": "edited", "reject": "rejected"}
_MAX_CHARACTERS = 200


class Headline(NamedTuple):
    title: str | None
    customer: str | None


def headline_of(value: Any) -> Headline:
    if isinstance(value, str):
        return Headline(_line(value), None)
    objects = _objects_in(value)
    return Headline(_first(objects, _TITLE_IN), _first(objects, _CUSTOMER_IN))


def priority_of(value: Any) -> str | None:
    return _first(_objects_in(value), ("priority",))


def labels_of(output: Any) -> dict[str, str]:
    fields = output if isinstance(output, dict) else {}
    found = {name: _first([fields], (name,)) for name in _LABELS}
    match fields:
        case {"ruling": {"action": str(action)}}:  # of triage's review
            found["decision"] = _RULINGS.get(action)
    return {name: text for name, text in found.items() if text}


def value_in(preview: str) -> Any:
    """As much as an event's preview has, which may end in the middle of a text."""
    try:
        return from_json(preview.removesuffix("…"), allow_partial="trailing-strings")
    except ValueError:
        return None


def _objects_in(value: Any) -> list[dict[str, Any]]:
    """One level down too, as where a review's input holds its ticket."""
    parts = [value, *value.values()] if isinstance(value, dict) else []
    return [part for part in parts if isinstance(part, dict)]


def _first(objects: list[dict[str, Any]], names: tuple[str, ...]) -> str | None:
    texts = (each.get(name) for each in objects for name in names)
    return next(filter(None, (_line(text) for text in texts if isinstance(text, str))), None)


def _line(text: str) -> str:
    line = " ".join(text[: 10 * _MAX_CHARACTERS].split())
    return line if len(line) <= _MAX_CHARACTERS else line[: _MAX_CHARACTERS - 1] + "…"
