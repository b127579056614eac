"""A cast to bfloat16 inside a float16 kernel. It costs eight roundings at most, which a long formula's bound allows.

It shows in the direction of the errors instead. The cast moves each entry up or down at random, and nothing else would
make a kernel's errors follow those moves. This is tried where an argument has the fill "halfway".
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from opsem.differential.cases import Flaw
from opsem.differential.dtypes import Array, bits, dtype_named
from opsem.differential.judging.expectation import Expectation
from opsem.spec import SpecError

_ENOUGH = 48
"""So many distinct entries must be moved by the cast. By chance, at most half of them would follow it."""
_NEARLY_ALL = 0.85


def hidden_cast(expectation: Expectation, arrays: dict[str, Array]) -> Flaw | None:
    case = expectation.case
    name = next((name for name, value in case.arguments.items() if _is_halfway(value)), None)
    if name is None:
        return None
    try:
        spoilt = Expectation(replace(case, arguments={**case.arguments, name: _cast(case.arguments[name])})).rounded
    except SpecError:
        return None
    for (result, actual), right, wrong in zip(arrays.items(), expectation.rounded, spoilt, strict=False):
        if actual.dtype != np.float16 or not actual.ndim or wrong.shape != right.shape:
            continue
        is_tie = bits(right) & 7 == 4  # a kernel that casts from float32 may settle it either way
        if _follows(actual, right, np.where(is_tie, right, _cast(right))):
            return Flaw("wrong value", f"{result} is off as if it had gone through bfloat16", result)
        # Only even columns change. If the odd ones of the result move too, a few sums move them all, and can by chance.
        moved = _moved(right, wrong)
        if moved[..., ::2].sum() >= _NEARLY_ALL * moved.sum() and _follows(actual, right, wrong):
            return Flaw("wrong value", f"{result} is off as if {name} had gone through bfloat16", result)
    return None


def _is_halfway(value: Any) -> bool:
    if type(value) is not np.ndarray or value.dtype != np.float16 or not (value.ndim and value.size):
        return False
    if value.shape[-1] < 2 * _ENOUGH or bits(value).flat[0] & 7 != 4:
        return False
    return bool((bits(value)[..., ::2] & 7 == 4).all() and not (bits(value)[..., 1::2] & 7).any())


def _cast(array: Array) -> Array:
    return array.astype(np.float32).astype(dtype_named("bfloat16")).astype(array.dtype)


def _moved(right: Array, wrong: Array) -> Array:
    """By more than the last rounding of either could."""
    return np.asarray(np.isfinite(wrong) & (np.abs(wrong.astype(np.float64) - right) >= 2 * np.abs(np.spacing(right))))


def _follows(actual: Array, right: Array, wrong: Array) -> bool:
    """Whether the kernel goes at least half of the way from the right result to the wrong one."""
    moved = _moved(right, wrong)
    error, move = (each[moved].astype(np.float64) - right[moved] for each in (actual, wrong))
    return len(np.unique(right[moved])) >= _ENOUGH and float(np.mean(error / move >= 0.5)) >= _NEARLY_ALL
