"""Whether a kernel's results are right: by bits, by exact probes, or within a derived bound."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from opsem.differential.cases import Case, Flaw
from opsem.differential.conventions import Convention
from opsem.differential.dtypes import Array, DType, bits, converted, is_float, is_float8, limits
from opsem.differential.errors import UsageError
from opsem.differential.running.harness import Request, Slot, slots_in
from opsem.differential.running.libraries import flattened
from opsem.differential.traits import traits
from opsem.reference import Call, Program, result_dtypes
from opsem.reference.bounds.analysis import UNITS, Freedoms, bound
from opsem.reference.bounds.units import Units, on_integers, units
from opsem.reference.dtypes import is_values
from opsem.spec.adjoints import holds_reals
from opsem.spec.sorts import REAL, seq_of
from opsem.spec.terms import Kind, Term
from opsem.spec.traces import Trace


@dataclass
class Verdict:
    flaw: Flaw | None = None
    entries: dict[str, int] = field(default_factory=dict)
    """How many were compared by "bits", "exactly" or "within a bound", and how many were "undecided"."""
    worst: float = 0.0
    """The greatest error, as a share of its bound."""
    is_old: bool = False
    """Whether the same results have been judged before, in another layout."""

    def count(self, how: str, entries: int) -> None:
        self.entries[how] = self.entries.get(how, 0) + entries


@lru_cache(maxsize=1 << 12)
def _bounding(variables: tuple[Term, ...], results: tuple[Term, ...], freedoms: Freedoms) -> Program:
    return Program([*variables, *UNITS], [*results, *[bound(result, freedoms) for result in results]])


@lru_cache(maxsize=1 << 12)
def _chosen(results: Program, kept: tuple[int, ...], is_mixed: bool) -> Program:
    """The results that the kernel gives. Among several dtypes they are left unrounded."""
    if not is_mixed and len(kept) == len(results.terms):
        return results
    names = None if is_mixed or results.dtypes is None else [results.dtypes[k] for k in kept]
    return Program(results.variables, [results.terms[k] for k in kept], names)


class _Formats(NamedTuple):
    kept: tuple[int, ...]
    results: tuple[DType, ...]
    coarsest: str | None
    """The name of the coarsest float that the kernel may compute in."""
    finer: frozenset[Term]
    """The value tensors that have more digits than that."""
    is_mixed: bool


@lru_cache(maxsize=1 << 12)
def _formats(trace: Trace, dtype: DType, convention: Convention) -> _Formats:
    given = {v: convention.dtypes.get(v.payload, dtype) for v in trace.variables if is_values(v)}
    kept, results, usual = convention.kept(trace), convention.result_dtypes(trace, dtype), result_dtypes(trace, dtype)
    is_mixed = bool({*given.values()} - {dtype}) or results != tuple(usual[k] for k in kept)
    floats = [each for each in (*(given.values() or [dtype]), *results) if is_float(each)]
    computed = [each for each in floats if not is_float8(each)] or [np.dtype(np.float32)] * len(floats)
    if not computed:
        return _Formats(kept, results, None, frozenset(), is_mixed)
    if is_mixed and not all(
        is_float(each) for each, k in zip(results, kept, strict=True) if holds_reals(trace.results[k].sort)
    ):
        raise UsageError(f"dtype_of: some tensors of {trace} are floats, so name a float for its result too")
    coarsest = max(computed, key=lambda each: float(limits(each).eps))
    finer = frozenset(v for v, each in given.items() if is_mixed and each.itemsize > coarsest.itemsize)
    return _Formats(kept, results, coarsest.name, finer, is_mixed)


def _after_rounding(value: Array, allowed: Array, dtype: DType) -> Array:
    """How far from the value a number within its bound can be, once it is rounded to a dtype."""
    if not is_float(dtype):
        return allowed
    ends = [converted(value + sign * allowed, dtype).astype(np.float64) for sign in (-1, 1)]
    reach = np.maximum(np.abs(ends[0] - value), np.abs(ends[1] - value))
    loosely = allowed + float(limits(dtype).eps) * np.abs(value)  # where an end overflows
    is_inside = np.abs(value) + allowed < float(limits(dtype).max)
    return np.where(is_inside, reach, np.where(np.isfinite(value), loosely, allowed))


@cache
def _extremes(dtype: DType) -> tuple[float, float]:
    """The greatest number, and one below which a bound is as good as none."""
    return float(limits(dtype).max), min(math.sqrt(limits(dtype).tiny), 2.0**-14)


class Expectation:
    """What the definition says of one case. Each part is computed when a result first needs it."""

    def __init__(self, case: Case, precision: str = "standard") -> None:
        self.case, self.precision = case, precision
        self._wide = wide = case.widened() if case.convention.dtypes else case
        self.call = call = Call(case.op, *wide.args, **wide.options)
        self.traits = traits(call.trace)
        dtype = case.dtype if case.dtype and case.convention.dtypes else call.dtype
        self._formats = formats = _formats(call.trace, dtype, case.convention)
        if wide is not case and not formats.is_mixed:
            self._wide, self.call = case, (call := Call(case.op, *case.args, **case.options))
        self.format, shapes = formats.coarsest, call.run(call.plan.shapes)
        slots = [
            [Slot(shape, dtype) for shape in shapes[k]] if type(shapes[k]) is list else Slot(shapes[k], dtype)
            for k, dtype in zip(formats.kept, formats.results, strict=True)
        ]
        is_tuple = call.trace.is_tuple and (len(slots) != 1 or len(shapes) == 1)
        self.slots = tuple(slots) if is_tuple else slots[0]
        self.size = sum(math.prod(slot.shape) for slot in slots_in(self.slots))
        self.exact = self._whole = _chosen(call.plan.results, formats.kept, formats.is_mixed)
        self.more: tuple[Any, ...] = ()
        """What `exact` takes beside the arguments."""
        self._judged: tuple[list[bytes], Verdict] | None = None

    def check_defined(self) -> None:
        """Raises SpecError if the definition itself reads out of bounds here. Planning that costs more than a case."""
        self.call.shapes()

    def request(self, case: Case) -> Request:
        return Request(case.arguments, case.layouts, self.slots)

    @cached_property
    def rounded(self) -> list[Array]:
        found = flattened(self.call.run(self.exact, *self.more))
        if not self._formats.is_mixed:
            return found
        return [converted(array, slot.dtype) for array, slot in zip(found, slots_in(self.slots), strict=True)]

    def bounded(self, given: Units[float], kinks: bool) -> tuple[list[Array], list[Array]]:
        """The results before their last rounding, and their bounds."""
        found = self.traits
        dy = self.call.trace.variables[: found.is_gradient and self.format == "float16" and not found.is_single]
        freedoms = Freedoms(kinks, found.is_gradient, self._formats.finer, frozenset(dy))
        program = _bounding(self.exact.variables, self.exact.terms, freedoms)
        both = flattened(self.call.run(program, *self.more, *given))
        return both[: len(both) // 2], both[len(both) // 2 :]

    def bounds(self, precision: str) -> tuple[list[Array], list[Array]]:
        assert self.format is not None
        usual = units(self.format, precision)
        usual = usual._replace(last=0.0) if self._formats.is_mixed else usual
        values, found = self.bounded(usual, self.traits.has_kinks)
        for tighter in on_integers(usual) if self.is_probe else ():
            found = list(map(np.fmin, found, self.bounded(tighter, self.traits.has_kinks)[1]))
        if self._formats.is_mixed:
            found = list(map(_after_rounding, values, found, [slot.dtype for slot in slots_in(self.slots)]))
        return values, found

    @cached_property
    def _usual(self) -> tuple[list[Array], list[Array]]:
        return self.bounds(self.precision)

    @cached_property
    def is_probe(self) -> bool:
        reals = [value for value in self.call.values if type(value) is float]
        given = zip(self.call.trace.variables, self.call.values, strict=True)
        # Rows, and tensors that keep their defaults, are not among the case's tensors.
        others = [
            x for v, x in given if v.sort is seq_of(REAL) or (is_values(v) and v.payload not in self.case.arguments)
        ]
        return (
            self.traits.is_polynomial
            and not any(v % 1 for v in reals)
            and not self.case.holds(lambda x: np.rint(x) != x)
            and not any((np.rint(x) != x).any() for x in others)
        )

    @cached_property
    def is_exact(self) -> bool:
        """Whether no rounding is left open."""
        return self.format is None or (not self._formats.is_mixed and (self.traits.moves or self.traits.is_ordered))

    def judge(self, results: Any, widened: bool = False, precision: str | None = None) -> Verdict:
        """With `widened`, int32 stands for int64."""
        names, arrays = [], []
        for name, slot, given in _matched("out", self.slots, results):
            flaw = _misfit(name, slot, given, widened)
            if flaw:
                return Verdict(flaw)
            names.append(name)
            arrays.append(given.astype(slot.dtype, copy=False))
        key = [array.tobytes() for array in arrays]
        if not precision and self._judged and self._judged[0] == key:
            self._judged[1].is_old = True
            return self._judged[1]
        verdict = self._compared(names, arrays, key, precision)
        self._judged = self._judged if precision else (key, verdict)
        return verdict

    def as_saved(self) -> dict[str, Any]:
        """Each tensor of the result, in order. A bound is on the distance from the exact value."""
        if self.is_exact:
            return {"expected": self.rounded}
        return {"expected": self.rounded, "exact": self._usual[0], "bounds": self._usual[1]}

    def _compared(self, names: list[str], arrays: list[Array], key: list[bytes], precision: str | None) -> Verdict:
        verdict, found = Verdict(), self.traits
        likely_equal = self.is_exact or self.is_probe or (found.is_single and not found.folds) or not self.size
        if likely_equal and key == [array.tobytes() for array in self.rounded]:
            verdict.count("bits" if self.is_exact else "exactly", self.size)
            return verdict
        if self.is_exact:
            for name, actual, expected in zip(names, arrays, self.rounded, strict=True):
                verdict.flaw = verdict.flaw or _entry(name, self._differing(actual, expected), expected, actual)
            verdict.count("bits", self.size)
            return verdict
        values, bounds = self.bounds(precision) if precision else self._usual
        for k, (name, actual) in enumerate(zip(names, arrays, strict=True)):
            wrong = self._beyond(k, actual, values[k], bounds[k], verdict)
            verdict.flaw = verdict.flaw or _entry(name, wrong, values[k], actual, bounds[k])
        if found.tied and not verdict.flaw and len(found.tied) == len(arrays):
            verdict.flaw = self._unshared(arrays, values, bounds)
        return verdict

    def _differing(self, actual: Array, expected: Array) -> Array:
        wrong: Array = bits(actual) != bits(expected)
        if is_float(actual.dtype):
            is_computed = self.traits.is_gradient or not self.traits.moves or actual.dtype != self.call.dtype
            if is_computed:
                wrong &= ~(np.isnan(actual) & np.isnan(expected))
            if self.traits.is_gradient:  # an adjoint is a sum, so its zeros have either sign
                wrong &= (actual != expected) & ~(np.isnan(actual) & self._may_spread_nan)
        return wrong

    def _beyond(self, k: int, actual: Array, value: Array, allowed: Array, verdict: Verdict) -> Array | None:
        """The entries that are wrong."""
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
                wrong = wrong & self._is_fixed(k, given, value, allowed)
            decided |= (same & ~np.isfinite(given)) | wrong
        if self.traits.keeps_signs and not is_float8(actual.dtype):
            wrong = ((value == 0) & (given == 0) & (np.signbit(value) != np.signbit(given))) | (
                wrong is not None and wrong
            )
        count = int(np.count_nonzero(decided))
        verdict.count("within a bound", count)
        verdict.count("undecided", actual.size - count)
        verdict.worst = float(np.fmax.reduce(gap / allowed, None, where=passed & decided, initial=verdict.worst))
        return wrong

    def _is_fixed(self, k: int, given: Array, value: Array, allowed: Array) -> Array:
        """The entries on which all correct kernels agree. They differ where a formula meets ∞ - ∞ or 0·∞."""
        found = self.traits
        is_plain = found.is_single and not found.folds
        infinite_input = self.case.holds(np.isinf)
        by_ieee = not found.has_kinks and (is_plain or (infinite_input and (found.is_single or found.is_polynomial)))
        fixed = np.where(np.isfinite(value), ~np.isnan(allowed), np.isinf(value) & (np.isfinite(allowed) | by_ieee))
        if np.isnan(value).any() and not found.has_kinks:
            fixed |= np.isnan(value) & ((by_ieee and found.is_single and not found.is_gradient) or self._sure_nan[k])
        if found.is_gradient and found.masks and np.isnan(value).any():
            fixed &= ~np.isfinite(value)  # a row that has no answer may have weights even under its mask
        is_narrow = self.format == "float16" and self.precision != "fused"
        if found.is_gradient and not (found.is_single or found.is_polynomial):  # autograd orders the factors its way
            sizes = [np.abs(x[np.isfinite(x)]).max(initial=1) for _, x in self.case.tensors() if is_float(x.dtype)]
            limit = 65504 if is_narrow else units(str(self.format), self.precision).big
            fixed &= np.isfinite(given) | (math.prod(map(float, sizes)) <= limit)
        if is_narrow and not np.isfinite(given).all():
            # A product may be rounded to float16, and so overflow. That is excused where the result shows it.
            fixed &= np.isfinite(given) | ~(self._may_overflow[k] & ~np.isnan(allowed))
        return np.asarray(fixed & ~(np.isnan(given) & self._may_spread_nan))

    @cached_property
    def _may_overflow(self) -> list[Array]:
        """Where a product is beyond float16, or a long formula ends near that. A slope may not have met dy yet."""
        narrow_products = units("float16", self.precision)._replace(wide=65504.0, top=2.0**13)
        near = math.inf if self.traits.is_single or self.traits.is_polynomial else narrow_products.top
        pairs = zip(*self.bounded(narrow_products, self.traits.has_kinks), strict=True)
        found = [np.isnan(allowed) | (np.abs(value) > near) for value, allowed in pairs]
        name, dy = next(iter(self.case.arguments.items()))
        if self.traits.is_gradient and type(dy) is np.ndarray and not self.more and not (dy == 1).all():
            at_one = Expectation(replace(self.case, arguments={**self.case.arguments, name: np.ones_like(dy)}))
            found = [*map(np.logical_or, found, at_one._may_overflow)]
        return found

    @cached_property
    def _may_spread_nan(self) -> bool:
        """A mask may be a factor of 0, and autograd multiplies through the branch that was not taken."""
        if self.traits.masks:
            return self.case.holds(lambda x: ~np.isfinite(x))
        cotangent = flattened(self.case.args[:1]) if self.traits.is_gradient else []
        return any(not np.isfinite(dy).all() for dy in cotangent) or (
            self.traits.is_gradient and self.case.holds(lambda x: ~(x < np.inf))
        )

    @cached_property
    def _sure_nan(self) -> list[Array]:
        """Where the result is NaN however tame the input, and so not by way of an overflow or an infinity."""

        def at(change: Any) -> list[Array]:
            values = self._wide.with_floats(lambda x: change(np.clip(x, -4, 4))).arguments
            given = [
                values.get(v.payload, old) for v, old in zip(self.call.trace.variables, self.call.values, strict=True)
            ]
            return flattened(self._whole.run(self.call.dtype, given))

        sure = [np.isnan(array) for array in at(lambda x: x)]
        if not (self.traits.masks or self.traits.is_gradient):
            return sure
        # Only where the NaN of an input really counts.
        one, other = (at(lambda x, c=c: np.where(np.isnan(x), c, x)) for c in (0.75, 4.5))
        return [nan & (a != b) & ~np.isnan(a) for nan, a, b in zip(sure, one, other, strict=True)]

    def _unshared(self, arrays: list[Array], values: list[Array], bounds: list[Array]) -> Flaw | None:
        """Entries that tie may share their gradient in any way, but moving them together has one derivative."""
        assert self.format is not None
        inputs = [self.case.arguments[name] for name in self.traits.tied]
        together = np.concatenate([x.astype(np.float64).ravel() for x in inputs])
        if self.case.holds(lambda x: ~np.isfinite(x)) or len(np.unique(together)) == len(together):
            return None
        usual = units(self.format, self.precision)
        sure = self.bounded(usual, False)[1]
        given = dict(zip(self.call.trace.variables, self.call.values, strict=True))
        thresholds = [t.payload if t.kind is Kind.CONST else given[t] for t in self.traits.thresholds]
        at_tie = [
            ~(wide <= tight) & ~np.isin(x, np.array(thresholds).astype(x.dtype))
            for wide, tight, x in zip(bounds, sure, inputs, strict=True)
        ]

        def gathered(parts: list[Array]) -> Array:
            return np.concatenate([part[mask].astype(np.float64) for part, mask in zip(parts, at_tie, strict=True)])

        levels, which = np.unique(gathered(inputs), return_inverse=True)
        actual, expected = gathered(arrays), gathered(values)
        unit = 4 * (usual.step + usual.last) + len(which) * 2.0**-53  # the sums below round too
        slack = 4 * gathered(sure) + unit * (np.abs(actual) + np.abs(expected))
        actual, expected, slack = (np.bincount(which, part) for part in (actual, expected, slack))
        for level in np.flatnonzero((np.abs(actual - expected) > slack) | (np.isnan(actual) & (slack < 1e30)))[:1]:
            message = (
                f"the entries that tie at {levels[level]:g} may share their gradient in any way, "
                f"but it has to add up to {expected[level]:.7g}, not {actual[level]:.7g}"
            )
            return Flaw("wrong value", message, "out", None, expected[level], actual[level], slack[level])
        return None


def _matched(name: str, slots: Any, given: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each tensor of the result, or else the first place where the structure differs."""
    if type(slots) is Slot or not isinstance(given, list | tuple) or len(given) != len(slots):
        yield name, slots, given
    else:
        for k, (slot, part) in enumerate(zip(slots, given, strict=True)):
            yield from _matched(f"{name}[{k}]", slot, part)


def _misfit(name: str, slot: Any, given: Any, widened: bool) -> Flaw | None:
    if type(slot) is not Slot or type(given) is not np.ndarray:
        wanted = "a tensor" if type(slot) is Slot else f"a {type(slot).__name__} of {len(slot)}"
        found = given if type(given) is str else f"a sequence of {len(given)}" if type(given) is list else "one tensor"
        return Flaw("wrong structure", f"{name} should be {wanted}, but is {found}", name)
    if given.shape != slot.shape:
        return Flaw("wrong shape", f"{name} should have shape {slot.shape}, but has {given.shape}", name)
    if given.dtype != slot.dtype and not (widened and given.dtype == "int32" and slot.dtype == "int64"):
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
