"""The tactic that every goal is given: take it apart, and try the cheap means first."""

from __future__ import annotations

from opsem.proofs.kernel.calculus import identity
from opsem.proofs.kernel.facts import Fact, KernelError, conjunction, decide, for_all_intro, unfolded, unfolding, witness, within
from opsem.proofs.kernel.theorems import specialisation
from opsem.proofs.tactics.arithmetic import is_product, multiples
from opsem.proofs.tactics.cutting import cuts_of
from opsem.proofs.tactics.saturation import Lemmas, Saturation
from opsem.proofs.tactics.summation import Summation
from opsem.proofs.theorems.arithmetic import multiple_order
from opsem.spec.simplify import call, conjuncts, op, rewrite
from opsem.spec.sorts import BOOL, REAL
from opsem.spec.terms import TRUE, Kind, Term, subterms

_GUESS_ROUNDS, _FIRST_ROUNDS, _LAST_ROUNDS = 2, 3, 3
_LINEAR_STEPS, _CURVED_STEPS = 2_000_000, 100_000
_MOST_HINTS = 600
_MOST_NESTING = 3
# Work is counted in facts handed to Z3, not in seconds, so that an outcome does not depend on the machine.
_QUERY_WORK, _MOST_WORK = 20, 60_000

_SPREADS = (Kind.ADD, Kind.NEG, Kind.WHERE)

Hypotheses = tuple[Term, ...]


def _has(term: Term, *kinds: Kind) -> bool:
    return any(part.kind in kinds for part in subterms([term]))


def _multiplies_out(term: Term) -> bool:
    is_real_product = term.kind in (Kind.MUL, Kind.DIV) and term.sort is REAL
    return term.kind is Kind.SUM or (is_real_product and any(arg.kind in _SPREADS for arg in term.args))


def _is_open_to(term: Term) -> bool:
    return term.kind is not Kind.LAMBDA


