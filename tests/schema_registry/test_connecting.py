"""Settings, logins, and telling an outage from a mistake."""

import base64
import socket
import ssl

import pytest
import trustme

from callmesh import SetupError, Topic
from callmesh.kafka.schemas.formats import Formats
from callmesh.kafka.schemas.outage import RegistryDown
from callmesh.kafka.schemas.registry import SchemaRegistry
from callmesh.protocol.records import Record
from callmesh.settings import Settings
from schema_registry.peer import Input, Peer, avro_record, open_formats, service_with
from schema_registry.scripted import ScriptedRegistry

PASSWORD = "sesame/sesame"
BASIC = f"Basic {base64.b64encode(f'worker:{PASSWORD}'.encode()).decode()}"
READER = service_with(input=Topic("orders", format="avro"))


def check(url, **properties):
    SchemaRegistry(Settings(schema_registry={"url": url, **properties})).check()


def test_settings_come_from_variables_and_a_file_and_reach_a_child(monkeypatch, tmp_path):
    file = tmp_path / "client.properties"
    file.write_text("schema.registry.url=http://old\nschema.registry.timeout=3\nclient.id=a\n")
    monkeypatch.setenv("CALLMESH_SCHEMA_REGISTRY_URL", "http://worker:in%2Fthe-url@registry")
    monkeypatch.setenv("CALLMESH_SCHEMA_REGISTRY_BASIC_AUTH_USER_INFO", f"worker:{PASSWORD}")
    monkeypatch.setenv("CALLMESH_SCHEMA_REGISTRY_PROXY", "")
    settings = Settings.load(config_file=file)
    assert settings.properties == {"client.id": "a"}
    assert settings.schema_registry == {
        "url": "http://worker:in%2Fthe-url@registry",
        "timeout": "3",
        "basic.auth.user.info": f"worker:{PASSWORD}",
    }
    assert {PASSWORD, "in/the-url", "in%2Fthe-url"} <= settings.secrets()
    assert "worker" not in repr(settings)
    for name, value in settings.as_environment().items():
        monkeypatch.setenv(name, value)
    assert Settings.load().schema_registry == settings.schema_registry


def test_a_missing_url_is_named():
    with pytest.raises(SetupError, match=r"set CALLMESH_SCHEMA_REGISTRY_URL$"):
        Formats(READER, Settings(), [])


def oauth(url, secret):
    names = "credentials.source", "issuer.endpoint.url", "client.id", "client.secret", "scope"
    values = "OAUTHBEARER", f"{url}/token", "worker", secret, "registry"
    return {f"bearer.auth.{name}": value for name, value in zip(names, values, strict=True)}


@pytest.mark.parametrize("way", ["basic", "in the URL", "token", "OAuth"])
def test_a_login_is_sent_and_a_refused_one_stops_the_start(scripted, way):
    def start(secret):
        properties = {
            "basic": {"basic.auth.user.info": f"worker:{secret}"},
            "token": {"bearer.auth.token": secret},
            "OAuth": oauth(scripted.url, secret.replace("/", "-")),
        }.get(way, {})
        login = f"worker:{secret.replace('/', '%2F')}@" if way == "in the URL" else ""
        return open_formats(scripted.url.replace("//", f"//{login}"), READER, **properties)

    wanted = {"token": f"Bearer {PASSWORD}", "OAuth": "Bearer issued-token"}
    scripted.login = wanted.get(way, BASIC)
    assert list(start(PASSWORD).decoders) == ["orders"]
    assert scripted.requests[-1] == "GET /schemas/types"
    with pytest.raises(SetupError, match="refused this login") as refusal:
        start("pin")
    assert "pin" not in str(refusal.value)


def test_a_token_may_end_in_a_newline(scripted):
    scripted.login = f"Bearer {PASSWORD}"
    check(scripted.url, **{"bearer.auth.token": f"{PASSWORD}\n"})
    assert scripted.requests == ["GET /schemas/types"]


def test_tls_with_a_private_authority_and_a_client_certificate(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("worker").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own")
    files = {"ssl.ca.location": "ca", "ssl.certificate.location": "own"}
    with ScriptedRegistry(context) as registry:
        check(registry.url, **{name: str(tmp_path / file) for name, file in files.items()})
        assert registry.requests == ["GET /schemas/types"]
        with pytest.raises(SetupError, match=r"TLS with .*certificate verify failed"):
            check(registry.url)


@pytest.mark.parametrize(
    ("properties", "why"),
    [
        ({"url": "worker:pin@{address}"}, "must be such as https://"),
        ({"url": "http://{address}/pin@{address}"}, "must be such as https://"),
        ({"url": "http://{address}x"}, "must be such as https://"),
        ({"timeout": "soon"}, "timeout must be a number"),
        ({"timeout": "0"}, "timeout must be more than 0"),
        ({"bearer.auth.token": "pin\npin"}, "token must be one line of ASCII"),
        ({"basic.auth.user.info": "pin"}, "must be in the form of"),
        ({"ssl.ca.location": "/no/such/file"}, "ssl.ca.location names no file"),
        ({"colour": "red"}, "Unrecognized properties: colour"),
    ],
)
def test_a_wrong_setting_is_named(scripted, properties, why):
    address = scripted.url.removeprefix("http://")
    properties = {name: value.format(address=address) for name, value in properties.items()}
    with pytest.raises(SetupError, match=why) as error:
        check(**{"url": scripted.url} | properties)
    assert "pin" not in str(error.value)


def test_a_url_with_the_wrong_path_stops_the_start(peer):
    with pytest.raises(SetupError, match="is no Schema Registry"):
        open_formats(f"{peer.url}/wrong", READER)


@pytest.mark.parametrize("fault", [408, 429, 500, 502, 503, "hang up", "silence", 401, 403, 404])
def test_a_fault_of_the_registry_is_never_the_records(scripted, fault):
    peer = Peer(scripted.url)
    record = peer.avro(avro_record("Order", id="string"), {"id": "a"})
    reader = Input(peer, "avro", dict, timeout="1" if fault == "silence" else "60")
    scripted.fault = fault
    with pytest.raises(SetupError if fault in (401, 403, 404) else RegistryDown):
        reader.decode(record)
    scripted.fault = None
    assert reader.value(record) == {"id": "a"}


def test_a_reader_starts_while_connections_are_refused():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        formats = open_formats(f"http://127.0.0.1:{deaf.getsockname()[1]}", READER)
        with pytest.raises(RegistryDown, match="does not answer"):
            formats.decoders["orders"](Record("orders", 0, None, b"\0\0\0\0\1\0"))
