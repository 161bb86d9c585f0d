"""Chosen capabilities as MCP tools."""

import asyncio
import itertools
import json
from typing import Any

from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.exceptions import HTTPException

from callmesh.adapters._discovery import CAPABILITY_KEY
from callmesh.patterns._steps import as_object
from callmesh.protocol.json_numbers import from_text
from callmesh.protocol.registry import Registration
from callmesh_gateway.big_values import MAX_MESSAGE_BYTES
from callmesh_gateway.offering import Offering
from callmesh_gateway.tool_names import capabilities_by_tool

_Context = ServerRequestContext[Any, Any]


def mcp_sessions(offering: Offering) -> StreamableHTTPSessionManager:
    """Stateless, so that any gateway can take any request."""
    gateway = offering.gateway

    async def list_tools(ctx: _Context, params: object) -> types.ListToolsResult:
        offers = offering.offers
        tools = [_tool(name, offers[real]) for name, real in capabilities_by_tool(offers).items()]
        return types.ListToolsResult(tools=tools)

    async def call_tool(ctx: _Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        offers = offering.offers
        # A capability's own name is not always listed, but it can always be called.
        name = capabilities_by_tool(offers).get(params.name, params.name)
        if (offer := offers.get(name)) is None:
            return _said(f"there is no tool {params.name}", is_error=True)
        scope, steps = ctx.request.scope, itertools.count(1)  # type: ignore[union-attr]
        # From the request's own JSON, since the SDK's copy has a float for a Decimal.
        arguments = scope["json"]["params"].get("arguments") or {}
        value = arguments.get("input") if as_object(offer.input_schema, "input") else arguments
        user, key = scope["user"], (ctx.meta or {}).get("callmesh/callId")
        try:
            value = await asyncio.to_thread(from_text, value, offer.input_schema, "the input")
            run = await gateway.start(user, name, value, key if isinstance(key, str) else None)
        except HTTPException as refusal:
            return _said(refusal.detail, is_error=True)
        try:
            _, result = await offering.ended(
                run, lambda text: ctx.session.report_progress(next(steps), None, text)
            )
        except asyncio.CancelledError:
            if key is None:  # with a key, the caller can come back for it
                offering.cancel_soon(user, run)
            raise
        if result.error:
            return _said(f"{result.error.kind}: {result.error.message}", is_error=True)
        output = result.output
        text = output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)
        return _said(text, structured_content=output if isinstance(output, dict) else None)

    server: Server[Any] = Server("callmesh", on_list_tools=list_tools, on_call_tool=call_tool)
    # The guard has the limit that counts.
    return StreamableHTTPSessionManager(
        server, stateless=True, max_request_body_size=MAX_MESSAGE_BYTES
    )


def _tool(name: str, offer: Registration) -> types.Tool:
    return types.Tool(
        name=name,
        title=offer.capability,
        description=offer.description,
        input_schema=as_object(offer.input_schema, "input") or offer.input_schema,
        _meta={CAPABILITY_KEY: offer.capability},
    )


def _said(text: str, **more: Any) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], **more)
