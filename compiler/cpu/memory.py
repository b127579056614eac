"""Between a buffer, whose lanes lie as a pattern says, and a plain run of vectors. No load leaves its buffer.

A kernel's innermost loop only meets plain vectors. What lies otherwise goes through a block on the stack, by the
functions here, which every kernel with the same lanes shares.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from opsem.compiler.cpu.ir import I32, I64, PTR, Code, Value, bits_of
from opsem.compiler.cpu.records import BLOCK, FAR_BYTES, Access, Pattern, window_width

_SHUFFLES = {
    "v8i64": ("avx512f", "avx512.permvar.di.512"),
    "v16i32": ("avx512f", "avx512.permvar.si.512"),
    "v8i32": ("avx2", "avx2.permd"),
    **{f"v{n}i16": ("avx512bw", f"avx512.permvar.hi.{16 * n}") for n in (8, 16, 32)},
    **{f"v{n}i8": ("avx512vbmi", f"avx512.permvar.qi.{8 * n}") for n in (16, 32, 64)},
}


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


def load(place: Value, kind: str, lanes: int, mask: Value | None, most_bytes: int) -> Value:
    """A vector, so many bytes at a time."""
    half, size = lanes // 2, lanes * bits_of(kind) // 8
    if size > most_bytes:
        masks = [mask and mask.shuffled(range(k, k + half)) for k in (0, half)]
        low, high = (load(place.at(k * size // 2), kind, half, masks[k], most_bytes) for k in (0, 1))
        return low.shuffled(range(lanes), high)
    if mask:
        return masked_load(place, mask, kind)
    return place.code.let(kind, lanes, f"load volatile <{lanes} x {kind}>, {place}, align 1")


def from_lanes(lanes: list[Value]) -> Value:
    code, kind = lanes[0].code, lanes[0].kind
    vector = code.number(0, kind, len(lanes))
    for k, lane in enumerate(lanes):
        vector = code.let(kind, len(lanes), f"insertelement {vector}, {lane}, i32 {k}")
    return vector


def _permuted(source: Value, picks: Value) -> Value:
    width = source.lanes
    if picks.lanes > width:
        halves = [_permuted(source, picks.shuffled(range(k, k + width))) for k in (0, width)]
        return halves[0].shuffled(range(picks.lanes), halves[1])
    needs, name = _SHUFFLES.get(source.mangled, ("nothing", ""))
    if source.code.has(needs):
        return source.code.call(f"llvm.x86.{name}", source.kind, source, picks, lanes=width)
    return from_lanes([source.lane(picks.lane(k) & width - 1) for k in range(width)])


class Memory:
    """One form's buffer. Offsets count bytes from its lowest address, and `step` is from one vector to the next."""

    def __init__(self, base: Value, span: Value, pattern: Value, step: Value, size: int, lanes: int) -> None:
        self.code, self.base, self.span, self.pattern, self.step = base.code, base, span, pattern, step
        self.size, self.lanes, self.kind, self.whole = size, lanes, f"i{8 * size}", size * lanes
        self.how = pattern.word(Pattern.ACCESS)
        self.is_plain, self.is_same = self.how.equals(Access.PLAIN), self.how.equals(Access.SAME)
        self.end = self.code.function("smax", span - (size - 1), 0)

    def plain_end(self, vectors: Value) -> Value:
        """The offset from which on so many vectors cannot be taken where they lie."""
        end = self.code.function("smax", self.span - (vectors - 1) * self.step - (self.whole - 1), 0)
        return self.code.select(self.is_plain, end, 0)

    def offsets(self) -> Value:
        return self.pattern.at(8 * Pattern.WORDS).load(I64, self.lanes)

    def block(self) -> Value:
        return self.code.slot(f"[{BLOCK * self.whole} x i8]")

    def entry(self, offset: Value) -> Value:
        return self.code.select(offset.below(self.end), self.base.at(offset), self.pattern).load(self.kind)

    def gathered(self, offsets: Value) -> Value:
        """Neighbours come from one window."""
        code, size, first = self.code, self.size, offsets.lane(0)
        found = code.variable(zeros := code.number(0, self.kind, self.lanes))
        with code.cases() as end:
            if code.has(_SHUFFLES.get(f"v{self.lanes}{self.kind}", ("nothing",))[0]):
                is_near = ~((gaps := offsets - first) & ~(self.whole - size)).differs(0).any()
                with code.when(is_near & first.below(code.function("smax", self.span - (self.whole - 1), 0)), end):
                    picks = (gaps >> size.bit_length() - 1).resized(self.kind)
                    found.set(_permuted(self.base.at(first).load(self.kind, self.lanes), picks))
            places, is_inside = self.base.at(offsets), offsets.below(self.end)
            if code.has("avx512f") and size >= 4:
                with code.when(self.span < FAR_BYTES, end):  # the prefetcher follows single loads only
                    name = f"llvm.masked.gather.{zeros.mangled}.{places.mangled}"
                    found.set(
                        code.call(name, self.kind, places, code.number(1, I32), is_inside, zeros, lanes=self.lanes)
                    )
            (spilt := code.slot(places.type)).store(code.select(is_inside, places, self.pattern))
            lanes = [code.let(PTR, 0, f"load volatile ptr, {spilt.at(8 * k)}") for k in range(self.lanes)]
            found.set(from_lanes([place.load(self.kind) for place in lanes]))
        return found.get()

    def fill(self, block: Value, offset: Value, vectors: Value, ahead: Value | int = 0) -> None:
        """It prefetches so far ahead, or else a quarter of the largest block ahead."""
        self._call("fill", block, offset, vectors, ahead)

    def flush(self, block: Value, offset: Value, count: Value, each: Value) -> None:
        """So many lanes, `each` from a vector. Their places are in the buffer."""
        self._call("flush", block, offset, count, each)

    def _call(self, name: str, *arguments: Value | int) -> None:
        self.code.call(
            f"{name}_{self.size}_{self.lanes}", "void", self.base, self.span, self.pattern, self.step, *arguments
        )


