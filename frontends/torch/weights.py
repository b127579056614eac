"""Giving a kernel's module the weights of its reference, none of which are all ones or all zeros."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from opsem.frontends.torch.modules import is_neutral

_SEED = 0


def _tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """With those that are plain attributes, such as a copy of a weight that was transposed once and for all."""
    held = {f"{path}/{name}": x for path, layer in module.named_modules() for name, x in vars(layer).items()}
    plain = {name: x for name, x in held.items() if isinstance(x, torch.Tensor)}
    return {**dict(module.named_parameters()), **dict(module.named_buffers()), **plain}


def _is_learnt(name: str, weight: torch.Tensor) -> bool:
    return isinstance(weight, nn.Parameter) or "running_" in name


def _start(weight: torch.Tensor) -> tuple[float, int] | None:
    """What a neutral weight is known by, whatever its name and shape: its value and its size."""
    return (float(weight.flatten()[0]), weight.numel()) if is_neutral(weight) else None


class Weights:
    """Those of a reference. Making this redraws the neutral ones, in the same way in every process."""

    @torch.no_grad()
    def __init__(self, reference: nn.Module) -> None:
        self._own = _tensors(reference)
        self._starts = {name: start for name, x in self._own.items() if _is_learnt(name, x) and (start := _start(x))}
        self._takers: dict[str, torch.Tensor] = {}
        """For each weight that was redrawn, the kernel's tensor that stands for it."""
        noise = torch.Generator().manual_seed(_SEED)
        for name in self._starts:
            weight = self._own[name]
            weight += torch.rand(weight.shape, generator=noise).to(weight.device) - 0.5

    def given_to(self, construct: Callable[[], Any]) -> Any:
        """Each layer gets them as soon as it is made, as a constructor may go on to fold a norm into a product."""
        self._takers = {}
        with register_module_module_registration_hook(lambda _parent, _name, layer: self._offer(layer, True)):
            kernel = construct()
        if isinstance(kernel, nn.Module):
            self._complete(kernel)
        return kernel

    @torch.no_grad()
    def _offer(self, layer: nn.Module | None, must_be_alike: bool) -> None:
        """Each neutral tensor takes the first weight that began as it does, and that no other has taken."""
        for own_name, tensor in _tensors(layer).items() if layer is not None else ():
            start = _start(tensor)
            for name in [name for name in self._starts if name not in self._takers and self._starts[name] == start]:
                is_alike = isinstance(tensor, nn.Parameter) == isinstance(self._own[name], nn.Parameter)
                if (is_alike and _is_learnt(own_name, tensor)) or not must_be_alike:
                    self._takers[name] = tensor.copy_(self._own[name].reshape(tensor.shape))
                    break

    @torch.no_grad()
    def _complete(self, kernel: nn.Module) -> None:
        """A name settles it. What has another name goes by its place, or else by how it began."""
        ours, theirs = self._own, _tensors(kernel)
        if [x.shape for x in ours.values()] == [x.shape for x in theirs.values()] and ours.keys().isdisjoint(theirs):
            theirs = dict(zip(ours, theirs.values(), strict=True))
        named = {name: theirs[name] for name, x in ours.items() if name in theirs and theirs[name].shape == x.shape}
        settled = {id(tensor) for tensor in named.values()}
        for name, tensor in self._takers.items():
            if name in named and id(tensor) not in settled:
                tensor.fill_(self._starts[name][0])  # it took what was meant for another
        self._takers = {name: x for name, x in self._takers.items() if id(x) not in settled} | named
        for name, tensor in self._takers.items():
            tensor.copy_(ours[name].reshape(tensor.shape))
        self._offer(kernel, must_be_alike=True)
        self._offer(kernel, must_be_alike=False)
