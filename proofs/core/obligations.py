"""What it means to prove a definition: the things assumed and the things to show, in order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from opsem.proofs.core.adjoint_law import adjoint_law
from opsem.proofs.core.domains import Sites, anywhere, domain, may_be_unreal, surely
from opsem.proofs.core.facts import RuleError, conjunction, normal
from opsem.proofs.core.infinities import has_infinity
from opsem.proofs.core.lines import CONCLUSION, STEPS, Library, Line, Role, Unproved
from opsem.spec.adjoints import holds_reals
from opsem.spec.conditions import Condition, Own, Topic, conditions
from opsem.spec.errors import DefinitionError
from opsem.spec.expr import Expr
from opsem.spec.gradients import Gradient
from opsem.spec.sorts import INT
from opsem.spec.terms import TRUE, Kind, Term, apply, bind, conjuncts, make, node, substitute, variable
from opsem.spec.theorems import Claim
from opsem.spec.traces import Step, Trace, implication


def _is_steering(term: Term) -> bool:
    """Whether it makes a boolean or an integer of reals."""
    is_discrete = term.kind in (Kind.EQ, Kind.LT, Kind.LE) or (term.kind is Kind.CAST and term.sort is INT)
    return (is_discrete or term.kind is Kind.APPLY) and any(holds_reals(arg.sort) for arg in term.args)


_is_steered = anywhere(_is_steering)


def _compared_reals(claim: Term) -> list[Condition]:
    """That the reals which a claim compares have values, though simplifying may drop the comparison, as in p | ~p."""

    def rule(term: Term, *_: Expr) -> Own:
        for arg in term.args if _is_steering(term) else ():
            if not arg.sort.is_function:
                yield from ((Topic.REALS, found.wording, Expr(found.claim)) for found in domain(normal(arg)))

    rules = dict.fromkeys((Kind.EQ, Kind.LT, Kind.LE, Kind.CAST, Kind.APPLY), rule)
    return Sites(rules, has_infinity, is_simplified=False).of(claim)


def _whatever_nan_does(claim: Term) -> Term:
    return surely(normal(claim)) if may_be_unreal(claim) and _is_steered(claim) else claim


class _Definedness:
    """The goals that a term is defined. In an operator a real may have no value, if no read depends on it."""

    def __init__(self, trace: Trace, library: Library) -> None:
        self.trace, self.library, self.is_claim = trace, library, isinstance(trace.definition, Claim)
        self.is_suspect = has_infinity if self.is_claim else may_be_unreal
        needs = [needed.condition for needed in (*trace.requirements, *trace.promises)]
        self.has_suspects = any(map(self.is_suspect, [*needs, *trace.results, *[step.claim for step in trace.steps]]))

    def _is_sound(self, call: Term) -> bool:
        callee = call.payload[0]
        # A callee is proved of real arguments. The state of a recursion round the call need not be one.
        has_state = any(holds_reals(given.sort) and given not in self.trace.variables for given in call.free)
        may_be_misled = any(map(self.is_suspect, call.args)) or (has_state and self.has_suspects)
        if any(may_be_unreal(arg) and _is_steered(arg) and not holds_reals(arg.sort) for arg in call.args):
            return False
        if may_be_misled and _is_steered(make(Kind.CALL, call.sort, callee.variables, call.payload)):
            return False
        # A theorem's use of itself is guarded by the measure, so it is defined by induction.
        return callee is self.trace or self.library.is_proved(callee)

    def __call__(self, term: Term, role: Role = Role.GOAL, is_requirement: bool = False) -> list[Line]:
        found = conditions(term, self._is_sound)
        if not self.is_claim:
            found = [replace(c, claim=_whatever_nan_does(c.claim)) for c in found if c.topic is not Topic.REALS]
        if self.is_claim and has_infinity(term):
            found += [*domain(normal(term)), *_compared_reals(term)]
        elif not self.is_claim and is_requirement and may_be_unreal(term):
            found += domain(normal(term))
        return [Line(role, c.claim, c.topic.value if role is Role.GOAL else STEPS, c.wording) for c in found]

    def assumed(self, hypotheses: Sequence[Term]) -> Iterator[Line]:
        """Each is shown to be defined before it is used. A later one may help with that, where it is defined itself."""
        goals = {claim: self(claim, is_requirement=True) for claim in conjuncts(*hypotheses)}
        yield from (Line(Role.HYPOTHESIS, claim) for claim in goals if not goals[claim])
        waiting = [claim for claim in goals if goals[claim]]
        while waiting:
            claim = waiting.pop(0)
            for goal in goals[claim]:
                if not waiting or self.library.shows(goal.claim):
                    yield goal
                else:
                    later = [implication([line.claim for line in goals[other]], other) for other in waiting]
                    yield replace(goal, statement=implication(later, goal.claim))
            yield Line(Role.HYPOTHESIS, claim)


def obligations(trace: Trace, library: Library, steps: Sequence[Step], measure: Term | None) -> Iterator[Line]:
    """A goal is only meaningful once those before it hold."""
    defined = _Definedness(trace, library)
    yield from (Line(Role.HYPOTHESIS, needed.condition) for needed in trace.requirements if needed.implicit)
    hypotheses = [needed.condition for needed in trace.requirements if not needed.implicit]
    if isinstance(trace.definition, Gradient):
        forward, ours = trace.definition.forward(trace)
        own = [claim for claim in hypotheses if claim.free.issubset(ours.values())]
        hypotheses = [claim for claim in hypotheses if claim not in own]
        if library.is_proved(forward):
            yield from (Line(Role.HYPOTHESIS, claim) for claim in (*own, *hypotheses))
            hypotheses = []
        else:
            # That some dy has the result's shape would already say that its sizes are naturals.
            yield from defined.assumed(own)
            for result in forward.results:
                yield from defined(substitute(result, ours))
    yield from defined.assumed(hypotheses)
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
        yield Line(Role.GOAL, _whatever_nan_does(promise.condition), Topic.CALLS.value, promise.label.__str__)
    for result in trace.results:
        yield from defined(result)
    if defined.is_claim:
        yield Line(Role.GOAL, trace.results[0], CONCLUSION, trace.results[0].__repr__)
    if isinstance(trace.definition, Gradient):
        yield from adjoint_law(trace, trace.definition, library)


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
    if any(map(has_infinity, args)):
        raise RuleError(f"{lemma} is about reals, so it cannot be given an infinity")
    if lemma is not trace:
        if not library.is_proved(lemma):
            raise Unproved(lemma)
        return claim
    if measure is None:
        raise Unproved(lemma)
    return own(claim, measure, Expr(substitute(measure, trace.at(args))))
