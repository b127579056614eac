"""Z3, for the constraints that do not solve directly."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache, reduce
from typing import Any

import z3

from opsem.spec.sorts import BOOL, INT, REAL
from opsem.spec.terms import Kind, Term

_LIMIT = 2_000_000


def _floor_divide(a: Any, b: Any) -> Any:
    return z3.If(b == 0, 0, z3.If(b > 0, a / b, -a / -b))


_RULES: dict[Any, Callable[..., Any]] = {
    Kind.ADD: lambda *parts: reduce(operator.add, parts),
    Kind.MUL: lambda *parts: reduce(operator.mul, parts),
    Kind.NEG: operator.neg,
    Kind.DIV: operator.truediv,
    Kind.FLOORDIV: _floor_divide,
    Kind.MOD: lambda a, b: a - b * _floor_divide(a, b),
    Kind.EQ: operator.eq,
    Kind.LT: operator.lt,
    Kind.LE: operator.le,
    Kind.NOT: z3.Not,
    Kind.AND: z3.And,
    Kind.OR: z3.Or,
    Kind.WHERE: z3.If,
    (Kind.CAST, None): z3.ToReal,
    (Kind.CAST, "int64"): lambda a: a if a.is_int() else z3.If(a < 0, -z3.ToInt(-a), z3.ToInt(a)),
    (Kind.MATH, "abs"): z3.Abs,
    (Kind.MATH, "maximum"): lambda a, b: z3.If(a < b, b, a),
    (Kind.MATH, "minimum"): lambda a, b: z3.If(a < b, a, b),
}


def nearest(constraints: Sequence[Term], wishes: Mapping[Term, Any]) -> dict[Term, Any] | bool | None:
    """Values that grant as many wishes as they can, the first first. False if there are none, None if not known."""
    context = z3.Context()
    symbols: dict[Term, Any] = {}
    sorts = {BOOL: z3.BoolSort(context), INT: z3.IntSort(context), REAL: z3.RealSort(context)}

    @cache
    def translated(term: Term) -> Any:
        if term.kind is Kind.CONST:
            return sorts[term.sort].cast(max(-1e300, min(term.payload, 1e300)) if term.sort is REAL else term.payload)
        rule = _RULES.get(term.kind) or _RULES.get((term.kind, term.payload))
        if rule is None:
            return symbols.setdefault(term, z3.Const(f"v{len(symbols)}", sorts[term.sort]))
        return rule(*map(translated, term.args))

    solver = z3.Solver(ctx=context)
    solver.set(rlimit=_LIMIT)
    solver.add(*map(translated, constraints))
    answer = solver.check()
    if answer != z3.sat:
        return False if answer == z3.unsat else None
    model = solver.model()
    wishes = {unknown: wish for unknown, wish in wishes.items() if abs(wish) < 1e300}
    numbers = {unknown: wish for unknown, wish in wishes.items() if unknown.sort is not BOOL}
    small = [z3.Abs(translated(unknown)) <= max(64, 2 * abs(wish)) for unknown, wish in numbers.items()]
    granted: list[Any] = []
    for wanted in (z3.And(*small, context), *[translated(unknown) == wish for unknown, wish in wishes.items()]):
        if solver.check(*granted, wanted) == z3.sat:
            granted.append(wanted)
            model = solver.model()
    return {unknown: _number(model.eval(symbol, model_completion=True)) for unknown, symbol in symbols.items()}


def _number(value: Any) -> Any:
    if z3.is_bool(value):
        return z3.is_true(value)
    if z3.is_int_value(value):
        return value.as_long()
    return float((value.approx(20) if z3.is_algebraic_value(value) else value).as_fraction())
