"""How far a correct kernel may be from a ranked term, as another term. docs/rounding.md derives each rule.

A bound of NaN leaves an entry undecided. An infinite bound says only that the entry is finite.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, reduce

from opsem.reference.bounds_units import Units, unit_roundoff
from opsem.spec.simplify import at, call, length, op, replace, sequence
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import FALSE, FOLDS, ONE, ZERO, Kind, Term, apply, bind, const, make, node, subterms, variable

UNITS: Units[Term] = Units(*[variable(name, REAL) for name in Units._fields])
"""The variables that a bound has beside those of its term."""

_0, _1, _UNDECIDED, _ANY_FINITE = const(0.0), const(1.0), const(math.nan), const(math.inf)
_Layer = tuple[Term, Term | None]
"""The count and the variable of a sum, or a guard and None."""
_FUNCTION_UNITS = {"exp": 4.0, "log": 4.0, "sqrt": 4.0, "sin": 4.0, "cos": 4.0, "tanh": 8.0, "erf": 16.0}


@lru_cache(maxsize=1 << 12)
def bound(result: Term, kinks: bool = False) -> Term:
    """A bound for each entry of a tensor or of a list of them. With `kinks`, a tie may be settled either way."""
    return _Analysis(kinks, any(map(_is_logistic, subterms([result])))).each(result)


def _plus(*terms: Term) -> Term:
    kept = [term for term in terms if term is not _0]
    return reduce(lambda a, b: make(Kind.ADD, REAL, (a, b)), kept) if kept else _0


def _times(*factors: Term | float) -> Term:
    """An error of 0 is no error, whatever it is multiplied by."""
    terms = [factor if isinstance(factor, Term) else const(float(factor)) for factor in factors]
    kept = [term for term in terms if term is not _1]
    return _0 if _0 in kept else reduce(lambda a, b: make(Kind.MUL, REAL, (a, b)), kept) if kept else _1


def _minus(a: Term, b: Term) -> Term:
    return _plus(a, b if b is _0 else node(Kind.NEG, b))


def _over(a: Term, b: Term) -> Term:
    return a if a is _0 else node(Kind.DIV, a, b)


def _math(name: str, *operands: Term) -> Term:
    return make(Kind.MATH, REAL, operands, name)


def _real(integer: Term) -> Term:
    return make(Kind.CAST, REAL, (integer,))


def _where(condition: Term, a: Term, b: Term) -> Term:
    return b if a is b or condition is FALSE else node(Kind.WHERE, condition, a, b)


def _below(a: Term, b: Term) -> Term:
    return node(Kind.LT, a, b)


def _size(term: Term) -> Term:
    if term.kind is Kind.CONST:
        return const(abs(term.payload))
    return _size(term.args[0]) if term.kind is Kind.NEG else term if _is_positive(term) else _math("abs", term)


def _finite(size: Term) -> Term:
    """An infinity that passes through an operation is not rounded."""
    return _math("finite_or_zero", size)


def _growth(rate: Term) -> Term:
    """At least exp(rate) - 1, and so at least (1 + u)ⁿ - 1 for a rate of n·u."""
    return _times(rate, _math("exp", rate))


def _opened(term: Term) -> Term:
    """The formula behind a read of a stored tensor."""
    while term.kind is Kind.READ and term.args[0].kind is Kind.TENSOR:
        term = call(term.args[0].args[1], *term.args[1].args)
    return term


def _is_positive(term: Term) -> bool:
    """Whether it is built so that it cannot be negative, and nothing in it can cancel."""
    kind, args = term.kind, term.args
    if kind is Kind.READ and args[0].kind is Kind.TENSOR:
        return _is_positive(args[0].args[1].body)
    if kind is Kind.CONST or kind is Kind.MATH:
        return bool(term.payload in ("exp", "abs", "sqrt", "pi") if kind is Kind.MATH else term.payload >= 0)
    if kind in FOLDS or kind is Kind.WHERE:
        return all(map(_is_positive, args[1:] if kind is Kind.WHERE else [args[1].body]))
    return kind in (Kind.ADD, Kind.MUL) and ((kind is Kind.MUL and args[0] is args[1]) or all(map(_is_positive, args)))


def _cannot_cancel(term: Term) -> bool:
    """As `_is_positive`, taking a parameter such as eps and a count to be positive."""
    term = _opened(term)
    if term.kind in (Kind.ADD, Kind.MUL, Kind.DIV) and not _is_positive(term):
        return all(map(_cannot_cancel, term.args))
    if term.kind is Kind.MATH and term.payload in ("sqrt", "abs"):
        return _cannot_cancel(term.args[0])
    return term.kind is Kind.VAR or (term.kind is Kind.CAST and term.payload is None) or _is_positive(term)


def _parts(term: Term, kind: Kind) -> Iterator[Term]:
    """The addends or the factors, without their signs."""
    if term.kind is kind or term.kind is Kind.NEG:
        for arg in term.args:
            yield from _parts(arg, kind)
    else:
        yield term


def _reads_tensors(term: Term) -> bool:
    return any(part.kind is Kind.READ for part in subterms([term]))


def _is_exp(term: Term) -> bool:
    return term.kind is Kind.MATH and term.payload == "exp"


def _is_logistic(term: Term) -> bool:
    """A sum such as 1 + exp(x)."""
    return term.kind is Kind.ADD and any(map(_is_exp, _parts(term, Kind.ADD))) and _is_positive(term)


@dataclass(frozen=True)
class _Bounded:
    error: Term
    mass: Term
    """The magnitude, or for a sum the sum of its terms' magnitudes."""
    count: Term = _0
    """How many terms a sum has."""
    peak: Term | None = None
    """What must not overflow."""
    is_own: bool = False
    """Whether that is the value itself, and no partial result."""


