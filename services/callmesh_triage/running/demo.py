"""Tells the story of the demo's run."""

import sys
from dataclasses import dataclass
from pathlib import Path

import click

from callmesh.cli.drawing import print_tree
from callmesh.cli.output import plain, print_table, shorten
from callmesh.kafka.inspector import Inspector
from callmesh.launch import Launcher
from callmesh.protocol.messages import Result
from callmesh.views.tree import call_tree
from callmesh_triage.capabilities import Resolution, Ticket
from callmesh_triage.running.report import Report

_ANSWERS_SHOWN = 8


@dataclass(frozen=True)
class _Case:
    ticket: Ticket
    run_id: str
    resolution: Resolution


class DemoReport(Report):
    prints_as_it_goes = False

    def __init__(self, total: int) -> None:
        super().__init__("text", total)
        self._cases: list[_Case] = []

    def _show(self, ticket: Ticket, result: Result, resolution: Resolution | None) -> None:
        if resolution is None:
            super()._show(ticket, result, resolution)
        else:
            self._cases.append(_Case(ticket, result.run_id, resolution))

    def tell(self, launcher: Launcher) -> None:
        answered = [case for case in self._cases if case.resolution.decision == "answered"]
        escalated = [case for case in self._cases if case.resolution.decision == "escalated"]
        self.summarise(launcher)
        if answered:
            _heading(f"Answered: {len(answered)}, such as")
            rows = [
                [*_about(case), case.resolution.priority, ", ".join(case.resolution.sources)]
                for case in answered[:_ANSWERS_SHOWN]
            ]
            print_table(["TICKET", "SUBJECT", "PRIORITY", "CITES"], rows)
        if escalated:
            _heading(f"Escalated to a person: {len(escalated)}")
            rows = [[*_about(case), case.resolution.reason or ""] for case in escalated]
            print_table(["TICKET", "SUBJECT", "WHY"], rows)
        if self._cases:
            _follow(max(answered or escalated, key=lambda case: case.resolution.rounds), launcher)
        command = _command()
        _heading("Try next")
        click.echo(f"  {command} triage run FILE --train FILE --knowledge DIR   your own data")
        click.echo(
            f"  {command} triage up                                      tickets from a topic"
        )
        click.echo(
            f"  {command} new my-agent                                   an agent of your own"
        )


def _follow(case: _Case, launcher: Launcher) -> None:
    _heading(f"One ticket, {plain(case.ticket.id)}: {plain(case.ticket.subject or '')}")
    if tree := call_tree(case.run_id, Inspector(launcher.connect()).events(case.run_id)):
        print_tree(tree)
    reply = plain(case.resolution.reply or "", keep_lines=True)
    click.echo("\n" + click.wrap_text(reply, 96, "  ", "  ", preserve_paragraphs=True))


def _about(case: _Case) -> list[str]:
    return [case.ticket.id, shorten(case.ticket.subject or "", 32)]


def _heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True)


def _command() -> str:
    """As it was typed, because `make demo` runs it from a folder that is not on the PATH."""
    path = Path(sys.argv[0])
    return "callmesh" if path.name != "callmesh" or path.is_absolute() else str(path)
