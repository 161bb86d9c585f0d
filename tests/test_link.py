"""How transactions are sized and timed, and which failures a worker recovers from."""

import pytest
from confluent_kafka import KafkaError, KafkaException

from callmesh.core.state.batch import MAX_BATCH_BYTES
from callmesh.errors import BrokerUnreachable, SetupError
from callmesh.kafka.link import Link
from callmesh.kafka.membership import Evicted
from callmesh.kafka.recovery import Recoveries

TIMEOUT, STEP_BYTES = 6.0, 46_000_000


def after_carrying(bytes_per_second):
    link = Link(TIMEOUT)
    for _ in range(10):
        link.note_commit(link.batch_bytes, link.batch_bytes / bytes_per_second)
    return link


@pytest.mark.parametrize("rate", [200_000, 1_000_000, 5_000_000, 100_000_000])
def test_a_batch_fits_the_usual_timeout_and_the_biggest_step_fits_its_own(rate):
    link = after_carrying(rate)
    assert link.batch_bytes == pytest.approx(min(rate * TIMEOUT / 4, MAX_BATCH_BYTES), rel=0.05)
    assert link.timeout_for(link.batch_bytes) == TIMEOUT
    assert link.timeout_for(STEP_BYTES) > STEP_BYTES / rate


def test_small_transactions_say_nothing_of_the_link():
    link = after_carrying(100_000_000)
    link.note_commit(1000, 5)
    link.note_failure(1000, TIMEOUT)
    assert link.batch_bytes == MAX_BATCH_BYTES


def test_a_step_gets_through_after_the_link_has_slowed_a_hundredfold():
    link, failures = after_carrying(100_000_000), 0
    while (timeout := link.timeout_for(STEP_BYTES)) < STEP_BYTES / 1_000_000:
        link.note_failure(STEP_BYTES, timeout)
        failures += 1
        assert failures <= 2


@pytest.mark.parametrize(
    ("error", "recovers"),
    [
        (Evicted(), True),
        (BrokerUnreachable("no answer"), True),
        (KafkaException(KafkaError(KafkaError.ILLEGAL_GENERATION)), True),
        (KafkaException(KafkaError(KafkaError.MSG_SIZE_TOO_LARGE)), False),
        (SetupError("no right"), False),
        (KeyError("a bug"), False),
    ],
)
def test_a_worker_recovers_only_from_what_may_pass(error, recovers):
    assert Recoveries().allows(error, 0) is recovers


def test_a_worker_that_keeps_recovering_starts_afresh():
    recoveries = Recoveries()
    for second in range(20):
        assert recoveries.allows(Evicted(), second)
        recoveries.begin(second)
    assert (recoveries.allows(Evicted(), 20), recoveries.allows(Evicted(), 601)) == (False, True)
