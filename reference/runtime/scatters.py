"""Entries on the grid, sent to the places that keys or windows give them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import attrgetter
from typing import Any

import numpy as np

from opsem.reference.dtypes import FLOAT32, Array, DType
from opsem.reference.runtime.numbers import is_within
from opsem.reference.runtime.reductions import Extents, Monoid, accumulator, neutral, spread
from opsem.reference.runtime.tensors import SMALL, along, coordinates, room

Keys = Mapping[int, tuple[Any, int]]
"""For each of some positions, a coordinate along it and its size."""

Windows = Mapping[int, tuple[int, int, int]]
"""A start, a step and a count at each of some positions."""


def scattered(monoid: Monoid, value: Any, keys: Keys, extents: Extents, ndim: int) -> Any:
    """At each place, the fold over `extents` of the entries whose keys are that place."""
    array = spread(value, extents, ndim)
    dtype = np.dtype(accumulator(monoid, np.asarray(value), math.prod(extents.values())))
    for way in (_by_taps, _by_rows):
        if (found := way(monoid, array, keys, extents, dtype)) is not None:
            return found
    shape, flat = _destinations(array, keys, extents, ndim)
    array = array if array.shape == flat.shape else np.broadcast_to(array, flat.shape)
    total = _filled((math.prod(shape) + 1,), np.asarray(neutral(monoid, array), dtype), dtype)
    monoid[0].at(total, flat.ravel(), array.astype(dtype, order="C", copy=False).ravel())
    return total[:-1].reshape(shape)


def _by_taps(monoid: Monoid, array: Array, keys: Keys, extents: Extents, dtype: DType) -> Array | None:
    """If each key walks along axes of its own, a strided window for each point of all but the longest of them."""
    if any(type(key) is not tuple or key[2] or not key[1] for key, _ in keys.values()):
        return None
    longest = {position: max(key[1], key=lambda step: step[2]) for position, (key, _) in keys.items()}
    sources = [step[0] for key, _ in keys.values() for step in key[1]]
    taps = {k: n for k, n in extents.items() if all(k != step[0] for step in longest.values())}
    count = math.prod(taps.values())
    if sorted(sources) != sorted(extents) or min(step for _, step, _ in longest.values()) <= 0:
        return None
    if count > 1 and array.size < count * SMALL // 4:
        return None
    for position, (source, _, _) in longest.items():
        array = array.swapaxes(position, source)
    shape = tuple([keys[k][1] if k in keys else 1 if k in taps else n for k, n in enumerate(array.shape)])
    dtype = array.dtype if count == 1 and array.dtype == FLOAT32 else dtype
    total = _filled(shape, np.asarray(neutral(monoid, array), dtype), dtype)
    for point in np.ndindex(*taps.values()):
        tap = dict(zip(taps, point, strict=True))
        source = [slice(tap[k], tap[k] + 1) if k in tap else slice(None) for k in range(array.ndim)]
        target = [slice(None)] * array.ndim
        for position, ((start, steps, _), size) in keys.items():
            start += sum(step * tap.get(k, 0) for k, step, _ in steps)
            _, step, extent = longest[position]
            first = max(0, -(start // step))
            stop = max(first, min(extent, -((start - size) // step)))
            source[position], target[position] = (
                slice(first, stop),
                slice(start + first * step, start + stop * step, step),
            )
        window = total[tuple(target)]
        if count == 1:
            window[...] = array[tuple(source)]
        else:
            monoid[0](window, array[tuple(source)], out=window, dtype=dtype)
    return total


def _by_rows(monoid: Monoid, array: Array, keys: Keys, extents: Extents, dtype: DType) -> Array | None:
    """Wide rows are folded in one at a time."""
    if not len(keys) == len(extents) == 1 or array.size < max(2, SMALL // 4) * math.prod(extents.values()):
        return None
    ((position, (key, size)),), (source,) = keys.items(), extents
    places = spread(coordinates(key, size, array.ndim), extents, array.ndim)
    if places.size > extents[source]:
        return None
    rows = array.swapaxes(position, source)
    shape = tuple([size if k == position else n for k, n in enumerate(rows.shape)])
    total = _filled(shape, np.asarray(neutral(monoid, array), dtype), dtype)
    targets = np.moveaxis(total, position, 0)
    for place, row in zip(places.ravel().tolist(), np.moveaxis(rows, position, 0), strict=True):
        if 0 <= place < size:
            monoid[0](targets[place], row, out=targets[place], dtype=dtype)
    return total


def _destinations(array: Array, keys: Keys, extents: Extents, ndim: int) -> tuple[tuple[int, ...], Array]:
    """The shape scattered into, and on the grid each entry's row-major place there: one past the end if it misses."""
    places = {position: coordinates(key, size, ndim) for position, (key, size) in keys.items()}
    grid = np.broadcast(array, *places.values()).shape
    shape = tuple([keys[k][1] if k in keys else 1 if k in extents else size for k, size in enumerate(grid)])
    room(shape, array.dtype)
    parts, missed, step = [], None, 1
    for k, size in reversed(list(enumerate(shape))):
        if k in places:
            parts.append(places[k] * step if step > 1 else places[k])
            if not is_within(places[k], size):
                missed = (places[k] < 0) | (places[k] >= size) | (False if missed is None else missed)
        elif size > 1:
            parts.append(along(np.arange(0, size * step, step), k, ndim))
        step *= size
    flat = reduce(np.add, sorted(parts, key=attrgetter("size")))
    flat = flat if missed is None else np.where(missed, step, flat)
    return shape, flat if flat.shape == grid else np.broadcast_to(flat, grid)


def _filled(shape: Sequence[int], value: Any, dtype: DType) -> Array:
    room(tuple(shape), dtype)
    if value.size == 1 and not value.dtype.hasobject and not any(value.tobytes()):
        return np.zeros(shape, dtype)
    array = np.empty(shape, dtype)
    array[...] = value
    return array


def dotted(value: Any, otherwise: Any, keys: Keys, extents: Extents, ndim: int) -> Array:
    """Each entry at the place that its keys name, among copies of a constant. It does not vary along the extents."""
    array = spread(value, {}, ndim)
    shape, flat = _destinations(array, keys, extents, ndim)
    total = _filled((math.prod(shape) + 1,), otherwise.reshape(()), np.promote_types(array.dtype, otherwise.dtype))
    total[flat] = array
    return total[:-1].reshape(shape)


def assembled(below: tuple[Any, Windows], above: tuple[Any, Windows], extents: Extents, ndim: int) -> Any:
    """One value laid over another, each in its windows. Together they cover the extents. An empty one is None."""
    if above[0] is None or below[0] is None:
        return above[0] if below[0] is None else below[0]
    if all(count == extents[k] for k, (_, _, count) in above[1].items()):
        return above[0]
    sizes = zip(below[0].shape or (1,) * ndim, above[0].shape or (1,) * ndim, strict=True)
    shape, dtype = [extents.get(k) or max(pair) for k, pair in enumerate(sizes)], np.result_type(below[0], above[0])
    room(tuple(shape), dtype)
    total = np.empty(shape, dtype) if below[1] else _filled(shape, below[0], dtype)
    for value, windows in (below, above) if below[1] else (above,):
        index = [slice(None)] * ndim
        for k, (start, step, count) in windows.items():
            index[k] = slice(start, start + step * count, step)
        total[tuple(index)] = value
    return total
