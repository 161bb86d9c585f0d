"""Works out a request's tenant and priority, with the functions that its capability declares."""

from typing import Any

from callmesh.core.state.world import World
from callmesh.definitions import Definition, priority_by
from callmesh.protocol.messages import Request


def lacks_share(definition: Definition, request: Request) -> bool:
    lacks_tenant = definition.fairness is not None and request.tenant is None
    return lacks_tenant or (definition.priority is not None and request.priority is None)


def fill_in_share(world: World, definition: Definition, request: Request, value: Any) -> None:
    """A priority that came from its caller stands. Raises `BadValue` if a function fails."""
    if definition.fairness is not None and request.tenant is None:
        # Keyed, because a tenant's name is in rows that an erasure leaves, and in the store's keys.
        request.tenant = world.layout.keyed("tenant", definition.fairness.tenant_of(value))
    if definition.priority is not None and request.priority is None:
        request.priority = priority_by(definition.priority, value)
