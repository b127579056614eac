"""Loops at known sizes and strides, which the host hands to a back end as records of 64-bit words.

A record is a header, each operand's array and first offset, the body's words, and for each level, from the innermost
outwards, its extent and each operand's step. Offsets and steps count an array's `word_size`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from opsem.compiler.bodies import TARGET, Body, reading
from opsem.compiler.steps import Mode
from opsem.reference.dtypes import Array, DType
from opsem.spec.nesting import recursing

HEADER = 5
"""The numbers of operands, words, levels, levels that the kernel runs itself, and cuts."""
BYTE = np.dtype(np.uint8)

type Ints = Sequence[int]
type Arrays = tuple[Any, ...]


class Role(NamedTuple):
    """What is known of a level before its extent is."""

    is_over: bool = False
    stops: bool = False
    alone: frozenset[int] = frozenset()
    """The operands in whose index it is a coordinate all by itself."""
    steps: Sequence[str] = ()
    """The host's expression for each operand's step."""


class Outline(NamedTuple):
    body: Body
    roles: Sequence[Role]
    is_start: bool = False
    """Whether it only fills the target of the next, a fold, with the neutral element."""


@dataclass(eq=False, slots=True)
class Level:
    extent: int
    steps: list[int]
    role: Role = Role()  # noqa: RUF009  (it is immutable)
    chunk: int = 0
    """How much of it one task takes, if it is cut."""
    cut: Ints = ()
    """Then the other words of that cut."""


type Levels = Sequence[Level]


@dataclass(eq=False)
class SizedNest:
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

    @cached_property
    def footprints(self) -> Ints:
        """For each operand, how many elements of an array it touches."""
        moved = [points(level for level in self.levels if level.steps[k]) for k in range(len(self.slots))]
        return [count if slot >= 0 else 0 for count, slot in zip(moved, self.slots, strict=True)]

    def weight(self, level: Level) -> int:
        """How far a step along it goes in memory, above all in the largest arrays."""
        return sum([abs(step) * count for step, count in zip(level.steps, self.footprints, strict=True)])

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


def lay_out(levels: Iterable[Level], operand: int) -> int:
    """Gives an operand the steps of a new, dense array with the first level innermost. Returns its length."""
    length = 1
    for level in levels:
        level.steps[operand], length = length, length * level.extent
    return length


def merging(fold: SizedNest, levels: Levels, parts: Levels, plan: Plan) -> SizedNest:
    """Sends a fold's totals to a new array, which is laid out along some levels. Those that are `parts` are its own.

    Gives the nest that folds the parts into the old target.
    """
    own = [Level(level.extent, [level.steps[TARGET], 0], Role(level in parts)) for level in levels]
    slot = plan.temporary(lay_out(levels, TARGET) * fold.body.operands[TARGET].size)
    lay_out(own, 1)
    body = reading(Mode.FOLD, fold.body.combine, fold.body.kind)
    found = SizedNest(body, [fold.slots[TARGET], slot], [fold.starts[TARGET], 0], [], own, fold.resumes)
    fold.slots[TARGET], fold.starts[TARGET], fold.resumes = slot, 0, False
    return found


def viewed(address: int, shape: Ints, strides: Ints, dtype: DType, owner: Any = None) -> Array:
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


def matrices(nest: SizedNest, levels: Levels) -> Matrices | None:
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


class Plan(ABC):
    """Runs some nests at known sizes. The arrays of a call come first, and then the temporaries, which hold bytes."""

    def __init__(self, layouts: Sequence[Any], sizes: Ints) -> None:
        """Each array's layout is its shape, its strides and the size of an element."""
        self.given = len(layouts)
        self.reaches = [reach_of(zip(shape, strides, strict=True), size) for shape, strides, size in layouts]
        self.reaches += [(0, size) for size in sizes]
        self.actions = list[Callable[..., Any]]()

    @abstractmethod
    def __call__(self, arrays: Arrays) -> Any:
        """Whether a nest failed."""

    def temporary(self, size: int) -> int:
        self.reaches.append((0, size))
        return len(self.reaches) - 1

    def checked(self, nest: SizedNest) -> frozenset[int]:
        """The operands whose offset may leave their array."""
        found = []
        for k, operand in enumerate(nest.body.operands):
            if operand.type:
                sides = [(level.extent, level.steps[k]) for level in nest.levels]
                low, length = reach_of(sides + [(nest.words[j], nest.words[j + 1]) for j in operand.clamps or ()])
                first, size = self.reaches[nest.slots[k]]
                start = (low + nest.starts[k]) * operand.size - first
                if operand.clamps is None or not 0 <= start < start + length * operand.size <= size:
                    found.append(k)
        return frozenset(found)

    def for_library(self, nest: SizedNest, least_side: int) -> list[Any]:
        """For a product's factors and target: the slot, offset, shape, strides and dtype of a batch of matrices."""
        sides = matrices(nest, nest.merged())
        if not sides or nest.resumes or any(level.role.is_over for level in sides.rest) or self.checked(nest):
            return []
        left, right, columns, rows, terms, rest = sides
        if min(columns.extent, rows.extent, terms.extent) < least_side:
            return []
        dtype, views = np.dtype(nest.body.kind), []
        for k, levels in (
            (left, [*rest, rows, terms]),
            (right, [*rest, terms, columns]),
            (TARGET, [*rest, rows, columns]),
        ):
            shape, strides = [level.extent for level in levels], [level.steps[k] * dtype.itemsize for level in levels]
            views.append((nest.slots[k], nest.starts[k] * dtype.itemsize, shape, strides, dtype))
        return views


@dataclass(eq=False)
class Segment:
    """Consecutive loops, which the host starts with one call."""

    outlines: Sequence[Outline]
    planner: Callable[..., Plan]
    element_sizes: Ints
    """Of the arrays, in bytes."""

    @lru_cache(maxsize=1 << 12)  # noqa: B019  (a segment lives as long as its kernel does)
    @recursing
    def plan(self, records: bytes, sizes: Ints, has_out: bool, *sides: Ints) -> Plan:
        """`sizes` are those of the temporaries, and `sides` each array's shape and strides in turn.

        If it `has_out`, each check must end before the next nest starts.
        """
        layouts = [*zip(sides[::2], sides[1::2], self.element_sizes, strict=True)]
        return self.planner(self._nests(records), layouts, sizes, has_out)

    def _nests(self, records: bytes) -> list[SizedNest]:
        """Those that have points, without their levels of one point. A fold stands for the fill before it too."""
        words, nests, start = iter(memoryview(records).cast("q")), list[SizedNest](), None

        def taken(count: int) -> list[int]:
            return [next(words) for _ in range(count)]

        for body, roles, is_start in self.outlines:
            count = taken(HEADER)[0]
            nest = SizedNest(body, taken(count), taken(count), taken(body.words), [], body.resumes)
            levels = [Level(next(words), taken(count), role) for role in roles]
            nest.levels = [level for level in levels if level.extent != 1]
            if body.mode is Mode.FOLD and not (body.guard or body.resumes or any(e.role.is_over for e in nest.levels)):
                nest.body = body._replace(mode=Mode.ASSIGN, combine="", is_product=False)  # it has one term
            is_empty = any(level.extent <= 0 for level in levels)
            if not is_empty:
                nests[len(nests) - bool(start) :] = [nest]
            start = is_start and not is_empty
        return nests
