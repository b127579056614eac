"""The chain rule: the derivative of a composition, from the proved gradients of the operators that it calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from opsem.proofs.kernel.derivatives import Derivative
from opsem.proofs.kernel.facts import normal
from opsem.spec.adjoints import differentiable_inputs, holds_reals
from opsem.spec.simplify import op, over, replace
from opsem.spec.sorts import REAL, tensor_of
from opsem.spec.terms import Kind, Term, bind, make, substitute, subterms, variable
from opsem.spec.traces import Trace

VALUES = tensor_of(REAL)

Smooth = Callable[[Trace], tuple[Trace, Sequence[Term]] | None]
"""For an operator with one result: a gradient that is proved with no kink left out, and what its law assumes."""


def _with(term: Term, names: Mapping[Term, Term]) -> Term:
    if term in names or not term.args:
        return names.get(term, term)
    if term.kind is Kind.LAMBDA:
        return bind(term.variables, _with(term.body, names))
    return make(term.kind, term.sort, tuple(_with(arg, names) for arg in term.args), term.payload)


def _is_node(term: Term) -> bool:
    return term.sort is VALUES and not term.level and term.kind in (Kind.VAR, Kind.CALL, Kind.TENSOR)


def _slopes(term: Term, by: Term) -> Term:
    return over(Kind.TENSOR, op(Kind.SHAPE, by), lambda j: Derivative(by, [j])(term))


class Chain:
    """Carries a weight for each entry of a tensor back to one input."""

    def __init__(self, source: Term, smooth: Smooth) -> None:
        self.source, self.smooth = source, smooth
        self.needs: list[Term] = []
        """What the laws of the gradients that were used assume. These have to be shown."""

    def back(self, value: Term, weight: Term) -> Iterator[Term]:
        """Simplified tensors that add up to the derivative of Σ weight·value. The weight is held constant."""
        if value is self.source:
            yield weight
        elif self.source in value.free:
            yield from self._call(value, weight) if value.kind is Kind.CALL else self._formula(value, weight)

    def _call(self, value: Term, weight: Term) -> Iterator[Term]:
        callee, which = value.payload
        arguments = dict(zip(callee.variables, value.args, strict=True))
        is_plain = all(
            arg.sort is VALUES or not holds_reals(arg.sort) or self.source not in arg.free for arg in value.args
        )
        found = self.smooth(callee) if is_plain else None
        if found is None:
            yield from self.back(substitute(callee.meaning(which), arguments), weight)
            return
        gradient, assumptions = found
        values = dict(zip(gradient.variables, (weight, *map(normal, value.args)), strict=True))
        self.needs += [replace(normal(assumption), values) for assumption in assumptions]
        for given, result in zip(differentiable_inputs(callee), gradient.results, strict=True):
            yield from self.back(arguments[given], replace(normal(result), values))

    def _formula(self, value: Term, weight: Term) -> Iterator[Term]:
        """Differentiates by each tensor that the formula reads, as if that were a parameter."""
        parts = subterms(value.args, lambda part: not _is_node(part))
        names = {part: variable("read", VALUES) for part in parts if _is_node(part) and self.source in part.free}
        held, body = variable("weight", VALUES), normal(_with(value, names))
        values = {held: weight, **{name: normal(part) for part, name in names.items()}}
        pairing = over(
            Kind.SUM, op(Kind.SHAPE, body), lambda i: op(Kind.MUL, op(Kind.READ, held, i), op(Kind.READ, body, i))
        )
        for part, name in names.items():
            if any(read.kind is Kind.READ and read.args[0] is name for read in subterms([pairing])):
                yield from self.back(part, replace(_slopes(pairing, name), values))
