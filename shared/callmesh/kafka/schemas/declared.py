"""What a service's workflows say of their topics' formats."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from callmesh.definitions import Topic, WorkflowDefinition
from callmesh.errors import SetupError
from callmesh.service import Service


class Use(NamedTuple):
    """One workflow's use of one topic."""

    name: str  # with the namespace filled in
    topic: Topic
    role: Literal["input", "output", "publishes"]
    workflow: WorkflowDefinition

    @property
    def takes_latest(self) -> bool:
        schema: Any = self.topic.schema
        return self.role == "publishes" if schema is None else isinstance(schema, str)


def formatted_uses(service: Service, namespace: str) -> list[Use]:
    """Of the topics that have a format."""
    uses = [
        Use(topic._resolve(namespace), topic, role, workflow)
        for topic, role, workflow in _declarations(service)
    ]
    first: dict[str, Use] = {}
    for use in uses:
        other = first.setdefault(use.name, use)
        if other.topic.format != use.topic.format:
            raise SetupError(
                f"topic {use.name} has format={other.topic.format!r} in workflow "
                f"{other.workflow.capability.name}, and format={use.topic.format!r} in workflow "
                f"{use.workflow.capability.name}: give it one format"
            )
    return [use for use in uses if use.topic.format]


def _declarations(
    service: Service,
) -> Iterator[tuple[Topic, Literal["input", "output", "publishes"], WorkflowDefinition]]:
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
