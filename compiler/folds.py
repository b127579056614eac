"""The steps for a sum, product, maximum or ∀, by the first pattern that fits it."""

import math
from dataclasses import replace as changed
from functools import partial
from itertools import takewhile

from opsem.compiler import keys, lists, searches
from opsem.compiler.builder import Builder, constants_cast, has_state
from opsem.compiler.pieces import mapped, shortened
from opsem.compiler.shorthands import (
    add,
    at_most,
    axes_of,
    both,
    equal,
    extent,
    floordiv,
    greatest,
    least,
    less,
    negated,
    resized,
    static_steps,
    times,
    volume,
    where,
    without,
)
from opsem.compiler.steps import Axes, Loop, Mode, is_static, reads_data
from opsem.reference import patterns
from opsem.reference.dtypes import FLOATS
from opsem.reference.patterns import Nest, axes_in, both_ways, conjuncts, in_order, read, slack
from opsem.spec.polynomials import polynomial
from opsem.spec.simplify import build, inside, minus, op, replace, rewrite
from opsem.spec.sorts import REAL
from opsem.spec.terms import FALSE, ONE, TRUE, ZERO, Kind, Term, const

_MOST_SCANS = 512
"""A search that passes over its keys more often than this is slower than the sort that `evaluate` would use."""
_LONG_SPAN = const(1 << 21)
"""So many products take longer than a plan for a span's own sizes does."""


def opened(builder: Builder, fold: Term) -> Nest:
    nest = patterns.nest(fold)
    return changed(nest, guards=tuple(guard for guard in nest.guards if not builder.ranges.holds(guard)))


def folded(builder: Builder, nest: Nest) -> Term:
    if not nest.axes:
        return _guarded(builder, nest, builder.value(nest.body))
    rules = (
        _plain_count,
        keys.counted,
        _running,
        _claim,
        _scatter,
        _below,
        keys.joined,
        _intervals,
        _contraction,
        _grouped,
    )
    for rule in rules:
        if found := rule(builder, nest):
            return found
    return _dense(builder, nest)


def _neutral(builder: Builder, nest: Nest) -> Term:
    return builder.neutral(nest.kind, nest.body.sort)


def _guard(builder: Builder, nest: Nest) -> Term:
    return builder.value(both(*nest.guards))


def _kept(nest: Nest) -> Axes:
    return without(axes_of(*nest.grid), nest.axes)


def _dense(builder: Builder, nest: Nest) -> Term:
    """A loop over every point. If it counts keys that may be sorted, each call runs that or a binary search."""
    kept, bisection = _kept(nest), searches.bisection(builder, nest)
    target, limit = builder.buffer(map(extent, kept), nest.body.sort), patterns.ragged(nest)
    value, guard = builder.value(nest.body), _guard(builder, nest)
    loop = Loop(Mode.FOLD, kept + nest.axes, value, target, kept, nest.kind, nest.axes, guard)
    if limit and not nest.is_inner(limit.bound):
        loop.stop = limit.axis, builder.value(limit.bound)
    if bisection:
        is_sorted = searches.is_sorted(builder, bisection, kept)
        loop = shortened(loop, bisection.axis, where(is_sorted, ZERO, builder.length(bisection.axis)))
    if found := patterns.search(nest):
        sides = add(volume(kept), volume(found.grouping.axes))
        builder.assume_within(volume(loop.axes), _MOST_SCANS, sides, "a search needs a sort")
    builder.loop(loop)
    if not bisection:
        return read(target, kept)
    searches.search(builder, bisection, target, kept, is_sorted)
    return _guarded(builder, nest, read(target, kept))


def _guarded(builder: Builder, nest: Nest, total: Term) -> Term:
    """Under the guards that mention no axis of the fold."""
    outer = [guard for guard in nest.guards if not nest.is_inner(guard)]
    return where(builder.value(both(*outer)), total, _neutral(builder, nest))


def _plain_count(builder: Builder, nest: Nest) -> Term | None:
    if nest.kind is Kind.SUM and nest.body is ONE and not nest.guards:
        return builder.value(times(*[greatest(extent(axis), ZERO) for axis in nest.axes]))
    return None


