"""The A2A tasks that a gateway remembers.

A task is only a view of a run. Sending its message again finds the run from any gateway. It holds
the run's input and output, so it is not given out once the run has been erased.
"""

from collections import OrderedDict
from dataclasses import dataclass

from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.tasks import InMemoryTaskStore

from callmesh_gateway.gateway import Run
from callmesh_gateway.index import erasures
from callmesh_gateway.index.database import Database

_MAX_TASKS = 10_000
_MAX_BYTES = 256_000_000


@dataclass
class _Known:
    size: int = 0
    data_key: str | None = None
    is_erased: bool = False


class RecentTasks(InMemoryTaskStore):
    def __init__(self, database: Database) -> None:
        super().__init__()
        self._database = database
        self._known: OrderedDict[str, _Known] = OrderedDict()  # oldest first
        self._size = 0

    def note(self, task_id: str, run: Run) -> None:
        known = self._known.setdefault(task_id, _Known())
        known.data_key, known.is_erased = run.data_key or known.data_key, run.is_erased

    async def save(self, task: types.Task, context: ServerCallContext) -> None:
        await super().save(task, context)
        known, size = self._known.setdefault(task.id, _Known()), task.ByteSize()
        self._size, known.size = self._size + size - known.size, size
        self._known.move_to_end(task.id)
        while len(self._known) > _MAX_TASKS or self._size > _MAX_BYTES:
            task_id, oldest = self._known.popitem(last=False)
            self._size -= oldest.size
            await self.delete(task_id, context)

    async def get(self, task_id: str, context: ServerCallContext) -> types.Task | None:
        await self._drop_if_erased(task_id, context)
        return await super().get(task_id, context)

    async def list(
        self, params: types.ListTasksRequest, context: ServerCallContext
    ) -> types.ListTasksResponse:
        for task_id in [*self._known]:
            await self._drop_if_erased(task_id, context)
        return await super().list(params, context)

    async def _drop_if_erased(self, task_id: str, context: ServerCallContext) -> None:
        """What is known of it stays, since a task that is still under way is saved again."""
        known = self._known.get(task_id)
        if known and (known.is_erased or erasures.is_erased(self._database.db, known.data_key)):
            await self.delete(task_id, context)
