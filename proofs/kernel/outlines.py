"""What it means to prove a definition: the things assumed and the things to show, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property, partial
from typing import Protocol

from opsem.proofs.kernel.chain import Chained, by_chain_rule
from opsem.proofs.kernel.derivatives import Derivative
from opsem.proofs.kernel.facts import KernelError, conjunction, equal, normal
from opsem.proofs.kernel.sums import Expander, Loop, nested, total
from opsem.spec import Claim, DefinitionError, Gradient
from opsem.spec.adjoints import differentiable_inputs, holds_reals
from opsem.spec.conditions import Collector, Condition, Own, Topic, conditions, infinite_constant
from opsem.spec.expr import Expr
from opsem.spec.gradients import DerivedGradient, same_shape
from opsem.spec.simplify import implies, length, op
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import TRUE, Kind, Term, apply, bind, make, node, substitute, subterms, variable
from opsem.spec.traces import Step, Trace, implication

CONCLUSION, STEPS, ADJOINT = "the conclusion holds", "the steps hold", "it is the adjoint of the derivative"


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
    def is_proved(self, trace: Trace) -> bool: ...

    def smooth_gradient(self, trace: Trace) -> tuple[Trace, Sequence[Term]] | None: ...

    def restatement(self, trace: Trace) -> Trace | None:
        """A theorem that gives an operator's value in a form that can be differentiated."""


def outline(trace: Trace, library: Library, steps: Sequence[Step], measure: Term | None) -> Iterator[Line]:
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
        yield from _adjoint_law(trace, trace.definition, library)


def _cut_reals(claim: Term) -> list[Condition]:
    """That the reals which a claim casts to integers are defined: here x / 0 is 0, but NaN is no index."""

    def is_cut(term: Term) -> bool:
        return term.kind is Kind.CAST and term.sort is INT and term.args[0].sort is REAL

    def operand(term: Term, value: Expr) -> Own:
        for found in _about_reals([value.term] if is_cut(term) else [], conditions):
            yield Topic.REALS, found.wording, Expr(found.claim)

    has_cuts = any(map(is_cut, subterms([normal(claim)])))
    return _about_reals([claim], Collector({Kind.CAST: operand}, lambda _: False).of) if has_cuts else []


class Unproved(KernelError):
    """A proof cites a theorem that is not proved."""

    def __init__(self, lemma: Trace) -> None:
        super().__init__(f"it uses {lemma}, which is not proved")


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
    return own(claim, measure, Expr(substitute(measure, dict(zip(trace.variables, args, strict=True)))))


def _restated(term: Term, library: Library, done: dict[Term, Term]) -> Term:
    """The term with every operator that has a restatement replaced by it."""
    if term not in done and term.args:
        args = tuple(_restated(arg, library, done) for arg in term.args)
        if term.kind is Kind.LAMBDA:
            done[term] = bind(term.variables, args[-1])
        elif term.kind is Kind.CALL and not term.payload[0].opaque:
            done[term] = _restated_call(term, args, library, done)
        else:
            done[term] = make(term.kind, term.sort, args, term.payload)
    return done.get(term, term)


def _restated_call(term: Term, args: tuple[Term, ...], library: Library, done: dict[Term, Term]) -> Term:
    callee, which = term.payload
    theorem = library.restatement(callee)
    if theorem is None:
        body = _restated(callee.meaning(which), library, done)
        return substitute(body, dict(zip(callee.variables, args, strict=True)))
    theirs = dict(zip(callee.variables, theorem.variables, strict=True))
    needs = {substitute(needed.condition, theirs) for needed in callee.requirements}
    (statement,) = theorem.results
    is_equation = isinstance(theorem.definition, Claim) and statement.kind is Kind.EQ
    is_about_it = is_equation and statement.args[0] is make(term.kind, term.sort, theorem.variables, term.payload)
    if not (is_about_it and needs.issuperset(h.condition for h in theorem.requirements) and library.is_proved(theorem)):
        raise Unproved(theorem)
    return substitute(statement.args[1], dict(zip(theorem.variables, args, strict=True)))


def _smooth_root(term: Term, *operands: Expr) -> Own:
    if term.payload == "sqrt":
        yield Topic.REALS, lambda: f"{operands[0]} is not 0, where sqrt has no slope", operands[0] != 0


