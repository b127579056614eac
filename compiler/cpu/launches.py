"""The words of a launch: which level of a nest goes where in its kernel, and how it should treat the caches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opsem.compiler.bodies import DEPTH, TARGET
from opsem.compiler.cpu import runtime
from opsem.compiler.cpu.arrangements import Arrangement, Order, ordered
from opsem.compiler.cpu.records import BLOCK, FAR_BYTES, Access, Form, Launch, access, pattern
from opsem.compiler.cpu.schedule import Cut
from opsem.compiler.nests import Nest, is_copy, is_zeros, levels
from opsem.compiler.steps import Mode, NotCompiled

CACHED_BYTES = 3 << 24
"""A group whose arrays together are smaller may find them in the last level of cache, and leaves them there."""
STREAMED_ROW = 1 << 13
"""The result of a larger one goes round the cache, if it is a copy or its rows are this long."""
FEW_STREAMS = 4
"""The processor follows so many rows at once, if each gives a little in turn."""
SHORT_RUN, AHEAD_BYTES = 1 << 11, 1 << 12
"""A far operand is prefetched if it is read in runs shorter than this, and so far ahead."""


def launch(nest: Nest, cuts: Sequence[Cut], traffic: int, kept: list[object]) -> list[int]:
    """`traffic` is the size of the group's arrays. The tables that the words point to are added to `kept`."""
    flat = nest.flat()
    for start, steps in flat:
        if abs(start) + sum([abs(step) * extent for step, extent in zip(steps, nest.extents, strict=True)]) >> 62:
            raise NotCompiled("an index does not fit 64 bits")
    one_slice = replace(nest, extents=nest.without(cuts[1].axis)) if len(cuts) > 1 else nest
    axis, chunk = (cuts[0].axis, cuts[0].chunk) if cuts else (None, 0)
    order = ordered(nest, levels(one_slice, flat, axis, chunk) if nest.mode else [])
    way, every = order.way, [order.way.columns, order.rows, order.terms, *order.outer]
    words = [0] * Launch.WORDS
    words += [each[0].strides[each[1]] if type(each) is tuple else each for each in nest.parameters]
    words[Launch.KERNEL], words[Launch.FORMS], words[Launch.FORMS_AT] = nest.kernel, len(flat), len(words)
    words[Launch.LEVELS], words[Launch.CUT] = len(every), -1
    words[Launch.IS_ALONG], words[Launch.STEP] = way.columns.is_over, way.step(nest)
    words[Launch.PACKED] = way.packed.extent if way.packed else 1
    words[Launch.RECIPROCAL] = (1 << 32) // way.step(nest) + 1
    for form, (start, steps) in enumerate(flat):
        table, address = pattern(*way.shape(nest, form))
        kept.append(table)
        own = _form(nest, form, nest.resumes if form == DEPTH else start, steps, cuts)
        own[Form.PATTERN] = address
        if (view := nest.places[form].view) and view.size >= FAR_BYTES and way.columns.steps[form]:
            own[Form.AHEAD] = 0 if form in nest.steered else _ahead(nest, form, order, traffic < CACHED_BYTES)
            is_chosen = form in nest.steered and way.columns.share * nest.sizes[form] < SHORT_RUN
            words[Launch.PREFETCHES] |= own[Form.AHEAD] != 0 or is_chosen or (nest.is_transposition and form != TARGET)
        words += own
    if nest.mode and not (nest.is_transposition or nest.is_product):
        _tune(nest, order, traffic, words)
    for k, level in enumerate(every):
        if level.chunk:
            words[Launch.CUT], words[Launch.CHUNK] = k, level.chunk
            words[Launch.SHIFT] = nest.shift(cuts[0].axis) * level.chunk // chunk
        if k and level.is_over:
            level.steps[DEPTH] = 1
        words += [level.extent, *level.steps]
    words[Launch.SIZE] = len(words)
    return words


def _form(nest: Nest, form: int, start: int, steps: Sequence[int], cuts: Sequence[Cut]) -> list[int]:
    words, view = [0] * Form.WORDS, nest.places[form].view
    words[Form.START] = start
    if view:
        assert view.slot is not None
        low, words[Form.SPAN] = view.reach()
        words[Form.SLOT], words[Form.BASE], words[Form.START] = view.slot, view.offset + low, start - low
        words[Form.THREAD_STEP] = view.thread_step
    for k, cut in enumerate(() if view and view.thread_step else cuts):
        is_partial = form == TARGET and cut.axis in nest.over  # its first dimensions count the tasks
        words[(Form.TASK_STEP, Form.SLICE_STEP)[k]] = (
            view.strides[k] if view and is_partial else steps[cut.axis] * cut.chunk
        )
    return words


