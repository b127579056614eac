"""Folds on the grid: plain, running, and as matrix products."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from typing import Any

import numpy as np

from opsem.reference.dtypes import FLOAT32, INT64, Array, DType
from opsem.reference.runtime.numbers import LIMIT, clipped, integers, magnitude, select, unbounded
from opsem.reference.runtime.tensors import SMALL, coordinates, ends_of, read, room

Extents = Mapping[int, int]
"""The extent of the axis at each of some positions."""

Monoid = tuple[np.ufunc, DType | None]
"""How to combine, and in which dtype. None is for exact integers."""

_CHUNK = 1 << 18
"""How many entries of a large grid are built at a time."""


def neutral(monoid: Monoid, beside: Array | None = None) -> Any:
    """No integer is below all others, so that of an exact maximum depends on the entries `beside` it."""
    ufunc, dtype = monoid
    if ufunc is not np.maximum:
        return ufunc.identity if dtype is None else dtype.type(ufunc.identity)
    if dtype is None and beside is not None and beside.dtype.hasobject:
        return beside.min(initial=-LIMIT)
    return -LIMIT if dtype is None else dtype.type(-math.inf if dtype.kind == "f" else np.iinfo(dtype).min)


def accumulator(monoid: Monoid, value: Array, count: int) -> Any:
    """The dtype in which to fold this many of the value's entries."""
    ufunc, dtype = monoid
    if dtype is not None:
        return FLOAT32 if ufunc is np.maximum and value.dtype == FLOAT32 else dtype
    if value.dtype.kind in "Ou":
        return object
    if ufunc is np.maximum or (value.dtype.kind == "b" and count < LIMIT):
        return INT64
    most = magnitude(value) - 1
    return INT64 if (most * count < LIMIT if ufunc is np.add else most ** min(count, 64) < LIMIT) else object


def spread(value: Any, extents: Extents, ndim: int) -> Array:
    """The value at its full size along some axes."""
    array = np.asarray(value)
    shape = list(array.shape or (1,) * ndim)
    for position, extent in extents.items():
        shape[position] = extent
    return array if tuple(shape) == array.shape else np.broadcast_to(array, shape)


def is_small(*extents: int) -> bool:
    """Whether comparing every point of a grid is quicker than a sort."""
    return math.prod(extents) <= 8 * SMALL


def fold(monoid: Monoid, value: Any, extents: Extents, ndim: int) -> Any:
    ufunc, array = monoid[0], np.asarray(value)
    count = math.prod(extents.values())
    if count == 1:
        return array if monoid[1] is not None or array.dtype.kind != "b" else array.astype(INT64)
    dtype = accumulator(monoid, array, count)
    if ufunc is np.multiply:
        array = spread(array, extents, ndim)
    positions = tuple([k for k in extents if array.shape[k] > 1]) if array.ndim else ()
    if ufunc is np.logical_and and array.flags.forc and array.size == math.prod([array.shape[k] for k in positions]):
        return np.count_nonzero(array) == array.size
    if array.size > SMALL // 4 and _has_short_lines(array, positions):
        taps = [array]
        for k in positions:
            taps = [tap[(slice(None),) * k + (slice(n, n + 1),)] for tap in taps for n in range(array.shape[k])]
        first, second, *others = taps
        total = ufunc(first, second, dtype=dtype)
        for tap in others:
            ufunc(total, tap, out=total, dtype=dtype)
    else:
        total = _reduced(ufunc, array, positions, dtype) if positions else array.astype(dtype)
    repeats = count // (array.size // total.size)
    if repeats == 1 or ufunc is not np.add:
        return total
    return np.multiply(total, np.asarray(repeats).astype(dtype), dtype=dtype)


