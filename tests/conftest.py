import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from callmesh.local.broker import LocalBroker
from on_kafka.rig import Rig
from on_kafka.secured import Locks

BROKER_FOLDER = pytest.StashKey[Path]()


@contextmanager
def running_broker():
    """Gives the folder in which any process can find its ports and certificates."""
    with tempfile.TemporaryDirectory() as folder:
        locks = Locks.make(Path(folder))
        properties = locks.broker_properties() | {"log.cleaner.backoff.ms": "200"}
        with LocalBroker(locks.port, properties=properties):
            yield locks.folder


@pytest.fixture(scope="session", autouse=True)
def _stores_go_with_the_tests():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("CALLMESH_STATE_DIR", folder)
        yield


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """With `-n`, the controlling process runs the one broker for all of its workers."""
    config = node.config
    if BROKER_FOLDER not in config.stash:
        stack = ExitStack()
        config.add_cleanup(stack.close)
        config.stash[BROKER_FOLDER] = stack.enter_context(running_broker())
    node.workerinput["broker_folder"] = str(config.stash[BROKER_FOLDER])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share workers stay together. The slow ones go first, so that no core ends idle."""
    items.sort(key=lambda item: "locks" not in item.fixturenames)
    for item in items:
        group = "gateway" if "desk" in item.fixturenames else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Some tests log half a surrogate pair, which xdist cannot send."""
    report = yield
    report.sections = [(name, t.encode(errors="replace").decode()) for name, t in report.sections]
    return report


@pytest.fixture(scope="session")
def locks(pytestconfig):
    if given := getattr(pytestconfig, "workerinput", None):
        yield Locks(Path(given["broker_folder"]))
    else:
        with running_broker() as folder:
            yield Locks(folder)


@pytest.fixture(scope="session")
def brokers(locks):
    """The shared broker's plain address."""
    return locks.plain


@pytest.fixture
def rig(brokers, tmp_path):
    """An empty namespace."""
    with Rig(brokers, tmp_path) as rig:
        yield rig


@pytest.fixture(scope="module")
def shared(brokers, tmp_path_factory):
    """A namespace with a worker of each test service, for tests that harm neither."""
    with Rig(brokers, tmp_path_factory.mktemp("shared")) as rig:
        rig.env["CALLMESH_REPLY_TOPICS"] = "outside.*"
        rig.start("supervisor", "agents")
        yield rig
