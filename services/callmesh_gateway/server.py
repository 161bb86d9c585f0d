"""The gateway's process."""

import logging
import os
import socket
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path

import uvicorn
import uvloop
from fastapi import FastAPI
from starlette.routing import Route

from callmesh.errors import SetupError
from callmesh.kafka.clients import Clients
from callmesh.kafka.connection import wait_for_cluster
from callmesh.kafka.provision import ensure, shared_plans
from callmesh.launch import terminate_as_interrupt
from callmesh.settings import Settings
from callmesh_gateway.access import Access
from callmesh_gateway.app import create_app
from callmesh_gateway.gateway import Gateway
from callmesh_gateway.logs import conceal_in_logs
from callmesh_gateway.offering import Offering
from callmesh_gateway.waiting import until

log = logging.getLogger("callmesh.gateway")

_CATCH_UP_SECONDS = 5.0
_QUICK_RECORDS = 20_000  # about as many as can be indexed in that time


def serve(
    settings: Settings,
    address: tuple[str, int],
    access: Access,
    offer: Sequence[str],
    index: Path | None,
    *,
    quiet: bool,
    public_url: str | None = None,
) -> None:
    async def run(index: Path) -> None:
        async with Gateway.open(settings, index) as gateway, AsyncExitStack() as stack:
            app = create_app(gateway, access)
            if offer:
                await _add_servers(app, Offering(gateway, offer), access, public_url, stack)
            await until(lambda: _is_worth_showing(gateway), _CATCH_UP_SECONDS)
            config = uvicorn.Config(
                app,
                log_config=None,
                access_log=False,
                lifespan="off",
                ws="none",
                timeout_graceful_shutdown=1,  # streams have no end of their own, and can resume
            )
            listener.listen()
            if not quiet:
                shown = f"[{host}]" if ":" in host else host
                log.info("The console is at http://%s:%d", shown, port)
            server = uvicorn.Server(config)
            gateway.fault.add_done_callback(lambda _: setattr(server, "should_exit", True))
            await server.serve([listener])
        if gateway.fault.done():  # out here, as the MCP SDK would wrap it in a group
            raise gateway.fault.result()

    host, port = address
    if settings.keys:
        conceal_in_logs()
    with (
        terminate_as_interrupt(),
        _bound(host, port) as listener,
        tempfile.TemporaryDirectory(prefix="callmesh-gateway-") as folder,
    ):
        ensure(wait_for_cluster(Clients(settings), _wait_for_broker()), shared_plans(settings))
        uvloop.run(run(index or Path(folder, "index.sqlite3")))


def _is_worth_showing(gateway: Gateway) -> bool:
    """A small mesh is indexed whole before the gateway listens. A large one is not waited for."""
    if not gateway.feed.is_current:
        return False
    progress = gateway.progress()
    return progress is None or progress.left > _QUICK_RECORDS


async def _add_servers(
    app: FastAPI, offering: Offering, access: Access, public_url: str | None, stack: AsyncExitStack
) -> None:
    """The SDKs are slow to import, so only a gateway that offers something pays for them."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        from mcp.server.streamable_http_manager import StreamableHTTPASGIApp

        from callmesh_gateway.a2a_server import a2a_routes
        from callmesh_gateway.mcp_server import mcp_sessions

    sessions = mcp_sessions(offering)
    await stack.enter_async_context(sessions.run())
    app.router.routes.append(Route("/mcp", StreamableHTTPASGIApp(sessions)))
    app.router.routes.extend(a2a_routes(offering, access, public_url))


def _wait_for_broker() -> float:
    text = os.environ.get("CALLMESH_WAIT_FOR_BROKER") or "0"
    try:
        return float(text)
    except ValueError:
        raise SetupError(f"CALLMESH_WAIT_FOR_BROKER must be seconds, not {text!r}") from None


def _bound(host: str, port: int) -> socket.socket:
    """Not yet listening, so that an open port means that the gateway can answer."""
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        bound.bind((host, port))
    except OSError as error:
        bound.close()
        raise SetupError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return bound
