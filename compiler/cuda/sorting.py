"""A stable radix sort, and searches in its result. Every array holds int64."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from opsem.compiler.bodies import INDEX, Body, Instruction
from opsem.compiler.cuda import jit
from opsem.compiler.cuda.jit import cuda
from opsem.compiler.cuda.kernels import Stage
from opsem.compiler.cuda.launches import Launch
from opsem.compiler.cuda.schedule import Job, launches
from opsem.compiler.nests import Coordinate, Nest, Place, View, temporary
from opsem.compiler.steps import Mode
from opsem.reference.dtypes import INT64

_BITS, _CHUNK = 6, 64
"""A pass sorts by so many bits, and one thread deals so many consecutive keys."""
_MASK = (1 << _BITS) - 1


@jit.function
def _first_not_below(values: Any, low: int, high: int, wanted: int) -> int:
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if values[middle] < wanted else (low, middle)
    return low


@jit.on_indices
def _begin(items: int, start: int, stride: int, buckets: int, keys: Any, cells: Any, order: Any) -> None:
    for k in range(cuda.grid(1), items, cuda.gridsize(1)):
        key = keys[start + k * stride]
        cells[k], order[k] = key if 0 <= key < buckets else buckets, k


@jit.on_indices
def _tally(items: int, count: int, shift: int, digits: int, cells: Any, counts: Any) -> None:
    for chunk in range(cuda.grid(1), items, cuda.gridsize(1)):
        for digit in range(digits):
            counts[digit * items + chunk] = 0
        for k in range(chunk * _CHUNK, min(chunk * _CHUNK + _CHUNK, count)):
            counts[(cells[k] >> shift & _MASK) * items + chunk] += 1


@jit.on_indices
def _deal(items: int, count: int, shift: int, cells: Any, order: Any, ends: Any, dealt: Any, new_order: Any) -> None:
    for chunk in range(cuda.grid(1), items, cuda.gridsize(1)):
        for k in range(min(chunk * _CHUNK + _CHUNK, count) - 1, chunk * _CHUNK - 1, -1):
            own = (cells[k] >> shift & _MASK) * items + chunk
            ends[own] = place = ends[own] - 1
            dealt[place], new_order[place] = cells[k], order[k]


@jit.on_indices
def _find_starts(items: int, count: int, cells: Any, starts: Any) -> None:
    for bucket in range(cuda.grid(1), items, cuda.gridsize(1)):
        starts[bucket] = _first_not_below(cells, 0, count, bucket)


@jit.on_indices
def _find_places(items: int, cells: Any, order: Any, starts: Any, places: Any) -> None:
    for k in range(cuda.grid(1), items, cuda.gridsize(1)):
        places[order[k]] = k - starts[cells[k]]


@jit.on_indices
def _rank(items: int, last: int, buckets: Any, bounds: Any, starts: Any, order: Any, target: Any) -> None:
    for k in range(cuda.grid(1), items, cuda.gridsize(1)):
        bucket = min(max(buckets[k], 0), last)
        target[k] = _first_not_below(order, starts[bucket], starts[bucket + 1], bounds[k]) - starts[bucket]


def _each(kernel: jit.Kernel, items: int, *more: int | View) -> Iterator[Launch]:
    if items:
        grid = (min(-(-items // jit.THREADS), jit.BLOCKS),)
        yield Launch(kernel, grid, (jit.THREADS,), dict(zip(kernel.types, [items, *more], strict=True)))


def _running_sum(vector: View) -> Job:
    """In place."""
    place, sizes = Place(vector, [Coordinate(0, {0: 1})]), (8, 8, 8)
    body = Body("SCAN", "SUM", "", "", "int64", 1, sizes, 0, (Instruction("load", INDEX, (), (2, "int64")),), 0)
    nest = Nest(Mode.SCAN, 0, list(vector.shape), [place, Place(None, ()), place], sizes, over=frozenset([0]))
    return Job(Stage(body, 0, 0), nest)


def sort(keys: View, buckets: int, starts: View, order: View | None, places: View | None) -> Iterator[Launch]:
    """As `steps.Sort` says."""
    count, stride = math.prod(keys.shape), keys.strides[0] // 8 if len(keys.shape) == 1 else 1
    chunks, shifts = -(-count // _CHUNK), range(0, buckets.bit_length() if count else 0, _BITS)
    cells = [temporary([count], INT64), temporary([count], INT64)]
    orders = [order or temporary([count], INT64), temporary([count], INT64)]
    if len(shifts) % 2:  # each pass swaps the two, and the last must leave its result in `order`
        orders.reverse()
    yield from _each(_begin, count, -keys.reach()[0] // 8, stride, buckets, keys, cells[0], orders[0])
    for shift in shifts:
        digits = min((buckets >> shift) + 1, 1 << _BITS)
        counts = temporary([digits * chunks], INT64)
        yield from _each(_tally, chunks, count, shift, digits, cells[0], counts)
        yield from launches([_running_sum(counts)])
        yield from _each(_deal, chunks, count, shift, cells[0], orders[0], counts, cells[1], orders[1])
        cells.reverse()
        orders.reverse()
    yield from _each(_find_starts, buckets + 3, count, cells[0], starts)
    if places:
        yield from _each(_find_places, count, cells[0], orders[0], starts, places)


def rank(buckets: View, bounds: View, starts: View, order: View, target: View) -> Iterator[Launch]:
    """As `steps.Rank` says."""
    return _each(_rank, math.prod(target.shape), starts.shape[0] - 2, buckets, bounds, starts, order, target)
