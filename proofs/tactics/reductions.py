"""Normalises the reductions of a kernel, innermost first: loops become sums and maxima, and blocks are joined.

Each step is an instance of a theorem in `theorems/loops.py`.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import reduce

from opsem.proofs.core.domains import multiplied_out
from opsem.proofs.core.facts import Fact, RuleError, conjunction, decide, equal, is_state, unfolded, unfolding
from opsem.proofs.core.sums import Expander, Monomial, SumLoop, generalised, nested, written
from opsem.proofs.tactics.plans import Hypotheses, Lemmas, Plan, Prove, rewritten
from opsem.proofs.tactics.rewriting import Equation, Rewriter, Rule, assuming, equation
from opsem.proofs.theorems import loops
from opsem.proofs.theorems.arithmetic import log_undoes_exp
from opsem.spec import Claim
from opsem.spec.polynomials import as_term, difference, scaled
from opsem.spec.simplify import build, call, implies, inside, op, replace, rewrite
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Kind,
    Term,
    bind,
    const,
    contains,
    subterms,
    with_args,
    zero_of,
)

_NOTHING = const(0.0)
_MOST_REWRITTEN = 12
"""Parts that feed each other would be written as sums of each other without end."""


def _function(body: Term, *variables: Term) -> Term:
    return bind(variables, body, build)


def _exp(term: Term) -> Term:
    return build(Kind.MATH, REAL, (term,), "exp")


def _log(term: Term) -> Term:
    return build(Kind.MATH, REAL, (term,), "log")


def _after(state: Term, count: Term) -> Term:
    """The same part of the state, after another number of steps."""
    if state.kind is Kind.RECURSE:
        return op(Kind.RECURSE, count, *state.args[1:])
    return op(state.kind, _after(state.args[0], count), *state.args[1:])


def _recursion(state: Term) -> Term:
    return state if state.kind is Kind.RECURSE else state.args[0]


def _without_zeros(term: Term) -> Term:
    if term.sort is not REAL or term.kind not in (Kind.ADD, Kind.MUL, Kind.NEG, Kind.WHERE):
        return term
    args = tuple(map(_without_zeros, term.args))
    if term.kind is Kind.ADD:
        return reduce(lambda a, b: op(Kind.ADD, a, b), [arg for arg in args if arg is not _NOTHING] or [_NOTHING])
    return _NOTHING if term.kind is not Kind.WHERE and _NOTHING in args else with_args(term, args, build)


def _tests(term: Term) -> list[Term]:
    """The closed conditions that its guards are made of."""
    guards = [part.args[0] for part in subterms([term], _is_no_recursion) if part.kind is Kind.WHERE]
    parts = subterms(guards, lambda part: part.kind in (Kind.AND, Kind.OR, Kind.NOT))
    return [part for part in parts if part.kind in (Kind.EQ, Kind.LT, Kind.LE, Kind.ALL) and not part.level]


def _is_no_recursion(term: Term) -> bool:
    return term.kind is not Kind.RECURSE


class _Step:
    """One part of a loop's state, at the step that a new variable stands for."""

    def __init__(self, state: Term, hypotheses: Hypotheses, guess: Prove) -> None:
        self.state, self.guess = state, guess
        self.loop = SumLoop.of(_recursion(state))
        self.t, self.next = self.loop.variable, op(Kind.ADD, self.loop.variable, ONE)
        self.hypotheses = assuming(hypotheses, inside(self.t, self.loop.domain))
        self.before, self.after = _after(state, self.t), _after(state, self.next)
        self.start = _after(state, ZERO)
        self.facts = [unfolding(self.after)]
        """Together they say that `after` is `value`."""
        self.value = self._stepped(self.after)
        self._settle()
        self._refold()

    def _stepped(self, state: Term) -> Term:
        following = call(_recursion(state).args[2], self.t, _recursion(self.before))
        return following if state.kind is Kind.RECURSE else op(state.kind, following, *state.args[1:])

    def change(self, old: Term, new: Term, fact: Fact) -> None:
        self.facts += [fact, *rewritten(op(Kind.EQ, self.after, self.value), [(old, new)])[1]]
        self.value = rewrite(self.value, {old: new})

    def _settle(self) -> None:
        """Which part this is may be a matter of the hypotheses, as for one element of a vector."""
        for test in _tests(self.value) if self.state.kind is Kind.AT else ():
            is_about_place = self.t not in test.free and self.state.args[1].kind is not Kind.CONST
            if is_about_place and (found := settled(self.hypotheses, test, self.guess)):
                self.change(test, *found)

    def _refold(self) -> None:
        """What the step computes for another part, such as the new maximum, is that part one step later."""
        parts = [part for part in subterms([self.value], _is_no_recursion) if part.kind is Kind.AT and is_state(part)]
        others = [_after(part, self.next) for part in parts if part.args[0] is _recursion(self.before)]
        changes = [(self._stepped(other), other) for other in others if other is not self.after and not other.level]
        for value, other in sorted(changes, key=lambda pair: -len(list(subterms(pair[:1])))):
            is_computed = value.args and not is_state(value) and value in subterms([self.value], _is_no_recursion)
            if is_computed and (found := equation(self.hypotheses, value, other, [unfolding(other)])):
                self.change(value, *found)

    def is_inner_loop(self, term: Term) -> bool:
        return term.kind is Kind.RECURSE and term.sort is REAL and self.before in subterms(term.args[1:2])

    def at(self, term: Term, step: Term) -> Term:
        return replace(term, {self.t: step})

    def for_every_step(self, claim: Term, facts: list[Fact]) -> Fact | None:
        found = decide(self.hypotheses, claim, [*self.facts, *facts])
        return found and generalised(found, self.loop)


