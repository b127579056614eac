"""Which cases a check runs, and in what order: the core first, then a few of every kind, and small before large."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from random import Random

from opsem.differential.cases import Case
from opsem.differential.dtypes import DType, converted, dtype_named
from opsem.differential.efforts import EFFORTS
from opsem.differential.generating.builder import Batch, CaseBuilder
from opsem.differential.generating.fills import INDEX_STYLES
from opsem.differential.generating.frames import Frame, Recipe, is_axis
from opsem.differential.generating.solver import Values
from opsem.differential.generating.space import Space
from opsem.differential.generating.stages import LONG_FILLS, Stages
from opsem.differential.generating.steps import BESIDE, CORE_SIZES, ROOMY, Core, Step
from opsem.differential.operators import ProbedOperator
from opsem.differential.running.memory import free_memory
from opsem.differential.settings import Settings
from opsem.spec import Operator

EXAMPLE, EXAMPLE_SHAPES = "the example itself", "the example's shapes"
_BYTES_AN_ENTRY = 64
"""What a large case takes: its tensors and their copies, and two runs of the oracle in float64."""
_CHEAP = 1 << 22
"""A case that costs more is not repeated without need."""
_STAND_IN = 8
"""Shapes that only stand for the example's prove less, so they may cost only this fraction as much."""
_HARD_STEPS = 1 + len(INDEX_STYLES)
"""Enough for each style of indices to come round."""
_LONG_SIZES = (8203, 65551)
"""Past the largest usual block, and past 16 bits. The first also shows how a kernel's time grows."""


def _departures(op: ProbedOperator, frame: Frame) -> int:
    """In how many ranks and choices a frame differs from the example."""
    ranks = {slot.payload: len(frame.sizes[slot]) for slot in frame.tensors}
    options = [
        value is not op.example[name] and repr(value) != repr(op.example[name])
        for name, value in frame.variant.trace.options.items()
    ]
    options += [p.is_choice(op.example.get(p.name)) for p in op.parameters if p.name not in frame.variant.trace.options]
    return sum(ranks.get(name) != rank for name, rank in op.description.ranks.items()) + sum(options)


