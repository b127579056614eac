"""The steps for folds that look for equal keys: a counting sort, or a table with a cell for each key."""

from opsem.compiler.builder import Builder
from opsem.compiler.searches import Bisection, search
from opsem.compiler.shorthands import (
    add,
    axes_for,
    axes_of,
    both,
    extent,
    greatest,
    is_empty,
    least,
    less,
    modulo,
    negative,
    resized,
    row_major,
    times,
    volume,
    where,
    without,
)
from opsem.compiler.steps import Loop, Mode, Sort, Terms, is_static, reads_data
from opsem.reference import patterns
from opsem.reference.patterns import Grouping, Nest, Selection, axes_in, ceiling, new_axis, read
from opsem.spec.simplify import inside, minus, replace
from opsem.spec.sorts import INT
from opsem.spec.terms import ONE, ZERO, Kind, Term, const, subterms

_MOST_CELLS = 8
"""For each key and query. A sparser table is slower than the sort that `evaluate` would use."""


class _Cells:
    """A cell for each combination of keys. For each key, a static range of values matters."""

    def __init__(self, builder: Builder, grouping: Grouping, wanted: Terms) -> None:
        self.builder, self.axes = builder, grouping.axes
        ranges = [*map(self._range, grouping.keys, wanted, strict=True)]
        self.lows, self.sizes = [low for low, _ in ranges], [size for _, size in ranges]
        self.count = times(*self.sizes)
        points = add(volume(grouping.axes), volume(axes_in(*wanted)))
        builder.assume_within(self.count, _MOST_CELLS, points, "the keys are too far apart for a table")

    def _range(self, key: Term, sought: Term) -> tuple[Term, Term]:
        """Where it begins, and how many values it has."""
        builder = self.builder
        if key.kind is Kind.MOD and is_static(key.args[1]):
            builder.assume(less(ZERO, key.args[1]), "a divisor is not positive")
            return ZERO, key.args[1]
        lengths = [builder.length(side) for side in (sought, key) if side in axes_in(side)]
        if size := lengths[0] if lengths else builder.ranges.bound(key):
            return ZERO, size if builder.ranges.is_natural(size) else greatest(size, ZERO)
        if not axes_in(sought):
            return builder.size(sought), ONE
        high, low = (builder.size(where(is_empty(self.axes), ZERO, ceiling(k))) for k in (key, negative(key)))
        return negative(low), add(high, low, ONE)

    def of(self, keys: Terms) -> tuple[Term, Term]:
        """Whether some keys have a cell, and its number."""
        digits = [*map(minus, map(self.builder.value, keys), self.lows, strict=True)]
        pairs = zip(digits, self.sizes, strict=True)
        fits = both(*[inside(k, n) for k, n in pairs if k.kind is not Kind.MOD or k.args[1] is not n])
        return self.builder.ranges.pruned(fits), row_major(digits, self.sizes)


def sorted_by(builder: Builder, grouping: Grouping, wanted: Terms) -> tuple[Sort, Term]:
    """The sort, and the wanted bucket."""
    cells = _Cells(builder, grouping, wanted)
    fits, cell = cells.of(grouping.keys)
    key = cell if len(grouping.keys) == 1 else where(fits, cell, cells.count)
    table = builder.table(grouping.axes, key, is_own=len(grouping.axes) > 1)

    def compute() -> Sort:
        sort = Sort(table, cells.count, builder.buffer([add(cells.count, const(3))]))
        builder.steps.append(sort)
        return sort

    fits, cell = cells.of(wanted)
    bucket = where(fits, cell, add(cells.count, ONE))
    return builder.remembered(("sort", table, cells.count), compute), bucket


def bucket_size(sort: Sort, bucket: Term) -> Term:
    return minus(read(sort.starts, [add(bucket, ONE)]), read(sort.starts, [bucket]))


def key_count(builder: Builder, sort: Sort) -> Term:
    shape = builder.shape_of(sort.keys)
    return times(*[size if builder.ranges.is_natural(size) else greatest(size, ZERO) for size in shape])


def member(builder: Builder, sort: Sort, bucket: Term, number: Term) -> Term:
    """The flat position of one of a bucket's keys."""
    sort.order = sort.order or builder.buffer([key_count(builder, sort)])
    return read(sort.order, [add(read(sort.starts, [bucket]), number)])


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
        sort, _ = sorted_by(builder, own.grouping, own.grouping.keys)
        sort.places = sort.places or builder.buffer(builder.shape_of(sort.keys))
        return add(read(sort.places, own.grouping.axes), const(own.own))
    if found.cut and found.grouping.axes != (found.cut.rank,):
        return None
    if found.cut is None:
        return bucket_size(*sorted_by(builder, found.grouping, found.wanted))
    rank, keys = found.cut.rank, found.grouping.keys
    whole, bound = widened(builder, rank, keys[0]), builder.value(found.cut.bound)
    grouping = Grouping((whole,), tuple(replace(key, {rank: whole}) for key in keys))
    sort, bucket = sorted_by(builder, grouping, found.wanted)
    axes = axes_of(bucket, bound)
    place, counts = new_axis(key_count(builder, sort), axes), builder.filled(axes, ZERO)
    position = member(builder, sort, bucket, place)
    search(builder, Bisection(place, bucket_size(sort, bucket), position, less(position, bound), True), counts, axes)
    return read(counts, axes)


def _selected(builder: Builder, found: Selection) -> Term:
    sort, bucket = sorted_by(builder, found.grouping, found.wanted)
    number, most, length = map(builder.value, (found.number, found.most, extent(found.grouping.axes[-1])))
    point = member(builder, sort, bucket, number)
    if len(found.grouping.axes) > 1:
        point = modulo(point, length)
    if found.shift or most is not length:
        point = least(greatest(add(point, const(found.shift)), ZERO), greatest(most, ZERO))
    chosen = where(less(number, bucket_size(sort, bucket)), point, greatest(most, ZERO))
    return builder.ranges.pruned(where(less(number, ZERO), ZERO, chosen))


def joined(builder: Builder, nest: Nest) -> Term | None:
    """A fold over the points whose keys equal values from outside: fold each key's points once, then look up."""
    found = patterns.search(nest)
    if not found or found.cut or not _is_keyed(found.grouping):
        return None
    rest, cells = found.rest, _Cells(builder, found.grouping, found.wanted)
    others = without(axes_of(*rest.grid), rest.axes)
    fits, cell = cells.of(found.grouping.keys)
    value, guard = builder.value(rest.body), both(*map(builder.value, rest.guards), fits)
    neutral = builder.neutral(nest.kind, value.sort)
    table = builder.filled(axes_for([cells.count, *map(extent, others)]), neutral)
    builder.loop(Loop(Mode.UPDATE, rest.axes + others, value, table, (cell, *others), nest.kind, guard=guard))
    fits, cell = cells.of(found.wanted)
    return where(fits, read(table, [cell, *others]), neutral)
