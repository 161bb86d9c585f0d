"""Calls on a timetable, and calls that are put off."""

import asyncio
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, SecretStr, field_validator

from callmesh import CallFailed, Capability, Service
from callmesh.core.outside import new_command
from callmesh.protocol.schedule import new_schedule
from callmesh.testing import Mesh
from kit.parts import echo, flow, serving, slow

HOUR, DAY = 3600, 86_400


def scheduled(seconds=0, **timetable):
    """A workflow that takes that long, and its schedule."""

    async def workflow(ctx, text):
        await asyncio.sleep(seconds)

    service = serving(workflow)
    if timetable:
        service.schedule("job", flow, "x", **timetable)
    return service


def started(mesh):
    return [event for event in mesh.events if event.kind == "started" and not event.parent]


def ticks(mesh):
    """In seconds from the start of the kit's clock."""
    times = (datetime.fromisoformat(event.call_id.removeprefix("job@")) for event in started(mesh))
    return sorted((time - datetime(2026, 1, 1, tzinfo=UTC)).total_seconds() for time in times)


async def outage(mesh, service, seconds):
    mesh._crash(service.name)
    await mesh.advance(seconds)
    await mesh.restart(service)
    await mesh.advance()


@pytest.mark.parametrize("mode", [{}, {"always_crash": True}])
async def test_each_tick_starts_one_call(mode):
    async with Mesh(scheduled(25, every=10), **mode) as mesh:
        await mesh.advance(45)

        assert ticks(mesh) == [10, 20, 30, 40]
        assert started(mesh)[0].call_id == "job@2026-01-01T00:00:10Z"


async def test_an_interval_does_not_drift():
    async with Mesh(scheduled(every=0.1)) as mesh:
        await mesh.advance(30.05)

        assert ticks(mesh) == [tenths / 10 for tenths in range(1, 301)]


async def test_an_agent_can_be_scheduled_and_stood_in_for():
    service = Service("tools")
    service.agent(echo)(lambda ctx, text: 1 / 0)
    service.schedule("job", echo, "hello", every=60, overlap="skip")
    async with Mesh(service) as mesh:
        mesh.replace(echo, slow(1))
        await mesh.advance(200)

        assert mesh.requests(echo) == ["hello"] * 3
        assert not mesh.dead_letters


@pytest.mark.parametrize(
    ("cron", "spring", "autumn"),
    [
        ("30 2 * * *", ["03:00 CEST"], ["02:30 CEST"]),
        ("30 1 * * *", ["01:30 CET"], ["01:30 CEST"]),
        ("0 9 * * *", ["09:00 CEST"], ["09:00 CET"]),
        ("*/30 2 * * *", [], ["02:00 CEST", "02:30 CEST", "02:00 CET", "02:30 CET"]),
    ],
)
async def test_cron_crosses_both_changes_of_daylight_saving_time(cron, spring, autumn):
    paris = ZoneInfo("Europe/Paris")
    async with Mesh(scheduled(cron=cron, timezone="Europe/Paris")) as mesh:
        await mesh.advance(300 * DAY)

    days = {}
    for event in started(mesh):
        at = datetime.fromtimestamp(event.at, paris)
        days.setdefault(f"{at:%m-%d}", []).append(f"{at:%H:%M %Z}")
    assert (days.pop("03-29", []), days.pop("10-25")) == (spring, autumn)
    assert {len(times) for times in days.values()} == {2 if cron[0] == "*" else 1}
    assert len(days) == 298


def test_a_time_that_the_clock_repeats_is_not_found_again_within_the_repeat():
    timetable = new_schedule(
        "a", capability="b", every=None, cron="30 2 * * *", timezone="Europe/Paris"
    ).timetable
    second_ten_past_two = datetime(2026, 10, 25, 1, 10, tzinfo=UTC).timestamp()

    assert timetable.first_after(second_ten_past_two) == second_ten_past_two + DAY + 20 * 60