class Schedule:
    def __init__(self, space: Space, settings: Settings, dtype: DType, random: Random) -> None:
        self.space, self.settings, self.dtype, self.random = space, settings, dtype, random
        self.effort = EFFORTS[settings.effort]
        self.fills = space.fills(dtype, settings.finite)
        self.builder = CaseBuilder(space, settings, dtype, random)
        self._stages = Stages(space, self.effort, dtype, self.fills, random)
        self.example_shapes: dict[str, tuple[int, ...]] | None = None
        """The shapes that stood for the example's."""
        self.excludes_example = False
        """Whether the narrowed domain leaves those out."""
        self.is_example_whole = False
        self.position = 0.0
        """The part of its steps that it has given out."""
        self._large: list[tuple[Frame, Values]] = []

    def __iter__(self) -> Iterator[Batch]:
        return itertools.chain(self.first(), self.hard(), self.rest())

    def first(self) -> Iterator[Batch]:
        """What no check may pass without. Each part is planned when it is reached, as most faults show in the first."""
        return self._batches(self._own_shapes() if self.space.domain.shapes else self._core_steps())

    def again(self, need: str) -> Iterator[Batch]:
        """For what the first cases of a reference have left undecided."""
        probed = self.space.probed
        if need == EXAMPLE_SHAPES:  # a large case has had values of either sign only, on which a logarithm is NaN
            fills = self._among(["positive"])
            return self._batches(Step(frame, fills, sizes=sizes, need=need) for frame, sizes in self._large)
        return self._batches(self._core.again(need, probed.example, self.effort.example) if probed else ())

    def hard(self) -> Iterator[Batch]:
        """Every kind of value, the sizes 1 and 0, and very long axes."""
        is_early = self.effort.starts_wide or self.settings.seconds is not None
        return self._batches(self._extreme_steps() if is_early and not self.space.domain.shapes else ())

    def rest(self) -> Iterator[Batch]:
        return self._batches(self._more_at_own_shapes() if self.space.domain.shapes else self._other_steps())

    def ordinary(self, count: int) -> Iterator[Batch]:
        """Small cases, for a bias that only shows over many."""
        frame = self._core.frame
        for _ in range(count // 8):
            if sizes := self._core.nearest({}, 8 * frame.least_cost + 1500, ROOMY):
                yield from self.builder.batches(Step(frame, self._among(["positive", "normal"]) * 4, sizes=sizes))

    def _batches(self, steps: Iterable[Step]) -> Iterator[Batch]:
        return (batch for step in steps for batch in self.builder.batches(step))

    def _among(self, fills: Sequence[str]) -> list[str]:
        """A fill that these values cannot have gives way to one that they can."""
        return [fill if fill in self.fills else self.fills[0] for fill in fills]

    @cached_property
    def _core(self) -> Core:
        if probed := self.space.probed:
            return Core(self.space, min(self.space.frames, key=partial(_departures, probed)), self.dtype, self.random)
        major = self._stages.dims[0]
        usual = [frame for frame, _ in major if frame.rank != 1] or [frame for frame, _ in major]
        return Core(self.space, (usual or self.space.frames)[0], self.dtype, self.random)

    def _core_steps(self) -> Iterator[Step]:
        # A fault at the example's own ranks is the one to show first.
        frames = [self._core.frame] if self.space.probed else self.space.simplest[::-1]
        for k, frame in enumerate(frames):  # the first few calls are a kernel's start-up
            yield Step(frame, ["normal"] * (1 if k else 3), pool=ROOMY)
        has_functions = not (self.space.moves or self.space.traits[0].is_polynomial) and "positive" in self.fills
        fills = ["normal", "positive", "fractions"] if has_functions else self._among(["normal", "integers"])
        yield from self._hard_steps()
        yield from self._core.sizes(fills, self.builder.ceiling)
        if self.space.probed:
            yield from (Step(frame, ["normal"], pool=ROOMY) for frame in self.space.simplest[::-1])
            yield from self._example_steps(self.space.probed)

    def _hard_steps(self) -> Iterator[Step]:
        """The report promises a reference's hard cases, so no clock may cut them off."""
        probed = self.space.probed
        if probed is None or probed.is_strict:
            return
        fills = [fill for fill in probed.fills if fill in self.fills]
        for _ in range(_HARD_STEPS if fills or probed.description.structures else 0):
            yield Step(self._core.frame, ["normal", *fills], pool=ROOMY)

    def _example_steps(self, op: ProbedOperator) -> Iterator[Step]:
        core, frame, example = self._core, self._core.frame, op.example
        preferences, own = core.preferences_for(example), [slot for slot in frame.tensors if slot.payload in example]

        def is_example(sizes: Values | None) -> bool:
            return sizes is not None and all(frame.shape(slot, sizes) == example[slot.payload].shape for slot in own)

        sizes, most = core.nearest(preferences, math.inf), min(self.effort.example, free_memory() / _BYTES_AN_ENTRY)
        self.excludes_example = not is_example(sizes)
        if sizes is not None and frame.cost(sizes) > most:
            sizes = core.nearest(preferences, most / _STAND_IN)
        if sizes is None:
            return
        self.example_shapes = {slot.payload: frame.shape(slot, sizes) for slot in own}
        self.is_example_whole = is_example(sizes)
        self._large.append((frame, sizes))
        is_cheap = frame.cost(sizes) <= _CHEAP and not op.is_strict
        if self.is_example_whole and op.has_values and is_cheap and op is self.space.op and not self.settings.build:
            recipe = Recipe(self.dtype, "normal", 0, index_dtype=dtype_named(self.settings.index_dtypes[0]))
            values = {slot: converted(example[slot.payload], frame.dtype(slot, recipe)) for slot in own}
            yield Step(frame, ["normal"], sizes=sizes, need=EXAMPLE, values=frame.resized(sizes, recipe, values))
        yield Step(frame, self._first_fills(frame, sizes), sizes=sizes, need=EXAMPLE_SHAPES)

    def example_text(self) -> str:
        shapes = ", ".join(f"{name} {shape}" for name, shape in (self.example_shapes or {}).items())
        if self.is_example_whole:
            return f"tried the example's shapes: {shapes}"
        limit = "nearest that the options allow" if self.excludes_example else "largest like them that fit"
        return f"not covered: the example's shapes; tried the {limit}: {shapes}"

    def _first_fills(self, frame: Frame, sizes: Values) -> list[str]:
        """A second call of one shape shows how much of the first was compiling."""
        is_large = frame.cost(sizes) > _CHEAP
        return self._among(["normal"] if is_large and self.settings.seconds is None else ["normal", "positive"])

    def _own_shapes(self) -> Iterator[Step]:
        frame = self.space.frames[0]
        if sizes := Core(self.space, frame, self.dtype, self.random).nearest({}, math.inf):
            self._large.append((frame, sizes))
            shapes = ", ".join(f"{name} {shape}" for name, shape in self.space.domain.shapes.items())
            yield Step(frame, self._first_fills(frame, sizes), sizes=sizes, need=shapes)

    def _more_at_own_shapes(self) -> Iterator[Step]:
        count = self.effort.own_fills
        for k, frame in enumerate(self.space.frames[: max(2, count // 3)]):
            fills = (
                ["normal", *self._stages.next_fills(1, LONG_FILLS)]
                if k
                else self._stages.next_fills(count - 1, LONG_FILLS)
            )
            yield Step(frame, [*dict.fromkeys(fills)], budget=math.inf)
        yield from self._combs_at_large()

    def _combs_at_large(self) -> Iterator[Step]:
        for frame, sizes in self._large if self.effort.starts_wide else ():
            yield from Core(self.space, frame, self.dtype, self.random).combs(sizes, 128)

    def _extreme_steps(self) -> Iterator[Step]:
        core = self._core
        yield from (Step(core.frame, self.fills[k : k + 4], pool=ROOMY) for k in range(0, len(self.fills), 4))
        yield from (Step(frame, ["normal"], {dim: n}, BESIDE) for n in (1, 0) for frame, dim in self._stages.dims[0])
        # An operator's check has no clock, so its long axes can wait for their turn.
        reached = {dim: CORE_SIZES[-1] for dim in core.frame.dims if is_axis(dim) and self.space.probed}
        for size, dim in itertools.product(_LONG_SIZES, reached):
            sizes = core.nearest({dim: size}, _CHEAP)
            if sizes is not None and sizes[dim] > reached[dim] and not core.frame.gives_nothing(sizes):
                reached[dim] = sizes[dim]
                yield Step(core.frame, self._among(["normal"]), sizes=sizes)

    def _other_steps(self) -> Iterator[Step]:
        core = self._core
        if self.space.probed and self.effort.starts_wide:
            yield from core.beside(self.space.probed.example, 4 * self.effort.budget)
        if not self.space.moves:
            yield from core.wide(max(self.effort.budget, 1 << 14))
            yield from core.long_sums(is_brief=True)
        timed = self._stages.timed()
        for frame, sizes in self._large:  # the example's shapes get fewer values the larger they are
            count = min(self.effort.own_fills, int((1 << 23) // frame.cost(sizes)))
            timed.append((0.2, Step(frame, [*dict.fromkeys(self._stages.next_fills(count, LONG_FILLS))], sizes=sizes)))
        for k, (_, step) in enumerate(sorted(timed, key=lambda entry: entry[0])):
            self.position = k / len(timed)
            yield step
        if self.effort.starts_wide:
            yield from itertools.chain(core.long_sums(is_brief=False), self._combs_at_large())

    def example(self) -> Case:
        """Arguments with the right names, to try a kernel's signature on."""
        return Case(self.space.op, self.space.simplest[0].variant.sources, convention=self.space.domain.convention)

    def gaps(self) -> Iterator[str]:
        """What it has had to leave out."""
        yield from self.builder.gaps()
        for dim, size in self._core.cut_short.items() if "_core" in vars(self) else ():
            longest = max([size, *[sizes[dim] for frame, sizes in self._large if frame is self._core.frame]])
            yield f"{dim} above {longest:,}, which would cost too much"


def schedules(
    op: Operator, settings: Settings, dtypes: Sequence[str], is_autograd: bool = False
) -> Iterator[tuple[str, list[Schedule]]]:
    """For each dtype, a schedule for the whole domain and then one for each of the user's own shapes."""
    effort = EFFORTS[settings.effort]
    domains = settings.domains(op, is_autograd)
    spaces = [Space(op, domain, settings.seed, effort.frames, effort.top_rank) for domain in domains]
    for name in dtypes:
        spaces[0].require_dtype(name)
    for name in dtypes if spaces[0].has_values else dtypes[:1]:
        yield (
            name,
            [Schedule(space, settings, dtype_named(name), Random(f"{settings.seed} {name}")) for space in spaces],
        )
