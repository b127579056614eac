"""A body's instructions, at one point or at a vector of points."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from opsem.compiler.bodies import BITS, INDEX, NUMBER, TRUTH, Body, Instruction
from opsem.compiler.cpu import arithmetic
from opsem.compiler.cpu.arithmetic import extreme, narrowed, widened
from opsem.compiler.cpu.ir import F32, F64, I1, I8, I32, I64, Code, Value


def kind_of(body: Body, sort: str) -> str:
    if sort != NUMBER:
        return {TRUTH: I1, INDEX: I64, BITS: f"i{8 * body.sizes[0]}"}[sort]
    return {"float32": F32, "float64": F64}.get(body.work) or f"i{8 * np.dtype(body.work).itemsize}"


def is_signed(body: Body, sort: str) -> bool:
    return sort == INDEX or (sort == NUMBER and not body.work.startswith("uint"))


class Scalars:
    """`leaf` gives what comes from outside: a parameter, a counter, the state, or the bits of a load."""

    def __init__(
        self, code: Code, body: Body, leaf: Callable[[Instruction], Value], fail_where: Callable[[Value], None]
    ) -> None:
        self.code, self.body, self.leaf, self.fail_where = code, body, leaf, fail_where
        self._known: dict[int, Value] = {}

    def get(self, which: int) -> Value:
        """What a load needs is left to `leaf`."""
        needed = {which}
        for k in range(which, -1, -1):
            if k in needed and k not in self._known and self.body.instructions[k].name != "load":
                needed.update(self.body.instructions[k].operands)
        for k in sorted(needed):
            if k not in self._known:
                self._known[k] = self._get(k)
        return self._known[which]

    def _get(self, which: int) -> Value:
        name, sort, operands, detail = instruction = self.body.instructions[which]
        if name in ("parameter", "counter", "state") or (name == "load" and sort == BITS):
            return self.leaf(instruction)
        if name != "load":
            return self._computed(instruction, *map(self._known.__getitem__, operands))
        bits = self.leaf(instruction)
        if detail[1] == "uint64" and sort == INDEX:
            self.fail_where(bits < 0)
        return widened(bits, detail[1], kind_of(self.body, sort))

    def _computed(self, instruction: Instruction, a: Value, *rest: Value) -> Value:
        code, body, (name, sort, operands, detail) = self.code, self.body, instruction
        b, has_sign = rest[0] if rest else a, is_signed(body, body.instructions[operands[0]].sort)
        if name == "ADD" and sort == INDEX:
            self.fail_where((a + b ^ a) & (a + b ^ b) < 0)
        elif name == "MUL" and sort == INDEX:
            self.fail_where(abs(a.cast("sitofp", F64) * b.cast("sitofp", F64)) > 2.0**62)
        elif name == "FLOORDIV":
            self.fail_where(a.equals(-(2**63)))
        elif name == "CAST":
            return self._cast(a, sort, detail, has_sign)
        elif name in ("rounded", "finite_or_zero") and not a.is_float:
            return a
        elif name == "rounded":
            return widened(narrowed(a, body.dtype), body.dtype, a.kind)
        elif name in ("maximum", "minimum"):
            return extreme(a, b, name == "maximum", has_sign)
        elif not (has_sign or a.is_float) and name in _UNSIGNED:
            return _UNSIGNED[name](a, b)
        elif name == "WHERE":
            return code.select(a, *rest)
        return arithmetic.FUNCTIONS[name](a) if name in arithmetic.FUNCTIONS else _PLAIN[name.split()[-1]](a, b)

    def _cast(self, a: Value, sort: str, dtype: str | None, has_sign: bool) -> Value:
        code, kind = self.code, kind_of(self.body, sort)
        if a.kind == I1:
            a = a.resized(I8, False).resized(I32)
        if kind in (F32, F64):
            real = (
                a if a.is_float else a.cast("sitofp", F64 if dtype and dtype != "float32" else F32 if dtype else kind)
            )
            return widened(narrowed(real, dtype), dtype, kind) if dtype else real
        if a.is_float:
            a = code.select(abs(a) < math.inf, a, 0)
            self.fail_where(is_huge := abs(a) >= 2.0**63)
            a = code.select(is_huge, 0, a).cast("fptosi", I64)
        whole = a.resized(I64, has_sign)
        if dtype == "uint64":
            self.fail_where(whole < 0)
        return widened(narrowed(whole, dtype), dtype, kind) if dtype else whole.resized(kind)


_PLAIN: dict[str, Callable[[Value, Value], Value]] = {
    "ADD": lambda a, b: a + b,
    "MUL": lambda a, b: a * b,
    "DIV": lambda a, b: a / b,
    "NEG": lambda a, _: -a,
    "FLOORDIV": lambda a, b: arithmetic.divided(a, b)[0],
    "MOD": lambda a, b: arithmetic.divided(a, b)[1],
    "EQ": lambda a, b: a.equals(b),
    "LT": lambda a, b: a < b,
    "LE": lambda a, b: a <= b,
    "NOT": lambda a, _: ~a,
    "AND": lambda a, b: a & b,
    "OR": lambda a, b: a | b,
    "abs": lambda a, _: abs(a),
    "finite_or_zero": lambda a, _: a.code.select(abs(a) < math.inf, a, 0),
}
_UNSIGNED: dict[str, Callable[[Value, Value], Value]] = {
    "LT": lambda a, b: a.below(b),
    "LE": lambda a, b: ~b.below(a),
    "abs": lambda a, _: a,
}
