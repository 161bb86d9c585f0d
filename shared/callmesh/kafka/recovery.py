"""Which failures a worker recovers from in its own process, keeping its handlers."""

from collections import deque

from confluent_kafka import KafkaError, KafkaException

from callmesh.errors import BrokerUnreachable
from callmesh.kafka.membership import Evicted

# The same batch would be refused again. A fresh start counts against the work that made it.
_REFUSALS = (
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_TIMESTAMP,
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.POLICY_VIOLATION,
    KafkaError.RECORD_LIST_TOO_LARGE,
)
_MOST_RECOVERIES = 20
_WINDOW_SECONDS = 600.0
_MAX_PAUSE_SECONDS = 2.0
_CALM_SECONDS = 10.0


class Recoveries:
    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=_MOST_RECOVERIES)

    def allows(self, error: BaseException, now: float) -> bool:
        """Not if it keeps happening: some client may then be broken beyond what we renew."""
        if len(self._times) == _MOST_RECOVERIES and now - self._times[0] < _WINDOW_SECONDS:
            return False
        if isinstance(error, KafkaException):
            return error.args[0].code() not in _REFUSALS
        return isinstance(error, BrokerUnreachable | Evicted)

    def begin(self, now: float) -> float:
        """Returns the seconds to wait before taking over again."""
        lately = sum(now - at < _CALM_SECONDS for at in self._times)
        self._times.append(now)
        return min(0.25 * lately**2, _MAX_PAUSE_SECONDS)


def cause_of(error: BaseException) -> str:
    return str(error.args[0].str() if isinstance(error, KafkaException) else error)
