"""The value of each kind of term on the grid."""

import math
import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any, NoReturn

import numpy as np

from opsem.reference.axes import Table
from opsem.reference.dtypes import FLOAT64, FLOATS, INT64, Array, DType
from opsem.reference.factoring import FINITE
from opsem.reference.interpreter import reads, recursions
from opsem.reference.interpreter.reductions import reduced
from opsem.reference.interpreter.scope import Scope, dim, opened, planned
from opsem.reference.patterns import nest
from opsem.reference.runtime import numbers
from opsem.reference.runtime.functions import erf
from opsem.reference.runtime.numbers import integers, narrow, native
from opsem.reference.runtime.tensors import counting, room, whole
from opsem.spec.errors import SpecError
from opsem.spec.simplify import call, op, over
from opsem.spec.sorts import BOOL, INT, REAL
from opsem.spec.terms import FOLDS, Kind, Term, const

_REAL_OPERATIONS: dict[Kind | str, Callable[..., Any]] = {
    Kind.ADD: np.add,
    Kind.MUL: np.multiply,
    Kind.NEG: np.negative,
    Kind.DIV: np.divide,
    **{name: getattr(np, name) for name in ("exp", "log", "sqrt", "sin", "cos", "tanh", "abs", "maximum", "minimum")},
    "erf": erf,
    "pi": lambda: np.float64(math.pi),
    "finite_or_zero": numbers.finite_or_zero,
    FINITE: numbers.finite,
}

_INTEGER_OPERATIONS: dict[Kind | str, tuple[Callable[[Any, Any], Any], Callable[[Iterable[int]], int]]] = {
    "bit_and": (operator.and_, sum),
    Kind.ADD: (operator.add, sum),
    Kind.MUL: (operator.mul, math.prod),
    Kind.FLOORDIV: (numbers.quotient, max),
    Kind.MOD: (numbers.remainder, max),
}
"""Each with what bounds its result's magnitude, given those of its operands."""

_READS = {Kind.READ: reads.element, Kind.AT: reads.item}

_COMPARISONS = {Kind.EQ: operator.eq, Kind.LT: operator.lt, Kind.LE: operator.le}

_NEAR_ONE = 1e-6
"""The logarithm of a sum that is this close to 1 has lost six of float64's digits."""


def rounded(scope: Scope, term: Term, dtype: DType) -> Array:
    """A scalar in a dtype. What is only moved never passes through float64, so it keeps its bits."""
    if term.kind is Kind.WHERE:
        if (term, dtype) not in scope:
            scope[term, dtype] = _choice(scope, term, lambda branch: rounded(scope, branch, dtype))
        return np.asarray(scope[term, dtype])
    if term.kind is Kind.CAST and term.sort is REAL and (term.payload is None or np.dtype(term.payload) == dtype):
        return rounded(scope, term.args[0], dtype)
    if term.kind in _READS and term.sort is REAL:
        return narrow(_READS[term.kind](scope, term), dtype)
    return narrow(scope[term], dtype)


def tensor(scope: Scope, term: Term, dtype: DType | None = None) -> Array:
    """A tensor that is given by a formula, rounded if there is a dtype. It may be a view."""
    sizes = term.args[0]
    if sizes.kind is not Kind.LIST:
        raise SpecError(f"a tensor of shape {sizes} cannot be run: its rank is above 64 or depends on data")
    shape, (axes, body) = tuple(scope.each(sizes.args)), opened(term)
    room(shape, dtype or FLOAT64)
    if scope.is_empty(axes):
        return whole(np.zeros((), dtype or {REAL: FLOAT64, INT: INT64, BOOL: np.dtype(bool)}[body.sort]), shape)
    if dtype is not None:
        return whole(rounded(scope, body, dtype), shape)
    value = scope[body]
    return whole(integers(value) if body.sort is INT else value, shape)


def _stored(scope: Scope, term: Term) -> Any:
    value = _READS[term.kind](scope, term)
    if term.sort is not REAL:
        return native(value)
    return value.astype(FLOAT64, copy=False) if value.dtype in FLOATS else value


def _variable(scope: Scope, term: Term) -> Any:
    """The others are given."""
    if type(term.payload) is Table:
        return scope[term.payload.tensor]
    return counting(scope[term.payload.extent], dim(term))


def _constant(scope: Scope, term: Term) -> Any:
    if term.sort is not REAL:
        return term.payload
    return int(term.payload) if scope.on_integers and term.payload.is_integer() else np.array(term.payload)


def _arithmetic(scope: Scope, term: Term) -> Any:
    operands = [*map(scope.__getitem__, term.args)]
    if term.sort is not REAL:
        operation, bound = _INTEGER_OPERATIONS[term.payload or term.kind]
        if {*map(type, operands)} == {int}:
            return reduce(operation, operands)
        return native(reduce(operation, numbers.without_overflow(operands, bound)))
    if scope.on_integers:
        dtype = scope.working_dtype(term)
        return _REAL_OPERATIONS[term.payload or term.kind](*[narrow(operand, dtype) for operand in operands])
    return _REAL_OPERATIONS[term.payload or term.kind](*operands)


