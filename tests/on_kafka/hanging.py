"""A supervisor whose first commit of a result never returns, with the transaction left open."""

import threading

from callmesh.kafka import writer
from callmesh.kafka.committer import Committer
from on_kafka.services import FOLDER, supervisor

__all__ = ["supervisor"]

_produce = Committer._produce


def _produce_and_hang_once(committer, record, *arguments):
    _produce(committer, record, *arguments)
    if record.topic.endswith(".results") and not (FOLDER / "hung").exists():
        (FOLDER / "hung").touch()
        threading.Event().wait()


Committer._produce = _produce_and_hang_once
writer.MAX_COMMIT_SECONDS = 5
