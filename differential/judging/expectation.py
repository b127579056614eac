"""What the definition says of one case: the shapes and dtypes of its results, their values and their bounds."""

import math
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from opsem.differential.cases import Case
from opsem.differential.dtypes import Array
from opsem.differential.judging.formats import after_rounding, formats_of
from opsem.differential.judging.oracle import TAME, Oracle
from opsem.differential.operators import cotangent_names, parameter_name
from opsem.differential.running.harness import Slot, slots_in
from opsem.differential.running.libraries import flattened
from opsem.differential.traits import traits
from opsem.reference.bounds import perturbing
from opsem.reference.bounds.analysis import Freedoms, bound
from opsem.reference.bounds.simulation import Simulation
from opsem.reference.bounds.units import UNITS, Units, on_integers, units
from opsem.reference.calls import Call
from opsem.reference.dtypes import is_values
from opsem.reference.program import Program
from opsem.spec import Operator
from opsem.spec.sorts import REAL, seq_of
from opsem.spec.terms import Term

FLOAT16_MAX = 65504.0
_NEAR_FLOAT16_MAX = 2.0**13
"""An equal formula may pass through values eight times as great as its result."""


@lru_cache(maxsize=1 << 12)
def _bounding(variables: tuple[Term, ...], results: tuple[Term, ...], freedoms: Freedoms) -> Program:
    return Program([*variables, *UNITS], [*results, *[bound(result, freedoms) for result in results]])


@lru_cache(maxsize=1 << 12)
def _unrounded(results: Program) -> Program:
    return Program(results.variables, results.terms)


@lru_cache(maxsize=1 << 12)
def _simulating(results: Program, finer: frozenset[Term], op: Operator) -> Program:
    cotangents = frozenset(each for each in results.variables if parameter_name(each) in cotangent_names(op))
    terms = [perturbing.perturbed(result, finer, cotangents) for result in results.terms]
    return Program([*results.variables, *perturbing.PARAMETERS], terms)


@lru_cache(maxsize=1 << 12)
def _chosen(results: Program, kept: tuple[int, ...], is_mixed: bool) -> Program:
    """The results that the kernel gives. Among several dtypes they are left unrounded."""
    if not is_mixed and len(kept) == len(results.terms):
        return results
    names = None if is_mixed or results.dtypes is None else [results.dtypes[k] for k in kept]
    return Program(results.variables, [results.terms[k] for k in kept], names)


class Expectation(Oracle):
    """The oracle that a term gives."""

    def __init__(self, case: Case, precision: str = "standard") -> None:
        super().__init__(case, precision)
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
        self.program = _chosen(call.plan.results, formats.kept, formats.is_mixed)
        self.extra_arguments: tuple[Any, ...] = ()
        """What `program` takes after the case's own."""

    def check_defined(self) -> None:
        """Planning this costs more than a case."""
        self.call.shapes()

    @property
    def formula(self) -> Expectation | None:
        """Fast methods have no worst case that is of use."""
        return self if self.precision != "fast" or self.is_exact else None

    @property
    def may_jump(self) -> bool:
        return self.traits.jumps

    @cached_property
    def has_free_choices(self) -> bool:
        simulated = _simulating(self.program, self._formats.finer, self.case.op)
        return self.is_gradient or perturbing.ranks_rounded_values(simulated.terms)

    @cached_property
    def rounded(self) -> list[Array]:
        found = flattened(self.call.run(self.program, *self.extra_arguments))
        return self._in_dtypes(found) if self._formats.is_mixed else found

    @cached_property
    def values(self) -> list[Array]:
        return self.usual_bounds[0] if self.formula and not self.is_large else self.run(self.case, None)

    def _given(self, case: Case) -> list[Any]:
        """The call's values, with the floats of a case that is like ours."""
        if case is self.case:
            return self.call.values
        own = (case if self._wide is self.case else case.widened()).arguments
        pairs = zip(self.call.trace.variables, self.call.values, strict=True)
        return [own.get(v.payload, old) if is_values(v) else old for v, old in pairs]

    def run(self, case: Case, simulation: Simulation | None) -> list[Array]:
        given = [*self._given(case), *self.extra_arguments]
        if simulation is None:
            return flattened(_unrounded(self.program).run(self.call.dtype, given))
        longest = max([size for _, array in case.tensors() for size in array.shape], default=1)
        program = _simulating(self.program, self._formats.finer, case.op)
        return flattened(program.run(self.call.dtype, [*given, *perturbing.arguments(simulation, longest)]))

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
            found = list(map(np.fmin, found, self.bounded(tighter, self.traits.has_kinks)[1], strict=True))
        if self._formats.is_mixed:
            found = list(map(after_rounding, values, found, [slot.dtype for slot in slots_in(self.slots)], strict=True))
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

    @cached_property
    def may_overflow(self) -> list[Array]:
        """Where a product is beyond float16, or a long formula ends near that. A slope may not have met dy yet."""
        narrow_products = units("float16", self.precision)._replace(
            product_limit=FLOAT16_MAX, result_limit=_NEAR_FLOAT16_MAX
        )
        near = math.inf if self.traits.is_single or self.traits.is_polynomial else narrow_products.result_limit
        pairs = zip(*self.bounded(narrow_products, self.traits.has_kinks), strict=True)
        found = [np.isnan(allowed) | (np.abs(value) > near) for value, allowed in pairs]
        name, dy = next(iter(self.case.arguments.items()))
        if self.traits.is_gradient and type(dy) is np.ndarray and not self.extra_arguments and not (dy == 1).all():
            at_one = Expectation(replace(self.case, arguments={**self.case.arguments, name: np.ones_like(dy)}))
            found = [*map(np.logical_or, found, at_one.may_overflow, strict=True)]
        return found

    @cached_property
    def may_spread_nan(self) -> bool:
        """A mask by position may be a factor of 0, and autograd multiplies through the branch that was not taken.

        What a mask from the data hides may be garbage, so a kernel has to keep that out.
        """
        found = self.traits
        is_transformed = self.precision == "fast" and found.sums_products
        if found.masks_by_position or (found.masks and found.is_gradient) or is_transformed:
            return self.case.holds(lambda x: ~np.isfinite(x))
        cotangent = flattened(self.case.args[:1]) if found.is_gradient else []
        return any(not np.isfinite(dy).all() for dy in cotangent) or (
            found.is_gradient and self.case.holds(lambda x: ~(x < np.inf))
        )

    @cached_property
    def sure_nan(self) -> list[Array]:
        """Where the result is NaN however tame the input, and so not by way of an overflow or an infinity."""
        if self.traits.masks or self.traits.is_gradient:
            return self.counted_nan
        return [np.isnan(array) for array in self.values_with(lambda x: np.clip(x, -TAME, TAME))]
