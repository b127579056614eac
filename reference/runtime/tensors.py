"""From tensors onto the grid, and back."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any, NoReturn

import numpy as np

from opsem.reference.dtypes import INT64, Array, DType
from opsem.reference.runtime.numbers import LIMIT, clipped, magnitude, narrow
from opsem.spec.errors import TooLarge

Walk = tuple[int, tuple[tuple[int, int, int], ...], int]
"""An affine coordinate: its start; for each axis a position, a step and an extent; and a modulus, or 0."""

SMALL = 2048
"""Up to this many entries, the way with the fewest calls is the fastest."""

BLOCK = 1 << 16
"""How many entries of a large result are computed at a time."""

MANY = 4
"""A longer list of small parts is computed as one tensor."""

_ARRAY_BYTES = 160
_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**40


def room(shape: tuple[int, ...], dtype: DType) -> None:
    if (size := math.prod(shape) * dtype.itemsize) > _MEMORY and min(shape) > 0:
        _refuse(f"a tensor of shape {shape} needs {size:,} bytes of {dtype}")


def _refuse(need: str) -> NoReturn:
    raise TooLarge(f"{need}, and this machine has {_MEMORY / 2**30:.0f} GiB")


def room_for_parts(count: int, size: int = 0) -> None:
    """`size` is how many bytes the entries of all parts take."""
    if (size := size + count * _ARRAY_BYTES) > _MEMORY:
        _refuse(f"a list of {count:,} parts needs at least {size:,} bytes")


def are_many(count: int, sizes: Sequence[Any], dtype: DType) -> bool:
    """Whether a list's parts are too many and small to compute one by one. Each size is an integer, or one a part."""
    if count <= MANY and count * math.prod(map(magnitude, sizes)) * dtype.itemsize < _MEMORY // 2:
        return False
    lengths = [np.maximum(np.asarray(size, float), 0) for size in sizes]
    total = reduce(np.multiply, lengths, np.ones(count)).sum()
    room_for_parts(count, int(total) * dtype.itemsize)
    if count <= MANY or any(length.max() >= LIMIT for length in lengths):
        return False
    return bool(sum(length.sum() for length in lengths if length.ndim) + total / 32 < SMALL * count)


