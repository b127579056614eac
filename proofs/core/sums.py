"""The rules of finite sums: multiplying out, changing the variables of summation, and cancelling."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, reduce
from itertools import combinations

from opsem.proofs.core.facts import SEAL, Fact, RuleError, conjunction, equal, insist, pruned, tidy_index
from opsem.proofs.core.numbers import real
from opsem.spec.primitives import IDENTITIES
from opsem.spec.simplify import at, build, call, implies, inside, length, op, over, point_of, replace
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import FALSE, FOLDS, ONE, ZERO, Kind, Term, bind, conjuncts, const, subterms, variable

_MOST_TERMS = 2_000
_MOST_UNROLLED = 8
_MOST_ANGLES = 3
"""The sine of a sum of n angles has 2ⁿ⁻¹ terms."""
_NOTHING = const(0.0)


@dataclass(frozen=True)
class SumLoop:
    variable: Term
    domain: Term
    """It may mention the loops before this one."""

    @staticmethod
    def over(domain: Term) -> SumLoop:
        return SumLoop(variable("k" if domain.sort is INT else "i", domain.sort), domain)

    @staticmethod
    def of(binder: Term) -> SumLoop:
        """Named after its binder: terms are ordered by digest, and variables of one name have one digest."""
        return SumLoop(variable(f"k{binder.digest}", binder.args[0].sort), binder.args[0])

    @cached_property
    def point(self) -> Term:
        return point_of(self.variable, self.domain)


def nested(kind: Kind, loops: Sequence[SumLoop], body: Term) -> Term:
    for loop in reversed(loops):
        body = op(kind, loop.domain, bind([loop.variable], body, build))
    return body


def generalised(fact: Fact, loop: SumLoop) -> Fact:
    """A ∀, from its body at a variable of which nothing is assumed but that it is in the domain."""
    insist(isinstance(fact, Fact) and loop.variable.kind is Kind.VAR, "that is not a fact about a variable")
    placed = conjuncts(inside(loop.point, loop.domain))
    kept = tuple(hypothesis for hypothesis in fact.hypotheses if hypothesis not in placed)
    insist(all(loop.variable not in term.free for term in (*kept, loop.domain)), "more is assumed of the variable")
    insist(not _has_witness_of([fact.claim, *kept, loop.domain], {loop.variable}), "a witness cannot depend on a loop")
    return Fact(SEAL, nested(Kind.ALL, [loop], fact.claim), kept, fact.queries, fact.lemmas)


def _has_witness_of(terms: Sequence[Term], variables: Set[Term]) -> bool:
    """A witness's ∀ is its payload, so binding a variable does not reach into it."""
    chosen = [part.payload for part in subterms(terms) if part.kind is Kind.WITNESS]
    return any(not claim.free.isdisjoint(variables) for claim in chosen) or (
        bool(chosen) and _has_witness_of(chosen, variables)
    )


def as_real(term: Term) -> Term:
    return term if term.sort is REAL else build(Kind.CAST, REAL, (term,))


def scale(coefficient: Fraction, term: Term) -> Term:
    top, bottom = (as_real(const(part)) for part in (coefficient.numerator, coefficient.denominator))
    term = term if coefficient.numerator == 1 else op(Kind.MUL, top, term)
    return term if coefficient.denominator == 1 else op(Kind.DIV, term, bottom)


def total(terms: Iterable[Term]) -> Term:
    parts = list(terms)
    return op(Kind.ADD, *parts) if len(parts) > 1 else next(iter(parts), _NOTHING)


