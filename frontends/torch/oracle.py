"""The oracle of a PyTorch reference is the reference itself, in float64."""

import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from opsem.differential.cases import Case
from opsem.differential.conventions import owners
from opsem.differential.dtypes import Array, dtype_named, is_float, is_half
from opsem.differential.errors import Refused
from opsem.differential.judging.expectation import Expectation
from opsem.differential.judging.formats import formats_of
from opsem.differential.judging.oracle import Oracle
from opsem.differential.judging.references import ReferenceOracle
from opsem.differential.operators import cotangent_names
from opsem.differential.probing.probes import RAGGED, lengths_in
from opsem.differential.probing.recurrences import DECAY
from opsem.differential.probing.surveys import Survey
from opsem.differential.running.harness import Slot, slots_in
from opsem.frontends.torch.references import Reference
from opsem.frontends.torch.scans import Scan, later_steps, regrouped, whole_sequences, with_operands_rounded
from opsem.frontends.torch.watching import Findings, Watching
from opsem.frontends.torch.widening import name_of_dtype
from opsem.reference.bounds.simulation import Narrowing, Simulation
from opsem.reference.bounds.units import Units, unit_roundoff, units
from opsem.spec import Operator, SpecError

_MOST_EQUAL = 4
"""Runs in random orders find every element that depends on a tie of so few."""
_HUGE = 2.0**64
"""Its square overflows float32."""
_LEAST_FLOAT32 = float(np.finfo(np.float32).min)
_LONG_LOOP = 300
"""A run with so many more operations than a few times the example's has gone round a Python loop."""


