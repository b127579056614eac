"""Which dtypes a term takes and gives, read off the term."""

from collections.abc import Iterable
from enum import IntEnum
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np

from opsem.reference.axes import Table
from opsem.spec.adjoints import holds_reals
from opsem.spec.nesting import recursing
from opsem.spec.primitives import FLOAT8_DTYPES, FLOAT_DTYPES, IDENTITIES, INTEGER_DTYPES, KINKED, integer_range
from opsem.spec.simplify import simplify
from opsem.spec.sorts import BOOL, INT, REAL, Sort
from opsem.spec.terms import Kind, Term, subterms
from opsem.spec.traces import Trace

type Array = np.ndarray[Any, Any]
type DType = np.dtype[Any]

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32, FLOAT64, INT64 = np.dtype("float32"), np.dtype("float64"), np.dtype("int64")
FLOATS, FLOAT8S, INTEGERS = (frozenset(map(np.dtype, names)) for names in (FLOAT_DTYPES, FLOAT8_DTYPES, INTEGER_DTYPES))

VALUES = "values"
"""Stands for the dtype that a call's value tensors share."""
_FRACTION = "fraction"


class Takes(IntEnum):
    """The dtypes that value tensors may have. `dtype in takes` tests one."""

    ANYTHING = 0
    NUMBERS = 1
    FLOATS = 2

    def __contains__(self, dtype: Any) -> bool:
        dtype = np.dtype(dtype)
        return self is Takes.ANYTHING or dtype in FLOATS or (self is Takes.NUMBERS and dtype in INTEGERS)


def scalar_sort(sort: Sort) -> Sort:
    return scalar_sort(sort.element) if sort.parts else sort


def is_values(given: Term) -> bool:
    """Whether a variable is a value tensor, a row, or a list of value tensors."""
    return bool(given.sort.parts) and not given.sort.is_function and holds_reals(given.sort)


@lru_cache(maxsize=1 << 14)
def _sources(term: Term) -> frozenset[str]:
    """What decides a term's dtype: the values, casts, and a mark for what is no integer. Constants adapt."""
    kind, sort = term.kind, scalar_sort(term.sort)
    if kind is Kind.VAR:
        if type(term.payload) is Table:
            return _sources(term.payload.tensor)
        return frozenset([VALUES] if is_values(term) else [])
    if kind is Kind.CAST:
        return frozenset([term.payload] if term.payload else [])
    if sort is INT:  # positions and sizes say nothing of an element's dtype
        parts = {Kind.READ: term.args[:1], Kind.AT: term.args[:1]}.get(kind, term.args)
        parts = term.args[1:] if term.args and term.args[-1].kind is Kind.LAMBDA else parts
    else:
        parts = term.args
    found = frozenset().union(*[_sources(part) for part in parts if scalar_sort(part.sort) is sort])
    fractional = (
        kind is Kind.DIV
        or (kind is Kind.MATH and sort is REAL and term.payload not in (*KINKED, *IDENTITIES))
        or (kind is Kind.CONST and sort is REAL and not term.payload.is_integer())
    )
    return found | {_FRACTION} if fractional else found


def follows_values(*terms: Term) -> bool | None:
    """Whether these reals are in the values' dtype or in floats of their own. None if they adapt to their place."""
    found = frozenset().union(*map(_sources, terms))
    return VALUES in found if found else None


_MOVES = {Kind.READ, Kind.AT, Kind.WHERE, Kind.LIST, Kind.SEQ, Kind.TENSOR, Kind.LAMBDA, Kind.RECURSE, Kind.APPLY}
_MOVES |= {Kind.SHAPE, Kind.LEN, Kind.EQ}


def takes(terms: Iterable[Term]) -> Takes:
    """The dtypes on which these simplified terms have a meaning."""
    terms = list(terms)
    found = Takes.FLOATS if any(_sources(term) == {_FRACTION} for term in terms) else Takes.ANYTHING
    for term in subterms(terms):
        operands = [arg for arg in term.args if holds_reals(arg.sort)]
        met = frozenset().union(*map(_sources, [*operands, term] if holds_reals(term.sort) else operands))
        met = met - {term.payload} if term.kind is Kind.CAST else met
        if (VALUES in met and len(met) > 1) or (term.kind is Kind.RECURSE and met - {VALUES}):
            return Takes.FLOATS
        if term.kind not in _MOVES and operands and met <= {VALUES}:
            found = max(found, Takes.NUMBERS)
    return found


@lru_cache(maxsize=1 << 10)
@recursing
def accepted_dtypes(trace: Trace) -> Takes:
    return takes(simplify(term, True) for term in (*trace.results, *[r.condition for r in trace.requirements]))


def _stays_within(term: Term, dtype: str) -> bool:
    """Whether each integer is a cast to this dtype, or a number that it holds. Arithmetic on them does not wrap."""
    kind, args = term.kind, term.args
    if kind is Kind.CONST:
        least, greatest = integer_range(dtype)
        return bool(least <= term.payload <= greatest)
    if kind is Kind.VAR and type(term.payload) is Table:
        return _stays_within(term.payload.tensor, dtype)
    if kind in (Kind.READ, Kind.AT):
        return _stays_within(args[0], dtype)
    if kind in (Kind.TENSOR, Kind.SEQ, Kind.LAMBDA, Kind.MAX):
        return _stays_within(args[-1], dtype)
    if kind in (Kind.WHERE, Kind.LIST):
        return all(_stays_within(arg, dtype) for arg in (args[1:] if kind is Kind.WHERE else args))
    return kind is Kind.CAST


def dtype_name(term: Term) -> str:
    """The dtype of a simplified term's elements, or VALUES."""
    sort = scalar_sort(term.sort)
    if sort is BOOL:
        return "bool"
    casts = _sources(term) - {_FRACTION}
    if len(casts) == 1 and (sort is not INT or _stays_within(term, *casts)):
        return next(iter(casts))
    if sort is INT:
        return "int64"
    return VALUES if VALUES in casts or not casts else "float64" if "float64" in casts else "float32"


def default_dtype(trace: Trace) -> DType:
    """The dtype of reals where no tensor gives one: float32 in a tensor, and otherwise Python's."""
    sorts = [result.sort.element if result.sort.is_seq else result.sort for result in trace.results]
    return FLOAT32 if any(sort.is_tensor for sort in sorts) else FLOAT64


@recursing
def result_dtypes(trace: Trace, dtype: Any = None) -> tuple[DType, ...]:
    """The dtype of each result, when the value tensors have `dtype`."""
    own = np.dtype(dtype) if dtype is not None and any(map(is_values, trace.variables)) else default_dtype(trace)
    names = [dtype_name(simplify(result, True)) for result in trace.results]
    return tuple(own if name == VALUES else np.dtype(name) for name in names)
