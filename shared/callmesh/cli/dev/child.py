"""A child process of `callmesh dev`. The user's code is imported only here, and only once.

It imports libraries ahead of time, which is most of a worker's start, and waits for an order. Then
it either loads a service and becomes its worker, or tries the service against its open runs.
"""

import gc
import importlib
import os
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from callmesh import cli
from callmesh.cli import options
from callmesh.cli.dev.files import is_own, shown
from callmesh.cli.dev.messages import Check, Checked, Failed, Load, Loaded, Serve, Started
from callmesh.cli.dev.tracking import Tracker
from callmesh.cli.replay_check import replay_open_runs
from callmesh.errors import SetupError
from callmesh.loading import load_service
from callmesh.settings import Settings


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    parent, sending = Connection(descriptor), threading.RLock()

    def tell(message: object) -> None:
        with sending, suppress(OSError):  # if the parent has gone, the guardian will end us
            parent.send(message)

    tracker = Tracker(tell)
    tell(Started())
    for name in _next_order(parent):
        with suppress(Exception):  # if the service still needs it, its import will say why
            importlib.import_module(name)
    gc.freeze()  # or the collection with which a worker starts would go through them all
    while not isinstance(order := _next_order(parent), Serve):
        importlib.invalidate_caches()
        try:
            match order:
                case Load():
                    tell(_load(order.target, tracker))
                case Check():
                    tell(_check(order))
        except BaseException as error:  # the user's module may call sys.exit
            tell(_explain(error))
    # A worker starts afresh by running its command line again.
    sys.orig_argv = [sys.executable, "-m", "callmesh", *order.arguments]
    cli.main(order.arguments, "callmesh")


def _next_order(parent: Connection) -> Any:
    try:
        return parent.recv()
    except (EOFError, OSError):  # the parent has gone
        os._exit(0)


def _load(target: str, tracker: Tracker) -> Loaded:
    with tracker.importing():
        service = load_service(target)
    importlib.import_module("callmesh.kafka.worker")  # while the old worker still serves
    example = next(iter(service._workflows or service._agents), None)
    return Loaded(service.name, example, bool(service._workflows), tracker.libraries())


def _check(order: Check) -> Checked:
    mesh = options.inspector(Settings.load())
    tables = mesh.tables([order.service], journals=True).values()
    if not any(key.startswith("run/") for rows in tables for key in rows):
        return Checked({})  # which spares importing the service
    # The worker shows whatever the service prints.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    checks = replay_open_runs(load_service(order.target), mesh, tables)
    return Checked({(row.request.capability, row.request.call_id): why for row, why in checks})


def _explain(error: BaseException) -> Failed:
    """Names the line of the user's that is nearest to the error, and drops our own frames."""
    if isinstance(error, SetupError):
        return Failed(str(error), is_usage=True)
    report = traceback.TracebackException.from_exception(error)
    own = [frame for frame in report.stack if is_own(frame.filename)]
    frames = report.stack[report.stack.index(own[0]) :] if own else []
    if isinstance(error, SyntaxError) and error.filename and is_own(error.filename):
        where, message, frames = f"{shown(error.filename)}:{error.lineno}: ", error.msg, []
    else:
        where = f"{shown(own[-1].filename)}:{own[-1].lineno}: " if own else ""
        message = str(error).partition("\n")[0]
    report.stack[:] = [frame for frame in frames if not frame.filename.startswith("<frozen")]
    summary = f"{where}{type(error).__name__}: {message}".removesuffix(": ")
    return Failed(summary, "".join(report.format()))


if __name__ == "__main__":
    main(int(sys.argv[1]))
