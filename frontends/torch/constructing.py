"""Modules that the command line names by their class, as KernelBench does, at sizes that can be checked."""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from types import ModuleType
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves, tree_map

from opsem.differential.efforts import EFFORTS
from opsem.differential.running.memory import whole_memory
from opsem.frontends.torch.examples import drawn, seeded
from opsem.frontends.torch.modules import Following
from opsem.frontends.torch.weights import Weights
from opsem.spec import DefinitionError
from opsem.spec.parameters import signature_of

_BYTES_A_WEIGHT = 32
"""Four copies in float32, between the two processes, and two in float64."""
_LARGE_EXAMPLE = EFFORTS["standard"].example
_FEW_WEIGHTS, _SMALL_EXAMPLE, _DIVISORS = 1 << 27, 1 << 23, (2, 4, 8, 16, 32, 64)
"""A module that has to be made smaller anyway is made small enough to be checked quickly."""
_LARGE_SIZE, _ALIKE_SIZES = 1024, 16
"""Sizes from this on, and within this factor of the greatest, shrink together and so keep their ratios."""
_MADE_SMALLER: dict[ModuleType, dict[str, tuple[Any, Any]]] = {}
"""For a file, the old and the new value of each size that was changed."""
_RANDOM_LAYERS = (torch.nn.modules.dropout._DropoutNd, torch.nn.RReLU)


def _init_args(home: ModuleType) -> Any:
    return seeded(getattr(home, "get_init_inputs", list))


class _TooLarge(DefinitionError):
    pass


@contextmanager
def _within_memory(name: str, most: float) -> Iterator[None]:
    """The system would otherwise end the check without a word, after a minute. A weight takes none until it is set."""
    sizes: dict[int, int] = {}
    total_memory = whole_memory()

    def count(_layer: Any, _name: str, weight: torch.Tensor | None) -> None:
        sizes[id(weight)] = 0 if weight is None or is_lazy(weight) else weight.numel()
        if (total := sum(sizes.values())) > min(most, total_memory / _BYTES_A_WEIGHT):
            raise _TooLarge(
                f"{name} has {total:,} weights or more, which take {total * _BYTES_A_WEIGHT / 1e9:.0f} GB to check, "
                f"and there are {total_memory / 1e9:.0f}: make get_init_inputs() and get_inputs() smaller"
            )

    with register_module_parameter_registration_hook(count):
        yield


def constructed(found: Any, home: ModuleType, most_weights: float = math.inf) -> Any:
    """A class of modules, with the arguments that `get_init_inputs` gives. Anything else is left as it is."""
    if not isinstance(found, type):
        return found
    if not issubclass(found, torch.nn.Module):
        raise DefinitionError(f"{found.__name__} is a class, but not an nn.Module: name a function or a module")
    given = _init_args(home)
    try:
        signature_of(found).bind(*given)
    except TypeError as error:
        advice = "get_init_inputs(), beside the reference, has to return its arguments"
        raise DefinitionError(f"{found.__name__} cannot be constructed ({error}): {advice}") from None
    with _within_memory(found.__name__, most_weights):
        module = seeded(lambda: found(*given))
    return module.eval() if any(isinstance(layer, _RANDOM_LAYERS) for layer in module.modules()) else module


def _sizes_of(home: ModuleType) -> dict[str, Any]:
    """The file's integers, and lists of them."""
    public = {name: value for name, value in vars(home).items() if not name.startswith("_")}
    return {name: value for name, value in public.items() if {*map(type, tree_leaves(value))} == {int}}


def _fixed_elements(home: ModuleType) -> int:
    """Those of the example, if the constructor is given each of its sizes and so no smaller case may exist."""
    given = {n for n in tree_leaves(_init_args(home)) if type(n) is int}
    if not given or not hasattr(home, "get_inputs"):
        return 0
    tensors = [x for x in tree_leaves(drawn(home.get_inputs)) if isinstance(x, torch.Tensor)]
    return sum(x.numel() for x in tensors if given.issuperset(x.shape))


def _fitting(found: Any, home: ModuleType) -> Any:
    """If it is too large to be checked here, the file's greatest sizes are halved until it is small."""
    if not isinstance(found, type) or _fixed_elements(home) <= _LARGE_EXAMPLE:
        with suppress(_TooLarge):
            return constructed(found, home)
    sizes = _sizes_of(home)
    least = max(_LARGE_SIZE, max(tree_leaves(sizes), default=0) // _ALIKE_SIZES)
    for divisor in _DIVISORS:
        smaller = tree_map(lambda n, by=divisor: n // by if n >= least and n % by == 0 else n, sizes)
        vars(home).update(smaller)
        if _fixed_elements(home) > _SMALL_EXAMPLE:
            continue
        with suppress(_TooLarge):
            module = constructed(found, home, _FEW_WEIGHTS)
            _MADE_SMALLER[home] = {name: (old, smaller[name]) for name, old in sizes.items() if old != smaller[name]}
            return module
    vars(home).update(sizes)
    return constructed(found, home)


def gaps_of_file(home: ModuleType) -> list[str]:
    changes = ", ".join(f"{name} = {new}" for name, (_, new) in _MADE_SMALLER.get(home, {}).items())
    return [f"the file's own sizes, which are too large to check; tried {changes}"] if changes else []


@lru_cache(maxsize=1)
def redrawn(reference: Any, home: ModuleType) -> tuple[Any, Weights | None]:
    """A reference whose kernel is a module, and so can be given other weights than those that it starts with."""
    model = _fitting(reference, home)
    return model, Weights(model) if isinstance(model, torch.nn.Module) else None


@lru_cache(maxsize=1)
def like(reference: Any, kernel: Any, home: ModuleType) -> Any:
    """A kernel that is constructed from the same seed as its reference, and has its weights and its mode."""
    model, weights = redrawn(reference, home)
    if own := inspect.getmodule(kernel):  # a kernel's file is often a copy of its reference's, with the same sizes
        sizes, changes = _sizes_of(own), _MADE_SMALLER.get(home, {})
        vars(own).update({name: new for name, (old, new) in changes.items() if sizes.get(name) == old})
    new = weights.given_to(lambda: constructed(kernel, home)) if weights else constructed(kernel, home)
    if not isinstance(new, torch.nn.Module):
        return new
    return Following(new.train(model.training) if weights else new)
