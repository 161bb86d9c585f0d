"""Flags that many commands share."""

import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from callmesh.kafka.inspector import Inspector
    from callmesh.settings import Settings

F = TypeVar("F", bound=Callable[..., Any])

_SETTINGS = ("brokers", "namespace", "partitions", "create_topics", "duplicate_window", "state_dir")

output_option = click.option(
    "-o", "--output", type=click.Choice(["text", "json", "jsonl"]), default="text"
)
partitions_option = click.option(
    "--partitions", type=int, help="For topics that it creates.  [default: 6]"
)
reply_topics_option = click.option(
    "--reply-topics", metavar="GLOB,...", help="Outside topics that a worker may reply to."
)
port_option = click.option(
    "--port", type=click.IntRange(1, 65535), default=9092, show_default=True, help="The broker's."
)
data_dir_option = click.option(
    "--data-dir",
    type=click.Path(path_type=Path),
    help="Keep the broker's data here.  [default: a temporary folder]",
)
CONSOLE_PORT = 8420
console_option = click.option(
    "--console-port",
    type=click.IntRange(0, 65535),
    default=CONSOLE_PORT,
    show_default=True,
    help="The gateway's, or 0 for none.",
)
priority_option = click.option(
    "--priority",
    type=click.Choice(["low", "normal", "high", "urgent"]),
    help="How soon it is served, beside other calls that wait.",
)
seconds = click.FloatRange(0, 10**9, min_open=True)


def stack(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    return lambda command: functools.reduce(lambda f, add: add(f), reversed(decorators), command)


log_options = stack(
    click.option(
        "--log-level",
        type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
        default="info",
        envvar="CALLMESH_LOG_LEVEL",
    ),
    click.option(
        "--log-format",
        type=click.Choice(["text", "json"], case_sensitive=False),
        default="text",
        envvar="CALLMESH_LOG_FORMAT",
    ),
)


def with_settings(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the connection flags, and passes the command `settings` in their place."""

    @stack(
        click.option("-b", "--brokers", help="[default: $CALLMESH_BROKERS, or 127.0.0.1:9092]"),
        click.option("-n", "--namespace", help="[default: $CALLMESH_NAMESPACE, or callmesh]"),
        click.option("-X", "pairs", multiple=True, metavar="KEY=VALUE", help="For librdkafka."),
        click.option("-F", "config_file", metavar="FILE", help="A file of those, one a line."),
    )
    @functools.wraps(command)
    def run(pairs: tuple[str, ...], config_file: str | None, **options: Any) -> Any:
        from callmesh.settings import Settings, split_list

        if not all("=" in pair for pair in pairs):
            raise click.UsageError("-X takes KEY=VALUE")
        given = {name: options.pop(name) for name in _SETTINGS if name in options}
        if listed := options.pop("reply_topics", None):
            given["reply_topics"] = split_list(listed)
        properties = dict(pair.split("=", 1) for pair in pairs)
        settings = Settings.load(properties=properties, config_file=config_file, **given)
        return command(settings=settings, **options)

    return run


def with_inspector(command: Callable[..., Any]) -> Callable[..., Any]:
    """As `with_settings`, but passes `mesh`, which is connected."""

    @with_settings
    @functools.wraps(command)
    def run(settings: "Settings", **options: Any) -> Any:
        return command(mesh=inspector(settings), **options)

    return run


def inspector(settings: "Settings") -> "Inspector":
    from callmesh.kafka.clients import Clients
    from callmesh.kafka.cluster import Cluster
    from callmesh.kafka.inspector import Inspector

    return Inspector(Cluster(Clients(settings)))


def parse_json(text: str) -> Any:
    """An argument that is JSON, or `-` for standard input."""
    try:
        return json.loads(sys.stdin.buffer.read() if text == "-" else text)
    except (ValueError, RecursionError) as error:
        raise click.UsageError(
            f"the value is not JSON ({error}); text needs quotes, as in '\"hello\"'"
        ) from None


def fix_hash_seed() -> None:
    """Replay needs sets of strings to iterate alike in every process. May not return."""
    if os.environ.get("PYTHONHASHSEED") != "0":
        os.environ["PYTHONHASHSEED"] = "0"
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
