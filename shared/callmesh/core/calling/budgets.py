"""Keeps a run's calls within its budgets: reserves before an attempt, and charges after it.

What is charged plus what is reserved never passes a limit, and an attempt that reports nothing is
charged its whole reservation. Otherwise parallel calls, or one whose worker died, could overspend.

This is below the journal, like retries. A run sees only a call that fails with kind `budget`.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from callmesh.core.state.batch import AT_ONCE
from callmesh.core.state.partition_state import PartitionState
from callmesh.core.workflow.commands import Block, RunId, run_of
from callmesh.protocol.base import Usage, add_usage
from callmesh.protocol.budget import Budget
from callmesh.protocol.messages import Failure, Outcome
from callmesh.protocol.registry import Registration
from callmesh.protocol.rows import AccountRow, CallRow, RunRow, Scope, row_key

# The scope of the budget that came with a run's request. Its own blocks count from 1.
_INHERITED = 0
# After these, nobody knows what the attempt spent.
_UNREPORTED = {"attempt_timeout", "cancelled", "crashed", "lost", "timeout"}


@dataclass(slots=True)
class _Account:
    charged: Usage = field(default_factory=dict)
    reserved: Usage = field(default_factory=dict)
    holders: int = 0


@dataclass(slots=True)
class _Queue:
    """A run's calls that wait for other calls to give back what they have reserved."""

    agents: dict[int, dict[str, CallRow]] = field(default_factory=dict)  # by innermost scope
    workflows: dict[str, CallRow] = field(default_factory=dict)
    sharers: Counter[int] = field(default_factory=Counter)  # the workflows, by scope


def scopes_for(run: RunRow, blocks: Sequence[Block]) -> list[Scope]:
    inherited = run.request.budget
    scopes = [Scope(number=_INHERITED, limit=inherited)] if inherited else []
    for block in blocks:
        if block.lifts:
            scopes = []
        if not block.amounts and block.seconds is None:
            continue
        began = max(block.began, run.revised_at or 0.0)  # an operator's retry starts afresh
        until = None if block.seconds is None else began + block.seconds
        scopes.append(Scope(number=block.number, limit=Budget(amounts=block.amounts, until=until)))
    return scopes


def share_in(blocks: Sequence[Block]) -> float | None:
    shares = [block.share for block in blocks if block.share is not None]
    return math.prod(shares) if shares else None


def ends_at(call: CallRow) -> float | None:
    return min((s.limit.until for s in call.scopes if s.limit.until is not None), default=None)


def used_up(what: str) -> Failure:
    return Failure(kind="budget", message=f"the budget's {what} ran out", may_have_happened=False)


