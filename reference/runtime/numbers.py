"""Entry by entry: rounding, exact integers and choices."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opsem.reference.dtypes import BFLOAT16, FLOAT32, FLOAT64, FLOATS, INT64, Array, DType
from opsem.spec.errors import SpecError

LIMIT = 2**63
"""Integers whose magnitude may reach this are held as Python's."""

_FEW, _CACHED = 4096, 1 << 15


def narrow(value: Any, dtype: DType) -> Array:
    """The value in a dtype. Floats round once, and integers wrap."""
    array = np.asarray(value)
    if array.dtype == dtype:
        return array
    if dtype.kind in "iu":
        return _wrapped(array).astype(dtype)
    if dtype == BFLOAT16:
        return _untied_float32(array).astype(dtype)
    if dtype.kind in "fbcO" or array.dtype.kind in "US":
        return array.astype(dtype)
    if array.any():
        raise SpecError(f"a tensor of {dtype} cannot hold the number {array.flat[np.flatnonzero(array)[0]]}")
    return np.zeros(array.shape, dtype)


def _wrapped(array: Array) -> Array:
    if array.dtype.kind in "iub":
        return array
    if array.dtype.kind == "O":
        return np.asarray(array % 2**64, object).astype(np.uint64)
    whole = np.fmod(finite_or_zero(array.astype(FLOAT64)), 2.0**64)
    return np.asarray(np.abs(whole).astype(np.uint64) * np.sign(whole).astype(INT64).astype(np.uint64))


def _untied_float32(array: Array) -> Array:
    """In float32, from which rounding to bfloat16 is as good as rounding once."""
    wide = array.astype(np.longdouble) if array.dtype.kind in "iuO" else array.astype(FLOAT64, copy=False)
    near = wide.astype(FLOAT32)
    bits = near.view(np.uint32)
    # Only a value that has just become a tie can go the wrong way.
    doubtful = (bits.astype(np.uint16) == 0x8000) & (near != wide)
    if doubtful.any():
        bits[doubtful] = (bits[doubtful] - (np.abs(near[doubtful]) > np.abs(wide[doubtful]))) | 1
    return near


def once(ufunc: np.ufunc, a: Array, b: Array, dtype: DType) -> Any:
    """One of + - * /, rounded. On float32 operands the hardware's result is that of rounding float64's."""
    if dtype == FLOAT32 and a.dtype == dtype and b.dtype == dtype:
        return ufunc(a, b)
    if dtype == FLOAT32 and max(a.size, b.size) > 4 * _CACHED:
        return ufunc(a, b, dtype=FLOAT64, out=np.empty(np.broadcast(a, b).shape, dtype))
    return narrow(ufunc(wide(a), wide(b), dtype=FLOAT64), dtype)


def root(value: Array, dtype: DType) -> Any:
    """A square root, rounded. As with `once`, float32's own is that of rounding float64's."""
    return np.sqrt(value) if value.dtype == dtype == FLOAT32 else narrow(np.sqrt(value, dtype=FLOAT64), dtype)


def beside(constant: Array, dtype: DType) -> Array:
    """A constant that every float dtype holds, in one that is quick to compare with values of this dtype."""
    return constant.astype(FLOAT32) if dtype in FLOATS and dtype != FLOAT64 else constant


def integers(value: Any) -> Array:
    """As int64, or as Python's integers if that cannot hold them."""
    array = np.asarray(value, None if isinstance(value, np.ndarray | np.generic) else object)
    if array.dtype == INT64:
        return array
    low, high = span(array) if array.dtype.itemsize == 8 else (0, 0)
    return array.astype(INT64 if -LIMIT <= low and high < LIMIT else object)


def magnitude(value: Any) -> int:
    """More than the absolute value of every entry."""
    low, high = span(value)
    return (high if high > -low else -low) + 1


def span(value: Any) -> tuple[int, int]:
    """The least and the greatest of some integers. NumPy starts a search sooner than a reduction."""
    if not isinstance(value, np.ndarray):
        return int(value), int(value)
    if value.size > _FEW:
        return int(value.min()), int(value.max())
    return (int(value.item(value.argmin())), int(value.item(value.argmax()))) if value.size else (0, 0)


def is_within(integers: Array, size: int) -> bool:
    low, high = span(integers)
    return 0 <= low and high < size


