"""A run of a reference that notes what it meets on the way, and rounds as a simulated kernel does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import torch

from opsem.differential.dtypes import is_half
from opsem.frontends.torch.rounding import STEPS, Family, by_name, family_of, name_of, simulated
from opsem.frontends.torch.widening import Widening, name_of_dtype, tensors_in
from opsem.reference.bounds.simulation import Simulation
from opsem.reference.bounds.units import unit_roundoff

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
    computes_in_half: bool = False
    """A product of matrices counts if a kernel would have to round an operand for the tensor cores."""
    has_tied_peak: bool = False
    """Whether an argmax has met computed values that are equal, as they may be only by float64's own rounding."""
    spreads_nan: bool = False
    """Whether a NaN has met an operation in which right kernels let it reach other elements."""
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
        self._follows_data = self._has_infinite_product = False

    def follow(self, arguments: Sequence[torch.Tensor]) -> None:
        """Note which tensors depend on these, as some are not finite."""
        self._follows_data = True
        for x in arguments:
            _sources(self._widened(x)).add(_Source.DATA)

    def turn_back(self) -> None:
        self.simulation = self.simulation and replace(self.simulation, is_backward=True)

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
            result = simulated(own, function, args, kwargs)
        if self._is_literal or self._follows_data:
            _pass_on(name, args, result)
        if is_narrower:
            self.found.coarsest = max(self.found.coarsest or "float32", name_of_dtype(dtype), key=unit_roundoff)
        return self._ordered(function, args, kwargs, result) if name in ("sort", "topk") else result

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
        if self._half and gives_floats and not found.computes_in_half:
            found.computes_in_half = _may_compute_in_half(function, args, dtype, self._half)
        is_step = name_of(function) in STEPS or kwargs.get("rounding_mode") is not None
        is_cast = family is Family.CAST and self.rounds_to(dtype)
        has_floats = any(x.is_floating_point() for x in tensors_in(args))
        is_discrete = not all(x.is_floating_point() for x in made) or not made
        if is_discrete and "max_pool" in name_of(function):  # it gives the places of its maxima even if nobody asks
            _sources(made[1]).add(_Source.PLACES)
        elif has_floats:
            found.jumps |= is_step or is_cast or is_discrete
        found.jumps |= any(_Source.PLACES in _sources(x) for x in tensors_in(args) if x.dtype is torch.int64)
        if found.rounds and has_floats and _is_argmax(function):
            found.has_tied_peak |= _has_tied_peak(function, args, kwargs)
        if self._follows_data:
            found.spreads_nan |= _spreads_nan(name_of(function), tensors_in(args), result)
            # Attention that is taken apart gives 0 for a row of scores that are all -inf, though no mask made them so.
            self._has_infinite_product |= family is Family.PRODUCT and not made[0].isfinite().all()
            found.spreads_nan |= self._has_infinite_product and name_of(function) == "_safe_softmax"

    def _ordered(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
        """Equal elements may come in any order, unless the sort is stable."""
        given = by_name(function, args, kwargs)
        (values, indices), x, axis = result, args[0], given["dim"]
        number, self._sorts = self._sorts, self._sorts + 1
        if given.get("stable") or not x.ndim or not values.numel():
            return result
        if number in self.orders:
            return values, _followed(x, values, indices, axis, self.orders[number].reshape(indices.shape))
        descending = bool(given.get("descending", given.get("largest")))
        if self.simulation is None and (most := _most_equal(x, values, axis)) > 1:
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
    PLACES = auto()


def _sources(x: torch.Tensor) -> set[_Source]:
    """They are kept on its storage, which its views share."""
    found: set[_Source] = vars(x.untyped_storage()).setdefault("sources", set())
    return found


def _pass_on(name: str, args: Sequence[Any], result: Any) -> None:
    takes_only_a_shape = name.endswith("_like") or name.startswith("new_")
    if not takes_only_a_shape:
        for x in tensors_in([result]):
            _sources(x).update(*map(_sources, tensors_in(args)))


def _only_writes(function: Any, args: Sequence[Any]) -> bool:
    return name_of(function) == "index_put" and not (*args, False)[3]  # it does not accumulate


def _spreads_nan(name: str, given: Sequence[torch.Tensor], result: Any) -> bool:
    """Kernels may mask by position, and pad, by adding or multiplying."""
    if "attention" in name or name == "convolution":
        floats = [x for x in given if x.is_floating_point()]
        return not all(x.isfinite().all() for x in floats[:3])
    if name not in ("where", "masked_fill"):
        return False
    mask = given[0] if name == "where" else given[1]
    return _Source.DATA not in _sources(mask) and result.is_floating_point() and bool((result <= _MASKED_OUT).any())


def _may_compute_in_half(function: Any, args: Sequence[Any], dtype: torch.dtype, half: torch.dtype) -> bool:
    family = family_of(function)
    if family in (Family.EXACT, Family.CAST):
        return False
    if family is Family.PRODUCT and not is_half(dtype):
        return not all(torch.equal(x.to(half).double(), x) for x in tensors_in(args))
    return is_half(dtype) or "attention" in name_of(function)


def _is_argmax(function: Any) -> bool:
    return name_of(function) in ("argmax", "argmin") or str(function) in ("aten.max.dim", "aten.min.dim")


def _has_tied_peak(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    x, axis = args[0] if "max" in name_of(function) else -args[0], by_name(function, args, kwargs)["dim"]
    return bool(((x == x.amax(axis, keepdim=True)).sum(axis) > 1).any())


def _comparable(x: torch.Tensor) -> torch.Tensor:
    """With each NaN as one number that no other is, as a sort takes them for equal."""
    return x.nan_to_num(torch.finfo(x.dtype).max, torch.inf, -torch.inf) if x.is_floating_point() else x.long()


def _most_equal(x: torch.Tensor, chosen: torch.Tensor, axis: int) -> int:
    """How many elements of its line the commonest of the chosen ones is equal to."""
    lines, wanted = (_comparable(each).movedim(axis, -1).contiguous() for each in (x, chosen))
    lines = lines.sort().values
    return int((torch.searchsorted(lines, wanted, right=True) - torch.searchsorted(lines, wanted)).max())


def _followed(
    x: torch.Tensor, values: torch.Tensor, own: torch.Tensor, axis: int, theirs: torch.Tensor
) -> torch.Tensor:
    """Theirs in each line where they are distinct and give the right values."""
    inside = theirs.clamp(0, x.shape[axis] - 1)
    is_right = (inside == theirs) & (_comparable(x.gather(axis, inside)) == _comparable(values))
    repeats = (inside.sort(axis).values.diff(dim=axis) == 0).any(axis, keepdim=True)
    return torch.where(is_right.all(axis, keepdim=True) & ~repeats, inside, own)
