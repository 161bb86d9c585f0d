"""What a service tells the registry about itself."""

import json
from collections.abc import Container, Iterable, Iterator
from typing import Any

from callmesh.capability import Capability
from callmesh.protocol.json_schema import schema_of
from callmesh.protocol.limits import MAX_EVENT_TEXT_BYTES
from callmesh.protocol.registry import Registration
from callmesh.protocol.values import clip
from callmesh.service import Service

_MAX_SCHEMA_BYTES = 400_000


def registrations(
    service: Service,
    namespace: str,
    partitions: int,
    now: float,
    first_partitions: int | None = None,
    *,
    has_history: bool = True,
) -> list[Registration]:
    """In format 1 no agent is offered as read-only, since a worker of 0.1.0 may get its calls."""

    def describe(capability: Capability[Any, Any], **details: Any) -> Registration:
        takes, gives = capability._schemas or (
            schema_of(capability._input.adapter, "validation"),
            schema_of(capability._output.adapter, "serialization"),
        )
        return Registration(
            capability=capability.name,
            service=service.name,
            partitions=partitions,
            first_partitions=first_partitions,
            description=clip(capability.description, MAX_EVENT_TEXT_BYTES),
            input_schema=storable(takes),
            output_schema=storable(gives),
            secrets=capability._secrets,
            has_history=has_history or None,
            at=now,
            **details,
        )

    agents = [
        describe(
            agent.capability,
            kind="agent",
            beside_workflows=bool(service._workflows),
            reserve=agent.reserve,
            approval=agent.approval,
            read_only=(agent.read_only and has_history) or None,
            internal=agent.is_part_of_run or None,
        )
        for agent in service._agents.values()
    ]
    return agents + [
        describe(
            workflow.capability,
            kind="workflow",
            keyed=workflow.key is not None,
            has_subject=True if workflow.subject else None,
            approval=workflow.approval,
            input_topic=workflow.input and workflow.input._resolve(namespace),
            output_topic=workflow.output and workflow.output._resolve(namespace),
        )
        for workflow in service._newest_workflows()
    ]


def rivalries(
    ours: Iterable[Registration], registered: Iterable[Registration], silent: Container[str]
) -> Iterator[str]:
    """Warnings of capabilities that another service offers too. `registered` is oldest first."""
    offers: dict[str, list[str]] = {}
    for offer in registered:
        offers.setdefault(offer.capability, []).append(offer.service)
    for entry in ours:
        name, services = entry.capability, offers.get(entry.capability, [])
        for other in services:
            if other == entry.service:
                continue
            if other == services[-1]:
                what = f"service {entry.service} takes over {name} from service {other}"
            elif other not in silent:  # or it has been retired, and its entry only lingers
                what = f"service {entry.service} offers {name}, and so does service {other}"
            else:
                continue
            yield f"{what}: calls go to whichever started a worker last. If both stay, rename one"


def storable(schema: dict[str, Any]) -> dict[str, Any]:
    return schema if len(json.dumps(schema)) <= _MAX_SCHEMA_BYTES else {}
