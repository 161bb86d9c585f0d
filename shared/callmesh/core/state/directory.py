"""Who serves what: the registry topic, folded."""

from collections import deque
from difflib import get_close_matches

from callmesh.core.state.carriers import Carriers
from callmesh.protocol.limits import MAX_LIVES_TOLD
from callmesh.protocol.messages import LeasedCall
from callmesh.protocol.records import Record
from callmesh.protocol.registry import (
    Condition,
    Encryption,
    Heartbeat,
    Pause,
    Recall,
    Registration,
    RegistryEntry,
    StepsKept,
    registry_adapter,
)
from callmesh.protocol.values import BadValue, parse_value

HEARTBEAT_SECONDS = 3.0
SILENT_SECONDS = 15.0

_MAX_UNSERVED_REMEMBERED = 1000
_LEAST_LIKENESS = 0.7
_MAX_RECALLED = 50_000  # one that is dropped is sent again
_MAX_CONDITIONS = 1000


class Directory:
    """`own_service` is that of the worker which holds it, and so is never silent."""

    def __init__(self, own_service: str | None = None) -> None:
        self.registrations: dict[str, Registration] = {}
        self.paused: set[str] = set()
        self.encryption: Encryption | None = None
        self.carriers = Carriers()
        self.heartbeats: dict[str, float] = {}
        self.answering: dict[str, bool] = {}  # whether each service's workers answer queries
        self.silent: set[str] = set()
        self.silent_before = 0  # an offset of the registry: see `pulse.py`
        # Workflows that a worker of the own service has too much of: as just heard, and lately.
        self.told_overflowing: set[str] = set()
        self.overflowing: set[str] = set()
        # Of the own service: see `serving/blame.py` and `agents/away.py`.
        self.outlived: dict[str, None] = {}
        self.recalled: deque[LeasedCall] = deque(maxlen=_MAX_RECALLED)
        self.steps_kept: deque[tuple[str, int | None]] = deque(maxlen=_MAX_RECALLED)
        self._conditions: dict[str, tuple[Condition, int]] = {}  # by worker, with the offset
        self._own_service = own_service
        self._last_heard: dict[str, Record] = {}
        self._unserved: set[str] = set()
        self._suggestions: dict[str, str] = {}
        self._serving: dict[str, Registration] = {}

    def apply(self, record: Record) -> bool:
        """Whether the record can change where calls go."""
        key = (record.key or b"").decode(errors="replace")
        if record.value is None:
            if key.startswith("pause/"):
                self.paused.discard(key.removeprefix("pause/"))
            if gone := self.registrations.pop(key, None):
                self._choose(gone.capability)
            return True
        try:
            entry = parse_value(registry_adapter(), record.value, "a registry record")
        except BadValue:
            return False  # a later release's, or not ours
        return self._note(key, entry, record)

    def _note(self, key: str, entry: RegistryEntry, record: Record) -> bool:
        match entry:
            case Registration():
                # Last in the mapping is last in the log, whatever the writers' clocks said.
                self.registrations.pop(key, None)
                self.registrations[key] = self._serving[entry.capability] = entry
                self._unserved.discard(entry.capability)
                self._suggestions.clear()
                self._hear(entry.service, record)
            case Heartbeat():
                self.heartbeats[entry.service] = entry.at
                self.carriers.note(entry.service, entry.owns or (), entry.at)
                self.answering[entry.service] = bool(entry.has_history)
                if entry.service == self._own_service:
                    self.told_overflowing.update(entry.overflowing or ())
                if entry.silent_before <= record.offset:  # or it is about an earlier registry
                    self.silent_before = max(self.silent_before, entry.silent_before)
                return self._hear(entry.service, record)
            case Pause():
                self.paused.add(entry.capability)
            case Encryption():
                entry.has_data_keys |= bool(self.encryption and self.encryption.has_data_keys)
                self.encryption = entry
            case Condition():
                return self._note_condition(entry, record.offset)
            case Recall():
                self.recalled += entry.calls if entry.service == self._own_service else []
                return False
            case StepsKept():
                self.steps_kept += (
                    entry.counts.items() if entry.service == self._own_service else ()
                )
                return False
        return True

    def conditions(self, now: float) -> list[Condition]:
        """Of the workers that are recovering or isolating suspects. They repeat it meanwhile."""
        # The latest of each kind: a worker that a suspect has killed never takes its word back.
        latest = {
            (condition.service, condition.recovering is None): condition
            for condition, offset in self._conditions.values()
            # With every worker down, nobody moves `silent_before`.
            if offset >= self.silent_before and condition.at > now - 4 * SILENT_SECONDS
        }
        return list(latest.values())

    def notice_silence(self) -> bool:
        """Call when the registry has been read to its end. Whether `silent` has changed."""
        heard = self._last_heard.items()
        silent = {name for name, record in heard if 0 <= record.offset < self.silent_before}
        silent -= {self._own_service}
        changed, self.silent = silent != self.silent, silent
        return changed

    def find(self, capability: str) -> Registration | None:
        return self._serving.get(capability)

    def serving(self) -> list[Registration]:
        return [self._serving[name] for name in sorted(self._serving)]

    def open_for_calls(self, capability: str) -> Registration | None:
        return None if capability in self.paused else self.find(capability)

    def is_served(self, capability: str) -> bool:
        found = self.open_for_calls(capability)
        return found is not None and found.service not in self.silent

    def hint(self, capability: str) -> str:
        """What to tell someone who has called a capability that is not registered."""
        return f"no service offers {capability}{self.suggestion(capability)}"

    def suggestion(self, capability: str) -> str:
        """The end of a sentence that names the nearest registered capability, if any is near."""
        if capability in self._serving:
            return ""
        if capability not in self._suggestions:
            if len(self._suggestions) >= _MAX_UNSERVED_REMEMBERED:
                self._suggestions.clear()
            names = {name.lower(): name for name in self._serving}
            near = get_close_matches(capability.lower(), names, 1, _LEAST_LIKENESS)
            self._suggestions[capability] = f" (did you mean {names[near[0]]}?)" if near else ""
        return self._suggestions[capability]

    def note_unserved(self, capability: str) -> bool:
        """True the first time for each name, so that it is logged once."""
        if capability in self._unserved:
            return False
        if len(self._unserved) >= _MAX_UNSERVED_REMEMBERED:
            self._unserved.clear()
        self._unserved.add(capability)
        return True

    def _hear(self, service: str, record: Record) -> bool:
        """Whether the service has come back."""
        self._last_heard[service] = record
        was_silent = service in self.silent
        self.silent.discard(service)
        return was_silent

    def _note_condition(self, condition: Condition, offset: int) -> bool:
        """Whether it names a life of the own service that was not known to be outlived."""
        self._conditions.pop(condition.worker, None)
        if condition.notes:
            self._conditions[condition.worker] = condition, offset
        if len(self._conditions) > _MAX_CONDITIONS:
            del self._conditions[next(iter(self._conditions))]
        if condition.service != self._own_service:
            return False
        news = [life for life in condition.outlived if life not in self.outlived]
        self.outlived = dict.fromkeys([*self.outlived, *news][-MAX_LIVES_TOLD:])
        return bool(news)

    def _choose(self, capability: str) -> None:
        self._suggestions.clear()
        self._serving.pop(capability, None)
        for entry in self.registrations.values():
            if entry.capability == capability:
                self._serving[capability] = entry
