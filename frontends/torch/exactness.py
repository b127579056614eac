"""Operations in which no right kernel rounds. After them a tie is still a tie, and the rule that settles it counts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opsem.frontends.torch.rounding import Family, family_of, name_of
from opsem.reference.bounds.simulation import Simulation

TO_WHOLE = ("floor", "ceil", "round", "trunc")


def is_exact(
    simulation: Simulation,
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    is_exponent: Callable[[Any], bool],
) -> bool:
    """A cast, a scaling by powers of two, or a step towards such powers, if the kernel's format holds the result."""
    name = name_of(function)
    if family_of(function) is Family.CAST:
        source = args[name == "copy"]
        return isinstance(source, torch.Tensor) and simulation.holds(source.real.numpy())
    if name == "mul":
        is_simple = any(map(_is_power_of_two, args))
    elif name in ("div", "reciprocal"):
        is_simple = _is_power_of_two(args[-1])
    elif name in ("add", "sub", "rsub", "exp2"):  # a kernel may scale other addends before it adds them
        is_simple = is_exponent(args[0]) and not any(isinstance(x, torch.Tensor) for x in args[1:])
    else:
        is_simple = name == "pow" and _is_power_of_two(args[0]) and is_exponent(args[1])
    if not is_simple or "out" in kwargs:
        return False
    first = args[0].clone() if function._schema.is_mutable else args[0]
    result = function(first, *args[1:], **kwargs)
    return result.is_floating_point() and simulation.holds(result.numpy())


def _is_power_of_two(x: Any) -> bool:
    x = torch.as_tensor(x, dtype=None if isinstance(x, torch.Tensor) else torch.float64)
    return not x.is_complex() and bool((torch.frexp(x.double()).mantissa.abs() == 0.5).all())
