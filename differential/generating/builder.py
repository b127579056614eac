"""From a step to its cases: the sizes that it leaves open, the values, and the memory layouts."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from random import Random
from typing import NamedTuple

from opsem.differential.cases import OUT, Case, built
from opsem.differential.dtypes import DType, dtype_named
from opsem.differential.efforts import EFFORTS
from opsem.differential.generating.fills import INDEX_STYLES, OVERLAPPING
from opsem.differential.generating.frames import Frame, Recipe
from opsem.differential.generating.solver import Values
from opsem.differential.generating.space import Space
from opsem.differential.generating.steps import BESIDE, Step
from opsem.differential.settings import Settings

_SMALL_STEP = 6000
"""Up to this budget, a step's cases are cheap enough to be tried in several layouts."""
_CHEAP_FRAME = 2000
"""A frame whose smallest case costs more gets only a share of its steps."""
_SLOW_CASE, _SLOW_ELEMENT = 0.25, 1e-5
"""A definition is too slow for a case that takes more seconds than both: in all, and for each element."""


class Batch(NamedTuple):
    """One case in several layouts, which share their expected result."""

    cases: list[Case]
    need: str | None
    """What it covers, if no check may pass without that."""


class CaseBuilder:
    def __init__(self, space: Space, settings: Settings, dtype: DType, random: Random) -> None:
        self.space, self.settings, self.dtype, self.random = space, settings, dtype, random
        self.effort = EFFORTS[settings.effort]
        self.allows: Callable[[Frame, Values, bool], bool] = lambda _frame, _sizes, _is_needed: True
        """Whether there is time for a case of these sizes."""
        self.reuses_shapes: Callable[[], bool] = lambda: False
        self.needs: dict[str, None] = {}
        """What the steps so far have had to cover."""
        self.ceiling = math.inf
        """The cost beyond which the definition has proved too slow."""
        self.unbuilt = 0
        """How many cases were dropped because no elements were found for them."""
        self.unheld = 0
        """How many were dropped because their results would not fit in memory."""
        self.refused = 0
        """How many were dropped because the reference does not take them."""
        self._plain = "contiguous" if "contiguous" in settings.layouts else settings.layouts[0]
        self._layouts = [layout for layout in settings.layouts if layout not in (self._plain, "broadcast", OVERLAPPING)]
        self._layout_turns = itertools.cycle(self._layouts)
        self._style_turns = itertools.cycle(("uniform", *INDEX_STYLES))
        self._visited: set[Frame] = set()
        self._reusable: list[tuple[Frame, Values]] = []

    def batches(self, step: Step) -> Iterator[Batch]:
        (frame, sizes), random = self._sized(step), self.random
        if step.need:
            self.needs[step.need] = None
        if sizes is None or (step.sizes and not step.need and frame.cost(sizes) > self.ceiling):
            return
        is_plain = step.sizes is not None or self.reuses_shapes()
        is_small = step.budget <= _SMALL_STEP and not is_plain
        may_repeat = is_small and "broadcast" in self.settings.layouts
        longest = [max((0, *frame.shape(slot, sizes))) for slot in frame.values]
        leads = [k for k, length in enumerate(longest) if is_small or length == max(longest)] or [0]
        for k, fill in enumerate(step.fills):
            if fill == OVERLAPPING and fill not in self.settings.layouts:
                continue
            if not self.allows(frame, sizes, step.need is not None):
                return
            style = "ends" if k == 0 and not is_small else next(self._style_turns)
            if fill == "equal":
                style = "equal"
            elif style == "equal" and step.sizes:  # a case that a pass needs must read more than one place
                style = "uniform"
            recipe = Recipe(
                self.dtype,
                fill,
                random.getrandbits(60),
                random.choice(leads) if step.lead is None else step.lead,
                style,
                dtype_named(random.choice(self.settings.index_dtypes[: 1 if step.need else None])),
                repeats=may_repeat and fill in ("normal", "counting") and random.random() < 0.2,
                turn=k,
            )
            case = built(self.space.op, frame, sizes, recipe, step.values)
            if case is None:
                self.unbuilt += 1
                continue
            layouts = [self._plain] if is_plain else self._next_layouts(is_small, recipe.repeats)
            yield Batch([self._laid_out(case, layout) for layout in layouts], step.need)
        if step.sizes is not None and frame.cost(sizes) <= 8 * frame.least_cost + self.effort.budget:
            self._reusable.append((frame, sizes))

    def _sized(self, step: Step) -> tuple[Frame, Values | None]:
        frame, random = step.frame, self.random
        if step.sizes is not None:
            return frame, step.sizes
        if self.reuses_shapes() and self._reusable:
            return self._reused(max(step.focus.values(), default=0))
        least_share = 0.25 if frame.variant.given or self.space.probed else 0.02  # weights make every case large
        if frame in self._visited and random.random() > max(_CHEAP_FRAME / frame.least_cost, least_share):
            return frame, None
        self._visited.add(frame)
        for _ in range(4):  # a long axis is wasted on an empty result
            sizes = self.space.sized(frame, step.focus, step.pool, min(step.budget, self.ceiling), self.dtype, random)
            if sizes is None or step.pool is not BESIDE or not frame.gives_nothing(sizes):
                break
        if sizes is not None and len(step.focus) == 1 and step.budget > _SMALL_STEP:
            sizes = self.space.widened(frame, sizes, step.focus, random)
        return frame, sizes

    def _reused(self, length: int) -> tuple[Frame, Values]:
        """The earlier sizes whose longest axis is nearest to this length."""

        def distance(earlier: tuple[Frame, Values]) -> int:
            frame, sizes = earlier
            return int(abs(max([sizes[dim] for dim in frame.dims], default=0) - length))

        return min(self.random.sample(self._reusable, len(self._reusable)), key=distance)

    def _next_layouts(self, is_small: bool, repeats: bool) -> list[str]:
        """A small case is tried in the plain layout and in others. A large one is tried once."""
        others = [*itertools.islice(self._layout_turns, self.effort.layouts if is_small else 1)]
        if is_small:
            return [self._plain, *["broadcast"] * repeats, *others[: len(self._layouts)]]
        return others if others and self.random.random() < 0.3 else [self._plain]

    def _laid_out(self, case: Case, layout: str) -> Case:
        """With the layout for all the tensors, or for one."""
        own = self.space.probed.layouts_for(case.origin.recipe.fill) if self.space.probed and case.origin else {}
        if layout == "contiguous" or OVERLAPPING in own.values():
            return replace(case, layouts=own) if own else case
        names = [*dict.fromkeys(name for name, _ in case.tensors()), *[OUT] * self.settings.out]
        chosen = names if len(names) < 2 or self.random.random() < 0.5 else [self.random.choice(names)]
        written = (OUT, *case.convention.written) if layout == "broadcast" else ()
        kept = (*written, *(self.space.probed.contiguous if self.space.probed else ()))
        layouts = {
            name: layout if name in chosen and name not in kept else own.get(name, self._plain) for name in names
        }
        return replace(case, layouts={name: each for name, each in layouts.items() if each != "contiguous"})

    def is_too_slow(self, case: Case, seconds: float) -> bool:
        """A definition may cost far more than its sizes suggest. Larger cases would then take hours."""
        if seconds < _SLOW_CASE or case.origin is None or self.space.domain.shapes:
            return False
        if self.space.probed:  # a reference's cost is known, and a clock ends its cases
            return False
        cost = case.origin.frame.cost(case.origin.sizes)
        return cost > _CHEAP_FRAME and seconds > _SLOW_ELEMENT * cost

    def took(self, case: Case, seconds: float) -> None:
        if case.origin and self.is_too_slow(case, seconds):
            self.ceiling = min(self.ceiling, case.origin.frame.cost(case.origin.sizes) // 2)

    def gaps(self) -> Iterator[str]:
        """What it has had to leave out."""
        if self.ceiling < math.inf:
            yield f"cases of over {self.ceiling:,.0f} elements, on which the definition is too slow"
        if self.unbuilt:
            yield f"{self.unbuilt} {self.dtype} cases, for whose sizes no valid elements were found"
        if self.refused:
            yield f"{self.refused} {self.dtype} cases, which the reference does not take"
        if self.unheld:
            yield f"{self.unheld} {self.dtype} cases, which are too large for this machine"