@dataclass(frozen=True)
class Monomial:
    """coefficient · Σ over the loops of (the product of the powers where all guards hold, and otherwise 0)."""

    coefficient: Fraction = Fraction(1)
    loops: tuple[SumLoop, ...] = ()
    guards: tuple[Term, ...] = ()
    powers: tuple[tuple[Term, int], ...] = ()
    """A factor may stand twice, with both signs: x / x is not 1 at 0."""

    @cached_property
    def body(self) -> Term:
        value = const(1.0)
        for factor, power in sorted(self.powers, key=lambda pair: (pair[1] < 0, pair[0].digest)):
            for _ in range(abs(power)):
                is_first = power > 0 and value is const(1.0)
                value = factor if is_first else op(Kind.MUL if power > 0 else Kind.DIV, value, factor)
        guards = sorted(self.guards, key=lambda guard: guard.digest)
        return op(Kind.WHERE, conjunction(guards), value, _NOTHING)

    @cached_property
    def term(self) -> Term:
        """Without the coefficient."""
        return nested(Kind.SUM, self.loops, self.body)

    def at(self, values: Mapping[Term, Term], loops: Sequence[SumLoop]) -> Monomial:
        guards = conjuncts(pruned(replace(conjunction(self.guards), values)))
        powers = tuple((pruned(replace(factor, values)), power) for factor, power in self.powers)
        return Monomial(self.coefficient, tuple(loops), guards, powers)

    def renamed(self) -> Monomial:
        values: dict[Term, Term] = {}
        loops = []
        for old in self.loops:
            loops.append(SumLoop.over(replace(old.domain, values)))
            values[old.variable] = loops[-1].variable
        return self.at(values, loops) if loops else self


def written(monomials: Iterable[Monomial]) -> Term:
    return total(scale(m.coefficient, m.term) for m in sorted(monomials, key=lambda m: m.term.digest))


