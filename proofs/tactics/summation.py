"""Equations between sums: multiply out, bring matching sums onto the same loops, and compare their terms."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, permutations, product

from opsem.proofs.kernel.facts import Fact, KernelError, conjunction, decide, equal, root
from opsem.proofs.kernel.sums import Loop, Monomial, cancellation, expansion, reindexing, scale, written
from opsem.proofs.tactics.solving import first_point, solve
from opsem.spec.simplify import minus, replace
from opsem.spec.sorts import INT
from opsem.spec.terms import Kind, Term, const, subterms

Prove = Callable[[Term, bool], Fact | None]
"""Proves a goal from the hypotheses at hand. The flag says that it is a guess, and so worth little effort."""

_MOST_PAIRINGS = 4


def _reads(terms: Sequence[Term]) -> dict[tuple[Kind, object], list[Term]]:
    """The reads outside all binders, by what they read."""
    found: dict[tuple[Kind, object], list[Term]] = defaultdict(list)
    for term in subterms(terms, lambda term: term.kind not in (Kind.LAMBDA, Kind.AT)):
        if term.sort.is_scalar and term.kind in (Kind.AT, Kind.READ, Kind.APPLY):
            found[term.kind, root(term).payload if root(term).kind is Kind.CALL else root(term)].append(term)
    return found


def _degree(m: Monomial) -> frozenset[object]:
    """How often each tensor and function is a factor. Sums that differ in this are unlikely to cancel."""
    counts: Counter[object] = Counter()
    for factor, power in m.powers:
        source = root(factor.args[0] if factor.kind is Kind.CAST else factor)
        if factor.kind is not Kind.CAST or (source.kind is Kind.VAR and factor.args[0].kind in (Kind.AT, Kind.READ)):
            counts[source if source.kind is Kind.VAR else (source.kind, source.payload), power > 0] += power
    return frozenset(counts.items())


def _pairings(a: Monomial, b: Monomial) -> Iterator[list[Term]]:
    """Ways to say that the two read the same entries."""
    ours, theirs = (_reads([*[factor for factor, _ in m.powers], *m.guards]) for m in (a, b))
    for found, m in ((ours, a), (theirs, b)):
        looped = {loop.variable for loop in m.loops}
        for key in [key for key, reads in found.items() if key[0] is Kind.AT and reads[0].sort is INT]:
            # A size or coordinate that no loop moves says nothing about the loops.
            found[key] = [read for read in found[key] if not looped.isdisjoint(read.args[1].free)]
    options = [
        [list(zip(ours[key], order, strict=False)) for order in islice(permutations(theirs[key]), _MOST_PAIRINGS)]
        for key in ours
        if key in theirs
    ]
    for chosen in islice(product(*options), _MOST_PAIRINGS):
        pairs = [pair for group in chosen for pair in group]
        yield [equal(x, y) for one, other in pairs for x, y in zip(one.args[1:], other.args[1:], strict=True)]


def _points(loops: Sequence[Loop], equations: list[Term], others: Sequence[Loop]) -> list[Term]:
    """A guess at each loop's point, written in the other loops."""
    unknowns = {loop.variable: loop.domain for loop in loops}
    values: dict[Term, Term] = {}
    while unknowns:
        guesses = ((given, solve(given, unknowns, equations)) for given in unknowns)
        given, value = next(((given, value) for given, value in guesses if value), (next(iter(unknowns)), None))
        domain = unknowns.pop(given)
        if value is None:
            used = {part for known in values.values() for part in known.free}
            spare = [loop for loop in others if loop.variable not in used and loop.domain.sort is domain.sort]
            spare.sort(key=lambda loop: loop.domain is not domain)
            value = spare[0].point if spare else first_point(domain)
        values[given] = value
        equations = [replace(equation, {given: value}) for equation in equations]
        unknowns = {key: replace(known, {given: value}) for key, known in unknowns.items()}
    return [values[loop.variable] for loop in loops]


