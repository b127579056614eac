"""Counts and positions of shapes that share a part: cut the shapes where they differ."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from opsem.proofs.kernel.facts import Fact
from opsem.proofs.kernel.theorems import specialisation
from opsem.proofs.tactics.saturation import Lemmas
from opsem.proofs.theorems.counting import numel_cut
from opsem.proofs.theorems.positions import flatten_cut, unflatten_cut
from opsem.spec import Claim, Definition
from opsem.spec.simplify import length, minus
from opsem.spec.terms import ONE, ZERO, Kind, Term, subterms
from opsem.spec.theory.shapes import flatten, numel, unflatten

_CUTS: dict[Definition, Claim] = {numel: numel_cut, flatten: flatten_cut, unflatten: unflatten_cut}
_MOST_PLACES = 4


def _places(shape: Term) -> Iterator[tuple[Term, bool]]:
    """Where a shape's formula changes, and whether it is just that one axis which differs."""
    if shape.kind is Kind.SEQ:
        (axis,) = shape.args[1].variables
        for test in subterms([shape.args[1].body], lambda part: part.kind is not Kind.LAMBDA):
            if test.kind in (Kind.EQ, Kind.LT) and test.args[0] is axis and not test.args[1].level:
                yield test.args[1], test.kind is Kind.EQ


def _cut(calls: Iterable[Term], place: Term | None, lemmas: Lemmas) -> Iterator[Fact]:
    """With no place, before the last axis."""
    for term in calls:
        shape = term.args[0]
        for lemma, arguments in ((_CUTS[term.payload[0].definition].trace(), term.args), (numel_cut.trace(), [shape])):
            if lemmas.may_use(lemma) and (theorem := lemmas.theorem(lemma)):
                at = place or minus(length(shape), ONE)
                yield specialisation(theorem, dict(zip(lemma.variables, (*arguments, at), strict=True)))


def _calls(terms: Iterable[Term]) -> list[Term]:
    return [term for term in terms if term.kind is Kind.CALL and term.payload[0].definition in _CUTS and not term.level]


def cuts_of(terms: Iterable[Term], lemmas: Lemmas) -> Iterator[list[Fact]]:
    """For each place worth a try, what the counts and positions are in terms of the two parts."""
    calls = _calls(terms)
    places = [(ONE, False) if place == (ZERO, True) else place for term in calls for place in _places(term.args[0])]
    for place, is_one_axis in list(dict.fromkeys([*places, (ONE, False), (None, False)]))[:_MOST_PLACES]:
        facts = list(_cut(calls, place, lemmas))
        if place and is_one_axis:
            ends = {minus(length(term.args[0]), place) for term in calls}
            rest = [term for term in _calls(subterms(fact.claim for fact in facts)) if length(term.args[0]) in ends]
            facts += _cut(rest, ONE, lemmas)
        if facts:
            yield facts
