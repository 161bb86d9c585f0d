"""What the triage services offer each other. They share these definitions, never their code."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from callmesh import Capability

Priority = Literal["low", "normal", "high", "urgent"]
Decision = Literal["answered", "escalated", "ignored"]
Category = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
# The classifier's vector of a ticket, which spares the others making it. It names its text.
Embedding = Annotated[str, StringConstraints(max_length=2000)] | None


class Ticket(BaseModel):
    """A customer's message. Unknown fields are ignored, and a numeric id is read as text."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: Annotated[str, StringConstraints(min_length=1, max_length=256)]
    subject: Annotated[str, Field(strict=True)] | None = None
    body: Annotated[str, Field(strict=True)] | None = None
    requester: Annotated[str, StringConstraints(max_length=320)] | None = None

    @model_validator(mode="after")
    def _has_text(self) -> Self:
        if not self.text:
            raise ValueError("subject and body are both missing or empty")
        return self

    @property
    def text(self) -> str:
        parts = ((self.subject or "").strip(), (self.body or "").strip())
        return "\n\n".join(part for part in parts if part)


class Resolution(BaseModel):
    """What became of a ticket. An escalated one keeps its best draft in `reply`.

    An ignored one, such as thanks or a bounce, needs neither a reply nor a person.
    """

    ticket_id: str
    category: str | None
    confidence: float
    priority: Priority
    decision: Decision
    reply: str | None
    sources: list[str]
    rounds: int
    reason: str | None


class Candidate(BaseModel):
    category: str
    probability: Annotated[float, Field(ge=0, le=1)]


class Label(BaseModel):
    """`confidence` is the chance that `category` is right. `candidates` are best first.

    Each of `concerns` is a reason for a person to take the ticket. They come from the agent, with
    its thresholds applied, so that a workflow replays the same after a setting changes.
    """

    category: str
    confidence: float
    priority: Priority
    candidates: list[Candidate] = []
    category_count: int = 0  # of all that the classifier knows
    concerns: list[str] = []
    doubt: str | None = None  # the one of `concerns` that is about the category
    embedding: Embedding = None
    needs_nobody: str | None = None  # why, if the ticket asks for nothing
    vouched: list[str] = []  # the category's article, if a labelled ticket of it is like this one


class Query(BaseModel):
    """`candidates` favour the articles written for those categories, if there are any."""

    text: str
    candidates: list[Candidate] = []
    category_count: int = 0
    embedding: Embedding = None

    @classmethod
    def about(cls, text: str, label: Label | None) -> Self:
        if label is None:
            return cls(text=text)
        return cls(
            text=text,
            candidates=label.candidates,
            category_count=label.category_count,
            embedding=label.embedding,
        )


class Passage(BaseModel):
    """A piece of an article, in Markdown. `score` is how near it is to the query, up to 1.

    A `procedure` is given whole or not at all. A passage that is not `quotable` is too long, or has
    lost words to a template: `text` only shows what it is about, and a reply links to it.
    `anchor` is its place on the article's page. The passages of an article that have `answers` set
    make up its answer together.
    """

    heading: str
    text: str
    score: float
    anchor: str = ""
    procedure: bool = False
    quotable: bool = True
    answers: bool = False


class Hit(BaseModel):
    """An article that was found: its nearest passages, in its order, and example questions."""

    name: str
    title: str
    score: float
    passages: list[Passage]
    questions: list[str] = []
    url: str | None = None  # at which a customer can read it


class Findings(BaseModel):
    """`hits` are best first. `concerns` are as in `Label`."""

    hits: list[Hit]
    concerns: list[str] = []


class Draft(BaseModel):
    """`sources` are the names of the articles that `reply` cites, best first.

    It cites each by its title and URL, or as `[name]`. `courtesies` are the team's own greeting
    and sign-off, as they stand in `reply`, for which the judge needs no source.
    """

    reply: str
    sources: list[str]
    courtesies: list[str] = []


