import pytest

from own_agents.model_server import ModelServer


@pytest.fixture(scope="session")
def _server():
    with ModelServer() as server:
        yield server


@pytest.fixture
def model(_server):
    _server.reset()
    yield _server
    _server.release_all()
