"""What a term means: its value in exact numbers, or that it has none.

Proofs, `evaluate` and compiled kernels all agree with this wherever it gives a value. It is lazy: an element, a
branch or an argument is only computed if it is used, so one element of a huge tensor is cheap.
"""

import copy
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, lru_cache, partial, reduce
from typing import Any

from opsem.proofs.core.numbers import Arithmetic, Enclosure, NoValue, TooLarge, Undecided, Undefined, real
from opsem.spec.primitives import integer_range
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import POWER, Kind, Term
from opsem.spec.work import spend

__all__ = ["Formula", "Interpreter", "Lazy", "Undecided", "Undefined", "exact", "listed", "points", "size"]

type Extent = int | tuple[int, ...]

_STEP_WORK = 5
_LONG, _MOST_LIKELY = 1_000, 256
"""A search through more points than the first begins with at most that many likely ones."""


@dataclass(frozen=True)
class Lazy:
    """A sequence, whose extent is its length, or a tensor, whose extent is its shape."""

    extent: Extent
    element: Callable[[Any], Any]

    def __getitem__(self, point: Any) -> Any:
        if isinstance(self.extent, int):
            is_inside = 0 <= point < self.extent
        else:
            is_inside = len(point) == len(self.extent) and all(map(_is_below, point, self.extent, strict=True))
        if not is_inside:
            raise Undefined(f"{point} is outside {self.extent}")
        return self.element(point)

    def __iter__(self) -> Iterator[Any]:
        return map(self.element, points(self.extent))


def _is_below(k: int, count: int) -> bool:
    return 0 <= k < count


def _axes(extent: Extent) -> tuple[int, ...]:
    return extent if isinstance(extent, tuple) else (extent,)


def size(extent: Extent) -> int:
    return math.prod(max(count, 0) for count in _axes(extent))


def points(extent: Extent) -> Iterator[Any]:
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


@dataclass(frozen=True, repr=False)
class Formula:
    """A function that is given as a closed lambda. Unlike one of Python's, it can take inexact numbers."""

    term: Term

    def __call__(self, *arguments: Any) -> Any:
        return exact(self.term, {})(*arguments)

    def __repr__(self) -> str:
        return repr(self.term)


class Interpreter:
    """`likely` has coordinates at which to look first for a falsehood in a long range. They change no value."""

    def __init__(self, steps: float, arithmetic: Arithmetic | None = None, likely: Collection[int] = ()) -> None:
        self.steps, self.arithmetic, self.likely = steps, arithmetic or Arithmetic(), likely
        self.checks_calls = True

    def at(self, values: Mapping[Term, Any]) -> Callable[[Term], Any]:
        """From a term to its value. A variable's is a bool, int, Fraction, Lazy, Formula or Python function."""
        scope = _Scope(self, values)
        scope.known.update({given: scope.value(f.term) for given, f in values.items() if isinstance(f, Formula)})
        return scope.value

    def step(self) -> None:
        spend(_STEP_WORK)
        self.steps -= 1
        if self.steps < 0:
            raise TooLarge("too many steps")

    def visit(self, extent: Extent) -> Iterator[Any]:
        for point in points(extent):
            self.step()
            yield point

    def search(self, extent: Extent) -> Iterator[Any]:
        """Every point, some of them twice."""
        if size(extent) > _LONG:
            axes = [[k for k in dict.fromkeys([*self.likely, n - 1, 0]) if 0 <= k < n] for n in _axes(extent)]
            for index in itertools.islice(itertools.product(*axes), _MOST_LIKELY):
                yield index if isinstance(extent, tuple) else index[0]
        yield from self.visit(extent)


def exact(term: Term, values: Mapping[Term, Any], steps: int = 200_000) -> Any:
    return Interpreter(steps).at(values)(term)


@dataclass(frozen=True)
class _Argument:
    """A value that is not computed until it is used."""

    scope: _Scope
    term: Term


class _Scope:
    def __init__(self, run: Interpreter, values: Mapping[Term, Any], outer: _Scope | None = None) -> None:
        self.run, self.known, self.bound, self.outer = run, dict(values), frozenset(values), outer

    def value(self, term: Term) -> Any:
        found = self.known.get(term)
        if found is None:
            if self.outer and self.bound.isdisjoint(term.free):
                return self.outer.value(term)
            self.run.step()
            found = self.known[term] = _RULES[term.kind](self, term)
        return found.scope.value(found.term) if type(found) is _Argument else found

    def extent(self, domain: Term) -> Extent:
        value = self.value(domain)
        return value if domain.sort is INT else tuple(value)