class Auto:
    def __init__(self, lemmas: Lemmas) -> None:
        self.lemmas = lemmas
        self.done: dict[tuple[Hypotheses, Term, bool], Fact | None] = {}
        self.nesting = 0
        self.work = 0
        self.tried: dict[str, None] = {}
        """The means that were used, for the report on a goal that is stuck."""

    def __call__(self, hypotheses: Hypotheses, goal: Term, is_guess: bool = False) -> Fact | None:
        key = hypotheses, goal, is_guess
        if key not in self.done:
            self.done[key] = self._prove(*key)
        return self.done[key]

    def _prove(self, hypotheses: Hypotheses, goal: Term, is_guess: bool) -> Fact | None:
        parts = [part for part in conjuncts(goal) if part not in hypotheses]
        if not parts:
            return decide(hypotheses, goal)
        if goal.kind is Kind.AND:
            plain = [part for part in parts if not _has(part, Kind.ALL, Kind.SUM, Kind.FLOORDIV, Kind.MOD)]
            if len(plain) < len(goal.args):
                return self._each(hypotheses, goal, [conjunction(plain), *[p for p in parts if p not in plain]], is_guess)
        if goal.kind in (Kind.ALL, Kind.EVERY):
            point = witness(goal)
            placed = conjuncts(conjunction([*hypotheses, within(goal, point)]))
            body = self(placed, call(goal.args[-1], point), is_guess)
            return body and for_all_intro(goal, body)
        if goal.kind is Kind.OR:
            premises = [op(Kind.NOT, part) for part in goal.args[:-1]]
            last = self(conjuncts(conjunction([*hypotheses, *premises])), goal.args[-1], is_guess)
            return last and decide(hypotheses, goal, [last])
        calls = [part for part in subterms([goal], _is_open_to) if part.kind is Kind.CALL and part.sort.is_scalar]
        if goal.kind is Kind.EQ and (calls := [part for part in calls if self.lemmas.unfolds(part.payload[0]) and _has(unfolded(part), Kind.SUM)]):
            opened = self(hypotheses, rewrite(goal, {part: unfolded(part) for part in calls}), is_guess)
            if opened:
                return decide(hypotheses, goal, [opened, *map(unfolding, calls)])
        if goal.kind is Kind.EQ and goal.args[0].sort is not BOOL and any(map(_multiplies_out, subterms([goal]))):
            return self._sums(hypotheses, goal, is_guess)
        return self._leaf(hypotheses, goal, is_guess)

    def _each(self, hypotheses: Hypotheses, goal: Term, parts: list[Term], is_guess: bool) -> Fact | None:
        proofs = []
        for part in parts:
            proof = self(hypotheses, part, is_guess)
            if proof is None:
                return None
            proofs.append(proof)
        return decide(hypotheses, goal, proofs)

    def _sums(self, hypotheses: Hypotheses, goal: Term, is_guess: bool) -> Fact | None:
        if self.nesting < _MOST_NESTING:
            self.tried["multiplying sums out and matching them"] = None
            summation = Summation(hypotheses, lambda claim, guess: self(hypotheses, claim, guess or is_guess))
            self.nesting += 1
            try:
                if proof := summation.equation(goal, lambda rest: self._leaf(hypotheses, rest, is_guess)):
                    return proof
            except KernelError as refusal:
                self.tried[str(refusal)] = None
            finally:
                self.nesting -= 1
        return None if self.nesting else self._leaf(hypotheses, goal, is_guess)

    def _leaf(self, hypotheses: Hypotheses, goal: Term, is_guess: bool) -> Fact | None:
        if goal is TRUE:
            return decide(hypotheses, goal)
        return self._saturate(hypotheses, goal, is_guess) or (None if is_guess else self._identity(hypotheses, goal))

    def _decide(self, hypotheses: Hypotheses, goal: Term, facts: list[Fact], linear: bool) -> Fact | None:
        self.work += _QUERY_WORK + len(facts) * (1 if linear else 2)
        return decide(hypotheses, goal, facts, linear, _LINEAR_STEPS if linear else _CURVED_STEPS)

    def _saturate(self, hypotheses: Hypotheses, goal: Term, is_guess: bool) -> Fact | None:
        self.tried["instances of the hypotheses and of the library's lemmas"] = None
        found = Saturation(self.lemmas, hypotheses, goal)
        cuts = cuts_of([] if is_guess else list(found.terms), self.lemmas)
        proof = self._rounds(found, goal, _GUESS_ROUNDS if is_guess else _FIRST_ROUNDS)
        while not proof and (cut := next(cuts, None)):
            self.tried["cutting shapes in two"] = None
            split = Saturation(self.lemmas, hypotheses, goal)
            for fact in cut:
                split.add(fact)
            proof = self._rounds(split, goal, _FIRST_ROUNDS)
        if not proof and not is_guess:
            found = Saturation(self.lemmas, hypotheses, goal)
            found.widen()
            proof = self._rounds(found, goal, _LAST_ROUNDS, eager=True)
        return proof

    def _rounds(self, found: Saturation, goal: Term, rounds: int, eager: bool = False) -> Fact | None:
        hypotheses, was_wide = found.hypotheses, False
        for number in range(rounds):
            if self.work > _MOST_WORK:
                self.tried["more work, up to the limit"] = None
                break
            is_new, wide = found.step(eager), number >= 1
            facts = list(found.facts.values())
            if (is_new or not number) and (proof := self._decide(hypotheses, goal, facts, True)):
                return proof
            if any(map(is_product, found.terms)) and (is_new or not was_wide):
                self.tried["facts about products and quotients"] = None
                hints, was_wide = self._hints(found, wide), wide
                proof = self._decide(hypotheses, goal, facts + hints, True) if hints else None
                if proof := proof or self._decide(hypotheses, goal, facts, False):
                    return proof
        return None

    def _hints(self, found: Saturation, wide: bool) -> list[Fact]:
        pairs = multiples(found.terms, wide)[:_MOST_HINTS]
        lemma = multiple_order.trace()
        theorem = self.lemmas.theorem(lemma) if pairs and self.lemmas.may_use(lemma) else None
        return [specialisation(theorem, dict(zip(lemma.variables, pair, strict=True))) for pair in pairs if theorem]

    def _identity(self, hypotheses: Hypotheses, goal: Term) -> Fact | None:
        if goal.kind is not Kind.EQ or goal.args[0].sort is not REAL or not _has(goal, Kind.MATH, Kind.DIV):
            return None
        self.tried["SymPy"] = None
        fact = identity(*goal.args)
        defined = fact and self(hypotheses, conjunction(fact.hypotheses))
        return fact and defined and decide(hypotheses, goal, [fact, defined])
