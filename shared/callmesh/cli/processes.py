"""Commands that stay in the foreground: `broker`, `worker` and `dev`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from callmesh.cli import options
from callmesh.cli.output import EXIT_FAILED, fail, say

if TYPE_CHECKING:
    from callmesh.settings import Settings

_MAX_PORT = 65535
_metrics_host_option = click.option(
    "--metrics-host", default="127.0.0.1", envvar="CALLMESH_METRICS_HOST", show_default=True
)
_metrics_port_option = partial(
    click.option,
    "--metrics-port",
    type=click.IntRange(0, _MAX_PORT),
    default=0,
    envvar="CALLMESH_METRICS_PORT",
)


@click.command()
@options.port_option
@options.data_dir_option
def broker(port: int, data_dir: Path | None) -> None:
    """Run a local Apache Kafka, on loopback."""
    from callmesh.launch import terminate_as_interrupt
    from callmesh.local.broker import LocalBroker

    with terminate_as_interrupt(), LocalBroker(port, data_dir) as kafka:
        say(f"Kafka is ready at {kafka.address}. Ctrl-C stops it.")
        code = kafka.process.wait()
        fail(f"Kafka ended with exit code {code}: {kafka.process.log_tail(1)}", EXIT_FAILED)


@click.command()
@click.argument("target", metavar="MODULE:SERVICE")
@options.partitions_option
@click.option("--create-topics/--no-create-topics", default=None, help="[default: create]")
@click.option(
    "--duplicate-window",
    type=options.seconds,
    metavar="SECONDS",
    help="How long an ended run answers repeats.  [default: 86400]",
)
@options.reply_topics_option
@click.option(
    "--state-dir",
    metavar="FOLDER",
    help="For its store, which is a cache of Kafka.  [default: in the user's cache folder]",
)
@click.option(
    "--grace",
    type=click.FloatRange(0),
    default=25,
    envvar="CALLMESH_GRACE",
    metavar="SECONDS",
    help="On SIGTERM, how long handlers get to finish.  [default: 25]",
)
@click.option(
    "--wait-for-broker",
    type=click.FloatRange(0),
    envvar="CALLMESH_WAIT_FOR_BROKER",
    metavar="SECONDS",
    help="Exit with code 3 after this long without one.  [default: keep waiting]",
)
@_metrics_host_option
@_metrics_port_option(help="For /metrics, /healthz and /readyz.  [default: any free one]")
@options.log_options
@options.with_settings
def worker(
    target: str,
    settings: "Settings",
    grace: float,
    wait_for_broker: float | None,
    metrics_host: str,
    metrics_port: int,
    log_level: str,
    log_format: str,
) -> None:
    """Run one worker of a service."""
    options.fix_hash_seed()
    from callmesh.cli.logs import set_up_logging
    from callmesh.loading import load_service, module_of

    service, package = load_service(target), module_of(target).partition(".")[0]
    set_up_logging(service.name, package, log_level, log_format, settings.secrets())
    from callmesh.kafka.worker import Worker

    address = metrics_host, metrics_port
    Worker(
        service, settings, grace=grace, wait_for_broker=wait_for_broker, metrics_address=address
    ).run()


@click.command()
@click.argument("targets", metavar="MODULE:SERVICE...", nargs=-1, required=True)
@options.port_option
@click.option(
    "--data-dir",
    type=click.Path(path_type=Path),
    help="Keep the broker's data here.  [default: .callmesh]",
)
@click.option("--clean", is_flag=True, help="First delete the data that earlier starts kept.")
@click.option(
    "--reload/--no-reload",
    default=True,
    help="Reload a service when its files change.  [default: reload]",
)
@options.partitions_option
@options.console_option
@_metrics_host_option
@_metrics_port_option(help="The first worker's; the others count up.  [default: any free ones]")
@options.with_settings
def dev(
    targets: tuple[str, ...],
    settings: "Settings",
    port: int,
    data_dir: Path | None,
    clean: bool,
    reload: bool,
    console_port: int,
    metrics_host: str,
    metrics_port: int,
) -> None:
    """Run a worker for each service, the console, and a broker unless you name one.

    It reloads a service when its files change, and keeps the broker's data between starts.
    """
    from callmesh.cli.dev.data import start_broker
    from callmesh.cli.dev.workers import Workers
    from callmesh.launch import Launcher
    from callmesh.loading import check_target

    targets = tuple(dict.fromkeys(targets))
    for target in targets:
        check_target(target)
    if metrics_port + len(targets) - 1 > _MAX_PORT:
        raise click.UsageError(
            f"--metrics-port must leave a port for each of {len(targets)} workers"
        )
    with Launcher(settings, say) as launcher:
        kept = start_broker(launcher, port, data_dir, clean=clean)
        blobs = launcher.keep_blobs_locally(kept)
        with Workers(launcher, targets, (metrics_host, metrics_port), reloads=reload) as workers:
            workers.start()
            if console_port and (address := launcher.start_console(console_port)):
                say(f"The console is at {address}")
            if blobs:
                uses = "values over 900 kB" + (", and subjects" if launcher.settings.keys else "")
                say(f"For {uses}, a caller needs CALLMESH_BLOBS={blobs}")
            flags = launcher.settings.as_flags()
            say(f"Ready. In another terminal: callmesh call {workers.example} JSON{flags}")
            workers.tend_forever()
