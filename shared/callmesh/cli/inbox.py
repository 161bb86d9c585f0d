"""`callmesh inbox`."""

import asyncio
import getpass
import time
from typing import TYPE_CHECKING, Any

import click

from callmesh.cli import options
from callmesh.cli.output import (
    EXIT_FAILED,
    EXIT_STILL_RUNNING,
    EXIT_USAGE,
    age,
    duration,
    fail,
    print_fields,
    print_json,
    print_rows,
    say,
    shorten,
    to_json,
)
from callmesh.errors import AnswerRefused

if TYPE_CHECKING:
    from callmesh.kafka.inspector import Inspector
    from callmesh.views.questions import QuestionView

_one_question = click.argument("question_id", metavar="QUESTION")


@click.group()
def inbox() -> None:
    """See and answer what runs ask of people.

    QUESTION is a question's id, or the id or key of a run that has one question open in its tree.
    """


@inbox.command("list")
@click.option("--queue")
@click.option("--all", "closed_too", is_flag=True, help="Also those that have closed lately.")
@options.output_option
@options.with_inspector
def list_questions(mesh: "Inspector", queue: str | None, closed_too: bool, output: str) -> None:
    """List open questions, oldest first."""
    rows = [
        view.as_json()
        for view in mesh.questions(closed_too=closed_too)
        if queue in (None, view.row.queue) and (closed_too or view.row.state == "open")
    ]
    columns: dict[str, Any] = {
        "QUESTION": "id",
        "QUEUE": "queue",
        "FROM": lambda row: f"{row['capability']} {shorten(row['key'] or row['run_id'], 32)}",
        "ROOT RUN": "root",
        "AGE": lambda row: age(row["asked_at"]),
        **({"STATE": "state"} if closed_too else {}),
        "TEXT": "text",
    }
    print_rows(rows, output, columns, "No questions.")


@inbox.command()
@_one_question
@options.output_option
@options.with_inspector
def show(mesh: "Inspector", question_id: str, output: str) -> None:
    """Show a question, what came with it, and the shape of its answer."""
    view = _find(mesh, question_id)
    if output != "text":
        print_json(view.as_json(), output)
        return
    row, given = view.row, view.row.answer
    is_timed = row.state == "open" and row.deadline is not None
    print_fields(
        {
            "question": row.id,
            "queue": row.queue,
            "from": f"{row.asker.capability} {row.asker.call_id}",
            "root run": row.asker.root_id,
            "key": row.asker.key,
            "state": f"answered by {given.by}" if given else row.state,
            "asked": f"{age(row.asked_at)} ago",
            "expires in": duration((row.deadline or 0) - time.time()) if is_timed else None,
            "spent so far": ", ".join(f"{amount:,} {name}" for name, amount in row.spent.items()),
            "text": row.text,
            "input" if row.approval else "context": _pretty(row.context),
            "answer": to_json(view.shown_answer) if given else None,
            "comment": given and given.comment,
            "answer's schema": None if given else to_json(row.answer_schema),
        }
    )


@inbox.command(context_settings={"ignore_unknown_options": True})  # JSON can begin with a minus
@_one_question
@click.argument("value", metavar="JSON")
@click.option("--by", help="Who answers.  [default: your login name]")
@click.option("--comment")
@click.option("--wait", type=options.seconds, default=30, show_default=True, help="For a worker.")
@options.with_inspector
def answer(
    mesh: "Inspector",
    question_id: str,
    value: str,
    by: str | None,
    comment: str | None,
    wait: float,
) -> None:
    """Answer a question. An approval takes true or false."""
    from callmesh.client import Client

    data, view = options.parse_json(value), _find(mesh, question_id)

    async def send() -> None:
        async with Client._from(mesh.cluster.settings) as client, asyncio.timeout(wait):
            await client.answer(view.question, data, by=by or _login(), comment=comment)

    try:
        asyncio.run(send())
    except AnswerRefused as error:
        fail(error, EXIT_FAILED)
    except ValueError as error:
        fail(error, EXIT_USAGE)
    except TimeoutError:
        fail(
            f"no worker of {view.service} has read the answer yet; it waits for one. "
            f"Check it later with `callmesh inbox show {view.row.id}`",
            EXIT_STILL_RUNNING,
        )
    say(f"Answered {view.row.id}.")


def _find(mesh: "Inspector", name: str) -> "QuestionView":
    found = [view for view in _named(mesh.questions(), name) if view.row.state == "open"]
    found = found or _named(mesh.questions(closed_too=True), name)
    if not found:
        fail(f"there is no question {name}: see `callmesh inbox list`", EXIT_USAGE)
    if len(found) > 1:
        fail(f"{name} has {len(found)} questions open: name one by its id", EXIT_USAGE)
    return found[0]


def _named(views: list["QuestionView"], name: str) -> list["QuestionView"]:
    of_run = [view for view in views if name in (view.row.asker.call_id, view.row.asker.key)]
    of_run = of_run or [view for view in views if name == view.row.asker.root]
    found = [view for view in views if view.row.id == name]
    return found or [view for view in of_run if view.row.state == "open"] or of_run[-1:]


def _pretty(data: Any) -> str | None:
    return data if data is None or isinstance(data, str) else to_json(data, 2)


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        fail("this user has no login name: say who answers with --by", EXIT_USAGE)
