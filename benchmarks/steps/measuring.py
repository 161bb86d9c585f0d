"""Measures one runtime, in a process of its own."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import uvloop

from benchmarks.side_by_side.measuring import Case, Submit, drive, measure

CASES = {"busy": Case(100, seconds=15), "alone": Case(1, seconds=5)}


def main(runtime: Callable[[str, str], AbstractAsyncContextManager[Submit]]) -> None:
    """Takes a mode, the server's address and its process id. Prints each case's figures."""
    mode, address, server = sys.argv[1:]
    os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"

    async def run() -> None:
        async with runtime(mode, address) as submit:
            await drive(submit, Case(20, seconds=3))
            figures = {name: await measure(submit, c, int(server)) for name, c in CASES.items()}
        print(json.dumps(figures))

    uvloop.run(run())
