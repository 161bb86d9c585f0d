"""The `callmesh` command. Data goes to standard output, and everything else to standard error.

Commands import what they need when they run, so that `--help` is quick.
"""

import sys
from importlib.metadata import entry_points
from typing import Any

import click

from callmesh.cli import (
    agents,
    backlog,
    blobs,
    call,
    dlq,
    doctor,
    erase,
    inbox,
    keys,
    new,
    processes,
    replay_check,
    runs,
    schedules,
    topics,
)
from callmesh.cli.output import EXIT_INTERRUPTED, EXIT_UNREACHABLE, EXIT_USAGE, fail
from callmesh.errors import BrokerUnreachable, SetupError, StoreDown

_PLUGINS = "callmesh.commands"


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *entry_points(group=_PLUGINS).names})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands:
            for plugin in entry_points(group=_PLUGINS, name=cmd_name):
                self.add_command(plugin.load(), cmd_name)
        return self.commands.get(cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SetupError as error:
            fail(error, EXIT_USAGE)
        except (BrokerUnreachable, StoreDown) as error:
            fail(error, EXIT_UNREACHABLE)
        except KeyboardInterrupt:
            sys.exit(EXIT_INTERRUPTED)


@click.group(
    "callmesh",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    commands=[
        *(processes.broker, processes.worker, processes.dev, call.call, replay_check.replay_check),
        *(runs.runs, dlq.dlq, inbox.inbox, agents.agents, topics.topics, doctor.doctor, new.new),
        *(backlog.backlog, blobs.blobs, keys.keys, erase.erase, schedules.schedules),
    ],
)
@click.version_option(package_name="callmesh")
def main() -> None:
    """Durable calls between agents, over Kafka.

    Exit codes: 0 success, 1 a run failed, 2 bad usage or set-up, 3 no broker or blob store,
    4 the wait ended but the run goes on, 130 interrupted.
    """
