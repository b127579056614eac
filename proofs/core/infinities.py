"""Terms with infinite constants, such as a mask of -inf, as terms about reals.

Each number becomes a real value and two conditions: that it is +∞, and that it is -∞. The translation is right
wherever the term is defined (`INDETERMINATE`) and keeps within the limits of the translation (`LIMITS`).
"""

import math
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import NamedTuple

from opsem.proofs.core.facts import RuleError, conjunction, normal
from opsem.spec.conditions import Own, Topic
from opsem.spec.expr import Expr
from opsem.spec.simplify import at, build, call, length, op, over, sequence, unfold
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import FALSE, TRUE, ZERO, Kind, Term, bind, const, variable, with_args

_NOTHING = const(0.0)
_SELECTING = ("maximum", "minimum", "rounded", "finite_or_zero")


@lru_cache(maxsize=1 << 16)
def has_infinity(term: Term) -> bool:
    """Or a NaN."""
    if term.kind is Kind.CONST:
        return term.sort is REAL and not math.isfinite(term.payload)
    is_in_body = term.kind is Kind.CALL and has_infinity(term.payload[0].meaning(term.payload[1]))
    return is_in_body or any(map(has_infinity, term.args))


def _either(*claims: Term) -> Term:
    return op(Kind.OR, FALSE, *claims)


def _both(*claims: Term) -> Term:
    return conjunction(claims)


def _not(claim: Term) -> Term:
    return op(Kind.NOT, claim)


def _choice(test: Term, then: Term, otherwise: Term) -> Term:
    return then if then is otherwise else _either(_both(test, then), _both(_not(test), otherwise))


class Extended(NamedTuple):
    value: Term
    """It is defined wherever the number is, and means nothing where that is infinite."""
    plus: Term = FALSE
    minus: Term = FALSE
    is_reduced: bool = False
    """Whether it comes from a maximum over a domain. Arithmetic on such a number is limited to where it is finite."""

    @property
    def infinite(self) -> Term:
        return _either(self.plus, self.minus)

    @property
    def positive(self) -> Term:
        return _either(self.plus, _both(_not(self.minus), op(Kind.LT, _NOTHING, self.value)))

    @property
    def negated(self) -> Extended:
        return Extended(op(Kind.NEG, self.value), self.minus, self.plus, self.is_reduced)

    def unless_infinite(self, value: Term) -> Term:
        return op(Kind.WHERE, self.infinite, _NOTHING, value)


def over_reals(term: Term) -> Term:
    """Any term, in the form that facts are about."""
    return finite(normal(term))


@lru_cache(maxsize=1 << 14)
def finite(term: Term) -> Term:
    """A simplified term with no infinite constant left. A number keeps its value where it is finite."""
    if not has_infinity(term):
        return term
    if term.sort is REAL:
        return extended(term).value
    if term.kind in (Kind.EQ, Kind.LT, Kind.LE) and term.args[0].sort is REAL:
        return _compared(term.kind, *map(extended, term.args))
    return _partwise(term)


def _partwise(term: Term) -> Term:
    if term.kind is Kind.CALL:
        return finite(unfold(term))
    if term.kind is Kind.RECURSE:
        count, start, step = term.args
        k, previous = variable("k", INT), variable("previous", start.sort)
        following = finite(call(step, k, _restored(k, start, previous)))
        return op(Kind.RECURSE, finite(count), finite(start), bind([k, previous], following, build))
    return with_args(term, tuple(map(finite, term.args)), build)


def _restored(k: Term, start: Term, state: Term) -> Term:
    """The state after k steps with the infinities of the start, which last for no step."""
    if start.sort.is_seq and start.sort.element is REAL and has_infinity(start):
        return sequence(length(state), lambda p: _restored(k, at(start, p), at(state, p)))
    if start.sort is not REAL:
        return state
    first, is_start = extended(start), op(Kind.LE, k, ZERO)
    state = op(Kind.WHERE, _both(is_start, first.minus), const(-math.inf), state)
    return op(Kind.WHERE, _both(is_start, first.plus), const(math.inf), state)


