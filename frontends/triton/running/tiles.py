"""The value of a variable in a batch of programs, and the formats of its elements."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import ml_dtypes
import numpy as np

from opsem.frontends.triton.findings import Unsupported
from opsem.frontends.triton.ir import Type

type Array = np.ndarray[Any, Any]
type DType = np.dtype[Any]

_DTYPES: dict[str, type[np.generic]] = {
    "i1": np.bool_,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "f32": np.float32,
    "f64": np.float64,
}
"""The IR's integers have no sign: each operation says how it reads them."""
UNSIGNED: dict[int, DType] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def dtype_of(kind: Type) -> DType:
    """A pointer is its address."""
    if kind.is_pointer:
        return np.dtype(np.int64)
    if kind.element not in _DTYPES:
        raise Unsupported(f"the type {kind.element}")
    return np.dtype(_DTYPES[kind.element])


def unsigned(array: Array) -> Array:
    return array.view(UNSIGNED[array.itemsize])


def widened(array: Array) -> Array:
    """A float of under 32 bits as float32, in which its arithmetic is done before it is rounded again."""
    return array.astype(np.float32) if array.itemsize < 4 and array.dtype.kind not in "biu" else array


class Tile:
    """The first axis of its arrays is the program. Any axis along which nothing changes may have length 1."""

    __slots__ = ("data", "undefined")

    def __init__(self, data: Array, undefined: Array | None = None) -> None:
        self.data = data
        self.undefined = undefined
        """0 in each lane that has a value, and in the others the number of the reason. None if all have one."""

    def map(self, move: Callable[[Array], Array]) -> Tile:
        return Tile(move(self.data), None if self.undefined is None else move(self.undefined))

    def of(self, programs: Array) -> Tile:
        return self.map(lambda array: array if len(array) == 1 else array[programs])

    def spread(self, shape: Sequence[int]) -> Tile:
        """With every axis at its full length."""
        return self.map(lambda array: spread(array, shape))


def spread(array: Array, shape: Sequence[int]) -> Array:
    return array if array.shape == shape else np.broadcast_to(array, shape)


def undefined_in(tiles: Iterable[Tile]) -> Array | None:
    """Where any of them has no value."""
    marks = [tile.undefined for tile in tiles if tile.undefined is not None]
    return reduce(np.maximum, marks) if marks else None


def jointly(move: Callable[..., Array], tiles: Sequence[Tile]) -> Tile:
    """For a function that only rearranges the elements of arrays, which here have all of their axes' lengths."""
    data = move(*[tile.data for tile in tiles])
    if all(tile.undefined is None for tile in tiles):
        return Tile(data)
    marks = [np.zeros(1, np.uint8) if tile.undefined is None else tile.undefined for tile in tiles]
    shapes = [np.broadcast_shapes(tile.data.shape, mark.shape) for tile, mark in zip(tiles, marks, strict=True)]
    return Tile(data, move(*map(spread, marks, shapes, strict=True)))


def select(condition: Tile, first: Tile, second: Tile) -> Tile:
    """A lane that is not chosen need not have a value."""
    test = condition.data.reshape(condition.data.shape + (1,) * (first.data.ndim - condition.data.ndim))
    data = np.where(test, first.data, second.data)
    if condition.undefined is None and first.undefined is None and second.undefined is None:
        return Tile(data)
    marks = np.where(test, *[np.uint8(0) if tile.undefined is None else tile.undefined for tile in (first, second)])
    if condition.undefined is not None:
        marks = np.maximum(
            marks, condition.undefined.reshape(condition.undefined.shape + test.shape[condition.data.ndim :])
        )
    return Tile(data, marks if marks.any() else None)
