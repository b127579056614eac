"""The real functions without branches or calls, so that LLVM can vectorise their loops.

They keep within the allowances of docs/rounding.md. Their series are worked out when a kernel first needs one.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import mpmath
import numba
import numpy as np
from numpy import float32, float64, int32, int64

from opsem.compiler.cpu.intrinsics import fma, select

OPTIONS = {"error_model": "numpy", "_nrt": False, "no_rewrites": True}
"""Kernels allocate nothing and raise nothing. Saying so halves the time that Numba takes."""
inlined: Callable[[Any], Any] = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)

_QUARTER_TURN = 1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33
"""Three floats that add up to π/2."""
_ROUNDER = 1.5 * 2.0**52
"""Adding it to a float64 rounds that to a whole number, which is then in the low bits."""


@inlined
def series(x: Any, coefficients: Any) -> Any:
    """The highest power comes first."""
    total = coefficients[0]
    for k in range(1, len(coefficients)):
        total = fma(total, x, coefficients[k])
    return total


class _Format:
    def __init__(self, real: Any) -> None:
        self.real, self.is_single = real, real is float32
        self.whole = int32 if self.is_single else int64
        self.fraction_bits, self.bias = np.finfo(real).nmant, np.finfo(real).maxexp - 1
        self.rounder = real(1.5 * 2.0**self.fraction_bits)
        with mpmath.workprec(200):
            self.ln2 = real(math.log(2)), real(mpmath.ln2 - float(real(math.log(2))))

    def either(self, single: Any, double: Any) -> Any:
        return single if self.is_single else double

    def fit(self, function: Callable[[Any], Any], low: float, high: float, terms: int) -> tuple[Any, ...]:
        """A polynomial that is nearly the best on the interval."""
        with mpmath.workprec(160):
            return tuple(map(self.real, mpmath.chebyfit(function, [low, high], terms)))


@cache
def _exp_parts(real: Any) -> tuple[Any, Any]:
    form = _Format(real)
    whole, rounder, (high, low), shift, bias = form.whole, form.rounder, form.ln2, form.fraction_bits, form.bias
    tail = form.fit(lambda x: mpmath.hyp1f1(1, 3, x) / 2, -0.3467, 0.3467, form.either(5, 11))  # (eˣ - 1 - x) / x²

    @inlined
    def reduced(x: Any) -> Any:
        """n and m, where exp(x) = 2ⁿ · (1 + m)."""
        shifted = fma(x, real(1 / math.log(2)), rounder)
        r = fma(rounder - shifted, low, fma(rounder - shifted, high, x))
        return whole(real(shifted).view(whole) - real(rounder).view(whole)), fma(series(r, tail) * r, r, r)

    @inlined
    def power_of_two(n: Any) -> Any:
        return whole(n + bias << shift).view(real)

    return reduced, power_of_two


def exp(real: Any) -> Any:
    reduced, power_of_two = _exp_parts(real)
    low, high = map(real, _Format(real).either((-150, 89), (-1100, 710)))

    def exp(x: Any) -> Any:
        n, m = reduced(select(x < low, low, select(x > high, high, x)))
        half = power_of_two(n >> 1)  # 2ⁿ itself may be no float
        return fma(m, half, half) * power_of_two(n - (n >> 1))

    return exp


def tanh(real: Any) -> Any:
    reduced, power_of_two = _exp_parts(real)

    def tanh(x: Any) -> Any:
        n, m = reduced(select(abs(x) > real(20), real(40), abs(x + x)))
        less_one = fma(m, power_of_two(n), power_of_two(n) - real(1))
        return math.copysign(less_one / (less_one + real(2)), x)

    return tanh


def log(real: Any) -> Any:
    form = _Format(real)
    whole, shift, (high, low), tiny = form.whole, form.fraction_bits, form.ln2, np.finfo(real).tiny
    root, scale = real(math.sqrt(0.5)).view(whole), real(2.0**shift)
    tail = tuple(real(2 / (2 * k + 3)) for k in reversed(range(form.either(4, 10))))

    def log(x: Any) -> Any:
        bits = real(select(x < tiny, x * scale, x)).view(whole)
        n = whole(whole(bits - root) >> shift)
        f = whole(bits - (n << shift)).view(real) - real(1)
        power, s = real(n) - select(x < tiny, real(shift), real(0)), f / (f + real(2))  # log(1 + f) = 2 atanh(s)
        found = fma(power, high, fma(power, low, fma(s, series(s * s, tail) * (s * s) - f, f)))
        special = select(x == real(0), real(-math.inf), select(x < real(0), real(math.nan), x))
        return select((x > real(0)) & (x < real(math.inf)), found, special)

    return log


def _wave(real: Any, quarters: int) -> Any:
    """The sine, so many quarter turns on."""
    form = _Format(real)
    whole, count, is_double = form.whole, form.either(5, 9), not form.is_single
    odd = tuple(real((-1) ** k / math.factorial(2 * k + 1)) for k in reversed(range(count)))
    even = tuple(real((-1) ** k / math.factorial(2 * k)) for k in reversed(range(count + 1)))

    def wave(x: Any) -> Any:
        shifted = fma(float64(x), 2 / math.pi, _ROUNDER)
        back = _ROUNDER - shifted
        rest = fma(back, _QUARTER_TURN[1], fma(back, _QUARTER_TURN[0], float64(x)))
        r, n = (
            real(fma(back, _QUARTER_TURN[2], rest) if is_double else rest),
            whole(float64(shifted).view(int64) + quarters),
        )
        near = select(n & 1 == 0, series(r * r, odd) * r, series(r * r, even))
        return select(n & 2 == 0, near, -near)

    return wave


def erf(real: Any) -> Any:
    form, (reduced, power_of_two) = _Format(real), _exp_parts(real)
    limit, is_single = real(form.either(4, 6)), form.is_single
    near = form.fit(lambda z: mpmath.erf(mpmath.sqrt(z)) / mpmath.sqrt(z), 0, 1, form.either(7, 13))
    if is_single:
        far = form.fit(lambda x: mpmath.log(mpmath.erfc(x)), 1, 4, 8)
    else:  # erfc(x) · exp(x²), as a function of 4 / (x + 2) - 1
        far = form.fit(lambda t: mpmath.erfc(x := 4 / (t + 1) - 2) * mpmath.exp(x * x), -0.5, 0.3334, 15)

    def erf(x: Any) -> Any:
        size = select(abs(x) > limit, limit, abs(x))
        n, m = reduced(series(size, far) if is_single else -size * size)
        factor = real(1) if is_single else series(real(4) / (size + real(2)) - real(1), far)
        beyond_one = fma(-fma(m, power_of_two(n), power_of_two(n)), factor, real(1))
        return math.copysign(select(size < real(1), series(size * size, near) * size, beyond_one), x)

    return erf


_MAKERS: dict[str, Callable[[Any], Any]] = {
    **{maker.__name__: maker for maker in (exp, tanh, log, erf)},
    **{"sin": lambda real: _wave(real, 0), "cos": lambda real: _wave(real, 1)},
}


@cache
def function(name: str, dtype: str) -> Any:
    return math.sqrt if name == "sqrt" else inlined(_MAKERS[name](getattr(np, dtype)))
