"""Runs the agent handlers that the core starts, and reports how each ended."""

import asyncio
import contextvars
import inspect
import logging
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from callmesh.agent_context import AgentContext, BatchContext
from callmesh.core.state.effects import Begin
from callmesh.core.state.traces import Span, span_of_work
from callmesh.definitions import AgentDefinition
from callmesh.errors import LimitPassed, OverBudget, StepLost, TerminalError, Unavailable
from callmesh.protocol.blobs import BlobStore, is_reference, reference_in
from callmesh.protocol.events import Draft
from callmesh.protocol.messages import AgentEvent, Failure, Outcome, Request
from callmesh.protocol.rows import JobRow
from callmesh.protocol.secrets import hide, secrets_in
from callmesh.protocol.steps import StepRow
from callmesh.protocol.values import BadValue, clip_traceback, explain, text_of, traceback_of
from callmesh.runtime.agent_events import Reporter
from callmesh.runtime.big_inputs import BigInputs
from callmesh.runtime.logs import CURRENT_JOB, CURRENT_SECRETS, frames_of, ids_of, is_concealing
from callmesh.runtime.resources import Resources
from callmesh.service import Service
from callmesh.step_log import StepLog

log = logging.getLogger("callmesh.agent")

_MAX_RETRY_AFTER = 7 * 86_400.0
_STRAGGLER_SECONDS = 10.0


@dataclass(slots=True)
class _Execution:
    agent: AgentDefinition
    task: asyncio.Task[None]
    contexts: list[AgentContext]
    stopped_at: float | None = None


