"""Collects steps, and decides which scalars get a buffer of their own."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import count
from typing import Any, TypeVar

import numpy as np

from opsem.compiler.integers import add, extent, least, row_major, static_steps, times
from opsem.compiler.pieces import Cutter, mapped, shortened, varying_parts
from opsem.compiler.steps import (
    FETCHED,
    STATE,
    Assume,
    Buffer,
    Constant,
    Fetch,
    Loop,
    Mode,
    Packing,
    Result,
    Step,
    is_static,
    reads_data,
)
from opsem.reference.dtypes import INT64, INTEGERS, DType
from opsem.reference.patterns import Axis, axes_in, conjuncts, in_order, new_axis, read, tabulated
from opsem.reference.ranges import Ranges
from opsem.spec.simplify import minus, op, replace, rewrite
from opsem.spec.sorts import BOOL, INT, REAL, Sort, tensor_of
from opsem.spec.terms import ONE, TRUE, ZERO, Kind, Term, const, make, subterms, variable

T = TypeVar("T")

_DIVISIONS = (Kind.FLOORDIV, Kind.MOD)
_PLAIN_FUNCTIONS = ("abs", "maximum", "minimum", "finite_or_zero", "rounded", "bit_and")
_WORTH_HOISTING = 4


@lru_cache(maxsize=1 << 14)
def cost(term: Term) -> int:
    """Roughly the vector instructions that a scalar takes."""

    def own(part: Term) -> int:
        if part.kind is Kind.READ:
            return 1 + 4 * any(map(reads_data, part.args[1].args))
        if part.kind is Kind.MATH and part.payload not in _PLAIN_FUNCTIONS:
            return 12
        return 12 if part.kind in _DIVISIONS else 4 if part.kind is Kind.DIV else int(reads_data(part))

    parts = subterms([term], lambda part: not is_static(part))
    return sum(own(part) for part in parts if part.args and part.sort.is_scalar and not is_static(part))


def moved_sources(term: Term) -> set[Term] | None:
    """The buffers that a scalar picks from, if it does no arithmetic."""
    if term.kind is Kind.WHERE:
        a, b = map(moved_sources, term.args[1:])
        return None if a is None or b is None else a | b
    return {whole_of(term.args[0])} if term.kind is Kind.READ else set() if is_static(term) else None


def whole_of(source: Term) -> Term:
    """A buffer itself, or the list that it is a part of."""
    return source.args[0] if source.kind is Kind.AT else source


def has_state(term: Term) -> bool:
    return any(free.payload == STATE for free in term.free)


def canonical(axes: Sequence[Term]) -> list[Term]:
    return [make(Kind.VAR, INT, (), Axis(k, extent(axis))) for k, axis in enumerate(axes)]


def neutral(kind: Kind | None, sort: Sort, work: DType) -> Term:
    if kind is not Kind.MAX:
        number = 0 if kind is Kind.SUM else 1
        return TRUE if sort is BOOL else const(number if sort is INT else float(number))
    if sort is INT:
        return const(-(2**63))
    return const(float(np.iinfo(work).min) if work in INTEGERS else -math.inf)


class Builder:
    def __init__(self, ranges: Ranges, dtypes: Mapping[Term, DType], dtype: DType, work: DType) -> None:
        self.ranges, self.dtypes, self.dtype, self.work = ranges, dict(dtypes), dtype, work
        self.buffers: dict[Term, Buffer] = {}
        self.steps: list[Step] = []
        self.results: list[Result] = []
        self.foreign: set[Term] = set()
        """Buffers whose memory may not be ours to hand out."""
        self.positions: set[Term] = set()
        """Axes that will become the static position of an `Each`."""
        self.is_nested = False
        """Whether the steps are in a `scope`, where no size may depend on data."""
        self._known: dict[Hashable, Any] = {}
        self._numbers = count()

    def value(self, term: Term) -> Term:
        """The same scalar, with no binder that the host cannot run."""
        raise NotImplementedError

    def remembered(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = compute()
        found: T = self._known[key]
        return found

    @contextmanager
    def scope(self) -> Iterator[tuple[list[Step], list[Term]]]:
        """Steps that run many times or not at all, and their buffers. Nothing outside may use those."""
        saved, before = (self.steps, self._known, self.is_nested), len(self.buffers)
        own: list[Term] = []
        self.steps, self._known, self.is_nested = [], dict(self._known), True
        yield self.steps, own
        own += list(self.buffers)[before:]
        self.steps, self._known, self.is_nested = saved

    def symbol(self, name: str, sort: Sort) -> Term:
        return variable(f"{name}{next(self._numbers)}", sort)

    def dtype_for(self, sort: Sort) -> DType:
        return {BOOL: np.dtype(bool), INT: INT64, REAL: self.work}[sort]

    def neutral(self, kind: Kind | None, sort: Sort) -> Term:
        return neutral(kind, sort, self.work)

    def buffer(self, shape: Sequence[Term], sort: Sort, dtype: DType | None = None) -> Term:
        made = Buffer(tuple(map(self.size, shape)), self.dtype_for(sort) if dtype is None else dtype)
        name = self.symbol("buffer", tensor_of(sort))
        self.buffers[name], self.dtypes[name] = made, made.dtype
        return name

    def constant(self, length: Term, entry: Callable[[Term], Term]) -> Term:
        """A vector of static integers."""
        axis = new_axis(length, ())
        value = tabulated([axis], entry(axis))

        def compute() -> Term:
            target = self.buffer([length], INT)
            self.steps.append(Constant(target, value))
            self.foreign.add(target)
            return target

        return self.remembered(("constant", value), compute)

    def fetched(self, buffer: Term) -> Term:
        def compute() -> Term:
            symbol = self.symbol(FETCHED, buffer.sort)
            self.steps.append(Fetch(buffer, symbol))
            return symbol

        return self.remembered(("fetched", buffer), compute)

    def size(self, term: Term) -> Term:
        """An integer without axes, as a static one."""
        if not reads_data(term):
            return term
        if term.kind in (Kind.ADD, Kind.MUL):
            return op(term.kind, *map(self.size, term.args))
        value = self.value(term)
        return read(self.fetched(self.table([], value, is_own=True)), []) if reads_data(value) else value

    def assume(self, truth: Term, reason: str) -> None:
        self.steps += [Assume(truth, reason)] * (truth is not TRUE)

    def assume_within(self, work: Term, allowed: Term, reason: str) -> None:
        self.assume(op(Kind.LE, self.size(work), add(self.size(allowed), const(1 << 16))), reason)

    def table(self, axes: Sequence[Term], value: Term, dtype: DType | None = None, is_own: bool = False) -> Term:
        """A buffer with a lowered scalar's values along some axes. Unless it is to be `is_own`, it may be an input."""
        own = canonical(axes)
        value = self.ranges.pruned(replace(value, dict(zip(axes, own, strict=True))))
        if dtype is None:
            moved = {self.dtypes[source] for source in moved_sources(value) or ()} if value.sort is REAL else set()
            dtype = moved.pop() if len(moved) == 1 else self.dtype_for(value.sort)
        if value.kind is Kind.READ and value.args[1].args == tuple(own) and self.dtypes.get(value.args[0]) == dtype:
            source = value.args[0]
            is_whole = self.shape_of(source) == tuple(self.size(extent(axis)) for axis in own)
            if is_whole and (source in self.buffers or not is_own):
                return source
        return self.remembered(("table", *own, value, dtype), lambda: self.filled(own, value, dtype))

    def filled(self, axes: Sequence[Term], value: Term, dtype: DType | None = None) -> Term:
        target = self.buffer([extent(axis) for axis in axes], value.sort, dtype)
        self.loop(Loop(Mode.ASSIGN, tuple(axes), value, target, tuple(axes)))
        return target

    def stored(self, value: Term) -> Term:
        axes = in_order(axes_in(value))
        return read(self.table(axes, value), axes)

    def shape_of(self, buffer: Term) -> tuple[Term, ...]:
        return self.buffers[buffer].shape

    def loop(self, loop: Loop) -> None:
        for axis in [axis for axis in loop.axes if reads_data(extent(axis))]:
            loop = shortened(loop, axis, self.size(extent(axis)))
        loop = mapped(loop, self.unflattened)
        for piece in Cutter(self.ranges, lambda each: self.neutral(each.combine, each.value.sort)).pieces(loop):
            self.steps.append(self._hoisted(self._trimmed(piece)) if isinstance(piece, Loop) else piece)

    def _trimmed(self, loop: Loop) -> Loop:
        """A fold under a mask `k <= i + c` ends at the last k that any i sees."""
        for axis in loop.over if loop.mode is Mode.FOLD else ():
            ends = [self.ranges.reach(test, axis) for test in conjuncts(loop.guard)]
            value = loop.value
            if loop.combine is Kind.MAX and value.kind is Kind.WHERE and axis not in axes_in(value.args[2], loop.guard):
                end = self.ranges.reach(value.args[0], axis)
                ends.append(end and add(end, ONE))  # the points from there on are alike, and a maximum needs only one
            if end := next(filter(None, ends), None):
                loop = shortened(loop, axis, least(extent(axis), end))
        return loop

    def _hoisted(self, loop: Loop) -> Loop:
        tables = self.invariants([loop.value, loop.guard, *loop.index], loop.axes)
        return mapped(loop, lambda term: rewrite(term, tables))

    def invariants(self, terms: Sequence[Term], axes: Sequence[Term]) -> dict[Term, Term]:
        """What is costly and the same along some axis is computed once. Gives the read that stands for each."""
        spanned = sum(extent(axis) is not ONE for axis in axes)

        def is_ready(term: Term) -> bool:
            is_apart = term.sort.is_scalar and len(axes_in(term)) < spanned and not has_state(term)
            return is_apart and cost(term) >= _WORTH_HOISTING * (1 + (term.sort is BOOL))

        parts = subterms(terms, lambda part: not (is_ready(part) or is_static(part)))
        return {part: self.stored(part) for part in list(filter(is_ready, parts))}

    def unflattened(self, term: Term) -> Term:
        """What depends on several axes only through the digits of one position is laid out along that position."""
        for part in varying_parts(term):
            if part.kind in _DIVISIONS and is_static(part.args[1]) and len(axes_in(part)) > 1:
                steps = static_steps(part.args[0]) or {}
                is_sparse = any(step.kind is Kind.CONST and abs(step.payload) > 1 << 12 for step in steps.values())
                ends = self.ranges.ends(part.args[0]) if steps and not is_sparse else None
                if ends and (found := self._along(term, part.args[0], *ends)) is not term:
                    return self.unflattened(found)
        return term

    def _along(self, term: Term, position: Term, low: Term, high: Term) -> Term:
        line = new_axis(add(minus(high, low), ONE), axes_in(term))
        first, digits = in_order(axes_in(position))[0], axes_in(position)

        def along(part: Term) -> Term | None:
            if part.sort is not REAL and part.kind is not Kind.READ:
                return None
            moved = rewrite(part, {position: add(low, line)})
            return moved if moved is not part and digits.isdisjoint(moved.free) and not has_state(part) else None

        tables = {}
        for part in subterms([term], lambda part: not digits.isdisjoint(part.free) and along(part) is None):
            if not digits.isdisjoint(part.free) and (moved := along(part)):
                kept = in_order(axes_in(moved) - {line} | {first})
                whole = times(*map(extent, digits))
                sources = [each.args[1] for each in varying_parts(moved) if each.kind in _DIVISIONS]
                period = times(*[size for size in dict.fromkeys(sources) if is_static(size)])
                self.assume_within(extent(line), times(const(4), add(whole, period)), "a flat position is sparse")
                table = self.table([line if axis is first else axis for axis in kept], moved, is_own=True)
                tables[part] = read(table, [minus(position, low) if axis is first else axis for axis in kept])
        return rewrite(term, tables)

    def kept(self, axes: Sequence[Term], value: Term, dtype: DType, packing: Packing = Packing.WHOLE) -> Result:
        """A result with a lowered scalar's values. A buffer that already holds them becomes that result."""
        value = self.unflattened(self.ranges.pruned(value))
        is_free = value.kind is Kind.READ and all(value.args[0] is not result.buffer for result in self.results)
        is_there = is_free and self._is_flat_copy(value, axes) and self.dtypes[value.args[0]] == dtype
        buffer = value.args[0] if is_there and value.args[0] not in self.foreign else self.filled(axes, value, dtype)
        return Result(buffer, tuple(self.size(extent(axis)) for axis in axes), packing)

    def _is_flat_copy(self, value: Term, axes: Sequence[Term]) -> bool:
        """Whether a scalar reads all of a buffer of ours, in row-major order."""
        if value.kind is not Kind.READ or value.args[0] not in self.buffers:
            return False
        shape, sizes = self.shape_of(value.args[0]), [self.size(extent(axis)) for axis in axes]
        gap = minus(row_major(value.args[1].args, shape), row_major(axes, sizes))
        gap = replace(gap, {axis: ZERO for axis in axes if extent(axis) is ONE})
        return gap is ZERO and times(*shape) is times(*sizes)
