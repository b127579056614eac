"""What a gradient must equal: the derivative of Σ dy·out, entry by entry."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial

from opsem.proofs.core.chain import Chained, by_chain_rule
from opsem.proofs.core.derivatives import Derivative
from opsem.proofs.core.facts import conjunction, equal, normal
from opsem.proofs.core.lines import ADJOINT, Library, Line, Role, Unproved, about_reals
from opsem.proofs.core.sums import Expander, Loop, nested, total
from opsem.spec import Claim, Gradient
from opsem.spec.adjoints import differentiable_inputs, holds_reals
from opsem.spec.conditions import Collector, Own, Topic, conditions
from opsem.spec.expr import Expr
from opsem.spec.gradients import DerivedGradient, same_shape
from opsem.spec.simplify import implies, length, op
from opsem.spec.sorts import REAL
from opsem.spec.terms import FALSE, TRUE, Kind, Term, make, node, substitute, subterms, with_args
from opsem.spec.traces import Trace


def adjoint_law(trace: Trace, gradient: Gradient, library: Library) -> Iterator[Line]:
    """grad[j] is the derivative of Σ dy[i]·out[i] by x[j], wherever `out` is defined and has no kink."""
    forward, ours = gradient.forward(trace)
    calls = [make(Kind.CALL, r.sort, tuple(ours.values()), (forward, k)) for k, r in enumerate(forward.results)]
    outputs = [call for call in calls if holds_reals(call.sort)]
    inputs = [ours[given] for given in differentiable_inputs(forward)]

    roots = Collector({Kind.MATH: partial(_smooth_root, frozenset(inputs))}, lambda _: False)
    for found in (*about_reals(outputs, conditions), *about_reals(outputs, roots.of)):
        yield Line(Role.ASSUMPTION, found.claim, wording=found.wording)
    for found in about_reals(trace.results, conditions):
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


@lru_cache(maxsize=1 << 12)
def _varies(term: Term, inputs: frozenset[Term]) -> Term:
    """A truth that is false only where the inputs' entries play no part in the term."""
    if term.sort is not REAL or inputs.isdisjoint(term.free):
        return FALSE
    if term.kind is Kind.WHERE:
        a, b = (_varies(branch, inputs) for branch in term.args[1:])
        return a if a is b else node(Kind.WHERE, term.args[0], a, b)
    if term.kind in (Kind.ADD, Kind.MUL, Kind.NEG, Kind.DIV, Kind.MATH, Kind.CAST):
        return op(Kind.OR, FALSE, *[_varies(arg, inputs) for arg in term.args])
    return TRUE


def _smooth_root(inputs: frozenset[Term], term: Term, *operands: Expr) -> Own:
    if term.payload == "sqrt" and (varies := _varies(term.args[0], inputs)) is not FALSE:
        claim = operands[0] != 0 if varies is TRUE else ~Expr(varies) | (operands[0] != 0)
        yield Topic.REALS, lambda: f"{operands[0]} is not 0 where it varies, since sqrt has no slope at 0", claim


def _restated(term: Term, library: Library, done: dict[Term, Term]) -> Term:
    """The term with every operator that has a restatement replaced by it."""
    if term not in done and term.args:
        args = tuple(_restated(arg, library, done) for arg in term.args)
        is_open_call = term.kind is Kind.CALL and not term.payload[0].opaque
        done[term] = _restated_call(term, args, library, done) if is_open_call else with_args(term, args)
    return done.get(term, term)


def _restated_call(term: Term, args: tuple[Term, ...], library: Library, done: dict[Term, Term]) -> Term:
    callee, which = term.payload
    theorem = library.restatement(callee)
    if theorem is None:
        body = _restated(callee.meaning(which), library, done)
        return substitute(body, callee.at(args))
    theirs = callee.at(theorem.variables)
    needs = {substitute(needed.condition, theirs) for needed in callee.requirements}
    (statement,) = theorem.results
    is_equation = isinstance(theorem.definition, Claim) and statement.kind is Kind.EQ
    is_about_it = is_equation and statement.args[0] is make(term.kind, term.sort, theorem.variables, term.payload)
    if not (is_about_it and needs.issuperset(h.condition for h in theorem.requirements) and library.is_proved(theorem)):
        raise Unproved(theorem)
    return substitute(statement.args[1], theorem.at(args))
