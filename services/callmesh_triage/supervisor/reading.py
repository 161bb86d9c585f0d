"""A ticket as the other services get it: as text, without its secrets, and of a bounded size."""

import hashlib

from callmesh_triage.capabilities import Priority, Ticket
from callmesh_triage.common import urgency
from callmesh_triage.common.mail import own_words
from callmesh_triage.common.markup import without_markup
from callmesh_triage.common.masking import OMISSION, mask

# Constants, not settings: a run must replay the same in a worker with another environment.
MAX_FIELD_CHARACTERS_FOR_MODELS = 10_000
MAX_FIELD_CHARACTERS_FOR_HELPDESK = 65_536  # leaves room in the message for the resolution
_MAX_READ_CHARACTERS = 200_000
_MAX_SKIMMED_CHARACTERS = 1000  # every ticket of a backlog is skimmed before any is chosen


def priority_of(ticket: Ticket) -> Priority:
    """From its first words alone, since no agent has read it yet."""
    return urgency.priority("normal", ticket.text[:_MAX_SKIMMED_CHARACTERS])


def tenant_of(ticket: Ticket) -> str:
    """Operators see tenants, so it is not the requester's address itself."""
    return hashlib.sha256((ticket.requester or "").strip().lower().encode()).hexdigest()[:12]


def for_events(text: str) -> str:
    """As much as the helpdesk gets, and a mark if there was more."""
    plain = _as_text(text.strip()[:_MAX_READ_CHARACTERS])
    is_cut = len(plain) > MAX_FIELD_CHARACTERS_FOR_HELPDESK or len(text) > _MAX_READ_CHARACTERS
    return _masked_start(plain) + (f"\n\n{OMISSION}" if is_cut else "")


def for_helpdesk(ticket: Ticket) -> Ticket:
    subject = ticket.subject and _masked_start(ticket.subject.strip())
    body = ticket.body and _masked_start(_as_text(ticket.body.strip()[:_MAX_READ_CHARACTERS]))
    return Ticket(id=ticket.id, subject=subject, body=body, requester=ticket.requester)


def _as_text(text: str) -> str:
    return without_markup(text).strip() or text


def _masked_start(text: str) -> str:
    """It is masked a little past the cut, or part of a secret could be left there."""
    limit = MAX_FIELD_CHARACTERS_FOR_HELPDESK
    return mask(text[: limit + 1_000])[:limit]


def for_models(safe: Ticket) -> Ticket:
    """So that a huge ticket is not copied into every request. Quoted history goes first."""
    body = safe.body
    if body and len(body) > MAX_FIELD_CHARACTERS_FOR_MODELS:
        body = own_words(body).strip() or body
    return safe.model_copy(update={"subject": _ends_of(safe.subject), "body": _ends_of(body)})


def _ends_of(text: str | None) -> str | None:
    if text is None or len(text) <= MAX_FIELD_CHARACTERS_FOR_MODELS:
        return text
    end = f"\n\n{OMISSION}\n\n{text[-MAX_FIELD_CHARACTERS_FOR_MODELS // 4 :]}"
    return text[: MAX_FIELD_CHARACTERS_FOR_MODELS - len(end)] + end
