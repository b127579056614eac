"""Which cases a check runs, and in what order: the core first, then a few of every kind, and small before large."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from random import Random
from typing import NamedTuple

from opsem.differential.cases import OUT, Case, built
from opsem.differential.dtypes import DType, dtype_named, is_float
from opsem.differential.efforts import EFFORTS
from opsem.differential.generating.fills import INDEX_STYLES
from opsem.differential.generating.frames import Frame, Recipe, is_axis
from opsem.differential.generating.solver import Values
from opsem.differential.generating.space import SMALL, Space
from opsem.differential.generating.steps import BESIDE, ROOMY, Core, Step
from opsem.differential.operators import ImportedOperator, forward_of
from opsem.differential.running.memory import free_memory
from opsem.differential.settings import Settings
from opsem.spec import Operator
from opsem.spec.terms import Term

_DISTINCT = (2, 3, 4, 5, 6, 7)

_SIZE_FILLS = ("normal", "integers", "negative", "sparse", "counting", "limits")
"""What shows a lost block or tail."""
_LONG_FILLS = (
    *("integers", "equal", "nan last", "sparse", "spikes", "negative", "normal", "nan inside", "sparse and wide"),
    *("positive", "counting", "ties", "masked", "nan first", "ramp", "inf last", "any bits", "close integers"),
)
"""What shows a narrow accumulator, or a path that only long inputs take."""


_BYTES_AN_ENTRY = 64
"""What a large case takes: its tensors and their copies, and two runs of the oracle in float64."""


class Batch(NamedTuple):
    """One case in several layouts, which share their expected result."""

    cases: list[Case]
    need: str | None
    """What it covers, if no check may pass without that."""


class _Stage(NamedTuple):
    """Steps of one kind, spread evenly over a part of the run. `start` and `span` are shares of the whole."""

    start: float
    span: float
    steps: list[Step]

    def timed(self) -> list[tuple[float, Step]]:
        return [(self.start + k / len(self.steps) * self.span, step) for k, step in enumerate(self.steps)]

    def thinned(self, factor: float, least: int | None = None) -> _Stage:
        """With one step in `factor`, but no fewer than `least`."""
        factor = min(factor, max(1, len(self.steps) / least)) if least else factor
        return self._replace(steps=[self.steps[int(k * factor)] for k in range(math.ceil(len(self.steps) / factor))])


_Dims = list[tuple[Frame, Term]]


class Schedule:
    def __init__(self, space: Space, settings: Settings, dtype: DType, random: Random) -> None:
        self.space, self.settings, self.dtype, self.random = space, settings, dtype, random
        self.effort = EFFORTS[settings.effort]
        self.fills = space.fills(dtype, settings.finite)
        self.unbuilt = 0
        """How many cases were dropped because no entries were found for them."""
        self.unheld = 0
        """How many were dropped because their results would not fit in memory."""
        self.ceiling = math.inf
        """The cost beyond which the definition has proved too slow."""
        self._visited: set[Frame] = set()
        self._turns: dict[Sequence[str], Iterator[str]] = {}
        self._plain = "contiguous" if "contiguous" in settings.layouts else settings.layouts[0]
        self._layouts = [layout for layout in settings.layouts if layout not in (self._plain, "broadcast")]
        self._is_half = 2 in [
            each.itemsize for each in (dtype, *space.domain.convention.dtypes.values()) if is_float(each)
        ]
        self._starts_wide = self.effort.starts_wide or settings.seconds is not None
        self._can_repeat = "broadcast" in settings.layouts
        self.allows: Callable[[Frame, Values, bool], bool] = lambda _frame, _sizes, _is_needed: True
        """Whether there is time for a case of these sizes."""
        self.reuses_shapes: Callable[[], bool] = lambda: False
        self.needs: dict[str, None] = {}
        """What the steps so far have had to cover."""
        self.refused = 0
        """How many cases were dropped because the reference does not take them."""
        self.example_shapes: dict[str, tuple[int, ...]] | None = None
        """The shapes that stood for the example's."""
        self.excludes_example = False
        """Whether the narrowed domain leaves those out."""
        self._is_example_whole = False
        self._chosen: list[tuple[Frame, Values]] = []
        self._large: list[tuple[Frame, Values]] = []

    def __iter__(self) -> Iterator[Batch]:
        return itertools.chain(self.first(), self.rest())

    def first(self) -> Iterator[Batch]:
        """What no check may pass without. Each part is planned when it is reached, as most faults show in the first."""
        return self._batches(self._own_shapes() if self.space.domain.shapes else self._core_steps())

    def rest(self) -> Iterator[Batch]:
        return self._batches(self._more_at_own_shapes() if self.space.domain.shapes else self._other_steps())

    def ordinary(self, count: int) -> Iterator[Batch]:
        """Small cases, for a bias that only shows over many."""
        frame = self._core.frame
        for _ in range(count // 8):
            if sizes := self._core.nearest({}, 8 * frame.least_cost + 1500, ROOMY):
                yield from self._cases(Step(frame, self._among(["positive", "normal"]) * 4, sizes=sizes))

    def _batches(self, steps: Iterable[Step]) -> Iterator[Batch]:
        return (batch for step in steps for batch in self._cases(step))

    def _among(self, fills: Sequence[str]) -> list[str]:
        """A fill that these values cannot have gives way to one that they can."""
        return [fill if fill in self.fills else self.fills[0] for fill in fills]

    @cached_property
    def _core(self) -> Core:
        major = self._dims[0]
        usual = [frame for frame, _ in major if frame.rank != 1] or [frame for frame, _ in major]
        return Core(self.space, (usual or self.space.frames)[0], self.dtype, self.random)

    def _core_steps(self) -> Iterator[Step]:
        for k, frame in enumerate(self.space.simplest[::-1]):  # the first few calls are a kernel's start-up
            yield Step(frame, ["normal"] * (1 if k else 3), pool=ROOMY)
        has_functions = not (self.space.moves or self.space.traits[0].is_polynomial) and "positive" in self.fills
        fills = ["normal", "positive", "fractions"] if has_functions else self._among(["normal", "integers"])
        yield from self._core.sizes(fills, self.ceiling)
        if isinstance(forward := forward_of(self.space.op), ImportedOperator):
            yield from self._example_steps(forward)

    def _example_steps(self, op: ImportedOperator) -> Iterator[Step]:
        core = Core(self.space, max(self.space.frames, key=lambda frame: len(frame.tensors)), self.dtype, self.random)
        wishes = core.wishes_for(op.example_shapes)

        def shapes(sizes: Values) -> dict[str, tuple[int, ...]]:
            own = [slot for slot in core.frame.tensors if slot.payload in op.example_shapes]
            return {slot.payload: core.frame.shape(slot, sizes) for slot in own}

        whole = core.nearest(wishes, math.inf)
        self.excludes_example = whole is None or any(op.example_shapes[k] != own for k, own in shapes(whole).items())
        sizes = core.nearest(wishes, min(self.effort.example, free_memory() / _BYTES_AN_ENTRY))
        if sizes is not None:
            self.example_shapes = shapes(sizes)
            self._is_example_whole = self.example_shapes.items() <= op.example_shapes.items()
            self._large.append((core.frame, sizes))
            yield Step(core.frame, self._first_fills(core.frame, sizes), sizes=sizes, need="the example's shapes")

    def example_text(self) -> str:
        shapes = ", ".join(f"{name} {shape}" for name, shape in (self.example_shapes or {}).items())
        if self._is_example_whole:
            return f"tried the example's shapes: {shapes}"
        limit = "nearest that the options allow" if self.excludes_example else "largest like them that fit"
        return f"not covered: the example's shapes; tried the {limit}: {shapes}"

    def _first_fills(self, frame: Frame, sizes: Values) -> list[str]:
        """A second call of one shape shows how much of the first was compiling."""
        is_large = frame.cost(sizes) > 1 << 22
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
            fills = ["normal", *self._next(1, _LONG_FILLS)] if k else self._next(count - 1, _LONG_FILLS)
            yield Step(frame, [*dict.fromkeys(fills)], budget=math.inf)
        yield from self._combs_at_large()

    def _combs_at_large(self) -> Iterator[Step]:
        for frame, sizes in self._large if self.effort.starts_wide else ():
            yield from Core(self.space, frame, self.dtype, self.random).combs(sizes, 128)

    def _other_steps(self) -> Iterator[Step]:
        core = self._core
        if self._starts_wide:
            yield from (Step(core.frame, self.fills[k : k + 4], pool=ROOMY) for k in range(0, len(self.fills), 4))
            yield from (Step(frame, ["normal"], {dim: n}, BESIDE) for n in (1, 0) for frame, dim in self._dims[0])
        if not self.space.moves:
            yield from core.wide(max(self.effort.budget, 1 << 14))
            yield from core.long_sums(is_brief=True)
        timed = [entry for stage in self._stages() for entry in stage.timed()]
        for frame, sizes in self._large:  # the example's shapes get fewer values the larger they are
            count = min(self.effort.own_fills, int((1 << 23) // frame.cost(sizes)))
            timed.append((0.2, Step(frame, [*dict.fromkeys(self._next(count, _LONG_FILLS))], sizes=sizes)))
        yield from (step for _, step in sorted(timed, key=lambda entry: entry[0]))
        if self.effort.starts_wide:
            yield from itertools.chain(core.long_sums(is_brief=False), self._combs_at_large())

    def example(self) -> Case:
        """Arguments with the right names, to try a kernel's signature on."""
        return Case(self.space.op, self.space.simplest[0].variant.sources, convention=self.space.domain.convention)

    def is_too_slow(self, case: Case, seconds: float) -> bool:
        """A definition may cost far more than its sizes suggest. Larger cases would then take hours."""
        if seconds < 0.25 or case.origin is None or self.space.domain.shapes:
            return False
        if isinstance(forward_of(case.op), ImportedOperator):  # a reference's cost is known, and a clock ends its cases
            return False
        cost = case.origin.frame.cost(case.origin.sizes)
        return cost > 2000 and seconds > 1e-5 * cost

    def gaps(self) -> Iterator[str]:
        """What it has had to leave out."""
        if self.ceiling < math.inf:
            yield f"cases of over {self.ceiling:,.0f} entries, on which the definition is too slow"
        if self.unbuilt:
            yield f"{self.unbuilt} {self.dtype} cases, for whose sizes no valid entries were found"
        if self.refused:
            yield f"{self.refused} {self.dtype} cases, which the reference does not take"
        if "_core" in vars(self):
            yield from self._core.gaps
        if self.unheld:
            yield f"{self.unheld} {self.dtype} cases, which are too large for this machine"

    def took(self, case: Case, seconds: float) -> None:
        if case.origin and self.is_too_slow(case, seconds):
            self.ceiling = min(self.ceiling, case.origin.frame.cost(case.origin.sizes) // 2)

    def _next(self, count: int, among: Sequence[str]) -> list[str]:
        """The names in turn, so that each gets its share."""
        if among not in self._turns:
            known = [name for name in among if name in (*self.fills, *self._layouts, *INDEX_STYLES)]
            self._turns[among] = itertools.cycle(known or self.fills)
        return list(itertools.islice(self._turns[among], count))

    def _shuffled(self, steps: list[Step]) -> list[Step]:
        self.random.shuffle(steps)
        return steps

    def _stages(self) -> list[_Stage]:
        major, minor = self._dims
        # A long formula gets fewer cases of each kind, so that its check takes about as long as any other.
        work = max(found.operations * (1 + found.has_kinks) for found in self.space.traits)
        thinning = max(1.0, work / 20 * max(1, len(major) / self.effort.dims))
        least = 12  # an operator of one rank has few edges and few sizes to begin with
        stages = [
            _Stage(0.0, 0.15, self._every_frame()),
            _Stage(0.02, 0.5, self._edges()).thinned(thinning, least),
            _Stage(0.03, 0.6, self._every_fill()).thinned(math.sqrt(thinning), least),
            _Stage(0.1, 0.7, self._powers_of_two(major, minor)).thinned(thinning, least),
            _Stage(0.2, 0.7, self._blocks(major)).thinned(thinning),
        ]
        for k, (size, count) in enumerate(self.effort.long):
            stages.append(_Stage(0.1 + 0.15 * k, 0.7, self._long(major, minor, size, count)).thinned(thinning))
        return [*stages, _Stage(0.05, 0.7, self._without_cancellation(major)), _Stage(0.05, 0.7, self._in_half(major))]

    @cached_property
    def _dims(self) -> tuple[_Dims, _Dims]:
        """The major sizes, which get every length, and the minor ones, which take turns.

        The major ones are those of the simplest frames. The two spellings of an axis count once.
        """
        frames = [frame for frame in self.space.frames if frame.dims]
        # A list of one item simplifies a term, and so hides what it costs to run.
        frames = [frame for frame in frames if frame.variant.shortest_list > 1] or frames
        frames.sort(key=lambda frame: (max(frame.rank, 2), -frame.rank * (len(frame.dims) < 4 * frame.rank)))
        unique = {frame.ranked.results: frame for frame in reversed(frames)}.values()
        chosen = [frame for frame in frames if frame in unique]
        lowest = [frame for frame in chosen if frame.rank == 1][:1]
        major = [(frame, dim) for frame in lowest for dim in frame.dims[:2]]
        for frame in chosen:
            if len(major) < self.effort.dims - 1 and frame not in lowest and (frame.rank or not major):
                major += [(frame, dim) for dim in frame.dims]
        major = major[: self.effort.dims * 3 // 2]
        minor = [(frame, dim) for frame in frames for dim in frame.dims if (frame, dim) not in major]
        self.random.shuffle(minor)
        return major, minor

    def _every_frame(self) -> list[Step]:
        """Every frame, with sizes that all differ, and then with any."""
        steps = []
        for frame in self.space.typical:
            sizes = self.random.sample(_DISTINCT[: max(3, len(frame.dims))], min(len(frame.dims), len(_DISTINCT)))
            focus = dict(zip(frame.dims, sizes, strict=False))
            steps.append(Step(frame, ["normal", *self._next(1, _SIZE_FILLS)], focus, budget=6000))
        count = self.effort.frames * (self.effort.rounds - 1)
        for frame in itertools.islice(itertools.cycle(self.space.frames), count):
            pool = (1, self.random.choice(ROOMY)) if len(steps) % 3 == 0 else SMALL  # equal counts in unequal shapes
            steps.append(Step(frame, self._next(1, _SIZE_FILLS), pool=pool))
        return steps

    def _edges(self) -> list[Step]:
        """A 0 and a 1 on each axis in turn, and all axes alike."""
        steps = []
        for frame in self.space.frames:
            dims = frame.dims if frame.rank <= max(2, self.space.frames[0].rank) else frame.dims[:0]
            for size in (0, 1):
                chosen = dims or self.random.sample(frame.dims, min(len(frame.dims), 1 + (frame.rank == 3)))
                steps += [Step(frame, self._next(1, _SIZE_FILLS), {dim: size}, ROOMY) for dim in chosen]
            steps += [
                Step(frame, ["normal"], pool=pool)
                for pool in ((0, 0, 2), (1,), (3,), (1, 3), (1, 4))[: 1 + 4 * bool(dims)]
            ]
            if len(frame.tensors) > 1:  # as in an outer product: each tensor is long on an axis of its own
                shapes = enumerate(frame.sizes[tensor] for tensor in frame.tensors)
                focus = {
                    size: 1 + 2 * (axis == k % len(sizes)) for k, sizes in shapes for axis, size in enumerate(sizes)
                }
                steps.append(Step(frame, ["normal"], {r: n for r, n in focus.items() if r in frame.dims}))
        return self._shuffled(steps)

    def _every_fill(self) -> list[Step]:
        """Every fill, with each tensor in turn as the one that it is about."""
        frames = [frame for frame in self.space.frames if 0 < frame.rank <= max(3, self.space.frames[0].rank)]
        frames = frames or self.space.frames
        leads = min(4, max(len(frame.values) for frame in frames))
        steps = []
        for turn in range(max(self.effort.rounds, leads + 1)):
            fills = self.random.sample(self.fills, len(self.fills)) * math.ceil(8 / len(self.fills))
            for k in range(0, len(fills), 4):
                frame = self.random.choice(frames)
                first = sum(slot not in frame.cotangents for slot in frame.values[:1]) - 1
                lead = turn if turn < leads else max(first, 0)
                steps.append(Step(frame, fills[k : k + 4], pool=ROOMY, lead=lead))
        return steps

    def _powers_of_two(self, major: _Dims, minor: _Dims) -> list[Step]:
        """Sizes at and beside powers of two, and some between them."""
        steps, others = [], itertools.cycle(minor or major)
        for power in self.effort.powers if major else ():
            size = 1 << power
            between = self.random.randrange(size + 2, 2 * size - 1)
            for k, (frame, dim) in enumerate((*major, next(others), next(others))):
                sizes = [size, size + 1, (size - 1, between, size * 3 // 2)[(k + power) % 3]]
                for each in sizes if power < 10 else [sizes[(k + power) % 3]]:
                    steps.append(Step(frame, self._next(1, _SIZE_FILLS), {dim: each}, BESIDE, 8 * each + 1500))
        return steps

    def _long(self, major: _Dims, minor: _Dims, size: int, count: int) -> list[Step]:
        """One axis well past a size, with other values each time."""
        among = tuple(self.fills) if size <= 256 else _LONG_FILLS
        count = count * max(self.effort.dims, len(major)) // max(len(major), 2)  # few axes leave room for more fills
        count = min(count, max(4, len(self.fills) // 2 if size > 256 else len(self.fills)))
        steps = []
        for frame, dim in (*major, *minor[: len(major) // 2]):
            is_major = (frame, dim) in major
            fills = self._next(count if is_major else 1, among)
            if size > 256 and is_major and self._is_half and self.space.traits[0].folds:
                fills = [*dict.fromkeys(["equal", *fills])]  # it stalls or overflows an accumulator that is too narrow
            for k in range(0, len(fills), 4):
                length = size + (self.random.randrange(3 * size if size <= 4096 else size // 16) | 1)
                steps.append(Step(frame, fills[k : k + 4], {dim: length}, BESIDE, 6 * length + 1500))
        return self._shuffled(steps)

    def _without_cancellation(self, major: _Dims) -> list[Step]:
        """Where a sum is computed with further, the bound hides much on random values. These do not cancel."""
        if not (self.space.traits[0].reuses_folds and "rising" in self.fills):
            return []
        wanted = [(300, ["rising"]), (5000, ["repeated"] * self._is_half + ["rising"])][: 1 + (self.effort.rounds > 2)]
        steps = [
            Step(frame, fills, {dim: size + 2 * self.random.randrange(size // 4) + 1}, BESIDE, 10 * size + 1500)
            for size, fills in wanted
            for frame, dim in major
        ]
        for frame, axis in itertools.product(dict.fromkeys(frame for frame, _ in major), (-1, -2)):
            # The same axis of every tensor, as long as each other: under a mask, one long axis alone goes unread.
            dims = {frame.solver.leader[own[axis]] for t in frame.tensors if len(own := frame.sizes[t]) >= -axis}
            if len(focus := {dim: 203 for dim in frame.dims if dim in dims}) > 1:
                steps.append(Step(frame, ["rising"], focus, (1, 2), 90_000))
        for step in steps[len(major) :] if self._is_half else ():  # they show one term too many or too few
            shapes = [{*map(step.frame.solver.leader.get, step.frame.sizes[slot])} for slot in step.frame.values]
            leads = [k for k, sizes in enumerate(shapes) if sizes & step.focus.keys()]
            steps += [replace(step, fills=["beacons"], lead=lead) for lead in leads]
        return steps

    def _in_half(self, major: _Dims) -> list[Step]:
        """Flat rows, on which a variance in one pass may be negative."""
        if not self._is_half or self.space.moves:
            return []
        steps = []
        for frame, dim in major[: 2 * self.effort.rounds] if self.space.traits[0].reuses_folds else ():
            for least, fills in (*[(n, ["flat"] * 2) for n in (12, 20, 30, 50, 90)], (2500, ["flat"])):
                size = least + self.random.randrange(least)
                steps.append(Step(frame, fills, {dim: size}, (3, 4), 10 * size + 1500, lead=0))
        return steps

    def _blocks(self, major: _Dims) -> list[Step]:
        """Several long axes at once, as tiled kernels need, and one case with very many entries."""
        frames = [frame for frame in self.space.frames if len(frame.dims) > 1 and frame.variant.shortest_list > 1]
        simplest = [frame for frame in dict.fromkeys(frame for frame, _ in major) if frame in frames]
        steps = []
        for k in range(self.effort.blocks if frames else 0):
            frame = self.random.choice(simplest if k % 3 and simplest else frames)
            frame = simplest[k // 3 % len(simplest)] if k % 3 == 1 and simplest else frame
            sizes = [dim for dim in frame.dims if is_axis(dim)] or frame.dims
            last = [dim for dim in sizes if any(dim in own[-2:] for own in frame.sizes.values())] or sizes
            dims = last if k % 3 == 1 else self.random.sample(sizes, min(len(sizes), 2 + k % 2))
            scale = (17, 65, 33, 129, 129, 65, 33, 65)[k % 8]
            focus = {dim: scale - 1 if k % 6 == 5 else scale + 2 * self.random.randrange(scale // 2) for dim in dims}
            steps.append(Step(frame, self._next(1, _SIZE_FILLS), focus, BESIDE, self.effort.budget * (0.3 + k % 2)))
        for frame, dim in major[-1:] if self.effort.blocks > 1 else ():
            many = 16 * self.effort.budget if self.space.moves or self.space.traits[0].is_single else 0
            if many:
                side = 1049 * math.isqrt(many) // 1024  # a little past a power of two
                focus = dict.fromkeys(frame.dims[:2], side) if len(frame.dims) > 1 else {dim: many + 3}
                steps.append(Step(frame, self._next(1, ("integers", "counting")), focus, (1,), 1.1 * many))
        return steps

    def _sized(self, step: Step) -> tuple[Frame, Values | None]:
        frame, random = step.frame, self.random
        if step.sizes is not None:
            return frame, step.sizes
        if self.reuses_shapes() and self._chosen:
            length = max(step.focus.values(), default=0)
            known = random.sample(self._chosen, len(self._chosen))
            return min(known, key=lambda each: abs(max(map(each[1].__getitem__, each[0].dims), default=0) - length))
        # Where even the smallest case is large, there are fewer. Weights make every case large.
        if frame in self._visited and random.random() > max(
            2000 / frame.least_cost, 0.25 if frame.variant.given else 0.02
        ):
            return frame, None
        self._visited.add(frame)
        for _ in range(4):  # a long axis is wasted on an empty result
            sizes = self.space.sized(frame, step.focus, step.pool, min(step.budget, self.ceiling), self.dtype, random)
            if sizes is None or step.pool is not BESIDE or not frame.gives_nothing(sizes):
                break
        if sizes is not None and len(step.focus) == 1 and step.budget > 6000:
            sizes = self.space.widened(frame, sizes, step.focus, random)
        return frame, sizes

    def _cases(self, step: Step) -> Iterator[Batch]:
        (frame, sizes), random = self._sized(step), self.random
        if step.need:
            self.needs[step.need] = None
        if sizes is None or (step.sizes and not step.need and frame.cost(sizes) > self.ceiling):
            return
        is_plain = step.sizes is not None or self.reuses_shapes()
        is_small = step.budget <= 6000 and not is_plain
        longest = [max((0, *frame.shape(slot, sizes))) for slot in frame.values]
        leads = [k for k, length in enumerate(longest) if is_small or length == max(longest)] or [0]
        for k, fill in enumerate(step.fills):
            if not self.allows(frame, sizes, step.need is not None):
                return
            style = "ends" if k == 0 and not is_small else self._next(1, ("uniform", *INDEX_STYLES))[0]
            recipe = Recipe(
                self.dtype,
                fill,
                random.getrandbits(60),
                random.choice(leads) if step.lead is None else step.lead,
                "equal" if fill == "equal" else "uniform" if style == "equal" and step.sizes else style,
                dtype_named(random.choice(self.settings.index_dtypes)),
                repeats=self._can_repeat and is_small and fill in ("normal", "counting") and random.random() < 0.2,
                turn=k,
            )
            case = built(self.space.op, frame, sizes, recipe)
            if case is None:
                self.unbuilt += 1
                continue
            layouts = [self._plain] if is_plain else self._next_layouts(is_small, recipe.repeats)
            yield Batch([self._laid_out(case, layout) for layout in layouts], step.need)
        if step.sizes is not None and frame.cost(sizes) <= 8 * frame.least_cost + self.effort.budget:
            self._chosen.append((frame, sizes))

    def _next_layouts(self, is_small: bool, repeats: bool) -> list[str]:
        """A small case is tried in the plain layout and in others. A large one is tried once."""
        others = self._next(self.effort.layouts if is_small else 1, tuple(self._layouts)) if self._layouts else []
        if is_small:
            return [self._plain, *["broadcast"] * repeats, *others[: len(self._layouts)]]
        return others if others and self.random.random() < 0.3 else [self._plain]

    def _laid_out(self, case: Case, layout: str) -> Case:
        """With the layout for all the tensors, or for one."""
        if layout == "contiguous":
            return case
        names = [*dict.fromkeys(name for name, _ in case.tensors()), *[OUT] * self.settings.out]
        chosen = names if len(names) < 2 or self.random.random() < 0.5 else [self.random.choice(names)]
        written = (OUT, *case.convention.written) if layout == "broadcast" else ()
        layouts = {name: layout if name in chosen and name not in written else self._plain for name in names}
        return replace(case, layouts={name: each for name, each in layouts.items() if each != "contiguous"})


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
