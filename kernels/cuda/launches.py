"""A nest at known sizes as launches: which level the threads lie along, and into how many parts a fold is cut."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opsem.kernels.compiler.bodies import Body, word_size
from opsem.kernels.compiler.nests import Level, Nest, View, levels, temporary
from opsem.kernels.compiler.steps import Mode, NotCompiled
from opsem.kernels.cuda import sorting
from opsem.kernels.cuda.kernels import GROUP, Header, kernel, table_kernel
from opsem.kernels.cuda.scalars import stored_as
from opsem.reference.dtypes import INT64, DType

_WARP, _EACH, _BUSY = 32, 8, 1 << 17
"""The points that one item should have, and the items that keep a large GPU busy.

They decide the order of a sum, so they do not depend on the device.
"""
FAILED = temporary([1], INT64)
"""Where a kernel says that a check has failed."""


class Launch(NamedTuple):
    code: Any
    items: int
    scalars: Sequence[Any]
    arrays: Sequence[tuple[View, DType]]
    """Each is passed as a vector from its lowest entry to its highest."""


def _parts_of(total: int, size: int) -> int:
    return -(-total // size)


def _words(numbers: Sequence[int]) -> tuple[np.uint64, ...]:
    return tuple([np.uint64(number % (1 << 64)) for number in numbers])


class Launcher:
    def __init__(self, nest: Nest, body: Body, depth: int) -> None:
        self.nest, self.body, self.depth, self.kernel = nest, body, depth, kernel(body, depth)
        flat = nest.flat()
        self.levels, self.idle = levels(nest, flat), Level(1, [0] * len(flat))
        self.units = [size if place.view else 1 for place, size in zip(nest.places, nest.sizes, strict=True)]
        self.starts = [
            start - (place.view.reach()[0] if place.view else 0)
            for place, (start, _) in zip(nest.places, flat, strict=True)
        ]
        self.parameters = [
            each[0].strides[each[1]] // word_size(each[0].dtype) if type(each) is tuple else int(each)
            for each in nest.parameters
        ]
        reaches = [
            abs(start) + sum(abs(step) * extent for step, extent in zip(steps, nest.extents, strict=True))
            for place, (start, steps) in zip(nest.places, flat, strict=True)
            if not place.view
        ]
        if not all(-(1 << 63) <= number < 1 << 63 for number in (*self.parameters, *reaches, nest.volume)):
            raise NotCompiled("an integer does not fit 64 bits")

    def _launch(self, header: Header, inner: Level, *groups: Sequence[Level], parts: View | None = None) -> Launch:
        def in_entries(offsets: Sequence[int]) -> list[int]:
            return [offset // unit for offset, unit in zip(offsets, self.units, strict=True)]

        padded = [level for group in groups for level in (*group, *[self.idle] * (self.depth - len(group)))]
        words = [*self.parameters, *header, *in_entries(self.starts)]
        words += [word for level in (inner, *padded) for word in (level.extent, *in_entries(level.steps))]
        arrays = [
            (view, np.dtype(kind)) for k, kind in self.kernel.arrays.items() if (view := self.nest.places[k].view)
        ]
        arrays += [(view, view.dtype) for view in (parts, FAILED if self.kernel.can_fail else None) if view]
        return Launch(self.kernel.code, header.rows * header.lanes * header.chunks, [_words(words)], arrays)

    def launches(self) -> Iterator[Launch]:
        if self.kernel.kind:
            yield from self._combining(self.kernel.kind)
            return
        inner, *outer = self.levels or [self.idle]
        lanes = min(inner.extent, _parts_of(inner.extent, _EACH * _WARP) * _WARP)
        yield self._launch(Header(math.prod(level.extent for level in outer), lanes, row_period=lanes), inner, outer)

    def _combining(self, kind: str) -> Iterator[Launch]:
        nest, combine, is_scan = self.nest, str(self.body.combine), self.nest.mode is Mode.SCAN
        kept, over = [[level for level in self.levels if level.is_over == side] for side in (False, True)]
        over.sort(key=lambda level: not (nest.stop and nest.stop[0] in level.axes))
        (inner, *outer), rows = over or [self.idle], math.prod(level.extent for level in kept)
        turns = math.prod(level.extent for level in outer)
        is_along = next((level is inner for level in self.levels if level.weight), False) and not is_scan
        wanted = 1 if combine == "RECURSE" else max(_parts_of(_BUSY, rows), _WARP * is_along)
        lanes = max(min(wanted, inner.extent // _EACH), 1)
        chunks = max(min(wanted // lanes, turns, inner.extent * turns // (lanes * _EACH)), 1)
        header = Header(rows, lanes, *((1, lanes) if is_along else (rows, 1)), chunks, turns, stops=bool(nest.stop))
        header = header._replace(span=_parts_of(inner.extent, lanes) * is_scan)
        parts = temporary([lanes * chunks, rows] if lanes * chunks > 1 else [0], np.dtype(stored_as(kind)))
        if lanes * chunks == 1:
            yield self._launch(header._replace(resumes=nest.resumes), inner, kept, outer, parts=parts)
            return
        yield self._launch(header._replace(stores=False), inner, kept, outer, parts=parts)
        if is_scan:
            yield from running(parts, combine, kind)
            yield self._launch(header._replace(carried=1), inner, kept, outer, parts=parts)
            return
        while parts.shape[0] > GROUP:
            yield (launch := _grouped(parts, combine, kind))
            parts = launch.arrays[-1][0]
        last = Header(rows, 1, turns=0, carried=parts.shape[0], resumes=nest.resumes)
        yield self._launch(last, inner, kept, outer, parts=parts)


def _grouped(table: View, combine: str, kind: str) -> Launch:
    """Its last array gets the total of each group of rows."""
    upper = temporary([_parts_of(table.shape[0], GROUP), table.shape[1]], table.dtype)
    arrays = [(view, view.dtype) for view in (table, upper)]
    return Launch(table_kernel(combine, kind, False), math.prod(upper.shape), [_words(table.shape)], arrays)


def running(table: View, combine: str, kind: str) -> Iterator[Launch]:
    """Replaces each row of a table by the total of those before it."""
    totals = _grouped(table, combine, kind)
    if table.shape[0] > GROUP:
        yield totals
        yield from running(totals.arrays[-1][0], combine, kind)
    yield totals._replace(code=table_kernel(combine, kind, True))


def on_indices(code: Any, items: int, scalars: Sequence[int], *views: View) -> Launch:
    return Launch(code, items, scalars, [(view, INT64) for view in views])


def sorted_by(keys: View, buckets: int, starts: View, order: View | None, places: View | None) -> Iterator[Launch]:
    count, stride = math.prod(keys.shape), keys.strides[0] // 8 if len(keys.shape) == 1 else 1
    chunks, shifts = _parts_of(count, sorting.CHUNK), range(0, buckets.bit_length(), sorting.BITS)
    cells = [temporary([count], INT64) for _ in range(2)]
    orders = [temporary([count], INT64), order or temporary([count], INT64)][:: 1 if len(shifts) % 2 else -1]
    yield on_indices(sorting.begin, count, [count, -keys.reach()[0] // 8, stride, buckets], keys, cells[0], orders[0])
    for shift in shifts:
        digits = min((buckets >> shift) + 1, 1 << sorting.BITS)
        counts = temporary([digits * chunks, 1], INT64)
        yield on_indices(sorting.tally, chunks, [count, chunks, shift, digits], cells[0], counts)
        yield from running(counts, "SUM", "int64")
        yield on_indices(sorting.deal, chunks, [count, chunks, shift], cells[0], orders[0], counts, cells[1], orders[1])
        cells, orders = cells[::-1], orders[::-1]
    yield on_indices(sorting.find_starts, buckets + 3, [count], cells[0], starts)
    if places:
        yield on_indices(sorting.find_places, count, [count], cells[0], orders[0], starts, places)
