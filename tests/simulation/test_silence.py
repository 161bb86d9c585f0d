"""Heartbeats under wrong clocks, stalls, lost connections and compaction, second by second."""

import random

import pytest

from callmesh.core.node.pulse import Pulse
from callmesh.core.state.directory import HEARTBEAT_SECONDS, SILENT_SECONDS, Directory
from callmesh.protocol.records import Record
from callmesh.protocol.registry import Heartbeat
from callmesh.testing.log import MemoryLog

STEP_SECONDS = 0.5
NOTICE_SECONDS = SILENT_SECONDS + 3 * HEARTBEAT_SECONDS


class Worker:
    """`trouble` is None, "stalled", "cannot read", "cannot write" or "cut off"."""

    def __init__(self, log, name, skew=0.0):
        self.name, self.skew, self.trouble = name, skew, None
        self.directory = Directory(name)
        self._log, self._pulse = log, Pulse(name, log.topics.registry, self.directory)
        self._position, self._beat_at, self._unsent = 0, log.now, []
        self._read(None)
        self.directory.notice_silence()

    def step(self):
        if self.trouble == "stalled":
            return
        if self._log.now >= self._beat_at:
            self._beat_at = self._log.now + HEARTBEAT_SECONDS
            self._unsent.append(self._pulse.beat(self._log.now + self.skew, []))
        if self.trouble not in ("cannot write", "cut off"):
            self._log.append(self._unsent)
            self._unsent = []
        if self.trouble not in ("cannot read", "cut off"):
            self._read(20)

    def _read(self, most):
        registry = self._log.partition(self._log.topics.registry, 0)
        if records := [record for record in registry if record.offset >= self._position][:most]:
            self._position = records[-1].offset + 1
            self._pulse.follow(records, self._log.now)


def run(log, workers, seconds):
    """Returns every service that some worker took for silent."""
    blamed = set()
    for _ in range(int(seconds / STEP_SECONDS)):
        log.now += STEP_SECONDS
        for worker in workers:
            worker.step()
            blamed |= worker.directory.silent
    return blamed


def compact(log):
    log.compact(log.topics.registry, 0)


@pytest.fixture
def log():
    return MemoryLog("sim", 1)


@pytest.mark.parametrize("seed", range(20))
def test_a_healthy_service_is_never_silent_and_a_dead_one_soon_is(log, seed):
    rng = random.Random(seed)
    skews = 0, 20, -20, 86_400, -86_400
    healthy, *others = workers = [Worker(log, name, rng.choice(skews)) for name in "habc"]
    for _ in range(8):
        troubles = None, "stalled", "cannot read", "cannot write", "cut off"
        for worker in others:
            worker.trouble, worker.skew = rng.choice(troubles), rng.choice(skews)
        assert "h" not in run(log, workers, rng.choice([2, 10, 50]))
        if rng.random() < 0.3:
            compact(log)

    for worker in others:
        worker.trouble = None
    assert "h" not in run(log, workers, 20)
    assert not run(log, others, SILENT_SECONDS - HEARTBEAT_SECONDS)
    run(log, others, NOTICE_SECONDS - SILENT_SECONDS + HEARTBEAT_SECONDS)
    assert [worker.directory.silent for worker in others] == [{"h"}] * 3
    run(log, [healthy, *others], STEP_SECONDS)
    assert not any(worker.directory.silent for worker in others)


@pytest.mark.parametrize("trouble", ["cut off", "stalled"])
def test_after_an_outage_of_everything_the_first_one_back_blames_nobody(log, trouble):
    first, second = workers = [Worker(log, name) for name in "ab"]
    run(log, workers, 30)
    first.trouble = second.trouble = trouble
    run(log, workers, 300)
    first.trouble = None
    assert not run(log, workers, 8)


def test_a_worker_that_catches_up_does_not_act_on_a_silence_that_is_over(log):
    behind, witness, returning = workers = [Worker(log, name) for name in "abc"]
    behind.trouble = "cannot read"
    run(log, workers, 5)
    assert run(log, [behind, witness], 120) == {"c"}
    run(log, [returning, witness], 5)
    behind.trouble = None
    assert not run(log, workers, 10)


def test_a_long_dead_service_is_silent_from_a_workers_start_even_if_it_starts_alone(log):
    workers = [Worker(log, name) for name in ("dead", "a")]
    run(log, workers, 5)
    run(log, workers[1:], NOTICE_SECONDS)
    for _ in range(2):  # the second start has only the first one's word
        compact(log)
        started = Worker(log, "a", skew=-86_400)
        assert started.directory.silent == {"dead"}
        run(log, [started], 1)


def test_an_offset_from_an_earlier_registry_silences_nobody(log):
    workers = [Worker(log, name) for name in "ab"]
    stale = Heartbeat(service="c", at=0, silent_before=10_000)
    log.append([Record(log.topics.registry, 0, stale.key.encode(), stale.encode())])
    assert not run(log, workers, 10)
