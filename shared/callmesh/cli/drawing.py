"""Call trees and events, for a terminal."""

import time
from collections.abc import AsyncIterator

import click
from rich.console import Console
from rich.live import Live
from rich.text import Text
from rich.tree import Tree

from callmesh.cli.output import console, counted, duration, plain, shorten, styled
from callmesh.protocol.events import Event
from callmesh.views.tree import CallNode, GrowingTree

_MAX_CHILDREN = 200


def print_tree(root: CallNode) -> None:
    console().print(_drawn(root), no_wrap=True, overflow="ellipsis")


async def follow(call_id: str, events: AsyncIterator[Event], *, stderr: bool) -> None:
    """Redraws the tree in a terminal. Anywhere else, it writes a line for each event."""
    screen = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not screen.is_terminal:
        async for event in events:
            click.echo(plain(event_line(event)), err=stderr)
        return
    tree = GrowingTree(call_id)

    def draw() -> Tree | Text:
        return _drawn(tree.root) if tree.root else Text("waiting for a worker", style="dim")

    with Live(console=screen, get_renderable=draw, refresh_per_second=8, redirect_stdout=False):
        async for event in events:
            tree.add(event)


def _drawn(root: CallNode) -> Tree:
    tree = Tree(_label(root), guide_style="dim")
    _grow(tree, root)
    return tree


def _grow(branch: Tree, node: CallNode) -> None:
    # Of a run that lasts, the latest calls matter most.
    shown = node.children[-_MAX_CHILDREN:] if node.continued else node.children[:_MAX_CHILDREN]
    more = len(node.children) - len(shown)
    if node.continued and (more or node.calls_left_out):
        branch.add(Text("earlier calls are left out", style="dim"))
    for child, following in zip(shown, [*shown[1:], None], strict=False):
        _grow(branch.add(_label(child)), child)
        if (following.round if following else node.continued) != child.round:
            branch.add(Text("continued as new", style="dim"))
    if more and not node.continued:
        branch.add(Text(f"and {more:,} more; -o json has them all", style="dim"))


def _label(node: CallNode) -> Text:
    took = duration((node.ended_at or time.time()) - node.called_at)
    attempts = f", {node.attempts} attempts" if node.attempts > 1 else ""
    label = Text.assemble((plain(node.capability), "bold"), "  ", styled(node.status))
    label.append(f"  {took}{attempts}")
    if node.continued:
        label.append(f", continued {counted(node.continued, 'time')}")
    detail = node.failure.message if node.failure else node.output
    if detail := detail or node.streamed or (node.notes[-1] if node.notes else None):
        label.append(f"  {shorten(plain(detail), 160)}", style="dim")
    if node.steps:
        label.append(f"\nsteps: {plain(', '.join(node.steps))}", style="dim")
    label.no_wrap, label.overflow = True, "ellipsis"
    return label


def event_line(event: Event) -> str:
    detail = event.failure.message if event.failure else event.text or event.output or event.input
    if event.kind == "continued":
        return f"{event.capability} continued as new"
    attempt = f" (attempt {event.attempt})" if event.attempt > 1 else ""
    return f"{event.capability} {event.kind}{attempt}" + (f": {shorten(detail)}" if detail else "")
