"""Real functions: which increase, and what SymPy is asked, namely their slopes and the identities between them."""

import operator
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

from opsem.proofs.core.facts import SEAL, Fact, RuleError, conjunction, equal, insist
from opsem.proofs.core.numbers import real
from opsem.proofs.core.sums import as_real
from opsem.spec.simplify import build, implies, op
from opsem.spec.sorts import REAL
from opsem.spec.terms import Kind, Term, const
from opsem.spec.work import at_most, each_call_counted

SMOOTH = ("exp", "log", "sqrt", "sin", "cos", "tanh", "erf", "pi")
INCREASING = ("exp", "log", "sqrt", "tanh", "erf")
_ABOVE_ZERO = {"log": Kind.LT, "sqrt": Kind.LE}
_SYMPY_WORK = 3_000_000
"""For one identity. SymPy has no limit of its own, and a power with a large exponent can take it minutes."""
_LARGEST_POWER = 1_000
"""SymPy turns c·log(a) into log(a**c), in one step that no budget can stop."""


def _domain(term: Term) -> list[Term]:
    return [op(_ABOVE_ZERO[term.payload], const(0.0), *term.args)] if term.payload in _ABOVE_ZERO else []


class Translation:
    """Reals as SymPy expressions. SymPy turns x / x into 1 at once, so `needs` keeps where they are defined."""

    def __init__(self) -> None:
        import sympy

        self.sympy = sympy
        self.symbols: dict[Term, Any] = {}
        self.needs: list[Term] = []

    def __call__(self, term: Term) -> Any:
        if term.kind is Kind.CONST:
            return self.sympy.Rational(real(term.payload))
        if term.kind in _ARITHMETIC:
            if term.kind is Kind.DIV:
                self.needs.append(op(Kind.NOT, op(Kind.EQ, term.args[1], const(0.0))))
            value = _ARITHMETIC[term.kind](*map(self, term.args))
            if not self._has_huge_power(value):
                return value
        if term.kind is Kind.MATH and term.payload in SMOOTH:
            self.needs += _domain(term)
            function = getattr(self.sympy, term.payload)
            return function(*map(self, term.args)) if term.args else function
        return self.symbols.setdefault(term, self.sympy.Symbol(f"v{len(self.symbols)}", real=True))

    def _has_huge_power(self, value: Any) -> bool:
        parts = [part.as_coeff_Mul() for part in self.sympy.Add.make_args(value)]
        return any(c.is_Rational and abs(c.p) > _LARGEST_POWER and rest.has(self.sympy.log) for c, rest in parts)


_ARITHMETIC: dict[Kind, Callable[..., Any]] = {
    Kind.ADD: lambda *parts: reduce(operator.add, parts),
    Kind.MUL: lambda *parts: reduce(operator.mul, parts),
    Kind.NEG: operator.neg,
    Kind.DIV: operator.truediv,
}


def identity(a: Term, b: Term) -> Fact | None:
    """a == b wherever both are defined, if SymPy reduces their difference to exactly 0."""
    insist(a.sort is REAL and b.sort is REAL, "SymPy is only asked about reals")
    translate = Translation()
    sympy = translate.sympy
    with at_most(_SYMPY_WORK), each_call_counted():
        gap = translate(a) - translate(b)
        if sympy.count_ops(gap) <= 200 and sympy.simplify(gap.rewrite(sympy.tanh, sympy.exp)) is sympy.S.Zero:
            return Fact(SEAL, equal(a, b), tuple(dict.fromkeys(translate.needs)))
    return None


def same_order(a: Term, b: Term) -> Fact:
    """Two values of one increasing function compare as its arguments do, where both are defined."""
    insist(a.kind is b.kind is Kind.MATH and a.payload == b.payload and a.payload in INCREASING, "not increasing")
    (x,), (y,) = a.args, b.args
    kept = [equal(op(Kind.LE, x, y), op(Kind.LE, a, b)), equal(op(Kind.LE, y, x), op(Kind.LE, b, a))]
    return Fact(SEAL, implies(conjunction([*_domain(a), *_domain(b)]), conjunction(kept)))


@cache
def _slope(name: str) -> Any:
    import sympy

    x = sympy.Symbol("x", positive=name in ("log", "sqrt"))
    return sympy.diff(getattr(sympy, name)(x), x)


def slope(name: str, x: Term) -> Term:
    """The derivative of a smooth function, at x."""
    return _from_sympy(_slope(name), x)


def _from_sympy(expression: Any, x: Term) -> Term:
    if expression.is_Symbol:
        return x
    if expression.is_Rational:
        return op(Kind.DIV, as_real(const(int(expression.p))), as_real(const(int(expression.q))))
    if expression.is_Pow and expression.exp.is_Rational and expression.exp.q <= 2:
        base = _from_sympy(expression.base, x)
        base = build(Kind.MATH, REAL, (base,), "sqrt") if expression.exp.q == 2 else base
        step = Kind.MUL if expression.exp.p > 0 else Kind.DIV
        return reduce(lambda value, _: op(step, value, base), range(abs(expression.exp.p)), const(1.0))
    args = tuple(_from_sympy(arg, x) for arg in expression.args)
    if expression.is_Add or expression.is_Mul:
        return reduce(lambda a, b: op(Kind.ADD if expression.is_Add else Kind.MUL, a, b), args)
    name = type(expression).__name__.lower()
    if name not in SMOOTH:
        raise RuleError(f"SymPy gave a slope that has no term: {expression}")
    return build(Kind.MATH, REAL, args, name)
