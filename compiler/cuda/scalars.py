"""A body's instructions as lines of Python, which mean the same to Numba and, on NumPy's scalars, to its simulator.

Numba widens small integers and takes signed overflow to be impossible, so each result is cast to its type, and integers
are added and multiplied as uint64, whose name here is U. A `$` marks a name that is an argument of the kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
from numpy import float32, float64, int64, uint16, uint32

from opsem.compiler.bodies import BITS, INDEX, NUMBER, TRUTH, Body, Instruction
from opsem.compiler.cuda.jit import LIBRARY, REAL_FUNCTIONS, cuda, function
from opsem.compiler.steps import NotCompiled

_HALVES = ("float16", "bfloat16")


@function
def from_bfloat16(bits: Any) -> Any:
    return uint32(uint32(bits) << uint32(16)).view(float32)


@function
def to_bfloat16(x: Any) -> Any:
    bits = int64(float32(x).view(uint32))
    return uint16(0x7FC0) if x != x else uint16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


@function
def odd_single(x: Any) -> Any:
    """In float32, from which rounding again is as good as rounding once."""
    near = float32(x)
    if float64(near) == x or x != x:
        return near
    return uint32(int64(near.view(uint32)) - int64(abs(float64(near)) > abs(x)) | 1).view(float32)


_SCOPE = {
    **LIBRARY,
    **{each.__name__: each for each in (from_bfloat16, to_bfloat16, odd_single)},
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
    **{name: f"{{T}}({name}({{a}}))" for name in REAL_FUNCTIONS},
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


def defined(name: str, source: str, **more: Any) -> Callable[..., Any]:
    """The function of this name in some source, which may use what the lines of this module do, and `more`."""
    scope = {**_SCOPE, **more, "cuda": cuda, "__name__": __name__}
    exec(compile(source, f"<opsem {name}>", "exec"), scope)
    found: Callable[..., Any] = scope[name]
    return found


def stored_as(dtype: str) -> str:
    """The type of the array through which a kernel sees a dtype."""
    return "uint16" if dtype in _HALVES else "uint8" if dtype == "bool" else dtype


def widened(stored: str, dtype: str, kind: str) -> str:
    """An entry of an array as a value of the type `kind`."""
    if dtype == "bool":
        return f"({stored} != 0)"
    return f"{kind}(from_{dtype}({stored}))" if dtype in _HALVES else f"{kind}({stored})"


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
    """A total has the type of an array's entries, so a truth is a uint8."""
    return f"{stored_as(kind)}({computed(_COMBINED[combine], kind, total, term)})"


def neutral(combine: str, kind: str) -> str:
    if kind == "bool":
        return "uint8(1)"
    if combine != "MAX":
        return f"{kind}({int(combine == 'PRODUCT')})"
    return f"{kind}(-inf)" if "float" in kind else "LEAST" if kind == "int64" else f"{kind}({np.iinfo(kind).min})"


def fails_if(truth: str) -> str:
    return f"if {truth}: $failed[0] = 1"


class Scalars:
    """Instruction k is the variable `value{k}`, and form k is at the offset `at{k}` in the array `array{k}`."""

    def __init__(self, body: Body) -> None:
        self.body = body
        self.kinds = {TRUTH: "bool", INDEX: "int64", NUMBER: body.work, BITS: f"uint{8 * body.sizes[0]}"}

    def kind(self, which: int) -> str:
        return self.kinds[self.body.instructions[which].sort]

    def loaded(self, load: int) -> tuple[int, str]:
        """The form that an instruction loads from, and its dtype."""
        form, dtype = self.body.instructions[load].detail
        return form, self.kind(load) if dtype == BITS else dtype

    def needed(self, wanted: Collection[int | None], known: Collection[int] = ()) -> list[int]:
        """Some instructions and all that they need, in order. Those that are `known` need nothing."""
        found = {which for which in wanted if which is not None}
        for which in reversed(range(len(self.body.instructions))):
            if which in found and which not in known:
                found.update(self.body.instructions[which].operands)
        return sorted(found)

    def lines(self, wanted: Collection[int | None], fetched: Mapping[int, str]) -> Iterator[str]:
        """`fetched` says where the entries of some loads are already."""
        for which in self.needed(wanted, fetched):
            instruction, own = self.body.instructions[which], f"value{which}"
            if instruction.name != "load":
                yield from self._lines(own, instruction)
                continue
            if which not in fetched:
                yield from self.fetch(which, f"entry{which}")
            entry, dtype = fetched.get(which, f"entry{which}"), self.loaded(which)[1]
            yield f"{own} = {widened(entry, dtype, self.kind(which))}"
            if instruction.sort == INDEX and dtype == "uint64":
                yield fails_if(f"{own} < 0")

    def fetch(self, load: int, variable: str) -> Iterator[str]:
        """A read is total: outside its array it gives 0."""
        form, dtype = self.loaded(load)
        shifts = "".join(f" + U(value{shift})" for shift in self.body.instructions[load].operands)
        yield f"place = Offset(at{form}{shifts})"
        yield f"{variable} = $array{form}[place] if place < Offset($length{form}) else {stored_as(dtype)}(0)"

    def _lines(self, own: str, instruction: Instruction) -> Iterator[str]:
        name, sort, numbers, detail = instruction
        kind, operands = self.kinds[sort], [f"value{k}" for k in numbers]
        if name == "parameter":
            word, bits = f"$parameter{detail}", {"float32": "uint32", "float64": "U"}.get(kind)
            yield f"{own} = " + (f"{bits}({word}).view({kind})" if bits else widened(word, kind, kind))
        elif name == "state":
            yield f"{own} = {widened('total', kind, kind)}"
        elif name == "counter":
            yield f"{own} = int64(at{detail})"
        elif name == "CAST":
            yield from self._cast(own, kind, detail, operands[0], self.kind(numbers[0]))
        elif name == "rounded" and "float" in kind:
            yield f"{own} = " + widened(narrowed(operands[0], kind, self.body.dtype), self.body.dtype, kind)
        else:
            yield f"{own} = " + computed(name.removeprefix("wrapping "), kind, *operands)
            if sort == INDEX and name in _LEAVES_INT64:
                yield fails_if(_LEAVES_INT64[name].format(r=own, a=operands[0], b=operands[-1]))

    def _cast(self, own: str, kind: str, dtype: str | None, value: str, given: str) -> Iterator[str]:
        if "float" in given and "float" not in kind:
            yield fails_if(f"2.0**63 <= abs({value}) < inf")
            value, given = f"(int64({value}) if abs({value}) < 2.0**63 else int64(0))", "int64"
        yield f"{own} = " + (widened(narrowed(value, given, dtype), dtype, kind) if dtype else f"{kind}({value})")
        if dtype == "uint64" and kind == "int64":
            yield fails_if(f"{own} < 0")
