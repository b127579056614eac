"""Nests at known sizes as launches: which share a kernel, how a block lies in memory, and how many blocks there are.

kernels.py says what rows, lanes, tiles and turns are. A warp must touch neighbouring memory, so its threads lie along
the level that is innermost in the largest arrays, or along two levels if those arrays differ.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from opsem.compiler.bodies import TARGET, Instruction, word_size
from opsem.compiler.cuda import jit
from opsem.compiler.cuda.kernels import Stage, kernel, reciprocal
from opsem.compiler.cuda.launches import FAILED, Launch
from opsem.compiler.cuda.scalars import Scalars, stored_as
from opsem.compiler.nests import Coordinate, Level, Nest, Place, View, levels, temporary
from opsem.compiler.steps import Mode, NotCompiled
from opsem.reference.dtypes import INT64

_MOST_STAGES = 12
_TILES = 4
"""A block should have so many, to pay for finding its rows and combining its lanes."""
_NO_PARTS = temporary([0], INT64)


class Job(NamedTuple):
    stage: Stage
    nest: Nest

    @property
    def kept(self) -> list[int]:
        return [axis for axis in range(len(self.nest.extents)) if axis not in self.nest.over]

    def levels(self, axes: Collection[int]) -> list[Level]:
        """Of some of the axes, from the innermost in memory outwards."""
        extents = [extent if axis in axes else 1 for axis, extent in enumerate(self.nest.extents)]
        return levels(replace(self.nest, extents=extents), self.nest.flat())

    def single_point(self) -> Level:
        return Level(1, [0] * len(self.nest.places))


@dataclass
class _Split:
    """A job whose levels have been given their parts to play."""

    job: Job
    rows: list[Level]
    inner: Level
    turns: Sequence[Level] = ()

    @property
    def terms(self) -> int:
        """The points of the inner level in one row. If rows stop early, they are taken to share them out evenly."""
        nest = self.job.nest
        return -(-self.inner.extent // math.prod(nest.extents[axis] for axis in (nest.stop[1] if nest.stop else ())))

    def innermost(self) -> list[Level]:
        extents = {level: level.extent for level in (*self.rows, *self.turns)} | {self.inner: self.terms}
        return _innermost(self.job.nest, extents)


class _Blocks(NamedTuple):
    rows: int
    lanes: int
    height: int
    """The rows of one block."""
    lanes_first: bool
    """Whether neighbouring threads are lanes of one row, and not the same lane of neighbouring rows."""
    chunks: int
    shares: int


def _count(found: Sequence[Level]) -> int:
    return math.prod(level.extent for level in found)


def _power_above(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def _innermost(nest: Nest, extents: dict[Level, int]) -> list[Level]:
    """For each of the arrays of which most is touched, the level with its shortest step. The target's comes first."""
    moving = {
        form: found
        for form, place in enumerate(nest.places)
        if place.view and (found := [level for level in extents if level.steps[form] and extents[level] > 1])
    }
    sizes = {form: math.prod(extents[level] for level in found) for form, found in moving.items()}
    largest = [form for form in moving if sizes[form] == max(sizes.values())]
    return [min(moving[form], key=lambda level: abs(level.steps[form])) for form in largest]


def _long(job: Job, found: Sequence[Level]) -> Level:
    """The innermost level, unless it is too short for a warp."""
    if found and found[0].extent >= jit.WARP:
        return found[0]
    return max(found, key=lambda level: level.extent, default=job.single_point())


def _split(job: Job) -> _Split:
    nest, kept = job.nest, job.levels(job.kept)
    if job.stage.body.combine:
        over = job.levels(nest.over)
        inner = next((level for level in over if nest.stop and nest.stop[0] in level.axes), None) or _long(job, over)
        return _Split(job, kept, inner, [level for level in over if level is not inner])
    crossing = list(dict.fromkeys(_innermost(nest, {level: level.extent for level in kept})))
    if len(crossing) > 1:  # a transposition: lanes along the target, and rows along what is read
        return _Split(job, list(dict.fromkeys([*crossing, *kept]))[1:], crossing[0])
    inner = _long(job, kept)
    return _Split(job, [level for level in kept if level is not inner], inner)


