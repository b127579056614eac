"""Choices between integers that the hypotheses make idle, such as broadcasting leaves in an index."""

from opsem.proofs.tactics.plans import Hypotheses, Plan
from opsem.proofs.tactics.rewriting import Equation, Rewriter, equation
from opsem.spec.sorts import INT
from opsem.spec.terms import Kind, Term, subterms


def _is_about_a_size(term: Term) -> bool:
    """Such as `where(n == 1, 0, k)`, or `maximum(n, 1)`."""
    if term.kind is not Kind.WHERE or term.sort is not INT:
        return False
    test, *branches = term.args
    is_plain = not test.level and any(side.kind is Kind.CONST for side in test.args)
    return is_plain and sum(branch.kind is Kind.CONST for branch in branches) == 1


def _general_branch(hypotheses: Hypotheses, choice: Term) -> Equation | None:
    branch = next(branch for branch in choice.args[1:] if branch.kind is not Kind.CONST)
    return equation(hypotheses, choice, branch, [])


def without_idle_choices(hypotheses: Hypotheses, goal: Term) -> Plan | None:
    """Only where there is a sum to cancel: a divisor does so only if it is spelt as the sum is."""
    divisors = list(subterms(part.args[1] for part in subterms([goal]) if part.kind is Kind.DIV))
    has_sums = any(part.kind is Kind.SUM and part.args[0].sort is INT for part in divisors)
    return Rewriter(_is_about_a_size, _general_branch).plan(hypotheses, goal) if has_sums else None
