"""A workflow and two agents, each in a service of its own, that pass a document along."""

import asyncio
import hashlib
import os
from pathlib import Path

from pydantic import BaseModel

from callmesh import Capability, Service, Topic

FOLDER = Path(os.environ.get("TEST_FOLDER", "."))


class Document(BaseModel):
    name: str
    body: str


process = Capability("process", Document, Document)
in_order = Capability("in_order", Document, Document)
shout = Capability("shout", Document, Document)
mirror = Capability("mirror", Document, Document)

office, first, second = Service("office"), Service("first"), Service("second")


@office.workflow(process, subject=lambda document: document.name)
@office.workflow(
    in_order,
    input=Topic("{namespace}.cases"),
    output=Topic("{namespace}.results"),
    key=lambda document: document.name,
)
async def pass_along(ctx, document):
    shouted = await ctx.call(shout, document)
    return await ctx.call(mirror, shouted)


@first.agent(shout)
async def in_capitals(ctx, document):
    if document.name.startswith("unchanged"):
        return document
    return Document(name=document.name, body=await asyncio.to_thread(document.body.upper))


@second.agent(mirror)
async def backwards(ctx, document):
    if document.name.startswith("gated"):
        (FOLDER / f"{document.name} began").touch()
        while not (FOLDER / document.name).exists():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    if document.name.startswith("unchanged"):
        return document
    return Document(name=document.name, body=document.body[::-1])


def body_of(size):
    """Lines that differ, with escapes in them."""
    lines = (f'{hashlib.md5(b"%d" % n).hexdigest()} "said" so\n' for n in range(25_000))
    block = "".join(lines)
    return (block * (size // len(block) + 1))[:size]
