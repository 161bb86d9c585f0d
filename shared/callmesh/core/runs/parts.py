"""What the code that steps and ends one partition's runs has in common."""

from dataclasses import dataclass

from callmesh.core.calling.calls import Calls
from callmesh.core.runs.instances import Instances
from callmesh.core.runs.keys import Keys
from callmesh.core.runs.mailbox import Mailboxes
from callmesh.core.runs.residency import Residency
from callmesh.core.runs.room import Room
from callmesh.core.runs.run import Run
from callmesh.core.serving.asks import Asks
from callmesh.core.serving.lines import Lines
from callmesh.core.serving.questions import Questions
from callmesh.core.serving.request_log import RequestLog
from callmesh.core.state.observations import Notice
from callmesh.core.state.partition_state import PartitionState


@dataclass(frozen=True, slots=True)
class RunParts:
    state: PartitionState
    requests: RequestLog
    calls: Calls
    questions: Questions
    keys: Keys
    instances: Instances
    room: Room
    lines: Lines
    residency: Residency
    asks: Asks
    mailboxes: Mailboxes

    def weigh(self, run: Run) -> None:
        self.residency.waiting.weigh(run)

    def warn(self, run: Run, what: str, quoting: str) -> None:
        notice = Notice(f"run {run.id[1]} {what}", run.row.request, is_run=True, quoting=quoting)
        self.state.world.effects.warnings.append(notice)
