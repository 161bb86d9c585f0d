"""The workflow's decisions, with every agent but the drafter replaced."""

import asyncio
import subprocess
import sys

import pytest

from callmesh import TerminalError, Unavailable
from callmesh_triage.capabilities import (
    Draft,
    EarlierTicket,
    Feedback,
    Findings,
    Receipt,
    RequesterHistory,
    Ticket,
    Verdict,
    classify,
    draft_reply,
    judge_reply,
    look_up_requester,
    search,
    triage,
    update_ticket,
)
from callmesh_triage.supervisor.service import MAX_ROUNDS
from callmesh_triage.supervisor.service import service as supervisor
from triage.stand_ins import ACCEPT, CANDIDATES, HITS, LABEL, TICKET, answer, supervised

ADD_LOCKS = Feedback(kind="missing", message="say more of locks", article="locks")


def reject(score=0.5, **fields):
    return Verdict(
        accepted=False, score=score, relevance=score, support=1, feedback=[ADD_LOCKS], **fields
    )


@pytest.fixture
async def mesh():
    async with supervised() as mesh:
        yield mesh


async def test_an_accepted_draft_is_written_to_the_helpdesk(mesh):
    result = await mesh.call(triage, TICKET)
    assert (result.decision, result.rounds, result.reason) == ("answered", 1, None)
    assert (result.category, result.confidence, result.sources) == ("Lost key?", 0.9, ["keys"])
    assert "We cut keys." in result.reply
    assert mesh.requests(search)[0].candidates == CANDIDATES
    assert [update.resolution for update in mesh.requests(update_ticket)] == [result]


async def test_search_and_the_look_up_run_together(mesh):
    both = asyncio.Barrier(2)

    def meeting(output):
        async def handler(ctx, value):
            await both.wait()
            return output

        return handler

    mesh.replace(search, meeting(Findings(hits=HITS)))
    mesh.replace(look_up_requester, meeting(RequesterHistory()))
    assert (await mesh.call(triage, TICKET)).decision == "answered"


async def test_feedback_changes_the_second_draft(mesh):
    answer(mesh, judge_reply, reject(), ACCEPT)
    result = await mesh.call(triage, TICKET)
    assert (result.decision, result.rounds, result.sources) == ("answered", 2, ["keys", "locks"])
    assert "We change locks." in result.reply


async def test_a_judge_that_never_accepts_ends_with_the_best_draft(mesh):
    answer(mesh, draft_reply, *(Draft(reply=f"draft {n}", sources=["keys"]) for n in range(1, 9)))
    answer(mesh, judge_reply, reject(0.2), reject(0.6), reject(0.4))
    result = await mesh.call(triage, TICKET)
    assert (result.decision, result.rounds, result.reply) == ("escalated", MAX_ROUNDS, "draft 2")
    assert result.reason == "the judge accepted no draft in 3 rounds: say more of locks"
    assert (result.category, result.sources) == ("Lost key?", ["keys", "locks"])
    assert len(mesh.requests(judge_reply)) == MAX_ROUNDS


@pytest.mark.parametrize(
    ("verdict", "rounds", "reason"),
    [(reject(), 2, "the draft did not change"), (reject(revisable=False), 1, "saw no way to mend")],
)
async def test_refining_stops_when_it_cannot_help(mesh, verdict, rounds, reason):
    answer(mesh, judge_reply, verdict)
    result = await mesh.call(triage, TICKET)
    assert (result.decision, result.rounds) == ("escalated", rounds)
    assert reason in result.reason


@pytest.mark.parametrize(
    ("capability", "output"),
    [
        (classify, LABEL.model_copy(update={"concerns": ["unsure"]})),
        (search, Findings(hits=HITS, concerns=["unsure"])),
    ],
)
async def test_an_agents_concern_escalates_with_the_partial_work(mesh, capability, output):
    answer(mesh, capability, output)
    result = await mesh.call(triage, TICKET)
    assert (result.decision, result.reason) == ("escalated", "unsure")
    assert (result.category, result.sources) == ("Lost key?", ["keys", "locks"])
    assert "We cut keys." in result.reply