@dataclass(frozen=True)
class _Closure:
    scope: _Scope
    function: Term

    def __call__(self, *arguments: Any) -> Any:
        values = dict(zip(self.function.variables, arguments, strict=True))
        return _Scope(self.scope.run, values, self.scope).value(self.function.body)


@contextmanager
def _steering(what: str) -> Iterator[None]:
    """A real with no value may stand in a result, as NaN does. It may not decide where to read."""
    try:
        yield
    except NoValue as error:
        raise Undefined(f"{what} depends on a real that has no value, since {error}") from None


def _each(function: Callable[..., Any], *values: Any) -> Any:
    wholes = [value for value in values if isinstance(value, Lazy)]
    if not wholes:
        return function(*values)
    if any(whole.extent != wholes[0].extent for whole in wholes):
        raise Undefined("the lengths differ")
    return Lazy(wholes[0].extent, lambda k: _each(function, *[v[k] if isinstance(v, Lazy) else v for v in values]))


_NAMES = {Kind.ADD: "+", Kind.MUL: "*", Kind.NEG: "neg", Kind.DIV: "/"}


def _arithmetic(scope: _Scope, term: Term) -> Any:
    apply = partial(scope.run.arithmetic.apply, _NAMES.get(term.kind, term.payload))
    values = [scope.value(arg) for arg in term.args]
    if len(values) > 2:
        return reduce(partial(_each, apply), values)
    return _each(apply, *values) if term.sort.parts else apply(*values)


def _integer_division(scope: _Scope, term: Term) -> Any:
    def divide(a: int, b: int) -> int:
        if b == 0:
            raise Undefined("an integer is divided by 0")
        return a // b if term.kind is Kind.FLOORDIV else a % b

    return _each(divide, *map(scope.value, term.args))


@lru_cache(maxsize=1 << 10)
def _constant(term: Term) -> Any:
    if term.sort is REAL and math.isnan(term.payload):
        raise NoValue("a constant is NaN")
    return real(term.payload) if term.sort is REAL and math.isfinite(term.payload) else term.payload


def _cast(scope: _Scope, term: Term) -> Any:
    value = scope.value(term.args[0])
    if term.sort is REAL:
        return Fraction(value) if isinstance(value, int) else value
    least, most = integer_range(term.payload)
    return (scope.run.arithmetic.truncated(value) - least) % (most - least + 1) + least


def _every(booleans: Iterable[Callable[[], bool]]) -> bool:
    """One falsehood decides it, even after something that could not be decided."""
    doubt = None
    for truth in booleans:
        try:
            if not truth():
                return False
        except TooLarge:
            raise
        except Undecided as error:
            doubt = error
        except Undefined as error:
            raise doubt or error from None
    if doubt:
        raise doubt
    return True


_RELATIONS = {Kind.EQ: operator.eq, Kind.LT: operator.lt, Kind.LE: operator.le}


def _compare(scope: _Scope, term: Term) -> bool:
    def holds(*values: Any) -> bool:
        extents = {value.extent for value in values if isinstance(value, Lazy)}
        if not extents:
            return bool(_RELATIONS[term.kind](scope.run.arithmetic.sign(*values), 0))
        if len(extents) > 1:
            if term.kind is Kind.EQ:
                return False
            raise Undefined("the lengths differ")
        return _every(
            partial(lambda k: holds(*[v.element(k) if isinstance(v, Lazy) else v for v in values]), k)
            for k in scope.run.search(extents.pop())
        )

    return holds(*map(scope.value, term.args))


def _where(scope: _Scope, term: Term) -> Any:
    guard, then, otherwise = term.args
    try:
        holds = scope.value(guard)
    except NoValue:
        # On floats either branch may be taken, so neither may read out of bounds.
        for truth, branch in ((True, then), (False, otherwise)):
            inner = copy.copy(scope)
            inner.known = {**scope.known, guard: truth}
            with suppress(NoValue):
                inner.value(branch)
        raise
    return scope.value(then if holds else otherwise)


def _over(scope: _Scope, term: Term, extent: Extent) -> Callable[[Any], Any]:
    """A binder's body, as a function of a point of its domain."""
    function = _Closure(scope, term.args[1])
    if isinstance(extent, int):
        return function
    if all(bound.sort is INT for bound in term.args[1].variables):
        return lambda i: function(*i)
    return lambda i: function(listed(i))


def _natural_extent(scope: _Scope, domain: Term) -> Extent:
    with _steering("a size"):
        extent = scope.extent(domain)
    if min(_axes(extent), default=0) < 0:
        raise Undefined("a size is negative")
    return extent


def _sized(scope: _Scope, term: Term) -> Lazy:
    extent = _natural_extent(scope, term.args[0])
    return Lazy(extent, cache(_over(scope, term, extent)))


