"""Simulated time: what is due when, and a transcript of what happened."""

import heapq
import itertools
from functools import partial

from callmesh.protocol.records import Record

# On a record that is in the log twice, so that the auditor counts it once.
COPY_HEADER = ("simulation_copy", b"1")
_SHOWN_BYTES = 400


class Clock:
    def __init__(self, log):
        self._log = log
        self._began = log.now
        self._due = []
        self._numbers = itertools.count()
        self._notes = []

    @property
    def elapsed(self):
        return self._log.now - self._began

    def after(self, seconds, action, *arguments):
        due = self._log.now + max(seconds, 0)
        heapq.heappush(self._due, (due, next(self._numbers), partial(action, *arguments)))

    def tick(self):
        """Does the next thing that is due. False if nothing ever will be."""
        if not self._due:
            return False
        self._log.now, _, action = heapq.heappop(self._due)
        action()
        return True

    def note(self, who, *words):
        # Most transcripts are never read, so the words become text only on demand.
        self._notes.append((self.elapsed, who, words))

    def transcript(self):
        return "\n".join(
            f"{at:10.3f} {who:9} {' '.join(map(_show, words))}" for at, who, words in self._notes
        )


def _show(word):
    if not isinstance(word, Record):
        return str(word)
    text = (word.value or b"deleted").decode(errors="replace").replace('"', "")
    key = f" {word.key.decode()}" if word.topic.endswith((".state", ".history")) else ""
    return f"{word.topic}[{word.partition}]@{word.offset}{key} {text[:_SHOWN_BYTES]}"
