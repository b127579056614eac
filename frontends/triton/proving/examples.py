"""From what the user gives as an example to the arguments of each proof, by name."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from opsem.differential.errors import UsageError
from opsem.differential.settings import Settings
from opsem.spec import Operator
from opsem.spec.parameters import signature_of

type Example = dict[str, Any]


def named(example: Any, source: Callable[..., Any], settings: Settings) -> Example:
    """`source` is the reference, or else the launcher. `fixed` may give the arguments that follow the example's."""
    args = _plain(example)
    names = _names(source, len(args))
    found = dict(zip(names, args, strict=False))
    for name in names[len(args) :]:
        if name not in settings.fixed:
            break
        found[name] = settings.fixed[name]
    for name in {*settings.fixed, *settings.dtype_of} - {*found}:
        raise UsageError(f"fixed and dtype_of name arguments, and {name!r} is none of {', '.join(found)}")
    found |= settings.fixed
    if isinstance(source, Operator):
        needed = [p for p in source.parameters if not p.keyword_only and not p.has_default]
        if not len(needed) <= len(found) <= len(names) or len(args) > len(names):
            raise UsageError(f"example: {source.name} takes {', '.join(names)}, and it has {len(args)} arguments")
    _require_ranks(found, settings.ranks)
    return found


def in_each_dtype(example: Example, settings: Settings, asked: Mapping[str, Any]) -> Iterator[tuple[str, Example]]:
    """Each with its name in a report. The example keeps its own dtypes unless others are `asked` for."""
    floats = settings.dtypes if "dtypes" in asked else [None]
    integers = settings.index_dtypes if "index_dtypes" in asked else [None]
    for of_floats, of_integers in product(floats, integers):
        converted = dict(example)
        for name, x in example.items():
            if isinstance(x, torch.Tensor) and x.dtype is not torch.bool:
                dtype = settings.dtype_of.get(name, of_floats if x.is_floating_point() else of_integers)
                converted[name] = x.to(getattr(torch, dtype)) if dtype else x
        yield " and ".join(filter(None, [of_floats, of_integers])), converted


def _plain(example: Any) -> list[Any]:
    args = [*example] if isinstance(example, list | tuple) else [example]
    for value in args:
        if not isinstance(value, torch.Tensor) and any(isinstance(x, torch.Tensor) for x in tree_leaves(value)):
            raise UsageError("example: verify takes no list or dict of tensors: wrap the launcher in a lambda")
    if not any(isinstance(value, torch.Tensor) for value in args):
        raise UsageError("example: it takes the launcher's arguments, of which at least one is a PyTorch tensor")
    if any(isinstance(value, torch.Tensor) and not value.numel() for value in args):
        raise UsageError("example: a tensor of it is empty")
    return [_on_cpu(value) if isinstance(value, torch.Tensor) else value for value in args]


def _on_cpu(x: torch.Tensor) -> torch.Tensor:
    plain = torch.zeros(x.shape, dtype=x.dtype) if x.is_meta else x.detach().cpu()
    return plain.requires_grad_(x.requires_grad)


def _names(source: Callable[..., Any], count: int) -> list[str]:
    if isinstance(source, Operator):
        return [parameter.name for parameter in source.parameters if not parameter.keyword_only]
    names = []
    with suppress(ValueError):
        parameters = signature_of(source.forward if isinstance(source, torch.nn.Module) else source).parameters
        names = [each.name for each in parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return names + [f"x{k or ''}" for k in range(len(names), count)]


def _require_ranks(example: Example, ranks: Mapping[str, Sequence[int]] | Sequence[int] | None) -> None:
    own = {name: x.ndim for name, x in example.items() if isinstance(x, torch.Tensor)}
    if isinstance(ranks, Mapping):
        is_met = all([*wanted] == [own.get(name)] for name, wanted in ranks.items())
    else:
        is_met = {*(ranks or ())} <= {*own.values()}
    if not is_met:
        raise UsageError(f"ranks: a proof is for the example's, {own}: call verify with an example of each")
