from contextlib import suppress

import httpx
import pytest

from callmesh.local.processes import Child, free_port
from on_kafka.rig import TESTS, until
from schema_registry.peer import Peer
from schema_registry.scripted import ScriptedRegistry


@pytest.fixture(scope="session")
def apicurio(tmp_path_factory):
    """The URL of a real registry."""
    jars = list((TESTS.parent / ".tools" / "apicurio").glob("*-runner.jar"))
    assert jars, "run `make .tools/apicurio/.installed`"
    port, log = free_port(), tmp_path_factory.mktemp("apicurio") / "log"
    options = "-XX:TieredStopAtLevel=1", "-Dquarkus.http.host=127.0.0.1"
    command = ["java", *options, f"-Dquarkus.http.port={port}", "-jar", jars[0]]
    server, url = (
        Child(command, name="apicurio", log=log),
        f"http://127.0.0.1:{port}/apis/ccompat/v7",
    )

    def answers():
        assert server.poll() is None, server.log_tail()
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/subjects").is_success

    try:
        until(answers, "Apicurio")
        yield url
    finally:
        server.kill()


@pytest.fixture
def scripted():
    with ScriptedRegistry() as registry:
        yield registry


@pytest.fixture(params=["scripted", pytest.param("apicurio", marks=pytest.mark.full)])
def peer(request):
    """Once with each registry."""
    registry = request.getfixturevalue(request.param)
    return Peer(getattr(registry, "url", registry))
