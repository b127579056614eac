"""From each kind of term to the NumPy expression that computes it on the grid."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from opsem.reference.codegen import choices, folds, reads, recursion
from opsem.reference.dtypes import is_values
from opsem.reference.factoring import FINITE
from opsem.reference.patterns import Axis, axes_in
from opsem.spec.errors import SpecError
from opsem.spec.simplify import call, op, over
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import FOLDS, Kind, Term, const

if TYPE_CHECKING:
    from opsem.reference.codegen.planner import Planner


def expression(planner: Planner, term: Term) -> str:
    if term.kind not in _RULES:
        what = "a ∀ over a whole type" if term.kind is Kind.EVERY else f"a {term.sort} of this kind"
        raise SpecError(f"{what} cannot be run on values")
    return _RULES[term.kind](planner, term)


def rounded(planner: Planner, term: Term, dtype: str) -> str:
    """The same in a dtype, without a float64 array on the way where that gives the same bits."""
    if term.kind is Kind.WHERE:
        return choices.choice(planner, term, lambda branch: planner.rounded(branch, dtype))
    if term.kind is Kind.CAST and term.sort is REAL and (not term.payload or dtype == planner.dtype(term.payload)):
        return planner.rounded(term.args[0], dtype)
    if term.sort is REAL and not planner.on_integers:
        if term.kind in _BASIC:
            return _rounded_operation(planner, term, dtype)
        if dtype == "D" and term.kind is Kind.MATH and term.payload in _ORDERLY:
            return _FUNCTIONS[term.payload].format(*[planner.rounded(arg, dtype) for arg in term.args])
        if dtype == "D" and term.kind is Kind.MATH and term.payload == "sqrt":
            return f"root({planner.value(term.args[0])}, D)"
        if term.kind is Kind.SUM and (single := folds.rounded_if_single(planner, term, dtype)):
            return single
    return f"narrow({planner.value(term) if term.kind is Kind.CAST else planner.unadapted(term)}, {dtype})"


def _rounded_operation(planner: Planner, term: Term, dtype: str) -> str:
    ufunc, *operands = _operation(term)
    if any(_is_wide(each) and not is_short(each) for each in operands):
        names = [_operand(planner, each) for each in operands]
    else:
        names = [planner.rounded(x, "D") if dtype == "D" and is_short(x) else planner.value(x) for x in operands]
    return f"once({ufunc}, {', '.join(names)}, {dtype})"


def _variable(planner: Planner, term: Term) -> str:
    if type(term.payload) is Axis:
        extent = planner.extent(term)
        planner.write(f"room(({extent},), F)")
        return f"along(np.arange({extent}), {planner.position(term)}, N)"
    return f"narrow({planner.names[term]}, {planner.work})" if term.sort is REAL else planner.names[term]


def _constant(planner: Planner, term: Term) -> str:
    if term.sort is not REAL:
        return repr(term.payload)
    if planner.work == "D":
        return f"narrow({planner.unadapted(term)}, D)"
    return planner.constant(np.float64(term.payload))


def _exactly(planner: Planner, template: str, operands: Sequence[Term], *largest: Term) -> str:
    """Integer arithmetic on the grid: in int64 if the `largest` terms are sure to fit, and otherwise in Python's."""
    names = planner.values(operands)
    bound = " + ".join(map(planner.magnitude, largest))
    return f"{template.format(*names)} if {bound} < LIMIT else {template.format(*map('unbounded({})'.format, names))}"


_BASIC = {Kind.ADD: "np.add", Kind.MUL: "np.multiply", Kind.DIV: "np.divide"}


_ORDERLY = ("maximum", "minimum", "abs")
"""Functions that give the same whether their operands are rounded or their result is."""


def is_short(term: Term) -> bool:
    """Whether it is a constant that every float dtype holds, or a choice among such."""
    if term.kind is Kind.WHERE:
        return all(map(is_short, term.args[1:]))
    return term.kind is Kind.CONST and abs(term.payload) <= 16 and term.payload * 16 % 1 == 0


