"""Rules for functions of single elements, and for tensors that are made from nothing."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from opsem.frontends.torch.rules.values import (
    RULES,
    Number,
    Result,
    Value,
    converted,
    pointwise,
    rule,
    tidy,
    where,
)
from opsem.spec import Expr, cast, cos, erf, exp, log, maximum, minimum, sin, sqrt, tanh
from opsem.spec.operators import catalogue
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import Kind

_WHOLE_FROM = 2.0**52


def _truncated(a: Expr) -> Number:
    return a if a.term.sort is INT else where(abs(a) < _WHOLE_FROM, converted(cast(a, "int64"), REAL), a)


def floor(a: Expr) -> Number:
    return a if a.term.sort is INT else where(a < _truncated(a), _truncated(a) - 1, _truncated(a))


def _rounded(a: Expr) -> Number:
    """Halves go to the even neighbour."""
    low = floor(a)
    goes_up = (a > low + 0.5) | ((a == low + 0.5) & (cast(low, "int64") % 2 == 1))
    return a if a.term.sort is INT else where(abs(a) < _WHOLE_FROM, where(goes_up, low + 1, low), a)


def _sign(a: Expr) -> Number:
    return where(a > 0, 1, where(a < 0, -1, 0))


def _is_infinite(a: Expr) -> Number:
    return math.isinf(a.term.payload) if a.term.kind is Kind.CONST else abs(a) == math.inf


def _quotient(a: Expr, b: Expr, rounding_mode: str | None = None) -> Number:
    if rounding_mode is None:
        return a / b
    if a.term.sort is INT:
        return a // b if rounding_mode == "floor" else _sign(a) * _sign(b) * (abs(a) // abs(b))
    if rounding_mode == "trunc":
        return _truncated(a / b)
    by_infinity = where(_sign(a) * _sign(b) < 0, -1, a / b)
    return where(_is_infinite(a) & (b != 0), math.nan, where(_is_infinite(b), by_infinity, floor(a / b)))


def _remainder(a: Expr, b: Expr, rounding_mode: str) -> Number:
    if a.term.sort is INT:
        return a % b if rounding_mode == "floor" else a - b * _quotient(a, b, "trunc")
    whole = floor(a / b) if rounding_mode == "floor" else _truncated(a / b)
    by_infinity = where(_sign(a) * _sign(b) < 0, b, a) if rounding_mode == "floor" else a
    return where(_is_infinite(b), where(_is_infinite(a), math.nan, by_infinity), a - b * whole)


def power(a: Expr, b: Expr) -> Number:
    if b.term.kind is Kind.CONST and math.isfinite(b.term.payload):
        return _to_constant(a, b.term.payload)
    if a.term.sort is INT:
        return a**b
    if a.term.kind is Kind.CONST and a.term.payload > 0:
        return where(b == 0, 1, exp(b * math.log(a.term.payload))) if a.term.payload != 1 else 1.0
    size = where((b == 0) | (a == 1) | ((a == -1) & (b == b)), 1, exp(b * log(abs(a))))
    fractional = where(a == -math.inf, size, math.nan)
    return where(a < 0, where(b != _truncated(b), fractional, where(b / 2 == _truncated(b / 2), size, -size)), size)


def _to_constant(a: Expr, exponent: float) -> Number:
    if exponent < 0 and 2 * exponent % 1 == 0:
        return 1 / _to_constant(a, -exponent)
    if exponent % 1 == 0:
        return a ** int(exponent) if exponent else 1
    return sqrt(a) if exponent == 0.5 else where(a == 0, 0 if exponent > 0 else math.inf, exp(exponent * log(a)))


def _scaled(b: Expr, alpha: Number) -> Expr:
    return b if not isinstance(alpha, Expr) and alpha == 1 else alpha * b


def _bitwise(function: Callable[..., Number]) -> Callable[..., Value]:
    def in_the_results_sort(out: Result, *operands: Any) -> Value:
        return pointwise(lambda *entries: function(*[converted(element, out.sort) for element in entries]), *operands)

    return in_the_results_sort


def _numeric(function: Callable[..., Number]) -> Callable[..., Value]:
    """The operands are promoted to the result's sort, or for a comparison to the widest among them."""

    def promoted(out: Result, *operands: Any, **options: Any) -> Value:
        def element(*entries: Expr) -> Number:
            sort = REAL if REAL in (out.sort, *[each.term.sort for each in entries]) else INT
            return function(*[converted(each, sort) for each in entries], **options)

        return pointwise(element, *operands)

    return promoted


def _of_catalogue(name: str, out: Result, x: Value) -> Value:
    return x.to(out.sort).called(catalogue()[name])


