from functools import partial

import pytest

from console.browser import chromium
from console.mesh import Mesh, Windows
from on_kafka.rig import Rig


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def _mesh(brokers, tmp_path_factory):
    with Rig(brokers, tmp_path_factory.mktemp("console")) as rig:
        yield Mesh(rig)


@pytest.fixture
def mesh(_mesh):
    """A module's tests share it, and any of them may stop its worker."""
    _mesh.start_worker()
    return _mesh


@pytest.fixture
def windows(browser):
    """The test fails if a page meets any error of its own."""
    windows = Windows(browser)
    yield windows
    windows.close()
    assert windows.errors == []


@pytest.fixture
def visit(windows, mesh):
    return partial(windows.open, mesh.api)
