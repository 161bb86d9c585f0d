"""Several nodes of one service on the in-memory log, with handlers that the test ends itself."""

from collections import Counter

from callmesh import Capability, Service
from callmesh.core.outside import control_record, new_request, request_record
from callmesh.protocol.budget import Budget
from callmesh.protocol.events import Event
from callmesh.protocol.messages import AgentEvent, Cancel, Outcome, PauseRun, Signal
from callmesh.protocol.steps import StepRow
from callmesh.testing.host import MemoryHost
from callmesh.testing.log import MemoryLog

work = Capability("work", str, str)
_STEP_SECONDS = 0.05


def tools(**options):
    service = Service("tools")
    service.agent(work, **options)(lambda ctx, text: text)
    return service


class Worker:
    def __init__(self, fleet, name):
        self.host = MemoryHost(fleet.service, fleet.log, name, **fleet.layout)
        self.node = self.host.node
        self.running = {}  # each input's execution
        self._rows, self._steps = {}, {}
        self.kept = Counter()  # how many of each input's steps it has been told are committed
        self.stopped = []
        self.is_stalled = self.commits_hang = False
        self._fleet = fleet

    def take_over(self):
        self.host.assign([0])
        self.commit()
        self.node.serve(self.host.now)
        return self

    def let_go(self):
        self.node.stop_serving()
        self.host.core.release(self.host.now)
        self.commit()

    def recover(self):
        self.commits_hang = False
        self.node.recover("evicted", self.host.now)

    def exit(self):
        self.host.core.give_up(self.host.now)
        self._carry_out()
        self.die()

    def die(self):
        self._fleet.workers.remove(self)

    def finish(self, text, outcome=None):
        self.node.on_finished(self.running.pop(text), [outcome or Outcome(output=f"{text} done")])

    def say(self, text, words):
        """As the handler of an early request does."""
        now, execution = self.host.now, self.running[text]
        token = AgentEvent(kind="token", at=now, execution=execution, sequence=0, text=words)
        self.node.on_relayed(self._rows[text], [token], True, now)

    def take_step(self, text, name):
        line, execution = self._steps[text], self.running[text]
        about = {"call_id": text, "turn": self._rows[text].request.turn, "execution": execution}
        after = line[-1].execution if line else None
        line.append(StepRow(name=name, place=len(line), after=after, **about))
        self.node.on_steps(execution, line[-1:])

    def steps_of(self, text):
        return [step.name for step in self._steps[text]]

    def turn(self):
        self.host.follow_registry()
        if self.node.serving:
            self.host.poll_all()
        self.node.take_turn(self.host.now, 1000)
        self._carry_out()

    def commit(self):
        self._carry_out()
        self.host.cut_and_commit()

    def _carry_out(self):
        effects = self.host.take_effects()
        for begin in effects.begin:
            text = begin.requests[0].input
            self.running[text], self._rows[text] = begin.execution, begin.rows[0]
            self._steps[text] = [*map(StepRow.parse, begin.earlier.steps if begin.earlier else ())]
            self._fleet.starts[text] += 1
            self._fleet.began_at[text] = self.host.now
        for text, execution in self.running.items():
            self.kept[text] = dict(effects.kept).get(execution, self.kept[text])
        for text in [text for text, execution in self.running.items() if execution in effects.stop]:
            self.stopped.append(text)
            self.node.on_finished(self.running.pop(text), [])


class Fleet:
    def __init__(self, service, **layout):
        self.service, self.layout, self.log = service, layout, MemoryLog("test", 1)
        self.workers, self.starts, self.began_at = [], Counter(), {}
        self._started = 0

    def start(self):
        self._started += 1
        worker = Worker(self, f"worker-{self._started}")
        worker.host.register()
        self.workers.append(worker)
        return worker

    def ask(self, text, capability=work, *, tokens=None, retry=None):
        request = new_request(capability, text, text, None, retry, self.log.now)
        request.budget = tokens and Budget(amounts={"tokens": tokens})
        directory = self.workers[0].host.directory
        self.workers[0].host.follow_registry()
        self.log.append(
            [request_record(self.log.topics, directory.find(capability.name), request, None)]
        )

    def signal(self, capability, text, name):
        signal = Signal(capability=capability.name, call_id=text, name=name, value="in time")
        self.log.append([control_record(self.log.topics, self.service.name, 0, signal)])

    def pause(self, capability, text, paused):
        pause = PauseRun(capability=capability.name, call_id=text, paused=paused)
        self.log.append([control_record(self.log.topics, self.service.name, 0, pause)])

    def cancel(self, text, capability=work):
        cancel = Cancel(capability=capability.name, call_id=text)
        self.log.append([control_record(self.log.topics, self.service.name, 0, cancel)])

    def run(self, seconds=0.5, until=lambda: False):
        """Stops before the commit of the turn in which `until` came true."""
        for _ in range(round(seconds / _STEP_SECONDS)):
            for worker in (each for each in self.workers if not each.is_stalled):
                worker.turn()
                if until():
                    return True
                if worker.node.serving and not worker.commits_hang:
                    worker.commit()
            self.log.now += _STEP_SECONDS
        return False

    def events(self, kind):
        records = self.log.read(self.log.topics.events)
        events = (Event.model_validate_json(record.value) for record in records)
        return [event for event in events if event.kind == kind]

    @property
    def endings(self):
        return {e.call_id: e.failure and e.failure.kind for e in self.events("ended")}

    @property
    def notes(self):
        directory = self.workers[0].host.directory
        return [note for each in directory.conditions(self.log.now) for note in each.notes]