_NUMERIC: dict[str, Callable[..., Number]] = {
    "add.Tensor": lambda a, b, alpha: a + _scaled(b, alpha),
    "sub.Tensor": lambda a, b, alpha: a - _scaled(b, alpha),
    "add.Scalar": lambda a, b, alpha: a + alpha * b,
    "sub.Scalar": lambda a, b, alpha: a - alpha * b,
    "div": _quotient,
    "floor_divide": partial(_quotient, rounding_mode="floor"),
    "remainder": partial(_remainder, rounding_mode="floor"),
    "fmod": partial(_remainder, rounding_mode="trunc"),
    "pow": power,
    **dict.fromkeys(("__rshift__", "bitwise_right_shift"), lambda a, b: a // 2 ** tidy(b)),
    **dict.fromkeys(("__lshift__", "bitwise_left_shift"), lambda a, b: a * 2 ** tidy(b)),
    "reciprocal": lambda a: 1 / a,
    "rsqrt": lambda a: 1 / sqrt(a),
    "expm1": lambda a: exp(a) - 1,
    "exp2": lambda a: exp(a * math.log(2)),
    "log1p": lambda a: log(1 + a),
    "log2": lambda a: log(a) / math.log(2),
    "log10": lambda a: log(a) / math.log(10),
    "tan": lambda a: sin(a) / cos(a),
    "sinh": lambda a: (exp(a) - exp(-a)) / 2,
    "cosh": lambda a: (exp(a) + exp(-a)) / 2,
    "asinh": lambda a: where(a < 0, -log(sqrt(a * a + 1) - a), log(sqrt(a * a + 1) + a)),
    "acosh": lambda a: log(a + sqrt(a + 1) * sqrt(a - 1)),
    "atanh": lambda a: log((1 + a) / (1 - a)) / 2,
    "erfc": lambda a: 1 - erf(a),
    "hypot": lambda a, b: sqrt(a * a + b * b),
    "fmax": lambda a, b: where(a != a, b, where(b != b, a, maximum(a, b))),
    "fmin": lambda a, b: where(a != a, b, where(b != b, a, minimum(a, b))),
    "ceil": lambda a: -floor(-a),
    "isnan": lambda a: a != a,
    "isinf": _is_infinite,
    **{"floor": floor, "trunc": _truncated, "round.default": _rounded, "sign": _sign, "abs": abs},
    **{"exp": exp, "log": log, "sqrt": sqrt, "sin": sin, "cos": cos, "tanh": tanh, "erf": erf},
    **{"maximum": maximum, "minimum": minimum},
    **{name: getattr(operator, name) for name in ("mul", "neg", "eq", "ne", "lt", "le", "gt", "ge")},
}
_LOGICAL: dict[str, Callable[..., Number]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}
RULES.update({name: _numeric(function) for name, function in _NUMERIC.items()})
RULES.update({f"{kind}_{name}": _bitwise(f) for name, f in _LOGICAL.items() for kind in ("logical", "bitwise")})
RULES.update({name: partial(_of_catalogue, name) for name in ("relu", "sigmoid", "silu")})


@rule("round.decimals")
def _round(out: Result, x: Value, decimals: int) -> Value:
    return x.map(lambda a: _rounded(a * 10.0**decimals) / 10.0**decimals)


@rule("gelu")
def _gelu(out: Result, x: Value, approximate: str) -> Value:
    if approximate == "none":
        return x.called(catalogue()["gelu"])
    return x.map(lambda a: 0.5 * a * (1 + tanh(math.sqrt(2 / math.pi) * (a + 0.044715 * a**3))))


@rule("clamp hardtanh")
def _clamp(out: Result, x: Value, low: Any, high: Any) -> Value:
    steps = [(limit, bound) for limit, bound in ((maximum, low), (minimum, high)) if bound is not None]
    return reduce(lambda value, step: _numeric(step[0])(out, value, step[1]), steps, x)


@rule("where.self")
def _where(out: Result, mask: Value, x: Value, y: Value) -> Value:
    return pointwise(lambda c, a, b: where(c, converted(a, out.sort), converted(b, out.sort)), mask, x, y)


@rule("_to_copy clone alias detach lift_fresh_copy")
def _unchanged(out: Result, x: Value) -> Value:
    return x


@rule("copy.default")
def _copy(out: Result, x: Value, source: Value) -> Value:
    return out.of(source.__getitem__)


@rule("full full_like fill.Scalar")
def _full(out: Result, like: Any, fill: Number) -> Value:
    return out.of(lambda _: fill)


@rule("scalar_tensor")
def _scalar(out: Result, number: Number) -> Value:
    return out.of(lambda _: number)


@rule("empty empty_like new_empty empty_strided empty_permuted")
def _empty(out: Result, *_: Any) -> Value:
    return out.of(lambda _: 0)


@rule("arange.start_step")
def _arange(out: Result, start: Number, end: Number, step: Number) -> Value:
    return out.of(lambda i: start + i[0] * step)
