"""The Python function that runs lowered steps: it checks and computes the sizes, allocates, and starts the loops.

One serves every call with the same ranks and dtypes. It raises NotCompiled for a call that is left to `evaluate`.
"""

import itertools
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opsem.compiler.bodies import Access, Writer
from opsem.compiler.builder import Builder, Update
from opsem.compiler.nests import BYTE, Outline, Plan, Role, Segment
from opsem.compiler.shorthands import extent, without
from opsem.compiler.statics import Float, Statics, product
from opsem.compiler.steps import (
    Assume,
    Constant,
    Each,
    Fetch,
    Loop,
    Mode,
    Packing,
    Powers,
    Repeat,
    Result,
    Sort,
    Step,
    Terms,
    every_step,
)
from opsem.reference.dtypes import Array, DType
from opsem.reference.patterns import new_axis
from opsem.reference.runtime.tensors import room_for_parts
from opsem.spec.terms import ONE, ZERO, Kind, Term, const
from opsem.spec.traces import Trace

FAILED = "the data breaks a requirement, or is beyond 64-bit integers or what the loops assume"
KERNEL_LOOPS = 2
"""A record has at least so many levels."""


class Target(NamedTuple):
    """What a back end gives the host."""

    plan: Callable[..., Plan]
    update: Update
    empty: Callable[..., Any]
    uploaded: Callable[..., Any]
    downloaded: Callable[..., Array]
    sort: Callable[..., None]
    """Takes the parts of a `Sort` in order."""
    zeros: Any = None
    unplanned: Any = None
    """Given a segment's outlines, a function that takes the records and the arrays, temporaries included."""
    small: int = 0
    """A segment with fewer points is run by that."""


