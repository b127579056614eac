"""Exact arithmetic on integers, fractions, the two infinities, and intervals round the values of real functions."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import cache
from typing import Any

import mpmath
from mpmath.ctx_iv import MPIntervalContext

from opsem.spec.primitives import IDENTITIES
from opsem.spec.simplify import BITWISE
from opsem.spec.work import spend

PRECISION = 160
"""Bits of an interval's ends, unless more are asked for: three times those of a float."""
_TYPED_DIGITS = 10
"""Under one float in 100,000 has so short a decimal, so a computed one, as 1 + 45 * 2**-52, has none by chance."""
_MOST_BITS = 1 << 16
"""A recurrence that squares its state doubles its digits at each step."""
_LARGEST_ARGUMENT = 2**64
"""Of exp, sin and cos, whose cost grows with the argument's exponent."""
_ARITHMETIC_WORK, _FUNCTION_WORK = 25, 120
"""Of one operation on intervals, at `PRECISION`."""


class Undefined(ArithmeticError):
    """A read out of bounds, an integer divided by zero, a requirement that fails, or the like."""


class NoValue(Undefined):
    """A real divided by zero, a logarithm or root outside its domain, ∞ - ∞, or the like."""


class Undecided(ArithmeticError):
    """Intervals that overlap, or a ∀ over a whole type."""


class TooLarge(Undecided):
    """More steps or more digits than are allowed."""


@dataclass(frozen=True, eq=False)
class Enclosure:
    """One real number, of which only an interval is known."""

    interval: Any

    @property
    def mid(self) -> float:
        return float(self.interval.mid)


type Number = int | Fraction | float | Enclosure
"""A float is an infinity."""


def real(number: float) -> Fraction:
    """What a finite float means: the decimal that was typed, as 0.1, or its own binary value, as 2**-24.

    It is the decimal only if that is short enough to have been typed, and simpler than the binary value.
    """
    if not math.isfinite(number):
        raise ValueError(f"{number} is not a real number")
    binary, decimal = Fraction(number), Decimal(repr(number))
    digits = "".join(map(str, decimal.as_tuple().digits)).strip("0")
    bits = bin(abs(binary.numerator)).removeprefix("0b").strip("0")
    is_typed = 0 < len(digits) <= _TYPED_DIGITS and int(digits).bit_length() < len(bits)
    return Fraction(decimal) if is_typed else binary


def _rational_root(x: Fraction) -> Fraction | None:
    root = Fraction(math.isqrt(x.numerator), math.isqrt(x.denominator))
    return root if root * root == x else None


_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "/": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
}
_AT_ZERO = {"exp": 1, "sin": 0, "cos": 1, "tanh": 0, "erf": 0}


@cache
def _context(precision: int) -> Any:
    context = MPIntervalContext()
    context.prec = precision
    return context


