"""Redrives or discards each dead letter once, however many people ask at the same moment.

Every gateway and command writes under one transactional id. Taking that id ends whatever its last
holder was writing, so the list of handled letters that is read next is complete. If someone else
takes it before the commit, Kafka refuses the commit, and the list is read again.
"""

from collections.abc import Callable, Iterator, Sequence

import tenacity

from callmesh.kafka.cluster import Cluster
from callmesh.kafka.operations import Fenced, Group, write_in_groups
from callmesh.kafka.reader import from_beginning, read_all
from callmesh.protocol.records import Record
from callmesh.views.letters import handled_in
from callmesh.views.redrive import Plan, handled_before

_PATIENCE_SECONDS = 60.0


def carry_out(
    cluster: Cluster,
    plans: list[Plan],
    announce: Callable[[list[Plan]], Sequence[Record]] = lambda _: (),
) -> list[Plan]:
    """Returns the plans as they turned out. `announce` gives records for the first transaction."""
    outcome = plans

    def groups() -> Iterator[Group]:
        nonlocal outcome
        starts = from_beginning(cluster, cluster.settings.topics.handled)
        handled = handled_in(read_all(cluster, starts))
        todo = [plan for plan in plans if plan.records and plan.letter_id not in handled]
        # An earlier try may have been committed, in whole or in part.
        ours = {record.value for plan in plans for record in plan.records[-1:]}
        theirs = {name: note for name, note in handled.items() if note.encode() not in ours}
        outcome = [
            handled_before(theirs[p.letter_id]) if p.letter_id in theirs else p for p in plans
        ]
        has_begun = len(theirs) < len(handled)
        if todo and not has_begun:
            yield Group(announce(todo))
        yield from (Group(plan.records) for plan in todo)

    tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Fenced),
        wait=tenacity.wait_random_exponential(0.5, max=5),
        stop=tenacity.stop_after_delay(_PATIENCE_SECONDS),
        reraise=True,
    )(lambda: write_in_groups(cluster.clients, groups(), f"{cluster.clients.prefix}.dead-letters"))
    return outcome
