"""The smallest shapes that can be found at which an int32 wraps. They are too large to run, but one program is not."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import z3
from torch._subclasses.fake_tensor import FakeTensorMode

from opsem.frontends.torch.tracing import quietly
from opsem.frontends.triton.device import OnCpu
from opsem.frontends.triton.findings import Finding
from opsem.frontends.triton.launches import Launches, Variant, three_axes
from opsem.frontends.triton.lowering import lowerer_of
from opsem.frontends.triton.proving.domain import Domain, Sizes
from opsem.frontends.triton.proving.goals import Doubt
from opsem.frontends.triton.proving.symbols import at_least, offset_of, packed, symbol
from opsem.frontends.triton.running.dry import run_dry
from opsem.proofs.counterexamples.models import Models, TooHard
from opsem.spec.simplify import minus, op
from opsem.spec.terms import ONE, ZERO, Kind, Term, const
from opsem.spec.work import at_most

_MOST_ELEMENTS = 1 << 40
_LIKELY = (2**31 + 2**20, 2**31 + 2**13, 2**31 + 2**7, 2**31, 2**31 - 2**13)
"""Most kernels first wrap at about 2³¹ elements."""
_MOST_TURNS = 500
"""Of a loop before the wrap, so that the program can be run."""
_SEARCH_WORK = 2_500_000


class Wrap(NamedTuple):
    """A call and one of its programs."""

    arguments: list[Any]
    """With a dict of its shape, strides and dtype for each tensor."""
    config: int
    launch: int
    program: list[int]

    def confirmed(self, launcher: Callable[..., Any]) -> str | None:
        """The launcher is run on tensors that have no memory, and the one program with zeros for all that it loads."""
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
        if self._count == self._wrap.launch + 1:
            lowerer = lowerer_of(function)
            bound = lowerer.bind(args, keywords)
            try:
                run_dry(
                    lowerer.lower(function, bound),
                    [*bound.passed()],
                    three_axes(grid, bound.arguments),
                    self._wrap.program,
                )
            except Finding as finding:
                self.message = str(finding)


def smallest_wrap(launcher: Callable[..., Any], domain: Domain, doubts: Sequence[Doubt]) -> tuple[Wrap, str] | None:
    """Among contiguous arguments, if there is one."""
    best: tuple[Wrap, str] | None = None
    for is_contiguous in (True, False)[: 1 + bool(domain.strides)]:
        most = _MOST_ELEMENTS
        with at_most(_SEARCH_WORK):
            for doubt in sorted(doubts, key=lambda doubt: -doubt.block):
                for sizes, elements in _ever_smaller(doubt, domain, is_contiguous, most):
                    wrap = _wrap_at(sizes, doubt, domain)
                    if message := wrap.confirmed(launcher):
                        best, most = (wrap, message), elements - 1
        if best:
            break
    return best


def _ever_smaller(doubt: Doubt, domain: Domain, is_contiguous: bool, most: int) -> Iterator[tuple[Sizes, int]]:
    """The first that is found, and the last."""
    largest, inputs = symbol("most elements"), domain.inputs.values()
    spans = [offset_of([minus(size, ONE) for size in given.sizes], given.strides) for given in inputs] * (
        not is_contiguous
    )
    free = frozenset().union(*[fact.free for fact in doubt.facts])
    claims = [*doubt.facts, *[at_least(largest, count) for count in (*doubt.elements, *spans)]]
    claims += [at_least(const(_MOST_TURNS), own) for own in free if own.payload.startswith("turn")]
    claims += [op(Kind.EQ, own, ZERO) for own in free if own.payload.startswith("spare")]
    if is_contiguous:
        claims += [
            op(Kind.EQ, *pair) for given in inputs for pair in zip(given.strides, packed(given.sizes), strict=True)
        ]
    unknowns = [largest, *domain.sizes, *domain.strides, *[own for own in doubt.programs if own is not ZERO]]
    models = Models(claims, unknowns, z3.Context(), brief=True)

    def within(bound: int) -> dict[Term, Any] | None:
        with contextlib.suppress(TooHard):
            return models.near(needs=[(largest, None, bound)])
        return None

    if (found := within(min(most, _LIKELY[0])) or within(most)) is None:
        return
    yield found, found[largest]
    least, likely = 0, iter(_LIKELY)
    while found[largest] - least > 1:
        middle = next((bound for bound in likely if least < bound < found[largest]), None)
        if middle is None and found[largest] > 4 * max(least, 1):
            middle = math.isqrt(max(least, 1) * found[largest])
        middle = middle or (least + found[largest]) // 2
        if smaller := within(middle):
            found = smaller
        else:
            least = middle
    yield found, found[largest]


def _wrap_at(sizes: Sizes, doubt: Doubt, domain: Domain) -> Wrap:
    arguments = [
        {"shape": [*x.shape], "strides": [*x.stride()], "dtype": str(x.dtype).removeprefix("torch.")}
        if isinstance(x, torch.Tensor)
        else x
        for x in domain.blanks_at(sizes, is_filled=False)
    ]
    return Wrap(arguments, doubt.config, doubt.launch, [sizes.get(own, 0) for own in doubt.programs])
