"""Loops at known sizes and strides, which the host hands to a back end as records of 64-bit words.

A record is a header, each operand's array and first offset, the body's words, and for each level, from the innermost
outwards, its extent and each operand's step. Offsets and steps count an array's `word_size`.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from opsem.compiler.bodies import TARGET, Body, reading, word_size
from opsem.compiler.steps import Mode
from opsem.reference.dtypes import Array, DType
from opsem.spec.nesting import recursing

HEADER = 5
"""The numbers of operands, words, levels, levels that the kernel runs itself, and cuts."""
_MOST_PLANS = 1 << 10


class Role(NamedTuple):
    """What is known of a level before its extent is."""

    is_over: bool = False
    stops: bool = False
    alone: frozenset[int] = frozenset()
    """The operands in whose index it is a coordinate all by itself."""
    moves: frozenset[int] = frozenset()
    """The operands whose step may be other than 0."""


class Outline(NamedTuple):
    body: Body
    roles: Sequence[Role]
    is_start: bool = False
    """Whether it only fills the target of the next, a fold, with the neutral element."""


@dataclass(eq=False, slots=True)
class Level:
    extent: int
    steps: list[int]
    role: Role = field(default_factory=Role)
    chunk: int = 0
    """How much of it one task takes, if it is cut."""
    cut: Sequence[int] = ()
    """Then the other words of that cut."""


@dataclass(eq=False, slots=True)
class Nest:
    body: Body
    slots: list[int]
    """For each operand, the number of its array, or -1."""
    starts: list[int]
    words: list[int]
    levels: list[Level]
    resumes: bool = False

    @property
    def volume(self) -> int:
        return points(self.levels)

    def weight(self, level: Level) -> int:
        """How far a step along it goes in memory."""
        return sum([abs(step) for step, slot in zip(level.steps, self.slots, strict=True) if slot >= 0])

    def merged(self) -> list[Level]:
        """The levels from the innermost in memory outwards, with neighbours merged."""
        found: list[Level] = []
        for level in sorted(self.levels, key=self.weight):
            for inner in found:
                is_next = not inner.chunk and level.steps == [step * inner.extent for step in inner.steps]
                if is_next and inner.role.is_over == level.role.is_over and not (inner.role.stops or level.role.stops):
                    inner.chunk, inner.extent = level.chunk * inner.extent, level.extent * inner.extent
                    inner.cut = level.cut
                    break
            else:
                found.append(replace(level))
        return found

    def is_inside(self, operand: int, reach: tuple[int, int]) -> bool:
        """Whether the offsets of an operand stay within the `reach` of its array, whatever the data."""
        clamps = self.body.operands[operand].clamps
        if clamps is None:
            return False
        sides = [(level.extent, level.steps[operand]) for level in self.levels]
        low, length = reach_of([*sides, *[(self.words[k], self.words[k + 1]) for k in clamps]])
        low += self.starts[operand]
        return length > 0 and reach[0] <= low and low + length <= sum(reach)


def share(level: Level) -> int:
    return level.chunk or level.extent


def points(levels: Iterable[Level]) -> int:
    return math.prod([level.extent for level in levels])


def reach_of(sides: Iterable[tuple[int, int]], size: int = 1) -> tuple[int, int]:
    """For some extents with their steps: the lowest offset, and the length from there to the end."""
    low = high = 0
    for extent, step in sides:
        if extent <= 0:
            return 0, 0
        low, high = low + min(step, 0) * (extent - 1), high + max(step, 0) * (extent - 1)
    return low, high - low + size


def reach(array: Any) -> tuple[int, int]:
    low, length = reach_of(zip(array.shape, array.strides, strict=True), array.dtype.itemsize)
    return low // word_size(array.dtype), length // word_size(array.dtype)


def lay_out(levels: Iterable[Level], operand: int) -> int:
    """Gives an operand the steps of a new, dense array with the first level innermost. Returns its length."""
    length = 1
    for level in levels:
        level.steps[operand], length = length, length * level.extent
    return length


def merging(fold: Nest, levels: Sequence[Level], parts: Sequence[Level], slot: int) -> Nest:
    """Sends a fold's totals to a new array, which is laid out along some levels. Those that are `parts` are its own.

    Gives the nest that folds the parts into the old target.
    """
    own = [Level(level.extent, [level.steps[TARGET], 0], Role(level in parts)) for level in levels]
    lay_out(levels, TARGET)
    lay_out(own, 1)
    body = reading(Mode.FOLD, fold.body.combine, fold.body.kind)
    found = Nest(body, [fold.slots[TARGET], slot], [fold.starts[TARGET], 0], [], own, fold.resumes)
    fold.slots[TARGET], fold.starts[TARGET], fold.resumes = slot, 0, False
    return found


def viewed(address: int, shape: Sequence[int], strides: Sequence[int], dtype: DType, owner: Any) -> Array:
    """Memory of the host's, which `owner` keeps alive."""
    interface = {"data": (address, False), "shape": tuple(shape), "strides": tuple(strides), "version": 3}
    raw = SimpleNamespace(__array_interface__={**interface, "typestr": f"|V{dtype.itemsize}"}, owner=owner)
    return np.asarray(raw).view(dtype)


