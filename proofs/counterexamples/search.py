"""The search for the smallest input that breaks one goal: Z3 proposes ranks, then sizes, each smallest first."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from opsem.proofs.core.facts import RuleError
from opsem.proofs.core.trials import Example
from opsem.proofs.counterexamples.inputs import TIED, WHOLE, Fill, counting, drawn, masked
from opsem.proofs.counterexamples.models import TooHard
from opsem.proofs.counterexamples.spaces import Box, Layout, spaces
from opsem.spec.terms import Term
from opsem.spec.traces import Trace

_MOST_LAYOUTS, _MOST_SIZES = 48, 24
_FEW_ELEMENTS, _FILLS_FOR_FEW = 4, 16

PLAIN_FILLS = (counting, masked, drawn(1, WHOLE), drawn(2, TIED))
"""Those that make a counterexample easy to read."""


def _fills(box: Box, brief: bool) -> Iterator[Fill]:
    yield from PLAIN_FILLS
    if not brief:
        if 0 < box.count <= _FEW_ELEMENTS or not box.sizes:
            yield from (drawn(seed, WHOLE, range(seed)) for seed in range(3, _FILLS_FOR_FEW))
        if solved := box.solved():
            yield solved


def candidates(
    trace: Trace, hypotheses: Sequence[Term], claim: Term, brief: bool = False
) -> Iterator[tuple[Example, list[int]]]:
    """Inputs that may meet the hypotheses and break the claim, each with the coordinates at which it may fail."""
    with suppress(TooHard, RuleError):
        for space in spaces(trace, hypotheses, claim, brief):
            for ranks in islice(space.models.ascending(space.unknowns), _MOST_LAYOUTS):
                layout = Layout(space, ranks)
                for model in islice(layout.models.ascending(layout.sizes), _MOST_SIZES):
                    box = Box(layout, model)
                    yield from ((box.example(fill), box.likely) for fill in _fills(box, brief))
