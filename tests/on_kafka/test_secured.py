"""TLS, SCRAM and mutual TLS on the real broker, with no ACL but those that we print."""

import json

import httpx
import pytest

from callmesh import Client
from callmesh.local.processes import free_port
from callmesh_triage.running.services import SERVICES
from on_kafka import services
from on_kafka.rig import until
from on_kafka.secured import PASSWORD, grant, is_in_force

OURS = "on_kafka.services:supervisor", "on_kafka.services:agents"


def secure(rig, targets, leaving_out=lambda row: False):
    rows = [row for row in rig.json("topics", "acls", *targets) if not leaving_out(row)]
    acls = grant(rig.admin, rows)
    until(lambda: all(is_in_force(rig.admin, acl) for acl in acls))
    rig.env["CALLMESH_CREATE_TOPICS"] = "false"


@pytest.fixture
def login(rig, locks):
    return lambda name: locks.by_password(f"{rig.namespace}-{name}")


def test_triage_runs_over_scram_and_tls_with_only_the_printed_acls(rig, login, tmp_path):
    targets = {name: f"callmesh_triage.{name}.service:service" for name in SERVICES}
    secure(rig, targets.values())
    rig.cli("topics", "provision", *targets.values(), env=login("provisioner"))
    helpdesk, console = free_port(), free_port()
    rig.env["CALLMESH_TRIAGE_HELPDESK_URL"] = f"http://127.0.0.1:{helpdesk}"
    flags = f"--port={helpdesk}", f"--database={tmp_path / 'helpdesk'}"
    rig.spawn(*flags, module="callmesh_triage.helpdesk")
    workers = [rig.spawn("worker", target, env=login(name)) for name, target in targets.items()]
    gateway = rig.spawn("gateway", f"--port={console}", env=login("operator"))
    for worker in workers:
        rig.wait_for_log(worker, "serving partitions", patience=250)
    rig.wait_for_log(gateway, "The console is at")

    def operator(*arguments, **options):
        return json.loads(rig.cli(*arguments, "-ojson", env=login("operator"), **options).stdout)

    tickets = "id,body\nT-1,I forgot my passcode\nT-2,What is a good recipe for pancakes?\n"
    rig.cli("triage", "submit", "-", stdin=tickets, env=login("client"))
    results = operator("triage", "submit", "-", stdin=tickets)
    assert [result["output"]["decision"] for result in results] == ["answered", "escalated"]

    (question,) = until(lambda: operator("inbox", "list"))
    url = f"http://127.0.0.1:{console}/api/runs/{results[0]['run_id']}"
    until(lambda: "passcode_forgotten" in httpx.get(url, trust_env=False).text)
    rig.cli("inbox", "answer", question["id"], '{"action": "reject"}', env=login("operator"))
    rig.produce("tickets", b"not a ticket")
    until(lambda: operator("dlq", "list"))
    rig.cli("dlq", "discard", "--all", "--yes", env=login("operator"))
    findings = operator("doctor", *targets.values())
    assert "over SASL_SSL" in findings[0]["detail"]
    assert [f["check"] for f in findings if f["status"] != "ok"] == ["topics"]  # one replica
    for child in (*workers, gateway):
        assert child.poll() is None
        assert " ERROR " not in child.log_tail(999)


async def test_calls_work_over_mutual_tls(rig, locks, monkeypatch):
    secure(rig, OURS)
    rig.cli("topics", "provision", *OURS, env=locks.by_certificate(f"{rig.namespace}-provisioner"))
    for name in "supervisor", "agents":
        rig.start(name, env=locks.by_certificate(f"{rig.namespace}-{name}"))
    for name, value in (rig.env | locks.by_certificate(f"{rig.namespace}-client")).items():
        monkeypatch.setenv(name, value)
    async with Client() as client:
        assert await client.call(services.nested, "hello") == "HELLO"


