"""Writing LLVM IR with Python's operators. A value is a scalar or a vector, and scalars spread where they meet one."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np

I1, I8, I32, I64, F32, F64, PTR = "i1", "i8", "i32", "i64", "float", "double", "ptr"
_MANGLED = {"half": "f16", F32: "f32", F64: "f64", PTR: "p0"}


def bits_of(kind: str) -> int:
    return 64 if kind == PTR else int(_MANGLED.get(kind, kind)[1:])


def _operator(on_integers: str, on_floats: str = "", swapped: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        name = on_floats if self.is_float else on_integers
        return self.code.binary(name, *((other, self) if swapped else (self, other)))

    return apply


class Value:
    def __init__(self, code: Code, kind: str, lanes: int, name: str) -> None:
        self.code, self.kind, self.lanes, self.name = code, kind, lanes, name
        self.is_float = kind in ("half", F32, F64)
        self.type = f"<{lanes} x {kind}>" if lanes else kind
        self.mangled = (f"v{lanes}" if lanes else "") + _MANGLED.get(kind, kind)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__, __radd__ = _operator("add", "fadd"), _operator("add", "fadd", True)
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", True)
    __mul__, __rmul__ = _operator("mul", "fmul"), _operator("mul", "fmul", True)
    __truediv__, __rtruediv__ = _operator("sdiv", "fdiv"), _operator("sdiv", "fdiv", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __lt__, __le__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt"), _operator("icmp sge", "fcmp oge")
    equals, differs = _operator("icmp eq", "fcmp oeq"), _operator("icmp ne", "fcmp une")
    below, shifted_down = _operator("icmp ult"), _operator("lshr")

    def __neg__(self) -> Value:
        return self.code.let(self.kind, self.lanes, f"fneg {self}") if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.code.function("fabs", self) if self.is_float else self.code.select(self < 0, -self, self)

    def cast(self, how: str, kind: str, lanes: int | None = None) -> Value:
        made = Value(self.code, kind, self.lanes if lanes is None else lanes, "")
        return self if made.type == self.type else self.code.let(kind, made.lanes, f"{how} {self} to {made.type}")

    def resized(self, kind: str, is_signed: bool = True) -> Value:
        widen, narrow = ("fpext", "fptrunc") if self.is_float else ("sext" if is_signed else "zext", "trunc")
        return self.cast(widen if bits_of(kind) > bits_of(self.kind) else narrow, kind)

    @property
    def bits(self) -> Value:
        return self.cast("ptrtoint" if self.kind == PTR else "bitcast", f"i{bits_of(self.kind)}")

    def spread(self, lanes: int) -> Value:
        if self.lanes or not lanes:
            return self
        single = self.code.let(self.kind, 1, f"insertelement <1 x {self.kind}> poison, {self}, i32 0")
        return single.shuffled([0] * lanes)

    def shuffled(self, picks: Sequence[int], other: Value | None = None) -> Value:
        order = self.code.vector(I32, picks)
        return self.code.let(self.kind, len(picks), f"shufflevector {self}, {other or self}, {order}")

    def lane(self, which: Value | int) -> Value:
        return self.code.let(self.kind, 0, f"extractelement {self}, {self.code.number(which)}") if self.lanes else self

    def any(self) -> Value:
        return self.cast("bitcast", f"i{self.lanes}", 0).differs(0) if self.lanes else self

    def at(self, offset: Value | int) -> Value:
        """A pointer moved by some bytes."""
        offset = self.code.number(offset)
        return self.code.let(PTR, offset.lanes, f"getelementptr i8, {self}, {offset}")

    def load(self, kind: str = I64, lanes: int = 0) -> Value:
        return self.code.let(kind, lanes, f"load {Value(self.code, kind, lanes, '').type}, {self}, align 1")

    def store(self, value: Value | int, how: str = "align 1") -> None:
        self.code.write(f"store {self.code.number(value)}, {self}, {how}")

    def shared(self) -> Value:
        """The word here, which other threads write."""
        return self.code.let(I64, 0, f"load atomic i64, {self} seq_cst, align 8")

    def exchange(self, value: Value | int, how: str = "xchg") -> Value:
        """What the word here was before one atomic change."""
        return self.code.let(I64, 0, f"atomicrmw {how} {self}, {self.code.number(value)} seq_cst")

    def word(self, index: Value | int, kind: str = I64) -> Value:
        return self.at(index * 8).load(kind)

    def set_word(self, index: Value | int, value: Value | int) -> None:
        self.at(index * 8).store(value)


class Variable:
    def __init__(self, first: Value) -> None:
        self.kind, self.lanes, self.place = first.kind, first.lanes, first.code.slot(first.type)
        self.set(first)

    def get(self) -> Value:
        return self.place.load(self.kind, self.lanes)

    def set(self, value: Any) -> None:
        self.place.store(self.place.code.number(value, self.kind).spread(self.lanes))


class Code:
    """One module, for a processor with some features."""

    def __init__(self, features: str = "") -> None:
        self._features = features.split(",")
        self._text: list[str] = []
        self._declared: dict[str, str] = {}
        self._defined: set[str] = set()
        self._lines: list[str] = []
        self._slots: list[str] = []
        self._numbers = count()

    def __str__(self) -> str:
        declared = [line for name, line in self._declared.items() if name not in self._defined]
        weights = '!1 = !{!"branch_weights", i32 64, i32 1}', '!2 = !{!"branch_weights", i32 1, i32 2000}'
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" }'
        return "\n".join([*self._text, *declared, attributes, "!0 = !{i32 1}", *weights])

    @contextmanager
    def define(self, name: str, gives: str, *takes: str) -> Iterator[list[Value]]:
        arguments = [Value(self, kind, 0, f"%a{k}") for k, kind in enumerate(takes)]
        self._lines, self._slots = [], []
        self._defined.add(name)
        yield arguments
        head = f"define {gives} @{name}({', '.join(map(str, arguments))}) #0 {{"
        self._text += [head, *self._slots, *self._lines, "unreachable", "}"]

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self._features

    def write(self, line: str) -> None:
        self._lines.append(line)

    def let(self, kind: str, lanes: int, instruction: str) -> Value:
        value = Value(self, kind, lanes, f"%v{next(self._numbers)}")
        self._lines.append(f"{value.name} = {instruction}")
        return value

    def slot(self, kind: str) -> Value:
        place = Value(self, PTR, 0, f"%v{next(self._numbers)}")
        self._slots.append(f"{place.name} = alloca {kind}, align 64")
        return place

    def words(self, count: Value) -> Value:
        """Room on the stack until the function returns."""
        return self.let(PTR, 0, f"alloca i64, {count}")

    def variable(self, first: Value | int) -> Variable:
        return Variable(self.number(first))

    def number(self, number: Any, kind: str = I64, lanes: int = 0) -> Value:
        if isinstance(number, Value):
            return number.spread(lanes)
        if kind in (F32, F64):
            text = "0x" + struct.pack(">d", np.float32(number) if kind == F32 else number).hex()
        else:
            half = 1 << bits_of(kind) - 1
            text = "null" if kind == PTR else str((int(number) + half) % (2 * half) - half)
        return Value(self, kind, lanes, f"splat ({kind} {text})" if lanes else text)

    def vector(self, kind: str, numbers: Sequence[int]) -> Value:
        return Value(self, kind, len(numbers), f"<{', '.join(f'{kind} {number}' for number in numbers)}>")

    def alike(self, *operands: Any) -> list[Value]:
        values = [operand for operand in operands if isinstance(operand, Value)]
        kind, lanes = values[0].kind if values else I64, max([value.lanes for value in values], default=0)
        return [self.number(operand, kind, lanes) for operand in operands]

    def binary(self, name: str, a: Any, b: Any) -> Value:
        a, b = self.alike(a, b)
        return self.let(I1 if "cmp" in name else a.kind, a.lanes, f"{name} {a}, {b.name}")

    def select(self, truth: Value, then: Any, otherwise: Any) -> Value:
        a, b = (value.spread(truth.lanes) for value in self.alike(then, otherwise))
        return self.let(a.kind, a.lanes, f"select {truth}, {a}, {b}")

    def call(self, name: str | Value, kind: str, *arguments: Any, lanes: int = 0) -> Value:
        values, result = [self.number(argument) for argument in arguments], Value(self, kind, lanes, "")
        if isinstance(name, str):
            self._declared[name] = f"declare {result.type} @{name}({', '.join(value.type for value in values)})"
        line = f"call {result.type} {f'@{name}' if isinstance(name, str) else name.name}({', '.join(map(str, values))})"
        if kind == "void":
            self.write(line)
        return result if kind == "void" else self.let(kind, lanes, line)

    def function(self, name: str, *operands: Any) -> Value:
        """An intrinsic whose operands and result have one type."""
        first, *rest = self.alike(*operands)
        return self.call(f"llvm.{name}.{first.mangled}", first.kind, first, *rest, lanes=first.lanes)

    def prefetch(self, place: Value) -> None:
        """Into the second level of cache. The address may be any at all."""
        self.call("llvm.prefetch.p0", "void", place, *[self.number(k, I32) for k in (0, 2, 1)])

    def symbol(self, name: str) -> Value:
        """The address of a function of this module, or of something outside it."""
        self._declared.setdefault(name, f"@{name} = external global i8")
        return Value(self, PTR, 0, f"@{name}")

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def jump(self, to: str, then_begin: str | None = None) -> None:
        self._lines += [f"br label %{to}", f"{then_begin or self.label()}:"]

    def give(self, value: Value | int | None = None) -> None:
        self._lines += ["ret void" if value is None else f"ret {self.number(value)}", f"{self.label()}:"]

    @contextmanager
    def when(self, truth: Value, then_to: str | None = None, likely: bool | None = None) -> Iterator[None]:
        """`then_to` is where the block goes on, in place of the lines after it."""
        inside, after = self.label(), self.label()
        weights = {None: "", True: ", !prof !1", False: ", !prof !2"}[likely]
        self._lines += [f"br {truth}, label %{inside}, label %{after}{weights}", f"{inside}:"]
        yield
        self.jump(then_to or after, after)

    @contextmanager
    def cases(self) -> Iterator[str]:
        """Gives the label of its end, for each `when` that excludes those after it."""
        end = self.label()
        yield end
        self.jump(end, end)

    @contextmanager
    def forever(self) -> Iterator[Callable[[Value], None]]:
        """Gives a function that leaves the loop if its argument is true."""
        head, end = self.label(), self.label()

        def leave_if(truth: Value) -> None:
            with self.when(truth, end):
                pass

        self.jump(head, head)
        yield leave_if
        self.jump(head, end)

    @contextmanager
    def count(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        counter = self.variable(start)
        with self.forever() as leave_if:
            leave_if((now := counter.get()) >= stop)
            yield now
            counter.set(now + step)
