"""Finds the points at which to try a ∀: those that make a read in its body a read that is already there."""

from collections.abc import Iterator
from functools import lru_cache

from opsem.proofs.tactics.solving import solve
from opsem.spec.simplify import call, op, point_of
from opsem.spec.sorts import INDEX, INT
from opsem.spec.terms import Kind, Term, subterms, variable

type Slot = tuple[object, ...]
"""A place where an argument stands: the positions of one sequence, one axis of one tensor, and so on."""


def _family(term: Term) -> object:
    """What terms must share for their arguments to be worth comparing."""
    if term.kind in (Kind.AT, Kind.SHAPE):
        return term.kind, _family(term.args[0])
    if term.kind is Kind.APPLY:
        return term.args[0]
    if term.kind is Kind.CALL:
        return term.payload, *[arg for arg in term.args if arg.sort.parts]
    return term.kind if term.kind is Kind.RECURSE else term


def slots_of(term: Term, bound: Term | None = None) -> Iterator[tuple[Slot, Term]]:
    """With `bound`, the term is a pattern in that variable."""
    if term.kind in (Kind.AT, Kind.READ, Kind.APPLY):
        family, arguments = _family(term.args[0]), term.args[1:]
    elif term.kind in (Kind.FLOORDIV, Kind.MOD) and term.args[1].kind is not Kind.CONST:
        family, arguments = term.args[1], term.args[:1]
    elif term.kind is Kind.CALL:
        family, arguments = _family(term), tuple(arg for arg in term.args if arg.sort is INT)
    else:
        return
    for position, argument in enumerate(arguments):
        others = (*arguments[:position], *arguments[position + 1 :])
        # Without this, a law of a function of several arguments would be tried at every mix of them.
        is_pinned = term.kind is Kind.APPLY and others and not any(o.level or bound in o.free for o in others)
        if is_pinned:
            yield (term.kind, family, position, others), argument
        if not (is_pinned and bound):
            yield (term.kind, family, position), argument
        if argument.kind is Kind.LIST and term.kind is Kind.READ:
            yield from (((family, axis), coordinate) for axis, coordinate in enumerate(argument.args))


@lru_cache(maxsize=1 << 12)
def patterns_of(claim: Term) -> tuple[Term, list[tuple[Slot, Term]]]:
    """A name for a ∀'s variable, and the arguments in its body that are written in that alone."""
    bound = variable("bound", claim.args[-1].sort.parts[0])
    body = call(claim.args[-1], point_of(bound, claim.args[0]) if claim.kind is Kind.ALL else bound)
    found = [pair for term in subterms([body], lambda term: bound in term.free) for pair in slots_of(term, bound)]
    return bound, [
        (slot, pattern) for slot, pattern in dict.fromkeys(found) if bound in pattern.free and not pattern.level
    ]


@lru_cache(maxsize=1 << 14)
def matched(claim: Term, pattern: Term, ground: Term) -> Term | None:
    bound = patterns_of(claim)[0]
    domain = claim.args[0] if claim.kind is Kind.ALL else None
    if pattern is bound or (domain and pattern is point_of(bound, domain)):
        return ground
    if bound.sort not in (INT, INDEX) or (pattern.kind is Kind.AT and bound.sort is INT):
        return None
    return solve(bound, {bound: domain}, [op(Kind.EQ, pattern, ground)])
