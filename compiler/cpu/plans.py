"""Steps at the sizes of one call. A plan is made once for those sizes, and then runs without looking at a term."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from opsem.compiler.bodies import TARGET
from opsem.compiler.cpu import jit, launches, runtime, schedule
from opsem.compiler.cpu.records import FIRST_SLOT, SCRATCH_SLOT, Gives, Group, Record, Text
from opsem.compiler.cpu.staging import along
from opsem.compiler.nests import Nest, View, is_fill, is_zeros
from opsem.compiler.steps import Mode
from opsem.reference.dtypes import Array, DType
from opsem.reference.runtime.tensors import room

Action = Callable[[list[Array]], Any]
"""Something that Python does with the arrays of a call, in the order of their slots."""

_MOST_BRANCHES = 64
FRESH_BYTES, _PAGE_BYTES = 1 << 24, 1 << 21
"""The C library often takes an array this large straight from the system, and NumPy asks for pages of this size."""


class Stage:
    """The work up to the next size that depends on data, as it is collected."""

    def __init__(self, slots: int) -> None:
        self.slots, self.first_slot = slots, slots
        self.made: list[tuple[tuple[int, ...], DType]] = []
        self.work: list[list[Nest] | Action] = [[]]
        self.temporaries: list[View] = []
        self.kept: list[object] = []
        self.zeros: set[int | None] = set()
        """The slots of the arrays that are made full of zeros."""

    def make(self, shape: Sequence[int], dtype: DType) -> int:
        room(tuple(shape), dtype)
        self.made.append((tuple(shape), dtype))
        self.slots += 1
        return self.slots - 1

    def add(self, work: Nest | Action) -> None:
        if not isinstance(work, Nest):
            self.work += [work, []]
        elif isinstance(nests := self.work[-1], list):
            nests.append(work)

    def finished(self, keeps_checks_apart: bool, ending: Action | tuple[Gives, int]) -> Text:
        """The first record, which leads to the rest. The results come from a function, or are the first arrays made."""
        is_last = not isinstance(ending, Branch)
        if is_last and len(self.work) == 1 and isinstance(nests := self.work[0], list):
            _drop_unread(nests)
            self._join_fills(nests)
            self._leave_zeros_to_the_system(nests)
        runs = [schedule.grouped(work, keeps_checks_apart) if isinstance(work, list) else work for work in self.work]
        groups = [group for run in runs if isinstance(run, list) for group in run]
        for group in groups if is_last else ():
            schedule.shrink(group)
        used = [place.view for group in groups for nest in group.nests for place in nest.places if place.view]
        needed = [view for view in self.temporaries if view.users or not is_last]
        views, size = [view for view in dict.fromkeys([*needed, *used]) if view.slot is None], 0
        for view in views:
            view.offset, size = size, size + -(-view.size // 64) * 64 * view.copies
        is_brief = isinstance(ending, tuple) and size < runtime.LARGE
        slot = SCRATCH_SLOT if is_brief or not views else self.make([size], np.dtype(np.uint8))
        for view in views:
            view.slot = slot
        for k, run in reversed(list(enumerate(runs))):
            if not isinstance(run, list):
                ending = _after(run, ending)
            elif k and (run[0].nests or isinstance(ending, Branch)):
                ending = partial(runtime.run, self._record(run, [], 0, ending))
        return self._record(runs[0], self.made, size if is_brief else 0, ending)  # type: ignore[arg-type]

    def _join_fills(self, nests: list[Nest]) -> None:
        """Boxes of one constant that add up to all of an array become one pass over it, which has no gaps to skip."""
        writers: dict[View | None, list[Nest]] = {}
        for nest in nests:
            writers.setdefault(nest.places[TARGET].view, []).append(nest)
        for view, (first, *later) in writers.items():
            is_new = view and (view.slot is None or view.slot >= self.first_slot)
            if not (view and is_new and is_fill(first) and first.places[TARGET].word_axis is None):
                continue
            fills, others = list[Nest](), list[Nest]()
            for nest in later:
                is_alike = is_fill(nest) and (nest.kernel, nest.parameters) == (first.kernel, first.parameters)
                (fills if is_alike and all(_are_apart(nest, other) for other in others) else others).append(nest)
            if fills and sum([nest.volume for nest in (first, *fills)]) >= math.prod(view.shape):
                first.extents, first.places[TARGET] = list(view.shape), along(view, range(len(view.shape)))
                nests[:] = [nest for nest in nests if nest not in fills]

    def _leave_zeros_to_the_system(self, nests: list[Nest]) -> None:
        """Fresh pages are zeros at no cost until they are touched, which pays if few of them will be."""
        for fill in list(filter(is_zeros, nests)):
            view = fill.places[TARGET].view
            if view and view.size >= FRESH_BYTES and (view.slot or 0) >= self.first_slot:
                writers = [nest for nest in nests if nest.places[TARGET].view is view]
                if writers[0] is fill and sum(map(_runs, writers[1:])) * _PAGE_BYTES <= view.size // 2:
                    nests.remove(fill)
                    self.zeros.add(view.slot)

    def _record(self, groups: list[schedule.Group], made: list[Any], scratch: int, ending: Any) -> Text:
        words = [0] * Record.WORDS
        words[Record.SLOTS], words[Record.SCRATCH], words[Record.ARRAYS] = self.slots, scratch, len(made)
        cycles = sum(schedule.cycles(nest) for group in groups for nest in group.nests)
        words[Record.GROUPS], words[Record.IS_LONG] = len(groups), cycles >= schedule.SHARED_CYCLES
        kept: list[object] = [ending, *self.kept]
        if isinstance(ending, tuple):
            words[Record.GIVES], words[Record.RESULTS] = ending
        else:
            words[Record.THEN] = id(ending)
        if isinstance(ending, Branch):
            words[Record.BRANCHES], words[Record.FETCHES] = id(ending.plans), len(ending.views)
            words += [word for view in ending.views for word in (view.slot or 0, view.offset, view.size)]
        for slot, (shape, dtype) in enumerate(made, self.first_slot):
            is_large = math.prod(shape) * dtype.itemsize >= runtime.LARGE
            allocator = partial(np.zeros if slot in self.zeros else runtime.large_array, shape, dtype)
            kept += [dtype, allocator]
            words += [id(allocator) if is_large or slot in self.zeros else 0, id(dtype), len(shape), *shape]
        for group in groups:
            words += _group(group, kept)
        text = Text(struct.pack(f"{len(words)}q", *words))
        text.kept = kept
        return text


def _drop_unread(nests: list[Nest]) -> None:
    """A temporary is only computed as far as it is read: a mask may have shortened its readers, or left them empty."""
    needed: dict[View, list[int]] = {}
    for nest in reversed(list(nests)):
        target = nest.places[TARGET]
        if nest.mode and (view := target.view) and _is_private(view):
            if view not in needed:
                nests.remove(nest)
                continue
            for axis in range(len(nest.extents)) if nest.mode in (Mode.ASSIGN, Mode.FOLD) else ():
                if (dim := target.dimension_of(axis, 0)) is not None:
                    nest.extents[axis] = min(nest.extents[axis], max(needed[view][dim], 2))  # no axis has one point
        for place in nest.places:
            if (view := place.view) and _is_private(view):
                ends = [each.ends(nest.extents)[1] + 1 if each.is_whole else 1 << 62 for each in place.index]
                ends = ends if nest.mode else list(view.shape)
                needed[view] = [*map(max, ends, needed.get(view, [1] * len(ends)))]
    for view, ends in needed.items():
        view.shape = [*map(min, view.shape, ends)]
        view.lay_out(range(len(ends)))


def _is_private(view: View) -> bool:
    return view.slot is None and not view.users


def _are_apart(a: Nest, b: Nest) -> bool:
    """Whether some dimension parts what two nests write to one target."""
    for mine, other in zip(a.places[TARGET].index, b.places[TARGET].index, strict=False):
        (low, high), (other_low, other_high) = mine.ends(a.extents), other.ends(b.extents)
        if mine.is_whole and other.is_whole and (high < other_low or other_high < low):
            return True
    return False


def _runs(nest: Nest) -> int:
    """About how many pages of its target a nest writes to."""
    size, steps = nest.sizes[TARGET], nest.flat()[TARGET][1]
    run = max([extent for extent, step in zip(nest.extents, steps, strict=True) if step == size], default=1)
    return nest.volume // min(max(run, 1), _PAGE_BYTES // size)


def _group(group: schedule.Group, kept: list[object]) -> list[int]:
    words = [0] * Group.WORDS
    views = {place.view for nest in group.nests for place in nest.places if place.view} if group.axes else ()
    traffic = sum([view.reach()[1] for view in views])
    for k, nest in enumerate(group.nests):
        words += launches.launch(nest, group.cuts(k), traffic, kept)
    words[Group.SIZE], words[Group.LAUNCHES] = len(words), len(group.nests)
    words[Group.TASKS], words[Group.TASKS_OF_SLICE] = math.prod([each.tasks for each in group.nested]), group.tasks
    return words


def arrays_in(values: Sequence[Any]) -> Iterator[Array]:
    for value in values:
        if type(value) is np.ndarray:
            yield value
        elif type(value) in (list, tuple):
            yield from (item for item in value if type(item) is np.ndarray)


def _after(action: Action, following: Any) -> Action:
    def both(arrays: list[Array]) -> Any:
        action(arrays)
        return following(arrays)

    return both


class Branch:
    """Goes on by the plan for the sizes that some buffers hold. Only sizes that have no plan yet come through here."""

    def __init__(self, views: Sequence[View], planned: Callable[[list[Array]], Text]) -> None:
        self.views, self.planned = views, planned
        self.sources = [opened(view, view.shape, view.strides) for view in views]
        self.plans: dict[bytes, Text] = {}

    def __call__(self, arrays: list[Array]) -> Any:
        sizes = [source(arrays).copy() for source in self.sources]
        key = b"".join([each.tobytes() for each in sizes])
        with jit.LOCK, np.errstate(all="ignore"):
            if len(self.plans) >= _MOST_BRANCHES or len(key) > 1 << 12:
                self.plans.clear()
            try:
                plan = self.plans[key] = self.planned(sizes)
            except runtime.DECLINED:
                return None
        return runtime.run(plan, arrays)


def opened(view: View, shape: Sequence[int], strides: Sequence[int], start: int = 0) -> Action:
    """Entries of a view whose slot is a contiguous array, for NumPy."""
    shape, strides, dtype = tuple(shape), tuple(strides), view.dtype
    view.users += 1
    return lambda arrays: np.ndarray(shape, dtype, arrays[view.slot - FIRST_SLOT], view.offset + start, strides)  # type: ignore[operator]
