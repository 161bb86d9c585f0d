"""What a service's workflows say of their topics' formats."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from callmesh.definitions import Topic, WorkflowDefinition
from callmesh.errors import SetupError
from callmesh.protocol.schemas import Format
from callmesh.service import Service

Role = Literal["input", "output", "publishes"]


class Use(NamedTuple):
    """One workflow's use of one topic that has a format."""

    name: str  # with the namespace filled in
    format: Format
    topic: Topic
    role: Role
    workflow: WorkflowDefinition

    @property
    def takes_latest(self) -> bool:
        schema = self.topic.schema
        return self.role == "publishes" if schema is None else isinstance(schema, str)


def formatted_uses(service: Service, namespace: str) -> list[Use]:
    uses = []
    formats: dict[str, Format | None] = {}
    for topic, role, workflow in _declarations(service):
        name = topic._resolve(namespace)
        if (other := formats.setdefault(name, topic.format)) != topic.format:
            raise SetupError(
                f"{name} has format={topic.format!r} in workflow {workflow.capability.name}, and "
                f"format={other!r} elsewhere in {service.name}: give it one format"
            )
        if topic.format:
            uses.append(Use(name, topic.format, topic, role, workflow))
    return uses


def _declarations(service: Service) -> Iterator[tuple[Topic, Role, WorkflowDefinition]]:
    for workflow in service._newest_workflows():
        if workflow.input:
            yield workflow.input, "input", workflow
        if workflow.output:
            yield workflow.output, "output", workflow
    # A run of an older version still publishes, but its result goes where the newest says.
    for versions in service._workflows.values():
        for workflow in versions.values():
            for topic in workflow.publishes:
                yield topic, "publishes", workflow
