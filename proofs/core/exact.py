"""Terms in exact numbers, one entry at a time: the meaning that proofs are about.

Integers are Python's and reals are fractions. A function such as `exp` gives an interval that holds the true
value. Tensors and sequences are lazy, so one entry of a huge tensor is cheap.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial, reduce
from typing import Any

import mpmath
from mpmath.ctx_iv import MPIntervalContext

from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import Kind, Term
from opsem.spec.words import integer_range

_intervals = MPIntervalContext()
_intervals.dps = 40


class Undefined(ArithmeticError):
    """A read out of bounds, a division by zero, or the like."""


class Undecided(ArithmeticError):
    """Intervals that overlap, a ∀ over a whole type, or more work than was allowed."""


@dataclass(frozen=True)
class Lazy:
    """A sequence, whose extent is its length, or a tensor, whose extent is its shape."""

    extent: int | tuple[int, ...]
    entry: Callable[[Any], Any]

    def __getitem__(self, point: Any) -> Any:
        at, sizes = (point, self.extent) if isinstance(self.extent, tuple) else ((point,), (self.extent,))
        if len(at) != len(sizes) or not all(0 <= k < size for k, size in zip(at, sizes, strict=True)):
            raise Undefined(f"{point} is outside {self.extent}")
        return self.entry(point)

    def __iter__(self) -> Iterator[Any]:
        return map(self.entry, points(self.extent))


def points(extent: int | tuple[int, ...]) -> Iterator[Any]:
    """The positions below a count, or the indices of a shape in row-major order."""
    if isinstance(extent, int):
        yield from range(extent)
    elif not extent:
        yield ()
    elif min(extent) > 0:
        yield from ((k, *rest) for k in range(extent[0]) for rest in points(extent[1:]))


def listed(values: Iterable[Any]) -> Lazy:
    kept = tuple(values)
    return Lazy(len(kept), kept.__getitem__)


def real(number: float) -> Fraction:
    """A float in a definition means the decimal that was typed."""
    if not math.isfinite(number):
        raise Undefined(f"{number} is not a real number")
    return Fraction(repr(number))


def exact(term: Term, values: Mapping[Term, Any], work: int = 200_000) -> Any:
    """The value of a term. A variable's value is a bool, int, Fraction, Lazy or Python function."""
    return _Scope(values, None, [work]).value(term)


class _Scope:
    def __init__(self, values: Mapping[Term, Any], outer: _Scope | None, work: list[int]) -> None:
        self.known, self.bound, self.outer, self.work = dict(values), frozenset(values), outer, work

    def value(self, term: Term) -> Any:
        if self.outer and self.bound.isdisjoint(term.free):
            return self.outer.value(term)
        if term not in self.known:
            self.spend()
            lazy = _LAZY.get(term.kind)
            self.known[term] = lazy(self, term) if lazy else _STRICT[term.kind](term, *map(self.value, term.args))
        return self.known[term]

    def spend(self) -> None:
        self.work[0] -= 1
        if self.work[0] < 0:
            raise Undecided("too much work")

    def visit(self, extent: int | tuple[int, ...]) -> Iterator[Any]:
        for point in points(extent):
            self.spend()
            yield point


def _interval(value: Any) -> Any:
    is_exact = isinstance(value, int | Fraction)
    return _intervals.mpf(value.numerator) / value.denominator if is_exact else value


def _alike(*values: Any) -> tuple[Any, ...]:
    return values if all(isinstance(v, int | Fraction) for v in values) else tuple(map(_interval, values))


def _holds(relation: Callable[[Any, Any], Any], a: Any, b: Any) -> bool:
    a, b = _alike(a, b)
    if not isinstance(a, int | Fraction) and not (a.b < b.a or b.b < a.a):
        raise Undecided("the values are too close to tell apart")
    return bool(relation(a, b))


def _each(function: Callable[..., Any], *values: Any) -> Any:
    wholes = [value for value in values if isinstance(value, Lazy)]
    if not wholes:
        return function(*_alike(*values))
    if any(whole.extent != wholes[0].extent for whole in wholes):
        raise Undefined("the lengths differ")
    return Lazy(wholes[0].extent, lambda k: _each(function, *[v[k] if isinstance(v, Lazy) else v for v in values]))