class Expander:
    """Writes a number as a sum of monomials.

    With `defined`, the result is only equal where no divisor is 0 and each logarithm has a positive argument.
    That is asked only under the guards and loops round each, so a monomial keeps them, even an idle loop's.
    """

    def __init__(self, defined: bool = False) -> None:
        self.defined = defined
        self.done: dict[Term, list[Monomial]] = {}
        self.tidied: dict[Term, Term] = {}

    def __call__(self, term: Term) -> list[Monomial]:
        if term not in self.done:
            merged: dict[Term, Monomial] = {}
            for m in self._parts(term):
                same = merged.get(m.term)
                merged[m.term] = _times(same.coefficient + m.coefficient, m, m.coefficient) if same else m
            self.done[term] = [m for m in merged.values() if m.coefficient and FALSE not in m.guards]
        return self.done[term]

    def tidy(self, term: Term) -> Term:
        """Any closed term, with each real in it multiplied out."""
        return written(self(term)) if term.sort is REAL else self._inside(term)

    def _inside(self, term: Term) -> Term:
        if term not in self.tidied:
            if term.kind in FOLDS:
                domain, function = term.args
                self.tidied[term] = over(term.kind, domain, lambda k: self.tidy(call(function, k)))
            elif term.kind in _TRANSPARENT:
                self.tidied[term] = build(term.kind, term.sort, tuple(map(self.tidy, term.args)), term.payload)
            else:
                self.tidied[term] = term
        return self.tidied[term]

    def _parts(self, term: Term) -> list[Monomial]:
        kind, args = term.kind, term.args
        if kind is Kind.CONST:
            return [Monomial(Fraction(term.payload) if term.sort is INT else real(term.payload))]
        if kind is Kind.ADD:
            return [m for arg in args for m in self(arg)]
        if kind is Kind.NEG:
            return [_times(Fraction(-1), m) for m in self(args[0])]
        if kind is Kind.MUL:
            return reduce(self._product, map(self, args))
        if kind is Kind.DIV:
            return self._product(self(args[0]), self._inverse(args[1]))
        if kind is Kind.WHERE:
            condition = self.tidy(args[0])
            branches = zip((condition, op(Kind.NOT, condition)), args[1:], strict=True)
            return [m for c, arg in branches for m in self._product([Monomial(guards=conjuncts(c))], self(arg))]
        if kind is Kind.SUM:
            return self._sum(*args)
        if (kind is Kind.CAST and term.sort is REAL) or (kind is Kind.MATH and term.payload in IDENTITIES):
            return self(args[0])
        if kind is Kind.MATH and term.payload == "exp":
            return reduce(self._product, map(self._exponential, self(args[0])), [Monomial()])
        if kind is Kind.MATH and term.payload in ("sin", "cos") and len(self(args[0])) <= _MOST_ANGLES:
            return self._rotation(self(args[0]))[term.payload]
        if kind is Kind.MATH and term.payload == "log" and self.defined:
            return self._logarithm(args[0])
        return [Monomial(powers=((as_real(self._inside(term)), 1),))]

    def _joined(self, *parts: Monomial) -> Monomial:
        powers: Counter[tuple[Term, bool]] = Counter()
        for factor, power in (pair for part in parts for pair in part.powers):
            powers[factor, power < 0 and not (self.defined or _is_exp(factor))] += power
        return Monomial(
            math.prod((part.coefficient for part in parts), start=Fraction(1)),
            tuple(loop for part in parts for loop in part.loops),
            conjuncts(conjunction(guard for part in parts for guard in part.guards)),
            tuple((factor, power) for (factor, _), power in powers.items() if power),
        )

    def _product(self, left: list[Monomial], right: list[Monomial]) -> list[Monomial]:
        if len(left) * len(right) > _MOST_TERMS:
            raise RuleError("multiplying out gives too many terms")
        return [self._multiplied(a, b.renamed() if a.loops else b) for a in left for b in right]

    def _multiplied(self, a: Monomial, b: Monomial) -> Monomial:
        """A sum in one cancels a divisor in the other. One under that very sum is not known to be nonzero."""
        for ours, theirs in ((a, b), (b, a)) if self.defined else ():
            divisors = [factor for factor, power in theirs.powers if power < 0 and factor.kind is Kind.SUM]
            for inner, rest in _sums_in(ours) if divisors else ():
                if inner.term in divisors:
                    return self._multiplied(rest, self._joined(theirs, Monomial(powers=((inner.term, 1),))))
        return self._joined(a, b)

    def _sum(self, domain: Term, function: Term) -> list[Monomial]:
        if domain.kind is Kind.CONST and domain.payload <= _MOST_UNROLLED:
            return [m for k in range(domain.payload) for m in self(call(function, const(k)))]
        loop = SumLoop.over(domain)
        parts = []
        for m in self(call(function, loop.point)):
            if loop.variable in m.term.free:
                parts.append(Monomial(m.coefficient, (loop, *m.loops), m.guards, m.powers))
            else:
                # Nothing is known of the term's divisors and logarithms where the loop has no point.
                is_partial = self.defined and any(map(_is_partial, subterms([m.body])))
                entered = Monomial(guards=conjuncts(op(Kind.LE, ONE, domain)) if is_partial else ())
                parts += self._product(self(size_of(domain)), [self._joined(entered, m)])
        return parts

    def _content(self, term: Term, wanted: bool = False) -> tuple[Monomial, Term]:
        """The factors that every monomial has outside its loops, and what is left. With `wanted`, only exps."""
        parts = self(term)
        looped = {loop.variable for m in parts for loop in m.loops}
        shared = [
            pair
            for pair in (parts[0].powers if parts else ())
            if all(pair in m.powers for m in parts) and looped.isdisjoint(pair[0].free)
            if _is_exp(pair[0]) or not wanted
        ]
        lead = parts[0].coefficient if len(parts) == 1 and not wanted else Fraction(1)
        rest = [
            Monomial(m.coefficient / lead, m.loops, m.guards, tuple(p for p in m.powers if p not in shared))
            for m in parts
        ]
        return Monomial(lead, powers=tuple(shared)), written(rest)

    def _inverse(self, term: Term) -> list[Monomial]:
        content, rest = self._content(term)
        powers = [*content.powers, *([] if rest is const(1.0) else [(rest, 1)])]
        return [Monomial(1 / content.coefficient, powers=tuple((factor, -power) for factor, power in powers))]

    def _exponential(self, m: Monomial) -> list[Monomial]:
        """exp(0) = 1 where a guard fails, exp(log a) = a, and exp(n·a) = exp(a)ⁿ"""
        holds, fails, rest = _by_outer_guards(m)
        if holds:
            return [*self._product([Monomial(guards=holds)], self._exponential(rest)), *fails]
        if self.defined and abs(m.coefficient) == 1 and m.term.kind is Kind.MATH and m.term.payload == "log":
            return self(m.term.args[0]) if m.coefficient == 1 else self._inverse(m.term.args[0])
        power = int(m.coefficient) if m.coefficient.denominator == 1 and abs(m.coefficient) <= 4 else 0
        power = power or (1 if m.coefficient > 0 else -1)
        return [Monomial(powers=((build(Kind.MATH, REAL, (scale(m.coefficient / power, m.term),), "exp"), power),))]

    def _rotation(self, angles: list[Monomial]) -> dict[str, list[Monomial]]:
        """sin(a + b) = sin a·cos b + cos a·sin b, cos(a + b) = cos a·cos b - sin a·sin b, and sin(-a) = -sin a"""
        sin: list[Monomial] = []
        cos = [Monomial()]
        for m in angles:
            holds, fails, rest = _by_outer_guards(m)
            angle, sign = scale(abs(m.coefficient), rest.term), Fraction(1 if m.coefficient > 0 else -1)
            s, c = (((build(Kind.MATH, REAL, (angle,), name), 1),) for name in ("sin", "cos"))
            plus_sin, minus_sin = ([Monomial(factor, (), holds, s)] for factor in (sign, -sign))
            plus_cos = [Monomial(guards=holds, powers=c), *fails]  # the angle is 0 where a guard fails
            sin, cos = (
                [*self._product(sin, plus_cos), *self._product(cos, plus_sin)],
                [*self._product(cos, plus_cos), *self._product(sin, minus_sin)],
            )
        return {"sin": sin, "cos": cos}

    def _logarithm(self, term: Term) -> list[Monomial]:
        content, rest = self._content(term, wanted=True)
        parts = [_times(Fraction(power), m) for factor, power in content.powers for m in self(factor.args[0])]
        if rest.kind is Kind.DIV and rest.args[0] is const(1.0):  # log(1 / a) = -log(a)
            parts += [_times(Fraction(-1), m) for m in self._logarithm(rest.args[1])]
        elif rest is not const(1.0):
            parts.append(Monomial(powers=((build(Kind.MATH, REAL, (rest,), "log"), 1),)))
        return parts


