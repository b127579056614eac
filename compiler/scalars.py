"""Arithmetic as Python expressions, which mean the same to Numba on a CPU, on a GPU, and on its simulator of one.

Numba widens small integers and takes signed overflow to be impossible, so each result is cast to its type, and integers
are added and multiplied as uint64, whose name here is U. Beside `scope`, a target must define `select`, `moved`,
the conversions of float16, `times` and the real functions for each width, and `reordered_SUM`, `_PRODUCT` and `_MAX`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import float32, float64, int64, uint8, uint16, uint32

from opsem.reference.bounds.units import finfo
from opsem.spec.primitives import FLOAT8_DTYPES

REAL_FUNCTIONS = ("exp", "log", "sqrt", "sin", "cos", "tanh", "erf")
_AS_BITS = {"float16": "uint16", "bfloat16": "uint16", **dict.fromkeys(FLOAT8_DTYPES, "uint8")}
"""The floats that Numba has no type for."""

_EITHER = {
    "EQ": "{a} == {b}",
    "LT": "{a} < {b}",
    "LE": "{a} <= {b}",
    "NOT": "not {a}",
    "AND": "{a} & {b}",
    "OR": "{a} | {b}",
    "WHERE": "select({a}, {b}, {c})",
    "maximum": "select(({a} > {b}) | ({a} != {a}), {a}, {b})",
    "minimum": "select(({a} < {b}) | ({a} != {a}), {a}, {b})",
}
_FLOATS = {
    **_EITHER,
    **{name: f"{{T}}({name}_{{T}}({{a}}))" for name in REAL_FUNCTIONS},
    "ADD": "{a} + {b}",
    "MUL": "times_{T}({a}, {b})",
    "DIV": "{a} / {b}",
    "NEG": "-{a}",
    "abs": "abs({a})",
    "finite_or_zero": "select(abs({a}) < {T}(inf), {a}, {T}(0))",
}
_INTEGERS = {
    **_EITHER,
    "ADD": "{T}(U({a}) + U({b}))",
    "MUL": "{T}(U({a}) * U({b}))",
    "NEG": "{T}(U(0) - U({a}))",
    "bit_and": "{T}({a} & {b})",
    "FLOORDIV": "{a} // {b} if {b} != 0 and {a} != LEAST else {T}(0)",
    "MOD": "{a} if {b} == 0 else {T}(0) if {b} == -1 else {a} % {b}",
    "abs": "select({a} < {T}(0), {T}(U(0) - U({a})), {a})",
    "finite_or_zero": "{a}",
    "rounded": "{a}",
}
LEAVES_INT64 = {
    "ADD": "({r} ^ {a}) & ({r} ^ {b}) < 0",
    "MUL": "abs(float64({a}) * float64({b})) > 2.0**62",
    **dict.fromkeys(("FLOORDIV", "NEG", "abs"), "{a} == LEAST"),
}
"""When the result r of an operation on indices may not be exact."""
_COMBINED = {"SUM": "ADD", "PRODUCT": "MUL", "MAX": "maximum", "ALL": "AND"}


def from_bfloat16(bits: Any) -> Any:
    return uint32(uint32(bits) << uint32(16)).view(float32)


def to_bfloat16(x: Any) -> Any:
    bits = float32(x).view(uint32)
    nearest = uint32(bits + uint32(0x7FFF) + (bits >> uint32(16) & uint32(1)))
    return uint16(0x7FC0) if x != x else uint16(nearest >> uint32(16))


def _float8_conversions(dtype: str) -> dict[str, Callable[[Any], Any]]:
    """From its bits to float32, and back with saturation."""
    info = finfo(dtype)
    greatest, least_normal, step = map(float32, (info.max, info.tiny, info.smallest_subnormal))
    top, nan, minus_zero = np.array([greatest, math.nan, -0.0], dtype).view(uint8).tolist()
    past_top = float32(np.array(top + 1, uint8).view(dtype))  # an infinity, in the one format that has one
    subnormals, dropped = 1 << info.nmant, 23 - info.nmant
    rebias = int(float32(least_normal).view(uint32)) - (1 << 23)
    shifter = step * float32(2**23)  # a sum with this rounds to a whole number of steps

    def from_bits(bits: Any) -> Any:
        code = int64(bits) & 0x7F
        size = float32(code) * step if code < subnormals else uint32((code << dropped) + rebias).view(float32)
        if code > top or bits == nan:
            size = past_top if code == top + 1 else float32(math.nan)
        return -size if bits & 0x80 else size

    def to_bits(x: Any) -> Any:
        size = float32(min(abs(x), greatest))
        if size < least_normal:
            code = int64(float32(size + shifter).view(uint32)) & 0xFF
        else:
            bits = int64(size.view(uint32)) - rebias
            code = (bits + (1 << dropped - 1) - 1 + (bits >> dropped & 1)) >> dropped
        sign = int64(float32(x).view(uint32)) >> 24 & (0x80 if code else minus_zero)
        return uint8(nan if x != x else sign | code)

    return {f"from_{dtype}": from_bits, f"to_{dtype}": to_bits}


def odd_single(x: Any) -> Any:
    """In float32, from which rounding again is as good as rounding once."""
    near = float32(x)
    if float64(near) == x or x != x:
        return near
    return uint32(int64(near.view(uint32)) - int64(abs(float64(near)) > abs(x)) | 1).view(float32)


def scope(inlined: Callable[[Any], Any]) -> dict[str, Any]:
    """The names that the expressions use on every target. `inlined` makes a function one that kernels can call."""
    integers = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    return {
        **{each.__name__: inlined(each) for each in (from_bfloat16, to_bfloat16, odd_single)},
        **{name: inlined(each) for dtype in FLOAT8_DTYPES for name, each in _float8_conversions(dtype).items()},
        **{name: getattr(np, name) for name in (*integers, "float32", "float64")},
        **{"U": np.uint64, "inf": math.inf, "LEAST": int64(-(2**63))},
    }


def stored_as(dtype: str) -> str:
    """The type of the array through which a kernel sees a dtype."""
    return "uint8" if dtype == "bool" else _AS_BITS.get(dtype, dtype)


def widened(stored: str, dtype: str, kind: str) -> str:
    """An element of an array as a value of the type `kind`."""
    if dtype == "bool":
        return f"({stored} != 0)"
    return f"{kind}(from_{dtype}({stored}))" if dtype in _AS_BITS else f"{kind}({stored})"


def narrowed(value: str, kind: str, dtype: str) -> str:
    """Floats round once, and integers wrap."""
    if dtype in _AS_BITS:
        return f"to_{dtype}({value if kind == 'float32' else f'odd_single(float64({value}))'})"
    return f"{stored_as(dtype)}({value})"


def computed(name: str, kind: str, a: str, b: str = "", c: str = "") -> str:
    return (_FLOATS if "float" in kind else _INTEGERS)[name].format(T=kind, a=a, b=b, c=c)


def combined(combine: str, kind: str, total: str, term: str) -> str:
    """Only here may floats be taken in another order."""
    if "float" in kind:
        return f"reordered_{combine}({total}, {term})"
    return computed(_COMBINED[combine], kind, total, term)


def neutral(combine: str, kind: str) -> str:
    if kind == "bool":
        return "True"
    if combine != "MAX":
        return f"{kind}({int(combine == 'PRODUCT')})"
    return f"{kind}(-inf)" if "float" in kind else "LEAST" if kind == "int64" else f"{kind}({np.iinfo(kind).min})"
