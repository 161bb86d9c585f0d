"""`callmesh dlq`."""

import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from callmesh.cli import options
from callmesh.cli.output import (
    EXIT_FAILED,
    EXIT_USAGE,
    age,
    counted,
    fail,
    print_fields,
    print_json,
    print_rows,
    say,
    shorten,
    to_json,
)

if TYPE_CHECKING:
    from callmesh.kafka.inspector import Inspector
    from callmesh.views.letters import Letter
    from callmesh.views.redrive import Action, Plan

_MAX_REFUSALS_SHOWN = 20


@dataclass(frozen=True)
class _Filters:
    capability: str | None
    kind: str | None
    error: str | None
    run_id: str | None

    def __bool__(self) -> bool:
        return any(value is not None for value in vars(self).values())

    def accept(self, letter: "Letter") -> bool:
        about, call = letter.about, letter.about.call
        return (
            self.capability in (None, about.capability)
            and self.kind in (None, about.failure.kind)
            and (self.error or "").lower() in about.failure.message.lower()
            and self.run_id in (None, call and call.root, call and call.run_id)
        )


_filter_options = options.stack(
    click.option("--capability"),
    click.option("--kind", help="The failure's kind, such as timeout or invalid."),
    click.option("--error", metavar="TEXT", help="Text in the failure's message."),
    click.option("--run", "run_id", help="The calling run, or the root of its tree."),
)
_action_options = options.stack(
    click.argument("ids", metavar="[ID]...", nargs=-1),
    click.option("--all", "everything", is_flag=True, help="Every letter that is not handled."),
    _filter_options,
    click.option("--dry-run", is_flag=True, help="Only show what would happen."),
    click.option("-y", "--yes", is_flag=True, help="Do not ask."),
    click.option("--reason", help="Recorded with each letter."),
    options.output_option,
    options.with_inspector,
)


@click.group()
def dlq() -> None:
    """Inspect, redrive and discard dead letters."""


@dlq.command("list")
@_filter_options
@click.option("--handled", is_flag=True, help="Include those that were redriven or discarded.")
@options.output_option
@options.with_inspector
def list_letters(mesh: "Inspector", handled: bool, output: str, **filters: Any) -> None:
    """List dead letters, oldest first."""
    letters = filter(_Filters(**filters).accept, mesh.letters())
    columns: dict[str, Any] = {
        "ID": "id",
        "AGE": lambda row: age(row["at"]),
        "CAPABILITY": "capability",
        "STATE": "state",
        "KIND": lambda row: row["failure"]["kind"],
        "ERROR": lambda row: row["failure"]["message"],
    }
    rows = [letter.as_json() for letter in letters if handled or not letter.handled]
    print_rows(rows, output, columns, "No dead letters.")


@dlq.command()
@click.argument("letter_id", metavar="ID")
@click.option("--raw", is_flag=True, help="Write only the original value, byte for byte.")
@options.output_option
@options.with_inspector
def show(mesh: "Inspector", letter_id: str, raw: bool, output: str) -> None:
    """Show a dead letter: where, why, and the original record."""
    (letter,) = _by_id(mesh.letters(), (letter_id,))
    about, call, data = letter.about, letter.about.call, letter.as_json()
    if raw:
        sys.stdout.buffer.write(letter.original.value or b"")
        return
    if letter.schema_id is not None:
        data |= _decoding_of(mesh, letter)
    if output != "text":
        print_json(data, output)
        return
    place = f"{about.topic}[{about.partition}]" + (
        "" if about.offset is None else f"@{about.offset}"
    )
    value = data["value"] if isinstance(data["value"], str) else to_json(data["value"])
    print_fields(
        {
            "id": about.id,
            "state": letter.state,
            "from": f"{about.service}, {age(about.at)} ago",
            "capability": about.capability,
            "error": f"{about.failure.kind}: {about.failure.message}",
            "failures": call and "\n".join(f"{f.kind}: {f.message}" for f in call.failures),
            "traceback": about.traceback,
            "call": call and call.call_id,
            "run": call and call.run_id,
            "record": about.topic and place,
            "key": None if data["key"] is None else to_json(data["key"]),
            "headers": to_json(data["headers"]) if data["headers"] else None,
            "value": shorten(value, 4000),
            "schema": data.get("schema_id"),
            "decoded": shorten(to_json(data["decoded"]), 4000) if "decoded" in data else None,
            "not decoded": data.get("not_decoded"),
            "note": "only the start of the original fitted" if about.truncated else None,
        }
    )


def _decoding_of(mesh: "Inspector", letter: "Letter") -> dict[str, Any]:
    from callmesh.protocol.values import BadValue

    try:
        return {"decoded": mesh.decode(letter)}
    except BadValue as why:
        return {"not_decoded": str(why)}


