"""Watches the event loop from a thread."""

import asyncio
import logging
import signal
import sys
import sysconfig
import threading
import traceback
from pathlib import Path
from types import FrameType

from callmesh.core.workflow.loop import RunLoop, Stuck
from callmesh.definitions import AgentDefinition
from callmesh.kafka.host import Fail
from callmesh.runtime import handlers
from callmesh.runtime.logs import CURRENT_JOB

log = logging.getLogger("callmesh.worker")

STEP_SECONDS = 10
LOOP_SECONDS = 120
AGENT_SECONDS = 2

_REMINDER_SECONDS = 60
_ADVICE = "await there, or make the handler a plain `def`, which runs in a thread"
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    f"{Path(__file__).parent.parent}/",
    "<",  # frozen modules
)


class LoopBlocked(Exception):
    pass


class Watchdog:
    """Interrupts a workflow that never waits, which parks its run, names an agent that blocks
    the loop, and ends a worker that stays blocked.

    It counts its own wake-ups and not the time, so a process that was suspended is not blamed.
    """

    def __init__(self, fail: Fail) -> None:
        self._fail = fail
        self._loop = asyncio.get_running_loop()
        self._main_thread = threading.get_ident()
        self._silent_seconds = 0
        self._turn: tuple[RunLoop, int] | None = None
        self._turn_seconds = 0
        self._agent_of_task: str | None = None
        self._wake_ups = 0
        self._named_at: dict[str, int] = {}  # by agent
        self._closing = threading.Event()
        signal.signal(signal.SIGALRM, self._look)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def close(self) -> None:
        self._closing.set()

    def _watch(self) -> None:
        while not self._closing.wait(1):
            self._wake_ups += 1
            self._silent_seconds += 1
            if self._silent_seconds == 1:
                self._loop.call_soon_threadsafe(self._answer)
            elif self._silent_seconds > LOOP_SECONDS:
                self._give_up()
            else:
                if self._silent_seconds > AGENT_SECONDS:
                    self._name_agent()
                signal.pthread_kill(self._main_thread, signal.SIGALRM)

    def _name_agent(self) -> None:
        frame = sys._current_frames()[self._main_thread]
        agent = _agent_in(frame) or self._agent_of_task
        if (
            agent
            and self._wake_ups > self._named_at.get(agent, -_REMINDER_SECONDS) + _REMINDER_SECONDS
        ):
            self._named_at[agent] = self._wake_ups
            log.warning(
                "agent %s is blocking the event loop at %s, which stops this whole worker: %s",
                *(agent, _users_line(frame), _ADVICE),
            )

    def _give_up(self) -> None:
        frame = sys._current_frames()[self._main_thread]
        what = f"the event loop was blocked for {LOOP_SECONDS} s"
        if agent := _agent_in(frame) or self._agent_of_task:
            what += f" by agent {agent}, at {_users_line(frame)} ({_ADVICE})"
        self._fail(LoopBlocked(f"{what}:\n{''.join(traceback.format_stack(frame, 5))}"))

    def _answer(self) -> None:
        self._silent_seconds, self._turn, self._agent_of_task = 0, None, None

    def _look(self, _number: int, frame: FrameType | None) -> None:
        """Runs in the main thread, wherever that is."""
        loop = asyncio._get_running_loop()
        # A task that a handler has made has its context, and none of its frames.
        self._agent_of_task = job[0].capability if (job := CURRENT_JOB.get()) else None
        turn = (loop, loop.headway) if isinstance(loop, RunLoop) else None
        self._turn_seconds = self._turn_seconds + 1 if turn and turn == self._turn else 1
        self._turn = turn
        if turn and frame and self._turn_seconds >= STEP_SECONDS:
            where = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            raise Stuck(f"it ran for {STEP_SECONDS} s without waiting for anything, at {where}")


def _agent_in(frame: FrameType) -> str | None:
    """Needs nothing of the main thread, which may be in a call that no signal interrupts."""
    for caller, _ in traceback.walk_stack(frame):
        if caller.f_globals is vars(handlers):
            agent = caller.f_locals.get("agent")
            if isinstance(agent, AgentDefinition):
                return agent.capability.name
    return None


def _users_line(frame: FrameType) -> str:
    """The innermost line outside any library. For an installed service, the handler's own."""
    lines = []
    for caller, number in traceback.walk_stack(frame):
        if caller.f_globals is vars(handlers):
            break
        lines.append(f"{caller.f_code.co_filename}:{number}")
    fallback = (
        lines[-1] if lines and _agent_in(frame) else f"{frame.f_code.co_filename}:{frame.f_lineno}"
    )
    return next((line for line in lines if not line.startswith(_LIBRARIES)), fallback)
