"""One HTTP endpoint: an input becomes a request, and the answer becomes an output."""

import string
from collections.abc import Callable, Mapping, Set
from contextlib import aclosing, suppress
from functools import cached_property, partial
from typing import Any
from urllib.parse import quote

import httpx
from pydantic import TypeAdapter
from pydantic_core import to_json

from callmesh.adapters._answers import AnswerReader, Reading, applied
from callmesh.adapters._auth import HEADER_NAME
from callmesh.adapters._failures import as_terminal
from callmesh.adapters._hosts import origin
from callmesh.adapters._template import Template
from callmesh.adapters._transport import Transport
from callmesh.agent_context import AgentContext
from callmesh.capability import Capability
from callmesh.protocol.big import Big
from callmesh.protocol.json_numbers import Schema, made_from_text
from callmesh.protocol.json_schema import schema_of
from callmesh.protocol.secrets import hide_within
from callmesh.protocol.value_types import export
from callmesh.protocol.values import BadValue, Json

METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")

_SECRET_HEADERS = ("authorization", "proxy-authorization", "cookie", "x-api-key", "api-key")
_PLAIN_IN_A_HEADER = string.punctuation.replace("%", "")


class Endpoint:
    def __init__(
        self,
        capability: Capability[Any, Any],
        url: str,
        method: str,
        headers: Mapping[str, str] | None = None,
        body: Callable[[Any], Any] | None = None,
        output: Callable[[Any], Any] | None = None,
        token: Callable[[Any], str | None] | None = None,
        end: bool | Callable[[Any], bool] | None = None,
    ) -> None:
        self.template = Template(url)
        self._capability = capability
        self._method = method.upper()
        self._headers = _checked(headers or {})
        self._body, self._output, self._token, self._end = body, output, token, end
        if not (end is None or isinstance(end, bool) or callable(end)):
            raise ValueError(f"end must be True, False or a function of an item, not {end!r}")
        if self._method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
        if body is not None and self._method == "GET":
            raise ValueError("a GET has no body: put the input's {fields} in the URL")

    async def call(self, ctx: AgentContext, transport: Transport, value: Any) -> Any:
        response = await transport.handle_async_request(self._request(ctx, value))
        async with aclosing(response):
            data = await AnswerReader(ctx, response, transport.access, self._reading).read()
        make = partial(self._output_from, transport.access.spellings())
        what = f"the answer from {origin(response.url)}"
        with as_terminal():
            return made_from_text(make, data, self._schema, what, compare_by=self._as_delivered)

    def _output_from(self, secrets: Set[str], data: Any) -> Any:
        if secrets:
            data = hide_within(data, secrets)
        if self._output is not None:
            data = applied(self._output, data, "output")
        # As JSON, so that strict types accept it. If it does not fit, the worker says how.
        with suppress(BadValue, ValueError):
            return self._capability._decode_output(Json.of(data))
        return data

    def _as_delivered(self, output: Any) -> bytes | None:
        """What the caller would get, less the defaults, which a factory makes anew each time."""
        declared = self._capability._output
        try:
            valid = declared.validate(output, "the output")
            return declared.adapter.dump_json(valid, exclude_unset=True, warnings=False)
        except ValueError:  # the worker will refuse it, and say why
            return None

    @cached_property
    def _reading(self) -> Reading:
        wants = Any if self._output else self._capability.output_type
        return Reading(wants, self._token, self._end)

    @cached_property
    def _schema(self) -> Schema:
        wants: Any = self._reading.wants
        return {} if wants in (str, Any) else schema_of(TypeAdapter(wants), "validation")

    def _request(self, ctx: AgentContext, value: Any) -> httpx.Request:
        written = self._capability._encode_input(value, has_store=True)  # it has come this far
        data = written.data() if isinstance(written, Big) else written.data
        has_body = self._body is not None or self._method not in ("GET", "DELETE")
        url = self.template.fill(data, rest_in_query=not has_body)
        headers = self._headers.copy()
        headers["Idempotency-Key"] = quote(ctx.call_id, safe=_PLAIN_IN_A_HEADER)
        headers.setdefault("Accept", "application/json, */*;q=0.9")
        if not has_body:
            return httpx.Request(self._method, url, headers=headers)
        if self._body is not None:
            with as_terminal():
                data = export(applied(self._body, value, "body"), "the request's body")
        as_is = "json" not in headers.setdefault("Content-Type", "application/json")
        content = data.encode() if as_is and isinstance(data, str) else to_json(data)
        return httpx.Request(self._method, url, headers=headers, content=content)


def _checked(headers: Mapping[str, str]) -> httpx.Headers:
    for name, value in headers.items():
        if name.lower() in _SECRET_HEADERS:
            raise ValueError(f"{name} is a secret: name its environment variable with auth=")
        if not (HEADER_NAME.fullmatch(name) and value.isascii() and value.isprintable()):
            raise ValueError(f"the header {name!r} must have a plain name, and one line of ASCII")
    return httpx.Headers({name: value.strip() for name, value in headers.items()})
