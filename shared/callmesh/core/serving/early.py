"""Cancellations, pauses and signals that come before their work can take them.

Control is never paused, so they can overtake a request. A signal also waits here while its run is
queued or awaits approval. The row expires only while no such run is open.
"""

import itertools
from dataclasses import replace

from callmesh.core.outside import control_record
from callmesh.core.serving.asks import refuse
from callmesh.core.state.partition_state import PartitionState
from callmesh.protocol.audit import ActionTag
from callmesh.protocol.limits import MAX_EARLY_SIGNALS
from callmesh.protocol.messages import (
    Addressed,
    Cancel,
    Failure,
    PauseRun,
    Request,
    Signal,
    secret_fields_in,
)
from callmesh.protocol.rows import EarlyRow, RunRow, row_key
from callmesh.protocol.values import OverLimit, check_size


class Early:
    def __init__(self, state: PartitionState) -> None:
        self._state = state
        self._world = state.world
        self._letters = itertools.count()

    def keep(self, message: Cancel | Signal | PauseRun, tag: ActionTag | None = None) -> None:
        key = _key(message)
        row = self._kept_for(message) or EarlyRow()
        if tag and (refusal := _why_needless(message, row)):
            self._world.acknowledge(tag, refusal)
            return
        if tag:
            row.actions = [*(row.actions or ()), (message.type, tag)][-MAX_EARLY_SIGNALS:]
        if isinstance(message, Signal):
            if len(row.signals) >= MAX_EARLY_SIGNALS:
                raise OverLimit(f"{MAX_EARLY_SIGNALS} signals already wait for this run to start")
            row.signals.append(message)
            check_size(len(row.encode()), "the sum of the signals that wait for this run")
        elif isinstance(message, PauseRun):
            row.paused = message.paused
        elif row.cancel is None or _reach(message) > _reach(row.cancel):
            row.cancel = message
        self._put(key, row)
        self._world.on_early_message(message.capability, message.call_id)

    def acknowledge(self, request: Request) -> None:
        """Its work has been accepted. Until now, nobody could say what the commands would meet."""
        row = self._kept_for(request)
        if row is None or not row.actions:
            return
        is_cancelled = row.cancel is not None and row.cancel.covers(request)
        for kind, tag in row.actions:
            is_moot = is_cancelled and kind != "cancel"
            self._world.acknowledge(
                tag, "the run was cancelled before it began" if is_moot else None
            )
        self._put(_key(request), replace(row, actions=None))

    def release(self, request: Request, unanswered: Failure) -> None:
        """Its run has ended. What it never took is kept for a retry, as the run's own row is."""
        if row := self._kept_for(request):
            for signal in row.signals:
                signal.copied = None  # this was the copy that counted
                refuse(self._world, signal, unanswered)
                signal.answer_to = None
            self._put(_key(request), row)

    def take_cancel(self, request: Request) -> Cancel | None:
        row = self._kept_for(request)
        if row is None or row.cancel is None or not row.cancel.covers(request):
            return None
        if row.cancel.up_to in (None, request.turn):
            key = _key(request)
            if row.signals:
                self._put(key, EarlyRow(signals=row.signals))
            else:
                self._state.delete(key)
        return row.cancel

    def take_pause(self, request: Request) -> bool:
        row = self._kept_for(request)
        if row is None or not row.paused:
            return False
        self._put(_key(request), replace(row, paused=False))
        return True

    def take_signals(self, request: Request) -> list[Signal]:
        row = self._kept_for(request)
        if row is None:
            return []
        self._state.delete(_key(request))
        for signal in row.signals:
            signal.copied = None  # this is the copy that counts, so its asker hears of a refusal
        return row.signals

    def signals_for(self, work: Addressed) -> list[Signal]:
        row = self._kept_for(work)
        return row.signals if row else []

    def forget_signals(self, work: Addressed) -> None:
        if (row := self._kept_for(work)) and row.signals:
            self._put(_key(work), replace(row, signals=[]))

    def _kept_for(self, work: Addressed) -> EarlyRow | None:
        is_any_kept = "early" in self._state.table.state.tallies
        return self._state.get(_key(work), EarlyRow) if is_any_kept else None

    def _put(self, key: str, row: EarlyRow) -> None:
        row.expires_at = self._world.now + self._world.layout.duplicate_window
        messages = filter(None, [*row.signals, row.cancel])
        row.data_key = next(filter(None, (message.data_key for message in messages)), None)
        self._state.put(key, row)

    def expire(self, key: str) -> None:
        row = self._state.read(key, EarlyRow)
        run = self._state.get("run/" + key.removeprefix("early/"), RunRow)
        if run is not None and run.outcome is None:
            row.expires_at = None  # until `release`
            self._state.put(key, row)
            return
        signals = row.signals
        self._state.delete(key)
        # Another partition's copy may have reached the run.
        lost = [signal for signal in signals if not signal.copied]
        self.dead_letter(lost, "did not begin, or begin again, within the duplicate window")

    def dead_letter(self, signals: list[Signal], what_its_run_did: str) -> None:
        world = self._world
        for signal in signals:
            message = f"signal {signal.name} was not delivered: run {signal.call_id} "
            failure = Failure(
                kind="undeliverable", message=message + what_its_run_did, may_have_happened=False
            )
            record = control_record(world.topics, world.service.name, self._state.partition, signal)
            # It has no offset here, and a letter's id comes from its record's place and time.
            record = record._replace(timestamp=world.now + next(self._letters) / 1000)
            world.reject_record(record, failure, signal.capability, secret_fields_in(signal))
            refuse(world, signal, failure)


def _key(message: Addressed) -> str:
    return row_key("early", message.capability, message.call_id)


def _why_needless(message: Cancel | Signal | PauseRun, row: EarlyRow) -> str | None:
    is_cancelling = row.cancel is not None and row.cancel.up_to is None
    return why_needless(message, is_paused=row.paused, is_cancelling=is_cancelling)


def why_needless(message: Addressed, *, is_paused: bool, is_cancelling: bool) -> str | None:
    """Why an operator's command will change nothing in a run that has not ended, if that is so."""
    if isinstance(message, Cancel) and is_cancelling:
        return "the run was already being cancelled"
    if isinstance(message, PauseRun) and message.paused == is_paused:
        return "the run was already paused" if is_paused else "the run was not paused"
    return None


def _reach(cancel: Cancel) -> tuple[float, ...]:
    return cancel.up_to or (float("inf"),)
