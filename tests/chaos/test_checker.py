import json
import subprocess
import sys
from pathlib import Path

import pytest

from chaos.checker import Entry, check


def entry(value, offset=0, headers=None):
    return Entry(0, offset, json.dumps(value).encode(), headers or {})


def result(turn, square, reviewed, history, receipt, stamp=7, mirrored=7):
    output = {"id": "A", "turn": turn, "square": square, "reviewed": reviewed, "history": history}
    output |= {"receipt": receipt, "stamp": stamp, "mirrored": mirrored}
    return entry({"status": "completed", "output": output})


def letter(value, offset, topic="ns.tickets"):
    about = json.dumps({"topic": topic, "partition": 0, "offset": offset}).encode()
    return entry(value, headers={"callmesh_deadLetter": about})


TICKETS = [
    entry({"id": "A", "turn": 1, "value": 2}, 0),
    entry("no ticket", 1),
    entry({"id": "A", "turn": 2, "value": 3}, 2),
    entry({"id": "A", "turn": 1, "value": 2}, 3),
]
FIRST, SECOND = result(1, 4, None, [2], "b"), result(2, 9, 82, [2, 3], "d")
FAILED = entry({"status": "failed", "output": None})
LETTER = letter("no ticket", 1)
EFFECTS = "A/1/square a 2\nA/1/square a 2\nA/1/record b 2\nA/1/note f 7\n"
EFFECTS += "A/2/square c 3\nA/2/record d 3\nA/2/note g 7\nA/2/review e 9\n"


def judge(results=(FIRST, SECOND), letters=(LETTER,), effects=EFFECTS):
    return check(TICKETS, list(results), list(letters), effects)


def test_a_good_run_passes_with_a_repeated_ticket_and_a_repeated_execution():
    assert str(judge()) == (
        "2 valid tickets, 1 repeats, 1 invalid, 7 effects, 8 executions\n0 lost, 0 doubled, 0 wrong"
    )


@pytest.mark.parametrize(
    ("logs", "problems"),
    [
        ({"results": [FIRST]}, {"lost"}),
        ({"results": [FIRST, SECOND, FIRST]}, {"doubled"}),
        ({"results": [FIRST, FIRST]}, {"lost", "doubled"}),
        ({"results": [FIRST, FAILED]}, {"lost", "wrong"}),
        ({"results": [FIRST, result(2, 8, 82, [2, 3], "d")]}, {"wrong"}),
        ({"results": [FIRST, result(2, 9, None, [2, 3], "d")]}, {"wrong"}),
        ({"results": [FIRST, result(2, 9, 82, [3], "d")]}, {"wrong"}),
        ({"results": [FIRST, result(2, 9, 82, [2, 3], "b")]}, {"wrong"}),
        ({"results": [FIRST, SECOND, result(3, 9, 82, [2, 3], "d")]}, {"wrong"}),
        ({"results": [FIRST, result(2, 9, 82, [2, 3], "d", mirrored=8)]}, {"wrong"}),
        ({"results": [FIRST, result(2, 9, 82, [2, 3], "d", stamp=8, mirrored=8)]}, {"wrong"}),
        ({"effects": EFFECTS + "A/1/note f 8\n"}, {"effects of steps that were rolled back"}),
        ({"letters": []}, {"lost"}),
        ({"letters": [LETTER, LETTER]}, {"doubled"}),
        ({"letters": [letter("other bytes", 1)]}, {"wrong"}),
        ({"letters": [LETTER, letter("a valid ticket", 0)]}, {"stray dead letters"}),
        ({"letters": [LETTER, letter("a call", 1, "ns.agents.requests")]}, {"stray dead letters"}),
        ({"effects": EFFECTS + "A/1/square z 2\n"}, {"effects under several call ids"}),
        ({"effects": EFFECTS.replace("review e", "review a")}, {"call ids of several effects"}),
        ({"effects": EFFECTS.replace("A/2/review e 9\n", "")}, {"missing effects"}),
        ({"effects": EFFECTS + "A/1/review z 4\n"}, {"stray effects"}),
    ],
)
def test_each_broken_promise_is_caught(logs, problems):
    assert judge(**logs).problems.keys() == problems


def test_the_checker_and_its_reader_import_nothing_of_callmesh():
    code = "import sys, chaos.checker, chaos.topics; sys.exit('callmesh' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent.parent, check=True)
