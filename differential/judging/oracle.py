"""What is known of the right results of one case: their values, and how far rounding moves them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from opsem.differential.cases import Case, Verdict
from opsem.differential.dtypes import Array, converted, is_float, is_float8
from opsem.differential.running.harness import Request, slots_in
from opsem.reference.bounds.simulation import NUDGE, Leaning, Narrowing, Simulation, Undefined, typical
from opsem.reference.bounds.units import Units, units
from opsem.spec import Gradient

_LARGE = 1 << 19
"""The elements of a tensor from which on a case is judged with as few runs, and as little memory, as will do."""
_MOST_KEPT = 1 << 26
"""The elements of a large result's simulated errors that are kept, which take half a gigabyte."""
_BIAS_STEPS, _BIAS_FUNCTIONS = 2, 32
"""The bias that no simulation has to explain, in units of an operation and of a function.

A kernel may round two constants that the formula does not have, and a polynomial errs to one side over a range.
"""
TAME = 4.0
"""No usual formula overflows on values within this, so a NaN in its result comes from one in its arguments."""
_HAIR = 2.0**-40
"""Far below any rounding but float64's, and enough to settle a tie."""


class Oracle(ABC):
    """Each part is computed when a result first needs it. The layouts of one case share it."""

    slots: Any
    """A Slot, or a tuple or list of them, as the results are."""
    format: str | None
    """The coarsest float that the kernel may compute in."""

    def __init__(self, case: Case, precision: str) -> None:
        self.case, self.precision = case, precision
        self.is_gradient = isinstance(case.op, Gradient)
        self.last_judged: tuple[list[bytes], Verdict] | None = None
        """A kernel mostly gives the same bytes in every layout."""
        self.before_run: Callable[[], None] = lambda: None
        """It may raise an error, to end the judging of a costly case early."""
        self._deviations: dict[tuple[int, float], list[Array]] = {}

    @property
    @abstractmethod
    def values(self) -> list[Array]:
        """Each tensor of the result, before its last rounding."""

    @abstractmethod
    def run(self, case: Case, simulation: Simulation | None) -> list[Array]:
        """The same for these values of the arguments, which have our shapes."""

    @property
    @abstractmethod
    def is_exact(self) -> bool:
        """Whether no rounding is left open."""

    @property
    @abstractmethod
    def may_jump(self) -> bool:
        """Whether a small error can have a large effect, as before a comparison or a rounding to an integer."""

    @property
    @abstractmethod
    def may_spread_nan(self) -> bool:
        """Whether a right kernel may give NaN in any element."""

    def may_be_nan(self, k: int) -> Array | None:
        """The elements of result `k` in which a right kernel may give NaN, though it may not in all."""
        return None

    @property
    def has_free_choices(self) -> bool:
        """Whether an element that jumps may be anything: a gradient at a kink, or what depends on the order of ties."""
        return self.is_gradient

    @property
    def finer(self) -> tuple[Oracle, list[bool]] | None:
        """An oracle in float32, if some result owes nothing to half precision. For each result, whether it does."""
        return None

    def following(self, arrays: Sequence[Array]) -> Oracle:
        """The oracle for the choices that a kernel's results show, such as the order of ties."""
        return self

    def open_elements(self, k: int) -> Array | None:
        """The elements of result `k` that may be anything."""
        return None

    def check_defined(self) -> None:  # noqa: B027
        """Raises SpecError if the definition itself reads out of bounds here."""

    def request(self, case: Case) -> Request:
        return Request(case.arguments, case.layouts, self.slots)

    @cached_property
    def size(self) -> int:
        return sum(math.prod(slot.shape) for slot in slots_in(self.slots))

    @cached_property
    def cost(self) -> float:
        """About as many elements as the largest tensor on the way has."""
        origin = self.case.origin
        cost = origin.frame.cost(origin.sizes) if origin else 0
        return max([cost / 4, self.size, *[array.size for _, array in self.case.tensors()]])

    @cached_property
    def is_large(self) -> bool:
        return self.cost > _LARGE

    @property
    def is_costly(self) -> bool:
        """Whether its runs are better spent on judging the kernel than on testing the judges."""
        return self.is_large

    @cached_property
    def rounded(self) -> list[Array]:
        return self._in_dtypes(self.values)

    def _in_dtypes(self, arrays: Sequence[Array]) -> list[Array]:
        return [converted(array, slot.dtype) for array, slot in zip(arrays, slots_in(self.slots), strict=True)]

    @cached_property
    def units(self) -> Units[float]:
        return units(self.format or "float32", self.precision)

    @cached_property
    def bias(self) -> float:
        """The relative error that all elements may share, whatever the formula."""
        step = max(self.units.operation, self.units.operand, self.units.result)
        return _BIAS_STEPS * step + _BIAS_FUNCTIONS * self.units.function

    @cached_property
    def are_discrete(self) -> list[bool]:
        """For each result, whether its steps are so wide that only the right one will do, or a near miss."""
        return [not is_float(slot.dtype) or is_float8(slot.dtype) for slot in slots_in(self.slots)]

    def _centred(self, arrays: Sequence[Array]) -> list[Array]:
        each = zip(arrays, slots_in(self.slots), self.are_discrete, strict=True)
        held = [converted(array, slot.dtype) if is_discrete else array for array, slot, is_discrete in each]
        return [np.asarray(array, np.float64, order="C") for array in held]

    @cached_property
    def centres(self) -> list[Array]:
        """What errors are measured from, in float64."""
        return self._centred(self.values)

    def _simulation(self, kind: type[Simulation], number: int, gain: float = 1.0) -> Simulation:
        case = self.case
        return kind(self.format or "float32", self.precision, number, case.is_ordinary, case.convention.on_gpu, gain)

    def _moved(self, simulation: Simulation) -> list[Array]:
        self.before_run()
        try:
            found = self._centred(self.run(self.case, simulation))
        except Undefined:
            return [np.full(centre.shape, np.nan) for centre in self.centres]
        if [array.shape for array in found] != [centre.shape for centre in self.centres]:
            return [np.full(centre.shape, np.nan) for centre in self.centres]
        if self.is_large:  # no further copy
            return [np.subtract(a, b, out=a if a.flags.writeable else None) for a, b in self._beside(found)]
        return [np.where(a == b, 0, a - b) for a, b in self._beside(found)]

    def _beside(self, arrays: Sequence[Array]) -> list[tuple[Array, Array]]:
        return [*zip(arrays, self.centres, strict=True)]

    def deviations(self, number: int, gain: float = 1.0) -> list[Array]:
        """The errors of one simulated kernel."""
        if (number, gain) in self._deviations:
            return self._deviations[number, gain]
        found = self._moved(self._simulation(Simulation, number, gain))
        if self.size <= _LARGE or self.size * (len(self._deviations) + 1) <= _MOST_KEPT:
            self._deviations[number, gain] = found
        return found

    @property
    def has_deviations(self) -> bool:
        """Whether those of the first simulated kernel are at hand."""
        return (0, 1.0) in self._deviations

    def kinks(self, number: int) -> list[Array]:
        """The elements of each result that one way to settle a gradient's ties changes."""
        each = zip(self.run(_shaken(self.case, number), None), self.centres, strict=True)
        return [np.abs(a - b) > math.sqrt(_HAIR) * (np.abs(b) + typical(b)) for a, b in each]

    @cached_property
    def leanings(self) -> list[list[Array]]:
        """The errors of two runs that lean in opposite ways."""
        return [self._moved(self._simulation(Leaning, number)) for number in (0, 1)]

    @cached_property
    def cast_errors(self) -> list[Array]:
        """What casts to a narrower float, one at every step, would add up to."""
        return [moved / NUDGE for moved in self._moved(self._simulation(Narrowing, 0))]

    def values_with(self, change: Callable[[Array], Array]) -> list[Array]:
        return self.run(self.case.with_floats(change), None)

    @cached_property
    def counted_nan(self) -> list[Array]:
        """Where the result is NaN because an argument is, at a place that really counts."""

        def with_nan_as(number: float) -> list[Array]:
            return self.values_with(lambda x: np.where(np.isnan(x), number, np.clip(x, -TAME, TAME)))

        # A place counts if its value matters: one among the others, or one that would win any maximum.
        each = zip(with_nan_as(np.nan), with_nan_as(0.75), with_nan_as(TAME + 0.5), strict=True)
        return [np.isnan(nan) & (a != b) & ~np.isnan(a) for nan, a, b in each]


def _shaken(case: Case, number: int) -> Case:
    """Each float moved by a hair. An odd number goes the opposite way to the one before it."""
    rng, hair = np.random.default_rng(number // 2), _HAIR * (-1) ** number

    def shaken(_: str, array: Array) -> Array:
        if not is_float(array.dtype):
            return array
        wide = array.astype(np.float64)
        return np.asarray(wide + (np.abs(wide) + _HAIR) * hair * rng.standard_normal(wide.shape))

    return replace(case.with_tensors(shaken), origin=None)
