"""An axis that is cut into consecutive segments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opsem.reference.dtypes import INT64, Array
from opsem.reference.runtime.numbers import LIMIT, clipped, span
from opsem.reference.runtime.reductions import Monoid, accumulator, neutral, spread
from opsem.reference.runtime.tensors import SMALL, along, room

_LONG = 4096
"""Segments of this length on average are worth a turn of a Python loop each."""


def lengths_within(lengths: Array, most: int) -> Array:
    return np.asarray(clipped(lengths, 0, min(most, LIMIT - 1)), INT64)


def are_long(lengths: Array) -> bool:
    return bool(lengths.sum(dtype=float) >= _LONG * lengths.size)


def are_wide(extent: int, segments: int) -> bool:
    """Whether finding one point in each segment of an axis is quicker than testing every point."""
    return extent * 64 >= segments * SMALL


def are_even(lengths: Array, most: int) -> bool:
    """Whether padding segments to the `most` wastes little."""
    return bool(lengths.size * most <= 2 * lengths.sum(dtype=float) + SMALL)


def stacked(values: Sequence[Any], position: int, ndim: int) -> Array:
    """The values at the points of one axis, as one value."""
    return np.concatenate(np.broadcast_arrays(*[spread(value, {}, ndim) for value in values]), position)


def laid_out(lengths: Array) -> tuple[Any, ...]:
    """The points of segments with these lengths: their number, each one's segment by coordinate, and its place."""
    counts = np.maximum(lengths, 0).ravel()
    ends = np.add.accumulate(counts, dtype=accumulator((np.add, None), counts, counts.size))
    room((total := ends.item(-1),), INT64)
    owners = [each.repeat(counts) for each in np.unravel_index(np.arange(counts.size), lengths.shape)]
    places = np.arange(total)
    places -= (ends - counts).repeat(counts)
    return total, *owners, places


def are_end_to_end(lengths: Array, most: int) -> bool:
    """Whether segments with these lengths share out an axis, and are too short to take one by one."""
    low, high = span(lengths)
    return 0 <= low and 0 < high <= most and high * lengths.size < LIMIT and not are_long(lengths)


def by_segment(monoid: Monoid, value: Any, lengths: Array, source: int, target: int, ndim: int) -> Array:
    """The fold of each segment of the axis at `source`, along the one at `target`."""
    ends = np.add.accumulate(lengths, dtype=INT64)
    entries, filled = spread(value, {source: ends.item(-1)}, ndim), lengths > 0
    dtype = accumulator(monoid, np.asarray(value), entries.shape[source])
    folds = monoid[0].reduceat(entries, (ends - lengths)[filled].astype(INT64, copy=False), source, dtype)
    if folds.shape[source] < lengths.size:
        folds = folds.take(filled.cumsum() - 1, source)
        folds = np.where(along(filled, source, ndim), folds, np.asarray(neutral(monoid, folds), dtype))
    return np.asarray(folds.swapaxes(source, target))


def _run_lengths(lasts: Array, extent: int) -> Array:
    ends = np.asarray(clipped(np.sort(lasts), -1, extent - 1), INT64)
    return np.asarray(np.concatenate([ends, [extent - 1]]) - np.concatenate([[-1], ends]))


def counts_below(lasts: Array, position: int, extent: int, ndim: int) -> Array:
    """At each point k of an axis, how many of `lasts` are below k."""
    room((extent,), INT64)
    return along(np.arange(lasts.size + 1).repeat(_run_lengths(lasts, max(extent, 0))), position, ndim)


def counted_runs(lasts: Array, extent: int) -> Iterator[tuple[int, int, int]]:
    """The start, length and value of each run of those counts."""
    start = 0
    for value, length in enumerate(_run_lengths(lasts, extent).tolist()):
        if length:
            yield start, length, value
        start += length


def quotient_runs(size: int, extent: int) -> Iterator[tuple[int, int, int]]:
    """The same for k // size."""
    start = 0
    while start < extent:
        value = start // size if size else 0
        stop = min(extent, (value + 1) * size if size > 0 else value * size + 1 if size else extent)
        yield start, stop - start, value
        start = stop
