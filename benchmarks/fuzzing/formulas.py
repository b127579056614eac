"""Random formulas of the whole language, as source text. Each real comes with its slope by the element x[j]."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

ZERO = "0.0"
SIZES = ("n", "w")
"""The names of the sizes of x, where its rank is known."""
_CONSTANTS = ("0.0", "1.0", "2.0", "0.5", "(-1.0)", "3.0", "0.1", "(2**-24)", "(2.0**24)", "100.0")
_SLOPES = {
    "exp": "exp({a})",
    "log": "(1 / {a})",
    "sqrt": "where({a} == 0, 0.0, 0.5 / sqrt({a}))",
    "sin": "cos({a})",
    "cos": "(-sin({a}))",
    "tanh": "(1 - tanh({a}) ** 2)",
    "erf": "(2 * exp(-({a} * {a})) / sqrt(pi))",
    "abs": "where({a} < 0, -1.0, 1.0)",
    "rounded": "1.0",
    "finite_or_zero": "where(abs({a}) < inf, 1.0, 0.0)",
}
_CALLED = ("exp", "log", "sqrt", "tanh", "sin")
"""Those that are also operators on whole tensors."""


class Real(NamedTuple):
    value: str
    slope: str = ZERO


@dataclass(frozen=True)
class Scope:
    coordinates: tuple[tuple[str, ...], ...]
    """For each axis of x, the integers that lie on it. At an unknown rank there is one group, of whole indices."""
    integers: tuple[str, ...] = ()
    reals: tuple[Real, ...] = ()

    def on_axis(self, axis: int, *names: str) -> Scope:
        groups = [(*group, *names) if k == axis else group for k, group in enumerate(self.coordinates)]
        return replace(self, coordinates=tuple(groups))

    def with_integer(self, name: str) -> Scope:
        return replace(self, integers=(*self.integers, name))


def plus(a: str, b: str) -> str:
    return b if a == ZERO else a if b == ZERO else f"({a} + {b})"


def times(slope: str, factor: str) -> str:
    return ZERO if slope == ZERO else f"({slope} * {factor})"


def choice(test: str, a: str, b: str) -> str:
    return ZERO if a == b == ZERO else f"where({test}, {a}, {b})"


class Writer:
    """No operator of Python is given two constants, since Python would compute that in floats."""

    def __init__(self, draw: random.Random, rank: int | None, forgets: bool = False) -> None:
        """With `forgets`, some slopes are left out."""
        self.draw, self.rank, self.forgets = draw, rank, forgets
        self.numbers = count()
        self.top = Scope(((),) * (rank or 1))

    def one_of[T](self, *makers: Callable[[], T]) -> T:
        return self.draw.choice(makers)()

    def name(self, stem: str) -> str:
        return f"{stem}{next(self.numbers)}"

    def at_index(self, scope: Scope, index: str) -> Scope:
        if self.rank is None:
            return scope.on_axis(0, index)
        for axis in range(self.rank):
            scope = scope.on_axis(axis, f"{index}[{axis}]").with_integer(f"{index}[{axis}]")
        return scope

    def counted(self, scope: Scope) -> tuple[str, str, Scope]:
        """A count that may be 0 or less, the name of its position, and the scope under it."""
        k = self.name("k")
        inner = scope.with_integer(k)
        options = [(self.draw.choice(["b", "(b - 1)", "a", "2", "0"]), inner)]
        options.append(("row.len", replace(inner, reals=(*inner.reals, Real(f"row[{k}]")))))
        for axis, size in enumerate(SIZES[: self.rank or 0]):
            options += [(size, inner.on_axis(axis, k))] * 3
            options.append((f"({size} - 1)", inner.on_axis(axis, k, f"({k} + 1)")))
            options += [(f"({end} + 1)", inner.on_axis(axis, k)) for end in scope.coordinates[axis][:1]]
            options += [(end, inner.on_axis(axis, k)) for end in scope.coordinates[axis][:1]]
        domain, inner = self.draw.choice(options)
        return domain, k, inner

    def domain(self, scope: Scope) -> tuple[str, str, Scope]:
        if self.draw.random() < (0.2 if self.rank else 0.7):
            index = self.name("i")
            return "x.shape", index, self.at_index(scope, index)
        return self.counted(scope)

    def index(self, scope: Scope, depth: int = 0) -> str | None:
        if not all(scope.coordinates):
            return None
        if self.rank is None:
            return self.draw.choice(scope.coordinates[0])
        return f"({', '.join(self._coordinate(scope, axis, depth) for axis in range(self.rank))},)"

    def _coordinate(self, scope: Scope, axis: int, depth: int) -> str:
        known, size = self.draw.choice(scope.coordinates[axis]), SIZES[axis]
        if self.draw.random() < 0.8:
            return known
        return self.one_of(
            lambda: f"({size} - 1 - {known})",
            lambda: f"({known} // 2)",
            lambda: f"({self.integer(scope, depth - 1)} % {size})",
            lambda: f"minimum(maximum({self.integer(scope, depth - 1)}, 0), {size} - 1)",
        )

    def integer(self, scope: Scope, depth: int) -> str:
        if depth <= 0:
            index = self.index(scope) if self.draw.random() < 0.15 else None
            return f"p[{index}]" if index else self.draw.choice([*scope.integers, "a", "b", *SIZES[: self.rank or 0]])

        def part() -> str:
            return self.integer(scope, depth - 1)

        def counting() -> str:
            domain, k, inner = self.domain(scope)
            return f"count({domain}, lambda {k}: {self.truth(inner, depth - 1)})"

        return self.one_of(
            lambda: f"({part()} {self.draw.choice('+-*')} {self.draw.choice([part(), '1', '2'])})",
            lambda: f"({part()} {self.draw.choice(['//', '%'])} {self.draw.choice(['2', '3', '(b + 1)', 'b', 'a'])})",
            lambda: f"cast({self.real(scope, depth - 1).value}, '{self.draw.choice(['int32', 'int8', 'uint8'])}')",
            lambda: f"where({self.truth(scope, depth - 1)}, {part()}, {part()})",
            counting,
            part,
        )

    def truth(self, scope: Scope, depth: int) -> str:
        relation, index = self.draw.choice(["<", "<=", ">", ">=", "==", "!="]), self.index(scope)
        makers = [
            lambda: f"({self.real(scope, depth).value} {relation} {self.operand(scope, depth - 1).value})",
            lambda: f"({self.real(scope, depth).value} {relation} {self.draw.choice(_CONSTANTS[:2])})",
            lambda: f"({self.integer(scope, depth)} {relation} {self.draw.choice([self.integer(scope, 0), '1'])})",
            *[lambda: f"m[{index}]"] * (2 if index else 0),
        ]
        if depth > 0:
            domain, k, inner = self.domain(scope)
            makers += [
                lambda: f"({self.truth(scope, depth - 1)} {self.draw.choice('&|')} {self.truth(scope, depth - 1)})",
                lambda: f"(~{self.truth(scope, depth - 1)})",
                lambda: f"{self.draw.choice(['for_all', 'exists'])}({domain}, lambda {k}: {self.truth(inner, 0)})",
            ]
        return self.one_of(*makers)

    def operand(self, scope: Scope, depth: int) -> Real:
        """A real that may be a constant."""
        return Real(self.draw.choice(_CONSTANTS)) if self.draw.random() < 0.3 else self.real(scope, depth)

    def real(self, scope: Scope, depth: int) -> Real:
        if depth <= 0:
            return self._leaf(scope)
        makers = [self._arithmetic] * 4 + [self._function, self._choice, self._reduction] * 2
        makers += [self._extreme, self._infinite, self._recursion, self._stored, self._discrete, self._guarded_read]
        found = self.draw.choice(makers)(scope, depth - 1)
        return Real(found.value) if self.forgets and self.draw.random() < 0.3 else found

    def _leaf(self, scope: Scope) -> Real:
        index, luck = self.index(scope), self.draw.random()
        if scope.reals and luck < 0.35:
            return self.draw.choice(scope.reals)
        if index and luck < 0.9:
            return self._read(index)
        return Real(self.one_of(lambda: "c", lambda: f"cast({self.integer(scope, 0)}, 'float32')", lambda: "g(c)"))

    def _read(self, index: str) -> Real:
        return Real(f"x[{index}]", f"where(j == {index}, 1.0, 0.0)")

    def _guarded_read(self, scope: Scope, depth: int) -> Real:
        if self.rank != 1:
            return self._arithmetic(scope, depth)
        k, other = self.integer(scope, depth + 1), self.operand(scope, 0)
        return Real(*map(choice, [f"(0 <= {k}) & ({k} < n)"] * 2, self._read(f"({k},)"), other, strict=True))

    def _arithmetic(self, scope: Scope, depth: int) -> Real:
        a, b = self.real(scope, depth), self.operand(scope, depth)
        return self.one_of(
            lambda: Real(f"({a.value} + {b.value})", plus(a.slope, b.slope)),
            lambda: Real(f"({a.value} - {b.value})", plus(a.slope, times(b.slope, "-1.0"))),
            lambda: Real(f"({a.value} * {b.value})", plus(times(a.slope, b.value), times(b.slope, a.value))),
            lambda: Real(f"({a.value} * {a.value})", times(a.slope, f"2.0 * {a.value}")),
            lambda: Real(f"({a.value} ** b)", times(a.slope, f"where(b == 0, 0.0, b * {a.value} ** (b - 1))")),
            lambda: self._quotient(b, a),
        )

    def _quotient(self, a: Real, b: Real) -> Real:
        if self.draw.random() < 0.4:
            b = Real(f"({b.value} * {b.value} + 1.0)", times(b.slope, f"2.0 * {b.value}"))
        value = f"({a.value} / {b.value})"
        return Real(value, times(plus(a.slope, times(b.slope, f"-{value}")), f"(1 / {b.value})"))

    def _function(self, scope: Scope, depth: int) -> Real:
        name, a = self.draw.choice([*_SLOPES, "sqrt", "sqrt", "log"]), self.real(scope, depth)
        if name in ("sqrt", "log") and self.draw.random() < 0.5:
            a = Real(f"({a.value} * {a.value})", times(a.slope, f"2.0 * {a.value}"))
        return _applied(name, a)

    def _choice(self, scope: Scope, depth: int) -> Real:
        return Real(
            *map(
                choice, [self.truth(scope, depth)] * 2, self.real(scope, depth), self.operand(scope, depth), strict=True
            )
        )

    def _extreme(self, scope: Scope, depth: int) -> Real:
        (name, wins), a = self.draw.choice([("maximum", ">="), ("minimum", "<=")]), self.real(scope, depth)
        b = self.operand(scope, depth)
        return Real(f"{name}({a.value}, {b.value})", choice(f"{a.value} {wins} {b.value}", a.slope, b.slope))

    def _infinite(self, scope: Scope, depth: int) -> Real:
        a, test, infinity = self.real(scope, depth), self.truth(scope, 0), self.draw.choice(["-inf", "-inf", "inf"])
        masked = Real(
            self.draw.choice(
                [f"where({test}, {a.value}, {infinity})", f"({a.value} + where({test}, 0.0, {infinity}))"]
            ),
            choice(test, a.slope, ZERO),
        )
        return self.one_of(
            lambda: masked,
            lambda: _applied(self.draw.choice(["exp", "exp", "tanh", "finite_or_zero"]), masked),
            lambda: Real(f"maximum({masked.value}, c)", choice(f"{masked.value} >= c", masked.slope, ZERO)),
        )

    def _discrete(self, scope: Scope, depth: int) -> Real:
        a, whole = self.real(scope, depth), self.integer(scope, depth + 1)
        return self.one_of(
            lambda: Real(f"({a.value} * {whole})", times(a.slope, whole)),
            lambda: Real(f"({a.value} - cast({a.value}, 'int32'))", a.slope),
            lambda: Real(f"({a.value} * cast({self._recursion(scope, 0).value}, 'int32'))", a.slope),
            lambda: Real(f"cast({a.value}, 'float16')", a.slope),
        )

    def _reduction(self, scope: Scope, depth: int) -> Real:
        domain, k, inner = self.domain(scope)
        a, other = self.real(inner, depth), self.name("k")
        word = self.draw.choice(["sum_over", "sum_over", "max_over", "product_over"])
        value, share = f"{word}({domain}, lambda {k}: {a.value})", a.slope
        if word == "max_over":
            ties = f"count({domain}, lambda {k}: {a.value} == {value})"
            share = choice(f"{a.value} == {value}", times(a.slope, f"(1 / {ties})"), ZERO)
            value = value if self.draw.random() < 0.3 else f"where({domain} >= 1, {value}, 0.0)"
        elif word == "product_over":
            factor = _renamed(a.value, k, other)
            share = times(a.slope, f"product_over({domain}, lambda {other}: where({other} == {k}, 1.0, {factor}))")
        return Real(value, ZERO if share == ZERO else f"sum_over({domain}, lambda {k}: {share})")

    def _recursion(self, scope: Scope, depth: int) -> Real:
        (steps, k, inner), state = self.counted(scope), self.name("s")
        steps, before = f"maximum({steps}, 0)", Real(state, f"d{state}")
        start, term = self.operand(scope, 0), self.real(inner, depth)
        start, step = self.one_of(
            lambda: (start, Real(f"({state} + {term.value})", plus(before.slope, term.slope))),
            lambda: (start, self.real(replace(inner, reals=(*inner.reals, before, before)), depth + 1)),
            lambda: (
                self.draw.choice([start, Real("-inf")]),
                Real(f"maximum({state}, {term.value})", choice(f"{state} >= {term.value}", before.slope, term.slope)),
            ),
        )
        both = _renamed(_renamed(f"[{step.value}, {step.slope}]", state, f"{state}[0]"), before.slope, f"{state}[1]")
        slope = f"recurse({steps}, [{start.value}, {start.slope}], lambda {k}, {state}: {both})[1]"
        is_flat = start.slope == ZERO and "j ==" not in step.slope and "ds" not in step.slope.replace(before.slope, "")
        return Real(f"recurse({steps}, {start.value}, lambda {k}, {state}: {step.value})", ZERO if is_flat else slope)

    def _stored(self, scope: Scope, depth: int) -> Real:
        """An element of a tensor that is computed on the way."""
        index, i = self.index(scope), self.name("i")
        if index is None:
            return self._reduction(scope, depth)
        a, name = self.real(self.at_index(self.top, i), depth), self.draw.choice([*_CALLED, "sqrt", None])
        whole, a = f"tensor(x.shape, lambda {i}: {a.value})", _applied(name, a) if name else a
        slope = ZERO if a.slope == ZERO else f"tensor(x.shape, lambda {i}: {a.slope})[{index}]"
        return Real(f"ops.{name}({whole})[{index}]" if name else f"{whole}[{index}]", slope)


def _applied(name: str, a: Real) -> Real:
    return Real(f"{name}({a.value})", times(a.slope, _SLOPES[name].format(a=a.value)))


def _renamed(text: str, old: str, new: str) -> str:
    return re.sub(rf"\b{old}\b", new, text)
