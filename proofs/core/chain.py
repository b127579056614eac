"""The chain rule: the derivative of a composition, from the proved gradients of the operators that it calls.

Weights flow back from tensor to tensor. Where the gradient under proof names a tensor's weight, the two are
shown equal there, and its name is carried on. So each goal is about one step, however deep the composition.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from opsem.proofs.core.derivatives import Derivative
from opsem.proofs.core.facts import RuleError, conjunction, normal
from opsem.proofs.core.kinks import kinks
from opsem.spec.adjoints import differentiable_inputs, height, holds_reals
from opsem.spec.conditions import Topic, conditions
from opsem.spec.expr import Expr
from opsem.spec.gradients import Gradient
from opsem.spec.primitives import tensor
from opsem.spec.simplify import op, over
from opsem.spec.sorts import REAL, tensor_of
from opsem.spec.terms import Kind, Term, make, node, rewrite_with, substitute, subterms, variable
from opsem.spec.traces import Trace, body_of

VALUES = tensor_of(REAL)

type Smooth = Callable[[Trace], tuple[Trace, Sequence[Term]] | None]
"""For an operator with one result: a gradient that is proved with no kink left out, and what its law assumes."""


def _is_node(term: Term) -> bool:
    return term.sort is VALUES and not term.level and term.kind in (Kind.VAR, Kind.CALL, Kind.TENSOR)


def _nodes(term: Term) -> set[Term]:
    return set(filter(_is_node, subterms([term])))


def _equal_in_general(a: Term, b: Term) -> Term:
    """a == b, with each tensor that both compute taken as any tensor of its shape."""
    shared = [part for part in _nodes(a) & _nodes(b) if part.args]
    names = {part: tensor(Expr(part).shape, Expr(variable("shared", VALUES)).__getitem__).term for part in shared}
    return normal(rewrite_with(make, node(Kind.EQ, a, b), names))


def _sum(like: Term, shares: Sequence[Term]) -> Term:
    if len(shares) == 1:
        return shares[0]
    return tensor(Expr(like).shape, lambda j: sum([Expr(share)[j] for share in shares], 0.0)).term


def _slopes(term: Term, by: Term, has_flat_roots: bool) -> Term:
    return over(Kind.TENSOR, op(Kind.SHAPE, by), lambda j: Derivative(by, [j], has_flat_roots)(term))


def _has_kinks(term: Term, by: Term) -> bool:
    return bool(kinks(Derivative(by, None), term))


def _named_weights(result: Term, cotangents: Iterable[Term]) -> dict[Term, Term]:
    """A guess at the weight that a gradient gives each tensor. It is not trusted."""
    carrying = [part for part in subterms([result]) if _is_node(part) and not part.free.isdisjoint(cotangents)]
    shaped = [part for part in carrying if part.kind is Kind.TENSOR and part.args[0].kind is Kind.SHAPE]
    found = {part.args[0].args[0]: part for part in reversed(shaped)}
    for part in carrying:
        if part.kind is Kind.CALL and isinstance(gradient := part.payload[0].definition, Gradient):
            forward = gradient.forward(part.payload[0])[0]
            found[make(Kind.CALL, VALUES, part.args[1:], (forward, 0))] = part.args[0]
    return found


class Chained(NamedTuple):
    claim: Term
    """It follows from this that the gradient is right."""
    has_kinks: bool


def by_chain_rule(
    bodies: Sequence[tuple[Term, Term]], source: Term, result: Term, smooth: Smooth, has_flat_roots: bool
) -> Chained | None:
    """That the result is the derivative of Σ dy·body by the source, given each dy with its body."""
    if any(term.sort is not VALUES for term in (source, *[body for _, body in bodies])):
        return None
    chain = _Chain(source, smooth, has_flat_roots)
    try:
        return Chained(chain.law(bodies, result), chain.has_kinks)
    except RuleError:
        return None  # some part has no rule of its own, and is only known through a restatement


class _Chain:
    """Carries a weight for each element of a tensor back to one input."""

    def __init__(self, source: Term, smooth: Smooth, has_flat_roots: bool) -> None:
        self.source, self.smooth, self.has_flat_roots = source, smooth, has_flat_roots
        self.goals: list[Term] = []
        self.has_kinks = False

    def law(self, bodies: Sequence[tuple[Term, Term]], result: Term) -> Term:
        named = _named_weights(result, [dy for dy, _ in bodies])
        shares: dict[Term, list[Term]] = {self.source: []}

        def collect(flows: Iterable[tuple[Term, Term]]) -> None:
            for value, share in flows:
                if self.source in value.free:
                    shares.setdefault(value, []).append(share)

        collect((body, dy) for dy, body in bodies)
        while waiting := [value for value in shares if value is not self.source]:
            value = max(waiting, key=height)
            weight = _sum(value, shares.pop(value))
            if named.get(value, weight) is not weight:
                self.goals.append(_equal_in_general(named[value], weight))
                weight = named[value]
            collect(self._call(value, weight) if value.kind is Kind.CALL else self._formula(value, weight))
        return conjunction([*self.goals, _equal_in_general(result, _sum(self.source, shares[self.source]))])

    def _call(self, value: Term, weight: Term) -> Iterator[tuple[Term, Term]]:
        callee = value.payload[0]
        arguments = callee.at(value.args)
        is_plain = all(
            arg.sort is VALUES or not holds_reals(arg.sort) or self.source not in arg.free for arg in value.args
        )
        found = self.smooth(callee) if is_plain else None
        if found is None:
            yield body_of(value), weight
            return
        gradient, assumptions = found
        values = gradient.at([weight, *value.args])
        # The call may stand under a guard, but its gradient is used everywhere, and is only known where it is defined.
        needs = [needed.condition for needed in callee.requirements]
        defined = [found.claim for need in needs for found in conditions(need) if found.topic is not Topic.REALS]
        self.goals += [normal(substitute(claim, arguments)) for claim in (*needs, *defined)]
        self.goals += [normal(substitute(assumption, values)) for assumption in assumptions]
        tests = [normal(arg) for arg in value.args if arg.sort is not VALUES and self.source in arg.free]
        self.has_kinks |= any(_has_kinks(test, self.source) for test in tests)
        compared = [given for given in callee.variables if given not in differentiable_inputs(callee)]
        self.has_kinks |= any(given.sort is VALUES and self.source in arguments[given].free for given in compared)
        for k, given in enumerate(differentiable_inputs(callee)):
            yield arguments[given], make(Kind.CALL, VALUES, (weight, *value.args), (gradient, k))

    def _formula(self, value: Term, weight: Term) -> Iterator[tuple[Term, Term]]:
        """Differentiates by each tensor that the formula reads, as if that were a parameter."""
        parts = subterms(value.args, lambda part: not _is_node(part))
        names = {part: variable("read", VALUES) for part in parts if _is_node(part)}
        held, body = variable("weight", VALUES), normal(rewrite_with(make, value, names))
        values = {held: weight, **{name: part for part, name in names.items()}}
        pairing = over(
            Kind.SUM, op(Kind.SHAPE, body), lambda i: op(Kind.MUL, op(Kind.READ, held, i), op(Kind.READ, body, i))
        )
        used = {arg for user in subterms([pairing]) if user.kind is not Kind.SHAPE for arg in user.args}
        for part, name in names.items():
            if name in used and self.source in part.free:
                self.has_kinks |= _has_kinks(pairing, name)
                yield part, substitute(_slopes(pairing, name, self.has_flat_roots), values)
