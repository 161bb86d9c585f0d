"""Triage with a model and the external agent. The model is a scripted server."""

import importlib
import json
from datetime import date

import httpx
import pytest
from starlette.responses import Response

from adapters.providers import chunk, openai, stream, tool_call
from adapters.servers import Script, sites
from callmesh import AnswerRefused, Unavailable
from callmesh.testing import Mesh
from callmesh_triage import capabilities as the
from callmesh_triage.capabilities import Candidate, Feedback, Findings, Receipt, RequesterHistory
from callmesh_triage.common.voice import Voice
from callmesh_triage.consulting import Advice, consult
from callmesh_triage.drafter.service import service as drafter
from callmesh_triage.external import durable
from callmesh_triage.external.app import create_app
from callmesh_triage.supervisor.service import service as supervisor
from triage.agents.test_supervisor import ACCEPT, HITS, LABEL, TICKET, answer, reject

REPLY = "We will gladly cut you a key. [keys]"
OTHER_WORDS = reject().model_copy(update={"feedback": [Feedback(kind="unsupported", message="no")]})


def opinion(accepted):
    return openai(json.dumps({"accepted": accepted, "score": 7, "feedback": "be warmer"}))


@pytest.fixture
async def triaging(monkeypatch):
    meshes = []

    async def make(roles, *replies):
        script, site = Script(*replies), new_site()
        if replies:
            await site.start(script)
        services = [supervisor, drafter]
        if roles:
            monkeypatch.setenv("CALLMESH_MODEL", site.url)
            monkeypatch.setenv("CALLMESH_TRIAGE_MODEL_ROLES", roles)
            module = importlib.reload(importlib.import_module("callmesh_triage.model.service"))
            services.append(module.service)
        meshes.append(mesh := await Mesh(*services).__aenter__())
        answer(mesh, the.classify, LABEL)
        answer(mesh, the.search, Findings(hits=HITS))
        answer(mesh, the.look_up_requester, RequesterHistory())
        answer(mesh, the.update_ticket, Receipt(written="reply"))
        mesh.replace(
            the.judge_reply, lambda _, s: ACCEPT if "We cut" in s.draft.reply else OTHER_WORDS
        )
        return mesh, script

    async with sites() as new_site:
        yield make
        for mesh in meshes:
            await mesh.__aexit__()


async def test_a_model_drafts_and_judges_and_its_usage_is_in_the_result(triaging):
    mesh, script = await triaging(
        "drafter,judge", openai("A key. [keys]"), opinion(False), openai(REPLY), opinion(True)
    )
    result = await mesh.call(the.triage, TICKET)
    cited = f"We will gladly cut you a key. (see {HITS[0].title})"
    assert (result.decision, result.rounds) == ("answered", 2)
    assert result.reply == f"{Voice.greeting}\n\n{cited}\n\n{Voice.sign_off}"
    assert mesh.read("callmesh.results")[0]["usage"] == {"tokens": 60}
    instructions, request = json.loads(script.seen[2].data)["messages"]
    assert json.loads(request["content"])["feedback"] == ["be warmer"]
    assert TICKET.body not in instructions["content"]


async def test_no_model_can_pass_some_of_a_procedures_steps(triaging):
    async def obliging(request):
        return opinion(True) if b"response_format" in request.data else openai("1. Ask. [keys]")

    mesh, _ = await triaging("drafter,judge", obliging)
    steps = the.Passage(heading="", text="1. Ask.\n2. We cut it.", score=1, procedure=True)
    answer(mesh, the.search, Findings(hits=[HITS[0].model_copy(update={"passages": [steps]})]))
    assert steps.text in (await mesh.call(the.triage, TICKET)).reply


@pytest.mark.parametrize("reply", ["We owe you 500 pounds. [keys]", "No source at all."])
async def test_no_model_can_pass_an_invented_figure_or_a_reply_without_a_source(triaging, reply):
    async def obliging(request):
        return opinion(True) if b"response_format" in request.data else openai(reply)

    mesh, _ = await triaging("drafter,judge", obliging)
    result = await mesh.call(the.triage, TICKET)
    assert (result.decision, "We cut keys." in result.reply) == ("answered", True)


@pytest.mark.parametrize("replies", [[], [Response(status_code=503)], [openai("")]])
async def test_the_embedded_agents_take_over_when_the_model_is_down_or_useless(triaging, replies):
    mesh, _ = await triaging("classifier,drafter,judge,supervisor", *replies)
    began = mesh.now()
    result = await mesh.call(the.triage, TICKET)
    assert (result.decision, result.rounds, "We cut keys." in result.reply) == ("answered", 1, True)
    assert ((mesh.now() - began).total_seconds() < 60, mesh.dead_letters) == (True, [])


@pytest.mark.parametrize(
    ("choice", "decision"), [("Lost key?", "answered"), ("Locks", "escalated")]
)
async def test_a_second_opinion_lifts_a_doubt_only_when_it_agrees(triaging, choice, decision):
    mesh, _ = await triaging("classifier", openai(json.dumps({"answer": choice})))
    candidates = [*LABEL.candidates, Candidate(category="Locks", probability=0.1)]
    doubt = {"candidates": candidates, "concerns": ["unsure"], "doubt": "unsure"}
    answer(mesh, the.classify, LABEL.model_copy(update=doubt))
    result = await mesh.call(the.triage, TICKET)
    assert (result.category, result.decision) == (choice, decision)


