"""Cutting a nest into boxes, inside each of which a test of one axis is decided and a division of one is affine."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from dataclasses import replace as changed

from opsem.compiler.shorthands import (
    add,
    axes_for,
    axes_of,
    either,
    equal,
    extent,
    floordiv,
    greatest,
    is_empty,
    least,
    less,
    modulo,
    negated,
    negative,
    resized,
    times,
    where,
)
from opsem.compiler.steps import Axes, Loop, Mode, Terms, is_static, reads_data
from opsem.reference.patterns import Window, axes_in, box, new_axis
from opsem.reference.ranges import Ranges
from opsem.spec import polynomials
from opsem.spec.polynomials import as_term, polynomial
from opsem.spec.simplify import minus, replace, rewrite
from opsem.spec.terms import FALSE, ONE, TRUE, ZERO, Kind, Term, subterms

DIVISIONS = Kind.FLOORDIV, Kind.MOD
COMPARISONS = Kind.LT, Kind.LE, Kind.EQ
_MOST_CUTS = 48
"""Independent tests multiply the boxes. Those that are left over are made at each point."""


def mapped(loop: Loop, change: Callable[[Term], Term], old: Term | None = None, *new: Term) -> Loop:
    """With its scalars changed, and perhaps one axis replaced by others."""

    def swapped(axes: Axes) -> Axes:
        return tuple(each for axis in axes for each in (new if axis is old else [axis]))

    return changed(
        loop,
        axes=swapped(loop.axes),
        over=swapped(loop.over),
        value=change(loop.value),
        guard=change(loop.guard),
        index=tuple(map(change, loop.index)),
        stop=(loop.stop[0], change(loop.stop[1])) if loop.stop and loop.stop[0] is not old else None,
    )


def shortened(loop: Loop, axis: Term, size: Term) -> Loop:
    """With another extent for one axis."""
    new = resized(axis, size)
    found = mapped(loop, lambda term: replace(term, {axis: new}), axis, new)
    return changed(found, stop=(new, loop.stop[1])) if loop.stop and not found.stop else found


def varying_parts(*terms: Term) -> Iterator[Term]:
    return filter(axes_in, subterms(terms, lambda part: bool(axes_in(part))))


def divisions(*terms: Term) -> list[Term]:
    """Those by a static size."""
    return [part for part in varying_parts(*terms) if part.kind in DIVISIONS and is_static(part.args[1])]


def _quotient(whole: Term, divisor: Term) -> Term | None:
    """whole / divisor, if the divisor is a plain product that divides it as a polynomial."""
    if whole is divisor:
        return ONE
    (factors, number), *others = polynomial(divisor).items()
    quotient, rest = polynomials.divided(polynomial(whole), factors)
    if others or rest or any(n % number for n in quotient.values()):
        return None
    return as_term({part: n // number for part, n in quotient.items()})


@dataclass
class Cutter:
    ranges: Ranges
    assume: Callable[[Term, str], None]
    cuts: int = 0

    def pieces(self, loop: Loop) -> Iterator[Loop]:
        """In order: a later piece may overwrite an earlier one."""
        loop = mapped(loop, self.ranges.pruned)
        if loop.guard is FALSE and loop.mode is not Mode.SCAN and (loop.resumes or loop.mode is Mode.UPDATE):
            return
        if loop.mode is Mode.CHECK and loop.value is TRUE:
            return
        found = self.cuts < _MOST_CUTS and (_by_test(loop) or self._by_division(loop))
        if not found:
            yield loop
            return
        self.cuts += 1
        axis, (first, *others) = found
        yield from self.pieces(first)
        for part in others:
            yield from self.pieces(changed(part, resumes=True) if axis in loop.over else part)

    def _by_division(self, loop: Loop) -> _Cut | None:
        """(axis + shift) divided by a static size: the whole periods, and what is before and after them."""
        found = divisions(loop.guard, loop.value, *loop.index)
        for division in sorted(found, key=lambda part: part.kind is not Kind.MOD):
            (axis, *_), (whole, period) = axes_of(division), division.args
            if is_static(minus(whole, axis)) and _can_cut(loop, axis):
                self.assume(either(less(ZERO, period), is_empty(loop.axes)), "a divisor is not positive")
                multiples = [part.args[1] for part in found if part.args[0] is whole]
                return axis, _periods(loop, axis, whole, period, multiples)
        return None


_Cut = tuple[Term, Iterable[Loop]]
"""An axis, and the pieces along it."""


def _can_cut(loop: Loop, axis: Term) -> bool:
    return axis not in loop.over or (loop.mode is Mode.FOLD and loop.state is None)


def _within(loop: Loop, test: Term, outcome: Term, window: Window) -> Loop:
    return mapped(loop, lambda term: window.enter(rewrite(term, {test: outcome})), window.whole, window.axis)


def _by_test(loop: Loop) -> _Cut | None:
    for test in varying_parts(loop.guard, loop.value):
        axis, *others = axes_of(test)
        if test.kind not in COMPARISONS or others or reads_data(test) or not _can_cut(loop, axis):
            continue
        windows, rest = box(test)
        if rest is not TRUE:
            continue
        window, outside = windows[axis], box(negated(test))[0].get(axis)
        holds = _within(loop, test, TRUE, window)
        if outside:
            return axis, [holds, _within(loop, test, FALSE, outside)]
        if loop.mode is Mode.ASSIGN:
            # The gaps between evenly spaced points are filled by filling everything first.
            size = where(equal(window.step, ONE), least(window.start, extent(axis)), extent(axis))
            return axis, [_within(loop, test, FALSE, Window(axis, ZERO, ONE, resized(axis, size), {})), holds]
    return None


def _periods(loop: Loop, axis: Term, whole: Term, period: Term, multiples: Terms) -> Iterator[Loop]:
    def piece(point: Term, quotient: Term, remainder: Term, *axes: Term) -> Loop:
        known = {modulo(whole, period): remainder}
        for multiple in multiples:
            if factor := _quotient(multiple, period):
                known[floordiv(whole, multiple)] = floordiv(quotient, factor)
        return mapped(loop, lambda term: replace(rewrite(term, known), {axis: point}), axis, *axes)

    shift, head = minus(whole, axis), ZERO
    if shift is not ZERO:
        head = greatest(least(modulo(negative(shift), period), extent(axis)), ZERO)
        step = new_axis(head, loop.axes)
        yield piece(step, floordiv(shift, period), add(modulo(shift, period), step), step)
    first, rest = floordiv(add(shift, head), period), minus(extent(axis), head)
    exact = _quotient(rest, period)
    turns = exact or floordiv(rest, period)
    turn, step = axes_for([turns, period], *loop.axes)
    yield piece(add(head, times(turn, period), step), add(first, turn), step, turn, step)
    if not exact:
        step = new_axis(modulo(greatest(rest, ZERO), period), loop.axes)
        yield piece(add(head, times(turns, period), step), add(first, turns), step, step)
