"""Finds the run that a command names, and sends it messages."""

from typing import TYPE_CHECKING

import click

from callmesh.cli import options
from callmesh.cli.output import EXIT_USAGE, fail

if TYPE_CHECKING:
    from callmesh.kafka.inspector import Inspector, Located
    from callmesh.protocol.messages import Steering

one_run = options.stack(
    click.argument("run_id", metavar="RUN"),
    click.option("--capability", help="If two capabilities have a run with this id."),
)


def locate(
    mesh: "Inspector", run_id: str, capability: str | None, *, to_steer: bool = False
) -> "Located":
    try:
        return mesh.locate(run_id, capability, or_key=True, to_steer=to_steer)
    except LookupError as error:
        fail(error, EXIT_USAGE)


def locate_open(mesh: "Inspector", run_id: str, capability: str | None) -> "Located":
    place = locate(mesh, run_id, capability, to_steer=True)
    if place.view and place.view.row.outcome:
        fail(f"run {place.call_id} has already ended: it is {place.view.status}", EXIT_USAGE)
    return place


def send(mesh: "Inspector", place: "Located", message: "Steering") -> None:
    from callmesh.core.outside import control_record
    from callmesh.kafka.sender import send_once

    message.data_key = place.data_key
    record = control_record(mesh.topics, place.service, place.partition, message)
    send_once(mesh.cluster.clients, [record])
