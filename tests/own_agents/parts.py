import asyncio

from pydantic import BaseModel

from callmesh import Capability


class Said(BaseModel):
    chat: str
    text: str


chat = Capability("chat", Said, str)
KEYED = {"key": lambda said: said.chat, "prompt": lambda said: said.text}


async def run_until(mesh, condition):
    """Leaves the handlers where they are."""
    async with asyncio.timeout(60):
        await mesh._run(condition, None)
    assert condition()


async def run_to(mesh, model, *points):
    """Until those requests are held, and all that went before is committed."""
    await run_until(mesh, lambda: all(model.seen[point] for point in points))


def rows(mesh, *prefixes):
    return [key for _, _, table in mesh._tables() for key in table if key.startswith(prefixes)]


def texts(mesh, kind):
    return [event.text for event in mesh.events if event.kind == kind]
