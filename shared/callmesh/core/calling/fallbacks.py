"""Chooses among a call's fallbacks."""

from callmesh.core.calling.breakers import Breakers
from callmesh.core.state.directory import Directory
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

    def remaining(self, call: CallRow) -> list[str]:
        return call.choices[call.choices.index(call.request.capability) + 1 :]

    def first_usable(self, call: CallRow) -> str | None:
        return next(filter(self.is_usable, self.remaining(call)), None)

    def is_abandoned(self, call: CallRow) -> bool:
        served = self._directory.is_served(call.request.capability)
        return not served and self.first_usable(call) is not None
