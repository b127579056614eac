"""The plan for large nests at known sizes: their stages as programs, whose tasks the threads share."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from opsem.compiler.bodies import TARGET, Statement, reading
from opsem.compiler.cpu import runtime, threads
from opsem.compiler.cpu.arrangements import MOST_UNROLLED, Arrangement, arranged, is_copy
from opsem.compiler.cpu.stages import Stage, stages
from opsem.compiler.nests import (
    BYTE,
    Arrays,
    Ints,
    Level,
    Levels,
    Plan,
    Role,
    SizedNest,
    lay_out,
    matrices,
    merging,
    share,
    viewed,
)
from opsem.compiler.scalars import neutral
from opsem.compiler.steps import Mode, NotCompiled
from opsem.reference.dtypes import INT64

SHARED_WORK = 1 << 16
"""Points times their cost. Less than this takes about as long as waking the other threads."""
BLAS_SIDE = 512
"""With so many rows, columns and terms, the library's copies of the factors pay.

A quarter as many do if no operand is a temporary, which tiles would have kept in the cache.
"""
_CACHE_LINE = 64
_MOST_POINTS = 1 << 56


@np.errstate(all="ignore")
def _multiply(views: list[Any], ranks: bytes, arrays: Arrays) -> None:
    np.matmul(*[viewed(arrays[slot].ctypes.data + offset, *layout) for slot, offset, *layout in views])


class _Program:
    """One stage."""

    def __init__(self, words: Ints, kernels: Ints, tasks: int, workers: int) -> None:
        self.arrays = np.array(words, INT64), np.array([len(kernels), *kernels], INT64)
        run = runtime.entry("run_tasks", parallel=workers > 1)
        self.known = runtime.runner(), *[array.ctypes.data for array in self.arrays], tasks
        self.run, self.workers = partial(run, *self.known, workers), workers

    def __call__(self, ranks: bytes, arrays: Arrays) -> Any:
        """Whether a nest failed."""
        if self.workers == 1:
            return self.run(ranks, arrays)
        if not threads.lock.acquire(False):
            return runtime.entry("run_tasks", parallel=False)(*self.known, 1, ranks, arrays)
        try:
            return self.run(ranks, arrays)
        finally:
            threads.lock.release()


class Tasks(Plan):
    def __init__(self, nests: list[SizedNest], layouts: Sequence[Any], sizes: Ints, has_out: bool) -> None:
        super().__init__(layouts, sizes)
        if any(nest.volume >= _MOST_POINTS for nest in nests):
            raise NotCompiled("a loop would never end")
        self.has_out, self._private = has_out, dict[int, int]()
        """For each temporary of which each worker has a part, the step from one part to the next."""
        nests = [each for nest in nests for each in ([nest] if self._for_blas(nest) else self._with_copies(nest))]
        self._users = Counter(slot for nest in nests for slot in nest.slots)
        for product, group in groupby(nests, self._for_blas):
            self.actions += [partial(_multiply, product)] if product else self._programs([*group])
        self.sizes = [size for _, size in self.reaches[self.given :]]
        self.ranks = runtime.counted([len(shape) for shape, _, _ in layouts] + [1] * len(self.sizes))

    def __call__(self, arrays: Arrays) -> Any:
        for size in self.sizes:
            arrays += (np.empty(size, BYTE),)
        for action in self.actions:  # noqa: SIM110  (a generator would cost a small call a tenth of its time)
            if action(self.ranks, arrays):
                return True
        return False

    def _for_blas(self, nest: SizedNest) -> list[Any]:
        return self.for_library(nest, BLAS_SIDE // 4 if max(nest.slots) < self.given else BLAS_SIDE)

    def _with_copies(self, nest: SizedNest) -> Iterator[SizedNest]:
        """An operand that lies across the target is first transposed, so that both are contiguous along one level."""
        sides, inner = matrices(nest, nest.levels), [level for level in nest.levels if level.steps[TARGET] == 1]
        for operand in range(1, len(nest.slots)) if inner else ():
            slot, moving = nest.slots[operand], [level for level in nest.levels if level.steps[operand]]
            if slot < 0 or nest.body.operands[operand].shift or inner[0].steps[operand] in (0, 1):
                continue
            is_map = nest.body.mode is Mode.ASSIGN and not is_copy(nest) and inner[0].extent > MOST_UNROLLED
            is_across = any(level.steps[operand] == 1 and level.extent > MOST_UNROLLED for level in moving)
            if (sides or (is_map and is_across)) and operand not in self.checked(nest):
                moving.sort(key=lambda level: (level not in inner, level.role.is_over, abs(level.steps[TARGET])))
                yield self._copied(nest, operand, moving)
        yield nest

    def _copied(self, nest: SizedNest, operand: int, moving: Levels) -> SizedNest:
        """The nest that copies an operand to where the given one now reads it."""
        slot, size, levels = nest.slots[operand], nest.body.operands[operand].size, []
        for level in moving:
            alone = frozenset([TARGET, 1] if operand in level.role.alone else [TARGET])
            levels.append(Level(level.extent, [0, level.steps[operand]], Role(alone=alone)))
            level.role = level.role._replace(alone=level.role.alone | {operand})
        lay_out(levels, TARGET)
        copy = self.temporary(lay_out(moving, operand) * size)
        body = reading(Mode.ASSIGN, "", f"uint{8 * size}")
        found = SizedNest(body, [copy, slot], [0, nest.starts[operand]], [], levels)
        nest.slots[operand], nest.starts[operand] = copy, 0
        return found

    def _programs(self, nests: list[SizedNest]) -> Iterator[_Program]:
        for stage in stages(nests, not self.has_out):
            work = sum(nest.volume * (nest.body.cost + 1) for nest in stage.nests)
            workers = min(threads.count, stage.tasks) if work >= SHARED_WORK else 1
            checked, merges, words, kernels = [*map(self.checked, stage.nests)], list[SizedNest](), list[int](), []
            self._shrink(stage, checked, workers)
            for k, nest in enumerate(stage.nests):
                merges += self._cut(nest, [cut.row[k] for cut in stage.cuts], [cut.chunks for cut in stage.cuts])
                arrangement = arranged(nest, checked[k])
                if arrangement.resumes and not nest.resumes:
                    fill = _filling(nest)
                    kernels.append(self._add(words, fill, arranged(fill, checked[k] & {TARGET})))
                kernels.append(self._add(words, nest, arrangement))
            yield _Program(words, kernels, stage.tasks, workers)
            yield from self._programs(merges)

    def _shrink(self, stage: Stage, checked: Sequence[frozenset[int]], workers: int) -> None:
        """A temporary that only this stage uses need only hold one task's part, which then stays in the cache."""
        uses = defaultdict(list)
        for cut in stage.cuts:
            for level in cut.row:
                level.chunk = cut.chunk
        for nest, doubted in zip(stage.nests, checked, strict=True):
            for k, slot in enumerate(nest.slots):
                if slot >= self.given and not (nest.starts[k] or nest.body.operands[k].shift or k in doubted):
                    uses[slot].append([(level, k) for level in nest.levels if level.steps[k]])
        for slot, target in {nest.slots[TARGET]: nest.body.operands[TARGET] for nest in stage.nests}.items():
            moves = [move for use in uses[slot] for move in use]
            if len(uses[slot]) == self._users[slot] > 1 and all(k in level.role.alone for level, k in moves):
                extents = Counter[int]()
                for level, k in moves:
                    extents[level.steps[k]] = max(extents[level.steps[k]], share(level))
                for level, k in moves:
                    level.steps[k] = math.prod(extent for step, extent in extents.items() if step < level.steps[k])
                self._private[slot] = math.prod(extents.values()) + _CACHE_LINE
                self.reaches[slot] = 0, self._private[slot] * workers * target.size

    def _cut(self, nest: SizedNest, levels: Levels, counts: Ints) -> Iterator[SizedNest]:
        """Writes the cuts of some levels. A fold that is cut leaves partial totals, and a nest to merge those."""
        parts = {level: Level(n, [0]) for level, n in zip(levels, counts, strict=True) if level.role.is_over}
        if parts:
            kept = sorted([level for level in nest.levels if level.steps[TARGET]], key=nest.weight)
            yield merging(nest, [*kept, *parts.values()], [*parts.values()], self)
        for k, level in enumerate(levels):
            moves = zip(nest.slots, level.steps, strict=True)
            steps = [0 if slot in self._private else step * level.chunk for slot, step in moves]
            steps[TARGET] = parts[level].steps[TARGET] if level in parts else steps[TARGET]
            level.cut = [math.prod(counts[k + 1 :]), counts[k], *steps]

    def _add(self, words: list[int], nest: SizedNest, arrangement: Arrangement) -> int:
        """Adds a nest's record to a program's words, and gives its kernel."""
        kernel, levels, own, _ = arrangement
        cuts = [[k, level.chunk, *level.cut] for k, level in enumerate(levels) if level.chunk]
        cuts.append([0, 0, runtime.BY_WORKER, 0, *[self._private.get(slot, 0) for slot in nest.slots]])
        words += len(nest.slots), len(nest.words), len(levels), own, len(cuts), *nest.slots, *nest.starts, *nest.words
        for row in [[level.extent, *level.steps] for level in levels] + cuts:
            words += row
        return kernel


def _filling(fold: SizedNest) -> SizedNest:
    """Fills with the neutral element what one task of a fold writes."""
    value = Statement("value", neutral(fold.body.combine, fold.body.kind), frozenset())
    body = reading(Mode.ASSIGN, "", fold.body.kind)._replace(operands=fold.body.operands[:1], statements=(value,))
    levels = []
    for level in fold.levels:
        if not level.role.is_over:
            levels.append(Level(level.extent, level.steps[:1], chunk=level.chunk, cut=level.cut[:3]))
        elif level.chunk:
            levels.append(Level(level.cut[1], [0], chunk=1, cut=level.cut[:3]))
    return SizedNest(body, fold.slots[:1], fold.starts[:1], [], levels)
