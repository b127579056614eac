"""The steps for lists of tensors, as arguments and as results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace as changed

from opsem.compiler.builder import Builder
from opsem.compiler.integers import add, extent, greatest, least, row_major, times
from opsem.compiler.keys import bucket_size
from opsem.compiler.pieces import resized, varying_parts
from opsem.compiler.steps import Each, Loop, Mode, Packing, Result, Sort, is_static
from opsem.reference import patterns
from opsem.reference.dtypes import DType
from opsem.reference.patterns import axes_in, ceiling, new_axis, read
from opsem.spec.simplify import at, call, length, minus, op, over, replace, rewrite
from opsem.spec.sorts import BOOL, INT, REAL
from opsem.spec.terms import ONE, TRUE, ZERO, Kind, Term, const, subterms


def _part_size(parts: Term, position: Term, dim: Term) -> Term:
    return at(op(Kind.SHAPE, at(parts, position)), dim)


def size(builder: Builder, parts: Term, position: Term, dim: Term) -> Term:
    return read(builder.constant(length(parts), lambda k: _part_size(parts, k, dim)), [builder.value(position)])


def entry(builder: Builder, part: Term, index: Sequence[Term]) -> Term:
    """A read of one of a list's tensors. If which one varies, they are all laid end to end first."""
    parts, position = part.args[0], builder.value(part.args[1])
    if is_static(position) or position in builder.positions:
        return read(at(parts, position), index)
    dims = [const(k) for k in range(len(index))]

    def start(k: Term) -> Term:
        return over(Kind.SUM, k, lambda t: times(*[_part_size(parts, t, dim) for dim in dims]))

    starts = builder.constant(add(length(parts), ONE), start)

    def flattened() -> Term:
        flat, turn = builder.buffer([start(length(parts))], REAL, builder.dtypes[parts]), builder.symbol("part", INT)
        axes: list[Term] = []
        for dim in dims:
            axes.append(new_axis(_part_size(parts, turn, dim), axes))
        place = add(read(builder.fetched(starts), [turn]), row_major(axes, map(extent, axes)))
        with builder.scope() as (steps, own):
            builder.loop(Loop(Mode.ASSIGN, tuple(axes), read(at(parts, turn), axes), flat, (place,)))
        builder.steps.append(Each(turn, length(parts), steps, own))
        return flat

    sizes = [size(builder, parts, position, dim) for dim in dims]
    return read(builder.remembered(parts, flattened), [add(read(starts, [position]), row_major(index, sizes))])


def _on_host(builder: Builder, terms: Sequence[Term], position: Term, turn: Term) -> list[Term]:
    """Lowered scalars in one turn of a list. The host gets the integers that only depend on the position."""

    def is_ready(term: Term) -> bool:
        return term.sort in (INT, BOOL) and axes_in(term) <= {position}

    def is_entry(term: Term) -> bool:
        return term.kind is Kind.READ and is_ready(term)

    entries = filter(is_entry, list(subterms(terms, lambda part: not (is_entry(part) or is_static(part)))))
    known = {}
    for term in entries:
        if not is_static(term):
            own = builder.table([position], term, is_own=True)
            known[term] = read(builder.fetched(own), [position])
    return [replace(rewrite(term, known), {position: turn}) for term in terms]


def result(builder: Builder, parts: Term, dtype: DType) -> Result:
    position = new_axis(length(parts), ())
    tensor, axes = at(parts, position), list[Term]()
    sizes = op(Kind.SHAPE, tensor).args
    for each in sizes:
        axes.append(new_axis(ceiling(each), [position, *axes]))
    value = builder.value(call(tensor.args[1], *axes))
    if not axes_in(*sizes):
        return builder.kept([position, *axes], value, dtype, Packing.STACKED)
    sizes = tuple(map(builder.value, sizes))
    if found := _buckets(builder, position, axes, sizes, value, dtype):
        return found
    turn, count = builder.symbol("part", INT), builder.size(length(parts))
    value, *shape = _on_host(builder, [value, *sizes], position, turn)
    own_axes = [resized(axis, each) for axis, each in zip(axes, shape, strict=True)]
    with builder.scope() as (steps, own):
        piece = builder.filled(own_axes, replace(value, dict(zip(axes, own_axes, strict=True))), dtype)
    builder.steps.append(Each(turn, count, steps, own))
    return Result(piece, tuple(shape), Packing.PIECES)


