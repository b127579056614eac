"""Gathers, round by round, the facts that the terms of a goal call for."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import product

from opsem.proofs.core import facts as rules
from opsem.proofs.core.facts import Fact, root
from opsem.proofs.core.kinks import is_never_negative
from opsem.proofs.core.sums import expansion
from opsem.proofs.core.theorems import call_congruence, call_length, specialisation
from opsem.proofs.tactics.arithmetic import is_product
from opsem.proofs.tactics.instances import Slot, matched, patterns_of, slots_of
from opsem.proofs.tactics.plans import Lemmas
from opsem.proofs.tactics.solving import first_point, solve
from opsem.proofs.tactics.triggers import bindings
from opsem.proofs.theorems.arithmetic import prefix_sum_bound
from opsem.spec.simplify import call, minus, op, over
from opsem.spec.sorts import BOOL, INDEX, INT
from opsem.spec.terms import (
    FALSE,
    FOLDS,
    ONE,
    TRUE,
    Kind,
    Term,
    conjuncts,
    outside_binders,
    subterms,
    zero_of,
)

_MOST_FACTS = 1_500
_MOST_UNROLLED = 16
_SMALL_FAMILY = 4


@lru_cache(maxsize=1 << 12)
def _heads(term: Term) -> frozenset[object]:
    """The tensors, sequences and functions that a fold's body takes values from."""
    kinds = (Kind.READ, Kind.APPLY, Kind.CALL, Kind.MATH)
    return frozenset(
        part.payload or root(part) for part in subterms([term.args[1]]) if part.kind in kinds and part.level
    )


