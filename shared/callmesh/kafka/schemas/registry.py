"""All that is asked of a Schema Registry. Every method blocks.

What a failure leads to depends on whose fault it is, so each is raised as one of three:

- `RegistryDown`: wait, and ask again.
- `SetupError`: the address or the login is wrong. The worker stops, as every record would fail.
- `BadValue`: there is no such schema, or it cannot be used. Only its own records fail.
"""

import re
import ssl
from collections.abc import Callable, Iterator
from contextlib import suppress
from json import JSONDecodeError
from typing import Any, Literal, TypeVar, cast

from authlib.common.errors import AuthlibBaseError
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, SchemaRegistryError

from callmesh.errors import SetupError
from callmesh.kafka.schemas import proto_files
from callmesh.kafka.schemas.client_config import URL_SETTING, client_config
from callmesh.kafka.schemas.offline import SCHEMA_TYPES
from callmesh.kafka.schemas.outage import RegistryDown
from callmesh.protocol.framing import SchemaId
from callmesh.protocol.schemas import Format, ReferencedSchema, ResolvedSchema
from callmesh.protocol.secrets import hide
from callmesh.protocol.values import BadValue, clip, explain
from callmesh.settings import Settings

T = TypeVar("T")

_FORMATS = {kind: name for name, kind in SCHEMA_TYPES.items()}
_NO_SUCH_SUBJECT_VERSION_OR_SCHEMA = 40401, 40402, 40403
_TROUBLE_IN_ITS_CLUSTER = range(50000, 51000)
# Any other failure of TLS, or of a token's issuer, may pass.
_LASTING_TLS_FAILURE = re.compile("CERTIFICATE|UNKNOWN_CA|HANDSHAKE_FAILURE|VERSION|RECORD_LAYER")
_LASTING_OAUTH_FAILURE = re.compile("invalid_|unauthorized_|unsupported_|access_denied")
_MAX_REFERENCES = 200
_MAX_DETAIL_BYTES = 500


class NotFound(BadValue):
    pass


class _Crashed(RegistryDown):
    """HTTP 500, with none of Confluent's codes for trouble with its store or its leader."""


def subject_of(topic: str) -> str:
    return f"{topic}-value"


