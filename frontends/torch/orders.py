"""Where right kernels differ on an order: in ties, and between values that are nearly equal."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opsem.frontends.torch.rounding import by_name, name_of
from opsem.reference.bounds.simulation import Simulation

SORTS = ("sort", "topk")


def is_ranking(function: Any) -> bool:
    return name_of(function) in (*SORTS, "argmax", "argmin") or str(function) in ("aten.max.dim", "aten.min.dim")


def unranked(simulation: Simulation, x: torch.Tensor) -> torch.Tensor:
    """Computed values that are closer than a rounding may come in any order, but their simulated errors are alike."""
    if simulation.holds(x.numpy()):
        return x
    return x * torch.asarray(simulation.apart(x.numpy(), simulation.units.operation))


def has_near_tie(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any, dtype: torch.dtype
) -> bool:
    """Whether a ranking has chosen a value that equals another of its line in this dtype."""
    x, axis, name = args[0], by_name(function, args, kwargs)["dim"], name_of(function)
    if axis is None or not x.ndim:
        x, axis = x.flatten(), 0
    chosen = result[0] if name in SORTS else (x.amax if "max" in name else x.amin)(axis, keepdim=True)
    if not (chosen.ndim and chosen.numel()):
        return False
    return most_equal(x.to(dtype).double(), chosen.to(dtype).double(), axis) > 1


def _comparable(x: torch.Tensor) -> torch.Tensor:
    """With each NaN as one number that no other is, as a sort takes them for equal."""
    return x.nan_to_num(torch.finfo(x.dtype).max, torch.inf, -torch.inf) if x.is_floating_point() else x.long()


def most_equal(x: torch.Tensor, chosen: torch.Tensor, axis: int) -> int:
    """How many elements of its line the commonest of the chosen ones is equal to."""
    lines, wanted = (_comparable(each).movedim(axis, -1).contiguous() for each in (x, chosen))
    lines = lines.sort().values
    return int((torch.searchsorted(lines, wanted, right=True) - torch.searchsorted(lines, wanted)).max())


def followed(x: torch.Tensor, values: torch.Tensor, own: torch.Tensor, axis: int, theirs: torch.Tensor) -> torch.Tensor:
    """Theirs in each line where they are distinct and give the right values."""
    inside = theirs.clamp(0, x.shape[axis] - 1)
    is_right = (inside == theirs) & (_comparable(x.gather(axis, inside)) == _comparable(values))
    repeats = (inside.sort(axis).values.diff(dim=axis) == 0).any(axis, keepdim=True)
    return torch.where(is_right.all(axis, keepdim=True) & ~repeats, inside, own)