def _reduction(name: str, *neutral: int) -> Callable[[_Scope, Term], Any]:
    def rule(scope: _Scope, term: Term) -> Any:
        extent = _natural_extent(scope, term.args[0]) if term.payload == POWER else scope.extent(term.args[0])
        start = [Fraction(value) if term.sort is REAL else value for value in neutral]
        values = [*start, *map(_over(scope, term, extent), scope.run.visit(extent))]
        if not values:
            raise Undefined("the maximum of nothing")
        return reduce(partial(scope.run.arithmetic.apply, name), values)

    return rule


def _all(scope: _Scope, term: Term) -> bool:
    extent = scope.extent(term.args[0])
    holds = _over(scope, term, extent)
    return _every(partial(holds, point) for point in scope.run.search(extent))


def _call(scope: _Scope, term: Term) -> Any:
    trace, which = term.payload
    inner = _Scope(scope.run, trace.at([_Argument(scope, arg) for arg in term.args]))
    for needed in trace.definition.needs(trace) if scope.run.checks_calls else ():
        with _steering(f"a requirement of {trace}"):
            if not inner.value(needed.condition):
                raise Undefined(f"{trace}: {needed.label}")
    return inner.value(trace.meaning(which))


def _apply(scope: _Scope, term: Term) -> Any:
    function = scope.value(term.args[0])
    if isinstance(function, _Closure):
        return function(*[_Argument(scope, arg) for arg in term.args[1:]])
    arguments = [_computed(scope, scope.value(arg)) for arg in term.args[1:]]
    scalars = [part for argument in arguments for part in (argument if isinstance(argument, Lazy) else [argument])]
    if any(isinstance(scalar, Enclosure | float) for scalar in scalars):
        raise Undecided("a function is only known at exact numbers")  # it could tell two intervals of one apart
    return function(*arguments)


def _computed(scope: _Scope, value: Any) -> Any:
    """A scalar, or a sequence with each of its elements computed."""
    return listed(map(value.element, scope.run.visit(value.extent))) if isinstance(value, Lazy) else value


def _recurse(scope: _Scope, term: Term) -> Any:
    count, state, step = _natural_extent(scope, term.args[0]), *map(scope.value, term.args[1:])
    for k in scope.run.visit(count):
        state = _computed(scope, step(k, state))
    return state


def _element(scope: _Scope, term: Term) -> Any:
    whole = scope.value(term.args[0])
    try:  # as `_steering` does, which is too slow for the commonest step
        point = scope.extent(term.args[1])
    except NoValue as error:
        raise Undefined(f"an index depends on a real that has no value, since {error}") from None
    return whole[point]


def _slice(scope: _Scope, term: Term) -> Lazy:
    seq = scope.value(term.args[0])
    with _steering("a slice"):
        start, stop = map(scope.value, term.args[1:])
    if not 0 <= start <= stop <= seq.extent:
        raise Undefined(f"{start}:{stop} is outside {seq.extent}")
    return Lazy(stop - start, lambda k: seq[start + k])


def _unbounded(scope: _Scope, term: Term) -> bool:
    raise Undecided("a ∀ over a whole type cannot be run")


_RULES: dict[Kind, Callable[[_Scope, Term], Any]] = {
    Kind.CONST: lambda scope, term: _constant(term),
    **dict.fromkeys((*_NAMES, Kind.MATH), _arithmetic),
    **dict.fromkeys((Kind.FLOORDIV, Kind.MOD), _integer_division),
    Kind.CAST: _cast,
    **dict.fromkeys(_RELATIONS, _compare),
    Kind.NOT: lambda scope, term: not scope.value(term.args[0]),
    Kind.AND: lambda scope, term: _every(partial(scope.value, arg) for arg in term.args),
    Kind.OR: lambda scope, term: not _every(partial(lambda a: not scope.value(a), arg) for arg in term.args),
    Kind.WHERE: _where,
    Kind.LIST: lambda scope, term: Lazy(len(term.args), lambda k: scope.value(term.args[k])),
    **dict.fromkeys((Kind.SEQ, Kind.TENSOR), _sized),
    Kind.SLICE: _slice,
    Kind.LEN: lambda scope, term: scope.value(term.args[0]).extent,
    Kind.SHAPE: lambda scope, term: listed(scope.value(term.args[0]).extent),
    **dict.fromkeys((Kind.AT, Kind.READ), _element),
    Kind.LAMBDA: _Closure,
    Kind.APPLY: _apply,
    Kind.CALL: _call,
    Kind.SUM: _reduction("+", 0),
    Kind.PRODUCT: _reduction("*", 1),
    Kind.MAX: _reduction("maximum"),
    Kind.ALL: _all,
    Kind.EVERY: _unbounded,
    Kind.RECURSE: _recurse,
}