def settled(hypotheses: Hypotheses, test: Term, guess: Prove) -> Equation | None:
    for truth, claim in ((FALSE, op(Kind.NOT, test)), (TRUE, test)):
        if fact := guess(hypotheses, claim):
            return equation(hypotheses, test, truth, [fact])
    return None


class Reductions:
    def __init__(self, lemmas: Lemmas, guess: Prove, prove: Prove) -> None:
        self.lemmas, self.guess, self.prove = lemmas, guess, prove
        self.under_way: list[Term] = []
        """The parts of states whose steps are being looked at."""
        self.rewritten: Counter[Term] = Counter()
        """How often each part has been met in the present plan."""

    def plan(self, hypotheses: Hypotheses, goal: Term, first: Plan | None) -> Plan | None:
        """From `first` to the normal form, its last goal. A running maximum comes last, since it mostly cancels."""
        if not self.under_way:
            self.rewritten.clear()
        sides: list[Term] = []
        (claim,), facts = first or ([goal], [])

        def apply(is_wanted: Callable[[Term], bool], rule: Rule) -> None:
            nonlocal claim
            if plan := Rewriter(is_wanted, rule).plan(hypotheses, claim):
                (claim,) = plan[0]
                facts.extend(plan[1])

        apply(self._is_loop, self._summed)
        apply(_is_guarded, self._unguarded)
        if _NOTHING not in (goal.args[0] if goal.kind is Kind.NOT else goal).args or goal.kind is Kind.EQ:
            apply(_is_blocked, self._joined)
        is_as_it_was = claim is goal and contains(goal, Kind.RECURSE)  # an induction needs it so
        if not is_as_it_was and claim.kind is Kind.EQ and claim.args[0].sort is REAL:
            plain, tidied = multiplied_out(claim)
            if claim is not goal or (plain is not goal and all(self.guess(hypotheses, h) for h in tidied.hypotheses)):
                claim, sides, facts = plain, list(tidied.hypotheses), [*facts, tidied]
        apply(self._is_loop, self._maximum)
        return None if claim is goal else ([*sides, claim], facts)

    def _is_loop(self, term: Term) -> bool:
        return (
            term.sort in (INT, REAL) and is_state(term) and (term.level > 0 or _after(term, ONE) not in self.under_way)
        )

    def _by_lemma(
        self,
        hypotheses: Hypotheses,
        old: Term,
        new: Term,
        lemma: Claim,
        arguments: list[Term],
        facts: list[Fact | None],
    ) -> Equation | None:
        facts = [*facts, self.lemmas.instance(lemma, *arguments)]
        return equation(hypotheses, old, new, list(filter(None, facts))) if all(facts) else None

    def _summed(self, hypotheses: Hypotheses, state: Term) -> Equation | None:
        self.rewritten[_after(state, ONE)] += 1
        if self.rewritten[_after(state, ONE)] > _MOST_REWRITTEN:
            raise RuleError("the parts of a state feed each other")
        step = _Step(state, hypotheses, self.guess)
        self.under_way.append(_after(state, ONE))
        try:
            # An inner loop may start from this one's state.
            if found := Rewriter(step.is_inner_loop, self._summed).converted(step.hypotheses, step.value):
                step.change(step.value, *found)
            if step.before not in subterms([step.value], _is_no_recursion):
                return self._last_step(hypotheses, state)
            found = self._accumulated(hypotheses, step) or self._rescaled(hypotheses, step)
            return found or self._logarithmic(hypotheses, step)
        finally:
            self.under_way.pop()

    def _last_step(self, hypotheses: Hypotheses, state: Term) -> Equation | None:
        """Of a part that no earlier step matters to, such as the length of a list."""
        new = unfolded(state)
        return None if any(map(is_state, subterms([new]))) else Equation(new, unfolding(state))

    def _accumulated(self, hypotheses: Hypotheses, step: _Step) -> Equation | None:
        state, count = step.state, step.loop.domain
        term = _without_zeros(rewrite(step.value, {step.before: zero_of(state.sort)}))
        every = step.for_every_step(equal(step.after, op(Kind.ADD, step.before, term)), [])
        if every is None:
            return None
        lemma = loops.accumulation_is_sum if state.sort is REAL else loops.integer_accumulation_is_sum
        total = nested(Kind.SUM, [step.loop], term)
        facts = [every, self.guess(hypotheses, op(Kind.LE, ZERO, count))]
        if step.t not in term.free:
            product = op(Kind.MUL, count if state.sort is INT else build(Kind.CAST, REAL, (count,)), term)
            facts.append(self.guess(hypotheses, equal(total, product)))
            total = product
        new = _without_zeros(op(Kind.ADD, step.start, total))
        return self._by_lemma(
            hypotheses, state, new, lemma, [_function(step.before, step.t), _function(term, step.t), count], facts
        )

    def _rescaled(self, hypotheses: Hypotheses, step: _Step) -> Equation | None:
        if step.state.sort is not REAL:
            return None
        expand, t, count = Expander(defined=True), step.t, step.loop.domain
        kept = [m for m in expand(step.value) if step.before in subterms([m.term], _is_no_recursion)]
        if not kept or any((step.before, 1) not in m.powers or m.loops for m in kept):
            return None
        scale = _integrating_factor(kept, step)
        if scale is None:
            return None
        # A start of -inf for the maximum drops the state at the first step.
        guard = conjunction(kept[0].guards)
        state = op(Kind.WHERE, guard, step.before, _NOTHING)
        scaled_next = op(Kind.MUL, step.value, step.at(scale, step.next))
        term = written(m for m in expand(scaled_next) if (step.before, 1) not in m.powers)
        gap = op(Kind.ADD, scaled_next, op(Kind.NEG, op(Kind.ADD, op(Kind.MUL, state, scale), term)))
        vanishes = self._vanishes(step.hypotheses, gap)
        if vanishes is None:
            return None
        claim = equal(
            op(Kind.MUL, step.at(state, step.next), step.at(scale, step.next)),
            op(Kind.ADD, op(Kind.MUL, state, scale), term),
        )
        spelt = rewritten(claim, [(step.at(state, step.next), step.value)])[1]
        every = step.for_every_step(claim, [vanishes, *spelt])
        first = op(Kind.MUL, step.at(state, ZERO), step.at(scale, ZERO))
        total, last = op(Kind.ADD, first, nested(Kind.SUM, [step.loop], term)), step.at(scale, count)
        new = op(Kind.DIV, _without_zeros(total), last)
        has_begun = step.at(guard, count)
        sides = [op(Kind.LE, ZERO, count), implies(has_begun, op(Kind.NOT, equal(last, _NOTHING)))]
        facts = [every, self.prove(hypotheses, conjunction(sides)), self.guess(hypotheses, has_begun)]
        if facts[-1] is None:
            facts[-1], new = unfolding(step.state), op(Kind.WHERE, has_begun, new, step.start)
        facts += rewritten(equal(step.state, op(Kind.DIV, total, last)), [(total, _without_zeros(total))])[1]
        arguments = [*[_function(part, t) for part in (state, scale, term)], count]
        return self._by_lemma(hypotheses, step.state, new, loops.rescaled_accumulation, arguments, facts)

    def _logarithmic(self, hypotheses: Hypotheses, step: _Step) -> Equation | None:
        """A state that is kept as a logarithm: its exponential accumulates."""
        if not any(part.payload == "log" for part in subterms([step.value], _is_no_recursion)):
            return None
        before, after, count = _exp(step.before), _exp(step.value), step.loop.domain
        term = written(m for m in Expander(defined=True)(after) if m.term is not before)
        gap = op(Kind.ADD, after, op(Kind.NEG, op(Kind.ADD, before, term)))
        if step.before in subterms([term]) or (vanishes := self._vanishes(step.hypotheses, gap)) is None:
            return None
        every = step.for_every_step(equal(_exp(step.after), op(Kind.ADD, before, term)), [vanishes])
        new = _log(op(Kind.ADD, _exp(step.start), nested(Kind.SUM, [step.loop], term)))
        facts = [every, self.guess(hypotheses, op(Kind.LE, ZERO, count))]
        facts.append(self.lemmas.instance(log_undoes_exp, step.state))
        arguments = [_function(before, step.t), _function(term, step.t), count]
        return self._by_lemma(hypotheses, step.state, new, loops.accumulation_is_sum, arguments, facts)

    def _vanishes(self, hypotheses: Hypotheses, gap: Term) -> Fact | None:
        left, tidied = multiplied_out(gap)
        facts = [self.prove(hypotheses, claim) for claim in (equal(left, _NOTHING), conjunction(tidied.hypotheses))]
        return decide(hypotheses, equal(gap, _NOTHING), [tidied, *filter(None, facts)]) if all(facts) else None

    def _maximum(self, hypotheses: Hypotheses, state: Term) -> Equation | None:
        if state.sort is not REAL:
            return None
        step = _Step(state, hypotheses, self.guess)
        count, t = step.loop.domain, step.t
        later = rewrite(step.value, {op(Kind.LE, t, ZERO): FALSE})  # a start of -inf leaves this test behind
        rivals = [
            other
            for part in subterms([later], _is_no_recursion)
            if (part.payload == "maximum" or part.kind in (Kind.LT, Kind.LE)) and step.before in part.args
            for other in part.args
            if other is not step.before
        ]
        if len(set(rivals)) != 1:
            return None
        term = rivals[0]
        guards = [
            found
            for test in _tests(step.value)
            if test.kind is Kind.ALL and (found := settled(step.hypotheses, test, self.guess))
        ]
        for first in dict.fromkeys([step.start, step.at(term, ZERO)]):
            so_far = op(Kind.WHERE, equal(t, ZERO), first, step.before)
            claim = equal(step.after, build(Kind.MATH, REAL, (so_far, term), "maximum"))
            at_start = rewritten(claim, [(t, ZERO)])[1]
            facts = [*[found.fact for found in guards], *at_start, unfolding(_after(state, ONE))]
            if every := step.for_every_step(claim, facts):
                new = nested(Kind.MAX, [step.loop], term)
                new = new if first is step.at(term, ZERO) else build(Kind.MATH, REAL, (first, new), "maximum")
                arguments = [_function(step.before, t), first, _function(term, t), count]
                shown = [every, self.guess(hypotheses, op(Kind.LE, ONE, count))]
                return self._by_lemma(hypotheses, state, new, loops.running_maximum, arguments, shown)
        return None

    def _unguarded(self, hypotheses: Hypotheses, choice: Term) -> Equation | None:
        for test in filter(_is_about_ranges, _tests(op(Kind.WHERE, choice.args[0], ONE, ZERO))):
            if found := settled(hypotheses, test, self.guess):
                new = op(Kind.WHERE, rewrite(choice.args[0], {test: found.new}), *choice.args[1:])
                return equation(hypotheses, choice, new, [found.fact])
        return None

    def _joined(self, hypotheses: Hypotheses, total: Term) -> Equation | None:
        outer = SumLoop.of(total)
        body = call(total.args[1], outer.variable)
        if body.kind is Kind.SUM and outer.variable not in body.args[0].free and body.args[0].sort is INT:
            inner = SumLoop.of(body)
            tile = call(body.args[1], inner.variable)
            for block, lane in ((outer, inner), (inner, outer)):
                if found := self._blocks_joined(hypotheses, total, tile, block, lane):
                    return found
        for end, tests in _masks(body, outer.variable):
            term = _without_zeros(rewrite(body, dict.fromkeys(tests, TRUE)))
            masked = op(Kind.WHERE, op(Kind.LT, outer.variable, end), term, _NOTHING)
            if _without_zeros(rewrite(body, dict.fromkeys(tests, FALSE))) is _NOTHING:
                sides = [inside(end, op(Kind.ADD, outer.domain, ONE)), _everywhere([outer], body, masked)]
                arguments = [total.args[1], _function(term, outer.variable), outer.domain, end]
                new = nested(Kind.SUM, [SumLoop(outer.variable, end)], term)
                if shown := self.guess(hypotheses, conjunction(sides)):
                    return self._by_lemma(hypotheses, total, new, loops.masked_sum, arguments, [shown])
        return None

    def _blocks_joined(
        self, hypotheses: Hypotheses, total: Term, tile: Term, block: SumLoop, lane: SumLoop
    ) -> Equation | None:
        t, j = block.variable, lane.variable
        term = replace(tile, {t: ZERO})
        again = replace(term, {j: op(Kind.ADD, op(Kind.MUL, t, lane.domain), j)})
        if t not in tile.free or _reads(again) != _reads(tile):
            return None
        sides = [op(Kind.LE, ZERO, block.domain), op(Kind.LE, ZERO, lane.domain)]
        shown = self.guess(hypotheses, conjunction([*sides, _everywhere([block, lane], tile, again)]))
        new = nested(Kind.SUM, [SumLoop(j, op(Kind.MUL, block.domain, lane.domain))], term)
        arguments = [_function(tile, t, j), _function(term, j), block.domain, lane.domain]
        return self._by_lemma(hypotheses, total, new, loops.blocked_sum, arguments, [shown])


