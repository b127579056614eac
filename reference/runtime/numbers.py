"""Element by element: rounding and exact integers."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from opsem.reference.bounds.units import finfo
from opsem.reference.dtypes import BFLOAT16, FLOAT8S, FLOAT32, FLOAT64, INT64, Array, DType
from opsem.spec.errors import SpecError

LIMIT = 2**63
"""Integers whose magnitude may reach this are held as Python's."""


def narrow(value: Any, dtype: DType) -> Array:
    """The value in a dtype. Floats round once, integers wrap, and a float8 saturates, as most have no infinity."""
    array = np.asarray(value)
    if array.dtype == dtype:
        return array
    if dtype.kind in "iu":
        return _wrapped(array).astype(dtype)
    if dtype == BFLOAT16:
        return _untied_float32(array).astype(dtype)
    if dtype in FLOAT8S:
        greatest = float(finfo(dtype).max)
        return _untied_float32(np.asarray(np.clip(array.astype(FLOAT64), -greatest, greatest))).astype(dtype)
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
    """In float32, from which rounding to bfloat16 or a float8 is as good as rounding once."""
    wide = array.astype(np.longdouble) if array.dtype.kind in "iuO" else array.astype(FLOAT64, copy=False)
    near = wide.astype(FLOAT32)
    bits = near.view(np.uint32)
    # Only a value that has just become a tie can go the wrong way, and a tie ends in 15 or more zeros.
    doubtful = (bits & 0x7FFF == 0) & (near != wide) & (near == near)
    if doubtful.any():
        bits[doubtful] = (bits[doubtful] - (np.abs(near[doubtful]) > np.abs(wide[doubtful]))) | 1
    return near


def integers(value: Any) -> Array:
    """As int64, or as Python's integers if that cannot hold them."""
    if type(value) is int and -LIMIT <= value < LIMIT:
        return np.asarray(value, INT64)
    array = np.asarray(value, None if isinstance(value, np.ndarray | np.generic) else object)
    if array.dtype == INT64:
        return array
    low, high = span(array)
    return array.astype(INT64 if -LIMIT <= low and high < LIMIT else object)


def span(value: Any) -> tuple[int, int]:
    """The least and the greatest of some integers."""
    if not isinstance(value, np.ndarray):
        return int(value), int(value)
    return (int(value.item(value.argmin())), int(value.item(value.argmax()))) if value.size else (0, 0)


def magnitude(value: Any) -> int:
    """More than the absolute value of every element."""
    low, high = span(value)
    return max(high, -low) + 1


def without_overflow(operands: list[Any], bound: Callable[[Iterable[int]], int]) -> list[Any]:
    """In int64 if the bound that their magnitudes put on a result fits it, and otherwise as Python's integers."""
    if bound(map(magnitude, operands)) < LIMIT:
        return operands
    return [np.asarray(operand).astype(object) for operand in operands]


def clipped(value: Any, low: int, high: int) -> Any:
    """Integers, within bounds that fit int64."""
    if type(value) is int:
        return max(low, min(value, high))
    return np.asarray(np.minimum(np.maximum(value, low), high), INT64)


def native(value: Any) -> Any:
    """A single integer or boolean as Python's own, which never overflows and can choose a branch."""
    return value.item() if getattr(value, "size", None) == 1 else value


def quotient(a: Any, b: Any) -> Any:
    """a // b, and 0 where b is 0."""
    if isinstance(b, int):
        return a // b if b else 0
    return np.where(b == 0, 0, a // np.where(b == 0, 1, b))


def remainder(a: Any, b: Any) -> Any:
    """a % b, and a where b is 0."""
    if isinstance(b, int):
        return a % b if b else a
    return np.where(b == 0, a, a % np.where(b == 0, 1, b))


class NotFinite(ArithmeticError):
    """A value that was computed in a way that is right only if it is finite."""


def is_finite(value: Any) -> bool:
    return np.asarray(value).dtype.kind != "f" or bool(np.isfinite(value).all())


def finite(value: Any) -> Any:
    if not is_finite(value):
        raise NotFinite
    return value


def finite_or_zero(value: Any) -> Any:
    return value if is_finite(value) else np.where(np.isfinite(value), value, 0.0)
