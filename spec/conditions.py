"""Where a term is defined: its reads in bounds, its divisors not zero, its calls given what they require.

The prover makes these its goals, and the evaluator checks them, so both mean the same by "defined".
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache, partial

from opsem.spec.expr import Expr
from opsem.spec.parameters import well_formed
from opsem.spec.simplify import simplify
from opsem.spec.sorts import INT, Sort
from opsem.spec.terms import (
    BINDERS,
    FALSE,
    POWER,
    TRUE,
    Kind,
    Term,
    apply,
    bind,
    contains,
    node,
    substitute,
    subterms,
    variable,
)
from opsem.spec.traces import implication


class Topic(Enum):
    SIZES = "sizes are naturals"
    READS = "reads are in bounds"
    CALLS = "calls meet their requirements"
    REALS = "real functions are defined"
    """In IEEE arithmetic a breach of these still has a value, so only statements about reals need them."""


@dataclass(frozen=True)
class Condition:
    topic: Topic
    wording: Callable[[], str]
    claim: Term
    """Closed: it holds the binders and guards that stand round the place it speaks of."""
    stronger: tuple[Term, ...] = ()
    """The claim without its outer binders and guards. Any one of these gives it."""

    def weakened(self, claim: Term) -> Condition:
        return Condition(self.topic, self.wording, claim, (*self.stronger, self.claim))

    @property
    def label(self) -> str:
        return self.wording()


def conditions(term: Term, is_sound: Callable[[Term], bool] = lambda _: False) -> list[Condition]:
    """Innermost first, so that each may take those before it for granted.

    The body of a call that `is_sound` is known to be defined wherever its requirements hold, reals aside.
    """
    return Collector(RULES, is_sound).of(term)


type Own = Iterator[tuple[Topic, Callable[[], str], Expr]]


class Collector:
    """Gathers what `rules` ask of each node, under the binders and guards that stand round it."""

    def __init__(self, rules: Mapping[Kind, Callable[..., Own]], is_sound: Callable[[Term], bool]) -> None:
        self.rules, self.is_sound = rules, is_sound
        self.found: dict[Term, list[Condition]] = {}

    def of(self, term: Term) -> list[Condition]:
        if term not in self.found:
            own = self.rules[term.kind](term, *map(Expr, term.args)) if term.kind in self.rules else ()
            every = [*self._inherited(term), *[Condition(topic, label, c.term) for topic, label, c in own]]
            kept: dict[tuple[bool, Term], Condition] = {}
            for condition in every:
                # An operator need not meet those about reals, so they stand in for no other.
                is_real = condition.topic is Topic.REALS
                if not any((is_real, claim) in kept for claim in condition.stronger):
                    kept[is_real, condition.claim] = condition
            self.found[term] = list(kept.values())
        return self.found[term]

    def _guarded(self, guards: list[Term], term: Term) -> list[Condition]:
        return [c.weakened(implication(guards, c.claim)) for c in self.of(term)]

    def _inherited(self, term: Term) -> Iterator[Condition]:
        kind, args = term.kind, term.args
        if kind is Kind.WHERE:
            yield from self.of(args[0])
            yield from self._guarded([args[0]], args[1])
            yield from self._guarded([node(Kind.NOT, args[0])], args[2])
        elif kind in (Kind.AND, Kind.OR):
            for k, arg in enumerate(args):
                yield from self._guarded([a if kind is Kind.AND else node(Kind.NOT, a) for a in args[:k]], arg)
        elif kind in BINDERS:
            yield from self.of(args[0])
            yield from self._bound(args[1], args[0])
        elif kind is Kind.RECURSE:
            yield from self.of(args[0])
            yield from self.of(args[1])
            yield from self._steps(term)
        elif kind is Kind.EVERY:
            yield from self._bound(args[0], None)
        elif kind is Kind.APPLY and args[0].kind is Kind.LAMBDA:
            for arg in (*args[1:], apply(*args)):
                yield from self.of(arg)
        elif kind is not Kind.LAMBDA:  # a function is only judged where it is applied
            for arg in args:
                yield from self.of(arg)
            if kind is Kind.CALL:
                yield from self._call(term)

    def _bound(self, function: Term, domain: Term | None) -> Iterator[Condition]:
        (bound,) = function.variables
        point = variable("k" if bound.sort is INT else "i", bound.sort)
        for condition in self.of(apply(function, point)):
            claim = bind([point], condition.claim)
            yield condition.weakened(node(Kind.ALL, domain, claim) if domain else node(Kind.EVERY, claim))

    def _steps(self, term: Term) -> Iterator[Condition]:
        count, start, step = term.args
        k, previous = variable("k", INT), variable("previous", start.sort)
        for condition in self.of(apply(step, k, previous)):
            claim = implication([fact.term for fact in well_formed(Expr(previous))], condition.claim)
            claim = substitute(claim, {previous: node(Kind.RECURSE, k, start, step)})
            yield condition.weakened(node(Kind.ALL, count, bind([k], claim)))

    def _call(self, term: Term) -> Iterator[Condition]:
        trace, which = term.payload
        values = trace.at(term.args)
        needs = trace.definition.needs(trace)
        for needed in needs:
            claim = substitute(needed.condition, values)
            yield Condition(Topic.CALLS, partial("{}: {}".format, trace, needed.label), claim)
        sound = self.is_sound(term) and all(map(self._is_total, term.args))
        # The arguments have been seen to, so the body's uses of them add nothing.
        body = type(self)(self.rules, self.is_sound)
        body.found = {arg: [] for arg in term.args}
        for part in (*[needed.condition for needed in needs], trace.meaning(which)):
            if sound:
                reals = [c for c in self.of(part) if c.topic is Topic.REALS]
                yield from [Condition(c.topic, c.wording, substitute(c.claim, values)) for c in reals]
            else:
                yield from body.of(substitute(part, values))
        if sound:
            yield from body._requirements_defined(term)

    def _requirements_defined(self, call: Term) -> Iterator[Condition]:
        """The callee's proof may have met a requirement out of bounds.

        A formula for a tensor or a function can look there, as a variable cannot, and so can a call that stays folded
        while proofs simplify its arguments.
        """
        trace = call.payload[0]
        has_formula = any(arg.kind is not Kind.VAR and _is_applied(arg.sort) for arg in call.args)
        kinds = (Kind.CALL, Kind.READ, Kind.APPLY) if has_formula else (Kind.CALL,)
        stated = [needed.condition for needed in trace.requirements]
        for claim in stated:
            if contains(simplify(claim, False, True), *kinds):
                *granted, ours = [substitute(part, trace.at(call.args)) for part in (*stated, claim)]
                yield from [found for found in self._guarded(granted, ours) if found.topic is not Topic.REALS]

    def _is_total(self, arg: Term) -> bool:
        """Whether an argument that is a function is defined everywhere, as a parameter is."""
        return arg.kind is not Kind.LAMBDA or not self.of(apply(arg, *[variable("a", v.sort) for v in arg.variables]))


def _is_applied(sort: Sort) -> bool:
    """Whether a value of this sort is handed sequences."""
    return sort.is_tensor or not all(part.is_scalar for part in sort.parts)


class _Merger(Collector):
    """Keeps one claim for each node, since a check that only passes or fails needs no labels."""

    def of(self, term: Term) -> list[Condition]:
        if term not in self.found:
            claims = [condition.claim for condition in super().of(term) if condition.topic is not Topic.REALS]
            self.found[term] = [Condition(Topic.READS, str, node(Kind.AND, *claims))] if claims else []
        return self.found[term]

    def _call(self, term: Term) -> Iterator[Condition]:
        if any(arg.sort.is_function for arg in term.args):
            yield from super()._call(term)
        else:
            trace, which = term.payload
            needs = [needed.condition for needed in trace.definition.needs(trace)]
            claim = node(Kind.AND, *needs, definedness((*needs, trace.meaning(which))))
            yield Condition(Topic.CALLS, str, substitute(claim, trace.at(term.args)))


@lru_cache(maxsize=1 << 10)
def definedness(terms: tuple[Term, ...]) -> Term:
    """The conditions of these terms as one predicate, those about reals aside. It is quicker to run than their list."""
    merger = _Merger(RULES, lambda _: False)
    return node(Kind.AND, TRUE, *[condition.claim for term in terms for condition in merger.of(term)])


def definedness_apart(terms: tuple[Term, ...]) -> Term:
    """Implies `definedness`: each whole tensor is judged once, and not again under the guards of all that read it."""
    merger, given, claims = _Merger(RULES, lambda _: False), frozenset().union(*[term.free for term in terms]), []
    for term in (*[part for part in subterms(terms) if part.sort.is_tensor and part.free <= given], *terms):
        claims += [condition.claim for condition in merger.of(term)]
        merger.found[term] = []
    return node(Kind.AND, TRUE, *claims)


def _same_extent(term: Term, *operands: Expr) -> Own:
    wholes = [operand for operand in operands if operand.term.sort.parts]
    if len(wholes) == 2:
        a, b = wholes
        if a.term.sort.is_tensor:
            yield Topic.READS, lambda: f"{a} and {b} have one shape", a.shape == b.shape
        else:
            yield Topic.READS, lambda: f"{a} and {b} have one length", a.len == b.len


def _division(term: Term, a: Expr, b: Expr) -> Own:
    yield from _same_extent(term, a, b)
    topic = Topic.REALS if term.kind is Kind.DIV else Topic.READS
    yield topic, lambda: f"the divisor {b} is not 0", each_entry(b, lambda element: element != 0)


def each_entry(value: Expr, holds: Callable[[Expr], Expr]) -> Expr:
    if value.term.sort.is_scalar:
        return holds(value)
    k = variable("k", INT)
    return Expr(node(Kind.ALL, value.len.term, bind([k], holds(value[Expr(k)]).term)))


def _math(term: Term, *operands: Expr) -> Own:
    yield from _same_extent(term, *operands)
    if term.payload == "log":
        yield Topic.REALS, lambda: f"{operands[0]} is positive, for log", operands[0] > 0
    if term.payload == "sqrt":
        yield Topic.REALS, lambda: f"{operands[0]} is not negative, for sqrt", operands[0] >= 0


def _constant(term: Term) -> Own:
    if isinstance(term.payload, float) and math.isnan(term.payload):
        yield Topic.REALS, "the constant NaN is not reached".__str__, Expr(FALSE)


def _at(term: Term, seq: Expr, k: Expr) -> Own:
    yield Topic.READS, lambda: f"{term} is in bounds", (0 <= k) & (k < seq.len)


def _slice(term: Term, seq: Expr, start: Expr, stop: Expr) -> Own:
    yield Topic.READS, lambda: f"{term} is in bounds", (0 <= start) & (start <= stop) & (stop <= seq.len)


def _read(term: Term, x: Expr, i: Expr) -> Own:
    yield Topic.READS, lambda: f"the index in {term} is as long as the rank", i.len == x.rank
    yield Topic.READS, lambda: f"{term} is in bounds", (0 <= i) & (i < x.shape)


def _sizes(term: Term, sizes: Expr, *_: Expr) -> Own:
    yield Topic.SIZES, lambda: f"{sizes} is not negative", sizes >= 0


def _not_empty(term: Term, domain: Expr, _: Expr) -> Own:
    yield Topic.READS, lambda: f"the maximum over {domain} is not empty", domain >= 1


def _power(term: Term, domain: Expr, function: Expr) -> Own:
    # An empty product would make x ** -1 equal 1.
    if term.payload == POWER:
        yield from _sizes(term, domain)


RULES: dict[Kind, Callable[..., Own]] = {
    **dict.fromkeys((Kind.ADD, Kind.MUL, Kind.LT, Kind.LE), _same_extent),
    **dict.fromkeys((Kind.DIV, Kind.FLOORDIV, Kind.MOD), _division),
    **dict.fromkeys((Kind.SEQ, Kind.TENSOR, Kind.RECURSE), _sizes),
    Kind.MATH: _math,
    Kind.CONST: _constant,
    Kind.AT: _at,
    Kind.SLICE: _slice,
    Kind.READ: _read,
    Kind.MAX: _not_empty,
    Kind.PRODUCT: _power,
}