def _listed(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _is_zero(term: Term) -> bool:
    return _is_zero(term.args[0]) if term.kind is Kind.CAST else term in (ZERO, const(0.0))


def _fitting(out: Any, shape: tuple[int, ...], dtype: DType, maker: Any) -> Any:
    if out.shape != shape or out.dtype != dtype:
        return maker(shape, dtype)
    if maker is np.zeros:
        out.reshape(-1).view(BYTE).fill(0)
    return out


def _targets(step: Step) -> Terms:
    """The buffers that must be there before a step runs."""
    if isinstance(step, Sort):
        return [buffer for buffer in (step.starts, step.order, step.places) if buffer]
    if isinstance(step, Each):
        return step.targets
    return [step.target] if isinstance(step, Loop) and step.target else []


def _mentions(steps: Iterable[Step]) -> Counter[Term]:
    """How many of the steps mention each variable, without the steps inside them."""
    found = Counter[Term]()
    for step in steps:
        found.update({free for part in leaves([*vars(step).values()]) if isinstance(part, Term) for free in part.free})
    return found


def leaves(value: Any) -> list[Any]:
    return [leaf for each in value for leaf in leaves(each)] if type(value) in (list, tuple) else [value]


def _order(loop: Loop, accesses: Sequence[Access]) -> Terms:
    """The axes from the innermost outwards, as suits contiguous arrays."""

    def distance(axis: Term) -> int:
        return sum(
            k for each in accesses for k, coordinate in enumerate(each.coordinates[::-1]) if axis in coordinate.free
        )

    if loop.stop or loop.mode is Mode.SCAN:
        first = (loop.stop or loop.over)[0]
        return first, *without(loop.axes[::-1], [first])
    return sorted(loop.axes, key=lambda axis: (_is_unlikely(axis), distance(axis), -loop.axes.index(axis)))


def _is_unlikely(axis: Term) -> bool:
    """Whether it is a sum's axis over what was broadcast, which most often has one point."""
    return extent(axis).kind is Kind.WHERE and ONE in extent(axis).args[1:]


class Host(Statics):
    def __init__(self, trace: Trace, lowered: Builder, target: Target) -> None:
        self.parameters = {each.name: f"a{k}" for k, each in enumerate(trace.definition.parameters)}
        super().__init__(lowered, {given: self.parameters[given.payload] for given in trace.variables})
        self.scope |= target._asdict()
        self.scope |= {"fitting": _fitting, "room": room_for_parts, "np": np, "itertools": itertools}
        self.target, self.is_tuple = target, trace.is_tuple
        self.results = {result.buffer: result for result in lowered.results}
        self.pieces = {each.buffer: self.fresh() for each in lowered.results if each.packing is Packing.PIECES}
        steps = list(every_step(lowered.steps))
        self.users = _mentions(steps)
        checks = [k for k, step in enumerate(steps) if isinstance(step, Loop) and step.mode is Mode.CHECK]
        self.unchecked = _mentions(steps[: max(checks, default=0)])
        """The buffers that are written before the last check, and so must not be a caller's `out`."""

    def function(self) -> Any:
        """It takes a value for each of the operator's parameters, and then `out`."""
        for name in self.pieces.values():
            self.write(f"{name} = []")
        self._steps(self.lowered.steps)
        results = [*map(self._result, self.lowered.results)]
        self.write(f"return {_listed(results) if self.is_tuple else results[0]}")
        header = f"def host{_listed([*self.parameters.values(), 'out=None'])}:"
        exec(compile("\n".join([header, *self.lines]), "<opsem host>", "exec"), self.scope)
        return self.scope["host"]

    def _result(self, result: Result) -> str:
        if result.packing is Packing.PIECES:
            return self.pieces[result.buffer]
        array = self.names[result.buffer]
        if result.packing is Packing.WHOLE:
            return array
        if result.sort:
            starts = f"downloaded({self.names[result.sort.starts]})[:-2].tolist()"
            return f"[{array}[a:b] for a, b in itertools.pairwise({starts})]"
        self.write(f"room({array}.shape[0])")
        return f"[{array}[k, ...] for k in range({array}.shape[0])]"

    def _steps(self, steps: Sequence[Step]) -> None:
        """Loops wait for each other, to be started together."""
        waiting: list[Loop] = []
        for step in steps:
            if isinstance(step, Loop):
                waiting.append(step)
            elif isinstance(step, Assume):
                self.require(step.predicate, step.reason)
            elif isinstance(step, Powers):
                bits = self.names[step.length] = self.let(f"max({self.value(step.most)}, 0).bit_length()")
                self.names[step.target] = self.let(f"uploaded(1 << np.arange({bits} - 1, -1, -1))")
            elif isinstance(step, Constant):
                numbers = f"{'itertools.accumulate' * step.is_summed}({self.each(step.length, step.function)})"
                self.names[step.target] = self.let(f"uploaded(np.fromiter({numbers}, np.int64))")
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

    def _allocate(self, buffer: Term, maker: str = "empty") -> None:
        if buffer in self.names:
            return
        result, dtype = self.results.get(buffer), self.constant(self.lowered.dtypes[buffer])
        shape = self.sizes(self.lowered.buffers[buffer])
        if result and (wanted := self.sizes(result.shape)) != shape:
            self.decline_if(f"{product(*wanted)} != {product(*shape)}", "a size is negative")
            shape = wanted
        made = f"{maker}({_listed(shape)}, {dtype})"
        if result and result.packing is Packing.WHOLE and not self.is_tuple and buffer not in self.unchecked:
            made += f" if out is None else fitting(out, {_listed(shape)}, {dtype}, {maker})"
        name = self.names[buffer] = self.fresh()
        self.write(f"{name} = {made}")
        if buffer in self.pieces:
            self.write(f"{self.pieces[buffer]}.append({name})")

    def _segment(self, loops: list[Loop]) -> None:
        uses, writers, own = _mentions(loops), [], dict[Term, str]()
        scattered = [loop.target for loop in loops if loop.mode is Mode.UPDATE and loop.target in self.results]
        for loop in loops:
            for target in _targets(loop):
                if uses[target] == self.users[target] and target not in self.results:
                    element = str(self.lowered.dtypes[target].itemsize)
                    own[target] = self.let(product(element, *self.sizes(self.lowered.buffers[target])))
                elif self.target.zeros and target in scattered and target not in self.names and _is_zero(loop.value):
                    self._allocate(target, "zeros")  # the system's fresh pages cost little until they are touched
                    break
                else:
                    self._allocate(target)
            else:
                if loop.mode is Mode.FOLD and not loop.resumes:  # the fill also serves where it has no terms
                    first = self.lowered.neutral(loop.combine, loop.value.sort)
                    fill = Loop(Mode.ASSIGN, without(loop.axes, loop.over), first, loop.target, loop.index)
                    writers.append((Writer(fill, self), True))
                writers.append((Writer(loop, self), False))
        if writers:
            self._start(writers, own)

    def _start(self, writers: list[tuple[Writer, bool]], own: dict[Term, str]) -> None:
        """`own` has the bytes of each buffer that no other segment uses."""
        sources = dict.fromkeys(access.source for writer, _ in writers for access in writer.accesses)
        given, words = [source for source in sources if source and source not in own], list[str]()
        outlines = [
            Outline(each.body, self._record(each, [*given, *own], words), is_start) for each, is_start in writers
        ]
        pack = struct.Struct("".join("d" if isinstance(word, Float) else "q" for word in words)).pack
        records, arrays = self.let(f"{self.constant(pack)}{_listed(words)}"), [*map(self.value, given)]
        segment = Segment(outlines, self.target.plan, [self.lowered.dtype_of(source).itemsize for source in given])
        sides = "".join(f", {array}.shape, {array}.strides" for array in arrays)
        plan = f"{self.constant(segment.plan)}({records}, {_listed(own.values())}, out is not None{sides})"
        run = f"{plan}({_listed(arrays)})"
        if self.target.small:
            arrays += [f"empty({size}, {self.constant(BYTE)})" for size in own.values()]
            volumes = dict.fromkeys(product(*map(self.value, map(extent, each.loop.axes))) for each, _ in writers)
            is_small = " and ".join(f"{points} < small" for points in volumes)
            unplanned = self.constant(self.target.unplanned(outlines))
            run = f"{unplanned}({records}, {_listed(arrays)}) if {is_small} else {run}"
        self.decline_if(f"({run})", FAILED)

    def _record(self, writer: Writer, slots: Terms, words: list[str]) -> list[Role]:
        """Adds a loop's record to `words`."""
        loop, accesses, roles = writer.loop, writer.accesses, []
        axes = [*_order(loop, accesses)]
        if extent(writer.pieces) is not ONE:
            axes.insert(0, writer.pieces)
        axes += [new_axis(ONE, axes)] * (KERNEL_LOOPS - len(axes))
        words += map(str, (len(accesses), len(writer.words), len(axes), KERNEL_LOOPS, 0))
        words += [str(slots.index(access.source) if access.source else -1) for access in accesses]
        words += [access.steps.get(ONE, "0") for access in accesses] + writer.words
        for axis in axes:
            steps = [access.steps.get(axis, "0") for access in accesses]
            words += self.value(extent(axis)), *steps
            alone = frozenset(k for k, access in enumerate(accesses) if axis in access.alone)
            roles.append(Role(axis in loop.over, axis in (loop.stop or ())[:1], alone, steps))
        return roles