class Saturation:
    def __init__(self, lemmas: Lemmas, hypotheses: tuple[Term, ...], goal: Term, background: int) -> None:
        self.lemmas = lemmas
        self.facts: dict[Term, Fact] = {}
        self.terms: dict[Term, None] = {}
        """Every closed term met so far, in order."""
        self.fresh: list[Term] = []
        self.signs: set[tuple[Term, bool]] = set()
        self.universals: list[Term] = []
        self.witnesses: list[tuple[Term, Term]] = []
        """Each with its domain."""
        self.given = {part for hypothesis in hypotheses for part in _universals(hypothesis)}
        self.arguments: dict[Slot, dict[Term, None]] = defaultdict(dict)
        self.kin: dict[object, list[Term]] = defaultdict(list)
        self.tried: set[tuple[object, ...]] = set()
        self.hypotheses = hypotheses
        self.is_contradiction = goal is FALSE
        """Then the goal names no point, so each ∀ is also tried at its first."""
        self.sought = set(goal.args if goal.kind is Kind.NOT else ())
        """The ∀s that an ∃ in the goal denies, and those that bound a maximum."""
        self.original: set[Term] = set()
        """The terms that were there from the start."""
        self._claim(goal, False)
        sums = [term for term in self.terms if term.kind is Kind.SUM]
        if goal.kind is not Kind.EQ and len(sums) == 2 and sums[0].args[1].sort is sums[1].args[1].sort:
            self.take([rules.sum_order(*sums), rules.sum_order(*sums[::-1])])
        # At first only the goal, and the premises that were taken from it, say which terms matter.
        for position, hypothesis in enumerate(hypotheses):
            for part in [hypothesis] if position >= background else _universals(hypothesis):
                self._claim(part, True)
        self.original |= self.terms.keys()

    def widen(self) -> None:
        """Let the terms of all the hypotheses call for facts."""
        for hypothesis in self.hypotheses:
            self._claim(hypothesis, True)
        self.original |= self.terms.keys()

    def take(self, facts: Iterable[Fact]) -> None:
        """Facts whose terms matter as much as the goal's."""
        for fact in facts:
            self.add(fact)
        self.original |= self.terms.keys()

    def add(self, fact: Fact, scanned: Term | None = None) -> None:
        """`scanned` is the part of the claim that is news."""
        if fact.claim not in self.facts and len(self.facts) < _MOST_FACTS:
            self.facts[fact.claim] = fact
            self._claim(scanned or fact.claim, True)

    def _claim(self, claim: Term, holds: bool) -> None:
        """Note a predicate that the solver may have to take as true, or as false."""
        if (claim, holds) in self.signs:
            return
        self.signs.add((claim, holds))
        if claim.kind in (Kind.AND, Kind.OR, Kind.NOT):
            for part in claim.args:
                self._claim(part, holds != (claim.kind is Kind.NOT))
            return
        self._term(claim)
        if claim.kind in (Kind.ALL, Kind.EVERY):
            if holds:
                self.universals.append(claim)
            elif claim not in self.hypotheses:
                point = rules.witness(claim)
                self.witnesses.append((point, claim.args[0]))
                self.facts[rules.fails_at_witness(claim).claim] = rules.fails_at_witness(claim)
                self._claim(rules.within(claim, point), True)
                self._claim(call(claim.args[-1], point), False)

    def _term(self, term: Term) -> None:
        if term in self.terms:
            return
        self.terms[term] = None
        for part in _closed_parts(term):
            if part.sort is BOOL:
                self._claim(part, True)
                self._claim(part, False)
            else:
                self._term(part)
        self.fresh.append(term)
        for slot, argument in slots_of(term):
            self.arguments[slot][argument] = None

    def step(self, eager: bool) -> bool:
        """One round. With `eager`, also unfold what the goal and hypotheses fold. Says if it found anything."""
        before = len(self.facts)
        if eager:
            for term in [term for term in self.terms if term in self.original and rules.can_unfold(term)]:
                self.add(rules.unfolding(term))
        if any(term.kind is Kind.CALL for term in self.terms):
            self._lemmas()
        fresh, self.fresh = self.fresh, []
        for term in fresh:
            self._axioms(term)
            if term.args and term.args[0].kind is Kind.CONST:  # a short fold is unrolled at once
                fresh += [new for new in self.fresh if new.kind is term.kind]
                self.fresh = [new for new in self.fresh if new.kind is not term.kind]
        arguments = {slot: list(found) for slot, found in self.arguments.items()}
        witnesses = self.witnesses[:]
        for claim in self.universals:  # it grows as nested ones are opened
            for point in (*self._points(claim, arguments, witnesses), *(self._ends(claim) if eager else ())):
                if (claim, point) not in self.tried and len(self.facts) < _MOST_FACTS:
                    self.tried.add((claim, point))
                    self.add(rules.for_all_elim(claim, point), rules.instance(claim, point))
        return len(self.facts) > before

    def _ends(self, claim: Term) -> Iterator[Term]:
        """What is asked to exist, or reaches a maximum, is often at one end, or where an equation holds."""
        is_sought = claim in self.sought
        if claim.kind is Kind.ALL and (self.is_contradiction or is_sought):
            yield first_point(claim.args[0])
        if claim.kind is Kind.ALL and is_sought and claim.args[0].sort is INT:
            bound = patterns_of(claim)[0]
            tests = [part for part in subterms([call(claim.args[1], bound)]) if part.kind is Kind.EQ and not part.level]
            yield minus(claim.args[0], ONE)
            yield from filter(None, [solve(bound, {bound: claim.args[0]}, [test]) for test in tests])

    def _points(
        self, claim: Term, arguments: dict[Slot, list[Term]], witnesses: list[tuple[Term, Term]]
    ) -> Iterator[Term]:
        bound, patterns = patterns_of(claim)
        matches = [matched(claim, pattern, ground) for slot, pattern in patterns for ground in arguments.get(slot, ())]
        yield from filter(None, matches)
        domain = claim.args[0] if claim.kind is Kind.ALL else None
        if any(matches):
            yield from (point for point, source in witnesses if source is domain and bound.sort is INDEX)
            return
        # A ∀ over the axes that matches nothing is about other sequences. Any other may still say something.
        if bound.sort is INT and any(slot[0] is Kind.AT for slot, _ in patterns):
            return
        for point, source in witnesses:
            if point.sort is bound.sort and (source is domain or bound.sort is INDEX or not patterns):
                yield point
        if domain and (claim not in self.given or bound.sort is INDEX):
            yield first_point(domain)

    def _axioms(self, term: Term) -> None:
        if term.kind in _AXIOMS:
            _AXIOMS[term.kind](self, term)
        if rules.can_unfold(term) and term.args[0].kind is Kind.CONST and term.args[0].payload <= _MOST_UNROLLED:
            self.add(rules.unfolding(term))
        elif (family := _family(term)) is not None:
            self._pairs(term, family)

    def _maximum(self, term: Term) -> None:
        self.add(rules.extreme(term))
        self.sought.update(conjuncts(rules.extreme(term).claim)[:1])

    def _sum(self, term: Term) -> None:
        if is_never_negative(term):
            self.add(rules.sum_sign(term))
        if _is_count(term):
            every = over(Kind.SUM, term.args[0], lambda _: term.args[1].body.args[1])
            self.add(rules.sum_order(term, every))
            self.add(expansion(every)[1], TRUE)
        if term.sort is INT and term.args[0].sort is INT:
            self._prefixes(term)

    def _application(self, term: Term) -> None:
        if term.sort.is_seq:
            self.add(rules.natural_length(term))

    def _length(self, term: Term) -> None:
        (seq,) = term.args
        if seq.kind is Kind.CALL and (theorem := self.lemmas.theorem(seq.payload[0])):
            self.add(call_length(theorem, seq))

    def _call(self, term: Term) -> None:
        body = rules.unfolded(term)
        if body.kind is Kind.SUM and not body.args[1].body.level:  # every term is the same
            self.add(rules.unfolding(term), TRUE)
            self.add(expansion(body)[1], TRUE)
        elif term in self.original and self._wants_body(term):
            self.add(rules.unfolding(term))
            self.original.update(part for part in subterms([rules.unfolded(term)]) if rules.can_unfold(part))

    def _prefixes(self, term: Term) -> None:
        """Of two sums of the same terms, one is a part of the other."""
        family = self.kin[term.args[1]]
        others = [other for other in family if self.original.issuperset((term, other))]
        family.append(term)
        for whole, part in [pair for other in others for pair in ((term, other), (other, term))]:
            if fact := self.lemmas.instance(prefix_sum_bound, op(Kind.SEQ, *whole.args), part.args[0]):
                self.add(fact)

    def _wants_body(self, term: Term) -> bool:
        """A product or a count that is spelt out can only meet a folded one once that is spelt out too."""
        if self.lemmas.unfolds(term.payload[0]):
            return True
        body = rules.unfolded(term)
        is_fold = body.kind in (Kind.PRODUCT, Kind.SUM)
        return is_fold and any(known.kind is body.kind and known.sort is INT for known in self.original)

    def _cases(self, claim: Term) -> None:
        """Arithmetic on an axis that may be a special one is spelt out for that axis, and for the others."""
        parts = outside_binders(claim)
        tests = (part.args[0] for part in parts if part.kind is Kind.WHERE and part.args[0].kind is Kind.EQ)
        test = next((test for test in tests if test.args[0].kind is Kind.WITNESS), None)
        if test and any(map(is_product, parts)):
            for fact in (rules.rewriting(test.args[0], test.args[1], claim), rules.rewriting(test, FALSE, claim)):
                self.add(fact)

    def _is_relevant(self, pair: Iterable[Term], family: list[Term]) -> bool:
        """In a large family, two terms that both turned up on the way are not compared."""
        small = _SMALL_FAMILY * (1 if family[0].kind is Kind.CALL else 3)
        return len(family) <= small or not self.original.isdisjoint(pair)

    def _pairs(self, term: Term, key: object) -> None:
        for other in self.kin[key]:
            if len(self.facts) >= _MOST_FACTS or not self._is_relevant((term, other), self.kin[key]):
                continue
            if term.kind is Kind.CALL:
                theorem = self.lemmas.theorem(term.payload[0])
                if theorem and any(a is not b and a.sort.parts for a, b in zip(term.args, other.args, strict=True)):
                    self.add(call_congruence(theorem, other, term))
            elif term.kind in FOLDS or not all(map(_is_spelt_out, (*term.args[1:], *other.args[1:]))):
                self.add(rules.congruence(other, term))
        self.kin[key].append(term)

    def _lemmas(self) -> None:
        calls: dict[object, list[Term]] = defaultdict(list)
        for term in self.terms:
            if term.kind is Kind.CALL:
                calls[term.payload].append(term)
        for lemma in self.lemmas.automatic:
            for group in lemma.triggers:
                for found in product(*[calls[pattern.payload] for pattern in group]):
                    values = bindings(group, found)
                    key = (lemma, frozenset(found))
                    is_relevant = len(found) == 1 or self._is_relevant(found, calls[found[0].payload])
                    if values and is_relevant and len(set(found)) == len(found) and key not in self.tried:
                        self.tried.add(key)
                        if theorem := self.lemmas.theorem(lemma):
                            self.add(specialisation(theorem, values))


