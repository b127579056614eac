"""The smallest shapes that can be found at which an int32 wraps. They are too large to run, but one program is not."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import z3

from opsem.frontends.triton.proving.domain import CallDomain, Sizes
from opsem.frontends.triton.proving.goals import Obstacle
from opsem.frontends.triton.proving.symbols import at_least, offset_of, packed, symbol
from opsem.frontends.triton.wraps import Wrap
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


def smallest_wrap(
    launcher: Callable[..., Any], domain: CallDomain, obstacles: Sequence[Obstacle]
) -> tuple[Wrap, str] | None:
    """Among contiguous arguments, if there is one."""
    best: tuple[Wrap, str] | None = None
    for is_contiguous in (True, False)[: 1 + bool(domain.strides)]:
        most = _MOST_ELEMENTS
        with at_most(_SEARCH_WORK):
            for obstacle in sorted(obstacles, key=lambda obstacle: -obstacle.block):
                for sizes, elements in _ever_smaller(obstacle, domain, is_contiguous, most):
                    wrap = _wrap_at(sizes, obstacle, domain)
                    if message := wrap.confirmed(launcher):
                        best, most = (wrap, message), elements - 1
        if best:
            break
    return best


def _ever_smaller(
    obstacle: Obstacle, domain: CallDomain, is_contiguous: bool, most: int
) -> Iterator[tuple[Sizes, int]]:
    """The first that is found, and the last."""
    largest, inputs = symbol("most elements"), domain.inputs.values()
    spans = [offset_of([minus(size, ONE) for size in given.sizes], given.strides) for given in inputs] * (
        not is_contiguous
    )
    free = frozenset().union(*[fact.free for fact in obstacle.facts])
    claims = [*obstacle.facts, *[at_least(largest, count) for count in (*obstacle.elements, *spans)]]
    claims += [at_least(const(_MOST_TURNS), own) for own in free if own.payload.startswith("turn")]
    claims += [op(Kind.EQ, own, ZERO) for own in free if own.payload.startswith("spare")]
    if is_contiguous:
        claims += [
            op(Kind.EQ, *pair) for given in inputs for pair in zip(given.strides, packed(given.sizes), strict=True)
        ]
    unknowns = [largest, *domain.sizes, *domain.strides, *[own for own in obstacle.programs if own is not ZERO]]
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


def _wrap_at(sizes: Sizes, obstacle: Obstacle, domain: CallDomain) -> Wrap:
    arguments = [
        {"shape": [*x.shape], "strides": [*x.stride()], "dtype": str(x.dtype).removeprefix("torch.")}
        if isinstance(x, torch.Tensor)
        else x
        for x in domain.blanks_at(sizes, is_filled=False)
    ]
    return Wrap(arguments, obstacle.config, obstacle.launch, [sizes.get(own, 0) for own in obstacle.programs])
