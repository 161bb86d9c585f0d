"""Settings. An argument or flag beats a `CALLMESH_*` variable, which beats the default."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from callmesh.errors import SetupError
from callmesh.protocol.names import Topics, check_name
from callmesh.protocol.secrets import MIN_HIDDEN_LENGTH, spellings

DEFAULT_BROKERS = "127.0.0.1:9092"
DEFAULT_NAMESPACE = "callmesh"
DEFAULT_PARTITIONS = 6
DEFAULT_WINDOW = 86_400.0
MAX_PARTITIONS = 1000

# As in confluent-kafka: it takes sasl.oauthbearer.config, and gives (token, expiry in seconds).
OAuthCallback = Callable[[str | None], object]

_PROPERTY_PREFIX = "CALLMESH_KAFKA_"
_REGISTRY_PREFIX = "CALLMESH_SCHEMA_REGISTRY_"
_REGISTRY_PROPERTY_PREFIX = "schema.registry."
_OAUTH = "oauth_cb"
_WITH_UNDERSCORES = ("log_level", _OAUTH)
_SECRET_NAME = re.compile(r"(?:password|secret|token|(?:api|secret|access)_?key|key[._]pem)$", re.I)
_PASSWORD_IN_URL = re.compile(r"://[^/:@,]*:([^,]*)@")
# The promises rest on these.
_OUR_PROPERTIES = frozenset(
    {
        *("acks", "request.required.acks", "enable.idempotence", "transactional.id"),
        *("group.id", "group.protocol", "partition.assignment.strategy", "isolation.level"),
        *("enable.auto.commit", "auto.offset.reset", "enable.partition.eof"),
        "delivery.report.only.error",
    }
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    brokers: str = DEFAULT_BROKERS
    namespace: str = DEFAULT_NAMESPACE
    properties: Mapping[str, str] = field(default_factory=dict, repr=False)  # may hold passwords
    # The property `oauth_cb`: a function, its MODULE:FUNCTION, or "msk".
    oauth: str | OAuthCallback | None = field(default=None, repr=False)
    partitions: int = DEFAULT_PARTITIONS
    create_topics: bool = True
    duplicate_window: float = DEFAULT_WINDOW
    reply_topics: tuple[str, ...] = ()
    state_dir: str | None = None
    keys: str | None = None  # the key ring's path
    blobs: str | None = None  # the blob store's URL
    # The properties of confluent-kafka's Schema Registry client, such as `url`.
    schema_registry: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Launchers bring their own broker, and namespace, unless the user chose one.
    brokers_given: bool = False
    namespace_given: bool = False

    def __post_init__(self) -> None:
        try:
            check_name("namespace", self.namespace)
        except ValueError as error:
            raise SetupError(str(error)) from None
        if not 1 <= self.partitions <= MAX_PARTITIONS:
            raise SetupError(
                f"partitions must be from 1 to {MAX_PARTITIONS}, not {self.partitions}"
            )
        if not 0 < self.duplicate_window < math.inf:
            raise SetupError("the duplicate window must be more than zero seconds")
        if ours := sorted(_OUR_PROPERTIES & self.properties.keys()):
            raise SetupError(f"callmesh must set the Kafka property {ours[0]} itself: remove it")

    @property
    def topics(self) -> Topics:
        return Topics(self.namespace)

    @classmethod
    def load(
        cls,
        *,
        properties: Mapping[str, object] | None = None,
        config_file: str | Path | None = None,
        **given: Any,
    ) -> "Settings":
        """Fills in, from the environment, whatever is not given or is None."""
        path = config_file or os.environ.get("CALLMESH_CONFIG_FILE")
        merged = _read_properties(Path(path)) if path else {}
        for name, text in os.environ.items():
            if name.startswith(_PROPERTY_PREFIX):
                merged[_property_named_by(name)] = text
        merged |= {name: str(value) for name, value in (properties or {}).items()}
        chosen = _from_environment() | {k: v for k, v in given.items() if v is not None}
        chosen.setdefault("schema_registry", _take_registry_properties(merged))
        if named := merged.pop(_OAUTH, None):
            source = (properties or {}).get(_OAUTH, named)
            chosen["oauth"] = source if callable(source) or source is None else named
        if listed := merged.pop("bootstrap.servers", None):
            chosen.setdefault("brokers", listed)
        chosen |= {f"{name}_given": name in chosen for name in ("brokers", "namespace")}
        return cls(properties=merged, **chosen)

    def secrets(self) -> frozenset[str]:
        """Each spelling of the Kafka properties and variables that are named like credentials."""
        named = (*self.properties.items(), *os.environ.items())
        values = {value.strip() for name, value in named if _SECRET_NAME.search(name)}
        values |= _registry_secrets(self.schema_registry)
        hidden = (v for v in values if len(v) >= MIN_HIDDEN_LENGTH)
        return frozenset(spelling for value in hidden for spelling in spellings(value))

    def as_flags(self) -> str:
        """What a command that we suggest needs, to reach the same mesh."""
        flags = "" if self.brokers == DEFAULT_BROKERS else f" -b {self.brokers}"
        return flags + ("" if self.namespace == DEFAULT_NAMESPACE else f" -n {self.namespace}")

    def as_environment(self) -> dict[str, str]:
        """What gives a child process these same settings."""
        if callable(self.oauth):
            raise SetupError("a child process cannot be given a function: name it MODULE:FUNCTION")
        # Even if it is empty, or the child would find one in our environment that we turned off.
        named = {**self.properties, _OAUTH: self.oauth or ""}
        properties = {
            _PROPERTY_PREFIX + name.upper().replace(".", "_"): value
            for name, value in named.items()
        }
        for name, value in self.schema_registry.items():
            properties[_REGISTRY_PREFIX + name.upper().replace(".", "_")] = value
        return properties | {
            "CALLMESH_BROKERS": self.brokers,
            "CALLMESH_NAMESPACE": self.namespace,
            "CALLMESH_PARTITIONS": str(self.partitions),
            "CALLMESH_CREATE_TOPICS": str(self.create_topics),
            "CALLMESH_DUPLICATE_WINDOW": str(self.duplicate_window),
            "CALLMESH_REPLY_TOPICS": ",".join(self.reply_topics),
            "CALLMESH_STATE_DIR": self.state_dir or "",
            "CALLMESH_KEYS": self.keys or "",
            "CALLMESH_BLOBS": self.blobs or "",
        }


def _property_named_by(variable: str) -> str:
    name = variable.removeprefix(_PROPERTY_PREFIX).lower()
    return name if name in _WITH_UNDERSCORES else name.replace("_", ".")


def _take_registry_properties(kafka: dict[str, str]) -> dict[str, str]:
    """Moves `schema.registry.*` out of the Kafka properties. A variable beats one of those."""
    ours = [name for name in kafka if name.startswith(_REGISTRY_PROPERTY_PREFIX)]
    found = {name.removeprefix(_REGISTRY_PROPERTY_PREFIX): kafka.pop(name) for name in ours}
    for name, text in os.environ.items():
        if name.startswith(_REGISTRY_PREFIX):
            found[name.removeprefix(_REGISTRY_PREFIX).lower().replace("_", ".")] = text.strip()
    return {name: value for name, value in found.items() if value}


def _registry_secrets(properties: Mapping[str, str]) -> set[str]:
    found = {properties.get("basic.auth.user.info", "").partition(":")[2]}
    for name, value in properties.items():
        if _SECRET_NAME.search(name):
            found.add(value)
        for password in _PASSWORD_IN_URL.findall(value):
            found |= {password, unquote(password)}
    return found


def split_list(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


def _yes_or_no(text: str) -> bool:
    for answer, words in (True, ("true", "yes", "1")), (False, ("false", "no", "0")):
        if text.lower() in words:
            return answer
    raise ValueError(text)


def _from_environment() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, parse, wanted in (
        ("brokers", str, "text"),
        ("namespace", str, "text"),
        ("partitions", int, "a whole number"),
        ("create_topics", _yes_or_no, "true or false"),
        ("duplicate_window", float, "a number of seconds"),
        ("reply_topics", split_list, "a list"),
        ("state_dir", str, "a folder"),
        ("keys", str, "a file"),
        ("blobs", str, "a URL"),
    ):
        variable = f"CALLMESH_{name.upper()}"
        if text := os.environ.get(variable, "").strip():
            try:
                found[name] = parse(text)
            except ValueError:
                raise SetupError(f"{variable} must be {wanted}, not {text!r}") from None
    return found


def _read_properties(path: Path) -> dict[str, str]:
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read the Kafka properties in {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text: save it as that") from None
    properties = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if line and not line.startswith("#"):
            name, equals, value = line.partition("=")
            if not equals:  # The line is not shown: it may be a password.
                raise SetupError(f"line {number} of {path} is not name=value")
            value = value.strip()
            if len(value) > 1 and value[0] == value[-1] and value[0] in "\"'":
                raise SetupError(
                    f"line {number} of {path} has quotes that Kafka would keep: drop them"
                )
            properties[name.strip()] = value
    return properties
