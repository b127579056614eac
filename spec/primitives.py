"""The words that definitions are written in, beyond Python's operators."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from opsem.spec.errors import DefinitionError
from opsem.spec.expr import Expr, arithmetic, binder, describe, each, first_order, function, lift, unify
from opsem.spec.parameters import type_of
from opsem.spec.sorts import BOOL, INDEX, INT, REAL
from opsem.spec.terms import Kind, make, node
from opsem.spec.traces import Requirement, record, top_recorder

type Body = Callable[[Expr], Any]

FLOAT_DTYPES = ("float64", "float32", "float16", "bfloat16")
FLOAT8_DTYPES = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, "float8_e4m3fnuz": 240.0, "float8_e5m2fnuz": 57344.0}
"""With the greatest value of each. Values are kept in these, and never computed in them."""
INTEGER_DTYPES = ("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8")

IDENTITIES = ("rounded", "finite_or_zero")
"""The functions that change no real number."""
KINKED = ("abs", "maximum", "minimum")
"""The functions that have a corner."""


def integer_range(dtype: str) -> tuple[int, int]:
    """The least and the greatest value of an integer dtype."""
    span = 1 << int(dtype.lstrip("uint"))
    return (0, span - 1) if dtype.startswith("u") else (-span // 2, span // 2 - 1)


def require(condition: Any, label: str | None = None) -> None:
    """State what an operator needs of its arguments, or a hypothesis of a theorem."""
    term = lift(condition, BOOL)
    record(Requirement(term, label or repr(term)), top_recorder("require"))


def tensor(shape: Any, element: Body) -> Expr:
    """The tensor of this shape that holds `element(i)` at each index `i`."""
    return binder(Kind.TENSOR, Expr(lift(shape, INDEX)), element)


def sequence(length: Any, element: Body) -> Expr:
    """The sequence that holds `element(k)` at each position `k`: a shape, an index, or a list of tensors."""
    return binder(Kind.SEQ, Expr(lift(length, INT)), element)


def sum_over(domain: Any, term: Body) -> Expr:
    """Σ over the positions below a count, or over the indices of a shape."""
    return binder(Kind.SUM, domain, term)


def product_over(domain: Any, factor: Body) -> Expr:
    return binder(Kind.PRODUCT, domain, factor)


def max_over(domain: Any, value: Body) -> Expr:
    """The maximum over a domain that must not be empty."""
    return binder(Kind.MAX, domain, value)


def count(domain: Any, holds: Body) -> Expr:
    """At how many points of the domain something holds."""
    return sum_over(domain, lambda k: where(holds(k), 1, 0))


def for_all(domain: Any, holds: Body) -> Expr:
    """∀ over a count, a shape, or a whole type such as `Int` or `Row`."""
    whole = type_of(domain)
    if whole is None:
        return binder(Kind.ALL, domain, holds)
    if not (whole.sort.is_scalar or (whole.sort.is_seq and whole.sort.element.is_scalar)):
        raise DefinitionError(f"for_all cannot range over every {whole.name}: make it a parameter")

    def guarded(value: Expr) -> Expr:
        claim = Expr(lift(holds(value), BOOL))
        return reduce(lambda rest, fact: implies(fact, rest), reversed(whole.facts(value)), claim)

    return Expr(node(Kind.EVERY, function([whole.sort], guarded)))


def exists(domain: Any, holds: Body) -> Expr:
    return ~for_all(domain, lambda k: ~Expr(lift(holds(k), BOOL)))


def implies(premise: Any, conclusion: Any) -> Expr:
    return ~Expr(lift(premise, BOOL)) | Expr(lift(conclusion, BOOL))


def where(condition: Any, then: Any, otherwise: Any) -> Expr:
    """One of two values. Only the branch that is chosen has to be defined."""
    return Expr(node(Kind.WHERE, lift(condition, BOOL), *unify([lift(then), lift(otherwise)])))


def recurse(steps: Any, start: Any, step: Callable[[Expr, Expr], Any]) -> Expr:
    """Recursion on a natural number: `start` at 0, and `step(k, the value at k)` at `k + 1`."""
    first = first_order(lift(start))
    if first.sort.is_tensor or (first.sort.parts and first.sort.element.parts):
        raise DefinitionError(f"recurse carries a scalar or a sequence of scalars, but {describe(first)}")
    following = function([INT, first.sort], lambda k, previous: Expr(lift(step(k, previous), first.sort)))
    return Expr(node(Kind.RECURSE, lift(steps, INT), first, following))


def cast(value: Any, dtype: str) -> Expr:
    """The value, or each element, in another dtype. Integers wrap, reals are cut toward 0, and a float8 saturates."""
    names = (*FLOAT_DTYPES, *FLOAT8_DTYPES, *INTEGER_DTYPES, "bool")
    if dtype not in names:
        raise DefinitionError(f"cast takes the name of a dtype ({', '.join(names)}), not {dtype!r}")

    def one(element: Expr) -> Expr:
        if dtype == "bool":
            return element if element.term.sort is BOOL else element != 0
        number = where(element, 1, 0) if element.term.sort is BOOL else element
        if not number.term.sort.is_scalar:
            raise DefinitionError(f"cast takes numbers, but {describe(number.term)}")
        if dtype in FLOAT8_DTYPES:  # to a proof the rounding is nothing, but this is not
            number = minimum(maximum(number, -FLOAT8_DTYPES[dtype]), FLOAT8_DTYPES[dtype])
        return Expr(make(Kind.CAST, INT if dtype in INTEGER_DTYPES else REAL, (number.term,), dtype))

    return each(Expr(lift(value)), one)


def maximum(a: Any, b: Any) -> Expr:
    return arithmetic(Kind.MATH, a, b, payload="maximum")


def minimum(a: Any, b: Any) -> Expr:
    return arithmetic(Kind.MATH, a, b, payload="minimum")


def _real_function(name: str) -> Callable[[Any], Expr]:
    return lambda value: arithmetic(Kind.MATH, value, of=REAL, payload=name)


exp, log, sqrt, sin, cos, tanh, erf = map(_real_function, ("exp", "log", "sqrt", "sin", "cos", "tanh", "erf"))

rounded = _real_function("rounded")
"""The value rounded to the dtype at this very point. Over the reals it is the value itself."""

finite_or_zero = _real_function("finite_or_zero")
"""0 in place of an infinity or a NaN. Over the reals it is the value itself."""

pi = Expr(make(Kind.MATH, REAL, (), "pi"))
