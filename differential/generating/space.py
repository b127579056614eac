"""The frames of an operator within a domain, and sizes for them that keep to a budget."""

import math
import operator
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache, reduce
from random import Random

from opsem.differential.dtypes import DType, dtype_named, is_float
from opsem.differential.errors import UsageError
from opsem.differential.generating.domain import Domain, Variant, unnarrowed, variants
from opsem.differential.generating.fills import EXTREMES, FILLS
from opsem.differential.generating.frames import Frame, is_axis, ranks_of
from opsem.differential.generating.solver import Values
from opsem.differential.operators import parameter_name, probed_of
from opsem.differential.traits import traits
from opsem.reference.dtypes import accepted_dtypes
from opsem.spec import Expr, Operator
from opsem.spec.ranked import Layout
from opsem.spec.sorts import REAL, tensor_of
from opsem.spec.terms import Term, subterms

SMALL = (1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7, 8)
_SHARES = {0: 2, 1: 4, 2: 8, 3: 8, 4: 5, 5: 2}
"""How many layouts of each rank are taken for every one of a higher rank."""
_NODES_A_FRAME = 45
"""Where frames have larger terms than this on average, fewer are planned."""
_COSTLY_FRAME = 1 << 19
"""If its smallest case costs more, as a whole network's does, its other cases stay near that."""
_FOR_MOVES = ("counting", "any bits", "normal", "specials", "limits")
_FOR_TRUTHS = ("normal", "counting", "integers", "equal", "limits")

_frame = lru_cache(maxsize=1 << 11)(Frame)


def _with_ranks(variant: Variant, domain: Domain) -> Variant:
    """Ranks that name no tensor hold for each tensor that can have one of them, the first first."""
    if domain.ranks is None:
        return variant
    random, ranks = Random(0), ranks_of(variant.trace)
    tensors = [slot for slot in ranks.slots if slot.sort.is_tensor]
    is_named = isinstance(domain.ranks, Mapping)
    for slot in tensors:
        name = parameter_name(slot)
        allowed = domain.ranks.get(name) if isinstance(domain.ranks, Mapping) else domain.ranks
        if allowed is not None and (is_named or slot not in ranks.cotangents):
            narrowed = variant.also(reduce(operator.or_, [Expr(slot).rank == rank for rank in allowed]))
            if is_named or slot is tensors[0] or ranks_of(narrowed.trace).drawn(max(allowed), 0, random):
                variant = narrowed
    return variant