@pytest.mark.parametrize(
    ("overlap", "expected", "began"),
    [
        ("allow", [10, 20, 30, 40, 50, 60, 70], [10, 20, 30, 40, 50, 60, 70]),
        ("skip", [10, 40, 70], [10, 40, 70]),
        ("wait", [10, 20, 30], [10, 35, 60]),
    ],
)
async def test_the_rules_for_overlap(overlap, expected, began):
    service = scheduled(25, every=10, overlap=overlap)
    async with Mesh(service) as mesh:
        start = mesh.now().timestamp()
        await mesh.advance(15)
        await outage(mesh, service, 0)
        await mesh.advance(60)

        assert ticks(mesh) == expected
        assert [round(event.at - start) for event in started(mesh)] == began


@pytest.mark.parametrize("timetable", [{"every": HOUR}, {"cron": "0 * * * *"}])
@pytest.mark.parametrize(
    ("missed", "minutes", "hours"),
    [
        ("once", 200, [3, 4]),
        ("once", 182, [3, 4]),
        ("all", 200, [1, 2, 3, 4]),
        ("skip", 200, [4]),
        ("skip", 182, [3, 4]),
    ],
)
async def test_the_rules_for_ticks_missed_in_an_outage(timetable, missed, minutes, hours):
    service = scheduled(missed=missed, **timetable)
    async with Mesh(service) as mesh:
        await mesh.advance()
        await outage(mesh, service, minutes * 60)
        await mesh.advance(HOUR)

        assert ticks(mesh) == [hour * HOUR for hour in hours]


async def test_a_short_outage_misses_nothing():
    service = scheduled(every=10, missed="skip")
    async with Mesh(service) as mesh:
        await mesh.advance()
        await outage(mesh, service, 295)

        assert ticks(mesh) == [*range(10, 300, 10)]


async def test_a_schedule_can_be_paused_resumed_and_run_at_once():
    service = scheduled(every=10)
    async with Mesh(service) as mesh:
        job, start = await mesh.schedule("job"), mesh.now()
        await job.pause()
        await outage(mesh, service, 35)
        assert (job.next_at, started(mesh)) == (None, [])

        await job.resume()
        assert job.next_at == start + timedelta(seconds=40)
        await mesh.advance(10)
        assert ticks(mesh) == [40]

        await job.run()
        await mesh.advance()
        assert started(mesh)[-1].call_id.startswith("job@now-")
        with pytest.raises(LookupError):
            await mesh.schedule("jog")


async def test_a_schedule_follows_its_code_through_a_rolling_deploy():
    async with Mesh(scheduled(every=10)) as mesh:
        await mesh.advance(15)
        await outage(mesh, scheduled(), 0)
        await mesh.advance(20)
        assert ticks(mesh) == [10]

        await outage(mesh, scheduled(every=10), 0)
        assert ticks(mesh) == [10, 20, 30]

        await outage(mesh, scheduled(every=100), 0)
        await mesh.advance(100)
        assert ticks(mesh) == [10, 20, 30, 135]

        await outage(mesh, scheduled(), 0)
        await mesh.advance(2 * HOUR)
        assert not [
            key for *_, rows in mesh._tables() for key in rows if key.startswith("schedule")
        ]


async def command(mesh, action, name="job", value="x", partition=0):
    schedule = new_schedule(
        name, capability="flow", input=value, every=10, cron=None, timezone="UTC"
    )
    reply = await mesh._command("supervisor", partition, new_command(schedule, action))
    return reply.failure and reply.failure.message


@pytest.mark.parametrize("partition", [0, 1])
async def test_an_operator_adds_and_removes_a_schedule(partition):
    service = scheduled()
    async with Mesh(service) as mesh:
        assert await command(mesh, "add", partition=partition) is None
        await outage(mesh, service, 15)
        assert await command(mesh, "add", partition=partition) is None
        await mesh.advance(10)
        assert await command(mesh, "remove", partition=partition) is None
        await mesh.advance(100)

        assert ticks(mesh) == [10, 20]


