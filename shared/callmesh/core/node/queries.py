"""Answers a query from one partition's table, with a bounded amount of work."""

import heapq
from collections.abc import Iterator
from itertools import groupby, islice
from typing import get_args

from callmesh.core.state.indexed_rows import Entry, IndexedRows
from callmesh.core.state.indexes import asked_by
from callmesh.core.state.table import PartitionTable
from callmesh.protocol.limits import MAX_VALUE_BYTES
from callmesh.protocol.messages import Query, RunState, RunStatus
from callmesh.protocol.reports import Found, Report
from callmesh.protocol.rows import (
    CallRow,
    JobRow,
    QuestionRow,
    Row,
    RunRow,
    decode_row,
    entry_key,
    row_key,
)
from callmesh.protocol.status import held_letters, status_of

_MAX_ENTRIES = 5000
_MAX_DECODED = 1000
_MAX_BYTES = 4_000_000


class _Reading:
    """A page ends with the run at which it has decoded too much, that run's calls included."""

    def __init__(self, table: PartitionTable) -> None:
        self.table = table
        self._rows = self._bytes = 0

    @property
    def is_spent(self) -> bool:
        return self._rows >= _MAX_DECODED or self._bytes >= _MAX_BYTES

    def row(self, key: str) -> Row | None:
        if (value := self.table.get(key)) is None:
            return None
        self._rows += 1
        self._bytes += len(value)
        return decode_row(key, value)


def reports_for(
    query: Query, service: str, table: PartitionTable, *, with_secrets: bool = False
) -> list[Report]:
    """More than one, if what was found does not fit in a record, or is under data keys."""
    table.settle()
    found, after = _by_id(query, table) if query.ids else _newest(query, table)
    reports = [Report(query_id=query.call_id, service=service, partition=table.number)]
    size = 0
    for each in found:
        if (outcome := each.row.outcome) and not with_secrets:
            shown = each.row.request.shown_output(outcome.output)
            each.masked, outcome.output = shown != outcome.output, shown
        more = len(each.model_dump_json(exclude_none=True).encode())
        data_key = None if _has_no_text(each) else each.row.request.data_key
        if size and (size + more > MAX_VALUE_BYTES or data_key != reports[-1].data_key):
            _begin_another(reports)
            size = 0
        reports[-1].found.append(each)
        reports[-1].data_key, size = data_key, size + more
    if reports[-1].data_key:  # the last must arrive, even if that key is erased
        _begin_another(reports)
    reports[-1].next, reports[-1].reading_history = after, table.is_reading("history")
    return reports


def _begin_another(reports: list[Report]) -> None:
    reports.append(reports[-1].model_copy(update={"found": [], "data_key": None}))
    reports[-2].continued = True


def _has_no_text(found: Found) -> bool:
    """Most runs in a list, which then need no report and no key each."""
    outcome = found.row.outcome
    return outcome is not None and outcome.failure is None and outcome.output is None


def _readable(table: PartitionTable) -> list[IndexedRows]:
    return [table.state] if table.is_reading("history") else [table.state, table.history]


def _kinds(query: Query, table: PartitionTable) -> set[tuple[str, str, str]]:
    """The row types, groups and capabilities that the table has any of, and the query allows."""
    tallies = (name.split("/") for rows in _readable(table) for name in rows.tallies)
    return {
        (name[0], name[1], name[2])
        for name in tallies
        if name[0] in ("run", "job") and query.capability in (None, name[2])
    }


def _by_id(query: Query, table: PartitionTable) -> tuple[list[Found], str | None]:
    kinds = sorted({(kind, capability) for kind, _, capability in _kinds(query, table)})
    found, reading = [], _Reading(table)
    for call_id in sorted(call_id for call_id in set(query.ids) if call_id > query.after):
        for key in (row_key(*kind, call_id) for kind in kinds):
            if each := _describe(reading, key, output=True):
                found.append(each)
        if reading.is_spent:
            return found, call_id
    return found, None


def _newest(query: Query, table: PartitionTable) -> tuple[list[Found], str | None]:
    found: list[Found] = []
    wanted = query.capability and row_key("", query.capability, "")
    reading = _Reading(table)
    entries = islice(_entries(query, table), _MAX_ENTRIES if query.limit else 0)
    for number, entry in enumerate(entries, 1):
        if not wanted or entry.key.startswith(wanted, len("run")):
            each = _describe(reading, entry.key, output=False)
            if each and each.status in (query.statuses or get_args(RunStatus)):
                found.append(each)
        if number == _MAX_ENTRIES or reading.is_spent or len(found) == query.limit:
            return found, str(entry)
    return found, None


def _entries(query: Query, table: PartitionTable) -> Iterator[Entry]:
    groups = {group for _, group, _ in _kinds(query, table)}
    if query.statuses:
        may_be_resident = set(query.statuses) & set(get_args(RunState))
        groups &= {*query.statuses, *(["resident"] if may_be_resident else [])}
    indexes = [f"listed/{group}" for group in sorted(groups)]
    if query.key is not None:
        indexes = [row_key("keyed", query.key)]
    scans = (rows.scan(index, query.after) for rows in _readable(table) for index in indexes)
    return (entry for entry, _ in groupby(heapq.merge(*scans)))  # a row can be in both changelogs


def _describe(reading: _Reading, key: str, *, output: bool) -> Found | None:
    """None for an agent's call that a run made."""
    table, row = reading.table, reading.row(key)
    if not (isinstance(row, RunRow) or (isinstance(row, JobRow) and row.request.parent is None)):
        return None
    request, calls, question = row.request, [], None
    if row.outcome is None:
        for index in row_key("parts", request.capability, request.call_id), asked_by(request):
            for _, part in table.state.scan(index):
                match other := reading.row(part):
                    case CallRow():
                        calls.append(other)
                    case QuestionRow():
                        question = other
    is_begun = row.outcome is None and table.get(entry_key(key, 0)) is not None
    status, detail = status_of(row, calls, question, is_begun)
    request.input, row.reply_to = None, []
    if isinstance(row, JobRow):
        row.tries = None
    if row.outcome is not None:
        row.outcome.traceback = None
        row.outcome.output = row.outcome.output if output else None
    return Found(row=row, status=status, detail=detail, held_letters=held_letters(calls))