def _reduced(ufunc: np.ufunc, array: Array, positions: tuple[int, ...], dtype: Any) -> Any:
    """Many short rows are first folded as fewer long ones, since NumPy starts an inner loop for each."""
    if array.size <= SMALL // 2:
        return ufunc.reduce(array, positions, dtype, keepdims=True)
    k = max(positions, key=array.shape.__getitem__)
    size, step, before = array.shape[k], abs(array.strides[k]), (slice(None),) * k
    is_tall = size > max(SMALL // 4, 64) and step <= 32 * array.itemsize
    if is_tall and any(n > 1 and 0 < abs(stride) < step for n, stride in zip(array.shape, array.strides, strict=True)):
        end = size - size % 64
        rows = array[(*before, slice(end))].reshape(*array.shape[:k], -1, 64, *array.shape[k + 1 :])
        array = np.concatenate([ufunc.reduce(rows, k, dtype), array[(*before, slice(end, size))].astype(dtype)], k)
    return ufunc.reduce(array, positions, dtype, keepdims=True)


def _has_short_lines(array: Array, positions: Sequence[int]) -> bool:
    """Whether NumPy would start an inner loop for every few entries of a fold over these positions."""
    count = math.prod([array.shape[k] for k in positions])
    if count > 64 or array.size <= SMALL * count // 8:
        return False
    return any(array.shape[k] <= 12 and abs(array.strides[k]) == array.itemsize for k in positions)


def outermost(holds: Any, position: int, extent: int, slope: int, start: int, rest: int, ndim: int) -> Any:
    """The maximum along an axis k of start + slope · k where something holds, and of `rest` where it does not."""
    line = spread(holds, {position: extent}, ndim)
    ahead = line[(slice(None),) * position + (slice(None, None, -slope),)]
    greatest, steps = start + max(slope, 0) * (extent - 1), ahead.argmax(position, keepdims=True)
    if abs(start) + abs(rest) + extent >= LIMIT:
        steps = unbounded(steps)
    found = np.where(_reduced(np.logical_or, line, (position,), bool), greatest - steps, np.array(rest, steps.dtype))
    if rest <= greatest - (extent - 1):
        return found
    return np.where(_reduced(np.logical_and, line, (position,), bool), found, np.maximum(found, rest))


def merged(monoid: Monoid, a: Any, b: Any) -> Any:
    dtype = np.result_type(*[accumulator(monoid, np.asarray(value), 2) for value in (a, b)])
    return monoid[0](np.asarray(a, dtype), np.asarray(b, dtype))


def with_others(monoid: Monoid, largest: Any, other: Any, count: Any, total: Any) -> Any:
    """The maximum over `total` points, from that over `count` of them and the value at each of the others."""
    largest, other = (integers(value) if monoid[1] is None else value for value in (largest, other))
    return np.where(count == total, largest, np.where(count == 0, other, merged(monoid, largest, other)))


def chunks(extent: int, others: int) -> Iterator[tuple[int, int]]:
    """The start and length of each piece of an axis, beside which the grid has `others` entries."""
    step = max(1, _CHUNK // others)
    for start in range(0, extent, step):
        yield start, min(step, extent - start)


def contract(monoid: Monoid, factors: Sequence[Any], masks: Sequence[Any], extents: Extents, ndim: int) -> Any:
    """The sum of a · b where both masks hold."""
    dtype = monoid[1]
    a, b = spread(factors[0], {}, ndim), spread(factors[1], {}, ndim)
    if factors[0] is factors[1] and a.size < _CHUNK // 2:
        a = b = a.astype(dtype, copy=False)
    sizes = [max(factor.size, getattr(mask, "size", 1)) for factor, mask in zip((a, b), masks, strict=True)]
    if math.prod(sizes) <= SMALL or math.prod(extents.values()) == 1:
        return _term_by_term(monoid, a, b, masks[0] & masks[1], extents, ndim)
    if masks[0] is not True or masks[1] is not True:
        a, b = (spread(select(m, f, np.zeros((), f.dtype)), {}, ndim) for m, f in zip(masks, (a, b), strict=True))
    # A masked-out product is 0 even if its other factor is not finite.
    if all(mask is True or np.isfinite(other).all() for mask, other in zip(masks, (b, a), strict=True)):
        left, right = spread(a, extents, ndim), spread(b, extents, ndim)
        if left.size + right.size <= 4 * (a.size + b.size) + _CHUNK:
            return _matrix_product(left, right, list(extents), dtype)
    longest = max(extents, key=extents.__getitem__)
    operands = [spread(value, extents, ndim) for value in (a, b, masks[0] & masks[1])]
    total = neutral(monoid)
    for start, count in chunks(extents[longest], np.broadcast(*operands).size // extents[longest]):
        a, b, mask = (value[(slice(None),) * longest + (slice(start, start + count),)] for value in operands)
        total = total + _term_by_term(monoid, a, b, mask, {**extents, longest: count}, ndim)
    return total


def _term_by_term(monoid: Monoid, a: Array, b: Array, mask: Any, extents: Extents, ndim: int) -> Any:
    terms = np.multiply(a, b, dtype=monoid[1])
    return fold(monoid, terms if mask is True else np.where(mask, terms, neutral(monoid)), extents, ndim)


def _matrix_product(a: Array, b: Array, inner: list[int], dtype: Any) -> Array:
    shape, rows, columns, batch = [1] * a.ndim, list[int](), list[int](), list[int]()
    for k, (m, n) in enumerate(zip(a.shape, b.shape, strict=True)):
        if k not in inner:
            shape[k] = max(m, n)
            (rows if m > n else columns if n > m else batch).append(k)
    room(tuple(shape), dtype)
    if not (rows or columns) and _has_outer_lines(a, inner):
        axes = list(range(a.ndim))
        return np.asarray(np.einsum(a, axes, b, axes, batch, dtype=dtype)).reshape(shape)
    if not (rows or columns):  # in the order of memory, the summed axes merge with no copy
        inner = sorted(inner, key=lambda k: -abs(a.strides[k]))
    if min(len(rows), len(columns)) > 1 and a.size > b.size:  # long lines in the result suit what follows
        a, b, rows, columns = b, a, columns, rows
    left, right = _matrices(a, batch, rows, inner), _matrices(b, batch, inner, columns)
    is_thin = min(left.shape[1], right.shape[2]) == 1 and left.size + right.size >= _CHUNK
    if is_thin and not left.dtype == right.dtype == dtype:
        product = thin_product(left, right, dtype)
    else:
        product = np.matmul(left.astype(dtype, copy=False), right.astype(dtype, copy=False))
    order = [*batch, *rows, *columns, *inner]
    return product.reshape([shape[k] for k in order]).transpose([order.index(k) for k in range(a.ndim)])


def _has_outer_lines(x: Array, inner: list[int]) -> bool:
    """Whether neighbours in memory lie along an axis that is kept, so that BLAS would have to stride."""
    return x.ndim <= 52 and any(k not in inner and n > 12 and x.strides[k] == x.itemsize for k, n in enumerate(x.shape))


def _matrices(x: Array, batch: list[int], rows: list[int], columns: list[int]) -> Array:
    """If they must be copied, they are stored by row or by column, whichever keeps neighbours together."""
    shape = x.shape
    moving = [(abs(stride), k) for k, stride in enumerate(x.strides) if stride and shape[k] > 1]
    by_column = bool(moving) and min(moving)[1] in rows
    groups = (batch, columns, rows) if by_column else (batch, rows, columns)
    order = groups[0] + groups[1] + groups[2]
    ordered = x.transpose(order + [k for k in range(x.ndim) if k not in order])
    matrices = ordered.reshape([math.prod([shape[k] for k in group]) for group in groups])
    return matrices.swapaxes(1, 2) if by_column else matrices


def thin_product(left: Array, right: Array, dtype: DType) -> Array:
    """Matrices times vectors, where widening them is most of the work. Threads do that in pieces that stay in cache."""
    if right.shape[2] > 1:
        return thin_product(right.swapaxes(1, 2), left.swapaxes(1, 2), dtype).swapaxes(1, 2)
    dim = max(range(3), key=lambda d: (min(left.shape[d], 4 * left.size // _CHUNK + 2), abs(left.strides[d])))
    pieces = list(chunks(left.shape[dim], 2 * (left.size + right.size * (dim != 1)) // left.shape[dim]))

    @np.errstate(all="ignore")
    def add(product: Array, share: list[tuple[int, int]]) -> Array:
        for start, size in share:
            batch, rows, inner = (slice(start, start + size) if d == dim else slice(None) for d in range(3))
            a, b = left[batch, rows, inner].astype(dtype, copy=False), right[batch, inner].astype(dtype, copy=False)
            # BLAS would start threads of its own for a long dot product.
            product[batch, rows] += a @ b if a.shape[1] > 1 else np.einsum("bmk,bkn->bmn", a, b)
        return product

    # The shares are the same on every machine, and so is the order of the sum.
    shares = [pieces[start : start + 8] for start in range(0, len(pieces), 8)]
    shape = (*left.shape[:2], 1)
    if len(shares) < 3:
        return add(np.zeros(shape, dtype), pieces)

    def total(mapped: Callable[..., Iterator[Array]]) -> Array:
        if dim == 2:
            return reduce(np.add, mapped(lambda share: add(np.zeros(shape, dtype), share), shares))
        product, *_ = mapped(partial(add, np.zeros(shape, dtype)), shares)
        return product

    try:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return total(pool.map)
    except RuntimeError:  # no pool takes work once the main thread has ended
        return total(map)


def accumulated(monoid: Monoid, value: Any, position: int, extent: int, is_upper: bool, ndim: int) -> Array:
    """At each k from 0 to the extent, the fold of the entries before k, or else of those from k on."""
    array = spread(value, {position: extent}, ndim)
    dtype = accumulator(monoid, np.asarray(value), extent)
    table = np.empty([size + (k == position) for k, size in enumerate(array.shape)], dtype)
    source, target = (x.swapaxes(position, 0)[:: 1 if is_upper else -1] for x in (array, table))
    target[0] = neutral(monoid, array)
    monoid[0].accumulate(source, 0, dtype, target[1:])
    return table


def look_up(table: Array, position: int, entry: Any, ndim: int) -> Array:
    """The table with one of its axes read at a value on the grid, or at the nearer end."""
    size = table.shape[position]
    if table.size == size and type(entry) is not tuple:
        return read(table.ravel(), [entry], ndim)
    index: list[Any] = [(0, ((k, 1, n),), 0) for k, n in enumerate(table.shape)]
    is_inside = type(entry) is tuple and not entry[2] and 0 <= min(ends_of(entry)) and max(ends_of(entry)) < size
    index[position] = entry if is_inside else clipped(coordinates(entry, size, ndim), 0, size - 1)
    return read(table, index, ndim)
