"""The dtypes of one call, and the format that its kernel may compute in."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from opsem.differential.conventions import Convention
from opsem.differential.dtypes import Array, DType, converted, is_float, is_float8, limits
from opsem.differential.errors import UsageError
from opsem.reference.dtypes import is_values, result_dtypes
from opsem.spec.adjoints import holds_reals
from opsem.spec.terms import Term
from opsem.spec.traces import Trace


class Formats(NamedTuple):
    kept: tuple[int, ...]
    """Which results the kernel gives."""
    results: tuple[DType, ...]
    coarsest: str | None
    """The name of the coarsest float that the kernel may compute in."""
    finer: frozenset[Term]
    """The value tensors that have more digits than that."""
    is_mixed: bool
    """Whether some tensor has another dtype than the definition would give it."""


@lru_cache(maxsize=1 << 12)
def formats_of(trace: Trace, dtype: DType, convention: Convention) -> Formats:
    given = {v: convention.dtypes.get(v.payload, dtype) for v in trace.variables if is_values(v)}
    kept, results, usual = convention.kept(trace), convention.result_dtypes(trace, dtype), result_dtypes(trace, dtype)
    is_mixed = bool({*given.values()} - {dtype}) or results != tuple(usual[k] for k in kept)
    floats = [each for each in (*(given.values() or [dtype]), *results) if is_float(each)]
    computed = [each for each in floats if not is_float8(each)] or [np.dtype(np.float32)] * len(floats)
    if not computed:
        return Formats(kept, results, None, frozenset(), is_mixed)
    of_reals = [each for each, k in zip(results, kept, strict=True) if holds_reals(trace.results[k].sort)]
    if is_mixed and not all(map(is_float, of_reals)):
        raise UsageError(f"dtype_of: some tensors of {trace} are floats, so name a float for its result too")
    coarsest = max(computed, key=lambda each: float(limits(each).eps))
    finer = frozenset(v for v, each in given.items() if is_mixed and each.itemsize > coarsest.itemsize)
    return Formats(kept, results, coarsest.name, finer, is_mixed)


def after_rounding(value: Array, allowed: Array, dtype: DType) -> Array:
    """How far from the value a number within its bound can be, once it is rounded to a dtype."""
    if not is_float(dtype):
        return allowed
    ends = [converted(value + sign * allowed, dtype).astype(np.float64) for sign in (-1, 1)]
    reach = np.maximum(np.abs(ends[0] - value), np.abs(ends[1] - value))
    loosely = allowed + float(limits(dtype).eps) * np.abs(value)  # where an end overflows
    is_inside = np.abs(value) + allowed < float(limits(dtype).max)
    return np.where(is_inside, reach, np.where(np.isfinite(value), loosely, allowed))
