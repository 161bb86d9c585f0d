"""What an agent can wait for, and the workflow's side of waiting.

An agent never waits while it holds a slot. It ends its *leg* with a list of waits. The workflow
settles them, and calls it again with the answers. Each wait says all that the workflow needs, so
no change to the agent or its options can make the workflow replay differently.
"""

import asyncio
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, JsonValue, WithJsonSchema
from pydantic_core import to_json

from callmesh.errors import CallFailed
from callmesh.patterns._steps import find_offers, missing_from
from callmesh.protocol.json_schema import check_against
from callmesh.protocol.secrets import masked
from callmesh.protocol.values import clip
from callmesh.workflow_context import WorkflowContext

# Of all the results that one leg is given. With its input, they must fit in one value.
_MAX_RESULTS_BYTES = 400_000
_MAX_SCHEMA_DEPTH = 16


class Wait(BaseModel):
    id: str
    kind: Literal["approval", "question", "call", "catalog"]
    text: str = ""  # the question, or the capability to call
    data: JsonValue = None  # the question's context, the call's input, or the names to look up
    queue: str = "default"
    answer_schema: dict[str, Any] | None = None
    timeout: float | None = None
    secret_fields: list[str] = []  # of the call's output, which the model must not see


class Answer(BaseModel):
    value: JsonValue = None
    by: str | None = None
    comment: str | None = None
    error: str | None = None

    @property
    def refusal(self) -> str:
        """For the model, if an approval was denied."""
        return "A person refused this." + (f" They said: {self.comment}" if self.comment else "")

    @property
    def text(self) -> str:
        if self.error is not None:
            return f"Error: {self.error}"
        return self.value if isinstance(self.value, str) else to_json(self.value).decode()


async def settle(ctx: WorkflowContext, waits: list[Wait]) -> dict[str, Answer]:
    room = _MAX_RESULTS_BYTES // len(waits)
    answers = await asyncio.gather(*(_settle(ctx, wait, room) for wait in waits))
    return {wait.id: answer for wait, answer in zip(waits, answers, strict=True)}


async def _settle(ctx: WorkflowContext, wait: Wait, room: int) -> Answer:
    if wait.kind == "catalog":
        return await _look_up(ctx, wait.data)
    try:
        return await (_call(ctx, wait, room) if wait.kind == "call" else _ask(ctx, wait))
    except CallFailed as failure:
        if failure.kind == "budget":
            raise
        return Answer(error=str(failure))  # it is the model's to hear of


async def _call(ctx: WorkflowContext, wait: Wait, room: int) -> Answer:
    answer = Answer(value=masked(await ctx.call(wait.text, wait.data), wait.secret_fields))
    if (size := len(answer.text.encode())) > room:
        return Answer(value=f"{clip(answer.text, room)} (cut short: it had {size:,} bytes)")
    return answer


async def _ask(ctx: WorkflowContext, wait: Wait) -> Answer:
    given = await ctx.ask(
        wait.text,
        bool if wait.kind == "approval" else _fitting(wait.answer_schema),
        queue=wait.queue,
        context=wait.data,
        timeout=wait.timeout,
        with_author=True,
    )
    return Answer(value=given.value, by=given.by, comment=given.comment)


async def _look_up(ctx: WorkflowContext, names: Any) -> Answer:
    offers = await find_offers(ctx, names)
    if missing := missing_from(offers, names):
        return Answer(error=f"nobody serves {', '.join(missing)}, which the agent has as a tool")
    return Answer(value=[vars(offer) for offer in offers.values()])


def _fitting(schema: dict[str, Any] | None) -> Any:
    if not schema:
        return Any

    def check(value: Any) -> Any:
        check_against(schema, value, "it")
        return value

    return Annotated[Any, AfterValidator(check), WithJsonSchema(_inlined(schema, schema, 0))]


def _inlined(part: Any, whole: dict[str, Any], depth: int) -> Any:
    """Pydantic refuses references that are not its own. This copy only draws the inbox's form."""
    if isinstance(part, list):
        return [_inlined(each, whole, depth) for each in part]
    if not isinstance(part, dict) or depth > _MAX_SCHEMA_DEPTH:
        return {} if isinstance(part, dict) else part
    if isinstance(reference := part.get("$ref"), str):
        named = whole.get("$defs", {}).get(reference.rpartition("/")[2], {})
        return _inlined(named, whole, depth + 4)
    return {key: _inlined(each, whole, depth + 1) for key, each in part.items() if key != "$defs"}