def _by_outer_guards(m: Monomial) -> tuple[tuple[Term, ...], list[Monomial], Monomial]:
    """The guards that no loop moves, what is 1 where one of those fails, and the monomial without them."""
    looped = {loop.variable for loop in m.loops}
    outer = tuple(guard for guard in m.guards if looped.isdisjoint(guard.free))
    fails = [Monomial(guards=conjuncts(op(Kind.NOT, conjunction(outer))))] if outer else []
    return outer, fails, Monomial(m.coefficient, m.loops, tuple(g for g in m.guards if g not in outer), m.powers)


def _sums_in(m: Monomial) -> Iterator[tuple[Monomial, Monomial]]:
    """Each way to write a monomial as a sum over some neighbouring loops, times what none of those moves."""
    for start, stop in combinations(range(len(m.loops) + 1), 2):
        ours, theirs = m.loops[start:stop], m.loops[:start] + m.loops[stop:]
        moving, others = ({loop.variable for loop in loops} for loops in (ours, theirs))
        guards = tuple(guard for guard in m.guards if not moving.isdisjoint(guard.free))
        powers = tuple(pair for pair in m.powers if not moving.isdisjoint(pair[0].free))
        inner = Monomial(Fraction(1), ours, guards, powers)
        if others.isdisjoint(inner.term.free) and all(moving.isdisjoint(loop.domain.free) for loop in theirs):
            kept_guards = tuple(guard for guard in m.guards if guard not in guards)
            yield inner, Monomial(m.coefficient, theirs, kept_guards, tuple(p for p in m.powers if p not in powers))


_TRANSPARENT = (Kind.EQ, Kind.LT, Kind.LE, Kind.NOT, Kind.AND, Kind.OR, Kind.MATH)


