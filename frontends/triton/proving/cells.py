"""Which element of a tensor an access touches, and the claims about two accesses that touch the same one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product as choices
from typing import NamedTuple

from opsem.frontends.triton.proving.events import View
from opsem.frontends.triton.proving.execution import TermAccess
from opsem.frontends.triton.proving.indexing import index_for, solved
from opsem.frontends.triton.proving.proving import BRIEF, USUAL, Prover
from opsem.frontends.triton.proving.symbols import at_least, offset_of, packed, product, symbol, total, unpacked
from opsem.proofs.core.facts import conjunction, equal
from opsem.spec.polynomials import polynomial
from opsem.spec.simplify import inside, op, replace, rewrite
from opsem.spec.terms import ONE, ZERO, Kind, Term, conjuncts, subterms


class MergedAxes(NamedTuple):
    """A tensor's axes, with some that follow each other in memory taken as one, and with none of size 1."""

    view: View
    groups: tuple[tuple[int, ...], ...]

    def _sizes(self, group: Sequence[int]) -> list[Term]:
        return [self.view.sizes[axis] for axis in group]

    @property
    def sizes(self) -> list[Term]:
        return [product(self._sizes(group)) for group in self.groups]

    @property
    def strides(self) -> list[Term]:
        return [self.view.strides[group[-1]] for group in self.groups]

    def merged(self, index: Sequence[Term]) -> list[Term]:
        return [offset_of([index[axis] for axis in group], packed(self._sizes(group))) for group in self.groups]

    def split(self, coordinates: Sequence[Term]) -> list[Term]:
        index = [ZERO] * len(self.view.sizes)
        for group, position in zip(self.groups, coordinates, strict=True):
            for axis, own in zip(group, unpacked(position, self._sizes(group)), strict=True):
                index[axis] = own
        return index


def _groupings(view: View) -> Iterator[MergedAxes]:
    """The finest first."""
    axes = [axis for axis, size in enumerate(view.sizes) if size is not ONE]
    axes.sort(
        key=lambda axis: max([(len(k), n) for k, n in polynomial(view.strides[axis]).items()], default=(0, 0)),
        reverse=True,
    )
    for joins in sorted(choices((False, True), repeat=max(len(axes) - 1, 0)), key=sum):
        groups = [[axis] for axis in axes[:1]]
        for is_joined, axis in zip(joins, axes[1:], strict=True):
            if is_joined and view.strides[groups[-1][-1]] is not product([view.sizes[axis], view.strides[axis]]):
                break
            groups = [*groups[:-1], [*groups[-1], axis]] if is_joined else [*groups, [axis]]
        else:
            yield MergedAxes(view, tuple(map(tuple, groups)))


class Cell(NamedTuple):
    grouping: MergedAxes
    coordinates: list[Term]

    @property
    def element(self) -> list[Term]:
        """Its index."""
        return self.grouping.split(self.coordinates)


def _guesses(offset: Term, view: View) -> Iterator[tuple[Cell, Term]]:
    """Each with the claim that it is right."""
    for grouping in _groupings(view):
        coordinates = index_for(offset, grouping.strides)
        is_there = equal(offset, offset_of(coordinates, grouping.strides))
        yield (
            Cell(grouping, coordinates),
            conjunction([is_there, *map(inside, coordinates, grouping.sizes, strict=True)]),
        )


def located(offset: Term, view: View, facts: Sequence[Term], prover: Prover) -> Cell | None:
    """The element of the view that is so far from its first, if there is shown to be one."""
    guesses = [*_guesses(offset, view)]
    for work in (BRIEF, USUAL):
        for place, claim in guesses:
            if prover.shows(facts, claim, work):
                return place
    return None


def plainest_bound(offset: Term, view: View) -> Term:
    """For the search for a counterexample."""
    return op(Kind.OR, *[claim for _, claim in _guesses(offset, view)])


