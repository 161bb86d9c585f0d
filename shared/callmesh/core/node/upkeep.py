"""One partition's chores: what its rows on disk need when no message names them."""

from functools import partial

from callmesh.core.agents.jobs import Jobs
from callmesh.core.runs.runs import Runs
from callmesh.core.serving.early import Early
from callmesh.core.serving.lines import Lines
from callmesh.core.serving.questions import Questions
from callmesh.core.serving.schedules import Schedules
from callmesh.core.state.agenda import Agenda
from callmesh.core.state.indexed_rows import Entry
from callmesh.core.state.numbered import delete_all
from callmesh.core.state.partition_state import PartitionState
from callmesh.protocol.names import Changelog


class Upkeep:
    def __init__(
        self,
        state: PartitionState,
        lines: Lines,
        runs: Runs,
        jobs: Jobs,
        questions: Questions,
        early: Early,
        schedules: Schedules,
    ) -> None:
        self._state = state
        self._lines = lines
        self._runs = runs
        self._jobs = jobs
        self._questions = questions
        self._early = early
        self._schedules = schedules
        self._agendas = {
            "due": Agenda(state, "state", "due", self._on_due),
            "expiry": Agenda(state, "state", "expiry", partial(self._expire, "state")),
        }
        self._history = Agenda(state, "history", "expiry", partial(self._expire, "history"))
        state.table.state.on_timed = self._on_timed
        state.table.history.on_timed = lambda _, when: self._history.note(when)

    def begin(self) -> None:
        self._lines.add(self._state, lambda key: self._owner_of(key).admit(key))
        for agenda in self._agendas.values():
            agenda.look_ahead()
        self._renew_soon("state")
        self._schedules.follow_code()
        # This may be the code that parked runs were waiting for, or one that needs no approval.
        for index in self._state.table.state.tallies:
            kind, _, capability = index.partition("/")
            if kind == "parked" or (kind == "unapproved" and not self._needs_approval(capability)):
                self._try_each_again(index, "")

    def on_history_read(self) -> None:
        self._history.look_ahead()
        self._renew_soon("history")

    def drop(self) -> None:
        self._lines.drop(self._state.partition)
        self._state.table.state.on_timed = self._state.table.history.on_timed = lambda *_: None

    def _owner_of(self, key: str) -> Runs | Jobs:
        return self._runs if key.startswith("run/") else self._jobs

    def _on_timed(self, index: str, when: float) -> None:
        if index in self._agendas:
            self._agendas[index].note(when)
        else:
            self._lines.note(self._state.partition, index, when)

    def _on_due(self, key: str) -> None:
        match key.partition("/")[0]:
            case "question":
                self._questions.expire(key)
            case "schedule":
                self._schedules.on_due(key)
            case "mailbox":
                self._runs.mailboxes.on_due(key)
            case _:
                self._owner_of(key).on_due(key)

    def _expire(self, changelog: Changelog, key: str) -> None:
        if key.startswith("early/"):
            self._early.expire(key)
            return
        self._state.table.delete_from(changelog, key)
        kind, _, name = key.partition("/")
        if kind == "run":
            self._state.delete_entries(key, 0)
        if kind in ("run", "job"):
            delete_all(self._state.table, f"step/{key}")
        elif kind == "memory":
            delete_all(self._state.table, f"conversation/{name}")

    def _renew_soon(self, changelog: Changelog) -> None:
        """So that compaction takes what is in clear, under an old key, or erased."""
        if self._state.table.rows(changelog).first("outdated"):
            self._state.set_chore(f"renew {changelog}", 0, partial(self._renew, changelog))

    def _renew(self, changelog: Changelog) -> None:
        self._state.table.renew_outdated(changelog)
        self._renew_soon(changelog)

    def _needs_approval(self, capability: str) -> bool:
        definition = self._state.world.service._definition(capability)
        return definition is not None and definition.approval is not None

    def _try_each_again(self, index: str, after: str) -> None:
        if entry := next(self._state.table.state.scan(index, after), None):
            self._state.set_chore(index, 0, partial(self._try_again, index, entry))

    def _try_again(self, index: str, entry: Entry) -> None:
        self._owner_of(entry.key).try_again(entry.key)
        self._try_each_again(index, str(entry))
