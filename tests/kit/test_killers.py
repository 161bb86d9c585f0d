"""A call that kills its worker is found among long calls, while other work goes on."""

import itertools

import pytest

from callmesh.core.agents.suspects import VERDICT_SECONDS
from kit.fleet import Fleet, tools

INNOCENTS, LONG_SECONDS = 12, 20


class Scene:
    """An input says how its handler goes: `kills 5` and `long 20` are in seconds."""

    def __init__(self):
        self.fleet = Fleet(tools(attempt_timeout=None))
        self.worker = self.fleet.start().take_over()
        self.deaths, self.longest_wait = 0, 0.0
        self.answered = [0]  # quick calls, by each worker
        self._asked_at = {}
        self._numbers = itertools.count()

    def run(self, seconds, until=lambda: False, *, quick_calls=True):
        for _ in range(seconds * 2):
            if quick_calls:
                text = f"quick 0 {next(self._numbers)}"
                self._asked_at[text] = self.fleet.log.now
                self.fleet.ask(text)
            if self.fleet.run(0.5, until=self._is_killed):
                self.kill()
            if until():
                return

    def kill(self):
        self.deaths += 1
        self.worker.die()
        self.answered.append(0)
        self._asked_at.clear()
        self.worker = self.fleet.start().take_over()

    def _is_killed(self):
        now = self.fleet.log.now
        for text in list(self.worker.running):
            habit, seconds, *_ = text.split()
            if now >= self.fleet.began_at[text] + float(seconds):
                if habit == "kills":
                    return True
                self.worker.finish(text)
                if text in self._asked_at:
                    self.answered[-1] += 1
                    self.longest_wait = max(self.longest_wait, now - self._asked_at[text])
        return False

    def failures(self):
        return {text: kind for text, kind in self.fleet.endings.items() if kind}

    def has_ended(self, texts):
        rows = self.worker.host.table.partitions[0]
        return all(
            b'"outcome"' in (rows.get(f"job/work/{t.replace(' ', '%20')}") or b"") for t in texts
        )


@pytest.mark.parametrize(
    ("killers", "most_deaths"),
    [(["kills 0"], 4), (["kills 3"], 7), (["kills 15"], 8), (["kills 0", "kills 0.1"], 6)],
)
@pytest.mark.parametrize("place", [0, INNOCENTS // 2, INNOCENTS])
def test_only_killers_fail_and_quick_calls_are_answered_meanwhile(killers, most_deaths, place):
    scene = Scene()
    texts = [f"long {LONG_SECONDS} {number}" for number in range(INNOCENTS)]
    texts[place:place] = killers
    for text in texts:
        scene.fleet.ask(text)
    scene.run(600, until=lambda: scene.has_ended(texts))
    assert scene.has_ended(texts)
    assert scene.failures() == dict.fromkeys(killers, "crashed")
    assert scene.deaths <= most_deaths
    assert scene.longest_wait <= 2.2
    assert len(killers) > 1 or all(scene.answered[1:])


def test_an_endless_call_is_not_blamed_for_one_killer_after_another():
    scene = Scene()
    scene.fleet.ask("long 9999")
    killers = [f"kills 0 {number}" for number in range(3)]
    for text in killers:
        scene.run(10)
        scene.fleet.ask(text)
        scene.run(200, until=lambda text=text: scene.has_ended([text]))
    assert scene.failures() == dict.fromkeys(killers, "crashed")


def test_an_endless_call_is_not_blamed_for_killers_that_spend_and_so_run_only_once():
    scene = Scene()
    scene.fleet.ask("long 9999")
    killers = [f"kills 0 {number}" for number in range(6)]
    for text in killers:
        scene.run(10, quick_calls=False)
        scene.fleet.ask(text, tokens=10)
    scene.run(60, quick_calls=False)
    assert scene.failures() == dict.fromkeys(killers, "lost")


def test_a_killer_that_runs_on_through_a_rebalance_gets_no_other_call_blamed():
    scene = Scene()
    texts = ["long 60", "kills 1.5"]
    for text in texts:
        scene.fleet.ask(text)
    scene.run(60, until=lambda: scene.fleet.starts["kills 1.5"] == 3, quick_calls=False)
    assert list(scene.worker.running) == ["kills 1.5"]
    scene.fleet.run(0.8)
    scene.worker.let_go()
    scene.worker.take_over()
    scene.run(300, until=lambda: scene.has_ended(texts), quick_calls=False)
    assert scene.failures() == {"kills 1.5": "crashed"}


def test_a_slow_killer_is_found_though_a_rebalance_comes_during_each_of_its_trials():
    scene = Scene()
    scene.fleet.ask("kills 15")
    for deaths in range(1, 6):
        scene.run(30, until=lambda deaths=deaths: scene.deaths == deaths, quick_calls=False)
        scene.run(9, quick_calls=False)
        scene.worker.let_go()
        scene.worker.take_over()
    scene.run(60, quick_calls=False)
    assert (scene.failures(), scene.deaths) == ({"kills 15": "crashed"}, 5)


def test_a_suspect_that_runs_on_through_rebalances_is_not_blamed_for_killers_that_spend():
    scene = Scene()
    scene.fleet.ask("long 9999")
    for number in range(6):
        scene.run(10, quick_calls=False)
        scene.worker.let_go()
        scene.worker.take_over()
        scene.fleet.ask(f"kills 0 {number}", tokens=10)
        scene.run(1, quick_calls=False)
    scene.run(60, quick_calls=False)
    assert (scene.deaths, scene.failures().get("long 9999")) == (6, None)


def test_a_deploy_that_stops_a_suspect_keeps_the_weight_of_earlier_deaths():
    scene = Scene()
    scene.fleet.ask("kills 15")
    scene.run(200, until=lambda: scene.deaths == 4, quick_calls=False)
    scene.run(9, quick_calls=False)
    scene.worker.let_go()
    scene.worker.exit()
    scene.worker = scene.fleet.start().take_over()
    scene.run(200, until=scene.failures, quick_calls=False)
    assert (scene.failures(), scene.deaths) == ({"kills 15": "crashed"}, 5)


def test_the_registry_says_that_suspects_are_being_isolated():
    scene = Scene()
    scene.fleet.ask("kills 0")
    scene.run(20)
    assert scene.fleet.notes == ["isolating 1 suspect, to find what killed a worker"]
    scene.run(90)
    assert scene.fleet.notes == []


@pytest.mark.parametrize("has_history", [True, False], ids=["format 2", "format 1"])
@pytest.mark.parametrize("wakes", [True, False])
def test_workers_that_only_stalled_take_back_their_evidence(wakes, has_history):
    fleet = Fleet(tools(attempt_timeout=None), has_history=has_history)
    worker = fleet.start().take_over()
    fleet.ask("innocent")
    for _ in range(3):
        assert fleet.run(10, until=lambda worker=worker: worker.running)
        worker.is_stalled = True
        worker = fleet.start().take_over()
    fleet.run(VERDICT_SECONDS / 2)
    if wakes:
        fleet.workers[0].is_stalled = False
        fleet.workers[0].recover()
    fleet.run(VERDICT_SECONDS)
    assert fleet.endings == ({} if wakes else {"innocent": "crashed"})


def test_recoveries_make_no_suspect():
    fleet = Fleet(tools())
    worker = fleet.start().take_over()
    fleet.ask("long")
    for _ in range(10):
        fleet.run(2)
        worker.recover()
        worker.take_over()
    fleet.run(2 * VERDICT_SECONDS)
    assert (fleet.starts, fleet.endings, fleet.notes) == ({"long": 1}, {}, [])
