"""The elementwise operations as terms: integers without bounds, and floats as the reals that they stand for."""

import math
import operator
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from opsem.frontends.triton.ir import Op, Type
from opsem.frontends.triton.running.arithmetic import constant
from opsem.frontends.triton.running.libdevice import base_name
from opsem.reference.program import Program
from opsem.spec import Expr, cos, erf, exp, log, maximum, minimum, pi, sin, sqrt, tanh, where
from opsem.spec.expr import lift
from opsem.spec.simplify import op as built
from opsem.spec.simplify import simplify
from opsem.spec.sorts import BOOL, INT, REAL, Sort
from opsem.spec.terms import Kind, Term, const, node, subterms

type Function = Callable[..., Any]
"""Of `Expr`s."""

_LN2 = log(2.0)
_FUNCTIONS: dict[str, Function] = {
    **{"exp": exp, "log": log, "sqrt": sqrt, "sin": sin, "cos": cos, "tanh": tanh, "erf": erf},
    **dict.fromkeys(["absf", "fabs"], abs),
    "exp2": lambda x: exp(x * _LN2),
    "log2": lambda x: log(x) / _LN2,
    "rsqrt": lambda x: 1 / sqrt(x),
    "expm1": lambda x: exp(x) - 1,
    "log1p": lambda x: log(1 + x),
    "fma": lambda a, b, c: a * b + c,
    "fdiv": operator.truediv,
}
_OF_REALS: dict[str, Function] = {
    "arith.addf": operator.add,
    "arith.subf": operator.sub,
    "arith.mulf": operator.mul,
    "arith.negf": operator.neg,
    **dict.fromkeys(["arith.divf", "tt.precise_divf", "tt.approx_divf"], operator.truediv),
    **dict.fromkeys(["arith.maxnumf", "arith.maximumf"], maximum),
    **dict.fromkeys(["arith.minnumf", "arith.minimumf"], minimum),
    **dict.fromkeys(["arith.extf", "arith.truncf", "tt.fp_to_fp"], lambda x: x),
    "tt.precise_sqrt": sqrt,
    "tt.clampf": lambda x, low, high: minimum(maximum(x, low), high),
    **{f"math.{name}": function for name, function in _FUNCTIONS.items()},
}
_OF_BOOLEANS: dict[str, Function] = {
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": lambda a, b: (a & ~b) | (~a & b),
    "arith.extui": lambda a: where(a, 1, 0),
    "arith.uitofp": lambda a: where(a, 1.0, 0.0),
}
RING: dict[str, Function] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
}
"""A wrap on the way to a result that fits does no harm in these."""
_OF_INTEGERS: dict[str, Function] = {
    **RING,
    "arith.maxsi": maximum,
    "arith.minsi": minimum,
    "math.absi": abs,
    "arith.extsi": lambda a: a,
    "arith.trunci": lambda a: a,
    "arith.sitofp": lambda a: Expr(lift(a, REAL)),
}
_BY_POWERS_OF_TWO: dict[str, Callable[[int], Function | None]] = {
    "arith.shli": lambda k: (lambda a, _: a * 2**k) if 0 <= k < 32 else None,
    "arith.shrsi": lambda k: (lambda a, _: a // 2**k) if 0 <= k < 32 else None,
    "arith.andi": lambda mask: (lambda a, _: a % (mask + 1)) if mask >= 0 and not mask & (mask + 1) else None,
}
_INTEGER_ORDERS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_REAL_ORDERS = (operator.eq, operator.gt, operator.ge, operator.lt, operator.le, operator.ne)
"""No real is a NaN, so the predicates from 8 to 13 are those from 1 to 6 again."""
_WIDE = ("i32", "i64")
"""Narrower integers wrap in ordinary use."""


def sort_of(kind: Type) -> Sort:
    return REAL if kind.is_float else BOOL if kind.element == "i1" and not kind.is_pointer else INT


def function_of(op: Op, operands: list[Term]) -> Function | None:
    """None if it is not modelled."""
    name, types = op.name, [value.type for value in (*op.operands, *op.results)]
    if any(kind.is_pointer or kind.element.startswith("f8") for kind in types):  # float8 saturates
        return None
    if name == "tt.extern_elementwise":
        return _FUNCTIONS.get(base_name(op.text("symbol"), _FUNCTIONS))
    if name == "arith.cmpf":
        predicate = op.number("predicate") % 7
        return _REAL_ORDERS[predicate - 1] if predicate and op.number("predicate") < 14 else None
    if name in _OF_REALS:
        return _OF_REALS[name]
    if types[0].element == "i1":
        if name == "arith.cmpi" and op.number("predicate") < 2:
            return _INTEGER_ORDERS[op.number("predicate")]
        return _OF_BOOLEANS.get(name)
    if name == "arith.cmpi":
        is_signed = op.number("predicate") < len(_INTEGER_ORDERS)
        return _INTEGER_ORDERS[op.number("predicate")] if is_signed else None
    if op.type.element not in _WIDE and not op.type.is_float:
        return None
    if name in _BY_POWERS_OF_TWO and operands[1].kind is Kind.CONST:
        return _BY_POWERS_OF_TWO[name](operands[1].payload)
    return _OF_INTEGERS.get(name)


def evaluated(function: Function, operands: list[Term]) -> Term:
    return simplify(lift(function(*map(Expr, operands))))


_NAMED = {
    "log₂e": (1 / math.log(2), 1 / _LN2),
    "log 2": (math.log(2), _LN2),
    "1/√2": (math.sqrt(0.5), 1 / sqrt(2.0)),
    "√2": (math.sqrt(2), sqrt(2.0)),
    "√(2/π)": (math.sqrt(2 / math.pi), sqrt(2 / pi)),
    "1/√(2π)": (1 / math.sqrt(2 * math.pi), 1 / sqrt(2 * pi)),
    "π": (math.pi, pi),
}


@cache
def _value_of(number: Term) -> float | None:
    """Of a term with no variables, if it is a finite real."""
    with suppress(ArithmeticError):
        value = float(Program((), (number,))()[0])
        return value if math.isfinite(value) else None
    return None


class Constants:
    """A float32 is read as the real that it was rounded from: one of the reference's, or a well-known one."""

    def __init__(self, references: Iterable[Term]) -> None:
        parts = [part for part in subterms(references) if part.sort is REAL and not part.free]
        numbers = {part: value for part in parts if (value := _value_of(part))}
        own = [(const(abs(value)) if part.kind is Kind.CONST else part, value) for part, value in numbers.items()]
        own = [(term, abs(value)) for term, value in own if value > 0 or term.kind is Kind.CONST]
        own.sort(key=lambda pair: pair[0].kind is not Kind.CONST)
        self._known = [(str(term), value, term) for term, value in own]
        self._known += [(name, value, simplify(term.term)) for name, (value, term) in _NAMED.items()]
        inverses = [(built(Kind.DIV, const(1.0), term), 1 / value) for term, value in own]
        self._known += [(str(term), value, term) for term, value in inverses]
        self._known += [
            (f"{term}·log₂e", value / math.log(2), built(Kind.DIV, term, simplify(_LN2.term)))
            for term, value in own + inverses
        ]
        self.readings: dict[str, None] = {}
        """Those that the report has to mention."""

    def of(self, op: Op) -> Term | None:
        values = constant(op).ravel()
        if len(values) > 1:
            return None
        return self.real(float(values[0]), values.dtype) if op.type.is_float else const(values[0].item())

    def real(self, value: float, dtype: Any = np.float32) -> Term:
        if not math.isfinite(value) or not value:
            return const(value + 0.0)
        rounded = np.float32(abs(value)) if np.dtype(dtype).itemsize <= 4 else abs(value)
        shortest = float(str(rounded))
        for name, exact, term in self._known:
            if type(rounded)(exact) == rounded and not (
                shortest == rounded and exact != shortest and len(str(rounded)) < 8
            ):
                if exact != shortest:
                    self.readings[f"{shortest!r} is read as {name}"] = None
                return term if value > 0 else const(-exact) if term.kind is Kind.CONST else node(Kind.NEG, term)
        return const(math.copysign(shortest, value))
