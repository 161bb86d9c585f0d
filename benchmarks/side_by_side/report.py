"""The figures as Markdown tables, and as a chart."""

from statistics import median

import pygal
from pygal.style import Style

from benchmarks.side_by_side.workload import STEPS_IN_A_ROW

Figures = dict[str, dict[str, float]]  # by case, then by name
Found = dict[str, list[Figures]]  # by runtime, one for each round

SIX, SIX_READ_ONLY = "callmesh, six workers", "callmesh, six workers, read-only agents"
ONE, ONE_READ_ONLY = "callmesh, one service", "callmesh, one service, read-only agents"
ONE_TWICE = "callmesh, one service, read-only, two workers"
NO_CALLS = "callmesh, a run with no calls"
RESTATE_CALLS, RESTATE_STEPS = "Restate, calls between services", "Restate, steps in one process"
DBOS = "DBOS"

_RATE, _LATENCY = ("busy", "per_second"), ("alone", "median_ms")
# Ours, the figure, and the peers whose best it is set against.
_RATIOS = {
    "Six workers, default settings: throughput": (SIX, _RATE, [RESTATE_CALLS]),
    "Six workers, read-only agents: one at a time": (SIX_READ_ONLY, _LATENCY, [RESTATE_CALLS]),
    "One service, read-only agents: throughput": (ONE_READ_ONLY, _RATE, [RESTATE_STEPS]),
    "One service, read-only, two workers: throughput": (ONE_TWICE, _RATE, [RESTATE_STEPS]),
    "One service, read-only agents: one at a time": (
        ONE_READ_ONLY,
        _LATENCY,
        [RESTATE_STEPS, DBOS],
    ),
}

_COLUMNS = {
    "Tickets a second, 256 in flight": ("busy", "per_second", 0),
    "CPU ms a ticket": ("busy", "cpu_ms", 1),
    "of that, the server": ("busy", "server_cpu_ms", 1),
    "One at a time, median ms": ("alone", "median_ms", 1),
    "1,000 at once with 1 s steps, s": ("burst", "seconds", 1),
    "Memory, MiB": ("burst", "memory_mib", 0),
}


def tables(found: Found) -> str:
    def cell(runtime: str, case: str, name: str, digits: int) -> str:
        return spread([figures[case][name] for figures in found[runtime]], digits)

    rows = [[runtime, *(cell(runtime, *how) for how in _COLUMNS.values())] for runtime in found]
    ratios = table(["callmesh", "Against", "Ratio"], _ratios(found))
    return f"{table(['', *_COLUMNS], rows)}\n\n{ratios}"


def spread(values: list[float], digits: int) -> str:
    low, middle, high = (f"{pick(values):,.{digits}f}" for pick in (min, median, max))
    return f"{middle} ({low} to {high})"


def _ratios(found: Found) -> list[list[str]]:
    rows = []
    for label, (ours, figure, peers) in _RATIOS.items():
        if theirs := {peer: _median(found, peer, *figure) for peer in peers if peer in found}:
            best = (max if figure == _RATE else min)(theirs, key=theirs.__getitem__)
            rows.append([label, best, f"{_median(found, ours, *figure) / theirs[best]:.2f}"])
    burst = _median(found, SIX, "burst", "seconds") / STEPS_IN_A_ROW
    floor = f"The floor of {STEPS_IN_A_ROW} s"
    return [*rows, ["Six workers: 1,000 at once", floor, f"{burst:.2f}"]]


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def chart(found: Found) -> bytes:
    rates = {runtime: _median(found, runtime, "busy", "per_second") for runtime in found}
    del rates[NO_CALLS]
    names = sorted(rates, key=rates.__getitem__)
    sizes = {"label_font_size": 14, "value_font_size": 14, "value_colors": ("black",)}
    style = Style(background="white", font_family="sans-serif", colors=("#5eead4",), **sizes)
    bars = pygal.HorizontalBar(style=style, js=[], height=420, show_legend=False, print_values=True)
    bars.show_x_labels = False  # each bar has its figure, and the axis has no room for them
    bars.title, bars.x_labels = "Tickets a second, with 256 in flight", names
    bars.add("", [round(rates[name]) for name in names])
    return bars.render()


def _median(found: Found, runtime: str, case: str, name: str) -> float:
    return median(figures[case][name] for figures in found[runtime])