def clipped(value: Any, low: int, high: int) -> Any:
    return np.minimum(np.maximum(value, low), high)


def wide(value: Any) -> Any:
    """As float64 if that stays in cache: a ufunc that converts as it goes is slower, and does so for each use."""
    if value.dtype is FLOAT64 or value.size > _CACHED:
        return value
    repeats = not value.flags.forc and any(n > 1 and not k for n, k in zip(value.shape, value.strides, strict=True))
    return value if repeats else value.astype(FLOAT64)


def scalar(value: Any) -> Any:
    """An integer or a truth as Python's own."""
    return value if isinstance(value, int) else value.item()


def unbounded(value: Any) -> Array:
    return np.asarray(value).astype(object)


def quotient(a: Any, b: Any) -> Any:
    """a // b, and 0 where b is 0."""
    if isinstance(b, int):
        return a // b if b else 0
    return np.where(b == 0, 0, a // np.where(b == 0, 1, b)[()])


def remainder(a: Any, b: Any) -> Any:
    """a % b, and a where b is 0."""
    if isinstance(b, int):
        # NumPy divides by a scalar much faster than it takes a remainder.
        return a if not b else a - a // b * b if getattr(a, "size", 0) > 512 else a % b
    return np.where(b == 0, a, a % np.where(b == 0, 1, b)[()])


def select(condition: Any, then: Any, otherwise: Any) -> Any:
    if type(condition) is bool:
        return then if condition else otherwise
    if getattr(condition, "size", 0) * max(getattr(then, "size", 1), getattr(otherwise, "size", 1)) <= _FEW:
        return np.where(condition, then, otherwise)
    dtype, grid = np.result_type(np.asarray(then), np.asarray(otherwise)), np.broadcast(condition, then, otherwise)
    if grid.size <= _FEW or not (dtype in FLOATS or dtype.kind in "iub"):
        return np.where(condition, then, otherwise)
    then, otherwise = np.asarray(then, dtype), np.asarray(otherwise, dtype)
    if condition.all():
        return then
    lead = max([k + 1 for k, size in enumerate(condition.shape) if size > 1], default=0)
    if math.prod(grid.shape[lead:]) >= 16:
        return _select_rows(condition.reshape(condition.shape[:lead]), then, otherwise, grid.shape)
    return _select_bits(condition, then, otherwise)


def _select_rows(mask: Array, then: Array, otherwise: Array, shape: tuple[int, ...]) -> Array:
    """The mask is over the first dimensions alone. Rows of the smaller value are laid over a copy of the larger."""
    if then.size > otherwise.size:
        then, otherwise, mask = otherwise, then, ~mask
    chosen, mask = np.empty(shape, then.dtype), np.broadcast_to(mask, shape[: mask.ndim])
    chosen[...] = otherwise
    is_one_row = math.prod(then.shape[: mask.ndim]) == 1
    chosen[mask] = then.reshape(then.shape[mask.ndim :]) if is_one_row else np.broadcast_to(then, shape)[mask]
    return chosen


def _select_bits(condition: Array, then: Array, otherwise: Array) -> Array:
    """NumPy's `where` branches at each entry, which is slow on an irregular mask. Arithmetic on the bits does not."""
    a, b = (value.view(f"u{value.itemsize}") for value in (then, otherwise))
    if a.size == 1 and not a.any():
        a, b, condition = b, a, ~condition
    if a.ndim == condition.ndim and a.size > 2 * condition.size:  # a mask that is used again takes the same layout
        order = np.argsort([-abs(stride) for stride in a.strides], kind="stable")
        condition = condition.transpose(order).astype(a.dtype, order="C").transpose(np.argsort(order))
    if b.size == 1 and not b.any():
        return np.asarray(a * condition).view(then.dtype)
    bits = np.asarray((a ^ b) * condition)
    bits ^= b
    return bits.view(then.dtype)


class NotFinite(ArithmeticError):
    """A value that was computed in a way that is right only if it is finite."""


def finite(value: Any) -> Any:
    if not np.isfinite(value).all():
        raise NotFinite
    return value


def finite_or_zero(value: Any) -> Array:
    return np.where(np.isfinite(value), value, np.zeros((), value.dtype))