def _is_exp(factor: Term) -> bool:
    return factor.kind is Kind.MATH and factor.payload == "exp"


def _is_partial(term: Term) -> bool:
    return term.kind is Kind.DIV or (term.kind is Kind.MATH and term.payload in ("log", "sqrt"))


def _times(factor: Fraction, m: Monomial, instead_of: Fraction = Fraction(1)) -> Monomial:
    return Monomial(m.coefficient * factor / instead_of, m.loops, m.guards, m.powers)


def size_of(domain: Term) -> Term:
    if domain.sort is INT:
        return op(Kind.WHERE, op(Kind.LT, domain, ZERO), ZERO, domain)
    return over(Kind.PRODUCT, length(domain), lambda k: size_of(at(domain, k)))


def expansion(term: Term) -> tuple[list[Monomial], Fact]:
    insist(not term.level and term.sort in (INT, REAL), "only a closed number is multiplied out")
    monomials = Expander()(term)
    return monomials, Fact(SEAL, equal(as_real(term), written(monomials)))


def _placed(
    loops: Sequence[SumLoop], points: Sequence[Term], own: Sequence[SumLoop]
) -> tuple[dict[Term, Term], list[Term]]:
    """Each loop's variable set to a point written in the `own` loops, and that the points are in the domains."""
    values: dict[Term, Term] = {}
    inside_domains = []
    for loop, point in zip(loops, points, strict=True):
        domain = replace(loop.domain, values)
        if not any(point is known.point and domain is known.domain for known in own):
            point = tidy_index(point, domain)
            inside_domains.append(inside(point, domain))
        values[loop.variable] = point
    return values, inside_domains


def reindexing(
    m: Monomial, loops: Sequence[SumLoop], forward: Sequence[Term], backward: Sequence[Term]
) -> tuple[Monomial, Fact]:
    """The same sum over other loops, provided that `backward` undoes `forward` wherever the guards hold.

    `forward` has a point for each new loop, written in the old ones, and `backward` the reverse. With fewer
    loops this is the one-point rule, and with the same loops in another order it exchanges sums.
    """
    old, new = ({loop.variable for loop in group} for group in (m.loops, loops))
    insist(len(old) == len(m.loops) and len(new) == len(loops), "a variable is bound twice")
    for group, points, others in ((m.loops, backward, new), (loops, forward, old)):
        own = {loop.variable for loop in group}
        insist(all(own.isdisjoint(point.free) for point in points), "a map mentions the loops that it gives")
        for k, loop in enumerate(group):
            unbound = others | {later.variable for later in group[k:]}
            insist(unbound.isdisjoint(loop.domain.free), "a domain mentions a loop that is not round it")
    insist(new.isdisjoint(m.body.free) and new.isdisjoint(old), "the new loops are not new")
    insist(not _has_witness_of([*forward, *backward], old | new), "a witness cannot depend on a loop")

    there, lands = _placed(loops, forward, m.loops)
    back, comes_from = _placed(m.loops, backward, loops)
    returns = [equal(replace(back[loop.variable], there), loop.point) for loop in m.loops]
    is_image = [equal(replace(there[loop.variable], back), loop.point) for loop in loops]
    moved = m.at(back, loops)
    guards = conjuncts(pruned(conjunction([*comes_from, *is_image, *moved.guards])))
    moved = Monomial(m.coefficient, moved.loops, guards, moved.powers)
    injective = nested(Kind.ALL, m.loops, implies(conjunction(m.guards), conjunction([*lands, *returns])))
    return moved, Fact(SEAL, equal(m.term, moved.term), conjuncts(pruned(injective)))


def cancellation(monomials: Sequence[Monomial]) -> Fact:
    """Sums over the same loops add up to 0 if their terms do."""
    loops = monomials[0].loops
    insist(all(m.loops == loops for m in monomials), "these sums have different loops")
    pointwise = equal(total(scale(m.coefficient, m.body) for m in monomials), _NOTHING)
    return Fact(SEAL, equal(written(monomials), _NOTHING), conjuncts(nested(Kind.ALL, loops, pointwise)))
