"""Which records of an input topic are the same record."""

import json
import uuid

import pytest
from pydantic import BaseModel, Field, SecretStr

from callmesh import Capability, Service, Topic
from callmesh.core.node.intake import ParsedId
from callmesh.protocol.messages import Request, Source
from callmesh.protocol.names import digest, partition_of
from callmesh.protocol.records import Record
from callmesh.testing import Mesh


class Payment(BaseModel):
    amount: float
    currency: str = "EUR"
    pin: SecretStr | None = None


class Stamped(Payment):
    seen: uuid.UUID = Field(default_factory=uuid.uuid4)


def paying(kind=Payment, repeats="skip", **options):
    service, pay = Service("s"), Capability("pay", kind, float)

    @service.workflow(pay, input=Topic("in", repeats=repeats), output=Topic("out"), **options)
    async def handle(ctx, payment):
        return payment.amount

    return service


async def run_ids(service, *records, headers=None):
    async with Mesh(service) as mesh:
        for record in records:
            mesh.produce("in", record, headers=headers)
        await mesh.advance()
        assert not mesh.dead_letters
        return sorted(result["run_id"] for result in mesh.read("out"))


@pytest.mark.parametrize("kind", [Payment, Stamped])
@pytest.mark.parametrize(
    ("first", "second", "runs"),
    [
        (b'{"amount": 5, "id": 1}', b'{"amount": 5, "id": 2}', 2),
        (b'{"amount": 5, "id": 1}', b'{"amount": 5, "id": true}', 2),
        (b'{"amount": 5}', b'{"amount": 5, "id": 1}', 2),
        (b'{"amount": 5, "id": 9007199254740993}', b'{"amount": 5, "id": 9007199254740993.0}', 1),
        (b'{"amount": 0.100000000000000001}', b'{"amount": 1.0000000000000000100e-1}', 1),
        (b'{"amount": 5}', b'{"amount": 5, "currency": "EUR"}', 2),
        (b'{"amount": 5, "pin": "1111"}', b'{"amount": 5, "pin": "2222"}', 2),
        (b'{"amount": 5, "id": 0.100000000000000001}', b'{"amount": 5, "id": 0.1}', 2),
        (b'{"amount": 5, "id": 9007199254740993}', b'{"amount": 5, "id": 9007199254740992}', 2),
        (b'{"amount": 5, "id": "\\u00e9"}', '\ufeff{"id":"é",\r\n"amount":5.0}'.encode(), 1),
        (
            b'{"amount": 0.50, "id": 1e999999999999999999999}',
            b'{"amount": 5e-1, "id": 1e999999999999999999999}',
            1,
        ),
    ],
)
async def test_a_records_identity_is_its_own_json(kind, first, second, runs):
    assert len(await run_ids(paying(kind), first, second, first)) == runs


async def test_many_records_that_take_different_paths_to_their_runs_all_run():
    records = [{"amount": n // 3, "id": n} if n % 3 else {"amount": n + 0.5} for n in range(300)]
    assert len(set(await run_ids(paying(), *records, *records))) == 300


async def test_an_id_function_names_the_run_and_says_what_a_repeat_is():
    service = paying(id=lambda payment: f"pay-{payment.currency}")
    records = {"amount": 1}, {"amount": 2}, {"amount": 1, "currency": "NOK"}
    assert await run_ids(service, *records) == ["pay-EUR", "pay-NOK"]
    event = {"ce_specversion": b"1.0", "ce_source": b"shop", "ce_id": b"1"}
    assert await run_ids(service, records[0], headers=event) == ["pay-EUR"]


async def test_parsed_ids_are_the_first_releases_for_plain_records_and_for_events():
    service = paying(id=ParsedId(Capability("pay", Payment, float)))
    records = {"amount": 1, "at": 1}, {"amount": 1, "at": 2, "currency": "EUR"}
    assert await run_ids(service, *records) == [digest("pay", '{"amount":1.0}')]
    event = {"ce_specversion": b"1.0", "ce_source": b"shop", "ce_id": b"1"}
    assert await run_ids(service, *records, headers=event) == [digest("pay", "shop", "1")]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (
            lambda _: None,
            "id function failed: TypeError: it must return text, an int or a UUID, not NoneType",
        ),
        (lambda _: "", "id function returned empty text"),
        (lambda _: "x" * 257, "the id has 257 characters; the limit is 256"),
        (lambda payment: payment.number, "id function failed: AttributeError"),
    ],
)
async def test_a_bad_id_is_a_dead_letter(function, reason):
    async with Mesh(paying(id=function)) as mesh:
        mesh.produce("in", {"amount": 1})
        await mesh.advance()
        assert reason in mesh.dead_letters[0].failure.message


@pytest.mark.parametrize("repeats", ["skip", "run"])
async def test_reading_the_topic_again_after_the_window_runs_nothing_twice(repeats):
    service = paying(repeats=repeats)
    async with Mesh(service) as mesh:
        for number in range(20):
            mesh.produce("in", {"amount": 5, "id": number // 2})
        await mesh.advance(2 * 86_400)
        mesh._log.committed = {at: n for at, n in mesh._log.committed.items() if at[1] != "in"}
        await mesh.restart(service)
        await mesh.advance()
        assert len(mesh.read("out")) == {"skip": 10, "run": 20}[repeats]


@pytest.mark.parametrize("key", [None, lambda payment: payment.currency])
@pytest.mark.parametrize("options", [{}, {"id": lambda payment: f"pay-{payment.amount}"}])
async def test_a_repeat_of_what_the_first_release_accepted_starts_nothing(key, options, caplog):
    async with Mesh(paying(key=key, **options)) as mesh:
        for amount in range(8):
            old_id = digest("pay", json.dumps({"amount": float(amount)}, separators=(",", ":")))
            request = Request(
                capability="pay",
                call_id=old_id,
                input={"amount": amount},
                key=key and "EUR",
                source=Source(topic="in", topic_id="old", partition=0, offset=amount),
            )
            home = partition_of(request.key or old_id, 2)
            mesh._log.append([Record("callmesh.s.requests", home, None, request.encode())])
        for amount in range(10):
            mesh.produce("in", {"amount": amount, "currency": "EUR", "undeclared": 1})
        await mesh.advance()
        assert sorted(result["output"] for result in mesh.read("out")) == list(range(10))
        assert caplog.text.count("which an earlier release accepted") == 8


def test_contradictory_options_are_refused():
    with pytest.raises(ValueError, match="repeats must be 'skip' or 'run'"):
        Topic("in", repeats="drop")
    with pytest.raises(ValueError, match="id says which records are repeats"):
        paying(repeats="run", id=str)
    with pytest.raises(ValueError, match="id names the records of an input topic"):
        Service("s").workflow(Capability("pay", int, int), id=str)