def _ahead(nest: Nest, form: int, order: Order, is_cached: bool) -> int:
    """From an entry to one that is read a little later, or 0 if the processor fetches that in time by itself."""
    columns, size = order.way.columns, nest.sizes[form]
    step, following = columns.steps[form], order.terms if order.terms.extent > 1 else order.rows
    is_across, run = order.terms.extent > 1 and not columns.is_over, abs(step) * columns.share
    if form == TARGET and (nest.mode is Mode.FOLD or run >= STREAMED_ROW):
        return 0
    if is_across and order.terms.extent <= FEW_STREAMS and run >= SHORT_RUN:
        return 0
    is_one_stream = step == size and following.steps[form] == run and SHORT_RUN <= run <= BLOCK * nest.lanes * size
    if is_across and not (is_one_stream and is_cached):
        return following.steps[form] * -(-AHEAD_BYTES // min(run, abs(step) * BLOCK * nest.lanes))
    if nest.cost >= 12:  # a costly loop leaves the processor time for it
        return 0
    if following.extent > 1 and run < (SHORT_RUN if is_cached else 8 * SHORT_RUN):
        return following.steps[form] * -(-AHEAD_BYTES // run)
    return AHEAD_BYTES * (columns.is_over and step > 0 and not is_cached)


def _is_tight(nest: Nest, way: Arrangement, form: int) -> bool:
    how = access(*way.shape(nest, form))[0]
    if form in nest.steered:
        return how is Access.PLAIN and not way.packed and not any(way.columns.steps[k] for k in nest.steered[form])
    if form == TARGET:
        return how is Access.PLAIN or nest.mode is Mode.FOLD
    return how in (Access.PLAIN, Access.SAME) and nest.places[form].is_inside(nest.extents)


def _tune(nest: Nest, order: Order, traffic: int, words: list[int]) -> None:
    way, columns, view, size = order.way, order.way.columns, nest.places[TARGET].view, nest.sizes[TARGET]
    # What goes through a block on the stack should stay in the first level of cache.
    forms = [k for k, place in enumerate(nest.places) if place.view and columns.steps[k]]
    is_plain = nest.mode is not Mode.UPDATE and all(access(*way.shape(nest, k))[0] is Access.PLAIN for k in forms)
    vectors = BLOCK if is_plain else BLOCK // 4
    streams = 1 if columns.is_over else order.terms.extent
    if traffic >= FAR_BYTES and streams <= FEW_STREAMS and nest.mode is not Mode.UPDATE and not nest.steered:
        # Small blocks keep every stream from memory going.
        vectors = BLOCK if is_plain and streams == 1 else BLOCK // 8
    words[Launch.MOST_COLUMNS] = way.step(nest) * vectors
    if columns.share <= 32 * way.step(nest) and nest.volume:
        words[Launch.IS_TIGHT] = all(_is_tight(nest, way, k) for k, place in enumerate(nest.places) if place.view)
    if nest.mode is Mode.UPDATE:
        is_near = 0 < access(*way.shape(nest, TARGET))[1] <= 3 * nest.lanes // 8
        words[Launch.IS_WINDOWED] = is_near and nest.places[TARGET].is_inside(nest.extents)
    if nest.stop:
        words[Launch.STOPS] = nest.stop[0] in (columns if columns.is_over else order.terms).axes
    is_long = columns.steps[TARGET] == size and columns.share * size >= 2048 and not way.packed
    if nest.mode is Mode.ASSIGN and view and is_long:
        is_run = is_copy(nest) and columns.steps[2] == size and nest.places[2].is_inside(nest.extents)
        is_large = traffic >= CACHED_BYTES and (is_run or columns.share * size >= STREAMED_ROW)
        words[Launch.ALIGNS], words[Launch.STREAMS] = True, is_large and not view.is_read
        if words[Launch.STREAMS]:  # to fetch a line would undo its streaming
            words[words[Launch.FORMS_AT] + Form.AHEAD] = 0
        if is_zeros(nest):
            words[Launch.KERNEL] = runtime.address(f"clear{size}")
        elif is_run and not words[Launch.STREAMS]:
            words[Launch.KERNEL] = runtime.address(f"copy{size}")
