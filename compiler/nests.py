"""A loop at known sizes and strides, for any target."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opsem.compiler.bodies import TARGET
from opsem.compiler.steps import Mode
from opsem.reference.dtypes import DType


def row_major_strides(shape: Sequence[int], size: int) -> list[int]:
    strides = []
    for count in reversed(shape):
        strides.append(size)
        size *= count
    return strides[::-1]


@dataclass(eq=False, slots=True)
class View:
    """A buffer. Its first entry is `offset` bytes into the memory of a slot."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: DType
    slot: int | None = 0
    """None for a temporary that has no place yet."""
    offset: int = 0
    users: int = 0
    is_read: bool = False
    thread_step: int = 0
    """If each thread has a copy of its own, the bytes from one to the next."""
    copies: int = 1
    bounds: Sequence[int] = ()
    """If it only holds one task's share, the shape of the whole."""

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def lay_out(self, order: Sequence[int]) -> None:
        """Row-major, with the dimensions in this order. Those that are left out have one entry."""
        strides = dict(zip(order, row_major_strides([self.shape[k] for k in order], self.dtype.itemsize), strict=True))
        self.strides = [strides.get(dim, 0) for dim in range(len(self.shape))]

    def reach(self) -> tuple[int, int]:
        """The lowest byte, from the first entry, and how many there are from that to the end."""
        if 0 in self.shape:
            return 0, 0
        low = high = 0
        for count, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += stride * (count - 1)
            else:
                high += stride * (count - 1)
        return low, high - low + self.dtype.itemsize


def temporary(shape: Sequence[int], dtype: DType) -> View:
    return View(shape, row_major_strides(shape, dtype.itemsize), dtype, None)


class Coordinate(NamedTuple):
    start: int
    steps: dict[int, int]
    """For the number of each axis that moves it."""
    is_whole: bool = True

    def ends(self, extents: Sequence[int]) -> tuple[int, int]:
        """The least and the greatest value of its affine part, if no axis is empty."""
        low = high = self.start
        for axis, step in self.steps.items():
            if step < 0:
                low += step * (extents[axis] - 1)
            else:
                high += step * (extents[axis] - 1)
        return low, high


@dataclass(slots=True)
class Place:
    """A form: an index into a view, or with no view one integer."""

    view: View | None
    index: Sequence[Coordinate]
    word_axis: int | None = None
    """The axis over the words of an entry that is wider than the kernel's."""

    def flat(self, axes: int, size: int) -> tuple[int, list[int]]:
        start, steps = 0, [0] * axes
        for coordinate, stride in zip(self.index, self.view.strides if self.view else (1,), strict=False):
            start += coordinate.start * stride
            for axis, step in coordinate.steps.items():
                steps[axis] += step * stride
        if self.word_axis is not None:
            steps[self.word_axis] = size
        return start, steps

    def is_inside(self, extents: Sequence[int]) -> bool:
        """Whether it is affine, and in bounds at every point."""
        if not self.view or 0 in self.view.shape:
            return False
        for coordinate, size in zip(self.index, self.view.bounds or self.view.shape, strict=True):
            low, high = coordinate.ends(extents)
            if not coordinate.is_whole or low < 0 or high >= size:
                return False
        return True

    def dimension_of(self, axis: int, shift: int) -> int | None:
        """The dimension whose coordinate is this axis plus the shift, and nothing else."""
        return next((k for k, each in enumerate(self.index) if each == (shift, {axis: 1}, True)), None)


@dataclass(eq=False, slots=True)
class Nest:
    mode: Mode | None
    """None for a kernel that runs all its loops itself."""
    kernel: int
    extents: list[int]
    places: list[Place]
    sizes: Sequence[int]
    parameters: list[Any] = field(default_factory=list)
    """Words, or pairs of a view and a dimension whose stride is meant."""
    lanes: int = 1
    over: frozenset[int] = frozenset()
    cost: int = 0
    merger: int | None = None
    """For a fold that may be taken in any order, the kernel that folds a buffer of partial results."""
    resumes: bool = False
    stop: tuple[int, frozenset[int]] | None = None
    """The axis that may end early, and the axes that say where."""
    is_transposition: bool = False
    is_product: bool = False
    """It is the sum of the product of two reads, all in one dtype."""
    steered: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """For each form whose offset depends on data, the forms that it depends on."""

    @property
    def volume(self) -> int:
        return math.prod(self.extents)

    def without(self, *axes: int) -> list[int]:
        """Its extents, with one point along these axes."""
        return [1 if axis in axes else extent for axis, extent in enumerate(self.extents)]

    def shift(self, axis: int) -> int:
        """Where along its target a box begins."""
        starts = [each.start for each in self.places[TARGET].index if each.steps == {axis: 1}]
        return starts[0] if starts and self.mode is Mode.ASSIGN else 0

    def flat(self) -> list[tuple[int, list[int]]]:
        return [place.flat(len(self.extents), size) for place, size in zip(self.places, self.sizes, strict=True)]


@dataclass(eq=False, slots=True)
class Level:
    """Axes that have been merged into one."""

    extent: int
    steps: list[int]
    is_over: bool = False
    axes: tuple[int, ...] = ()
    chunk: int = 0
    """How much of it one task takes, if it is cut."""
    weight: int = 0

    @property
    def share(self) -> int:
        return self.chunk or self.extent


def levels(nest: Nest, flat: Sequence[tuple[int, list[int]]], cut: int | None = None, chunk: int = 0) -> list[Level]:
    """From the innermost in memory outwards, with neighbours merged."""
    found: list[Level] = []
    buffers = [k for k, place in enumerate(nest.places) if place.view]
    for axis, extent in enumerate(nest.extents):
        if extent != 1:
            steps = [steps[axis] for _, steps in flat]
            weight = sum([abs(steps[k]) for k in buffers])
            found.append(Level(extent, steps, axis in nest.over, (axis,), chunk if axis == cut else 0, weight))
    found.sort(key=lambda level: level.weight)
    merged: list[Level] = []
    for level in found:
        for inner in merged:
            is_next = level.steps == [step * inner.extent for step in inner.steps]
            if is_next and inner.is_over == level.is_over and not inner.chunk and not nest.stop:
                inner.chunk = level.chunk * inner.extent
                inner.extent, inner.axes = inner.extent * level.extent, inner.axes + level.axes
                break
        else:
            merged.append(level)
    return merged


def is_fill(nest: Nest) -> bool:
    return nest.mode is Mode.ASSIGN and len(nest.places) == 2 and nest.cost == 0


def is_zeros(nest: Nest) -> bool:
    return is_fill(nest) and nest.parameters == [0]


def is_copy(nest: Nest) -> bool:
    is_plain = nest.mode is Mode.ASSIGN and len(nest.places) == 3 and nest.cost == 1 and not nest.parameters
    views = [place.view for place in nest.places if place.view]
    return is_plain and len(views) == 2 and views[0].dtype == views[1].dtype
