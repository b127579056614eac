"""Small inputs to test a definition on, drawn from its requirements alone, and the shrinking of one that fails."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import count, islice, takewhile

from opsem.proofs.core.facts import RuleError
from opsem.proofs.core.numbers import real
from opsem.proofs.core.trials import Example, Fault, Trials
from opsem.proofs.counterexamples.inputs import GENERIC, ON_A_CIRCLE, POSITIVE, TIED, Fill, drawn
from opsem.proofs.counterexamples.models import Wish, exactly, magnitude
from opsem.proofs.counterexamples.search import PLAIN_FILLS
from opsem.proofs.counterexamples.spaces import Box, Layout, Space, spaces
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import Kind, Term

_STEPS = 60_000
"""Of the exact interpreter, for one input: a third of a second."""
_CEILINGS = (4, 16, 256)
"""A size that cannot stay below one of these is held to the next."""
_LARGEST_BLOCK = 2_048
_MOST_REARRANGED = 24


@dataclass(frozen=True)
class _Plan:
    rank: int
    sizes: Sequence[int]
    """Each is drawn from these, and is no less than the least."""


# Sizes of 2 and 3 tell the axes apart and leave a tail. Those of 0 and 1 are empty or broadcast.
_PLANS = (
    _Plan(1, (1, 2)),
    _Plan(2, (2, 3)),
    _Plan(1, (0, 1, 2, -1)),
    _Plan(1, (2, 3, 4, 5)),
    _Plan(2, (1, 1, 2, 3)),
    _Plan(2, (0, 1, 2, -2)),
    _Plan(3, (1, 2, 2)),
    _Plan(0, (1, 2, 3, 4)),
)


def _box(layout: Layout, wanted: Mapping[Term, int], least: int, first: Sequence[Wish] = ()) -> Box | None:
    floors = [[(size, floor, None) for size in layout.sizes] for floor in range(1, least + 1)]
    top = max([*wanted.values(), 0])
    ceilings = [[(size, -most, max(most, top)) for size in layout.sizes] for most in _CEILINGS]
    model = layout.models.near(first, *floors, *ceilings, exactly(wanted))
    return None if model is None else Box(layout, model)


class Sampler:
    def __init__(self, trials: Trials) -> None:
        self.trials = trials
        self.spaces = spaces(trials.trace, trials.requirements)
        self.failing: tuple[Box, Fill] | None = None
        self.fullest: Example = {}
        """The first input that met the requirements and had elements, or else the latest that met them."""
        self.has_elements = False
        self.layouts: dict[object, Layout] = {}
        self.seen: set[object] = set()
        self.rounds = count()
        reals = [real(constant.payload) for constant in trials.constants if constant.sort is REAL]
        self.special = sorted({Fraction(0), *reals, *[-value for value in reals]})
        """Where guards tie and branches begin."""
        self.beyond = [value + side for value in self.special for side in (Fraction(-1, 2), Fraction(1, 2))]
        integers = [constant.payload for constant in trials.constants if constant.sort is INT]
        self.blocks = sorted(block for block in integers if 3 <= block <= _LARGEST_BLOCK)

    def test_one_more(self) -> None:
        """One choice of sizes, with several of the elements."""
        seed = next(self.rounds)
        with suppress(RuleError):
            box = self._drawn(seed)
            key = box and (box.layout, *box.sizes.values(), seed // len(_PLANS))
            if box and key not in self.seen:
                self.seen.add(key)
                self._fault(box, self._fills(seed))

    def test_zeros(self) -> None:
        """Each number in turn is 0. Z3 would not propose that for a divisor, since it takes x / 0 for 0."""
        for given in self.trials.trace.variables if self.fullest else ():
            if given.sort in (INT, REAL) and not self.trials.fault:
                self.trials.run({**self.fullest, given: 0 if given.sort is INT else Fraction(0)}, _STEPS)

    def _drawn(self, seed: int) -> Box | None:
        draw, plan = random.Random(seed), _PLANS[seed % len(_PLANS)]
        layout = self._layout(self.spaces[seed % len(self.spaces)], plan.rank, draw)
        if layout is None:
            return None
        wanted = {size: draw.choice(plan.sizes) for size in layout.sizes}
        if plan.rank or not self.blocks or not layout.sizes:
            return _box(layout, wanted, min(plan.sizes))
        # One size just past a constant of the definition, which may be that of a block.
        layout = self._layout(layout.space, 1, draw) or layout
        long = exactly({size: draw.choice(self.blocks) + 1 for size in draw.sample(layout.sizes, 1)})
        return _box(layout, dict.fromkeys(layout.sizes, 1), 1, long)

    def _layout(self, space: Space, rank: int, draw: random.Random) -> Layout | None:
        lengths = [unknown for unknown in space.unknowns if unknown.kind is Kind.LEN]
        wanted = {u: rank if u in lengths else draw.randint(-rank, max(rank - 1, 0)) for u in space.unknowns}
        ceilings = [[(unknown, None, most) for unknown in lengths] for most in range(max(rank, 1), rank + 3)]
        ranks = space.models.near(*ceilings, exactly(wanted)) if wanted else {}
        if ranks is None:
            return None
        key = space, *ranks.values()
        if key not in self.layouts:
            self.layouts[key] = Layout(space, ranks)
        return self.layouts[key]

    def _fills(self, seed: int) -> list[Fill]:
        integers = range(-1, 4) if seed % 2 else range(3)
        rarer: list[Sequence[Fraction | int]] = [(0,), self.beyond, POSITIVE, (0, 0, 1)]
        pools = [GENERIC, self.special if seed % 2 else TIED, rarer[seed % len(rarer)]]
        return [drawn(3 * seed + k, pool, integers) for k, pool in enumerate(pools)]

    def _fault(self, box: Box, fills: Sequence[Fill]) -> Fault | None:
        """The first that one of the fills shows, and that the trials keep."""
        trials = self.trials
        for fill in fills:
            before = trials.met, trials.too_large
            fault = trials.run(box.example(fill), _STEPS)
            for wishes in ([fill, drawn(0, POSITIVE, (0, 1))], [drawn(0, ON_A_CIRCLE), fill]):
                is_unmet = (trials.met, trials.too_large) == before and not fault
                if not is_unmet or (mended := box.solved(*wishes)) is None:
                    break
                fill, fault = mended, trials.run(box.example(mended), _STEPS)
            if trials.met > before[0] and not self.has_elements:
                self.fullest, self.has_elements = box.example(fill), box.count > 0
            if fault and fault is trials.fault:
                self.failing = box, fill
                return fault
            if trials.too_large > before[1] or not any(given.sort is not INT for given in box.sized):
                break
        return None

    def shrink(self) -> None:
        """Lower ranks first, then one size at a time, then plainer elements."""
        if self.failing is None:
            return
        self._lower_ranks(self.failing[0])
        while any(self._is_wrong(box) for box in self._smaller(self.failing[0])):
            pass
        any(map(self._is_wrong, self._with_fewer_elements(self.failing[0])))
        self._fault(self.failing[0], PLAIN_FILLS)

    def _is_wrong(self, box: Box | None) -> bool:
        fills = [*([self.failing[1]] if self.failing else []), *PLAIN_FILLS, drawn(0, GENERIC)]
        return box is not None and self._fault(box, fills) is not None

    def _lower_ranks(self, failing: Box) -> None:
        space = spaces(self.trials.trace, self.trials.requirements)[self.spaces.index(failing.space)]
        for ranks in islice(space.models.ascending(space.unknowns), len(_PLANS)):
            if magnitude(ranks) >= magnitude(failing.layout.ranks):
                return
            layout = Layout(failing.space, ranks)
            for size in (2, 3) if layout.sizes else (1,):
                if self._is_wrong(_box(layout, dict.fromkeys(layout.sizes, size), 1)):
                    return

    def _with_fewer_elements(self, box: Box) -> list[Box]:
        """Among the first few choices of sizes, which one size at a time may not reach."""
        layout, most = box.layout, magnitude(box.sizes)
        boxes = (Box(layout, model) for model in islice(layout.models.ascending(layout.sizes), _MOST_REARRANGED))
        found = takewhile(lambda other: magnitude(other.sizes) <= most, boxes)
        return sorted((other for other in found if other.count < box.count), key=lambda other: other.count)

    def _smaller(self, box: Box) -> Iterator[Box | None]:
        no_larger = {size: (size, min(value, 0), max(value, 0)) for size, value in box.sizes.items()}
        for size, value in box.sizes.items():
            nearer = [0, int(value / 2), value - (1 if value > 0 else -1)] if value else []
            for smaller in dict.fromkeys(nearer):
                needs = {**no_larger, size: (size, smaller, smaller)}
                model = box.layout.models.near(exactly(box.sizes), needs=needs.values())
                yield None if model is None else Box(box.layout, model)