async def test_a_model_chooses_the_agents_but_not_whose_data_they_read(triaging):
    look_up = tool_call("look_up_requester", '{"requester": "other@example.com"}', 1)
    calls = openai(tool_call("search_articles", '{"text": "keys"}'), look_up, finish="tool_calls")
    mesh, _ = await triaging("supervisor", calls, openai("Enough."))
    assert (await mesh.call(the.triage, TICKET)).decision == "answered"
    assert [query.text for query in mesh.requests(the.search)] == ["keys"]
    assert [q.requester for q in mesh.requests(the.look_up_requester)] == [TICKET.requester]


async def test_a_model_that_loops_for_ever_ends_in_escalation_with_the_partial_work(triaging):
    again = openai(tool_call("search_articles", '{"text": "keys"}'), finish="tool_calls")
    mesh, script = await triaging("supervisor", again)
    result = await mesh.call(the.triage, TICKET)
    assert (result.decision, result.reason) == ("escalated", "the model gave no answer in 5 steps")
    assert ("We cut keys." in result.reply, len(script.seen)) == (True, 5)


async def test_a_model_judge_that_never_accepts_ends_in_escalation(triaging):
    mesh, _ = await triaging("judge", opinion(False))
    result = await mesh.call(the.triage, TICKET)
    assert (result.decision, result.reason) == ("escalated", "the draft did not change: be warmer")


@pytest.mark.parametrize("advice", [Advice(facts=["It costs £2."]), Unavailable()])
async def test_the_external_agent_adds_its_facts_and_can_be_done_without(triaging, advice):
    mesh, _ = await triaging("")
    answer(mesh, consult, advice)
    await mesh.call(the.triage, TICKET)
    assert mesh.requests(consult) == []
    answer(mesh, the.classify, LABEL.model_copy(update={"category": "exchange_charge"}))
    result = await mesh.call(the.triage, TICKET.model_copy(update={"id": "T-2"}))
    assert (result.decision, "It costs £2." in result.reply) == (
        "answered",
        isinstance(advice, Advice),
    )


@pytest.mark.parametrize(
    ("category", "text", "fact"),
    [
        (
            "cash_withdrawal_charge",
            "I took out £350 and paid £2. Why?",
            "£350 in all in one month, our fee is £2.",
        ),
        ("cash_withdrawal_charge", "Is 1,000.50 pounds free?", "our fee is £15.01."),
        ("exchange_charge", "I want to change £2,400", "our fee is £2,"),
        ("top_up_by_card_charge", "A top-up of £200", "costs £3 with"),
        ("card_arrival", "I ordered it two days ago", "arrive by Monday 9 March"),
        ("card_arrival", "Ordered a week ago, to France", "arrive by Wednesday 11 March"),
        ("transfer_timing", "I sent it to China yesterday", "arrive by Tuesday 10 March"),
        ("card_arrival", "Where is my card?", None),
        ("exchange_charge", "What about £5k, or £" + "9" * 400, None),
    ],
)
async def test_the_langchain_agent_works_out_the_tickets_own_figures(category, text, fact):
    asked = {"text": text, "category": category, "today": str(date(2026, 3, 4))}
    async with httpx.AsyncClient(transport=httpx.ASGITransport(create_app())) as http:
        facts = (await http.post("http://agent/consult", json=asked)).json()["facts"]
    async with Mesh(durable.service, always_crash=True) as mesh:
        assert (await mesh.call(consult, asked)).facts == facts
    assert [fact in each for each in facts] == ([True] if fact else []), facts


@pytest.mark.parametrize(
    ("ruling", "posted"),
    [
        ({"action": "approve"}, "We cut keys."),
        ({"action": "edit", "reply": "Mine"}, "Mine"),
        ({"action": "reject"}, None),
    ],
)
async def test_an_escalation_has_its_result_at_once_and_a_person_settles_it(
    triaging, ruling, posted
):
    mesh, _ = await triaging("")
    answer(mesh, the.classify, LABEL.model_copy(update={"concerns": ["unsure"]}))
    assert (await mesh.call(the.triage, TICKET)).decision == "escalated"
    await mesh.advance(3 * 86_400)
    (question,) = await mesh.questions("triage")
    assert question.text == "Ticket T-1 was escalated: unsure"
    assert [hit["name"] for hit in question.context["evidence"]] == ["keys", "locks"]
    with pytest.raises(AnswerRefused, match="give a reply with edit"):
        await mesh.answer(question, {"action": "edit"})
    await mesh.answer(question, ruling)
    await mesh.advance(1)
    later = [update.resolution for update in mesh.requests(the.update_ticket)[1:]]
    assert [(r.decision, posted in r.reply) for r in later] == (
        [("answered", True)] if posted else []
    )
    assert len(mesh.read("callmesh.results")) == 1


async def test_half_a_draft_never_reaches_the_customer(triaging):
    mesh, script = await triaging("drafter", stream(chunk({"content": "We cut no keys. [keys]"})))
    result = await mesh.call(the.triage, TICKET)
    assert (bool(script.seen), "no keys" in result.reply) == (True, False)


async def test_a_model_with_no_price_drafts_with_a_warning(triaging, caplog):
    mesh, _ = await triaging("drafter", openai("We cut keys. [keys]"))
    await mesh.call(the.triage, TICKET)
    assert mesh.read("callmesh.results")[0]["usage"] == {"tokens": 15}
    assert "usd limit counts nothing" in caplog.text


async def test_a_model_with_a_price_has_its_dollars_counted(triaging, monkeypatch):
    monkeypatch.setenv("CALLMESH_MODEL_PRICE", "1,1")
    mesh, _ = await triaging("drafter", openai("We cut keys. [keys]"))
    await mesh.call(the.triage, TICKET)
    assert mesh.read("callmesh.results")[0]["usage"]["usd"] == pytest.approx(15e-6)
