"""Equations between sums: multiply out, bring matching sums onto the same loops, and compare their terms."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace as change
from itertools import islice, product

from opsem.proofs.core.facts import Fact, RuleError, conjunction, decide, equal, root
from opsem.proofs.core.sums import Monomial, SumLoop, cancellation, expansion, nested, reindexing, scale, total, written
from opsem.proofs.tactics.matching import MOST_PAIRINGS, pairings, points
from opsem.proofs.tactics.solving import first_point, solve
from opsem.spec.polynomials import as_term, divided, polynomial
from opsem.spec.simplify import at, call, inside, length, minus, op, replace, rewrite, sequence
from opsem.spec.sorts import INT
from opsem.spec.terms import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Kind,
    Term,
    conjuncts,
    const,
    contains,
    outside_binders,
    subterms,
    variable,
)

type Prove = Callable[[Term, bool], Fact | None]
"""Proves a goal from the hypotheses at hand. The flag says that it is a guess, and so worth little effort."""


def _parts(m: Monomial) -> list[Term]:
    return [*[factor for factor, _ in m.powers], *m.guards]


def _degree(m: Monomial) -> frozenset[object]:
    """How often each tensor and function is a factor. Sums that differ in this are unlikely to cancel."""
    counts: Counter[object] = Counter()
    for factor, power in m.powers:
        source = root(factor.args[0] if factor.kind is Kind.CAST else factor)
        if factor.kind is not Kind.CAST or (source.kind is Kind.VAR and factor.args[0].kind in (Kind.AT, Kind.READ)):
            counts[source if source.kind is Kind.VAR else (source.kind, source.payload), power > 0] += power
    return frozenset(counts.items())


def _sum_divisors(m: Monomial) -> int:
    return sum(power for factor, power in m.powers if power < 0 and contains(factor, Kind.SUM))


def _radix(m: Monomial, loop: SumLoop) -> tuple[Term, Term] | None:
    """Sizes (t, d) with t·d the loop's own, where the sum divides the loop's point by d."""
    axis = variable("axis", INT)
    is_count = loop.domain.sort is INT
    point, size = (loop.variable, loop.domain) if is_count else (at(loop.variable, axis), at(loop.domain, axis))
    indices = [call(part.args[1], axis) for part in subterms([m.body]) if part.kind is Kind.SEQ and not part.level]
    for part in subterms([m.body, *indices]):
        if part.kind in (Kind.FLOORDIV, Kind.MOD) and not part.level and point in subterms(part.args[:1]):
            is_everywhere = not is_count or axis not in part.free
            divisors = (
                [part.args[1]] if is_everywhere else [f for fs in polynomial(size) for f in fs if _is_like(f, part)]
            )
            for divisor in divisors:
                (factors, coefficient), *more = polynomial(divisor).items()
                quotient, rest = divided(polynomial(size), factors)
                if not more and not rest and coefficient == 1 and factors and any(quotient):
                    if is_count:
                        return as_term(quotient), divisor
                    return _along(loop, axis, as_term(quotient)), _along(loop, axis, divisor)
    return None


def _is_like(size: Term, division: Term) -> bool:
    return size.kind is Kind.AT and root(size) is root(division.args[1])


def _along(loop: SumLoop, axis: Term, size: Term) -> Term:
    return sequence(length(loop.domain), lambda k: replace(size, {axis: k}))


def _only_point(loop: SumLoop, guards: Sequence[Term]) -> Term | None:
    """The first point, if a guard rules out the second."""
    is_count = loop.domain.sort is INT
    return ZERO if is_count and replace(conjunction(guards), {loop.variable: ONE}) is FALSE else None


class Summation:
    def __init__(self, hypotheses: tuple[Term, ...], prove: Prove) -> None:
        self.hypotheses, self.prove = hypotheses, prove
        self.facts: list[Fact] = []

    def equation(self, goal: Term, finish: Callable[[Term], Fact | None]) -> Fact | None:
        """`finish` proves what is left when no more sums cancel."""
        monomials = self._expanded(minus(*goal.args))
        monomials = self._settled(monomials)
        if any(m.loops for m in monomials):
            simpler = [self._without_gaps(m) or self._constant(self._in_digits(m)) for m in monomials]
            if simpler != [[m] for m in monomials]:
                monomials = self._settled([m for group in simpler for m in group])
        left = total(scale(m.coefficient, self._factored(m)) for m in monomials)
        rest = finish(equal(left, const(0.0)))
        return rest and decide(self.hypotheses, goal, [*self.facts, rest])

    def _expanded(self, term: Term) -> list[Monomial]:
        monomials, fact = expansion(term)
        self.facts.append(fact)
        return monomials

    def _factored(self, m: Monomial) -> Term:
        """With the factors that no loop moves taken out, so that the sum can meet its like among them."""
        looped = {loop.variable for loop in m.loops}
        fixed = tuple(pair for pair in m.powers if looped.isdisjoint(pair[0].free))
        if not looped or not fixed:
            return m.term
        moving = Monomial(loops=m.loops, guards=m.guards, powers=tuple(p for p in m.powers if p not in fixed))
        factored = op(Kind.MUL, moving.term, Monomial(powers=fixed).term)
        return factored if [part.term for part in self._expanded(factored)] == [m.term] else m.term

    def _settled(self, monomials: list[Monomial]) -> list[Monomial]:
        """The monomials that do not cancel."""
        if any(m.loops for m in monomials):
            monomials = self._expanded(written(self._fewest_loops(self._unwrapped(m)) for m in monomials))
        groups: dict[object, list[Monomial]] = defaultdict(list)
        for m in monomials:
            groups[_degree(m)].append(m)
        left = [m for group in groups.values() for m in self._cancelled(group)]
        # What is divided by sums more often than the rest only meets it once the divisors are cleared.
        is_mixed = len({_degree(m) for m in left if m.loops}) > 1 and len(set(map(_sum_divisors, left))) == 1
        return self._cancelled(left) if is_mixed else left

    def _granted(self, fact: Fact, is_guess: bool) -> Fact | None:
        """The fact, with its own hypotheses proved."""
        proof = self.prove(conjunction(fact.hypotheses), is_guess)
        return proof and decide(self.hypotheses, fact.claim, [proof, fact])

    def _moved(
        self, m: Monomial, loops: Sequence[SumLoop], there: list[Term], back: list[Term]
    ) -> tuple[Monomial, Fact] | None:
        try:
            moved, fact = reindexing(m, loops, there, back)
        except RuleError:
            return None
        granted = self._granted(fact, True)
        return (moved, granted) if granted else None

    def _fewest_loops(self, m: Monomial) -> Monomial:
        """The one-point rule, for each loop that the guards fix."""
        for position, loop in reversed(list(enumerate(m.loops))):
            value = solve(loop.variable, {loop.variable: loop.domain}, m.guards)
            value = value or _only_point(loop, m.guards)
            if value is None:
                continue
            kept: dict[Term, SumLoop] = {}
            values = {loop.variable: self._decided(value, m)}
            for old in (*m.loops[:position], *m.loops[position + 1 :]):
                kept[old.variable] = SumLoop.over(replace(old.domain, values))
                renamed = {old.variable: kept[old.variable].variable}
                values = {**renamed, **{key: replace(known, renamed) for key, known in values.items()}}
            there = [old.point for old in m.loops if old is not loop]
            back = [values[old.variable] if old is loop else kept[old.variable].point for old in m.loops]
            if found := self._moved(m, list(kept.values()), there, back):
                self.facts.append(found[1])
                return self._fewest_loops(found[0])
        return m

    def _decided(self, guess: Term, m: Monomial) -> Term:
        """A guess without the tests that plainly hold, such as that an axis exists."""
        looped = {loop.variable for loop in m.loops}
        tests = [part for where in subterms([guess]) if where.kind is Kind.WHERE for part in conjuncts(where.args[0])]
        fixed = [
            test
            for test in tests
            if test.kind in (Kind.LT, Kind.LE) and not test.level and looped.isdisjoint(test.free)
        ]
        return rewrite(guess, {test: TRUE for test in fixed if self.prove(test, True)})

    def _onto(self, m: Monomial, target: Monomial) -> Iterator[tuple[Monomial, Fact | None]]:
        if not m.loops and not target.loops:
            yield m, None
            return
        m = m.renamed()
        seen = set()
        for same_reads in pairings(_parts(m), _parts(target), (*m.loops, *target.loops)):
            equations = [*same_reads, *m.guards, *target.guards]
            there, back = points(target.loops, equations, m.loops), points(m.loops, equations, target.loops)
            if (*there, *back) not in seen and (found := self._moved(m, target.loops, there, back)):
                yield found
            seen.add((*there, *back))

    def _cancelled(self, group: list[Monomial]) -> list[Monomial]:
        if not any(m.loops for m in group):
            return group
        for target in sorted(group, key=lambda m: len(m.loops)):
            others = [m for m in group if m is not target]
            if not target.loops:
                moves = {id(m): next(self._onto(m, target), None) for m in others if m.loops}
                if any(moves.values()):
                    self.facts += [move[1] for move in moves.values() if move and move[1]]
                    return self._cancelled([move[0] if (move := moves.get(id(m))) else m for m in group])
                continue
            options = {id(m): list(islice(self._onto(m, target), 2)) for m in others}
            movable = [m for m in others if options[id(m)]]
            pairs = [[m] for m in movable if m.coefficient == -target.coefficient and len(movable) > 1]
            for chosen in (movable, *pairs, *([[]] if movable else [])):
                for moves_chosen in islice(product(*[options[id(m)] for m in chosen]), MOST_PAIRINGS):
                    vanishes = self._granted(cancellation([target, *[moved for moved, _ in moves_chosen]]), not chosen)
                    if vanishes:
                        self.facts += [vanishes, *[fact for _, fact in moves_chosen if fact]]
                        return self._cancelled([m for m in others if all(m is not gone for gone in chosen)])
        return group

    def _is_same(self, m: Monomial, other: Monomial) -> bool:
        """Shows that two sums over the same loops have the same terms."""
        if other.term is m.term:
            return False
        same = self._granted(cancellation([m, Monomial(-m.coefficient, m.loops, other.guards, other.powers)]), True)
        self.facts += [same] if same else []
        return same is not None

    def _unwrapped(self, m: Monomial) -> Monomial:
        """Without a remainder that never wraps round, as on the first axis of a reshape."""
        for part in outside_binders(m.body) if m.loops else ():
            if part.kind is Kind.MOD and self.prove(nested(Kind.ALL, m.loops, inside(*part.args)), True):
                change = {part: part.args[0]}
                guards = conjuncts(rewrite(conjunction(m.guards), change))
                plain = Monomial(m.coefficient, m.loops, guards, tuple((rewrite(f, change), n) for f, n in m.powers))
                if self._is_same(m, plain):
                    return self._unwrapped(plain)
        return m

    def _in_digits(self, m: Monomial) -> Monomial:
        """A loop over t·d whose point is divided by d, as a loop over t and one over d."""
        if len(m.loops) == 1 and (radix := _radix(m, m.loops[0])):
            (old,), (high, low) = m.loops, map(SumLoop.over, radix)
            there = [op(kind, old.point, low.domain) for kind in (Kind.FLOORDIV, Kind.MOD)]
            back = op(Kind.ADD, op(Kind.MUL, high.point, low.domain), low.point)
            if found := self._moved(m, [high, low], there, [back]):
                self.facts.append(found[1])
                return found[0]
        return m

    def _without_gaps(self, m: Monomial) -> list[Monomial]:
        """A sum that skips single points, as the whole sum less those. Empty if it skips none."""
        counts = {loop.variable for loop in m.loops if loop.domain.sort is INT}
        for guard in m.guards:
            if guard.kind is Kind.NOT and guard.args[0].kind is Kind.EQ and len(counts & set(guard.args[0].args)) == 1:
                whole = change(m, guards=tuple(other for other in m.guards if other is not guard))
                point = change(whole, coefficient=-m.coefficient, guards=(*whole.guards, guard.args[0]))
                if same := self._granted(cancellation([change(m, coefficient=-m.coefficient), whole, point]), True):
                    self.facts.append(same)
                    return [*(self._without_gaps(whole) or [whole]), point]
        return []

    def _constant(self, m: Monomial) -> list[Monomial]:
        """A sum whose term is the same at every point of a loop, as a multiple of that term."""
        for loop in m.loops:
            fixed = m.at({loop.variable: first_point(loop.domain)}, m.loops)
            if self._is_same(m, fixed):
                parts = self._expanded(scale(m.coefficient, fixed.term))
                return [simpler for part in parts for simpler in self._constant(part)]
        return [m]
