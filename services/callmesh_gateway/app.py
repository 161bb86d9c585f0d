"""Puts the routes and the console together, behind the guard."""

from importlib.metadata import version
from pathlib import Path

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.middleware.cors import CORSMiddleware

from callmesh.errors import BrokerUnreachable, CallFailed, SetupError, StoreDown
from callmesh.protocol.values import BadValue
from callmesh_gateway.access import Access
from callmesh_gateway.api import (
    activity,
    agents,
    agui,
    backlog,
    downloads,
    inbox,
    letters,
    messages,
    overview,
    related,
    runs,
    schedules,
    steering,
)
from callmesh_gateway.api.common import PROBLEMS
from callmesh_gateway.gateway import Gateway
from callmesh_gateway.guard import Guard

_CONSOLE = Path(__file__).with_name("console")
_STATUS_OF = {
    BadValue: 422,
    CallFailed: 422,
    BrokerUnreachable: 503,
    SetupError: 503,
    StoreDown: 503,
}


def create_app(gateway: Gateway, access: Access) -> FastAPI:
    app = FastAPI(
        title="callmesh",
        version=version("callmesh"),
        docs_url=None,  # its pages come from a CDN
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.gateway = gateway
    token = [Depends(HTTPBearer(auto_error=False))]  # for the description; the guard checks it
    about_runs = runs, steering, messages, related, downloads, agui
    for part in *about_runs, agents, activity, inbox, letters, overview, backlog, schedules:
        app.include_router(part.router, prefix="/api", dependencies=token, responses=PROBLEMS)
    app.mount("/static", StaticFiles(directory=_CONSOLE))

    @app.get("/", include_in_schema=False)
    async def console() -> FileResponse:
        return FileResponse(_CONSOLE / "index.html")

    @app.get("/healthz", tags=["health"])
    async def is_alive() -> str:
        return "ok"

    @app.get("/readyz", tags=["health"], responses={503: PROBLEMS[503]})
    async def is_ready() -> str:
        if not gateway.feed.is_current:
            raise BrokerUnreachable("the index has not caught up with Kafka")
        return "ok"

    for error in RequestValidationError, *_STATUS_OF:
        app.add_exception_handler(error, _explain)
    app.add_middleware(Guard, access=access, has_store=gateway.big_values.has_store)
    if access.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app


async def _explain(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):  # naming the fields, and not repeating the data
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:5])
        return JSONResponse({"detail": "; ".join(problems)[:2000]}, 422)
    status = next(status for kind, status in _STATUS_OF.items() if isinstance(error, kind))
    return JSONResponse({"detail": str(error)}, status)
