"""From nests to groups of launches. Neighbours that share an axis are cut along it and run a task at a time, so that
what one leaves is still in the cache for the next, and a temporary need only hold one task's share.

Nothing here depends on the number of threads or on an address, so neither changes a result.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product

from opsem.kernels.compiler.bodies import DEPTH, TARGET
from opsem.kernels.compiler.cpu import runtime
from opsem.kernels.compiler.cpu.arrangements import Arrangement, arranged
from opsem.kernels.compiler.cpu.records import BLOCK, MOST_THREADS, Access, Form, Launch, access, merger_lanes, pattern
from opsem.kernels.compiler.cpu.staging import NOTHING, along, compacted, staged
from opsem.kernels.compiler.nests import (
    Coordinate,
    Level,
    Nest,
    Place,
    View,
    is_copy,
    levels,
    row_major_strides,
    temporary,
)
from opsem.kernels.compiler.steps import Mode, NotCompiled

TASK_POINTS = 1 << 16
"""About how many points of its largest nest a task takes."""
SHARED_CYCLES = 1 << 15
"""Work below this is not worth waking a thread for."""
RUN_BYTES = 1 << 14
"""A task reads at least so many neighbouring bytes, for the prefetcher."""
STREAMED_BYTES, STREAMED_ROW = 1 << 24, 1 << 13
"""A result this large goes round the cache, if its rows are this long. Shorter ones are prefetched."""
FAR_BYTES, AHEAD_BYTES = 1 << 22, 1 << 12
"""An operand this large is prefetched, so far ahead."""


def cycles(nest: Nest) -> float:
    return (
        nest.volume
        * (nest.cost / 3 + sum(nest.sizes[k] * nest.lanes / 64 for k, p in enumerate(nest.places) if p.view))
        / nest.lanes
    )


@dataclass
class Group:
    """Nests, each with the axis that is cut."""

    nests: list[Nest] = field(default_factory=list)
    axes: list[int | None] = field(default_factory=list)
    written: dict[View, int | None] = field(default_factory=dict)
    """For each target, the dimension along which a task writes its own share, if there is one."""
    seen: set[tuple[View, int | None]] = field(default_factory=set)
    extent: int = 0
    chunk: int = 0
    tasks: int = 1
    stride: int = 0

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
        if self.nests and self.seen.isdisjoint(lines):
            return False
        self.seen |= lines
        if target.view:
            self.written[target.view] = target.dimension_of(axis, shift)
        self.extent = max(self.extent, shift + nest.extents[axis])
        self.nests.append(nest)
        self.axes.append(axis)
        return True

    def measure(self) -> None:
        largest = max(self.nests, key=lambda nest: nest.volume)
        chunk = -(-TASK_POINTS * self.extent // largest.volume)
        if largest.volume < 8 * TASK_POINTS:
            chunk = min(chunk, -(-self.extent // 8))
        for nest, axis in zip(self.nests, self.axes, strict=True):
            assert axis is not None
            if 2 * nest.volume >= largest.volume:
                # Of the operands that fill the nest, the one that is most finely cut.
                full = [s for (_, s), p in zip(nest.flat(), nest.places, strict=True) if p.view and s[axis]]
                spans = [(math.prod([n for n, step in zip(nest.extents, s, strict=True) if step]), s) for s in full]
                stride = min([abs(s[axis]) for span, s in spans if 2 * span > nest.volume], default=RUN_BYTES)
                self.stride = min(self.stride or stride, stride)
                chunk = max(chunk, -(-(256 if nest.is_transposition else RUN_BYTES) // stride))
            if axis in nest.over:  # partial results must be few beside the terms
                chunk = max(chunk, 64 * self.extent // math.prod([nest.extents[each] for each in nest.over]))
        self.chunk = chunk if chunk < 16 else -(-chunk // 16) * 16 if chunk < 256 else -(-chunk // 64) * 64
        self.tasks = -(-self.extent // self.chunk)


def _best(nests: Sequence[Nest], start: int, keeps_checks_apart: bool) -> Group:
    """The longest group from here on that has enough tasks."""
    first, options = nests[start], []
    for axis in [k for k, extent in enumerate(first.extents) if extent > 1] if first.mode and first.volume else ():
        for most in (len(nests), start + 1):
            group = Group()
            for nest in (nests[k] for k in range(start, min(most, start + 64))):
                follows_check = keeps_checks_apart and group.nests and group.nests[-1].mode is Mode.CHECK
                is_apart = nest.mode is None or not nest.volume or follows_check
                axes = [axis] if nest is first else [] if is_apart else range(len(nest.extents))
                if not any(group.take(nest, each) for each in sorted(axes, key=nest.over.__contains__)):
                    break
            if group.nests and sum(map(cycles, group.nests)) >= SHARED_CYCLES:
                group.measure()
                options.append(group)
            if len(group.nests) < 2:
                break
    best = max(options, key=lambda each: (min(each.tasks, 4), len(each.nests), each.stride), default=None)
    return best if best and best.tasks > 1 else Group([first], [None])


def grouped(nests: list[Nest], keeps_checks_apart: bool) -> list[Group]:
    nests = [each for nest in compacted(nests) for each in staged(nest)]
    for nest in nests:
        for form, place in enumerate(nest.places):
            if place.view:
                place.view.users += 1
                place.view.is_read |= form != TARGET or nest.mode is not Mode.ASSIGN
    if sum(map(cycles, nests)) < SHARED_CYCLES:
        return [Group(nests, [None] * len(nests))]
    groups, done = [], 0
    while done < len(nests):
        groups.append(group := _best(nests, done, keeps_checks_apart))
        done += len(group.nests)
        pairs = zip(group.nests, group.axes, strict=True)
        nests[done:done] = [_merge(nest, group.tasks) for nest, axis in pairs if axis in nest.over]
    return groups


def _merge(nest: Nest, tasks: int) -> Nest:
    """Send each task's part of a fold to a buffer. Gives the nest that folds those into the target."""
    target, task = nest.places[TARGET], len(nest.extents)
    assert target.view and nest.merger
    kept = [axis for axis in range(task) if axis not in nest.over]
    parts = temporary([tasks, *[nest.extents[axis] for axis in kept]], target.view.dtype)
    parts.users = 2
    extents = [*[extent if axis in kept else 1 for axis, extent in enumerate(nest.extents)], tasks]
    size, places = nest.sizes[TARGET], [target, NOTHING, along(parts, [task, *kept])]
    merge = Nest(Mode.FOLD, nest.merger, extents, places, (size, 8, size), [], merger_lanes(size), frozenset([task]), 1)
    merge.merger, merge.resumes = nest.merger, nest.resumes
    nest.places[TARGET], nest.resumes = Place(parts, [Coordinate(0, {}), *places[2].index[1:]]), False
    return merge