def _dividing(divide: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def checked(a: Any, b: Any) -> Any:
        if _holds(operator.eq, b, 0):
            raise Undefined("a divisor is 0")
        return divide(a, b)

    return lambda term, a, b: _each(checked, a, b)


def _monotone(function: Callable[..., Any]) -> Callable[..., Any]:
    def at_both_ends(*values: Any) -> Any:
        with mpmath.workdps(60):
            low, high = (function(*[mpmath.mpf(getattr(_interval(v), end)) for v in values]) for end in "ab")
            slack = mpmath.mpf(10) ** -45
            return _intervals.mpf([low - abs(low) * slack, high + abs(high) * slack])

    return at_both_ends


def _extreme(pick: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: pick(a, b) if isinstance(a, int | Fraction) else _monotone(pick)(a, b)


def _exp(x: Any) -> Any:
    if abs(_interval(x)).b > 10**6:
        raise Undecided("the exponent is too large")
    return Fraction(1) if isinstance(x, Fraction) and x == 0 else _intervals.exp(_interval(x))


def _log(x: Any) -> Any:
    if _holds(operator.le, x, 0):
        raise Undefined("the logarithm of a number that is not positive")
    return _intervals.log(_interval(x))


def _sqrt(x: Any) -> Any:
    if _holds(operator.lt, x, 0):
        raise Undefined("the square root of a negative number")
    return _intervals.sqrt(_interval(x))


_MATH: dict[str, Callable[..., Any]] = {
    "exp": _exp,
    "log": _log,
    "sqrt": _sqrt,
    "sin": lambda x: _intervals.sin(_interval(x)),
    "cos": lambda x: _intervals.cos(_interval(x)),
    "tanh": _monotone(mpmath.tanh),
    "erf": _monotone(mpmath.erf),
    "abs": abs,
    "maximum": _extreme(max),
    "minimum": _extreme(min),
    "rounded": operator.pos,
    "finite_or_zero": operator.pos,
    "pi": lambda: +_intervals.pi,
}


def _cast(term: Term, value: Any) -> Any:
    if term.sort is REAL:
        return Fraction(value) if isinstance(value, int) else value
    if not isinstance(value, int | Fraction):
        raise Undecided("an inexact number is cut to an integer")
    least, most = integer_range(term.payload)
    return (int(value) - least) % (most - least + 1) + least


def _every(truths: Iterable[Callable[[], bool]]) -> bool:
    """One falsehood decides it, even after something that could not be decided."""
    doubt = None
    for truth in truths:
        try:
            if not truth():
                return False
        except Undecided as error:
            doubt = error
        except Undefined:
            raise doubt or Undefined("a part is undefined") from None
    if doubt:
        raise doubt
    return True


def _compare(scope: _Scope, term: Term) -> bool:
    relation = {Kind.EQ: operator.eq, Kind.LT: operator.lt, Kind.LE: operator.le}[term.kind]

    def holds(*values: Any) -> bool:
        extents = {value.extent for value in values if isinstance(value, Lazy)}
        if not extents:
            return _holds(relation, *values)
        if len(extents) > 1:
            if term.kind is Kind.EQ:
                return False
            raise Undefined("the lengths differ")
        return _every(
            partial(lambda k: holds(*[v[k] if isinstance(v, Lazy) else v for v in values]), k)
            for k in scope.visit(extents.pop())
        )

    return holds(*map(scope.value, term.args))


def _lambda(scope: _Scope, term: Term) -> Callable[..., Any]:
    return lambda *values: _Scope(dict(zip(term.variables, values, strict=True)), scope, scope.work).value(term.body)


def _over(scope: _Scope, term: Term) -> Lazy:
    """A binder's body at each point of its domain."""
    domain, function = map(scope.value, term.args)
    if isinstance(domain, int):
        return Lazy(domain, cache(function))
    by_axis = all(bound.sort is INT for bound in term.args[1].variables)
    return Lazy(tuple(domain), cache(lambda i: function(*i) if by_axis else function(listed(i))))


def _sized(scope: _Scope, term: Term) -> Lazy:
    whole = _over(scope, term)
    if min(whole.extent if isinstance(whole.extent, tuple) else (whole.extent,), default=0) < 0:
        raise Undefined("a size is negative")
    return whole


def _fold(combine: Callable[[Any, Any], Any], *neutral: int) -> Callable[[_Scope, Term], Any]:
    def rule(scope: _Scope, term: Term) -> Any:
        whole = _over(scope, term)
        start = [Fraction(value) if term.sort is REAL else value for value in neutral]
        values = [*start, *map(whole.entry, scope.visit(whole.extent))]
        if not values:
            raise Undefined("the maximum of nothing")
        return reduce(lambda a, b: combine(*_alike(a, b)), values)

    return rule


def _all(scope: _Scope, term: Term) -> bool:
    whole = _over(scope, term)
    return _every(partial(whole.entry, point) for point in scope.visit(whole.extent))


def _call(scope: _Scope, term: Term) -> Any:
    trace, which = term.payload
    inner = _Scope(dict(zip(trace.variables, map(scope.value, term.args), strict=True)), None, scope.work)
    for needed in trace.definition.needs(trace):
        if not inner.value(needed.condition):
            raise Undefined(f"{trace}: {needed.label}")
    return inner.value(trace.meaning(which))


def _recurse(scope: _Scope, term: Term) -> Any:
    count, state, step = map(scope.value, term.args)
    for k in scope.visit(count):
        state = step(k, state)
        if isinstance(state, Lazy):  # or a long chain of steps would overflow the stack
            state = listed(map(state.entry, scope.visit(state.extent)))
    return state


def _slice(term: Term, seq: Lazy, start: int, stop: int) -> Lazy:
    if not (isinstance(seq.extent, int) and 0 <= start <= stop <= seq.extent):
        raise Undefined(f"{start}:{stop} is outside {seq.extent}")
    return Lazy(stop - start, lambda k: seq[start + k])


def _unbounded(scope: _Scope, term: Term) -> bool:
    raise Undecided("a ∀ over a whole type cannot be run")


_STRICT: dict[Kind, Callable[..., Any]] = {
    Kind.CONST: lambda term: real(term.payload) if term.sort is REAL else term.payload,
    Kind.ADD: lambda term, *values: _each(lambda *parts: reduce(operator.add, parts), *values),
    Kind.MUL: lambda term, *values: _each(lambda *parts: reduce(operator.mul, parts), *values),
    Kind.NEG: lambda term, value: _each(operator.neg, value),
    Kind.DIV: _dividing(operator.truediv),
    Kind.FLOORDIV: _dividing(operator.floordiv),
    Kind.MOD: _dividing(operator.mod),
    Kind.MATH: lambda term, *values: _each(_MATH[term.payload], *values),
    Kind.CAST: _cast,
    Kind.NOT: lambda term, truth: not truth,
    Kind.LIST: lambda term, *values: listed(values),
    Kind.SLICE: _slice,
    Kind.LEN: lambda term, seq: seq.extent,
    Kind.AT: lambda term, seq, k: seq[k],
    Kind.SHAPE: lambda term, tensor: listed(tensor.extent),
    Kind.READ: lambda term, tensor, index: tensor[tuple(index)],
    Kind.APPLY: lambda term, function, *values: function(*values),
}

_LAZY: dict[Kind, Callable[[_Scope, Term], Any]] = {
    **dict.fromkeys((Kind.EQ, Kind.LT, Kind.LE), _compare),
    Kind.AND: lambda scope, term: _every(partial(scope.value, arg) for arg in term.args),
    Kind.OR: lambda scope, term: not _every(partial(lambda a: not scope.value(a), arg) for arg in term.args),
    Kind.WHERE: lambda scope, term: scope.value(term.args[1 if scope.value(term.args[0]) else 2]),
    Kind.SEQ: _sized,
    Kind.TENSOR: _sized,
    Kind.LAMBDA: _lambda,
    Kind.CALL: _call,
    Kind.SUM: _fold(operator.add, 0),
    Kind.PRODUCT: _fold(operator.mul, 1),
    Kind.MAX: _fold(_MATH["maximum"]),
    Kind.ALL: _all,
    Kind.EVERY: _unbounded,
    Kind.RECURSE: _recurse,
}
