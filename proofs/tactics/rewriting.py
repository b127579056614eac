"""Applies a rule to each part of a goal, innermost first, with the ranges and guards round that part as hypotheses."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from opsem.proofs.core.facts import Fact, congruence, conjunction, decide, equal
from opsem.proofs.core.sums import SumLoop, generalised, nested
from opsem.proofs.tactics.plans import Hypotheses, Plan, rewritten
from opsem.spec.simplify import call, inside, op, rewrite
from opsem.spec.terms import FOLDS, Kind, Term, conjuncts, subterms


class Equation(NamedTuple):
    new: Term
    fact: Fact
    """That the old term equals the new."""


type Rule = Callable[[Hypotheses, Term], Equation | None]


def assuming(hypotheses: Hypotheses, claim: Term) -> Hypotheses:
    return conjuncts(conjunction([*hypotheses, claim]))


def equation(hypotheses: Hypotheses, old: Term, new: Term, facts: list[Fact]) -> Equation | None:
    fact = decide(hypotheses, equal(old, new), facts)
    return Equation(new, fact) if fact else None


class Rewriter:
    def __init__(self, is_wanted: Callable[[Term], bool], rule: Rule) -> None:
        """The rule is tried on each closed scalar that `is_wanted`."""
        self.is_wanted, self.rule = is_wanted, rule

    def plan(self, hypotheses: Hypotheses, goal: Term) -> Plan | None:
        changes, facts = self._changes(hypotheses, goal)
        new, steps = rewritten(goal, changes)
        return None if new is goal else ([new], [*facts, *steps])

    def converted(self, hypotheses: Hypotheses, term: Term) -> Equation | None:
        changes, facts = self._changes(hypotheses, term)
        new = term
        for old, changed in changes:
            new = rewrite(new, {old: changed})
        if new is term:
            return None
        return equation(hypotheses, term, new, [*facts, *rewritten(equal(term, new), changes)[1]])

    def _has_any(self, term: Term) -> bool:
        return any(map(self.is_wanted, subterms([term], lambda part: part.kind is not Kind.RECURSE)))

    def _parts(self, term: Term, seen: set[Term]) -> Iterator[Term]:
        """Those that no binder or guard stands round."""
        if term not in seen and not term.level:
            is_opened = term.kind in (*FOLDS, Kind.WHERE, Kind.RECURSE)
            for arg in term.args[:1] if is_opened else term.args:
                yield from self._parts(arg, seen)
            if term.sort.is_scalar:
                yield term
            seen.add(term)

    def _changes(self, hypotheses: Hypotheses, term: Term) -> tuple[list[tuple[Term, Term]], list[Fact]]:
        changes: list[tuple[Term, Term]] = []
        facts: list[Fact] = []
        seen: set[Term] = set()
        opened: set[Term] = set()
        while True:
            for part in self._parts(term, seen):
                found = self._opened(hypotheses, part) if part not in opened else None
                if found:
                    opened.add(found.new)
                elif self.is_wanted(part):
                    found = self.rule(hypotheses, part)
                if found and found.new is not part:
                    break
            else:
                return changes, facts
            changes.append((part, found.new))
            facts.append(found.fact)
            term = rewrite(term, {part: found.new})

    def _opened(self, hypotheses: Hypotheses, term: Term) -> Equation | None:
        if term.kind in FOLDS and self._has_any(term.args[1]):
            loop = SumLoop.of(term)
            body = self.converted(assuming(hypotheses, inside(loop.point, loop.domain)), call(term.args[1], loop.point))
            if body and (new := nested(term.kind, [loop], body.new)).kind is term.kind:
                return equation(hypotheses, term, new, [generalised(body.fact, loop), congruence(term, new)])
        if term.kind is Kind.WHERE:
            test, *branches = term.args
            facts = []
            for k, guard in enumerate((test, op(Kind.NOT, test))):
                if self._has_any(branches[k]) and (found := self.converted(assuming(hypotheses, guard), branches[k])):
                    branches[k] = found.new
                    facts.append(found.fact)
            return equation(hypotheses, term, op(Kind.WHERE, test, *branches), facts) if facts else None
        return None