def _everywhere(loops: list[SumLoop], a: Term, b: Term) -> Term:
    """As a lemma's hypothesis spells it, which keeps an equation of a real with itself."""
    return nested(Kind.ALL, loops, op(Kind.EQ, a, b))


def _reads(term: Term) -> set[Term]:
    return {part for part in subterms([term]) if part.kind in (Kind.READ, Kind.AT, Kind.APPLY) and part.sort is REAL}


def _masks(body: Term, k: Term) -> Iterator[tuple[Term, list[Term]]]:
    """Each n with the guards that say k < n."""
    found: dict[Term, list[Term]] = {}
    for test in _tests(body):
        if test.kind in (Kind.LT, Kind.LE) and test.args[0].sort is INT and difference(*test.args).get((k,)) == 1:
            end = op(Kind.ADD, as_term(scaled(difference(*test.args), -1)), k, const(int(test.kind is Kind.LE)))
            if k not in end.free:
                found.setdefault(end, []).append(test)
    yield from found.items()


def _integrating_factor(kept: list[Monomial], step: _Step) -> Term | None:
    """A g for which the monomials are the state times g(t) / g(t + 1)."""
    powers = dict(pair for m in kept for pair in m.powers if pair[0] is not step.before)
    if len(kept) > 1:  # as in a running mean, where 1 - 1 / (t + 1) is t / (t + 1)
        divisors = [factor for factor, power in powers.items() if power < 0]
        return step.at(divisors[0], op(Kind.ADD, step.t, const(-1))) if len(divisors) == 1 else None
    later = {factor: Expander().tidy(step.at(factor, step.next)) for factor in powers if step.t in factor.free}
    earlier = tuple((factor, powers[factor]) for factor in later if powers.get(later[factor]) == -powers[factor])
    return Monomial(powers=earlier).term if 2 * len(earlier) == len(powers) else None


