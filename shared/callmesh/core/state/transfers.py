"""Big values on their way between the core and the blob store.

The core cannot wait, so whatever needs a blob asks for it, and is called back in a later step. A
value is in memory from then until its taker is done. So only so many bytes are let in at once, and
one who has been let in goes on until it asks for nothing more: a run that had to give way halfway
through its replay would begin that again, and might never get through.
"""

import itertools
from collections.abc import Callable, Hashable
from typing import NamedTuple

from callmesh.core.state.batch import AT_ONCE
from callmesh.core.state.effects import Transfer
from callmesh.core.state.timers import Timers
from callmesh.protocol.big import Big
from callmesh.protocol.blobs import BlobLost, BlobRef
from callmesh.protocol.limits import MAX_BIG_BYTES_AT_ONCE

# A value that was loaded or could not be, or the reference to one that was saved.
Transferred = Big | BlobLost | BlobRef


class _Asked(NamedTuple):
    asker: Hashable
    then: Callable[[Transferred], None]


class Transfers:
    def __init__(self, timers: Timers, begin: Callable[[Transfer], None]) -> None:
        self._timers = timers
        self._begin = begin
        self._numbers = itertools.count()
        self._under_way: dict[int, _Asked] = {}
        self._busy: set[Hashable] = set()
        self._let_in: dict[Hashable, int] = {}  # with the bytes that each has asked for
        self._waiting: dict[Hashable, Callable[[], None]] = {}

    def has(self, asker: Hashable) -> bool:
        """Whether it is yet to be called back."""
        return asker in self._busy or asker in self._waiting

    def has_let_in(self, asker: Hashable) -> bool:
        return asker in self._let_in

    def ask(
        self,
        asker: Hashable,
        what: BlobRef | Big,
        data_key: str | None,
        then: Callable[[Transferred], None],
        ask_again: Callable[[], None],
    ) -> None:
        """Loads a blob, or saves a value. If there is no room, `ask_again` is called later."""
        if self.has(asker):
            return
        if asker not in self._let_in and not self._has_room:
            self._waiting[asker] = ask_again
            return
        self._let_in[asker] = self._let_in.get(asker, 0) + what.size
        self._busy.add(asker)
        self._under_way[number := next(self._numbers)] = _Asked(asker, then)
        self._begin(Transfer(number, what, data_key))

    def on_done(self, number: int, result: Transferred) -> None:
        asker, then = self._under_way.pop(number)
        self._busy.remove(asker)
        then(result)
        if asker not in self._busy:
            del self._let_in[asker]
            self._let_next_in_soon()

    @property
    def _has_room(self) -> bool:
        return sum(self._let_in.values()) < MAX_BIG_BYTES_AT_ONCE

    def _let_next_in_soon(self) -> None:
        if self._waiting:
            self._timers.set((None, "transfers", None), AT_ONCE, self._let_next_in)

    def _let_next_in(self) -> None:
        if self._has_room:
            self._waiting.pop(next(iter(self._waiting)))()
            self._let_next_in_soon()
