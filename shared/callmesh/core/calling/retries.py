"""What follows a failed attempt."""

import zlib
from dataclasses import replace

from callmesh.protocol.base import Usage, add_usage
from callmesh.protocol.limits import MAX_REMEMBERED_FAILURES
from callmesh.protocol.messages import Failure, Request
from callmesh.protocol.retry import Retry
from callmesh.protocol.rows import Tries

# Keeps `Unavailable(retry_after=0)` from becoming a busy loop.
_MIN_WAIT_SECONDS = 0.05
_MAX_DOUBLINGS = 60
_MAX_COUNT = 2**63 - 1


def note_failure(
    tries: Tries, retry: Retry, request: Request, failure: Failure, usage: Usage, now: float
) -> None:
    """Records the failure, and sets `tries.retry_at` to the next try's time, or to None."""
    tries.failures = [*tries.failures, failure][-MAX_REMEMBERED_FAILURES:]
    tries.may_have_happened |= failure.may_have_happened
    tries.usage = add_usage(tries.usage, usage)
    if failure.retry_after is not None:
        tries.retry_at = now + max(failure.retry_after, _MIN_WAIT_SECONDS)
        return
    tries.used += 1
    again = failure.retryable and tries.used < retry.attempts
    tries.retry_at = now + backoff(retry, tries.used, request.call_id) if again else None


def backoff(retry: Retry, failures: int, call_id: str) -> float:
    ceiling = min(retry.backoff * 2.0 ** min(failures - 1, _MAX_DOUBLINGS), retry.max_backoff)
    # Jitter from the id: calls spread out, and the core needs no source of chance.
    chance = zlib.crc32(f"{call_id}/{failures}".encode()) / 2**32
    return ceiling * (1 - chance / 2)


def next_turn(request: Request, failure: Failure | None = None) -> Request:
    """The same request, as a later try than any so far."""
    if failure is None or failure.retry_after is None:
        return replace(request, attempt=min(request.attempt + 1, _MAX_COUNT))
    return replace(request, waits=min(request.waits + 1, _MAX_COUNT))


def final_failure(tries: Tries, failure: Failure) -> Failure:
    """The last failure, speaking for all the attempts."""
    happened = tries.may_have_happened or failure.may_have_happened
    return failure.model_copy(
        update={"may_have_happened": happened, "retryable": False, "retry_after": None}
    )


def timed_out(tries: Tries | None, why: str, *, may_have_happened: bool) -> Failure:
    last = f"; last failure: {tries.failures[-1].message}" if tries and tries.failures else ""
    return Failure(kind="timeout", message=why + last, may_have_happened=may_have_happened)