class TorchOracle(ReferenceOracle):
    """`bounding` is the operator whose formula may bound single elements, and `orders` has a kernel's own for ties."""

    def __init__(
        self,
        case: Case,
        precision: str,
        reference: Reference,
        bounding: Operator | None,
        survey: Survey,
        orders: Mapping[int, torch.Tensor] | None = None,
        format: str | None = None,
    ) -> None:
        super().__init__(case, precision)
        self._reference, self._bounding, self._orders = reference, bounding, orders or {}
        self._survey = survey
        self._has_blanks = self._heeds_ranges = self._spoils_products = False
        trace = case.op.trace(case.op.variant(case.arguments))
        self._formats = formats = formats_of(trace, case.dtype or dtype_named("float32"), case.convention)
        self._inputs = [str(owners(trace)[k]) for k in formats.kept] if self.is_gradient else []
        self._fitted: dict[str, Array] = {}
        floats = [name for name, dtype in reference.dtypes.items() if dtype.is_floating_point]
        is_literal = (
            is_half(formats.coarsest)
            and all(case.arguments[name].dtype.name == name_of_dtype(reference.dtypes[name]) for name in floats)
            and str(case.dtype) == name_of_dtype(reference.dtype)
        )
        self._half = getattr(torch, str(formats.coarsest)) if is_literal else None
        try:
            reference.dry_run(case.arguments)
            self._values, self._found = self._run(case, None)
        except Exception as error:
            shapes = ", ".join(f"{name} {array.shape}" for name, array in case.tensors())
            raise Refused(f"{case.op.name} does not take {shapes}: {str(error).strip():.200}") from error
        if len(self._values) != len(formats.results):
            raise Refused(f"{case.op.name} gives {len(self._values)} results here, not {len(formats.results)}")
        self.case = replace(case, arguments={**case.arguments, **self._fitted}) if self._fitted else case
        self.format = format or formats.coarsest
        slots = [Slot(value.shape, dtype) for value, dtype in zip(self._values, formats.results, strict=True)]
        self.slots = tuple(slots) if trace.is_tuple and (len(slots) != 1 or len(trace.results) == 1) else slots[0]

    def _run(self, case: Case, simulation: Simulation | None, blank: int = 0) -> tuple[list[Array], Findings]:
        if simulation and self._survey.scans_matrices and simulation.format != self._formats.coarsest:
            case = with_operands_rounded(case, self._survey.time_axes, simulation)
        reference, tensors = self._reference, self._reference.tensors(case.arguments)
        dtype = str(case.dtype) if case.dtype and self._formats.coarsest else None
        weights = reference.weights(dtype, rounds=simulation is not None and simulation.is_odd)
        mode = Watching(weights, reference.dtype, simulation, self._orders, self._half)
        mode.blank, mode.heeds_ranges, mode.spoils_products = blank, self._heeds_ranges, self._spoils_products
        mode.keeps_ties = simulation is not None and self._found.jumps
        if times := [tensors[name].shape[axis] for name, axis in self._survey.time_axes.items()]:
            mode.scan = Scan(times[0])
        if simulation is None and not case.is_ordinary and case.holds(lambda x: ~(np.abs(x, dtype=np.float64) < _HUGE)):
            mode.follow([x for x in tensors.values() if isinstance(x, torch.Tensor)])
        # Step by step, attention shows where a kernel may round inside it, but takes the memory of all its scores.
        is_stepwise = simulation is not None and (simulation.number or isinstance(simulation, Narrowing))
        with sdpa_kernel(SDPBackend.MATH) if is_stepwise else nullcontext():
            if not self.is_gradient:
                values = reference.values(tensors, mode)
                self._has_blanks |= mode.has_blanks
                if simulation and mode.scan:
                    values = [regrouped(simulation, x) for x in values]
                return values, mode.found
            found = reference.gradients(tensors, self._inputs, lambda k, shape: self._cotangent(case, k, shape), mode)
        each = zip(self._inputs, found, strict=True)
        values = [np.zeros(tensors[name].shape) if array is None else array for name, array in each]
        for k, name in enumerate(self._inputs):
            if simulation and mode.scan and self._survey.description.ranges.get(name) == DECAY:
                products = [x * case.arguments[key] for key, x in zip(self._inputs, values, strict=True)]
                values[k] = mode.scan.decay_gradient(simulation, values[k], products)
        return values, mode.found

    def _cotangent(self, case: Case, k: int, shape: Any) -> Array:
        """At sizes that were not traced, a result may have another shape than the formula gives it."""
        name = cotangent_names(case.op)[k]
        dy: Array = case.arguments[name]
        if dy.shape != shape:
            if case.is_ordinary:  # the errors of a few values that repeat would add up
                dy = np.asarray(np.random.default_rng(k).standard_normal(shape)).astype(dy.dtype)
            dy = self._fitted[name] = np.resize(dy if dy.size else np.ones(1, dy.dtype), shape)
        return dy

    def run(self, case: Case, simulation: Simulation | None) -> list[Array]:
        try:
            return self._run(case, simulation)[0]
        except (
            RuntimeError,
            LookupError,
            AssertionError,
            ValueError,
            ArithmeticError,
        ):  # an error has taken a probability past 1, say
            return [value.copy() for value in self._values]

    @property
    def values(self) -> list[Array]:
        return self._values

    @cached_property
    def units(self) -> Units[float]:
        return units(
            max(self.format or "float32", self._found.coarsest or "float64", key=unit_roundoff), self.precision
        )

    @property
    def is_costly(self) -> bool:
        is_long_loop = self._found.steps > _LONG_LOOP + 4 * self._reference.functions.total()
        return self.is_large or is_long_loop

    @property
    def is_exact(self) -> bool:
        return not (self._found.rounds or self._formats.is_mixed or self.has_free_choices or self._unwritten)

    @property
    def may_jump(self) -> bool:
        return self._found.jumps or self.has_free_choices or (self._found.rounds and any(self.are_discrete))

    @property
    def has_free_choices(self) -> bool:
        return self.is_gradient or bool(self._hidden_ties) or self._found.has_open_order

    @cached_property
    def may_spread_nan(self) -> bool:
        found = self._found
        is_masking = found.spreads_nan and (found.masks_infinity or self.case.holds(lambda x: ~(x < np.inf)))
        # A scale that is applied after a sum of no terms meets its 0.
        is_free = is_masking or self.is_gradient or self.precision == "fast" or self.case.is_empty
        return (is_free and self.case.holds(self._may_leak)) or self._explodes

    @property
    def _explodes(self) -> bool:
        """Whether a recurrence overflows on finite values. A scan by chunks then spoils earlier steps too.

        The least float and -inf are no sign of that: they stand for states that cannot be reached.
        """
        if not self._survey.time_axes or self.case.holds(lambda x: ~np.isfinite(x)):
            return False
        floats = [x[~np.isneginf(x) & ~np.isclose(x, _LEAST_FLOAT32)] for x in self._values if is_float(x.dtype)]
        return any((np.abs(x) >= self.units.sum_limit).any() for x in floats)

    def _may_leak(self, x: Array) -> Array:
        """Which of its elements are not finite, and are no garbage past the lengths of the sequences."""
        is_ragged = any(each.kind in (*RAGGED, "lengths") for each in self._survey.description.structures.values())
        is_garbage = is_ragged and not self.is_gradient and not any(np.isnan(y).any() for y in self._values)
        return np.asarray(np.isinf(x) if is_garbage else ~np.isfinite(x))

    def may_be_nan(self, k: int) -> Array | None:
        return self._reached[k] if self._found.has_infinite_product or self._survey.time_axes else None

    @cached_property
    def _reached(self) -> list[Array]:
        """By an infinite product. A scan by chunks masks by position, so any step may also reach those before it."""
        spoiling = copy.copy(self)
        spoiling._spoils_products = True
        found = spoiling._nan_from(whole_sequences)
        # A chunk subtracts running sums of decays, unless the example shows that infinite ones are meant.
        if (self._found.has_infinite_gate and not self._survey.has_infinite_steps) or not self._survey.time_axes:
            return found
        later, by_products = self._nan_from(later_steps), spoiling._nan_from(lambda marks, *_: marks & False)
        return [(a & ~b) | c for a, b, c in zip(found, later, by_products, strict=True)]

    def _nan_from(self, steps: Callable[[Array, int, Array], Array]) -> list[Array]:
        """The results that these steps reach. They are chosen by those that are not finite, and by the sequences."""

        def marked(name: str, x: Array) -> Array:
            axis = self._survey.time_axes.get(name)
            if axis is None:  # an infinite decay of all steps leaves NaN in the differences of its running sums
                is_decay = self._survey.description.ranges.get(name) == DECAY
                return np.where(np.isinf(x), np.nan, x) if is_decay else x
            return np.where(steps(self._may_leak(x), axis, self._lengths(x.shape[axis])), np.nan, x)

        return [np.isnan(x) for x in self.run(self.case.with_tensors(marked), None)]

    def _lengths(self, total: int) -> Array:
        """Of the sequences that are packed on an axis of this size."""
        structures = self._survey.description.structures.items()
        found = (
            lengths_in(self.case.arguments[name], each.kind, total) for name, each in structures if each.kind in RAGGED
        )
        return next((each for each in found if each.sum() == total), np.array([total]))

    @cached_property
    def _unwritten(self) -> list[Array]:
        """For each result, the elements that the reference leaves as `torch.empty` gave them, if there are any."""
        pairs = zip(self._run(self.case, None, blank=1)[0], self._values, strict=True) if self._has_blanks else ()
        found = [(a != b) & (b == b) for a, b in pairs]
        return found if any(each.any() for each in found) else []

    @cached_property
    def formula(self) -> Expectation | None:
        if self._bounding is None or self.precision == "fast" or self._orders:
            return None
        try:
            found = Expectation(replace(self.case, op=self._bounding), self.precision)
        except SpecError:  # it was traced for other sizes
            return None
        return found if found.slots == self.slots else None

    @cached_property
    def _shown_ties(self) -> dict[int, int]:
        """For each sort that met a tie and whose indices are a result, which result that is."""
        found = {}
        for number, tie in self._found.ties.items():
            for k, value in enumerate(self._values):
                if value.dtype.kind in "iu" and np.array_equal(value.ravel(), tie.indices.numpy().ravel()):
                    found[number] = k
        return found

    @cached_property
    def _hidden_ties(self) -> list[int]:
        """For each of the others, how many elements are equal. Only if the results depend on their order."""
        hidden = [tie.most for number, tie in self._found.ties.items() if number not in self._shown_ties]
        return hidden if self._reference.uses_orders else []

    @cached_property
    def finer(self) -> tuple[Oracle, list[bool]] | None:
        if self.is_gradient or self.precision not in ("standard", "fused", "fast") or not self.case.is_ordinary:
            return None
        halves = [is_half(slot.dtype) for slot in slots_in(self.slots)]
        if not is_half(self.format) or all(halves):
            return None
        from_halves = self._found.from_halves if self._half else self._would_come_from_halves()
        if not from_halves or all(coarse := [*map(operator.or_, halves, from_halves, strict=True)]):
            return None
        made = TorchOracle(self.case, self.precision, self._reference, None, self._survey, self._orders, "float32")
        made.before_run = self.before_run
        return made, coarse

    def _would_come_from_halves(self) -> Sequence[bool] | None:
        """If the reference were given the dtypes of the case, which are not its example's."""
        reference, half = self._reference, getattr(torch, str(self.format))
        if reference.state.tensors:  # they would have to change their dtypes too
            return None
        dtypes = {name: getattr(torch, x.dtype.name) for name, x in self.case.tensors() if x.dtype.kind not in "iu"}
        mode = Watching({}, half, None, {}, half)
        try:
            reference.values(reference.tensors(self.case.arguments, dtypes), mode)
        except RuntimeError, TypeError, ValueError, AssertionError:  # it is written for one dtype
            return None
        return mode.found.from_halves

    def following(self, arrays: Sequence[Array]) -> Oracle:
        found = self
        if self._shown_ties:
            orders = {number: torch.asarray(arrays[k].astype(np.int64)) for number, k in self._shown_ties.items()}
            found = TorchOracle(self.case, self.precision, self._reference, None, self._survey, orders)
        # A kernel may hold a value in float16 that the reference widens, but only if its overflow shows in a result.
        if self._half is torch.float16 and not self.case.is_ordinary and all(np.isfinite(x).all() for x in arrays):
            return found._heeding_ranges
        return found

    @cached_property
    def _heeding_ranges(self) -> TorchOracle:
        made = copy.copy(self)
        made._heeds_ranges, made._deviations = True, {}
        return made

    def open_elements(self, k: int) -> Array | None:
        if max(self._hidden_ties, default=0) <= _MOST_EQUAL:
            return self._unwritten[k] if self._unwritten else None
        return np.ones(self._values[k].shape, bool) if self.deviations(0, 1 + 2**-20)[k].any() else None
