"""Chooses among a call's fallbacks."""

from callmesh.core.calling.breakers import Breakers
from callmesh.core.state.directory import Directory
from callmesh.protocol.registry import Registration
from callmesh.protocol.rows import (
    CallRow,
)


class Fallbacks:
    def __init__(self, directory: Directory, breakers: Breakers) -> None:
        self._directory = directory
        self._breakers = breakers

    def is_usable(self, capability: str) -> bool:
        served = self._directory.is_served(capability)
        return served and not self._breakers[capability].refuses

    def ready_server(self, call: CallRow) -> Registration | None:
        """Who a new call goes to, if there is nothing to wait for or to choose."""
        name = call.request.capability
        is_chosen = len(call.choices) == 1 or self.is_usable(name)
        return self._directory.open_for_calls(name) if is_chosen else None

    def remaining(self, call: CallRow) -> list[str]:
        return call.choices[call.choices.index(call.request.capability) + 1 :]

    def first_usable(self, call: CallRow) -> str | None:
        return next(filter(self.is_usable, self.remaining(call)), None)

    def is_abandoned(self, call: CallRow) -> bool:
        served = self._directory.is_served(call.request.capability)
        return not served and self.first_usable(call) is not None
