"""The machine code of a body: three levels of loops round vector instructions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

from opsem.kernels.compiler.cpu import arithmetic
from opsem.kernels.compiler.cpu.arithmetic import extreme, narrowed, widened
from opsem.kernels.compiler.cpu.bodies import BITS, INDEX, NUMBER, TRUTH, Body, Instruction
from opsem.kernels.compiler.cpu.ir import F32, F64, I1, I8, I32, I64, PTR, Code, Value, bits_of
from opsem.kernels.compiler.cpu.memory import Memory, each_lane, first_lanes
from opsem.kernels.compiler.cpu.records import COLUMNS, DEPTH, ROWS, TARGET, TERMS, Form, Launch, Pattern

SIGNATURE = (I1, PTR, PTR, PTR, PTR)
"""Whether it failed, given its launch, the extents of its levels, and each form's base and start."""


def source(name: str, body: Body) -> str:
    code = Code()
    with code.define(name, *SIGNATURE) as arguments:
        kernel = _Kernel(code, body, *arguments)
        getattr(kernel, body.mode.lower())()
        code.give(kernel.failed.get().any())
    return str(code)


class _Kernel:
    def __init__(self, code: Code, body: Body, launch: Value, extents: Value, bases: Value, starts: Value) -> None:
        self.code, self.body, self.launch, self.lanes = code, body, launch, body.lanes
        forms, first = range(len(body.sizes)), Launch.WORDS + body.parameters
        words = [launch.at(8 * (first + k * Form.WORDS)) for k in forms]
        self.memories = [
            Memory(bases.word(k, PTR), words[k].word(Form.SPAN), words[k].word(Form.PATTERN, PTR), size, self.lanes)
            for k, size in enumerate(body.sizes)
        ]
        levels = first + len(forms) * Form.WORDS
        self.steps = [[launch.word(levels + level * (len(forms) + 1) + 1 + k) for k in forms] for level in range(3)]
        self.starts = [starts.word(k) for k in forms]
        self.extents = [extents.word(level) for level in range(3)]
        self.step, self.packed, self.block = (launch.word(k) for k in (Launch.STEP, Launch.PACKED, Launch.BLOCK))
        work = {"float32": F32, "float64": F64, "": ""}.get(body.work) or f"i{8 * np.dtype(body.work or 'i8').itemsize}"
        self.kinds = {TRUTH: I1, INDEX: I64, NUMBER: work, BITS: f"i{8 * body.sizes[TARGET]}"}
        self.sort = body.instructions[body.value].sort
        self.kind = self.kinds[self.sort]
        self.is_signed = {INDEX: True, NUMBER: not body.work.startswith("uint")}
        self.parameters = {
            each.detail: self._parameter(launch.word(Launch.WORDS + each.detail), each.sort)
            for each in body.instructions
            if each.name == "parameter"
        }
        self.failed = code.variable(code.number(0, I1, self.lanes))
        self.forms_under = cache(self._forms_under)

    def _parameter(self, word: Value, sort: str) -> Value:
        kind = self.kinds[sort]
        return word.resized(f"i{bits_of(kind)}").cast("bitcast", kind)

    def _forms_under(self, which: int) -> frozenset[int]:
        name, _, operands, detail = self.body.instructions[which]
        own = {"counter": lambda: [detail], "load": lambda: [detail[0]], "state": lambda: [-1]}.get(name, list)()
        return frozenset(own).union(*map(self.forms_under, operands))

    def is_uniform(self, which: int) -> Value:
        """Whether an instruction gives the same in every lane."""
        truth = self.code.number(-1 not in self.forms_under(which), I1)
        for form in sorted(self.forms_under(which) - {-1}):
            truth &= self.memories[form].is_same
        return truth

    def _flag(self, word: Launch) -> Value:
        return self.launch.word(word).differs(0)

    def _moved(self, offsets: list[Value], level: int, count: Value) -> list[Value]:
        return [offset + count * step for offset, step in zip(offsets, self.steps[level], strict=True)]

    @contextmanager
    def _vectors(
        self, offsets: list[Value], start: Value | int, stop: Value, first: Value | None = None
    ) -> Iterator[tuple[list[Value], Value]]:
        """Along the columns: each vector's offsets, and how many of its lanes are in use."""
        code = self.code
        column, most = code.variable(start), code.variable(first or self.step)
        with code.forever() as leave_if:
            leave_if((now := column.get()) >= stop)
            taken = code.function("smin", most.get(), stop - now)
            yield self._moved(offsets, COLUMNS, now), taken * self.packed
            column.set(now + most.get())
            most.set(self.step)

    @contextmanager
    def _rows(self) -> Iterator[list[Value]]:
        with self.code.count(0, self.extents[ROWS]) as row:
            yield self._moved(self.starts, ROWS, row)

    @contextmanager
    def _points(self) -> Iterator[_Point]:
        """Every point of a nest with no terms, in blocks of columns. Stores start at whole vectors, if so asked."""
        code, target = self.code, self.memories[TARGET]
        aligns, whole = self._flag(Launch.ALIGNS), target.size * target.width
        with code.count(0, self.extents[COLUMNS], self.block) as start, self._rows() as offsets:
            stop = code.function("smin", start + self.block, self.extents[COLUMNS])
            past = (target.base.bits + offsets[TARGET] + start * target.size & whole - 1) / target.size
            with self._vectors(offsets, start, stop, self.step - code.select(aligns, past, 0)) as (at, count):
                yield _Point(self, at, count)

    def _stored(self, value: Value) -> Value:
        if self.body.target == BITS:
            return value
        if self.sort == INDEX and "float" in self.body.target:
            value = value.cast("sitofp", F64)
        return narrowed(value, self.body.target)

    def _held(self, bits: Value) -> Value:
        return widened(bits, self.body.target, self.kind)

    def assign(self) -> None:
        streams = self._flag(Launch.STREAMS)
        with self._points() as point:
            self.memories[TARGET].store(point.offsets[TARGET], self._stored(point.value), point.count, streams)

    def check(self) -> None:
        with self._points() as point:
            point.fail_where(~point.value)

    def _neutral(self) -> Value:
        number: float = {"SUM": 0, "PRODUCT": 1, "ALL": 1, "RECURSE": 0}.get(self.body.combine or "", -math.inf)
        if number < 0 and self.kind not in (F32, F64):
            number = -(1 << bits_of(self.kind) - 1) * self.is_signed[self.sort]
        return self.code.number(number, self.kind, self.lanes)

    def _combined(self, total: Value, term: Value) -> Value:
        if self.body.combine == "MAX":
            return extreme(term, total, True, self.is_signed[self.sort])
        return total + term if self.body.combine == "SUM" else total & term if self.kind == I1 else total * term

    def _term(self, point: _Point) -> Value:
        """The value, or the neutral element where the guard fails."""
        value = point.value
        if self.body.guard is not None:
            value = self.code.select(point.get(self.body.guard), value, self._neutral())
        if self.body.limit is not None:
            point.fail_where(~abs(value).below(point.get(self.body.limit)))
        return value

    def _used_term(self, point: _Point) -> Value:
        term = self.code.variable(self._term(point))
        with self.code.when(point.count.differs(self.lanes), likely=False):
            term.set(self.code.select(point.used, term.get(), self._neutral()))
        return term.get()

    def _extent(self, level: int, offsets: list[Value]) -> Value:
        if self.body.stop is None:
            return self.extents[level]
        stop = self.code.function("smin", _Point(self, offsets, None).get(self.body.stop), self.extents[level])
        return self.code.select(self._flag(Launch.STOPS), stop, self.extents[level])

    def _either(self, along: Callable[[], None], across: Callable[[], None]) -> None:
        with self.code.cases() as end:
            if self.body.combine != "RECURSE":
                with self.code.when(self._flag(Launch.IS_ALONG), end):
                    along()
            across()

    def fold(self) -> None:
        self._either(self._fold_along, self._across)

    def scan(self) -> None:
        self._either(self._scan_along, self._across)

    def _fold_along(self) -> None:
        """The lanes are terms of one entry."""
        code, target = self.code, self.memories[TARGET]
        with self._rows() as offsets:
            totals, stop = code.variable(self._neutral()), self._extent(COLUMNS, offsets)
            with code.count(0, self.extents[TERMS]) as k, self._vectors(self._moved(offsets, TERMS, k), 0, stop) as at:
                term = self._used_term(_Point(self, *at))
                totals.set(self._combined(totals.get(), term))
            total = totals.get()
            while (half := total.lanes // 2) >= 1:
                total = self._combined(total.shuffled(range(half)), total.shuffled(range(half, 2 * half)))
            place, found = target.base.at(offsets[TARGET]), code.variable(total.lane(0))
            with code.when(offsets[DEPTH].differs(0)):
                found.set(self._combined(self._held(place.load(target.kind)), found.get()))
            place.store(self._stored(found.get()))

    def _scan_along(self) -> None:
        lanes = range(self.lanes)
        with self._rows() as offsets:
            carry = self.code.variable(self._neutral())
            with self._vectors(offsets, 0, self.extents[COLUMNS]) as (at, count):
                sums = self._used_term(_Point(self, at, count))
                for shift in (1 << k for k in range(self.lanes.bit_length() - 1)):
                    earlier = self._neutral().shuffled([self.lanes + k - shift for k in lanes], sums)
                    sums = self._combined(earlier, sums)
                self.memories[TARGET].store(at[TARGET], self._stored(self._combined(carry.get(), sums)), count)
                carry.set(self._combined(carry.get(), sums.shuffled([self.lanes - 1] * self.lanes)))

    def _across(self) -> None:
        """The lanes are entries, each of which takes a block of terms in a register."""
        code, target, is_scan = self.code, self.memories[TARGET], self.body.mode == "SCAN"
        with self._rows() as offsets:
            terms = self._extent(TERMS, offsets)
            with (
                code.count(0, code.function("smax", terms, 1), self.block) as start,
                self._vectors(offsets, 0, self.extents[COLUMNS]) as (at, count),
            ):
                total = code.variable(self._neutral())
                with code.when((offsets[DEPTH] | start).differs(0)):
                    total.set(self._held(target.load(at[TARGET] + (start - 1) * self.steps[TERMS][TARGET])))
                with code.count(start, code.function("smin", start + self.block, terms)) as k:
                    point = _Point(self, self._moved(at, TERMS, k), count, total.get())
                    if self.body.combine != "RECURSE":
                        total.set(self._combined(total.get(), self._term(point)))
                    elif self.body.guard is None:
                        total.set(point.value)
                    else:
                        total.set(code.select(point.get(self.body.guard), point.value, total.get()))
                    if is_scan:
                        target.store(point.offsets[TARGET], self._stored(total.get()), count)
                if not is_scan:
                    target.store(at[TARGET], self._stored(total.get()), count)

    def update(self) -> None:
        code, body, target = self.code, self.body, self.memories[TARGET]
        is_apart = target.pattern.word(Pattern.IS_APART).differs(0)
        is_whole = is_apart if body.shift is None else is_apart & self.is_uniform(body.shift)
        with self._points() as point, code.cases() as end:
            term, offset = self._term(point), point.offsets[TARGET]
            passes = point.used if body.guard is None else point.used & point.get(body.guard)
            offsets = target.offsets() + offset + (0 if body.shift is None else point.get(body.shift))
            passes &= offsets.below(target.end)
            with code.when(is_whole & ~(passes ^ point.used).any(), end):
                total = self._combined(self._held(target.load(first := offsets.lane(0))), term)
                target.store(first, self._stored(total), point.count)
            spare = code.slot(I64)  # where a lane that fails its guard goes, so that the loop has no branch
            places = code.select(passes, target.base.at(offsets), spare)
            with each_lane(point.count, places, self._stored(term)) as (_, (place, bits)):
                place.store(self._stored(self._combined(self._held(place.load(target.kind)), self._held(bits))))


class _Point:
    """The instructions at one vector of points, or at its first point alone if there is no count."""

    def __init__(self, kernel: _Kernel, offsets: list[Value], count: Value | None, state: Value | None = None) -> None:
        self.kernel, self.code, self.offsets, self.state = kernel, kernel.code, offsets, state
        self.lanes = 0 if count is None else kernel.lanes
        self.count = count or self.code.number(1)
        self.used = first_lanes(self.count, kernel.lanes)
        self.get = cache(self._get)

    @property
    def value(self) -> Value:
        return self.get(self.kernel.body.value)

    def fail_where(self, truth: Value) -> None:
        self.kernel.failed.set(self.kernel.failed.get() | truth & self.used)

    def _get(self, which: int) -> Value:
        kernel = self.kernel
        name, sort, operands, detail = instruction = kernel.body.instructions[which]
        if name == "parameter":
            return kernel.parameters[detail].spread(self.lanes)
        if name == "state":
            assert self.state
            return self.state
        if name == "counter":
            return kernel.memories[detail].offsets() + self.offsets[detail] if self.lanes else self.offsets[detail]
        if name == "load":
            bits = self._load(kernel.memories[detail[0]], self.offsets[detail[0]], *operands)
            if detail[1] == "uint64" and sort == INDEX:
                self.fail_where(bits < 0)
            return bits if sort == BITS else widened(bits, detail[1], kernel.kinds[sort])
        return self._computed(instruction, *map(self.get, operands))

    def _load(self, memory: Memory, offset: Value, shift: int | None = None) -> Value:
        if not self.lanes:
            return memory.entry(offset if shift is None else offset + self.get(shift))
        if shift is None:
            return memory.load(offset)
        code, known = self.code, self.get
        found = code.variable(code.number(0, memory.kind, self.lanes))
        with code.cases() as end:
            with code.when(self.kernel.is_uniform(shift), end):
                if -1 not in self.kernel.forms_under(shift):
                    found.set(memory.load(offset + _Point(self.kernel, self.offsets, None).get(shift)))
            self.get = cache(self._get)  # what a branch computes is not known after it
            found.set(memory.gathered(memory.offsets() + offset + self.get(shift)))
            self.get = known
        return found.get()

    def _computed(self, instruction: Instruction, a: Value, *rest: Value) -> Value:
        code, body, (name, sort, operands, detail) = self.code, self.kernel.body, instruction
        b, is_signed = rest[0] if rest else a, self.kernel.is_signed.get(body.instructions[operands[0]].sort, False)
        if name == "ADD" and sort == INDEX:
            self.fail_where((a + b ^ a) & (a + b ^ b) < 0)
        elif name == "MUL" and sort == INDEX:
            self.fail_where(abs(a.cast("sitofp", F64) * b.cast("sitofp", F64)) > 2.0**62)
        elif name == "FLOORDIV":
            self.fail_where(a.equals(-(2**63)))
        elif name == "CAST":
            return self._cast(a, sort, detail, is_signed)
        elif name in ("rounded", "finite_or_zero") and not a.is_float:
            return a
        elif name == "rounded":
            return widened(narrowed(a, body.dtype), body.dtype, a.kind)
        elif name in ("maximum", "minimum"):
            return extreme(a, b, name == "maximum", is_signed)
        elif not (is_signed or a.is_float) and name in _UNSIGNED:
            return _UNSIGNED[name](a, b)
        elif name == "WHERE":
            return code.select(a, *rest)
        return arithmetic.FUNCTIONS[name](a) if name in arithmetic.FUNCTIONS else _PLAIN[name.split()[-1]](a, b)

    def _cast(self, a: Value, sort: str, dtype: str | None, is_signed: bool) -> Value:
        code, kind = self.code, self.kernel.kinds[sort]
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
        whole = a.resized(I64, is_signed)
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
