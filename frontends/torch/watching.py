"""A run of a reference that notes what it meets on the way, and rounds as a simulated kernel does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import torch

from opsem.differential.dtypes import is_half
from opsem.frontends.torch.exactness import TO_WHOLE, is_exact
from opsem.frontends.torch.orders import (
    SORTS,
    followed,
    has_near_tie,
    is_ranking,
    most_equal,
    unranked,
)
from opsem.frontends.torch.rounding import STEPS, Family, by_name, family_of, name_of, simulated
from opsem.frontends.torch.scans import Scan
from opsem.frontends.torch.widening import VIEWS, Widening, name_of_dtype, tensors_in
from opsem.reference.bounds.simulation import Simulation
from opsem.reference.bounds.units import unit_roundoff

_MASKS = ("where", "masked_fill")
_MASKED_OUT = -1e4
"""A score that is set this low is meant to get no weight."""


@dataclass
class Tie:
    """A sort or a topk that has met equal elements."""

    indices: torch.Tensor
    most: int
    """How many are equal, at most."""


@dataclass
class Findings:
    steps: int = 0
    rounds: bool = False
    jumps: bool = False
    from_halves: Sequence[bool] = ()
    """For each result, whether it depends on what is computed in half precision.

    A product of matrices counts if a kernel would have to round an operand for the tensor cores.
    """
    has_open_order: bool = False
    """Whether a ranking has met computed values that are equal in the kernel's format."""
    spreads_nan: bool = False
    """Whether a NaN has met an operation in which right kernels let it reach other elements."""
    masks_infinity: bool = False
    """Whether -inf may have become NaN, or have met such an operation otherwise than as a masked score."""
    has_infinite_gate: bool = False
    """Whether a function of one argument has met an infinity, as a decay that resets its state does."""
    has_infinite_product: bool = False
    """A kernel may regroup it, and so meet ∞ - ∞ or 0·∞."""
    coarsest: str | None = None
    """The coarsest of the narrower floats that the reference computes in."""
    ties: dict[int, Tie] = field(default_factory=dict)
    """By the number of the sort."""


