"""The Python function that runs lowered steps: it checks and computes the sizes, allocates, and starts the loops.

One serves every call with the same ranks and dtypes. It raises NotCompiled for a call that is left to `evaluate`.
"""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from opsem.compiler.bodies import Access, Dimension, Number, Writer, word_size
from opsem.compiler.builder import neutral, whole_of
from opsem.compiler.integers import extent
from opsem.compiler.nests import Outline, Role, Segment
from opsem.compiler.statics import Statics
from opsem.compiler.steps import (
    Assume,
    Constant,
    Each,
    Fetch,
    Loop,
    Lowered,
    Mode,
    Packing,
    Repeat,
    Result,
    Sort,
    Step,
    every_step,
)
from opsem.reference.calls import Call
from opsem.reference.dtypes import FLOAT64, Array, DType
from opsem.reference.ranges import is_natural
from opsem.reference.runtime.tensors import room_for_parts
from opsem.spec.terms import ONE, TRUE, ZERO, Kind, Term, subterms

FAILED = "the data breaks a requirement, or is beyond 64-bit integers or what the loops assume"
KERNEL_LOOPS = 2
"""A record has at least so many levels."""


class Target(NamedTuple):
    """What a back end gives the host."""

    segment: Callable[[Sequence[Outline], Sequence[DType]], Segment]
    empty: Callable[[Any, DType], Any]
    uploaded: Callable[[Array], Any]
    downloaded: Callable[[Any], Array]
    sort: Callable[..., None]
    """Takes the parts of a `Sort` in order."""
    small: int = 0
    """A segment with fewer points is not planned. Its `run_small` takes the records, and the temporaries too."""


