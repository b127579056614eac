"""From tensors onto the grid, and back."""

import math
import os
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np

from opsem.reference.dtypes import INT64, Array, DType
from opsem.reference.runtime.numbers import LIMIT, clipped
from opsem.spec.errors import TooLarge

type Extents = Mapping[int, int]
"""The extent of the grid along each of some dimensions."""

_ARRAY_BYTES = 160
"""What an array takes beside its elements."""
_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**40


def room(shape: tuple[int, ...], dtype: DType) -> None:
    size = math.prod(shape) * dtype.itemsize
    if size > _MEMORY and min(shape) > 0:
        _refuse(f"a tensor of shape {shape} needs {size:,} bytes of {dtype}")


def room_for_parts(count: int, element_bytes: int = 0) -> None:
    size = element_bytes + count * _ARRAY_BYTES
    if size > _MEMORY:
        _refuse(f"a list of {count:,} parts needs at least {size:,} bytes")


def _refuse(need: str) -> NoReturn:
    raise TooLarge(f"{need}, and this machine has {_MEMORY / 2**30:.0f} GiB")


def counting(extent: int, dim: int) -> Array:
    """0, 1, 2 and so on, along one dimension."""
    room((extent,), INT64)
    return np.arange(extent).reshape((extent,) + (1,) * (-1 - dim))


def spread(value: Any, extents: Extents, ndim: int = 0) -> Array:
    """The value at its full size along some dimensions, and with at least `ndim` in all."""
    array = np.array(value, copy=None, ndmin=max(ndim, -min(extents, default=0)))
    shape = list(array.shape)
    for dim, extent in extents.items():
        shape[dim] = extent
    return array if tuple(shape) == array.shape else np.broadcast_to(array, shape)


def on_grid(x: Array, dims: tuple[int, ...]) -> Array:
    """A view in which the tensor's axes lie along these dimensions."""
    order, index = _arrangement(dims)
    return np.asarray(x.transpose(order)[index])


@cache
def _arrangement(dims: tuple[int, ...]) -> tuple[list[int], tuple[Any, ...]]:
    index = [slice(None) if dim in dims else np.newaxis for dim in range(min(dims, default=0), 0)]
    return sorted(range(len(dims)), key=dims.__getitem__), (*index, ...)


def whole(value: Any, shape: Sequence[int]) -> Array:
    """The tensor whose axes are those at the grid's first positions. It may be a view."""
    shape = tuple([max(size, 0) for size in shape])
    array = np.array(value, copy=None, ndmin=len(shape)).T
    array = array.reshape(array.shape[: len(shape)])
    if math.prod(filter(None, shape)) * array.itemsize >= LIMIT:
        raise TooLarge(f"NumPy cannot make a tensor of shape {shape}")
    return array if array.shape == shape else np.broadcast_to(array, shape)


def gather(x: Array, index: Sequence[Any]) -> Array:
    """x at an index whose coordinates are values on the grid. One that is outside reads the nearer end."""
    if not x.size:
        return np.zeros((), x.dtype)
    ndim = max([getattr(coordinate, "ndim", 0) for coordinate in index], default=0)
    # The transposes leave the result in the memory order of a tensor.
    places = [spread(clipped(k, 0, size - 1), {}, ndim).T for k, size in zip(index, x.shape, strict=True)]
    where: Any = (*places, ...)
    return np.asarray(x[where].T)


class Along(NamedTuple):
    """A coordinate that is an axis itself."""

    dim: int
    extent: int


def read_apart(x: Array, index: Sequence[Any]) -> Array | None:
    """`gather` one axis at a time, if no two coordinates move along one dimension. Axes alone give a view."""
    cuts: list[Any] = []
    extents: list[tuple[int, int]] = []
    picks = []
    for coordinate, size in zip(index, x.shape, strict=True):
        if type(coordinate) is Along and coordinate.extent <= size:
            cuts.append(slice(coordinate.extent))
            extents.append(coordinate)
        elif type(coordinate) is int and 0 <= coordinate < size:
            cuts.append(slice(coordinate, coordinate + 1))
        elif type(coordinate) is np.ndarray and size:
            picks.append((coordinate.size / size, len(cuts), clipped(coordinate.T, 0, size - 1).ravel()))
            cuts.append(slice(None))
            extents += [(-1 - position, extent) for position, extent in enumerate(coordinate.T.shape) if extent > 1]
        else:
            return None
    shape = dict(extents)
    if len(shape) < len(extents):
        return None
    x = x[(*cuts, ...)]
    for _, axis, places in sorted(picks):  # those that shrink it come first
        x = x[(slice(None),) * axis + (places,)]
    return on_grid(x.reshape(tuple(shape.values())), tuple(shape))


def look_up(table: Array, dim: int, place: Any) -> Array:
    """A value on the grid, with one of its dimensions read at another value."""
    index = [counting(size, k) if size > 1 else 0 for k, size in enumerate(table.shape, -table.ndim)]
    index[dim] = place
    return gather(table, index)


class Parts:
    """A list of tensors, for reads in which the position in the list varies too."""

    def __init__(self, parts: Sequence[Array], dtype: DType) -> None:
        self.parts, self.dtype = parts, dtype
        self.shapes = np.array([part.shape for part in parts], INT64)

    @cached_property
    def _end_to_end(self) -> tuple[Array, Array]:
        """All elements, and where each part starts among them."""
        flat = np.concatenate([np.zeros(0, self.dtype), *[part.ravel() for part in self.parts]])
        return flat, np.cumsum([0, *[part.size for part in self.parts]])

    def size(self, which: Any, axis: Any) -> Array:
        return gather(self.shapes, [which, axis])

    def read(self, which: Any, index: Sequence[Any]) -> Array:
        (flat, starts), offset = self._end_to_end, 0
        for axis, coordinate in enumerate(index):
            offset = offset * self.size(which, axis) + clipped(coordinate, 0, flat.size)
        return gather(flat, [gather(starts, [which]) + offset])


def same_bits(a: Any, b: Any) -> bool:
    if not isinstance(a, np.ndarray):
        return bool(a == b)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return bool((a == b).all()) if a.dtype.hasobject else a.tobytes() == b.tobytes()
