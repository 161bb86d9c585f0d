"""The figures as Markdown tables, and as a chart."""

from statistics import median

import pygal
from pygal.style import Style

Figures = dict[str, dict[str, float]]  # by case, then by name
Found = dict[str, list[Figures]]  # by runtime, one for each round

OURS = "callmesh"
RESTATE_CALLS, RESTATE_STEPS = "Restate, calls between services", "Restate, steps in one process"
BURST_FLOOR_SECONDS = 4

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
        values = [figures[case][name] for figures in found[runtime]]
        low, middle, high = (f"{pick(values):,.{digits}f}" for pick in (min, median, max))
        return f"{middle} ({low} to {high})"

    rows = [[runtime, *(cell(runtime, *how) for how in _COLUMNS.values())] for runtime in found]
    return f"{table(['', *_COLUMNS], rows)}\n\n{table(['callmesh', 'Ratio'], _ratios(found))}"


def _ratios(found: Found) -> list[list[str]]:
    def ratio(case: str, name: str, peer: str) -> str:
        return f"{_median(found, OURS, case, name) / _median(found, peer, case, name):.2f}"

    best = max(found.keys() - {OURS}, key=lambda peer: _median(found, peer, "busy", "per_second"))
    rows = [
        [f"Tickets a second, to the best peer ({best})", ratio("busy", "per_second", best)],
        ["CPU a ticket, to that peer", ratio("busy", "cpu_ms", best)],
    ]
    if "DBOS" in found:
        rows.append(["One at a time, to DBOS", ratio("alone", "median_ms", "DBOS")])
    burst = _median(found, OURS, "burst", "seconds") / BURST_FLOOR_SECONDS
    return [*rows, [f"1,000 at once, to the floor of {BURST_FLOOR_SECONDS} s", f"{burst:.2f}"]]


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def chart(found: Found) -> bytes:
    rates = {runtime: _median(found, runtime, "busy", "per_second") for runtime in found}
    names = sorted(rates, key=rates.__getitem__)
    sizes = {"label_font_size": 14, "value_font_size": 14, "value_colors": ("black",)}
    style = Style(background="white", font_family="sans-serif", colors=("#5eead4",), **sizes)
    bars = pygal.HorizontalBar(style=style, js=[], height=300, show_legend=False, print_values=True)
    bars.title, bars.x_labels = "Tickets a second, with 256 in flight", names
    bars.add("", [round(rates[name]) for name in names])
    return bars.render()


def _median(found: Found, runtime: str, case: str, name: str) -> float:
    return median(figures[case][name] for figures in found[runtime])
