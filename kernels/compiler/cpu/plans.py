"""Steps at the sizes of one call. A plan is made once for those sizes, and then runs without looking at a term."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from opsem.kernels.compiler.cpu import jit, runtime, schedule
from opsem.kernels.compiler.cpu.nests import Nest, View
from opsem.kernels.compiler.cpu.records import FIRST_SLOT, SCRATCH_SLOT, Group, Record, Text
from opsem.reference.dtypes import Array, DType
from opsem.reference.runtime.tensors import room

Action = Callable[[list[Array]], Any]
"""Something that Python does with the arrays of a call, in the order of their slots."""

_MOST_BRANCHES = 64


class Stage:
    """The work up to the next size that depends on data, as it is collected."""

    def __init__(self, slots: int) -> None:
        self.slots, self.first_slot = slots, slots
        self.made: list[tuple[tuple[int, ...], DType]] = []
        self.work: list[list[Nest] | Action] = [[]]
        self.temporaries: list[View] = []
        self.kept: list[object] = []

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

    def finished(self, is_last: bool, keeps_checks_apart: bool, results: tuple[int, bool] = (0, False)) -> list[Any]:
        """Records and actions. `results` says how many of the arrays that are made a lone record gives, and how."""
        runs = [schedule.grouped(work, keeps_checks_apart) if isinstance(work, list) else work for work in self.work]
        groups = [group for run in runs if isinstance(run, list) for group in run]
        for group in groups if is_last else ():
            schedule.shrink(group)
        used = [place.view for group in groups for nest in group.nests for place in nest.places if place.view]
        views, size = [view for view in dict.fromkeys([*self.temporaries, *used]) if view.slot is None], 0
        for view in views:
            # One that is shared out among threads has noted its whole size in its offset.
            view.offset, size = size, size + -(-(view.offset or view.size) // 64) * 64
        is_brief = is_last and len(runs) == 1 and size < runtime.LARGE
        slot = SCRATCH_SLOT if is_brief or not views else self.make([size], np.dtype(np.uint8))
        for view in views:
            view.slot = slot
        return [
            self._record(run, self.made if k == 0 else [], size if is_brief else 0, results)
            if isinstance(run, list)
            else run
            for k, run in enumerate(runs)
            if k == 0 or not isinstance(run, list) or run[0].nests
        ]

    def _record(self, groups: list[schedule.Group], made: list[Any], scratch: int, results: tuple[int, bool]) -> Text:
        words = [0] * Record.WORDS
        words[Record.SLOTS], words[Record.SCRATCH], words[Record.ARRAYS] = self.slots, scratch, len(made)
        (words[Record.RESULTS], words[Record.IS_TUPLE]), words[Record.GROUPS] = results, len(groups)
        words[Record.IS_LONG] = (
            sum(schedule.cycles(n) for group in groups for n in group.nests) >= schedule.SHARED_CYCLES
        )
        for shape, dtype in made:
            is_large = math.prod(shape) * dtype.itemsize >= runtime.LARGE
            self.kept += [dtype, allocator := partial(runtime.large_array, shape, dtype) if is_large else None]
            words += [id(allocator) if is_large else 0, id(dtype), len(shape), *shape]
        for group in groups:
            own = [0] * Group.WORDS
            for nest, axis in zip(group.nests, group.axes, strict=True):
                own += schedule.launch(nest, group, axis, self.kept)
            own[Group.SIZE], own[Group.TASKS], own[Group.LAUNCHES] = len(own), group.tasks, len(group.nests)
            own[Group.IS_SHARED] = group.tasks > 1
            words += own
        text = Text(struct.pack(f"{len(words)}q", *words))
        text.kept = self.kept
        return text


def arrays_in(values: Sequence[Any]) -> Iterator[Array]:
    for value in values:
        if type(value) is np.ndarray:
            yield value
        elif type(value) in (list, tuple):
            yield from (item for item in value if type(item) is np.ndarray)


class Plan:
    """Records with Python between them. It gives the results, or None if a check fails."""

    def __init__(self, work: list[Any], ending: Action) -> None:
        self.work, self.ending = work, ending
        self.kept: list[object] = []

    def __call__(self, *values: Any) -> Any:
        return self.resume([*arrays_in(values)])

    def resume(self, arrays: list[Array]) -> Any:
        for work in self.work:
            if type(work) is not Text:
                work(arrays)
            elif (made := runtime.run(work, arrays)) is None:
                return None
            else:
                arrays += made
        return self.ending(arrays)


class Branch:
    """Goes on by the plan for the sizes that some buffers hold."""

    def __init__(self, sources: Sequence[Action], planned: Callable[[list[Array]], Plan | None]) -> None:
        self.sources, self.planned = sources, planned
        self.plans: dict[bytes, Plan | None] = {}

    def __call__(self, arrays: list[Array]) -> Any:
        sizes = [source(arrays) for source in self.sources]
        key = b"".join([each.tobytes() for each in sizes])
        plan = self.plans.get(key)
        if plan is None:
            with jit.LOCK:
                if len(self.plans) >= _MOST_BRANCHES or len(key) > 1 << 16:
                    self.plans.clear()
                plan = self.plans[key] = self.planned([each.copy() for each in sizes])
        return plan and plan.resume(arrays)


def opened(view: View, shape: Sequence[int], strides: Sequence[int], start: int = 0) -> Action:
    """Entries of a view whose slot is a contiguous array, for NumPy."""
    shape, strides, dtype = tuple(shape), tuple(strides), view.dtype
    view.users += 1
    return lambda arrays: np.ndarray(shape, dtype, arrays[view.slot - FIRST_SLOT], view.offset + start, strides)  # type: ignore[operator]
