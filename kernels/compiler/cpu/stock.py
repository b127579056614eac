"""The kernels that come from no scalar term: the counting sort, the search in its buckets, and transposition."""

from __future__ import annotations

from opsem.kernels.compiler.cpu.ir import I1, PTR, Code, Value
from opsem.kernels.compiler.cpu.memory import first_lanes, masked_load, masked_store
from opsem.kernels.compiler.cpu.records import COLUMNS, ROWS, TARGET, TILES, Form, Launch, Sorting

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
    for size, side in TILES.items():
        with code.define(f"transpose{size}", *_SIGNATURE) as arguments:
            _transpose(code, size, side, *arguments)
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


def _transpose(code: Code, size: int, side: int, launch: Value, extents: Value, bases: Value, starts: Value) -> None:
    """A copy of form 2, which is contiguous along the rows, to a target that is contiguous along the columns."""
    levels, block = Launch.WORDS + 3 * Form.WORDS + 1, _STRIP_BYTES // size
    source_step, target_step = launch.word(levels + 4 * COLUMNS + 2), launch.word(levels + 4 * ROWS + TARGET)
    target, source = (bases.word(k, PTR).at(starts.word(k)) for k in (TARGET, 2))
    columns, rows, kind = extents.word(COLUMNS), extents.word(ROWS), f"i{8 * size}"

    def tile(row: Value, column: Value, height: Value | None, width: Value | None) -> None:
        corner = source.at(row * size + column * source_step)
        if height and width:
            places = [corner.at(code.function("smin", width - 1, k) * source_step) for k in range(side)]
            lines = [masked_load(place, first_lanes(height, side), kind) for place in places]
        else:
            for k in range(side):  # the rows of the source are too far apart for the processor to guess
                code.prefetch(corner.at(source_step * (block + k) + (side * size - 1)))
            lines = [corner.at(source_step * k).load(kind, side) for k in range(side)]
        for _ in range(side.bit_length() - 1):
            pairs = list(zip(lines[: side // 2], lines[side // 2 :], strict=True))
            woven = [[half + k // 2 + k % 2 * side for k in range(side)] for half in (0, side // 2)]
            lines = [a.shuffled(picks, b) for a, b in pairs for picks in woven]
        for k, line in enumerate(lines):
            place = target.at((row + k) * target_step + column * size)
            if height and width:
                with code.when(height > k):
                    masked_store(place, line, first_lanes(width, side))
            else:
                place.store(line)

    with code.count(0, columns, block) as first, code.count(0, rows, side) as row:
        with code.count(first, code.function("smin", first + block, columns), side) as column, code.cases() as end:
            height, width = code.function("smin", rows - row, side), code.function("smin", columns - column, side)
            with code.when((height + width).equals(2 * side), end):
                tile(row, column, None, None)
            tile(row, column, height, width)
