"""What any release has stored opens whole, and its open runs finish."""

import itertools
import json
import runpy
from pathlib import Path
from typing import get_args

import jsonschema
import pytest

from callmesh import Capability
from callmesh.protocol.audit import Audit
from callmesh.protocol.base import FORMAT_VERSION
from callmesh.protocol.events import Event
from callmesh.protocol.letters import DEAD_LETTER_HEADER, DeadLetter, Handled
from callmesh.protocol.messages import Message, Result, RetryRun, decode_message
from callmesh.protocol.registry import RegistryEntry, registry_adapter
from callmesh.protocol.reports import Report
from callmesh.protocol.rows import Row, decode_row
from callmesh.protocol.slotted import as_json
from callmesh.testing import Mesh
from formats import scenario, sharing

ROOT = Path(__file__).parents[2]
CHANCE = "64A19B94-197A-4D11-9D8B-7ABBAA9B4B47 00:00:00"
every_version = pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))


def sample(version, name="*"):
    files = sorted(Path(__file__).with_name(f"v{version}").glob(f"{name}.jsonl"))
    return [record for file in files for record in scenario.load(file)]


def mesh_after(records, *services):
    mesh = Mesh(*services)
    log, mesh._numbers = mesh._log, itertools.count(1000)  # past the sample's reply partitions
    log.append(records)
    log.now += 10
    for record in log.in_order:  # the sample's workers had read everything
        service, _ = log.topics.split(record.topic) or ("supervisor", None)
        log.committed[service, record.topic, record.partition] = record.offset + 1
    return mesh


def decoded(version):
    """Each stored JSON value, and the model that we read it as."""
    readers = {
        "state": lambda value: decode_row("", value),
        "history": lambda value: decode_row("", value),
        "registry": registry_adapter().validate_json,
        "events": Event.model_validate_json,
        "audit": Audit.model_validate_json,
        "dlq": DeadLetter.model_validate_json,
        "handled": Handled.model_validate_json,
        "results": Result.parse,
    }
    for record in sample(version):
        kind = record.topic.rpartition(".")[2]
        value = record.header(DEAD_LETTER_HEADER) if kind == "dlq" else record.value
        if value is not None and b'"type":"report"' in value:
            yield json.loads(value), Report.model_validate_json(value)
        elif value is not None and kind != "tickets":
            yield json.loads(value), readers.get(kind, decode_message)(value)


def contains(whole, part):
    if isinstance(part, dict):
        return all(name in whole and contains(whole[name], part[name]) for name in part)
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


@every_version
def test_every_stored_field_is_read(version):
    for stored, model in decoded(version):
        assert contains(as_json(model), stored), stored


def test_the_current_sample_has_every_kind_of_record():
    kinds = {*get_args(Message), *get_args(Row), *get_args(RegistryEntry)}
    kinds |= {Audit, Event, DeadLetter, Handled, Report, Result}
    assert {type(model) for _, model in decoded(FORMAT_VERSION)} == kinds


@every_version
async def test_open_runs_finish(version):
    async with mesh_after(sample(version, "log"), *scenario.services(healthy=True)) as mesh:
        journal = await mesh.start(
            scenario.story, ["journal"], id="journal-chance-nap-signal-signal"
        )
        await journal.signal("go", "second")
        mesh.redrive([d for d in mesh.dead_letters if d.call and d.call.held][-1])
        for partition in range(mesh._log.partitions):
            retry = RetryRun(capability="story", call_id="fail-fail", revision=0, relayed=True)
            mesh._control("supervisor", partition, retry)
        late = await mesh.start(scenario.story, ["late"], id="yet-to-come")
        mesh.produce(scenario.TICKETS, ["ticket", "é🙂", "sleep"])
        await (await mesh.start(scenario.story, ["paused"], id="paused")).resume()
        for question in await mesh.questions():
            await mesh.answer(question, True if question.approval else "two")
        later = Capability("later", str, str)
        mesh.replace(later, lambda ctx, text: text)
        await mesh.advance(7200)
        assert mesh.requests(later) == ["detached"]
        assert (await mesh.call(scenario.step, "ignored", id="outside"), late.status) == (
            "FLAKY",
            "cancelled",
        )
        assert not mesh._work()

    results = {r["run_id"]: r["output"] or r["status"] for r in mesh.read(scenario.RESULTS)}
    children = {event.call_id for event in mesh.events if event.parent}
    assert {name: results[name] for name in results.keys() - children} == {
        "done-a": ["A"],
        "done-hang": ["A", "HANG"],
        "done-queued": ["A", "HANG", "QUEUED"],
        "journal-chance-nap-signal-signal": [CHANCE, "nap", "first", "second"],
        "sleep-sleep": ["sleep"],
        "hold-hold": ["FAIL"],
        "fail-fail": ["FAIL"],
        "flaky-flaky": ["FLAKY"],
        "down-down": ["DOWN"],
        "777d7b05755068defe75c1eb": ["É🙂", "sleep"],
        "budget-budget": ["AHANG"],
        "kept-kept": "failed",
        "ask-ask": ["onetwo"],
        "detach-detach": ["started"],
        "approval-approval": ["APPROVED"],
        "parent-parent": ["sleep"],
        "probe-probe": ["sleepnap"],
        "paused": ["nap"],
        "cleanup": "cancelled",
        "yet-to-come": "cancelled",
    } | ({"paths-paths": ["AHANG" * 3]} if version > 1 else {})


async def test_tenants_schedules_and_runs_that_last_go_on():
    done = []
    async with mesh_after(sample(2, "sharing"), sharing.service(done, healthy=True)) as mesh:
        run = await mesh.start(sharing.collect, [], id="lasting")
        assert await run.query("seen") == [0]
        await run.signal("go")
        assert await run.result() == [0, *sharing.CROWD]
        await mesh.advance(7200)

    assert sorted(done) == ["a1", "a2", "a3", "b1", "hourly", "hourly", "later"]
    assert [r for r in mesh._log.in_order if b'"output":"now"' in (r.value or b"")]


def test_the_schemas_are_current():
    wanted = runpy.run_path(str(ROOT / "scripts" / "write_schemas.py"))["schemas"]()
    files = (ROOT / "schemas").rglob("*.json")
    found = {str(file.relative_to(ROOT / "schemas")): file.read_text() for file in files}
    assert found == wanted, "run `make schemas`"


def test_the_schemas_accept_what_is_stored():
    validators = {
        file.stem: jsonschema.Draft202012Validator(json.loads(file.read_text()))
        for file in (ROOT / "schemas").glob("*/*.json")
    }
    for stored, _ in decoded(FORMAT_VERSION):
        validators[stored.get("type", "result")].validate(stored)
