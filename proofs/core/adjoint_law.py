"""What a gradient must equal: the derivative of Σ dy·out, element by element."""

from collections.abc import Callable, Generator, Iterator, Sequence
from functools import cache, partial

from opsem.proofs.core.chain import Chained, by_chain_rule
from opsem.proofs.core.derivatives import Derivative
from opsem.proofs.core.domains import PARTIAL, Sites, domain, limits, may_be_unreal
from opsem.proofs.core.facts import conjunction, equal, normal
from opsem.proofs.core.infinities import extended, has_infinity
from opsem.proofs.core.kinks import assumable, kinks, roots
from opsem.proofs.core.lines import ADJOINT, STEPS, Library, Line, Role, Unproved, law_of
from opsem.proofs.core.sums import Expander, SumLoop, nested, total
from opsem.spec.adjoints import differentiable_inputs, holds_reals, is_tensors
from opsem.spec.conditions import Condition, Topic
from opsem.spec.expr import Expr
from opsem.spec.gradients import DerivedGradient, Gradient, same_shape
from opsem.spec.primitives import for_all
from opsem.spec.simplify import implies, length, op
from opsem.spec.terms import Kind, Term, make, node, substitute, subterms, with_args
from opsem.spec.theorems import Claim
from opsem.spec.traces import Trace


def adjoint_law(trace: Trace, gradient: Gradient, library: Library) -> Iterator[Line]:
    """grad[j] is the derivative of Σ dy[i]·out[i] by x[j], wherever `out` has a value and no kink.

    An infinite element of `out` counts as constant.
    """
    forward, ours = gradient.forward(trace)
    calls = [make(Kind.CALL, r.sort, tuple(ours.values()), (forward, k)) for k, r in enumerate(forward.results)]
    outputs = [call for call in calls if holds_reals(call.sort)]
    inputs = [ours[given] for given in differentiable_inputs(forward)]
    pairs = list(zip(trace.variables, outputs, strict=False))
    is_plain = not any(map(has_infinity, (*outputs, *trace.results)))

    def is_total(call: Term) -> bool:
        takes_function = any(arg.sort.is_function for arg in call.args)
        return call.payload[0] is not forward and not takes_function and library.is_total(call.payload[0])

    in_full = Sites(PARTIAL, may_be_unreal, is_simplified=False, is_sound=is_total).of
    filled = node(Kind.OR, *[has_elements([dy]) for dy, _ in pairs])
    has_values = [found for output in outputs for found in in_full(output)]
    yield from _where_defined(trace, outputs, has_values, filled, library)
    has_flat_roots = yield from _off_roots(outputs, inputs, filled, library)
    for result in trace.results:
        goals = in_full(result)
        if has_infinity(result) or not all(library.shows(found.claim) for found in goals):
            goals = domain(normal(result))
        yield from (Line(Role.GOAL, found.claim, Topic.REALS.value, found.wording) for found in goals)

    @cache
    def pairing() -> Term:
        parts = []
        for dy, output in pairs:
            value = normal(_restated(output, library, {}) if is_plain else output)
            loops, element = _element(value)
            number = extended(element(value))
            parts.append(nested(Kind.SUM, loops, op(Kind.MUL, element(dy), number.unless_infinite(number.value))))
        return total(parts)

    bodies = [(dy, substitute(forward.results[output.payload[1]], ours)) for dy, output in pairs]
    is_composed = isinstance(gradient, DerivedGradient) or any(
        part.kind is Kind.CALL and part.payload[0].definition.written_gradient() for part in subterms(forward.results)
    )
    for given, result in zip(inputs, trace.results, strict=True):
        shape_label = f"the gradient to {given} has its shape"
        yield Line(Role.GOAL, same_shape(Expr(result), Expr(given)).term, ADJOINT, shape_label.__str__)
        chained = None
        if is_composed and is_plain:
            chained = by_chain_rule(bodies, given, result, library.smooth_gradient, has_flat_roots)
        yield _law(pairing, given, result, chained, has_flat_roots)


def has_elements(variables: Sequence[Term]) -> Term:
    """That none of these is an empty tensor of reals."""

    def is_filled(whole: Expr) -> Expr:
        if whole.term.sort.is_tensor:
            return whole.shape >= 1
        return (whole.len >= 1) & for_all(whole.len, lambda k: is_filled(whole[k]))

    tensors = [given for given in variables if is_tensors(given.sort) and holds_reals(given.sort)]
    return node(Kind.AND, *[is_filled(Expr(given)).term for given in tensors])


def _known(found: Condition) -> Line:
    return Line(Role.STEP, found.claim, "", found.wording, is_kept=True)


