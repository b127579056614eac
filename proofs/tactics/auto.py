"""The tactic that every goal is given: take it apart, and try the cheap means first."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import combinations

from opsem.proofs.kernel.calculus import identity
from opsem.proofs.kernel.facts import (
    Fact,
    KernelError,
    alike,
    congruence,
    conjunction,
    decide,
    for_all_intro,
    rewriting,
    root,
    unfolded,
    unfolding,
    within,
    witness,
)
from opsem.proofs.kernel.theorems import specialisation
from opsem.proofs.tactics.arithmetic import is_product, multiples
from opsem.proofs.tactics.cutting import cuts_of
from opsem.proofs.tactics.maxima import Plan, by_maxima
from opsem.proofs.tactics.regrouping import by_regrouping
from opsem.proofs.tactics.saturation import Lemmas, Saturation
from opsem.proofs.tactics.summation import Summation
from opsem.proofs.theorems.arithmetic import multiple_order
from opsem.spec.simplify import call, conjuncts, implies, op, rewrite
from opsem.spec.sorts import BOOL, REAL
from opsem.spec.terms import FALSE, TRUE, Kind, Term, subterms

_FIRST_ROUNDS, _LAST_ROUNDS = 2, 3
_LINEAR_STEPS, _CURVED_STEPS = 2_000_000, 100_000
_MOST_HINTS = 600
_MOST_NESTING = 3
_MOST_READS = 16
# Work is counted in facts handed to Z3, not in seconds, so that an outcome does not depend on the machine.
_QUERY_WORK, _MOST_WORK = 20, 40_000

_SPREADS = (Kind.ADD, Kind.NEG, Kind.WHERE)

Hypotheses = tuple[Term, ...]


def _has(term: Term, *kinds: Kind) -> bool:
    return any(part.kind in kinds for part in subterms([term]))


def _multiplies_out(term: Term) -> bool:
    is_real_product = term.kind in (Kind.MUL, Kind.DIV) and term.sort is REAL
    return term.kind is Kind.SUM or (is_real_product and any(arg.kind in _SPREADS for arg in term.args))


def _speaks_of_values(claim: Term) -> bool:
    return any(part.sort is REAL for part in subterms([claim]))


def _is_open_to(term: Term) -> bool:
    return term.kind is not Kind.LAMBDA


def _smaller_goals(goal: Term) -> Plan | None:
    """An equation of values by cases, or two reads of one tensor by their indices."""
    if goal.kind in (Kind.EQ, Kind.LE) and goal.args[0].sort is REAL:
        a, b = goal.args
        for test in (side.args[0] for side in goal.args if side.kind is Kind.WHERE):
            cases = [(test, TRUE), (op(Kind.NOT, test), FALSE)]
            facts = [rewriting(test, truth, goal) for _, truth in cases]
            return [implies(case, rewrite(goal, {test: truth})) for case, truth in cases], facts
        if a.kind is b.kind is Kind.READ and a.args[0] is b.args[0]:
            return [alike(a, b)], [congruence(a, b)]
    return None


class Auto:
    def __init__(self, lemmas: Lemmas) -> None:
        self.lemmas = lemmas
        self.done: dict[tuple[Hypotheses, Term, bool], Fact | None] = {}
        self.background = 0
        """How many of the hypotheses came with the goal. The others were taken out of it."""
        self.nesting = 0
        self.work = 0
        self.tried: dict[str, None] = {}
        """The means that were used, for the report on a goal that is stuck."""

    def __call__(self, hypotheses: Hypotheses, goal: Term, is_guess: bool = False) -> Fact | None:
        self.background = len(hypotheses)
        return self._show(hypotheses, goal, is_guess)

    def _show(self, hypotheses: Hypotheses, goal: Term, is_guess: bool = False) -> Fact | None:
        key = hypotheses, goal, is_guess
        if key not in self.done:
            self.done[key] = self._prove(*key)
        return self.done[key]

    def _prove(self, hypotheses: Hypotheses, goal: Term, is_guess: bool) -> Fact | None:
        parts = [part for part in conjuncts(goal) if part not in hypotheses]
        if not parts:
            return decide(hypotheses, goal)
        if self.work > _MOST_WORK:
            self.tried["more work, up to the limit"] = None
            return None
        if goal.kind is Kind.AND:
            plain = [part for part in parts if not _has(part, Kind.ALL, Kind.SUM, Kind.FLOORDIV, Kind.MOD)]
            if len(plain) < len(goal.args):
                return self._each(
                    hypotheses, goal, [conjunction(plain), *[p for p in parts if p not in plain]], is_guess
                )
        if goal.kind in (Kind.ALL, Kind.EVERY):
            point = witness(goal)
            placed = conjuncts(conjunction([*hypotheses, within(goal, point)]))
            body = self._show(placed, call(goal.args[-1], point), is_guess)
            return body and for_all_intro(goal, body)
        if goal.kind is Kind.EQ and goal.args[0].sort is BOOL and _has(goal, Kind.ALL):
            return self._each(hypotheses, goal, [implies(*goal.args), implies(*goal.args[::-1])], is_guess)
        if goal.kind is Kind.OR:
            premises = [op(Kind.NOT, part) for part in goal.args[:-1]]
            last = self._show(conjuncts(conjunction([*hypotheses, *premises])), goal.args[-1], is_guess)
            return last and decide(hypotheses, goal, [last])
        calls = [part for part in subterms([goal], _is_open_to) if part.kind is Kind.CALL and part.sort.is_scalar]
        if goal.kind is Kind.EQ and (
            calls := [part for part in calls if self.lemmas.unfolds(part.payload[0]) and _has(unfolded(part), Kind.SUM)]
        ):
            opened = self._show(hypotheses, rewrite(goal, {part: unfolded(part) for part in calls}), is_guess)
            if opened:
                return decide(hypotheses, goal, [opened, *map(unfolding, calls)])
        if plan := by_regrouping(goal, self.lemmas, lambda claim: self._show(hypotheses, claim, True)):
            self.tried["regrouping the axes that a reshape changes"] = None
            return self._each(hypotheses, goal, plan[0], is_guess, plan[1])
        if goal.kind is Kind.EQ and goal.args[0].sort is not BOOL and any(map(_multiplies_out, subterms([goal]))):
            return self._sums(hypotheses, goal, is_guess)
        if (plan := by_maxima(goal)) and (proof := self._each(hypotheses, goal, plan[0], is_guess, plan[1])):
            return proof
        return self._leaf(hypotheses, goal, is_guess)

    def _each(
        self, hypotheses: Hypotheses, goal: Term, parts: list[Term], is_guess: bool, facts: Sequence[Fact] = ()
    ) -> Fact | None:
        proofs = [*facts]
        for part in parts:
            proof = self._show(hypotheses, part, is_guess)
            if proof is None:
                return None
            proofs.append(proof)
        return decide(hypotheses, goal, proofs)

    def _sums(self, hypotheses: Hypotheses, goal: Term, is_guess: bool) -> Fact | None:
        if not self.nesting and any(_has(hypothesis, Kind.SUM) for hypothesis in hypotheses):
            found = Saturation(self.lemmas, hypotheses, goal, self.background)
            found.widen()
            if proof := self._rounds(found, goal, _FIRST_ROUNDS):
                return proof
        if self.nesting < _MOST_NESTING:
            self.tried["multiplying sums out and matching them"] = None
            summation = Summation(hypotheses, lambda claim, guess: self._show(hypotheses, claim, guess or is_guess))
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
        found = Saturation(self.lemmas, hypotheses, goal, self.background)
        cuts = cuts_of(list(found.terms), self.lemmas, lambda claim: self._show(hypotheses, claim, True))
        if proof := self._rounds(found, goal, _FIRST_ROUNDS):
            return proof
        if is_guess:
            return None
        if parts := _smaller_goals(goal):
            self.tried["cases"] = None
            # Each case gets every means below, so they would add nothing here but for a hypothesis about values.
            proof = self._each(hypotheses, goal, parts[0], is_guess, parts[1])
            if proof or not any(map(_speaks_of_values, hypotheses)):
                return proof
        if proof := self._with_equal_reads(hypotheses, goal):
            return proof
        found.widen()
        return self._rounds(found, goal, _LAST_ROUNDS, eager=True) or self._by_cuts(hypotheses, goal, cuts)

    def _by_cuts(self, hypotheses: Hypotheses, goal: Term, cuts: Iterable[list[Fact]]) -> Fact | None:
        for cut in cuts:
            self.tried["cutting shapes in two"] = None
            found = Saturation(self.lemmas, hypotheses, goal, self.background)
            found.take(cut)
            if proof := self._rounds(found, goal, _LAST_ROUNDS):
                return proof
        return None

    def _with_equal_reads(self, hypotheses: Hypotheses, goal: Term) -> Fact | None:
        """Finds, one pair at a time, which reads are the same, and gives those one spelling."""
        reads = [
            part for part in subterms([goal], _is_open_to) if part.kind is Kind.READ and root(part).kind is Kind.VAR
        ]
        same: dict[Term, Term] = {}
        facts: list[Fact] = []
        for first, second in combinations(reads if len(reads) <= _MOST_READS else [], 2):
            is_open = first.args[0] is second.args[0] and first not in same and second not in same
            if is_open and (proof := self._show(hypotheses, alike(first, second), True)):
                same[second] = first
                facts += [proof, congruence(first, second)]
        return self._each(hypotheses, goal, [rewrite(goal, same)], False, facts) if same else None

    def _rounds(self, found: Saturation, goal: Term, rounds: int, eager: bool = False) -> Fact | None:
        hypotheses, was_wide = found.hypotheses, False
        for number in range(rounds):
            if self.work > _MOST_WORK:
                self.tried["more work, up to the limit"] = None
                break
            is_new, wide = found.step(eager), number >= 1
            self.work += len(found.terms) // 4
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
        theorem = self.lemmas.theorem(lemma) if pairs and self.lemmas.may_use(multiple_order) else None
        return [specialisation(theorem, dict(zip(lemma.variables, pair, strict=True))) for pair in pairs if theorem]

    def _identity(self, hypotheses: Hypotheses, goal: Term) -> Fact | None:
        if goal.kind is not Kind.EQ or goal.args[0].sort is not REAL or not _has(goal, Kind.MATH, Kind.DIV):
            return None
        self.tried["SymPy"] = None
        fact = identity(*goal.args)
        defined = fact and self._show(hypotheses, conjunction(fact.hypotheses))
        return fact and defined and decide(hypotheses, goal, [fact, defined])