class SchemaRegistry:
    def __init__(self, settings: Settings) -> None:
        self._secrets = settings.secrets()
        try:
            config = client_config(settings.schema_registry)
            self._client = SchemaRegistryClient(config)
        except (ValueError, TypeError, OSError) as error:
            why = self._detail(explain(error))
            raise SetupError(f"a CALLMESH_SCHEMA_REGISTRY_ setting is wrong: {why}") from None
        self.address: str = config["url"]
        self._name = f"the Schema Registry at {self.address}"

    def check(self) -> None:
        """Tries the address and the login."""
        try:
            self._call(self._client.get_schema_types)
        except SchemaRegistryError as error:
            raise self._not_a_registry(f"HTTP {error.http_status_code}") from None

    def by_id(self, schema_id: SchemaId, subject: str) -> ResolvedSchema:
        """For reading. The subject matters where logins or ids are scoped by it."""
        if not isinstance(schema_id, int):
            found = self._fetch(self._client.get_schema_by_guid, str(schema_id))
        else:
            try:
                found = self._fetch(self._client.get_schema, schema_id, subject)
            except NotFound:  # its producer may name subjects in another way
                found = self._fetch(self._client.get_schema, schema_id)
        _refuse_rules(found, "READ")
        return self._resolve(found)

    def latest(self, subject: str) -> tuple[int, ResolvedSchema]:
        """For writing."""
        latest = self._ask(self._client.get_latest_version, subject)
        found = self._version(subject, latest.version)
        _refuse_rules(found, "WRITE")
        return cast(int, latest.schema_id), self._resolve(found)

    def versions(self, subject: str) -> list[ResolvedSchema]:
        """Oldest first."""
        try:
            numbers = self._ask(self._client.get_versions, subject)
        except NotFound:
            return []
        return [self._resolve(self._version(subject, number)) for number in sorted(numbers)]

    def register(self, subject: str, resolved: ResolvedSchema) -> int:
        """A schema that is there already needs no right to write."""
        schema = Schema(resolved.text, SCHEMA_TYPES[resolved.format])
        try:
            schema_id = cast(int, self._ask(self._client.lookup_schema, subject, schema).schema_id)
        except NotFound:
            schema_id = self._add_version(subject, schema)
        # The registry gives a new version the rules of the one before.
        _refuse_rules(self._ask(self._client.get_schema, schema_id, subject), "WRITE")
        return schema_id

    def _add_version(self, subject: str, schema: Schema) -> int:
        try:
            return self._ask(self._client.register_schema, subject, schema)
        except _Crashed as error:
            self.check()
            # It is up, so it crashes on this schema, and waiting would not help.
            raise BadValue(str(error)) from None

    # Schemas and their references.

    def _resolve(self, schema: Schema) -> ResolvedSchema:
        kind: Format | None = _FORMATS.get(schema.schema_type or "AVRO")
        if kind is None:
            raise BadValue(f"it is of the unknown type {schema.schema_type}")
        references = list(self._references(schema, set()))
        resolved = ResolvedSchema(format=kind, text=schema.schema_str or "", references=references)
        return proto_files.compiled(resolved) if kind == "protobuf" else resolved

    def _references(self, schema: Schema, seen: set[str]) -> Iterator[ReferencedSchema]:
        for reference in schema.references or ():
            if (name := reference.name or "") in seen:
                continue
            seen.add(name)
            if len(seen) > _MAX_REFERENCES:
                raise BadValue(f"it refers to more than {_MAX_REFERENCES} others")
            try:
                found = self._version(reference.subject, reference.version)
            except NotFound as error:
                raise BadValue(f"its reference {name} is missing: {error}") from None
            yield from self._references(found, seen)
            yield ReferencedSchema(name=name, text=found.schema_str or "")

    def _version(self, subject: Any, number: Any) -> Schema:
        def get(fmt: str | None = None) -> Schema:
            return self._client.get_version(subject, number, deleted=True, fmt=fmt).schema

        return self._fetch(get)

    def _fetch(self, get: Callable[..., Schema], *arguments: Any) -> Schema:
        """Asks again for a Protobuf descriptor: protoc refuses some text that registries print."""
        schema = self._ask(get, *arguments)
        if schema.schema_type == "PROTOBUF" and proto_files.is_text(schema.schema_str or ""):
            with suppress(BadValue):  # not every registry has this format
                return self._ask(lambda: get(*arguments, fmt="serialized"))
        return schema

    # Failures.

    def _ask(self, request: Callable[..., T], *arguments: Any) -> T:
        try:
            return self._call(request, *arguments)
        except SchemaRegistryError as error:
            if error.error_code not in _NO_SUCH_SUBJECT_VERSION_OR_SCHEMA:
                self.check()  # the answer may be a proxy's, which it would give for every record
            kind = NotFound if error.http_status_code == 404 else BadValue
            raise kind(f"the registry says {self._answer(error)}") from None

    def _call(self, request: Callable[..., T], *arguments: Any) -> T:
        """Lets through only the `SchemaRegistryError` that may be about the request itself."""
        try:
            return request(*arguments)
        except SchemaRegistryError as error:
            status = error.http_status_code
            if status in (401, 403):
                raise self._refused(self._answer(error)) from None
            if status in (408, 429) or (status >= 500 and status != 501):
                has_crashed = status == 500 and error.error_code not in _TROUBLE_IN_ITS_CLUSTER
                kind = _Crashed if has_crashed else RegistryDown
                raise kind(f"{self._name} answers {self._answer(error)}") from None
            raise
        except Exception as error:
            raise self._blame(error) from None
        finally:
            self._client.clear_caches()  # they have no bound, and ours do

    def _blame(self, error: BaseException) -> Exception:
        """For a request that got no answer from a registry."""
        if isinstance(error, JSONDecodeError):
            return self._not_a_registry("something other than JSON")
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, AuthlibBaseError) and _LASTING_OAUTH_FAILURE.match(str(cause)):
                return self._refused(f"its token's issuer says {cause}")
            if isinstance(cause, ssl.SSLError) and _LASTING_TLS_FAILURE.search(str(cause)):
                return SetupError(
                    f"TLS with {self._name} failed ({cause}): check {URL_SETTING} and the "
                    "CALLMESH_SCHEMA_REGISTRY_SSL_ settings"
                )
            cause = cause.__cause__ or cause.__context__
        return RegistryDown(f"{self._name} does not answer ({self._detail(explain(error))})")

    def _refused(self, why: str) -> SetupError:
        return SetupError(
            f"{self._name} refused this login ({self._detail(why)}): check its rights, and "
            "CALLMESH_SCHEMA_REGISTRY_BASIC_AUTH_USER_INFO or the BEARER_AUTH settings"
        )

    def _not_a_registry(self, answer: str) -> SetupError:
        return SetupError(
            f"{self.address} is no Schema Registry (it gave {answer}): check {URL_SETTING}"
        )

    def _answer(self, error: SchemaRegistryError) -> str:
        return self._detail(f"HTTP {error.http_status_code}: {error.error_message}")

    def _detail(self, text: str) -> str:
        return clip(" ".join(hide(text, self._secrets).split()), _MAX_DETAIL_BYTES)


def _refuse_rules(schema: Schema, mode: Literal["READ", "WRITE"]) -> None:
    """To pass over a rule could mean reading ciphertext, or writing a field in clear."""
    if rules := schema.rule_set:
        for rule in *(rules.domain_rules or ()), *(rules.encoding_rules or ()):
            if rule.mode and mode in rule.mode.value and not rule.disabled:
                raise BadValue(f"it has the rule {rule.name}, and callmesh runs no rules")
