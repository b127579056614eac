"""The bound of a ranked term, as another term, with one rule for each kind of node.

A bound of NaN leaves an element undecided. An infinite bound says only that the element is finite.
"""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import NamedTuple

from opsem.reference.bounds import forms
from opsem.reference.bounds.instability import Instability
from opsem.reference.bounds.recursions import with_errors
from opsem.reference.bounds.terms import (
    ANY_FINITE,
    NONE,
    UNDECIDED,
    UNIT,
    choice,
    divided,
    finite_part,
    function_of,
    growth,
    less,
    magnitude,
    minus,
    plus,
    real,
    times,
)
from opsem.reference.bounds.units import FUNCTIONS, UNITS, unit_roundoff
from opsem.spec.primitives import FLOAT8_DTYPES
from opsem.spec.simplify import at, op
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import FALSE, ONE, ZERO, Kind, Term, apply, bind, const, node, subterms, variable, with_args

_WHOLE_SHARE = const(1.25)
"""The most that a weight of a softmax can be off by: all of it, and a quarter for a sum that has rounded down."""
_TAME_SHIFT = 8
"""Up to this many units of error in a logit's scaling by log₂e, a shift by the maximum still balances it."""
_EXACT_BITS = 8
"""A constant of so few bits is the same in every format, down to bfloat16."""
_IDENTITY_STEPS, _IDENTITY_FUNCTIONS = 2, 12
"""What another formula for a function costs, as 1 - tanh² is also 1 / cosh²: two operations and one more function."""
_SLOPE, _DECAY = 1.2, 0.8
"""tanh'(x) is at most 1.2·exp(-0.8·|x|), and erf'(x) at most 1.2·exp(-0.8·x²)."""


class Freedoms(NamedTuple):
    """What a kernel may do beside rounding its operations."""

    kinks: bool = False
    """Settle a tie either way."""
    recomputes: bool = False
    """Compute a value twice, with other roundings, as a backward pass does."""
    finer: frozenset[Term] = frozenset()
    """Round the elements of these tensors, which have more digits than its format."""
    scaled: frozenset[Term] = frozenset()
    """Apply a constant factor to these tensors first, so that their smallest elements underflow."""
    regroups: bool = False
    """Multiply three factors in another order, in a format so narrow that the first two may underflow."""


@lru_cache(maxsize=1 << 12)
def bound(result: Term, freedoms: Freedoms) -> Term:
    """A bound for each element of a tensor or of a list of them."""
    return _Analysis(result, freedoms).each(result)


@dataclass(frozen=True)
class _Bounded:
    error: Term
    mass: Term
    """The magnitude, or for a sum the sum of its terms' magnitudes."""
    count: Term = NONE
    """How many terms a sum has."""
    peak: Term | None = None
    """What must not overflow."""
    limit: Term = UNITS.sum_limit


