"""What a launcher does on one of its paths, with terms for its sizes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map
from triton.runtime.jit import MockTensor

from opsem.frontends.torch.rounding import by_name
from opsem.frontends.triton import ir
from opsem.frontends.triton.findings import Unsupported
from opsem.frontends.triton.lowering import Bound, lowerer_of
from opsem.frontends.triton.proving.domain import Sizes
from opsem.spec.simplify import replace
from opsem.spec.sorts import INT
from opsem.spec.terms import Kind, Term, const

_AN_INT32, _AN_INT64 = 3, 2**32 + 3
"""They stand in for a size when Triton is asked for a type. It does not specialise on either."""


@dataclass(frozen=True)
class View:
    """A tensor: a way to see a storage."""

    storage: int
    sizes: tuple[Term, ...]
    strides: tuple[Term, ...]
    offset: Term
    dtype: torch.dtype


def views_in(value: Any) -> list[View]:
    return [part for part in tree_leaves(value) if isinstance(part, View)]


@dataclass(frozen=True)
class Operation:
    """One of PyTorch's."""

    function: Any
    args: Any
    options: dict[str, Any]
    result: Any

    @property
    def name(self) -> str:
        return str(self.function._schema.name).removeprefix("aten::")

    @property
    def may_alias(self) -> bool:
        """Whether a real run might have its argument itself, where this has a copy."""
        return self.name == "clone" and self.options.get("memory_format") is torch.contiguous_format

    def written(self) -> list[View]:
        schema = self.function._schema.arguments
        given = by_name(self.function, self.args, self.options)
        return views_in([given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write])


@dataclass(frozen=True)
class Launched:
    function: Any
    arguments: dict[str, Any]
    grid: Sequence[Term | int]
    restored: Collection[str] | None = None
    """If a first call tunes it: the parameters that the autotuner puts back between its runs."""

    def constants(self) -> Iterator[Term]:
        """The `constexpr` arguments that depend on sizes."""
        for parameter in self.function.params:
            if parameter.is_constexpr:
                yield from (part for part in tree_leaves(self.arguments[parameter.name]) if isinstance(part, Term))


type Event = Operation | Launched


@dataclass(frozen=True)
class Path:
    guards: tuple[Term, ...]
    """For which sizes the launcher takes it."""
    hints: Sizes
    inputs: Mapping[str, View]
    events: Sequence[Event]
    results: Sequence[View]
    error: Exception | None
    config: int
    configs: Mapping[str, str]
    """Of each kernel that has an autotuner."""


class LoweredLaunch(NamedTuple):
    function: ir.Op
    passed: list[tuple[str, Any]]
    """Each parameter of the IR's function, with a view, a term or a number."""
    promoted: list[str]
    """The `constexpr` parameters that were read as ordinary ones."""


def lowered(launch: Launched, powers: Sizes, is_wide: bool = False) -> LoweredLaunch:
    """With these values for the results of `next_power_of_2`. The other sizes are int32, or with `is_wide` int64."""
    function, arguments, promoted = launch.function, dict(launch.arguments), []
    numbers = {power: const(value) for power, value in powers.items()}

    def stand_in(value: Any) -> Any:
        if isinstance(value, View):
            return MockTensor(value.dtype)
        if isinstance(value, Term):
            return 0.5 if value.sort is not INT else _AN_INT64 if is_wide else _AN_INT32
        if hasattr(value, "block_shape"):
            raise Unsupported(f"a tensor descriptor that is made by the launcher of {function.__name__}")
        return value

    for name in [p.name for p in function.params if p.is_constexpr and isinstance(arguments[p.name], Term)]:
        if (known := replace(arguments[name], numbers)).kind is Kind.CONST:
            arguments[name] = known.payload
        else:
            promoted.append(name)
    lowerer = lowerer_of(function)
    bound = lowerer.bind((), tree_map(stand_in, arguments))
    for name in promoted:
        is_integer = arguments[name].sort is INT
        bound.types[function.arg_names.index(name)] = "fp32" if not is_integer else "i64" if is_wide else "i32"
    return LoweredLaunch(lowerer.lower(function, bound), [*Bound(arguments, bound.types, {}).passed()], promoted)
