"""Reductions on the grid: plain, running, scattered, and as matrix products."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opsem.reference.dtypes import INT64, Array, DType
from opsem.reference.runtime.numbers import LIMIT, clipped, integers, magnitude, narrow
from opsem.reference.runtime.tensors import Extents, counting, room, spread

type Shape = tuple[int, ...]
type Keys = Mapping[int, tuple[Any, int]]
"""For each of some dimensions, a coordinate along it and its extent."""


class Monoid(NamedTuple):
    ufunc: np.ufunc
    dtype: DType | None
    """None is for exact integers."""

    def held(self, value: Any) -> Array:
        return integers(value) if self.dtype is None else narrow(value, self.dtype)

    def neutral(self, beside: Array | None = None) -> Array:
        """No integer is below all others, so that of an exact maximum depends on the elements `beside` it."""
        if self.ufunc is not np.maximum:
            return self.held(self.ufunc.identity)
        if self.dtype is not None:
            return np.asarray(-math.inf if self.dtype.kind == "f" else np.iinfo(self.dtype).min, self.dtype)
        return integers(beside.min(initial=-LIMIT) if beside is not None and beside.dtype.hasobject else -LIMIT)

    def accumulator(self, array: Array, count: int) -> DType:
        """The dtype in which to reduce this many of the array's elements."""
        if self.dtype is not None:
            return self.dtype
        most = magnitude(array) - 1
        if self.ufunc is np.add:
            most *= count
        elif self.ufunc is np.multiply:
            most **= min(count, LIMIT.bit_length())
        return INT64 if most < LIMIT and not array.dtype.hasobject else np.dtype(object)

    def masked(self, mask: Any, value: Any) -> Array:
        array = self.held(value)
        return array if mask is True else np.where(mask, array, self.neutral(array))

    def merged(self, a: Any, b: Any) -> Any:
        a, b = self.held(a), self.held(b)
        return self.ufunc(a, b, dtype=np.result_type(self.accumulator(a, 2), self.accumulator(b, 2)))

    def reduced(self, value: Any, extents: Extents) -> Any:
        array, count = self.held(value), math.prod(extents.values())
        if count == 1:
            return array
        dtype = self.accumulator(array, count)
        array = spread(array, extents if self.ufunc is np.multiply else {}, -min(extents))
        total = self.ufunc.reduce(array, tuple(extents), dtype, keepdims=True)
        # Along a dimension on which the value does not vary, it counts many times.
        repeats = count // (array.size // total.size)
        return total * np.asarray(repeats).astype(dtype) if repeats > 1 and self.ufunc is np.add else total

    def accumulated(self, value: Any, dim: int, extent: int, is_forward: bool) -> Array:
        """At each k from 0 to the extent, the reduction of the elements before k, or else of those from k on."""
        array = spread(self.held(value), {dim: extent}).swapaxes(dim, 0)
        table = np.empty((extent + 1, *array.shape[1:]), self.accumulator(array, extent))
        source, target = (array, table) if is_forward else (array[::-1], table[::-1])
        target[0] = self.neutral(array)
        self.ufunc.accumulate(source, 0, table.dtype, target[1:])
        return table.swapaxes(0, dim)

    def scattered(self, value: Any, keys: Keys, extents: Extents) -> Array:
        """At each place, the reduction over `extents` of the elements whose keys are that place."""
        array = self.held(value)
        dtype = self.accumulator(array, math.prod(extents.values()))
        array = spread(array, extents, -min(keys))
        grid = np.broadcast_arrays(array, *[key for key, _ in keys.values()])[0].shape
        shape, place, is_inside = [], 0, True
        for dim in reversed(range(-len(grid), 0)):
            if dim in keys:
                coordinate, size = keys[dim]
                is_inside = is_inside & (0 <= coordinate) & (coordinate < size)
            else:
                size = 1 if dim in extents else grid[dim]
                coordinate = counting(size, dim)
            shape.append(size)
            room(tuple(shape), dtype)
            place = place * size + clipped(coordinate, 0, size)
        # What misses goes to one more place, past the end.
        total = np.full(math.prod(shape) + 1, self.neutral(array), dtype)
        places, elements = np.broadcast_arrays(np.where(is_inside, place, total.size - 1), array)
        self.ufunc.at(total, places.T.ravel(), elements.T.astype(dtype, order="C", copy=False).ravel())
        return total[:-1].reshape(shape).T


def matrix_product(a: Array, b: Array, extents: Extents) -> Array:
    """The sum of a · b over some dimensions."""
    ndim = max(a.ndim, b.ndim)
    a, b = spread(a, extents, ndim).T, spread(b, extents, ndim).T
    order, left, right, shape = _as_matrices(a.shape, b.shape, tuple(extents))
    room(shape, a.dtype)
    product = a.transpose(order).reshape(left) @ b.transpose(order).reshape(right).mT
    return np.asarray(product.reshape(shape).transpose([order.index(k) for k in range(a.ndim)]).T)


@lru_cache(maxsize=1 << 8)
def _as_matrices(a: Shape, b: Shape, dims: Shape) -> tuple[list[int], Shape, Shape, Shape]:
    """An order of positions: batch, rows, columns, summed. In it, the shapes of both stacks and of their product."""
    summed = [-1 - dim for dim in dims]
    kept = [k for k in range(len(a)) if k not in summed]
    batch = [k for k in kept if a[k] == b[k]]
    rows, columns = [k for k in kept if a[k] > b[k]], [k for k in kept if a[k] < b[k]]
    left = tuple([math.prod([a[k] for k in group]) for group in (batch, rows, summed)])
    right = tuple([math.prod([b[k] for k in group]) for group in (batch, columns, summed)])
    shape = (*[max(a[k], b[k]) for k in batch + rows + columns], *[1] * len(summed))
    return batch + rows + columns + summed, left, right, shape
