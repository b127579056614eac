"""The machine code of a body, for each mode of a loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from opsem.compiler.bodies import BITS, DEPTH, INDEX, TARGET, Body
from opsem.compiler.cpu.arithmetic import extreme, is_nan, narrowed, widened
from opsem.compiler.cpu.frames import Block, Cursor, Frame, Point
from opsem.compiler.cpu.ir import F32, F64, I1, PTR, Code, Value, bits_of
from opsem.compiler.cpu.memory import masked_store
from opsem.compiler.cpu.records import BLOCK, COLUMNS, ROWS, TERMS, Launch, Pattern
from opsem.compiler.cpu.scalars import is_signed, kind_of


def source(name: str, body: Body, features: str) -> str:
    """It says whether it failed, given its launch, the extents of its levels, and each form's base and start."""
    code = Code(features)
    with code.define(name, I1, PTR, PTR, PTR, PTR) as arguments:
        kernel = _Kernel(code, body, *arguments)
        with code.cases() as end:
            if code.has("avx512bw") and body.may_be_tight:
                with code.when(kernel.flag(Launch.IS_TIGHT), end):
                    kernel.is_tight = True
                    getattr(kernel, body.mode.lower())()
            kernel.is_tight = False
            getattr(kernel, body.mode.lower())()
        code.give(kernel.failed.get().any() | kernel.failed_once.get())
    return str(code)