class _Analysis:
    def __init__(self, result: Term, freedoms: Freedoms) -> None:
        parts = list(subterms([result]))
        self.may, self.has_logistic = freedoms, any(map(forms.is_logistic, parts))
        self.has_functions = any(part.kind is Kind.MATH and part.payload in FUNCTIONS for part in parts)
        self.known: dict[Term, _Bounded] = {}
        self.is_unstable = Instability(self.error, freedoms.kinks, result.free)
        self.carried: dict[Term, Term] = {}
        """For the state of a recursion, the variable that holds its error."""
        self.exponent: Callable[[Term], Term] = self.error

    @cached_property
    def _sharing(self) -> _Analysis:
        """For the two sides of a softmax. Both have the same shift, so that its error cancels."""

        def exponent(term: Term) -> Term:
            parts = list(forms.parts_of(term, Kind.ADD))
            found = self._added(term, parts, [NONE if forms.is_peak(part) else self.error(part) for part in parts])
            return choice(less(found.limit, found.peak or NONE), UNDECIDED, found.error)

        sharing = copy(self)
        sharing.known, sharing.exponent = {}, exponent
        return sharing

    def each(self, whole: Term) -> Term:
        if whole.kind is Kind.LIST:
            return node(Kind.LIST, *map(self.each, whole.args)) if whole.args else whole
        if whole.sort.parts:
            function = whole.args[1]
            return node(whole.kind, whole.args[0], bind(function.variables, self.each(function.body)))
        if whole.sort is not REAL:
            return choice(self.is_unstable(whole), UNDECIDED, NONE)
        is_last = self.of(whole).limit is UNITS.product_limit and self.of(whole).count is NONE
        error = self.error(whole, UNITS.result_limit if is_last else None)
        if self.has_functions and whole.kind is not Kind.MATH:
            rate = plus(times(_IDENTITY_STEPS, UNITS.operation), times(_IDENTITY_FUNCTIONS, UNITS.function))
            error = plus(error, times(rate, finite_part(magnitude(whole))))
        return error if error is NONE else plus(error, times(UNITS.result, finite_part(plus(magnitude(whole), error))))

    def of(self, term: Term) -> _Bounded:
        if term not in self.known:
            rule = _RULES[term.payload if term.kind is Kind.MATH else term.kind]
            found = rule(self, term, *term.args)
            self.known[term] = found if isinstance(found, _Bounded) else _Bounded(found, magnitude(term))
        return self.known[term]

    def error(self, term: Term, limit: Term | None = None) -> Term:
        found = self.of(term)
        return choice(less(limit or found.limit, found.peak), UNDECIDED, found.error) if found.peak else found.error

    def number(self, term: Term) -> Term:
        """A constant or a parameter is rounded to the kernel's format."""
        if term in self.carried:
            return self.carried[term]
        if term.kind is Kind.CONST and _is_exact(term.payload):
            return NONE
        return plus(times(UNITS.operation, magnitude(term)), UNITS.underflow)

    def read(self, term: Term, source: Term, index: Term) -> _Bounded:
        count = NONE
        error = (
            plus(times(UNITS.operation, finite_part(magnitude(term))), UNITS.underflow)
            if source in self.may.finer
            else NONE
        )
        error = plus(error, times(4 * (source in self.may.scaled), UNITS.underflow))
        if source.kind is Kind.TENSOR:
            function = source.args[1]
            inner = self.error(function.body)
            if inner is not NONE:
                stored = node(Kind.TENSOR, source.args[0], bind(function.variables, inner), payload=source.payload)
                error = node(Kind.READ, stored, index)
            if (count := self.of(function.body).count) is not NONE:  # a bias may be what its sum starts from
                count = apply(bind(function.variables, count), *index.args)
        return _Bounded(choice(self.is_unstable(index), UNDECIDED, error), magnitude(term), count)

    def item(self, term: Term, row: Term, position: Term) -> Term:
        if row.kind is Kind.RECURSE:
            return at(with_errors(row, self.error, self.carried), op(Kind.ADD, position, position, ONE))
        return at(self.carried[row], position) if row in self.carried else self.number(term)

    def recurse(self, term: Term, *_: Term) -> Term:
        return at(with_errors(term, self.error, self.carried), ONE)

    def negated(self, term: Term, a: Term) -> _Bounded:
        return self.of(a)

    def unchanged(self, term: Term, *operands: Term) -> Term:
        errors = [error for error in map(self.error, operands) if error is not NONE]
        return reduce(lambda a, b: function_of("maximum", a, b), errors) if errors else NONE

    def maximum(self, term: Term, domain: Term, function: Term) -> Term:
        error = self.error(function.body)
        return error if error is NONE else node(Kind.MAX, domain, bind(function.variables, error))

    def where(self, term: Term, condition: Term, a: Term, b: Term) -> _Bounded:
        either = plus(magnitude(minus(a, b)), self.error(a), self.error(b))
        error = choice(self.is_unstable(condition), either, choice(condition, self.error(a), self.error(b)))
        left, right = self.of(a), self.of(b)
        return _Bounded(error, choice(condition, left.mass, right.mass), choice(condition, left.count, right.count))

    def cast(self, term: Term, a: Term) -> Term:
        if a.sort is not REAL:
            own = times(UNITS.operation, magnitude(term)) if term.payload is None else NONE
            return choice(self.is_unstable(a), UNDECIDED, own)
        if term.payload in FLOAT8_DTYPES:  # a step is so wide that most values are nowhere near one
            low, high = (with_args(term, (end,)) for end in (minus(a, self.error(a)), plus(a, self.error(a))))
            return NONE if self.error(a) is NONE else function_of("maximum", minus(high, term), minus(term, low))
        # Two values that are close may round to neighbours.
        unit = const(unit_roundoff(term.payload)) if term.kind is Kind.CAST else plus(UNITS.operation, UNITS.result)
        error = self.error(a)
        return error if error is NONE else plus(error, times(2, unit, plus(magnitude(a), error)), UNITS.underflow)

    def add(self, term: Term, *_: Term) -> _Bounded:
        parts = list(forms.parts_of(term, Kind.ADD))
        return self._added(term, parts, [self.error(part) for part in parts])

    def _added(self, term: Term, parts: list[Term], errors: list[Term]) -> _Bounded:
        sizes = plus(*[finite_part(magnitude(part)) for part in parts])
        rounding = times(len(parts) - 1, UNITS.operation, plus(sizes, *errors))
        # The other addends may go through the accumulator of a sum.
        count = plus(*[self.of(part).count for part in parts])
        accumulated = NONE if count is NONE else times(growth(times(count, UNITS.accumulator)), sizes)
        return _Bounded(plus(*errors, rounding, accumulated, UNITS.underflow), magnitude(term), peak=sizes)

    def _product(self, factors: list[Term], summed: Callable[[Term], Term]) -> tuple[Term, Term]:
        """The error and the greatest magnitude of a product, with `summed` round each product that is written."""
        errors = [self.error(factor) for factor in factors]
        sizes = [self.of(factor).mass for factor in factors]
        from_data = [forms.reads_tensors(factor) for factor in factors]
        if sum(from_data) == 1 < len(factors):  # scaling leaves a mask of -inf as it is
            sizes = [finite_part(size) if data else size for size, data in zip(sizes, from_data, strict=True)]
        highs = list(map(plus, sizes, errors, strict=True))
        inherited = [summed(times(*sizes[:k], error, *highs[k + 1 :])) for k, error in enumerate(errors)]
        top = summed(times(*highs))
        computed = sum(error is not NONE for error in errors) + len(factors) - 2 if len(factors) > 1 else 0
        rate = plus(times(len(factors) - 1, UNITS.operation), times(computed, UNITS.operand))
        return plus(*inherited, times(rate, top)), top

    def multiply(self, term: Term, a: Term, b: Term) -> _Bounded:
        error, top = self._product([a, b], lambda product: product)
        factors = [each for side in (a, b) for each in (side.args if side.kind is Kind.MUL else [side])]
        if self.may.regroups and len(factors) > 2:
            error = plus(error, times(UNITS.underflow, plus(*[finite_part(magnitude(each)) for each in factors])))
        return _Bounded(plus(error, UNITS.underflow), magnitude(term), peak=top, limit=UNITS.product_limit)

    def divide(self, term: Term, a: Term, b: Term) -> _Bounded:
        exponent = forms.share_exponent(a, b)
        sides = self._sharing if exponent else self
        above = (
            sides.of(a).mass if forms.reads_tensors(b) or sides.of(a).count is not NONE else finite_part(magnitude(a))
        )
        below, quotient = magnitude(b), divided(above, magnitude(b))
        error_a, error_b, underflow = sides.error(a), sides.error(b), UNITS.underflow
        if forms.is_logistic(b):
            # Its exp may overflow, which makes the quotient 0, and it may be computed as (1 + tanh) / 2.
            addends = list(forms.parts_of(b, Kind.ADD))
            error_b = self._added(b, addends, [self.of(addend).error for addend in addends]).error
            underflow = plus(UNITS.least_divisor, times(4, UNITS.function))
        computed = sum(error is not NONE for error in (error_a, error_b))
        least = self._least(b, error_b)
        inherited = divided(plus(error_a, times(quotient, error_b)), least)
        rate = plus(times(2, UNITS.operation), times(2, UNITS.function), times(computed, UNITS.operand))
        error = plus(inherited, times(rate, plus(quotient, inherited)), times(above, underflow), UNITS.underflow)
        error = choice(less(below, UNITS.least_divisor), UNDECIDED, _away_from_zero(b, error_b, least, error))
        if exponent and not self.may.recomputes:
            # However far off its logits are, a share is between 0 and 1, unless log₂e unbalances a huge shift.
            is_tame = less(times(self.error(exponent), UNITS.function), times(_TAME_SHIFT, UNITS.operation))
            is_tame = node(Kind.AND, is_tame, node(Kind.LE, quotient, UNIT))
            error = choice(node(Kind.LE, error, _WHOLE_SHARE), error, choice(is_tame, _WHOLE_SHARE, error))
        return _Bounded(error, magnitude(term), peak=quotient, limit=UNITS.product_limit)

    def _least(self, term: Term, error: Term) -> Term:
        """The least magnitude that a kernel can hold for a divisor, or for the argument of a logarithm."""
        size = magnitude(term)
        least, opened = minus(size, error), forms.opened(term)
        if opened.kind is Kind.SUM and forms.is_exp(forms.opened(self._peeled(opened)[1])):
            # Each term is off by a factor, so the sum can shrink by no greater a factor than it can grow by.
            return choice(less(size, UNIT), least, times(size, divided(size, plus(size, error))))
        if (offset := self._offset(term)) is not NONE and not forms.is_logistic(term):
            floor = times(0.5, offset)
            return choice(node(Kind.AND, less(least, floor), less(floor, size)), floor, least)
        return least

    def _offset(self, term: Term) -> Term:
        """What a parameter such as eps, which is added to what cannot be negative, keeps a value above."""
        term = forms.opened(term)
        if term.kind is Kind.MATH and term.payload == "sqrt":
            return offset if (offset := self._offset(term.args[0])) is NONE else function_of("sqrt", offset)
        if term.kind is Kind.ADD and forms.cannot_cancel(term):
            return plus(*[minus(part, self.error(part)) for part in term.args if part.kind in (Kind.CONST, Kind.VAR)])
        return NONE

    def sum(self, term: Term, *_: Term) -> _Bounded:
        layers, core = self._peeled(term)

        def summed(body: Term) -> Term:
            for limit, k in reversed(layers if body is not NONE else []):
                body = node(Kind.SUM, limit, bind([k], body)) if k else choice(limit, body, NONE)
            return body

        if forms.is_one_point(layers):  # a derived gradient picks an element in this way, and nothing is added
            one = self.of(core)
            peak = one.peak and summed(one.peak)
            return _Bounded(summed(one.error), summed(one.mass), summed(one.count), peak, one.limit)
        factors = list(forms.parts_of(core, Kind.MUL))
        error, top = self._product(factors, summed)
        domains = [limit for limit, k in layers if k]
        plain = len(domains) == len(layers) and all(domain.free <= term.free for domain in domains)
        count = real(op(Kind.MUL, *domains)) if plain else summed(UNIT)
        rates = [growth(times(count, UNITS.accumulator)), times(len(factors) > 1, UNITS.summand)]
        if len(domains) > 1:  # axis by axis, each partial sum may be rounded
            axes = [op(Kind.WHERE, op(Kind.LT, ONE, d), ONE, ZERO) if d.free <= term.free else ONE for d in domains]
            rates.append(times(function_of("maximum", real(op(Kind.ADD, const(-1), *axes)), NONE), UNITS.operation))
        if forms.is_exp(forms.opened(core)):  # an online sum rescales, and exp(x - lse) rounds the logarithm
            rates.append(times(plus(const(3.0), function_of("log", plus(count, UNIT))), UNITS.operation))
        error = plus(error, times(plus(*rates), top), times(count, UNITS.underflow))
        error = plus(error, times(UNITS.operation, plus(magnitude(term), error)))
        return _Bounded(
            error,
            top,
            count,
            top,
            UNITS.product_limit if len(factors) > 1 or core.kind is Kind.DIV else UNITS.sum_limit,
        )

    def _peeled(self, term: Term) -> tuple[list[forms.Layer], Term]:
        """The sums and the sure guards round a summand, outermost first, so that the bound keeps their pattern."""
        layers: list[forms.Layer] = []
        unstable = []
        while True:
            if term.kind is Kind.SUM:
                k = variable("k", INT)
                layers.append((term.args[0], k))
                term = apply(term.args[1], k)
            elif term.kind is Kind.WHERE and NONE in term.args[1:]:
                condition, a, b = term.args
                guard, term = (condition, a) if b is NONE else (op(Kind.NOT, condition), b)
                for part in guard.args if guard.kind is Kind.AND else [guard]:
                    if self.is_unstable(part) is FALSE:
                        layers.append((part, None))
                    else:
                        unstable.append(part)
            else:
                return layers, reduce(lambda inner, guard: choice(guard, inner, NONE), reversed(unstable), term)

    def product(self, term: Term, domain: Term, function: Term) -> _Bounded:
        def fold(kind: Kind, body: Term) -> Term:
            return body if body is NONE else node(kind, domain, bind(function.variables, body))

        size = magnitude(function.body)
        rate = plus(fold(Kind.SUM, divided(self.error(function.body), size)), times(real(domain), UNITS.operation))
        # Whatever the order, no partial product is greater than that of the factors above 1.
        peak = fold(Kind.PRODUCT, function_of("maximum", size, UNIT))
        error = plus(times(growth(rate), magnitude(term)), times(peak, real(domain), UNITS.underflow))
        return _Bounded(choice(less(UNITS.sum_limit, peak), UNDECIDED, error), magnitude(term))

    def _own(self, term: Term) -> Term:
        return plus(UNITS.operation, times(FUNCTIONS[term.payload].relative, UNITS.function))

    def exp(self, term: Term, a: Term) -> _Bounded:
        slack = plus(self.exponent(a), times(FUNCTIONS["exp"].argument, UNITS.function, finite_part(magnitude(a))))
        top = function_of("exp", plus(a, slack))
        # Autograd gets exp(-x) back from y = 1 / (1 + exp(-x)) as 1 - y, which has only absolute accuracy.
        floor = times(2, plus(UNITS.operation, UNITS.function)) if self.has_logistic else UNITS.underflow
        return _Bounded(
            plus(times(plus(slack, self._own(term)), top), floor), term, peak=top, limit=UNITS.product_limit
        )

    def log(self, term: Term, a: Term) -> Term:
        error = self.error(a)
        least = self._least(a, error)
        if (ratio := divided(error, least)) is not NONE:  # at least log(1 + ratio), which float64 would round to 0
            ratio = choice(less(UNIT, ratio), plus(UNIT, function_of("log", ratio)), ratio)
        inherited = _away_from_zero(a, error, least, ratio)
        error = plus(
            inherited, times(self._own(term), magnitude(term)), times(FUNCTIONS["log"].absolute, UNITS.function)
        )
        return choice(node(Kind.EQ, a, NONE), NONE, error) if forms.cannot_cancel(a) else error

    def sqrt(self, term: Term, a: Term) -> Term:
        error = self.error(a)
        inherited = divided(error, function_of("sqrt", function_of("maximum", a, plus(error, UNITS.underflow))))
        if error is not NONE and not forms.cannot_cancel(a):
            inherited = choice(less(a, error), UNDECIDED, inherited)
        return plus(inherited, times(plus(self._own(term), UNITS.operation), term))

    def wave(self, term: Term, a: Term) -> Term:
        """A function that stays within [-1, 1]. Its allowance is absolute, as polynomials and 2σ(2x) - 1 need."""
        error = self.error(a)
        if term.payload in ("tanh", "erf") and error is not NONE:
            nearest = function_of("maximum", minus(magnitude(a), error), NONE)
            fall = times(nearest, nearest) if term.payload == "erf" else nearest
            error = times(_SLOPE, error, function_of("exp", node(Kind.NEG, times(_DECAY, fall))))
        return plus(
            error, times(UNITS.operation, magnitude(term)), times(FUNCTIONS[term.payload].absolute, UNITS.function)
        )


