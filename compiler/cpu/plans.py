"""The plan for large nests at known sizes: their stages as programs, and a place for each temporary."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from opsem.compiler.bodies import TARGET, Statement, reading, word_size
from opsem.compiler.cpu import runtime
from opsem.compiler.cpu.arrangements import LEAST_SQUARE, MOST_UNROLLED, arranged, is_copy
from opsem.compiler.cpu.stages import Stage, stages
from opsem.compiler.nests import Level, Nest, Role, lay_out, matrices, merging, points, reach, share
from opsem.compiler.scalars import neutral
from opsem.compiler.steps import Mode, NotCompiled
from opsem.reference.dtypes import DType

SHARED_WORK = 1 << 16
"""Points times their cost. Less than this takes about as long as waking the other threads."""
BLAS_SIDE = 512
"""With so many rows, columns and terms, the library's copies of the factors pay."""
_ALIGNMENT = 64
_MOST_POINTS = 1 << 56


class Program(NamedTuple):
    """One stage."""

    words: list[int]
    kernels: list[int]
    tasks: int
    is_shared: bool


class Product(NamedTuple):
    """One that is left to the BLAS."""

    dtype: DType
    views: list[tuple[int, int, list[int], list[int]]]


class Planner:
    """The temporaries go into two more arrays. The second has a part for each worker, for a task's own."""

    def __init__(self, arrays: Sequence[Any], sizes: Sequence[int], dtypes: Sequence[DType], has_out: bool) -> None:
        self.scratch, self.has_out = len(arrays), has_out
        self.reaches = [*map(reach, arrays)]
        self.units = [word_size(array.dtype) for array in arrays]
        for size, dtype in zip(sizes, dtypes, strict=True):
            self._temporary(size * dtype.itemsize // word_size(dtype), word_size(dtype))
        self.shared_bytes = self.worker_bytes = 0
        self._offsets: dict[int, int] = {}
        self._private: dict[int, int] = {}
        """For each temporary that only the current stage uses, its offset in a worker's part."""
        self._users = Counter[int]()

    def _temporary(self, length: int, unit: int) -> int:
        self.reaches.append((0, length))
        self.units.append(unit)
        return len(self.units) - 1

    def _bytes(self, *slots: int) -> int:
        return sum(-(-self.reaches[slot][1] * self.units[slot] // _ALIGNMENT) * _ALIGNMENT for slot in slots)

    def _place(self, slot: int, start: int) -> tuple[int, int]:
        """For an offset into an array or a temporary, the same in the array that the kernels see."""
        if slot < self.scratch:
            return slot, start
        if slot in self._private:
            return self.scratch + 1, start + self._private[slot] // self.units[slot]
        if slot not in self._offsets:
            self._offsets[slot] = self.shared_bytes
            self.shared_bytes += self._bytes(slot)
        return self.scratch, start + self._offsets[slot] // self.units[slot]

    def planned(self, nests: Sequence[Nest]) -> Iterator[Program | Product]:
        if any(nest.volume >= _MOST_POINTS for nest in nests):
            raise NotCompiled("a loop would never end")
        nests = [each for nest in nests for each in ([nest] if self._is_for_blas(nest) else self._with_copies(nest))]
        self._users.update(slot for nest in nests for slot in nest.slots)
        for is_for_blas, group in groupby(nests, self._is_for_blas):
            members = list(group)
            yield from map(self._product, members) if is_for_blas else self._programs(members)

    def _checked(self, nest: Nest) -> frozenset[int]:
        arrays = [(k, slot) for k, slot in enumerate(nest.slots) if slot >= 0]
        return frozenset(k for k, slot in arrays if not nest.is_inside(k, self.reaches[slot]))

    def _is_for_blas(self, nest: Nest) -> bool:
        sides = nest.body.is_product and matrices(nest, nest.merged())
        if not sides or nest.resumes or any(level.role.is_over for level in sides.rest) or self._checked(nest):
            return False
        return min(sides.rows.extent, sides.columns.extent, sides.terms.extent) >= BLAS_SIDE

    def _product(self, nest: Nest) -> Product:
        sides = matrices(nest, nest.merged())
        assert sides
        views = [(*self._place(slot, start), shape, steps) for slot, start, shape, steps in sides.views(nest)]
        return Product(np.dtype(nest.body.kind), views)

    def _with_copies(self, nest: Nest) -> Iterator[Nest]:
        """An operand that lies across the target is first transposed, so that both are contiguous along one level."""
        sides, inner = matrices(nest, nest.levels), [level for level in nest.levels if level.steps[TARGET] == 1]
        for operand in range(1, len(nest.slots)) if inner else ():
            slot, moving = nest.slots[operand], [level for level in nest.levels if level.steps[operand]]
            if slot < 0 or nest.body.operands[operand].shift or inner[0].steps[operand] in (0, 1):
                continue
            is_map = nest.body.mode is Mode.ASSIGN and not is_copy(nest) and inner[0].extent > MOST_UNROLLED
            is_across = any(level.steps[operand] == 1 and level.extent >= LEAST_SQUARE for level in moving)
            if (sides or (is_map and is_across)) and nest.is_inside(operand, self.reaches[slot]):
                moving.sort(key=lambda level: (level not in inner, abs(level.steps[TARGET])))
                yield self._copied(nest, operand, moving)
        yield nest

    def _copied(self, nest: Nest, operand: int, moving: Sequence[Level]) -> Nest:
        """The nest that copies an operand to where the given one now reads it."""
        slot, levels = nest.slots[operand], []
        for level in moving:
            alone = frozenset([TARGET, 1] if operand in level.role.alone else [TARGET])
            levels.append(Level(level.extent, [0, level.steps[operand]], Role(alone=alone)))
            level.role = level.role._replace(alone=level.role.alone | {operand})
        lay_out(levels, TARGET)
        copy = self._temporary(lay_out(moving, operand), self.units[slot])
        body = reading(Mode.ASSIGN, "", f"uint{8 * self.units[slot]}")
        found = Nest(body, [copy, slot], [0, nest.starts[operand]], [], levels)
        nest.slots[operand], nest.starts[operand] = copy, 0
        return found

    def _programs(self, nests: list[Nest]) -> Iterator[Program]:
        for stage in stages(nests, not self.has_out):
            checked, merges = [*map(self._checked, stage.nests)], list[Nest]()
            self._shrink(stage, checked)
            work = sum(nest.volume * (nest.body.cost + 1) for nest in stage.nests)
            program = Program([], [], stage.tasks, stage.tasks > 1 and work >= SHARED_WORK)
            for k, nest in enumerate(stage.nests):
                merges += self._cut(nest, [cut.row[k] for cut in stage.cuts], [cut.chunks for cut in stage.cuts])
                self._add(program, nest, checked[k])
            yield program
            yield from self._programs(merges)

    def _shrink(self, stage: Stage, checked: Sequence[frozenset[int]]) -> None:
        """A temporary that only this stage uses need only hold one task's part, which then stays in the cache."""
        self._private, uses = {}, defaultdict(list)
        for cut in stage.cuts:
            for level in cut.row:
                level.chunk = cut.chunk
        for nest, doubted in zip(stage.nests, checked, strict=True):
            for k, slot in enumerate(nest.slots):
                if slot >= self.scratch and not (nest.starts[k] or nest.body.operands[k].shift or k in doubted):
                    uses[slot].append([(level, k) for level in nest.levels if level.steps[k]])
        for slot in dict.fromkeys(nest.slots[TARGET] for nest in stage.nests):
            moves = [move for use in uses[slot] for move in use]
            if len(uses[slot]) == self._users[slot] > 1 and all(k in level.role.alone for level, k in moves):
                extents = Counter[int]()
                for level, k in moves:
                    extents[level.steps[k]] = max(extents[level.steps[k]], share(level))
                for level, k in moves:
                    level.steps[k] = math.prod(extent for step, extent in extents.items() if step < level.steps[k])
                self.reaches[slot] = 0, math.prod(extents.values())
                self._private[slot] = self._bytes(*self._private)
        self.worker_bytes = max(self.worker_bytes, self._bytes(*self._private))

    def _cut(self, nest: Nest, levels: Sequence[Level], counts: Sequence[int]) -> Iterator[Nest]:
        """Writes the cuts of some levels. A fold that is cut leaves partial totals, and a nest to merge those."""
        parts = {level: Level(n, [0]) for level, n in zip(levels, counts, strict=True) if level.role.is_over}
        if parts:
            kept = sorted([level for level in nest.levels if level.steps[TARGET]], key=nest.weight)
            slot = self._temporary(points(kept) * points(parts.values()), self.units[nest.slots[TARGET]])
            yield merging(nest, [*kept, *parts.values()], [*parts.values()], slot)
        for k, level in enumerate(levels):
            moves = zip(nest.slots, level.steps, strict=True)
            steps = [0 if slot in self._private else step * level.chunk for slot, step in moves]
            steps[TARGET] = parts[level].steps[TARGET] if level in parts else steps[TARGET]
            level.cut = [math.prod(counts[k + 1 :]), counts[k], *steps]

    def _add(self, program: Program, nest: Nest, checked: frozenset[int]) -> None:
        kernel, levels, own, resumes = arranged(nest, checked)
        if resumes and not nest.resumes:
            self._add(program, _filling(nest), checked & {TARGET})
        cuts = [[k, level.chunk, *level.cut] for k, level in enumerate(levels) if level.chunk]
        if not self._private.keys().isdisjoint(nest.slots):
            steps = [self._bytes(*self._private) // self.units[k] if k in self._private else 0 for k in nest.slots]
            cuts.append([0, 0, runtime.BY_WORKER, 0, *steps])
        slots, starts = zip(*map(self._place, nest.slots, nest.starts), strict=True)
        program.kernels.append(kernel)
        program.words.extend([len(slots), len(nest.words), len(levels), own, len(cuts), *slots, *starts, *nest.words])
        for words in *[[level.extent, *level.steps] for level in levels], *cuts:
            program.words.extend(words)


def _filling(fold: Nest) -> Nest:
    """Fills with the neutral element what one task of a fold writes."""
    value = Statement("value", neutral(fold.body.combine, fold.body.kind), frozenset())
    body = reading(Mode.ASSIGN, "", fold.body.kind)._replace(operands=fold.body.operands[:1], statements=(value,))
    levels = []
    for level in fold.levels:
        if not level.role.is_over:
            levels.append(Level(level.extent, level.steps[:1], chunk=level.chunk, cut=level.cut[:3]))
        elif level.chunk:
            levels.append(Level(level.cut[1], [0], chunk=1, cut=level.cut[:3]))
    return Nest(body, fold.slots[:1], fold.starts[:1], [], levels)
