"""Reverse-mode differentiation of terms. Nothing here is trusted: the result is proved like any gradient."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from opsem.spec import primitives
from opsem.spec.adjoints import height, holds_reals, is_tensors
from opsem.spec.conditions import Topic, conditions
from opsem.spec.errors import DefinitionError
from opsem.spec.expr import Expr
from opsem.spec.simplify import simplify
from opsem.spec.sorts import REAL
from opsem.spec.terms import Kind, Term, apply, bind, const, node, subterms, variable
from opsem.spec.traces import Trace, body_of


def _compares_reals(term: Term) -> bool:
    return term.kind in (Kind.EQ, Kind.LT, Kind.LE) and holds_reals(term.args[0].sort)


def _has_kinks(trace: Trace) -> bool:
    """A written gradient may give anything at a kink, where a composition can lie on a whole region."""
    parts = list(subterms([simplify(trace.results[0], True)]))
    names = {part.payload for part in parts if part.kind is Kind.MATH}
    compares = any(map(_compares_reals, parts))
    # A maximum beside an exponential is taken for a shift that cancels.
    peaks = any(part.kind is Kind.MAX and part.sort is REAL for part in parts) and "exp" not in names
    return compares or peaks or not names.isdisjoint(primitives.KINKED)


@dataclass(frozen=True)
class _Loop:
    variable: Term
    domain: Term


_Context = tuple[_Loop | Term, ...]
"""The loops and guards round a read, outermost first."""


@dataclass(frozen=True)
class _Use:
    source: Term
    """A tensor, or a list of tensors."""
    point: tuple[Term, ...]
    """The index, after the position if the source is a list. Empty if the weight is a whole tensor or list."""
    context: _Context
    weight: Expr


def _is_shielded(term: Term, context: _Context) -> bool:
    """Whether a guard may be what keeps a tensor in its domain. Its slopes must then stay under that guard."""
    guards = [list(subterms([layer])) for layer in context if isinstance(layer, Term)]
    is_tested = any(term not in parts and any(map(_compares_reals, parts)) for parts in guards)
    if is_tested and any(condition.topic is Topic.REALS for condition in conditions(term)):
        return True
    # A caller does not inherit that a count is a natural number.
    needs = term.payload[0].requirements if guards and term.kind is Kind.CALL else ()
    return any(needed.implicit and not needed.inherent for needed in needs)


def _ties(part: Term, top: Term) -> Expr:
    """How many terms reach a maximum, and so share its weight. A maximum of maxima is one maximum."""
    if part.kind is Kind.MAX:
        return primitives.sum_over(Expr(part.args[0]), lambda k: _ties(apply(part.args[1], k.term), top))
    return primitives.where(Expr(part) == Expr(top), 1, 0)


def _tie_split(weight: Expr, mine: Expr, other: Expr) -> Expr:
    """The loser's share is chosen, not multiplied, since the weight may have no value there: a root's at 0, say."""
    return primitives.where(mine < other, 0.0, weight * primitives.where(mine > other, 1.0, 0.5))


# For each function, given the weight w, its value y and its operands: each operand's weight.
_SLOPES: dict[str, Callable[..., Sequence[Expr]]] = {
    "exp": lambda w, y, x: [w * y],
    "log": lambda w, y, x: [w / x],
    "sqrt": lambda w, y, x: [w / (2 * y)],
    "sin": lambda w, y, x: [w * primitives.cos(x)],
    "cos": lambda w, y, x: [-(w * primitives.sin(x))],
    "tanh": lambda w, y, x: [w * (1 - y * y)],
    "erf": lambda w, y, x: [w * (2 * primitives.exp(-(x * x)) / primitives.sqrt(primitives.pi))],
    "abs": lambda w, y, x: [primitives.where(x > 0, w, primitives.where(x < 0, -w, 0))],
    "maximum": lambda w, y, a, b: [_tie_split(w, a, b), _tie_split(w, b, a)],
    "minimum": lambda w, y, a, b: [_tie_split(w, b, a), _tie_split(w, a, b)],
    "rounded": lambda w, y, x: [w],
    "finite_or_zero": lambda w, y, x: [w],
}

_WEIGHTS: dict[Kind, Callable[..., Sequence[Expr]]] = {
    Kind.ADD: lambda w, y, a, b: [w, w],
    Kind.NEG: lambda w, y, a: [-w],
    Kind.MUL: lambda w, y, a, b: [w * b, w * a],
    Kind.DIV: lambda w, y, a, b: [w / b, -w * (y / b)],
    Kind.CAST: lambda w, y, a: [w],
}


class _Sweep:
    """Finds every read of an input or an intermediate tensor, with the weight that flows back to it."""

    def __init__(self, inputs: Sequence[Term]) -> None:
        self.inputs = frozenset(inputs)
        self.loops: set[Term] = set()

    def uses(self, term: Term, weight: Expr, context: _Context, path: tuple[Term, ...] = ()) -> Iterator[_Use]:
        """`path` leads from the term to a scalar: a position, an index, or both."""
        if not holds_reals(term.sort) or self.inputs.isdisjoint(term.free):
            return
        stored = term.sort.is_tensor and term.kind in (Kind.TENSOR, Kind.CALL) and self.loops.isdisjoint(term.free)
        if term.kind is Kind.VAR or (stored and not _is_shielded(term, context)):
            yield _Use(term, path, context, weight)
        elif term.sort.parts and not path:
            yield from self.whole(term, weight)
        else:
            yield from self.inside(term, weight, context, path)

    def inside(self, term: Term, weight: Expr, context: _Context, path: tuple[Term, ...]) -> Iterator[_Use]:
        kind, args = term.kind, term.args
        if kind in (Kind.READ, Kind.AT):
            yield from self.uses(args[0], weight, context, (args[1], *path))
        elif kind in (Kind.TENSOR, Kind.SEQ):
            yield from self.uses(apply(args[1], path[0]), weight, context, path[1:])
        elif kind is Kind.LIST:
            for k, item in enumerate(args):
                yield from self.uses(item, weight, (*context, node(Kind.EQ, path[0], const(k))), path[1:])
        elif kind is Kind.SLICE:
            yield from self.uses(args[0], weight, context, (node(Kind.ADD, args[1], path[0]), *path[1:]))
        elif kind is Kind.CALL:
            yield from self.uses(body_of(term), weight, context, path)
        elif kind is Kind.APPLY and args[0].kind is Kind.LAMBDA:
            yield from self.uses(apply(*args), weight, context, path)
        elif kind is Kind.WHERE:
            yield from self.uses(args[1], weight, (*context, args[0]), path)
            yield from self.uses(args[2], weight, (*context, node(Kind.NOT, args[0])), path)
        elif kind in (Kind.SUM, Kind.MAX, Kind.PRODUCT):
            yield from self._fold(term, weight, context)
        elif not path and (kind in _WEIGHTS or kind is Kind.MATH):
            rule = _SLOPES[term.payload] if kind is Kind.MATH else _WEIGHTS[kind]
            for arg, share in zip(args, rule(weight, Expr(term), *map(Expr, args)), strict=True):
                yield from self.uses(arg, share, context)
        else:
            raise DefinitionError(f"no gradient can be derived through `{term}`: write one with @gradient")

    def loop(self, domain: Term) -> _Loop:
        loop = _Loop(variable("k", domain.sort), domain)
        self.loops.add(loop.variable)
        return loop

    def _fold(self, term: Term, weight: Expr, context: _Context) -> Iterator[_Use]:
        domain, function = term.args
        loop = self.loop(domain)
        body, context = apply(function, loop.variable), (*context, loop)
        if term.kind is Kind.MAX:
            while body.kind is Kind.MAX:
                inner = self.loop(body.args[0])
                body, context = apply(body.args[1], inner.variable), (*context, inner)
            weight, context = weight / _ties(term, term), (*context, node(Kind.EQ, body, term))
        elif term.kind is Kind.PRODUCT:
            weight = weight * primitives.product_over(
                Expr(domain),
                lambda k: primitives.where(k == Expr(loop.variable), 1, Expr(apply(function, k.term))),
            )
        yield from self.uses(body, weight, context)

    def whole(self, term: Term, cotangent: Expr) -> Iterator[_Use]:
        """The uses inside a tensor or list, each element of which has a weight in `cotangent`."""
        written = term.kind is Kind.CALL and term.payload[0].definition.written_gradient()
        # A gradient says nothing of how its operator varies with a scalar argument.
        scalars = [arg for arg in term.args if holds_reals(arg.sort) and not is_tensors(arg.sort)]
        is_plain = all(self.inputs.isdisjoint(arg.free) for arg in scalars)
        if written and is_plain and len(term.payload[0].results) == 1 and not _has_kinks(term.payload[0]):
            for argument, weight in written.at_call(term, cotangent.term):
                yield from self.uses(argument, Expr(weight), ())
            return
        loops: list[_Loop] = []
        element = Expr(term)
        while element.term.sort.parts:
            loops.append(self.loop((element.len if element.term.sort.is_seq else element.shape).term))
            element, cotangent = element[Expr(loops[-1].variable)], cotangent[Expr(loops[-1].variable)]
        yield from self.inside(term, cotangent, tuple(loops), tuple(loop.variable for loop in loops))


def _gathered(source: Expr, uses: Sequence[_Use], point: tuple[Expr, ...] = ()) -> Expr:
    """The total weight at each element of the source."""
    sort = source.term.sort
    if len(uses) == 1 and not uses[0].point and not point:
        return uses[0].weight
    if sort.is_tensor:
        return primitives.tensor(source.shape, lambda j: _gathered(source[j], uses, (*point, j)))
    if sort.is_seq:
        return primitives.sequence(source.len, lambda p: _gathered(source[p], uses, (*point, p)))
    parts = []
    for use in uses:
        if not use.point:
            parts.append(reduce(Expr.__getitem__, point, use.weight))
            continue
        here = reduce(Expr.__and__, [Expr(a) == b for a, b in zip(use.point, point, strict=True)])
        part = use.weight.term
        for layer in reversed((*use.context, here.term)):
            if isinstance(layer, _Loop):
                part = node(Kind.SUM, layer.domain, bind([layer.variable], part))
            else:
                part = node(Kind.WHERE, layer, part, const(0.0))
        parts.append(Expr(part))
    return reduce(Expr.__add__, parts) if parts else Expr(const(0.0))


def adjoints(results: Sequence[tuple[Term, Term]], inputs: Sequence[Term]) -> list[Term]:
    """The gradient to each input, given each result with its cotangent."""
    sweep = _Sweep(inputs)
    uses: dict[Term, list[_Use]] = {given: [] for given in inputs}

    def collect(found: Iterator[_Use]) -> None:
        for use in found:
            uses.setdefault(use.source, []).append(use)

    for result, cotangent in results:
        collect(sweep.uses(result, Expr(cotangent), ()))
    # A tensor is higher than those it reads, so all of its own uses are known by its turn.
    while waiting := [source for source in uses if source not in inputs]:
        source = max(waiting, key=height)
        collect(sweep.whole(source, _gathered(Expr(source), uses.pop(source))))
    return [_gathered(Expr(given), uses[given]).term for given in inputs]
