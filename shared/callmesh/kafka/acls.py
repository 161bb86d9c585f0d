"""The least that each login needs of Kafka. Read and Write each imply Describe."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from callmesh.errors import SetupError
from callmesh.kafka.provision import input_topics, output_topics
from callmesh.protocol.names import LANES, Lane
from callmesh.service import Service
from callmesh.settings import Settings

Operation = Literal["Create", "Describe", "DescribeConfigs", "Read", "Write"]
_ALL_OF_ITS_OWN: tuple[Operation, ...] = "Read", "Write", "DescribeConfigs"


class Acl(NamedTuple):
    resource: Literal["topic", "group", "transactional-id"]
    name: str
    pattern: Literal["literal", "prefixed"]
    operation: Operation


def for_mesh(services: Sequence[Service], settings: Settings) -> dict[str, list[Acl]]:
    """By login: one for each service, and three for people and their programs."""
    roles = {
        "client": _for_client(services, settings),
        "operator": _for_operator(services, settings),
        "provisioner": _for_provisioner(services, settings),
    }
    if taken := [service.name for service in services if service.name in roles]:
        raise SetupError(f"the login {taken[0]} is for something else: rename that service")
    workers = {
        s.name: [
            *own_needs(s, settings),
            *history_needs(s, settings),
            *_to_others(s, services, settings),
        ]
        for s in services
    }
    return {login: sorted(set(acls)) for login, acls in (workers | roles).items()}


def own_needs(service: Service, settings: Settings) -> Iterator[Acl]:
    """What a worker needs whichever other services there are."""
    topics, group = settings.topics, f"{settings.namespace}.{service.name}"
    own = [topics.of(service.name, lane) for lane in LANES]
    # Its requests too, since it passes on one that came to the wrong partition.
    lanes: Sequence[Lane] = LANES if service._workflows else ("requests", "state")
    written = [topics.registry, topics.events, topics.client_replies, topics.dlq]
    written += output_topics(service, settings)
    yield from _on_topics("Read", [*own, topics.registry, *input_topics(service, settings)])
    yield from _on_topics("Write", [*written, *(topics.of(service.name, lane) for lane in lanes)])
    yield from _on_topics("DescribeConfigs", [*own, *written])
    yield Acl("group", group, "literal", "Read")
    yield Acl("transactional-id", f"{group}.", "prefixed", "Write")


def history_needs(service: Service, settings: Settings) -> Iterator[Acl]:
    """What format 2 adds. Without these, a worker goes on in format 1."""
    history = settings.topics.of(service.name, "history")
    yield from (Acl("topic", history, "literal", each) for each in _ALL_OF_ITS_OWN)
    # After a resize, it passes on a cancellation that came to the wrong partition.
    yield Acl("topic", settings.topics.of(service.name, "control"), "literal", "Write")


def _to_others(service: Service, services: Sequence[Service], settings: Settings) -> Iterator[Acl]:
    for other in services:
        # Which capabilities a workflow calls is known only as it runs.
        lanes: list[Lane] = ["requests", "control"] if service._workflows else []
        if other._workflows:
            lanes.append("replies")
        yield from _on_topics("Write", (settings.topics.of(other.name, lane) for lane in lanes))
    for pattern in settings.reply_topics:
        name = pattern.removesuffix("*")
        if not name or set(name) & set("*?["):
            raise SetupError(f"no ACL can match the reply topics {pattern}: use a name, or NAME*")
        yield Acl("topic", name, "literal" if name == pattern else "prefixed", "Write")


def _for_client(services: Sequence[Service], settings: Settings) -> Iterator[Acl]:
    """Starts calls, follows and steers those that it started, and uses the declared topics."""
    topics = settings.topics
    yield from _on_topics("Read", [topics.registry, topics.events, topics.client_replies])
    for service in services:
        entries = [topics.of(service.name, "requests"), topics.of(service.name, "control")]
        yield from _on_topics("Write", [*entries, *input_topics(service, settings)])
        yield from _on_topics("Read", output_topics(service, settings))
    yield Acl("group", f"{settings.namespace}.client", "literal", "Describe")


def _for_operator(services: Sequence[Service], settings: Settings) -> Iterator[Acl]:
    """The command line and the gateway."""
    topics, prefix = settings.topics, f"{settings.namespace}."
    yield from (acl for acl in _for_client(services, settings) if acl.operation == "Write")
    yield from _on_topics("Write", [topics.registry, topics.audit, topics.handled])
    yield from _on_everything(("Read", "DescribeConfigs"), services, settings)
    yield Acl("group", prefix, "prefixed", "Describe")
    yield Acl("transactional-id", f"{prefix}client.", "prefixed", "Write")


def _for_provisioner(services: Sequence[Service], settings: Settings) -> Iterator[Acl]:
    return _on_everything(("Create", "Describe", "DescribeConfigs"), services, settings)


def _on_everything(
    operations: Sequence[Operation], services: Sequence[Service], settings: Settings
) -> Iterator[Acl]:
    prefix = f"{settings.namespace}."
    declared = [t for s in services for t in input_topics(s, settings) + output_topics(s, settings)]
    for operation in operations:
        yield Acl("topic", prefix, "prefixed", operation)
        yield from _on_topics(operation, (t for t in declared if not t.startswith(prefix)))


def _on_topics(operation: Operation, names: Iterable[str]) -> Iterator[Acl]:
    return (Acl("topic", name, "literal", operation) for name in names)
