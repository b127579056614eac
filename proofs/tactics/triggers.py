"""Matches the calls that trigger a lemma against those in a goal."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import permutations

from opsem.proofs.core.facts import normal
from opsem.spec.simplify import at, length, sequence
from opsem.spec.terms import Kind, Term, subterms

type Values = dict[Term, Term]


@lru_cache(maxsize=1 << 14)
def bindings(patterns: tuple[Term, ...], found: tuple[Term, ...]) -> Values | None:
    """Values for a lemma's parameters. Lengths are not compared: the lemma's hypotheses see to them."""
    wanted = frozenset().union(*[pattern.free for pattern in patterns])
    matches = _each([normal(pattern) for pattern in patterns], found, {})
    return next((values for values in matches if wanted.issubset(values)), None)


def _each(patterns: Sequence[Term], terms: Sequence[Term], values: Values) -> Iterator[Values]:
    if not patterns:
        yield values
        return
    for more in _match(patterns[0], terms[0], values):
        yield from _each(patterns[1:], terms[1:], more)


def _match(pattern: Term, term: Term, values: Values) -> Iterator[Values]:
    pattern = _whole(pattern)
    if pattern.kind is Kind.VAR:
        if pattern.sort is term.sort and not term.level and values.get(pattern, term) is term:
            yield {**values, pattern: term}
    elif not pattern.args:
        yield from [values] if pattern is term else []
    elif _is_about_lengths(pattern):
        yield values
    elif pattern.kind is Kind.SEQ and term.kind is Kind.SEQ:
        yield from _match(pattern.args[1], term.args[1], values)
    elif (pattern.kind, pattern.payload, len(pattern.args)) == (term.kind, term.payload, len(term.args)):
        commutes = pattern.kind in (Kind.ADD, Kind.MUL) and len(term.args) <= 3
        for args in permutations(term.args) if commutes else [term.args]:
            yield from _each(pattern.args, args, values)


@lru_cache(maxsize=1 << 10)
def _whole(pattern: Term) -> Term:
    """The parameter, if the pattern only spells out its elements."""
    spelt = {sequence(length(given), partial(at, given)): given for given in pattern.free if given.sort.is_seq}
    return spelt.get(pattern, pattern)


@lru_cache(maxsize=1 << 10)
def _is_about_lengths(pattern: Term) -> bool:
    kinds = {part.kind for part in subterms([pattern])}
    return pattern.sort.is_scalar and Kind.LEN in kinds and kinds.isdisjoint((Kind.AT, Kind.CALL))