_AXIOMS: dict[Kind, Callable[[Saturation, Term], None]] = {
    **dict.fromkeys((Kind.EQ, Kind.LT, Kind.LE), Saturation._cases),
    Kind.MAX: Saturation._maximum,
    Kind.SUM: Saturation._sum,
    Kind.APPLY: Saturation._application,
    Kind.LEN: Saturation._length,
    Kind.CALL: Saturation._call,
}


def _family(term: Term) -> object:
    """What two terms must share to be equal by congruence. None if there is no such rule for this one."""
    if term.kind in (Kind.READ, Kind.APPLY) and root(term).kind is Kind.VAR:
        return term.args[0]
    if term.kind in FOLDS and term.kind is not Kind.ALL:
        return term.kind, term.sort, term.args[0].sort, _heads(term)
    if term.kind is Kind.CALL:
        return term.payload, *[arg for arg in term.args if arg.sort.is_function]
    return None


def _universals(claim: Term) -> list[Term]:
    if claim.kind in (Kind.AND, Kind.OR):
        return [found for part in claim.args for found in _universals(part)]
    return [claim] if claim.kind in (Kind.ALL, Kind.EVERY) else []


@lru_cache(maxsize=1 << 16)
def _closed_parts(term: Term) -> tuple[Term, ...]:
    """The largest closed terms inside a term."""
    if term.kind in (Kind.ALL, Kind.EVERY):
        return ()
    inside = subterms(term.args, lambda part: part.level > 0 or part.kind is Kind.LAMBDA)
    return tuple(part for part in inside if not part.level and part.kind is not Kind.LAMBDA)


def _is_spelt_out(argument: Term) -> bool:
    """Z3 compares such arguments unaided."""
    return argument.sort.is_scalar or argument.kind is Kind.LIST


def _is_count(term: Term) -> bool:
    """A sum of one number where something holds, and otherwise of 0."""
    if term.kind is not Kind.SUM or term.args[1].body.kind is not Kind.WHERE:
        return False
    _, then, otherwise = term.args[1].body.args
    return then.kind is Kind.CONST and otherwise is zero_of(term.sort)
