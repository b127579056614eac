"""The steps for folds that look for equal keys: a counting sort, or a table with a cell for each key."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from opsem.compiler.builder import Builder, canonical
from opsem.compiler.integers import add, extent, greatest, least, row_major, times
from opsem.compiler.pieces import resized
from opsem.compiler.searches import Bisection, search
from opsem.compiler.steps import Loop, Mode, Sort, is_static, reads_data
from opsem.reference import patterns
from opsem.reference.patterns import Grouping, Nest, Selection, axes_in, ceiling, in_order, new_axis, read
from opsem.spec.simplify import inside, minus, op, replace
from opsem.spec.sorts import INT
from opsem.spec.terms import ONE, TRUE, ZERO, Kind, Term, const, subterms


@dataclass(frozen=True)
class _Cells:
    """For each key, the static range of values that matters: where it begins, and how many it has."""

    lows: tuple[Term, ...]
    sizes: tuple[Term, ...]

    @property
    def count(self) -> Term:
        return times(*self.sizes)

    def of(self, builder: Builder, keys: Sequence[Term]) -> tuple[Term, Term]:
        """Whether some keys have a cell, and its number."""
        digits = [minus(builder.value(key), low) for key, low in zip(keys, self.lows, strict=True)]
        doubted = [
            (k, n) for k, n in zip(digits, self.sizes, strict=True) if k.kind is not Kind.MOD or k.args[1] is not n
        ]
        fits = builder.ranges.pruned(op(Kind.AND, TRUE, *[inside(k, n) for k, n in doubted]))
        return fits, row_major(digits, self.sizes)


def _cells(builder: Builder, grouping: Grouping, wanted: Sequence[Term]) -> _Cells:
    spans = []
    for key, sought in zip(grouping.keys, wanted, strict=True):
        if key.kind is Kind.MOD and is_static(key.args[1]):
            builder.assume(op(Kind.LT, ZERO, key.args[1]), "a divisor is not positive")
            spans.append((ZERO, key.args[1]))
        elif axis := next((side for side in (sought, key) if side in axes_in(side)), None):
            spans.append((ZERO, greatest(builder.size(extent(axis)), ZERO)))
        elif bound := builder.ranges.bound(key):
            spans.append((ZERO, greatest(bound, ZERO)))
        elif not axes_in(sought):
            spans.append((builder.size(sought), ONE))
        else:
            is_empty = op(Kind.OR, *[op(Kind.LE, extent(axis), ZERO) for axis in grouping.axes])
            high, low = (builder.size(op(Kind.WHERE, is_empty, ZERO, ceiling(k))) for k in (key, op(Kind.NEG, key)))
            spans.append((op(Kind.NEG, low), add(high, low, ONE)))
    sizes = [size.args[2] if _is_clamped(builder, size) else size for _, size in spans]
    cells = _Cells(tuple(low for low, _ in spans), tuple(sizes))
    points = add(times(*map(extent, grouping.axes)), times(*map(extent, axes_in(*wanted))))
    builder.assume_within(cells.count, times(const(8), points), "the keys are too far apart for a table")
    return cells


def _is_clamped(builder: Builder, size: Term) -> bool:
    """Whether this is the greater of 0 and a number that is known not to be less."""
    return size.kind is Kind.WHERE and size is greatest(size.args[2], ZERO) and builder.ranges.is_natural(size.args[2])


def _sorted(builder: Builder, grouping: Grouping, wanted: Sequence[Term]) -> tuple[Sort, Term]:
    """The sort, and the wanted bucket."""
    cells = _cells(builder, grouping, wanted)
    fits, cell = cells.of(builder, grouping.keys)
    key = cell if len(grouping.keys) == 1 else op(Kind.WHERE, fits, cell, cells.count)
    table = builder.table(grouping.axes, key, is_own=len(grouping.axes) > 1)

    def compute() -> Sort:
        sort = Sort(table, cells.count, builder.buffer([add(cells.count, const(3))], INT))
        builder.steps.append(sort)
        return sort

    fits, cell = cells.of(builder, wanted)
    bucket = op(Kind.WHERE, fits, cell, add(cells.count, ONE))
    return builder.remembered(("sort", table, cells.count), compute), bucket


def bucket_size(sort: Sort, bucket: Term) -> Term:
    return minus(read(sort.starts, [add(bucket, ONE)]), read(sort.starts, [bucket]))


def _order(builder: Builder, sort: Sort) -> Term:
    sort.order = sort.order or builder.buffer([times(*builder.shape_of(sort.keys))], INT)
    return sort.order


def widened(builder: Builder, axis: Term, term: Term) -> Term:
    """The axis along all of a vector that the term always reads at it. No bound can go past that vector's end, so
    its length serves for every bound, and needs no look at the data."""
    parts = subterms([term], lambda part: part.kind in (Kind.ADD, Kind.MUL, Kind.MOD, Kind.FLOORDIV))
    vectors = [part.args[0] for part in parts if part.kind is Kind.READ and part.args[1].args == (axis,)]
    return resized(axis, builder.shape_of(vectors[0])[0]) if vectors and vectors[0].kind is Kind.VAR else axis


def _is_keyed(grouping: Grouping) -> bool:
    return all(key.sort is INT for key in grouping.keys) and any(map(reads_data, grouping.keys))


def counted(builder: Builder, nest: Nest) -> Term | None:
    if nest.kind is not Kind.SUM or nest.body is not ONE:
        return None
    if (chosen := patterns.selection(nest)) and _is_keyed(chosen.grouping):
        return _selected(builder, chosen)
    found = patterns.search(nest)
    if not (found and found.is_count and _is_keyed(found.grouping)):
        return None
    if own := patterns.place(found):
        sort, _ = _sorted(builder, own.grouping, own.grouping.keys)
        sort.places = sort.places or builder.buffer(builder.shape_of(sort.keys), INT)
        return add(read(sort.places, own.grouping.axes), const(own.own))
    if found.cut and found.grouping.axes != (found.cut.rank,):
        return None
    grouping = found.grouping
    if found.cut:
        whole = widened(builder, found.cut.rank, grouping.keys[0])
        grouping = Grouping((whole,), tuple(replace(key, {found.cut.rank: whole}) for key in grouping.keys))
    sort, bucket = _sorted(builder, grouping, found.wanted)
    if found.cut is None:
        return bucket_size(sort, bucket)
    bound = builder.value(found.cut.bound)
    axes = in_order(axes_in(bucket, bound))
    place = new_axis(times(*builder.shape_of(sort.keys)), axes)
    position = read(_order(builder, sort), [add(read(sort.starts, [bucket]), place)])
    counts = read(builder.filled(axes, ZERO), axes)
    search(builder, Bisection(place, bucket_size(sort, bucket), position, op(Kind.LT, position, bound), True), counts)
    return counts


def _selected(builder: Builder, found: Selection) -> Term:
    sort, bucket = _sorted(builder, found.grouping, found.wanted)
    number, most, length = map(builder.value, (found.number, found.most, extent(found.grouping.axes[-1])))
    point = read(_order(builder, sort), [add(read(sort.starts, [bucket]), number)])
    if len(found.grouping.axes) > 1:
        point = op(Kind.MOD, point, length)
    if found.shift or most is not length:
        point = least(greatest(add(point, const(found.shift)), ZERO), greatest(most, ZERO))
    chosen = op(Kind.WHERE, op(Kind.LT, number, bucket_size(sort, bucket)), point, greatest(most, ZERO))
    return builder.ranges.pruned(op(Kind.WHERE, op(Kind.LT, number, ZERO), ZERO, chosen))


def joined(builder: Builder, nest: Nest) -> Term | None:
    """A fold over the points whose keys equal values from outside: fold each key's points once, then look up."""
    found = patterns.search(nest)
    if not found or found.cut or not _is_keyed(found.grouping):
        return None
    rest, cells = found.rest, _cells(builder, found.grouping, found.wanted)
    others = in_order(rest.grid.difference(rest.axes))
    fits, cell = cells.of(builder, found.grouping.keys)
    value, guard = builder.value(rest.body), op(Kind.AND, *map(builder.value, rest.guards), fits)
    neutral = builder.neutral(nest.kind, value.sort)
    table = builder.filled(canonical([new_axis(cells.count, ()), *others]), neutral)
    builder.loop(Loop(Mode.UPDATE, (*rest.axes, *others), value, table, (cell, *others), nest.kind, guard=guard))
    fits, cell = cells.of(builder, found.wanted)
    return op(Kind.WHERE, fits, read(table, [cell, *others]), neutral)
