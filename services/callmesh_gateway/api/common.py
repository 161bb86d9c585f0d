"""Parameters and shapes that several routes have."""

from collections.abc import AsyncIterator
from typing import Annotated, Any, Self
from urllib.parse import unquote

from fastapi import Depends, Header, HTTPException, Path, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from callmesh.protocol.limits import MAX_ID_LENGTH
from callmesh_gateway.access import User
from callmesh_gateway.actions import Asker
from callmesh_gateway.gateway import Gateway, Run


async def _gateway(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    return gateway


async def _user(request: Request) -> User:
    user: User = request.scope["user"]
    return user


Mesh = Annotated[Gateway, Depends(_gateway)]
Who = Annotated[User, Depends(_user)]
Id = Annotated[str, Path(max_length=4000), AfterValidator(unquote)]
Text = Annotated[str | None, Query(max_length=1024)]
Limit = Annotated[int, Query(ge=1, le=500)]
Wait = Annotated[float, Query(ge=0, le=300, description="Seconds to wait for it to end")]


async def _key(
    idempotency_key: Annotated[str | None, Header(description="The same for each try")] = None,
) -> str | None:
    # A header is read as Latin-1, whatever it was sent as.
    return idempotency_key and idempotency_key.encode("latin-1").decode(errors="backslashreplace")


Key = Annotated[str | None, Depends(_key)]


async def _asker(user: Who, key: Key) -> Asker:
    if key and len(key) > MAX_ID_LENGTH:
        raise HTTPException(422, f"an idempotency key has at most {MAX_ID_LENGTH} characters")
    return Asker(user, key or None)


Asking = Annotated[Asker, Depends(_asker)]


async def _run(mesh: Mesh, run_id: Id, capability: Text = None) -> Run:
    return mesh.run(run_id, capability)


TheRun = Annotated[Run, Depends(_run)]


async def _reveal(
    user: Who, reveal: Annotated[bool, Query(description="Give secrets in clear")] = False
) -> bool:
    if reveal and user.role != "operator":
        raise HTTPException(403, "only an operator's token can reveal secrets")
    return reveal


Reveal = Annotated[bool, Depends(_reveal)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Indexing(BaseModel):
    """Older records are being indexed, so lists and counts may lack older runs."""

    done: float = Field(description="About what share of them is indexed, from 0 to 1")
    records_left: int = Field(description="At most")

    @classmethod
    def of(cls, gateway: Gateway) -> Self | None:
        progress = gateway.progress()
        return cls(done=progress.done, records_left=progress.left) if progress else None


class Problem(BaseModel):
    detail: str


PROBLEMS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Problem, "description": "The request was refused, and `detail` says why"},
    503: {
        "model": Problem,
        "description": "Kafka or the blob store cannot be reached, or the index is not complete",
    },
}


class EventStream(StreamingResponse):
    media_type = "text/event-stream"

    def __init__(self, content: AsyncIterator[str], status_code: int = 200) -> None:
        super().__init__(content, status_code, {"X-Accel-Buffering": "no"})