class Matrices(NamedTuple):
    """A product's levels. The operands `left` and `right` do not move along the columns and the rows."""

    left: int
    right: int
    columns: Level
    rows: Level
    terms: Level
    rest: list[Level]

    def views(self, nest: Nest) -> Iterator[tuple[int, int, list[int], list[int]]]:
        """For the two factors and the target, the slot, start, shape and steps of a batch of matrices."""
        columns, rows, terms = self[2:5]
        for operand, sides in (self.left, (rows, terms)), (self.right, (terms, columns)), (TARGET, (rows, columns)):
            levels = [*self.rest, *sides]
            steps = [level.steps[operand] for level in levels]
            yield nest.slots[operand], nest.starts[operand], [level.extent for level in levels], steps


def matrices(nest: Nest, levels: Sequence[Level]) -> Matrices | None:
    kept = [level for level in levels if not level.role.is_over]
    over = [level for level in levels if level.role.is_over]
    if not (nest.body.is_product and kept and over):
        return None
    columns = min(kept, key=lambda level: abs(level.steps[TARGET]))
    left, right = (2, 1) if columns.steps[1] else (1, 2)
    rows = [level for level in kept if level is not columns and not level.steps[right]]
    if columns.steps[left] or not rows:
        return None
    sides = columns, max(rows, key=share), max(over, key=share)
    return Matrices(left, right, *sides, [level for level in levels if level not in sides])


Plan = Callable[[tuple[Any, ...]], Any]
"""Runs some nests on the arrays of a call, and says whether one failed."""


class Segment(ABC):
    """Consecutive loops, which the host starts with one call. Its last arrays are temporaries that only they use."""

    def __init__(self, outlines: Sequence[Outline], temporaries: Sequence[DType]) -> None:
        self.outlines, self.temporaries = outlines, temporaries
        self._plans: dict[Any, Plan] = {}

    @abstractmethod
    def plan(self, nests: list[Nest], arrays: Sequence[Any], sizes: Sequence[int], has_out: bool) -> Plan:
        """`sizes` are those of the temporaries. If it `has_out`, each check must end before the next nest starts."""

    def run(self, records: bytes, arrays: tuple[Any, ...], sizes: tuple[int, ...], has_out: bool) -> Any:
        key = records, sizes, has_out, *[(array.shape, array.strides) for array in arrays]
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = recursing(self.plan)(self._nests(records), arrays, sizes, has_out)
        return plan(arrays)

    def _nests(self, records: bytes) -> list[Nest]:
        """Those that have points, without their levels of one point. A fold stands for the fill before it too."""
        words, nests, start = iter(memoryview(records).cast("q")), list[Nest](), None

        def taken(count: int) -> list[int]:
            return [next(words) for _ in range(count)]

        for body, roles, is_start in self.outlines:
            count = taken(HEADER)[0]
            nest = Nest(body, taken(count), taken(count), taken(body.words), [], body.resumes)
            levels = [Level(next(words), taken(count), role) for role in roles]
            nest.levels = [level for level in levels if level.extent != 1]
            is_empty = any(level.extent <= 0 for level in levels)
            if not is_empty:
                nests[len(nests) - bool(start) :] = [nest]
            start = is_start and not is_empty
        return nests
