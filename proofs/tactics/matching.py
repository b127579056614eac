"""Guesses which point of some loops makes two terms read the same elements."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice, permutations, product

from opsem.proofs.core.facts import equal, root
from opsem.proofs.core.sums import SumLoop
from opsem.proofs.tactics.solving import first_point, intricacy, solve
from opsem.spec.simplify import replace
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import Kind, Term, subterms

MOST_PAIRINGS = 4


def _reads(terms: Sequence[Term], looped: set[Term]) -> dict[object, list[Term]]:
    """By what they read. Those inside a sum, as of a score, count only if no other is of a real that a loop moves."""
    found: dict[object, list[Term]] = defaultdict(list)
    parts = list(subterms(terms, lambda term: term.kind not in (Kind.LAMBDA, Kind.AT)))
    if not any(_is_moved(part, looped) for part in parts):
        parts += [part for part in subterms(terms) if part.level and _is_moved(part, looped) and _is_listed(part)]
    for term in parts:
        if term.sort.is_scalar and term.kind in (Kind.AT, Kind.READ, Kind.APPLY):
            # A size or coordinate that no loop moves says nothing about the loops.
            if term.kind is Kind.AT and term.sort is INT and looped.isdisjoint(term.args[1].free):
                continue
            found[term.kind, root(term).payload if root(term).kind is Kind.CALL else root(term)].append(term)
    return found


def _is_moved(term: Term, looped: set[Term]) -> bool:
    return term.kind in (Kind.AT, Kind.READ, Kind.APPLY) and term.sort is REAL and not looped.isdisjoint(term.free)


def _is_listed(read: Term) -> bool:
    return read.kind is Kind.READ and read.args[0].kind is Kind.VAR and read.args[1].kind is Kind.LIST


def pairings(a: Sequence[Term], b: Sequence[Term], loops: Sequence[SumLoop]) -> Iterator[list[Term]]:
    """Ways to say that two groups of terms read the same elements."""
    ours, theirs = (_reads(terms, {loop.variable for loop in loops}) for terms in (a, b))
    options = [
        [list(zip(ours[key], order, strict=False)) for order in islice(permutations(theirs[key]), MOST_PAIRINGS)]
        for key in ours
        if key in theirs
    ]
    for chosen in islice(product(*options), MOST_PAIRINGS):
        pairs = [pair for group in chosen for pair in group]
        yield [claim for pair in pairs for claim in _same_place(*pair)]


def _same_place(a: Term, b: Term) -> list[Term]:
    """Coordinates that an inner sum binds are left out."""
    if not a.level and not b.level:
        return [equal(x, y) for x, y in zip(_place(a), _place(b), strict=True)]
    coordinates = zip(a.args[1].args, b.args[1].args, strict=False) if _is_listed(a) and _is_listed(b) else ()
    return [equal(x, y) for x, y in coordinates if not x.level and not y.level]


def _place(read: Term) -> tuple[Term, ...]:
    """Where a read looks. In a list of tensors, that includes which tensor."""
    source = read.args[0]
    return (*source.args[1:], *read.args[1:]) if read.kind is Kind.READ and source.kind is Kind.AT else read.args[1:]


def points(loops: Sequence[SumLoop], equations: list[Term], others: Sequence[SumLoop]) -> list[Term]:
    """A guess at each loop's point, written in the other loops. The simplest is taken first."""
    unknowns = {loop.variable: loop.domain for loop in loops}
    guesses = [(given, value) for given in unknowns if (value := solve(given, unknowns, equations))]
    values: dict[Term, Term] = {}
    while unknowns:
        guesses = [(given, value) for given, value in guesses if given in unknowns]
        if values:
            guesses += [(given, value) for given in unknowns if (value := solve(given, unknowns, equations))]
        if guesses:
            given, value = min(guesses, key=lambda guess: intricacy(guess[1]))
        else:
            given = next(iter(unknowns))
            used = {part for known in values.values() for part in known.free}
            spare = [loop for loop in others if loop.variable not in used and loop.domain.sort is given.sort]
            spare.sort(key=lambda loop: loop.domain is not unknowns[given])
            value = spare[0].point if spare else first_point(unknowns[given])
        values[given] = value
        equations = [replace(equation, {given: value}) for equation in equations]
        unknowns = {key: replace(known, {given: value}) for key, known in unknowns.items() if key is not given}
    return [values[loop.variable] for loop in loops]
