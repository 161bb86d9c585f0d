"""Random plans for the workflows, and the endings that each plan allows."""

import itertools
import re

from simulation.features import PRIORITIES
from simulation.services import AGENTS, READ_ONLY

SIGNAL_VALUE = "signalled"

# How an agent treats an input, which is `<name>:<habit>`, and how often each comes up.
_HABITS = {"fine": 24, "slow": 6, "flaky": 4, "hangs_once": 2, "away": 4, "mended": 3}
_HABITS |= {"refuses": 2, "broken": 2, "hangs": 1, "poison": 0.4}
_AGENTS = {"plain": 4, "batched": 2, "rated": 2, "inhouse": 2, "guarded": 1}
_AGENTS |= {"lookup": 2, "scan": 1, "peek": 3, "metered": 1}
_FAILS_AS = {"refuses": "terminal", "broken": "error", "mended": "error"}
_FAILS_AS |= {"hangs": "attempt_timeout", "poison": "crashed"}
_SHAPES = {"agent": 8, "in_turn": 3, "gather": 3, "group": 3, "workflow": 4, "timeout": 2}
_SHAPES |= {"sleep": 1, "catch": 2, "finally": 2, "endless": 1}
_SHAPES |= {"ask": 1.5, "publish": 1, "budget": 2, "chain": 4}
_ALWAYS_GIVES = {"sleep": "slept", "publish": "published", "receive": SIGNAL_VALUE}
_ALWAYS_GIVES |= {"collect": "collected", "detach": "detached"}
_BUDGETS = [{"tokens": 15}, {"tokens": 50}, {"calls": 2}, {"calls": 6}, {"seconds": 4}]


def pick(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]


class Planner:
    def __init__(self, rng, name, mark_for, features, *, can_delay):
        self._rng, self._mark_for, self._features = rng, mark_for, features
        self._shapes = _SHAPES | {"detach": 10} if can_delay else _SHAPES
        self._names = (f"{name}.{number}" for number in itertools.count(1))

    def plan(self, depth, *, under_key):
        rng = self._rng

        def inner():
            return self.plan(depth - 1, under_key=under_key)

        match shape := pick(rng, self._shapes) if depth else "agent":
            case "in_turn" | "gather" | "group":
                return [shape, inner(), inner()]
            case "workflow":
                return self._workflow_call(depth - 1, under_key)
            case "timeout":
                return [shape, self._seconds(), inner()]
            case "sleep" | "ask" | "publish" | "chain" | "detach":
                return self._leaf(shape)
            case "catch" | "budget":
                return [shape, *([rng.choice(_BUDGETS)] if shape == "budget" else []), inner()]
            case "finally":
                return [shape, inner(), self.agent_call(rng.choice(["fine", "slow"]), {})]
            case "endless":  # only a cancellation ends this handler
                call = ["call", "patient", f"{next(self._names)}:endless", {}]
                return ["timeout", self._seconds(), call]
        options = self._options() | ({"fallback": True} if rng.random() < 0.2 else {})
        return self.agent_call(pick(rng, _HABITS), options)

    def maybe_continue(self, plan, *, under_key):
        """For a run's whole plan: it may do other things first, and continue as new after each."""
        while self._features.lasting and self._rng.random() < 0.45:
            plan = ["again", self.plan(self._rng.randint(0, 1), under_key=under_key), plan]
        return plan

    def priority(self):
        is_given = self._features.fairness and self._rng.random() < 0.3
        return self._rng.choice(PRIORITIES) if is_given else None

    def _leaf(self, shape):
        if shape == "sleep":
            return [shape, self._seconds()]
        if shape == "detach":
            agent = self._rng.choice(["plain", "inhouse", "lookup", "batched"])
            return [shape, agent, f"{next(self._names)}:fine", self._seconds()]
        if shape == "chain":
            first, second = self._rng.choice(READ_ONLY), pick(self._rng, _AGENTS)
            return [shape, next(self._names), first, second]
        seconds = [self._rng.choice([None, self._seconds()])] if shape == "ask" else []
        return [shape, next(self._names), *seconds]

    def agent_call(self, habit=None, options=None):
        capability = pick(self._rng, _AGENTS)
        value = f"{next(self._names)}:{habit or pick(self._rng, _HABITS)}"
        return ["call", capability, value, options or {}]

    def _workflow_call(self, depth, under_key):
        # A keyed run that calls another may wait for its own key, or for a key that waits for it.
        keyed = self._rng.random() < (0.15 if under_key else 0.3)
        order = {
            "name": next(self._names),
            "key": self._rng.choice("ab"),
            "plan": self.plan(depth, under_key=under_key or keyed),
        }
        order["plan"] = self.maybe_continue(order["plan"], under_key=under_key or keyed)
        order |= self._mark_for(order["name"])
        return ["call", "keyed" if keyed else "child", order, self._options()]

    def _options(self):
        options = {"timeout": self._seconds()} if self._rng.random() < 0.2 else {}
        options |= {"watch": True} if self._rng.random() < 0.3 else {}
        options |= {"priority": priority} if (priority := self.priority()) else {}
        return options | ({"hold": True} if self._rng.random() < 0.2 else {})

    def _seconds(self):
        return self._rng.choice([0.1, 1, 4, 15])