async def test_a_command_that_cannot_be_carried_out_says_why(monkeypatch):
    monkeypatch.setattr("callmesh.core.serving.schedules.MAX_SCHEDULES", 0)
    async with Mesh(scheduled(every=10)) as mesh:
        assert "declared in code" in await command(mesh, "remove")
        assert "declared in code" in await command(mesh, "add")
        assert await command(mesh, "pause", "other") == "there is no schedule other"
        assert "the limit" in await command(mesh, "add", "other")
        monkeypatch.undo()
        assert "the input of flow" in await command(mesh, "add", "other", 7)


async def test_a_schedule_whose_time_zone_this_machine_lacks_is_paused(monkeypatch):
    async with Mesh(scheduled(cron="* * * * *", timezone="Asia/Tokyo")) as mesh:
        job = await mesh.schedule("job")
        monkeypatch.setattr("callmesh.protocol.schedule.ZoneInfo", {}.__getitem__)
        await mesh.advance(100)

        assert "no time zone 'Asia/Tokyo'" in await command(mesh, "resume")
        assert job.next_at is None


async def test_a_refusal_hides_the_inputs_secrets():
    class Login(BaseModel):
        token: SecretStr

        @field_validator("token")
        @classmethod
        def refuse(cls, token):
            raise ValueError(f"bad token {token.get_secret_value()}")

    async def workflow(ctx, login):
        return ""

    async with Mesh(serving(workflow, Capability("flow", Login, str))) as mesh:
        refusal = await command(mesh, "add", value={"token": "hunter2hunter2"})
        assert refusal.endswith("bad token [secret]")


@pytest.mark.parametrize("overlap", ["skip", "wait"])
async def test_a_call_at_once_does_not_hide_a_tick_that_is_open(overlap):
    async def workflow(ctx, _):
        await asyncio.sleep(1 if "now" in ctx.run_id else 1000)

    service = serving(workflow)
    service.schedule("job", flow, "x", every=60, overlap=overlap)
    async with Mesh(service) as mesh:
        await mesh.advance(70)
        await (await mesh.schedule("job")).run()
        await mesh.advance(200)

        assert len(started(mesh)) == 2


@pytest.mark.parametrize("seconds", [0, 15], ids=["ended", "open"])
async def test_a_tick_whose_id_someone_has_used_holds_up_no_other(seconds):
    async with Mesh(scheduled(seconds, every=10, overlap="skip")) as mesh:
        await mesh.start(flow, "x", id="job@2026-01-01T00:00:10Z")
        await mesh.advance(25)

        assert ticks(mesh) == [10, 20]


async def test_a_tick_that_cannot_be_sent_holds_up_no_other():
    async with Mesh(scheduled(every=10, overlap="skip")) as mesh:
        mesh._log.missing_topics.add("callmesh.supervisor.requests")
        await mesh.advance(15)
        mesh._log.missing_topics.clear()
        await mesh.advance(10)

        assert ticks(mesh) == [20]
        assert [letter.failure.kind for letter in mesh.dead_letters] == ["undeliverable"]


