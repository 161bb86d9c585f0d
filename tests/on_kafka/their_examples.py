"""Serves examples from the frameworks' own repositories, which are loaded from their checkouts.

Their models are the tests' server, by `OPENAI_BASE_URL`, or else the scripted ones that they bring.
"""

import os
import runpy
import sqlite3
import sys
from pathlib import Path

from langchain_core.callbacks import AsyncCallbackHandler
from langchain_core.outputs import ChatGeneration, ChatResult

from callmesh import Service
from callmesh.adapters import langgraph, openai_agents, pydantic_ai
from own_agents.builders import note

CHECKOUTS = Path(os.environ["FRAMEWORK_CHECKOUTS"])
service = Service("examples")


def load(folder, name):
    return runpy.run_path(str(CHECKOUTS / folder / f"{name}.py"), run_name="example")


class NodeNotes(AsyncCallbackHandler):
    """Tells the tests' server of each node that begins, so that it can count and hold them."""

    def __init__(self, example):
        self._example = example

    async def on_chain_start(self, *_, name=None, metadata=None, **__):
        if name == metadata.get("langgraph_node") != "__start__":
            path = [
                part.partition(":")[0] for part in metadata["langgraph_checkpoint_ns"].split("|")
            ]
            point = f"{self._example} {'/'.join(path)} {metadata['langgraph_step']}"
            await note(os.environ["OPENAI_BASE_URL"], point)


def reply_by_history(model, messages, *_, **__):
    """The last example's model counts its calls in memory, and would begin again after a kill."""
    reply = model.responses[sum(message.type == "ai" for message in messages)]
    return ChatResult(generations=[ChatGeneration(message=reply)])


for name in "streaming_graph", "tools_agent", "deep_agent":
    example = load("langgraph/libs/sdk-py/integration/graph", name)
    watched = {"config": {"callbacks": [NodeNotes(name)]}}
    langgraph.serve(service, name, example["graph"], arguments=watched)
example["_FakeChatModelWithTools"]._generate = reply_by_history

PYDANTIC = "pydantic-ai/examples/pydantic_ai_examples"
bank = load(PYDANTIC, "bank_support")
database = sqlite3.connect(":memory:", check_same_thread=False)
database.executescript(
    "CREATE TABLE customers(id, name, balance); INSERT INTO customers VALUES (1, 'A', 9.5)"
)
bank["DatabaseConn"].customer_name.__globals__["cur"] = database.cursor()  # as its main block does
customer = bank["SupportDependencies"](1, bank["DatabaseConn"](database))
pydantic_ai.serve(service, "bank_support", bank["support_agent"], arguments={"deps": customer})
medical = load(PYDANTIC, "medical_agent_delegation")
patient = {"deps": medical["PatientInfo"]("P1", 50, [])}
pydantic_ai.serve(service, "medical", medical["triage_agent"], arguments=patient)
pydantic_ai.serve(service, "tool_approval", load(PYDANTIC, "ag_ui/api/tool_approval")["agent"])

sys.path.insert(0, str(CHECKOUTS / "openai-agents-python"))
OPENAI = "openai-agents-python/examples"
weather = load(OPENAI, "agent_patterns/human_in_the_loop")["agent"]
openai_agents.serve(service, "human_in_the_loop", weather)
translator = load(OPENAI, "agent_patterns/agents_as_tools")["orchestrator_agent"]
openai_agents.serve(service, "agents_as_tools", translator)
airline = load(OPENAI, "customer_service/main")
openai_agents.serve(
    service,
    "customer_service",
    airline["triage_agent"],
    arguments=lambda ctx, text: {"context": airline["AirlineAgentContext"]()},
)
