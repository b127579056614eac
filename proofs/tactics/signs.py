"""The sign of a real from its form, as of the divisor of a softmax or of what a norm takes the root of."""

from collections.abc import Iterator

from opsem.proofs.core.facts import for_all_elim, sum_sign
from opsem.proofs.core.kinks import is_never_negative
from opsem.proofs.tactics.comparing import compares_reals
from opsem.proofs.tactics.plans import Lemmas, Plan
from opsem.proofs.tactics.solving import first_point
from opsem.proofs.theorems.arithmetic import product_sign, square_sign
from opsem.spec.simplify import call, implies, inside, minus, op, over
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import FOLDS, ONE, Kind, Term, const, contains, subterms

_ZERO = const(0.0)


def _positive(term: Term) -> Term:
    return op(Kind.LT, _ZERO, term)


def _natural(term: Term) -> Term:
    return op(Kind.LE, _ZERO, term)


def _nonzero(term: Term) -> Term:
    return op(Kind.NOT, op(Kind.EQ, term, _ZERO))


def by_signs(goal: Term, lemmas: Lemmas) -> Iterator[Plan]:
    """Z3 needs no help where there is no reduction."""
    compared = goal.args[0] if goal.kind is Kind.NOT else goal
    if len(compared.args) != 2 or _ZERO not in compared.args or not contains(goal, *FOLDS):
        return
    term = compared.args[0] if compared.args[1] is _ZERO else compared.args[1]
    if goal is _nonzero(term):
        if term.kind in (Kind.MUL, Kind.DIV):
            yield [*map(_nonzero, term.args)], []
        else:
            yield [_positive(term)], []
    elif goal is _positive(term) or goal is _natural(term):
        yield from _signed(term, goal.kind is Kind.LT, lemmas)


def _signed(term: Term, is_strict: bool, lemmas: Lemmas) -> Iterator[Plan]:
    kind, args, sign = term.kind, term.args, _positive if is_strict else _natural
    if kind is Kind.MATH and term.payload in ("exp", "sqrt"):
        yield [sign(args[0])] if term.payload == "sqrt" else [], []
    elif kind is Kind.WHERE:
        yield [implies(args[0], sign(args[1])), op(Kind.OR, args[0], sign(args[2]))], []
    elif kind is Kind.MUL and args[0] is args[1] and not is_strict:
        yield [], list(filter(None, [lemmas.instance(square_sign, args[0])]))
    elif kind in (Kind.MUL, Kind.DIV) and len(args) == 2:
        goals = [sign(args[0]), _positive(args[1]) if kind is Kind.DIV else sign(args[1])]
        yield goals, list(filter(None, [lemmas.instance(product_sign, *args)]))
    elif kind is Kind.ADD:
        for strict in reversed(args) if is_strict else [None]:
            yield [_positive(arg) if arg is strict else _natural(arg) for arg in args], []
    elif kind is Kind.SUM and term.sort is REAL and _may_keep_its_sign(args[1].body):
        yield from _sum(term, is_strict)


def _may_keep_its_sign(term: Term) -> bool:
    """Once it is divided by a size, as a mean square is."""
    return _may_keep_its_sign(term.args[0]) if term.kind is Kind.DIV else is_never_negative(term)


def _sum(term: Term, is_strict: bool) -> Iterator[Plan]:
    """It is positive if its first or its last term is. That is no guide where values decide which terms count."""
    domain, function = term.args
    signs = over(Kind.ALL, domain, lambda k: _natural(call(function, k)))
    above = over(Kind.ALL, domain, lambda k: op(Kind.LE, call(function, k), term))
    if not is_strict:
        yield [signs], [sum_sign(term)]
    elif domain.sort is INT and above.kind is Kind.ALL and not any(map(compares_reals, subterms([function]))):
        for point in (first_point(domain), minus(domain, ONE)):
            goals = [inside(point, domain), _positive(call(function, point)), signs]
            yield goals, [sum_sign(term), for_all_elim(above, point)]
