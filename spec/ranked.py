"""A definition with its ranks fixed, so that every shape and index is a list of scalars.

In this form each TENSOR has a LIST for a shape and binds one integer for each axis, each READ has a LIST for
an index, and each fold ranges over a count. The sizes of the arguments are still symbols:
AT(SHAPE(x), a number) for a tensor, and AT(s, a number) for a shape.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from opsem.spec.conditions import Condition, conditions
from opsem.spec.simplify import at, length, op, over, replace, sequence, simplify
from opsem.spec.sorts import INDEX, INT
from opsem.spec.terms import Kind, Term, const, make, subterms
from opsem.spec.traces import Requirement, Trace

type Layout = tuple[Any, ...]
"""For each of a trace's variables: the rank of a tensor or of a list's tensors, the length of a shape, or None.

One that `picks_axes` has its value instead: an int, or a tuple of ints. A function has a LAMBDA term, or None.
"""


@lru_cache(maxsize=1 << 10)
def picks_axes(trace: Trace) -> frozenset[Term]:
    """The integers and sequences whose values decide a rank, or which axis is meant."""
    terms = [simplify(term, True) for term in (*[r.condition for r in trace.requirements], *trace.results)]
    found: set[Term] = set()
    for term in subterms(terms):
        if term.kind is Kind.SEQ and term.sort is INDEX:
            found |= _values_in(term.args[0])
        elif term.kind is Kind.AT and term.args[0].sort is INDEX:
            found |= _values_in(term.args[1])
        elif term.kind in (Kind.LT, Kind.LE) and any(map(_is_rank, term.args)):
            found |= _values_in(term)
    return frozenset(given for given in trace.variables if given in found and given.sort in (INT, INDEX))


def _is_rank(term: Term) -> bool:
    return any(
        part.kind is Kind.LEN and part.args[0].sort is INDEX
        for part in subterms([term], lambda part: part.kind in (Kind.ADD, Kind.MUL))
    )


def _values_in(term: Term) -> set[Term]:
    return {part for part in subterms([term], lambda part: part.kind is not Kind.LEN) if part.kind is Kind.VAR}


def _listed(seq: Term, count: int) -> Term:
    return make(Kind.LIST, INDEX, tuple(at(seq, const(k)) for k in range(count)))


def fixed(given: Term, fix: Any, picks: bool) -> Term:
    """One argument, under its entry of a Layout."""
    if fix is None:
        return given
    if given.sort.is_function:
        return simplify(fix)
    if picks:
        return const(fix) if given.sort is INT else make(Kind.LIST, INDEX, tuple(map(const, fix)))
    if given.sort is INDEX:
        return _listed(given, fix)
    if given.sort.is_seq:
        return sequence(length(given), lambda k: fixed(at(given, k), fix, picks))
    return over(Kind.TENSOR, _listed(op(Kind.SHAPE, given), fix), lambda i: op(Kind.READ, given, i))


@dataclass(frozen=True, eq=False)
class Ranked:
    trace: Trace
    values: Mapping[Term, Term]

    def fix(self, term: Term, store: bool = True) -> Term:
        """Any term over the trace's variables, in this form. See `simplify` for `store`."""
        return replace(simplify(term, store), self.values)

    @cached_property
    def requirements(self) -> list[tuple[Requirement, Term]]:
        """In order, each with its ranked form. One is only meaningful if those before it hold."""
        return [(needed, self.fix(needed.condition)) for needed in self.trace.requirements]

    @cached_property
    def results(self) -> tuple[Term, ...]:
        return tuple(map(self.fix, self.trace.results))

    @cached_property
    def conditions(self) -> list[tuple[Condition, Term]]:
        return [(condition, self.fix(condition.claim)) for condition in _conditions(self.trace)]


@lru_cache(maxsize=1 << 10)
def _conditions(trace: Trace) -> list[Condition]:
    terms = [*[needed.condition for needed in trace.requirements], *trace.results]
    return [condition for term in terms for condition in conditions(term)]


@lru_cache(maxsize=1 << 12)
def ranked(trace: Trace, layout: Layout) -> Ranked:
    picks = picks_axes(trace)
    fixes = zip(trace.variables, layout, strict=True)
    return Ranked(trace, {given: fixed(given, fix, given in picks) for given, fix in fixes})
