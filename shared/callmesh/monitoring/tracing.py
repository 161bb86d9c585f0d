"""Exports the core's spans with OpenTelemetry. Each is sent once its end is committed."""

import os
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from opentelemetry import context, trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, Sampler, SamplingResult
from opentelemetry.trace import NonRecordingSpan, SpanContext, SpanKind, StatusCode, TraceFlags

from callmesh.core.state.observations import Ended
from callmesh.core.state.traces import Span
from callmesh.errors import SetupError

# Both the messaging and the GenAI conventions are unstable.
_CONVENTIONS = "https://opentelemetry.io/schemas/1.37.0"
_OPERATIONS = {"run": "invoke_workflow", "agent": "invoke_agent"}
_FLUSH_MS = 2000
_CHOSEN: ContextVar[Span | None] = ContextVar("chosen span", default=None)


class Tracing:
    def __init__(self, service: str, namespace: str) -> None:
        protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
        if (protocol or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")) == "grpc":
            raise SetupError("traces go over HTTP: set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf")
        self._group = f"{namespace}.{service}"
        name = os.environ.get("OTEL_SERVICE_NAME") or service
        self._provider = TracerProvider(
            sampler=_ByTraceId(TracerProvider(shutdown_on_exit=False).sampler),
            resource=Resource.create({"service.name": name, "service.namespace": namespace}),
            id_generator=_Ids(),
        )
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("callmesh", schema_url=_CONVENTIONS)
        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            trace.set_tracer_provider(self._provider)  # for the spans that handlers make

    def enter(self, span: Span) -> None:
        """What the current context traces from now on goes below this span."""
        context.attach(_context_of(span, span.id))

    def export(self, ended: Ended) -> None:
        is_call, name = ended.kind == "call", ended.request.capability
        token = _CHOSEN.set(ended.span)
        span = self._tracer.start_span(
            f"call {name}" if is_call else f"{_OPERATIONS[ended.kind]} {name}",
            _context_of(ended.span, ended.span.parent_id),
            SpanKind.CLIENT if is_call else SpanKind.CONSUMER,
            self._attributes(ended),
            start_time=int(ended.began * 1e9),
        )
        _CHOSEN.reset(token)
        if failure := ended.outcome.failure:  # not its message, which can quote a customer
            span.set_attribute("error.type", failure.kind)
            span.set_status(StatusCode.ERROR)
        span.end(int(max(ended.at, ended.began) * 1e9))

    def flush(self) -> None:
        self._provider.force_flush(_FLUSH_MS)

    def _attributes(self, ended: Ended) -> dict[str, Any]:
        request, is_call = ended.request, ended.kind == "call"
        attributes: dict[str, Any] = {
            "messaging.system": "kafka",
            "messaging.operation.name": "send" if is_call else "process",
            "messaging.destination.name": ended.topic,
            "messaging.consumer.group.name": None if is_call else self._group,
            "messaging.message.conversation_id": request.call_id,
            "gen_ai.operation.name": _OPERATIONS.get(ended.kind),
            "gen_ai.agent.name": request.capability if ended.kind == "agent" else None,
            "gen_ai.conversation.id": request.key,
            "callmesh.root": request.root_id,
            "callmesh.attempt": request.attempt,
        }
        attributes |= {f"callmesh.usage.{name}": n for name, n in ended.outcome.usage.items()}
        return {name: value for name, value in attributes.items() if value is not None}


class _Ids(RandomIdGenerator):
    """The ids that the core has put in headers already, and random ones for other spans."""

    def generate_span_id(self) -> int:
        span = _CHOSEN.get()
        return int(span.id, 16) if span else super().generate_span_id()

    def generate_trace_id(self) -> int:
        span = _CHOSEN.get()
        return int(span.trace_id, 16) if span else super().generate_trace_id()


class _ByTraceId(Sampler):
    """A root is exported last, too late to decide for its children. So each asks as a root."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def should_sample(  # type: ignore[override]
        self, parent_context: Context | None, trace_id: int, *rest: Sequence[Any], **more: Any
    ) -> SamplingResult:
        parent = trace.get_current_span(parent_context).get_span_context()
        is_declined = parent.is_valid and not parent.trace_flags.sampled
        sampler: Any = ALWAYS_OFF if is_declined else self._sampler
        result: SamplingResult = sampler.should_sample(Context(), trace_id, *rest, **more)
        return result

    def get_description(self) -> str:
        return f"ByTraceId{{{self._sampler.get_description()}}}"


def _context_of(span: Span, span_id: str | None) -> Context:
    if span_id is None:
        return Context()
    flags = TraceFlags(int(span.flags, 16))
    parent = SpanContext(int(span.trace_id, 16), int(span_id, 16), True, flags)
    return trace.set_span_in_context(NonRecordingSpan(parent), Context())
