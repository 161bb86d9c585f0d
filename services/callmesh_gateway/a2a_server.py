"""Chosen capabilities as the skills of one A2A agent."""

import asyncio
from importlib.metadata import version
from typing import Any

from a2a import helpers, types
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.context import ServerCallContext
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.server.routes import create_jsonrpc_routes
from a2a.server.routes.common import DefaultServerCallContextBuilder
from a2a.server.tasks import TaskUpdater
from google.protobuf.json_format import MessageToDict
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from callmesh.protocol.a2a_parts import json_part_for, known_floats_in, part_for
from callmesh.protocol.json_numbers import from_floats
from callmesh.protocol.values import BadValue
from callmesh_gateway.a2a_tasks import RecentTasks
from callmesh_gateway.access import Access
from callmesh_gateway.conversation import input_for, text_of
from callmesh_gateway.gateway import Run
from callmesh_gateway.offering import Offering
from callmesh_gateway.public_url import url_asked_for

_PATH = "/a2a"
_VERSIONS = "1.0", "0.3"
_WRAPPED = "data_part_compat"
_CURE = "send the input as JSON in a text part"


def a2a_routes(offering: Offering, access: Access, public_url: str | None) -> list[Route]:
    async def show_card(request: Request) -> JSONResponse:
        url = (public_url or url_asked_for(request.headers, access)).rstrip("/") + _PATH
        # The SDK adds the fields that a 0.3 client reads, if an interface has that version.
        return JSONResponse(agent_card_to_dict(_card(offering, url, bool(access.users))))

    tasks = RecentTasks(offering.gateway.database)
    handler = DefaultRequestHandler(_Executor(offering, tasks), tasks, _card(offering, "", False))
    rpc = create_jsonrpc_routes(handler, _PATH, _WithUser(), enable_v0_3_compat=True)
    return [Route("/.well-known/agent-card.json", show_card), *rpc]


def _card(offering: Offering, url: str, needs_token: bool) -> types.AgentCard:
    modes = ["text/plain", "application/json"]
    card = types.AgentCard(
        name=offering.gateway.settings.namespace,
        description="Name one of the skills as `skillId`, in the message's metadata.",
        version=version("callmesh"),
        supported_interfaces=[
            types.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version=each)
            for each in _VERSIONS
        ],
        capabilities=types.AgentCapabilities(streaming=True),
        default_input_modes=modes,
        default_output_modes=modes,
        skills=[
            types.AgentSkill(
                id=name, name=name, description=offer.description or name, tags=[offer.kind]
            )
            for name, offer in offering.offers.items()
        ],
    )
    if needs_token:
        card.security_schemes["token"].http_auth_security_scheme.scheme = "bearer"
        card.security_requirements.add().schemes["token"].SetInParent()
    return card


class _WithUser(DefaultServerCallContextBuilder):
    def build(self, request: Request) -> ServerCallContext:
        scope = {name: value for name, value in request.scope.items() if name != "user"}
        context = super().build(Request(scope))  # the SDK expects Starlette's kind of user
        context.state["user"] = request.scope["user"]
        context.state["body"] = request.scope["json"]
        return context


class _Executor(AgentExecutor):
    def __init__(self, offering: Offering, tasks: RecentTasks) -> None:
        self._offering = offering
        self._tasks = tasks
        self._runs: dict[str | None, Run] = {}  # by task

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        message, task = context.message or types.Message(), _updater(context, event_queue)
        await event_queue.enqueue_event(helpers.new_task(task.task_id, task.context_id, _SUBMITTED))

        def said(text: str) -> types.Message:
            return task.new_agent_message([helpers.new_text_part(text)])

        try:
            name, body = self._skill_in(message), context.call_context.state.pop("body")
            schema = self._offering.gateway.offer(name).input_schema
            value = await asyncio.to_thread(_input_in, message, body, schema, task.context_id)
            user = context.call_context.state["user"]
            run = await self._offering.gateway.start(user, name, value, message.message_id or None)
        except (HTTPException, BadValue) as refusal:
            await task.reject(said(getattr(refusal, "detail", str(refusal))))
            return
        self._runs[context.task_id] = run
        self._tasks.note(task.task_id, run)
        try:
            await task.start_work(said(f"started {name} as {run.id}"))
            run, result = await self._offering.ended(run, lambda text: task.start_work(said(text)))
        finally:
            del self._runs[context.task_id]
        self._tasks.note(task.task_id, run)
        if result.error:
            await task.failed(said(f"{result.error.kind}: {result.error.message}"))
            return
        try:
            part = part_for(result.output, "the output")
        except BadValue:  # the work is done, so its output goes in a form that keeps every digit
            part = json_part_for(result.output)
        await task.add_artifact([part], name="output")
        await task.complete(said(text_of(result.output)))

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        if run := self._runs.get(context.task_id):
            await self._offering.cancel(context.call_context.state["user"], run)
        await _updater(context, event_queue).cancel()

    def _skill_in(self, message: types.Message) -> str:
        offers = self._offering.offers
        only = next(iter(offers)) if len(offers) == 1 else None
        name = MessageToDict(message.metadata).get("skillId", only)
        if not isinstance(name, str) or name not in offers:
            raise HTTPException(422, f"give metadata.skillId, as one of: {', '.join(offers)}")
        return name


_SUBMITTED = types.TaskState.TASK_STATE_SUBMITTED


def _updater(context: RequestContext, queue: EventQueue) -> TaskUpdater:
    return TaskUpdater(queue, context.task_id or "", context.context_id or "")


def _input_in(message: types.Message, body: Any, schema: dict[str, Any], thread: str) -> Any:
    """Data is read from the request's own JSON: the SDK's copy has floats for whole numbers."""
    for part, sent in zip(message.parts, body["params"]["message"]["parts"], strict=True):
        if part.HasField("data"):
            # In 0.3, data is an object. The SDK wraps any other value, and marks the part.
            is_wrapped = "/" in body["method"] and (sent.get("metadata") or {}).get(_WRAPPED)
            data = sent["data"]["value"] if is_wrapped else sent["data"]
            return from_floats(data, schema, "the input", _CURE, known_floats_in(part))
    return input_for(schema, helpers.get_message_text(message), thread)
