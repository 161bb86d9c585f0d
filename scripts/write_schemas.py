"""Writes the JSON Schema of every stored format, and the AsyncAPI document, into schemas/."""

import json
from pathlib import Path
from typing import get_args

from pydantic import TypeAdapter

from callmesh.protocol.audit import Audit
from callmesh.protocol.events import Event
from callmesh.protocol.letters import DeadLetter, Handled
from callmesh.protocol.messages import Message, Result
from callmesh.protocol.registry import RegistryEntry
from callmesh.protocol.reports import Report
from callmesh.protocol.rows import Row
from callmesh_triage.capabilities import Resolution, Ticket
from scripts.asyncapi import document

FOLDER = Path(__file__).parent.parent / "schemas"
DIALECT = "https://json-schema.org/draft/2020-12/schema"


def schemas() -> dict[str, str]:
    """The text of each file, by its path."""
    groups = {
        "messages": [*get_args(Message), Event, DeadLetter, Handled, Result, Audit, Report],
        "registry": get_args(RegistryEntry),
        "rows": get_args(Row),
        "triage": [Ticket, Resolution],
    }
    found = {}
    for folder, models in groups.items():
        for model in models:
            schema = {"$schema": DIALECT, **TypeAdapter(model).json_schema()}
            kind = schema["properties"].get("type", {}).get("const")
            if kind is not None:  # a default to us, but a reader needs it to tell messages apart
                schema["required"] = ["type", *schema.get("required", [])]
            name = kind or model.__name__.lower()
            found[folder, name] = schema
    files = {f"{folder}/{name}.json": schema for (folder, name), schema in found.items()}
    files["asyncapi.json"] = document(found)
    return {path: json.dumps(content, indent=2) + "\n" for path, content in files.items()}


if __name__ == "__main__":
    for stale in FOLDER.glob("*/*.json"):
        stale.unlink()
    for name, text in schemas().items():
        (FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
        (FOLDER / name).write_text(text)