class Budgets:
    """The accounts of one partition's runs. `send` is asked to try a waiting call again."""

    def __init__(self, state: PartitionState, send: Callable[[CallRow], None]) -> None:
        self._state = state
        self._send = send
        self._accounts: dict[RunId, dict[int, _Account]] = {}
        self._queues: dict[RunId, _Queue] = {}
        self._invited: CallRow | None = None

    def restore(self, row: AccountRow) -> None:
        self._account((row.workflow, row.run_id), row.scope).charged = row.charged

    def restore_reservation(self, call: CallRow) -> None:
        if call.scopes and call.state == "sent":
            self._hold(call, 1)

    def reserve(self, call: CallRow, server: Registration) -> Budget | Failure | None:
        """What the next attempt may spend, or why it cannot be made. None is "wait"."""
        until = ends_at(call)
        if until is not None and until <= self._state.world.now:
            return used_up("seconds")
        names = dict.fromkeys(name for scope in call.scopes for name in scope.limit.amounts)
        for name in names:
            if self._left(call, name) < (1 if name == "calls" else 0):
                return used_up(name)
        is_workflow = server.kind == "workflow"
        grant = self._share(call, [*names]) if is_workflow else self._ration(call, server, [*names])
        if grant is None:
            self._enqueue(call, is_workflow)
        if not isinstance(grant, dict):
            return grant
        self.leave_queue(call)
        call.request.budget = budget = Budget(amounts=grant, until=until)
        self._charge(call, {"calls": 1})
        self._hold(call, 1)
        return budget

    def settle(self, call: CallRow, reply: Outcome | None) -> None:
        """The attempt that was out is over. Without a reply, it costs its whole reservation."""
        budget = call.request.budget
        if budget is None:
            return
        self._hold(call, -1)
        call.request.budget = None
        self._charge(call, _cost(budget, reply))
        if reply and reply.failure and reply.failure.retry_after is not None:
            self._charge(call, {"calls": -1})  # waiting uses no attempt
        self._call_the_queue(run_of(call))

    def leave_queue(self, call: CallRow) -> None:
        waiting, call_id = self._queues.get(run_of(call)), call.request.call_id
        if waiting is None or not call.scopes:
            return
        if waiting.workflows.pop(call_id, None):
            waiting.sharers.subtract(scope.number for scope in call.scopes)
        queue = waiting.agents.get(call.scopes[-1].number, {})
        if queue.pop(call_id, None) and not queue:
            del waiting.agents[call.scopes[-1].number]

    def unload(self, run: RunId) -> None:
        self._queues.pop(run, None)
        self._state.clear_timer("budget queue", run)
        self._accounts.pop(run, None)

    def close(self, run: RunId) -> Usage:
        """Forgets an ended run. Returns what it has cost the budget that its caller gave it."""
        accounts = self._accounts.get(run, {})
        self.unload(run)
        for number in accounts:
            self._state.delete(row_key("account", *run, number))
        return accounts.get(_INHERITED, _Account()).charged

    def close_blocks(self, run: RunId) -> None:
        """For a run that continues as new, and so will number its blocks from 1 again."""
        accounts = self._accounts.get(run, {})
        for number in accounts.keys() - {_INHERITED}:
            del accounts[number]
            self._state.delete(row_key("account", *run, number))

    # How much to grant.

    def _ration(
        self, call: CallRow, server: Registration, names: list[str]
    ) -> Usage | Failure | None:
        """An agent gets what it asks for, or all that is left once nobody else holds any."""
        if "calls" in names and self._free(call, "calls") < 1:
            return None
        if server.reserve is None:
            return {}
        wanted = server.reserve._for(len(call.request.input_json.text))
        grant = {
            name: min(wanted[name], self._left(call, name)) for name in wanted if name in names
        }
        for name, amount in grant.items():
            if wanted[name] and not amount:
                return used_up(name)
        return grant if all(self._free(call, name) >= grant[name] for name in grant) else None

    def _share(self, call: CallRow, names: list[str]) -> Usage | None:
        """Workflows that wait together divide what is free, unless others hold most of it."""
        if names and call is not self._invited:
            return None  # until the step is over, and it is known how many there are
        grant: Usage = {}
        for scope, account in self._accounts_of(call):
            for name, limit in scope.limit.amounts.items():
                sharers = self._queues[run_of(call)].sharers[scope.number]
                left = _tidy(limit - account.charged.get(name, 0))
                free = max(_tidy(left - account.reserved.get(name, 0)), 0)
                most = left * (call.share or 1)
                if free / sharers < min(left / (sharers + account.holders), most) / 2:
                    return None
                share = min(free / sharers, most)
                share = share if name == "usd" else int(share)
                grant[name] = min(grant.get(name, share), share)
        if "calls" in grant:
            if self._free(call, "calls") < 1:
                return None
            grant["calls"] = max(grant["calls"] - 1, 0)  # this call is one of them
        return grant

    def _left(self, call: CallRow, name: str) -> float:
        return self._least(call, name, reserved_too=False)

    def _free(self, call: CallRow, name: str) -> float:
        return self._least(call, name, reserved_too=True)

    def _least(self, call: CallRow, name: str, *, reserved_too: bool) -> float:
        return min(
            _tidy(
                scope.limit.amounts[name]
                - account.charged.get(name, 0)
                - (account.reserved.get(name, 0) if reserved_too else 0)
            )
            for scope, account in self._accounts_of(call)
            if name in scope.limit.amounts
        )

    # The queue.

    def _enqueue(self, call: CallRow, is_workflow: bool) -> None:
        waiting, call_id = self._queues.setdefault(run_of(call), _Queue()), call.request.call_id
        if not is_workflow:
            waiting.agents.setdefault(call.scopes[-1].number, {})[call_id] = call
        elif call_id not in waiting.workflows:
            waiting.workflows[call_id] = call
            waiting.sharers.update(scope.number for scope in call.scopes)
            self._call_the_queue(run_of(call))

    def _call_the_queue(self, run: RunId) -> None:
        if run in self._queues:
            now = self._state.world.now
            self._state.set_timer("budget queue", run, now, partial(self._admit, run))

    def _admit(self, run: RunId) -> None:
        waiting = self._queues[run]
        # Sending a call can end it, and its run, so each is looked for again in its turn.
        for queue in list(waiting.agents.values()):
            while queue and (first := next(iter(queue.values()))):
                self._invite(first)
                if first.request.call_id in queue:
                    break
        for call_id in list(waiting.workflows):
            if call := waiting.workflows.get(call_id):
                self._invite(call)

    def _invite(self, call: CallRow) -> None:
        if self._state.world.is_batch_full:  # it keeps its place in the queue
            run = run_of(call)
            self._state.set_timer("budget queue", run, AT_ONCE, partial(self._admit, run))
            return
        self._invited = call
        self._send(call)
        self._invited = None

    # The accounts.

    def _account(self, run: RunId, scope: int) -> _Account:
        return self._accounts.setdefault(run, {}).setdefault(scope, _Account())

    def _accounts_of(self, call: CallRow) -> list[tuple[Scope, _Account]]:
        return [(scope, self._account(run_of(call), scope.number)) for scope in call.scopes]

    def _hold(self, call: CallRow, sign: int) -> None:
        budget = call.request.budget
        if budget is None or not budget.can_be_spent:
            return
        change = {name: sign * amount for name, amount in budget.amounts.items()}
        for _, account in self._accounts_of(call):
            account.holders += sign
            account.reserved = add_usage(account.reserved, change) if account.holders else {}

    def _charge(self, call: CallRow, cost: Usage) -> None:
        workflow, run_id = run_of(call)
        for scope, account in self._accounts_of(call):
            if part := {name: n for name, n in cost.items() if n and name in scope.limit.amounts}:
                account.charged = add_usage(account.charged, part)
                row = AccountRow(
                    workflow=workflow, run_id=run_id, scope=scope.number, charged=account.charged
                )
                self._state.put(row_key("account", workflow, run_id, scope.number), row)


def _cost(budget: Budget, reply: Outcome | None) -> Usage:
    if reply is None:
        return budget.amounts
    if reply.charged is not None:
        return reply.charged
    failure = reply.failure
    if failure and failure.kind in _UNREPORTED and failure.may_have_happened:
        return reply.usage | {n: max(a, reply.usage.get(n, 0)) for n, a in budget.amounts.items()}
    return reply.usage


def _tidy(amount: float) -> float:
    """Sums of money must not pass a limit by a rounding error."""
    return round(amount, 12)
