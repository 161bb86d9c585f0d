"""Finds and lists runs, a page at a time. Every call blocks."""

import heapq
import logging
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

from callmesh.core.state.indexes import newest_first
from callmesh.kafka.asking import Asking, Home
from callmesh.protocol.limits import MAX_RUNS_PER_QUERY
from callmesh.protocol.messages import Query
from callmesh.protocol.reports import Report
from callmesh.protocol.rows import row_key
from callmesh.views.runs import RunView

log = logging.getLogger("callmesh.client")

_AGAIN_SECONDS = 0.25


def by_id(asking: Asking, ids: Collection[str], capability: str | None = None) -> Iterator[RunView]:
    """With their outputs."""
    in_order = sorted(ids)
    for first in range(0, len(in_order), MAX_RUNS_PER_QUERY):
        some = in_order[first : first + MAX_RUNS_PER_QUERY]
        query = Query(call_id="-", ids=some, capability=capability)
        reports = asking.ask(query, asking.homes)
        # An open run is found at once, even by an owner that is still reading its history.
        is_enough = len(some) == 1 and any(report.found for report in reports.values())
        for home, report in reports.items():
            yield from _views(report) if is_enough else _pages(asking, query, home, report)


def newest(asking: Asking, before: RunView | None = None, **wanted: Any) -> Iterator[RunView]:
    """Without their outputs. `wanted` are fields of a `Query`, whose `limit` is a page's size."""
    query = Query(call_id="-", after=_place_of(before) if before else "", **wanted)
    reports = asking.ask(query, asking.homes).items()
    return heapq.merge(*(_pages(asking, query, *each) for each in reports), key=_place_of)


def _pages(asking: Asking, query: Query, home: Home, report: Report) -> Iterator[RunView]:
    while True:
        if report.reading_history and query.needs_history:
            if home.service not in asking.waited_for:
                asking.waited_for.add(home.service)
                log.warning("waiting for a new worker of %s to read its ended runs", home.service)
            time.sleep(_AGAIN_SECONDS)
        else:
            yield from _views(report)
            if report.next is None:
                return
            query = replace(query, after=report.next)
        report = asking.ask(query, [home])[home]


def _views(report: Report) -> Iterable[RunView]:
    return (
        RunView(
            report.service, report.partition, f.row, f.status, f.detail, f.held_letters, f.masked
        )
        for f in report.found
    )


def _place_of(view: RunView) -> str:
    key = row_key(view.row.type, view.capability, view.id)
    return f"{newest_first(view.row.accepted_at)} {key}"
