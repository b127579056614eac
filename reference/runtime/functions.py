"""The real functions that NumPy lacks, or has only entry by entry in float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.introspect import opt_func_info

from opsem.reference.dtypes import FLOAT64, FLOATS, Array, DType

_HAS_VECTOR_TANGENT = not opt_func_info("^tan$", "float64")["tan"]["dd"]["current"].startswith("baseline")
"""With AVX-512, NumPy's float64 `tan` is ten times as fast as its `sin` and `cos`, which are the C library's."""


def by_tangent(dtype: DType, value_tensors: Sequence[Array]) -> bool:
    """Whether sines and cosines go through the tangent, at the price of a few float64 ulps.

    It is the same for all of a call, since equal angles must give equal bits.
    """
    is_small = bool(value_tensors) and max([tensor.size for tensor in value_tensors]) < 192
    return _HAS_VECTOR_TANGENT and not is_small and dtype in FLOATS and dtype != FLOAT64


def sin_by_tangent(value: Any) -> Any:
    """2t / (1 + t²) with t = tan(x / 2). Nothing cancels, so it is within a few ulps next to a zero as well."""
    half = np.tan(np.multiply(value, 0.5, dtype=FLOAT64))
    below = half * half
    below += 1.0
    half += half
    half /= below
    return half


def cos_by_tangent(value: Any) -> Any:
    """1 / (1 + tan x · tan(x / 2)). The product is never between -2 and 0, so nothing cancels here either."""
    angle = np.asarray(value, FLOAT64)
    secant = np.tan(angle * 0.5)
    secant *= np.tan(angle)
    secant += 1.0
    cosine = 1.0 / secant
    return cosine if cosine.min(initial=0) >= -1 else np.maximum(cosine, -1.0)  # rounding may pass -1


_NODES, _LAST = 4096, 6.0
"""Nodes of erf's table in each unit, and where it ends. Four terms then leave an error below 2⁻⁵⁵ of the value."""


@cache
def _erf_series() -> tuple[Array, ...]:
    """Taylor's coefficients at each node, for steps that are counted in nodes."""
    x = np.arange(_LAST * _NODES + 1) / _NODES
    slope = 2 / math.sqrt(math.pi) * np.exp(-x * x) / _NODES
    return (
        np.array(list(map(math.erf, x.tolist()))),
        slope,
        -slope * x / _NODES,
        slope * (2 * x * x - 1) / 3 / _NODES**2,
    )


_SCALE, _END = np.array(float(_NODES)), np.array(_LAST)  # a ufunc takes an array sooner than a scalar


def erf(value: Any) -> Any:
    """Taylor's series about the nearest node."""
    step = np.minimum(np.abs(value, dtype=FLOAT64, order="C"), _END)
    step *= _SCALE
    node = np.rint(step)
    step -= node
    index = node.astype(np.intp)
    *lower, highest = _erf_series()
    total = highest.take(index, mode="clip")
    for coefficients in reversed(lower):
        total *= step
        total += coefficients.take(index, mode="clip")
    return np.copysign(total, value, dtype=FLOAT64)
