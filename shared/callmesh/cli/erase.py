"""`callmesh erase`."""

import getpass
from typing import TYPE_CHECKING

import click

from callmesh.cli import options
from callmesh.cli.output import counted, plain, print_json, say

if TYPE_CHECKING:
    from callmesh.kafka.inspector import Inspector


@click.command()
@click.argument("subject")
@click.option("--dry-run", is_flag=True, help="Only say what it would erase.")
@click.option("--by", help="For the audit record.  [default: your login]")
@click.option("--reason", help="For the audit record, which is kept. Leave the subject out of it.")
@options.output_option
@options.with_inspector
def erase(
    mesh: "Inspector", subject: str, dry_run: bool, by: str | None, reason: str | None, output: str
) -> None:
    """End a subject's open runs, and make all that the mesh holds of theirs unreadable.

    SUBJECT is what a workflow's `subject` function returned. Capitals count, except in an e-mail
    address. This cannot be undone, and does not reach your own topics.
    """
    from callmesh.kafka.erasure import Eraser

    eraser = Eraser(mesh, subject)
    found = eraser.find()
    if not dry_run:
        eraser.erase(by or getpass.getuser(), reason)
    runs = [
        {"capability": r.request.capability, "run_id": r.request.call_id} for r in found.open_runs
    ]
    if output != "text":
        counts = {"data_keys": len(found.data_keys), "blobs": found.blobs}
        print_json(
            {"subject": eraser.digest, "erased": not dry_run, "open_runs": runs} | counts, output
        )
        return
    for run in runs:
        click.echo(plain(f"{run['capability']} {run['run_id']}"))
    if not found.data_keys:
        say("The mesh holds nothing under that subject, as it is spelled.")
        return
    what = f"{counted(len(found.data_keys), 'data key')} and {counted(found.blobs, 'blob')}"
    if dry_run:
        say(f"Would erase {what}, and end {counted(len(runs), 'open run')}.")
    else:
        say(f"Erased {what}. Workers are ending {counted(len(runs), 'open run')}.")
