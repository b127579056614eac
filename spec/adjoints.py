"""Which results and inputs of an operator a gradient relates, and the order in which weights flow back."""

from functools import lru_cache

from opsem.spec.simplify import simplify
from opsem.spec.sorts import REAL, Sort
from opsem.spec.terms import Kind, Term, subterms
from opsem.spec.traces import Trace


def holds_reals(sort: Sort) -> bool:
    return holds_reals(sort.element) if sort.parts else sort is REAL


def is_tensors(sort: Sort) -> bool:
    return sort.is_tensor or (sort.is_seq and sort.element.is_tensor)


def float_results(trace: Trace) -> list[Term]:
    return [result for result in trace.results if holds_reals(result.sort)]


@lru_cache(maxsize=1 << 10)
def differentiable_inputs(trace: Trace) -> list[Term]:
    """The float tensors in which the results are not piecewise constant."""
    reached = set(subterms(map(simplify, float_results(trace)), lambda term: holds_reals(term.sort)))
    return [
        given for given in trace.variables if given in reached and is_tensors(given.sort) and holds_reals(given.sort)
    ]


@lru_cache(maxsize=1 << 14)
def height(term: Term) -> int:
    """More than that of any tensor which the term reads, in its own formula or in that of a call."""
    inner = height(term.payload[0].meaning(term.payload[1])) if term.kind is Kind.CALL else 0
    return 1 + inner + max(map(height, term.args), default=0)