class _Analysis:
    def __init__(self, kinks: bool, has_logistic: bool) -> None:
        self.kinks, self.has_logistic = kinks, has_logistic
        self.known: dict[Term, _Bounded] = {}
        self.doubts: dict[Term, Term] = {}
        self.carried: dict[Term, Term] = {}
        """For the state of a recursion, the variable that holds its error."""

    def each(self, whole: Term) -> Term:
        if whole.kind is Kind.LIST:
            return node(Kind.LIST, *map(self.each, whole.args)) if whole.args else whole
        if whole.sort.parts:
            function = whole.args[1]
            return node(whole.kind, whole.args[0], bind(function.variables, self.each(function.body)))
        if whole.sort is not REAL:
            return _where(self.doubt(whole), _UNDECIDED, _0)
        error = self.error(whole, UNITS.top if self.of(whole).is_own else UNITS.big)
        return error if error is _0 else _plus(error, _times(UNITS.last, _finite(_plus(_size(whole), error))))

    def of(self, term: Term) -> _Bounded:
        if term not in self.known:
            rule = _RULES[term.payload if term.kind is Kind.MATH else term.kind]
            found = rule(self, term, *term.args)
            self.known[term] = found if isinstance(found, _Bounded) else _Bounded(found, _size(term))
        return self.known[term]

    def error(self, term: Term, limit: Term = UNITS.big) -> Term:
        found = self.of(term)
        return _where(_below(limit, found.peak), _UNDECIDED, found.error) if found.peak else found.error

    def number(self, term: Term) -> Term:
        """A constant or a parameter is rounded to the kernel's format."""
        if term in self.carried:
            return self.carried[term]
        if term.kind is Kind.CONST and (not math.isfinite(term.payload) or math.frexp(term.payload)[0] * 256 % 1 == 0):
            return _0
        return _plus(_times(UNITS.step, _size(term)), UNITS.tiny)

    def read(self, term: Term, source: Term, index: Term) -> Term:
        error = _0
        if source.kind is Kind.TENSOR:
            function = source.args[1]
            inner = self.error(function.body)
            if inner is not _0:
                stored = node(Kind.TENSOR, source.args[0], bind(function.variables, inner), payload=source.payload)
                error = node(Kind.READ, stored, index)
        return _where(self.doubt(index), _UNDECIDED, error)

    def item(self, term: Term, row: Term, position: Term) -> Term:
        if row.kind is Kind.RECURSE:
            return at(self._paired(row), op(Kind.ADD, position, position, ONE))
        return at(self.carried[row], position) if row in self.carried else self.number(term)

    def recurse(self, term: Term, *_: Term) -> Term:
        return at(self._paired(term), ONE)

    def _paired(self, term: Term) -> Term:
        """The same recursion on a state that holds each number and then its error."""
        count, start, step = term.args
        two = const(2)

        def pairs(state: Term) -> Term:
            if state.sort is REAL:
                return node(Kind.LIST, state, self.error(state))

            def entry(p: Term) -> Term:
                value = at(state, op(Kind.FLOORDIV, p, two))
                return op(Kind.WHERE, op(Kind.EQ, op(Kind.MOD, p, two), ZERO), value, self.error(value))

            return sequence(op(Kind.MUL, two, length(state)), entry)

        def half(state: Term, which: Term) -> Term:
            if start.sort is REAL:
                return at(state, which)
            return sequence(op(Kind.FLOORDIV, length(state), two), lambda p: at(state, op(Kind.ADD, p, p, which)))

        first = pairs(start)
        k, both = variable("k", INT), variable("state", first.sort)
        value, error = variable("value", start.sort), variable("error", start.sort)
        self.carried[value] = error
        following = replace(pairs(call(step, k, value)), {value: half(both, ZERO), error: half(both, ONE)})
        return node(Kind.RECURSE, count, first, bind([k, both], following))

    def negated(self, term: Term, a: Term) -> _Bounded:
        return self.of(a)

    def unchanged(self, term: Term, *operands: Term) -> Term:
        errors = [error for error in map(self.error, operands) if error is not _0]
        return reduce(lambda a, b: _math("maximum", a, b), errors) if errors else _0

    def maximum(self, term: Term, domain: Term, function: Term) -> Term:
        error = self.error(function.body)
        return error if error is _0 else node(Kind.MAX, domain, bind(function.variables, error))

    def where(self, term: Term, condition: Term, a: Term, b: Term) -> _Bounded:
        either = _plus(_size(_minus(a, b)), self.error(a), self.error(b))
        error = _where(self.doubt(condition), either, _where(condition, self.error(a), self.error(b)))
        left, right = self.of(a), self.of(b)
        return _Bounded(error, _where(condition, left.mass, right.mass), _where(condition, left.count, right.count))

    def cast(self, term: Term, a: Term) -> Term:
        if a.sort is not REAL:
            own = _times(UNITS.step, _size(term)) if term.payload is None else _0
            return _where(self.doubt(a), _UNDECIDED, own)
        # Two values that are close may round to neighbours.
        unit = const(unit_roundoff(term.payload)) if term.kind is Kind.CAST else _plus(UNITS.step, UNITS.last)
        error = self.error(a)
        return error if error is _0 else _plus(error, _times(2, unit, _plus(_size(a), error)), UNITS.tiny)

    def add(self, term: Term, *_: Term) -> _Bounded:
        parts = list(_parts(term, Kind.ADD))
        return self._added(term, parts, [self.error(part) for part in parts])

    def _added(self, term: Term, parts: list[Term], errors: list[Term]) -> _Bounded:
        sizes = _plus(*[_finite(_size(part)) for part in parts])
        rounding = _times(len(parts) - 1, UNITS.step, _plus(sizes, *errors))
        # The other addends may go through the accumulator of a sum.
        count = _plus(*[self.of(part).count for part in parts])
        accumulated = _0 if count is _0 else _times(_growth(_times(count, UNITS.summing)), sizes)
        return _Bounded(_plus(*errors, rounding, accumulated, UNITS.tiny), _size(term), peak=sizes)

    def _product(self, factors: list[Term], summed: Callable[[Term], Term]) -> tuple[Term, Term]:
        """The error and the greatest magnitude of a product, with `summed` round each product that is written."""
        errors = [self.error(factor) for factor in factors]
        sizes = [self.of(factor).mass for factor in factors]
        from_data = [_reads_tensors(factor) for factor in factors]
        if sum(from_data) == 1 < len(factors):  # scaling leaves a mask of -inf as it is
            sizes = [_finite(size) if data else size for size, data in zip(sizes, from_data, strict=True)]
        highs = list(map(_plus, sizes, errors))
        inherited = [summed(_times(*sizes[:k], error, *highs[k + 1 :])) for k, error in enumerate(errors)]
        top = summed(_times(*highs))
        computed = sum(error is not _0 for error in errors) + len(factors) - 2 if len(factors) > 1 else 0
        rate = _plus(_times(len(factors) - 1, UNITS.step), _times(computed, UNITS.handed))
        return _plus(*inherited, _times(rate, top)), top

    def multiply(self, term: Term, a: Term, b: Term) -> _Bounded:
        error, top = self._product([a, b], lambda product: product)
        return _Bounded(_plus(error, UNITS.tiny), _size(term), peak=top, is_own=True)

    def divide(self, term: Term, a: Term, b: Term) -> _Bounded:
        above = self.of(a).mass if _reads_tensors(b) or self.of(a).count is not _0 else _finite(_size(a))
        below, quotient = _size(b), _over(above, _size(b))
        error_b, underflow = self.error(b), UNITS.tiny
        if _is_logistic(b):
            # Its exp may overflow, which makes the quotient 0, and it may be computed as (1 + tanh) / 2.
            addends = list(_parts(b, Kind.ADD))
            error_b = self._added(b, addends, [self.of(addend).error for addend in addends]).error
            underflow = _plus(UNITS.least, _times(4, UNITS.inner))
        computed = sum(error is not _0 for error in (self.error(a), error_b))
        inherited = _over(_plus(self.error(a), _times(quotient, error_b)), _minus(below, error_b))
        rate = _plus(_times(2, UNITS.step), _times(2, UNITS.inner), _times(computed, UNITS.handed))
        error = _plus(inherited, _times(rate, _plus(quotient, inherited)), _times(above, underflow), UNITS.tiny)
        error = _where(_below(below, UNITS.least), _UNDECIDED, self._away_from_zero(b, error_b, error))
        return _Bounded(error, _size(term), peak=quotient, is_own=True)

    def _away_from_zero(self, value: Term, error: Term, result: Term) -> Term:
        if error is _0:
            return result
        return _where(node(Kind.LE, _size(value), error), _ANY_FINITE if _cannot_cancel(value) else _UNDECIDED, result)

    def sum(self, term: Term, *_: Term) -> _Bounded:
        layers, core = self._peeled(term)

        def summed(body: Term) -> Term:
            for limit, k in reversed(layers if body is not _0 else []):
                body = node(Kind.SUM, limit, bind([k], body)) if k else _where(limit, body, _0)
            return body

        factors = list(_parts(core, Kind.MUL))
        error, top = self._product(factors, summed)
        domains = [limit for limit, k in layers if k]
        plain = len(domains) == len(layers) and all(domain.free <= term.free for domain in domains)
        count = _real(op(Kind.MUL, *domains)) if plain else summed(_1)
        rates = [_growth(_times(count, UNITS.summing)), _times(len(factors) > 1, UNITS.fed)]
        if len(domains) > 1:  # axis by axis, each partial sum may be rounded
            axes = [op(Kind.WHERE, op(Kind.LT, ONE, d), ONE, ZERO) if d.free <= term.free else ONE for d in domains]
            rates.append(_times(_math("maximum", _real(op(Kind.ADD, const(-1), *axes)), _0), UNITS.step))
        if any(map(_is_exp, subterms([core]))):  # an online sum rescales, and exp(x - lse) rounds the logarithm
            rates.append(_times(_plus(const(2.0), _math("log", _plus(count, _1))), UNITS.step))
        error = _plus(error, _times(_plus(*rates), top), _times(count, UNITS.tiny))
        return _Bounded(_plus(error, _times(UNITS.step, _plus(_size(term), error))), top, count, peak=top)

    def _peeled(self, term: Term) -> tuple[list[_Layer], Term]:
        """The sums and the sure guards round a summand, outermost first, so that the bound keeps their pattern."""
        layers: list[_Layer] = []
        doubtful = []
        while True:
            if term.kind is Kind.SUM:
                k = variable("k", INT)
                layers.append((term.args[0], k))
                term = apply(term.args[1], k)
            elif term.kind is Kind.WHERE and _0 in term.args[1:]:
                condition, a, b = term.args
                guard, term = (condition, a) if b is _0 else (op(Kind.NOT, condition), b)
                for part in guard.args if guard.kind is Kind.AND else [guard]:
                    if self.doubt(part) is FALSE:
                        layers.append((part, None))
                    else:
                        doubtful.append(part)
            else:
                return layers, reduce(lambda inner, guard: _where(guard, inner, _0), reversed(doubtful), term)

    def product(self, term: Term, domain: Term, function: Term) -> _Bounded:
        def fold(kind: Kind, body: Term) -> Term:
            return body if body is _0 else node(kind, domain, bind(function.variables, body))

        size = _size(function.body)
        rate = _plus(fold(Kind.SUM, _over(self.error(function.body), size)), _times(_real(domain), UNITS.step))
        # Whatever the order, no partial product is greater than that of the factors above 1.
        peak = fold(Kind.PRODUCT, _math("maximum", size, _1))
        error = _plus(_times(_growth(rate), _size(term)), _times(peak, _real(domain), UNITS.tiny))
        return _Bounded(_where(_below(UNITS.big, peak), _UNDECIDED, error), _size(term))

    def _own(self, term: Term) -> Term:
        return _plus(UNITS.step, _times(_FUNCTION_UNITS[term.payload], UNITS.inner))

    def exp(self, term: Term, a: Term) -> _Bounded:
        slack = _plus(self.error(a), _times(2, UNITS.inner, _finite(_size(a))))  # as 2 ** (a · log₂e)
        top = _math("exp", _plus(a, slack))
        # Autograd gets exp(-x) back from y = 1 / (1 + exp(-x)) as 1 - y, which has only absolute accuracy.
        floor = _times(2, _plus(UNITS.step, UNITS.inner)) if self.has_logistic else UNITS.tiny
        return _Bounded(_plus(_times(_plus(slack, self._own(term)), top), floor), term, peak=top, is_own=True)

    def log(self, term: Term, a: Term) -> Term:
        error = self.error(a)
        inherited = self._away_from_zero(a, error, _over(error, _minus(a, error)))
        error = _plus(inherited, _times(self._own(term), _size(term)), _times(2, UNITS.inner))
        return _where(node(Kind.EQ, a, _0), _0, error) if _cannot_cancel(a) else error

    def sqrt(self, term: Term, a: Term) -> Term:
        error = self.error(a)
        inherited = _over(error, _math("sqrt", _math("maximum", a, _plus(error, UNITS.tiny))))
        if error is not _0 and not _cannot_cancel(a):
            inherited = _where(_below(a, error), _UNDECIDED, inherited)
        return _plus(inherited, _times(_plus(self._own(term), UNITS.step), term))

    def wave(self, term: Term, a: Term) -> Term:
        """A function that stays within [-1, 1]. Its allowance is absolute, as polynomials and 2σ(2x) - 1 need."""
        error = self.error(a)
        if term.payload in ("tanh", "erf") and error is not _0:
            nearest = _math("maximum", _minus(_size(a), error), _0)
            fall = _times(nearest, nearest) if term.payload == "erf" else nearest
            error = _times(1.2, error, _math("exp", node(Kind.NEG, _times(0.8, fall))))
        return _plus(error, _times(UNITS.step, _size(term)), _times(_FUNCTION_UNITS[term.payload], UNITS.inner))

    def doubt(self, term: Term) -> Term:
        """Whether rounding, or a kink, could change a truth, an integer or an index."""
        if term not in self.doubts:
            self.doubts[term] = self._doubt(_opened(term))
        return self.doubts[term]

    def _doubt(self, term: Term) -> Term:
        kind, args = term.kind, term.args
        if kind in (Kind.SHAPE, Kind.LEN) or not args:
            return FALSE
        if args[0].sort is REAL:
            return self._close(term, *args)
        if kind is Kind.WHERE:
            return op(Kind.OR, self.doubt(args[0]), op(kind, args[0], self.doubt(args[1]), self.doubt(args[2])))
        if kind in FOLDS:
            inside = self.doubt(args[1].body)
            sure = node(Kind.ALL, args[0], bind(args[1].variables, op(Kind.NOT, inside)))
            return op(Kind.OR, self.doubt(args[0]), FALSE if inside is FALSE else op(Kind.NOT, sure))
        any_part = op(Kind.OR, FALSE, *[self.doubt(arg) for arg in args if not arg.sort.is_function])
        if kind in (Kind.AND, Kind.OR) and any_part is not FALSE:
            # One part that surely settles the whole leaves no doubt.
            open_ = [op(Kind.OR, arg if kind is Kind.AND else op(Kind.NOT, arg), self.doubt(arg)) for arg in args]
            return op(Kind.AND, *open_, any_part)
        return any_part

    def _close(self, term: Term, a: Term, b: Term = _0) -> Term:
        slack = _plus(self.error(a), self.error(b))
        if slack is _0 and (not self.kinks or term.kind is Kind.CAST):
            return FALSE
        if term.kind is Kind.CAST:
            ends = [make(Kind.CAST, INT, (end,), term.payload) for end in (_minus(a, slack), _plus(a, slack))]
            return op(Kind.NOT, op(Kind.AND, node(Kind.LE, _0, slack), node(Kind.EQ, *ends)))
        close = op(Kind.NOT, _below(slack, _size(_minus(a, b))))
        peak = next((side for side in (b, a) if _opened(side).kind is Kind.MAX), None)
        if peak is None:
            return close
        # The greatest value surely equals the maximum, unless another comes close.
        floor, folds, body = _minus(peak, _times(2, self.error(peak))), [], _opened(peak)
        axes = []
        while body.kind is Kind.MAX:
            axes.append(variable("k", INT))
            folds.append(body.args[0])
            body = call(body.args[1], axes[-1])
        rivals = op(Kind.WHERE, _below(body, floor), ZERO, ONE)
        for axis, domain in zip(reversed(axes), reversed(folds), strict=True):
            rivals = node(Kind.SUM, domain, bind([axis], rivals))
        return op(Kind.AND, close, op(Kind.OR, _below(ONE, rivals), op(Kind.NOT, node(Kind.EQ, a, b))))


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