@dlq.command()
@_filter_options
@options.output_option
@options.with_inspector
def summary(mesh: "Inspector", output: str, **filters: Any) -> None:
    """Count dead letters by capability and error."""
    groups: defaultdict[tuple[str | None, ...], list[Letter]] = defaultdict(list)
    for letter in filter(_Filters(**filters).accept, mesh.letters()):
        if not letter.handled:
            groups[letter.about.capability, letter.state, letter.cause].append(letter)
    rows = [
        {
            "count": len(letters),
            "capability": letters[0].about.capability,
            "state": letters[0].state,
            "kind": letters[0].about.failure.kind,
            "error": letters[0].about.failure.message,
            "oldest": letters[0].about.at,
            "example": letters[0].about.id,
        }
        for letters in sorted(groups.values(), key=len, reverse=True)
    ]
    columns: dict[str, Any] = {n.upper(): n for n in ("count", "capability", "state", "kind")}
    columns |= {"OLDEST": lambda row: age(row["oldest"]), "FIRST ERROR": "error"}
    print_rows(rows, output, columns, "No dead letters.")


@dlq.command()
@click.option(
    "--file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A corrected value for one rejected record.",
)
@_action_options
def redrive(file: Path | None, **arguments: Any) -> None:
    """Resume held calls, and send rejected records again."""
    _act("redrive", file.read_bytes() if file else None, **arguments)


@dlq.command()
@_action_options
def discard(**arguments: Any) -> None:
    """Take letters off the list. A held call then fails, and its run goes on."""
    _act("discard", None, **arguments)


def _act(
    action: "Action",
    corrected: bytes | None,
    mesh: "Inspector",
    ids: tuple[str, ...],
    everything: bool,
    dry_run: bool,
    yes: bool,
    reason: str | None,
    output: str,
    **filters: Any,
) -> None:
    from callmesh.kafka.provision import ensure, plans_of
    from callmesh.kafka.redriving import carry_out

    if empty := [name for name, value in filters.items() if value == ""]:
        raise click.UsageError(f"the {empty[0]} filter is empty, and would match every letter")
    wanted = _Filters(**filters)
    if not (ids or everything or wanted):
        raise click.UsageError("name the letters: by ID, by a filter, or with --all")
    letters = mesh.letters()
    letters = _by_id(letters, ids) if ids else [letter for letter in letters if not letter.handled]
    letters = list(filter(wanted.accept, letters))
    if corrected is not None and (len(letters) != 1 or letters[0].about.call):
        raise click.UsageError("--file corrects exactly one rejected record: name its ID")
    plans = mesh.plan(letters, action, corrected, reason)
    todo = [plan.records for plan in plans if plan.records]
    if todo and not dry_run:
        if not (yes or ids):
            _confirm(f"{action.capitalize()} {counted(len(todo), 'dead letter')}?")
        ensure(mesh.cluster, plans_of(mesh.cluster.settings, mesh.topics.handled))
        plans = carry_out(mesh.cluster, plans)
    _report(action, plans, dry_run, output)


def _confirm(question: str) -> None:
    if not sys.stdin.isatty():
        fail(f"{question} Add --yes to go ahead, or --dry-run to see them.", EXIT_USAGE)
    click.confirm(question, abort=True, err=True)


def _report(action: str, plans: list["Plan"], dry_run: bool, output: str) -> None:
    refused = [plan for plan in plans if plan.refused]
    if dry_run or output != "text":
        rows = [{"id": p.letter_id, "refused": p.refused, "effect": p.effect} for p in plans]
        print_rows(rows, output, {"ID": "id", "EFFECT": "effect"}, "No dead letters match.")
    else:
        for plan in refused[:_MAX_REFUSALS_SHOWN]:
            say(f"{plan.letter_id}: {plan.effect}")
    done = {"redrive": "Redrove", "discard": "Discarded"}[action]
    count = counted(sum(bool(plan.records) for plan in plans), "dead letter")
    repeats = sum(not plan.records and not plan.refused for plan in plans)
    say(
        f"{f'Would {action}' if dry_run else done} {count}"
        + (f"; {repeats:,} handled before" if repeats else "")
        + (f"; refused {len(refused):,}." if refused else ".")
    )
    sys.exit(EXIT_FAILED if refused else 0)


def _by_id(letters: list["Letter"], ids: tuple[str, ...]) -> list["Letter"]:
    known = {letter.about.id: letter for letter in letters}
    for letter_id in ids:
        if letter_id not in known:
            fail(f"there is no dead letter {letter_id}: see `callmesh dlq list`", EXIT_USAGE)
    return [known[letter_id] for letter_id in dict.fromkeys(ids)]
