"""The big values that pass between one run's code and its journal, which holds only references.

An entry is delivered only once its values are in memory, and the step that follows is acted on only
once its values are in the blob store. Either can raise `NeedsBlob`, which changes nothing. So the
code cannot tell that it has waited, and no row ever names a blob that is yet to be written.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from pydantic_core import to_json

from callmesh.protocol.big import Big, Hashes
from callmesh.protocol.blobs import BlobLost, BlobRef, is_reference, reference_in
from callmesh.protocol.messages import Outcome
from callmesh.protocol.rows import CallEnded, Cause, Kept, Signalled
from callmesh.protocol.values import Json

AnyOutcome = TypeVar("AnyOutcome", bound=Outcome)

# Only its call's row names a blob that a run has saved, so a sweep may take it once that has ended.
_SAVED_IS_SAFE_SECONDS = 3600.0


class NeedsBlob(Exception):
    def __init__(self, what: BlobRef | Big, *, is_memory: bool = False) -> None:
        self.what = what  # to load, or to save
        self.is_memory = is_memory


@dataclass(slots=True)
class Shelf:
    """What the blob store has just given a run."""

    loaded: dict[BlobRef, Big | BlobLost] = field(default_factory=dict)
    saved: dict[str, BlobRef] = field(default_factory=dict)  # by digest
    memory: BlobRef | None = None


class Unsaved(Json):
    """Takes a big value's place in a command, and becomes its reference once it is saved."""

    __slots__ = ("value",)

    def __init__(self, value: Big) -> None:
        super().__init__({}, b"")
        self.value: Big | None = value

    def become(self, ref: BlobRef) -> None:
        self.data |= ref.as_data()
        self.text, self.value = to_json(self.data), None


class RunBlobs:
    def __init__(self, shelf: Shelf | None = None) -> None:
        self.shelf = shelf
        self.bytes = 0  # of all that the run's code has been given or has made, and so may hold
        self._used: list[BlobRef] = []
        self._hashes: Hashes = {}  # so that a step which sends a text to many hashes it once
        self._in_journal: dict[str, BlobRef] = {}
        self._saved: dict[str, tuple[BlobRef, float]] = {}

    def opened(self, cause: Cause) -> Cause:
        """A copy with its value in place of any reference, but for a start's."""
        if isinstance(cause, CallEnded):
            return self._with_output(cause)
        if isinstance(cause, Kept) and cause.outcome:
            return replace(cause, outcome=self._with_output(cause.outcome))
        if isinstance(cause, Signalled):
            return replace(cause, value=self.value_of(cause.value))
        return cause

    def value_of(self, data: Any) -> Any:
        """A `Big` for a reference, and anything else as it is."""
        if not is_reference(data):
            return data
        ref = reference_in(data)
        if (found := self.shelf and self.shelf.loaded.get(ref)) is None:
            raise NeedsBlob(ref)
        if isinstance(found, BlobLost):
            raise found
        self.bytes += ref.size * (ref.digest not in self._in_journal)
        self._in_journal[ref.digest] = ref
        self._used.append(ref)
        return found

    def drop_used(self) -> None:
        """From the shelf, once their entry has been delivered."""
        while self._used and self.shelf:
            self.shelf.loaded.pop(self._used.pop(), None)

    def stand_in_for(self, value: Big) -> Unsaved:
        is_known = value.digest(self._hashes) in self._in_journal
        self.bytes += 0 if is_known else value.size
        return Unsaved(value)

    def end_step(self) -> None:
        self._hashes.clear()

    def refer(self, values: Iterable[Json | None], now: float) -> None:
        """Turns each that is unsaved into a reference."""
        for each in values:
            if isinstance(each, Unsaved) and each.value is not None:
                each.become(self._reference_to(each.value, now))

    def refer_to_memory(self, memory: Json | None, before: Any) -> None:
        """It outlasts the run, so it shares no blob that could be erased with the run's calls."""
        if isinstance(memory, Unsaved) and memory.value is not None:
            unchanged = reference_in(before) if is_reference(before) else None
            for ref in unchanged, self.shelf and self.shelf.memory:
                if ref and ref.digest == memory.value.digest():
                    memory.become(ref)
                    return
            raise NeedsBlob(memory.value, is_memory=True)

    def _reference_to(self, value: Big, now: float) -> BlobRef:
        digest = value.digest()
        if digest in self._in_journal:
            return self._in_journal[digest]
        if self.shelf and digest in self.shelf.saved:
            self._saved[digest] = self.shelf.saved[digest], now
        if digest in self._saved and now - self._saved[digest][1] < _SAVED_IS_SAFE_SECONDS:
            return self._saved[digest][0]
        raise NeedsBlob(value)

    def _with_output(self, outcome: AnyOutcome) -> AnyOutcome:
        if not is_reference(outcome.output):
            return outcome
        copy = replace(outcome)
        copy.output_json = as_given(self.value_of(outcome.output))
        return copy


def as_given(data: Any) -> Json:
    """For `RunValues.decode`, which reads a big value without its text."""
    return Json(data, b"") if type(data) is Big else Json.of(data)
