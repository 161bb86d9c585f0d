"""What a ticket's own words say about its priority."""

import re
from typing import get_args

from callmesh_triage.capabilities import Priority

_LEVELS: tuple[Priority, ...] = get_args(Priority)


def _any_of(*phrases: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{'|'.join(phrases)})\b")


_HURRY = _any_of(
    "urgent(?:ly)?", "emergency", "asap", "as soon as possible", "immediately", "right away"
)
_HARM = _any_of(
    "stolen", "fraud(?:ulent)?", "hacked", "scam(?:med)?", "unauthori[sz]ed", "stranded",
    "breach(?:ed)?", "outage", "data loss",
)  # fmt: skip
_CALM = _any_of(
    "no (?:rush|hurry)", "(?:not|isn't|nothing) (?:very |that )?urgent", "just curious",
    "out of curiosity", "low priority",
)  # fmt: skip
_NEGATED = re.compile(r"(?:\b(?:no|not|never|nothing)|n't) (?:\w+ ){0,2}$")


def priority(usual: Priority, text: str) -> Priority:
    """Harm makes it high at least. Hurry raises it a step; calm, without harm, lowers it one."""
    text = _plain(text)
    level = _LEVELS.index(usual)
    harm = _affirms(_HARM, text)
    if harm:
        level = max(level, _LEVELS.index("high"))
    if _affirms(_HURRY, text):
        level += 1
    elif _CALM.search(text) and not harm:
        level -= 1
    return _LEVELS[min(max(level, 0), len(_LEVELS) - 1)]


def _plain(text: str) -> str:
    return " ".join(text.casefold().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").split())


def _affirms(pattern: re.Pattern[str], text: str) -> bool:
    return any(
        not _NEGATED.search(text, max(0, match.start() - 40), match.start())
        for match in pattern.finditer(text)
    )
