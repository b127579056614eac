"""What the definition says of one case: the shapes and dtypes of its results, their values and their bounds."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from opsem.differential.cases import Case, Verdict
from opsem.differential.dtypes import Array, converted
from opsem.differential.judging.formats import after_rounding, formats_of
from opsem.differential.running.harness import Request, Slot, slots_in
from opsem.differential.running.libraries import flattened
from opsem.differential.traits import traits
from opsem.reference import Call, Program
from opsem.reference.bounds.analysis import Freedoms, bound
from opsem.reference.bounds.units import UNITS, Units, on_integers, units
from opsem.reference.dtypes import is_values
from opsem.spec.sorts import REAL, seq_of
from opsem.spec.terms import Term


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


class Expectation:
    """Each part is computed when a result first needs it. The layouts of one case share it."""

    def __init__(self, case: Case, precision: str = "standard") -> None:
        self.case, self.precision = case, precision
        self._wide = wide = case.widened() if case.convention.dtypes else case
        self.call = call = Call(case.op, *wide.args, **wide.options)
        self.traits = traits(call.trace)
        dtype = case.dtype if case.dtype and case.convention.dtypes else call.dtype
        self._formats = formats = formats_of(call.trace, dtype, case.convention)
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
        self.program = self._whole = _chosen(call.plan.results, formats.kept, formats.is_mixed)
        self.extra_arguments: tuple[Any, ...] = ()
        """What `program` takes after the case's own."""
        self.last_judged: tuple[list[bytes], Verdict] | None = None
        """A kernel mostly gives the same bytes in every layout."""

    def check_defined(self) -> None:
        """Raises SpecError if the definition itself reads out of bounds here. Planning that costs more than a case."""
        self.call.shapes()

    def request(self, case: Case) -> Request:
        return Request(case.arguments, case.layouts, self.slots)

    @cached_property
    def rounded(self) -> list[Array]:
        found = flattened(self.call.run(self.program, *self.extra_arguments))
        if not self._formats.is_mixed:
            return found
        return [converted(array, slot.dtype) for array, slot in zip(found, slots_in(self.slots), strict=True)]

    def bounded(self, given: Units[float], kinks: bool) -> tuple[list[Array], list[Array]]:
        """The results before their last rounding, and their bounds."""
        found = self.traits
        may_scale_dy = found.is_gradient and self.format == "float16" and not found.is_single
        dy = self.call.trace.variables[:1] if may_scale_dy else ()
        freedoms = Freedoms(kinks, found.is_gradient, self._formats.finer, frozenset(dy), self.format == "float16")
        program = _bounding(self.program.variables, self.program.terms, freedoms)
        both = flattened(self.call.run(program, *self.extra_arguments, *given))
        return both[: len(both) // 2], both[len(both) // 2 :]

    def bounds(self, precision: str) -> tuple[list[Array], list[Array]]:
        assert self.format is not None
        usual = units(self.format, precision)
        usual = usual._replace(result=0.0) if self._formats.is_mixed else usual
        values, found = self.bounded(usual, self.traits.has_kinks)
        for tighter in on_integers(usual) if self.is_probe else ():
            found = list(map(np.fmin, found, self.bounded(tighter, self.traits.has_kinks)[1]))
        if self._formats.is_mixed:
            found = list(map(after_rounding, values, found, [slot.dtype for slot in slots_in(self.slots)]))
        return values, found

    @cached_property
    def usual_bounds(self) -> tuple[list[Array], list[Array]]:
        return self.bounds(self.precision)

    @cached_property
    def is_probe(self) -> bool:
        """Whether it is a polynomial of whole numbers, which is exact in any order until they grow large."""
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

    def as_saved(self) -> dict[str, Any]:
        """Each tensor of the result, in order. A bound is on the distance from the exact value."""
        if self.is_exact:
            return {"expected": self.rounded}
        return {"expected": self.rounded, "exact": self.usual_bounds[0], "bounds": self.usual_bounds[1]}

    @cached_property
    def may_overflow(self) -> list[Array]:
        """Where a product is beyond float16, or a long formula ends near that. A slope may not have met dy yet."""
        narrow_products = units("float16", self.precision)._replace(product_limit=65504.0, result_limit=2.0**13)
        near = math.inf if self.traits.is_single or self.traits.is_polynomial else narrow_products.result_limit
        pairs = zip(*self.bounded(narrow_products, self.traits.has_kinks), strict=True)
        found = [np.isnan(allowed) | (np.abs(value) > near) for value, allowed in pairs]
        name, dy = next(iter(self.case.arguments.items()))
        if self.traits.is_gradient and type(dy) is np.ndarray and not self.extra_arguments and not (dy == 1).all():
            at_one = Expectation(replace(self.case, arguments={**self.case.arguments, name: np.ones_like(dy)}))
            found = [*map(np.logical_or, found, at_one.may_overflow)]
        return found

    @cached_property
    def may_spread_nan(self) -> bool:
        """A mask may be a factor of 0, and autograd multiplies through the branch that was not taken."""
        if self.traits.masks:
            return self.case.holds(lambda x: ~np.isfinite(x))
        cotangent = flattened(self.case.args[:1]) if self.traits.is_gradient else []
        return any(not np.isfinite(dy).all() for dy in cotangent) or (
            self.traits.is_gradient and self.case.holds(lambda x: ~(x < np.inf))
        )

    @cached_property
    def sure_nan(self) -> list[Array]:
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
