"""From nests to groups of launches. Neighbours that share an axis are cut along it and run a task at a time, so that
what one leaves is still in the cache for the next, and a temporary need only hold one task's share.

Nothing here depends on the number of threads or on an address, so neither changes a result.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from opsem.compiler.bodies import TARGET
from opsem.compiler.cpu.records import MOST_THREADS, merger_lanes
from opsem.compiler.cpu.staging import NOTHING, along, staged
from opsem.compiler.nests import Coordinate, Nest, Place, View, temporary
from opsem.compiler.steps import Mode

TASK_POINTS = 1 << 16
"""About how many points of its largest nest a task takes."""
SHARED_CYCLES = 14_000
"""Work below this is not worth waking a thread for."""
RUN_BYTES = 1 << 14
"""A task reads at least so many neighbouring bytes, for the prefetcher."""
PRODUCT_SIDE = 96
"""A task takes at least so many rows and columns of a matrix product, so that what it loads is used often."""
_MOST_NESTS = 64


def cycles(nest: Nest) -> float:
    if nest.is_product:
        return nest.volume / nest.lanes / 2
    moved = sum([size for size, place in zip(nest.sizes, nest.places, strict=True) if place.view])
    return nest.volume * (nest.cost / 3 / nest.lanes + moved / 64)


def _points(nest: Nest) -> int:
    return -(-nest.volume // 16) if nest.is_product else nest.volume


class Cut(NamedTuple):
    """Each of so many tasks takes a chunk of a nest's axis."""

    axis: int
    chunk: int
    tasks: int