def endings(plan, may_crash, budgeted=False):
    """The outputs that the plan may give, and the kinds of failure."""
    match plan:
        case ["call", capability, value, options]:
            return _call_endings(capability, value, options, may_crash, budgeted)
        case ["in_turn" | "gather" | "group" | "finally" as shape, first, second]:
            left, failures = endings(first, may_crash, budgeted)
            right, more = endings(second, may_crash, budgeted)
            both = {f"{a} {b}" for a in left for b in right}
            return left if shape == "finally" else both, failures | more
        case ["again", first, rest]:
            outputs, failures = endings(rest, may_crash, budgeted)
            return outputs, failures | endings(first, may_crash, budgeted)[1]
        case ["timeout", _, inner]:
            outputs, failures = endings(inner, may_crash, budgeted)
            return outputs | {"late"}, failures
        case ["catch", inner]:
            outputs, failures = endings(inner, may_crash, budgeted)
            return outputs | {f"caught-{kind}" for kind in failures}, set()
        case ["chain", name, *agents]:
            calls = [_call_endings(each, name, {}, may_crash, budgeted) for each in agents]
            return {"chained"}, calls[0][1] | calls[1][1]
        case ["ask", name, seconds]:
            return {f"answer({name})", *(["unanswered"] if seconds else [])}, _budget(budgeted)
        case ["budget", _, inner]:
            return endings(inner, may_crash, True)
    return {_ALWAYS_GIVES[plan[0]]}, set()


def _call_endings(capability, value, options, may_crash, budgeted):
    if capability in AGENTS:
        habit = value.partition(":")[2]
        failures = {_FAILS_AS[habit]} if habit in _FAILS_AS else set()
        never = habit == "endless" or (failures and habit != "mended")
        outputs = set() if never else {answer(capability, value)}
        if options.get("fallback"):
            outputs.add(answer("spare", value))
            failures -= {"error", "attempt_timeout"}
    else:
        outputs, failures = endings(value["plan"], may_crash, budgeted)
    failures |= {"timeout"} if "timeout" in options else set()
    failures |= {"guarded": {"denied"}, "keyed": {"deadlock"}}.get(capability, set())
    failures |= _budget(budgeted)
    return outputs, failures | ({"crashed"} if may_crash else set())


def _budget(budgeted):
    return {"budget", "lost"} if budgeted else set()


def answer(capability, value):
    return f"{capability}({value})"


def stamp_in(output):
    """What an agent adds to its answer to a `stamped` input. No two executions add the same."""
    return re.search(r"(#\d+)?$", output)[0]
