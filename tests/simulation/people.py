"""Everyone outside the mesh: senders of tickets, clients and the operator."""

import json
from collections import Counter
from dataclasses import dataclass
from functools import partial

from callmesh.core import outside
from callmesh.core.node.intake import run_id_of
from callmesh.protocol.headers import ReplyAddress
from callmesh.protocol.messages import Answer, Cancel, PauseRun, Release, RetryRun
from callmesh.protocol.names import partition_of
from callmesh.protocol.records import Record
from callmesh.protocol.registry import Pause
from simulation.delays import LONG_DELAY_SECONDS
from simulation.plans import SIGNAL_VALUE, Planner
from simulation.services import AGENTS, WORKFLOWS, input_of

_INVALID_TICKETS = [b"", b"{", b"[1]", b'{"name": 7, "plan": []}', b"\xff\xfe"]
_REDRIVES_BEFORE_DISCARD = 2
_RETRIES = 2


@dataclass
class Root:
    """A call from outside, and what was done to it."""

    capability: str
    id: str
    plan: list
    partition: int  # where its control messages go
    key: str | None
    by_client: bool
    has_deadline: bool = False
    wants_signal: bool = False
    cancelled: bool = False
    retries: int = 0
    delay: float | None = None


class People:
    def __init__(self, simulation):
        self.roots = {}
        self.invalid_tickets = []
        self._simulation, self._clock, self._rng = simulation, simulation.clock, simulation.rng
        self._log, self._directory = simulation.log, simulation.directory
        self._blobs, self._features = simulation.blobs, simulation.features
        self._redrives = Counter()

    def schedule(self, seconds):
        rng = self._rng
        # Fewer beside a feature's own work, so that such a seed costs little more than the rest.
        has_own_work = set(self._features.names) - {"delays"}
        for number in range(rng.randint(1, 3) if has_own_work else rng.randint(2, 6)):
            self._clock.after(seconds * rng.random() ** 3, self._ask, f"r{number}")
        for _ in range(rng.choice([0, 0, 1, 2])):
            self._clock.after(rng.uniform(0, seconds / 2), self._send_invalid_ticket)
        if rng.random() < 0.3:
            self._clock.after(rng.uniform(0, seconds / 4), self._pause)
        if rng.random() < 0.15:  # a crowd, which fills an agent, or wakes all at once
            ask, when = (
                rng.choice([self._ask_agent, self._ask_sleeper]),
                rng.uniform(0, seconds / 2),
            )
            for number in range(5):
                self._clock.after(when, self._ask, f"c{number}", ask)
        if self._features.fairness:
            self._schedule_tenants(seconds)
        if self._features.lasting:
            self._clock.after(seconds * rng.random() ** 3, self._ask, "n", self._ask_collector)

    def _schedule_tenants(self, seconds):
        """A crowd for one capability, so that some of it waits and is overtaken."""
        rng, when = self._rng, self._rng.uniform(0, seconds / 4)
        capability = rng.choice(["flow", "keyed", "keyed", "child", "plain", "rated", "inhouse"])
        ask = partial(self._ask_as_tenant, capability, rng.choice([0, 0.5, 1]))
        for number in range(rng.randint(6, 14)):
            when += rng.choice([0, 0, 0, 0, 1])
            self._clock.after(when, self._ask, f"t{number}", ask)

    # Asking.

    def _ask_agent(self, name, planner):
        plan = ["call", "rated", planner.agent_call()[2], {}]
        return self._call(AGENTS["rated"], name, plan[2], plan, None)

    def _ask_sleeper(self, name, planner):
        plan = ["in_turn", ["sleep", 4], planner.agent_call("slow")]
        return self._call(WORKFLOWS["flow"], name, {"name": name, "plan": plan}, plan, None)

    def _ask_as_tenant(self, capability, part_by_client, name, planner):
        rng = self._rng
        agent = capability if capability in AGENTS else rng.choice(["plain", "inhouse", "peek"])
        plan = ["call", agent, f"{name}:{rng.choice(['fine', 'slow'])}", {}]
        if capability in AGENTS:
            return self._call(AGENTS[agent], name, plan[2], plan, None, planner.priority())
        plan = ["in_turn", ["sleep", 1], plan] if rng.random() < 0.2 else plan
        order = {"name": name, "key": rng.choice("abcde"), "plan": plan}
        return self._order(capability, order, part_by_client, planner)

    def _ask_collector(self, name, planner):
        rng = self._rng
        plan = ["collect", rng.choice([1, 2, 5]), rng.choice([0, 0.3, 2]), []]
        order = {"name": name, "key": rng.choice("ab"), "plan": plan}
        root = self._order(rng.choice(list(WORKFLOWS)), order, 0.5, planner)
        self._simulation.collectors.begin(root)
        return root

    def _ask(self, name, ask=None):
        rng, groups = self._rng, self._simulation.groups
        can_delay = self._features.delays and all(group.is_upgraded for group in groups)
        planner = Planner(rng, name, self._blobs.mark_for, self._features, can_delay=can_delay)
        if ask:
            root = ask(name, planner)
        elif rng.random() < 0.15:
            plan = planner.agent_call()
            root = self._call(AGENTS[plan[1]], name, plan[2], plan, None, planner.priority())
        else:
            root = self._start_run(name, planner)
        self.roots[root.id] = root
        self._clock.note("caller", "asks", root)
        if root.key and root.delay == LONG_DELAY_SECONDS:
            self._clock.after(root.delay - 10, self._simulation.auditor.check_key_moves, root.key)
        if rng.random() < 0.2:
            self._clock.after(rng.choice([0, 0.2, 1, 5]), self._cancel, root)
        if root.capability in WORKFLOWS and rng.random() < 0.15:
            self._clock.after(rng.choice([0, 0.2, 1, 5]), self._pause_run, root, True)

    def _start_run(self, name, planner):
        rng = self._rng
        workflow = rng.choice(["flow", "flow", "keyed", "keyed", "child", "child"])
        plan = planner.plan(rng.randint(1, 3), under_key=workflow == "keyed")
        plan = self._simulation.plan_of(name) if self._simulation.plan_of else plan
        if wants_signal := rng.random() < 0.15:
            plan = ["in_turn", ["receive"], plan]
        plan = planner.maybe_continue(plan, under_key=workflow == "keyed")
        order = {"name": name, "key": rng.choice("ab"), "plan": plan}
        root = self._order(workflow, order, 0.5, planner)
        if wants_signal:
            root.wants_signal = True
            self._clock.after(rng.choice([0, 1, 10]), self._signal, root)
        return root

    def _order(self, workflow, order, part_by_client, planner):
        name, key = order["name"], order["key"] if workflow == "keyed" else None
        order = order | self._blobs.mark_for(name)
        if self._rng.random() >= part_by_client:
            return self._send_ticket(workflow, order, key)
        return self._call(WORKFLOWS[workflow], name, order, order["plan"], key, planner.priority())

    def _call(self, capability, name, value, plan, key, priority=None):
        log, timeout = self._log, self._rng.choice([None, None, None, None, 1, 10])
        server = self._directory.find(capability.name)
        delay = None
        if self._features.delays and self._simulation.group_of(capability.name).is_upgraded:
            delay = self._rng.choice([None, None, 0.5, 3, 12, LONG_DELAY_SECONDS])
        options = {"has_store": self._blobs.is_on, "priority": priority, "delay": delay}
        request = outside.new_request(capability, value, name, timeout, None, log.now, **options)
        request.input = self._blobs.saved(request.input)
        address = ReplyAddress(topic=log.topics.client_replies, partition=0)
        log.append([outside.request_record(log.topics, server, request, address)])
        partition = server.partition_for(name)
        return Root(
            capability.name, name, plan, partition, key, True, timeout is not None, delay=delay
        )

    def _send_ticket(self, workflow, order, key):
        value = json.dumps(order).encode()
        ticket = Record(input_of(workflow), None, order["key"].encode(), value)
        self._log.append([ticket])
        if self._rng.random() < 0.3:
            self._simulation.seen["duplicate tickets"] += 1
            self._clock.after(self._rng.choice([0, 1, 30]), self._log.append, [ticket])
        service = self._simulation.group_of(workflow).service
        run_id = run_id_of(service._newest(workflow), value, has_store=self._blobs.is_on)
        partition = partition_of(key or run_id, self._log.partitions_of(service.name))
        return Root(workflow, run_id, order["plan"], partition, key, False)

    def _send_invalid_ticket(self):
        rng = self._rng
        topic, value = input_of(rng.choice(list(WORKFLOWS))), rng.choice(_INVALID_TICKETS)
        self._log.append([Record(topic, rng.randrange(self._log.partitions), None, value)])
        self.invalid_tickets.append(self._log.in_order[-1])

    # Operating.

    def on_held(self, letter):
        call = letter.call
        self._redrives[call.call_id] += 1
        again = self._redrives[call.call_id] <= _REDRIVES_BEFORE_DISCARD
        action = "redrive" if again and self._rng.random() < 0.8 else "discard"
        release = Release(
            capability=letter.capability, call_id=call.call_id, letter_id=letter.id, action=action
        )
        self._simulation.seen[action] += 1
        self._clock.after(
            self._pondering(), self._send, letter.service, call.run_partition, release
        )

    def on_question(self, service, partition, question):
        """Several people answer, and one of them badly."""
        good = self._rng.random() < 0.7 if question.approval else f"answer({question.text})"
        for value in [good, *self._rng.sample([good, 7], self._rng.randint(0, 2))]:
            self._simulation.seen["answers"] += 1
            answer = Answer(
                capability=question.asker.capability,
                call_id=f"answer-{self._simulation.seen['answers']}",
                question_id=question.id,
                value=value,
                by="someone",
            )
            self._clock.after(self._pondering(), self._send, service, partition, answer)

    def on_failed(self, root, revision):
        if root.retries < _RETRIES and self._rng.random() < 0.5:
            root.retries += 1
            self._simulation.seen["retry"] += 1
            self._clock.after(self._pondering(), self._retry, root, revision)

    def _retry(self, root, revision):
        self.steer(root, RetryRun(capability=root.capability, call_id=root.id, revision=revision))
        if root.wants_signal:  # the first may have come while the run was over
            self._signal(root)
        self._simulation.collectors.on_retried(root)

    def _cancel(self, root):
        root.cancelled = True
        self._simulation.seen["cancel"] += 1
        force = self._rng.random() < 0.3
        self.steer(root, Cancel(capability=root.capability, call_id=root.id, force=force))

    def _signal(self, root):
        self._simulation.seen["signal"] += 1
        mark = self._blobs.mark_for(f"signal {root.id}")
        value = mark | {"text": SIGNAL_VALUE} if mark else SIGNAL_VALUE
        signal = outside.new_signal(root.capability, root.id, "go", value, has_store=bool(mark))
        signal.value = self._blobs.saved(signal.value)
        self.steer(root, signal)

    def _pause_run(self, root, paused):
        self._simulation.seen["paused runs"] += paused
        self.steer(root, PauseRun(capability=root.capability, call_id=root.id, paused=paused))
        if paused:
            self._clock.after(self._pondering(), self._pause_run, root, False)

    def _pause(self):
        self._simulation.seen["pause"] += 1
        pause = Pause(capability=self._rng.choice([*AGENTS, *WORKFLOWS]), at=self._log.now)
        record = Record(self._log.topics.registry, 0, pause.key.encode(), pause.encode())
        self._log.append([record])
        self._clock.after(self._rng.uniform(0, 20), self._log.append, [record._replace(value=None)])

    def _pondering(self):
        return self._rng.choice([0, 0.5, 3, 20])

    def steer(self, root, message):
        self._send(self._directory.find(root.capability).service, root.partition, message)

    def _send(self, service, partition, message):
        self._log.append([outside.control_record(self._log.topics, service, partition, message)])
