"""References and kernels that the command line names: functions, modules, and pairs in KernelBench's style."""

from __future__ import annotations

import ast
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from types import ModuleType
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from opsem.differential.efforts import EFFORTS
from opsem.differential.running.memory import whole_memory
from opsem.frontends.torch.calls import Form
from opsem.frontends.torch.modules import Following
from opsem.frontends.torch.references import SMALL
from opsem.frontends.torch.weights import Weights
from opsem.spec import DefinitionError
from opsem.spec.errors import did_you_mean

_SEED = 0
_BYTES_A_WEIGHT = 32
"""Four copies in float32, between the two processes, and two in float64."""
_LARGE_EXAMPLE = EFFORTS["standard"].example
_FEW_WEIGHTS, _SMALL_EXAMPLE, _DIVISORS = 1 << 27, 1 << 23, (2, 4, 8, 16, 32, 64)
"""A module that has to be made smaller anyway is made small enough to be checked quickly."""
_LARGE_SIZE, _ALIKE_SIZES = 1024, 16
"""Sizes from this on, and within this factor of the greatest, shrink together and so keep their ratios."""
_MADE_SMALLER: dict[ModuleType, dict[str, tuple[Any, Any]]] = {}
"""For a file, the old and the new value of each size that was changed."""
_FACTORIES = (torch.rand, torch.randn, torch.randint, torch.zeros, torch.ones, torch.full, torch.empty)
_RANDOM_LAYERS = (torch.nn.modules.dropout._DropoutNd, torch.nn.RReLU)


def _seeded(make: Callable[[], Any]) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(_SEED)
        return make()


class _LargeOnMeta(TorchFunctionMode):
    """An example may be gigabytes. Its small tensors keep their values, which may be offsets or lengths."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _FACTORIES and kwargs.get("device") is None:
            blank = function(*args, **kwargs | {"device": "meta"})
            if blank.numel() > SMALL:
                return blank
        return function(*args, **kwargs)


def example_args(reference: Callable[..., Any], home: ModuleType, options: Mapping[str, Any]) -> Any:
    """That of a saved case, the one that is named, the file's `get_inputs`, or else from the first of the shapes."""
    if options.get("form"):
        with suppress(ValueError, SyntaxError):  # it has a class of the user's, which only their example can make
            return _as_saved(Form(*ast.literal_eval(options["form"])), options)
    given = options.get("example", getattr(home, "get_inputs", None))
    if given is None:
        return _from_shapes(reference, options)
    if not callable(given):
        return given
    with suppress(Exception), _LargeOnMeta():
        return _seeded(given)
    return _seeded(given)


def _blank(shape: Sequence[int], dtype: str, is_small: bool = True) -> Any:
    made = _seeded(lambda: torch.rand(shape, device="cpu" if is_small else "meta"))
    return made.to(getattr(torch, dtype, torch.float32))


def _as_saved(form: Form, saved: Mapping[str, Any]) -> Any:
    tensors = {name: _blank(shape, saved["dtype_of"][name]) for name, shape in saved["shapes"][0].items()}
    tensors |= {name: torch.tensor(values).to(tensors[name]) for name, values in saved["values"].items()}
    args, keywords = form.filled({**saved["fixed"], **tensors})
    return keywords or args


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
            f"there is no example for {', '.join(missing)}: define get_inputs() beside the reference, name one with "
            f"--example, or give each tensor's shape and each other argument, "
            f"as in --shape '{typed}' --fix eps=1e-5"
        )

    is_small = sum(map(math.prod, shapes.values())) <= SMALL

    def example(name: str) -> Any:
        return _blank(shapes[name], options.get("dtype_of", {}).get(name, "float32"), is_small)

    return [example(p.name) if p.name in shapes else fixed.get(p.name, p.default) for p in parameters]


def _init_args(home: ModuleType) -> Any:
    return _seeded(getattr(home, "get_init_inputs", list))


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
        inspect.signature(found).bind(*given)
    except TypeError as error:
        advice = "get_init_inputs(), beside the reference, has to return its arguments"
        raise DefinitionError(f"{found.__name__} cannot be constructed ({error}): {advice}") from None
    with _within_memory(found.__name__, most_weights):
        module = _seeded(lambda: found(*given))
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
    with suppress(Exception), _LargeOnMeta():
        tensors = [x for x in tree_leaves(_seeded(home.get_inputs)) if isinstance(x, torch.Tensor)]
        return sum(x.numel() for x in tensors if given.issuperset(x.shape))
    return 0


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