def _math(scope: Scope, term: Term) -> Any:
    if term.payload == "rounded":
        if scope.on_integers:
            return scope[term.args[0]]
        return narrow(rounded(scope, term.args[0], scope.dtype), FLOAT64)
    value = _arithmetic(scope, term)
    if term.payload == "log" and term.args[0].kind is Kind.SUM and scope.dtype == FLOAT64:
        is_near = np.abs(value) < _NEAR_ONE
        if is_near.any():
            return np.where(is_near, np.log1p(scope[_excess(term.args[0])]), value)
    return value


@planned
def _excess(total: Term) -> Term:
    """A sum less 1, with the terms that are 1 added up apart. float64 has no wider type to keep the small ones."""
    (domain, function), one, zero = total.args, const(1.0), const(0.0)
    others = over(Kind.SUM, domain, lambda k: op(Kind.WHERE, op(Kind.EQ, t := call(function, k), one), zero, t))
    ones = over(Kind.SUM, domain, lambda k: op(Kind.WHERE, op(Kind.EQ, call(function, k), one), one, zero))
    return op(Kind.ADD, others, op(Kind.ADD, ones, const(-1.0)))


def _cast(scope: Scope, term: Term) -> Any:
    if term.payload is None:
        value = scope[term.args[0]]
        return value if scope.on_integers else narrow(value, FLOAT64)
    value = rounded(scope, term.args[0], np.dtype(term.payload))
    return narrow(value, FLOAT64) if term.sort is REAL else native(integers(value))


def _supplied(scope: Scope, term: Term) -> Any:
    """A function of arrays that the program is given."""
    function, *operands = scope.each(term.args)
    return function(*operands)


def _comparison(scope: Scope, term: Term) -> Any:
    """One that comes out the same at every point is a single boolean, so that only one branch of a choice is run."""
    holds = _COMPARISONS[term.kind](scope[term.args[0]], scope[term.args[1]])
    if type(holds) is bool:
        return holds
    count = np.count_nonzero(holds)
    return holds if 0 < count < holds.size else bool(count)


def _connective(scope: Scope, term: Term) -> Any:
    """Once a single boolean has decided it, the rest is skipped."""
    decisive, combine = (False, np.logical_and) if term.kind is Kind.AND else (True, np.logical_or)
    masks: dict[tuple[int, ...], Array] = {}  # those of one shape are combined first, while they are small
    for part in term.args:
        value = scope[part]
        if value is decisive:
            return decisive
        if type(value) is not bool:
            masks[value.shape] = combine(masks.get(value.shape, not decisive), value)
    # On the grid, Fortran's order is that of a tensor.
    return reduce(partial(combine, order="F"), masks.values()) if masks else not decisive


def _choice(scope: Scope, term: Term, branch: Callable[[Term], Any]) -> Any:
    holds = scope[term.args[0]]
    if type(holds) is bool:
        return branch(term.args[1] if holds else term.args[2])
    return np.where(holds, branch(term.args[1]), branch(term.args[2]))


def _where(scope: Scope, term: Term) -> Any:
    if term.sort is INT:
        return native(_choice(scope, term, lambda branch: integers(scope[branch])))
    if term.sort is REAL and scope.on_integers:
        return _choice(scope, term, lambda branch: narrow(scope[branch], scope.working_dtype(term)))
    return _choice(scope, term, scope.__getitem__)


def _reduction(scope: Scope, term: Term) -> Any:
    if term.kind is Kind.ALL and (invariant := recursions.invariant(term)):
        return recursions.at_every_step(scope, term, *invariant)
    value = reduced(scope, nest(term, True))
    return value if term.sort is REAL else native(value)


def _refused(scope: Scope, term: Term) -> NoReturn:
    what = "a ∀ over a whole type" if term.kind is Kind.EVERY else f"a {term.sort} of this kind"
    raise SpecError(f"{what} cannot be run on values")


RULES: dict[Kind, Callable[[Scope, Term], Any]] = {
    **dict.fromkeys(Kind, _refused),
    Kind.VAR: _variable,
    Kind.CONST: _constant,
    **dict.fromkeys((Kind.ADD, Kind.MUL, Kind.NEG, Kind.DIV, Kind.FLOORDIV, Kind.MOD), _arithmetic),
    Kind.MATH: _math,
    Kind.CAST: _cast,
    Kind.APPLY: _supplied,
    **dict.fromkeys(_COMPARISONS, _comparison),
    Kind.NOT: lambda scope, term: scope[term.args[0]] ^ True,
    **dict.fromkeys((Kind.AND, Kind.OR), _connective),
    Kind.WHERE: _where,
    Kind.LEN: reads.length,
    Kind.AT: _stored,
    Kind.READ: _stored,
    Kind.TENSOR: tensor,
    Kind.SHAPE: lambda scope, term: scope[term.args[0]].shape,
    Kind.RECURSE: recursions.final_state,
    **dict.fromkeys(FOLDS, _reduction),
}