def _blocks(splits: Sequence[_Split]) -> _Blocks:
    """The first of the nests decides all but how a block lies."""
    lead, stage = splits[0], splits[0].job.stage
    rows, turns = _count(lead.rows), _count(lead.turns)
    is_along = any(split.inner in split.innermost() for split in splits)
    is_across = any(level in split.rows for split in splits for level in split.innermost())
    if stage.body.combine == "RECURSE":
        return _Blocks(rows, 1, min(rows, jit.THREADS), False, 1, 1)
    wanted = -(-lead.terms // stage.points)
    lanes = min(_power_above(max(min(wanted, jit.WARP), wanted // _TILES)), jit.THREADS)
    if is_across:
        neighbours = [level for level in lead.rows if level is lead.rows[0] or level.weight < lead.inner.weight]
        lanes = min(lanes, jit.THREADS // _power_above(min(_count(neighbours), jit.WARP)))
    height = min(jit.THREADS // lanes, rows)
    tiles, parts = -(-lead.terms // (lanes * stage.points)), -(-jit.BLOCKS // -(-rows // height))
    if stage.body.combine:  # cutting it costs another launch, which only an idle GPU and long rows repay
        parts = min(parts, tiles * turns // _TILES) if parts > 4 and tiles * turns >= 4 * _TILES else 1
    chunks = max(min(parts, tiles), 1)
    return _Blocks(rows, lanes, height, is_along or not is_across, chunks, max(min(parts // chunks, turns), 1))


def launches(jobs: Sequence[Job]) -> Iterator[Launch]:
    waiting = list(jobs)
    while waiting:
        lead = _split(waiting.pop(0))
        blocks, mode = _blocks([lead]), lead.job.nest.mode
        if blocks.chunks * blocks.shares == 1 or not lead.job.stage.body.combine:
            splits = _with_followers(lead, waiting)
            del waiting[: len(splits) - 1]
            yield _launch(splits, _blocks(splits)._replace(chunks=blocks.chunks, shares=blocks.shares))
        elif mode is Mode.FOLD:
            merging, parts = _merging(lead, blocks.chunks * blocks.shares)
            yield _launch([lead], blocks, parts=parts, resumes=False)
            waiting.insert(0, merging)
        else:
            merging, parts = _merging(lead, blocks.chunks)
            yield _launch([lead], blocks, parts=parts, stores=False)
            yield from launches([merging])
            yield _launch([lead], blocks, parts=parts)


def _merging(split: _Split, count: int) -> tuple[Job, View]:
    """A table with so many parts for each row, and the job that folds it into the target, or else scans it in place."""
    body, nest = split.job.stage.body, split.job.nest
    kind, rows = Scalars(body).kind(body.value), _count(split.rows)
    parts, steps, extents = temporary([count * rows], np.dtype(stored_as(kind))), {}, [1] * len(nest.extents)
    for axis in [axis for level in split.rows for axis in level.axes]:
        steps[axis], extents[axis] = math.prod(extents), nest.extents[axis]
    source = Place(parts, [Coordinate(0, steps | {len(extents): rows})])
    is_fold = nest.mode is Mode.FOLD
    sizes = (body.sizes[TARGET] if is_fold else parts.dtype.itemsize, 8, parts.dtype.itemsize)
    load = Instruction("load", body.instructions[body.value].sort, (), (2, kind))
    body = body._replace(sizes=sizes, instructions=(load,), value=0, guard=None, stop=None, limit=None, parameters=0)
    places = [nest.places[TARGET] if is_fold else source, Place(None, ()), source]
    merging = replace(nest, extents=[*extents, count], places=places, sizes=sizes, parameters=[], stop=None)
    merging.over, merging.resumes = frozenset([len(extents)]), nest.resumes and is_fold
    return Job(Stage(body if is_fold else body._replace(target=kind), split.job.stage.row_levels, 0), merging), parts


def _with_followers(lead: _Split, waiting: Sequence[Job]) -> list[_Split]:
    """A fold and the next nests, for as long as each row of theirs needs only the same row of those before.

    One block then takes a row through them all, and finds in its cache what it has read before.
    """
    first = lead.job
    if first.nest.mode is not Mode.FOLD or first.nest.stop or first.stage.body.combine == "RECURSE":
        return [lead]
    members = [(first, [axis for level in lead.rows for axis in level.axes])]
    splits = [replace(lead, rows=[first.levels([axis])[0] for axis in members[0][1]])]
    for job in waiting[: _MOST_STAGES - 1]:
        axes = _row_axes(job, members)
        if axes is None or not (split := _follower(job, axes)) or not _are_apart([*members, (job, axes)]):
            break
        if split.inner.extent * _count(split.turns) > _TILES * max(lead.inner.extent * _count(lead.turns), jit.WARP):
            break  # the blocks that suit the first would be too few for it
        members.append((job, axes))
        splits.append(split)
    return splits if len(splits) > 1 else [lead]


def _follower(job: Job, axes: Sequence[int]) -> _Split | None:
    rows, rest = [job.levels([axis])[0] for axis in axes], job.levels(set(job.kept) - set(axes))
    if job.nest.mode is Mode.ASSIGN and len(rest) <= 1:
        return _Split(job, rows, rest[0] if rest else job.single_point())
    if job.nest.mode is Mode.FOLD and not (rest or job.nest.stop or job.stage.body.combine == "RECURSE"):
        return replace(_split(job), rows=rows)
    return None


def _dimensions(job: Job, axes: Sequence[int]) -> Iterator[tuple[View, tuple[int | None, ...]]]:
    """For each access, the dimension whose coordinate is each of these axes."""
    for place in job.nest.places:
        if place.view:
            yield place.view, tuple(place.dimension_of(axis, 0) for axis in axes)


def _row_axes(job: Job, members: Sequence[tuple[Job, list[int]]]) -> list[int] | None:
    """The axes of a job that stand for the members' rows, going by an array that they have in common."""
    wanted = [members[0][0].nest.extents[axis] for axis in members[0][1]]
    known = {view: found for member in members for view, found in _dimensions(*member) if None not in found}
    for place in job.nest.places:
        if place.view in known:
            axis_at = {place.dimension_of(axis, 0): axis for axis in job.kept}
            axes = [axis_at[dimension] for dimension in known[place.view] if dimension in axis_at]
            if [job.nest.extents[axis] for axis in axes] == wanted:
                return axes
    return None


def _are_apart(members: Sequence[tuple[Job, list[int]]]) -> bool:
    """Whether every access to an array that is written has the row in the same dimensions, so that no two rows meet."""
    written = {job.nest.places[TARGET].view for job, _ in members}
    accesses = {(view, found) for member in members for view, found in _dimensions(*member) if view in written}
    return len(accesses) == len(written) and not any(None in found for _, found in accesses)


def _launch(splits: Sequence[_Split], blocks: _Blocks, **changes: int | View) -> Launch:
    arguments: dict[str, int | View] = {"rows": blocks.rows, "lanes_first": blocks.lanes_first}
    for k, split in enumerate(splits):
        tile = blocks.lanes * split.job.stage.points
        span = -(-split.inner.extent // (tile * blocks.chunks)) * tile
        own = _arguments(split)
        own.update({"span": span, "parts": _NO_PARTS, "stores": True, "failed": FAILED, **changes})
        arguments |= {f"{name}_{k}": argument for name, argument in own.items()}
    grid = -(-blocks.rows // blocks.height), blocks.chunks, blocks.shares
    block = (blocks.lanes, blocks.height) if blocks.lanes_first else (blocks.height, blocks.lanes)
    return Launch(kernel(tuple(_stage(split, len(splits) > 1) for split in splits)), grid, block, arguments)


def _stage(split: _Split, is_fused: bool) -> Stage:
    """A nest that runs alone has one kernel for every layout."""
    stage, nest = split.job
    moving = {form for level in (split.inner, *split.turns) for form, step in enumerate(level.steps) if step}
    sizes = [place.view.reach()[1] // size for place, size in zip(nest.places, nest.sizes, strict=True) if place.view]
    steady = frozenset(range(len(nest.places))) - moving if is_fused else frozenset()
    return stage._replace(steady=steady, is_huge=max(sizes, default=0) >= 2**32)


def _arguments(split: _Split) -> dict[str, int | View]:
    """By their names in kernels.py. Offsets count entries, from the lowest of their view."""
    (stage, nest), found = split.job, dict[str, int | View]()
    units = [size if place.view else 1 for place, size in zip(nest.places, nest.sizes, strict=True)]
    integers = [nest.volume]
    for form, (place, (start, steps)) in enumerate(zip(nest.places, nest.flat(), strict=True)):
        low, size = place.view.reach() if place.view else (0, 0)
        found |= {f"start{form}": (start - low) // units[form], f"length{form}": size // units[form]}
        if place.view:
            found[f"array{form}"] = place.view
        else:
            integers.append(abs(start) + sum(abs(step) * n for step, n in zip(steps, nest.extents, strict=True)))
    for k, given in enumerate(nest.parameters):
        integers.append(given[0].strides[given[1]] // word_size(given[0].dtype) if type(given) is tuple else int(given))
        found[f"parameter{k}"] = integers[-1]
    if not all(-(2**63) <= number < 2**63 for number in integers):
        raise NotCompiled("an integer does not fit 64 bits")
    named = {"": split.inner}
    for name, given, count in ("row", split.rows, stage.row_levels), ("turn", split.turns, stage.turn_levels):
        padded = [*given, *[split.job.single_point()] * (count - len(given))]
        named |= {f"{name}{k}": level for k, level in enumerate(padded)}
    for name, level in named.items():
        found[f"{name}extent"] = level.extent
        found[f"{name}multiplier"], found[f"{name}shift"] = reciprocal(level.extent or 1)
        found |= {f"{name}step{form}": step // units[form] for form, step in enumerate(level.steps)}
    return found | {"turns": _count(split.turns), "resumes": nest.resumes, "stops": bool(nest.stop)}