def _is_blocked(term: Term) -> bool:
    """Whether it is a sum of sums or a masked sum, over counts."""
    if term.kind is not Kind.SUM or term.sort is not REAL or term.args[0].sort is not INT:
        return False
    function = term.args[1]
    masks = [part.args[0] for part in subterms([function.body]) if part.kind is Kind.WHERE and _NOTHING in part.args]
    tests = [part for part in subterms(masks) if part.kind in (Kind.LT, Kind.LE)]
    return function.body.kind is Kind.SUM or any(function.variables[0] in test.free for test in tests)


def _is_about_ranges(test: Term) -> bool:
    """Such as an infinity leaves behind: that a whole block is masked, or that a loop takes no step."""
    return test.kind is Kind.ALL or (test.kind is Kind.LE and test.args[1] is ZERO and not test.level)


def _is_guarded(term: Term) -> bool:
    parts = subterms(term.args[:1], lambda part: part.kind in (Kind.AND, Kind.OR, Kind.NOT))
    return term.kind is Kind.WHERE and any(map(_is_about_ranges, parts))


def needs_normalising(goal: Term, is_side_goal: bool) -> bool:
    """Sums that stand outside all functions and divisors are matched as they are, masked or not."""
    parts = list(subterms([goal]))
    if any(part.kind is Kind.RECURSE for part in parts):
        return True
    guards = subterms(part.args[0] for part in parts if part.kind is Kind.WHERE and part.sort is REAL)
    if any(part.kind is Kind.ALL and part.args[1].body.kind is not Kind.EQ for part in guards):
        return True
    curved = [part.args[-1] for part in parts if part.kind in (Kind.DIV, Kind.MATH) and part.args]
    return not is_side_goal and any(map(_is_blocked, subterms(curved)))