def _is_exact(constant: float) -> bool:
    return not math.isfinite(constant) or math.ldexp(math.frexp(constant)[0], _EXACT_BITS).is_integer()


def _away_from_zero(value: Term, error: Term, least: Term, result: Term) -> Term:
    if error is NONE:
        return result
    return choice(node(Kind.LE, least, NONE), ANY_FINITE if forms.cannot_cancel(value) else UNDECIDED, result)


_RULES: dict[Kind | str, Callable[..., Term | _Bounded]] = {
    **dict.fromkeys((Kind.CONST, Kind.VAR, "pi"), _Analysis.number),
    **dict.fromkeys(("abs", "maximum", "minimum", "finite_or_zero"), _Analysis.unchanged),
    **dict.fromkeys(("sin", "cos", "tanh", "erf"), _Analysis.wave),
    **dict.fromkeys((Kind.CAST, "rounded"), _Analysis.cast),
    Kind.READ: _Analysis.read,
    Kind.AT: _Analysis.item,
    Kind.RECURSE: _Analysis.recurse,
    Kind.NEG: _Analysis.negated,
    Kind.WHERE: _Analysis.where,
    Kind.ADD: _Analysis.add,
    Kind.MUL: _Analysis.multiply,
    Kind.DIV: _Analysis.divide,
    Kind.SUM: _Analysis.sum,
    Kind.MAX: _Analysis.maximum,
    Kind.PRODUCT: _Analysis.product,
    "exp": _Analysis.exp,
    "log": _Analysis.log,
    "sqrt": _Analysis.sqrt,
}
