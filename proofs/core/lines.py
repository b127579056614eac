"""The lines of a proof's obligations: what each assumes or asks, and the library that they may draw on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Protocol

from opsem.proofs.core.facts import RuleError
from opsem.spec.terms import Term
from opsem.spec.traces import Trace

CONCLUSION, STEPS, ADJOINT = "the conclusion holds", "the steps hold", "it is the adjoint of the derivative"


def law_of(source: Term) -> str:
    return f"the gradient to {source} is the derivative of Σ dy·out by {source}"


class Role(Enum):
    HYPOTHESIS = auto()
    DEFINED = auto()
    """From here on, the hypotheses are known to be defined."""
    ASSUMPTION = auto()
    """A hypothesis that a gradient's law adds."""
    CITATION = auto()
    GOAL = auto()
    STEP = auto()
    """A goal that is no part of the statement."""


@dataclass(frozen=True)
class Line:
    role: Role
    statement: Term | Callable[[], Term]
    title: str = ""
    wording: Callable[[], str] = str
    is_kept: bool = False
    """Whether later goals may use it."""
    forms: Callable[[], Iterator[Term]] | None = None
    """Claims to prove in its place. Any one of them gives it."""
    has_kinks: bool = False

    @cached_property
    def claim(self) -> Term:
        """A gradient's law grows fast with the depth of a composition, so it is only written out on demand."""
        return self.statement if isinstance(self.statement, Term) else self.statement()

    @property
    def label(self) -> str:
        return self.wording()


class Library(Protocol):
    """What is known to hold, at the point that a proof has reached."""

    def shows(self, claim: Term) -> bool:
        """Whether a brief try proves this from the lines so far."""

    def is_proved(self, trace: Trace) -> bool: ...

    def is_total(self, trace: Trace) -> bool:
        """Whether its reals are proved to have values wherever its requirements hold."""

    def smooth_gradient(self, trace: Trace) -> tuple[Trace, Sequence[Term]] | None: ...

    def restatement(self, trace: Trace) -> Trace | None:
        """A theorem that gives an operator's value in a form that can be differentiated."""


class Unproved(RuleError):
    """A proof cites a theorem that is not proved."""

    def __init__(self, lemma: Trace) -> None:
        super().__init__(f"it uses {lemma}, which is not proved")
