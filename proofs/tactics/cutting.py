"""Counts and positions of shapes that share a part: cut the shapes where they differ."""

from collections.abc import Iterable, Iterator

from opsem.proofs.core.facts import Fact, equal, pruned
from opsem.proofs.tactics.plans import Guess, Lemmas, granted
from opsem.proofs.theorems.counting import numel_cut
from opsem.proofs.theorems.positions import flatten_cut, unflatten_cut
from opsem.spec import Claim, Definition
from opsem.spec.simplify import entries, length, minus, op
from opsem.spec.sorts import INT
from opsem.spec.terms import ONE, ZERO, Kind, Term, outside_binders, subterms
from opsem.spec.theory.shapes import flatten, numel, unflatten

_CUTS: dict[Definition, Claim] = {numel: numel_cut, flatten: flatten_cut, unflatten: unflatten_cut}
_MOST_PLACES = 6


def places_in(shape: Term) -> Iterator[tuple[Term, bool]]:
    """Where a shape's formula changes, and whether it is just that one axis which differs."""
    if shape.kind is Kind.SEQ:
        (axis,) = shape.args[1].variables
        for test in outside_binders(shape.args[1].body):
            if test.kind in (Kind.EQ, Kind.LT) and test.args[0].sort is INT:
                place = op(Kind.ADD, minus(test.args[1], test.args[0]), axis)
                if not place.level:
                    yield place, test.kind is Kind.EQ


def _calls(terms: Iterable[Term]) -> list[Term]:
    return [term for term in terms if term.kind is Kind.CALL and term.payload[0].definition in _CUTS and not term.level]


class _Cutter:
    def __init__(self, calls: list[Term], lemmas: Lemmas, guess: Guess) -> None:
        self.lemmas, self.guess = lemmas, guess
        self.sources: dict[Term, set[Term]] = {term.args[0]: set() for term in calls}
        """Each spelling of a part, with the shapes that it was cut from."""

    def _part(self, shape: Term, start: Term, stop: Term) -> Term:
        """Parts that are equal get one spelling, so that their counts are one term."""
        part = pruned(op(Kind.SLICE, shape, start, stop), True, True)
        if entries(part) is None:
            alike = (known for known in self.sources if known is not shape and self.guess(equal(known, part)))
            part = part if part in self.sources else next(alike, part)
            self.sources.setdefault(part, set()).add(shape)
        return part

    def cut(self, calls: list[Term], place: Term | None) -> Iterator[Fact]:
        """With no place, before the last axis."""
        for term in calls:
            shape = term.args[0]
            middle = place or minus(length(shape), ONE)
            parts = self._part(shape, ZERO, middle), self._part(shape, middle, length(shape))
            for claim, arguments in ((_CUTS[term.payload[0].definition], term.args), (numel_cut, (shape,))):
                if fact := self.lemmas.instance(claim, *arguments, *parts):
                    yield granted(fact, self.guess) or fact


def cuts_of(terms: Iterable[Term], lemmas: Lemmas, guess: Guess) -> Iterator[list[Fact]]:
    """For each place at which two shapes share a part, the counts and positions in terms of the parts."""
    calls = _calls(terms)
    shapes = {term.args[0] for term in calls}
    places = [(ONE, False) if place == (ZERO, True) else place for term in calls for place in places_in(term.args[0])]
    for place, is_one_axis in list(dict.fromkeys([*places, (ONE, False), (None, False)]))[:_MOST_PLACES]:
        cutter = _Cutter(calls, lemmas, guess)
        facts = list(cutter.cut(calls, place))
        if place and is_one_axis:
            ends = {minus(length(shape), place) for shape in shapes}
            rest = [term for term in _calls(subterms(fact.claim for fact in facts)) if length(term.args[0]) in ends]
            facts += cutter.cut([term for term in rest if any(places_in(term.args[0]))], ONE)
        is_shared = any(len(whole) + (part in shapes) > 1 for part, whole in cutter.sources.items())
        if facts and (len(shapes) == 1 or is_shared):
            yield facts
