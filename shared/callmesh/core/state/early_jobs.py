"""Local jobs that have begun ahead of their call's commit."""

from collections import deque

from callmesh.protocol.rows import JobRow


class EarlyJobs:
    def __init__(self) -> None:
        self._uncommitted: deque[tuple[int, JobRow]] = deque()  # by the batch of their call
        self._has_news = False

    def add(self, batch: int, row: JobRow) -> None:
        self._uncommitted.append((batch, row))
        self._has_news = True

    def take_news(self) -> bool:
        """Whether any was added since it was last asked."""
        has_news, self._has_news = self._has_news, False
        return has_news

    def on_committed(self, batch: int) -> None:
        while self._uncommitted and self._uncommitted[0][0] <= batch:
            self._uncommitted.popleft()[1].is_committed = True

    def on_rolled_back(self) -> None:
        self._uncommitted.clear()
