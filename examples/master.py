"""A model leads two sub-agents. To its caller, all of it is one capability."""

import json
import re

from callmesh import AgentContext, Capability, Service
from callmesh.chat import Completion, Prompt, ToolCall
from callmesh.patterns import master_agent, sub_agent
from examples.showing import serve_a_model, show

stock = Capability("stock", str, int, description="How many of a product are in stock")
service = Service("master")

STOCK = {"kettle": 3, "toaster": 12}

clerk = sub_agent(service, "clerk", "Checks stock", instructions="Use your tool.", tools=[stock])
writer = sub_agent(service, "writer", "Writes to customers", instructions="Be brief and kind.")
assistant = master_agent(
    service,
    "assistant",
    "Answers customers",
    agents=[clerk, writer],
    budget={"tokens": 50_000},
    remember=True,
)


@service.agent(stock)
async def count_stock(ctx: AgentContext, product: str) -> int:
    return STOCK.get(product.lower().removesuffix("s"), 0)


def stand_in(prompt: Prompt) -> Completion:
    """Plays the master, the clerk and the writer. It tells which it is by its tools."""
    asked = [message.text for message in prompt.messages if message.role == "user"]
    results = [json.loads(message.text) for message in prompt.messages if message.role == "tool"]
    # The latest that was named, so "How many are left?" needs the conversation's memory.
    named = re.findall("|".join(STOCK), " ".join(asked).lower())
    tools = {tool.name for tool in prompt.tools}
    role = "master" if "clerk" in tools else "clerk" if "stock" in tools else "writer"
    match role, results:
        case "master", _ if not named:
            return Completion(text=_small_talk(asked))
        case "master", []:
            return _use("clerk", "I will ask the clerk.", task=f"Count the {named[-1]}s.")
        case "master", [counted]:
            return _use("writer", f"The clerk says: {counted['answer']}", task=counted["answer"])
        case "master", [*_, written]:
            return Completion(text=written["answer"])
        case "clerk", []:
            return _use("stock", "Looking it up.", input=named[-1])
        case "clerk", [count]:
            return Completion(text=f"We have {count} {named[-1]}s in stock.")
        case _:
            return Completion(text=f"Thank you for asking! {asked[-1]}")


def _small_talk(asked: list[str]) -> str:
    recalled = f'Before this, you said "{asked[-2]}". ' if len(asked) > 1 else ""
    return f"{recalled}I stand in for a model, and know only of kettles and toasters."


def _use(tool: str, remark: str, **arguments: str) -> Completion:
    call = ToolCall(id=tool, name=tool, arguments=json.dumps(arguments))
    return Completion(text=remark, tool_calls=[call])


serve_a_model(service, stand_in)

if __name__ == "__main__":
    show(service, assistant, {"conversation": "first", "task": "Do you have any kettles?"})