def even_blocks(shape: tuple[int, ...], dim: int, arguments: Sequence[Array]) -> Iterator[tuple[int, int, int]]:
    """The start, length and number of each block along one dimension."""
    volume = max([math.prod(shape), *[array.size for array in arguments]])
    # A block that is cut across rows takes a good stretch of each.
    step = max(1, shape[dim] * BLOCK // volume, min(BLOCK, 256) // math.prod(shape[dim + 1 :]))
    for start in range(0, shape[dim], step):
        yield start, min(step, shape[dim] - start), start // step


def cut(joined: Array, lengths: Array, dim: int) -> list[Array]:
    ends, before = np.maximum(lengths, 0).cumsum().tolist(), (slice(None),) * dim
    return [joined[(*before, slice(start, end))].copy() for start, end in pairwise([0, *ends])]


def unstacked(stacked: Array) -> list[Array]:
    return [stacked[k, ...].copy() for k in range(len(stacked))]


def along(values: Array, position: int, ndim: int) -> Array:
    return values.reshape((1,) * position + (-1,) + (1,) * (ndim - position - 1))


def ends_of(walk: Walk) -> tuple[int, int]:
    low = high = walk[0]
    for _, step, extent in walk[1]:
        if step < 0:
            low += step * (extent - 1)
        else:
            high += step * (extent - 1)
    return low, high


def coordinates(entry: Any, size: int, ndim: int) -> Any:
    """A walk or a value as integers that can index: those outside [0, size) stay outside it."""
    if type(entry) is tuple:
        (low, high), (start, steps, modulus) = ends_of(entry), entry
        dtype: Any = INT64 if 2 * max(-low, high, abs(modulus)) < LIMIT else object
        entry = start
        for position, step, extent in steps:
            if step and extent > 1:
                line = along(np.arange(extent, dtype=dtype), position, ndim)
                line = line if step == 1 else line * step
                entry = line if type(entry) is int and not entry else entry + line
        entry = entry % modulus if modulus else entry
    if not isinstance(entry, np.ndarray):
        return np.array(max(-1, min(entry, size)))
    return np.asarray(clipped(entry, -1, size), INT64) if entry.dtype.hasobject else entry


def _view(x: Array, index: Sequence[Any], ndim: int) -> Array | None:
    """The read, if it only walks inside the tensor."""
    shape, strides, offset = [1] * ndim, [0] * ndim, 0
    for walk, size, stride in zip(index, x.shape, x.strides, strict=True):
        if type(walk) is not tuple:
            return None
        low, high = ends_of(walk)
        if low < 0 or high >= size or (walk[2] and high >= walk[2]):
            return None
        offset += walk[0] * stride
        for position, step, extent in walk[1]:
            if step and stride and extent > 1:
                shape[position] = extent
                strides[position] += step * stride
    return strided(x, shape, strides, offset, index)


def strided(x: Array, shape: Sequence[int], strides: Sequence[int], offset: int, index: Sequence[Walk]) -> Array:
    if x.flags.forc:
        return np.ndarray(shape, x.dtype, x, offset, strides)
    first = x[tuple([slice(walk[0], None) for walk in index])]
    bits = np.lib.stride_tricks.as_strided(first.view(f"V{x.itemsize}"), shape, strides, writeable=False)
    return bits.view(x.dtype)


def _taken(x: Array, index: Sequence[Any], ndim: int) -> Array | None:
    """The read, if one coordinate is a value and the others walk along whole dimensions, all in the grid's order."""
    shape, last, picked = [1] * ndim, -1, None
    for dim, (entry, size) in enumerate(zip(index, x.shape, strict=True)):
        if type(entry) is not tuple and picked is None:
            picked, places = dim, coordinates(entry, size, ndim)
            axes = [(position, extent) for position, extent in enumerate(places.shape) if extent > 1]
        elif type(entry) is tuple and len(entry[1]) == 1 and entry == (0, ((entry[1][0][0], 1, size),), 0):
            axes = [(entry[1][0][0], size)]
        else:
            return None
        for position, extent in axes:
            if position <= last:
                return None
            shape[position], last = extent, position
    return None if picked is None else x.take(places, picked, mode="clip").reshape(shape)


def _volume(index: Sequence[Any], ndim: int) -> int:
    shape = [1] * ndim
    for entry in index:
        if type(entry) is tuple:
            for position, step, extent in entry[1]:
                shape[position] = extent if step else shape[position]
        elif getattr(entry, "ndim", 0):
            shape = list(map(max, shape, entry.shape))
    return math.prod(shape)


def _cropped(x: Array, index: Sequence[Any]) -> tuple[Array, list[Any]]:
    """Only the part that the walks cross, if that is contiguous, or if one leaves the tensor and so has it padded."""
    spans = {dim: ends_of(walk) for dim, walk in enumerate(index) if type(walk) is tuple and not walk[2]}
    part, shifted = x, list(index)
    for dim, (low, high) in spans.items():
        first = min(max(low, 0), x.shape[dim] - 1)
        part = part[(slice(None),) * dim + (slice(first, max(high, first) + 1),)]
        shifted[dim] = (index[dim][0] - first, *index[dim][1:])
    leaves = any(low < 0 or high >= x.shape[dim] for dim, (low, high) in spans.items())
    return (part, shifted) if leaves or part.flags.c_contiguous else (x, list(index))


def _straightened(x: Array, dim: int, entry: Any, budget: int, ndim: int) -> tuple[Array, Any]:
    """A tensor in which this coordinate is a plain walk, if one can be made within the budget."""
    size, before = x.shape[dim], (slice(None),) * dim
    most = budget // (x.size // size)
    if type(entry) is tuple:
        (start, steps, modulus), (low, high) = entry, ends_of(entry)
        if 0 <= low and high < min(size, modulus or size):
            return x, entry
        first, last = min(low, 0), max(high + 1, size)
        if last - first <= most and not modulus:
            padded = np.zeros((*x.shape[:dim], last - first, *x.shape[dim + 1 :]), x.dtype)
            padded[(*before, slice(-first, size - first))] = x
            return padded, (start - first, steps, 0)
        copies = -(first // size) - (-last // size)
        if copies * size <= most and modulus == size:
            repeated = np.tile(x, [copies if k == dim else 1 for k in range(x.ndim)])
            return repeated, (start - first // size * size, steps, 0)
    places = coordinates(entry, size, ndim)
    if places.size > most:
        return x, places
    steps = tuple((k, math.prod(places.shape[k + 1 :]), n) for k, n in enumerate(places.shape) if n > 1)
    if x.flags.c_contiguous or x.size <= budget:  # `take` first makes the whole of x contiguous
        return x.take(places.ravel(), dim, mode="clip"), (0, steps, 0)
    return x[(*before, clipped(places.ravel(), 0, size - 1))], (0, steps, 0)


def _steps(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[k + 1 :]) for k in range(len(shape))]


def _taps_first(view: Array, index: Sequence[Walk], size: int) -> Array:
    """Small windows are copied tap by tap, since NumPy would run its innermost loops across a window."""
    if view.flags.c_contiguous or len(index[-1][1]) != 2 or view.size > 10 * size:
        return view
    windows = [min(steps, key=lambda step: step[2]) for _, steps, _ in index if len(steps) == 2]
    taps = [position for position, step, extent in windows if 1 < view.shape[position] == extent and step]
    count = math.prod([view.shape[k] for k in taps])
    if not taps or count > 64:
        return view
    if abs(view.strides[taps[-1]]) > min(abs(s) for s, n in zip(view.strides, view.shape, strict=True) if n > 1):
        return view
    order = [*dict.fromkeys([*taps, *range(view.ndim)])]
    return view.transpose(order).copy().transpose(np.argsort(order))


def read(x: Array, index: Sequence[Any], ndim: int) -> Array:
    """x at an index, each of whose coordinates is a walk or a value on the grid.

    In a contiguous vector, a value outside reads the nearer end. Elsewhere it reads some entry, or 0.
    """
    if not x.size:
        return np.zeros((), x.dtype)
    if x.size <= SMALL and not x.flags.c_contiguous:
        x = x.copy()
    if x.ndim == 1 and type(index[0]) is not tuple and x.flags.c_contiguous:
        return np.asarray(x.take(coordinates(index[0], x.size, ndim), mode="clip"), x.dtype)
    if not x.dtype.hasobject:
        view = _view(x, index, ndim)
        if view is not None:
            return view if view.size <= SMALL else _taps_first(view, index, x.size)
        if x.flags.c_contiguous and (rows := _taken(x, index, ndim)) is not None:
            return rows
        volume = _volume(index, ndim)
        if volume > SMALL and math.prod([getattr(entry, "size", 1) for entry in index]) <= 3 * volume:
            x, index = _cropped(x, index)
            for dim in reversed(range(x.ndim)):
                x, index[dim] = _straightened(x, dim, index[dim], 3 * volume, ndim)
            if (view := _view(x, index, ndim)) is not None:
                return _taps_first(view, index, x.size)
    places = tuple([coordinates(entry, size, ndim) for entry, size in zip(index, x.shape, strict=True)])
    if x.flags.c_contiguous and any(place.size > SMALL for place in places):
        steps = [place * step if step > 1 else place for place, step in zip(places, _steps(x.shape), strict=True)]
        return np.asarray(x.take(reduce(np.add, sorted(steps, key=np.size)), mode="clip"))
    if x.flags.c_contiguous:
        return np.asarray(x.take(np.ravel_multi_index(places, x.shape, mode="clip")), x.dtype)
    return x[(*[clipped(place, 0, size - 1) for place, size in zip(places, x.shape, strict=True)], ...)]


def entry_at(x: Array, index: tuple[int, ...]) -> Array:
    for k, size in zip(index, x.shape, strict=True):
        if not 0 <= k < size:
            return np.zeros((), x.dtype)
    place: Any = (*index, ...)
    return np.asarray(x[place])


def part_at(parts: Sequence[Array], position: int, rank: int, dtype: DType) -> Array:
    return parts[position] if 0 <= position < len(parts) else np.zeros((0,) * rank, dtype)


def part_sizes(parts: Sequence[Array], dim: int) -> Array:
    return np.array([part.shape[dim] for part in parts], INT64)


def read_parts(parts: Sequence[Array], which: Any, index: Sequence[Any], dtype: DType, ndim: int) -> Array:
    """A read of a list's tensors, in which the position in the list varies too."""
    shapes = [part.shape for part in parts]
    uneven = [dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    if len(uneven) <= 1 and parts and index:  # joined along one dimension, they keep their rows whole
        irregular = [dim for dim, entry in enumerate(index) if type(entry) is not tuple or entry[2]]
        dim = [*uneven, *irregular, 0][0]
        joined, index = np.concatenate(parts, dim), list(index)
        starts = np.array([0, *accumulate([shape[dim] for shape in shapes[:-1]])], INT64)
        index[dim] = np.asarray(read(starts, [which], ndim) + coordinates(index[dim], joined.shape[dim], ndim))
        return read(joined, index, ndim)
    flat = np.concatenate([np.zeros(0, dtype), *[part.ravel() for part in parts]])
    offset = 0
    for dim, entry in enumerate(index):
        offset = offset * read(part_sizes(parts, dim), [which], ndim) + coordinates(entry, flat.size, ndim)
    starts = np.cumsum([0, *[part.size for part in parts]])
    return read(flat, [read(starts, [which], ndim) + offset], ndim)


def whole(value: Any, shape: tuple[int, ...]) -> Array:
    """The tensor whose axes are the grid's first. It may be a view."""
    array = np.asarray(value)
    if array.ndim != len(shape):
        array = array.reshape(array.shape[: len(shape)])
    if array.shape == shape:
        return array
    shape = tuple([max(size, 0) for size in shape])
    if math.prod(filter(None, shape)) * array.itemsize >= LIMIT:
        raise TooLarge(f"NumPy cannot make a tensor of shape {shape}")
    if math.prod(shape) > SMALL:
        return np.broadcast_to(array, shape)
    filled = np.empty(shape, array.dtype)
    filled[...] = array
    return filled


def fresh(array: Array, dtype: DType, taken: Sequence[Array] | None) -> Array:
    """A result: contiguous, writable, and apart from the arrays that are `taken`. Without these it is a copy."""
    if array.dtype != dtype:
        return np.asarray(narrow(array, dtype), order="C")
    if taken is not None and array.size and len(taken) <= 4 + array.size // 32 and array.flags.carray:
        for other in taken:
            if np.may_share_memory(array, other):
                break
        else:
            return array
    if array.size <= SMALL or array.strides[-1] in (0, array.itemsize):
        return array.copy()
    # NumPy transposes entry by entry along the result's rows, which is slow if they are short or leave the cache.
    length = array.shape[-1]
    width = 1 if length <= 4 else 64 if array.size > 16 * BLOCK and abs(array.strides[-1]) > 4096 else length
    result = np.empty(array.shape, dtype)
    for start in range(0, length, width):
        result[..., start : start + width] = array[..., start : start + width]
    return result


def same_bits(a: Any, b: Any) -> bool:
    if not isinstance(a, np.ndarray):
        return bool(a == b)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return bool((a == b).all()) if a.dtype.hasobject else a.tobytes() == b.tobytes()