@pytest.mark.parametrize("not_before", [0, 1.8e12])
async def test_a_request_with_an_impossible_start_is_a_dead_letter(not_before):
    request = {"v": 1, "type": "request", "capability": "flow", "call_id": "a", "input": "x"}
    async with Mesh(scheduled()) as mesh:
        mesh.produce("callmesh.supervisor.requests", request | {"not_before": not_before})
        await mesh.advance()

        assert ["not_before" in letter.failure.message for letter in mesh.dead_letters] == [True]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "^schedule job: a schedule needs either every or cron"),
        ({"every": 1, "cron": "* * * * *"}, "either every or cron"),
        ({"every": 0}, "every must be"),
        ({"every": float("nan")}, "every must be"),
        ({"every": 1, "timezone": "Europe/Paris"}, "time zone is for cron"),
        ({"cron": "* * * *"}, "five fields"),
        ({"cron": "61 * * * *"}, "bad minute"),
        ({"cron": "0 0 30 2 *"}, "bad day-of-month"),
        ({"cron": "* * * * *", "timezone": "Mars/Olympus"}, "no time zone 'Mars/Olympus'"),
        ({"cron": "* * * * *", "timezone": "../etc"}, "no time zone"),
        ({"every": 1, "overlap": "never"}, "overlap"),
        ({"every": 1, "timeout": -1}, "timeout"),
        ({"every": 1, "overlap": "skip", "missed": "all"}, "use 'wait'"),
    ],
)
def test_a_bad_schedule_is_refused_where_it_is_declared(options, words):
    with pytest.raises(ValueError, match=words):
        scheduled().schedule("job", flow, "x", **options)


def test_a_schedule_needs_a_handler_a_name_of_its_own_and_a_fitting_input():
    service = scheduled(every=1)
    for name, capability, value, words in (
        ("job", flow, "x", "already has"),
        ("new", echo, "x", "no handler for echo"),
        ("new", flow, 7, "the input of flow"),
        ("a b", flow, "x", "not a valid schedule name"),
    ):
        with pytest.raises(ValueError, match=words):
            service.schedule(name, capability, value, every=1)


# Calls that are put off.

when = Capability("when", str, float)


def clocks():
    async def workflow(ctx, text):
        return ctx.now().timestamp()

    return serving(workflow, when, key=lambda text: text)


@pytest.mark.parametrize("mode", [{}, {"always_replay": True}])
async def test_a_run_that_is_put_off_begins_on_time_and_holds_up_nobody_on_its_key(mode):
    service = clocks()
    async with Mesh(service, **mode) as mesh:
        now = mesh.now()
        later = await mesh.start(when, "k", at=now + timedelta(days=30), timeout=5)

        assert await mesh.call(when, "k") == now.timestamp()
        assert later.status == "waiting"
        await outage(mesh, service, DAY)
        assert await later.result() == now.timestamp() + 30 * DAY
        assert await mesh.call(when, "k", at=now) == now.timestamp() + 30 * DAY


async def test_a_call_to_an_agent_can_be_put_off_and_cancelled():
    async with Mesh() as mesh:
        mesh.replace(echo, lambda ctx, text: f"{mesh.now():%H:%M}")
        kept, dropped = [await mesh.start(echo, "x", delay=HOUR, timeout=5) for _ in range(2)]
        await mesh.advance(60)
        await dropped.cancel()

        assert await kept.result() == "01:00"
        assert dropped.status == "cancelled"


async def test_a_run_that_is_cancelled_before_its_time_never_begins():
    async with Mesh(clocks()) as mesh:
        later = await mesh.start(when, "k", delay=HOUR)
        await mesh.advance(60)
        await later.cancel()
        with pytest.raises(CallFailed) as failed:
            await later.result()
        await mesh.advance(DAY)

        assert (failed.value.may_have_happened, started(mesh)) == (False, [])


async def test_a_workflow_can_put_off_a_detached_call():
    async def workflow(ctx, text):
        ctx.start(echo, text, detach=True, delay=HOUR)

    began = []
    async with Mesh(serving(workflow)) as mesh:
        mesh.replace(echo, lambda ctx, text: began.append(f"{mesh.now():%H:%M}") or text)
        await mesh.call(flow, "x")
        await mesh.advance(DAY)

    assert began == ["01:00"]


@pytest.mark.parametrize(
    "options",
    [{"delay": -1}, {"delay": float("nan")}, {"at": datetime(2030, 1, 1)}, {"at": 5}],
)
async def test_a_bad_time_is_refused(options):
    async with Mesh(clocks()) as mesh:
        with pytest.raises(ValueError, match=r"put off|time zone"):
            await mesh.start(when, "k", **options)
