"""The steps for lists of tensors, as arguments and as results."""

from dataclasses import replace as changed
from functools import partial

from opsem.compiler.builder import Builder
from opsem.compiler.keys import bucket_size, key_count
from opsem.compiler.pieces import mapped, varying_parts
from opsem.compiler.shorthands import (
    add,
    at_most,
    axes_for,
    axes_of_tensor,
    either,
    extent,
    floordiv,
    greatest,
    least,
    less,
    modulo,
    negative,
    renamed,
    resized,
    row_major,
    size_of,
    times,
    where,
)
from opsem.compiler.steps import Axes, Loop, Mode, Packing, Result, Sort, Terms, is_static
from opsem.reference import patterns
from opsem.reference.dtypes import DType
from opsem.reference.patterns import axes_in, new_axis, read
from opsem.spec.simplify import at, call, length, minus, op, over, replace, rewrite
from opsem.spec.sorts import REAL
from opsem.spec.terms import ONE, TRUE, ZERO, Kind, Term, const, subterms


def size(builder: Builder, parts: Term, position: Term, dim: Term) -> Term:
    return read(builder.constant(length(parts), lambda k: size_of(at(parts, k), dim)), [builder.value(position)])


def element(builder: Builder, part: Term, index: Terms) -> Term:
    """A read of one of a list's tensors. If which one varies, they are all laid end to end first."""
    parts, position = part.args[0], builder.value(part.args[1])
    if is_static(position) or position in builder.positions:
        return read(at(parts, position), index)
    dims = [*map(const, range(len(index)))]

    def shape(k: Term) -> Terms:
        return [size_of(at(parts, k), dim) for dim in dims]

    def flattened() -> Term:
        firsts, turn = builder.fetched(starts), builder.symbol("part")
        flat, axes = builder.buffer([read(firsts, [length(parts)])], REAL, builder.dtypes[parts]), axes_for(shape(turn))
        place = add(read(firsts, [turn]), row_major(axes, shape(turn)))
        with builder.each(turn, length(parts), flat):
            builder.loop(Loop(Mode.ASSIGN, axes, read(at(parts, turn), axes), flat, [place]))
        return flat

    count = add(length(parts), ONE)
    starts = builder.constant(count, lambda k: where(less(ZERO, k), times(*shape(minus(k, ONE))), ZERO), is_summed=True)
    sizes = [size(builder, parts, position, dim) for dim in dims]
    return read(builder.remembered(parts, flattened), [add(read(starts, [position]), row_major(index, sizes))])


def _on_host(builder: Builder, term: Term, position: Term, turn: Term) -> Term:
    """A lowered scalar in one turn of a list. The host gets the integers that only depend on the position."""

    def is_fetched(part: Term) -> bool:
        return part.kind is Kind.READ and part.sort is not REAL and axes_in(part) <= {position} and not is_static(part)

    parts = filter(is_fetched, list(subterms([term], lambda part: not (is_fetched(part) or is_static(part)))))
    known = {part: read(builder.fetched(builder.table([position], part, is_own=True)), [position]) for part in parts}
    return replace(rewrite(term, known), {position: turn})


def result(builder: Builder, parts: Term, dtype: DType) -> Result:
    position = new_axis(length(parts), ())
    tensor = at(parts, position)
    axes, sizes = axes_of_tensor(tensor, position), op(Kind.SHAPE, tensor).args
    value = builder.value(call(tensor.args[1], *axes))
    if not axes_in(*sizes):
        return builder.kept((position, *axes), value, dtype, Packing.STACKED)
    sizes = tuple(map(builder.value, sizes))

    # The buckets of a sort are made as one tensor in the stable order, whatever their sizes.
    for sort in [step for step in builder.steps if isinstance(step, Sort)]:
        if sort.buckets is extent(position) and sizes[0] is bucket_size(sort, position) and not axes_in(*sizes[1:]):
            row = resized(axes[0], key_count(builder, sort))
            inside = rewrite(value, {less(axes[0], sizes[0]): TRUE})
            flat = replace(inside, {axes[0]: minus(row, read(sort.starts, [position]))})
            if position not in flat.free:
                return changed(builder.kept((row, *axes[1:]), flat, dtype, Packing.CUT), sort=sort)

    turn = builder.symbol("part")
    value, *shape = (_on_host(builder, term, position, turn) for term in (value, *sizes))
    own = tuple(map(resized, axes, shape, strict=True))
    with builder.each(turn, length(parts)):
        return Result(builder.filled(own, renamed(value, axes, own), dtype), shape, Packing.PIECES)


def spans(
    builder: Builder, which: Term, axis: Term, beside: Terms, most: Term | None = None
) -> tuple[Term, Term, Term] | None:
    """If an integer rises along an axis: an axis for its values, and where each of them begins and ends.

    Where there would be more than `most` spans, there are none.
    """
    total = builder.length(axis)
    if which.kind is Kind.FLOORDIV and which.args[0] is axis and is_static(period := which.args[1]):
        builder.assume(either(less(ZERO, period), at_most(total, ZERO)), "a divisor is not positive")
        position = new_axis(negative(floordiv(negative(total), period)), beside)
        return position, times(position, period), least(times(add(position, ONE), period), total)
    nest = patterns.nest(which) if which.kind is Kind.SUM else None
    if not nest or nest.body is not ONE or len(nest.axes) != 1 or len(nest.guards) != 1:
        return None
    (point,), gap = nest.axes, patterns.slack(nest.guards[0])
    if not gap or axes_in(end := minus(axis, gap)) != {point}:
        return None
    count = builder.length(point)
    table = builder.fetched(builder.table([point], builder.value(end), is_own=True))
    number = add(greatest(count, ZERO), ONE)
    if most is not None:
        number = where(at_most(number, most), number, ZERO)
    rises = over(Kind.ALL, minus(number, const(2)), lambda k: at_most(read(table, [k]), read(table, [add(k, ONE)])))
    builder.assume(rises, "the ends of segments are out of order")
    position = new_axis(number, beside)
    begin = where(less(ZERO, position), greatest(read(table, [minus(position, ONE)]), ZERO), ZERO)
    return position, begin, where(less(position, count), least(read(table, [position]), total), total)


def joined(builder: Builder, axes: Axes, body: Term, dtype: DType) -> Result | None:
    """A tensor that takes consecutive spans of one axis from the tensors of a list, made a span at a time."""
    reads = [part for part in varying_parts(body) if part.kind is Kind.READ and part.args[0].kind is Kind.AT]
    chosen = {part.args[0].args[1] for part in reads if not part.level}
    if len(chosen) != 1 or len(axes_in(*chosen)) != 1:
        return None
    (which,), (axis,) = chosen, axes_in(*chosen)
    found = spans(builder, which, axis, axes)
    if found is None:
        return None
    position, begin, end = found
    changes = {which: position}
    if which.kind is Kind.FLOORDIV:
        changes[modulo(*which.args)] = minus(axis, begin)
    builder.positions.add(position)
    turn, target = builder.symbol("part"), builder.buffer(map(extent, axes), body.sort, dtype)
    value = _on_host(builder, builder.value(rewrite(body, changes)), position, turn)
    begin, end = (replace(term, {position: turn}) for term in (begin, end))
    whole, step = Loop(Mode.ASSIGN, axes, value, target, axes), resized(axis, minus(end, begin))
    with builder.each(turn, extent(position), target):
        builder.loop(mapped(whole, partial(replace, values={axis: add(begin, step)}), axis, step))
    return Result(target, builder.shape_of(target))
