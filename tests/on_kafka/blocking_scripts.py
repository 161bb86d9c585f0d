"""Programs that fork, are interrupted or exit. Each needs a process of its own."""

import atexit
import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
import threading
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from callmesh import BlockingClient, SetupError

PATIENCE = 60

client = BlockingClient()


def ticket(*steps):
    return {"id": uuid.uuid4().hex, "steps": steps}


def shout(text):
    return client.call("act", text)


def error_of(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return error


def fork(in_child):
    """The child exits as a program does, freeing all that it has."""
    if (pid := os.fork()) == 0:
        signal.alarm(PATIENCE)
        gc.collect()
        in_child()
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0


def forks_with_a_handle():
    run = client.start("handle", ticket("receive name"))
    events = run.events()
    next(events)

    def in_child():
        assert "before the process forked" in str(error_of(next, events))
        run.signal("name", "child")
        assert run.result() == ["child"]

    with client:
        fork(in_child)
        fork(client.close)
        assert run.result() == ["child"]
        assert list(events)[-1].kind == "ended"


def forks_with_garbage():
    """A closed client, a wait that was given up and a traceback all hold Kafka clients."""
    gc.disable()
    with BlockingClient() as closed:
        run = closed.handle(closed.start("handle", ticket("receive never")).id)
        assert isinstance(error_of(partial(run.result, timeout=1)), TimeoutError)
        kept = [error_of(closed.handle("unknown").result)]
    del closed, run

    def in_child():
        assert shout("a") == "A"
        kept.clear()
        gc.collect()

    fork(in_child)


def forks_while_threads_call():
    done = threading.Event()

    def keep_calling(text):
        while not done.is_set():
            assert shout(text) == text.upper()

    shout("connect")
    with ThreadPoolExecutor(4) as threads:
        callers = [threads.submit(keep_calling, text) for text in "abcd"]
        try:
            with multiprocessing.get_context("fork").Pool(3) as pool:
                assert pool.map(shout, "efghij") == list("EFGHIJ")
            fork(lambda: shout("k"))
        finally:
            done.set()
        for caller in callers:
            caller.result()


def forks_with_a_blob_store():
    """The store works in a child until the parent has used it."""

    def send_big():
        assert shout("x" * 1_000_000) == "X" * 100

    def is_refused():
        error = error_of(send_big)
        assert isinstance(error, SetupError)
        assert "make no call before the fork" in str(error)

    assert shout("small") == "SMALL"
    fork(send_big)
    send_big()
    fork(is_refused)
    send_big()


def is_interrupted():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    run = client.start("handle", ticket("receive name"))

    def interrupt_the_wait():
        main = threading.main_thread().ident
        while sys._current_frames()[main].f_code.co_name != "wait":
            pass
        signal.pthread_kill(main, signal.SIGINT)

    for wait in run.result, client.handle(run.id).result, lambda: list(run.events()):
        with suppress(KeyboardInterrupt):
            threading.Timer(0.05, interrupt_the_wait).start()
            wait()
            raise AssertionError("the wait ended")
    run.signal("name", "still here")
    assert run.result() == ["still here"]


def never_closes():
    def after_the_main_thread():
        threading.main_thread().join()
        client.start("act", "from a late thread")

    client.start("handle", ticket("receive name"), id="left-open")
    threading.Thread(target=client.handle("left-open").result, daemon=True).start()
    threading.Thread(target=after_the_main_thread).start()
    atexit.register(client.start, "act", "at exit")


if __name__ == "__main__":
    faulthandler.register(signal.SIGALRM, chain=True)  # so that a hang shows where it is
    signal.alarm(PATIENCE)
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # from Python 3.12
    globals()[sys.argv[1]]()
