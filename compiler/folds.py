"""The steps for a sum, product, maximum or ∀, by the first pattern that fits it."""

from __future__ import annotations

import math
from dataclasses import replace as changed
from itertools import product, takewhile

from opsem.compiler import keys, searches
from opsem.compiler.builder import Builder
from opsem.compiler.integers import add, extent, greatest, least, static_steps, times
from opsem.compiler.pieces import mapped, resized, shortened, varying_parts
from opsem.compiler.steps import Loop, Mode, is_static, reads_data
from opsem.reference import patterns
from opsem.reference.dtypes import FLOATS
from opsem.reference.patterns import Nest, axes_in, conjuncts, in_order, read
from opsem.spec.polynomials import polynomial
from opsem.spec.simplify import build, inside, minus, op, replace, rewrite
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import FALSE, ONE, TRUE, ZERO, Kind, Term, const


def opened(builder: Builder, fold: Term) -> Nest:
    nest = patterns.nest(fold)
    return changed(nest, guards=tuple(guard for guard in nest.guards if not builder.ranges.holds(guard)))


def folded(builder: Builder, nest: Nest) -> Term:
    if not nest.axes:
        return op(Kind.WHERE, _guard(builder, nest), builder.value(nest.body), _neutral(builder, nest))
    rules = _plain_count, keys.counted, _running, _claim, _scatter, _below, keys.joined, _intervals, _contraction
    return next(filter(None, (rule(builder, nest) for rule in (*rules, _bisected, _dense))))


def _neutral(builder: Builder, nest: Nest) -> Term:
    return builder.neutral(nest.kind, nest.body.sort)


def _guard(builder: Builder, nest: Nest) -> Term:
    return builder.value(op(Kind.AND, TRUE, *nest.guards))


def _kept(nest: Nest) -> tuple[Term, ...]:
    return tuple(in_order(nest.grid.difference(nest.axes)))


def _into(builder: Builder, nest: Nest, target: Term, kept: tuple[Term, ...]) -> Loop:
    value, guard = builder.value(nest.body), _guard(builder, nest)
    limit = patterns.ragged(nest)
    stop = (limit.axis, builder.value(limit.bound)) if limit and not nest.is_inner(limit.bound) else None
    return Loop(Mode.FOLD, (*kept, *nest.axes), value, target, kept, nest.kind, nest.axes, guard, stop=stop)


def _dense(builder: Builder, nest: Nest) -> Term:
    kept = _kept(nest)
    _assume_small(builder, nest, times(*map(extent, nest.grid)))
    target = builder.buffer([*map(extent, kept)], nest.body.sort)
    builder.loop(_into(builder, nest, target, kept))
    return read(target, kept)


def _assume_small(builder: Builder, nest: Nest, points: Term) -> None:
    if found := patterns.search(nest):
        sides = add(times(*map(extent, _kept(nest))), times(*map(extent, found.grouping.axes)))
        builder.assume_within(points, times(const(512), sides), "a search needs a sort")


def _bisected(builder: Builder, nest: Nest) -> Term | None:
    """A scan and a binary search, of which each call runs one."""
    found, kept = searches.bisection(builder, nest), _kept(nest)
    if found is None:
        return None
    is_sorted, target = searches.is_sorted(builder, found, kept), builder.buffer([*map(extent, kept)], INT)
    scanned = op(Kind.WHERE, is_sorted, ZERO, builder.size(extent(found.axis)))
    _assume_small(builder, nest, times(scanned, *map(extent, kept)))
    builder.loop(shortened(_into(builder, nest, target, kept), found.axis, scanned))
    searches.search(builder, found, read(target, kept), is_sorted)
    outer = [builder.value(guard) for guard in nest.guards if not nest.is_inner(guard)]
    return op(Kind.WHERE, op(Kind.AND, TRUE, *outer), read(target, kept), ZERO)


def _plain_count(builder: Builder, nest: Nest) -> Term | None:
    if nest.kind is Kind.SUM and nest.body is ONE and not nest.guards:
        return builder.value(times(*[greatest(extent(axis), ZERO) for axis in nest.axes]))
    return None


def _scanned(
    builder: Builder, kind: Kind, entries: Term, axis: Term, is_forward: bool, twin: Term | None = None
) -> Term:
    """At each point of the axis, the fold of the entries up to it, or else from it on.

    The axis is laid out where its `twin` would be, which is the one that it will be read along.
    """
    axes = tuple(
        sorted(axes_in(entries, axis), key=lambda each: (twin if twin and each is axis else each).payload.position)
    )
    target = builder.buffer([*map(extent, axes)], entries.sort)
    loop = Loop(Mode.SCAN, axes, entries, target, axes, kind, (axis,))
    last = minus(builder.size(extent(axis)), ONE)
    builder.loop(loop if is_forward else mapped(loop, lambda term: replace(term, {axis: minus(last, axis)})))
    return read(target, axes)


