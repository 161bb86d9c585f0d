"""Exceptions. Each type says what happens next."""

from functools import partial
from typing import Any


class TerminalError(Exception):
    """Raised by a handler when trying again cannot help."""


class OverBudget(TerminalError):
    """Raised by an agent that cannot do its work within `ctx.allowance`."""


class LimitPassed(TerminalError):
    """An agent's steps have passed a stated bound. Its call fails with the kind `limit`."""


class StepLost(TerminalError):
    """A finished step's big result is gone. Its call fails with the kind `blob`."""


class ContinuesAsNew(BaseException):
    """Not an `Exception`, so that a workflow's own handlers let it through."""


class Unavailable(Exception):
    """Raised by an agent to be tried again in `retry_after` seconds.

    It uses no attempt, so the call goes on until its timeout.
    """

    def __init__(self, message: str = "unavailable", *, retry_after: float = 5.0) -> None:
        super().__init__(message)
        # Often copied from a header, so a negative or NaN value means "now" and is no error.
        self.retry_after = float(retry_after) if retry_after > 0 else 0.0


class CallFailed(Exception):
    """A call has ended without an output.

    `kind` says why; later releases may add kinds.

    - `error`: the handler raised, on every attempt
    - `terminal`: it raised `TerminalError`
    - `attempt_timeout`: it ran past its `attempt_timeout`
    - `timeout`: the whole call ran past the caller's `timeout`
    - `unavailable`: the service no longer serves the capability, or its topic is gone
    - `invalid`: an input or output does not fit its type, or would not arrive unchanged
    - `limit`: a stated bound was passed
    - `blob`: a big value is missing from the blob store, or has been altered
    - `crashed`: the request kept killing its worker
    - `lost`: its worker died while it was spending from a budget
    - `budget`: a budget cannot pay for it
    - `denied`: a person refused to approve it
    - `deadlock`: it waited for a key whose holder waited for it
    - `cancelled`: someone cancelled the callee
    - `ended`: the run has ended, or continued as new, without answering a signal or a query

    `may_have_happened` is false only when the handler is known not to have done its work.
    """

    def __init__(
        self, message: str, *, capability: str, call_id: str, kind: str, may_have_happened: bool
    ) -> None:
        super().__init__(f"{capability} failed ({kind}): {message}")
        self.message = message
        self.capability = capability
        self.call_id = call_id
        self.kind = kind
        self.may_have_happened = may_have_happened

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would call __init__ without its keywords.
        names = "capability", "call_id", "kind", "may_have_happened"
        return partial(type(self), **{name: getattr(self, name) for name in names}), (self.message,)


class AnswerRefused(ValueError):
    """An answer was not taken. If it was only invalid, the question is still open."""


class SetupError(Exception):
    """A setting, file or topic is wrong. The message is one line that says what to change."""


class BrokerUnreachable(Exception):
    """No Kafka broker answered."""


class StoreDown(Exception):
    """The blob store does not answer, or refuses us. Whoever meets this waits."""
