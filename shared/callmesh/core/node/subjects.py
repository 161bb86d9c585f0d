"""Puts a run of a workflow that has a `subject` under a data key of its own.

All that the run does is then under that key, which is filed under the subject. The host stores both
before the transaction that sends the request on, so nothing in Kafka is ever under a key that is
not in the store, or that an erasure could not find.

The key that the request came under, a client's or a calling run's, is filed there too: its records
hold the same input. The run does not take that key, or erasing the caller's other callees would
erase this one.
"""

from typing import Any

from callmesh.core.state.effects import Filing
from callmesh.core.state.world import World
from callmesh.definitions import WorkflowDefinition
from callmesh.protocol.blobs import reference_in
from callmesh.protocol.erasure import spelled_alike
from callmesh.protocol.messages import Request


def needs_filing(world: World, workflow: WorkflowDefinition, request: Request) -> bool:
    return bool(world.layout.can_erase and workflow.subject and request.has_subject is None)


def needs_own_copy(world: World, request: Request) -> bool:
    """Of its big input, which would otherwise be erased with whoever else has that blob."""
    workflow = world.service._newest(request.capability)
    if workflow is None or request.erased or not needs_filing(world, workflow, request):
        return False
    is_from_a_client = request.data_key and request.parent is None and not request.shares_key
    return not (is_from_a_client and reference_in(request.input).data_key == request.data_key)


def key_for_copy(world: World, request: Request) -> str:
    """It stands in for the key that the request came under, and is filed with that one."""
    world.effects.filings.append(Filing(data_key := world.new_data_key(), None, request.data_key))
    return data_key


def file_under_subject(
    world: World, workflow: WorkflowDefinition, request: Request, value: Any
) -> None:
    """Raises `BadValue` if the workflow's function fails."""
    subject = workflow.subject_of(value)
    digest = None if subject is None else world.layout.keyed("subject", spelled_alike(subject))
    came_under, request.data_key = request.data_key, world.new_data_key()
    request.has_subject = subject is not None
    world.effects.filings.append(Filing(request.data_key, digest, came_under))