def _running(builder: Builder, nest: Nest) -> Term | None:
    limit = patterns.running(nest)
    if limit is None:
        return None
    if later := tuple(axis for axis in nest.axes if axis in limit.bound.free):
        return _dense(builder, Nest(nest.kind, later, (), folded(builder, nest.without(*later))))
    rest, axis = nest.without(limit.guard, limit.axis), limit.axis
    if limit.is_upper and not (rest.guards or rest.axes):
        whole = keys.widened(builder, axis, rest.body)
        rest, axis = rest.changed({axis: whole}), whole
    twin = next(reversed(in_order(axes_in(limit.bound) - rest.grid)), None)
    table = builder.remembered(
        (rest, axis, limit.is_upper),
        lambda: _scanned(builder, nest.kind, folded(builder, rest), axis, limit.is_upper, twin),
    )
    bound, size = builder.value(limit.bound), builder.size(extent(axis))
    if limit.is_upper:
        has_terms, point = op(Kind.LT, ZERO, least(bound, size)), minus(least(bound, size), ONE)
    else:
        has_terms, point = op(Kind.LT, greatest(bound, ZERO), size), greatest(bound, ZERO)
    found = op(Kind.WHERE, has_terms, replace(table, {axis: point}), _neutral(builder, nest))
    return builder.ranges.pruned(builder.ranges.pruned(found))


def _claim(builder: Builder, nest: Nest) -> Term | None:
    """A ∀ can only fail where its opposite holds, which a key may pin down."""
    if nest.kind is not Kind.ALL or nest.body is FALSE:
        return None
    hits = changed(nest, guards=(*nest.guards, *conjuncts(op(Kind.NOT, nest.body))), body=FALSE)
    return _scatter(builder, hits) or keys.joined(builder, hits)


def _scatter(builder: Builder, nest: Nest) -> Term | None:
    return scattered(builder, nest) if patterns.scatter(nest)[0] else None


def scattered(builder: Builder, nest: Nest, start: Term | None = None) -> Term:
    """A fold under equations that give some outer axes. Each entry begins with `start`."""
    found, rest = patterns.scatter(nest)
    kept = _kept(nest)
    # The axes that move no key are folded first, if that is a matrix product.
    keyed = [axis for axis in rest.axes if axis in axes_in(*found.values())]
    if len(keyed) < len(rest.axes) and patterns.contraction(inner := rest.without(*keyed)):
        rest = Nest(rest.kind, tuple(keyed), (), folded(builder, inner))
    index = tuple(builder.value(found.get(axis, axis)) for axis in kept)
    fits = [inside(key, builder.size(extent(axis))) for axis, key in zip(kept, index, strict=True) if axis in found]
    value, guard = builder.value(rest.body), op(Kind.AND, _guard(builder, rest), *fits)
    target = builder.filled(kept, start or _neutral(builder, nest))
    axes = (*[axis for axis in kept if axis not in found], *rest.axes)
    builder.loop(Loop(Mode.UPDATE, axes, value, target, index, nest.kind, guard=guard))
    return read(target, kept)


def _below(builder: Builder, nest: Nest) -> Term | None:
    """A fold over the points whose key is at most an outer axis: scatter them to their keys, and accumulate."""
    for guard in filter(nest.is_inner, nest.guards):
        rest, gap = nest.without(guard), patterns.slack(guard)
        for axis in in_order(axes_in(guard) - rest.grid) if gap else ():
            assert gap
            sign = polynomial(gap).get((axis,), 0)
            key = minus(axis, times(const(sign), gap))
            if abs(sign) == 1 and axis not in key.free and reads_data(key):
                key = greatest(key, ZERO) if sign > 0 else least(key, minus(extent(axis), ONE))
                hits = changed(rest, guards=(*rest.guards, op(Kind.EQ, key, axis)))
                if axis in patterns.scatter(hits)[0]:
                    return _scanned(builder, nest.kind, scattered(builder, hits), axis, sign > 0)
    return None


def _intervals(builder: Builder, nest: Nest) -> Term | None:
    found = patterns.intervals(nest)
    return _scatter(builder, found) if found else None


