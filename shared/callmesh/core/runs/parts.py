"""What the code that steps and ends one partition's runs has in common."""

from dataclasses import dataclass, field

from callmesh.core.calling.calls import Calls
from callmesh.core.runs.deadlocks import Deadlocks
from callmesh.core.runs.keys import Keys
from callmesh.core.runs.load import Load
from callmesh.core.runs.run import Instances, Run
from callmesh.core.serving.questions import Questions
from callmesh.core.serving.request_log import RequestLog
from callmesh.core.state.observations import Notice
from callmesh.core.state.partition_state import PartitionState
from callmesh.core.workflow.commands import RunId


@dataclass(frozen=True, slots=True)
class RunParts:
    state: PartitionState
    requests: RequestLog
    calls: Calls
    questions: Questions
    keys: Keys
    deadlocks: Deadlocks
    instances: Instances
    load: Load
    open: dict[RunId, Run] = field(default_factory=dict)

    def warn(self, run: Run, what: str) -> None:
        notice = Notice(f"run {run.id[1]} {what}", run.row.request, is_run=True)
        self.state.world.effects.warnings.append(notice)
