"""Which programs of one launch have touched each cell of a storage, to find two that nothing orders."""

from typing import NamedTuple

import numpy as np

from opsem.frontends.triton.ir import Location
from opsem.frontends.triton.running.tiles import Array

READS, WRITES, UPDATES = "reads", "writes", "updates atomically"
_CONFLICTS = {READS: (WRITES, UPDATES), UPDATES: (READS, WRITES), WRITES: (READS, WRITES, UPDATES)}


class Conflict(NamedTuple):
    place: int
    """Among the lanes of the access."""
    verb: str
    other: int | None
    """The other program, if it is known which."""
    locations: list[Location]


class History:
    """Programs count from 1 here. A cell holds 0 for none, or the one, or minus one of several."""

    def __init__(self, cells: int) -> None:
        self._cells = cells
        self._programs: dict[str, Array] = {}
        self._locations: dict[str, dict[Location, None]] = {}

    def conflict(self, verb: str, cells: Array, programs: Array, matters: Array | None) -> Conflict | None:
        """A store matters where it changes the cell: programs may all store the same value."""
        for earlier in _CONFLICTS[verb]:
            if earlier not in self._programs:
                continue
            seen = self._programs[earlier].take(cells)
            if not seen.any():
                continue
            # Several writers have written one value, so a reader who is among them gets it in any order.
            clash = (seen > 0 if (verb, earlier) == (READS, WRITES) else seen != 0) & (seen != programs)
            if matters is not None:
                clash &= matters
            if clash.any():
                place = int(np.argmax(clash))
                other = abs(int(seen[place]))
                return Conflict(
                    place, earlier, None if other == programs[place] else other, [*self._locations[earlier]]
                )
        return None

    def note(self, verb: str, cells: Array, programs: Array, location: Location) -> None:
        if verb not in self._programs:
            self._programs[verb], self._locations[verb] = np.zeros(self._cells, np.int32), {}
        table = self._programs[verb]
        self._locations[verb][location] = None
        before = table.take(cells)
        table[cells] = programs
        is_shared = table.take(cells) != programs
        if before.any():
            was_others = (before != 0) & (before != programs)
            is_shared |= was_others
            programs = np.where(was_others, np.abs(before), programs)
        if is_shared.any():
            table[cells[is_shared]] = -programs[is_shared]
