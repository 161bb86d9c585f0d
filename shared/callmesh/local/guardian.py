"""Runs one program, and ends it when the launcher is gone. `processes.Child` starts this script.

A launcher that gets SIGKILL cannot clean up, but the kernel closes its end of the lifeline pipe.
That works on Linux and macOS alike. Only the standard library is imported, to keep this small.

Arguments: the launcher's pid, the lifeline and report descriptors, a folder to remove if the
launcher dies (or ""), and the command. The report is two lines: the program's pid (or minus the
errno if it would not start), and later its exit code.
"""

import os
import select
import signal
import sys
import time
from contextlib import suppress

GRACE_SECONDS = 5.0


def main(launcher: int, lifeline: int, report: int, scratch: str, command: list[str]) -> None:
    os.set_inheritable(lifeline, False)
    os.set_inheritable(report, False)
    signals = _signal_pipe()
    try:
        # Python ignores the last two, and an ignored signal stays ignored across exec.
        defaults = (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ)
        pid = os.posix_spawnp(command[0], command, os.environ, setpgroup=0, setsigdef=defaults)
    except OSError as error:
        _tell(report, -(error.errno or 1))
        return
    _tell(report, pid)

    while (code := _exit_code(pid)) is None:
        ready, _, _ = select.select([lifeline, signals], [], [], 1.0)
        told_to_stop = signals in ready and signal.SIGTERM in os.read(signals, 256)
        # A fork of the launcher holds the lifeline open, so the parent is checked too.
        if told_to_stop or lifeline in ready or os.getppid() != launcher:
            code = _end(pid)
            break
    _signal_group(pid, signal.SIGKILL)  # whatever the program left behind
    _tell(report, code)
    # A dying launcher's pipes close a moment before it stops being our parent.
    if scratch and (select.select([lifeline], [], [], 0)[0] or os.getppid() != launcher):
        import shutil

        shutil.rmtree(scratch, ignore_errors=True)


def _signal_pipe() -> int:
    """A descriptor that yields the number of each SIGCHLD and SIGTERM."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    return reader


def _end(pid: int) -> int:
    _signal_group(pid, signal.SIGTERM)
    deadline = time.monotonic() + GRACE_SECONDS
    while (code := _exit_code(pid)) is None:
        if time.monotonic() > deadline:
            _signal_group(pid, signal.SIGKILL)
        time.sleep(0.02)
    return code


def _exit_code(pid: int) -> int | None:
    ended, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else None


def _signal_group(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for zombies
        os.killpg(pid, number)


def _tell(report: int, number: int) -> None:
    with suppress(BrokenPipeError):
        os.write(report, b"%d\n" % number)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4], sys.argv[5:])
