"""Arguments and results of any form, as the flat lists of tensors and plain values that the tester deals in."""

import copy
import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from opsem.differential.errors import UsageError
from opsem.differential.probing.sequences import DIFFERENCES
from opsem.differential.running.libraries import Adapter
from opsem.frontends.torch.steps import SUMMED, steps_of
from opsem.spec.parameters import signature_of

_NAMES_ONE_FOR_EACH_AXIS = re.compile(
    r"(^|_)((?<!split_)size|shape|block|tile|strides?|pad|padding|dilation|window|dims?|axes|axis|perm|shifts|reps)$"
)
"""A list with such a name, as `block_size=[128, 128]`, stands for a tuple of numbers that each have their own part."""


def _mapped(change: Callable[[str, Any], Any], value: Any, path: str, is_leaf: Callable[[str, Any], bool]) -> Any:
    """Each leaf is given with a name that says where it is."""

    def inner(key: Any, part: Any) -> Any:
        return _mapped(change, part, f"{path}_{key}", is_leaf)

    if is_leaf(path, value):
        return change(path, value)
    if isinstance(value, Mapping):
        return {key: inner(key, part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        parts = [*map(inner, getattr(value, "_fields", range(len(value))), value, strict=True)]
        return type(value)(*parts) if hasattr(value, "_fields") else parts if type(value) is list else tuple(parts)
    if isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and hasattr(value, "__dict__")):
        made = copy.copy(value)
        if not isinstance(value, type):
            vars(made).update({key: inner(key, part) for key, part in vars(value).items()})
        return made
    return value


def _is_vector(value: Any) -> bool:
    """As lengths are given to a reference that loops."""
    return type(value) is list and len(value) > 1 and all(type(item) is int and item >= 0 for item in value)


def _is_leaf(whole: Collection[str], path: str, value: Any) -> bool:
    plain = torch.Tensor | np.ndarray | np.generic | int | float | str | torch.dtype
    is_vector = _is_vector(value) and (path in whole or not _NAMES_ONE_FOR_EACH_AXIS.search(path))
    return value is None or isinstance(value, plain) or is_vector


def named(function: Callable[..., Any], values: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The positional arguments by name. A function written in C, or one that takes *args, gets x, x1, x2."""
    names: list[str] = []
    with suppress(ValueError):
        signature = signature_of(function.forward if isinstance(function, torch.nn.Module) else function)
        signature.bind(*values, **keywords)
        names = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names += [f"x{k or ''}" for k in range(len(names), len(values))]
    return dict(zip(names, values, strict=False))


_REBUILT: dict[str, Callable[[Any], Any]] = {
    "list": lambda x: x.tolist(),
    **SUMMED,
    "dtype": lambda name: getattr(torch, name),
    "complex": lambda x: torch.view_as_complex(x.clone(memory_format=torch.contiguous_format)),
}


@dataclass(frozen=True)
class Form:
    """The arguments of a call, with a name in place of each tensor and each plain value."""

    args: tuple[Any, ...]
    keywords: Mapping[str, Any] = field(default_factory=dict)
    kinds: Mapping[str, str] = field(default_factory=dict)
    """For those that stand for a "list" of integers, a "dtype", a "complex" tensor, "offsets" or "ids"."""

    @property
    def names(self) -> list[str]:
        found: list[str] = []
        self._filled(found.append)
        return found

    @property
    def is_flat(self) -> bool:
        return not (self.keywords or self.kinds) and all(type(part) is str for part in self.args)

    def _filled(self, value_of: Callable[[str], Any]) -> Any:
        return _mapped(
            lambda _, name: value_of(name), (self.args, self.keywords), "", lambda _, part: type(part) is str
        )

    def filled(self, values: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, keywords = self._filled(lambda name: _REBUILT.get(self.kinds.get(name, ""), lambda x: x)(values[name]))
        return args, keywords


def taken_apart(
    function: Callable[..., Any], example: Any, named_in_options: Collection[str], by_steps: Collection[str] = ()
) -> tuple[Form, dict[str, Any]]:
    """An example is a tuple of arguments, a dict of them by keyword, or one tensor.

    Offsets and ids of segments that are named in `by_steps` give way to their differences.
    """
    is_leaf = partial(_is_leaf, named_in_options)
    keywords = example if isinstance(example, Mapping) else {}
    values = () if keywords else example if isinstance(example, list | tuple) else (example,)
    leaves: dict[str, Any] = {}
    kinds: dict[str, str] = {}

    def name_for(path: str, value: Any) -> str:
        name = re.sub(r"\W", "_", path)
        while name in leaves:
            name += "_"
        if isinstance(value, np.ndarray | np.generic):
            value = torch.as_tensor(value) if value.ndim else value.item()
        if _is_vector(value):
            kinds[name], value = "list", torch.tensor(value)
        elif (name in by_steps or name + DIFFERENCES in named_in_options) and (steps := steps_of(name, value)):
            name += DIFFERENCES
            kinds[name], value = steps
        elif isinstance(value, torch.dtype):
            kinds[name], value = "dtype", str(value).removeprefix("torch.")
        elif isinstance(value, torch.Tensor) and value.is_complex():
            kinds[name], value = "complex", torch.view_as_real(value.resolve_conj())
        if isinstance(value, torch.Tensor) and (value.is_sparse or not value.numel()):
            raise UsageError(f"example: {name} is empty or sparse: pass a dense tensor with elements")
        leaves[name] = value
        return name

    try:
        positional = named(function, values, keywords)
    except TypeError as error:
        raise UsageError(f"example: the reference cannot be called with these arguments: {error}") from None
    args = tuple(_mapped(name_for, value, name, is_leaf) for name, value in positional.items())
    return Form(args, {key: _mapped(name_for, value, key, is_leaf) for key, value in keywords.items()}, kinds), leaves


def results_in(returned: Any) -> list[Any]:
    """A dict's go by their keys, in order. A Python number counts as a tensor, and None as nothing."""
    if isinstance(returned, Mapping):
        returned = [returned[key] for key in sorted(returned, key=str)]
    elif isinstance(returned, SimpleNamespace) or dataclasses.is_dataclass(returned):
        returned = [*vars(returned).values()]
    if isinstance(returned, list | tuple) and not _is_vector(returned):
        return [result for part in returned for result in results_in(part)]
    if isinstance(returned, torch.Tensor) and returned.is_complex():
        return [torch.view_as_real(returned.resolve_conj())]
    if isinstance(returned, int | float | list):
        return [torch.tensor(returned)]
    return [] if returned is None else [returned]


@dataclass(frozen=True)
class Flattened(Adapter):
    """A function of the form's names in order, which gives one tensor or a tuple. Keywords are a module's weights."""

    kernel: Callable[..., Any]
    form: Form

    def __call__(self, *args: Any, **weights: Any) -> Any:
        positional, keywords = self.form.filled(dict(zip(self.form.names, args, strict=True)))
        results = results_in(self.kernel(*positional, **keywords, **({"_weights": weights} if weights else {})))
        return results[0] if len(results) == 1 else tuple(results)

    def source(self, kernel: str) -> str:
        return f"Flattened({kernel}, {self.form!r})"
