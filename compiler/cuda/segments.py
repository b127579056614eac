"""A segment as launches. A long fold or scan with too few rows to fill a GPU is split into shorter ones.

Nothing is atomic, and the splits depend on the sizes and strides alone. So a result is the same on every run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from opsem.compiler import nests
from opsem.compiler.bodies import TARGET, reading, word_size
from opsem.compiler.cuda import jit, kernels
from opsem.compiler.cuda.devices import Buffer, Device
from opsem.compiler.host import Target
from opsem.compiler.nests import Level, Nest, Outline, Role, matrices, merging, points, reach
from opsem.compiler.scalars import stored_as
from opsem.compiler.steps import Mode
from opsem.reference.dtypes import INT64, DType

BUSY, WARP, LEAST_TERMS = (16, 2, 4) if jit.IS_SIMULATED else (1 << 19, 32, 16)
"""The threads that keep a large GPU busy, those that read memory together, and the fewest terms that repay a thread."""


def _along(nest: Nest, old: Level, new: Sequence[Level], start: int = 0) -> Nest:
    """With other levels in place of one, which begin so far along it."""
    starts = [first + start * step for first, step in zip(nest.starts, old.steps, strict=True)]
    levels = [replace(level, steps=list(level.steps)) for level in (*nest.levels, *new) if level is not old]
    return replace(nest, slots=list(nest.slots), starts=starts, levels=levels)


def _scaled(level: Level, extent: int, factor: int, is_over: bool) -> Level:
    return Level(extent, [step * factor for step in level.steps], Role(is_over))


def _split(nest: Nest, temporary: Callable[[int, DType], int]) -> Iterator[Nest]:
    nest.levels = nest.merged()
    over = [level for level in nest.levels if level.role.is_over]
    rows = nest.volume // points(over)
    long = max(over, key=lambda level: level.extent, default=None)
    if not long or long.extent < 2 * LEAST_TERMS or nest.body.combine == "RECURSE" or nest.body.stop:
        yield nest
    elif nest.body.mode is Mode.SCAN:
        yield from _scan_in_chunks(nest, long, temporary) if rows * 2 <= BUSY else [nest]
    elif (lanes := min(max(BUSY // rows, WARP if long is nest.levels[0] else 1), long.extent // LEAST_TERMS)) > 1:
        yield from _fold_in_lanes(nest, long, lanes, temporary)
    else:
        yield nest


def _fold_in_lanes(nest: Nest, long: Level, lanes: int, temporary: Callable[[int, DType], int]) -> Iterator[Nest]:
    """Neighbouring threads take neighbouring terms, and each leaves its total in a table, which is folded in turn."""
    turns, left = divmod(long.extent, lanes)
    main = _along(nest, long, [_scaled(long, turns, lanes, True), _scaled(long, lanes, 1, False)])
    lane, kept = main.levels[-1], sorted([each for each in main.levels if not each.role.is_over], key=main.weight)
    merge = merging(main, kept, [lane], temporary(points(kept), np.dtype(stored_as(nest.body.kind))))
    yield main
    if left:
        rest = _along(main, main.levels[-2], [], turns)
        rest.levels[-1].extent, rest.resumes = left, True
        yield rest
    yield from _split(merge, temporary)


def _scan_in_chunks(nest: Nest, long: Level, temporary: Callable[[int, DType], int]) -> Iterator[Nest]:
    """Each chunk is scanned alone, then their last totals in place. The others take in the last one before them."""
    size, kind, combine = LEAST_TERMS, nest.body.kind, nest.body.combine
    count, left = divmod(long.extent, size)
    yield _along(nest, long, [_scaled(long, size, 1, True), _scaled(long, count, size, False)])
    if left:
        yield _along(nest, long, [_scaled(long, left, 1, True)], count * size)
    levels = [Level(level.extent, [level.steps[TARGET]] * 2, level.role) for level in nest.levels]
    long, slot, start = levels[nest.levels.index(long)], nest.slots[TARGET], nest.starts[TARGET]
    totals = Nest(reading(Mode.SCAN, combine, kind), [slot, slot], [start, start], [], levels)
    yield from _split(_along(totals, long, [_scaled(long, count, size, True)], size - 1), temporary)
    carry = replace(
        totals, body=reading(Mode.FOLD, combine, kind), starts=[start + long.steps[TARGET], start], resumes=True
    )
    for chunks, length, first in (count - 1, size - 1, size - 1), (1, left, count * size - 1):
        if chunks and length:
            yield _along(
                carry, long, [Level(length, [long.steps[TARGET], 0]), _scaled(long, chunks, size, False)], first
            )


class Segment(nests.Segment):
    def __init__(self, device: Device, outlines: Sequence[Outline], temporaries: Sequence[DType]) -> None:
        super().__init__(outlines, temporaries)
        self.device = device

    def plan(self, nests: list[Nest], arrays: Sequence[Any], sizes: Sequence[int], has_out: bool) -> nests.Plan:
        device, buffers, actions = self.device, list(arrays), list[Callable[[Sequence[Buffer]], None]]()

        def temporary(size: int, dtype: DType) -> int:
            buffers.append(Buffer((size,), (dtype.itemsize,), dtype, 0, None))
            return len(buffers) - 1

        for size, dtype in zip(sizes, self.temporaries, strict=True):
            temporary(size, dtype)
        for nest in nests:
            if views := self._matrices(nest, buffers):
                actions.append(partial(self._multiply, views))
            else:
                actions += [kernels.launch(each, buffers, device.stream) for each in _split(nest, temporary)]
        own, can_fail = buffers[len(arrays) :], any(kernels.can_fail(nest.body) for nest in nests)

        def run(arrays: tuple[Buffer, ...]) -> Any:
            failure = [device.uploaded(np.zeros(1, INT64))] if can_fail else []
            buffers = [*arrays, *[device.empty(each.shape, each.dtype) for each in own], *failure]
            for action in actions:
                action(buffers)
            return can_fail and device.downloaded(buffers[-1])[0]

        return run

    def _matrices(self, nest: Nest, buffers: Sequence[Buffer]) -> list[Any]:
        """The operands of a product, if PyTorch can view them as matrices and has an exact BLAS."""
        sides = matrices(nest, nest.merged()) if self.device.has_blas and not nest.resumes else None
        if not sides or any(level.role.is_over for level in sides.rest):
            return []
        is_inside = all(nest.is_inside(k, reach(buffers[slot])) for k, slot in enumerate(nest.slots))
        return [*sides.views(nest)] if is_inside and min(min(level.steps) for level in nest.levels) >= 0 else []

    def _multiply(self, views: Sequence[Any], buffers: Sequence[Buffer]) -> None:
        tensors = []
        for slot, start, shape, steps in views:
            size = word_size(dtype := buffers[slot].dtype)
            tensors.append(
                self.device.array(buffers[slot].view(start * size, shape, [step * size for step in steps], dtype))
            )
        self.device.library.matmul(*tensors[:2], out=tensors[2])


@cache
def target(device: Device) -> Target:
    return Target(partial(Segment, device), device.empty, device.uploaded, device.downloaded, device.sort)
