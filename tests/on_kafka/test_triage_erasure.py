"""Triage's subject is the requester, whether a ticket comes from Zendesk or from a file."""

import asyncio
import json
from datetime import UTC, datetime

import pytest

from callmesh.local.processes import stop_all
from callmesh_triage.intake.capabilities import Notice, take_in_ticket
from on_kafka import private_rig
from on_kafka.private_rig import Private
from on_kafka.rig import until
from on_kafka.test_zendesk_intake import TARGETS
from triage.parts import environment
from triage.scripted_zendesk import CUSTOMER, scripted_zendesk


async def take_in(private, number):
    notice = Notice(ticket_id=number, since=datetime(2020, 1, 1, tzinfo=UTC))
    async with private.client() as client:
        return await client.call(take_in_ticket, notice)


@pytest.mark.full
def test_a_requester_is_erased_from_intake_triage_the_inbox_and_the_corrections(rig, monkeypatch):
    monkeypatch.setattr(private_rig, "USERS_TOPICS", ("tickets", "results"))
    private = Private(rig)
    with scripted_zendesk() as zendesk:
        login = environment(url=zendesk.url, client_id="id", client_secret="s3cret", mode="live")
        workers = [rig.spawn("worker", each, "--grace=0", env=login) for each in TARGETS.values()]
        for worker in workers:
            rig.wait_for_log(worker, "serving partitions")

        for number in 1, 2:
            zendesk.add(number, "Something about marmalade", at=None)
            assert len(asyncio.run(take_in(private, str(number)))) == 1
        rows = [
            {"id": "3", "body": "Something about porridge", "requester": "Ada@Example.com"},
            {"id": "4", "body": "Something about kippers", "requester": "bob@example.com"},
        ]
        file = "\n".join(map(json.dumps, rows))
        submitted = rig.cli("triage", "submit", "-", "-ojsonl", stdin=file).stdout
        assert [json.loads(line)["output"]["ticket_id"] for line in submitted.splitlines()] == [
            "3",
            "4",
        ]
        assert rig.cli("triage", "submit", "-", "-ojsonl", stdin=file).stdout == submitted

        first, *_ = until(lambda: len(found := rig.json("inbox", "list")) == 4 and found)
        rig.cli("inbox", "answer", first["id"], '{"action": "reject", "category": "cooking"}')
        until(lambda: "marmalade" in rig.cli("triage", "corrections").stdout)
        copy = private.records()
        assert "intake.replies" in private.places_decrypting_to("marmalade", copy, with_disk=False)

        rig.cli("erase", str(CUSTOMER))
        rig.cli("erase", "ada@example.COM")
        until(lambda: len(rig.json("inbox", "list")) == 1)
        assert asyncio.run(take_in(private, "1")) == []
        assert "marmalade" not in rig.cli("triage", "corrections").stdout
        stop_all(workers, 30)
    for erased in "marmalade", "porridge":
        for records in copy, private.records():
            assert private.places_decrypting_to(erased, records, with_disk=False) == set()
    assert private.places_decrypting_to("kippers", private.records(), with_disk=False)
    assert private.places_with("kippers") == set()