def test_an_operator_sees_the_plans_without_the_right_to_have_them_checked(rig, login):
    secure(rig, OURS)
    result = rig.cli("topics", "provision", *OURS, "--dry-run", "-ojson", env=login("operator"))
    assert "Kafka has not checked these plans" in result.stderr
    rows = json.loads(result.stdout)
    assert {(row["state"], row["replicas"]) for row in rows} == {("missing", None)}
    assert rows[0]["config"]["cleanup.policy"] == "compact"


def test_a_refused_login_gives_one_line_that_names_the_cause(rig, locks, login):
    secure(rig, OURS)
    untrusting = login("agents") | {"CALLMESH_KAFKA_SSL_CA_LOCATION": str(locks.stranger())}
    for env, cause in (
        (locks.by_password(f"{rig.namespace}-agents", "not-the-password"), "sasl.password"),
        (untrusting, "ssl.ca.location"),
        (locks.by_certificate(None), "ssl.certificate.location"),
    ):
        (line,) = rig.cli("agents", "list", env=env, code=2).stderr.splitlines()
        assert cause in line
        assert cause in rig.cli("doctor", env=env, code=1).stdout
        worker = rig.worker("agents", env=env)
        assert worker.wait() == 2
        (line,) = worker.log_tail().splitlines()
        assert cause in line
        assert "not-the-password" not in line


@pytest.mark.parametrize(
    ("resource", "name", "named"),
    [
        ("topic", ".dlq", ".dlq"),
        ("topic", ".agents.state", ".agents.state"),
        ("group", ".agents", "group"),
        ("transactional-id", ".agents.", "transactional id"),
    ],
)
def test_a_worker_that_lacks_an_acl_stops_with_one_line(rig, login, resource, name, named):
    secure(
        rig, OURS, lambda row: (row["resource"], row["name"]) == (resource, rig.namespace + name)
    )
    rig.cli("topics", "provision", *OURS, env=login("provisioner"))
    worker = rig.worker("agents", env=login("agents"))
    until(lambda: worker.poll() is not None)
    (line,) = [line for line in worker.log_tail().splitlines() if " INFO " not in line]
    assert worker.poll() == 2
    assert named in line
    assert "callmesh topics acls" in line


def test_with_the_acls_of_format_1_a_worker_stays_in_it_and_says_why(rig, login):
    def is_new(row):
        return row["name"].endswith(".history") and not row["principal"].endswith("provisioner")

    secure(rig, OURS, is_new)
    rig.cli("topics", "provision", *OURS, env=login("provisioner"))
    workers = [rig.start(name, env=login(name)) for name in ("supervisor", "agents")]
    rig.submit("T-1", "hello")
    assert rig.results(1)["T-1"]["output"] == ["HELLO"]
    assert rig.json("runs", "list", env=login("operator"))[0]["status"] == "completed"
    for worker in workers:
        (warning,) = [line for line in worker.log_tail().splitlines() if " WARNING " in line]
        assert "staying in format 1" in warning
        assert "callmesh topics acls" in warning
    assert not rig.read("supervisor.history")


def test_a_password_reaches_no_log_event_or_dead_letter(rig, login):
    secure(rig, OURS)
    rig.cli("topics", "provision", *OURS, env=login("provisioner"))
    workers = [rig.start(name, env=login(name)) for name in ("supervisor", "agents")]
    rig.submit("T-1", "leak")
    assert "cannot log in with " in rig.results(1)["T-1"]["error"]["message"]
    rig.wait_for("dlq", 1)
    topics = "events", "dlq", "results", "agents.state", "supervisor.state", "supervisor.replies"
    topics += "agents.history", "supervisor.history"
    seen = [repr((m.value(), m.headers())) for topic in topics for m in rig.read(topic)]
    seen += [worker.log_tail(999) for worker in workers]
    assert "logging in with" in seen[-1]
    assert not [text for text in seen if PASSWORD in text]
