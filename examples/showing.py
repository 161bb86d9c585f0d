"""What the short examples share: running one in memory, and a stand-in for a model."""

import asyncio
import logging
import os
import re
from collections.abc import Callable
from typing import Any

from pydantic_core import to_json

from callmesh import AgentContext, Capability, Service
from callmesh.chat import Completion, Prompt, chat
from callmesh.testing import Mesh

_SECONDS_A_WORD = 0.04


def show(service: Service, capability: Capability[Any, Any], value: Any) -> None:
    async def run() -> None:
        async with Mesh(service) as mesh:
            output = await mesh.call(capability, value)
            print_story(mesh, output)

    logging.disable()  # the failures here are on purpose, and the story tells of them
    asyncio.run(run())


def print_story(mesh: Mesh, output: Any) -> None:
    for event in mesh.events:
        detail = event.failure.message if event.failure else event.text or event.output
        if detail and event.kind != "token" and event.capability != chat.name:
            print(f"{event.capability:16} {event.kind:9} {detail[:100]}")
    print(to_json(output, indent=2).decode())


def serve_a_model(service: Service, stand_in: Callable[[Prompt], Completion]) -> None:
    """The real one in CALLMESH_MODEL, or else the stand-in."""
    if os.environ.get("CALLMESH_MODEL"):
        from callmesh.adapters import models

        models.serve(service)
        return

    @service.agent(chat)
    async def pretend(ctx: AgentContext, prompt: Prompt) -> Completion:
        completion = stand_in(prompt)
        for word in re.findall(r"\S+\s*", completion.text):
            ctx.token(word)
            await asyncio.sleep(_SECONDS_A_WORD)
        return completion
