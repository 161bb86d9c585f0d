"""An operator's schedules, and the promises that their ticks must keep.

A command's reply is in the transaction that carries it out, in order with the ticks' requests. So
the log says what state a schedule was in at each tick.
"""

from dataclasses import dataclass, field
from datetime import datetime

from callmesh.core import outside
from callmesh.protocol.headers import ReplyAddress
from callmesh.protocol.schedule import MISSED_AFTER_SECONDS, Schedule, new_schedule
from simulation.plans import pick
from simulation.services import AGENTS, scheduled_input
from simulation.violation import require

_ACTIONS = {"pause": 2, "resume": 3, "run": 2, "remove": 1, "add": 1}
# Schedules are kept paused from the storm's end. Long after, each must still be able to tick.
_RESUMED_AT, _REMOVED_AT = 2000, 2100


@dataclass
class _State:
    schedule: Schedule
    is_declared: bool
    exists: bool
    is_paused: bool = False
    owes_a_tick: bool = False
    last_call: str | None = None
    last_tick: float | None = None  # None if the next need not follow from it
    sent_to: dict = field(default_factory=dict)  # each tick's partition


class Timetables:
    def __init__(self, simulation):
        self._simulation, self._clock, self._log = simulation, simulation.clock, simulation.log
        self._rng = simulation.rng
        self._states = {}  # by name
        self._commands = {}  # by id
        self._called, self._ended = set(), set()
        self._calm_at = None

    # Operating.

    def schedule(self, seconds):
        rng, self._calm_at = self._rng, seconds
        for group in self._simulation.groups:
            for name, schedule in group.service._schedules.items():
                self._states[name] = _State(schedule, is_declared=True, exists=True)
        if not self._states:
            self._states["added"] = state = _State(self._draw(), is_declared=False, exists=False)
            self._clock.after(seconds * rng.random() ** 3, self._send, state, "add")
        for state in self._states.values():
            for _ in range(rng.choice([0, 2, 5])):
                self._clock.after(rng.uniform(0, seconds), self._send, state, pick(rng, _ACTIONS))
            self._clock.after(_RESUMED_AT, self._resume, state)
            self._clock.after(_REMOVED_AT, self._remove, state)

    def _draw(self):
        rng = self._rng
        capability = rng.choice(["flow", "keyed", "child", "plain", "inhouse"])
        return new_schedule(
            "added",
            capability=capability,
            input=scheduled_input(capability, rng.choice([1, 7])),
            every=rng.choice([4, 6.5]),
            cron=None,
            timezone="UTC",
            overlap=rng.choice(["allow", "skip", "wait"]),
            timeout=rng.choice([None, None, 3]),
        )

    def _send(self, state, action):
        log, command = self._log, outside.new_command(state.schedule, action)
        command.call_id = f"command-{len(self._commands)}"
        self._commands[command.call_id] = state, action
        service = self._simulation.group_of(state.schedule.capability).service.name
        address = ReplyAddress(topic=log.topics.client_replies, partition=0)
        partition = self._rng.randrange(log.partitions)
        log.append([outside.control_record(log.topics, service, partition, command, address)])

    def _resume(self, state):
        state.owes_a_tick = state.exists and self._group_of(state).is_upgraded
        self._send(state, "resume")

    def _remove(self, state):
        require(not state.owes_a_tick, "schedule", state.schedule.name, "has stopped ticking")
        if state.is_declared:
            self._group_of(state).deploy(self._simulation.without_schedules)
        else:
            self._send(state, "remove")

    def _group_of(self, state):
        return self._simulation.group_of(state.schedule.capability)

    # Auditing.

    def on_reply(self, reply):
        """False if it is not to a command."""
        if reply["call_id"] not in self._commands:
            return False
        state, action = self._commands[reply["call_id"]]
        if failure := reply.get("failure"):
            is_fixed = state.is_declared and action in ("add", "remove")
            is_missing = not state.exists and action != "add"
            is_too_soon = not (self._group_of(state).began_upgraded or state.last_call)
            require(is_fixed or is_missing or is_too_soon, action, "is refused:", failure)
            return True
        self._simulation.seen[f"schedule commands to {action}"] += 1
        require(state.exists or action == "add", "a schedule that is gone obeys", action)
        if action == "remove":
            state.exists = state.is_paused = False
            state.last_call, state.last_tick, state.sent_to = None, None, {}
        elif action == "add":
            state.exists = True
        elif action == "run":
            # Ticks wait for it only if no other call was open. That is certain only of the first.
            state.last_call = state.last_call or reply["output"]
            self._called.add(reply["output"])
        elif action == "pause":
            state.is_paused, state.last_tick = True, None
        else:
            state.is_paused = False
        return True

    def on_request(self, request, record):
        call_id, state = request["call_id"], self._states[request["schedule"]["name"]]
        if "@now-" in call_id or "key" in request:
            return
        # A request that a worker passes on goes to another partition, unless two resizes undo that.
        if call_id in state.sent_to:
            is_passed_on = state.sent_to[call_id] != record.partition
            require(is_passed_on or self._simulation.seen["resize"] > 1, call_id, "is called twice")
        elif call_id not in self._called:
            state.sent_to[call_id] = record.partition
            self._on_tick(state, call_id)
        else:  # from before it was removed, or again by a slower clock since it was added again
            state.last_tick = None

    def _on_tick(self, state, call_id):
        schedule, now, seen = state.schedule, self._log.now, self._simulation.seen
        tick = datetime.fromisoformat(call_id.partition("@")[2]).timestamp()
        require(state.exists and not state.is_paused, call_id, "is called while paused or removed")
        require(tick <= now + self._simulation.skew, call_id, "is called before its time")
        is_alone = state.last_call is None or state.last_call in self._ended
        require(is_alone or schedule.overlap == "allow", call_id, "overlaps", state.last_call)
        if state.last_tick is not None:
            steps = (tick - state.last_tick) / schedule.timetable.every
            is_missed = now + self._simulation.skew - state.last_tick > MISSED_AFTER_SECONDS
            may_skip = (schedule.overlap == "skip" or is_missed) and steps > 1 and not steps % 1
            require(steps == 1 or may_skip, call_id, "is", steps, "ticks after the last")
            seen["ticks skipped"] += int(steps) - 1
        seen[f"ticks that {schedule.overlap}"] += 1
        seen["ticks declared in code"] += state.is_declared
        state.last_call, state.last_tick, state.owes_a_tick = call_id, tick, False
        self._called.add(call_id)
        if self._clock.elapsed > self._calm_at:
            self._send(state, "pause")

    def on_ended(self, command, has_result):
        """Its schedule is told so. An agent's call leaves no other sign of its end in the log."""
        call_id = command["call_id"]
        require(has_result or command["capability"] in AGENTS, call_id, "has not ended")
        self._ended.add(call_id)

    def check_all_ended(self):
        require(self._called <= self._ended, "these never end:", self._called - self._ended)
