"""Where each row belongs, and the indexes and tallies that it appears in.

All of that follows from the row alone. So a store that is rebuilt from the changelogs has the same
indexes as the one that was lost, and none of them needs to be written to Kafka.

| Index | Has | In the order of |
|---|---|---|
| `resident` | What an owner keeps in memory | Acceptance |
| `line/<line>/<capability>` | Dormant work that waits for room, or sleeps | When it is ready |
| `share/<line>/<capability>/<share>` | The same, for a tenant or a priority | When it is ready |
| `due` | Dormant work, open questions, schedules, and mailboxes of ended runs | Their time |
| `expiry` | Rows that expire | Their time |
| `parked`, `unapproved/<capability>` | Dormant work that new code may get going | Acceptance |
| `turn/<capability>/<key>` | A key's open runs | Acceptance |
| `parts/<capability>/<id>` | A run's calls and accounts | Key |
| `asked/<capability>/<id>` | Its open questions | Key |
| `asks/<capability>/<id>` | The signals that it has yet to answer | Key |
| `declared` | Schedules that came from code | Key |
| `listed/<group>`, `keyed/<key>` | What `runs list` shows | Newest first |
| `deferred/<lane>`, `unreadable` | Those rows | Key |
| `deferred_for/<capability>/<id>` | Deferred signals and commands, not yet passed on | Key |
| `unopened/<capability>` | Requests that wait for a big input | Key |
| `under/<data key>` | What an erasure must find. Calls and journals go with their runs. | Key |
| `erasures` | Those that are unfinished | Key |

One more follows from a row's record instead: `outdated` has the keys that need a new one.
"""

import struct

from callmesh.protocol.messages import Addressed, AnySteering, Request
from callmesh.protocol.names import Changelog
from callmesh.protocol.rows import (
    AccountRow,
    AskRow,
    CallRow,
    DeferredRow,
    DetachedRow,
    EarlyRow,
    EntryRow,
    ErasureRow,
    Expiring,
    ForwardRow,
    JobRow,
    MailboxRow,
    QuestionRow,
    Row,
    RunRow,
    ScheduleRow,
    row_key,
)
from callmesh.protocol.steps import ConversationRow

# A stored index is thrown away unless it was built by this same version of the rules.
INDEX_VERSION = 2

SHARED_LINES = "share/"
FEW_AND_TIMED = "expiry", "due", "line/"
TIMED = *FEW_AND_TIMED, SHARED_LINES
_TIME = struct.Struct(">d")  # its bytes sort as the numbers do, from zero up


def changelog_of(row: Row) -> Changelog:
    """History is what open work never needs, so that a new owner can serve before it is read."""
    if not isinstance(row, Expiring) or row.expires_at is None:
        return "history" if type(row) is ConversationRow else "state"
    is_granted = isinstance(row, QuestionRow) and row.approval and row.is_granted
    return "state" if is_granted or isinstance(row, EarlyRow | ForwardRow) else "history"


def entries_of(row: Row, changelog: Changelog) -> list[str]:
    """Each is `<index> <sort key>`, or `#<tally>`."""
    entries = _entries_by_kind(row, changelog)
    holder = row.request if isinstance(row, RunRow | JobRow) else row
    if (data_key := getattr(holder, "data_key", None)) and not isinstance(row, CallRow | EntryRow):
        entries.append(f"{under(data_key)} -")
    return entries


def _entries_by_kind(row: Row, changelog: Changelog) -> list[str]:
    match row:
        case CallRow():
            return [f"{row_key('parts', row.workflow, row.request.parent)} -"]
        case RunRow() | JobRow():
            entries = _of_work(row)
        case AccountRow():
            return [f"{row_key('parts', row.workflow, row.run_id)} -"]
        case QuestionRow(state="open"):
            entries = [f"{asked_by(row.asker)} -", "#questions", *_due(row.deadline)]
        case DetachedRow():
            return [f"resident {0:019}"]
        case DeferredRow():
            return _of_deferred(row)
        case EarlyRow():
            entries = ["#early"]
        case _:
            entries = _of_other_kinds(row)
    if isinstance(row, Expiring) and row.expires_at is not None:
        entries.append(f"expiry {time_key(row.expires_at)}")
        if changelog_of(row) != changelog:
            entries.append("#misplaced")
    return entries


