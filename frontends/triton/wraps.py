"""Offsets that wrap at shapes too large to allocate. The tensors get no memory, and one program runs alone."""

import contextlib
import math
import operator
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from opsem.differential.cases import OUT
from opsem.differential.running.harness import Harness, Request, Slot
from opsem.frontends.torch.tracing import quietly
from opsem.frontends.triton.device import OnCpu
from opsem.frontends.triton.findings import Finding, Unsupported
from opsem.frontends.triton.launches import GRID_LIMITS, Launches, Variant, three_axes
from opsem.frontends.triton.lowering import lowerer_of
from opsem.frontends.triton.running.dry import run_dry

type Shapes = Mapping[str, tuple[int, ...]]

_PAST_INT32 = 3 << 30
"""An int32 offset into so many elements has wrapped."""
_MOST_LAUNCHES = 50
_ACCESSES_TO_CONFIRM, _ACCESSES_TO_SEARCH = 3000, 60
"""After so many, a program is given up."""


class Wrap(NamedTuple):
    """A call and one of its programs."""

    arguments: list[Any]
    """With a dict of its shape, strides and dtype for each tensor."""
    config: int = 0
    launch: int | None = None
    """None stands for the last program of each."""
    program: Sequence[int] = ()

    def confirmed(self, launcher: Callable[..., Any]) -> str | None:
        """How an offset wraps, if one does while all that the program loads is zeros."""
        launches = _OneProgram(self)
        with quietly(), FakeTensorMode(allow_non_fake_inputs=True), contextlib.suppress(Exception):
            given = [_blank(**value) if isinstance(value, dict) else value for value in self.arguments]
            with launches.caught(), OnCpu(lambda *_: None):
                launcher(*given)
        return launches.message


def _blank(shape: Sequence[int], strides: Sequence[int], dtype: str) -> Any:
    return torch.empty_strided(shape, strides, dtype=getattr(torch, dtype))


class _OneProgram(Launches):
    def __init__(self, wrap: Wrap) -> None:
        super().__init__(Variant(wrap.config))
        self._wrap, self._count = wrap, 0
        self.message: str | None = None

    def launch(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any], grid: Any) -> None:
        self._count += 1
        if self._count > _MOST_LAUNCHES:
            raise Unsupported("a long loop of launches")
        if self.message or self._wrap.launch not in (None, self._count - 1):
            return
        lowerer = lowerer_of(function)
        bound = lowerer.bind(args, keywords)
        sizes = three_axes(grid, bound.arguments)
        if all(map(operator.le, sizes, GRID_LIMITS, strict=True)):
            program = self._wrap.program or [size - 1 for size in sizes]
            most = _ACCESSES_TO_CONFIRM if self._wrap.program else _ACCESSES_TO_SEARCH
            try:
                run_dry(lowerer.lower(function, bound), [*bound.passed()], sizes, program, most)
            except Finding as finding:
                self.message = str(finding)
            except Unsupported:
                pass  # a later launch may still wrap


def first_wrap(harness: Harness, request: Request) -> str | None:
    """From which shape an offset wraps, as the axes of this call that have one size grow together."""
    given = {**request.arguments, OUT: request.results} if harness.out else request.arguments
    shapes = {name: x.shape for name, x in given.items() if isinstance(x, np.ndarray | Slot)}
    by_name = [name for name in given if name in harness.keywords or name == OUT]

    def launcher(*values: Any) -> None:
        named = dict(zip(given, values, strict=True))
        options = {name.rstrip("="): named.pop(name) for name in by_name}
        harness.kernel(*named.values(), **options)

    def wrap_at(own: Shapes) -> str | None:
        arguments = [_packed(own[name], x.dtype.name) if name in own else x for name, x in given.items()]
        return Wrap(arguments).confirmed(launcher)

    for size in dict.fromkeys(size for shape in shapes.values() for size in shape if size > 1):
        if found := _first_as_it_grows(size, shapes, wrap_at):
            name = max(found, key=lambda name: math.prod(found[name]))
            return f"from {name} {found[name]} on, {wrap_at(found)}"
    return None


def _first_as_it_grows(size: int, shapes: Shapes, wrap_at: Callable[[Shapes], str | None]) -> Shapes | None:
    def grown(length: int) -> Shapes:
        return {name: tuple(length if own == size else own for own in shape) for name, shape in shapes.items()}

    def elements(length: int) -> int:
        return max(map(math.prod, grown(length).values()))

    def wraps(length: int) -> bool:
        return wrap_at(grown(length)) is not None

    longest = bisect_left(range(_PAST_INT32), _PAST_INT32, key=elements)
    # Triton passes a size from 2³¹ on as int64, which may cure the wrap.
    end = next(filter(wraps, sorted({min(longest, 2**31 - 1), longest})), None)
    return None if end is None else grown(bisect_left(range(end), True, lo=size, key=wraps))


def _packed(shape: tuple[int, ...], dtype: str) -> dict[str, Any]:
    return {"shape": shape, "strides": [math.prod(shape[k + 1 :]) for k in range(len(shape))], "dtype": dtype}
