"""Ways to trade a goal for simpler ones."""

from opsem.proofs.core.facts import Fact, alike, congruence, decide, root
from opsem.proofs.tactics.plans import Guess, Hypotheses, Plan, Prove, rewritten
from opsem.proofs.tactics.rewriting import assuming
from opsem.spec.simplify import implies, op, rewrite
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import FALSE, TRUE, Kind, Term, outside_binders, subterms

_MOST_READS, _MOST_SPLITS = 16, 3


def _cases(goal: Term, test: Term, if_true: tuple[Term, Term], if_false: list[Term]) -> Plan:
    """`if_true` is a term and what to put for it. `if_false` are the spellings of the test."""
    then, to_then = rewritten(goal, [if_true])
    otherwise, to_otherwise = rewritten(goal, [(spelling, FALSE) for spelling in if_false])
    return [implies(test, then), implies(op(Kind.NOT, test), otherwise)], [*to_then, *to_otherwise]


def by_values(goal: Term) -> Plan | None:
    """A comparison of values by cases, or two reads of one tensor by their indices."""
    if goal.kind in (Kind.EQ, Kind.LE) and goal.args[0].sort is REAL:
        a, b = goal.args
        for test in (side.args[0] for side in goal.args if side.kind is Kind.WHERE):
            return _cases(goal, test, (test, TRUE), [test])
        if a.kind is b.kind is Kind.READ and a.args[0] is b.args[0]:
            return [alike(a, b)], [congruence(a, b)]
    return None


def by_guards(hypotheses: Hypotheses, goal: Term, guess: Prove, splits: int = _MOST_SPLITS) -> Fact | None:
    """An equation of guarded products, by cases on its integers. Z3 is lost among products that have guards."""
    guards = [part.args[0] for part in outside_binders(goal) if part.kind is Kind.WHERE and part.sort is REAL]
    parts = subterms(guards, lambda part: part.kind in (Kind.AND, Kind.OR, Kind.NOT))
    tests = [part for part in parts if part.kind in (Kind.EQ, Kind.LT, Kind.LE) and part.args[0].sort is INT]
    if not tests:
        return guess(hypotheses, goal)
    for test in tests:
        for truth, claim in ((TRUE, test), (FALSE, op(Kind.NOT, test))):
            if known := decide(hypotheses, claim):
                rest, facts = rewritten(goal, [(test, truth)])
                proof = by_guards(hypotheses, rest, guess, splits)
                return proof and decide(hypotheses, goal, [known, proof, *facts])
    proofs = []
    for case in (tests[0], op(Kind.NOT, tests[0])):
        if not splits or (proof := by_guards(assuming(hypotheses, case), goal, guess, splits - 1)) is None:
            return None
        proofs.append(proof)
    return decide(hypotheses, goal, proofs)


def by_axes(goal: Term) -> Plan | None:
    """Two axes that the parameters name are the same one, or they are not."""
    for test in (part.args[0] for part in subterms([goal]) if part.kind is Kind.WHERE):
        if test.kind is Kind.EQ and not test.level and test.args[0].sort is INT and all(map(_is_axis, test.args)):
            return _cases(goal, test, (test.args[0], test.args[1]), [test, op(Kind.EQ, *test.args[::-1])])
    return None


def _is_axis(term: Term) -> bool:
    parts = list(subterms([term]))
    has_parameter = any(part.kind is Kind.VAR and part.sort is INT for part in parts)
    return has_parameter and not any(part.kind in (Kind.WITNESS, Kind.AT, Kind.READ) for part in parts)


def by_equal_reads(goal: Term, guess: Guess) -> Plan | None:
    """Finds, one pair at a time, which reads are the same, and gives those one spelling."""
    reads = [part for part in outside_binders(goal) if part.kind is Kind.READ and root(part).kind is Kind.VAR]
    same: dict[Term, Term] = {}
    facts: list[Fact] = []
    for position, second in enumerate(reads if len(reads) <= _MOST_READS else []):
        for first in (read for read in reads[:position] if read.args[0] is second.args[0] and read not in same):
            if proof := guess(alike(first, second)):
                same[second] = first
                facts += [proof, congruence(first, second)]
                break
    return ([rewrite(goal, same)], facts) if same else None