class _Kernel(Frame):
    @property
    def sort(self) -> str:
        return self.body.instructions[self.body.value].sort

    def _bits(self, value: Value) -> Value:
        if self.body.target == BITS:
            return value
        is_widened = self.sort == INDEX and "float" in self.body.target
        return narrowed(value.cast("sitofp", F64) if is_widened else value, self.body.target)

    def _held(self, place: Value, lanes: int = 0) -> Value:
        return widened(place.load(self.target.kind, lanes), self.body.target, kind_of(self.body, self.sort))

    def _whole_from(self, is_allowed: Value) -> Value:
        """How many lanes must be left for a vector to need no mask."""
        return self.code.select(is_allowed & self.each.equals(self.lanes), self.lanes, 1 << 62)

    @contextmanager
    def _writing(self, block: Block, *more: Cursor) -> Iterator[tuple[Point, Callable[[Value], None]]]:
        """Each vector of a block, with a function that stores its value."""
        code, target, offset = self.code, self.target, block.offsets[TARGET]
        if self.is_tight:
            out = self.cursor(target.base.at(offset), target.step)
            with self.each_vector(block, out, *more) as point:
                yield point, lambda value: masked_store(out.place.get(), self._bits(value), point.used)
            return
        own, is_plain, width = self.blocks(TARGET), target.is_plain, min(target.whole, 64)
        out = self.cursor(
            code.select(is_plain, target.base.at(offset), own), code.select(is_plain, target.step, target.whole)
        )
        streams = self.flag(Launch.STREAMS) & (out.place.get().bits & width - 1).equals(0)
        plain_from, streamed_from = code.select(is_plain, self._whole_from(~streams), 0), self._whole_from(streams)
        with self.each_vector(block, out, *more) as point:

            def store(value: Value) -> None:
                bits, place = self._bits(value), out.place.get()
                with code.cases() as end:
                    with code.when(point.left >= plain_from, end, likely=True):
                        place.store(bits)
                    with code.when(point.left >= streamed_from, end):
                        place.store(bits, f"align {width}, !nontemporal !0")
                    masked_store(place, bits, point.used)

            yield point, store
        with code.when(~is_plain, likely=False):
            target.flush(own, offset, block.count, self.each)

    def assign(self) -> None:
        target, aligns = self.target, self.flag(Launch.ALIGNS)
        with self.along(ROWS, self.starts) as row:
            head = (-(target.base.bits + row[TARGET]) & min(target.whole, 64) - 1) / target.size
            with (
                self.each_block(row, None, self.code.select(aligns, head, 0)) as block,
                self._writing(block) as (point, store),
            ):
                store(point.get(self.body.value))

    def check(self) -> None:
        with self.along(ROWS, self.starts) as row, self.each_block(row) as block, self.each_vector(block) as point:
            point.fail_where(~point.get(self.body.value))

    def _neutral(self, lanes: int | None = None) -> Value:
        kind = kind_of(self.body, self.sort)
        number: float = {"SUM": 0, "PRODUCT": 1, "ALL": 1, "RECURSE": 0}.get(self.body.combine or "", -math.inf)
        if number < 0 and kind not in (F32, F64):
            number = -(1 << bits_of(kind) - 1) * is_signed(self.body, self.sort)
        return self.code.number(number, kind, self.lanes if lanes is None else lanes)

    def _combined(self, total: Value, term: Value) -> Value:
        if self.body.combine == "MAX":
            return extreme(term, total, True, is_signed(self.body, self.sort))
        return total + term if self.body.combine == "SUM" else total & term if total.kind == I1 else total * term

    def _term(self, point: Point) -> Value:
        """The value, or the neutral element where the guard fails."""
        value = self.code.select(point.get(self.body.guard), point.get(self.body.value), self._neutral())
        if self.body.limit is not None:
            point.fail_where(~abs(value).below(point.get(self.body.limit)))
        return value

    def _used_term(self, point: Point) -> Value:
        if self.is_tight:
            return self.code.select(point.used, self._term(point), self._neutral())
        term = self.code.variable(self._term(point))
        with self.code.when(point.left < self._whole_from(self.code.number(1, I1)), likely=False):
            term.set(self.code.select(point.used, term.get(), self._neutral()))
        return term.get()

    def _extent(self, level: int, offsets: list[Value]) -> Value:
        if self.body.stop is None:
            return self.extents[level]
        stop = self.code.function("smin", self.at_first_point(self.body.stop, offsets), self.extents[level])
        return self.code.select(self.flag(Launch.STOPS), stop, self.extents[level])

    def _either(self, along: Callable[[], None]) -> None:
        with self.code.cases() as end:
            if self.body.combine != "RECURSE":
                with self.code.when(self.flag(Launch.IS_ALONG), end):
                    along()
            self._across()

    def fold(self) -> None:
        self._either(self._fold_along)

    def scan(self) -> None:
        self._either(self._scan_along)

    def _fold_along(self) -> None:
        """The lanes are terms of one entry, or of the few that are packed."""
        code, target = self.code, self.target
        with self.along(ROWS, self.starts) as row:
            totals, stop = code.variable(self._neutral()), self._extent(COLUMNS, row)
            nans = code.variable(code.number(0, f"i{bits_of(totals.kind)}", self.lanes))
            with self.along(TERMS, row) as at, self.each_block(at, stop) as block, self.each_vector(block) as point:
                term = self._used_term(point)
                if self.body.combine == "MAX" and term.is_float:  # two short chains, in place of one long one
                    totals.set(code.select(term > totals.get(), term, totals.get()))
                    nans.set(nans.get() | is_nan(term).resized(nans.kind))
                else:
                    totals.set(self._combined(totals.get(), term))
            totals.set((totals.get().bits | nans.get()).cast("bitcast", totals.kind))
            first, resumes = target.base.at(row[TARGET]), row[DEPTH].differs(0)
            with code.cases() as end:
                with code.when(target.is_same, end, likely=True):
                    total = totals.get()
                    while half := total.lanes // 2:
                        total = self._combined(total.shuffled(range(half)), total.shuffled(range(half, 2 * half)))
                    found = code.variable(total.lane(0))
                    with code.when(resumes):
                        found.set(self._combined(self._held(first), found.get()))
                    first.store(self._bits(found.get()))
                (own := self.blocks(TARGET)).store(self._bits(totals.get()))
                with code.count(0, self.packed) as entry:
                    place = first.at(target.pattern.word(entry + Pattern.WORDS))
                    found = code.variable(code.select(resumes, self._held(place), self._neutral(0)))
                    with code.count(entry, self.each, self.packed) as lane:
                        found.set(self._combined(found.get(), self._held(own.at(lane * target.size))))
                    place.store(self._bits(found.get()))

    def _scan_along(self) -> None:
        # Hidden from LLVM, which would shift zeros in with an instruction that waits for its own last result.
        hidden = self.code.variable(neutral := self._neutral())
        neutral = self.code.let(neutral.kind, self.lanes, f"load volatile {neutral.type}, {hidden.place}")
        with self.along(ROWS, self.starts) as row:
            carry = self.code.variable(self._neutral())
            with self.each_block(row) as block, self._writing(block) as (point, store):
                sums = self._used_term(point)
                for shift in (1 << k for k in range(self.lanes.bit_length() - 1)):
                    earlier = neutral.shuffled([self.lanes + k - shift for k in range(self.lanes)], sums)
                    sums = self._combined(earlier, sums)
                store(self._combined(carry.get(), sums))
                carry.set(self._combined(carry.get(), sums.shuffled([self.lanes - 1] * self.lanes)))

    def _across(self) -> None:
        """The lanes are entries, whose totals wait on the stack."""
        code, body, target, totals = self.code, self.body, self.target, self.target.block()

        def advanced(point: Point, place: Value) -> Value:
            point.state = self._held(place, self.lanes)
            if body.combine == "RECURSE":
                total = code.select(point.get(body.guard), point.get(body.value), point.state)
            else:
                total = self._combined(point.state, self._term(point))
            place.store(self._bits(total))
            return total

        with self.along(ROWS, self.starts) as row, self.each_block(row) as block:
            with code.cases() as end:
                with code.when(row[DEPTH].differs(0), end):
                    target.fill(totals, block.offsets[TARGET], block.vectors)
                with code.count(0, block.vectors) as k:
                    totals.at(k * target.whole).store(self._bits(self._neutral()))
            with self.along(TERMS, block.offsets, self._extent(TERMS, row)) as offsets:
                own, cursor = Block(offsets, block.count, block.vectors), self.cursor(totals, target.whole)
                if body.mode == "SCAN":
                    with self._writing(own, cursor) as (point, store):
                        store(advanced(point, cursor.place.get()))
                else:
                    with self.each_vector(own, cursor) as point:
                        advanced(point, cursor.place.get())
            if body.mode == "FOLD":
                target.flush(totals, block.offsets[TARGET], block.count, self.each)

    def _updated(self, place: Value, term: Value) -> Value:
        """The bits that are to be stored where a term goes."""
        return self._bits(self._combined(self._held(place, term.lanes), term) if self.body.combine else term)

    def update(self) -> None:
        """Whole vectors where their places are affine, apart and in bounds, and otherwise one lane at a time."""
        code, body, target = self.code, self.body, self.target
        is_apart = target.pattern.word(Pattern.IS_APART).differs(0) & self.is_uniform.get(TARGET, code.number(1, I1))
        with self.along(ROWS, self.starts) as row, self.each_block(row) as block, code.cases() as end:
            offset = block.offsets[TARGET]
            if body.shift is not None:
                self.prefetch_row(TARGET, block)
                offset += self.at_first_point(body.shift, block.offsets)
            with code.when(is_apart & offset.below(target.plain_end(block.vectors)), end):
                self._update_vectors(block, self.cursor(target.base.at(offset), target.step))
            if body.shift is None and not self.is_tight:
                with code.when(is_apart & self.flag(Launch.IS_WINDOWED), end):
                    target.fill(own := self.blocks(TARGET), offset, block.vectors)
                    self._update_vectors(block, self.cursor(own, target.whole), is_own=True)
                    target.flush(own, offset, block.count, self.each)
            self._update_lanes(block)

    def _update_vectors(self, block: Block, cursor: Cursor, is_own: bool = False) -> None:
        with self.each_vector(block, cursor) as point:
            bits, passes = self._updated(place := cursor.place.get(), self._term(point)), point.get(self.body.guard)
            if is_own:  # a load that soon follows a masked store would wait for it
                place.store(self.code.select(passes, bits, place.load(bits.kind, self.lanes)))
            else:
                masked_store(place, bits, point.used & passes)

    def _update_lanes(self, block: Block) -> None:
        code, body, target = self.code, self.body, self.target
        cursor = self.cursor(terms := self.blocks(TARGET), target.whole)
        listed = self.cursor(places := code.slot(f"[{BLOCK * self.lanes} x ptr]"), 8 * self.lanes)
        with self.each_vector(block, cursor, listed) as point:
            cursor.place.get().store(self._bits(self._term(point)))
            offsets = point.offsets[TARGET].place.get() + (0 if body.shift is None else point.get(body.shift))
            passes = point.used & point.get(body.guard) & offsets.below(target.end)
            # A lane that fails goes to its own term, so that the loop below has no branch.
            spare = cursor.place.get().at(code.vector("i64", range(0, target.whole, target.size)))
            listed.place.get().store(code.select(passes, target.base.at(offsets), spare))
        with code.count(0, block.vectors * self.lanes, 4) as first:
            for lane in (first + k for k in range(4)):
                place, term = places.word(lane, PTR), terms.at(lane * target.size)
                place.store(self._updated(place, self._held(term)) if body.combine else term.load(target.kind))
