"""Loads and stores of a vector whose lanes lie as a pattern says. No load leaves its buffer, whatever the index."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from opsem.kernels.compiler.cpu.ir import I1, I32, I64, Value
from opsem.kernels.compiler.cpu.records import Access, Pattern, window_width


def first_lanes(count: Value, lanes: int) -> Value:
    """A mask, for a count from 0 to the number of lanes."""
    kind = I32 if lanes <= 16 else "i8"
    return count.code.vector(kind, range(lanes)) < count.resized(kind)


def masked_load(place: Value, mask: Value, kind: str) -> Value:
    code, zeros = place.code, place.code.number(0, kind, mask.lanes)
    name = f"llvm.masked.load.{zeros.mangled}.p0"
    return code.call(name, kind, place, code.number(1, I32), mask, zeros, lanes=mask.lanes)


def masked_store(place: Value, value: Value, mask: Value) -> None:
    place.code.call(f"llvm.masked.store.{value.mangled}.p0", "void", value, place, place.code.number(1, I32), mask)


def permuted(source: Value, picks: Value) -> Value:
    """Spelt lane by lane, one register at a time, which LLVM makes a single shuffle."""
    code, width, parts = source.code, source.lanes, []
    for start in range(0, picks.lanes, width):
        own = picks.shuffled(range(start, start + width)) & width - 1
        part = code.number(0, source.kind, width)
        for k in range(width):
            part = code.let(source.kind, width, f"insertelement {part}, {source.lane(own.lane(k))}, i32 {k}")
        parts.append(part)
    return parts[0] if len(parts) == 1 else parts[0].shuffled(range(picks.lanes), parts[1])


class Memory:
    """One form's buffer. Offsets count bytes from its lowest address."""

    def __init__(self, base: Value, span: Value, pattern: Value, size: int, lanes: int) -> None:
        self.code, self.base, self.pattern, self.size, self.lanes = base.code, base, pattern, size, lanes
        self.kind, self.width, self.span = f"i{8 * size}", window_width(lanes, size), span
        self.how = pattern.word(Pattern.ACCESS)
        self.end = self.code.function("smax", span - (size - 1), 0)
        self.is_plain = self.how.equals(Access.PLAIN)
        self.plain_end = self.code.select(self.is_plain, self.code.function("smax", span - (lanes * size - 1), 0), 0)
        self.is_same = self.how.equals(Access.SAME)
        self.same_end = self.code.select(self.is_same, self.end, 0)

    def offsets(self) -> Value:
        return self.pattern.at(8 * Pattern.WORDS).load(I64, self.lanes)

    def _places(self, skip: Value | int = 0) -> Value:
        return self.pattern.at(skip + 8 * (Pattern.WORDS + self.lanes)).load(self.kind, self.lanes)

    def _masked_load(self, offset: Value, lanes: int) -> Value:
        code, shift = self.code, self.size.bit_length() - 1
        ends = [
            code.function("smin", code.function("smax", n >> shift, 0), lanes)
            for n in (self.size - 1 - offset, self.span - offset)
        ]
        return masked_load(self.base.at(offset), first_lanes(ends[1], lanes) & ~first_lanes(ends[0], lanes), self.kind)

    def entry(self, offset: Value) -> Value:
        place = self.code.select(offset.below(self.end), self.base.at(offset), self.pattern)
        return place.load(self.kind)

    def gathered(self, offsets: Value) -> Value:
        code, zeros = self.code, self.code.number(0, self.kind, self.lanes)
        if self.size >= 4:
            name, mask = f"llvm.masked.gather.{zeros.mangled}.v{self.lanes}p0", offsets.below(self.end)
            return code.call(name, self.kind, self.base.at(offsets), code.number(1, I32), mask, zeros, lanes=self.lanes)
        found = code.slot(zeros.type)
        with each_lane(code.number(self.lanes), offsets) as (lane, (offset,)):
            found.at(lane * self.size).store(self.entry(offset))
        return found.load(self.kind, self.lanes)

    def load(self, offset: Value) -> Value:
        code = self.code
        found = code.variable(code.number(0, self.kind, self.lanes))
        with code.cases() as end:
            with code.when(offset.below(self.plain_end), end, likely=True):
                found.set(self.base.at(offset).load(self.kind, self.lanes))
            with code.when(offset.below(self.same_end), end):
                found.set(self.base.at(offset).load(self.kind))
            with code.when(self.is_plain, end):
                found.set(self._masked_load(offset, self.lanes))
            with code.when(self.how.equals(Access.WINDOWS), end):
                places, first = self._places(), offset + self.pattern.word(Pattern.LOW)
                with code.count(0, self.pattern.word(Pattern.WINDOWS) * self.width, self.width) as start:
                    window = code.variable(code.number(0, self.kind, self.width))
                    at = first + start * self.size
                    with code.cases() as loaded:
                        with code.when((at >= 0) & (at <= self.span - self.width * self.size), loaded, likely=True):
                            window.set(self.base.at(at).load(self.kind, self.width))
                        window.set(self._masked_load(at, self.width))
                    found.set(
                        code.select(places.below(start.resized(self.kind)), found.get(), permuted(window.get(), places))
                    )
            found.set(self.gathered(self.offsets() + offset))
        return found.get()

    def store(self, offset: Value, value: Value, count: Value, streams: Value | None = None) -> None:
        """The first `count` lanes, whose places are in the buffer."""
        code, place = self.code, self.base.at(offset)
        with code.cases() as end:
            with code.when(self.is_plain & count.equals(self.lanes), end, likely=True):
                if streams is not None:
                    whole = self.width * self.size
                    with code.when(streams & (place.bits & whole - 1).equals(0), end):
                        place.store(value, f"align {whole}, !nontemporal !0")
                place.store(value)
            with code.when(self.is_plain, end):
                masked_store(place, value, first_lanes(count, self.lanes))
            if self.width == self.lanes:
                with code.when(self.how.equals(Access.WINDOWS), end):
                    first, whole = offset + self.pattern.word(Pattern.LOW), self.lanes * self.size
                    with code.count(0, self.pattern.word(Pattern.WINDOWS) * whole, whole) as start:
                        owners = self._places(start + whole)
                        mask = owners.below(count.resized(self.kind))
                        masked_store(self.base.at(first + start), permuted(value, owners), mask)
            with each_lane(count, self.offsets(), value) as (_, (shift, entry)):
                place.at(shift).store(entry)


@contextmanager
def each_lane(count: Value, *vectors: Value) -> Iterator[tuple[Value, list[Value]]]:
    """A scalar loop over the first lanes of some vectors."""
    code, places = count.code, []
    for vector in vectors:
        assert vector.kind != I1
        places.append(code.slot(vector.type))
        places[-1].store(vector)
    with code.count(0, count) as lane:
        pairs = zip(places, vectors, strict=True)
        yield lane, [code.let("ptr", 0, f"getelementptr {v.kind}, {place}, {lane}").load(v.kind) for place, v in pairs]
