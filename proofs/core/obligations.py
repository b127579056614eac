"""What it means to prove a definition: the things assumed and the things to show, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from opsem.proofs.core.adjoint_law import adjoint_law
from opsem.proofs.core.facts import conjunction, normal
from opsem.proofs.core.lines import CONCLUSION, STEPS, Library, Line, Role, Unproved, about_reals
from opsem.spec import Claim, DefinitionError, Gradient
from opsem.spec.conditions import Collector, Condition, Own, Topic, conditions
from opsem.spec.expr import Expr
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import TRUE, Kind, Term, apply, bind, node, substitute, subterms, variable
from opsem.spec.traces import Step, Trace, implication


def obligations(trace: Trace, library: Library, steps: Sequence[Step], measure: Term | None) -> Iterator[Line]:
    """A goal is only meaningful once those before it hold."""
    is_claim = isinstance(trace.definition, Claim)

    def defined(term: Term, role: Role = Role.GOAL, reals: bool = is_claim) -> Iterator[Line]:
        # A theorem's use of itself is guarded by the measure, so it is defined by induction.
        for found in conditions(term, lambda callee: callee is trace or library.is_proved(callee)):
            if reals or found.topic is not Topic.REALS:
                for each in (found,) if reals else (*_cut_reals(found.claim), found):
                    yield Line(role, each.claim, each.topic.value if role is Role.GOAL else STEPS, each.wording)

    hypotheses = [needed.condition for needed in trace.requirements]
    if isinstance(trace.definition, Gradient):
        forward, ours = trace.definition.forward(trace)
        if not library.is_proved(forward):
            # That some dy has the result's shape would already say that its sizes are naturals.
            own = [claim for claim in hypotheses if claim.free.issubset(ours.values())]
            hypotheses = [claim for claim in hypotheses if claim not in own]
            yield from (Line(Role.HYPOTHESIS, claim) for claim in own)
            for part in (*own, *[substitute(result, ours) for result in forward.results]):
                yield from defined(part)
    yield from (Line(Role.HYPOTHESIS, claim) for claim in hypotheses)
    for needed in trace.requirements:
        if not needed.implicit:
            yield from defined(needed.condition)
    yield Line(Role.DEFINED, conjunction([]))
    if measure is not None:
        yield from defined(measure, Role.STEP)
    for step in steps:
        if step.cited:
            yield from defined(_cited(step.claim, trace, library, measure, _guarding_nothing), Role.STEP)
            yield Line(Role.CITATION, _cited(step.claim, trace, library, measure, _if_smaller))
        else:
            yield from defined(step.claim, Role.STEP)
            yield Line(Role.STEP, step.claim, STEPS, step.claim.__repr__, is_kept=True)
    for promise in trace.promises:
        yield from defined(promise.condition)
        yield Line(Role.GOAL, promise.condition, Topic.CALLS.value, promise.label.__str__)
    for result in trace.results:
        yield from defined(result)
    if is_claim:
        yield Line(Role.GOAL, trace.results[0], CONCLUSION, trace.results[0].__repr__)
    if isinstance(trace.definition, Gradient):
        yield from adjoint_law(trace, trace.definition, library)


def _cut_reals(claim: Term) -> list[Condition]:
    """That the reals which a claim casts to integers are defined: here x / 0 is 0, but NaN is no index."""

    def is_cut(term: Term) -> bool:
        return term.kind is Kind.CAST and term.sort is INT and term.args[0].sort is REAL

    def operand(term: Term, value: Expr) -> Own:
        for found in about_reals([value.term] if is_cut(term) else [], conditions):
            yield Topic.REALS, found.wording, Expr(found.claim)

    has_cuts = any(map(is_cut, subterms([normal(claim)])))
    return about_reals([claim], Collector({Kind.CAST: operand}, lambda _: False).of) if has_cuts else []


def _if_smaller(use: Term, measure: Term, smaller: Expr) -> Term:
    return implication([((0 <= smaller) & (smaller < Expr(measure))).term], use)


def _guarding_nothing(use: Term, measure: Term, smaller: Expr) -> Term:
    """What has to be defined in a theorem's use of itself, which may be false or be given a partial function."""
    parts = [use, (0 <= smaller).term] if any(given.sort.is_function for given in measure.free) else [use]
    return node(Kind.AND, *[node(Kind.OR, part, TRUE) for part in parts])


def _cited(claim: Term, trace: Trace, library: Library, measure: Term | None, own: Callable[..., Term]) -> Term:
    """The citation as a truth: calls of proved theorems, under ∀, `&` and premises. `own` takes those of itself."""
    kind, args = claim.kind, claim.args
    if kind is Kind.AND:
        return node(kind, *[_cited(arg, trace, library, measure, own) for arg in args])
    if kind is Kind.OR:
        return node(kind, *args[:-1], _cited(args[-1], trace, library, measure, own))
    if kind in (Kind.ALL, Kind.EVERY):
        point = variable("k", args[-1].sort.parts[0])
        return node(kind, *args[:-1], bind([point], _cited(apply(args[-1], point), trace, library, measure, own)))
    if kind is not Kind.CALL or not isinstance(claim.payload[0].definition, Claim):
        raise DefinitionError(f"use takes calls of theorems, not `{claim}`: to prove a claim first, write have(...)")
    lemma = claim.payload[0]
    if lemma is not trace:
        if not library.is_proved(lemma):
            raise Unproved(lemma)
        return claim
    if measure is None:
        raise DefinitionError(f"{trace} uses itself, so it must say what gets smaller: write induction(n)")
    return own(claim, measure, Expr(substitute(measure, trace.at(args))))