def _of_other_kinds(row: Row) -> list[str]:
    match row:
        case ErasureRow():
            return ["erasures -"]
        case AskRow():
            return [f"{asks_of(row.workflow, row.run_id)} -", "#asks"]
        case MailboxRow():
            return ["#mailboxes", *_due(row.give_up_at)]
        case ScheduleRow():
            return ["#schedules", *_due(row.due_at), *(["declared -"] if row.declared else [])]
    return []


def _due(when: float | None) -> list[str]:
    return [] if when is None else [f"due {time_key(when)}"]


def _of_work(row: RunRow | JobRow) -> list[str]:
    request, dormant, entries = row.request, row.dormant, []
    is_run = isinstance(row, RunRow)
    if is_run or request.parent is None:
        group = row.outcome.status if row.outcome else dormant.status if dormant else "resident"
        age = newest_first(row.accepted_at)
        entries += [f"listed/{group} {age}", f"#{row.type}/{group}/{request.capability}"]
        if request.key is not None:
            entries.append(f"{row_key('keyed', request.key)} {age}")
    if row.outcome is not None:
        return entries
    if is_run and request.key is not None and request.not_before is None:
        entries.append(f"{turn_of(request)} {row.order:019}")
    if dormant is None:
        return [*entries, f"resident {row.order:019}"]
    if dormant.line is not None:
        line = line_index(dormant.line, request.capability, dormant.share)
        entries.append(f"{line} {time_key(dormant.ready_at or 0)}{row.order:019}")
        entries.append(f"#{line_index(dormant.line, request.capability, None)}")
    entries += _due(dormant.due_at)
    if dormant.queued:
        entries.append(f"#queued/{request.capability}")
    if dormant.status == "parked" or dormant.unapproved:
        halted = "parked" if dormant.status == "parked" else f"unapproved/{request.capability}"
        entries += [f"{halted} {row.order:019}", f"#{halted}"]
    return entries


def _of_deferred(row: DeferredRow) -> list[str]:
    if row.unopened:
        index = unopened_for(row.message.capability)
        return [f"{index} -", f"#{index}", "#deferred/unopened"]
    entries = [f"deferred/{row.lane} -", f"#deferred/{row.lane}"]
    if isinstance(row.message, AnySteering) and not row.message.relayed:
        entries.append(f"{deferred_for(row.message)} -")
    return entries


def line_index(line: str, capability: str, share: str | None) -> str:
    return f"{SHARED_LINES}{line}/{capability}/{share}" if share else f"line/{line}/{capability}"


def unopened_for(capability: str) -> str:
    return f"unopened/{capability}"


def under(data_key: str) -> str:
    return f"under/{data_key}"


def turn_of(request: Request) -> str:
    return row_key("turn", request.capability, request.key)


def asked_by(request: Request) -> str:
    return row_key("asked", request.capability, request.call_id)


def asks_of(workflow: str, run_id: str) -> str:
    return row_key("asks", workflow, run_id)


def deferred_for(work: Addressed) -> str:
    return row_key("deferred_for", work.capability, work.call_id)


def time_key(seconds: float) -> str:
    return _TIME.pack(max(0.0, seconds)).hex()


def time_in(sort_key: str) -> float:
    seconds: float = _TIME.unpack(bytes.fromhex(sort_key[:16]))[0]
    return seconds


def newest_first(seconds: float) -> str:
    return f"{int(time_key(seconds), 16) ^ (2**64 - 1):016x}"
