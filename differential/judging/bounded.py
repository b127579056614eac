"""A kernel's results beside a formula: by bits, by exact probes, or each element within its worst-case bound."""

import math
from collections.abc import Mapping
from functools import cache

import numpy as np

from opsem.differential.cases import Verdict
from opsem.differential.dtypes import Array, DType, bits, converted, is_float, is_float8, limits
from opsem.differential.judging.expectation import FLOAT16_MAX, Expectation
from opsem.differential.judging.flaws import first_wrong
from opsem.differential.judging.ties import unshared


def bounded(expectation: Expectation, arrays: Mapping[str, Array]) -> tuple[Verdict, list[Array] | None]:
    """With the elements of each result that it leaves undecided, or None if the results are the very right ones."""
    verdict, found, is_exact = Verdict(), expectation.traits, expectation.is_exact
    likely_equal = is_exact or expectation.is_probe or (found.is_single and not found.folds) or not expectation.size
    if likely_equal and all(
        a.tobytes() == b.tobytes() for a, b in zip(arrays.values(), expectation.rounded, strict=True)
    ):
        verdict.count("bits" if is_exact else "exactly", expectation.size)
        return verdict, None
    if is_exact:
        for (name, actual), expected in zip(arrays.items(), expectation.rounded, strict=True):
            wrong = _differing(expectation, actual, expected)
            verdict.flaw = verdict.flaw or first_wrong(name, wrong, expected, actual)
        verdict.count("bits", expectation.size)
        return verdict, None
    (values, bounds), undecided = expectation.usual_bounds, []
    for k, (name, actual) in enumerate(arrays.items()):
        beyond, left = _beyond(expectation, k, actual, values[k], bounds[k], verdict)
        verdict.flaw = verdict.flaw or first_wrong(name, beyond, values[k], actual, bounds[k])
        undecided.append(left)
    if found.tied and not verdict.flaw and len(found.tied) == len(arrays):
        verdict.flaw = unshared(expectation, [*arrays.values()], values, bounds)
    return verdict, undecided


def _differing(expectation: Expectation, actual: Array, expected: Array) -> Array:
    wrong: Array = bits(actual) != bits(expected)
    if is_float(actual.dtype):
        found = expectation.traits
        is_computed = found.is_gradient or not found.moves or actual.dtype != expectation.call.dtype
        if is_computed:
            wrong &= ~(np.isnan(actual) & np.isnan(expected))
        if found.is_gradient:  # an adjoint is a sum, so its zeros have either sign
            wrong &= (actual != expected) & ~(np.isnan(actual) & expectation.may_spread_nan)
    return wrong


@cache
def _extremes(dtype: DType) -> tuple[float, float]:
    """The greatest number, and one below which a bound is as good as none."""
    return float(limits(dtype).max), min(math.sqrt(limits(dtype).tiny), float(np.finfo(np.float16).tiny))


def _beyond(
    expectation: Expectation, k: int, actual: Array, value: Array, allowed: Array, verdict: Verdict
) -> tuple[Array | None, Array]:
    """The elements of result `k` that are wrong, if any is, and those that are undecided. All are counted."""
    if not is_float(actual.dtype):
        undecided = np.isnan(allowed)
        verdict.count("undecided", int(undecided.sum()))
        verdict.count("exactly", int((~undecided).sum()))
        return np.asarray((actual != converted(value, actual.dtype)) & ~undecided), undecided
    greatest, negligible = _extremes(actual.dtype)
    given = actual.astype(np.float64)
    gap = np.abs(given - value)
    passed = (gap <= allowed) & (gap < np.inf)
    decided = passed & (allowed <= np.abs(value) + negligible)
    wrong = None
    if not passed.all():
        same = (given == value) | (np.isnan(given) & np.isnan(value))
        overflows = np.abs(value) + np.minimum(allowed, np.abs(value)) >= greatest
        if is_float8(actual.dtype):  # some conversions saturate, and some give NaN
            same |= overflows & (given == np.copysign(greatest, value))
            overflows &= np.abs(value) != greatest  # a value that was clamped to the limit stays there
            same |= overflows & np.isnan(given)
        same |= overflows & (given == np.copysign(np.inf, value))
        wrong = ~(passed | same)
        if wrong.any():
            wrong = wrong & _is_fixed(expectation, k, given, value, allowed)
        decided |= (same & ~np.isfinite(given)) | wrong
    if expectation.traits.keeps_signs and not is_float8(actual.dtype):
        other_zero = (value == 0) & (given == 0) & (np.signbit(value) != np.signbit(given))
        wrong = other_zero if wrong is None else wrong | other_zero
    count = int(np.count_nonzero(decided))
    verdict.count("within a bound", count)
    verdict.count("undecided", actual.size - count)
    verdict.worst = float(np.fmax.reduce(gap / allowed, None, where=passed & decided, initial=verdict.worst))
    return wrong, np.asarray(~decided)


def _is_fixed(expectation: Expectation, k: int, given: Array, value: Array, allowed: Array) -> Array:
    """The elements on which all correct kernels agree. They differ where a formula meets ∞ - ∞ or 0·∞."""
    found = expectation.traits
    is_plain = found.is_single and not found.folds
    infinite_input = expectation.case.holds(np.isinf)
    by_ieee = not found.has_kinks and (is_plain or (infinite_input and (found.is_single or found.is_polynomial)))
    fixed = np.where(np.isfinite(value), ~np.isnan(allowed), np.isinf(value) & (np.isfinite(allowed) | by_ieee))
    if np.isnan(value).any() and not found.has_kinks:
        is_ieee_nan = by_ieee and found.is_single and not found.is_gradient
        fixed |= np.isnan(value) & (is_ieee_nan or expectation.sure_nan[k])
    if found.is_gradient and found.masks and np.isnan(value).any():
        fixed &= ~np.isfinite(value)  # a row that has no answer may have weights even under its mask
    is_narrow = expectation.format == "float16" and expectation.precision != "fused"
    if found.is_gradient and not (found.is_single or found.is_polynomial):  # autograd orders the factors its way
        limit = FLOAT16_MAX if is_narrow else expectation.units.sum_limit
        fixed &= np.isfinite(given) | (math.prod(expectation.case.magnitudes()) <= limit)
    if is_narrow and not np.isfinite(given).all():
        # A product may be rounded to float16, and so overflow. That is excused where the result shows it.
        fixed &= np.isfinite(given) | ~(expectation.may_overflow[k] & ~np.isnan(allowed))
    return np.asarray(fixed & ~(np.isnan(given) & expectation.may_spread_nan))
