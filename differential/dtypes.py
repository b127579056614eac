"""The dtypes that kernels take, by name, and conversions to them."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from opsem.reference.bounds.units import finfo
from opsem.reference.runtime.numbers import narrow
from opsem.spec.primitives import FLOAT8_DTYPES

type Array = NDArray[Any]
type Shape = tuple[int, ...]
type DType = np.dtype[Any]


FLOAT8 = FLOAT8_DTYPES


def dtype_named(name: str) -> DType:
    return np.dtype(getattr(ml_dtypes, name) if name in ("bfloat16", *FLOAT8) else name)


def is_float(dtype: DType) -> bool:
    return dtype.kind not in "iub"


@cache
def limits(dtype: DType) -> Any:
    return finfo(dtype) if is_float(dtype) else np.iinfo(dtype)


def peak(x: Array) -> float:
    """The greatest finite magnitude, or 0."""
    return float(np.max(np.abs(x), initial=0, where=np.isfinite(x)))


@cache
def is_half(dtype: object) -> bool:
    """For a dtype of NumPy or of PyTorch, or its name."""
    return str(dtype).removeprefix("torch.") in ("float16", "bfloat16")


def is_float8(dtype: DType) -> bool:
    return dtype.itemsize == 1 and is_float(dtype)


converted = narrow


def bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")