class Summation:
    def __init__(self, hypotheses: tuple[Term, ...], prove: Prove) -> None:
        self.hypotheses, self.prove = hypotheses, prove
        self.facts: list[Fact] = []

    def equation(self, goal: Term, finish: Callable[[Term], Fact | None]) -> Fact | None:
        """`finish` proves what is left when no more sums cancel."""
        monomials = self._expanded(minus(*goal.args))
        monomials = self._settled(monomials)
        if any(m.loops for m in monomials):
            simpler = [self._constant(m) for m in monomials]
            if simpler != [[m] for m in monomials]:
                monomials = self._settled([m for group in simpler for m in group])
        rest = finish(equal(written(monomials), const(0.0)))
        return rest and decide(self.hypotheses, goal, [*self.facts, rest])

    def _expanded(self, term: Term) -> list[Monomial]:
        monomials, fact = expansion(term)
        self.facts.append(fact)
        return monomials

    def _settled(self, monomials: list[Monomial]) -> list[Monomial]:
        """The monomials that do not cancel."""
        if any(m.loops for m in monomials):
            monomials = self._expanded(written(map(self._fewest_loops, monomials)))
        groups: dict[object, list[Monomial]] = defaultdict(list)
        for m in monomials:
            groups[_degree(m)].append(m)
        left = [m for group in groups.values() for m in self._cancelled(group)]
        return self._cancelled(left) if len({_degree(m) for m in left if m.loops}) > 1 else left

    def _granted(self, fact: Fact, is_guess: bool) -> Fact | None:
        """The fact, with its own hypotheses proved."""
        proof = self.prove(conjunction(fact.hypotheses), is_guess)
        return proof and decide(self.hypotheses, fact.claim, [proof, fact])

    def _moved(
        self, m: Monomial, loops: Sequence[Loop], there: list[Term], back: list[Term]
    ) -> tuple[Monomial, Fact] | None:
        try:
            moved, fact = reindexing(m, loops, there, back)
        except KernelError:
            return None
        granted = self._granted(fact, True)
        return (moved, granted) if granted else None

    def _fewest_loops(self, m: Monomial) -> Monomial:
        """The one-point rule, for each loop that the guards fix."""
        for position, loop in reversed(list(enumerate(m.loops))):
            value = solve(loop.variable, {loop.variable: loop.domain}, m.guards)
            if value is None:
                continue
            kept: dict[Term, Loop] = {}
            values = {loop.variable: value}
            for old in (*m.loops[:position], *m.loops[position + 1 :]):
                kept[old.variable] = Loop.over(replace(old.domain, values))
                renamed = {old.variable: kept[old.variable].variable}
                values = {**renamed, **{key: replace(known, renamed) for key, known in values.items()}}
            there = [old.point for old in m.loops if old is not loop]
            back = [values[old.variable] if old is loop else kept[old.variable].point for old in m.loops]
            if found := self._moved(m, list(kept.values()), there, back):
                self.facts.append(found[1])
                return self._fewest_loops(found[0])
        return m

    def _onto(self, m: Monomial, target: Monomial) -> Iterator[tuple[Monomial, Fact | None]]:
        if not m.loops and not target.loops:
            yield m, None
            return
        m = m.renamed()
        seen = set()
        for same_reads in _pairings(m, target):
            equations = [*same_reads, *m.guards, *target.guards]
            there, back = _points(target.loops, equations, m.loops), _points(m.loops, equations, target.loops)
            if (*there, *back) not in seen and (found := self._moved(m, target.loops, there, back)):
                yield found
            seen.add((*there, *back))

    def _cancelled(self, group: list[Monomial]) -> list[Monomial]:
        if (len(group) < 2 and not any(m.loops for m in group)) or not any(m.loops for m in group):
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
                for moves_chosen in islice(product(*[options[id(m)] for m in chosen]), _MOST_PAIRINGS):
                    vanishes = self._granted(cancellation([target, *[moved for moved, _ in moves_chosen]]), not chosen)
                    if vanishes:
                        self.facts += [vanishes, *[fact for _, fact in moves_chosen if fact]]
                        return self._cancelled([m for m in others if all(m is not gone for gone in chosen)])
        return group

    def _constant(self, m: Monomial) -> list[Monomial]:
        """A sum whose term is the same at every point of a loop, as a multiple of that term."""
        for loop in m.loops:
            fixed = m.at({loop.variable: first_point(loop.domain)}, m.loops)
            opposite = Monomial(-m.coefficient, m.loops, fixed.guards, fixed.powers)
            if fixed.term is not m.term and (same := self._granted(cancellation([m, opposite]), True)):
                self.facts.append(same)
                parts = self._expanded(scale(m.coefficient, fixed.term))
                return [simpler for part in parts for simpler in self._constant(part)]
        return [m]
