"""Guesses the value of an unknown integer or index from equations, by undoing what was done to it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from dataclasses import replace as change

from opsem.proofs.core.facts import conjunction
from opsem.proofs.tactics.plans import called, is_call
from opsem.spec.polynomials import as_term, difference, divided, polynomial, scaled
from opsem.spec.simplify import at, call, inside, length, minus, op, replace, sequence
from opsem.spec.sorts import INT
from opsem.spec.terms import ONE, ZERO, Kind, Term, conjuncts, const, subterms, variable
from opsem.spec.theory.segments import nth, occurrences, offset, segment_of
from opsem.spec.theory.shapes import flatten, inverse, unflatten

_AXIS = variable("axis", INT)
"""The position that an equation between sequences speaks of."""

type Unknowns = Mapping[Term, Term | None]
"""Each variable with the count or shape that it lies in, where there is one."""


@dataclass(frozen=True)
class _Hit:
    """The unknown, or its element at `position`, is `value`, given the conditions."""

    position: Term | None
    value: Term
    conditions: tuple[Term, ...]


def first_point(domain: Term) -> Term:
    return ZERO if domain.sort is INT else sequence(length(domain), lambda _: ZERO)


def intricacy(term: Term) -> int:
    return sum(part.kind in (Kind.FLOORDIV, Kind.MOD) for part in subterms([term]))


class _Undoing:
    def __init__(self, wanted: Term, unknowns: Unknowns) -> None:
        self.wanted, self.unknowns = wanted, unknowns
        self.moduli: dict[Term, Term] = {}
        self.digits: dict[Term, dict[Term, _Hit]] = {}

    def is_known(self, term: Term) -> bool:
        return term.free.isdisjoint(self.unknowns)

    def hits(self, equations: Sequence[Term]) -> list[_Hit]:
        found = [hit for equation in equations for hit in self._equation(equation, ())]
        while self.digits:
            # e // d and e % d are digits of e, and give it only together.
            number, digits = self.digits.popitem()
            value = op(Kind.ADD, ZERO, *[op(Kind.MUL, weight, digit.value) for weight, digit in digits.items()])
            hits = self.undo(number, value, next(iter(digits.values())).conditions)
            # A remainder alone gives e only up to a multiple of the modulus.
            modulus = self.moduli.get(number) if list(digits) == [ONE] else None
            found += [change(hit, value=op(Kind.MOD, hit.value, modulus)) if modulus else hit for hit in hits]
        return found

    def _equation(self, claim: Term, conditions: tuple[Term, ...]) -> Iterator[_Hit]:
        if self.wanted not in claim.free:
            return
        if claim.kind is Kind.AND:
            for part in claim.args:
                yield from self._equation(part, conditions)
        elif claim.kind is Kind.ALL and claim.args[0].sort is INT and not conditions:
            yield from self._equation(call(claim.args[1], _AXIS), (inside(_AXIS, claim.args[0]),))
        elif claim.kind is Kind.EQ and claim.args[0].sort is INT:
            yield from self._linear(as_term(difference(*claim.args)), ZERO, conditions)

    def undo(self, term: Term, value: Term, conditions: tuple[Term, ...]) -> Iterator[_Hit]:
        kind, args = term.kind, term.args
        if self.wanted not in term.free:
            return
        if term is self.wanted:
            yield _Hit(None, value, conditions)
        elif kind is Kind.AT:
            yield from self._element(args[0], args[1], value, conditions)
        elif kind is Kind.WHERE:
            for test, branch in zip((args[0], op(Kind.NOT, args[0])), args[1:], strict=True):
                yield from self.undo(branch, value, (*conditions, test) if self.is_known(test) else conditions)
        elif kind in (Kind.ADD, Kind.MUL):
            yield from self._linear(term, value, conditions)
        elif kind in (Kind.FLOORDIV, Kind.MOD) and self.is_known(args[1]):
            number, weight = args[0] if kind is Kind.MOD else term, ONE
            while number.kind is Kind.FLOORDIV:
                number, weight = number.args[0], op(Kind.MUL, weight, number.args[1])
            if kind is Kind.MOD:
                self.moduli[number] = args[1]
            self.digits.setdefault(number, {}).setdefault(weight, _Hit(None, value, conditions))
        elif is_call(term, nth) and self.is_known(args[0]):
            key = at(args[0], value)
            yield from self.undo(args[1], key, conditions)
            yield from self.undo(args[2], called(occurrences, args[0], key, value), conditions)
        elif is_call(term, flatten) and self.is_known(args[0]) and _AXIS not in value.free:
            index = called(unflatten, args[0], value)
            yield from self.undo(at(args[1], _AXIS), at(index, _AXIS), (inside(_AXIS, length(args[0])),))

    def _element(self, seq: Term, position: Term, value: Term, conditions: tuple[Term, ...]) -> Iterator[_Hit]:
        if seq is self.wanted and self.is_known(position):
            yield _Hit(position, value, conditions)
        elif is_call(seq, unflatten) and position is _AXIS and self.is_known(seq.args[0]):
            index = sequence(length(seq), lambda k: replace(value, {_AXIS: k}))
            yield from self.undo(seq.args[1], called(flatten, seq.args[0], index), ())
        elif self.wanted is _AXIS and self.is_known(seq):
            # Only a permutation lists positions.
            undone = seq.args[0] if is_call(seq, inverse) else called(inverse, seq)
            yield from self.undo(position, at(undone, value), conditions)

    def _linear(self, term: Term, value: Term, conditions: tuple[Term, ...]) -> Iterator[_Hit]:
        rest, strides = polynomial(term), {}
        for atom in dict.fromkeys(factor for factors in rest for factor in factors if not self.is_known(factor)):
            cofactor, rest = divided(rest, (atom,))
            strides[atom] = as_term(cofactor)
        if not strides or not all(map(self.is_known, strides.values())):
            return
        value = minus(value, as_term(rest))
        starts = [atom for atom in strides if is_call(atom, offset) and self.is_known(atom.args[0])]
        if starts and len(strides) == 2:  # the start of a segment, and a place in it
            yield from self.undo(starts[0].args[1], called(segment_of, starts[0].args[0], value), conditions)
            return
        if all(sign < 0 for stride in strides.values() for sign in polynomial(stride).values()):
            value, strides = op(Kind.NEG, value), {a: as_term(scaled(polynomial(s), -1)) for a, s in strides.items()}
        for atom, stride in strides.items():
            digit = op(Kind.FLOORDIV, value, stride)
            others = [other for key, other in strides.items() if key is not atom]
            if not all(_is_multiple(stride, other) and stride is not other for other in others):
                # Several unknowns in one sum are the digits of a number in a mixed radix.
                size = self._size(atom)
                if size is None:
                    continue
                digit = op(Kind.MOD, digit, size)
            yield from self.undo(atom, digit, conditions)

    def _size(self, atom: Term) -> Term | None:
        if atom.kind is Kind.WHERE:
            return next(filter(None, map(self._size, atom.args[1:])), None)
        if atom.kind is Kind.MOD and self.is_known(atom.args[1]):
            return atom.args[1]
        domain = self.unknowns.get(atom.args[0] if atom.kind is Kind.AT else atom)
        if domain is None or not self.is_known(domain):
            return None
        return at(domain, atom.args[1]) if atom.kind is Kind.AT else domain


def _is_multiple(a: Term, b: Term) -> bool:
    (factors, coefficient), *more = polynomial(b).items()
    quotient, rest = divided(polynomial(a), factors)
    return not more and not rest and all(c % coefficient == 0 for c in quotient.values())


def _on_axis(hit: _Hit, place: Term | None) -> tuple[Term, Term] | None:
    """The condition and the value of a hit, for the element at `place` or for a scalar."""
    condition = conjunction(hit.conditions)
    located = [] if hit.position is None else [op(Kind.EQ, hit.position, place or ZERO)]
    moves = hit.position is not None and _AXIS in hit.position.free
    clues = located if moves else conjuncts(condition)
    axis = solve(_AXIS, {_AXIS: None}, clues) if any(_AXIS in clue.free for clue in clues) else None
    if axis is None:
        kept = conjunction([*located, *[part for part in hit.conditions if _AXIS not in part.free]])
        return None if _AXIS in hit.value.free or moves else (kept, hit.value)
    condition = conjunction([condition, *([] if moves else located)])
    return replace(condition, {_AXIS: axis}), replace(hit.value, {_AXIS: axis})


def solve(wanted: Term, unknowns: Unknowns, equations: Sequence[Term]) -> Term | None:
    """A value for one unknown that mentions none of them."""
    hits = sorted(_Undoing(wanted, unknowns).hits(equations), key=lambda hit: intricacy(hit.value))
    domain = unknowns[wanted]

    def choose(place: Term | None) -> Term | None:
        options = [option for hit in hits if (option := _on_axis(hit, place))]
        granted = conjuncts(inside(place, length(domain))) if place and domain else ()
        value = None if place is None else ZERO
        for condition, choice in reversed(options):
            condition = conjunction(part for part in conjuncts(condition) if part not in granted)
            value = op(Kind.WHERE, condition, choice, value) if value else choice
        return value if options else None

    if wanted.sort is INT:
        return choose(None)
    if domain is None or choose(const(0)) is None:
        return None
    return sequence(length(domain), lambda k: choose(k) or ZERO)
