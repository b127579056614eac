"""What every tactic works with: plans, guesses, and the lemmas at hand."""

from collections.abc import Callable, Sequence
from typing import Protocol

from opsem.proofs.core.facts import Fact, decide, rewriting
from opsem.proofs.core.theorems import Theorem
from opsem.spec import Definition
from opsem.spec.simplify import build, op, rewrite
from opsem.spec.terms import Kind, Term
from opsem.spec.traces import Trace

type Plan = tuple[list[Term], list[Fact]]
"""Smaller goals, and the facts by which they give the goal."""

type Hypotheses = tuple[Term, ...]
type Prove = Callable[[Hypotheses, Term], Fact | None]

type Guess = Callable[[Term], Fact | None]
"""Tries briefly to prove a claim from the hypotheses at hand."""


class Lemmas(Protocol):
    def theorem(self, trace: Trace) -> Theorem | None: ...

    def instance(self, lemma: Definition, *arguments: Term) -> Fact | None:
        """A library theorem at these arguments, if the proof may use it."""

    @property
    def automatic(self) -> Sequence[Trace]: ...

    def unfolds(self, trace: Trace) -> bool: ...


def granted(fact: Fact, guess: Guess) -> Fact | None:
    """An instance of a lemma without its hypotheses, which would breed many more facts, if they plainly hold."""
    if fact.claim.kind is not Kind.OR:
        return fact
    met = guess(op(Kind.NOT, fact.claim.args[0]))
    return met and decide(met.hypotheses, op(Kind.OR, *fact.claim.args[1:]), [fact, met])


def rewritten(claim: Term, changes: Sequence[tuple[Term, Term]]) -> tuple[Term, list[Fact]]:
    """The claim after each change in turn, and the facts by which each keeps its truth."""
    facts = []
    for old, new in changes:
        facts.append(rewriting(old, new, claim))
        claim = rewrite(claim, {old: new})
    return claim, facts


def called(definition: Definition, *arguments: Term) -> Term:
    trace = definition.trace()
    return build(Kind.CALL, trace.results[0].sort, arguments, (trace, 0))


def is_call(term: Term, definition: Definition) -> bool:
    return term.kind is Kind.CALL and term.payload[0].definition is definition