def _compared(kind: Kind, a: Extended, b: Extended) -> Term:
    by_values = _both(_not(a.infinite), _not(b.infinite), op(kind, a.value, b.value))
    if kind is Kind.EQ:
        return _either(_both(a.plus, b.plus), _both(a.minus, b.minus), by_values)
    if kind is Kind.LE:
        return _either(a.minus, b.plus, by_values)
    return _either(_both(a.minus, _not(b.minus)), _both(b.plus, _not(a.plus)), by_values)


@lru_cache(maxsize=1 << 14)
def extended(term: Term) -> Extended:
    kind, args = term.kind, term.args
    if not has_infinity(term):
        return Extended(term)
    if kind is Kind.CONST:
        return Extended(_NOTHING, const(term.payload > 0), const(term.payload < 0))
    if kind is Kind.CALL:
        return extended(unfold(term))
    if kind is Kind.AT and args[0].kind is Kind.CALL:
        return extended(at(unfold(args[0]), args[1]))
    if kind is Kind.RECURSE:
        return extended(_restored(args[0], args[1], _partwise(term)))
    if kind is Kind.AT and args[0].kind is Kind.RECURSE:
        return extended(_restored(args[0].args[0], at(args[0].args[1], args[1]), _partwise(term)))
    if kind is Kind.WHERE:
        test, a, b = finite(args[0]), extended(args[1]), extended(args[2])
        flags = _choice(test, a.plus, b.plus), _choice(test, a.minus, b.minus)
        return Extended(op(kind, test, a.value, b.value), *flags, a.is_reduced or b.is_reduced)
    if kind is Kind.NEG:
        return extended(args[0]).negated
    if kind is Kind.CAST and args[0].sort is REAL:
        return extended(args[0])
    if kind is Kind.MAX:
        return _maximum(*args)
    if kind is Kind.MATH and term.payload in _SELECTING:
        return _selected(term.payload, *map(extended, args))
    if _is_arithmetic(term):
        operands = [Extended(a.value) if a.is_reduced else a for a in map(extended, args)]
        return _function(term.payload, *operands) if kind is Kind.MATH else reduce(_BINARY[kind], operands)
    return Extended(_partwise(term))


def _is_arithmetic(term: Term) -> bool:
    return term.sort is REAL and (term.kind in _BINARY or (term.kind is Kind.MATH and term.payload not in _SELECTING))


def _signed(value: Term, infinite: Term, a: Extended, b: Extended) -> Extended:
    """A product or a quotient."""
    agree = _choice(a.positive, b.positive, _not(b.positive))
    return Extended(value, _both(infinite, agree), _both(infinite, _not(agree)))


_BINARY: dict[Kind, Callable[[Extended, Extended], Extended]] = {
    Kind.ADD: lambda a, b: Extended(op(Kind.ADD, a.value, b.value), _either(a.plus, b.plus), _either(a.minus, b.minus)),
    Kind.MUL: lambda a, b: _signed(op(Kind.MUL, a.value, b.value), _either(a.infinite, b.infinite), a, b),
    Kind.DIV: lambda a, b: _signed(b.unless_infinite(op(Kind.DIV, a.value, b.value)), a.infinite, a, b),
}


def _function(name: str, a: Extended) -> Extended:
    value = build(Kind.MATH, REAL, (a.value,), name)
    if name in ("tanh", "erf"):
        return Extended(op(Kind.WHERE, a.plus, const(1.0), op(Kind.WHERE, a.minus, const(-1.0), value)))
    return Extended(a.unless_infinite(value), a.infinite if name == "abs" else a.plus)


