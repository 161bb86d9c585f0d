"""The agents, with a shorter wait before a verdict."""

from callmesh.core.agents import suspects
from on_kafka.services import agents

__all__ = ["agents"]

suspects.VERDICT_SECONDS = 5
