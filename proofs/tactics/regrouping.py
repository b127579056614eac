"""A reshape that splits, merges, adds or drops a few axes, at any rank, is arithmetic on just those axes."""

from collections.abc import Iterator

from opsem.proofs.core.facts import Fact, alike, congruence, conjunction, equal, pruned, rewriting
from opsem.proofs.tactics.cutting import places_in
from opsem.proofs.tactics.plans import Guess, Lemmas, Plan, called, granted, is_call
from opsem.proofs.theorems.positions import numel_regrouped, unflatten_regrouped
from opsem.spec import Claim
from opsem.spec.simplify import call, entries, implies, inside, length, minus, op, over, rewrite, unfold
from opsem.spec.sorts import INDEX, REAL
from opsem.spec.terms import FOLDS, ZERO, Kind, Term, const, make, outside_binders, subterms
from opsem.spec.theory.shapes import append, flatten, numel, unflatten

_WIDTHS = ((0, 1), (1, 0), (1, 2), (2, 1), (1, 3), (3, 1), (2, 2))


def _slice(seq: Term, start: Term, stop: Term) -> Term:
    part = op(Kind.SLICE, seq, start, stop)
    return pruned(part, True, True) if (known := entries(part)) is None else make(Kind.LIST, INDEX, tuple(known))


def _around(seq: Term, place: Term, width: int) -> tuple[Term, Term, Term]:
    end = op(Kind.ADD, place, const(width))
    return _slice(seq, ZERO, place), _slice(seq, place, end), _slice(seq, end, length(seq))


def _regroupings(s: Term, t: Term, guess: Guess) -> Iterator[tuple[Term, Term, Term]]:
    """A place, and the axes that each shape has there, such that the two agree everywhere else."""
    if s is t or guess(equal(s, t)):
        return
    for ours, theirs in _WIDTHS:
        if guess(equal(minus(length(s), const(ours)), minus(length(t), const(theirs)))):
            places = [place for shape in (s, t) for place, _ in places_in(shape)]
            for place in dict.fromkeys([*places, ZERO, minus(length(s), const(ours))]):
                (before, a, after), (front, b, back) = _around(s, place, ours), _around(t, place, theirs)
                fits = inside(place, op(Kind.ADD, minus(length(s), const(ours)), const(1)))
                counts = equal(called(numel, a), called(numel, b))
                if guess(conjunction([fits, counts, equal(before, front), equal(after, back)])):
                    yield place, a, b


def _applied(lemma: Claim, lemmas: Lemmas, guess: Guess, *arguments: Term) -> Fact | None:
    fact = lemmas.instance(lemma, *arguments)
    return fact and granted(fact, guess)


def _is_reshaped(term: Term) -> bool:
    return is_call(term, unflatten) and is_call(term.args[1], flatten)


def _plain_index(reshaped: Term, guess: Guess) -> tuple[Term, tuple[Term, ...]] | None:
    """The index that a reshape reads, and the arguments of the lemma that says so."""
    s, (t, i) = reshaped.args[0], reshaped.args[1].args
    for place, a, b in _regroupings(s, t, guess):
        before, middle, after = _around(i, place, len(b.args))
        regrouped = _slice(called(unflatten, a, called(flatten, b, middle)), ZERO, length(a))
        j = pruned(_joined(_joined(before, regrouped), after), True, True)
        return j, (s, t, place, a, b, i, j)
    return None


def _joined(a: Term, b: Term) -> Term:
    return unfold(make(Kind.CALL, INDEX, (a, b), (append.trace(), 0)))


def _plain_fold(fold: Term, guess: Guess) -> Term:
    return over(fold.kind, fold.args[0], lambda k: _plain(call(fold.args[1], k), guess))


def _plain(term: Term, guess: Guess) -> Term:
    changes = {}
    for part in subterms([term], lambda part: part.kind not in FOLDS):
        if part.kind in FOLDS and not part.level and any(map(_is_reshaped, subterms([part]))):
            changes[part] = _plain_fold(part, guess)
        elif _is_reshaped(part) and not part.level and (found := _plain_index(part, guess)):
            changes[part] = found[0]
    return rewrite(term, changes)


def by_regrouping(goal: Term, lemmas: Lemmas, guess: Guess) -> Plan | None:
    if all(is_call(side, numel) for side in goal.args):
        shapes = [side.args[0] for side in goal.args]
        for regrouping in _regroupings(shapes[0], shapes[1], guess):
            if fact := _applied(numel_regrouped, lemmas, guess, *shapes, *regrouping):
                return [], [fact]
    if goal.args[0].sort is not REAL or not any(map(_is_reshaped, subterms([goal]))):
        return None
    for part in outside_binders(goal):
        if part.kind in (Kind.READ, Kind.SUM, Kind.MAX) and (plain := _plain(part, guess)) is not part:
            same, facts = alike(part, plain), [congruence(part, plain), rewriting(part, plain, goal)]
            for reshaped in filter(_is_reshaped, subterms([part]) if part.kind is Kind.READ else ()):
                found = None if reshaped.level else _plain_index(reshaped, guess)
                if found and (fact := _applied(unflatten_regrouped, lemmas, guess, *found[1])):
                    same, facts = implies(fact.claim, same), [*facts, fact]
            return [same, rewrite(goal, {part: plain})], facts
    return None
