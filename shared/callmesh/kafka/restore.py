"""Reads what a new owner needs: the group's offsets, and the changelogs past its store."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from callmesh.core.node.node import Node
from callmesh.core.state.checkpoint import LogFacts
from callmesh.core.state.table import Part
from callmesh.kafka.connection import Connection
from callmesh.kafka.reader import Reader
from callmesh.kafka.tuning import DAY_MS, number_in
from callmesh.protocol.names import Changelog
from callmesh.protocol.records import Place, Record, TopicChanged


class Survey(NamedTuple):
    offsets: dict[Place, int]
    ahead: dict[Place, str]
    logs: dict[Part, LogFacts]


def survey(connection: Connection, places: Sequence[Place], partitions: Collection[int]) -> Survey:
    """Blocks."""
    cluster, topic_ids = connection.cluster, connection.topic_ids
    # First, because it waits for the last owner's open transaction to end one way or the other.
    offsets = topic_ids.starting_offsets(places, connection.origins)
    changelogs: list[Changelog] = ["state", "history"] if connection.has_history else ["state"]
    parts = {Place(connection.topic(c), n): (c, n) for c in changelogs for n in partitions}
    configs = cluster.configs([connection.topic(changelog) for changelog in changelogs])
    beginnings, ends, logs = cluster.beginnings(parts), cluster.ends(parts), {}
    for place, (changelog, number) in parts.items():
        floor = topic_ids.floors.get(number, 0) if changelog == "state" else 0
        start = max(beginnings[place], floor if floor <= ends[place] else 0)
        kept = deletions_kept_seconds(configs[place.topic])
        logs[changelog, number] = LogFacts(topic_ids.id_of(place.topic), start, ends[place], kept)
    return Survey(offsets, topic_ids.ahead, logs)


def deletions_kept_seconds(config: Mapping[str, str]) -> float:
    """A service that hides the setting has not let us shorten it from Kafka's default."""
    kept_ms = number_in(config, "delete.retention.ms")
    return (DAY_MS if kept_ms is None else kept_ms) / 1000


async def read_changelogs(
    connection: Connection,
    node: Node,
    starts: Mapping[Part, int],
    logs: Mapping[Part, LogFacts],
    store: Callable[[], Awaitable[None]],
) -> int:
    """Gives the node the parts' records, and returns how many. `store` flushes each chunk."""
    began, count = time.monotonic(), 0
    for part, start in starts.items():
        if start >= logs[part].end:
            node.read(part, [], start)
    unread = {Place(connection.topic(c), n): (c, n) for c, n in starts if node.is_reading((c, n))}
    if not unread:
        return 0
    places = {place: starts[part] for place, part in unread.items()}
    thread = ThreadPoolExecutor(1, "restore")  # handlers can fill the loop's own pool
    in_thread = partial(asyncio.get_running_loop().run_in_executor, thread)
    reader = await in_thread(
        partial(Reader, connection.cluster, places, lasting=False, strict=True)
    )
    try:
        while unread:
            chunk: defaultdict[Place, list[Record]] = defaultdict(list)
            for record in await in_thread(reader.poll_many):
                chunk[record.place].append(record)
            for place, part in list(unread.items()):
                _check_no_deletion_was_missed(place.topic, logs[part], time.monotonic() - began)
                node.read(part, chunk[place], reader.reached[place])
                count += len(chunk[place])
                if not node.is_reading(part):
                    del unread[place]
            await store()
    finally:
        thread.submit(reader.close)
        thread.shutdown(wait=False)
    return count


def _check_no_deletion_was_missed(topic: str, log: LogFacts, seconds: float) -> None:
    """A reader that is slower than compaction can see a row, and not that it was deleted."""
    if seconds >= log.deletions_kept_seconds:
        raise TopicChanged(
            f"reading {topic} took {seconds:.1f} s, and deletions stay for "
            f"{log.deletions_kept_seconds:g} s: raise its delete.retention.ms"
        )
