"""Theorems that a program states as terms, where a user would write a `@theorem`."""

from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter

from opsem.proofs.attempts import Available
from opsem.proofs.core.facts import RuleError
from opsem.proofs.core.theorems import Stuck, Theorem, establish
from opsem.proofs.tactics.auto import Auto
from opsem.proofs.tactics.congruence import is_best_as_written
from opsem.spec import Claim
from opsem.spec.terms import Term
from opsem.spec.traces import Requirement, Trace
from opsem.spec.work import at_most


@Claim
def obligation() -> None:
    """What each such theorem is called."""


def theorem_that(hypotheses: Sequence[Term], conclusion: Term, work: float) -> Theorem | None:
    """For all values of their variables: each is defined, and the hypotheses give the conclusion."""
    variables = sorted(conclusion.free.union(*[claim.free for claim in hypotheses]), key=attrgetter("digest"))
    trace = Trace(obligation, {}, tuple(variables), [Requirement(claim, "") for claim in hypotheses], (conclusion,))
    available = Available(trace)
    with suppress(Stuck, RuleError, RecursionError), at_most(work):
        return establish(
            trace, Auto(available), available.theorem, available.restatement, as_written=is_best_as_written
        )
    return None
