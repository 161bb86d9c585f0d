"""Tells a refusal, which waiting cannot mend, from an outage, and puts it in one line."""

import re

from confluent_kafka import KafkaError

from callmesh.errors import SetupError
from callmesh.settings import Settings

_ACL_ADVICE = "grant what `callmesh topics acls` prints"
_DENIED = {
    KafkaError.TOPIC_AUTHORIZATION_FAILED: "a topic",
    KafkaError.GROUP_AUTHORIZATION_FAILED: "its consumer group",
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED: "its transactional id",
    KafkaError.CLUSTER_AUTHORIZATION_FAILED: "the cluster",
}
_INVALID = (
    KafkaError.POLICY_VIOLATION,
    KafkaError.INVALID_CONFIG,
    KafkaError.INVALID_REQUEST,
    KafkaError.INVALID_PARTITIONS,
    KafkaError.INVALID_REPLICATION_FACTOR,
    KafkaError.INVALID_REPLICA_ASSIGNMENT,
    KafkaError.TOPIC_EXCEPTION,
    KafkaError.UNSUPPORTED_VERSION,
    KafkaError.UNSUPPORTED_FOR_MESSAGE_FORMAT,
    KafkaError.INVALID_SESSION_TIMEOUT,
    KafkaError.INVALID_TRANSACTION_TIMEOUT,
)
# By their text, since a connection that drops during a handshake has the same codes.
_HANDSHAKES = {
    r"certificate verify failed|hostname mismatch": (
        "the broker's certificate is not trusted: check ssl.ca.location, and that the broker's "
        "name is in the certificate"
    ),
    r"alert (certificate required|bad certificate|certificate unknown|unknown ca)": (
        "the broker wants a client certificate that it trusts: check ssl.certificate.location "
        "and ssl.key.location"
    ),
    r"Unsupported SASL mechanism": "the broker does not offer this mechanism: check sasl.mechanism",
    r"SASL authentication error: (?!.*(transport failure|Timed out|Broker handle destroyed))": (
        "the login was refused: check {credentials}"
    ),
}


class Denied(SetupError):
    """An ACL is missing."""


def is_denial(error: KafkaError) -> bool:
    return error.code() in _DENIED


def is_invalid(error: KafkaError) -> bool:
    return error.code() in _INVALID


def denied(action: str) -> SetupError:
    return Denied(f"Kafka's ACLs do not let this login {action}: {_ACL_ADVICE}")


def refusal_of(error: KafkaError, action: str | None = None) -> SetupError | None:
    """`action` is what was tried, such as "read topic x"."""
    if is_denial(error):
        return denied(action or f"use {_DENIED[error.code()]} ({error.str()})")
    if is_invalid(error):
        what = f"to {action}" if action else "a request"
        return SetupError(f"Kafka refused {what} ({error.name()}): {error.str()}")
    return None


def handshake_refusal(error: KafkaError, settings: Settings) -> SetupError | None:
    by_token = settings.oauth or "OAUTHBEARER" in settings.properties.values()
    credentials = (
        "that the token is meant for this cluster, and that its owner may connect"
        if by_token
        else "sasl.username and sasl.password"
    )
    for pattern, advice in _HANDSHAKES.items():
        if re.search(pattern, error.str(), re.IGNORECASE):
            advice = advice.format(credentials=credentials)
            return SetupError(f"cannot log in to Kafka at {settings.brokers}: {advice}")
    return None
