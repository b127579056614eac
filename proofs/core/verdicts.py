"""The one place where a status is decided. Each but "unknown" needs both a test on numbers and its own evidence."""

from collections.abc import Sequence
from dataclasses import InitVar, dataclass
from typing import Literal

from opsem.proofs.core.adjoint_law import has_elements
from opsem.proofs.core.facts import SEAL, conjunction, insist
from opsem.proofs.core.infinities import has_infinity, over_reals
from opsem.proofs.core.theorems import Tactic, Theorem, checked
from opsem.proofs.core.trials import Fault, Trials
from opsem.spec.definitions import Definition
from opsem.spec.terms import FALSE, conjuncts
from opsem.spec.traces import Trace

type Status = Literal["proved", "refuted", "vacuous", "unknown"]
_WORST_FIRST = ("refuted", "unknown", "vacuous", "proved")


@dataclass(frozen=True)
class Verdict:
    seal: InitVar[object]
    trace: Trace
    status: Status
    tested: int = 0
    """At how many inputs the whole claim was seen to hold."""
    theorem: Theorem | None = None
    fault: Fault | None = None

    def __post_init__(self, seal: object) -> None:
        insist(seal is SEAL or self.status == "unknown", "only the core gives verdicts")


def says_something(trials: Trials, theorem: Theorem | None) -> bool:
    """Whether an input has been seen of which the theorem speaks."""
    if theorem is not None and (theorem.assumptions or theorem.has_kinks):
        return trials.inhabits(theorem.assumptions)
    return trials.met > 0


def judge(trials: Trials, theorem: Theorem | None, tactic: Tactic | None = None) -> Verdict:
    """With a tactic, it also tries to show that no input meets the hypotheses."""
    trace = trials.trace
    insist(isinstance(trials, Trials), "those are not trials")
    insist(theorem is None or (isinstance(theorem, Theorem) and theorem.trace is trace), "that is another's theorem")
    if trials.fault is not None:
        return Verdict(SEAL, trace, "refuted", trials.agreed, fault=trials.fault)
    if says_something(trials, theorem):
        return Verdict(SEAL, trace, "proved" if theorem else "unknown", trials.agreed, theorem)
    hypotheses = list(trials.requirements)
    if theorem is not None and trials.met:
        hypotheses += [*theorem.assumptions, has_elements(trace.variables)]
    # Only a theorem has shown that its infinities keep within the limits of their translation.
    known = conjuncts(conjunction(over_reals(claim) for claim in hypotheses if theorem or not has_infinity(claim)))
    is_vacuous = tactic is not None and not trials.smooth and checked(tactic, known, FALSE) is not None
    return Verdict(SEAL, trace, "vacuous" if is_vacuous else "unknown", trials.agreed, theorem)


def worst(definition: Definition, verdicts: Sequence[Verdict]) -> Verdict:
    """The verdict on a definition, from those on its choices of options."""
    found = min(verdicts, key=lambda verdict: _WORST_FIRST.index(verdict.status))
    is_complete = [verdict.trace for verdict in verdicts] == definition.traces()
    insist(is_complete or found.status in ("refuted", "unknown"), "a choice of options has no verdict")
    return found