def _contraction(builder: Builder, nest: Nest) -> Term | None:
    factors = patterns.contraction(nest)
    if factors is None or builder.work not in FLOATS:
        return None
    if outer := [guard for guard in nest.guards if not nest.is_inner(guard)]:
        found = _contraction(builder, nest.without(*outer))
        return found and op(Kind.WHERE, builder.value(op(Kind.AND, *outer)), found, const(0.0))
    a, b = map(axes_in, factors)
    kept = _kept(nest)
    if not ((a - b).intersection(kept) and (b - a).intersection(kept)):
        return None  # a matrix times a vector is bound by memory, and needs no library
    if not all(axes_in(guard) <= a or axes_in(guard) <= b for guard in nest.guards):
        return None
    if next(axis for axis in reversed(kept) if (axis in a) != (axis in b)) in a:
        factors, a, b = factors[::-1], b, a
    columns = tuple(takewhile(lambda axis: axis not in a, kept[::-1]))[::-1]
    rows = tuple(takewhile(lambda axis: axis not in b, kept[::-1][len(columns) :]))[::-1]
    if not (rows and columns):
        rows, columns = (tuple(axis for axis in kept if axis not in other) for other in (b, a))
    batch = tuple(axis for axis in kept if axis not in rows + columns)
    left = [guard for guard in nest.guards if axes_in(guard) <= a]
    masks = [builder.value(op(Kind.AND, TRUE, *guards)) for guards in (left, nest.without(*left).guards)]
    values = [builder.value(factor) for factor in factors]
    return _product(builder, nest, values, masks, (batch, rows, columns))


def _product(
    builder: Builder, nest: Nest, factors: list[Term], masks: list[Term], groups: tuple[tuple[Term, ...], ...]
) -> Term:
    """A sum of the products of two affine reads, which the back ends know as a matrix product."""
    batch, rows, columns = groups
    kept = (*batch, *rows, *columns)
    sized = {axis: resized(axis, builder.size(extent(axis))) for axis in (*kept, *nest.axes)}
    target = builder.buffer([*map(extent, kept)], REAL)
    operands = []
    for factor, mask, other, own in zip(
        factors, masks, masks[::-1], (rows + nest.axes, nest.axes + columns), strict=True
    ):
        factor = builder.unflattened(op(Kind.WHERE, mask, factor, const(0.0)))
        if not _is_view(builder, factor):
            axes = [axis for axis in batch if axis in factor.free] + list(own)
            factor = read(builder.table(axes, factor, builder.work), axes)
        if other is not TRUE:  # the zeros that stand for a guard must not meet an infinity
            is_finite = op(Kind.LT, build(Kind.MATH, REAL, (factor,), "abs"), const(math.inf))
            builder.loop(Loop(Mode.CHECK, tuple(in_order(axes_in(factor))), is_finite))
        operands.append(replace(factor, sized))
    for k, axis in product(range(2), (*nest.axes, rows[0], columns[0])):
        masked = replace(op(Kind.WHERE, masks[k], factors[k], const(0.0)), sized)
        entry = read(target, [sized[each] for each in kept])
        if short := _without_zeros(builder, sized[axis], masked, entry, operands[1 - k]):
            operands, sized[axis] = [replace(each, {sized[axis]: short}) for each in operands], short
            break
    index, over = (tuple(sized[axis] for axis in group) for group in (kept, nest.axes))
    builder.steps.append(Loop(Mode.FOLD, index + over, op(Kind.MUL, *operands), target, index, Kind.SUM, over))
    return read(target, kept)


def _without_zeros(builder: Builder, axis: Term, factor: Term, entry: Term, other: Term) -> Term | None:
    """An axis of a product, less its end if a mask makes one factor 0 there. That 0 must not meet an infinity."""
    for test in varying_parts(factor):
        if (reach := builder.ranges.reach(test, axis)) is None:
            continue
        zero, end = rewrite(factor, {test: FALSE}), least(reach, extent(axis))
        if not (is_static(zero) and const(0.0) in (zero.args if zero.kind is Kind.MUL else [zero])):
            continue
        rest = resized(axis, minus(extent(axis), end))
        term, (target, index) = op(Kind.MUL, zero, replace(other, {axis: add(end, rest)})), entry.args
        once = [] if rest in term.free else [resized(axis, least(extent(rest), ONE))]
        builder.loop(Loop(Mode.CHECK, tuple(in_order(axes_in(term, *once))), op(Kind.EQ, term, const(0.0))))
        if axis in entry.free:
            axes, places = (replace(index, {axis: point}).args for point in (rest, add(end, rest)))
            builder.loop(Loop(Mode.ASSIGN, axes, const(0.0), target, places))
        return resized(axis, end)
    return None


def _is_view(builder: Builder, factor: Term) -> bool:
    if factor.kind is not Kind.READ or builder.dtypes.get(factor.args[0]) != builder.work:
        return False
    return all(entry.sort is INT and static_steps(entry) for entry in factor.args[1].args)