def _scanned(builder: Builder, kind: Kind, terms: Term, axis: Term, is_forward: bool, twin: Term) -> Term:
    """At each point of the axis, the fold of the terms up to it, or else from it on.

    The axis is laid out where its `twin` would be, which is the one that it will be read along.
    """
    axes = tuple(sorted(axes_in(terms, axis), key=lambda each: (twin if each is axis else each).payload.position))
    target = builder.buffer(map(extent, axes), terms.sort)
    point = axis if is_forward else minus(builder.length(axis), add(axis, ONE))
    builder.loop(
        mapped(Loop(Mode.SCAN, axes, terms, target, axes, kind, (axis,)), partial(replace, values={axis: point}))
    )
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
    twin = [axis, *in_order(axes_in(limit.bound) - rest.grid)][-1]
    table = builder.remembered(
        (rest, axis, limit.is_upper),
        lambda: _scanned(builder, nest.kind, folded(builder, rest), axis, limit.is_upper, twin),
    )
    bound, size = builder.value(limit.bound), builder.length(axis)
    if limit.is_upper:
        point = minus(least(bound, size), ONE)
        has_terms = at_most(ZERO, point)
    else:
        point = greatest(bound, ZERO)
        has_terms = less(point, size)
    found = where(has_terms, replace(table, {axis: point}), _neutral(builder, nest))
    return builder.ranges.pruned(builder.ranges.pruned(found))


def _failures(nest: Nest) -> Nest:
    """A ∀ can only fail where its opposite holds, which a key may pin down."""
    return changed(nest, guards=nest.guards + conjuncts(negated(nest.body)), body=FALSE)


def _claim(builder: Builder, nest: Nest) -> Term | None:
    if nest.kind is not Kind.ALL or nest.body is FALSE:
        return None
    return _scatter(builder, _failures(nest)) or keys.joined(builder, _failures(nest))


def marked(builder: Builder, choice: Term) -> Term | None:
    """A choice between two constants by a scattered ∀ needs no table of booleans."""
    for test, usual, other in both_ways(constants_cast(choice)):
        if test.kind is Kind.ALL and is_static(usual) and is_static(other) and not has_state(test):
            failures = _failures(opened(builder, test))
            if patterns.scatter(failures)[0]:
                return scattered(builder, changed(failures, body=other), usual, is_combined=False)
    return None


def _scatter(builder: Builder, nest: Nest) -> Term | None:
    return scattered(builder, nest) if patterns.scatter(nest)[0] else None


def scattered(builder: Builder, nest: Nest, start: Term | None = None, is_combined: bool = True) -> Term:
    """A fold under equations that give some outer axes. Each element begins with `start`."""
    found, rest = patterns.scatter(nest)
    kept = _kept(nest)
    # The axes that move no key are folded first, if that is a matrix product.
    keyed = [axis for axis in rest.axes if axis in axes_in(*found.values())]
    if len(keyed) < len(rest.axes) and patterns.contraction(inner := rest.without(*keyed)):
        rest = Nest(rest.kind, tuple(keyed), (), folded(builder, inner))
    index = tuple(builder.value(found.get(axis, axis)) for axis in kept)
    fits = [inside(key, builder.length(axis)) for axis, key in zip(kept, index, strict=True) if axis in found]
    value, tests = builder.value(rest.body), conjuncts(_guard(builder, rest))
    if is_combined and not any(map(reads_data, index)):  # a branch on data would often be mispredicted
        value = where(both(*filter(reads_data, tests)), value, _neutral(builder, nest))
        tests = tuple(test for test in tests if not reads_data(test))
    guard = both(*tests, *fits)
    target = builder.filled(kept, start or _neutral(builder, nest))
    axes = without(kept, found) + rest.axes
    builder.loop(Loop(Mode.UPDATE, axes, value, target, index, nest.kind if is_combined else None, guard=guard))
    return read(target, kept)


def _below(builder: Builder, nest: Nest) -> Term | None:
    """A fold over the points whose key is at most an outer axis: scatter them to their keys, and accumulate."""
    for guard in filter(nest.is_inner, nest.guards):
        rest, gap = nest.without(guard), slack(guard) or ZERO
        for axis in in_order(axes_in(gap) - rest.grid):
            sign = polynomial(gap).get((axis,), 0)
            key = minus(axis, times(const(sign), gap))
            if abs(sign) == 1 and axis not in key.free and reads_data(key):
                key = greatest(key, ZERO) if sign > 0 else least(key, minus(extent(axis), ONE))
                hits = changed(rest, guards=(*rest.guards, equal(key, axis)))
                if axis in patterns.scatter(hits)[0]:
                    return _scanned(builder, nest.kind, scattered(builder, hits), axis, sign > 0, axis)
    return None


