"""Gives the values that are in the blob store, for which other routes give a reference."""

from collections.abc import Collection, Iterator
from contextlib import AsyncExitStack
from typing import Any, Literal, Self
from urllib.parse import quote, urlencode

from fastapi import APIRouter, HTTPException
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field
from starlette.types import Receive, Scope, Send

from callmesh.protocol.big import Big
from callmesh.protocol.blobs import BlobLost, is_reference, reference_in
from callmesh.protocol.rows import QuestionRow
from callmesh_gateway.api.common import Id, Mesh, Reveal, TheRun
from callmesh_gateway.gateway import Gateway, Run

router = APIRouter(tags=["big values"])

Side = Literal["input", "output"]

_CHUNK_BYTES = 2**20
_AS_JSON: dict[int | str, dict[str, Any]] = {200: {"content": {"application/json": {"schema": {}}}}}


class BigValue(BaseModel):
    """The value is in the blob store, and its own field holds only a reference."""

    bytes: int = Field(description="About how long its JSON is")
    download: str = Field(description="Where to get it, under `/api/`")

    @classmethod
    def of_run(cls, run: Run, side: Side) -> Self | None:
        query = urlencode({"capability": run.capability})
        address = f"runs/{quote(run.id, safe='')}/values/{side}/download?{query}"
        return cls._of(_stored(run, side), address)

    @classmethod
    def of_question(cls, row: QuestionRow) -> Self | None:
        return cls._of(_input_of(row), f"inbox/{quote(row.id, safe='')}/context/download")

    @classmethod
    def _of(cls, data: Any, address: str) -> Self | None:
        try:
            size = reference_in(data).size if is_reference(data) else None
        except BlobLost:
            return None
        return None if size is None else cls(bytes=size, download=address)


class Download(StreamingResponse):
    """`held` is closed once the value is sent, or its caller has gone."""

    def __init__(self, value: Big, held: AsyncExitStack) -> None:
        super().__init__(_chunks(value), media_type="application/json")
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._held:
            await super().__call__(scope, receive, send)


@router.get("/runs/{run_id}/values/{side}/download", responses=_AS_JSON)
async def download_value(mesh: Mesh, run: TheRun, side: Side, reveal: Reveal) -> StreamingResponse:
    """The JSON of a run's `big_input` or `big_output`. 410 means that its blob is lost."""
    secret_fields = [] if reveal else getattr(run.secrets, side)
    return await _download(mesh, _stored(run, side), secret_fields, f"{side} of run {run.id}")


@router.get("/inbox/{question_id}/context/download", responses=_AS_JSON)
async def download_context(mesh: Mesh, question_id: Id) -> StreamingResponse:
    """The JSON of an approval's `big_context`. Secrets stay hidden."""
    row = mesh.question(question_id).row
    secret_fields = row.asker.secrets.input if row.asker.secrets else []
    return await _download(mesh, _input_of(row), secret_fields, f"context of question {row.id}")


def _stored(run: Run, side: Side) -> Any:
    if side == "output":
        return run.result and run.result.output
    return run.view and run.view.row.request.input


def _input_of(row: QuestionRow) -> Any:
    """Any other question's context is the workflow's own data, however it looks."""
    return row.context if row.approval else None


async def _download(
    mesh: Gateway, stored: Any, secret_fields: Collection[str], what: str
) -> Download:
    if not is_reference(stored):
        raise HTTPException(404, f"the {what} is not in the blob store, or is no longer kept")
    held = AsyncExitStack()
    value = await held.enter_async_context(mesh.big_values.loaded(stored, secret_fields))
    return Download(value, held)


def _chunks(value: Big) -> Iterator[bytes]:
    """Each costs a switch of threads, and a value can have very many short pieces."""
    chunk = bytearray()
    for piece in value.pieces():
        chunk += piece.replace(b"\n", b"")  # only the blob's own reader needs its lines
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)
