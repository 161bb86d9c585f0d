"""Between a chat's text and a capability's JSON, for AG-UI, A2A and the console."""

import json
from typing import Any

from pydantic_core import from_json

from callmesh.protocol.json_numbers import from_text, read_json

SAID_IN = ("task", "body", "text", "message", "question", "query", "prompt")
_THREAD_IN = ("conversation", "id")
_ANSWER_IN = ("answer", "reply", "text")


def input_for(schema: dict[str, Any], text: str, thread: str) -> Any:
    """The text itself, or an object that holds it, or else the text read as JSON.

    It raises `BadValue` for JSON with a number that would change.
    """
    whole = schema
    schema = schema.get("$defs", {}).get(schema.get("$ref", "").rpartition("/")[2], schema)
    fields = schema.get("properties", {})
    if any("string" in each.get("type", "") for each in schema.get("anyOf", [schema])):
        return text
    if _is_json(text) and (isinstance(data := read_json(text), dict) or not fields):
        return from_text(data, whole, "the input")
    if "messages" in fields:
        return {"messages": [{"text": text}]}
    field = next((name for name in SAID_IN if name in fields), None)
    needed = [name for name in _THREAD_IN if name in schema.get("required", ())]
    return text if field is None else {field: text, **dict.fromkeys(needed, thread)}


def _is_json(text: str) -> bool:
    try:
        from_json(text, allow_inf_nan=False)
        read_json(text)
    except ValueError:
        return False
    return True


def text_of(output: Any) -> str:
    """What of an output is meant for the person who asked."""
    if isinstance(output, dict):
        # A draft that was escalated, or the last words of a loop that was stopped, are no answer.
        if output.get("decision") == "escalated" or output.get("stopped", "answer") != "answer":
            return "This needs a person to look at it."
        output = next((output[n] for n in _ANSWER_IN if isinstance(output.get(n), str)), output)
    return output if isinstance(output, str) else json.dumps(output, ensure_ascii=False, indent=2)
