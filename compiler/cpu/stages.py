"""Which nests run together, and how they are cut into tasks.

A *stage* is consecutive nests that share some *rows*: axes along which no point of one needs another point of another.
A task takes a block of the rows through all of the nests, and so finds in the cache what it has read or written before.
No cut depends on the number of threads, and so no result does.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opsem.compiler.bodies import TARGET
from opsem.compiler.nests import Level, SizedNest, matrices, reach_of
from opsem.compiler.steps import Mode

TASK_POINTS = 1 << 15
"""Of a task's largest nest. A few arrays of this many elements fit in a second-level cache."""
LEAST_TASKS = 8
RUN = 128
"""The fewest consecutive elements that a task takes of an array: a processor only fetches ahead along a run."""
LEAST_TERMS = 64
"""A task that takes part of a fold takes so many terms, beside which its partial total costs little."""
PRODUCT_SIDE = 96
"""The fewest rows and columns of a product in a task, so that each element that it loads is used often."""
_VECTOR = 16

type Row = tuple[Level, ...]
"""One axis, as a level of each of a stage's nests."""


class Cut(NamedTuple):
    row: Row
    chunk: int

    @property
    def chunks(self) -> int:
        return -(-self.row[0].extent // self.chunk)


class Stage(NamedTuple):
    nests: list[SizedNest]
    rows: list[Row]
    cuts: list[Cut]

    @property
    def tasks(self) -> int:
        return math.prod([cut.chunks for cut in self.cuts])


def stages(nests: Sequence[SizedNest], fuses_checks: bool) -> Iterator[Stage]:
    grown: list[Stage] = []  # the current stage, after each of its nests
    for nest in nests:
        may_join = grown and (fuses_checks or grown[-1].nests[-1].body.mode is not Mode.CHECK)
        joined = _joined(grown[-1], nest) if may_join else None
        if joined:
            grown.append(joined)
            continue
        if len(grown) > 1 and _feeds(grown[-1], nest):
            joined = _joined(_alone(grown[-1].nests[-1]), nest)
        if grown:
            yield grown[-2] if joined else grown[-1]
        grown = [joined or _alone(nest)]
    yield from grown[-1:]


def _alone(nest: SizedNest) -> Stage:
    return _stage([nest], [(level,) for level in nest.levels])


def _feeds(stage: Stage, nest: SizedNest) -> bool:
    """Whether a stage's last nest is better run with this one: it hands on more than it takes from the others."""
    *others, last = stage.nests
    written = {other.slots[TARGET] for other in others}
    lengths = [reach_of((level.extent, level.steps[k]) for level in last.levels)[1] for k in range(len(last.slots))]
    taken = sum(length for slot, length in zip(last.slots, lengths, strict=True) if slot in written)
    return last.body.mode is Mode.ASSIGN and last.slots[TARGET] in nest.slots and taken < lengths[TARGET]


def _moves(nest: SizedNest, level: Level) -> set[tuple[int, int]]:
    """An array and a step in it stand for one of its dimensions."""
    return {(slot, step) for slot, step in zip(nest.slots, level.steps, strict=True) if step and slot >= 0}


def _joined(stage: Stage, nest: SizedNest) -> Stage | None:
    """The stage with one more nest, if that leaves it enough tasks. Equal extents alone do not make a row."""
    rows, free = [], list(nest.levels)
    for row in stage.rows:
        known = set().union(*map(_moves, stage.nests, row, strict=True))
        twins = [level for level in free if level.extent == row[0].extent]
        twin = max(twins, key=lambda level: len(known & _moves(nest, level)), default=None)
        if twin and (known & _moves(nest, twin) or nest.volume == stage.nests[-1].volume):
            rows.append((*row, twin))
            free.remove(twin)
    joined = _stage([*stage.nests, nest], rows)
    wanted = min(max(2, max(each.volume for each in joined.nests) // (4 * TASK_POINTS)), LEAST_TASKS)
    return joined if joined.tasks >= wanted else None


def _are_independent(nests: Sequence[SizedNest], row: Row) -> bool:
    """Whether no element that is written at one point of a row is touched at another."""
    accesses = defaultdict(list)
    for nest, level in zip(nests, row, strict=True):
        body = nest.body
        if level.role.is_over and (body.mode is not Mode.FOLD or body.combine == "RECURSE" or level.role.stops):
            return False
        if body.mode is Mode.UPDATE and TARGET not in level.role.alone:
            return False
        for operand, slot in enumerate(nest.slots):
            accesses[slot].append(level.steps[operand] if operand in level.role.alone else None)
    written = [accesses[nest.slots[TARGET]] for nest in nests if nest.body.mode is not Mode.CHECK]
    return all(len(steps) == 1 or (None not in steps and len(set(steps)) == 1) for steps in written)


def _least_chunk(nest: SizedNest, level: Level, largest: int, cuts: Sequence[Cut]) -> int:
    least = 1
    if level.role.is_over:
        chunks = {each: cut.chunk for cut in cuts for each in cut.row}
        others = [chunks.get(each, each.extent) for each in nest.levels if each.role.is_over and each is not level]
        least = -(-LEAST_TERMS // math.prod(others))
    sides = matrices(nest, nest.levels)
    if sides and level in (sides.rows, sides.columns, sides.terms):
        least = max(least, PRODUCT_SIDE * (8 if level is sides.terms else 1))
    # Where a fold reads each element many times, no array is as large as the nest.
    large = largest if sides or nest.volume * _VECTOR < largest else min(largest, max(nest.footprints))
    moves = zip(level.steps, nest.footprints, strict=True)
    steps = [abs(step) for step, footprint in moves if step and footprint * _VECTOR >= large]
    run = RUN * (4 if largest > 16 * RUN * RUN * LEAST_TASKS else 1)  # which still leaves enough square tasks
    return max(least, run // min(steps, default=run))


def _stage(nests: list[SizedNest], rows: list[Row]) -> Stage:
    """It cuts the rows from the outermost in memory inwards, until the tasks are small enough."""
    rows = [row for row in rows if _are_independent(nests, row)]
    lead = max(range(len(nests)), key=lambda k: nests[k].volume)
    largest, cuts = nests[lead].volume, list[Cut]()
    wanted = max(largest // TASK_POINTS, LEAST_TASKS)
    for row in sorted(rows, key=lambda row: nests[lead].weight(row[lead]), reverse=True):
        least = max([_least_chunk(nest, level, largest, cuts) for nest, level in zip(nests, row, strict=True)])
        count = min(wanted, row[0].extent // least)
        if count < row[0].extent and count < 2 * LEAST_TASKS:
            count -= count % 2  # few tasks are best shared if there is an even number
        if count > 1:
            chunk = -(-row[0].extent // count)
            cuts.append(Cut(row, chunk + -chunk % _VECTOR if chunk > 8 * _VECTOR else chunk))
            wanted = -(-wanted // count) if count * 2 <= wanted or count < LEAST_TASKS else 1
    return Stage(nests, rows, cuts)
