"""The tensors that a reference holds, as they were at the import and on the CPU."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from types import CellType
from typing import Any

import torch

from opsem.frontends.torch.tracing import owner_of

_Place = tuple[MutableMapping[str, Any] | CellType, str]


def _read(place: _Place) -> Any:
    home, key = place
    return home.cell_contents if isinstance(home, CellType) else home.get(key)


def _write(place: _Place, value: Any) -> None:
    home, key = place
    if isinstance(home, CellType):
        home.cell_contents = value
    else:
        home[key] = value


def _places(function: Callable[..., Any], owner: torch.nn.Module) -> Iterator[_Place]:
    for layer in owner.modules():
        for home in (layer._parameters, layer._buffers, vars(layer)):
            yield from ((home, key) for key in home)
    if inspect.isfunction(function):
        seen = inspect.getclosurevars(function)
        cells = zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)
        yield from ((cell, name) for cell, name in cells if name in seen.nonlocals)
        yield from ((function.__globals__, name) for name in seen.globals)


def _made_up(owner: torch.nn.Module) -> dict[int, torch.Tensor]:
    """A module on the device "meta" has no values, so it gets those that its layers start with."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        real = copy.deepcopy(owner).to_empty(device="cpu")
        for x in (*real.parameters(), *real.buffers()):
            x.copy_(torch.rand(x.shape) * x.is_floating_point())
        for layer in real.modules():
            getattr(layer, "reset_parameters", bool)()
    pairs = zip((*owner.parameters(), *owner.buffers()), (*real.parameters(), *real.buffers()), strict=False)
    return {id(old): new for old, new in pairs}


class State:
    """Those of its modules, and those that a function closes over."""

    def __init__(self, function: Callable[..., Any]) -> None:
        owner = owner_of(function)
        self._places = [place for place in _places(function, owner) if isinstance(_read(place), torch.Tensor)]
        held = {id(x): x for x in map(_read, self._places)}
        self.device = next((x.device for x in held.values() if x.device.type not in ("cpu", "meta")), None)
        made_up = _made_up(owner) if any(x.is_meta for x in held.values()) else {}
        copies = {key: _copied(made_up.get(key, x)) for key, x in held.items()}
        self._copies = [copies[id(_read(place))] for place in self._places]
        self.tensors = [*copies.values()]
        self.parameters = {name: copies[id(x)] for name, x in owner.named_parameters()}
        self.trained = [name for name, x in owner.named_parameters() if x.requires_grad]
        self._modes = [(layer, layer.training) for layer in owner.modules()]

    @contextmanager
    def in_place(self, others: Mapping[int, torch.Tensor] | None = None) -> Iterator[None]:
        """The reference holds our copies meanwhile, or `others` by the ids of those."""
        was, modes = [*map(_read, self._places)], [layer.training for layer, _ in self._modes]
        for place, x in zip(self._places, self._copies, strict=True):
            _write(place, others.get(id(x), x) if others else x)
        for layer, mode in self._modes:
            vars(layer)["training"] = mode
        try:
            yield
        finally:
            for place, x in zip(self._places, was, strict=True):
                _write(place, x)
            for (layer, _), mode in zip(self._modes, modes, strict=True):
                vars(layer)["training"] = mode


def _copied(x: torch.Tensor) -> torch.Tensor:
    made = torch.ones(x.shape, dtype=x.dtype) if x.is_meta else x.detach().to("cpu", copy=True)
    return torch.nn.Parameter(made, requires_grad=False) if isinstance(x, torch.nn.Parameter) else made
