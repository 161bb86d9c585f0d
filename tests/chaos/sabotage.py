"""For the controls only: patches a worker to break one safeguard, and to meet ambushes.

An ambush is a fault at the worst moment. It is set by making a file of its name, and springs in
the first worker that is about to commit a result.
"""

import signal
import threading
from pathlib import Path

from callmesh.core.serving.request_log import RequestLog
from callmesh.kafka.committer import Committer
from callmesh.kafka.membership import Membership

STALL_BEFORE_BEGIN = "stall-before-begin"
STALL_BEFORE_COMMIT = "stall-before-commit"
DIE_BEFORE_COMMIT = "die-before-commit"


def install(control: str, folder: Path) -> None:
    BREAKS[control]()
    _lay_ambushes(folder)


def _break_fence() -> None:
    """Offsets go out under no generation at all, which a broker takes from anyone."""
    init, commit = Committer.__init__, Committer.commit

    def init_outside_the_group(self, clients, *rest):
        init(self, clients, *rest)
        self.no_generation = clients.member().consumer_group_metadata()

    def commit_under_no_generation(self, batch, eager_replies, _, timeout):
        return commit(self, batch, eager_replies, self.no_generation, timeout)

    Committer.__init__ = init_outside_the_group
    Committer.commit = commit_under_no_generation


def _break_transaction() -> None:
    """Records go out ahead of the rows and offsets that they belong with."""
    commit = Committer.commit

    def commit_in_two_steps(self, batch, *rest):
        self._outbox._sender.send_and_wait(batch.records)
        batch.records = []
        return commit(self, batch, *rest)

    Committer.commit = commit_in_two_steps


def _break_duplicate_check() -> None:
    """A request for finished work is taken for new work."""
    repeat = RequestLog.repeat

    def forget(self, key, row, arrival):
        if row.outcome is None:
            return repeat(self, key, row, arrival)
        row.request = arrival.request
        return True

    RequestLog.repeat = forget


BREAKS = {
    "nothing": lambda: None,
    "fence": _break_fence,
    "transaction": _break_transaction,
    "duplicate-check": _break_duplicate_check,
}


class _SignalsBeforeCommit:
    def __init__(self, producer, number):
        self.wrapped, self._number = producer, number

    def __getattr__(self, name):
        return getattr(self.wrapped, name)

    def commit_transaction(self, seconds):
        self.wrapped.flush(seconds)
        signal.raise_signal(self._number)
        self.wrapped.commit_transaction(seconds)


def _lay_ambushes(folder: Path) -> None:
    commit, lost, committing = Committer.commit, Membership._lost, threading.Lock()

    def springs(ambush):
        try:
            (folder / ambush).unlink()
        except FileNotFoundError:
            return False
        return True

    def commit_into_ambush(self, batch, *rest):
        producer = self._producer
        with committing:
            if any(record.topic.endswith(".results") for record in batch.records):
                if springs(STALL_BEFORE_BEGIN):
                    signal.raise_signal(signal.SIGSTOP)
                elif springs(STALL_BEFORE_COMMIT):
                    self._producer = _SignalsBeforeCommit(producer, signal.SIGSTOP)
                elif springs(DIE_BEFORE_COMMIT):
                    self._producer = _SignalsBeforeCommit(producer, signal.SIGKILL)
            written_up_to = commit(self, batch, *rest)
            self._producer = getattr(self._producer, "wrapped", self._producer)
        return written_up_to

    def lose_late(self, *rest):
        # A woken worker's commit races with the news of its eviction. Here the commit always
        # wins, so that only the fence is left to stop it.
        with committing:
            lost(self, *rest)

    Committer.commit, Membership._lost = commit_into_ambush, lose_late
