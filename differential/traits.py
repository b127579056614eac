"""What an operator's term says about how its kernels are to be judged."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from opsem.spec import Gradient
from opsem.spec.adjoints import differentiable_inputs
from opsem.spec.simplify import simplify, unfold
from opsem.spec.sorts import BOOL, INT, REAL
from opsem.spec.terms import Kind, Term, conjuncts, const, contains, subterms
from opsem.spec.traces import Trace

_SELECTING = (Kind.MAX, "maximum", "minimum")
_EXACT = (*_SELECTING, Kind.NEG, "abs", "rounded", "finite_or_zero")
_MOVING = (Kind.READ, Kind.AT, Kind.WHERE, Kind.CONST, Kind.VAR, Kind.BOUND, Kind.RECURSE, Kind.CAST, Kind.CALL)
_FOLDS = (Kind.SUM, Kind.MAX, Kind.PRODUCT, Kind.RECURSE)
_POLYNOMIAL = (Kind.ADD, Kind.MUL, Kind.SUM)


@dataclass(frozen=True)
class Traits:
    operations: int
    """How many of its nodes are reals."""
    moves: bool
    """It only moves data, so every bit is kept."""
    rounds: bool
    is_ordered: bool
    """It says where each rounding is, so its bits are fixed too."""
    is_polynomial: bool
    """On small whole numbers it is exact in any order."""
    is_single: bool
    """It has at most one operation that rounds, so IEEE 754 fixes what infinities give."""
    keeps_signs: bool
    """It is one product or quotient of matching elements, so a zero has a sign."""
    folds: bool
    reuses_folds: bool
    """It computes further with a sum or a maximum, as a normalisation does."""
    masks: bool
    """It leaves out or masks computed terms, which a kernel may do by multiplying them by 0."""
    masks_by_position: bool
    """Some such mask does not depend on data."""
    has_exp: bool
    sums_products: bool
    multiplies_matrices: bool
    jumps: bool
    """It compares reals, or casts them."""
    is_gradient: bool
    has_kinks: bool
    tied: tuple[str, ...]
    """For a gradient whose kinks are all ties between inputs: the input that each result belongs to."""
    thresholds: tuple[Term, ...]
    """The constants and parameters that values are compared with."""


def _name(term: Term) -> object:
    return term.payload if term.kind is Kind.MATH else term.kind


def _parts(terms: Iterable[Term]) -> list[Term]:
    found = list(subterms(terms))
    calls = [unfold(term) for term in found if term.kind is Kind.CALL and term.sort is REAL]
    return found + _parts(calls) if calls else found


def _rounding(terms: Iterable[Term]) -> list[Term]:
    return [term for term in _parts(terms) if term.sort is REAL and _name(term) not in (*_MOVING, *_EXACT)]


def _is_switch(comparison: Term) -> bool:
    """Whether it asks for the sign of a parameter, which no rounding changes."""
    return const(0.0) in comparison.args and any(side.kind is Kind.VAR for side in comparison.args)


def _is_masked(term: Term) -> bool:
    if term.kind is Kind.CONST:
        return isinstance(term.payload, float) and math.isinf(term.payload)
    if term.kind is not Kind.SUM or term.sort is not REAL or not _rounding([term.args[1]]):
        return False
    inside = subterms([term.args[1]], lambda part: part.kind is not Kind.READ)
    return any(part.kind is Kind.WHERE and part.sort is REAL for part in inside) or term.args[0].level > 0


def _is_masked_by_position(term: Term) -> bool:
    if term.kind is Kind.WHERE and any(map(_is_masked, term.args[1:])):
        return not contains(term.args[0], Kind.READ)
    if term.kind is not Kind.SUM or not _is_masked(term):
        return False
    inside = subterms([term.args[1]], lambda part: part.kind is not Kind.READ)
    guards = [part.args[0] for part in inside if part.kind is Kind.WHERE and part.sort is REAL]
    # A sum's length may follow a position and data at once, as under a causal mask within ragged sequences.
    in_length = subterms([term.args[0]], lambda part: part.kind is not Kind.READ)
    follows_position = any(part.kind is Kind.BOUND for part in in_length)
    return follows_position or any(not (contains(part, Kind.READ) or _is_switch(part)) for part in conjuncts(*guards))


def _summed_products(terms: Iterable[Term]) -> Iterator[tuple[Term, Term]]:
    for term in terms:
        body = term.args[1].body if term.kind is Kind.SUM and term.sort is REAL else term
        while body is not term and body.kind in (Kind.WHERE, Kind.NEG):
            body = body.args[body.kind is Kind.WHERE]
        if body is not term and body.kind is Kind.MUL:
            yield body.args[0], body.args[1]


def _are_matrices(a: Term, b: Term) -> bool:
    """Whether each factor is read along an axis of its own, or one is a vector that goes with each row of a tensor."""
    if _axes(a) - _axes(b) and _axes(b) - _axes(a):
        return True
    return a.kind is b.kind is Kind.READ and _axes(a) != _axes(b)


def _axes(term: Term) -> set[Term]:
    """At an unknown rank an index is one variable, so these are the parts of it that a term reads."""
    parts = subterms([term], lambda part: part.kind is not Kind.AT or part.args[0].kind is not Kind.BOUND)
    return {
        part
        for part in parts
        if part.sort is INT and part.kind in (Kind.BOUND, Kind.AT) and part.free & term.free and part.level
    }


@lru_cache(maxsize=1 << 10)
def traits(trace: Trace) -> Traits:
    results = [simplify(result) for result in trace.results]
    parts, rounding = _parts(results), _rounding(results)
    reals = [term for term in parts if term.sort is REAL]
    comparisons = [term for term in parts if term.sort is BOOL and not _is_switch(term)]
    compared = [side for term in comparisons for side in term.args if side.sort is REAL]
    pinned = {term.args[0] for term in reals if _name(term) == "rounded"}
    products = [*_summed_products(reals)]
    is_gradient = isinstance(trace.definition, Gradient)
    tied: tuple[str, ...] = ()
    if isinstance(trace.definition, Gradient) and compared:
        forward, ours = trace.definition.forward(trace)
        inputs = [ours[given] for given in differentiable_inputs(forward)]
        under = [term for term in subterms(compared) if term.sort is REAL]
        sources = {term.args[0] for term in under if term.kind is Kind.READ}
        if all(_name(term) in (*_MOVING, *_SELECTING) for term in under) and sources <= {*inputs}:
            tied = tuple(given.payload for given in inputs if given.sort.is_tensor)
    return Traits(
        operations=len(reals),
        moves=not compared and all(_name(term) in _MOVING for term in reals),
        rounds=bool(rounding),
        is_ordered=bool(rounding) and all(t in pinned and t.kind in (Kind.ADD, Kind.MUL, Kind.DIV) for t in rounding),
        is_polynomial=all(term.kind in _POLYNOMIAL for term in rounding)
        and all(term.payload % 1 == 0 for term in reals if term.kind is Kind.CONST),
        is_single=len(rounding) <= 1 and all(term.kind not in (Kind.RECURSE, Kind.PRODUCT) for term in reals),
        keeps_signs=not is_gradient
        and [term.kind for term in reals if _name(term) not in _MOVING] in ([Kind.MUL], [Kind.DIV])
        and not _is_outer(rounding[0]),
        folds=any(term.kind in _FOLDS for term in reals),
        reuses_folds=any(
            t.kind in _FOLDS and t.sort is REAL for t in _parts(t for t in rounding if t.kind not in _FOLDS)
        ),
        masks=any(map(_is_masked, parts)),
        masks_by_position=any(map(_is_masked_by_position, parts)),
        has_exp=any(_name(term) == "exp" for term in reals),
        sums_products=bool(products),
        multiplies_matrices=any(_are_matrices(*factors) for factors in products),
        jumps=bool(compared) or any(t.kind is Kind.CAST and t.args[0].sort is REAL for t in parts),
        is_gradient=is_gradient,
        has_kinks=is_gradient and bool(compared),
        tied=tied,
        thresholds=tuple(t for t in subterms(compared) if t.sort is REAL and t.kind in (Kind.CONST, Kind.VAR)),
    )


def _is_outer(product: Term) -> bool:
    """Whether its operands are read along different axes. A matrix product gives that, and adds it to +0."""
    a, b = ({free for free in arg.free if free.kind is Kind.BOUND} for arg in product.args)
    return bool(a and b) and a.isdisjoint(b)