def _intervals(builder: Builder, nest: Nest) -> Term | None:
    found = patterns.intervals(nest)
    return _scatter(builder, found) if found else None


def _contraction(builder: Builder, nest: Nest) -> Term | None:
    """A sum of the products of two affine reads, which the back ends know as a matrix product."""
    factors = patterns.contraction(nest)
    if factors is None or builder.work not in FLOATS:
        return None
    a, b = map(axes_in, factors)
    kept, guards = without(axes_of(*factors), nest.axes), [*filter(nest.is_inner, nest.guards)]
    if a.issuperset(kept) or b.issuperset(kept):
        return None  # a matrix times a vector is bound by memory, and needs no tiles
    if not all(axes_in(guard) <= a or axes_in(guard) <= b for guard in guards):
        return None
    if without(kept, a & b)[-1] in a:  # the last axis is a column
        factors, a, b = factors[::-1], b, a
    columns = tuple(takewhile(lambda axis: axis not in a, kept[::-1]))[::-1] or without(kept, a)
    rows, left = without(kept, columns), [guard for guard in guards if axes_in(guard) <= a]
    index, masks = rows + columns, (builder.value(both(*left)), builder.value(both(*without(guards, left))))
    value = op(
        Kind.MUL,
        _factor(builder, factors[0], without(rows, b - a) + nest.axes, *masks),
        _factor(builder, factors[1], without(rows, a - b) + nest.axes + columns, *masks[::-1]),
    )
    target = builder.buffer(map(extent, index), REAL)
    builder.loop(Loop(Mode.FOLD, index + nest.axes, value, target, index, Kind.SUM, nest.axes))
    return _guarded(builder, nest, read(target, index))


def _grouped(builder: Builder, nest: Nest) -> Term | None:
    """A product in which an integer that rises along the rows picks a matrix. Long spans are one product each."""
    kept, factors = _kept(nest), patterns.contraction(nest)
    if not factors or nest.guards or builder.is_nested or builder.work not in FLOATS:
        return None
    picks = [part.args[1].args[0] for part in factors if part.kind is Kind.READ and part.args[1].args]
    which = next((each for each in picks if each.kind is Kind.SUM and len(axes_in(each)) == 1), None)
    if which is None or not axes_in(which) <= {*kept}:
        return None
    (axis,), axes = axes_in(which), kept + nest.axes
    found = lists.spans(builder, which, axis, axes, floordiv(builder.size(volume(axes)), _LONG_SPAN))
    if found is None:
        return None
    (position, *ends), turn = found, builder.symbol("span")
    count, target = extent(position), builder.buffer(map(extent, kept), REAL)
    whole = Loop(Mode.FOLD, axes, builder.value(nest.body), target, kept, Kind.SUM, nest.axes)
    builder.loop(shortened(whole, axis, where(less(ZERO, count), ZERO, builder.length(axis))))
    begin, end = (replace(term, {position: turn}) for term in ends)
    step = resized(axis, minus(end, begin))
    within = partial(replace, values={axis: add(begin, step)})
    with builder.each(turn, count, target):
        product = folded(builder, changed(nest, body=within(rewrite(nest.body, {which: turn}))))
        builder.loop(mapped(Loop(Mode.ASSIGN, kept, product, target, kept), within, axis, step))
    return read(target, kept)


def _factor(builder: Builder, factor: Term, axes: Axes, mask: Term, other_mask: Term) -> Term:
    """As an affine read in the working dtype."""
    factor = builder.unflattened(where(mask, builder.value(factor), const(0.0)))
    is_read = factor.kind is Kind.READ and builder.dtypes.get(factor.args[0]) == builder.work
    if not (is_read and all(map(static_steps, factor.args[1].args))):
        factor = read(builder.table(axes, builder.padded(factor), builder.work), axes)
    if other_mask is not TRUE:  # the zeros that stand for a guard must not meet an infinity
        is_finite = less(build(Kind.MATH, REAL, (factor,), "abs"), const(math.inf))
        builder.loop(Loop(Mode.CHECK, axes_of(factor), is_finite))
    return factor
