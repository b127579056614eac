"""Entry by entry, on scalars or vectors: conversions, exact division, and the real functions.

The functions keep within the allowances of docs/rounding.md. Their series are worked out when a kernel is compiled.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import mpmath
import numpy as np

from opsem.compiler.cpu.ir import F32, F64, I32, I64, Value, bits_of

_FRACTION_BITS, _BIAS = {F32: 23, F64: 52}, {F32: 127, F64: 1023}


def _by_width(x: Value, single: float, double: float) -> int:
    return int(single if x.kind == F32 else double)


def is_nan(x: Value) -> Value:
    return x.differs(x)


def fused(a: Value | float, b: Value | float, c: Value | float) -> Value:
    code = next(value.code for value in (a, b, c) if isinstance(value, Value))
    return code.function("fmuladd", a, b, c)


def widened(bits: Value, dtype: str, kind: str) -> Value:
    """The number that some bits of a dtype stand for."""
    if dtype == "bfloat16":
        return (bits.resized(I32, False) << 16).cast("bitcast", F32).resized(kind)
    if dtype.startswith("float"):
        return bits.cast("bitcast", {"float16": "half", "float32": F32, "float64": F64}[dtype]).resized(kind)
    return bits.differs(0) if dtype == "bool" else bits.resized(kind, dtype.startswith("int"))


def _odd_single(x: Value) -> Value:
    """In float32, from which rounding again is as good as rounding once."""
    if x.kind == F32:
        return x
    near = x.resized(F32)
    back, code = near.resized(F64), x.code
    cut = near.bits - (abs(back) > abs(x)).resized(I32, False)
    return code.select(back.differs(x), cut | 1, near.bits).cast("bitcast", F32)


def narrowed(x: Value, dtype: str) -> Value:
    """The bits of a number in a dtype. Floats round once, and integers wrap."""
    if dtype == "bfloat16":
        bits = (single := _odd_single(x)).bits
        nearest = bits + 0x7FFF + (bits.shifted_down(16) & 1)
        return x.code.select(is_nan(single), 0x7FC00000, nearest).shifted_down(16).resized("i16")
    if dtype == "float16":
        return _odd_single(x).resized("half").bits
    if dtype.startswith("float"):
        return x.resized(F32 if dtype == "float32" else F64).bits
    return x.resized(f"i{8 * np.dtype(dtype).itemsize}", dtype != "bool")


def divided(a: Value, b: Value) -> tuple[Value, Value]:
    """a // b and a % b, rounding down. They are 0 and a where b is 0."""
    code = a.code
    a, b = code.alike(a, b)
    divisor = code.select(b.equals(0), 1, b)
    quotient = code.variable(a)
    with code.cases() as end:
        with code.when(~(((a ^ a >> 63) | (b ^ b >> 63)) >= 1 << 52).any(), end, likely=True):
            ratio = a.cast("sitofp", F64) / divisor.cast("sitofp", F64)
            quotient.set(code.function("floor", ratio).cast("fptosi", I64))
        negates = divisor.equals(-1)  # the least integer over -1 would trap
        cut = code.select(negates, -a, a / code.select(negates, 1, divisor))
        quotient.set(cut - ((cut * divisor).differs(a) & ((a ^ divisor) < 0)).resized(I64, False))
    whole = code.select(b.equals(0), 0, quotient.get())
    return whole, a - whole * b


def extreme(a: Value, b: Value, is_greater: bool = True, is_signed: bool = True) -> Value:
    """A NaN wins. It is quickest with the running value as b."""
    code = a.code
    if not a.is_float:
        return code.function(("s" if is_signed else "u") + ("max" if is_greater else "min"), a, b)
    return code.select(is_nan(a), a, code.select(a > b if is_greater else a < b, a, b))


def _series(x: Value, coefficients: Sequence[float]) -> Value:
    total: Value = x.code.number(coefficients[-1], x.kind)
    for coefficient in reversed(coefficients[:-1]):
        total = fused(total, x, coefficient)
    return total


def _clamped(x: Value, low: float, high: float) -> Value:
    """A NaN stays."""
    x = x.code.select(x < low, low, x)
    return x.code.select(x > high, high, x)


def _nearest(x: Value, scale: float) -> tuple[Value, Value]:
    """The whole number nearest to x · scale, as a float and as an integer."""
    magic = x.code.number(1.5 * 2.0 ** _FRACTION_BITS[x.kind], x.kind)
    shifted = fused(x, scale, magic)
    return shifted - magic, shifted.bits - magic.bits


def _power_of_two(n: Value, kind: str) -> Value:
    return (n + _BIAS[kind] << _FRACTION_BITS[kind]).cast("bitcast", kind)


def _parts(kind: str, number: str, count: int, bits: int) -> list[float]:
    """Floats that add up to a constant. All but the last have few bits, so that their multiples are exact."""
    with mpmath.workprec(300):
        rest, parts = {"ln2": mpmath.ln2 + 0, "quarter turn": mpmath.pi / 2}[number], []
        for k in range(count):
            with mpmath.workprec(bits if k < count - 1 else _FRACTION_BITS[kind] + 1):
                parts.append(float(+rest))
            rest -= parts[-1]
    return parts


@cache
def _fit(function: Callable[[Any], Any], low: float, high: float, terms: int) -> list[float]:
    """A polynomial that is nearly the best on the interval, from its constant up."""
    with mpmath.workprec(160):
        return [*map(float, reversed(mpmath.chebyfit(function, [low, high], terms)))]


