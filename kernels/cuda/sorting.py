"""The kernels of a stable radix sort, and of searches in its result. Every array holds int64."""

from typing import Any

from opsem.kernels.cuda.device import cuda, function, kernel

BITS, CHUNK = 6, 64
"""A pass sorts by so many bits, and one thread deals so many consecutive keys."""


@function
def _first_not_below(values: Any, low: int, high: int, wanted: int) -> int:
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if values[middle] < wanted else (low, middle)
    return low


@kernel
def begin(count: int, start: int, stride: int, buckets: int, keys: Any, cells: Any, order: Any) -> None:
    for k in range(cuda.grid(1), count, cuda.gridsize(1)):
        key = keys[start + k * stride]
        cells[k], order[k] = key if 0 <= key < buckets else buckets, k


@kernel
def tally(count: int, chunks: int, shift: int, digits: int, cells: Any, counts: Any) -> None:
    for chunk in range(cuda.grid(1), chunks, cuda.gridsize(1)):
        for digit in range(digits):
            counts[digit * chunks + chunk] = 0
        for k in range(chunk * CHUNK, min(chunk * CHUNK + CHUNK, count)):
            counts[(cells[k] >> shift & (1 << BITS) - 1) * chunks + chunk] += 1


@kernel
def deal(
    count: int, chunks: int, shift: int, cells: Any, order: Any, ends: Any, new_cells: Any, new_order: Any
) -> None:
    for chunk in range(cuda.grid(1), chunks, cuda.gridsize(1)):
        for k in range(chunk * CHUNK, min(chunk * CHUNK + CHUNK, count)):
            own = (cells[k] >> shift & (1 << BITS) - 1) * chunks + chunk
            new_cells[ends[own]], new_order[ends[own]] = cells[k], order[k]
            ends[own] += 1


@kernel
def find_starts(count: int, cells: Any, starts: Any) -> None:
    for bucket in range(cuda.grid(1), len(starts), cuda.gridsize(1)):
        starts[bucket] = _first_not_below(cells, 0, count, bucket)


@kernel
def find_places(count: int, cells: Any, order: Any, starts: Any, places: Any) -> None:
    for k in range(cuda.grid(1), count, cuda.gridsize(1)):
        places[order[k]] = k - starts[cells[k]]


@kernel
def rank(count: int, buckets: Any, bounds: Any, starts: Any, order: Any, target: Any) -> None:
    for k in range(cuda.grid(1), count, cuda.gridsize(1)):
        bucket = min(max(buckets[k], 0), len(starts) - 2)
        target[k] = _first_not_below(order, starts[bucket], starts[bucket + 1], bounds[k]) - starts[bucket]