def _operation(term: Term) -> tuple[str, Term, Term]:
    a, b = term.args
    return ("np.subtract", a, b.args[0]) if term.kind is Kind.ADD and b.kind is Kind.NEG else (_BASIC[term.kind], a, b)


def _is_wide(term: Term) -> bool:
    """Whether a real's value is sure to be held in float64."""
    return term.kind in (*_BASIC, Kind.CONST, Kind.VAR) or term.payload in (*_REAL_FUNCTIONS, "erf")


def _operand(planner: Planner, term: Term) -> str:
    value = planner.value(term)
    return value if planner.on_integers or _is_wide(term) else planner.let(f"wide({value})")


def _arithmetic(planner: Planner, term: Term) -> str:
    if term.sort is REAL:
        ufunc, a, b = _operation(term)
        for operand in a, b:  # here and not in `_operand`, since a long formula has no frame to spare
            planner.value(operand)
        return f"{ufunc}({_operand(planner, a)}, {_operand(planner, b)}, dtype={planner.work})"
    # Scalars first, so that each array is touched once.
    operands = sorted(term.args, key=lambda arg: len(axes_in(arg)))
    template = (" + " if term.kind is Kind.ADD else " * ").join(["{}"] * len(operands))
    return _exactly(planner, template, operands, term) if axes_in(term) else template.format(*planner.values(operands))


def _division(planner: Planner, term: Term) -> str:
    if axes_in(term):
        template = "quotient({}, {})" if term.kind is Kind.FLOORDIV else "remainder({}, {})"
        is_bounded = term.kind is Kind.MOD and not axes_in(term.args[1])
        return _exactly(planner, template, term.args, *(term.args[1:] if is_bounded else term.args))
    a, b = planner.values(term.args)
    return f"{a} // {b} if {b} else 0" if term.kind is Kind.FLOORDIV else f"{a} % {b} if {b} else {a}"


_REAL_FUNCTIONS = ("exp", "log", "sqrt", "sin", "cos", "tanh")
_FUNCTIONS = {
    **{name: f"np.{name}({{}}, dtype=F)" for name in _REAL_FUNCTIONS},
    **{name: f"np.{name}({{}}, {{}})" for name in ("maximum", "minimum")},
    "abs": "np.abs({})",
    "erf": "erf({})",
    "finite_or_zero": "finite_or_zero({})",
    FINITE: "finite({})",
    "pi": f"np.float64({math.pi})",
}


def _log_of_sum(planner: Planner, total: Term) -> str:
    """float64 has no wider type to keep the small terms beside a 1, so there log Σ is log1p(Σ others + ones - 1)."""
    (domain, function), one, zero = total.args, const(1.0), const(0.0)

    def part(entry: Callable[[Term], tuple[Term, Term]]) -> str:
        return planner.value(
            over(Kind.SUM, domain, lambda k: op(Kind.WHERE, op(Kind.EQ, t := call(function, k), one), *entry(t)))
        )

    result = planner.variable(_FUNCTIONS["log"].format(planner.value(total)))
    with planner.block(f"if D == F and (abs({result}) < 1e-6).any()", object()):
        excess = f"{part(lambda t: (zero, t))} + ({part(lambda _: (one, zero))} - 1)"
        planner.write(f"{result} = np.where(abs({result}) < 1e-6, np.log1p({excess}), {result})")
    return result


def _math(planner: Planner, term: Term) -> str:
    if term.payload == "log" and term.args[0].kind is Kind.SUM and not planner.on_integers:
        return _log_of_sum(planner, term.args[0])
    if term.payload in ("sin", "cos"):
        angle = _operand(planner, term.args[0])
        is_quick = planner.let(f"by_tangent(D, [{', '.join(planner.arrays(is_values))}])")
        return f"{term.payload}_by_tangent({angle}) if {is_quick} else {_FUNCTIONS[term.payload].format(angle)}"
    if term.payload in _REAL_FUNCTIONS:
        return _FUNCTIONS[term.payload].format(_operand(planner, term.args[0]))
    if term.payload != "rounded":
        return _FUNCTIONS[term.payload].format(*planner.values(term.args))
    return planner.rounded(term.args[0], planner.work if planner.on_integers else "D")


