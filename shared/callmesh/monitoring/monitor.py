"""All that a worker shows of itself, behind one object."""

import asyncio
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from callmesh.core.state.observations import Census, Ended, Observation
from callmesh.core.state.traces import Span
from callmesh.extras import needs_extra
from callmesh.monitoring.metrics import Metrics
from callmesh.monitoring.probes import Probes
from callmesh.service import Service

if TYPE_CHECKING:
    from callmesh.monitoring.tracing import Tracing

_CENSUS_SECONDS = 3.0
_ENDPOINTS = "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"


class Monitor:
    def __init__(
        self, service: Service, namespace: str, address: tuple[str, int], restarts: int
    ) -> None:
        self.state = "connecting"
        self.notes: list[str] = []  # what a worker that serves is not doing
        self.metrics = Metrics(service, restarts, self._take_census)
        self._census: tuple[asyncio.AbstractEventLoop, Callable[[], Census]] | None = None
        self._tracing = _tracing(service.name, namespace)
        self.url = Probes(*address, lambda: (self.state, self.notes)).url

    def watch(self, census: Callable[[], Census]) -> None:
        """`census` will be called on the running loop."""
        self._census = asyncio.get_running_loop(), census

    def observe(self, observations: Sequence[Observation]) -> None:
        self.metrics.observe(observations)
        if self._tracing:
            for observation in observations:
                if isinstance(observation, Ended):
                    self._tracing.export(observation)

    @property
    def is_tracing(self) -> bool:
        return self._tracing is not None

    def enter(self, span: Span) -> None:
        if self._tracing:
            self._tracing.enter(span)

    def flush(self) -> None:
        if self._tracing:
            self._tracing.flush()

    def _take_census(self) -> Census | None:
        if self._census is None or self.state != "serving":
            return None
        loop, census = self._census

        async def on_loop() -> Census:
            return census()

        taking = asyncio.run_coroutine_threadsafe(on_loop(), loop)
        try:
            return taking.result(_CENSUS_SECONDS)
        except TimeoutError:
            taking.cancel()
            return None


def _tracing(service: str, namespace: str) -> "Tracing | None":
    is_disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    if is_disabled or not any(map(os.environ.get, _ENDPOINTS)):
        return None
    with needs_extra("otel"):
        from callmesh.monitoring.tracing import Tracing
    return Tracing(service, namespace)
