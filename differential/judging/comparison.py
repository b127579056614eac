"""Whether a kernel's results are right: by bits, by exact probes, or within a derived bound."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from opsem.differential.cases import Flaw, Verdict
from opsem.differential.dtypes import Array, DType, bits, converted, is_float, is_float8, limits
from opsem.differential.judging.casts import hidden_cast
from opsem.differential.judging.expectation import Expectation
from opsem.differential.judging.ties import unshared
from opsem.differential.running.harness import Slot
from opsem.reference.bounds.units import units


def judge(
    expectation: Expectation, results: Any, short_integers: bool = False, precision: str | None = None
) -> Verdict:
    """With `short_integers`, int32 stands for int64. `precision` replaces that of the expectation."""
    arrays = {}
    for name, slot, given in _matched("out", expectation.slots, results):
        if flaw := _misfit(name, slot, given, short_integers):
            return Verdict(flaw)
        arrays[name] = given.astype(slot.dtype, copy=False)
    raw = [array.tobytes() for array in arrays.values()]
    if precision:
        return _compared(expectation, arrays, raw, precision)
    if expectation.last_judged and expectation.last_judged[0] == raw:
        expectation.last_judged[1].is_repeat = True
    else:
        expectation.last_judged = raw, _compared(expectation, arrays, raw, None)
    return expectation.last_judged[1]


def _compared(expectation: Expectation, arrays: dict[str, Array], raw: list[bytes], precision: str | None) -> Verdict:
    verdict, found, is_exact = Verdict(), expectation.traits, expectation.is_exact
    likely_equal = is_exact or expectation.is_probe or (found.is_single and not found.folds) or not expectation.size
    if likely_equal and raw == [array.tobytes() for array in expectation.rounded]:
        verdict.count("bits" if is_exact else "exactly", expectation.size)
        return verdict
    if is_exact:
        for (name, actual), expected in zip(arrays.items(), expectation.rounded, strict=True):
            verdict.flaw = verdict.flaw or _entry(name, _differing(expectation, actual, expected), expected, actual)
        verdict.count("bits", expectation.size)
        return verdict
    values, bounds = expectation.bounds(precision) if precision else expectation.usual_bounds
    for k, (name, actual) in enumerate(arrays.items()):
        wrong = _beyond(expectation, k, actual, values[k], bounds[k], verdict)
        verdict.flaw = verdict.flaw or _entry(name, wrong, values[k], actual, bounds[k])
    if found.tied and not verdict.flaw and len(found.tied) == len(arrays):
        verdict.flaw = unshared(expectation, [*arrays.values()], values, bounds)
    if expectation.format == "float16" and not verdict.flaw and not expectation.extra_arguments:
        verdict.flaw = hidden_cast(expectation, arrays)
    return verdict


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
    return float(limits(dtype).max), min(math.sqrt(limits(dtype).tiny), 2.0**-14)


def _beyond(
    expectation: Expectation, k: int, actual: Array, value: Array, allowed: Array, verdict: Verdict
) -> Array | None:
    """The entries of result `k` that are wrong, if any is. The others are counted in the verdict."""
    if not is_float(actual.dtype):
        undecided = np.isnan(allowed)
        verdict.count("undecided", int(undecided.sum()))
        verdict.count("exactly", int((~undecided).sum()))
        return np.asarray((actual != converted(value, actual.dtype)) & ~undecided)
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
    return wrong


def _is_fixed(expectation: Expectation, k: int, given: Array, value: Array, allowed: Array) -> Array:
    """The entries on which all correct kernels agree. They differ where a formula meets ∞ - ∞ or 0·∞."""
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
        sizes = [np.abs(x[np.isfinite(x)]).max(initial=1) for _, x in expectation.case.tensors() if is_float(x.dtype)]
        limit = 65504 if is_narrow else units(str(expectation.format), expectation.precision).sum_limit
        fixed &= np.isfinite(given) | (math.prod(map(float, sizes)) <= limit)
    if is_narrow and not np.isfinite(given).all():
        # A product may be rounded to float16, and so overflow. That is excused where the result shows it.
        fixed &= np.isfinite(given) | ~(expectation.may_overflow[k] & ~np.isnan(allowed))
    return np.asarray(fixed & ~(np.isnan(given) & expectation.may_spread_nan))


def _matched(name: str, slots: Any, given: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each tensor of the result, or else the first place where the structure differs."""
    if type(slots) is Slot or not isinstance(given, list | tuple) or len(given) != len(slots):
        yield name, slots, given
    else:
        for k, (slot, part) in enumerate(zip(slots, given, strict=True)):
            yield from _matched(f"{name}[{k}]", slot, part)


def _misfit(name: str, slot: Any, given: Any, short_integers: bool) -> Flaw | None:
    if type(slot) is not Slot or type(given) is not np.ndarray:
        wanted = "a tensor" if type(slot) is Slot else f"a {type(slot).__name__} of {len(slot)}"
        found = given if type(given) is str else f"a sequence of {len(given)}" if type(given) is list else "one tensor"
        return Flaw("wrong structure", f"{name} should be {wanted}, but is {found}", name)
    if given.shape != slot.shape:
        return Flaw("wrong shape", f"{name} should have shape {slot.shape}, but has {given.shape}", name)
    if given.dtype != slot.dtype and not (short_integers and given.dtype == "int32" and slot.dtype == "int64"):
        return Flaw(
            "wrong dtype", f"{name} should be {slot.dtype}, but is {given.dtype}", name, actual=given.dtype.name
        )
    return None


def _entry(name: str, wrong: Array | None, expected: Array, actual: Array, allowed: Array | None = None) -> Flaw | None:
    if wrong is None or not wrong.any():
        return None
    index = tuple(map(int, np.unravel_index(np.argmax(wrong), actual.shape)))
    right, given = converted(expected[index], actual.dtype)[()], actual[index]
    limit = None if allowed is None or not np.isfinite(np.float64(right) + allowed[index]) else float(allowed[index])
    shown = [str(right), str(given)]
    if shown[0] == shown[1]:
        shown = [f"{value} (bits {bits(np.asarray(value))[()]:#x})" for value in (right, given)]
    message = f"{name}[{', '.join(map(str, index)) or '()'}] should be {shown[0]}, but is {shown[1]}"
    if limit and np.isfinite(given):
        message += f": off by {abs(float(given) - float(expected[index])):.3g}, where rounding explains {limit:.3g}"
    if actual.size > 1:
        message += f" ({int(wrong.sum())} of {actual.size} entries wrong)"
    return Flaw("wrong value", message, name, index, right.item(), given.item(), limit or 0.0)