class Handlers:
    def __init__(
        self,
        service: Service,
        resources: Resources,
        clock: Callable[[], float],
        on_event: Callable[[Draft], None],
        on_finished: Callable[[str, list[Outcome]], None],
        on_relayed: Callable[[JobRow, list[AgentEvent], bool], None],
        on_steps: Callable[[str, list[StepRow]], None],
        enter_span: Callable[[Span], None] | None = None,
        store: BlobStore | None = None,
    ) -> None:
        """`on_relayed` is given an early request's events, and whether they are its last."""
        self._on_relayed = on_relayed
        self._on_steps = on_steps
        self._store = store
        self._big_inputs = BigInputs(store)
        # By execution: for each request that is early, its job's row and its events.
        self._early: dict[str, list[tuple[JobRow, Reporter]]] = {}
        self._enter_span = enter_span
        self._service = service
        self._resources = resources
        self._clock = clock
        self._on_event = on_event
        self._on_finished = on_finished
        self._executions: dict[str, _Execution] = {}
        self._threads = {
            name: ThreadPoolExecutor(agent.concurrency, name)
            for name, agent in service._agents.items()
            if not _is_async(agent.handler)
        }

    @property
    def tasks(self) -> list[asyncio.Task[None]]:
        return [execution.task for execution in self._executions.values()]

    @property
    def has_early(self) -> bool:
        return bool(self._early)

    def begin(self, begin: Begin) -> None:
        agent, now, contexts, early = begin.agent, self._clock(), [], []
        secrets: set[str] = set()
        loop = asyncio.get_running_loop()
        open_log = partial(self._open_log, begin, loop)
        for request, row in zip(begin.requests, begin.rows, strict=True):
            if request.secrets:
                secrets |= request.carried_secrets()
            publish = None if request.is_early else self._on_event
            reporter = Reporter(self._service.name, begin.execution, secrets, self._clock, publish)
            contexts.append(
                AgentContext(
                    request, self._resources, reporter.report, now, open_log, secrets, self._store
                )
            )
            if publish is None:
                early.append((row, reporter))
        # A fresh context, so that no handler sees variables of the step that started it.
        variables = contextvars.Context()
        variables.run(CURRENT_SECRETS.set, secrets)
        if len(contexts) == 1:  # a batch belongs to no one call
            variables.run(CURRENT_JOB.set, (begin.requests[0], begin.rows[0]))
            if self._enter_span:
                variables.run(self._enter_span, span_of_work(begin.rows[0]))
        task = loop.create_task(self._execute(begin, contexts), context=variables)
        self._executions[begin.execution] = _Execution(agent, task, contexts)
        if early:
            self._early[begin.execution] = early

    def on_kept(self, execution_id: str, count: int) -> None:
        if execution := self._executions.get(execution_id):
            execution.contexts[0]._steps.log.on_committed(count)

    def relay_events(self, older_than: float) -> None:
        """Of the handlers that are still running."""
        for early in self._early.values():
            for row, reporter in early:
                if (at := reporter.oldest_at) is not None and at <= older_than:
                    self._on_relayed(row, reporter.take(), False)

    def stop(self, execution_id: str) -> None:
        execution = self._executions.get(execution_id)
        if execution is not None and execution.stopped_at is None:
            execution.stopped_at = self._clock()
            for context in execution.contexts:
                context._cancelled = True
                _close_steps(context)
            execution.task.cancel()
            # A task that is cancelled before its first step runs none of its code.
            execution.task.add_done_callback(lambda _: self._end(execution_id, None))

    def stop_all(self) -> None:
        for execution_id in self._executions:
            self.stop(execution_id)
        for threads in self._threads.values():
            threads.shutdown(wait=False, cancel_futures=True)

    def wedged(self, seconds: float) -> str | None:
        """An agent whose every slot has been held for that long by a handler that was stopped."""
        since = self._clock() - seconds
        late = [e.agent for e in self._executions.values() if (e.stopped_at or math.inf) < since]
        for name, agent in self._service._agents.items():
            if sum(other is agent for other in late) >= agent.concurrency:
                return name
        return None

    def _open_log(self, begin: Begin, loop: asyncio.AbstractEventLoop) -> StepLog:
        if begin.agent.batch_size is not None:
            raise TerminalError("a batch cannot take steps: declare it with service.agent")
        if begin.earlier is None:
            name = self._service.name
            raise TerminalError(
                f"steps need format 2, and service {name} is in format 1: "
                "run `callmesh topics provision --upgrade`, and restart its workers"
            )
        return StepLog(begin.execution, begin.requests[0], begin.earlier, loop, self._on_steps)

    async def _execute(self, begin: Begin, contexts: list[AgentContext]) -> None:
        """It reports its own end, as a callback would come a turn of the loop later."""
        try:
            if begin.earlier and begin.earlier.steps:
                contexts[0]._steps.carry_usage()
            outcomes = await self._attempt(begin, contexts)
        except asyncio.CancelledError:
            self._end(begin.execution, None)
            raise
        self._end(begin.execution, outcomes)

    def _end(self, execution_id: str, outcomes: list[Outcome] | None) -> None:
        if (execution := self._executions.pop(execution_id, None)) is None:
            return
        _close_steps(execution.contexts[0])
        self._big_inputs.release(execution_id)
        if outcomes is None:
            failure = Failure(kind="error", message="the handler was cancelled", retryable=True)
            outcomes = [Outcome(failure=failure) for _ in execution.contexts]
        for row, reporter in self._early.pop(execution_id, ()):
            self._on_relayed(row, reporter.take(), True)
        self._on_finished(execution_id, outcomes)

    async def _attempt(self, begin: Begin, contexts: list[AgentContext]) -> list[Outcome]:
        agent = begin.agent
        outcomes: dict[AgentContext, Outcome] = {}
        valid, values = [], []
        for context in contexts:
            try:
                if is_reference(context._request.input):
                    values.append(await self._big_input(begin, context))
                else:
                    values.append(agent.capability._decode_input(context._request.input_json))
                valid.append(context)
                context._emit("started")
            except BadValue as error:
                failure = Failure(kind=error.kind, message=str(error), may_have_happened=False)
                outcomes[context] = Outcome(failure=failure).without(CURRENT_SECRETS.get())
            except Unavailable as error:
                failure = _failure(error).model_copy(update={"may_have_happened": False})
                outcomes[context] = Outcome(failure=failure)
        if valid:
            results = await self._results(agent, valid, values)
            for context, result in zip(valid, results, strict=True):
                if steps := context._opened_steps:
                    await steps.wind_up(_patience_after(result, agent))
                outcome = await _outcome(agent, context, result)
                outcomes[context] = outcome.without(CURRENT_SECRETS.get())
        return list(map(outcomes.__getitem__, contexts))

    async def _big_input(self, begin: Begin, context: AgentContext) -> Any:
        capability, request = begin.agent.capability, context._request
        ref = context._blobs.note(reference_in(request.input))
        value = await self._big_inputs.load(begin.execution, ref, capability._the_input)
        if request.secrets:
            context._secrets |= secrets_in(value.data(), request.secrets.input)
        return capability._decode_input(value)

    async def _results(
        self, agent: AgentDefinition, contexts: list[AgentContext], values: list[Any]
    ) -> Sequence[Any]:
        """An output or an exception for each input."""
        try:
            if agent.batch_size is None:
                return [await self._call(agent, contexts[0], values[0])]
            results = list(await self._call(agent, BatchContext(contexts), values))
            if len(results) != len(contexts):
                raise ValueError(f"the batch gave {len(results)} results for {len(values)} inputs")
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:  # SystemExit too: a handler must not end the worker
            if not isinstance(error, TerminalError | Unavailable):
                _log_error(agent, contexts[0]._request, error)
            if isinstance(error, TerminalError) and len(contexts) > 1:
                # It may be about one input only. Retries go one at a time, and will tell.
                return [RuntimeError(f"its batch failed: {text_of(error)}")] * len(contexts)
            return [error] * len(contexts)
        return results

    def _call(self, agent: AgentDefinition, context: object, value: object) -> Any:
        """Returns something to await."""
        threads = self._threads.get(agent.capability.name)
        if threads is None:
            return agent.handler(context, value)
        return self._call_in(threads, agent, context, value)

    async def _call_in(
        self, threads: ThreadPoolExecutor, agent: AgentDefinition, context: object, value: object
    ) -> Any:
        in_context = contextvars.copy_context().run
        running = asyncio.wrap_future(threads.submit(in_context, _in_thread, agent, context, value))
        try:
            result = await asyncio.shield(running)
        except asyncio.CancelledError:
            # A thread cannot be interrupted, so it keeps its slot until it returns.
            await asyncio.gather(running, return_exceptions=True)
            raise
        return await result if inspect.isawaitable(result) else result