@dataclass(frozen=True, eq=False)
class Touch:
    """An access, with its place in the tensor that owns the storage.

    A quotient and a remainder in its index are variables of their own, so that the index can be solved for them.
    """

    access: TermAccess
    place: Cell
    facts: tuple[Term, ...]
    digits: Mapping[Term, Term]
    """Each such variable, by the term that it stands for. In order, each is in terms of those before it."""
    numbers: Sequence[tuple[Term, Term]]
    """Each dividend, and the same in its digits."""

    @staticmethod
    def of(access: TermAccess, place: Cell, prover: Prover) -> Touch:
        touch = Touch(access, place, access.facts, {}, ())
        while division := touch._next_division():
            if not prover.shows(touch.facts, at_least(division.args[1], ONE)):
                break
            touch = touch._with_digits(*division.args)
        return touch

    def _next_division(self) -> Term | None:
        own = {*self.variables} - {*self.access.lanes}
        divisions = [part for part in subterms(self.place.coordinates) if part.kind in (Kind.FLOORDIV, Kind.MOD)]
        uniform = [part for part in divisions if not part.level and part.free.isdisjoint(self.access.lanes)]
        return next((part for part in uniform if not own.isdisjoint(part.args[0].free)), None)

    def _with_digits(self, number: Term, divisor: Term) -> Touch:
        high, low = (symbol(f"{name}{len(self.numbers)}") for name in ("quotient", "remainder"))
        named = {op(Kind.FLOORDIV, number, divisor): high, op(Kind.MOD, number, divisor): low}
        spelt = total([product([high, divisor]), low])
        facts = conjuncts(*[rewrite(fact, named) for fact in self.facts], equal(number, spelt), inside(low, divisor))
        place = self.place._replace(coordinates=[rewrite(own, named) for own in self.place.coordinates])
        return Touch(self.access, place, facts, {**self.digits, **named}, [*self.numbers, (number, spelt)])

    @property
    def variables(self) -> list[Term]:
        return [*self.access.programs, *self.digits.values(), *self.access.turns, *self.access.lanes]

    def in_digits(self, term: Term) -> Term:
        for division, digit in self.digits.items():
            term = rewrite(term, {division: digit})
        return term

    def _writer_at(self, coordinates: Sequence[Term]) -> dict[Term, Term]:
        generic = {symbol(f"coordinate{k}"): own for k, own in enumerate(coordinates)}
        found = solved([*zip(self.place.coordinates, generic, strict=True), *self.numbers[::-1]], self.variables)
        return {own: replace(value, generic) for own, value in found.items()}

    def writer_of(self, index: Sequence[Term]) -> dict[Term, Term]:
        """A guess at the variables with which it touches this element."""
        return self._writer_at(self.place.grouping.merged(index))

    def is_only_writer(self) -> Term:
        """That the guess finds its very variables. Then no other values of them touch the element."""
        return conjunction(equal(own, guess) for own, guess in self._writer_at(self.place.coordinates).items())

    def reaches(self, index: Sequence[Term]) -> Term:
        """That it does touch the element with those variables."""
        is_there = map(equal, self.place.coordinates, self.place.grouping.merged(index), strict=True)
        return replace(conjunction([*self.facts, *is_there]), self.writer_of(index))

    @cached_property
    def _others(self) -> dict[Term, Term]:
        return {own: symbol(f"other {own.payload}") for own in self.variables}

    def meeting(self, other: Touch) -> list[Term]:
        """That this, and the other with variables of its own, touch one element."""
        ours, theirs = self.place, other.place
        is_alike = ours.grouping == theirs.grouping
        sides = [
            place.coordinates if is_alike else [offset_of(place.coordinates, place.grouping.strides)]
            for place in (ours, theirs)
        ]
        same = [equal(a, replace(b, other._others)) for a, b in zip(*sides, strict=True)]
        return [*self.facts, *[replace(fact, other._others) for fact in other.facts], *same]

    def same(self, variables: Sequence[Term]) -> Term:
        """That the other of a meeting has the same values of these."""
        return conjunction(equal(own, self._others[own]) for own in variables)
