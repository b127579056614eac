"""Copies that put an operand into a layout that its nest runs quickly on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opsem.kernels.compiler.bodies import BITS, DEPTH, TARGET, VECTOR_BYTES, Body, Instruction
from opsem.kernels.compiler.cpu import jit, runtime
from opsem.kernels.compiler.cpu.arrangements import estimate
from opsem.kernels.compiler.nests import Coordinate, Level, Nest, Place, View, is_copy, levels, temporary
from opsem.kernels.compiler.steps import Mode

NOTHING = Place(None, ())
DIRECT = 1 << 24


def copier(size: int) -> Body:
    load = Instruction("load", BITS, (), (2, BITS))
    return Body(Mode.ASSIGN.name, None, "", "", BITS, VECTOR_BYTES // size, (size, 8, size), 0, (load,), 0)


def along(view: View, axes: Sequence[int]) -> Place:
    return Place(view, [Coordinate(0, {axis: 1}) for axis in axes])


def staged(nest: Nest) -> list[Nest]:
    """The nest, and a transposition of each operand that lies across the rest, if that is quicker."""
    if nest.mode is None or nest.volume < 256 or len(found := levels(nest, nest.flat())) < 2:
        return [nest]
    lines = {
        form: line
        for form, place in enumerate(nest.places)
        if place.view and form not in nest.steered and place.word_axis is None
        if (line := next((level for level in found if level.steps[form] == nest.sizes[form]), None))
    }
    chosen = list(dict.fromkeys(lines.values()))
    if len(chosen) < 2:
        return [nest]
    options = [(estimate(nest, found), [nest]), *[_turned(nest, found, lines, line) for line in chosen]]
    return min(options, key=lambda option: option[0])[1]


def _turned(nest: Nest, found: Sequence[Level], lines: dict[int, Level], line: Level) -> tuple[float, list[Nest]]:
    """With the operands made contiguous along one level, and the cycles for each point."""
    model = next(form for form in lines if lines[form] is line)
    order = sorted(found, key=lambda level: abs(level.steps[model]) or 1 << 62)
    nests, cycles = [turned := replace(nest, places=list(nest.places))], 0.0
    for form, own in lines.items():
        place, size, side = nest.places[form], nest.sizes[form], min(own.extent, line.extent, 16)
        is_free = form != TARGET or nest.mode is Mode.ASSIGN
        if not (
            place.view
            and is_free
            and side >= 4
            and own is not line
            and line.steps[form]
            and place.is_inside(nest.extents)
        ):
            continue
        axes = [axis for level in [line, *order] if level.steps[form] for axis in level.axes]
        axes = list(dict.fromkeys(axes))[::-1]
        extents = [extent if axis in axes else 1 for axis, extent in enumerate(nest.extents)]
        copy = turned.places[form] = along(temporary([extents[axis] for axis in axes], place.view.dtype), axes)
        places = [place, NOTHING, copy] if form == TARGET else [copy, NOTHING, place]
        moved = Nest(Mode.ASSIGN, runtime.address(f"transpose{size}"), extents, places, (size, 8, size), [], 8, cost=4)
        moved.is_transposition, square = True, 1 << side.bit_length() - 1
        nests.insert(len(nests) if form == TARGET else 0, moved)
        cycles += (
            (0.4 if side >= 8 else 0.6) * (1 if side == square else 2 * square / side) * moved.volume / nest.volume
        )
        if is_copy(nest) and moved.volume == nest.volume and (nest.places[TARGET].view or place.view).size < DIRECT:
            moved.places = list(nest.places)
            return cycles, [moved]
    return cycles + estimate(turned, levels(turned, turned.flat())), nests


def _affine_reads(nest: Nest) -> list[Place]:
    return [place for k, place in enumerate(nest.places) if nest.mode and k > DEPTH and k not in nest.steered]


def compacted(nests: Sequence[Nest]) -> Iterator[Nest]:
    """An argument with gaps between its entries that is read many times over is first copied without them."""
    reads = Counter[View]()
    for nest in nests:
        for place in _affine_reads(nest):
            view = place.view
            if view and view.size > 1024 and view.dtype.itemsize in (1, 2, 4, 8):
                steps = [abs(stride) for stride, count in zip(view.strides, view.shape, strict=True) if count > 1]
                reads[view] += nest.volume * view.dtype.itemsize * (min(steps) > view.dtype.itemsize)
    copies: dict[View, View] = {}
    for nest in nests:
        for place in _affine_reads(nest):
            if (view := place.view) and view.size and reads[view] >= 3 * view.size:
                if view not in copies:
                    copies[view], body = temporary(view.shape, view.dtype), copier(view.dtype.itemsize)
                    places = [along(copies[view], axes := range(len(view.shape))), NOTHING, along(view, axes)]
                    yield Nest(
                        Mode.ASSIGN, jit.kernel(body), list(view.shape), places, body.sizes, [], body.lanes, cost=1
                    )
                place.view = copies[view]
        yield nest