def _uses_all(needed: Term, in_full: Sequence[Condition], filled: Term, library: Library) -> bool:
    """Whether to assume something of the elements that are used is to assume it of all.

    `filled` says that a result has an element: broadcasting against an empty tensor drops them all.
    """
    premise = conjunction([normal(filled), needed])
    return all(library.shows(implies(premise, normal(found.claim))) for found in in_full)


def _where_defined(
    trace: Trace, outputs: Sequence[Term], in_full: list[Condition], filled: Term, library: Library
) -> Iterator[Line]:
    """The operator is assumed to have a value, and then what that implies is known.

    `in_full` says that each tensor on the way has a value at every element, which is more if some are never used.
    """
    is_plain = not any(map(has_infinity, outputs))
    unknown = []
    for found in in_full:
        if is_plain and library.shows(found.claim):
            yield _known(found)
        else:
            unknown.append(found)
    if is_plain and not unknown:
        return
    used = list(map(normal, outputs))
    for found in (found for term in used for found in limits(term)):
        yield Line(Role.STEP, found.claim, STEPS, found.wording)
    needed = conjunction(assumable(term, trace.variables) for term in used)
    if is_plain and _uses_all(needed, unknown, filled, library):
        yield from (Line(Role.ASSUMPTION, found.claim, wording=found.wording) for found in unknown)
        return
    yield Line(Role.ASSUMPTION, needed, wording="the reals that its results use have values".__str__)
    for found in unknown if is_plain else ():
        yield Line(Role.ASSUMPTION, node(Kind.OR, filled, found.claim))
    for found in (found for term in used for found in domain(term)):
        yield Line(Role.STEP, found.claim, Topic.REALS.value, found.wording, is_kept=True)


def _off_roots(
    outputs: Sequence[Term], inputs: Sequence[Term], filled: Term, library: Library
) -> Generator[Line, None, bool]:
    """No root that a result uses is assumed to be just reaching 0. Returns whether one may stay there."""
    above_zero = roots(outputs, inputs, may_stay=False)
    if not all(library.shows(found.claim) for found in above_zero):
        in_full = [found for found in roots(outputs, inputs, may_stay=True) if not library.shows(found.claim)]
        needed = conjunction(normal(found.claim) for found in roots(outputs, inputs, may_stay=True, only_used=True))
        if _uses_all(needed, in_full, filled, library):
            yield from (Line(Role.ASSUMPTION, found.claim, wording=found.wording) for found in in_full)
        else:
            if not library.shows(needed):
                yield Line(Role.ASSUMPTION, needed, wording="no root that its results use is just reaching 0".__str__)
            yield from (Line(Role.ASSUMPTION, node(Kind.OR, filled, found.claim)) for found in in_full)
    has_flat_roots = False
    for found in above_zero:
        if library.shows(found.claim):
            yield _known(found)
        else:
            has_flat_roots = True
    return has_flat_roots


def _law(pairing: Callable[[], Term], given: Term, result: Term, chained: Chained | None, has_flat_roots: bool) -> Line:
    loops, element = _element(given)
    derivative = Derivative(given, [loop.point for loop in loops], has_flat_roots)
    tidy = Expander(defined=True).tidy

    @cache
    def premises() -> list[Term]:
        # Multiplying out can show that a maximum cancels, as it does in a softmax.
        found = kinks(derivative, pairing())
        return found if found and kinks(derivative, tidy(pairing())) else []

    def law(spelt: Callable[[Term], Term]) -> Term:
        claimed = extended(element(normal(result)))
        is_right = equal(spelt(claimed.value), spelt(derivative(spelt(pairing()))))
        smooth = spelt(conjunction(map(normal, premises())))
        return nested(Kind.ALL, loops, implies(smooth, conjunction([op(Kind.NOT, claimed.infinite), is_right])))

    has_kinks = chained.has_kinks if chained else bool(premises())

    def forms() -> Iterator[Term]:
        yield from [chained.claim] if chained else []
        yield from [law(tidy)] if has_kinks or not premises() else []

    return Line(Role.GOAL, partial(law, lambda term: term), ADJOINT, partial(law_of, given), False, forms, has_kinks)


def _element(whole: Term) -> tuple[list[SumLoop], Callable[[Term], Term]]:
    """Loops over a tensor or a list of them, and the way to that element in anything of its shape."""
    loops: list[SumLoop] = []

    def element(value: Term) -> Term:
        for loop in loops:
            value = op(Kind.AT if value.sort.is_seq else Kind.READ, value, loop.point)
        return value

    while (part := element(whole)).sort.parts:
        loops.append(SumLoop.over(length(part) if part.sort.is_seq else op(Kind.SHAPE, part)))
    return loops, element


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
