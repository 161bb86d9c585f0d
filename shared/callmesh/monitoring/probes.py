"""Serves `/metrics`, `/healthz` and `/readyz` from threads, whatever the event loop is doing."""

import socket
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import REGISTRY
from prometheus_client.exposition import choose_encoder

from callmesh.errors import SetupError

_MAX_CONNECTIONS = 32
_SILENCE_SECONDS = 5


class Probes(ThreadingHTTPServer):
    """`state` says what the worker is doing, with any notes. Only "serving" is ready."""

    def __init__(self, host: str, port: int, state: Callable[[], tuple[str, list[str]]]) -> None:
        self.state = state
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._places = threading.BoundedSemaphore(_MAX_CONNECTIONS)
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise SetupError(
                f"cannot serve metrics on {host}:{port} ({error.strerror}): "
                "change --metrics-host or --metrics-port"
            ) from None
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, name="probes", daemon=True).start()

    def verify_request(self, *_: Any) -> bool:
        return self._places.acquire(blocking=False)

    def process_request_thread(self, *arguments: Any) -> None:
        try:
            super().process_request_thread(*arguments)
        finally:
            self._places.release()

    def handle_error(self, *_: Any) -> None:
        """A prober that hangs up is no news."""


class _Handler(BaseHTTPRequestHandler):
    server: Probes
    timeout = _SILENCE_SECONDS

    def do_GET(self) -> None:
        path, (state, notes) = self.path.partition("?")[0], self.server.state()
        if path == "/metrics":
            encode, content_type = choose_encoder(self.headers.get("Accept", ""))
            self._answer(HTTPStatus.OK, encode(REGISTRY), content_type)
        elif path in ("/healthz", "/readyz"):
            is_well = path == "/healthz" or state == "serving"
            status = HTTPStatus.OK if is_well else HTTPStatus.SERVICE_UNAVAILABLE
            self._answer(status, "".join(f"{line}\n" for line in (state, *notes)).encode())
        else:
            self._answer(HTTPStatus.NOT_FOUND, b"there are /metrics, /healthz and /readyz\n")

    def log_message(self, *_: Any) -> None:
        pass

    def _answer(self, status: HTTPStatus, body: bytes, content_type: str = "text/plain") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