class Watching(Widening):  # type: ignore[no-untyped-call]
    """`orders` has, by the number of a sort, indices to use wherever they are a valid answer.

    `half` is the case's dtype of 16 bits, if the reference sees the dtypes of the case. What it computes in float32
    from no half then has to be that accurate, as the angles of a rotary embedding do.
    """

    def __init__(
        self,
        weights: Mapping[int, torch.Tensor],
        example: torch.dtype,
        simulation: Simulation | None,
        orders: Mapping[int, torch.Tensor],
        half: torch.dtype | None,
    ) -> None:
        super().__init__(weights, example)
        self.simulation, self.orders, self.found = simulation, orders, Findings()
        self._sorts, self._half, self._is_literal = 0, half, half is not None
        self.heeds_ranges = False
        """Whether what the reference computes in float32 must not overflow as a half would."""
        self.keeps_ties = False
        """Whether operations that cannot round are left exact. That only matters before a jump."""
        self.spoils_products = False
        """Whether an infinite product becomes NaN, to show what depends on it."""
        self.scan: Scan | None = None
        """For a reference with a loop over time."""
        self._follows_data = False

    def follow(self, arguments: Sequence[torch.Tensor]) -> None:
        """Note which tensors depend on these, as some are huge or not finite."""
        self._follows_data = True
        for x in arguments:
            _sources(self._widened(x)).add(_Source.DATA)

    def turn_back(self) -> None:
        self.simulation = self.simulation and replace(self.simulation, is_backward=True)

    def returned(self, results: Sequence[torch.Tensor]) -> None:
        self.found.from_halves = [_Source.HALF_ARITHMETIC in _sources(self._widened(y)) for y in results]

    def _widened(self, value: Any) -> Any:
        wide = super()._widened(value)
        if self._is_literal and isinstance(value, torch.Tensor) and is_half(value.dtype):
            _sources(wide).add(_Source.HALF)
        return wide

    def _rounding(self, simulation: Simulation, args: Sequence[Any], dtype: torch.dtype) -> Simulation:
        """In the format that a kernel may use for this operation."""
        if self.rounds_to(dtype) or (self._is_literal and is_half(dtype)):
            format = max(simulation.format, name_of_dtype(dtype), key=unit_roundoff)
        elif self._is_literal and not any(_Source.HALF in _sources(x) for x in tensors_in(args)):
            format = min(simulation.format, "float32", key=unit_roundoff)
        elif self._is_literal and self.heeds_ranges:
            return replace(simulation, has_room=True)
        else:
            format = simulation.format
        return simulation if format == simulation.format else simulation.in_format(format)

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
        if function in VIEWS:
            self.found.steps += 1
            return function(*args, **kwargs)
        family, name, simulation = family_of(function), name_of(function), self.simulation
        is_narrower = family is not Family.EXACT and family is not Family.CAST and self.rounds_to(dtype)
        if simulation is None:
            result = function(*args, **kwargs)
            self._note(function, args, kwargs, result, dtype)
        elif _only_writes(function, args):
            result = function(*args, **kwargs)
        elif torch.Tag.pointwise in function.tags and name in _COMPARISONS:
            result = function(*[float(simulation.constant(x)) if type(x) is float else x for x in args], **kwargs)
        else:
            rounds_itself = self.rounds_to(dtype) and not is_narrower
            own = simulation if rounds_itself else self._rounding(simulation, args, dtype)
            result = self._simulated(own, function, args, kwargs)
            if self.scan:
                result = self.scan.result(own, function, args, result)
        if self._is_literal or self._follows_data:
            _pass_on(name, args, result)
        if is_narrower:
            self.found.coarsest = max(self.found.coarsest or "float32", name_of_dtype(dtype), key=unit_roundoff)
        return self._ordered(function, args, kwargs, result) if name in SORTS else result

    def _simulated(self, simulation: Simulation, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self.scan:
            args = self.scan.arguments(simulation, function, args)
        if not self.keeps_ties:
            return simulated(simulation, function, args, kwargs)
        if is_ranking(function) and simulation.gain > 1 and args[0].is_floating_point():
            args = [unranked(simulation, args[0]), *args[1:]]
        is_kept = family_of(function) is Family.EXACT or is_exact(simulation, function, args, kwargs, _is_exponent)
        result = function(*args, **kwargs) if is_kept else simulated(simulation, function, args, kwargs)
        if name_of(function) in TO_WHOLE or (is_kept and _is_exponent(args[0] if args else None)):
            for x in tensors_in([result]):
                _sources(x).add(_Source.WHOLE)
        return result

    def _note(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any, dtype: torch.dtype
    ) -> None:
        found, family, made = self.found, family_of(function), tensors_in([result])
        found.steps += 1
        is_move = (family is Family.CAST and not self.is_converting) or _only_writes(function, args)
        gives_floats = (
            any(x.is_floating_point() or x.is_complex() for x in made or tensors_in(args[:1])) and not is_move
        )
        found.rounds |= gives_floats and family is not Family.EXACT
        if self._half and gives_floats and _may_compute_in_half(function, args, dtype, self._half):
            for x in made or tensors_in(args[:1]):
                _sources(x).add(_Source.HALF_ARITHMETIC)
        is_step = name_of(function) in STEPS or kwargs.get("rounding_mode") is not None
        is_cast = family is Family.CAST and self.rounds_to(dtype)
        has_floats = any(x.is_floating_point() for x in tensors_in(args))
        is_discrete = not all(x.is_floating_point() for x in made) or not made
        if is_discrete and "max_pool" in name_of(function):  # it gives the places of its maxima even if nobody asks
            _sources(made[1]).add(_Source.PLACES)
        elif has_floats:
            found.jumps |= is_step or is_cast or is_discrete
        found.jumps |= any(_Source.PLACES in _sources(x) for x in tensors_in(args) if x.dtype is torch.int64)
        if found.rounds and has_floats and is_ranking(function):
            found.has_open_order |= has_near_tie(function, args, kwargs, result, self._half or torch.float32)
        if self._follows_data:
            self._note_extremes(function, tensors_in(args), result, dtype)

    def _note_extremes(self, function: Any, given: Sequence[torch.Tensor], result: Any, dtype: torch.dtype) -> None:
        found, family, name = self.found, family_of(function), name_of(function)
        data = [x for x in given if x.is_floating_point() and _Source.DATA in _sources(x)]
        if _spreads_nan(name, given, result):
            found.spreads_nan = True
            found.masks_infinity |= name not in _MASKS or not all((x < torch.inf).all() for x in data)
        if family is Family.PRODUCT or (name == "mul" and len(data) > 1):
            found.masks_infinity |= any(x.isneginf().any() for x in given[-2:])
        if family in (Family.FUNCTION, Family.ACTIVATION) and len(data) == 1:
            found.has_infinite_gate |= any(x.isinf().any() for x in (data[0], *tensors_in([result])))
        infinite = _infinite_products(function, given, result, dtype)
        if infinite is not None and infinite.any():
            found.has_infinite_product = True
            if self.spoils_products:
                result.masked_fill_(infinite, torch.nan)

    def _ordered(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
        """Equal elements may come in any order, unless the sort is stable."""
        given = by_name(function, args, kwargs)
        (values, indices), x, axis = result, args[0], given["dim"]
        number, self._sorts = self._sorts, self._sorts + 1
        if given.get("stable") or not x.ndim or not values.numel():
            return result
        if number in self.orders:
            return values, followed(x, values, indices, axis, self.orders[number].reshape(indices.shape))
        descending = bool(given.get("descending", given.get("largest")))
        if self.simulation is None and (most := most_equal(x, values, axis)) > 1:
            self.found.ties[number] = Tie(indices, most)
        if self.simulation is None or self.simulation.gain == 1:
            return result
        random = torch.Generator().manual_seed(1000 * self.simulation.number + number)
        shuffled = torch.rand(x.shape, generator=random).argsort(axis)
        order = x.gather(axis, shuffled).argsort(dim=axis, descending=descending, stable=True)
        return values, shuffled.gather(axis, order).narrow(axis, 0, indices.shape[axis])


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "logical_and", "logical_or", "logical_not")


class _Source(Enum):
    """What a tensor may have been computed from."""

    DATA = auto()
    HALF = auto()
    HALF_ARITHMETIC = auto()
    PLACES = auto()
    WHOLE = auto()


def _sources(x: torch.Tensor) -> set[_Source]:
    """They are kept on its storage, which its views share."""
    found: set[_Source] = vars(x.untyped_storage()).setdefault("sources", set())
    return found


def _is_exponent(x: Any) -> bool:
    """Whether it has whole numbers by construction, and not by the chance of a case's values."""
    if not isinstance(x, torch.Tensor):
        return False
    return not x.is_floating_point() or (_Source.WHOLE in _sources(x) and bool((x == x.round()).all()))


def _pass_on(name: str, args: Sequence[Any], result: Any) -> None:
    takes_only_a_shape = name.endswith("_like") or name.startswith("new_")
    if not takes_only_a_shape:
        for x in tensors_in([result]):
            _sources(x).update(*map(_sources, tensors_in(args)))


def _only_writes(function: Any, args: Sequence[Any]) -> bool:
    return name_of(function) == "index_put" and not (*args, False)[3]  # it does not accumulate


def _infinite_products(function: Any, given: Sequence[torch.Tensor], result: Any, dtype: torch.dtype) -> Any:
    """For a product of data with data, the elements that are infinite in the dtype that it is accumulated in."""
    name, is_summed = name_of(function), family_of(function) is Family.PRODUCT
    factors = [x for x in given[-2:] if x.is_floating_point() and _Source.DATA in _sources(x)]
    if not (is_summed or name in ("mul", "pow")) or len(factors) < (1 if name == "pow" else 2):
        return None
    if not isinstance(result, torch.Tensor) or name.startswith(("add", "badd")):
        return None  # what is added may be a mask
    is_beyond = result.abs() > torch.finfo(torch.float64 if dtype is torch.float64 else torch.float32).max
    return is_beyond if is_summed else is_beyond & result.isfinite()  # a masked logit that is scaled stays masked


def _spreads_nan(name: str, given: Sequence[torch.Tensor], result: Any) -> bool:
    """Kernels may mask by position, and pad, by adding or multiplying."""
    if "attention" in name or name == "convolution":
        floats = [x for x in given if x.is_floating_point()]
        return not all(x.isfinite().all() for x in floats[:3])
    if name not in _MASKS:
        return False
    mask = given[0] if name == "where" else given[1]
    return _Source.DATA not in _sources(mask) and result.is_floating_point() and bool((result <= _MASKED_OUT).any())


def _may_compute_in_half(function: Any, args: Sequence[Any], dtype: torch.dtype, half: torch.dtype) -> bool:
    family = family_of(function)
    if family in (Family.EXACT, Family.CAST):
        return False
    if any(_Source.HALF_ARITHMETIC in _sources(x) for x in tensors_in(args)):
        return True
    if family is Family.PRODUCT and not is_half(dtype):
        return not all(torch.equal(x.to(half).double(), x) for x in tensors_in(args))
    return is_half(dtype) or "attention" in name_of(function)