def source(size: int, lanes: int, features: str) -> str:
    code = Code(features)
    for name, write in (("fill", _fill), ("flush", _flush)):
        with code.define(f"{name}_{size}_{lanes}", "void", PTR, I64, PTR, I64, PTR, I64, I64, I64) as given:
            base, span, pattern, step, *rest = given
            write(Memory(base, span, pattern, step, size, lanes), *rest)
            code.give()
    return str(code)


def _places(memory: Memory, skip: Value | int = 0) -> Value:
    return memory.pattern.at(skip + 8 * (Pattern.WORDS + memory.lanes)).load(memory.kind, memory.lanes)


def _window(memory: Memory, offset: Value, width: int) -> Value:
    code, size = memory.code, memory.size
    found = code.variable(code.number(0, memory.kind, width))
    with code.cases() as end:
        with code.when(offset.below(code.function("smax", memory.span - (width * size - 1), 0)), end, likely=True):
            found.set(memory.base.at(offset).load(memory.kind, width))
        ends = (n >> size.bit_length() - 1 for n in (size - 1 - offset, memory.span - offset))
        before, through = (first_lanes(code.function("smin", code.function("smax", n, 0), width), width) for n in ends)
        found.set(masked_load(memory.base.at(offset), through & ~before, memory.kind))
    return found.get()


def _fill(memory: Memory, block: Value, offset: Value, vectors: Value, ahead: Value) -> None:
    code, size, width = memory.code, memory.size, window_width(memory.lanes, memory.size)
    ahead = code.select(ahead.equals(0), BLOCK // 4 * memory.step, ahead)

    @contextmanager
    def each_vector(first: Value, windows: int = 1) -> Iterator[tuple[Value, Value]]:
        with code.count(0, vectors) as k:
            at = first + k * memory.step
            with code.when(memory.span >= FAR_BYTES):
                for window in range(windows):
                    code.prefetch(memory.base.at(at + ahead + window * width * size))
            yield block.at(k * memory.whole), at

    with code.cases() as end:
        with code.when(memory.is_plain, end), each_vector(offset) as (place, at):
            place.store(_window(memory, at, memory.lanes))
        with code.when(memory.how.equals(Access.WINDOWS), end):
            places, windows = _places(memory), memory.pattern.word(Pattern.WINDOWS)
            first = offset + memory.pattern.word(Pattern.LOW)

            def picked(at: Value) -> Value:
                return _permuted(_window(memory, at, width), places)

            with code.when(windows.equals(1), end), each_vector(first) as (place, at):
                place.store(picked(at))
            with each_vector(first, 2) as (place, at):
                place.store(code.select(places.below(width), picked(at), picked(at + width * size)))
            with code.count(2 * width, windows * width, width) as start:
                is_earlier = places.below(start.resized(memory.kind))
                with each_vector(first + start * size) as (place, at):
                    place.store(code.select(is_earlier, place.load(memory.kind, memory.lanes), picked(at)))
        offsets = memory.offsets()
        with each_vector(offset) as (place, at):
            place.store(memory.gathered(offsets + at))


def _flush(memory: Memory, block: Value, offset: Value, count: Value, each: Value) -> None:
    code, windows = memory.code, memory.pattern.word(Pattern.WINDOWS)

    @contextmanager
    def each_vector(first: Value) -> Iterator[tuple[Value, Value, Value]]:
        k = code.variable(0)
        with code.count(0, count, each) as done:
            yield (
                block.at(k.get() * memory.whole),
                memory.base.at(first + k.get() * memory.step),
                code.function("smin", each, count - done),
            )
            k.set(k.get() + 1)

    with code.cases() as end:
        with code.when(memory.is_plain, end), each_vector(offset) as (place, target, used), code.cases() as stored:
            with code.when(used.equals(memory.lanes), stored, likely=True):
                target.store(place.load(memory.kind, memory.lanes))
            masked_store(target, place.load(memory.kind, memory.lanes), first_lanes(used, memory.lanes))
        if window_width(memory.lanes, memory.size) == memory.lanes:
            with (
                code.when(memory.how.equals(Access.WINDOWS), end),
                code.count(0, windows * memory.whole, memory.whole) as start,
            ):
                owners = _places(memory, start + memory.whole)
                with each_vector(offset + memory.pattern.word(Pattern.LOW) + start) as (place, target, used):
                    moved = _permuted(place.load(memory.kind, memory.lanes), owners)
                    masked_store(target, moved, owners.below(used.resized(memory.kind)))
        with each_vector(offset) as (place, target, used), code.count(0, used) as lane:
            target.at(memory.pattern.word(lane + Pattern.WORDS)).store(place.at(lane * memory.size).load(memory.kind))
