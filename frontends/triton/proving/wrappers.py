"""Other ways to call a launcher, each as a launcher of its own: its backward pass, and with a buffer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

OUT = "out"


def float_tensors(value: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, torch.Tensor) and x.is_floating_point()]


@dataclass(frozen=True)
class Backward:
    """It takes a cotangent for each float result, and then the forward pass's arguments."""

    kernel: Callable[..., Any]
    results: int
    inputs: Sequence[int]
    """The places of the arguments that have gradients."""

    def __call__(self, *args: Any) -> Any:
        cotangents, given = args[: self.results], [*args[self.results :]]
        for place in self.inputs:
            given[place] = given[place].detach().requires_grad_()
        with torch.enable_grad():
            pairs = zip(float_tensors(self.kernel(*given)), cotangents, strict=True)
            results, cotangents = zip(*[pair for pair in pairs if pair[0].requires_grad], strict=True)
        return torch.autograd.grad(results, [given[place] for place in self.inputs], cotangents, materialize_grads=True)


@dataclass(frozen=True)
class WithOut:
    """Its last argument is the buffer for the result."""

    kernel: Callable[..., Any]

    def __call__(self, *args: Any) -> None:
        self.kernel(*args[:-1], out=args[-1])