def _exp_tail(x: Any) -> Any:
    return mpmath.hyp1f1(1, 3, x) / 2  # (exp(x) - 1 - x) / x²


def _reduced(x: Value) -> tuple[Value, Value, Value]:
    """n and r, where exp(x) = 2ⁿ · exp(r), and the series of (exp(r) - 1) / r."""
    whole, _ = _nearest(x, 1 / math.log(2))
    for part in _parts(x.kind, "ln2", 2, _by_width(x, 14, 40)):
        x = fused(whole, -part, x)
    return whole, x, _series(x, [1, *_fit(_exp_tail, -0.3467, 0.3467, _by_width(x, 5, 11))])


def _scaled(x: Value, whole: Value) -> Value:
    """x · 2ⁿ, where n may be up to twice as large as an exponent can be."""
    code, width = x.code, 512 // bits_of(x.kind)
    if code.has("avx512f") and x.lanes == width:
        name, every = f"llvm.x86.avx512.mask.scalef.p{'s' if x.kind == F32 else 'd'}.512", code.number(-1, f"i{width}")
        return code.call(name, x.kind, x, whole, x, every, code.number(4, I32), lanes=width)
    n = _nearest(whole, 1)[1]
    return x * _power_of_two(n >> 1, x.kind) * _power_of_two(n - (n >> 1), x.kind)


def exp(x: Value) -> Value:
    whole, r, series = _reduced(_clamped(x, _by_width(x, -150, -1100), _by_width(x, 89, 710)))
    return _scaled(fused(series, r, 1), whole)


def tanh(x: Value) -> Value:
    whole, r, series = _reduced(_clamped(x + x, -40, 40))
    scale = _scaled(x.code.number(1, x.kind, x.lanes), whole)
    less_one = fused(series * r, scale, scale - 1)
    return x.code.function("copysign", less_one / (less_one + 2), x)


def log(x: Value) -> Value:
    code, shift = x.code, _FRACTION_BITS[x.kind]
    is_subnormal = x < 2.0 ** (1 - _BIAS[x.kind])
    bits = code.select(is_subnormal, x * 2.0**shift, x).bits
    n = bits - code.number(math.sqrt(0.5), x.kind).bits >> shift
    f = (bits - (n << shift)).cast("bitcast", x.kind) - 1
    whole = code.select(is_subnormal, n - shift, n).cast("sitofp", x.kind)
    s = f / (f + 2)  # log(1 + f) = 2 atanh(s)
    tail = _series(s * s, [2 / (2 * k + 3) for k in range(_by_width(x, 4, 10))]) * (s * s)
    high, low = _parts(x.kind, "ln2", 2, _by_width(x, 14, 40))
    found = fused(whole, high, fused(whole, low, fused(s, tail - f, f)))
    special = code.select(x.equals(0), -math.inf, code.select(x < 0, math.nan, x))
    return code.select((x > 0) & (x < math.inf), found, special)


def _wave(name: str, quarters: int) -> Callable[[Value], Value]:
    def wave(x: Value) -> Value:
        code, r = x.code, x
        whole, n = _nearest(x, 2 / math.pi)
        for part in _parts(x.kind, "quarter turn", _by_width(x, 4, 3), _by_width(x, 11, 33)):
            r = fused(whole, -part, r)
        n, square, count = n + quarters, r * r, _by_width(x, 5, 9)
        odd = _series(square, [(-1) ** k / math.factorial(2 * k + 1) for k in range(count)]) * r
        even = _series(square, [(-1) ** k / math.factorial(2 * k) for k in range(count + 1)])
        near = code.select((n & 1).equals(0), odd, even)
        found = code.variable(code.select((n & 2).equals(0), near, -near))
        is_far = abs(x) > _by_width(x, 1 << 13, 1 << 20)
        with code.when(is_far.any(), likely=False):
            found.set(code.select(is_far, code.function(name, x), found.get()))
        return found.get()

    return wave


def _erf_near(z: Any) -> Any:
    return mpmath.erf(mpmath.sqrt(z)) / mpmath.sqrt(z)


def _erfc_exponent(x: Any) -> Any:
    return mpmath.log(mpmath.erfc(x))


def _erfc_factor(t: Any) -> Any:
    return mpmath.erfc(x := 4 / (t + 1) - 2) * mpmath.exp(x * x)


def erf(x: Value) -> Value:
    size = _clamped(abs(x), -math.inf, _by_width(x, 4, 6))
    near = _series(size * size, _fit(_erf_near, 0, 1, _by_width(x, 7, 13))) * size
    if x.kind == F32:
        exponent, factor = _series(size, _fit(_erfc_exponent, 1, 4, 8)), 1.0
    else:
        exponent, factor = -(size * size), _series(4 / (size + 2) - 1, _fit(_erfc_factor, -0.5, 0.3334, 15))  # type: ignore[assignment]
    whole, r, series = _reduced(exponent)
    far = fused(-_scaled(fused(series, r, 1), whole), factor, 1)
    return x.code.function("copysign", x.code.select(size < 1, near, far), x)


FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "exp": exp,
    "log": log,
    "tanh": tanh,
    "erf": erf,
    "sin": _wave("sin", 0),
    "cos": _wave("cos", 1),
    "sqrt": lambda x: x.code.function("sqrt", x),
}
