"""Follows a README as a reader would, in an empty folder.

- A Python block is saved under the name that its first line (`# app.py`) or the text after it
  ("as `app.py`") gives. One without a name is run.
- Each command of an `sh` or `console` block is run, and must succeed. One that serves runs until
  the next heading. Those that install, or need a checkout, are left out.
- The lines after a `$` command must be its output. `...` stands for any text.
"""

import re
import socket
import subprocess
from contextlib import ExitStack
from itertools import count

from callmesh.local.processes import Child
from on_kafka.rig import until

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```\n((?:(?!^```).)*)", re.M | re.S)
_LEFT_OUT = re.compile(r"make\b|git clone|(uv )?pip install|python3? -m venv|source ")
_SERVES = re.compile(r"callmesh (dev|triage up)\b")
_DEFAULT_PORTS = 9092, 8420
_COMMAND_SECONDS = 600


def extras_in(text):
    """Those of its first `pip install`."""
    found = re.search(r"pip install [^\n\[]*(\[[\w,-]+\])?", text)
    assert found, "the README does not say how to install callmesh"
    return found[1] or ""


def commands_in(language, code):
    """Each with the output that is shown for it."""
    code = code.replace("\\\n", "")
    if language == "console":
        return [each.partition("\n")[::2] for each in re.split(r"^\$ ", code, flags=re.M)[1:]]
    return [(line, "") for line in code.splitlines() if line and not line.startswith("#")]


def matches(shown, output):
    def squeezed(text):
        return " ".join(text.split())

    parts = (re.escape(squeezed(part)) for part in re.split(r"\.\.\.|…", shown))
    return re.fullmatch(".*".join(parts), squeezed(output)) is not None


class Reader:
    """`ran` lists the commands so far."""

    def __init__(self, folder, env):
        self.ran, self._folder, self._env = [], folder, env
        self._numbers = count()

    def follow(self, text):
        for section in re.split(r"^##+ ", text, flags=re.M):
            with ExitStack() as servers:
                for language, code, after in _BLOCK.findall(section):
                    if language == "python":
                        self._save_or_run(code, after)
                    elif language in ("sh", "bash", "console"):
                        self._type_in(commands_in(language, code), servers)

    def run(self, command, shown=""):
        self._note(command)
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", command],
            cwd=self._folder,
            env=self._env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_COMMAND_SECONDS,
        )
        print(done.stderr + done.stdout)
        assert done.returncode == 0, command
        assert "Traceback" not in done.stderr, command
        outputs = done.stdout, done.stderr + done.stdout, done.stdout + done.stderr
        assert not shown.strip() or any(matches(shown, each) for each in outputs), shown

    def _save_or_run(self, code, after):
        named = re.match(r"# (\w+\.py)\n", code) or re.search(r"\bas\s+`(\w+\.py)`", after)
        name = named[1] if named else f"example_{next(self._numbers)}.py"
        (self._folder / name).write_text(code)
        if not named:
            self.run(f"python {name}")

    def _type_in(self, commands, servers):
        for command, shown in commands:
            if _SERVES.match(command):
                self._serve(command, shown, servers)
            elif not _LEFT_OUT.match(command):
                self.run(command, shown)

    def _serve(self, command, shown, servers):
        servers.close()
        _check_ports()
        self._note(command)
        log = self._folder.parent / f"server-{next(self._numbers)}.log"
        argv = ["bash", "-c", f"exec {command}"]
        server = Child(argv, name=command, env=self._env, log=log, cwd=self._folder)
        servers.callback(lambda: print(server.log_tail(100)))
        servers.callback(server.stop, 60)

        def is_ready():
            assert server.poll() is None, command
            output = server.log_tail(1000)
            return "Ready" in output and matches(f"...{shown}...", output)

        until(is_ready, command, _COMMAND_SECONDS)

    def _note(self, command):
        self.ran.append(command)
        print(f"$ {command}", flush=True)


def _check_ports():
    """Or the examples would write to somebody's own broker."""
    for port in _DEFAULT_PORTS:
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            raise AssertionError(f"the README's examples need port {port}: free it") from None
