"""Printing. Users' text stays text: it can hold no markup, and cannot steer a terminal."""

import json
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import click

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_UNREACHABLE = 3
EXIT_STILL_RUNNING = 4
EXIT_INTERRUPTED = 130

Row = Mapping[str, Any]

# Controls, line separators, lone surrogates, and the marks that reverse the text after them.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_PIPE_WIDTH = 240
_MAX_CELL = 120

_COLOURS = {
    "green": ("completed", "answered", "serving", "active"),
    "red": ("failed", "parked", "rejected", "down"),
    "yellow": ("held", "retrying", "escalated", "paused", "cancelled"),
}


def plain(text: object, *, keep_lines: bool = False) -> str:
    def show(match: re.Match[str]) -> str:
        if match[0] in "\n\t":
            return match[0] if keep_lines else " "
        return match[0].encode("unicode_escape").decode()

    return _UNSAFE.sub(show, str(text))


def shorten(text: str, length: int = _MAX_CELL) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def styled(word: object) -> "Text":
    from rich.text import Text

    colour = next((colour for colour, words in _COLOURS.items() if word in words), "")
    return Text(shorten(plain("" if word is None else word)), style=colour)


def say(message: object) -> None:
    click.echo(plain(message), err=True)


def fail(message: object, code: int) -> NoReturn:
    say(f"callmesh: {message}")
    sys.exit(code)


def console() -> "Console":
    from rich.console import Console

    width = None if sys.stdout.isatty() else _PIPE_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)


def to_json(value: Any, indent: int | None = None) -> str:
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    return _UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def print_json(value: Any, output: str) -> None:
    click.echo(to_json(value, None if output == "jsonl" else 2).encode())


def print_rows(
    rows: Sequence[Row], output: str, columns: Mapping[str, Callable[[Row], Any] | str], empty: str
) -> None:
    """`columns` maps each heading to a field, or to a function of the row. JSON has every field."""
    if output == "json":
        print_json(rows, output)
    elif output == "jsonl":
        for row in rows:
            print_json(row, output)
    elif not rows:
        say(empty)
    else:
        cells = [[c(row) if callable(c) else row[c] for c in columns.values()] for row in rows]
        print_table(list(columns), cells)


def print_table(headings: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Only the last column is cut to fit, so that an id can always be copied whole."""
    from rich.text import Text

    lines = [[Text(heading, style="bold") for heading in headings]]
    lines += [[styled(cell) for cell in row] for row in rows]
    widths = [max(cell.cell_len for cell in column) for column in zip(*lines, strict=True)]
    screen = console()
    room = max(screen.width - sum(widths[:-1]) - 2 * len(widths[:-1]), 24)
    with screen:
        for *cells, last in lines:
            for cell, width in zip(cells, widths, strict=False):
                cell.align("left", width)
            last.truncate(room, overflow="ellipsis")
            line = Text("  ").join([*cells, last])
            line.rstrip()
            screen.print(line, soft_wrap=True)


def print_fields(fields: Row) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        if value not in (None, ""):
            text = plain(value, keep_lines=True).replace("\n", "\n" + " " * (width + 2))
            click.echo(f"{name:<{width}}  {text}")


def duration(seconds: float) -> str:
    seconds = max(seconds, 0.0)
    for unit, size in ("d", 86_400), ("h", 3600), ("min", 60), ("s", 1):
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds * 1000:.0f} ms"


def age(at: float) -> str:
    return duration(time.time() - at)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
