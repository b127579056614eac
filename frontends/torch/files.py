"""References and kernels that the command line names: functions, modules, and pairs in KernelBench's style."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from types import ModuleType
from typing import Any

import torch

from opsem.frontends.torch.comparison import SMALL
from opsem.frontends.torch.modules import Following
from opsem.frontends.torch.weights import Weights
from opsem.spec import DefinitionError
from opsem.spec.errors import did_you_mean

_SEED = 0
_RANDOM_LAYERS = (torch.nn.modules.dropout._DropoutNd, torch.nn.RReLU)


def _seeded(make: Callable[[], Any]) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(_SEED)
        return make()


def example_args(reference: Callable[..., Any], home: ModuleType, options: Mapping[str, Any]) -> list[Any]:
    """From the file's `get_inputs`, or else from the first of the check's shapes."""
    if hasattr(home, "get_inputs"):
        with suppress(Exception):
            with torch.device("meta"):  # they may be gigabytes
                blanks = [*home.get_inputs()]
            if sum(x.numel() for x in blanks if isinstance(x, torch.Tensor)) > SMALL:
                return blanks
        return [*_seeded(home.get_inputs)]
    return _from_shapes(reference, options)


def _from_shapes(reference: Callable[..., Any], options: Mapping[str, Any]) -> list[Any]:
    function = reference.forward if isinstance(reference, torch.nn.Module) else reference
    fixed, (shapes, *_) = options.get("fixed", {}), options.get("shapes", [{}])
    try:
        parameters = [p for p in inspect.signature(function).parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except ValueError:  # it is written in C
        parameters = [inspect.Parameter(f"x{k}", inspect.Parameter.POSITIONAL_ONLY) for k in range(len(shapes) or 1)]
    free = [p.name for p in parameters if p.name not in fixed]
    shapes = shapes if isinstance(shapes, Mapping) else dict(zip(free, shapes, strict=False))
    while parameters and parameters[-1].default is not inspect.Parameter.empty:
        if parameters[-1].name in (*fixed, *shapes):
            break
        parameters.pop()
    for name in shapes.keys() - {p.name for p in parameters}:
        raise DefinitionError(f"--shape: the reference has no parameter {name!r}{did_you_mean(name, free)}")
    shapes = shapes or dict.fromkeys(free[:1], (4, 8))
    if missing := [p.name for p in parameters if p.default is p.empty and p.name not in (*fixed, *shapes)]:
        typed = " ".join(f"{name}=4x8" for name in dict.fromkeys([free[0], missing[0]]))
        raise DefinitionError(
            f"there is no example for {', '.join(missing)}: define get_inputs() beside the reference, or give each "
            f"tensor's shape and each other argument, as in --shape '{typed}' --fix eps=1e-5"
        )

    is_small = sum(map(math.prod, shapes.values())) <= SMALL

    def example(name: str) -> Any:
        dtype = getattr(torch, options.get("dtype_of", {}).get(name, "float32"), torch.float32)
        return _seeded(lambda: torch.rand(shapes[name], device="cpu" if is_small else "meta")).to(dtype)

    return [example(p.name) if p.name in shapes else fixed.get(p.name, p.default) for p in parameters]


def constructed(found: Any, home: ModuleType) -> Any:
    """A class of modules, with the arguments that `get_init_inputs` gives. Anything else is left as it is."""
    if not isinstance(found, type):
        return found
    if not issubclass(found, torch.nn.Module):
        raise DefinitionError(f"{found.__name__} is a class, but not an nn.Module: name a function or a module")
    given = _seeded(getattr(home, "get_init_inputs", list))
    try:
        inspect.signature(found).bind(*given)
    except TypeError as error:
        advice = "get_init_inputs(), beside the reference, has to return its arguments"
        raise DefinitionError(f"{found.__name__} cannot be constructed ({error}): {advice}") from None
    module = _seeded(lambda: found(*given))
    return module.eval() if any(isinstance(layer, _RANDOM_LAYERS) for layer in module.modules()) else module


@lru_cache(maxsize=1)
def redrawn(reference: Any, home: ModuleType) -> tuple[Any, Weights | None]:
    """A reference whose kernel is a module, and so can be given other weights than those that it starts with."""
    model = constructed(reference, home)
    return model, Weights(model) if isinstance(model, torch.nn.Module) else None


@lru_cache(maxsize=1)
def like(reference: Any, kernel: Any, home: ModuleType) -> Any:
    """A kernel that is constructed from the same seed as its reference, and has its weights and its mode."""
    model, weights = redrawn(reference, home)
    new = weights.given_to(lambda: constructed(kernel, home)) if weights else constructed(kernel, home)
    if not isinstance(new, torch.nn.Module):
        return new
    return Following(new.train(model.training) if weights else new)
