"""Runs tasks with dependencies. A failure takes down only what its task's author has chosen."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic import BaseModel

from callmesh import CallFailed, Offer, TerminalError, Topic, WorkflowContext
from callmesh.patterns import _tasks
from callmesh.patterns._notices import Notice, notice_of
from callmesh.patterns._steps import find_offers, name_of
from callmesh.patterns._task_work import TaskWork
from callmesh.patterns._tasks import Report, Task, reach
from callmesh.patterns._undoing import Undo, undo_all

# A notice waits this long for the tasks that are running, so that it can say how they ended.
_NOTICE_SECONDS = 5.0
_OPEN = ("waiting", "running", "deferred")
_ENDED = ("done", "failed", "skipped", "undone")

Replan = Callable[[Mapping[str, Report], Sequence[Task]], Awaitable[Sequence[Task] | None]]


class PlanResult(BaseModel):
    complete: bool
    reports: dict[str, Report]


async def run_plan(
    ctx: WorkflowContext,
    tasks: Sequence[Task],
    *,
    notify: Topic | Callable[[Notice], object] | None = None,
    replan: Replan | None = None,
    max_replans: int = 3,
    max_parallel: int = 32,
) -> PlanResult:
    """Raises `PlanError`, before anything runs, if the plan cannot work.

    `notify` gets a `Notice` when a task is deferred. After tasks end, `replan` gets the reports so
    far and the tasks that have not begun, and may return others to take their place. A plan that
    is cancelled undoes what it has done.
    """
    if max_parallel < 1:
        raise ValueError("max_parallel must be 1 or more")
    plan = _Plan(ctx, notify, max_parallel)
    await plan.take_on(tasks)
    try:
        await plan.run(replan, max_replans)
    except (Exception, asyncio.CancelledError):
        await ctx.uninterrupted(plan.abandon())
        raise
    reports = {name: work.report for name, work in plan.works.items()}
    return PlanResult(complete=all(r.status == "done" for r in reports.values()), reports=reports)


class _Plan:
    def __init__(
        self,
        ctx: WorkflowContext,
        notify: Topic | Callable[[Notice], object] | None,
        max_parallel: int,
    ) -> None:
        self.works: dict[str, TaskWork] = {}
        self._ctx = ctx
        self._notify = notify
        self._max_parallel = max_parallel
        self._offers: dict[str, Offer] = {}
        self._running: dict[str, asyncio.Task[None]] = {}
        self._rollbacks: list[asyncio.Task[None]] = []
        self._doomed: set[str] = set()
        self._changed = asyncio.Event()
        self._told: dict[str, Any] = {}
        self._drawn_as: dict[str, str] = {}
        self._notice_due: float | None = None

    async def take_on(self, tasks: Sequence[Task]) -> None:
        """In place of the tasks that have not begun."""
        begun = {name: work for name, work in self.works.items() if name in self._running}
        _tasks.check_graph([*(work.task for work in begun.values()), *tasks])
        offers = await find_offers(self._ctx, _tasks.capabilities_in(tasks))
        _tasks.check_offers(tasks, offers)
        self._offers |= offers
        self._doomed &= begun.keys()
        self.works = begun | {t.id: TaskWork(self._ctx, t, self._changed.set) for t in tasks}

    async def run(self, replan: Replan | None, replans_left: int) -> None:
        reviewed = 0
        while True:
            self._changed.clear()
            self._react_to_failures()
            ended = sum(task.done() for task in self._running.values())
            if replan and replans_left and ended > reviewed and not self._is_rolling_back:
                reviewed = ended
                replans_left -= await self._replan(replan)
                continue
            self._start_ready()
            self._show()
            if all(task.done() for task in (*self._running.values(), *self._rollbacks)):
                return
            with suppress(TimeoutError):
                async with asyncio.timeout_at(self._notice_due):
                    await self._changed.wait()

    async def abandon(self) -> None:
        self._begin_rollback(self.works.keys() - self._doomed, "the plan was stopped")
        await asyncio.gather(*self._rollbacks)
        self._draw()

    # Going forward.

    def _with(self, *statuses: str) -> dict[str, TaskWork]:
        return {name: w for name, w in self.works.items() if w.report.status in statuses}

    def _start_ready(self) -> None:
        done = {name: w for name, w in self._with("done").items() if name not in self._doomed}
        busy = sum(not self._running[name].done() for name in self._with("running"))
        for name, work in self._with("waiting").items():
            if busy < self._max_parallel and all(each in done for each in work.task.after):
                busy += 1
                work.report.status = "running"
                results = {each: done[each].report.output for each in work.task.after}
                # A task that is a workflow must leave some budget for those that may run beside it.
                beside = self._with(*_OPEN).keys() - reach([name], self._needed_by())
                with self._ctx.budget(share=1 / (len(beside) + 1)):
                    self._running[name] = self._watch(work.run(results, self._offers))

    def _needed_by(self) -> dict[str, list[str]]:
        needed_by: dict[str, list[str]] = {name: [] for name in self.works}
        for name, work in self.works.items():
            for each in work.task.after:
                needed_by[each].append(name)
        return needed_by

    def _watch(self, work: Any) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._changed.set())
        return task

    async def _replan(self, replan: Replan) -> bool:
        """Whether the plan changed, or would have."""
        reports = {n: w.report.model_copy() for n, w in self.works.items() if n in self._running}
        rest = [work.task for name, work in self.works.items() if name not in self._running]
        try:
            if (tasks := await replan(reports, rest)) is None:
                return False
            await self.take_on(tasks)
        except (CallFailed, TerminalError) as error:
            self._ctx.progress(f"there is no new plan, so the old one goes on: {error}")
        return True

    # Going back.

    @property
    def _is_rolling_back(self) -> bool:
        return not all(task.done() for task in self._rollbacks)

    def _react_to_failures(self) -> None:
        for task in (*self._running.values(), *self._rollbacks):
            if task.done() and not task.cancelled():
                task.result()  # a fault in the author's own code ends the plan
        needs = {name: work.task.after for name, work in self.works.items()}
        needed_by = self._needed_by()
        for name, work in self._with("failed").items():
            if work.compensation and name not in self._doomed:
                base = needs if work.compensation.everything else reach([name], needs)
                self._begin_rollback(reach(base, needed_by) - self._doomed, f"{name} failed")
        for name in [*self._with("failed", "skipped"), *sorted(self._doomed)]:
            for other in reach([name], needed_by) & self._with("waiting").keys():
                self.works[other].mark("skipped", f"it needs {name}")

    def _begin_rollback(self, chosen: Iterable[str], why: str) -> None:
        names = sorted(chosen)
        self._doomed.update(names)
        for name in names:
            if name in self._running:
                self._running[name].cancel()
            else:
                self.works[name].mark("skipped", why)
        rollback = self._roll_back(names, list(self._rollbacks), why)
        self._rollbacks.append(self._watch(self._ctx.uninterrupted(rollback)))

    async def _roll_back(
        self, names: list[str], earlier: list[asyncio.Task[None]], why: str
    ) -> None:
        begun = {name: self.works[name] for name in names if name in self._running}
        if unsettled := [*earlier, *(self._running[name] for name in begun)]:
            await asyncio.wait(unsettled)
        undos = {name: _undo_of(work) for name, work in begun.items()}
        self._draw_as("undoing", *(name for name in undos if undos[name].capability))
        failed = await undo_all(self._ctx, undos, partial(self._draw_as, "undone"))
        for name, work in begun.items():
            self._drawn_as.pop(name, None)
            if name in failed:
                work.mark("failed", f"it could not be undone: {failed[name]}")
            elif work.report.status == "running":  # stopped before its first step
                work.mark("skipped", why)
            elif undos[name].capability and work.report.status != "failed":
                work.mark("undone", why)

    # Telling.

    def _draw_as(self, status: str, *names: str) -> None:
        """A report changes only when its whole rollback ends, which a held undo can put off."""
        self._drawn_as |= dict.fromkeys(names, status)
        self._draw()

    def _draw(self) -> None:
        graph = [
            {
                "id": name,
                "after": work.task.after,
                "by": work.report.by or name_of(work.task.by),
                "status": self._drawn_as.get(name, work.report.status),
            }
            for name, work in self.works.items()
        ]
        if graph != self._told.get("graph"):
            self._told["graph"] = graph
            ended = len(self._with(*_ENDED))
            self._ctx.progress(f"{ended} of {len(graph)} tasks have ended", data={"plan": graph})

    def _show(self) -> None:
        self._draw()
        deferred = self._with("deferred")
        standing = [[*deferred], [*self._with(*_ENDED)], [*self._with("undone")]]
        now = asyncio.get_running_loop().time()
        if not deferred or standing == self._told.get("standing"):
            self._notice_due = None
        elif not self._with("running") or (self._notice_due and now >= self._notice_due):
            self._told["standing"], self._notice_due = standing, None
            self._send(notice_of(self._ctx.run_id, self.works, self._ctx.now()))
        elif self._notice_due is None:
            self._notice_due = now + _NOTICE_SECONDS

    def _send(self, notice: Notice) -> None:
        self._ctx.progress(f"deferred: {', '.join(notice.deferred)}", data={"notice": notice})
        if isinstance(self._notify, Topic):
            self._ctx.publish(self._notify, notice)
        elif self._notify is not None:
            self._notify(notice)


def _undo_of(work: TaskWork) -> Undo:
    task = work.task
    if task.undo is None or not work.may_have_happened:
        return Undo(None, None, task.after)
    own = {} if work.report.output is None else {task.id: work.report.output}
    return Undo(task.undo, work.input_for(task.undo, **own), task.after)