def _about_reals(terms: Sequence[Term], collect: Callable[[Term], list[Condition]]) -> list[Condition]:
    """An infinite constant is let through. It then stands for any real, so the law holds of it as a limit."""
    found = [condition for term in terms for condition in collect(term) if condition.topic is Topic.REALS]
    return [condition for condition in found if condition.wording is not infinite_constant]


def _entry(whole: Term) -> tuple[list[Loop], Callable[[Term], Term]]:
    """Loops over a tensor or a list of them, and the way to that entry in anything of its shape."""
    loops: list[Loop] = []

    def entry(value: Term) -> Term:
        for loop in loops:
            value = op(Kind.AT if value.sort.is_seq else Kind.READ, value, loop.point)
        return value

    while (part := entry(whole)).sort.parts:
        loops.append(Loop.over(length(part) if part.sort.is_seq else op(Kind.SHAPE, part)))
    return loops, entry


def _adjoint_law(trace: Trace, gradient: Gradient, library: Library) -> Iterator[Line]:
    """grad[j] is the derivative of Σ dy[i]·out[i] by x[j], wherever `out` is defined and has no kink."""
    forward, ours = gradient.forward(trace)
    calls = [make(Kind.CALL, r.sort, tuple(ours.values()), (forward, k)) for k, r in enumerate(forward.results)]
    outputs = [call for call in calls if holds_reals(call.sort)]
    inputs = [ours[given] for given in differentiable_inputs(forward)]

    roots = Collector({Kind.MATH: _smooth_root}, lambda _: False)
    for found in (*_about_reals(outputs, conditions), *_about_reals(outputs, roots.of)):
        yield Line(Role.ASSUMPTION, found.claim, wording=found.wording)
    for found in _about_reals(trace.results, conditions):
        yield Line(Role.GOAL, found.claim, Topic.REALS.value, found.wording)

    pairs = list(zip(trace.variables, outputs, strict=False))

    @cache
    def pairing() -> Term:
        parts = []
        for dy, output in pairs:
            value = normal(_restated(output, library, {}))
            loops, entry = _entry(value)
            parts.append(nested(Kind.SUM, loops, op(Kind.MUL, entry(dy), entry(value))))
        return total(parts)

    bodies = [(dy, substitute(forward.results[output.payload[1]], ours)) for dy, output in pairs]
    is_composed = isinstance(gradient, DerivedGradient) or any(
        part.kind is Kind.CALL and part.payload[0].definition.written_gradient() for part in subterms(forward.results)
    )
    for given, result in zip(inputs, trace.results, strict=True):
        shape_label = f"the gradient to {given} has its shape"
        yield Line(Role.GOAL, same_shape(Expr(result), Expr(given)).term, ADJOINT, shape_label.__str__)
        yield _law(
            pairing,
            given,
            result,
            by_chain_rule(bodies, given, result, library.smooth_gradient) if is_composed else None,
        )


def _law(pairing: Callable[[], Term], given: Term, result: Term, chained: Chained | None) -> Line:
    loops, entry = _entry(given)
    derivative = Derivative(given, [loop.point for loop in loops])
    tidy = Expander(defined=True).tidy

    def law(spelt: Callable[[Term], Term]) -> Term:
        kinks = conjunction(map(normal, derivative.kinks(spelt(pairing()))))
        slope = spelt(derivative(spelt(pairing())))
        return nested(Kind.ALL, loops, implies(kinks, equal(spelt(entry(normal(result))), slope)))

    def is_kinked() -> bool:
        # Multiplying out can show that a maximum cancels, as it does in a softmax.
        return bool(derivative.kinks(pairing()) and derivative.kinks(tidy(pairing())))

    has_kinks = chained.has_kinks if chained else is_kinked()

    def forms() -> Iterator[Term]:
        yield from [chained.claim] if chained else []
        yield from [law(tidy)] if has_kinks or not is_kinked() else []

    label = f"the gradient to {given} is the derivative of Σ dy·out by {given}"
    return Line(Role.GOAL, partial(law, lambda term: term), ADJOINT, label.__str__, False, forms, has_kinks)
