"""The kernels that come from no term: the counting sort, the search in its buckets, and plain moves of memory."""

from __future__ import annotations

from opsem.compiler.bodies import TARGET, VECTOR_BYTES
from opsem.compiler.cpu.ir import I1, I32, PTR, Code, Value
from opsem.compiler.cpu.records import COLUMNS, ROWS, TERMS, Launch, Sorting, step_word

_SIGNATURE = I1, PTR, PTR, PTR, PTR
_STRIP_BYTES = 256


def define(code: Code) -> None:
    with code.define("sort", *_SIGNATURE) as (launch, _, bases, starts):
        buffers = (bases.word(k, PTR).at(starts.word(k)) for k in range(4))
        _sort(code, *[launch.word(Launch.WORDS + k) for k in Sorting], *buffers)
        code.give(code.number(0, I1))
    with code.define("rank", *_SIGNATURE) as (launch, _, bases, _):
        _rank(code, launch.word(Launch.WORDS), *[bases.word(k, PTR) for k in range(5)])
        code.give(code.number(0, I1))
    for size in (1, 2, 4, 8):
        for name, write in (("transpose", _transpose), ("copy", _copy), ("clear", _clear)):
            with code.define(f"{name}{size}", *_SIGNATURE) as arguments:
                write(code, size, *arguments)
                code.give(code.number(0, I1))


def _sort(code: Code, *arguments: Value) -> None:
    count, stride, buckets, has_order, has_places, keys, starts, order, places = arguments

    def taken(k: Value, ahead: int) -> Value:
        """What the counter of a key's bucket was, before it went up."""
        counter = starts.at((code.function("umin", keys.at(k * stride).load(), buckets) + ahead) * 8)
        counter.store((before := counter.load()) + 1)
        return before

    with code.count(0, buckets + 3) as k:
        starts.set_word(k, 0)
    # To fill the order, each start waits one cell ahead, and runs on to become the next start.
    with code.count(0, count) as k:
        before = taken(k, 1)
        with code.when(has_places.differs(0)):
            places.set_word(k, before)
    total = code.variable(0)
    with code.count(1, buckets + 3) as k:
        following = total.get() + starts.word(k)
        starts.set_word(k, code.select(has_order.differs(0), total.get(), following))
        total.set(following)
    with code.when(has_order.differs(0)), code.count(0, count) as k:
        order.set_word(code.function("umin", taken(k, 1), count - 1), k)


def _rank(code: Code, count: Value, target: Value, buckets: Value, bounds: Value, starts: Value, order: Value) -> None:
    """Bounds that rise in one bucket are found by doubling the stride from the last one."""
    low, last_bucket, last_bound = code.variable(0), code.variable(-1), code.variable(0)
    with code.count(0, count) as k:
        bucket, bound = buckets.word(k), bounds.word(k)
        begin, end = starts.word(bucket), starts.word(bucket + 1)
        low.set(code.select(bucket.equals(last_bucket.get()) & (last_bound.get() <= bound), low.get(), begin))
        stride = code.variable(8)
        with code.forever() as leave_if:
            leave_if((probe := low.get() + stride.get()) > end)
            leave_if(order.word(probe - 1) >= bound)
            low.set(probe)
            stride.set(stride.get() * 2)
        with code.forever() as leave_if:
            stride.set(stride.get() >> 1)
            leave_if(stride.get().equals(0) | low.get().equals(end))
            probe = code.function("smin", low.get() + stride.get(), end)
            low.set(code.select(order.word(probe - 1) < bound, probe, low.get()))
        target.set_word(k, low.get() - begin)
        last_bucket.set(bucket)
        last_bound.set(bound)


def _corners(launch: Value, bases: Value, starts: Value, level: int, count: Value) -> list[Value]:
    """The target's address and the source's, so far along a level."""
    return [bases.word(k, PTR).at(starts.word(k) + count * launch.word(step_word(0, 3, level, k))) for k in (TARGET, 2)]


def _copy(code: Code, size: int, launch: Value, extents: Value, bases: Value, starts: Value) -> None:
    with code.count(0, extents.word(ROWS)) as row:
        code.call("memcpy", PTR, *_corners(launch, bases, starts, ROWS, row), extents.word(COLUMNS) * size)


def _clear(code: Code, size: int, launch: Value, extents: Value, bases: Value, starts: Value) -> None:
    step = launch.word(step_word(1, 2, ROWS, TARGET))
    with code.count(0, extents.word(ROWS)) as row:
        place = bases.word(TARGET, PTR).at(starts.word(TARGET) + row * step)
        code.call("memset", PTR, place, code.number(0, I32), extents.word(COLUMNS) * size)


def _transpose(code: Code, size: int, launch: Value, extents: Value, bases: Value, starts: Value) -> None:
    """A copy of form 2, which is contiguous along the rows, to a target that is contiguous along the columns."""
    strip = _STRIP_BYTES // size
    source_step, target_step = (launch.word(step_word(0, 3, *each)) for each in ((COLUMNS, 2), (ROWS, TARGET)))
    columns, rows, prefetches = extents.word(COLUMNS), extents.word(ROWS), launch.word(Launch.PREFETCHES).differs(0)

    def tile(target: Value, source: Value, side: int) -> None:
        with code.when(prefetches, likely=False):
            for k in range(side):  # the rows of the source are too far apart for the processor to guess
                code.prefetch(source.at(source_step * (strip + k) + (side * size - 1)))
        lines = [source.at(source_step * k).load(f"i{8 * size}", side) for k in range(side)]
        for _ in range(side.bit_length() - 1):
            pairs = list(zip(lines[: side // 2], lines[side // 2 :], strict=True))
            woven = [[half + k // 2 + k % 2 * side for k in range(side)] for half in (0, side // 2)]
            lines = [a.shuffled(picks, b) for a, b in pairs for picks in woven]
        for k, line in enumerate(lines):
            target.at(target_step * k).store(line)

    # The largest square that fits. At an edge it steps back, and copies some entries twice.
    with code.cases() as end:
        for side in [side for side in (16, 8, 4, 1) if side * size <= VECTOR_BYTES]:
            with (
                code.when((rows >= side) & (columns >= side), end),
                code.count(0, extents.word(TERMS)) as plane,
                code.count(0, columns, strip) as first,
                code.count(0, rows, side) as row,
                code.count(first, code.function("smin", first + strip, columns), side) as column,
            ):
                target, source = _corners(launch, bases, starts, TERMS, plane)
                top, left = code.function("smin", row, rows - side), code.function("smin", column, columns - side)
                tile(target.at(top * target_step + left * size), source.at(top * size + left * source_step), side)
