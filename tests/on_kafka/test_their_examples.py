"""Three examples from each framework's repository, through a kill. See `make test-examples`."""

import asyncio
import json
import os
from collections import Counter

import pytest

from on_kafka.rig import until
from own_agents.model_server import ModelServer, script, use

pytestmark = pytest.mark.skipif(
    "FRAMEWORK_CHECKOUTS" not in os.environ, reason="needs the frameworks' repositories"
)

REPORT = {
    "diagnosis": ["flu"],
    "differential": [],
    "recommended_tests": [],
    "immediate_actions": [],
}
SPECIALIST = script("specialist", use("final_result", **REPORT, estimated_time_minutes=5))
SCRIPTS = {
    "bank_support": [
        use("customer_balance"),
        use("final_result", support_advice="fine", block_card=False, risk=1),
    ],
    "medical": [
        use("consult_specialist", specialty="general", question=SPECIALIST),
        use("final_result", final_status="resolved_by_specialist"),
    ],
    "tool_approval": [use("delete_file", path="a.txt"), "{results}"],
    "human_in_the_loop": [
        use("get_weather", city="Oakland") + use("get_temperature", city="Oakland"),
        "{results}",
    ],
    "agents_as_tools": [use("translate_to_french", input=script("french", "bonjour")), "{results}"],
    "customer_service": [
        use("transfer_to_seat_booking_agent"),
        use("update_seat", confirmation_number="C1", new_seat="2A"),
        "{results}",
    ],
}
# Where each is when its worker is killed, and what its answer holds.
EXAMPLES = {
    "streaming_graph": ("streaming_graph run_subgraph/sub 1", "from subgraph"),
    "tools_agent": ("tools_agent model 3", "done."),
    "deep_agent": ("deep_agent tools/model 3", "Research complete."),
    "bank_support": ("bank_support model 2", '"risk":1'),
    "medical": ("medical model 2", "resolved_by_specialist"),
    "tool_approval": ("tool_approval model 2", "deleted a.txt"),
    "human_in_the_loop": ("human_in_the_loop model 2", "Oakland is 20° Celsius"),
    "agents_as_tools": ("agents_as_tools model 2", "bonjour"),
    "customer_service": ("customer_service model 3", "Updated seat to 2A"),
}
# The node that asks runs again when it is answered, and so does one whose subgraph was running.
ALSO_TWICE = {"streaming_graph ask_human 3", "streaming_graph run_subgraph 4", "deep_agent tools 5"}


def start_worker(rig):
    # Without the project's root, whose `examples` would hide the package of that name.
    path = os.environ.get("PYTHONPATH", "")
    worker = rig.spawn("worker", "on_kafka.their_examples:service", env={"PYTHONPATH": path})
    rig.wait_for_log(worker, "serving partitions")
    return worker


async def test_they_run_unchanged_through_a_kill(rig):
    held = {point for point, _ in EXAMPLES.values()}
    with ModelServer() as model:
        model.hold(*held)
        rig.env |= {"OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": "none"}
        worker = start_worker(rig)
        async with rig.client() as client:
            calls = {n: await client.start(n, script(n, *SCRIPTS.get(n, []))) for n in EXAMPLES}
            asked = await asyncio.to_thread(
                until, lambda: len(q := rig.json("inbox", "list")) == 3 and q
            )
            for question in asked:
                print("asked:", question["text"])
                await asyncio.to_thread(rig.cli, "inbox", "answer", question["id"], "true")
            await asyncio.to_thread(until, lambda: held <= model.seen.keys(), held)
            worker.kill()
            await asyncio.to_thread(start_worker, rig)
            for name, call in calls.items():
                print(name, "answered:", answer := await call.result())
                assert EXAMPLES[name][1] in answer
    twice = held | ALSO_TWICE
    assert model.seen == {point: 1 + (point in twice) for point in model.seen}
    events = (json.loads(record.value()) for record in rig.read("events"))
    steps = Counter(e["text"] for e in events if e["kind"] == "step" and "seconds" in e["data"])
    tools = [call["name"] for replies in SCRIPTS.values() for r in replies[:-1] for call in r]
    assert {name: steps[name] for name in tools} == dict.fromkeys(tools, 1)