def _patience_after(result: Any, agent: AgentDefinition) -> float:
    """For steps that are still running. They may be waiting for the one that failed."""
    if not isinstance(result, Exception) or isinstance(result, TerminalError):
        return 0.0
    return min(_STRAGGLER_SECONDS, (agent.attempt_timeout or math.inf) / 10)


def _close_steps(context: AgentContext) -> None:
    if context._opened_steps:
        context._opened_steps.log.close()


def _log_error(agent: AgentDefinition, request: Request, error: BaseException) -> None:
    name, ids = agent.capability.name, ids_of(request)
    secrets = CURRENT_SECRETS.get()
    if is_concealing():
        log.warning("%s raised\n%s", name, frames_of(error), extra=ids)
    elif secrets or request.secrets:  # here, so that no log handler is given them
        log.warning("%s raised\n%s", name, hide(traceback_of(error), secrets), extra=ids)
    else:
        log.warning("%s raised", name, exc_info=error, extra=ids)


def _in_thread(agent: AgentDefinition, context: object, value: object) -> Any:
    if isinstance(context, AgentContext):
        context._thread = threading.current_thread()
    try:
        return agent.handler(context, value)
    except StopIteration as error:  # a future refuses to carry this one, and would never end
        raise RuntimeError("the handler raised StopIteration") from error


def _is_async(handler: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (handler, type(handler).__call__)))


async def _outcome(agent: AgentDefinition, context: AgentContext, result: Any) -> Outcome:
    if isinstance(result, BaseException):
        is_expected = isinstance(result, TerminalError | Unavailable)
        trace = None if is_expected else _traceback(result)
        return Outcome(failure=_failure(result), usage=context._usage, traceback=trace)
    try:
        outcome, blobs = Outcome(usage=context._usage), context._blobs
        written = agent.capability._encode_output(result, has_store=blobs.has_store)
        outcome.output_json = await blobs.saved(written)
    except BadValue as error:
        return Outcome(failure=Failure(kind=error.kind, message=str(error)), usage=context._usage)
    except Exception as error:  # checking an output runs its own code, which can raise anything
        failure = _failure(TerminalError(f"its output cannot be checked: {explain(error)}"))
        trace = _traceback(error)
        return Outcome(failure=failure, usage=context._usage, traceback=trace)
    return outcome


def _traceback(error: BaseException) -> str:
    return clip_traceback(hide(traceback_of(error), CURRENT_SECRETS.get()))


def _failure(error: BaseException) -> Failure:
    # Hidden now, since a failure cuts its message short, and half a secret cannot be found.
    is_expected = isinstance(error, TerminalError | Unavailable)
    message = hide(text_of(error) if is_expected else explain(error), CURRENT_SECRETS.get())
    if isinstance(error, Unavailable):
        retry_after = min(error.retry_after, _MAX_RETRY_AFTER)
        return Failure(kind="unavailable", message=message, retryable=True, retry_after=retry_after)
    if isinstance(error, TerminalError):
        kind = "budget" if isinstance(error, OverBudget) else "terminal"
        kind = "limit" if isinstance(error, LimitPassed) else kind
        kind = "blob" if isinstance(error, StepLost) else kind
        return Failure(kind=kind, message=message)
    return Failure(kind="error", message=message, retryable=True)
