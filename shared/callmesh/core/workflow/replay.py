"""Rebuilds a run from its journal, and explains it when the code no longer fits."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress

from callmesh.core.state.directory import Directory
from callmesh.core.workflow.commands import Ask, Detach, Publish, StartCall, Step, identity_of
from callmesh.core.workflow.guard import install_io_guard
from callmesh.core.workflow.instance import Instance, NoTimerDue
from callmesh.core.workflow.loop import Stuck
from callmesh.core.workflow.run_blobs import NeedsBlob, RunBlobs, Shelf, as_given
from callmesh.core.workflow.run_values import FIRST_RULES, Misreading, RunValues, new_problem
from callmesh.protocol.big import Big
from callmesh.protocol.blobs import BlobLost, BlobRef, without_store
from callmesh.protocol.messages import Outcome
from callmesh.protocol.registry import Registration
from callmesh.protocol.rows import (
    CallEnded,
    EntryRow,
    Kept,
    Reaction,
    RunRow,
    Start,
    decode_row,
    entry_key,
)
from callmesh.protocol.values import BadValue
from callmesh.service import Service


class CannotContinue(Exception):
    """The deployed code cannot go on with this run. Other code may."""


def new_instance(service: Service, row: RunRow, first: EntryRow, *, has_store: bool) -> Instance:
    name = row.request.capability
    if not isinstance(first.cause, Start):
        raise CannotContinue("its journal does not begin with a start")
    definition = service._versions(name).get(first.cause.version)
    if definition is None:
        raise CannotContinue(
            f"it began on version {first.cause.version} of {name}, "
            f"which service {service.name} does not declare"
        )
    return Instance(definition, row, has_store=has_store)


def replay(instance: Instance, entries: Iterable[EntryRow]) -> list[Misreading]:
    """Delivers entries again, checking that each has the effect that it had before.

    Returns what the code does not read, where the journal does not say if the first pass did.
    """
    unchecked = []
    for number, entry in enumerate(entries, instance.entries):
        if entry.reaction is None:
            break
        try:
            step = deliver(instance, entry, entry.reaction.revision)
        except NoTimerDue:
            raise CannotContinue(
                f"replay differs at entry {number}: the journal has a timer firing, "
                "and the code has none due"
            ) from None
        if entry.reaction.rules > FIRST_RULES and (
            problem := new_problem(step.misreadings, entry.reaction.unread)
        ):
            raise CannotContinue(f"replay differs at entry {number}: {problem}")
        is_same = step.repeats(entry.reaction, compare_inputs=instance.compares_inputs)
        if step.ending is not None or not is_same:
            raise CannotContinue(_difference(number, entry, entry.reaction, step))
        if entry.reaction.rules == FIRST_RULES:
            unchecked += step.misreadings
    return unchecked


def work_done_in(instance: Instance, entries: Sequence[EntryRow]) -> list[Kept]:
    """What the run began on these entries, as far as the deployed code still does the same."""
    ended = {e.cause.call_id: e.cause for e in entries if isinstance(e.cause, CallEnded)}
    done = []
    for entry in entries:
        try:
            step = entry.reaction and deliver(instance, entry, entry.reaction.revision)
        except (NoTimerDue, CannotContinue):
            break
        if not (step and entry.reaction and step.digest == entry.reaction.digest):
            break
        for command in step.commands:
            if isinstance(command, StartCall | Ask):
                end = ended.get(command.call_id)
                outcome = (
                    Outcome(output=end.output, usage=end.usage) if end and not end.failure else None
                )
                if outcome or isinstance(command, StartCall):  # a question is asked under a new id
                    done.append(
                        Kept(digest=identity_of(command), call_id=command.call_id, outcome=outcome)
                    )
            elif isinstance(command, Detach | Publish):
                call_id = command.request.call_id if isinstance(command, Detach) else ""
                done.append(Kept(digest=identity_of(command), call_id=call_id, outcome=Outcome()))
    return done


def deliver(instance: Instance, entry: EntryRow, revision: int) -> Step:
    try:
        return instance.apply(entry, revision)
    except Stuck as stuck:
        raise CannotContinue(f"the workflow is stuck: {stuck}") from None


def check_open_runs(
    service: Service,
    rows: Mapping[str, bytes],
    directory: Directory | None = None,
    load: Callable[[BlobRef], Big] | None = None,
) -> Iterator[tuple[RunRow, str | None]]:
    """Replays a partition's open runs, acting on nothing.

    Gives each, and why it would park or would misread a value that it has stored.
    """
    install_io_guard()
    for key, value in rows.items():
        row = decode_row(key, value) if key.startswith("run/") else None
        if not isinstance(row, RunRow) or row.outcome is not None or row.request.erased:
            continue
        keys = itertools.takewhile(
            rows.__contains__, (entry_key(key, n) for n in itertools.count())
        )
        entries = [e for e in (decode_row(k, rows[k]) for k in keys) if isinstance(e, EntryRow)]
        try:
            found = _try_with_blobs(service, row, entries[: row.failed_at], load)
        except (CannotContinue, BlobLost) as why:
            yield row, str(why)
            continue
        deployed = directory.find(row.request.capability) if directory else None
        problems = (each.problem for each in found if not _was_never_read(each, deployed))
        yield row, next(filter(None, problems), None)


def _try_with_blobs(
    service: Service, row: RunRow, entries: list[EntryRow], load: Callable[[BlobRef], Big] | None
) -> list[Misreading]:
    shelf = Shelf()
    while True:
        try:
            return _try_out(service, row, entries, shelf if load else None)
        except NeedsBlob as need:
            if load is None or not isinstance(need.what, BlobRef):
                raise without_store("its past") from None
            shelf.loaded[need.what] = load(need.what)


def _try_out(
    service: Service, row: RunRow, entries: list[EntryRow], shelf: Shelf | None
) -> list[Misreading]:
    """Goes on through what the run is yet to be given: its input, or entries that wait."""
    if not entries:
        definition = service._newest(row.request.capability)
        if definition is None:
            raise CannotContinue(f"service {service.name} has no such workflow")
        values, what = RunValues(), f"the input of {row.request.capability}"
        given = as_given(RunBlobs(shelf).value_of(row.request.input))
        with suppress(BadValue):
            values.decode(definition.capability._input, given, what)
        return values.take_misreadings()
    with closing(new_instance(service, row, entries[0], has_store=shelf is not None)) as instance:
        instance.blobs.shelf = shelf
        found = replay(instance, entries)
        with suppress(NoTimerDue):
            for entry in entries:
                if entry.reaction is None:
                    found += deliver(instance, entry, row.revision).misreadings
    return found


def _was_never_read(misreading: Misreading, deployed: Registration | None) -> bool:
    """A caller may have sent a field that the running code does not declare either."""
    if not (deployed and deployed.input_schema and misreading.key):
        return False
    name = json.dumps(misreading.key.rpartition(".")[2])
    is_input = misreading.what == f"the input of {deployed.capability}"
    return is_input and f"{name}:" not in json.dumps(deployed.input_schema)


def _difference(number: int, entry: EntryRow, recorded: Reaction, step: Step) -> str:
    now = step.reaction(recorded.revision).commands
    if step.ending is not None:
        failure = step.ending.outcome.failure
        now = [*now, f"fail with {failure.message}" if failure else "return"]
    return (
        f"replay differs at entry {number} ({entry.cause.kind}): "
        f"the journal has [{'; '.join(recorded.commands) or 'no command'}], "
        f"and the code now gives [{'; '.join(now) or 'no command'}]"
    )
