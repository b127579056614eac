"""Calling a module in another dtype than its own, and without changing it."""

from collections import Counter
from collections.abc import Mapping
from itertools import product
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def weight_name(path: str) -> str:
    """As a parameter of an operator."""
    return "_".join(["layer"] * path[0].isdigit() + path.split("."))


def is_neutral(weight: torch.Tensor) -> bool:
    """A norm starts with weights of 1 and 0, at which a kernel that forgot them would pass."""
    if not weight.is_floating_point() or not weight.numel():
        return False
    first = weight[(0,) * weight.ndim].item()
    return first in (0, 1) and bool((weight == first).all())


def twins(weights: Mapping[str, torch.Tensor], kernel: Any) -> dict[str, str]:
    """The name of a kernel's parameter for each of these that it has: by name, or else by values that are unique."""
    is_module = isinstance(kernel, torch.nn.Module)
    theirs = {name: x for name, x in kernel.named_parameters() if x.requires_grad} if is_module else {}
    found = {name: name for name, x in weights.items() if name in theirs and theirs[name].shape == x.shape}
    pairs = [
        (own, other)
        for own, other in product(weights, theirs)
        if own not in found and other not in found and torch.equal(weights[own].to(theirs[other]), theirs[other])
    ]
    owns, others = Counter(own for own, _ in pairs), Counter(other for _, other in pairs)
    return found | {own: other for own, other in pairs if owns[own] == others[other] == 1}


class Following:
    """A module as a kernel: its weights go to the dtype and the device of the arguments, as with `module.to(x)`."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self.__name__ = module, type(module).__name__
        self._own = {**dict(module.named_parameters()), **dict(module.named_buffers())}
        self._dtype = next((x.dtype for x in self._own.values() if x.is_floating_point()), None)
        self._states: dict[tuple[Any, Any], dict[str, Any]] = {}

    def __call__(self, *args: Any, _weights: Mapping[str, torch.Tensor] | None = None, **keywords: Any) -> Any:
        """`_weights` stand in for its parameters, with _ for each dot of their names. Its buffers are put back."""
        tensors = [x for x in tree_leaves((args, keywords)) if isinstance(x, torch.Tensor)]
        floats = [x.dtype for x in tensors if x.is_floating_point() and x.itemsize > 1]
        place = tensors[0].device, next(iter(floats), self._dtype)

        def moved(x: torch.Tensor) -> torch.Tensor:
            return x.to(place[0], place[1] if x.dtype is self._dtype else x.dtype)

        if place not in self._states:
            self._states[place] = {name: new.detach() for name, x in self._own.items() if (new := moved(x)) is not x}
        given = {name: moved(x) for name in self._own if (x := (_weights or {}).get(weight_name(name))) is not None}
        buffers = {name: self._states[place].get(name, x).clone() for name, x in self.module.named_buffers()}
        state = self._states[place] | buffers | given
        with torch.set_grad_enabled(any(x.requires_grad for x in (*tensors, *given.values()))):
            return (
                torch.func.functional_call(self.module, state, args, keywords)
                if state
                else self.module(*args, **keywords)
            )