def _cast(planner: Planner, term: Term) -> str:
    (value,) = term.args
    if term.payload is None:
        return f"narrow({planner.value(value)}, {planner.work})"
    cast = planner.rounded(value, planner.dtype(term.payload))
    return f"narrow({cast}, F)" if term.sort is REAL else f"integers({cast})" if axes_in(term) else f"{cast}.item()"


def _supplied(planner: Planner, term: Term) -> str:
    """A function of arrays that the program is given."""
    function, *operands = term.args
    return f"{planner.names[function]}({', '.join(planner.values(operands))})"


def _not(planner: Planner, term: Term) -> str:
    (truth,) = term.args
    return _compare(planner, truth, "!=") if truth.kind is Kind.EQ else f"{planner.value(truth)} ^ True"


def _compare(planner: Planner, term: Term, symbol: str | None = None) -> str:
    symbol = symbol or {Kind.EQ: "==", Kind.LT: "<", Kind.LE: "<="}[term.kind]
    a, b = (planner.compared(term.args[0], term.args[1], side) for side in term.args)
    return f"bool({a} {symbol} {b})" if term.args[0].sort is REAL and not axes_in(term) else f"{a} {symbol} {b}"


def _connective(planner: Planner, term: Term) -> str:
    """Once a Python truth has decided it, the rest is skipped."""
    is_and = term.kind is Kind.AND
    result = planner.variable(planner.value(term.args[0]))
    passed: list[object] = []
    for part in term.args[1:]:
        passed.append(object())
        with planner.block(f"if {result} is not {not is_and}", *passed):
            value = planner.value(part)
            planner.write(f"{result} = {value} if {result} is {is_and} else {result} {'&' if is_and else '|'} {value}")
    return result


def _where(planner: Planner, term: Term) -> str:
    if term.sort is REAL and not planner.on_integers and any(arg.kind is Kind.READ for arg in term.args[1:]):
        return choices.choice(planner, term, planner.unwidening)
    if term.sort is REAL or not axes_in(term.args[0]):
        return choices.choice(planner, term, planner.value)
    template = f"select({planner.value(term.args[0])}, {{}}, {{}})"
    if term.sort is INT:
        return _exactly(planner, template, term.args[1:], term)
    return template.format(*planner.values(term.args[1:]))


_RULES: dict[Kind, Callable[[Planner, Term], str]] = {
    Kind.VAR: _variable,
    Kind.CONST: _constant,
    **dict.fromkeys(_BASIC, _arithmetic),
    Kind.NEG: lambda planner, term: f"np.negative({planner.value(term.args[0])})",
    **dict.fromkeys((Kind.FLOORDIV, Kind.MOD), _division),
    Kind.MATH: _math,
    Kind.CAST: _cast,
    Kind.APPLY: _supplied,
    **dict.fromkeys((Kind.EQ, Kind.LT, Kind.LE), _compare),
    Kind.NOT: _not,
    **dict.fromkeys((Kind.AND, Kind.OR), _connective),
    Kind.WHERE: _where,
    Kind.LEN: reads.length_of,
    Kind.AT: reads.item,
    Kind.TENSOR: lambda planner, term: planner.tensor(term),
    Kind.SHAPE: lambda planner, term: f"{planner.value(term.args[0])}.shape",
    Kind.READ: reads.entry,
    Kind.RECURSE: lambda planner, term: planner.value(planner.spelt_out(term)),
    **dict.fromkeys(FOLDS, folds.fold),
    Kind.ALL: lambda planner, term: recursion.at_every_step(planner, term) or folds.fold(planner, term),
}
