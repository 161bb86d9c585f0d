"""An error that a tool raised, and that its agent went on from, as JSON and back."""

import sys
from functools import reduce
from typing import Any

from callmesh.protocol.limits import MAX_ERROR_BYTES
from callmesh.protocol.values import clip, text_of


def stored(error: Exception) -> dict[str, Any]:
    fields = {name: each for name, each in vars(error).items() if type(each) in (int, bool)}
    kind, text = type(error), clip(text_of(error), MAX_ERROR_BYTES)
    return {"module": kind.__module__, "class": kind.__qualname__, "text": text, "fields": fields}


def rebuilt(data: dict[str, Any]) -> Exception:
    """Of its class if that is loaded, with its text and its codes. No constructor is run."""
    module = sys.modules.get(data["module"])
    found: Any = reduce(lambda at, name: getattr(at, name, None), data["class"].split("."), module)
    kind = found if isinstance(found, type) and issubclass(found, Exception) else RuntimeError
    try:
        error = kind.__new__(kind, data["text"])
    except TypeError:  # such as a group, which needs its members
        return RuntimeError(data["text"])
    error.args = (data["text"],)
    vars(error).update(data["fields"])
    return error
