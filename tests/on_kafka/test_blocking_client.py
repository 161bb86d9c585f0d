"""The blocking client, in threads, scripts, forks and gunicorn."""

import gc
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from opentelemetry.sdk.trace import TracerProvider

from callmesh import AnswerRefused, BlockingClient, BrokerUnreachable, CallFailed, SetupError
from callmesh.local.processes import free_port
from on_kafka.private_rig import Private
from on_kafka.rig import PATIENCE, until
from on_kafka.s3 import S3
from on_kafka.services import Ticket, act, handle


def client_of(rig):
    return BlockingClient(brokers=rig.brokers, namespace=rig.namespace)


def ticket(*steps):
    return Ticket(id=uuid.uuid4().hex, steps=steps)  # runs with one id would take turns


@pytest.fixture(scope="module")
def client(shared):
    with client_of(shared) as client:
        yield client


def test_it_calls_follows_steers_and_answers(shared, client):
    with pytest.raises(CallFailed, match="api is broken"):
        client.call(act, "fail api")
    run = client.start(handle, ticket("ask Which colour?", "receive name"))
    (question,) = until(lambda: client.questions("desk"))
    with pytest.raises(TimeoutError):
        run.result(timeout=0.01)
    run.pause()
    client.answer(question, "blue", by="me")
    with pytest.raises(AnswerRefused):
        client.answer(question, "red", by="me")
    shared.wait_for_status(run.id, "paused")
    run.resume()
    run.signal("name", "world")
    assert client.handle(run.id, handle).result() == ["blue", "world"]

    run = client.start(handle, ticket("wait for-ever"))
    for event in run.events():
        if event.kind == "progress":
            run.cancel("enough")
    assert (event.call_id, event.kind) == (run.id, "ended")
    with pytest.raises(CallFailed, match="enough"):
        run.result()


def test_threads_share_one_connection_that_closes_when_the_client_is_dropped(shared):
    before, client = set(threading.enumerate()), client_of(shared)
    texts = [f"text {number}" for number in range(200)]
    with ThreadPoolExecutor(50) as threads:
        outputs = list(threads.map(client.call, [act] * len(texts), texts))
    assert outputs == [text.upper() for text in texts]
    assert [each.name for each in set(threading.enumerate()) - before].count("follower") == 1
    next(client.start(handle, ticket("receive never")).events())
    del client
    gc.collect()
    until(lambda: set(threading.enumerate()) <= before, "its threads to end")


async def test_it_works_inside_a_running_loop_and_continues_the_trace(shared, client):
    with TracerProvider().get_tracer("test").start_as_current_span("view") as span:
        assert client.call(act, "traced", id="traced") == "TRACED"
    (request,) = (each for each in shared.read("agents.requests") if each.key() == b"traced")
    assert b"%032x" % span.context.trace_id in dict(request.headers())["traceparent"]


def test_closing_wakes_those_who_wait_and_a_later_use_connects_again(shared):
    with ThreadPoolExecutor() as threads, client_of(shared) as client:
        run = client.start(handle, ticket("receive name"))
        events = run.events()
        next(events)
        waits = [
            threads.submit(list, events),
            threads.submit(client.call, act, "wait until-closed"),
        ]
        until(lambda: shared.effects("wait until-closed"))
    for wait in waits:
        with pytest.raises(RuntimeError, match="the client was closed"):
            wait.result()
    with client:
        run.signal("name", "again")
        assert run.result() == ["again"]


def test_a_failed_connection_is_tried_again(shared, tmp_path, monkeypatch):
    monkeypatch.setenv("CALLMESH_KEYS", str(tmp_path / "ring.json"))
    client = BlockingClient(brokers=shared.brokers, namespace=f"{shared.namespace}-keyed")
    with pytest.raises(SetupError, match=r"ring\.json"):
        client.questions()
    shared.cli("keys", "new", str(tmp_path / "ring.json"))
    with client:
        assert client.questions() == []


def test_a_connection_that_has_failed_for_good_is_replaced(shared):
    async def fail_as_a_consumer_does(inner):
        inner._break(BrokerUnreachable("the Kafka consumer failed"))

    with client_of(shared) as client:
        client._run(fail_as_a_consumer_does)
        assert client.call(act, "again") == "AGAIN"


def run_script(rig, name):
    script = rig.spawn(name, module="on_kafka.blocking_scripts")
    assert (script.wait(PATIENCE), script.log_tail(100)) == (0, "")


@pytest.mark.parametrize(
    "name",
    ["forks_with_a_handle", "forks_with_garbage", "forks_while_threads_call", "is_interrupted"],
)
def test_a_program_that(shared, name):
    run_script(shared, name)


def test_a_program_that_never_closes_it_exits_and_loses_nothing(shared, client):
    run_script(shared, "never_closes")
    until(lambda: shared.effects("from a late thread") and shared.effects("at exit"))
    client.handle("left-open").signal("name", "later")
    assert client.handle("left-open").result() == ["later"]


def test_a_fork_with_encryption_and_a_folder_of_blobs(rig):
    Private(rig)
    rig.start("agents")
    run_script(rig, "forks_with_a_blob_store")


@pytest.mark.full
def test_a_fork_with_encryption_and_s3(rig):
    with S3(rig.folder / "s3") as server:
        Private(rig)
        rig.env |= server.env
        rig.start("agents")
        run_script(rig, "forks_with_a_blob_store")


@contextmanager
def gunicorn(rig, *flags, env=None):
    address = f"127.0.0.1:{free_port()}"
    flags = "--preload", f"--bind={address}", "--no-control-socket", *flags
    server = rig.spawn(*flags, "on_kafka.flask_app:app", module="gunicorn", env=env)
    rig.wait_for_log(server, "Booting worker")
    yield lambda text: httpx.get(f"http://{address}/{text}", timeout=60, trust_env=False).json()
    server.terminate()
    assert server.wait(PATIENCE) == 0
    # It would have had to kill a worker that hung at its exit.
    assert not [word for word in ("SIGKILL", "ERROR", "Traceback") if word in server.log_tail(100)]


@pytest.mark.parametrize("called", ["", "yes"], ids=["unused before the fork", "used before it"])
def test_a_flask_app_under_gunicorn_with_preload_calls_a_workflow(shared, called):
    workers = set()

    def both_have_served():
        answers = list(threads.map(get, "abcd"))
        assert [answer["output"] for answer in answers] == [["A"], ["B"], ["C"], ["D"]]
        workers.update(answer["pid"] for answer in answers)
        return len(workers) == 2

    with (
        gunicorn(shared, "--workers=2", env={"TEST_CALL_AT_IMPORT": called}) as get,
        ThreadPoolExecutor() as threads,
    ):
        until(both_have_served)


def test_under_gevent_it_says_what_to_do(shared):
    pytest.importorskip("gevent")
    with gunicorn(shared, "--worker-class=gevent") as get:
        assert "run gunicorn with --threads" in get("a")["error"]
