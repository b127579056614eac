"""Layouts that nests run quickly on: those of temporaries are chosen, and other operands are copied into them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from opsem.compiler.bodies import BITS, DEPTH, TARGET, VECTOR_BYTES, Body, Instruction
from opsem.compiler.cpu import jit, runtime
from opsem.compiler.cpu.arrangements import estimate, tiled_estimate
from opsem.compiler.cpu.records import LEFT, RIGHT
from opsem.compiler.nests import Coordinate, Level, Nest, Place, View, is_copy, levels, temporary
from opsem.compiler.steps import Mode

NOTHING = Place(None, ())
DIRECT = 1 << 24
"""A larger transposition goes by way of a task's temporary, so that its result is written in long runs."""
_FEW_POINTS = 256
_NEAR_BYTES = 1 << 18
"""A copy this small stays in the cache, so it pays sooner."""
_COPY_CYCLES, _TRANSPOSITION_CYCLES = 0.35, 0.4
"""For each entry."""

_Copies = dict[tuple[Any, ...], View]
"""The copies that have been made, by the view, the first byte, and each dimension's extent and step."""


class _Option(NamedTuple):
    cycles: float
    nests: list[Nest]
    copies: _Copies


@cache
def copier(size: int) -> Body:
    load = Instruction("load", BITS, (), (2, BITS))
    return Body(Mode.ASSIGN.name, None, "", "", BITS, VECTOR_BYTES // size, (size, 8, size), 0, (load,), 0)


def along(view: View, axes: Sequence[int]) -> Place:
    return Place(view, [Coordinate(0, {axis: 1}) for axis in axes])


def staged(nests: list[Nest]) -> list[Nest]:
    """With the copies that make them quicker."""
    _choose_layouts(nests)
    return [nest for option in _options(_compacted(nests)) for nest in option.nests]


def _options(nests: Iterable[Nest]) -> Iterator[_Option]:
    copies: _Copies = {}
    for nest in nests:
        yield (option := _quickest(nest, copies))
        copies = {key: copy for key, copy in (copies | option.copies).items() if key[0] is not nest.places[TARGET].view}


def _choose_layouts(nests: Sequence[Nest]) -> None:
    """Each temporary of floats gets the layout that the nests which use it are quickest on."""
    for view, writer in {nest.places[TARGET].view: nest for nest in nests if nest.mode}.items():
        is_free = view and view.slot is None and not view.users and view.dtype.kind == "f"
        if view and is_free and view.size >= 1 << 13 and len(orders := _orders(view, writer)) > 1:
            users, cycles = [nest for nest in nests if any(place.view is view for place in nest.places)], []
            for order in orders:
                view.lay_out(order)
                cycles.append(sum([option.cycles for option in _options(users)]))
            view.lay_out(orders[cycles.index(min(cycles)) if min(cycles) < 0.8 * cycles[0] else 0])


def _orders(view: View, writer: Nest) -> list[tuple[int, ...]]:
    """Row-major; if it ends in short dimensions, with those first; and like its writer's largest operand."""
    dims = tuple(dim for dim, size in enumerate(view.shape) if size > 1)
    orders, sizes = [dims], [view.shape[dim] for dim in dims]
    if sizes and sizes[-1] <= 32:
        orders += [dims[k:] + dims[:k] for k in range(1, len(dims)) if math.prod(sizes[k:]) < math.prod(sizes[:k])]
    for place in writer.places[DEPTH + 1 :]:
        if place.view and math.prod(place.view.shape) == writer.volume == math.prod(view.shape):
            steps, index = place.flat(len(writer.extents), 0)[1], writer.places[TARGET].index
            orders.append(tuple(sorted(dims, key=lambda dim: -sum([abs(steps[axis]) for axis in index[dim].steps]))))
    return list(dict.fromkeys(orders))


def _quickest(nest: Nest, copies: _Copies) -> _Option:
    """The search ends once no copy could pay for itself, since a call with new shapes waits for it."""
    plain = replace(nest, is_product=False) if nest.is_product else nest
    if nest.mode is None or nest.volume < _FEW_POINTS or len(found := levels(nest, nest.flat())) < 2:
        return _Option(0, [plain], {})
    options = []
    for wide in (RIGHT, LEFT) if nest.is_product else ():
        if option := _tiled(nest, wide):
            options.append(option)
            if option.cycles * nest.lanes <= 1.5 * nest.volume:
                return min(options, key=lambda option: option.cycles)
    options.append(_Option(estimate(plain, found) * nest.volume, [plain], {}))
    ideal = (3 + nest.cost / 3) / nest.lanes
    if min([option.cycles for option in options]) > (ideal + _TRANSPOSITION_CYCLES) * nest.volume:
        lines = {form: line for form in range(len(nest.places)) if (line := _line(nest, form, found))}
        if len(chosen := dict.fromkeys(lines.values())) > 1:
            options += [_turned(plain, found, lines, line, copies) for line in chosen]
    return min(options, key=lambda option: option.cycles)


def _line(nest: Nest, form: int, found: Sequence[Level]) -> Level | None:
    """The level along which a form's entries are neighbours, or nearly so if it is read."""
    place, size = nest.places[form], nest.sizes[form]
    if not place.view or form in nest.steered or place.word_axis is not None:
        return None
    for step in (size,) if form == TARGET else (size, -size, 2 * size, 3 * size, 4 * size):
        for level in found:
            if level.steps[form] == step:
                return level
    return None


def _copy(nest: Nest, form: int, axes: Sequence[int]) -> Nest:
    """Give a form of the nest a temporary that is row-major along these axes. Gives the copy to it, or from it."""
    place, size = nest.places[form], nest.sizes[form]
    assert place.view
    own = nest.places[form] = along(temporary([nest.extents[axis] for axis in axes], place.view.dtype), axes)
    extents = [extent if axis in axes else 1 for axis, extent in enumerate(nest.extents)]
    places, body = [place, NOTHING, own] if form == TARGET else [own, NOTHING, place], copier(size)
    return Nest(Mode.ASSIGN, jit.kernel(body), extents, places, body.sizes, [], body.lanes, cost=1)


def _outermost_first(steps: Sequence[int]) -> list[int]:
    return sorted([axis for axis, step in enumerate(steps) if step], key=lambda axis: -abs(steps[axis]))


def _transposition(copy: Nest) -> list[Nest]:
    """Entries that are not neighbours in the source are first made so."""
    size, steps = copy.sizes[TARGET], copy.flat()[2][1]
    closer = [] if size in steps else [_copy(copy, 2, _outermost_first(steps))]
    return [*closer, replace(copy, kernel=runtime.address(f"transpose{size}"), cost=4, lanes=8, is_transposition=True)]


def _transposition_cycles(side: int) -> float:
    """For each entry. Its tiles are squares of a power of 2, which overlap where they do not fit."""
    square = 1 << side.bit_length() - 1
    return _TRANSPOSITION_CYCLES * (1 if side >= 8 else 1.5) * (1 if side == square else 2 * square / side)


def _turned(nest: Nest, found: Sequence[Level], lines: dict[int, Level], line: Level, known: _Copies) -> _Option:
    """With the operands made contiguous along one level."""
    model = next(form for form in lines if lines[form] is line)
    order = sorted(found, key=lambda level: abs(level.steps[model]) or 1 << 62)
    nests, copies, cycles = [turned := replace(nest, places=list(nest.places))], {}, 0.0
    target = nest.places[TARGET].view
    is_far = target and target.slot is not None and target.size >= DIRECT
    for form, own in lines.items():
        place, side = nest.places[form], min(own.extent, line.extent, 16)
        is_free = form != TARGET or not (nest.resumes or nest.mode is Mode.UPDATE)
        if not (is_free and side >= 4 and own is not line and line.steps[form] and place.is_inside(nest.extents)):
            continue
        axes = list(dict.fromkeys([axis for level in [line, *order] if level.steps[form] for axis in level.axes]))[::-1]
        start, steps = place.flat(len(nest.extents), 0)
        key = place.view, start, *[(nest.extents[axis], steps[axis]) for axis in axes]
        if form != TARGET and key in known:
            turned.places[form] = along(known[key], axes)
            continue
        copy = _copy(turned, form, axes)
        each = _transposition_cycles(side) + _COPY_CYCLES * (own.steps[form] != nest.sizes[form])
        cycles += each * copy.volume * (1.5 if is_far and form == TARGET else 1)  # it cannot go round the cache
        is_whole = is_copy(nest) and copy.volume == nest.volume and line.steps[TARGET] == nest.sizes[TARGET]
        if is_whole and not is_far:
            return _Option(cycles, _transposition(replace(copy, places=list(nest.places))), {})
        if form == TARGET:
            nests += _transposition(copy)
        elif made := copy.places[TARGET].view:
            nests, copies[key] = [*_transposition(copy), *nests], made
    return _Option(cycles + estimate(turned, levels(turned, turned.flat())) * nest.volume, nests, copies)


def _tiled(nest: Nest, wide: int) -> _Option | None:
    """A matrix product in tiles, with the vectors along the axes that only one of its factors has."""
    places = [*nest.places[:LEFT], nest.places[LEFT + RIGHT - wide], nest.places[wide]]
    tiled = replace(nest, kernel=jit.product_kernel(nest.sizes[TARGET]), places=places)
    target, _, left, right = (steps for _, steps in tiled.flat())
    columns = [axis for axis in _outermost_first(target) if right[axis] and not left[axis]]
    has_rows = any(a and not b for axis, (a, b) in enumerate(zip(left, right, strict=True)) if axis not in nest.over)
    if not (columns and has_rows) or not all(place.is_inside(nest.extents) for place in places[LEFT:]):
        return None
    nests, cycles = [tiled], 0.0
    like_left = [own and (other or own) for own, other in zip(right, left, strict=True)]  # so that the terms merge
    for form, steps, model in (RIGHT, right, like_left), (TARGET, target, target):
        run = 1
        for axis in reversed(columns):
            if steps[axis] != run * nest.sizes[form]:
                break
            run *= nest.extents[axis]
        if run < min(math.prod([nest.extents[axis] for axis in columns]), 3 * nest.lanes):
            copy = _copy(tiled, form, [axis for axis in _outermost_first(model) if axis not in columns] + columns)
            moved = _quickest(copy, {})
            nests = [*nests, *moved.nests] if form == TARGET else [*moved.nests, *nests]
            cycles += moved.cycles or _COPY_CYCLES * copy.volume
    return _Option(cycles + tiled_estimate(tiled) * nest.volume, nests, {})


def _is_awkward(nest: Nest, place: Place, view: View) -> bool:
    """Whether it has gaps between its entries, or is not row-major and a map reads overlapping windows of it."""
    size, steps = view.dtype.itemsize, [abs(s) for s, count in zip(view.strides, view.shape, strict=True) if count > 1]
    span = math.prod([nest.extents[axis] for axis in {axis for each in place.index for axis in each.steps}])
    return min(steps) > size or (steps[-1] > size and nest.mode is Mode.ASSIGN and span * size >= 2 * view.size)


def _compacted(nests: Sequence[Nest]) -> Iterator[Nest]:
    """An argument in an awkward layout that is read many times over is first copied to a row-major one."""
    reads = Counter[View]()

    def affine_reads(nest: Nest) -> Iterator[tuple[Place, View]]:
        for form, place in enumerate(nest.places if nest.mode and not nest.is_product else ()):
            view = place.view
            if view and form > DEPTH and form not in nest.steered and place.word_axis is None and view.slot is not None:
                yield place, view

    for nest in nests:
        for place, view in affine_reads(nest):
            if view.size > max(1024, view.dtype.itemsize) and _is_awkward(nest, place, view):
                reads[view] += nest.volume * view.dtype.itemsize
    copies: dict[View, View | None] = {}
    for nest in nests:
        for place, view in affine_reads(nest):
            if reads[view] >= max((2 if view.size <= _NEAR_BYTES else 3) * view.size, 1):
                if view not in copies:
                    size, axes = view.dtype.itemsize, range(len(view.shape))
                    whole = Nest(Mode.ASSIGN, 0, list(view.shape), [NOTHING, NOTHING, along(view, axes)], (8, 8, size))
                    yield _copy(whole, 2, axes)
                    copies[view] = whole.places[2].view
                place.view = copies[view]
        yield nest
