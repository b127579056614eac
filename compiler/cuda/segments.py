"""A segment as launches. A long fold or scan with too few rows to fill a GPU is split into shorter ones.

Nothing is atomic, and the splits depend on the sizes and strides alone. So a result is the same on every run.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from opsem.compiler.bodies import TARGET, reading
from opsem.compiler.cuda import jit, kernels
from opsem.compiler.cuda.devices import Buffer, Device
from opsem.compiler.cuda.updates import without_races
from opsem.compiler.host import Target
from opsem.compiler.nests import BYTE, Arrays, Ints, Level, Levels, Plan, Role, SizedNest, merging, points
from opsem.compiler.steps import Mode

BUSY, WARP, LEAST_TERMS = (16, 2, 4) if jit.IS_SIMULATED else (1 << 19, 32, 16)
"""The threads that keep a large GPU busy, those that read memory together, and the fewest terms that repay a thread."""


def _along(nest: SizedNest, old: Level, new: Levels, start: int = 0) -> SizedNest:
    """With other levels in place of one, which begin so far along it."""
    starts = [first + start * step for first, step in zip(nest.starts, old.steps, strict=True)]
    levels = [replace(level, steps=list(level.steps)) for level in (*nest.levels, *new) if level is not old]
    return replace(nest, slots=list(nest.slots), starts=starts, levels=levels)


def _scaled(level: Level, extent: int, factor: int, is_over: bool) -> Level:
    return Level(extent, [step * factor for step in level.steps], Role(is_over))


def _split(nest: SizedNest, plan: Plan) -> Iterator[SizedNest]:
    nest.levels = nest.merged()
    over = [level for level in nest.levels if level.role.is_over]
    rows = nest.volume // points(over)
    long = max(over, key=lambda level: level.extent, default=None)
    if not long or long.extent < 2 * LEAST_TERMS or nest.body.combine == "RECURSE" or nest.body.stop:
        yield nest
    elif nest.body.mode is Mode.SCAN:
        yield from _scan_in_chunks(nest, long, plan) if rows * 2 <= BUSY else [nest]
    elif (lanes := min(max(BUSY // rows, WARP if long is nest.levels[0] else 1), long.extent // LEAST_TERMS)) > 1:
        yield from _fold_in_lanes(nest, long, lanes, plan)
    else:
        yield nest


def _fold_in_lanes(nest: SizedNest, long: Level, lanes: int, plan: Plan) -> Iterator[SizedNest]:
    """Neighbouring threads take neighbouring terms, and each leaves its total in a table, which is folded in turn."""
    turns, left = divmod(long.extent, lanes)
    main = _along(nest, long, [_scaled(long, turns, lanes, True), _scaled(long, lanes, 1, False)])
    lane, kept = main.levels[-1], sorted([each for each in main.levels if not each.role.is_over], key=main.weight)
    merge = merging(main, kept, [lane], plan)
    yield main
    if left:
        rest = _along(main, main.levels[-2], [], turns)
        rest.levels[-1].extent, rest.resumes = left, True
        yield rest
    yield from _split(merge, plan)


def _scan_in_chunks(nest: SizedNest, long: Level, plan: Plan) -> Iterator[SizedNest]:
    """Each chunk is scanned alone, then their last totals in place. The others take in the last one before them."""
    size, kind, combine = LEAST_TERMS, nest.body.kind, nest.body.combine
    count, left = divmod(long.extent, size)
    yield _along(nest, long, [_scaled(long, size, 1, True), _scaled(long, count, size, False)])
    if left:
        yield _along(nest, long, [_scaled(long, left, 1, True)], count * size)
    levels = [Level(level.extent, [level.steps[TARGET]] * 2, level.role) for level in nest.levels]
    long, slot, start = levels[nest.levels.index(long)], nest.slots[TARGET], nest.starts[TARGET]
    totals = SizedNest(reading(Mode.SCAN, combine, kind), [slot, slot], [start, start], [], levels)
    yield from _split(_along(totals, long, [_scaled(long, count, size, True)], size - 1), plan)
    carry = replace(
        totals, body=reading(Mode.FOLD, combine, kind), starts=[start + long.steps[TARGET], start], resumes=True
    )
    for chunks, length, first in (count - 1, size - 1, size - 1), (1, left, count * size - 1):
        if chunks and length:
            yield _along(
                carry, long, [Level(length, [long.steps[TARGET], 0]), _scaled(long, chunks, size, False)], first
            )


class Launches(Plan):
    def __init__(
        self, device: Device, nests: list[SizedNest], layouts: Sequence[Any], sizes: Ints, has_out: bool
    ) -> None:
        super().__init__(layouts, sizes)
        self.device, self.can_fail = device, any(kernels.can_fail(nest.body) for nest in nests)
        for nest in nests:
            views = self.for_library(nest, 1) if device.has_blas else []
            if views and all(min(level.steps) >= 0 for level in nest.levels):  # PyTorch has no negative strides
                self.actions.append(partial(self._multiply, views))
            else:
                self.actions += [kernels.launch(each, self.reaches, device.stream) for each in _split(nest, self)]

    def __call__(self, arrays: Arrays) -> Any:
        buffers = [*arrays, *[self.device.empty([size], BYTE) for _, size in self.reaches[self.given :]]]
        if self.can_fail:
            buffers.append(self.device.uploaded(np.zeros(1, BYTE)))
        for action in self.actions:
            action(buffers)
        return self.can_fail and self.device.downloaded(buffers[-1])[0]

    def _multiply(self, views: list[Any], buffers: Sequence[Buffer]) -> None:
        left, right, product = (self.device.array(buffers[slot].view(*layout)) for slot, *layout in views)
        self.device.library.matmul(left, right, out=product)


@cache
def target(device: Device) -> Target:
    return Target(
        partial(Launches, device), without_races, device.empty, device.uploaded, device.downloaded, device.sort
    )
