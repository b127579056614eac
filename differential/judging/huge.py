"""Cases of more than 2³¹ elements. Their tensors are nearly all untouched zeros, and only some elements are judged."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import numpy as np
import psutil

from opsem.differential.cases import Case, Flaw, built
from opsem.differential.dtypes import Array, DType
from opsem.differential.generating.costs import Cost
from opsem.differential.generating.elements import Rule
from opsem.differential.generating.fills import VAST, mark_vast
from opsem.differential.generating.frames import Frame, Recipe
from opsem.differential.generating.solver import Values, formula, leaves
from opsem.differential.generating.space import Space
from opsem.differential.judging.expectation import Expectation
from opsem.differential.running.blame import described
from opsem.differential.running.harness import Harness, Request, Slot, slots_in
from opsem.differential.running.layouts import Placed
from opsem.differential.running.libraries import flattened, library_named
from opsem.differential.running.memory import free_memory, within_free_memory
from opsem.differential.running.outcomes import Outcome
from opsem.spec.sorts import REAL

LIMIT = 2**31


@dataclass
class Sampler(Harness):
    """Builds the large arguments where the kernel runs, and brings back only some elements of its first result."""

    def __call__(self, request: Request) -> Outcome:
        library, (slot, points) = library_named(self.library, self.device), request.results
        placed = {}
        for name, value in request.arguments.items():
            if type(value) is Slot:
                placed[name] = Placed.zeros(*value)
                mark_vast(placed[name].view)
            elif type(value) is np.ndarray:
                placed[name] = Placed(value, "contiguous", 0, name in self.indices)
        try:
            with within_free_memory(), library.calling([*placed.values()]):
                given = {**request.arguments, **{name: library.handed(each) for name, each in placed.items()}}
                options = {name: given.pop(name) for name in self.keywords & given.keys()}
                result = library.taken(flattened(self.kernel(*given.values(), **options))[0])
        except Exception as error:
            return Outcome(flaw=Flaw("exception", described(error)))
        if result is None or result.shape != slot.shape:
            return Outcome(
                flaw=Flaw("wrong shape", f"out should have shape {slot.shape}, not {getattr(result, 'shape', None)}")
            )
        return Outcome(result[tuple(points.T)].reshape(len(points)))


class Spots(Expectation):
    """Some elements of the first result: at its ends, and beside positions 2³¹ and 2³²."""

    def __init__(self, case: Case, precision: str) -> None:
        super().__init__(case, precision)
        self.whole: Slot = slots_in(self.slots)[0]
        size = math.prod(self.whole.shape)
        places = {(centre + k) % size for centre in (0, LIMIT // 2, LIMIT) for k in (*range(-8, 8), -4097, 4097)}
        self.points: Array = np.array([np.unravel_index(k, self.whole.shape) for k in sorted(places)], np.int64)
        self.program, self.extra_arguments = self.call.plan.entries(0), (0, self.points)
        self.slots, self.size, self.is_probe = Slot((len(places),), self.whole.dtype), len(places), False
        self.is_large = False
        self.traits = replace(self.traits, tied=())

    def request(self, case: Case) -> Request:
        def sent(value: Any) -> Any:
            return Slot(value.shape, value.dtype) if type(value) is np.ndarray and value.size > VAST else value

        return Request({name: sent(value) for name, value in case.arguments.items()}, {}, (self.whole, self.points))

    def located(self, flaw: Flaw) -> Flaw:
        if flaw.index is None:
            return flaw
        index = tuple(self.points[flaw.index[0]].tolist())
        return replace(flaw, index=index, message=re.sub(r"^out\[\d+\]", f"out{list(index)}", flaw.message))


def _sizes(frame: Frame, space: Space, dtype: DType, random: Random) -> Iterator[Values]:
    pairs = itertools.permutations(frame.dims, 2)
    for focus in (*[{a: 65_599, b: 32_771} for a, b in pairs], *[{dim: LIMIT + 9} for dim in frame.dims]):
        sizes = frame.solver.solve(frame.preferences(random, dtype, space.moves, (1,)) | focus, random, [*focus])
        if sizes is not None:
            yield sizes


def huge_cases(space: Space, dtype: DType, precision: str, random: Random) -> Iterator[Spots]:
    """One with a huge argument and one with only a huge result, where the domain and this machine allow."""
    seen, free = set(), free_memory() if psutil.LINUX else 0  # elsewhere, memory cannot be rationed
    for frame in space.typical[:6]:
        result = frame.ranked.results[0]
        if frame.variant.shortest_list < math.inf or not result.sort.is_tensor or frame.rules.derived:
            continue
        for sizes in _sizes(frame, space, dtype, random):
            counts = {slot: math.prod(frame.shape(slot, sizes)) for slot in frame.tensors}
            if not all(leaves(size) <= sizes.keys() for size in result.args[0].args):
                break
            made = math.prod(formula(size)(sizes) for size in result.args[0].args)
            has_input = max(counts.values()) > LIMIT
            is_plain = all(
                n <= VAST or (t.sort.element is REAL and frame.rules.of[t] == Rule()) for t, n in counts.items()
            )
            fits = LIMIT < max(made, *counts.values()) < 1.1 * LIMIT and made * dtype.itemsize < 0.6 * free
            if made and fits and is_plain and free and has_input not in seen:
                case = built(space.op, frame, sizes, Recipe(dtype, "vast", 0, style="ends"))
                spots = case and Spots(case, precision)
                if spots and Cost([], spots.program.terms)(sizes) < 1 << 21:
                    seen.add(has_input)
                    yield spots