@dataclass
class Group:
    """Nests, each with the axis that is cut."""

    nests: list[Nest] = field(default_factory=list)
    axes: list[int] = field(default_factory=list)
    written: dict[View, int | None] = field(default_factory=dict)
    """For each target, the dimension along which a task writes its own share, if there is one."""
    seen: set[tuple[View, int | None]] = field(default_factory=set)
    extent: int = 0
    chunk: int = 0
    tasks: int = 1
    stride: int = 1 << 62
    """The least step along the cut of what the largest nests read or write."""
    outer: Group | None = None
    """The same nests, cut into single slices along another axis. The tasks are then those of each slice."""

    @property
    def nested(self) -> list[Group]:
        return [self, self.outer] if self.outer else [self]

    def cuts(self, k: int) -> list[Cut]:
        return [Cut(each.axes[k], each.chunk, each.tasks) for each in self.nested if each.axes]

    def take(self, nest: Nest, axis: int) -> bool:
        """Add the nest if, cut along this axis, it needs nothing from another task."""
        target, shift = nest.places[TARGET], nest.shift(axis)
        if self.nests and nest.extents[axis] != self.extent and target.view not in self.written:
            return False
        dims = [(place.view, place.dimension_of(axis, shift)) for place in nest.places if place.view]
        if axis in nest.over:
            if nest.merger is None or target.view in self.written or (nest.stop and nest.stop[0] == axis):
                return False
        elif nest.mode is Mode.UPDATE and not any(c.is_whole and c.steps.keys() == {axis} for c in target.index):
            return False
        if any(view in self.written and (dim is None or self.written[view] != dim) for view, dim in dims):
            return False
        lines = {line for line in dims if line[1] is not None}
        if self.nests and self.seen.isdisjoint(lines) and not self._may_serve(nest, axis):
            return False
        self.seen |= lines
        if target.view:
            self.written[target.view] = target.dimension_of(axis, shift)
        self.extent = max(self.extent, shift + nest.extents[axis])
        self.nests.append(nest)
        self.axes.append(axis)
        return True

    def _may_serve(self, nest: Nest, axis: int) -> bool:
        """Whether a nest that shares nothing with the group is likely to make an operand for one that does."""
        target = nest.places[TARGET]
        dim = target.dimension_of(axis, 0) if target.view else None
        is_outer = dim is not None and (dim < len(target.index) - 1 or nest.mode is Mode.FOLD)
        return is_outer and bool(self.written) and nest.extents.count(self.extent) == 1

    def measure(self, run_bytes: int) -> int:
        """Choose the chunk. Gives the position of the nest that asks for the largest one."""
        most, asked = max(map(_points, self.nests)), []
        for nest, axis in zip(self.nests, self.axes, strict=True):
            if nest.is_product:
                least = _least_of_product(nest, axis)
            else:
                stride, is_main = min(_strides(nest, axis), default=1 << 62), 2 * _points(nest) >= most
                self.stride = min(self.stride, stride) if is_main else self.stride
                least = -(-(run_bytes if is_main and not nest.is_transposition else 256) // stride)
            if axis in nest.over:  # partial results must be few beside the terms
                terms = math.prod([nest.extents[each] for each in nest.over])
                least = max(least, (1024 if nest.is_product else 64) * self.extent // terms)
            asked.append(least if 32 * _points(nest) >= most or axis in nest.over else 1)
        chunk = max(-(-self.extent * min(8 * TASK_POINTS, most) // (8 * most)), *asked)
        # The rows of a task's temporary would all meet in one set of the cache, if they were a large power of 2 apart.
        self.chunk = chunk if chunk < 16 else -(-chunk // 16) * 16 if chunk < 256 else (-(-chunk // 64) | 1) * 64
        self.tasks = -(-self.extent // self.chunk)
        return asked.index(max(asked))


def _strides(nest: Nest, axis: int) -> Iterator[int]:
    """Along an axis, of the operands that move along most of the nest."""
    for (_, steps), place in zip(nest.flat(), nest.places, strict=True):
        span = math.prod([extent for extent, step in zip(nest.extents, steps, strict=True) if step])
        if place.view and steps[axis] and 2 * span > nest.volume:
            yield abs(steps[axis])


def _least_of_product(nest: Nest, axis: int) -> int:
    moved = [(bool(left), bool(right)) for left, right in zip(*[steps for _, steps in nest.flat()[2:]], strict=True)]
    side = math.prod([extent for extent, each in zip(nest.extents, moved, strict=True) if each == moved[axis]])
    return 1 if all(moved[axis]) else -(-PRODUCT_SIDE * nest.extents[axis] // side)


def _along(nests: Sequence[Nest], axis: int, keeps_checks_apart: bool) -> Group:
    """As many nests as can be cut along this axis of the first."""
    group = Group()
    for nest in nests:
        follows_check = keeps_checks_apart and group.nests and group.nests[-1].mode is Mode.CHECK
        axes = sorted(range(len(nest.extents)), key=nest.over.__contains__) if group.nests else [axis]
        if nest.mode is None or not nest.volume or follows_check or not any(group.take(nest, each) for each in axes):
            break
    return group


def _best(nests: Sequence[Nest], keeps_checks_apart: bool, run_bytes: int) -> Group:
    """The longest group that begins with the first nest and has enough tasks."""
    first, options = nests[0], []
    for axis in [k for k, extent in enumerate(first.extents) if extent > 1]:
        count = len(nests)
        while sum(map(cycles, (group := _along(nests[:count], axis, keeps_checks_apart)).nests)) >= SHARED_CYCLES:
            options.append(group)
            # With too few tasks, try again without the nest that asked for the largest chunk, or with the first alone.
            count = group.measure(run_bytes) or int(len(group.nests) > 1)
            if group.tasks >= 4 or not count:
                break
    if cycles(first) < SHARED_CYCLES:  # it must not leave the larger nests after it with few tasks
        options = [each for each in options if each.tasks >= 4]
    best = max(options, key=lambda each: (min(each.tasks, 4), len(each.nests), each.stride), default=None)
    return best if best and best.tasks > 1 else Group([first])


def _finer(group: Group) -> Group:
    """Where even one slice is too much for a task, the slices are cut along a second axis."""
    nests, pairs = group.nests, list(zip(group.nests, group.axes, strict=False))
    shares = max(map(_points, nests)) // (TASK_POINTS * group.tasks)
    if group.chunk != 1 or shares < 2 or (len(nests) == 1 and group.tasks >= 32):
        return group
    if all(nest.extents[axis] == group.extent for nest, axis in pairs):
        inner = _best([replace(nest, extents=nest.without(axis)) for nest, axis in pairs], False, RUN_BYTES // 8)
        if len(inner.axes) == len(nests) and all(a != b for a, b in zip(inner.axes, group.axes, strict=True)):
            return replace(inner, nests=nests, outer=group)
    for k in range(1, len(nests)) if shares >= 16 else ():  # nests that do not feed the rest may do better alone
        made = {nest.places[TARGET].view for nest in nests[:k]} - {None}
        if made and made.isdisjoint(place.view for nest in nests[k:] for place in nest.places):
            return _finer(_best(nests[:k], False, RUN_BYTES))
    return group


def _small_first(nests: list[Nest]) -> None:
    """A small nest goes ahead of the large ones that it has nothing to do with, so as not to part them."""

    def is_touched(writer: Nest, by: Nest) -> bool:
        """A check has no target, and counts as touched by every nest."""
        return writer.mode is None or any(place.view is writer.places[TARGET].view for place in by.places)

    for start, small in enumerate(list(nests)):
        for k in range(start, 0, -1):
            large = nests[k - 1]
            is_ahead = 8 * cycles(small) < SHARED_CYCLES <= cycles(large)
            if not is_ahead or is_touched(small, by=large) or is_touched(large, by=small):
                break
            nests[k - 1], nests[k] = small, large


def grouped(nests: list[Nest], keeps_checks_apart: bool) -> list[Group]:
    nests = staged(nests)
    for nest in nests:
        for form, place in enumerate(nest.places):
            if place.view:
                place.view.users += 1
                place.view.is_read |= form != TARGET or nest.mode is not Mode.ASSIGN
    if sum(map(cycles, nests)) < SHARED_CYCLES:
        return [Group(nests)]
    _small_first(nests)
    groups, done = [], 0
    while done < len(nests):
        groups.append(group := _finer(_best(nests[done : done + _MOST_NESTS], keeps_checks_apart, RUN_BYTES)))
        done += len(group.nests)
        cut_nests = [(nest, group.cuts(k)) for k, nest in enumerate(group.nests)]
        nests[done:done] = [_merge(nest, cuts) for nest, cuts in cut_nests if any(c.axis in nest.over for c in cuts)]
    return groups


def _merge(nest: Nest, cuts: Sequence[Cut]) -> Nest:
    """Send each task's part of a fold to a buffer. Gives the nest that folds those into the target."""
    target, rank, size = nest.places[TARGET], len(nest.extents), nest.sizes[TARGET]
    assert target.view and nest.merger
    steps = target.flat(rank, size)[1]
    kept = sorted(set(range(rank)) - nest.over, key=lambda axis: -abs(steps[axis]))
    counts, tasks = [cut.tasks if cut.axis in nest.over else 1 for cut in cuts], range(rank, rank + len(cuts))
    parts = temporary([*counts, *[nest.extents[axis] for axis in kept]], target.view.dtype)
    parts.users = 2
    extents, places = [*nest.without(*nest.over), *counts], [target, NOTHING, along(parts, [*tasks, *kept])]
    merge = Nest(Mode.FOLD, nest.merger, extents, places, (size, 8, size), [], merger_lanes(size), frozenset(tasks), 1)
    merge.merger, merge.resumes = nest.merger, nest.resumes
    nest.places[TARGET] = Place(parts, [*[Coordinate(0, {})] * len(cuts), *along(parts, kept).index])
    nest.resumes = False
    return merge


def shrink(group: Group) -> None:
    """A temporary that only this group uses holds one task's share for each thread."""
    uses = Counter(place.view for nest in group.nests for place in nest.places)
    for view in group.written:
        chunks = {each.written[view]: each.chunk for each in group.nested}
        if None not in chunks and view.slot is None and view.users == uses[view]:
            order = sorted(range(len(view.shape)), key=lambda dim: -view.strides[dim])
            view.bounds, view.shape = view.shape, [chunks.get(dim, size) for dim, size in enumerate(view.shape)]
            view.lay_out(order)
            view.thread_step = -(-view.size // 64) * 64
            view.copies = min(math.prod([each.tasks for each in group.nested]), MOST_THREADS)
