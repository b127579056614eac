"""A body's instructions as lines of Python, which mean the same to Numba and, on NumPy's scalars, to its simulator.

Numba widens small integers and takes signed overflow to be impossible, so each result is cast to its type, and integers
are added and multiplied as uint64.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy import float32, float64, int64, uint16, uint32

from opsem.kernels.compiler.bodies import BITS, INDEX, NUMBER, TRUTH, Body, Instruction
from opsem.kernels.compiler.steps import NotCompiled
from opsem.kernels.cuda.device import LIBRARY, function

_HALVES = ("float16", "bfloat16")


@function
def from_bfloat16(bits: Any) -> Any:
    return uint32(uint32(bits) << uint32(16)).view(float32)


@function
def to_bfloat16(x: Any) -> Any:
    bits = int64(float32(x).view(uint32))
    return uint16(0x7FC0) if x != x else uint16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


@function
def from_float16(bits: Any) -> Any:
    sign, rest = (int64(bits) & 0x8000) << 16, (int64(bits) & 0x7FFF) << 13
    if rest >= 0x7C00 << 13:
        return uint32(sign | rest | 0x7F800000).view(float32)
    return uint32(sign | rest).view(float32) * float32(2.0**112)


@function
def to_float16(x: Any) -> Any:
    bits = int64(float32(x).view(uint32))
    sign, rest = bits >> 16 & 0x8000, bits & 0x7FFFFFFF
    if rest >= 0x47800000:
        return uint16(sign | (0x7E00 if x != x else 0x7C00))
    if rest < 0x38800000:  # next to 0.5, float32 has the spacing of float16's subnormal numbers
        return uint16(sign | int64(float32(abs(x) + float32(0.5)).view(uint32)) - 0x3F000000)
    return uint16(sign | (rest - (112 << 23) + 0xFFF + (rest >> 13 & 1)) >> 13)


@function
def odd_single(x: Any) -> Any:
    """In float32, from which rounding again is as good as rounding once."""
    near = float32(x)
    if float64(near) == x or x != x:
        return near
    return uint32(int64(near.view(uint32)) - int64(abs(float64(near)) > abs(x)) | 1).view(float32)


SCOPE = {
    **LIBRARY,
    **{each.__name__: each for each in (from_bfloat16, to_bfloat16, from_float16, to_float16, odd_single)},
    **{f"{kind}{bits}": getattr(np, f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{"float32": float32, "float64": float64, "U": np.uint64, "inf": math.inf, "LEAST": int64(-(2**63))},
}

_EITHER = {
    "EQ": "{a} == {b}",
    "LT": "{a} < {b}",
    "LE": "{a} <= {b}",
    "NOT": "not {a}",
    "AND": "{a} and {b}",
    "OR": "{a} or {b}",
    "WHERE": "{b} if {a} else {c}",
    "maximum": "{a} if {a} > {b} or {a} != {a} else {b}",
    "minimum": "{a} if {a} < {b} or {a} != {a} else {b}",
}
_FLOATS = {
    **_EITHER,
    **{name: f"{{T}}({name}({{a}}))" for name in LIBRARY},
    "ADD": "{a} + {b}",
    "MUL": "times_{T}({a}, {b})",
    "DIV": "{a} / {b}",
    "NEG": "-{a}",
    "abs": "abs({a})",
    "finite_or_zero": "{a} if abs({a}) < {T}(inf) else {T}(0)",
}
_INTEGERS = {
    **_EITHER,
    "ADD": "{T}(U({a}) + U({b}))",
    "MUL": "{T}(U({a}) * U({b}))",
    "NEG": "{T}(U(0) - U({a}))",
    "FLOORDIV": "{a} // {b} if {b} != 0 and {a} != LEAST else {T}(0)",
    "MOD": "{a} if {b} == 0 else {T}(0) if {b} == -1 else {a} % {b}",
    "abs": "{T}(U(0) - U({a})) if {a} < {T}(0) else {a}",
    "finite_or_zero": "{a}",
    "rounded": "{a}",
}
_LEAVES_INT64 = {
    "ADD": "({r} ^ {a}) & ({r} ^ {b}) < 0",
    "MUL": "abs(float64({a}) * float64({b})) > 2.0**62",
    **dict.fromkeys(("FLOORDIV", "NEG", "abs"), "{a} == LEAST"),
}
_COMBINED = {"SUM": "ADD", "PRODUCT": "MUL", "MAX": "maximum", "ALL": "AND"}


def stored_as(dtype: str) -> str:
    """The type of the array through which a kernel sees a dtype."""
    return "uint16" if dtype in _HALVES else "uint8" if dtype == "bool" else dtype


def widened(stored: str, dtype: str, kind: str) -> str:
    return f"{stored} != 0" if dtype == "bool" else f"{kind}({f'from_{dtype}' * (dtype in _HALVES)}({stored}))"


def narrowed(value: str, kind: str, dtype: str) -> str:
    """Floats round once, and integers wrap."""
    if dtype in _HALVES:
        return f"to_{dtype}({value if kind == 'float32' else f'odd_single(float64({value}))'})"
    return f"{stored_as(dtype)}({value})"


def computed(name: str, kind: str, a: str, b: str = "", c: str = "") -> str:
    if (template := (_FLOATS if "float" in kind else _INTEGERS).get(name)) is None:
        raise NotCompiled(f"there is no rule for {name} on a GPU")
    return template.format(T=kind, a=a, b=b, c=c)


def combined(combine: str, kind: str, total: str, term: str) -> str:
    return computed(_COMBINED[combine], kind, total, term)


def neutral(combine: str, kind: str) -> str:
    if kind == "bool":
        return "True"
    if combine != "MAX":
        return f"{kind}({int(combine == 'PRODUCT')})"
    return f"{kind}(-inf)" if "float" in kind else "LEAST" if kind == "int64" else f"{kind}({np.iinfo(kind).min})"


class Scalars:
    """Instruction k is the variable vk. Form k is at offset pk of the array ak, which has nk entries."""

    def __init__(self, body: Body) -> None:
        self.body = body
        self.kinds = {TRUTH: "bool", INDEX: "int64", NUMBER: body.work, BITS: f"uint{8 * body.sizes[0]}"}
        self.arrays: dict[int, str] = {}
        """The type of each form that has an array."""

    def kind(self, which: int) -> str:
        return self.kinds[self.body.instructions[which].sort]

    def lines(self, *wanted: int | None) -> list[str]:
        needed = {which for which in wanted if which is not None}
        for which in reversed(range(len(self.body.instructions))):
            needed.update(self.body.instructions[which].operands if which in needed else ())
        return [line for k in sorted(needed) for line in self._lines(f"v{k}", self.body.instructions[k])]

    def _lines(self, own: str, instruction: Instruction) -> Iterator[str]:
        name, sort, numbers, detail = instruction
        kind, operands = self.kinds[sort], [f"v{k}" for k in numbers]
        if name == "parameter":
            word, bits = f"w[{detail}]", {"float32": "uint32", "float64": "U"}.get(kind)
            yield f"{own} = " + (f"{bits}({word}).view({kind})" if bits else widened(word, kind, kind))
        elif name in ("state", "counter"):
            yield f"{own} = " + ("total" if name == "state" else f"int64(p{detail})")
        elif name == "load":
            form, dtype = detail[0], kind if sort == BITS else detail[1]
            self.arrays[form] = stored_as(dtype)
            yield f"place = p{form}" + "".join(f" + U({shift})" for shift in operands)
            yield f"{own} = " + widened(f"(a{form}[place] if place < n{form} else {stored_as(dtype)}(0))", dtype, kind)
            yield from [f"if {own} < 0: failed[0] = 1"] * (sort == INDEX and dtype == "uint64")
        elif name == "CAST":
            yield from self._cast(own, kind, detail, operands[0], self.kind(numbers[0]))
        elif name == "rounded" and "float" in kind:
            yield f"{own} = " + widened(narrowed(operands[0], kind, self.body.dtype), self.body.dtype, kind)
        else:
            yield f"{own} = " + computed(name.removeprefix("wrapping "), kind, *operands)
            if sort == INDEX and name in _LEAVES_INT64:
                yield f"if {_LEAVES_INT64[name].format(r=own, a=operands[0], b=operands[-1])}: failed[0] = 1"

    def _cast(self, own: str, kind: str, dtype: str | None, value: str, given: str) -> Iterator[str]:
        if "float" in given and "float" not in kind:
            yield f"if 2.0**63 <= abs({value}) < inf: failed[0] = 1"
            value, given = f"(int64({value}) if abs({value}) < 2.0**63 else int64(0))", "int64"
        yield f"{own} = " + (widened(narrowed(value, given, dtype), dtype, kind) if dtype else f"{kind}({value})")
        yield from [f"if {own} < 0: failed[0] = 1"] * (dtype == "uint64" and kind == "int64")
