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
from callmesh.adapters._frameworks.tool_errors import rebuilt, stored
from callmesh.adapters._frameworks.waits import Answer, Wait
from callmesh.agent_context import AgentContext
from callmesh.errors import TerminalError
from callmesh.protocol.names import digest
from callmesh.protocol.values import Json, clip
from callmesh.steps import EVENT_CHARACTERS

_MAX_SHOWN_ARGUMENTS = 1000
_ANSWER = "answer/"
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
    _answers: dict[str, dict[str, Answer]] = field(default_factory=dict)  # by place, then by wait
    _claimed: set[str] = field(default_factory=set)  # the answers that this leg has asked for
    _failures: dict[str, Exception] = field(default_factory=dict)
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
        is_tool: bool = False,
    ) -> Any:
        """Steps with the same `label` and `where` are numbered.

        One that fails gives its number back. So a framework's retry, or its fallback to another
        model, is the same step, and a replay has its result at the first try. A tool's error is
        kept instead, if the agent goes on from it, and a replay raises it again.
        """
        steps = self.ctx._steps
        place = self._place(label, where)
        number, self._uses[place] = self._uses[place], self._uses[place] + 1
        failure = f"failure/{place}/{number}"
        if row := steps.finished.get(failure):
            raise rebuilt(row.value)
        try:
            with self.stopping():
                return await steps.once(label, f"{where}/{number}", given, work, shown)
        except BaseException as error:
            if is_tool and isinstance(error, Exception):
                self._failures[failure] = error
            elif self._uses[place] == number + 1:
                self._uses[place] = number
            raise

    def keep_failures(self) -> None:
        """The agent has gone on, to its model or to a wait."""
        while self._failures:
            name, error = self._failures.popitem()
            self.ctx._steps.append(name, Json.of(stored(error)), "a tool's error")

    def awaits_replay(self, label: str, where: str) -> bool:
        """Whether an earlier leg finished that step, and this one has yet to come to it."""
        is_finished = self.ctx._steps.has_finished(label, f"{where}/0")
        return is_finished and not self._uses[self._place(label, where)]

    def _place(self, label: str, where: str) -> str:
        current = self.ctx._steps.current
        return digest(current and current.name, label, where)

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

    def count(self, *alike: object) -> int:
        """How often this leg has come to such a thing, this time included."""
        self._uses[place := id_of(*alike)] += 1
        return self._uses[place]

    # Waits.

    async def keep(self, answers: Mapping[str, Answer]) -> None:
        """A leg is given only the newest answers. The others are among the steps."""
        steps = self.ctx._steps
        for name, row in steps.finished.items():
            if name.startswith(_ANSWER):
                self._add(name.removeprefix(_ANSWER), Answer.model_validate(row.value))
        for key, answer in answers.items():
            self._add(key, answer)
            if (name := _ANSWER + key) not in steps.finished:
                steps.append(name, Json.of(answer.model_dump(exclude_none=True)), "an answer")
        await steps.log.wait()

    def _add(self, key: str, answer: Answer) -> None:
        self._answers.setdefault(key.partition(".")[0], {})[key] = answer

    def answer_to(self, wait: Wait) -> Answer | None:
        """Without one, the leg will end with that wait."""
        self._claimed.add(wait.id)
        return self.await_answer(wait)

    def await_answer(self, wait: Wait) -> Answer | None:
        """As `answer_to`, for someone other than the code that will use it."""
        if (answer := self._answers.get(wait.id.partition(".")[0], {}).get(wait.id)) is None:
            self.waits[wait.id] = wait
        return answer

    @property
    def has_answers(self) -> bool:
        return bool(self._answers)

    def refusal_at(self, where: object) -> Answer | None:
        """A refusal holds even if the agent would no longer ask."""
        answers = self._answers.get(id_of(where), {}).values()
        return next((answer for answer in answers if answer.value is False), None)

    def has_unclaimed_at(self, where: object) -> bool:
        return bool(self._answers.get(id_of(where), {}).keys() - self._claimed)

    def approval_of(
        self, where: object, tool: str, arguments: Any, number: int = 0, **more: Any
    ) -> Answer | None:
        """It holds only for that tool with those arguments."""
        call = _call_in_words(tool, arguments)
        context = {"tool": tool, "arguments": arguments} | {k: v for k, v in more.items() if v}
        return self.ask(
            where, f"Allow {call}?", context, kind="approval", about=(tool, arguments, number)
        )

    def ask(
        self, where: object, text: str, context: Any, about: object = None, **more: Any
    ) -> Answer | None:
        details: dict[str, Any] = {"kind": "question", "queue": self.queue} | more
        return self.answer_to(
            Wait(id=wait_id(where, about), text=text, data=plain(context), **details)
        )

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


def wait_id(where: object, about: object) -> str:
    """`where` is its place in the turn, and `about` what it asks there."""
    return f"{id_of(where)}.{id_of(about)}"


def id_of(*parts: object) -> str:
    return digest(to_json(plain(parts)))


def plain(value: Any) -> Any:
    """JSON data, for people and models to read. Nothing is read back from it."""
    return to_jsonable_python(value, fallback=str, bytes_mode="base64", inf_nan_mode="strings")


def _call_in_words(tool: str, arguments: Any) -> str:
    return f"{tool}({clip(to_json(plain(arguments)).decode(), _MAX_SHOWN_ARGUMENTS)})"
