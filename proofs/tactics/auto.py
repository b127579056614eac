"""The tactic that every goal is given: take it apart, and try the cheap means first."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from opsem.proofs.core.calculus import identity
from opsem.proofs.core.facts import (
    Fact,
    RuleError,
    conjunction,
    decide,
    equal,
    for_all_intro,
    within,
    witness,
)
from opsem.proofs.tactics.arithmetic import bounds_a_factor, is_product, multiples
from opsem.proofs.tactics.bounding import by_bounds
from opsem.proofs.tactics.choices import without_idle_choices
from opsem.proofs.tactics.comparing import by_clearing, by_terms, orders_in
from opsem.proofs.tactics.congruence import by_congruence, like_parts
from opsem.proofs.tactics.cutting import cuts_of
from opsem.proofs.tactics.digits import by_digits
from opsem.proofs.tactics.inducting import by_induction
from opsem.proofs.tactics.maxima import by_maxima
from opsem.proofs.tactics.opening import by_opening
from opsem.proofs.tactics.plans import Guess, Hypotheses, Lemmas, Plan, rewritten
from opsem.proofs.tactics.reductions import Reductions, needs_normalising
from opsem.proofs.tactics.regrouping import by_regrouping
from opsem.proofs.tactics.saturation import Saturation
from opsem.proofs.tactics.signs import by_signs
from opsem.proofs.tactics.solving import intricacy
from opsem.proofs.tactics.splitting import by_axes, by_equal_reads, by_guards, by_values
from opsem.proofs.tactics.summation import Summation
from opsem.proofs.theorems.arithmetic import multiple_order
from opsem.spec.simplify import call, implies, op
from opsem.spec.sorts import BOOL, REAL
from opsem.spec.terms import Kind, Term, conjuncts, contains, subterms
from opsem.spec.work import at_most, work_left

_FIRST_ROUNDS, _LAST_ROUNDS = 2, 3
_LINEAR_STEPS, _CURVED_STEPS = 2_000_000, 100_000
_MOST_HINTS = 600
_MOST_NESTING = 3
_NORMALISING_SHARE = 0.8
_BOUNDING_WORK = 200_000
_DOUBTFUL_WORK, _ASIDE_SHARE = 700_000, 0.15
"""The work after which a proof counts as long, and the share of what is left that a plan on the side may take."""


def _multiplies_out(term: Term) -> bool:
    is_real_product = term.kind in (Kind.MUL, Kind.DIV) and term.sort is REAL
    spreads = any(arg.kind in (Kind.ADD, Kind.NEG, Kind.WHERE) for arg in term.args)
    return term.kind is Kind.SUM or (is_real_product and spreads)


def _speaks_of_values(claim: Term) -> bool:
    return any(part.sort is REAL for part in subterms([claim]))


def _equates_reals(claim: Term) -> bool:
    return any(part.kind is Kind.EQ and part.args[0].sort is REAL for part in subterms([claim]))


class Auto:
    """A goal that is only a guess, such as a side condition of a plan that may be wrong, gets little effort."""

    def __init__(self, lemmas: Lemmas, doubt: Callable[[], None] | None = None) -> None:
        """`doubt` is called once, if the proof grows long. It may raise, and so end the attempt."""
        self.lemmas, self.doubt = lemmas, doubt
        self.done: dict[tuple[Hypotheses, Term, bool], Fact | None] = {}
        self.background = 0
        """How many of the hypotheses came with the goal. The others were taken out of it."""
        self.nesting = 0
        self.may_induct = True
        self.reductions = Reductions(lemmas, partial(self._show, is_guess=True), self._show)
        self.normal_forms: set[Term] = set()
        """The goals whose reductions have been normalised."""
        self.work_at_start: float | None = None
        self.tried: dict[str, None] = {}
        """The means that were used, for the report on a goal that is stuck."""

    def __call__(self, hypotheses: Hypotheses, goal: Term, is_guess: bool = False) -> Fact | None:
        self.background = len(hypotheses)
        return self._show(hypotheses, goal, is_guess)

    def _show(self, hypotheses: Hypotheses, goal: Term, is_guess: bool = False) -> Fact | None:
        key = hypotheses, goal, is_guess
        if key not in self.done:
            self.done[key] = self._taken_apart(*key)
        return self.done[key]

    def _guess(self, hypotheses: Hypotheses) -> Guess:
        return partial(self._show, hypotheses, is_guess=True)

    def _doubt_if_long(self) -> None:
        self.work_at_start = self.work_at_start or work_left()
        if self.doubt and self.work_at_start - work_left() > _DOUBTFUL_WORK:
            doubt, self.doubt = self.doubt, None
            doubt()

    def _follow(self, hypotheses: Hypotheses, goal: Term, is_guess: bool, plan: Plan | None) -> Fact | None:
        if plan is None:
            return None
        proofs = [*plan[1]]
        for part in plan[0]:
            proof = self._show(hypotheses, part, is_guess)
            if proof is None:
                return None
            proofs.append(proof)
        return decide(hypotheses, goal, proofs)

    def _taken_apart(self, hypotheses: Hypotheses, goal: Term, is_guess: bool) -> Fact | None:
        follow = partial(self._follow, hypotheses, goal, is_guess)
        parts = [part for part in conjuncts(goal) if part not in hypotheses]
        if not parts:
            return decide(hypotheses, goal)
        self._doubt_if_long()
        if goal.kind is Kind.AND:
            plain = [
                part for part in parts if not contains(part, Kind.ALL, Kind.SUM, Kind.MAX, Kind.FLOORDIV, Kind.MOD)
            ]
            if len(plain) < len(goal.args):
                return follow(([conjunction(plain), *[part for part in parts if part not in plain]], []))
        if goal.kind in (Kind.ALL, Kind.EVERY):
            point = witness(goal)
            placed = conjuncts(conjunction([*hypotheses, within(goal, point)]))
            body = self._show(placed, call(goal.args[-1], point), is_guess)
            return body and for_all_intro(goal, body)
        if goal.kind is Kind.EQ and goal.args[0].sort is BOOL and contains(goal, Kind.ALL):
            return follow(([implies(*goal.args), implies(*goal.args[::-1])], []))
        if goal.kind is Kind.OR:
            premises = [op(Kind.NOT, part) for part in goal.args[:-1]]
            last = self._show(conjuncts(conjunction([*hypotheses, *premises])), goal.args[-1], is_guess)
            return last and decide(hypotheses, goal, [last])
        if proof := self._normalised(hypotheses, goal, is_guess) or self._by_signs(hypotheses, goal):
            return proof
        if goal.kind is Kind.EQ and goal.args[0].sort is not BOOL:
            proof = self._equation(hypotheses, goal, is_guess)
        else:
            proof = follow(by_maxima(goal)) or self._leaf(hypotheses, goal, is_guess)
        is_last_resort = self.may_induct and not (proof or is_guess or self.nesting)
        return self._by_induction(hypotheses, goal) if is_last_resort else proof

    def _normalised(self, hypotheses: Hypotheses, goal: Term, is_guess: bool) -> Fact | None:
        if goal in self.normal_forms:
            return None
        is_side_goal = is_guess or self.nesting > 0
        with suppress(RuleError), at_most(_NORMALISING_SHARE * work_left()):
            first = None if is_side_goal or goal.kind is not Kind.EQ else without_idle_choices(hypotheses, goal)
            is_needed = first or needs_normalising(goal, is_side_goal)
            if is_needed and (plan := self.reductions.plan(hypotheses, goal, first)):
                self.tried["writing loops and blocks as plain sums"] = None
                self.normal_forms.add(plan[0][-1])
                # With a loop left in it, an induction on the goal as it was may do better.
                with at_most(work_left() * (0.5 if contains(plan[0][-1], Kind.RECURSE) else 1)):
                    return self._follow(hypotheses, goal, is_guess, plan)
        return None

    def _by_signs(self, hypotheses: Hypotheses, goal: Term) -> Fact | None:
        proofs = (self._follow(hypotheses, goal, True, plan) for plan in by_signs(goal, self.lemmas))
        return next(filter(None, proofs), None)

    def _by_digits(self, hypotheses: Hypotheses, goal: Term, is_guess: bool) -> Fact | None:
        plan = by_digits(hypotheses, goal, self.lemmas, partial(self._show, is_guess=True))
        if plan and plan[0] and intricacy(plan[0][0]) >= intricacy(goal):
            # Digits that only respell a division part it from the hypotheses, and from the sum that it indexes.
            return None if contains(goal, Kind.SUM) else self._follow(hypotheses, goal, True, plan)
        return self._follow(hypotheses, goal, is_guess, plan)

    def _by_like_parts(self, hypotheses: Hypotheses, goal: Term) -> Fact | None:
        for a, b in like_parts(goal):
            if same := self._aside(hypotheses, equal(a, b), "matching inner sums", ([equal(a, b)], [])):
                rest, facts = rewritten(goal, [(a, b)])
                return self._follow(hypotheses, goal, False, ([rest], [same, *facts]))
        return None

    def _aside(self, hypotheses: Hypotheses, goal: Term, means: str, plan: Plan) -> Fact | None:
        """A plan that is often a dead end has its own allowance, so that it cannot starve the other means."""
        self.tried[means] = None
        helper = Auto(self.lemmas)
        helper.background, helper.may_induct = self.background, False
        with at_most(_ASIDE_SHARE * work_left()):
            return helper._follow(hypotheses, goal, False, plan)
        return None

    def _by_induction(self, hypotheses: Hypotheses, goal: Term) -> Fact | None:
        proofs = (
            self._aside(hypotheses, goal, "induction on the number of terms", plan) for plan in by_induction(goal)
        )
        return next(filter(None, proofs), None)

    def _equation(self, hypotheses: Hypotheses, goal: Term, is_guess: bool) -> Fact | None:
        follow = partial(self._follow, hypotheses, goal, is_guess)
        if proof := follow(by_opening(goal, self.lemmas.unfolds)):
            return proof
        if proof := self._follow(hypotheses, goal, True, by_congruence(goal)):
            return proof
        if plan := by_regrouping(goal, self.lemmas, self._guess(hypotheses)):
            self.tried["regrouping the axes that a reshape changes"] = None
            return follow(plan)
        if contains(goal, Kind.SUM, Kind.MAX) and (plan := by_axes(goal)):
            return follow(plan)
        if any(map(_multiplies_out, subterms([goal]))):
            if is_guess or self.nesting:
                return self._sums(hypotheses, goal, is_guess)
            proof = self._by_digits(hypotheses, goal, False) or self._by_like_parts(hypotheses, goal)
            return proof or self._sums(hypotheses, goal, False)
        return follow(by_maxima(goal)) or self._leaf(hypotheses, goal, is_guess)

    def _sums(self, hypotheses: Hypotheses, goal: Term, is_guess: bool) -> Fact | None:
        if not self.nesting and any(contains(hypothesis, Kind.SUM) for hypothesis in hypotheses):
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
            except RuleError as refusal:
                self.tried[str(refusal)] = None
            finally:
                self.nesting -= 1
        return None if self.nesting else self._leaf(hypotheses, goal, is_guess)

    def _leaf(self, hypotheses: Hypotheses, goal: Term, is_guess: bool) -> Fact | None:
        if not conjuncts(goal):
            return decide(hypotheses, goal)
        follow, guess = partial(self._follow, hypotheses, goal, is_guess), self._guess(hypotheses)
        if proof := self._by_digits(hypotheses, goal, is_guess):
            return proof
        if not is_guess and (proof := self._by_bounds(hypotheses, goal)):
            return proof
        self.tried["instances of the hypotheses and of the library's lemmas"] = None
        found = Saturation(self.lemmas, hypotheses, goal, self.background)
        cuts = cuts_of(list(found.terms), self.lemmas, guess)
        proof = self._rounds(found, goal, _FIRST_ROUNDS)
        if not proof and bounds_a_factor(hypotheses, goal):
            proof = self._decide(hypotheses, goal, [], False)
        if proof or is_guess:
            return proof
        if proof := self._by_guards(hypotheses, goal) or self._by_rearranging(hypotheses, goal):
            return proof
        if plan := by_values(goal):
            self.tried["cases"] = None
            # Each case gets every means below, so they add nothing here but for a hypothesis about values.
            if (proof := follow(plan)) or not any(map(_speaks_of_values, hypotheses)):
                return proof
        if proof := follow(by_equal_reads(goal, guess)):
            return proof
        found.widen()
        proof = self._rounds(found, goal, _LAST_ROUNDS, eager=True) or self._by_cuts(hypotheses, goal, cuts)
        return proof or self._identity(hypotheses, goal) or self._by_orders(found, goal)

    def _by_bounds(self, hypotheses: Hypotheses, goal: Term) -> Fact | None:
        with at_most(min(_BOUNDING_WORK, work_left() / 2)):
            return by_bounds(hypotheses, goal, self.lemmas)
        return None

    def _by_guards(self, hypotheses: Hypotheses, goal: Term) -> Fact | None:
        """Only where more is known of the reals than their algebra, which multiplying out has already used."""
        is_known = any(part.payload == "sin" for part in subterms([goal])) or any(map(_equates_reals, hypotheses))
        if not (is_known and goal.kind is Kind.EQ and goal.args[0].sort is REAL):
            return None
        with at_most(_ASIDE_SHARE * work_left()):
            return by_guards(hypotheses, goal, partial(self._show, is_guess=True))
        return None

    def _by_orders(self, met: Saturation, goal: Term) -> Fact | None:
        facts = [fact for fact in orders_in(met.terms, goal) if fact.claim not in met.facts]
        if not facts:
            return None
        found = Saturation(self.lemmas, met.hypotheses, goal, self.background)
        found.take(facts)
        return self._rounds(found, goal, _LAST_ROUNDS, eager=True)

    def _by_rearranging(self, hypotheses: Hypotheses, goal: Term) -> Fact | None:
        with suppress(RuleError):
            if plan := by_clearing(goal, self.lemmas) or by_terms(goal):
                return self._aside(hypotheses, goal, "clearing divisors, and comparing sums term by term", plan)
        return None

    def _by_cuts(self, hypotheses: Hypotheses, goal: Term, cuts: Iterable[list[Fact]]) -> Fact | None:
        for facts in cuts:
            self.tried["cutting shapes in two"] = None
            found = Saturation(self.lemmas, hypotheses, goal, self.background)
            found.take(facts)
            if proof := self._rounds(found, goal, _LAST_ROUNDS):
                return proof
        return None

    def _rounds(self, found: Saturation, goal: Term, rounds: int, eager: bool = False) -> Fact | None:
        hypotheses, was_wide = found.hypotheses, False
        for number in range(rounds):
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

    def _decide(self, hypotheses: Hypotheses, goal: Term, facts: list[Fact], linear: bool) -> Fact | None:
        return decide(hypotheses, goal, facts, linear, _LINEAR_STEPS if linear else _CURVED_STEPS)

    def _hints(self, found: Saturation, wide: bool) -> list[Fact]:
        pairs = multiples(found.terms, wide)[:_MOST_HINTS]
        return [fact for pair in pairs if (fact := self.lemmas.instance(multiple_order, *pair))]

    def _identity(self, hypotheses: Hypotheses, goal: Term) -> Fact | None:
        if goal.kind is not Kind.EQ or goal.args[0].sort is not REAL or not contains(goal, Kind.MATH, Kind.DIV):
            return None
        self.tried["SymPy"] = None
        fact = identity(*goal.args)
        return fact and self._follow(hypotheses, goal, False, ([conjunction(fact.hypotheses)], [fact]))
