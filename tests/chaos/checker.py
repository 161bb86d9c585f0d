"""Judges a run by its input, results, dead letters and effects. It imports nothing of callmesh."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple


class Entry(NamedTuple):
    """One committed record of a topic."""

    partition: int
    offset: int
    value: bytes | None
    headers: dict[str, bytes]
    key: bytes | None = None


@dataclass
class Verdict:
    counts: Counter[str] = field(default_factory=Counter)
    problems: dict[str, list[str]] = field(default_factory=dict)

    def note(self, kind: str, what: object) -> None:
        self.problems.setdefault(kind, []).append(str(what))

    def __str__(self) -> str:
        kinds = dict.fromkeys(["lost", "doubled", "wrong", *self.problems])
        lines = [
            ", ".join(f"{count:,} {name}" for name, count in self.counts.items()),
            ", ".join(f"{len(self.problems.get(kind, ())):,} {kind}" for kind in kinds),
        ]
        lines += [f"  {kind}, such as {found[0][:400]}" for kind, found in self.problems.items()]
        return "\n".join(lines)


def check(
    tickets: list[Entry], results: list[Entry], letters: list[Entry], effect_log: str
) -> Verdict:
    """`tickets` are in order within each partition, and those with one id share a partition."""
    verdict = Verdict()
    answers, invalid = _work_out(tickets)
    verdict.counts["valid tickets"] = len(answers)
    verdict.counts["repeats"] = len(tickets) - len(answers) - len(invalid)
    verdict.counts["invalid"] = len(invalid)
    call_ids, inputs = _check_effects(verdict, answers, effect_log)
    _check_results(verdict, answers, results, call_ids, inputs)
    _check_letters(verdict, invalid, letters)
    return verdict


def _work_out(tickets):
    answers, invalid, histories = {}, {}, defaultdict(list)
    for entry in tickets:
        match _json(entry.value):
            case {"id": str(name), "turn": int(turn), "value": int(value)}:
                if (name, turn) not in answers:
                    histories[name].append(value)
                    answers[name, turn] = {
                        "id": name,
                        "turn": turn,
                        "square": value**2,
                        "reviewed": None if value % 3 else value**4 + 1,
                        "history": list(histories[name]),
                    }
            case _:
                invalid[entry.partition, entry.offset] = entry.value
    return answers, invalid


def _check_effects(verdict, answers, effect_log):
    """Returns the call id of each effect, and its input."""
    lines, ids_of, inputs_of = effect_log.splitlines(), defaultdict(set), defaultdict(set)
    for line in lines:
        effect, call_id, value = line.split()
        ids_of[effect].add(call_id)
        inputs_of[effect].add(int(value))
    verdict.counts["effects"], verdict.counts["executions"] = len(ids_of), len(lines)
    wanted = {
        f"{name}/{turn}/{step}"
        for (name, turn), answer in answers.items()
        for step in ("square", "record", "note", "review")
        if step != "review" or answer["reviewed"] is not None
    }
    for effect in sorted(wanted - ids_of.keys()):
        verdict.note("missing effects", effect)
    for effect in sorted(ids_of.keys() - wanted):
        verdict.note("stray effects", effect)
    for effect, ids in ids_of.items():
        if len(ids) > 1:
            verdict.note("effects under several call ids", f"{effect}: {sorted(ids)}")
        if len(inputs_of[effect]) > 1:
            verdict.note("effects of steps that were rolled back", f"{effect}: {inputs_of[effect]}")
    for call_id, uses in Counter(each for ids in ids_of.values() for each in ids).items():
        if uses > 1:
            verdict.note("call ids of several effects", call_id)
    return [{effect: min(found) for effect, found in of.items()} for of in (ids_of, inputs_of)]


def _check_results(verdict, answers, results, call_ids, inputs):
    seen = Counter()
    for entry in results:
        result = _json(entry.value) or {}
        output = result.get("output") or {}
        name, turn = output.get("id"), output.get("turn")
        if result.get("status") != "completed" or (name, turn) not in answers:
            verdict.note("wrong", entry.value)
            continue
        seen[name, turn] += 1
        wanted = answers[name, turn] | {"receipt": call_ids.get(f"{name}/{turn}/record")}
        wanted |= dict.fromkeys(["stamp", "mirrored"], inputs.get(f"{name}/{turn}/note"))
        if output != wanted:
            verdict.note("wrong", f"{output}, not {wanted}")
    _check_once(verdict, answers, seen, "the result of ticket")


def _check_letters(verdict, invalid, letters):
    seen = Counter()
    for entry in letters:
        about = _json(entry.headers.get("callmesh_deadLetter")) or {}
        place = about.get("partition"), about.get("offset")
        if place in invalid and about.get("topic", "").endswith(".tickets"):
            seen[place] += 1
            if entry.value != invalid[place]:
                verdict.note("wrong", f"the dead letter of {place} holds {entry.value}")
        else:
            verdict.note("stray dead letters", about.get("failure") or entry.value)
    _check_once(verdict, invalid, seen, "the dead letter of record")


def _check_once(verdict, wanted, seen, what):
    for name in wanted:
        if seen[name] != 1:
            verdict.note("doubled" if seen[name] else "lost", f"{what} {name}")


def _json(value):
    try:
        return json.loads(value or b"")
    except ValueError:
        return None
