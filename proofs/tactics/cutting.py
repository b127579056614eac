"""Counts and positions of shapes that share a part: cut the shapes where they differ."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from opsem.proofs.kernel.facts import Fact, equal
from opsem.proofs.kernel.theorems import specialisation
from opsem.proofs.tactics.saturation import Lemmas
from opsem.proofs.theorems.counting import numel_cut
from opsem.proofs.theorems.positions import flatten_cut, unflatten_cut
from opsem.spec import Claim, Definition
from opsem.spec.simplify import entries, length, minus, op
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


def _calls(terms: Iterable[Term]) -> list[Term]:
    return [term for term in terms if term.kind is Kind.CALL and term.payload[0].definition in _CUTS and not term.level]


class _Cutter:
    def __init__(self, lemmas: Lemmas, guess: Callable[[Term], Fact | None]) -> None:
        self.lemmas, self.guess = lemmas, guess
        self.parts: list[Term] = []

    def _part(self, shape: Term, start: Term, stop: Term) -> Term:
        """Parts that are equal get one spelling, so that their counts are one term."""
        part = op(Kind.SLICE, shape, start, stop)
        if entries(part) is None:
            part = next((known for known in self.parts if known is part or self.guess(equal(known, part))), part)
            self.parts.append(part)
        return part

    def cut(self, calls: Iterable[Term], place: Term | None) -> Iterator[Fact]:
        """With no place, before the last axis."""
        for term in calls:
            shape = term.args[0]
            middle = place or minus(length(shape), ONE)
            parts = self._part(shape, ZERO, middle), self._part(shape, middle, length(shape))
            for claim, arguments in ((_CUTS[term.payload[0].definition], term.args), (numel_cut, (shape,))):
                lemma = claim.trace()
                if self.lemmas.may_use(claim) and (theorem := self.lemmas.theorem(lemma)):
                    yield specialisation(theorem, dict(zip(lemma.variables, (*arguments, *parts), strict=True)))


def cuts_of(terms: Iterable[Term], lemmas: Lemmas, guess: Callable[[Term], Fact | None]) -> Iterator[list[Fact]]:
    """For each place worth a try, what the counts and positions are in terms of the two parts."""
    calls = _calls(terms)
    places = [(ONE, False) if place == (ZERO, True) else place for term in calls for place in _places(term.args[0])]
    for place, is_one_axis in list(dict.fromkeys([*places, (ONE, False), (None, False)]))[:_MOST_PLACES]:
        cutter = _Cutter(lemmas, guess)
        facts = list(cutter.cut(calls, place))
        if place and is_one_axis:
            ends = {minus(length(term.args[0]), place) for term in calls}
            rest = [term for term in _calls(subterms(fact.claim for fact in facts)) if length(term.args[0]) in ends]
            facts += cutter.cut(rest, ONE)
        if facts:
            yield facts
