"""The bulk of a check's steps, by kind: ranks, edges, values, sizes round powers of two, long axes and blocks."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from random import Random
from typing import NamedTuple

from opsem.differential.dtypes import DType, is_half
from opsem.differential.efforts import Effort
from opsem.differential.generating.fills import MASKED_START, SCATTERED_NAN, SLOW_DECAY
from opsem.differential.generating.frames import Frame, is_axis
from opsem.differential.generating.space import SMALL, Space
from opsem.differential.generating.steps import BESIDE, ROOMY, Step
from opsem.spec.sorts import BOOL, INT
from opsem.spec.terms import Kind, Term

_DISTINCT = (2, 3, 4, 5, 6, 7)
_SPANS = (16, 32, 64, 128)
"""The usual sizes of a block or a window."""
_REFERENCE_WORK = 30
"""A call of a reference costs as much as this many operations of a formula, before it has done any of its own."""

_SIZE_FILLS = ("normal", "integers", "negative", "sparse", "counting", "limits")
"""What shows a lost block or tail."""
LONG_FILLS = (
    *("integers", "equal", "nan last", "sparse", "spikes", "negative", "normal", "nan inside", "sparse and wide"),
    *("positive", "counting", "ties", "masked", "nan first", "ramp", "inf last", "any bits", "close integers"),
)
"""What shows a narrow accumulator, or a path that only long inputs take."""


class _Stage(NamedTuple):
    """Steps of one kind, spread evenly over a part of the run. `start` and `span` are shares of the whole."""

    start: float
    span: float
    steps: list[Step]

    def timed(self) -> list[tuple[float, Step]]:
        return [(self.start + k / len(self.steps) * self.span, step) for k, step in enumerate(self.steps)]

    def thinned(self, factor: float, least: int = 0) -> _Stage:
        """With one step in `factor`, but no fewer than `least`."""
        total = len(self.steps)
        count = max(math.ceil(total / factor), min(least, total))
        return self._replace(steps=[self.steps[k * total // count] for k in range(count)])


_Dims = list[tuple[Frame, Term]]


class Stages:
    def __init__(self, space: Space, effort: Effort, dtype: DType, fills: list[str], random: Random) -> None:
        self.space, self.effort, self.fills, self.random = space, effort, fills, random
        self._is_half = any(map(is_half, (dtype, *space.domain.convention.dtypes.values())))
        self._turns: dict[Sequence[str], Iterator[str]] = {}

    def timed(self) -> list[tuple[float, Step]]:
        """Each step, with how far into the run it belongs."""
        return [entry for stage in self._stages() for entry in stage.timed()]

    def next_fills(self, count: int, among: Sequence[str]) -> list[str]:
        """In turn, so that each gets its share."""
        if among not in self._turns:
            usable = [name for name in among if name in self.fills or name == "equal"]  # it makes indices equal too
            self._turns[among] = itertools.cycle(usable or self.fills)
        return list(itertools.islice(self._turns[among], count))

    def _shuffled(self, steps: list[Step]) -> list[Step]:
        self.random.shuffle(steps)
        return steps

    def _stages(self) -> list[_Stage]:
        major, minor = self.dims
        # A long formula gets fewer cases of each kind, so that its check takes about as long as any other.
        work = max(found.operations * (1 + found.has_kinks) for found in self.space.traits)
        work = _REFERENCE_WORK + 2 * self.space.probed.operations if self.space.probed else work
        thinning = max(1.0, work / 20 * max(1, len(major) / self.effort.dims))
        least = 12  # an operator of one rank has few edges and few sizes to begin with
        stages = [
            _Stage(0.0, 0.15, self._every_frame()),
            _Stage(0.02, 0.5, self._edges()).thinned(thinning, least),
            _Stage(0.03, 0.6, self._every_fill()).thinned(math.sqrt(thinning), least),
            _Stage(0.1, 0.7, self._powers_of_two(major, minor)).thinned(thinning, least),
            _Stage(0.2, 0.7, self._blocks(major)).thinned(thinning),
            _Stage(0.15, 0.7, self._spans(major, minor)).thinned(thinning, least),
        ]
        for k, (size, count) in enumerate(self.effort.long):
            stages.append(_Stage(0.1 + 0.15 * k, 0.7, self._long(major, minor, size, count)).thinned(thinning))
        particular = self._without_cancellation(major), self._in_half(major), self._masked_starts(major), self._unread()
        if SLOW_DECAY in self.fills:
            stages.append(
                _Stage(0.0, 0.02, [Step(frame, [SLOW_DECAY], {dim: 601}, (2, 3), 20_000) for frame, dim in major])
            )
        return [*stages, *[_Stage(0.05, 0.7, steps) for steps in particular]]

    @cached_property
    def dims(self) -> tuple[_Dims, _Dims]:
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
            steps.append(Step(frame, ["normal", *self.next_fills(1, _SIZE_FILLS)], focus, budget=6000))
        count = self.effort.frames * (self.effort.rounds - 1)
        for frame in itertools.islice(itertools.cycle(self.space.frames), count):
            pool = (1, self.random.choice(ROOMY)) if len(steps) % 3 == 0 else SMALL  # equal counts in unequal shapes
            steps.append(Step(frame, self.next_fills(1, _SIZE_FILLS), pool=pool))
        return steps

    def _edges(self) -> list[Step]:
        """A 0 and a 1 on each axis in turn, and all axes alike."""
        steps = []
        for frame in self.space.frames:
            dims = frame.dims if frame.rank <= max(2, self.space.frames[0].rank) else frame.dims[:0]
            for size in (0, 1):
                chosen = dims or self.random.sample(frame.dims, min(len(frame.dims), 1 + (frame.rank == 3)))
                steps += [Step(frame, self.next_fills(1, _SIZE_FILLS), {dim: size}, ROOMY) for dim in chosen]
            pools = [(0, 0, 2), (1,), (3,), (1, 3), (1, 4)] if dims else [(0, 0, 2)]
            steps += [Step(frame, ["normal"], pool=pool) for pool in pools]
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
                    steps.append(Step(frame, self.next_fills(1, _SIZE_FILLS), {dim: each}, BESIDE, 8 * each + 1500))
        return steps

    def _long(self, major: _Dims, minor: _Dims, size: int, count: int) -> list[Step]:
        """One axis well past a size, with other values each time."""
        among = tuple(self.fills) if size <= 256 else LONG_FILLS
        count = count * max(self.effort.dims, len(major)) // max(len(major), 2)  # few axes leave room for more fills
        count = min(count, max(4, len(self.fills) // 2 if size > 256 else len(self.fills)))
        steps = []
        for frame, dim in (*major, *minor[: len(major) // 2]):
            is_major = (frame, dim) in major
            fills = self.next_fills(count if is_major else 1, among)
            if size > 256 and is_major and self._is_half and self.space.traits[0].folds:
                fills = [*dict.fromkeys(["equal", *fills])]  # it stalls or overflows an accumulator that is too narrow
            for k in range(0, len(fills), 4):
                length = size + (self.random.randrange(3 * size if size <= 4096 else size // 16) | 1)
                steps.append(Step(frame, fills[k : k + 4], {dim: length}, BESIDE, 6 * length + 1500))
        return self._shuffled(steps)

    def _spans(self, major: _Dims, minor: _Dims) -> list[Step]:
        """An integer such as a block or a window at a usual size, with each axis in turn a few times as long."""
        frames = {dim: frame for frame, dim in reversed([*major, *minor]) if dim.kind is Kind.VAR}
        steps = []
        for span, frame in frames.items():
            for axis, has_tail in itertools.product(filter(is_axis, frame.dims), (False, True)):
                size = self.random.choice(_SPANS)
                length = 2 * size + has_tail * self.random.randrange(1, size)
                steps.append(Step(frame, ["normal"], {span: size, axis: length}, BESIDE, 8 * length + 1500))
        return steps

    def _without_cancellation(self, major: _Dims) -> list[Step]:
        """Where a sum is computed with further, the bound hides much on random values. These do not cancel."""
        if not (self.space.traits[0].reuses_folds and "rising" in self.fills):
            return []
        wanted = [(300, ["rising"])]
        if self.effort.rounds > 2:
            wanted.append((5000, ["repeated", "rising"] if self._is_half else ["rising"]))
        steps = [
            Step(frame, fills, {dim: size + 2 * self.random.randrange(size // 4) + 1}, BESIDE, 10 * size + 1500)
            for size, fills in wanted
            for frame, dim in major
        ]
        for frame, axis in itertools.product(dict.fromkeys(frame for frame, _ in major), (-1, -2, -3)):
            # The same axis of every tensor, as long as each other: under a mask, one long axis alone goes unread.
            dims = {frame.solver.leader[own[axis]] for t in frame.tensors if len(own := frame.sizes[t]) >= -axis}
            if len(focus := {dim: 203 for dim in frame.dims if dim in dims}) > 1:
                steps.append(Step(frame, ["rising"], focus, (1, 2), 90_000))
        for step in steps[len(major) :] if self._is_half else ():  # they show one term too many or too few
            shapes = [{*map(step.frame.solver.leader.get, step.frame.sizes[slot])} for slot in step.frame.values]
            leads = [k for k, sizes in enumerate(shapes) if sizes & step.focus.keys()]
            steps += [replace(step, fills=["beacons"], lead=lead) for lead in leads]
        return steps

    def _masked_starts(self, major: _Dims) -> list[Step]:
        """A running maximum is still -inf after the first block, however long that is."""
        if not (self.space.traits[0].reuses_folds and "masked" in self.fills):
            return []
        steps, size = [], 4201 if self.effort.rounds > 2 else 301
        for frame, dim in major:
            turns = 1 + any(slot.sort.element is BOOL for slot in frame.tensors)
            for lead, slot in enumerate(frame.values):
                if dim in map(frame.solver.leader.get, frame.sizes[slot][-1:]) and slot not in frame.cotangents:
                    steps.append(Step(frame, [MASKED_START] * turns, {dim: size}, BESIDE, 10 * size + 1500, lead))
        return steps

    def _unread(self) -> list[Step]:
        """Where indices or lengths select the terms of a sum, a kernel may weigh the others by 0, and get NaN."""
        frame = self.space.typical[0]
        selects = any(slot.sort.element is INT for slot in frame.tensors)
        if self.space.probed or not (selects and self.space.traits[0].folds and "nan inside" in self.fills):
            return []
        leads = [lead for lead, slot in enumerate(frame.values) if slot not in frame.cotangents]
        return [Step(frame, [SCATTERED_NAN] * 3, pool=ROOMY, budget=6000, lead=lead) for lead in leads * 2]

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
        """Several long axes at once, as tiled kernels need, and one case with very many elements."""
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
            steps.append(
                Step(frame, self.next_fills(1, _SIZE_FILLS), focus, BESIDE, self.effort.budget * (0.3 + k % 2))
            )
        for frame, dim in major[-1:] if self.effort.blocks > 1 else ():
            many = 16 * self.effort.budget if self.space.moves or self.space.traits[0].is_single else 0
            if many:
                side = 1049 * math.isqrt(many) // 1024  # a little past a power of two
                focus = dict.fromkeys(frame.dims[:2], side) if len(frame.dims) > 1 else {dim: many + 3}
                steps.append(Step(frame, self.next_fills(1, ("integers", "counting")), focus, (1,), 1.1 * many))
        return steps