async def test_finding_nothing_escalates(mesh):
    answer(mesh, search, Findings(hits=[]))
    result = await mesh.call(triage, TICKET)
    assert (result.reason, result.reply, result.rounds) == ("no article was found", None, 0)


@pytest.mark.parametrize(
    "capability",
    [classify, search, draft_reply, judge_reply],
    ids=lambda capability: capability.name,
)
async def test_a_failed_call_escalates_with_its_reason(mesh, capability):
    answer(mesh, capability, TerminalError("out of order"))
    result = await mesh.call(triage, TICKET)
    assert result.decision == "escalated"
    assert result.reason.startswith(f"{capability.name} failed")
    assert "out of order" in result.reason
    assert (result.category is None) == (capability is classify)
    assert (result.sources == []) == (capability is search)
    assert len(mesh.requests(update_ticket)) == 1


@pytest.mark.parametrize(
    ("capability", "output"),
    [(look_up_requester, RequesterHistory()), (update_ticket, Receipt(written="reply"))],
)
async def test_a_failed_helpdesk_call_is_held_until_it_is_redriven(mesh, capability, output):
    answer(mesh, capability, *[RuntimeError("server error")] * 3, output)
    run = await mesh.start(triage, TICKET)
    await mesh.advance(24 * 3600)
    assert run.status == "held"
    mesh.redrive(*mesh.dead_letters)
    assert (await run.result()).decision == "answered"
    assert len(mesh.requests(classify)) == 1


async def test_a_helpdesk_that_is_down_for_two_days_fails_nothing(mesh):
    down = Unavailable("down", retry_after=12 * 3600)
    answer(mesh, update_ticket, *[down] * 4, Receipt(written="reply"))
    assert (await mesh.call(triage, TICKET)).decision == "answered"
    assert not mesh.dead_letters


@pytest.mark.parametrize(
    ("earlier", "priority", "reason"),
    [
        ([("open", "parking")], "normal", None),
        ([("solved", "lost_key")], "high", None),
        (
            [("open", "lost_key")],
            "high",
            "the requester's ticket E-0 on this topic is not solved yet",
        ),
        (
            [("solved", "lost_key"), ("closed", "lost_key")],
            "high",
            "the requester has asked about this topic 2 times before",
        ),
    ],
)
async def test_the_requesters_history_counts(mesh, earlier, priority, reason):
    tickets = [
        EarlierTicket(id=f"E-{n}", subject="", status=status, tags=[tag])
        for n, (status, tag) in enumerate(earlier)
    ]
    answer(mesh, look_up_requester, RequesterHistory(tickets=tickets))
    result = await mesh.call(triage, TICKET)
    assert (result.priority, result.reason) == (priority, reason)


async def test_a_ticket_that_nearly_fills_a_message_is_answered(mesh):
    ticket = Ticket(id="T-1", body=" " * 20_000 + "lost key " * 97_000)
    assert (await mesh.call(triage, ticket)).decision == "answered"
    assert len(mesh.requests(judge_reply)[0].text) == 10_000
    assert len(mesh.requests(update_ticket)[0].ticket.body) == 65_536


def test_the_supervisor_and_the_drafter_import_no_ml_library():
    code = (
        "import sys, callmesh_triage.supervisor.service, callmesh_triage.drafter.service;"
        "sys.exit(' '.join({'numpy', 'onnxruntime', 'sklearn'} & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_an_urgent_ticket_and_another_requesters_pass_a_backlog(mesh, monkeypatch):
    monkeypatch.setattr(supervisor, "max_active_runs", 2)
    mesh.replace(classify, lambda ctx, ticket: asyncio.sleep(1, LABEL))
    tickets = [TICKET.model_copy(update={"id": f"T-{number}"}) for number in range(60)]
    tickets[-1].body = "My card was stolen, please block it immediately"
    tickets[-2].requester = "b@example.com"
    for ticket in tickets:
        mesh.produce("{namespace}.tickets", ticket)
    await mesh.advance(100)

    order = [ticket.id for ticket in mesh.requests(classify)]
    assert (order[0], len(order)) == ("T-59", 60)
    assert order.index("T-58") <= 2
