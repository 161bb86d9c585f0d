"""One leg of one turn, as a framework's adapter sees it."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import to_json, to_jsonable_python

from callmesh.adapters._frameworks.conversation import Conversation
from callmesh.adapters._frameworks.metering import Meter
from callmesh.adapters._frameworks.waits import Answer, Wait
from callmesh.agent_context import AgentContext
from callmesh.errors import TerminalError
from callmesh.protocol.names import digest
from callmesh.protocol.values import Json, clip
from callmesh.steps import EVENT_CHARACTERS

_MAX_SHOWN_ARGUMENTS = 1000
CURRENT: ContextVar["Turn | None"] = ContextVar("callmesh turn", default=None)


class Paused(Exception):
    """The agent cannot go on until its turn's waits are answered."""


@dataclass(eq=False)
class Turn:
    ctx: AgentContext
    prompt: Any
    arguments: Mapping[str, Any]  # for the framework's own run method
    has_own_arguments: bool  # they were made for this leg, so no other call shares them
    thread: str  # the key, or else the run's id
    conversation: Conversation | None
    meter: Meter
    queue: str
    streams: bool
    waits: dict[str, Wait] = field(default_factory=dict)
    # Frameworks wrap or swallow what is raised inside them, so a reason to stop is also kept here.
    stopped: TerminalError | None = None
    _answers: dict[str, Answer] = field(default_factory=dict)
    _uses: Counter[str] = field(default_factory=Counter)

    # Steps.

    async def step(
        self,
        label: str,
        where: str,
        work: Callable[[], Awaitable[Any]],
        *,
        given: str | None = None,
        shown: Callable[[Any], Any] = lambda value: value,
    ) -> Any:
        """Steps with the same `label` and `where` are numbered.

        One that fails gives its number back. So a framework's retry, or its fallback to another
        model, is the same step, and a replay has its result at the first try.
        """
        steps = self.ctx._steps
        place = digest(steps.current and steps.current.name, label, where)
        number, self._uses[place] = self._uses[place], self._uses[place] + 1
        try:
            with self.stopping():
                return await steps.once(label, f"{where}/{number}", given, work, shown)
        except BaseException:
            if self._uses[place] == number + 1:
                self._uses[place] = number
            raise

    @contextmanager
    def stopping(self) -> Iterator[None]:
        """Nothing begins after a `TerminalError`."""
        self.raise_if_stopped()
        try:
            yield
        except TerminalError as error:
            self.stop(error)
            raise

    def stop(self, error: TerminalError) -> None:
        self.stopped = self.stopped or error

    def raise_if_stopped(self) -> None:
        if self.stopped is not None:
            raise self.stopped

    def numbered(self, *where: object) -> str:
        """Names the next of several things that are alike."""
        self._uses[place := id_of(*where)] += 1
        return f"{place}/{self._uses[place]}"

    # Waits.

    async def keep(self, answers: Mapping[str, Answer]) -> None:
        """A leg is given only the newest answers. The others are among the steps."""
        steps = self.ctx._steps
        for wait_id, answer in answers.items():
            self._answers[wait_id] = answer
            if (name := f"answer/{wait_id}") not in steps.finished:
                steps.append(name, Json.of(answer.model_dump(exclude_none=True)), "an answer")
        await steps.log.wait()

    def answer_to(self, wait: Wait) -> Answer | None:
        """Without one, the leg will end with that wait."""
        if row := self.ctx._steps.finished.get(f"answer/{wait.id}"):
            return Answer.model_validate(row.value)
        if wait.id not in self._answers:
            self.waits[wait.id] = wait
        return self._answers.get(wait.id)

    def approval_of(self, where: object, tool: str, arguments: Any, **more: Any) -> Answer | None:
        """It holds only for that tool with those arguments."""
        call = _call_in_words(tool, arguments)
        context = {"tool": tool, "arguments": arguments} | {k: v for k, v in more.items() if v}
        return self.ask((where, tool, arguments), f"Allow {call}?", context, kind="approval")

    def ask(self, where: object, text: str, context: Any, **more: Any) -> Answer | None:
        details: dict[str, Any] = {"kind": "question", "queue": self.queue} | more
        return self.answer_to(Wait(id=id_of(where), text=text, data=plain(context), **details))

    # Viewers.

    def say(self, kind: Literal["token", "thinking"], text: str) -> None:
        """A model that does not stream gives more at once than an event can hold."""
        for at in range(0, len(text), EVENT_CHARACTERS):
            self.ctx._emit(kind, text[at : at + EVENT_CHARACTERS])

    def show_call(self, tool: str, arguments: Any) -> str:
        self.ctx.progress(text := _call_in_words(tool, arguments))
        return text


def current_turn(tool: str) -> Turn:
    if (turn := CURRENT.get()) is None:
        raise RuntimeError(f"tool {tool} calls the mesh, so its agent must be run by serve()")
    return turn


def id_of(*parts: object) -> str:
    return digest(to_json(plain(parts)))


def plain(value: Any) -> Any:
    """JSON data, for people and models to read. Nothing is read back from it."""
    return to_jsonable_python(value, fallback=str, bytes_mode="base64", inf_nan_mode="strings")


def _call_in_words(tool: str, arguments: Any) -> str:
    return f"{tool}({clip(to_json(plain(arguments)).decode(), _MAX_SHOWN_ARGUMENTS)})"