def _listed(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _product(factors: Iterable[str]) -> str:
    factors = [factor for factor in factors if factor != "1"]
    return "0" if "0" in factors else " * ".join(factors) or "1"


def _fitting(out: Any, shape: tuple[int, ...], dtype: DType) -> Array:
    return out if out.shape == shape and out.dtype == dtype else np.empty(shape, dtype)


def _targets(step: Step) -> list[Term]:
    """The buffers that must be there before a step runs."""
    if isinstance(step, Sort):
        return [buffer for buffer in (step.starts, step.order, step.places) if buffer]
    if isinstance(step, Each):
        return [buffer for inner in step.steps for buffer in _targets(inner) if buffer not in step.own]
    return [step.target] if isinstance(step, Loop) and step.target else []


def _mentions(step: Step) -> set[Term]:
    """Its buffers and other variables, without those of the steps inside it."""
    parts = [*vars(step).values(), *(step.index + (step.stop or ()) if isinstance(step, Loop) else ())]
    return {part for part in subterms(each for each in parts if isinstance(each, Term)) if part.kind is Kind.VAR}


def _order(loop: Loop, accesses: Sequence[Access]) -> list[Term]:
    """The axes from the innermost outwards, as suits contiguous arrays."""

    def distance(axis: Term) -> int:
        return sum(
            len(each.index) - 1 - k for each in accesses for k, steps in enumerate(each.coordinates) if axis in steps
        )

    if loop.stop or loop.mode is Mode.SCAN:
        first = loop.stop[0] if loop.stop else loop.over[0]
        return [first, *[axis for axis in reversed(loop.axes) if axis is not first]]
    return sorted(loop.axes, key=lambda axis: (_is_unlikely(axis), distance(axis), -loop.axes.index(axis)))


def _is_unlikely(axis: Term) -> bool:
    """Whether it is a sum's axis over what was broadcast, which most often has one point."""
    return extent(axis).kind is Kind.WHERE and ONE in extent(axis).args[1:]


class Host(Statics):
    def __init__(self, call: Call, lowered: Lowered, target: Target) -> None:
        self.parameters = {each.name: f"a{k}" for k, each in enumerate(call.trace.definition.parameters)}
        names = {given: self.parameters[given.payload] for given in call.trace.variables}
        ranks = dict(zip(call.trace.variables, call.layout, strict=True))
        super().__init__(names, ranks, lowered.dtype)
        self.scope |= {**target._asdict(), "fitting": _fitting, "room": room_for_parts, "pairwise": pairwise, "np": np}
        self.lowered, self.target, self.is_tuple = lowered, target, call.trace.is_tuple
        self.results = {result.buffer: result for result in lowered.results}
        self.pieces = {each.buffer: self.fresh() for each in lowered.results if each.packing is Packing.PIECES}
        self.shapes: dict[Term, list[str]] = {}
        steps = list(every_step(lowered.steps))
        self.users = Counter(each for step in steps for each in _mentions(step))
        checks = [k for k, step in enumerate(steps) if isinstance(step, Loop) and step.mode is Mode.CHECK]
        self.unchecked = {buffer for step in steps[: max(checks, default=0)] for buffer in _targets(step)}
        """The buffers that are written before the last check, and so must not be a caller's `out`."""

    def function(self, required: Term) -> Callable[..., Any]:
        """It takes a value for each of the operator's parameters, and then `out`."""
        self.require(required, "the sizes break a requirement")
        for name in self.pieces.values():
            self.write(f"{name} = []")
        self._steps(self.lowered.steps)
        results = [*map(self._result, self.lowered.results)]
        self.write(f"return {_listed(results) if self.is_tuple else results[0]}")
        header = f"def host({', '.join([*self.parameters.values(), 'out=None'])}):"
        exec(compile("\n".join([header, *self.lines]), "<opsem host>", "exec"), self.scope)
        function: Callable[..., Any] = self.scope["host"]
        return function

    def _result(self, result: Result) -> str:
        if result.packing is Packing.PIECES:
            return self.pieces[result.buffer]
        array = self.names[result.buffer]
        if result.packing is Packing.WHOLE:
            return array
        if result.sort:
            return f"[{array}[a:b] for a, b in pairwise(downloaded({self.names[result.sort.starts]})[:-2].tolist())]"
        self.write(f"room({array}.shape[0])")
        return f"[{array}[k, ...] for k in range({array}.shape[0])]"

    def _steps(self, steps: Sequence[Step]) -> None:
        """Loops wait for each other, to be started together."""
        waiting: list[Loop] = []
        for step in steps:
            if isinstance(step, Loop):
                waiting.append(step)
            elif isinstance(step, Assume):
                self.require(step.truth, step.reason)
            elif isinstance(step, Constant):
                self.names[step.target] = self.let(f"uploaded(np.array({self.value(step.value)}, np.int64))")
            else:
                self._segment(waiting)
                waiting = []
                for buffer in _targets(step):
                    self._allocate(buffer)
                self._step(step)
        self._segment(waiting)

    def _step(self, step: Sort | Fetch | Each | Repeat) -> None:
        if isinstance(step, Fetch):
            self.names[step.symbol] = self.let(f"downloaded({self.names[step.source]})")
        elif isinstance(step, Sort):
            self.decline_if(f"{self.value(step.buckets)} < 0", "a size is negative")
            self.write(f"sort{_listed(self.value(part) if part else 'None' for part in vars(step).values())}")
        elif isinstance(step, Each):
            self.write(f"room({self.value(step.count)})")
            with self.block(self._turns(step)):
                self._steps(step.steps)
        else:
            state, length = self.names[step.state], self.names[step.length] = self.fresh(), self.fresh()
            self.write(f"{state} = {self.names[step.first]}; {length} = {state}.shape[0]")
            with self.block(self._turns(step.turns)):
                self._steps(step.turns.steps)
                new = self.names[step.following]
                if step.settles:
                    is_same = f"downloaded({new}).tobytes() == downloaded({state}).tobytes()"
                    self.write(f"if {new}.shape[0] == {length} and {is_same}: break")
                self.write(f"{state} = {new}; {length} = {state}.shape[0]")

    def _turns(self, step: Each) -> str:
        self.names[step.position] = self.fresh()
        return f"for {self.names[step.position]} in range({self.value(step.count)})"

    def _sizes(self, terms: Iterable[Term]) -> list[str]:
        sizes = [(self.value(term), is_natural(term)) for term in terms]
        return [size if is_sure else self.let(f"{size} if {size} > 0 else 0") for size, is_sure in sizes]

    def _allocate(self, buffer: Term) -> None:
        if buffer in self.names:
            return
        result, dtype = self.results.get(buffer), self.constant(self.lowered.dtypes[buffer])
        shape = self.shapes[buffer] = self._sizes(self.lowered.buffers[buffer].shape)
        if result and (wanted := self._sizes(result.shape)) != shape:
            self.decline_if(f"{_product(wanted)} != {_product(shape)}", "a size is negative")
            shape = wanted
        made = f"empty({_listed(shape)}, {dtype})"
        if result and result.packing is Packing.WHOLE and not self.is_tuple and buffer not in self.unchecked:
            made += f" if out is None else fitting(out, {_listed(shape)}, {dtype})"
        self.names[buffer] = self.fresh()
        self.write(f"{self.names[buffer]} = {made}")
        if buffer in self.pieces:
            self.write(f"{self.pieces[buffer]}.append({self.names[buffer]})")

    def _dimension(self, source: Term, number: int, is_stride: bool) -> str:
        dtype, shape = self.lowered.dtypes[whole_of(source)], self.shapes.get(source)
        size = word_size(dtype)
        if shape is not None:
            return (
                self.let(_product([*shape[number + 1 :], str(dtype.itemsize // size)])) if is_stride else shape[number]
            )
        found = f"{self.let(self.value(source) + ('.strides' if is_stride else '.shape'))}[{number}]"
        if not is_stride:
            return self.let(found)
        if found not in self.names:
            self.decline_if(f"{self.let(found)} % {size}", "a stride is no multiple of the elements' size")
        return self.let(f"{self.let(found)} // {size}")

    def _offset(self, access: Access, axis: Term) -> str:
        """The step of an operand along an axis, or for ONE its first offset."""
        parts = [
            _product([self.value(steps[axis]), self._dimension(access.source, k, True) if access.source else "1"])
            for k, steps in enumerate(access.coordinates)
            if steps.get(axis, ZERO) is not ZERO
        ]
        return self.let(" + ".join(parts) or "0")

    def _started(self, loops: Iterable[Loop]) -> Iterator[tuple[Loop, bool]]:
        """A fold starts from a fill, which also serves where it has no terms."""
        for loop in loops:
            if loop.mode is Mode.FOLD and not loop.resumes:
                kept = tuple(axis for axis in loop.axes if axis not in loop.over)
                first = neutral(loop.combine, loop.value.sort, self.lowered.work)
                yield (
                    replace(
                        loop, mode=Mode.ASSIGN, axes=kept, value=first, combine=None, over=(), guard=TRUE, stop=None
                    ),
                    True,
                )
            yield loop, False

    def _segment(self, loops: Sequence[Loop]) -> None:
        if not loops:
            return
        uses = Counter(each for loop in loops for each in _mentions(loop))
        written = dict.fromkeys(loop.target for loop in loops if loop.target)
        own = [each for each in written if uses[each] == self.users[each] and each not in self.results]
        for buffer in written:
            if buffer in own:
                self.shapes[buffer] = self._sizes(self.lowered.buffers[buffer].shape)
            else:
                self._allocate(buffer)
        writers = [(Writer(loop, self.lowered), is_start) for loop, is_start in self._started(loops)]
        sources = dict.fromkeys(access.source for writer, _ in writers for access in writer.accesses)
        given = [source for source in sources if source and source not in own]
        outlines, words, volumes = [], list[tuple[str, str]](), dict[str, None]()
        for writer, is_start in writers:
            outlines.append(Outline(writer.body, self._record(writer, given + own, words), is_start))
            volumes[self.let(_product(self.value(extent(axis)) for axis in writer.loop.axes))] = None
        dtypes = [self.lowered.dtypes[buffer] for buffer in own]
        segment = self.constant(self.target.segment(outlines, dtypes))
        pack = self.constant(struct.Struct("".join(letter for letter, _ in words)).pack)
        records = self.let(f"{pack}{_listed(word for _, word in words)}")
        arrays, sizes = [*map(self.value, given)], [self.let(_product(self.shapes[buffer])) for buffer in own]
        run = f"{segment}.run({records}, {_listed(arrays)}, {_listed(sizes)}, out is not None)"
        if self.target.small:
            arrays += [f"empty({size}, {self.constant(dtype)})" for size, dtype in zip(sizes, dtypes, strict=True)]
            is_small = " and ".join(f"{volume} < small" for volume in volumes)
            run = f"{segment}.run_small({records}, {_listed(arrays)}) if {is_small} else {run}"
        self.decline_if(f"({run})", FAILED)

    def _record(self, writer: Writer, slots: list[Term], words: list[tuple[str, str]]) -> list[Role]:
        """Adds a loop's record to `words`, each with its letter for `struct`."""
        loop, accesses, levels, roles = writer.loop, writer.accesses, [], []
        if accesses[0].is_moved and (pieces := writer.dtype.itemsize // word_size(writer.dtype)) > 1:
            levels.append([str(pieces), *[str(int(access.is_moved)) for access in accesses]])
            roles.append(Role(moves=frozenset(range(len(accesses)))))
        for axis in _order(loop, accesses):
            steps = [self._offset(access, axis) for access in accesses]
            levels.append([self.value(extent(axis)), *steps])
            counts = [sum(axis in each for each in access.coordinates) for access in accesses]
            alone = frozenset(k for k, access in enumerate(accesses) if axis in access.index and counts[k] == 1)
            moves = frozenset(k for k, step in enumerate(steps) if step != "0")
            roles.append(Role(axis in loop.over, axis in (loop.stop or ())[:1], alone, moves))
        while len(levels) < KERNEL_LOOPS:
            levels.append(["1", *["0"] * len(accesses)])
            roles.append(Role())
        starts = [self._offset(access, ONE) for access in accesses]
        for k, access in enumerate(accesses):
            if not access.source and any(
                term not in (ZERO, ONE) for steps in access.coordinates for term in steps.values()
            ):
                ends = [f"abs({level[0]} * {level[1 + k]})" for level in levels]
                self.decline_if(f"abs({starts[k]}) + {' + '.join(ends)} >> 63", "an integer does not fit 64 bits")
        header = len(accesses), len(writer.words), len(levels), KERNEL_LOOPS, 0
        numbers = [slots.index(access.source) if access.source else -1 for access in accesses]
        words += [("q", str(word)) for word in (*header, *numbers, *starts)]
        words += map(self._word, writer.words)
        words += [("q", word) for level in levels for word in level]
        return roles

    def _word(self, word: Number | Dimension) -> tuple[str, str]:
        if isinstance(word, Dimension):
            return "q", self._dimension(word.source, word.number, word.is_stride)
        return "d" if word.dtype == FLOAT64 else "q", self.word(word)
