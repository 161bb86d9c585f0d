"""Signals that wait outside a run's journal, because the run is behind with those that it has.

Without this, a sender that is faster than the run would fill its journal, and each new start would
copy the whole backlog. Signals of one name always keep their order. Those of other names pass a
name that is crowded, as the run could have received them first anyway.

A run that has not begun gets a mailbox too, once its early row is full.
"""

import heapq
from collections.abc import Collection, Iterator
from itertools import islice

from callmesh.core.runs.run import Run
from callmesh.core.serving.asks import refuse
from callmesh.core.serving.early import Early
from callmesh.core.state.partition_state import PartitionState
from callmesh.core.workflow.commands import RunId
from callmesh.core.workflow.journal import Journal
from callmesh.protocol import limits
from callmesh.protocol.audit import ActionTag
from callmesh.protocol.messages import Failure, Signal
from callmesh.protocol.rows import MailboxRow, MailRow, row_key
from callmesh.protocol.values import OverLimit

_MAX_NAMES = 100  # the signals of any further name go straight to the journal
_FEW = 100
_MAX_ASKS_REFUSED_AT_ONCE = 1000


class Mailboxes:
    def __init__(self, state: PartitionState, early: Early) -> None:
        self._state = state
        self._early = early

    def check_room(self, run: RunId, name: str) -> None:
        """A name that the run never receives must not shut out the others."""
        box = self._box_of(run)
        if box is None or _count(box, name) < _FEW:
            return
        if box.count >= limits.MAX_MAILBOX_SIGNALS or box.size >= limits.MAX_MAILBOX_BYTES:
            raise OverLimit(f"{box.count:,} signals, of {box.size:,} bytes, wait for this run")

    def keep(self, run: Run, signal: Signal) -> bool:
        """False if it can go to the journal now."""
        box = self._box_of(run.id)
        if not (box or signal.name in run.journal.crowded or _is_behind(run.journal)):
            return False
        data_key = run.row.request.data_key
        box = box or MailboxRow(data_key=data_key, workflow=run.id[0], run_id=run.id[1])
        has_no_place = signal.name not in box.names and len(box.names) >= _MAX_NAMES
        if has_no_place or not self._state.world.table.has_history:
            return False
        self._add(box, signal, data_key)
        self._save(box)
        return True

    def keep_early(self, signal: Signal, tag: ActionTag | None, *, is_accepted: bool) -> None:
        """For a run that has not begun, and whose request may be unread."""
        world, run = self._state.world, (signal.capability, signal.call_id)
        if (box := self._box_of(run)) is None:
            try:
                self._early.keep(signal, tag)
                return
            except OverLimit:
                # Every partition has a copy, and a resize could not tell their mailboxes apart.
                if (signal.copied and not is_accepted) or not world.table.has_history:
                    raise
        self.check_room(run, signal.name)
        box = box or MailboxRow(data_key=signal.data_key, workflow=run[0], run_id=run[1])
        signals = [*self._early.signals_for(signal), signal]
        if len({*box.names, *(each.name for each in signals)}) > _MAX_NAMES:
            raise OverLimit(f"signals of {_MAX_NAMES} names already wait for this run to start")
        self._early.forget_signals(signal)
        for each in signals:
            each.copied = None
            self._add(box, each, each.data_key)
        box.give_up_at = None if is_accepted else world.now + world.layout.duplicate_window
        self._save(box)
        world.acknowledge(tag)

    def _add(self, box: MailboxRow, signal: Signal, data_key: str | None) -> None:
        first, end = box.names.get(signal.name, (0, 0))
        mail = MailRow(data_key=data_key, signal=signal, order=box.orders)
        box.size += self._state.put(_mail_key(box, signal.name, end), mail)
        box.names[signal.name], box.orders = (first, end + 1), box.orders + 1

    def has_ready(self, run: Run) -> bool:
        box = self._box_of(run.id)
        return box is not None and any(name not in run.journal.crowded for name in box.names)

    def take_ready(self, run: Run) -> list[Signal]:
        """The oldest few that the run has room for."""
        box = self._box_of(run.id)
        return self._take(box, run.journal.crowded) if box else []

    def give_up_at(self, run: RunId, when: float | None) -> None:
        """For a run that has ended, or with None for one that is retried."""
        if box := self._box_of(run):
            box.give_up_at = when
            self._save(box)

    def refuse_asks(self, run: RunId, failure: Failure) -> None:
        """Their signals stay for a retry. Asks far back in the mailbox hear when it is given up."""
        if (box := self._box_of(run)) is None:
            return
        oldest, size = heapq.merge(*(self._queue(box, name) for name in [*box.names])), 0
        for _, key, mail in islice(oldest, _MAX_ASKS_REFUSED_AT_ONCE):
            if (size := size + self._size_of(key)) > limits.MAX_CARRIED_BYTES:
                break
            if mail.signal.answer_to:
                refuse(self._state.world, mail.signal, failure)
                mail.signal.answer_to = None
                box.size -= self._size_of(key)
                box.size += self._state.put(key, mail)
        self._save(box)

    def on_due(self, key: str) -> None:
        signals = self._take(self._state.read(key, MailboxRow), ())
        self._early.dead_letter(signals, "ended before it had room for it, or never began")

    def _take(self, box: MailboxRow, but_for: Collection[str]) -> list[Signal]:
        queues = (self._queue(box, name) for name in [*box.names] if name not in but_for)
        signals, size_before = [], box.size
        for _, key, mail in heapq.merge(*queues):
            box.size -= self._size_of(key)
            self._state.delete(key)
            first, end = box.names[mail.signal.name]
            box.names[mail.signal.name] = first + 1, end
            signals.append(mail.signal)
            is_enough = size_before - box.size >= limits.MAX_UNRECEIVED_BYTES
            if is_enough or len(signals) == limits.MAX_UNRECEIVED_SIGNALS:
                break
        box.names = {name: span for name, span in box.names.items() if span[0] < span[1]}
        self._save(box)
        return signals

    def _queue(self, box: MailboxRow, name: str) -> Iterator[tuple[int, str, MailRow]]:
        for number in range(*box.names[name]):
            key = _mail_key(box, name, number)
            if mail := self._state.get(key, MailRow):
                yield mail.order, key, mail
            else:  # it has been erased, and so has the rest
                box.names[name] = 0, 0
                return

    def _size_of(self, key: str) -> int:
        return len(self._state.table.get(key) or b"")

    def _box_of(self, run: RunId) -> MailboxRow | None:
        is_any = "mailboxes" in self._state.table.state.tallies
        return self._state.get(row_key("mailbox", *run), MailboxRow) if is_any else None

    def _save(self, box: MailboxRow) -> None:
        key = row_key("mailbox", box.workflow, box.run_id)
        if box.names:
            self._state.put(key, box)
        else:
            self._state.delete(key)


def _is_behind(journal: Journal) -> bool:
    return (
        journal.length - journal.delivered >= limits.MAX_UNRECEIVED_SIGNALS
        or journal.undelivered_bytes >= limits.MAX_UNRECEIVED_BYTES
    )


def _count(box: MailboxRow, name: str) -> int:
    return len(range(*box.names.get(name, (0, 0))))


def _mail_key(box: MailboxRow, name: str, number: int) -> str:
    return row_key("mail", box.workflow, box.run_id, name, number)