class Feedback(BaseModel):
    """One thing to change in a draft, with a `message` for people.

    - `off_topic`: `article` does not answer the ticket.
    - `missing`: `quote`, a passage of `article`, answers something that the draft does not.
    - `unsupported`: `quote`, a sentence of the draft, is in none of the articles that it cites.
    - `citation`: `article` is listed but not cited, or was never found; or a link is in no source.
    - `other`: whatever `message` says.
    """

    kind: Literal["off_topic", "missing", "unsupported", "citation", "other"]
    message: str
    article: str | None = None
    quote: str | None = None


class DraftRequest(BaseModel):
    """`text` is the ticket's. `feedback` is all that the judge has said so far, oldest first."""

    text: str
    hits: list[Hit]
    feedback: list[Feedback] = []


class Submission(BaseModel):
    """A draft, with the ticket's `text` and the evidence to judge it by."""

    text: str
    hits: list[Hit]
    draft: Draft
    embedding: Embedding = None
    vouched: list[str] = []  # as in `Label`: these count as relevant


class Verdict(BaseModel):
    """Scores run from 0 to 1. `revisable` is false when no draft from these hits could pass."""

    accepted: bool
    score: float
    relevance: float
    support: float
    feedback: list[Feedback] = []
    revisable: bool = True


class RequesterQuery(BaseModel):
    ticket_id: str
    requester: str | None


class EarlierTicket(BaseModel):
    id: str
    subject: str
    status: str
    tags: list[str]


class RequesterHistory(BaseModel):
    """The requester's other tickets, newest first, 20 at most."""

    tickets: list[EarlierTicket] = []


class TicketUpdate(BaseModel):
    """`reviewed` is whether a person gave the answer, and `run_id` is that of the message's triage.

    Release 0.1.0's supervisor gives neither.
    """

    ticket: Ticket
    resolution: Resolution
    reviewed: bool | None = None
    run_id: str | None = None


class Receipt(BaseModel):
    """What the helpdesk was sent. `reason` says why, if that is less than the resolution."""

    written: Literal["reply", "note", "nothing"]
    comment_id: int | None = None
    reason: str | None = None


class EarlierMessage(BaseModel):
    """The start of a message on the same ticket. `reason` is why it was escalated."""

    text: str
    reason: str | None


class Escalation(BaseModel):
    """What a person sees in the inbox: the ticket, the best draft, and the articles found."""

    ticket: Ticket
    resolution: Resolution
    evidence: list[Hit]
    earlier: list[EarlierMessage] = []  # oldest first
    run_id: str | None = None  # of the triage that escalated it
    candidates: list[Candidate] = []  # as in `Label`, for a person who corrects the category


class Ruling(BaseModel):
    """`approve` posts the draft, `edit` posts `reply` in its place, and `reject` posts nothing.

    With any of them, `category` corrects the ticket's category.
    """

    model_config = ConfigDict(extra="forbid")

    action: Literal["approve", "edit", "reject"]
    reply: Annotated[str, StringConstraints(max_length=16_000)] | None = None
    category: Category | None = None

    @model_validator(mode="after")
    def _has_a_reply_to_edit(self) -> Self:
        if (self.action == "edit") != bool((self.reply or "").strip()):
            raise ValueError("give a reply with edit, and with nothing else")
        return self


class Reviewed(BaseModel):
    """`ruling` and `by` are None if nobody answered in time."""

    ruling: Ruling | None
    by: str | None
    receipt: Receipt | None


triage = Capability("triage", Ticket, Resolution, description="Answers or escalates a ticket")
review = Capability(
    "review_escalation", Escalation, Reviewed, description="Has a person settle an escalated ticket"
)
classify = Capability(
    "classify", Ticket, Label, description="Names a ticket's category and priority"
)
search = Capability("search", Query, Findings, description="Finds articles that answer a question")
draft_reply = Capability(
    "draft_reply", DraftRequest, Draft, description="Builds a reply from the passages found"
)
judge_reply = Capability(
    "judge_reply", Submission, Verdict, description="Scores a draft and says what to change"
)
look_up_requester = Capability(
    "look_up_requester",
    RequesterQuery,
    RequesterHistory,
    description="Reads a requester's earlier tickets from the helpdesk",
)
update_ticket = Capability(
    "update_ticket",
    TicketUpdate,
    Receipt,
    description="Writes the reply, tags and priority to the helpdesk, once",
)
