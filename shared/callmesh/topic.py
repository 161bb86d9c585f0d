"""A topic that a workflow reads or writes."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, get_args

from callmesh.protocol.names import check_name
from callmesh.protocol.schemas import Format


@dataclass(frozen=True)
class Topic:
    """A topic that a workflow reads or writes. It holds plain JSON, unless it has a `format`.

    `{namespace}` in the name stands for the worker's namespace. `start` says where a service
    that has never read the topic begins. `repeats` says what a record does when an equal one came
    within the duplicate window: it starts nothing, or it gets a run of its own.

    With a `format`, records go through a Schema Registry. `schema` says what they are written
    with: a type to derive a schema from, or "latest" for the subject's latest version. By default,
    results go by the workflow's output type, and published values by the latest version.
    """

    name: str
    _: KW_ONLY
    start: Literal["earliest", "latest"] = "earliest"
    repeats: Literal["skip", "run"] = "skip"
    format: Format | None = None
    schema: Any = field(default=None, hash=False)

    def __post_init__(self) -> None:
        self._resolve("namespace")
        if self.start not in ("earliest", "latest"):
            raise ValueError(f"start must be 'earliest' or 'latest', not {self.start!r}")
        if self.repeats not in ("skip", "run"):
            raise ValueError(f"repeats must be 'skip' or 'run', not {self.repeats!r}")
        if self.format not in (None, *get_args(Format)):
            raise ValueError(
                f"format must be 'avro', 'protobuf' or 'json-schema', not {self.format!r}"
            )
        if self.schema is not None and self.format is None:
            raise ValueError("schema is for a topic with a format: give format=... too")
        if isinstance(self.schema, str | bytes | dict) and self.schema != "latest":
            raise ValueError(
                "schema must be a type or 'latest': to write with a schema of your own, "
                "register it, and give schema='latest'"
            )

    def _resolve(self, namespace: str) -> str:
        return check_name("topic", self.name.replace("{namespace}", namespace))
