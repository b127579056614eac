"""A gradient against difference quotients of its operator, at one input. It shares nothing with `derivatives`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any
from zlib import crc32

import mpmath

from opsem.proofs.core.exact import Interpreter, Lazy, points, size
from opsem.proofs.core.numbers import PRECISION, Arithmetic, Enclosure, NoValue, TooLarge, Undecided, Undefined
from opsem.spec.terms import Term

type Place = tuple[Any, ...]
"""Which of some tensors or lists of tensors, and then the way to one element of it."""
type Direction = Mapping[Place, int]

_STEP_BITS, _AGREEING_BITS = 96, 64
"""Where numbers are near 1 the step is 2⁻⁹⁶, and a quotient that is within 2⁻⁶⁴ of a slope agrees with it."""
SPARE_BITS = (_STEP_BITS - _AGREEING_BITS) // 2
"""A step that is this many bits larger than it should be still serves."""
_GROUPS = 24
"""The search for a wrong element cuts the inputs into this many parts at a time."""
_FURTHER_DIRECTIONS = 3
"""All partial derivatives can exist at a kink, as for a median of equal numbers. Other directions show it."""


class Kink(Exception):
    """The operator is not differentiable here."""


@dataclass(frozen=True)
class Mismatch:
    place: Place
    gradient: Any
    """None if it has no value."""
    derivative: Any


def places_in(wholes: Sequence[Any], run: Interpreter) -> Iterator[Place]:
    def inside(whole: Lazy, place: Place) -> Iterator[Place]:
        if size(whole.extent) > run.steps:
            raise TooLarge("too many elements")
        for point in points(whole.extent):
            is_tensor = isinstance(whole.extent, tuple)
            yield from [(*place, point)] if is_tensor else inside(whole[point], (*place, point))

    for which, whole in enumerate(wholes):
        yield from inside(whole, (which,))


def element(wholes: Any, place: Place) -> Any:
    for part in place:
        wholes = wholes[part]
    return wholes


def changed(whole: Any, place: Place, change: Any) -> Any:
    """With `change(place, value)` for each element."""
    if not isinstance(whole, Lazy):
        return change(place, whole)
    return Lazy(whole.extent, lambda point: changed(whole.element(point), (*place, point), change))


def scale_bits(numbers: Sequence[Fraction]) -> int:
    """By how many bits the step must be smaller than usual, to be small beside all of these and their products."""
    return 2 * max([abs(x.numerator.bit_length() - x.denominator.bit_length()) for x in numbers if x], default=0)


class _Gauge(Arithmetic):
    """Notes how far from 1 the numbers get."""

    bits = 0

    def apply(self, name: str, *operands: Any) -> Any:
        value = super().apply(name, *operands)
        if isinstance(value, Fraction):
            self.bits = max(self.bits, scale_bits([value]))
        elif isinstance(value, Enclosure) and 0 not in value.interval:
            self.bits = max(self.bits, 2 * abs(mpmath.mag(mpmath.mpf(value.interval.a))))
        return value


def computed_scale_bits(run: Interpreter, values: Mapping[Term, Any], results: Sequence[Term]) -> int:
    """`scale_bits` of all that is computed on the way to the results, such as a clamp's exp(-200)."""
    gauge = _Gauge(run.arithmetic.intervals.prec)
    Quotients(Interpreter(run.steps, gauge, run.likely), values, (), results, 0)
    return gauge.bits


def arithmetic_for(bits: int) -> Arithmetic:
    return Arithmetic(PRECISION + _STEP_BITS + 2 * bits)


