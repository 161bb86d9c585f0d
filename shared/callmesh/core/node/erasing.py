"""Ends the work that is under an erased data key, and deletes its rows.

The key is already gone from the blob store, so its records in Kafka are beyond anyone. What is left
is this worker's own copy, and the runs that are open. A row says that the job is unfinished until
it is done, the history's part included, so a crash leaves nothing behind.
"""

from dataclasses import replace

from callmesh.core.agents.jobs import Jobs
from callmesh.core.runs.runs import Runs
from callmesh.core.state.batch import AT_ONCE
from callmesh.core.state.indexes import under
from callmesh.core.state.numbered import delete_all
from callmesh.core.state.partition_state import PartitionState
from callmesh.protocol.erasure import erased_failure, erased_request
from callmesh.protocol.messages import Cancel, Outcome, Request
from callmesh.protocol.names import Changelog
from callmesh.protocol.rows import (
    DeferredRow,
    DetachedRow,
    ErasureRow,
    JobRow,
    MemoryRow,
    RunRow,
    decode_row,
    row_key,
)
from callmesh.protocol.steps import ConversationRow


class Erasing:
    def __init__(self, state: PartitionState, runs: Runs, jobs: Jobs) -> None:
        self._state = state
        self._table = state.table
        self._runs = runs
        self._jobs = jobs

    def begin(self, data_keys: list[str]) -> None:
        self._table.settle()
        for data_key in data_keys:
            self._state.world.note_erased(data_key)
            if self._table.is_reading("history") or self._first_under(data_key):
                self._state.put(row_key("erasure", data_key), ErasureRow())
        self._go_on()

    def on_record_of(self, request: Request) -> None:
        """A repeat of an erased record has brought its text back, under a key of its own."""
        world, data_key = self._state.world, request.data_key
        if data_key and (row := self._runs.find(request)) and row.request.erased:
            world.after_commit(lambda: world.effects.to_erase.append(data_key))

    def resume(self) -> None:
        """Before any run of the partition can take a step, and again once the history is read."""
        if self._table.state.first("erasures"):
            self._state.set_timer("erasing", None, AT_ONCE, self._go_on)

    def _go_on(self) -> None:
        for key in self._state.keys_in("erasures"):
            data_key = key.removeprefix("erasure/")
            self._state.world.note_erased(data_key)
            while found := self._first_under(data_key):
                if self._state.world.is_batch_full:
                    self.resume()
                    return
                self._erase(*found)
            if not self._table.is_reading("history"):
                self._state.delete(key)

    def _first_under(self, data_key: str) -> tuple[Changelog, str] | None:
        self._table.settle()
        if entry := self._table.state.first(under(data_key)):
            return "state", entry.key
        is_read = not self._table.is_reading("history")
        entry = self._table.history.first(under(data_key)) if is_read else None
        return ("history", entry.key) if entry else None

    def _erase(self, changelog: Changelog, key: str) -> None:
        table = self._table
        if changelog == "history" and table.state.get(key) is not None:  # that row has taken over
            table.delete_from(changelog, key)
            return
        match row := decode_row(key, table.rows(changelog).get(key) or b""):
            case RunRow() | JobRow():
                self._erase_work(key, row)
            case DeferredRow(message=Request() as request):
                self._state.put(key, replace(row, data_key=None, message=erased_request(request)))
            case DetachedRow(request=request):
                cancel = Cancel(capability=request.capability, call_id=request.call_id)
                self._runs.detached.cancel(cancel)
            case MemoryRow() | ConversationRow():  # no piece of a conversation stands alone
                name = "/".join(key.split("/")[1:3])
                table.delete(f"memory/{name}")
                delete_all(table, f"conversation/{name}")
                table.delete_from(changelog, key)
            case _:
                table.delete_from(changelog, key)

    def _erase_work(self, key: str, row: RunRow | JobRow) -> None:
        """Its row stays, without any text, so that a repeat still starts nothing."""
        if row.outcome is None:
            (self._runs if isinstance(row, RunRow) else self._jobs).erase(key)
        else:
            row.request = erased_request(row.request)
            row.outcome = Outcome(failure=erased_failure(), usage=row.outcome.usage)
            self._state.put(key, row)
        if isinstance(row, RunRow):
            self._state.delete_entries(key, 0)
        delete_all(self._table, f"step/{key}")
