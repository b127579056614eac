"""The loops of a kernel: over rows, terms and blocks of columns, round a tight loop over plain vectors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from opsem.compiler.bodies import TARGET, Body, Instruction
from opsem.compiler.cpu.arithmetic import FUNCTIONS
from opsem.compiler.cpu.ir import I1, PTR, Code, Value, Variable, bits_of
from opsem.compiler.cpu.memory import Memory, first_lanes, load
from opsem.compiler.cpu.records import COLUMNS, ROWS, Form, Launch, step_word
from opsem.compiler.cpu.scalars import Scalars, kind_of

_ROWS_AHEAD = 32


@dataclass
class Cursor:
    """What moves on by a step with each vector."""

    place: Variable
    step: Value


@dataclass
class Block:
    """Up to BLOCK vectors along the columns."""

    offsets: list[Value]
    count: Value
    """Of the lanes that are in use."""
    vectors: Value


class Frame:
    """What a launch says, read once."""

    def __init__(self, code: Code, body: Body, launch: Value, extents: Value, bases: Value, starts: Value) -> None:
        self.code, self.body, self.launch, self.lanes = code, body, launch, body.lanes
        forms, first = range(len(body.sizes)), Launch.WORDS + body.parameters
        self.steps = [
            [launch.word(step_word(body.parameters, len(forms), level, k)) for k in forms] for level in range(3)
        ]
        self.starts = [starts.word(k) for k in forms]
        self.extents = [extents.word(level) for level in range(3)]
        self.step, self.packed = launch.word(Launch.STEP), launch.word(Launch.PACKED)
        self.each = self.step * self.packed
        self.memories: list[Memory] = []
        for k, size in enumerate(body.sizes):
            words, step = launch.at(8 * (first + k * Form.WORDS)), self.step * self.steps[COLUMNS][k]
            span, pattern = words.word(Form.SPAN), words.word(Form.PATTERN, PTR)
            self.memories.append(Memory(bases.word(k, PTR), span, pattern, step, size, self.lanes))
        self.aheads = [launch.word(first + k * Form.WORDS + Form.AHEAD) for k in forms]
        self.prefetches = self.flag(Launch.PREFETCHES)
        self.target, self.shifts = self.memories[TARGET], body.shifts()
        self.blocks = cache(lambda form: self.memories[form].block())
        self.reciprocal = launch.word(Launch.RECIPROCAL)
        self.most = launch.word(Launch.MOST_COLUMNS)
        vectors = self._vectors_for(code.function("smin", self.extents[COLUMNS], self.most))
        self.plain_ends = [each.plain_end(vectors) for each in self.memories]
        self.parameters: dict[int, Value] = {
            each.detail: launch.word(Launch.WORDS + each.detail).resized(f"i{bits_of(kind)}").cast("bitcast", kind)
            for each in body.instructions
            if each.name == "parameter" and (kind := kind_of(body, each.sort))
        }
        self.is_tight = False
        """Whether the code that is being written is for a tight launch: it masks each vector, and tests nothing."""
        self.failed, self.failed_once = (code.variable(code.number(0, I1, lanes)) for lanes in (self.lanes, 0))
        self.is_uniform = {form: self._is_uniform(shift) for form, shift in self.shifts.items()}

    def _vectors_for(self, columns: Value) -> Value:
        return (columns + self.step - 1) * self.reciprocal >> 32

    def _is_uniform(self, which: int) -> Value:
        """Whether an instruction gives the same all along a row."""
        truth = self.code.number(TARGET not in self.body.forms_under(which), I1)
        for form in self.body.forms_under(which):
            truth &= self.memories[form].is_same
        return truth

    def load_bytes(self, read: Instruction) -> int:
        """How much of a vector is loaded at a time.

        A whole one that LLVM merges into a choice would wait for the test before it asks for its line of the cache.
        One that is split between two lines can be twice as slow, which only a light loop feels.
        """
        every = self.body.instructions
        if any(each.name == "WHERE" and every.index(read) in each.operands[1:] for each in every):
            return self.body.sizes[int(read.detail[0])] * self.lanes // 2
        return 64 if any(each.name in FUNCTIONS for each in every) else 32

    def flag(self, word: Launch) -> Value:
        return self.launch.word(word).differs(0)

    @contextmanager
    def along(self, level: int, offsets: list[Value], count: Value | None = None) -> Iterator[list[Value]]:
        with self.code.count(0, count or self.extents[level]) as k:
            yield self.moved(level, offsets, k)

    def moved(self, level: int, offsets: list[Value], count: Value) -> list[Value]:
        return [offset + count * step for offset, step in zip(offsets, self.steps[level], strict=True)]

    @contextmanager
    def each_block(
        self, offsets: list[Value], stop: Value | None = None, first: Value | None = None
    ) -> Iterator[Block]:
        code, stop, full = self.code, stop or self.extents[COLUMNS], self.most
        if self.is_tight:
            yield Block(offsets, stop * self.packed, self._vectors_for(stop))
            return
        column, most = code.variable(0), code.variable(full if first is None else code.select(first > 0, first, full))
        with code.forever() as leave_if:
            leave_if((now := column.get()) >= stop)
            taken = code.function("smin", most.get(), left := stop - now)
            # A long row's last vector is a block of its own: it may reach past a buffer, and then its block is copied.
            with code.when(taken.equals(left) & (taken > self.step * 32), likely=False):
                most.set((self._vectors_for(taken) - 1) * self.step)
            taken = code.function("smin", most.get(), left)
            yield Block(self.moved(COLUMNS, offsets, now), taken * self.packed, self._vectors_for(taken))
            column.set(now + taken)
            most.set(full)

    def prefetch_row(self, form: int, block: Block) -> None:
        """A row that data chooses is fetched while those before it are done."""
        code, memory = self.code, self.memories[form]
        with code.when(self.prefetches & self.is_uniform[form], likely=False):
            offsets, failed = self.moved(ROWS, block.offsets, code.number(_ROWS_AHEAD)), self.failed_once.get()
            first = memory.base.at(offsets[form] + self.at_first_point(self.shifts[form], offsets))
            self.failed_once.set(failed)
            with code.count(0, code.function("smin", block.vectors + 1, 8)) as k:
                code.prefetch(first.at(k * memory.step))

    def at_first_point(self, which: int, offsets: list[Value]) -> Value:
        def leaf(instruction: Instruction) -> Value:
            name, sort, operands, detail = instruction
            if name == "load":
                offset = offsets[detail[0]]
                return self.memories[int(detail[0])].entry(offset + scalars.get(*operands) if operands else offset)
            if name == "state":
                return self.code.number(0, kind_of(self.body, sort))
            return offsets[int(detail)] if name == "counter" else self.parameters[int(detail)]

        scalars = Scalars(
            self.code, self.body, leaf, lambda truth: self.failed_once.set(self.failed_once.get() | truth)
        )
        return scalars.get(which)

    def cursor(self, place: Value, step: Value | int) -> Cursor:
        return Cursor(self.code.variable(place), self.code.number(step))

    def reader(self, form: int, block: Block) -> Cursor:
        """Plain vectors with a form's entries, if its offset is affine along the row."""
        code, memory, own = self.code, self.memories[form], self.blocks(form)
        if self.is_tight and form in self.shifts:
            self.prefetch_row(form, block)
            offset = block.offsets[form] + self.at_first_point(self.shifts[form], block.offsets)
            cursor = self.cursor(memory.base.at(offset), memory.whole)
            with code.when((offset < 0) | (offset > memory.span - block.count * memory.size), likely=False):
                memory.fill(own, offset, block.vectors)
                cursor.place.set(own)
            return cursor
        if self.is_tight:
            first = memory.base.at(block.offsets[form])
            with code.when(memory.is_same):
                own.store(first.load(memory.kind).spread(self.lanes))
            return self.cursor(code.select(memory.is_same, own, first), memory.step)
        if form in self.shifts:
            self.prefetch_row(form, block)
        place, step = code.variable(own), code.variable(0)
        with code.when(self.is_uniform.get(form, code.number(1, I1))), code.cases() as end:
            offset = block.offsets[form]
            offset = offset + self.at_first_point(self.shifts[form], block.offsets) if form in self.shifts else offset

            def read_in_place_if(truth: Value) -> None:
                with code.when(truth, end, likely=True):
                    place.set(memory.base.at(offset))
                    step.set(memory.step)

            read_in_place_if(offset.below(self.plain_ends[form]))
            with code.when(memory.is_same, end, likely=True):
                own.store(memory.entry(offset).spread(self.lanes))
            read_in_place_if(offset.below(memory.plain_end(block.vectors)))
            memory.fill(own, offset, code.select(memory.step.equals(0), 1, block.vectors), self.aheads[form])
            step.set(code.select(memory.step.equals(0), 0, memory.whole))
        return Cursor(place, step.get())

    @contextmanager
    def each_vector(self, block: Block, *more: Cursor) -> Iterator[Point]:
        code, body, readers, counters = self.code, self.body, dict[int, Cursor](), dict[int, None]()
        for name, _, operands, detail in body.under(body.value, body.guard, body.shift):
            if name == "load":
                readers[detail[0]] = self.reader(detail[0], block)
            if name == "counter" or (name == "load" and operands):
                counters[detail if name == "counter" else detail[0]] = None
        if body.mode == "UPDATE":
            counters[TARGET] = None
        offsets = {
            k: self.cursor(self.memories[k].offsets() + block.offsets[k], self.memories[k].step) for k in counters
        }
        left = code.variable(block.count)
        with code.forever() as leave_if:
            with code.when(self.prefetches, likely=False):
                for form, cursor in [*readers.items(), *zip([TARGET], more[:1], strict=False)]:
                    ahead = self.aheads[form]
                    code.prefetch(code.select(ahead.equals(0), self.launch, cursor.place.get().at(ahead)))
            yield Point(self, readers, offsets, left.get())
            for cursor in (*readers.values(), *offsets.values(), *more):
                now = cursor.place.get()
                cursor.place.set(now.at(cursor.step) if now.kind == PTR else now + cursor.step)
            left.set(left.get() - self.each)
            leave_if(left.get() <= 0)


