"""Gives each viewer a run's events: first from the index, and then as they come."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field

from callmesh_gateway.index.database import Database
from callmesh_gateway.index.events import Frame, frames_after

MAX_VIEWERS = 2000
MAX_WAITING_BYTES = 1_000_000
_PAGE = 200
_KEEP_ALIVE_SECONDS = 15.0
# An agent's last events travel apart from its caller's, and can come just after the run's end.
_LAST_WORDS_SECONDS = 0.2
_LOOK_SECONDS = 0.25


class FellBehind(Exception):
    """The viewer is too slow. It can come back, and go on from its last event."""


class _Viewer:
    def __init__(self) -> None:
        self.waiting: deque[Frame] = deque()
        self.size = 0
        self.news = asyncio.Event()


@dataclass
class Subtree:
    """Picks out the events at or below one run, and notices its end.

    Another run can have had the same id: of another capability, or before `since`.
    """

    root: str
    run_id: str
    capability: str
    since: float
    ended_at: float | None = None
    position: int = -1
    _below: set[str] = field(default_factory=set)

    def sift(self, frames: list[Frame]) -> list[Frame]:
        new = [frame for frame in frames if frame.position > self.position]
        self.position = new[-1].position if new else self.position
        return [frame for frame in new if frame.at >= self.since and self._takes(frame)]

    def _takes(self, frame: Frame) -> bool:
        if frame.call_id != self.run_id:
            if is_ours := frame.parent == self.run_id or frame.parent in self._below:
                self._below.add(frame.call_id)
            return is_ours
        if frame.parent is None and frame.capability != self.capability:
            return False
        if frame.kind in ("called", "ended"):  # a run that is retried is called again
            self.ended_at = time.time() if frame.kind == "ended" else None
        return True


class Viewers:
    """`current_at` gives the time at which the index last had all that Kafka did."""

    def __init__(self, database: Database, current_at: Callable[[], float]) -> None:
        self.count = 0
        self._database = database
        self._current_at = current_at
        self._of_tree: dict[str, set[_Viewer]] = {}

    def publish(self, frames: list[Frame]) -> None:
        for frame in frames:
            for viewer in self._of_tree.get(frame.root, ()):
                viewer.size += len(frame.body)
                if viewer.size <= MAX_WAITING_BYTES:
                    viewer.waiting.append(frame)
                viewer.news.set()

    async def follow(
        self, tree: Subtree, after: int = -1, *, has_ended: bool = False
    ) -> AsyncGenerator[list[Frame], None]:
        """Batches of events until the run ends, or `FellBehind`. An empty one is a sign of life.

        `has_ended` is for a run whose last event may be past its retention.
        """
        began = time.time()
        with self._counted():
            # From the start, since only earlier events say what is below the run, and if it ended.
            while page := frames_after(self._database.db, tree.root, tree.position, _PAGE):
                if batch := [frame for frame in tree.sift(page) if frame.position > after]:
                    yield batch
                await asyncio.sleep(0)
            # Nothing was awaited since that empty page, so what it lacked is yet to be published.
            with self._watching(tree.root) as viewer:
                while True:
                    is_ending = has_ended or tree.ended_at is not None
                    seconds = _LAST_WORDS_SECONDS if is_ending else _KEEP_ALIVE_SECONDS
                    frames = tree.sift(await _next_batch(viewer, seconds))
                    yield [frame for frame in frames if frame.position > after]
                    ended_at = tree.ended_at or (began if has_ended else math.inf)
                    if not viewer.waiting and self._current_at() > ended_at + _LAST_WORDS_SECONDS:
                        return

    async def follow_once_indexed(
        self, find: Callable[[], tuple[Subtree, bool] | None], after: int = -1
    ) -> AsyncGenerator[list[Frame], None]:
        """Gives only signs of life until `find` has the subtree, and whether its run has ended."""
        with self._counted():
            looks = 0
            while (found := find()) is None:
                if (looks := looks + 1) % int(_KEEP_ALIVE_SECONDS / _LOOK_SECONDS) == 0:
                    yield []
                await asyncio.sleep(_LOOK_SECONDS)
        async with aclosing(self.follow(found[0], after, has_ended=found[1])) as batches:
            async for batch in batches:
                yield batch

    @contextmanager
    def _counted(self) -> Iterator[None]:
        self.count += 1
        try:
            yield
        finally:
            self.count -= 1

    @contextmanager
    def _watching(self, root: str) -> Iterator[_Viewer]:
        viewer = _Viewer()
        self._of_tree.setdefault(root, set()).add(viewer)
        try:
            yield viewer
        finally:
            self._of_tree[root].discard(viewer)
            if not self._of_tree[root]:
                del self._of_tree[root]


async def _next_batch(viewer: _Viewer, seconds: float) -> list[Frame]:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await viewer.news.wait()
    if viewer.size > MAX_WAITING_BYTES:
        raise FellBehind
    frames, viewer.size = list(viewer.waiting), 0
    viewer.waiting.clear()
    viewer.news.clear()
    return frames