class Arithmetic:
    """One operation on the same operands gives the same object, so an inexact number is known to equal itself."""

    def __init__(self, precision: int = PRECISION) -> None:
        self.intervals = _context(precision)
        self.cost = (precision / PRECISION) ** 1.5  # long multiplication, with some overhead that does not grow
        self.known: dict[tuple[object, ...], Enclosure] = {}

    def interval(self, value: Any) -> Any:
        if isinstance(value, Enclosure):
            return value.interval
        return self.intervals.mpf(value.numerator) / value.denominator

    def sign(self, a: Any, b: Any = 0) -> int:
        """Of a - b."""
        if not isinstance(a, Enclosure) and not isinstance(b, Enclosure):
            return int(a > b) - int(a < b)
        if a is b:
            return 0
        if isinstance(a, float) or isinstance(b, float):
            return self.sign(a) if isinstance(a, float) else -self.sign(b)
        spend(_ARITHMETIC_WORK * self.cost)
        gap = self.interval(a) - self.interval(b)
        if 0 in gap:
            raise Undecided("the values are too close to tell apart")
        return 1 if gap > 0 else -1

    def apply(self, name: str, *operands: Any) -> Any:
        """One of `_OPERATORS`, or a real function of the language."""
        if name in IDENTITIES:
            return Fraction(0) if name == "finite_or_zero" and isinstance(operands[0], float) else operands[0]
        if name in BITWISE:
            return BITWISE[name](*operands)
        if name in ("maximum", "minimum"):
            return self._extreme(name, *operands)
        self._check_domain(name, operands)
        kinds = set(map(type, operands))
        if float in kinds:
            return self._at_infinity(name, operands)
        if Enclosure not in kinds and (value := self._rational(name, *operands)) is not None:
            return value
        if name in ("*", "/") and 0 in operands:
            return Fraction(0)
        if name == "+" and 0 in operands:
            return operands[1] if operands[0] == 0 else operands[0]
        return self._enclosed(name, operands)

    def _check_domain(self, name: str, operands: tuple[Any, ...]) -> None:
        if name == "/" and self.sign(operands[1]) == 0:
            raise NoValue("a divisor is 0")
        if name == "log" and self.sign(operands[0]) <= 0:
            raise NoValue("the argument of a logarithm is not positive")
        if name == "sqrt" and self.sign(operands[0]) < 0:
            raise NoValue("the argument of a root is negative")

    def _extreme(self, name: str, a: Any, b: Any) -> Any:
        try:
            return a if (self.sign(a, b) > 0) == (name == "maximum") else b
        except Undecided:
            return self._enclosed(name, (a, b))

    def _at_infinity(self, name: str, operands: tuple[Any, ...]) -> Any:
        """Beside an infinity only the sign of a finite operand matters, so floats give the answer."""
        if name == "+":
            value = sum(operand for operand in operands if isinstance(operand, float))
        elif name in ("sin", "cos"):
            value = math.nan
        else:
            signs = [operand if isinstance(operand, float) else self.sign(operand) for operand in operands]
            value = (_OPERATORS.get(name) or getattr(math, name))(*signs)
        if math.isnan(value):
            raise NoValue("an infinity gives NaN")
        return value if math.isinf(value) else Fraction(value)

    def _rational(self, name: str, *operands: Any) -> Any:
        """The value, where it is rational."""
        if name in _OPERATORS:
            value = _OPERATORS[name](*operands)
            bits = value.numerator.bit_length() + value.denominator.bit_length()
            if bits > PRECISION:
                spend((bits / PRECISION) ** 1.5)
                if bits > _MOST_BITS:
                    raise TooLarge("a number has too many digits")
            return value
        if name == "sqrt":
            return _rational_root(Fraction(operands[0]))
        if name == "log":
            return Fraction(0) if operands[0] == 1 else None
        return Fraction(_AT_ZERO[name]) if operands == (0,) else None

    def _enclosed(self, name: str, operands: tuple[Any, ...]) -> Enclosure:
        key = name, *operands
        if key not in self.known:
            spend((_ARITHMETIC_WORK if name in _OPERATORS else _FUNCTION_WORK) * self.cost)
            self.known[key] = Enclosure(self._on_intervals(name, *map(self.interval, operands)))
        return self.known[key]

    def _on_intervals(self, name: str, *x: Any) -> Any:
        if name in _OPERATORS:
            return _OPERATORS[name](*x)
        if name == "pi":
            return +self.intervals.pi
        if name in ("maximum", "minimum"):
            pick = max if name == "maximum" else min
            return self.intervals.mpf([pick(x[0].a, x[1].a), pick(x[0].b, x[1].b)])
        if name not in ("log", "sqrt") and abs(x[0]).b > _LARGEST_ARGUMENT:
            raise TooLarge(f"the argument of {name} is too large")
        if name not in ("tanh", "erf"):
            return getattr(self.intervals, name)(*x)
        # mpmath has no intervals for these. Both increase, so their ends are taken with bits to spare.
        spend(_FUNCTION_WORK * self.cost * (8 if name == "erf" else 2))
        with mpmath.workprec(self.intervals.prec + 64):
            low, high = (getattr(mpmath, name)(mpmath.mpf(end)) for end in (x[0].a, x[0].b))
            slack = mpmath.mpf(2) ** -self.intervals.prec
            return self.intervals.mpf([low - abs(low) * slack, high + abs(high) * slack])

    def truncated(self, value: Any) -> int:
        """Cut toward zero."""
        if isinstance(value, float):
            raise NoValue("an infinity is cut to an integer")
        if not isinstance(value, Enclosure):
            return int(value)
        if abs(value.interval).b > _LARGEST_ARGUMENT or int(value.interval.a) != int(value.interval.b):
            raise Undecided("an inexact number is too close to an integer to cut")
        return int(value.interval.a)
