"""What every run shares: a scratch folder, workers with tickets flowing, waiting, the verdict."""

import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from chaos import topics
from chaos.checker import Entry, Verdict, check
from chaos.fleet import SERVICES, Fleet
from chaos.traffic import PARTITIONS, Traffic

PATIENCE_SECONDS = 180
ALL_PARTITIONS = set(range(PARTITIONS))
# It is calm when no more tickets are open than arrive in this time.
_CALM_SECONDS = 5
_DRAINING_RATE = 3

_began = time.monotonic()


def say(text: object) -> None:
    print(f"{time.monotonic() - _began:5.0f} s  {text}".replace("\n", "\n" + " " * 9), flush=True)


def require(holds: object, miss: str) -> None:
    if not holds:
        raise SystemExit(f"MISSED: {miss}")


def wait_for(what: str, condition: Callable, seconds: float = PATIENCE_SECONDS):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        require(time.monotonic() < deadline, f"waited {seconds:.0f} s for {what}")
        time.sleep(0.25)
    return value


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder that is kept, with every log, only if the run fails."""
    folder = Path(tempfile.mkdtemp(prefix="callmesh-chaos-"))
    try:
        yield folder
    except BaseException:
        say(f"The logs are in {folder}")
        raise
    shutil.rmtree(folder)


class Rig:
    """The workload in a namespace of its own."""

    def __init__(
        self, address: str, folder: Path, namespace: str, env: dict[str, str] | None = None
    ) -> None:
        self.address, self.namespace, self.folder = address, namespace, folder / namespace
        self.folder.mkdir()
        self.fleet = Fleet(address, namespace, self.folder, env or {})
        self.traffic: Traffic | None = None
        self.open_letters: Callable[[list[Entry]], list[Entry]] = list  # or decrypts them

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.fleet.close()
        if self.traffic:
            self.traffic.close()

    def start_workers(self, each: int) -> None:
        for service in SERVICES * each:
            self.fleet.start(service)
        self.wait_for_groups()

    def start_traffic(self, seed: int, rate: float, limit: int) -> None:
        self.traffic = Traffic(self.address, self.namespace, seed, rate, limit)

    def wait_for(self, what: str, condition: Callable):
        return wait_for(what, lambda: self.fleet.check_alive() or condition())

    def wait_for_groups(self) -> None:
        self.wait_for("every worker to join", lambda: all(map(self.fleet.owners, SERVICES)))

    def wait_for_service(self, service: str, partitions: set[int], since: float) -> float:
        return self.wait_for(
            f"partitions {sorted(partitions)} of {service} to serve",
            lambda: self.traffic.served_again(service, partitions, since),
        )

    def wait_for_calm(self) -> None:
        """Until every worker has joined, no backlog is left, and every partition serves."""
        self.wait_for_groups()
        rate = self.traffic.rate
        usual = rate * _CALM_SECONDS
        # A machine that only just keeps up would never clear a backlog at the full rate.
        self.traffic.rate = min(rate, _DRAINING_RATE)
        while (backlog := self.traffic.outstanding) > usual:
            # How long a backlog takes depends on the machine, but it must keep shrinking.
            less = max(backlog - 1000, usual)
            self.wait_for("the backlog to shrink", lambda n=less: self.traffic.outstanding <= n)
        self.traffic.rate, since = rate, time.monotonic()
        for service in SERVICES:
            self.wait_for_service(service, ALL_PARTITIONS, since)

    def finish(self, quiet_seconds: float = 90) -> Verdict:
        """Waits for the last results, or until none has come for a while. Then asks the checker."""
        self.traffic.stop_sending()
        left, progress_at = self.traffic.outstanding, time.monotonic()
        while left and time.monotonic() - progress_at < quiet_seconds:
            time.sleep(0.25)
            if self.traffic.outstanding < left:
                left, progress_at = self.traffic.outstanding, time.monotonic()
        self.fleet.check_alive()
        self.fleet.close()  # so that nothing can be written after the checker has read
        tickets, results, letters = (
            list(topics.read(self.address, f"{self.namespace}.{name}"))
            for name in ("tickets", "results", "dlq")
        )
        # When a broker dies, librdkafka can take a new epoch and write one of our records again.
        # The checker reads what Kafka holds, so to it that is one more repeat.
        sent, held = self.traffic.records, Counter(ticket.value for ticket in tickets)
        require(sent <= held, f"Kafka lacks {(sent - held).total():,} input records")
        require(held.keys() == sent.keys(), "Kafka holds input records that were never sent")
        effects = (self.folder / "effects.log").read_text()
        return check(tickets, results, self.open_letters(letters), effects)
