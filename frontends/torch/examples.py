"""The example that the command line names, or that a file or a saved case gives."""

import ast
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from opsem.frontends.torch.calls import Form
from opsem.frontends.torch.references import SMALL
from opsem.spec import DefinitionError
from opsem.spec.errors import did_you_mean
from opsem.spec.parameters import signature_of

_SEED = 0
_FACTORIES = (torch.rand, torch.randn, torch.randint, torch.zeros, torch.ones, torch.full, torch.empty)


def seeded(make: Callable[[], Any]) -> Any:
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


def drawn(make: Callable[[], Any]) -> Any:
    """An example whose large tensors have no values, unless making it needs them."""
    with suppress(Exception), _LargeOnMeta():
        return seeded(make)
    return seeded(make)


def example_args(reference: Callable[..., Any], home: ModuleType, options: Mapping[str, Any]) -> Any:
    """That of a saved case, the one that is named, the file's `get_inputs`, or else from the first of the shapes."""
    if options.get("form"):
        with suppress(ValueError, SyntaxError):  # it has a class of the user's, which only their example can make
            return _as_saved(Form(*ast.literal_eval(options["form"])), options)
    given = options.get("example", getattr(home, "get_inputs", None))
    if given is None:
        return _from_shapes(reference, options)
    return drawn(given) if callable(given) else given


def _blank(shape: Sequence[int], dtype: str, is_small: bool = True) -> Any:
    made = seeded(lambda: torch.rand(shape, device="cpu" if is_small else "meta"))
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
        parameters = [p for p in signature_of(function).parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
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
