"""The triage workflow: classify, search and look up, draft and judge, then answer or escalate."""

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import nullcontext
from typing import TypeVar

from callmesh import CallFailed, CallOptions, Service, Topic, WorkflowContext
from callmesh.core.node.intake import ParsedId
from callmesh.patterns import Round, refine
from callmesh_triage import capabilities as the
from callmesh_triage import model_roles
from callmesh_triage.capabilities import Draft, Resolution, Ticket, Verdict
from callmesh_triage.common import settings
from callmesh_triage.common.calling import HELPDESK, NEEDED
from callmesh_triage.consulting import CONSULTED_CATEGORIES, Consultation, consult
from callmesh_triage.supervisor import corrections, reading
from callmesh_triage.supervisor.case import Case
from callmesh_triage.supervisor.conversation import Conversation
from callmesh_triage.supervisor.review import review_escalation
from callmesh_triage.supervisor.team import Team

T = TypeVar("T")

MAX_ROUNDS = 3
# A model gets these rounds first. If it has not pleased the judge, the embedded drafter takes over.
MODEL_ROUNDS = 2

# A replay does not check budgets, so these can change under open runs.
_MAX_TOKENS, _MAX_USD = settings.max_tokens(), settings.max_usd()

service = Service("supervisor")
service.workflow(the.review, compare_inputs=False)(review_escalation)
service.workflow(
    corrections.keep_correction,
    key=lambda correction: correction.ticket_id,
    memory_ttl=corrections.KEPT_SECONDS,
)(corrections.keep)


@service.workflow(
    the.triage,
    input=Topic("{namespace}.tickets"),
    output=Topic("{namespace}.results"),
    key=lambda ticket: ticket.id,
    subject=lambda ticket: ticket.requester,
    # A helpdesk's webhook repeats a ticket with new times and tags. Only new text is a follow-up.
    id=ParsedId(the.triage),
    redact=reading.for_events,
    fair_by=reading.tenant_of,
    priority=reading.priority_of,
    # A better mask, or a new HTML converter, must not park open runs. So no call may depend on
    # the ticket's text: only on what the agents say of it.
    compare_inputs=False,
)
async def triage_ticket(ctx: WorkflowContext, ticket: Ticket) -> Resolution:
    case, team, earlier = Case(), await Team.gather(ctx), Conversation(ctx.memory)
    whole = reading.for_helpdesk(ticket)
    excerpt = earlier.as_reply(reading.for_models(whole))
    with ctx.budget(tokens=_MAX_TOKENS, usd=_MAX_USD) if team.has_a_model else nullcontext():
        labelling = team.ask(model_roles.classify_with_model, the.classify, excerpt)
        label = await _or_concern(case, labelling)
        if label and ctx._replays_first_release:
            label.needs_nobody = None  # that release went on, whatever a newer classifier said
        case.note_label(label)
        if not case.needs_nobody:
            await _investigate(ctx, team, case, excerpt)
            if case.hits:
                await _write_reply(ctx, team, case, excerpt.text)
            case.concerns += earlier.concerns(case.draft.sources if case.draft else [])
    update = the.TicketUpdate(
        ticket=whole, resolution=case.resolution(ticket.id), reviewed=False, run_id=ctx.run_id
    )
    options: CallOptions = {**HELPDESK, "priority": case.priority}
    await _or_concern(case, ctx.call(the.update_ticket, update, **options))
    resolution, review_id = case.resolution(ticket.id), None
    if resolution.decision == "escalated":
        if earlier.review_id:
            ctx.cancel(the.review, earlier.review_id, reason="the requester has written again")
        escalation = the.Escalation(
            ticket=whole,
            resolution=resolution,
            evidence=case.hits,
            earlier=earlier.escalated,
            run_id=ctx.run_id,
            candidates=case.label.candidates if case.label else [],
        )
        review_id = ctx.start(the.review, escalation, detach=True, priority=case.priority)
    earlier.note(whole, resolution, review_id)
    return resolution


async def _investigate(ctx: WorkflowContext, team: Team, case: Case, ticket: Ticket) -> None:
    """A model may choose the questions. Code still asks those that a decision rests on."""
    inquiry = model_roles.Inquiry(ticket=ticket, label=case.label, can_consult=team.has(consult))
    chosen = await team.try_asking(model_roles.investigate_with_model, inquiry)
    known = chosen or model_roles.Evidence()

    async def find_articles() -> the.Findings:
        query = the.Query.about(ticket.text, case.label)
        return known.findings or await ctx.call(the.search, query, **NEEDED)

    async def read_history() -> the.RequesterHistory:
        requester = the.RequesterQuery(ticket_id=ticket.id, requester=ticket.requester)
        return known.history or await ctx.call(the.look_up_requester, requester, **HELPDESK)

    async def work_out() -> list[str]:
        return chosen.facts if chosen else await _consult(ctx, team, case, ticket)

    findings, history, case.facts = await asyncio.gather(
        _or_concern(case, find_articles()), _or_concern(case, read_history()), work_out()
    )
    case.concerns += known.concerns
    case.note_findings(findings)
    case.note_history(history)


async def _consult(ctx: WorkflowContext, team: Team, case: Case, ticket: Ticket) -> list[str]:
    if case.label is None or case.label.category not in CONSULTED_CATEGORIES:
        return []
    question = Consultation(text=ticket.text, category=case.label.category, today=ctx.now().date())
    advice = await team.try_asking(consult, question)
    return advice.facts if advice else []


async def _write_reply(ctx: WorkflowContext, team: Team, case: Case, text: str) -> None:
    """Leaves the accepted draft in the case, or else the best one and a concern."""
    model_rounds = MODEL_ROUNDS if team.has(model_roles.draft_with_model) else 0

    async def draft(rounds: Sequence[Round[Draft, Verdict]]) -> Draft:
        feedback = [item for each in rounds for item in each.verdict.feedback]
        request = the.DraftRequest(text=text, hits=case.hits, feedback=feedback)
        if len(rounds) < model_rounds:
            written = await team.try_asking(model_roles.draft_with_model, request)
            if written and all(written != each.draft for each in rounds):
                return written
        return await ctx.call(the.draft_reply, request, **NEEDED)

    async def judge(draft: Draft) -> Verdict:
        known = case.label.model_dump(include={"embedding", "vouched"}) if case.label else {}
        submission = the.Submission(text=text, hits=case.hits, draft=draft, **known)
        return await team.ask(model_roles.judge_with_model, the.judge_reply, submission)

    refined = await refine(ctx, draft, judge, max_rounds=MAX_ROUNDS + model_rounds, patience=None)
    case.draft, case.rounds = refined.best, len(refined.rounds)
    if not refined.accepted:
        feedback = refined.rounds[-1].verdict.feedback if refined.rounds else []
        objections = "; ".join(item.message for item in feedback[:3])
        case.concerns.append(f"{refined.reason[:400]}: {objections}".removesuffix(": "))


async def _or_concern(case: Case, call: Awaitable[T]) -> T | None:
    """A failure becomes a concern, so that the ticket still reaches a person."""
    try:
        return await call
    except CallFailed as failure:
        case.note_failure(failure)
        return None
