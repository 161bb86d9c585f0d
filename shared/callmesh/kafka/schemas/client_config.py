"""The configuration of confluent-kafka's registry client, from settings that are all text."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from callmesh.errors import SetupError

URL_SETTING = "CALLMESH_SCHEMA_REGISTRY_URL"

# The client need not retry: its callers do, for as long as it takes, and say so in the log.
_DEFAULTS = {"timeout": 10.0, "max.retries": 0}
_NUMBERS = "timeout", "max.retries", "retries.wait.ms", "retries.max.wait.ms"
_FILES = "ssl.ca.location", "ssl.certificate.location", "ssl.key.location"


def client_config(properties: Mapping[str, str]) -> dict[str, Any]:
    """Its `url` has no login in it, which errors and httpx's log would show."""
    config: dict[str, Any] = _DEFAULTS | dict(properties)
    if "url" not in config:
        raise SetupError(f"a topic with a format needs a Schema Registry: set {URL_SETTING}")
    urls = list(map(_parsed, config["url"].split(",")))
    if username := urls[0].username:
        login = f"{unquote(username)}:{unquote(urls[0].password or '')}"
        config.setdefault("basic.auth.user.info", login)
    bare = (url._replace(netloc=url.netloc.rpartition("@")[2]) for url in urls)
    config["url"] = ",".join(url.geturl() for url in bare)
    for name in config.keys() & _NUMBERS:
        try:
            config[name] = float(config[name])
        except ValueError:
            raise SetupError(f"the Schema Registry's {name} must be a number") from None
    if not config["timeout"] > 0:
        raise SetupError("the Schema Registry's timeout must be more than 0")
    for name in config.keys() & _FILES:
        if not Path(config[name]).exists():
            raise SetupError(f"the Schema Registry's {name} names no file: {config[name]}")
    config.pop("basic.auth.credentials.source", None)  # files for Java clients have it
    if "bearer.auth.token" in config:
        config["bearer.auth.token"] = _token(config["bearer.auth.token"])
        config.setdefault("bearer.auth.credentials.source", "STATIC_TOKEN")
    if "bearer.auth.credentials.source" in config:
        # The client demands it, though only Confluent Cloud has such a thing.
        config.setdefault("bearer.auth.logical.cluster", "")
    return config


def _token(text: str) -> str:
    """One that no header can hold would fail each request, and look like an outage."""
    token = text.strip()  # one from a file often ends in a newline
    if not (token.isascii() and token.isprintable()):
        raise SetupError("the Schema Registry's bearer.auth.token must be one line of ASCII")
    return token


def _parsed(text: str) -> SplitResult:
    try:
        url = urlsplit(text.strip())
        # An @ past the host means that a password has a character which should be escaped.
        has_stray_login = "@" in url.path + url.query + url.fragment
        if (
            url.scheme in ("http", "https")
            and url.hostname
            and url.port != 0
            and not has_stray_login
        ):
            return url
    except ValueError:
        pass
    # The address is not shown: it may hold a password.
    raise SetupError(f"{URL_SETTING} must be such as https://registry.example.com:8081")
