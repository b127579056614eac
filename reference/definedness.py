"""All of a term's conditions as one truth, in which each called definition is worked through once.

The list that `conditions` gives has a copy of each argument's conditions for each place that uses the argument.
That is right for naming a fault, and too slow for finding out that there is none.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

from opsem.spec.conditions import _OWN, Collector, Condition, Topic
from opsem.spec.terms import TRUE, Kind, Term, node, substitute
from opsem.spec.traces import Trace


class _Merger(Collector):
    def of(self, term: Term) -> list[Condition]:
        if term not in self.found:
            claims = [condition.claim for condition in super().of(term) if condition.topic is not Topic.REALS]
            self.found[term] = [Condition(Topic.READS, "", node(Kind.AND, *claims))] if claims else []
        return self.found[term]

    def _call(self, term: Term) -> Iterator[Condition]:
        if any(arg.sort.is_function for arg in term.args):
            yield from super()._call(term)
        else:
            trace, which = term.payload
            values = dict(zip(trace.variables, term.args, strict=True))
            yield Condition(Topic.CALLS, "", substitute(_of_call(trace, which), values))


@lru_cache(maxsize=1 << 10)
def _of_call(trace: Trace, which: int) -> Term:
    needs = [needed.condition for needed in trace.definition.needs(trace)]
    return node(Kind.AND, *needs, definedness((*needs, trace.meaning(which))))


@lru_cache(maxsize=1 << 10)
def definedness(terms: tuple[Term, ...]) -> Term:
    """That every condition of these terms holds, those about reals aside."""
    merger = _Merger(_OWN, lambda _: False)
    return node(Kind.AND, TRUE, *[condition.claim for term in terms for condition in merger.of(term)])