def _buckets(
    builder: Builder, position: Term, axes: Sequence[Term], sizes: Sequence[Term], value: Term, dtype: DType
) -> Result | None:
    """The buckets of a sort are made as one tensor in the stable order, whatever their sizes."""
    for sort in [step for step in builder.steps if isinstance(step, Sort)]:
        if sort.buckets is extent(position) and sizes[0] is bucket_size(sort, position) and not axes_in(*sizes[1:]):
            row = resized(axes[0], times(*builder.shape_of(sort.keys)))
            inside = rewrite(value, {op(Kind.LT, axes[0], sizes[0]): TRUE})
            flat = replace(inside, {axes[0]: minus(row, read(sort.starts, [position]))})
            if position not in flat.free:
                return changed(builder.kept([row, *axes[1:]], flat, dtype, Packing.CUT), sort=sort)
    return None


def _spans(builder: Builder, which: Term, axis: Term, beside: Sequence[Term]) -> tuple[Term, Term, Term] | None:
    """If an integer rises along an axis: an axis for its values, and where each of them begins and ends."""
    total = builder.size(extent(axis))
    if which.kind is Kind.FLOORDIV and which.args[0] is axis and is_static(period := which.args[1]):
        builder.assume(op(Kind.OR, op(Kind.LT, ZERO, period), op(Kind.LE, total, ZERO)), "a divisor is not positive")
        position = new_axis(op(Kind.NEG, op(Kind.FLOORDIV, op(Kind.NEG, total), period)), beside)
        return position, times(position, period), least(times(add(position, ONE), period), total)
    nest = patterns.nest(which) if which.kind is Kind.SUM else None
    if not nest or nest.body is not ONE or len(nest.axes) != 1 or len(nest.guards) != 1:
        return None
    (point,), gap = nest.axes, patterns.slack(nest.guards[0])
    if not gap or axes_in(end := minus(axis, gap)) != {point}:
        return None
    count = builder.size(extent(point))
    table = builder.fetched(builder.table([point], builder.value(end), is_own=True))
    rises = over(Kind.ALL, minus(count, ONE), lambda k: op(Kind.LE, read(table, [k]), read(table, [add(k, ONE)])))
    builder.assume(rises, "the ends of segments are out of order")
    position = new_axis(add(greatest(count, ZERO), ONE), beside)
    begin = op(Kind.WHERE, op(Kind.LT, ZERO, position), greatest(read(table, [minus(position, ONE)]), ZERO), ZERO)
    return position, begin, op(Kind.WHERE, op(Kind.LT, position, count), least(read(table, [position]), total), total)


def joined(builder: Builder, axes: Sequence[Term], body: Term, dtype: DType) -> Result | None:
    """A tensor that takes consecutive spans of one axis from the tensors of a list, made a span at a time."""
    reads = [part for part in varying_parts(body) if part.kind is Kind.READ and part.args[0].kind is Kind.AT]
    chosen = {part.args[0].args[1] for part in reads if not part.level}
    if len(chosen) != 1 or len(axes_in(*chosen)) != 1:
        return None
    (which,), (axis,) = chosen, axes_in(*chosen)
    found = _spans(builder, which, axis, axes)
    if found is None:
        return None
    position, begin, end = found
    changes = {which: position}
    if which.kind is Kind.FLOORDIV:
        changes[op(Kind.MOD, *which.args)] = minus(axis, begin)
    builder.positions.add(position)
    turn = builder.symbol("part", INT)
    (value,) = _on_host(builder, [builder.value(rewrite(body, changes))], position, turn)
    begin, end = (replace(term, {position: turn}) for term in (begin, end))
    step = resized(axis, minus(end, begin))
    target = builder.buffer([*map(extent, axes)], body.sort, dtype)
    value = replace(value, {axis: add(begin, step)})
    with builder.scope() as (steps, own):
        index = tuple(add(begin, step) if each is axis else each for each in axes)
        builder.loop(Loop(Mode.ASSIGN, tuple(step if each is axis else each for each in axes), value, target, index))
    builder.steps.append(Each(turn, extent(position), steps, own))
    return Result(target, builder.shape_of(target))
