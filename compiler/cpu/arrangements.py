"""The choice of the axes that a nest's kernel runs along."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from opsem.compiler.bodies import DEPTH, TARGET
from opsem.compiler.cpu.records import FAR_BYTES, LEFT, RIGHT, access, is_apart
from opsem.compiler.nests import Level, Nest, levels
from opsem.compiler.steps import Mode

_MISS_CYCLES = 25
"""For each row that a vector gathers from a far buffer. Rows that are taken one at a time are prefetched."""


class Arrangement(NamedTuple):
    """The columns fill a vector's lanes. A short level may be packed into each column."""

    columns: Level
    packed: Level | None

    def shape(self, nest: Nest, form: int) -> tuple[int, int, int, int, int]:
        """The arguments of `access` and `pattern`."""
        count, inner = (self.packed.extent, self.packed.steps[form]) if self.packed else (1, 0)
        return nest.lanes, nest.sizes[form], self.columns.steps[form], count, inner

    def step(self, nest: Nest) -> int:
        return nest.lanes // self.packed.extent if self.packed else nest.lanes


class Order(NamedTuple):
    """A kernel runs its columns, rows and terms itself, and the driver runs the outer levels."""

    way: Arrangement
    rows: Level
    terms: Level
    outer: list[Level]


def _arrangements(nest: Nest, found: Sequence[Level]) -> Iterator[Arrangement]:
    for columns in found:
        if columns.is_over and (nest.merger is None if nest.mode is Mode.FOLD else nest.resumes):  # a recursion
            continue
        if nest.stop and not nest.stop[1].isdisjoint(columns.axes):
            continue
        yield Arrangement(columns, None)
        for packed in found[:3] if not nest.stop else ():
            fits = packed.extent <= nest.lanes and not packed.chunk and packed is not columns
            if fits and packed.is_over <= columns.is_over and not (columns.is_over and nest.mode is Mode.SCAN):
                yield Arrangement(columns, packed)


def _cycles(nest: Nest, found: Sequence[Level], way: Arrangement) -> float:
    """An estimate for each point, from what a vector costs and what a row does."""
    columns, packed = way
    count, terms = packed.extent if packed else 1, 1
    for level in found if nest.over else ():
        terms = max(terms, level.share) if level.is_over and level not in way else terms
    vector, row = 1.5 + nest.cost / 3, 6.0
    for form, place in enumerate(nest.places):
        if not place.view:
            continue
        step, inner_step = columns.steps[form], packed.steps[form] if packed else 0
        each, once = _loading(nest.lanes, nest.sizes[form], step, count, inner_step)
        if form in nest.steered and any(any(way.shape(nest, k)[2::2]) for k in nest.steered[form]):
            rows = nest.lanes // (1 if any(way.shape(nest, k)[4] for k in nest.steered[form]) else count)
            each, once = 1.2 * nest.lanes + _MISS_CYCLES * rows * (place.view.size >= FAR_BYTES), 2
        if form != TARGET:
            each = each if step or form in nest.steered else 0.5
        elif nest.mode is Mode.UPDATE:
            each = min(2 * each, 2 * nest.lanes) if is_apart(step, count, inner_step) else 2 * nest.lanes
        elif nest.mode is Mode.SCAN:
            each = 1.5 * each + 6 * columns.is_over
        elif columns.is_over:
            each, once = 0.5, (5 * nest.lanes if packed and not packed.is_over else 10) / terms
        elif nest.mode is Mode.FOLD:
            each, once = 1 + each / terms, 2 + (20 + once) / terms
        else:
            each *= 1.5
        vector, row = vector + each, row + once
    return (-(-columns.share // (nest.lanes // count)) * vector + row) / (columns.share * count)


@lru_cache(maxsize=1 << 12)
def _loading(lanes: int, *shape: int) -> tuple[float, float]:
    """The cycles for each vector of a form, and for each row."""
    how, windows = access(lanes, *shape)
    return ((0.5, 2), (0.5, 2), (1 + 2 * windows, 15 + 10 * windows), (1.4 * lanes, 20))[how]


def estimate(nest: Nest, found: Sequence[Level]) -> float:
    return min([_cycles(nest, found, way) for way in _arrangements(nest, found)], default=math.inf)


def _arranged(nest: Nest, found: Sequence[Level]) -> Arrangement:
    ways = list(_arrangements(nest, found))
    if len(ways) > 1:
        return min(ways, key=lambda way: _cycles(nest, found, way))
    steps = [0] * len(nest.places)
    steps[TARGET], steps[DEPTH] = nest.sizes[TARGET], 0
    return ways[0] if ways else Arrangement(Level(1, steps), None)


def _taken(candidates: list[Level], idle: Level, points: int) -> Level:
    """The next level in memory, unless the kernel would then have too little to do."""
    if not candidates:
        return idle
    return candidates[0] if points * candidates[0].share >= 512 else max(candidates, key=lambda each: each.share)


def ordered(nest: Nest, found: list[Level]) -> Order:
    idle, size = Level(1, [0] * len(nest.places)), nest.sizes[TARGET]
    over, kept = ([level for level in found if level.is_over == side] for side in (True, False))
    if nest.is_transposition:
        way = Arrangement(next((level for level in kept if level.steps[TARGET] == size), idle), None)
        rows = next((level for level in kept if level.steps[2] == size and level not in way), idle)
        terms = _taken([level for level in kept if level is not rows and level not in way], idle, 512)
    elif nest.is_product:
        way = Arrangement(next((level for level in kept if level.steps == [size, 0, 0, size]), idle), None)
        rows = _taken([level for level in kept if not level.steps[RIGHT] and level.steps[LEFT]], idle, 0)
        terms = _taken(over, idle, 0)
    elif 0 in nest.extents:  # a fold of no terms
        found, way, terms = kept, _arranged(nest, kept), Level(0, idle.steps)
        rows = _taken([level for level in kept if level not in way], idle, 0)
    else:
        way = _arranged(nest, found)
        over = [level for level in over if level not in way]
        if stop := nest.stop:
            over.sort(key=lambda level: stop[0] not in level.axes)
        terms = _taken(over, idle, 512 if stop else way.columns.share)
        rows = _taken([level for level in kept if level not in way], idle, way.columns.share * terms.share)
    return Order(way, rows, terms, [level for level in found if level not in (*way, rows, terms)])


def tiled_estimate(nest: Nest) -> float:
    """The cycles for each point of a product. A tile has 8 rows, and two of its multiplications take a cycle."""
    order = ordered(nest, levels(nest, nest.flat()))
    columns, rows, terms = order.way.columns.extent, order.rows.extent, order.terms.extent
    vectors = -(-columns // nest.lanes) * -(-rows // 8) * 8
    return (vectors * (0.55 * terms + 3) + 40) / (columns * rows * terms)
