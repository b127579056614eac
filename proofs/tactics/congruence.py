"""Two sides that are built alike, and differ only in how they spell indices, are compared part by part."""

from collections.abc import Iterator
from functools import lru_cache

from opsem.proofs.core.calculus import INCREASING
from opsem.proofs.core.facts import alike, congruence, equal, root
from opsem.proofs.tactics.choices import without_idle_choices
from opsem.proofs.tactics.plans import Plan
from opsem.proofs.tactics.reductions import needs_normalising
from opsem.spec.primitives import IDENTITIES
from opsem.spec.sorts import REAL
from opsem.spec.terms import FOLDS, Kind, Term, const, contains, subterms

_ARITHMETIC = (Kind.ADD, Kind.MUL, Kind.NEG, Kind.DIV, Kind.MATH, Kind.CAST, Kind.WHERE)
_MOST_PAIRS = 3


@lru_cache(maxsize=1 << 14)
def _form(term: Term) -> object:
    """A real without its indices, sizes and tests."""
    if term.sort is not REAL:
        return None
    if term.kind in FOLDS:
        return term.kind, term.args[0].sort, _form(term.args[1].body)
    if term.kind in _ARITHMETIC:
        return term.kind, term.payload, *map(_form, term.args)
    return root(term) if term.kind is Kind.READ else term


def _is_curved(term: Term) -> bool:
    return term.kind is Kind.DIV or (term.kind is Kind.MATH and term.payload not in IDENTITIES)


def _has_like_sides(claim: Term) -> bool:
    """Multiplying out is the better means for a polynomial, since it also sees a change of variables."""
    if claim.kind is not Kind.EQ or claim.args[0].sort is not REAL or _form(claim.args[0]) != _form(claim.args[1]):
        return False
    curved = [part for part in subterms(claim.args[:1]) if _is_curved(part)]
    return any(part.kind in FOLDS and part.sort is REAL for part in subterms(curved))


def is_best_as_written(hypotheses: tuple[Term, ...], goal: Term) -> bool:
    """Whether multiplying out would hide a sign, that two sides are alike, or that the hypotheses speak of them."""
    parts = list(subterms([goal]))
    equations = [part for part in parts if part.kind is Kind.EQ and part.args[0].sort is REAL]
    is_about_signs = all(equation.args[1] is const(0.0) for equation in equations)
    is_spoken_of = set(filter(_is_curved, parts)).issubset(subterms(hypotheses))
    if needs_normalising(goal, False) or is_about_signs or is_spoken_of or any(map(_has_like_sides, equations)):
        return True
    return without_idle_choices(hypotheses, goal) is not None


def by_congruence(goal: Term) -> Plan | None:
    a, b = goal.args
    if a.kind is b.kind is Kind.MATH and a.payload == b.payload and a.payload in INCREASING:
        return [equal(*a.args, *b.args)], []
    if not _has_like_sides(goal):
        return None
    if goal.args[0].kind in FOLDS:
        return [alike(*goal.args)], [congruence(*goal.args)]
    return [equal(*pair) for pair in dict.fromkeys(_differences(*goal.args))], []


def _differences(a: Term, b: Term) -> Iterator[tuple[Term, Term]]:
    if a.sort is not REAL or a.kind not in _ARITHMETIC:
        yield a, b
    elif a is not b:
        for parts in zip(a.args, b.args, strict=True):
            yield from _differences(*parts)


def _inner_reductions(side: Term) -> list[Term]:
    """The closed reals with a reduction that are divided by, or that a function is taken of, and the maxima."""
    found = []
    for part in subterms([side]):
        if part.kind is Kind.MAX:
            found.append(part)
        elif _is_curved(part) and part.args and part.payload != "exp":
            found.append(part.args[-1])
    return [part for part in dict.fromkeys(found) if part.sort is REAL and not part.level and contains(part, *FOLDS)]


def _sources(term: Term) -> set[Term]:
    return {
        root(part) for part in subterms([term]) if part.sort is REAL and part.kind in (Kind.READ, Kind.AT, Kind.APPLY)
    }


def like_parts(goal: Term) -> list[tuple[Term, Term]]:
    """Parts of the two sides that may be equal, innermost first. Sums round them only cancel once they are one term."""
    left, right = map(_inner_reductions, goal.args)
    pairs = [
        (a, b)
        for a in left
        for b in right
        if a not in right and b not in left and (a, b) != goal.args
        if (a.kind is Kind.MAX) == (b.kind is Kind.MAX) and _sources(a) == _sources(b)
    ]
    return pairs[:_MOST_PAIRS]