class Point:
    """One turn of the innermost loop. `left` counts the lanes of its block that are still to do."""

    def __init__(self, frame: Frame, readers: dict[int, Cursor], offsets: dict[int, Cursor], left: Value) -> None:
        self.frame, self.readers, self.offsets, self.left = frame, readers, offsets, left
        self.state: Value | None = None
        self.scalars = Scalars(frame.code, frame.body, self._leaf, self.fail_where)

    @property
    def used(self) -> Value:
        return first_lanes(self.frame.code.function("smin", self.left, self.frame.each), self.frame.lanes)

    def get(self, which: int | None) -> Value:
        """A guard that is missing is true."""
        return self.frame.code.number(1, I1, self.frame.lanes) if which is None else self.scalars.get(which)

    def fail_where(self, truth: Value) -> None:
        self.frame.failed.set(self.frame.failed.get() | truth & self.used)

    def _leaf(self, instruction: Instruction) -> Value:
        frame, (name, _, operands, detail) = self.frame, instruction
        if name == "parameter":
            return frame.parameters[detail].spread(frame.lanes)
        if name != "load":
            return self.state if name == "state" and self.state else self.offsets[detail].place.get()
        form, memory, known = detail[0], frame.memories[detail[0]], self.scalars
        mask, most_bytes = self.used if frame.is_tight else None, frame.load_bytes(instruction)
        vector = load(self.readers[form].place.get(), memory.kind, frame.lanes, mask, most_bytes)
        if frame.is_tight:
            return vector
        found = frame.code.variable(vector)
        if operands:
            with frame.code.when(~frame.is_uniform[form]):
                # What a branch computes is not known after it.
                self.scalars = Scalars(frame.code, frame.body, self._leaf, self.fail_where)
                found.set(memory.gathered(self.offsets[form].place.get() + self.get(*operands)))
                self.scalars = known
        return found.get()
