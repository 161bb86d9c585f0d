"""Answers a run that asks which capabilities there are."""

from fnmatch import fnmatchcase

from callmesh.core.state.directory import Directory
from callmesh.core.workflow.commands import ReadCatalog
from callmesh.protocol.messages import Failure
from callmesh.protocol.rows import CallEnded
from callmesh.protocol.values import BadValue, check_value

_SHOWN = {"description", "kind", "input_schema", "output_schema"}


def read_catalog(directory: Directory, command: ReadCatalog) -> CallEnded:
    offers = [
        {"name": entry.capability, **entry.model_dump(include=_SHOWN)}
        for entry in directory.serving()
        if not entry.internal
        and any(fnmatchcase(entry.capability, pattern) for pattern in command.allow)
    ]
    try:
        check_value(offers, "the catalog")
    except BadValue as error:
        failure = Failure(kind=error.kind, message=f"{error}: allow fewer", may_have_happened=False)
        return CallEnded(call_id=command.call_id, failure=failure)
    return CallEnded(call_id=command.call_id, output=offers)