def _selected(name: str, a: Extended, *rest: Extended) -> Extended:
    if not rest:
        return a if name == "rounded" else Extended(a.unless_infinite(a.value))
    (b,) = rest
    if name == "minimum":
        return _selected("maximum", a.negated, b.negated).negated
    larger = build(Kind.MATH, REAL, (a.value, b.value), name)
    value = op(Kind.WHERE, a.minus, b.value, op(Kind.WHERE, b.minus, a.value, larger))
    return Extended(value, _either(a.plus, b.plus), _both(a.minus, b.minus), a.is_reduced or b.is_reduced)


def _maximum(domain: Term, function: Term) -> Extended:
    """The last term that is not -∞ stands in for those that are."""
    domain = finite(domain)

    def term(k: Term) -> Extended:
        return extended(call(function, k))

    plus = _not(over(Kind.ALL, domain, lambda k: _not(term(k).plus)))
    if term(variable("k", domain.sort)).minus is FALSE:
        return Extended(over(Kind.MAX, domain, lambda k: term(k).value), plus, FALSE, plus is not FALSE)
    if domain.sort is not INT:
        raise RuleError("a maximum with terms of -inf needs a known rank")
    stand_in = term(over(Kind.MAX, domain, lambda k: op(Kind.WHERE, term(k).minus, ZERO, k))).value
    value = over(Kind.MAX, domain, lambda k: op(Kind.WHERE, term(k).minus, stand_in, term(k).value))
    return Extended(value, plus, over(Kind.ALL, domain, lambda k: term(k).minus), True)


def _is_finite(value: Term) -> Term:
    """Of a number, or of each in a sequence."""
    if value.sort.is_seq:
        return over(Kind.ALL, length(value), lambda p: _is_finite(at(value, p)))
    return _not(extended(value).infinite) if value.sort is REAL else TRUE


def _indeterminate(term: Term, *_: Expr) -> Own:
    if not term.args or term.args[0].sort is not REAL or not has_infinity(term):
        return
    parts = [extended(arg) for arg in term.args]
    breach = FALSE
    if term.kind is Kind.ADD:
        breach = _both(_either(*[a.plus for a in parts]), _either(*[a.minus for a in parts]))
    elif term.kind is Kind.MUL:
        zeros = [_compared(Kind.EQ, a, Extended(_NOTHING)) for a in parts]
        breach = _both(_either(*[a.infinite for a in parts]), _either(*zeros))
    elif term.kind is Kind.DIV or term.sort is INT or term.payload in ("sin", "cos"):
        breach = _both(*[a.infinite for a in parts])
    if breach is not FALSE:
        yield Topic.REALS, lambda: f"no infinity makes {term} NaN", Expr(_not(breach))


def _limit(term: Term, *_: Expr) -> Own:
    args = term.args
    if not has_infinity(term):
        return
    if term.kind is Kind.RECURSE:
        claim = over(Kind.ALL, args[0], lambda k: _is_finite(call(args[2], k, op(Kind.RECURSE, k, *args[1:]))))
    elif term.kind in (Kind.SUM, Kind.PRODUCT):
        claim = over(Kind.ALL, args[0], lambda k: _is_finite(call(args[1], k)))
    elif term.kind is Kind.APPLY:
        claim = conjunction(map(_is_finite, args[1:]))
    else:
        claim = conjunction(_is_finite(arg) for arg in args if _is_arithmetic(term) and extended(arg).is_reduced)
    if claim is not TRUE:
        yield Topic.REALS, lambda: f"the maxima, terms and states that go into {term} are finite", Expr(claim)


INDETERMINATE = dict.fromkeys((*_BINARY, Kind.MATH, Kind.CAST), _indeterminate)
"""Rules for a `Collector`: no ∞ - ∞, 0·∞, ∞/∞, sine of ∞, or ∞ cut to an integer."""
LIMITS = dict.fromkeys((*_BINARY, Kind.MATH, Kind.RECURSE, Kind.SUM, Kind.PRODUCT, Kind.APPLY), _limit)
"""Likewise. A term that breaks these has a meaning, but no proof."""
