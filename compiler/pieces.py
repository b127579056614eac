"""Cutting a nest into boxes, inside each of which a test of one axis is decided and a division of one is affine."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace as changed

from opsem.compiler.integers import add, extent, greatest, least, times
from opsem.compiler.steps import Assume, Loop, Mode, is_static, reads_data
from opsem.reference.patterns import Axis, Window, axes_in, box, is_equation, new_axis
from opsem.reference.ranges import Ranges
from opsem.spec import polynomials
from opsem.spec.polynomials import as_term, polynomial
from opsem.spec.simplify import minus, op, replace, rewrite
from opsem.spec.terms import FALSE, ONE, TRUE, ZERO, Kind, Term, make, subterms

_MOST_CUTS = 48
"""Independent tests multiply the boxes. Those that are left over are made at each point."""


def resized(axis: Term, size: Term) -> Term:
    return make(Kind.VAR, axis.sort, (), Axis(axis.payload.position, size))


def mapped(loop: Loop, change: Callable[[Term], Term], axes: Mapping[Term, Sequence[Term]] | None = None) -> Loop:
    """With its scalars changed, and some axes replaced by others."""

    def swapped(old: Sequence[Term]) -> tuple[Term, ...]:
        return tuple(new for axis in old for new in (axes or {}).get(axis, [axis]))

    keeps_stop = loop.stop and loop.stop[0] not in (axes or {})
    return changed(
        loop,
        axes=swapped(loop.axes),
        over=swapped(loop.over),
        value=change(loop.value),
        guard=change(loop.guard),
        index=tuple(map(change, loop.index)),
        stop=(loop.stop[0], change(loop.stop[1])) if loop.stop and keeps_stop else None,
    )


def shortened(loop: Loop, axis: Term, size: Term) -> Loop:
    """With another extent for one axis."""
    new = resized(axis, size)
    found = mapped(loop, lambda term: replace(term, {axis: new}), {axis: [new]})
    return changed(found, stop=(new, loop.stop[1])) if loop.stop and loop.stop[0] is axis else found


def varying_parts(*terms: Term) -> Iterator[Term]:
    return (part for part in subterms(terms, lambda part: bool(axes_in(part))) if axes_in(part))


def _quotient(whole: Term, divisor: Term) -> Term | None:
    """whole / divisor, if the divisor is a plain product that divides it as a polynomial."""
    if whole is divisor:
        return ONE
    (factors, number), *others = polynomial(divisor).items()
    quotient, rest = polynomials.divided(polynomial(whole), factors)
    if others or rest or any(n % number for n in quotient.values()):
        return None
    return as_term({part: n // number for part, n in quotient.items()})


class Cutter:
    def __init__(self, ranges: Ranges, neutral: Callable[[Loop], Term]) -> None:
        self.ranges, self.neutral, self.cuts = ranges, neutral, 0

    def pieces(self, loop: Loop) -> Iterator[Loop | Assume]:
        """In order: a later piece may overwrite an earlier one."""
        loop = mapped(loop, self.ranges.pruned)
        if loop.guard is FALSE and loop.mode is not Mode.SCAN:
            if loop.mode is Mode.FOLD and not loop.resumes:
                kept = tuple(axis for axis in loop.axes if axis not in loop.over)
                yield Loop(Mode.ASSIGN, kept, self.neutral(loop), loop.target, loop.index)
            return
        if loop.mode is Mode.CHECK and loop.value is TRUE:
            return
        parts = self.cuts < _MOST_CUTS and (self._by_test(loop) or self._by_division(loop))
        if not parts:
            yield loop
            return
        self.cuts += 1
        for part in parts:
            yield from self.pieces(part) if isinstance(part, Loop) else [part]

    def _can_cut(self, loop: Loop, axis: Term) -> bool:
        return axis not in loop.over or (loop.mode is Mode.FOLD and loop.state is None)

    def _by_test(self, loop: Loop) -> list[Loop] | None:
        tests = {Kind.LT, Kind.LE, Kind.EQ}
        for test in varying_parts(loop.guard, loop.value):
            if test.kind not in tests or len(axes_in(test)) > 1 or reads_data(test):
                continue
            (axis,), (windows, rest) = axes_in(test), box(test)
            if rest is not TRUE or not windows or not self._can_cut(loop, axis):
                continue
            inside, outside = self._within(loop, test, TRUE, windows[axis]), box(op(Kind.NOT, test))[0].get(axis)
            if not is_equation(test) and outside:
                other = self._within(loop, test, FALSE, outside)
            elif loop.mode is Mode.ASSIGN:
                # The gaps between evenly spaced points are filled by filling everything first.
                gaps = resized(axis, op(Kind.WHERE, op(Kind.EQ, windows[axis].step, ONE), ZERO, extent(axis)))
                ahead = resized(axis, least(windows[axis].start, extent(axis)))
                rest_of = [self._within(loop, test, FALSE, Window(axis, ZERO, ONE, new, {})) for new in (gaps, ahead)]
                return [*rest_of[: 1 if windows[axis].start is ZERO else 2], inside]
            else:
                continue
            return _in_turn([inside, other], axis in loop.over)
        return None

    def _within(self, loop: Loop, test: Term, truth: Term, window: Window) -> Loop:
        return mapped(loop, lambda term: window.enter(rewrite(term, {test: truth})), {window.whole: [window.axis]})

    def _by_division(self, loop: Loop) -> list[Loop | Assume] | None:
        """(axis + shift) divided by a static size: the whole periods, and what is before and after them."""
        divisions = [
            part
            for part in varying_parts(loop.guard, loop.value, *loop.index)
            if part.kind in (Kind.MOD, Kind.FLOORDIV) and is_static(part.args[1]) and len(axes_in(part)) == 1
        ]
        for division in sorted(divisions, key=lambda part: part.kind is not Kind.MOD):
            (axis,), (whole, period) = axes_in(division), division.args
            if is_static(minus(whole, axis)) and self._can_cut(loop, axis):
                multiples = {part.args[1] for part in divisions if part.args[0] is whole}
                parts = list(_periods(loop, axis, whole, period, multiples))
                is_idle = op(Kind.OR, *[op(Kind.LE, extent(each), ZERO) for each in loop.axes])
                needed = Assume(op(Kind.OR, op(Kind.LT, ZERO, period), is_idle), "a divisor is not positive")
                return [needed, *_in_turn(parts, axis in loop.over)]
        return None


def _in_turn(parts: list[Loop], is_folded: bool) -> list[Loop]:
    return [changed(part, resumes=True) if k and is_folded else part for k, part in enumerate(parts)]


def _periods(loop: Loop, axis: Term, whole: Term, period: Term, multiples: set[Term]) -> Iterator[Loop]:
    shift, size = minus(whole, axis), extent(axis)

    def piece(axes: list[Term], point: Term, quotient: Term, remainder: Term) -> Loop:
        known = {op(Kind.MOD, whole, period): remainder}
        for multiple in multiples:
            if factor := _quotient(multiple, period):
                known[op(Kind.FLOORDIV, whole, multiple)] = op(Kind.FLOORDIV, quotient, factor)
        return mapped(loop, lambda term: replace(rewrite(term, known), {axis: point}), {axis: axes})

    def beside(length: Term, *others: Term) -> Term:
        return new_axis(length, [*loop.axes, *others])

    head = ZERO
    if shift is not ZERO:
        head = greatest(least(op(Kind.MOD, op(Kind.NEG, shift), period), size), ZERO)
        step = beside(head)
        yield piece([step], step, op(Kind.FLOORDIV, shift, period), add(op(Kind.MOD, shift, period), step))
    first, rest = op(Kind.FLOORDIV, add(shift, head), period), minus(size, head)
    exact = _quotient(rest, period)
    turn = beside(exact or op(Kind.FLOORDIV, rest, period))
    step = beside(period, turn)
    yield piece([turn, step], add(head, times(turn, period), step), add(first, turn), step)
    if not exact:
        step = beside(op(Kind.MOD, greatest(rest, ZERO), period))
        yield piece([step], add(head, times(extent(turn), period), step), add(first, extent(turn)), step)
