"""Calling a module in another dtype than its own, and without changing it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def buffers_kept(module: torch.nn.Module) -> Iterator[None]:
    saved = [(buffer, buffer.clone()) for buffer in module.buffers()]
    try:
        yield
    finally:
        for buffer, was in saved:
            buffer.data.copy_(was)


def is_neutral(weight: torch.Tensor) -> bool:
    """A norm starts with weights of 1 and 0, at which a kernel that forgot them would pass."""
    return weight.is_floating_point() and weight.numel() > 0 and bool((weight == 1).all() or (weight == 0).all())


class Following:
    """A module as a kernel: its weights go to the dtype and the device of the arguments, as with `module.to(x)`."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self.__name__ = module, type(module).__name__
        self._own = {**dict(module.named_parameters()), **dict(module.named_buffers())}
        self._dtype = next((x.dtype for x in self._own.values() if x.is_floating_point()), None)
        self._states: dict[tuple[Any, Any], dict[str, Any]] = {}

    def __call__(self, *args: Any) -> Any:
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        place = tensors[0].device, next((x.dtype for x in tensors if x.is_floating_point()), self._dtype)
        if place not in self._states:
            moved = {k: x.to(place[0], place[1] if x.dtype is self._dtype else x.dtype) for k, x in self._own.items()}
            self._states[place] = {name: x.detach() for name, x in moved.items() if x is not self._own[name]}
        with torch.set_grad_enabled(any(x.requires_grad for x in tensors)):
            state = self._states[place]
            return torch.func.functional_call(self.module, state, args) if state else self.module(*args)
