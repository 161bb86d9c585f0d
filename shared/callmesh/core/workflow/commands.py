"""What a workflow asks for when it is woken, and the fingerprint that a replay must match."""

from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic_core import to_json

from callmesh.core.workflow.run_values import Misreading, to_record
from callmesh.definitions import Topic
from callmesh.protocol.base import Usage
from callmesh.protocol.messages import Cancel, Failure, Outcome, Request, Response
from callmesh.protocol.names import digest
from callmesh.protocol.priority import Priority
from callmesh.protocol.retry import Retry
from callmesh.protocol.rows import CallRow, Cause, Reaction
from callmesh.protocol.secrets import SecretFields, hide
from callmesh.protocol.value_types import ValueType
from callmesh.protocol.values import Json, canonical_json, clip

_DIGEST_SCHEME = 1
_COMMANDS_SHOWN = 8
_SHOWN_BYTES = 120

RunId = tuple[str, str]  # the workflow, and the run's id


def run_of(call: CallRow) -> RunId:
    return call.workflow, call.request.parent or ""


@dataclass(frozen=True, slots=True)
class Block:
    """A `with ctx.budget(...)`."""

    number: int
    amounts: Usage
    began: float
    seconds: float | None
    share: float | None = None
    lifts: bool = False  # the budgets outside it do not apply


@dataclass(slots=True)
class StartCall:
    call_id: str
    choices: list[str]
    input: Json
    timeout: float | None
    retry: Retry
    blocks: tuple[Block, ...]
    spent: Usage
    watched: bool
    essence: Any  # the input's JSON data, without default values
    secrets: SecretFields | None = None
    previewed: bool = True  # its event shows the start of its input
    shown_whole: bool = True  # another event has all of it, if that is more
    paced: bool = False  # its request waits for a later transaction
    priority: Priority | None = None  # in place of the run's own
    again: bool = False  # an earlier revision of the run has made this call

    @property
    def canonical(self) -> str:
        """Timeouts, retries, budgets and priorities are left out, so they can be tuned."""
        return f"call {self.choices[0]} {canonical_json(self.essence)}"


@dataclass(frozen=True, slots=True)
class CancelCall:
    call_id: str
    canonical: str


@dataclass(frozen=True, slots=True)
class ReadCatalog:
    call_id: str
    allow: list[str]
    canonical: str


@dataclass(frozen=True, slots=True)
class Ask:
    call_id: str
    queue: str
    text: str
    context: Any
    answer_type: ValueType[Any]
    schema: dict[str, Any]
    timeout: float | None
    blocks: tuple[Block, ...]
    spent: Usage
    canonical: str


@dataclass(frozen=True, slots=True)
class Detach:
    request: Request
    canonical: str


@dataclass(frozen=True, slots=True)
class CancelDetached:
    cancel: Cancel
    canonical: str


@dataclass(frozen=True, slots=True)
class Publish:
    topic: Topic
    key: str
    value: bytes
    canonical: str


# These end with an entry in the journal.
Awaited = StartCall | ReadCatalog | Ask
Command = Awaited | CancelCall | Detach | CancelDetached | Publish


def identity_of(command: Command) -> str:
    """Equal when a retried run asks for the same thing as before."""
    if isinstance(command, Ask):
        return digest(command.canonical, command.text, to_json(command.context))
    return digest(command.canonical)


def values_of(commands: Iterable[Command]) -> Iterator[Json]:
    for command in commands:
        if isinstance(command, StartCall):
            yield command.input
        elif isinstance(command, Detach):
            yield command.request.input_json


class Note(NamedTuple):
    """Progress. It is no command, so it can change under open runs."""

    text: str
    data: Any = None


@dataclass(slots=True)
class Ending:
    outcome: Outcome
    failed_at: int | None = None
    memory_before: dict[str, Any] | None = None
    memory: Json | None = None
    # Set if it continues as new, with the outcome's output as its input: its unreceived signals.
    unreceived: list[int] | None = None


@dataclass(slots=True)
class Step:
    commands: list[Command]
    notes: list[Note]
    wake_at: float | None
    ending: Ending | None
    misreadings: list[Misreading]
    secrets: Set[str]
    rules: int
    # To signals, by their asks' ids. Like notes, they can change under open runs.
    answers: list[tuple[str, Response | Failure]]
    crowded: list[str]  # see `runs/mailbox.py`

    @property
    def values(self) -> Iterator[Json | None]:
        """Those that can be big, but for the memory."""
        yield from values_of(self.commands)
        if self.ending and self.ending.outcome.failure is None:
            yield self.ending.outcome.output_json

    def reaction(self, revision: int) -> Reaction:
        texts = [command.canonical for command in self.commands]
        whole = digest(*texts)
        own = whole if len(texts) == 1 else None
        shown = [_show(text, own, self.secrets) for text in texts[:_COMMANDS_SHOWN]]
        if more := len(texts) - len(shown):
            shown.append(f"and {more} more")
        return Reaction(
            digest=f"{_DIGEST_SCHEME}:{whole}",
            commands=shown,
            wake_at=self.wake_at,
            revision=revision,
            rules=self.rules,
            unread=to_record(self.misreadings) if self.misreadings else None,
            crowded=self.crowded or None,
        )

    @property
    def digest(self) -> str:
        return f"{_DIGEST_SCHEME}:{digest(*(command.canonical for command in self.commands))}"

    def repeats(self, recorded: Reaction, *, compare_inputs: bool) -> bool:
        if self.digest == recorded.digest:
            return True
        if compare_inputs or len(self.commands) > _COMMANDS_SHOWN:
            return False
        # A command's first two words are its kind and its target, such as "call search".
        now = [command.canonical.split()[:2] for command in self.commands]
        return now == [text.split()[:2] for text in recorded.commands]

    @property
    def reaction_bytes(self) -> int:
        """About how many its reaction takes in a row."""
        return 2 * _SHOWN_BYTES * (1 + min(len(self.commands), _COMMANDS_SHOWN))


class Unsent(NamedTuple):
    """A step that has been taken, with the entry that it followed."""

    at: float
    cause: Cause
    step: Step


def _show(command: str, known_digest: str | None, secrets: Set[str]) -> str:
    text = clip(hide(command, secrets) if secrets else command, _SHOWN_BYTES)
    # Inputs that differ past the cut must still look different.
    return text if text == command else f"{text} #{(known_digest or digest(command))[:6]}"