def shrink(group: Group) -> None:
    """A temporary that only this group uses holds one task's share for each thread."""
    uses = Counter(place.view for nest in group.nests for place in nest.places)
    for view, dim in group.written.items():
        if dim is not None and view.slot is None and view.users == uses[view]:
            view.shape = [group.chunk if k == dim else n for k, n in enumerate(view.shape)]
            view.strides = row_major_strides(view.shape, view.dtype.itemsize)
            view.thread_step = -(-view.size // 64) * 64
            view.offset = view.thread_step * min(group.tasks, MOST_THREADS)


def _inner(candidates: list[Level], points: int) -> Level | None:
    """The next level in memory, unless the kernel would then have too little to do."""
    if not candidates:
        return None
    level = candidates[0] if points * candidates[0].share >= 512 else max(candidates, key=lambda each: each.share)
    candidates.remove(level)
    return level


def launch(nest: Nest, group: Group, cut: int | None, kept: list[object]) -> list[int]:
    """The words of a launch. The tables that they point to are added to `kept`."""
    flat, count = nest.flat(), len(nest.places)
    found = levels(nest, flat, cut, group.chunk) if nest.mode else []
    is_empty = 0 in nest.extents
    rest = [level for level in found if level.extent]
    if nest.is_transposition:
        sides = ([level for level in rest if level.steps[form] == nest.sizes[form]] for form in (TARGET, 2))
        way, rows = next((Arrangement(a, None), b) for a, b in product(*sides) if a is not b)
        rest.remove(rows)
    else:
        way = arranged(nest, rest := [level for level in rest if not (is_empty and level.is_over)])
    columns, idle = way.columns, Level(1, [0] * count)
    over, others = ([each for each in rest if each not in way and each.is_over == side] for side in (True, False))
    if nest.stop:
        over.sort(key=lambda level: nest.stop is not None and nest.stop[0] not in level.axes)
    terms = Level(0, idle.steps) if is_empty else _inner(over, 512 if nest.stop else columns.share) or idle
    if nest.is_transposition:
        terms = _inner(others, 512) or idle
    else:
        rows = _inner(others, columns.share * terms.share) or idle
    outer = sorted([*over, *others], key=lambda level: level.weight)
    for level in over:
        level.steps[DEPTH] = 1
    ordered = [columns, rows, terms, *outer]
    words = [0] * Launch.WORDS
    words += [each[0].strides[each[1]] if type(each) is tuple else each for each in nest.parameters]
    words[Launch.KERNEL], words[Launch.FORMS], words[Launch.FORMS_AT] = nest.kernel, count, len(words)
    words[Launch.LEVELS], words[Launch.CUT] = len(ordered), -1
    for k, level in enumerate(ordered):
        if level.chunk:
            words[Launch.CUT], words[Launch.CHUNK] = k, level.chunk
            words[Launch.SHIFT] = nest.shift(cut or 0) * level.chunk // group.chunk
    words[Launch.IS_ALONG], words[Launch.STEP] = columns.is_over, way.step(nest)
    words[Launch.PACKED] = way.packed.extent if way.packed else 1
    words[Launch.RECIPROCAL] = (1 << 32) // way.step(nest) + 1
    for form, (place, (start, steps)) in enumerate(zip(nest.places, flat, strict=True)):
        table, address = pattern(*way.shape(nest, form))
        kept.append(table)
        own = [0] * Form.WORDS
        own[Form.START], own[Form.PATTERN] = nest.resumes if form == DEPTH else start, address
        own[Form.TASK_STEP] = 0 if cut is None else steps[cut] * group.chunk
        if view := place.view:
            low, own[Form.SPAN] = view.reach()
            assert view.slot is not None
            own[Form.SLOT], own[Form.BASE], own[Form.START] = view.slot, view.offset + low, start - low
            own[Form.THREAD_STEP] = view.thread_step
            is_short = columns.share * nest.sizes[form] < STREAMED_ROW and nest.mode is not Mode.FOLD
            if view.size >= FAR_BYTES and columns.steps[form] and (form != TARGET or is_short):
                own[Form.AHEAD] = _ahead(nest, form, columns, rows, terms)
                is_chosen = form in nest.steered and columns.share * nest.sizes[form] < AHEAD_BYTES // 2
                words[Launch.PREFETCHES] |= own[Form.AHEAD] != 0 or nest.is_transposition or is_chosen
            if view.thread_step:
                own[Form.TASK_STEP] = 0
            elif form == TARGET and cut in nest.over:
                own[Form.TASK_STEP] = view.strides[0]
        if abs(start) + sum([abs(step) * extent for step, extent in zip(steps, nest.extents, strict=True)]) >> 62:
            raise NotCompiled("an index does not fit 64 bits")
        words += own
    if nest.mode:
        _tune(nest, way, terms, words)
    for level in ordered:
        words += [level.extent, *level.steps]
    words[Launch.SIZE] = len(words)
    return words


def _ahead(nest: Nest, form: int, columns: Level, rows: Level, terms: Level) -> int:
    """From an entry to one that is read a little later."""
    is_across = terms.extent > 1 and not columns.is_over
    if form in nest.steered or (nest.cost >= 12 and not is_across):  # a costly loop leaves the processor time for it
        return 0
    run = abs(columns.steps[form]) * (min(columns.share, BLOCK * nest.lanes) if is_across else columns.share)
    following = terms if terms.extent > 1 else rows
    if following.extent == 1 or (run > 4 * AHEAD_BYTES and not is_across):
        return AHEAD_BYTES * (columns.is_over and columns.steps[form] > 0)  # a map is no quicker for it
    return following.steps[form] * -(-AHEAD_BYTES // run)


def _is_tight(nest: Nest, way: Arrangement, form: int) -> bool:
    how = access(*way.shape(nest, form))[0]
    if form in nest.steered:
        return how is Access.PLAIN and not way.packed and not any(way.columns.steps[k] for k in nest.steered[form])
    if form == TARGET:
        return how is Access.PLAIN or nest.mode is Mode.FOLD
    return how in (Access.PLAIN, Access.SAME) and nest.places[form].is_inside(nest.extents)


def _tune(nest: Nest, way: Arrangement, terms: Level, words: list[int]) -> None:
    columns, view, size = way.columns, nest.places[TARGET].view, nest.sizes[TARGET]
    # What goes through a block on the stack should stay in the first level of cache.
    forms = [k for k, place in enumerate(nest.places) if place.view and columns.steps[k]]
    is_plain = nest.mode is not Mode.UPDATE and all(access(*way.shape(nest, k))[0] is Access.PLAIN for k in forms)
    words[Launch.MOST_COLUMNS] = way.step(nest) * (BLOCK if is_plain else BLOCK // 4)
    if columns.share <= 32 * way.step(nest) and nest.volume:
        words[Launch.IS_TIGHT] = all(_is_tight(nest, way, k) for k, place in enumerate(nest.places) if place.view)
    if nest.stop:
        words[Launch.STOPS] = nest.stop[0] in (columns if columns.is_over else terms).axes
    is_long = columns.steps[TARGET] == size and columns.share * size >= 2048 and not way.packed
    if nest.mode is Mode.ASSIGN and view and is_long:
        is_large = view.size >= STREAMED_BYTES and columns.share * size >= STREAMED_ROW
        words[Launch.ALIGNS], words[Launch.STREAMS] = True, is_large and not view.is_read
        is_run = is_copy(nest) and columns.steps[2] == size and nest.places[2].is_inside(nest.extents)
        if is_run and view.size < FAR_BYTES and not nest.is_transposition:
            words[Launch.KERNEL] = runtime.address(f"copy{size}")
