"""One agent in each framework, written as its own docs would: it knows nothing of callmesh."""

import json
from dataclasses import dataclass
from functools import cache
from typing import Any

import agents
import httpx
import pydantic_ai
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.agents.structured_output import ProviderStrategy
from langchain_openai import ChatOpenAI
from openai import AsyncOpenAI
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from callmesh.adapters import langgraph as on_langgraph
from callmesh.adapters import openai_agents as on_openai_agents
from callmesh.adapters import pydantic_ai as on_pydantic_ai

MODEL = "gpt-4o-mini"
agents.set_tracing_disabled(True)


@cache
def _tls():
    return httpx.create_ssl_context()


async def note(url, what):
    async with httpx.AsyncClient(verify=_tls(), timeout=None) as client:
        await client.post(f"{url}/note", content=json.dumps(what))


def tools_for(url):
    async def look_up(order: str) -> str:
        """Finds an order."""
        await note(url, f"look_up {order}")
        return f"{order} is late"

    async def refund(order: str) -> str:
        """Refunds an order."""
        await note(url, f"refund {order}")
        return f"{order} is refunded"

    return look_up, refund


def client_of(url):
    return AsyncOpenAI(base_url=url, api_key="none", max_retries=0)


def langchain_model(url):
    return ChatOpenAI(model=MODEL, base_url=url, api_key="none", max_retries=0, stream_usage=True)


def pydantic_model(url):
    return OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=client_of(url)))


def openai_model(url):
    return agents.OpenAIChatCompletionsModel(MODEL, client_of(url))


def langchain_agent(
    url, *, instructions="Help.", more=(), output=None, has_look_up=True, asks=True
):
    look_up, refund = tools_for(url)
    return create_agent(
        langchain_model(url),
        [*([look_up] * has_look_up), refund, *more],
        system_prompt=instructions,
        middleware=[HumanInTheLoopMiddleware({"refund": asks})],
        response_format=output and ProviderStrategy(output),
    )


def pydantic_agent(url, *, instructions="Help.", more=(), output=None, has_look_up=True, asks=True):
    look_up, refund = tools_for(url)
    return pydantic_ai.Agent(
        pydantic_model(url),
        instructions=instructions,
        tools=[*([look_up] * has_look_up), pydantic_ai.Tool(refund, requires_approval=asks), *more],
        output_type=pydantic_ai.NativeOutput(output) if output else str,
    )


def openai_agent(url, *, instructions="Help.", more=(), output=None, has_look_up=True, asks=True):
    look_up, refund = tools_for(url)
    look_ups = [agents.function_tool(look_up)] * has_look_up
    return agents.Agent(
        "helper",
        model=openai_model(url),
        instructions=instructions,
        tools=[*look_ups, agents.function_tool(refund, needs_approval=asks), *more],
        output_type=output,
    )


def openai_agent_on_responses(url, **options):
    return openai_agent(url, **options).clone(
        model=agents.OpenAIResponsesModel(MODEL, client_of(url))
    )


@dataclass
class Framework:
    adapter: Any
    build: Any


FRAMEWORKS = {
    "langgraph": Framework(on_langgraph, langchain_agent),
    "pydantic_ai": Framework(on_pydantic_ai, pydantic_agent),
    "openai_agents": Framework(on_openai_agents, openai_agent),
}