class Quotients:
    """Of the finite elements of some results, as the inputs move."""

    def __init__(
        self, run: Interpreter, values: Mapping[Term, Any], inputs: Sequence[Term], results: Sequence[Term], bits: int
    ) -> None:
        self.run, self.values, self.inputs, self.results = run, values, inputs, results
        self.apply = run.arithmetic.apply
        self.step = Fraction(1, 2 ** (_STEP_BITS + bits))
        self.here = self._results_at(values)
        self.finite = [place for place, value in self.here.items() if not isinstance(value, float)]

    def _results_at(self, values: Mapping[Term, Any]) -> dict[Place, Any]:
        wholes = list(map(self.run.at(values), self.results))
        return {place: element(wholes, place) for place in places_in(wholes, self.run)}

    def along(self, direction: Direction, steps: int = 1) -> list[Any]:
        """One-sided: forward, or with negative steps backward."""
        step = steps * self.step

        def move(place: Place, value: Fraction) -> Fraction:
            return value + step * direction[place] if place in direction else value

        moved = {given: changed(self.values[given], (which,), move) for which, given in enumerate(self.inputs)}
        self.run.checks_calls = False  # the derivative is the formula's, also across a requirement such as Σ p == 1
        try:
            there = self._results_at({**self.values, **moved})
        except Undefined:
            raise Kink from None
        finally:
            self.run.checks_calls = True
        if there.keys() != self.here.keys() or any(isinstance(there[place], float) for place in self.finite):
            raise Kink
        return [self.apply("/", self._minus(there[place], self.here[place]), step) for place in self.finite]

    def _minus(self, a: Any, b: Any) -> Any:
        return Fraction(0) if a is b else self.apply("+", a, self.apply("neg", b))

    def dot(self, weights: Sequence[Any], values: Sequence[Any]) -> Any:
        total = Fraction(0)
        for weight, value in zip(weights, values, strict=True):
            total = self.apply("+", total, self.apply("*", weight, value))
        return total

    def agree(self, a: Any, b: Any) -> bool:
        """Raises Undecided if the intervals are too wide to say."""
        gap, size = self.apply("abs", self._minus(a, b)), self.apply("+", self.apply("abs", a), Fraction(1))
        return self.run.arithmetic.sign(gap, self.apply("/", size, Fraction(2**_AGREEING_BITS))) < 0

    def _insist_equal(self, ours: Sequence[Any], theirs: Sequence[Any]) -> None:
        if not all(map(self.agree, ours, theirs, strict=True)):
            raise Kink

    def _two_sided(self, direction: Direction) -> list[Any]:
        forward = self.along(direction)
        # Equal steps would give equal quotients in the middle of a jump, as for the sign of 0.
        self._insist_equal(forward, self.along(direction, -2))
        return forward

    def insist_smooth(self, places: Sequence[Place]) -> None:
        """Raises Kink if the slopes from the two sides differ, in one of a few directions."""
        self._two_sided({place: abs(_scattered(place, 0)) for place in places})
        for seed in range(1, _FURTHER_DIRECTIONS):
            self._two_sided({place: _scattered(place, seed) for place in places})

    def mismatch(self, dy: Sequence[Any], gradient: Mapping[Place, Any]) -> Mismatch | None:
        """An element at which the gradient is not the derivative of Σ dy·out. Raises Kink at a kink."""
        weights = [element(dy, place) for place in self.finite]

        def is_right(direction: Direction, quotients: Sequence[Any]) -> bool:
            slopes = [gradient[place] for place in direction]
            if not all(isinstance(slope, Fraction | Enclosure) for slope in slopes):
                return False
            return self.agree(self.dot(list(map(Fraction, direction.values())), slopes), self.dot(weights, quotients))

        direction: Direction = {place: _scattered(place, 0) for place in gradient}
        quotients = self.along(direction)
        if is_right(direction, quotients):
            return None
        self.insist_smooth(list(gradient))
        while len(direction) > 1:
            parts = _parts(direction)
            each = list(map(self._two_sided, parts))
            self._insist_equal(quotients, [self.dot([Fraction(1)] * len(each), row) for row in zip(*each, strict=True)])
            wrong = [pair for pair in zip(parts, each, strict=True) if not is_right(*pair)]
            if not wrong:
                raise Undecided("the error is too small to place")
            direction, quotients = wrong[0]
        (place,) = direction
        quotients = self._two_sided({place: 1})
        if is_right({place: 1}, quotients):
            raise Undecided("the error is too small to place")
        return Mismatch(place, gradient[place], self.dot(weights, quotients))


def _scattered(place: Place, seed: int) -> int:
    """Not 0, and unlike its neighbours, so that errors do not cancel."""
    return 2 * (crc32(repr((place, seed)).encode()) % 256) - 255


def _parts(direction: Direction) -> list[Direction]:
    items = list(direction.items())
    width = math.ceil(len(items) / _GROUPS)
    return [dict(items[start : start + width]) for start in range(0, len(items), width)]


def value_or_none(wholes: Sequence[Any], place: Place) -> Any:
    try:
        return element(wholes, place)
    except NoValue:
        return None