class Space:
    def __init__(self, op: Operator, domain: Domain, seed: int, most: int, top: int) -> None:
        """At most `most` frames, with ranks up to `top` unless the requirements need more."""
        self.op, self.domain, self._seed, self._most, self._top = op, domain, seed, most, top
        self.probed = probed_of(op)
        if self.probed:  # the example's own rank, and one more
            self._top = max(top, 1 + max(self.probed.description.ranks.values()))
        self._variants = [_with_ranks(variant, domain) for variant in variants(op, domain)]
        traces = [unnarrowed(variant.trace) for variant in self._variants]
        self.traits, self.takes = [*map(traits, traces)], max(map(accepted_dtypes, traces))
        self.moves = all(found.moves for found in self.traits)
        self.simplest = self._drawn(5, 2) or self.frames
        """A few frames of low rank. Most faults show in them, before the rest have been planned."""
        if not self.simplest:
            needs = "; ".join(dict.fromkeys(r.label for r in traces[0].requirements if not r.implicit)) or "nothing"
            own = f"shapes={dict(domain.shapes)} and " if domain.shapes else ""
            raise UsageError(f"no arguments fit {own}the narrowed domain and what {op.name} requires ({needs})")
        self.has_values = any(slot.sort is tensor_of(REAL) for each in self._variants for slot in each.trace.variables)

    @cached_property
    def frames(self) -> list[Frame]:
        return self._drawn(self._most, self._top)

    @cached_property
    def typical(self) -> list[Frame]:
        """The frames with the most usual ranks first: 2, 1, 3, 0, 4 and so on."""
        return sorted(self.frames, key=lambda frame: abs(frame.rank - 1.6))

    def _drawn(self, most: int, top: int) -> list[Frame]:
        each, random = self._variants, Random(self._seed)
        levels: dict[int, dict[tuple[Variant, Layout], None]] = {}
        for rank in range(top + 1):
            share = 0 if rank == 0 else (2 * most if rank == 2 else most) // len(each)
            for turn in range(max(2, 2 * rank, share)):
                for k, variant in enumerate(each):  # each starts at another axis, as only the first few are taken
                    ranks = ranks_of(variant.trace)
                    layout = ranks.drawn(rank, turn, random, k)
                    if layout is not None and (rank < 4 or variant.shortest_list > 1):
                        levels.setdefault(ranks.top(layout), {})[variant, layout] = None
        ordered = [(k / _SHARES.get(rank, 1), rank, key) for rank in levels for k, key in enumerate(levels[rank])]
        frames: list[Frame] = []
        nodes = 0  # planning a frame costs in proportion to its term
        for *_, key in sorted(ordered, key=lambda entry: entry[:2]):
            if len(frames) < max(
                most if nodes < _NODES_A_FRAME * most else most // 3, len(each) + 3 * bool(self.probed)
            ):
                frame = _frame(*key)
                nodes += len([*subterms(frame.ranked.results)])
                if frame.least_cost < math.inf:
                    frames.append(frame)
        # With every axis at least 64, say, rank 5 is out of reach.
        reach = max(1 << 18, 4 * min([frame.least_cost for frame in frames], default=0))
        return sorted([frame for frame in frames if frame.least_cost <= reach], key=lambda frame: frame.rank)

    def below(self, frame: Frame) -> list[Frame]:
        """The frames to shrink into."""
        return self.simplest if frame in self.simplest else [*dict.fromkeys([*self.simplest, *self.frames])]

    def require_dtype(self, name: str) -> None:
        if dtype_named(name) not in self.takes:
            raise UsageError(f"dtypes: {self.op.name} takes {self.takes.name.lower()}, not {name}")

    def fills(self, dtype: DType, finite: bool) -> list[str]:
        own = [*self.probed.fills] if self.probed is self.op and self.probed else []
        if dtype.kind == "b":
            return list(_FOR_TRUTHS)
        if not self.has_values:
            return ["normal", *own]
        kind = "f" if is_float(dtype) else "i"
        names = [name for name in (_FOR_MOVES if self.moves else FILLS) if kind in FILLS[name].kinds]
        names = [name for name in names if not FILLS[name].is_reserved]
        names[1:1] = [*own, EXTREMES] if self.probed and not self.probed.is_strict else []
        # Arithmetic may flush subnormals, and an equivalent formula may overflow where the definition does not.
        unfair = {"any bits", "specials"} if kind == "f" and not self.moves else set()
        if not all(found.is_single for found in self.traits):
            unfair.add("near the limit")
            if any(found.reuses_folds for found in self.traits):
                unfair |= {"all huge"} if dtype.name == "float16" else {"all huge", "huge"}
        return [name for name in names if name not in unfair and (FILLS[name].is_finite or not finite or kind == "i")]

    def widened(self, frame: Frame, sizes: Values, focus: Mapping[Term, int], random: Random) -> Values:
        """With more on each other axis that adds nothing to the cost: a long table deserves many look-ups."""
        most = 1.05 * frame.cost(sizes)
        for dim in frame.dims:
            if dim not in focus and is_axis(dim):
                wider = frame.solver.solve(sizes | {dim: 21}, random, [*focus, dim])
                if wider and frame.cost(wider) <= most and all(wider[other] >= sizes[other] for other in frame.dims):
                    sizes = wider
        return sizes

    def sized(
        self, frame: Frame, focus: Mapping[Term, int], pool: Sequence[int], budget: float, dtype: DType, random: Random
    ) -> Values | None:
        """Sizes as in `focus`, and otherwise from `pool`. The others give way to the budget first."""
        room = 2 if frame.least_cost > _COSTLY_FRAME else 8
        budget = budget * min(max(1, frame.least_cost / 8), 8) + room * frame.least_cost
        for turn, smaller in enumerate((pool, (2, 2, 3), (2,), (1, 1, 2), *[(1,)] * 9)):
            if turn > 4:
                focus = {dim: size // 2 | 1 for dim, size in focus.items()}
            sizes = frame.solver.solve(
                frame.preferences(random, dtype, self.moves, smaller) | {**focus}, random, [*focus]
            )
            if sizes is not None and (cost := frame.cost(sizes)) <= budget:
                # A stride far beyond every axis shows nothing new, and some libraries take minutes over it.
                return sizes if all(sizes[dim] <= max(cost, 300) for dim in focus) else None
        return None
