"""Collects steps, and decides which scalars get a buffer of their own."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace as changed
from functools import lru_cache, partial
from itertools import count
from typing import Any

import numpy as np

from opsem.compiler.pieces import DIVISIONS, Cutter, divisions, mapped, shortened, varying_parts
from opsem.compiler.shorthands import (
    add,
    at_most,
    axes_for,
    axes_of,
    both,
    extent,
    renamed,
    row_major,
    size_of,
    static_steps,
    times,
    volume,
    where,
    without,
)
from opsem.compiler.steps import (
    FETCHED,
    STATE,
    Assume,
    Axes,
    Constant,
    Each,
    Fetch,
    Loop,
    Mode,
    Packing,
    Powers,
    Result,
    Step,
    Terms,
    is_static,
    reads_data,
)
from opsem.reference.calls import Call
from opsem.reference.dtypes import INT64, INTEGERS, DType
from opsem.reference.patterns import axes_in, conjuncts, new_axis, read, solutions
from opsem.reference.ranges import Ranges
from opsem.spec import sorts
from opsem.spec.simplify import build, inside, lam, length, minus, op, replace, rewrite
from opsem.spec.sorts import BOOL, INT, REAL, tensor_of
from opsem.spec.terms import ONE, TRUE, ZERO, Kind, Term, const, subterms, variable

_PLAIN_FUNCTIONS = ("abs", "maximum", "minimum", "finite_or_zero", "rounded", "bit_and")
_WORTH_HOISTING = 4
_FREE_WORK = const(1 << 16)
"""So many points take less time than handing the call to `evaluate` would."""


@lru_cache(maxsize=1 << 14)
def cost(term: Term) -> int:
    """Roughly the vector instructions that a scalar takes."""

    def own(part: Term) -> int:
        if part.kind is Kind.READ:
            return 1 + 4 * reads_data(part.args[1])
        if part.kind in DIVISIONS or (part.kind is Kind.MATH and part.payload not in _PLAIN_FUNCTIONS):
            return 12
        return 4 if part.kind is Kind.DIV else reads_data(part)

    parts = subterms([term], lambda part: not is_static(part))
    return sum(own(part) for part in parts if part.args and part.sort.is_scalar and not is_static(part))


def constants_cast(term: Term) -> Term:
    """The host casts the constants of a choice."""
    if term.kind is Kind.CAST and term.args[0].kind is Kind.WHERE:
        test, *branches = term.args[0].args
        if all(map(is_static, branches)):
            return where(test, *[build(term.kind, term.sort, (branch,), term.payload) for branch in branches])
    return term


def has_state(term: Term) -> bool:
    return any(free.payload == STATE for free in term.free)


def canonical(axes: Terms) -> Axes:
    return axes_for(map(extent, axes))


def _as_scatter(loop: Loop) -> list[Loop]:
    """A map `where(key == axis, value, constant)` as a fill and its exceptions, which tests far fewer points."""
    choice = constants_cast(loop.value)
    if loop.mode is not Mode.ASSIGN or choice.kind is not Kind.WHERE or not is_static(choice.args[2]):
        return []
    condition, value, usual = choice.args
    for test in conjuncts(condition):
        for axis, key in solutions(test, loop.axes):
            if reads_data(key):
                guard = both(inside(key, extent(axis)), *without(conjuncts(condition), [test]))
                exceptions = changed(loop, mode=Mode.UPDATE, value=value, guard=guard)
                return [changed(loop, value=usual), mapped(exceptions, partial(replace, values={axis: key}), axis)]
    return []


class Builder:
    """The steps for all calls like one. `dtypes` has those of its tensor arguments, and gains those of the buffers."""

    def __init__(self, call: Call, dtypes: dict[Term, DType], work: DType, ranges: Ranges, update: Update) -> None:
        self.dtype, self.dtypes, self.work, self.ranges, self.update = call.dtype, dtypes, work, ranges, update
        self.ranks = dict(zip(call.trace.variables, call.layout, strict=True))
        self.buffers: dict[Term, Terms] = {}
        """The shapes of those that are no arguments."""
        self.steps: list[Step] = []
        self.results: list[Result] = []
        self.foreign: set[Term] = set()
        """Buffers whose memory may not be ours to hand out."""
        self.positions: set[Term] = set()
        """Axes that will become the static position of an `Each`."""
        self.is_nested = False
        """Whether the steps are inside an `Each`, where no size may depend on data."""
        self._known: dict[Hashable, Any] = {}
        self._numbers = count()

    def value(self, term: Term) -> Term:
        """The same scalar, with no binder that the host cannot run."""
        raise NotImplementedError

    def remembered[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = compute()
        found: T = self._known[key]
        return found

    @contextmanager
    def each(self, position: Term, turns: Term, *targets: Term) -> Iterator[Each]:
        """The steps inside run many times or not at all. Of their buffers, only the `targets` may be used outside."""
        inner: list[Step] = []
        self.steps.append(step := Each(position, self.size(turns), inner, targets))
        saved = self.steps, self._known, self.is_nested
        self.steps, self._known, self.is_nested = inner, dict(self._known), True
        yield step
        self.steps, self._known, self.is_nested = saved

    def symbol(self, name: str, sort: sorts.Sort = INT) -> Term:
        return variable(f"{name}{next(self._numbers)}", sort)

    def dtype_for(self, sort: sorts.Sort) -> DType:
        return {BOOL: np.dtype(bool), INT: INT64, REAL: self.work}[sort]

    def dtype_of(self, source: Term) -> DType:
        """Of a buffer, or of a part of a list."""
        return self.dtypes[source.args[0] if source.kind is Kind.AT else source]

    def moved_dtypes(self, term: Term) -> set[DType | None]:
        """Those of the buffers that a scalar picks from, and None if it does arithmetic."""
        if term.kind is Kind.WHERE:
            return set().union(*map(self.moved_dtypes, term.args[1:]))
        if term.kind is Kind.READ:
            return {self.dtype_of(term.args[0])}
        return set() if is_static(term) else {None}

    def neutral(self, kind: Kind | None, sort: sorts.Sort) -> Term:
        if kind is Kind.ALL:
            return TRUE
        dtype = self.dtype_for(sort)
        lowest = np.iinfo(dtype).min if dtype in INTEGERS else -math.inf
        number = lowest if kind is Kind.MAX else int(kind is Kind.PRODUCT)
        return const(number if sort is INT else float(number))

    def buffer(self, shape: Iterable[Term], sort: sorts.Sort = INT, dtype: DType | None = None) -> Term:
        name = self.symbol("buffer", tensor_of(sort))
        self.buffers[name] = tuple(map(self.size, shape))
        self.dtypes[name] = self.dtype_for(sort) if dtype is None else dtype
        return name

    def shape_of(self, buffer: Term) -> Terms:
        if buffer in self.buffers:
            return self.buffers[buffer]
        if buffer.sort.is_seq:
            return (length(buffer),)
        return tuple(self.ranges.named(size_of(buffer, const(k))) for k in range(self.ranks[buffer]))

    def constant(self, length: Term, element: Callable[[Term], Term], is_summed: bool = False) -> Term:
        """A vector of static integers."""
        function = lam(INT, element)

        def compute() -> Term:
            target = self.buffer([length])
            self.steps.append(Constant(target, length, function, is_summed))
            self.foreign.add(target)
            return target

        return self.remembered((length, function, is_summed), compute)

    def powers(self, most: Term) -> Term:
        """A vector of the powers of 2 that do not exceed a static integer, from the greatest down."""
        target = self.buffer([count := self.symbol("bits")])
        self.steps.append(Powers(target, count, most))
        return target

    def fetched(self, buffer: Term) -> Term:
        def compute() -> Term:
            symbol = self.symbol(FETCHED, buffer.sort)
            self.steps.append(Fetch(buffer, symbol))
            return symbol

        return self.remembered((FETCHED, buffer), compute)

    def size(self, term: Term) -> Term:
        """An integer without axes, as a static one."""
        if not reads_data(term):
            return term
        if term.kind in (Kind.ADD, Kind.MUL):
            return op(term.kind, *map(self.size, term.args))
        value = self.value(term)
        return read(self.fetched(self.table([], value, is_own=True)), []) if reads_data(value) else value

    def length(self, axis: Term) -> Term:
        return self.size(extent(axis))

    def assume(self, predicate: Term, reason: str) -> None:
        self.steps.append(Assume(predicate, reason))

    def assume_within(self, work: Term, factor: int, points: Term, reason: str) -> None:
        self.assume(at_most(self.size(work), add(times(const(factor), self.size(points)), _FREE_WORK)), reason)

    def table(self, axes: Terms, value: Term, dtype: DType | None = None, is_own: bool = False) -> Term:
        """A buffer with a lowered scalar's values along some axes. Unless it is to be `is_own`, it may be an input."""
        own = canonical(axes)
        value = self.ranges.pruned(renamed(value, axes, own))
        if dtype is None and value.sort is REAL and len(moved := self.moved_dtypes(value)) == 1:
            (dtype,) = moved
        if dtype is None:
            dtype = self.dtype_for(value.sort)
        if value.kind is Kind.READ and value.args[1].args == own:
            source = value.args[0]
            may_serve = source in (self.buffers if is_own else self.dtypes) and self.dtypes[source] == dtype
            if may_serve and self.shape_of(source) == tuple(map(self.length, own)):
                return source
        return self.remembered((own, value, dtype), lambda: self.filled(own, value, dtype))

    def filled(self, axes: Axes, value: Term, dtype: DType | None = None) -> Term:
        target = self.buffer(map(extent, axes), value.sort, dtype)
        self.loop(Loop(Mode.ASSIGN, axes, value, target, axes))
        return target

    def stored(self, value: Term) -> Term:
        return read(self.table(axes_of(value), value), axes_of(value))

    def loop(self, loop: Loop) -> None:
        for axis in loop.axes:
            if reads_data(extent(axis)):
                loop = shortened(loop, axis, self.length(axis))
        for piece in Cutter(self.ranges, self.assume).pieces(mapped(loop, self.unflattened)):
            tables = self.invariants([piece.value, piece.guard, *piece.index], piece.axes)
            piece = mapped(piece, partial(rewrite, changes=tables))
            if piece.mode is Mode.UPDATE:
                piece = self.update(self, piece)
            self.steps += _as_scatter(piece) or [piece]

    def invariants(self, terms: Terms, axes: Terms) -> dict[Term, Term]:
        """What is costly and the same along some axis is computed once. Gives the read that stands for each."""
        spanned = sum(extent(axis) is not ONE for axis in axes)

        def is_ready(term: Term) -> bool:
            is_apart = term.sort.is_scalar and len(axes_in(term)) < spanned and not has_state(term)
            if term.kind is Kind.READ and not any(map(reads_data, term.args[1].args[-1:])):
                return False  # a gathered row is read as quickly as its copy would be
            return is_apart and cost(term) >= _WORTH_HOISTING * (1 + (term.sort is BOOL))

        parts = subterms(terms, lambda part: not (is_ready(part) or is_static(part)))
        return {part: self.stored(part) for part in list(filter(is_ready, parts))}

    def unflattened(self, term: Term) -> Term:
        """What depends on several axes only through the digits of one position is laid out along that position."""
        for division in divisions(term):
            position = division.args[0]
            steps = static_steps(position) if len(axes_in(position)) > 1 else None
            if steps and not any(step.kind is Kind.CONST and abs(step.payload) > 1 << 12 for step in steps.values()):
                ends = self.ranges.ends(position)
                if ends and (found := self._along(term, position, *ends)) is not term:
                    return self.unflattened(found)
        return term

    def _along(self, term: Term, position: Term, low: Term, high: Term) -> Term:
        line, digits = new_axis(add(minus(high, low), ONE), axes_in(term)), axes_of(position)
        tables: dict[Term, Term] = {}

        def is_mixed(part: Term) -> bool:
            """Whether it needs the digits apart from their position. A part that does not gets its table."""
            if part.free.isdisjoint(digits) or part in tables:
                return False
            moved = rewrite(part, {position: add(low, line)})
            if (part.sort is not REAL and part.kind is not Kind.READ) or moved.free & {*digits} or has_state(part):
                return True
            period = times(*dict.fromkeys(each.args[1] for each in divisions(moved)))
            self.assume_within(extent(line), 4, add(volume(digits), period), "a flat position is sparse")
            axes = [line if axis is digits[0] else axis for axis in without(axes_of(part), digits[1:])]
            tables[part] = replace(read(self.table(axes, moved, is_own=True), axes), {line: minus(position, low)})
            return False

        list(subterms([term], is_mixed))
        return rewrite(term, tables)

    def padded(self, term: Term) -> Term:
        """A choice that sees some axes only through the positions of a sliding window is laid out along those."""
        reads = [part for part in varying_parts(term) if part.kind is Kind.READ and part.args[0] in self.dtypes]
        if term.kind is not Kind.WHERE or len(reads) != 1:
            return term
        (source, index), moved = reads[0].args, term
        lines, digits, sizes = dict[Term, Term](), set[Term](), []
        for position, size in zip(index.args, self.shape_of(source), strict=True):
            steps, ends = static_steps(position) or {}, self.ranges.ends(position)
            units = [axis for axis in axes_of(position) if steps.get(axis) is ONE]
            if ends and units and len(axes_in(position)) > 1:
                line = new_axis(add(minus(ends[1], ends[0]), ONE), axes_in(term, moved))
                lines[line] = minus(position, ends[0])
                moved = replace(moved, {units[0]: minus(add(units[0], line), lines[line])})
                digits |= axes_in(position)
                sizes.append(size)
        if not lines or moved.free & digits:
            return term
        self.assume_within(volume(lines), 4, add(volume(digits), times(*sizes)), "the windows are far apart")
        axes = [axis for axis in axes_of(moved) if axis not in lines] + [*lines]
        return replace(read(self.table(axes, moved, self.work), axes), lines)

    def kept(self, axes: Axes, value: Term, dtype: DType, packing: Packing = Packing.WHOLE) -> Result:
        """A result with a lowered scalar's values. A buffer that already holds them, in order, becomes that result."""
        value, sizes = self.unflattened(self.ranges.pruned(value)), [*map(self.length, axes)]
        buffer = value.args[0] if value.kind is Kind.READ else value
        if buffer in self.buffers and buffer not in self.foreign and self.dtypes[buffer] == dtype:
            shape = self.buffers[buffer]
            gap = minus(row_major(value.args[1].args, shape), row_major(axes, sizes))
            gap = replace(gap, {axis: ZERO for axis in axes if extent(axis) is ONE})
            if gap is ZERO and times(*shape) is times(*sizes):
                return Result(buffer, sizes, packing)
        return Result(self.filled(axes, value, dtype), sizes, packing)


type Update = Callable[[Builder, Loop], Loop]
"""How a target runs an UPDATE: it may add steps, and gives the last one."""
