"""Runs the external agent: `python -m callmesh_triage.external --port N`."""

import os
from contextlib import nullcontext

import click

from callmesh_triage.common.serving import serve
from callmesh_triage.external.agent import MODEL_VARIABLE
from callmesh_triage.external.app import create_app


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="There is no login.")
@click.option("--port", default=8378, show_default=True, type=click.IntRange(1, 65535))
def main(host: str, port: int) -> None:
    """Serve a LangChain agent that works out the made-up bank's fees and dates."""
    model = os.environ.get(MODEL_VARIABLE) or None
    serve("external", host, port, lambda: nullcontext(create_app(model)))


if __name__ == "__main__":
    main()
