"""What every request passes through before any route sees it."""

import asyncio
import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from pydantic_core import from_json
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from callmesh.protocol.json_numbers import from_text, read_json
from callmesh.protocol.values import BadValue
from callmesh_gateway.access import Access
from callmesh_gateway.allowance import Allowance
from callmesh_gateway.big_values import MAX_MESSAGE_BYTES

MAX_BODY_BYTES = 1_000_000
_BODY_SECONDS = 10.0
# With a blob store, these routes take bigger bodies. None of them is public.
_TAKES_VALUES = re.compile(
    "/api/capabilities/[^/]+/(runs|messages|agui)|/api/runs/[^/]+/signals|/mcp|/a2a"
)
_BIG_BODY_SECONDS = 60.0
_MAX_BIG_BODY_BYTES_AT_ONCE = 4 * MAX_MESSAGE_BYTES
_SEND_SECONDS = 30.0
_MAX_URL_BYTES = 8000

_SAFETY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}
_PUBLIC = ("/", "/healthz", "/readyz", "/openapi.json")


class _Refused(Exception):
    def __init__(self, status: int, detail: str, more: Mapping[str, str] | None = None) -> None:
        headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {"Connection": "close"}
        self.response = JSONResponse({"detail": detail}, status, {**headers, **(more or {})})


class Guard:
    def __init__(self, app: ASGIApp, access: Access, has_store: bool) -> None:
        self._app = app
        self._access = access
        self._has_store = has_store
        self._big_bodies = Allowance(_MAX_BIG_BODY_BYTES_AT_ONCE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_SAFETY_HEADERS)
                is_page = scope["path"].startswith("/static/")
                headers.setdefault("Cache-Control", "no-cache" if is_page else "no-store")
            # A viewer that has stopped reading would otherwise hold its place for ever.
            async with asyncio.timeout(_SEND_SECONDS):
                await send(message)

        # Routes match the path as it was sent: once decoded, the "/" in an id would split it.
        scope["path"] = scope["raw_path"].decode("latin-1")
        with ExitStack() as held:
            try:
                self._admit(scope, Headers(scope=scope))
                body = await self._body(scope, receive, held)
                scope["json"] = await _data_in(body, Headers(scope=scope))
            except _Refused as refused:
                await refused.response(scope, receive, send_safely)
                return
            unread: list[Message] = [{"type": "http.request", "body": body}]

            async def receive_again() -> Message:
                return unread.pop() if unread else await receive()

            with suppress(TimeoutError):
                await self._app(scope, receive_again, send_safely)

    def _admit(self, scope: Scope, headers: Headers) -> None:
        host, path = headers.get("host", ""), scope["path"]
        if len(path) + len(scope["query_string"]) > _MAX_URL_BYTES:
            raise _Refused(414, f"the URL is longer than {_MAX_URL_BYTES:,} bytes")
        if not self._access.allows_host(host):
            raise _Refused(421, "this host name is not allowed: add it with --allow-host")
        if "origin" in headers and not self._access.allows_origin(headers["origin"], host):
            raise _Refused(403, "this origin is not allowed: add it with --allow-origin")
        if path in _PUBLIC or path.startswith("/static/"):
            return
        if "origin" not in headers and headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise _Refused(403, "another site may link to the console, but not to the API")
        user = scope["user"] = self._access.user_of(headers.get("authorization", ""))
        if user is None:
            raise _Refused(401, "send a token, as `Authorization: Bearer TOKEN`")
        if scope["method"] not in ("GET", "HEAD") and user.role != "operator":
            raise _Refused(403, f"{user.name}'s token is read-only")

    async def _body(self, scope: Scope, receive: Receive, held: ExitStack) -> bytes:
        """A big one counts against the allowance until `held` is closed."""
        takes_values = scope["method"] == "POST" and _TAKES_VALUES.fullmatch(scope["path"])
        may_be_big = takes_values and self._has_store
        limit = MAX_MESSAGE_BYTES if may_be_big else MAX_BODY_BYTES
        seconds = _BIG_BODY_SECONDS if may_be_big else _BODY_SECONDS
        cure = ", the limit unless CALLMESH_BLOBS is set" if takes_values and not may_be_big else ""
        too_big = _Refused(413, f"the body is larger than {limit:,} bytes{cure}")
        if int(Headers(scope=scope).get("content-length", 0)) > limit:
            raise too_big
        body, more, counted = bytearray(), True, MAX_BODY_BYTES
        try:
            async with asyncio.timeout(seconds):
                while more:
                    message = await receive()
                    body += message.get("body", b"")
                    more = message.get("more_body", False)
                    if len(body) > limit:
                        raise too_big
                    while len(body) > counted:
                        held.enter_context(self._big_bodies.taken(MAX_BODY_BYTES))
                        counted += MAX_BODY_BYTES
        except TimeoutError:
            raise _Refused(408, f"the body did not arrive within {seconds:g} s") from None
        except HTTPException as busy:
            raise _Refused(busy.status_code, busy.detail, busy.headers) from None
        return bytes(body)


async def _data_in(body: bytes, headers: Headers) -> Any:
    """With every digit, for a route that knows which schema applies."""
    if not body:
        return None
    if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise _Refused(415, "the body must be JSON, with `Content-Type: application/json`")
    return await asyncio.to_thread(_parsed, body) if len(body) > MAX_BODY_BYTES else _parsed(body)


def _parsed(body: bytes) -> Any:
    try:
        # Stricter than the routes' parser: no NaN, half a surrogate pair or deep nesting.
        from_json(body, allow_inf_nan=False)
        from_text(data := read_json(body.decode()), {}, "the body")
    except BadValue as error:
        raise _Refused(400, str(error)) from None
    except ValueError as error:
        raise _Refused(400, f"the body is not JSON: {error}") from None
    return data
