"""Walks the steps with the sizes of one call, and hands their nests to a back end."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from opsem.compiler.bodies import TARGET, Description, Parameter
from opsem.compiler.facts import Facts, add, extent, static_steps
from opsem.compiler.nests import Coordinate, Nest, Place, View, is_copy
from opsem.compiler.steps import (
    Assume,
    Constant,
    Each,
    Fetch,
    Loop,
    Lowered,
    Mode,
    NotCompiled,
    Product,
    Rank,
    Repeat,
    Sort,
    Step,
    every_step,
)
from opsem.reference.dtypes import VALUES, Array, DType
from opsem.reference.patterns import axes_in, conjuncts
from opsem.reference.program import Program
from opsem.spec.sorts import REAL
from opsem.spec.terms import ONE, TRUE, Kind, Term

_MOST_TURNS = 1 << 14


def targets(step: Step) -> list[Term]:
    """The buffers that must be there before a step runs."""
    if isinstance(step, Sort):
        return [buffer for buffer in (step.starts, step.order, step.places) if buffer]
    if isinstance(step, Each):
        return [buffer for inner in step.steps for buffer in targets(inner) if buffer not in step.own]
    return [step.target] if isinstance(step, Loop | Product | Rank) and step.target else []


def factor_index(factor: Term) -> list[tuple[dict[Term, Term], bool]]:
    """The affine index at which a product reads one of its factors."""
    return [(static_steps(entry) or {}, True) for entry in factor.args[1].args]


def matrix_strides(step: Product, target: View) -> list[int]:
    """Of a product's target, with its rows as one dimension and its columns as another."""
    return [*target.strides[: len(step.batch)], target.strides[-1 - len(step.columns)], target.strides[-1]]


def _reaches(loop: Loop) -> Iterator[tuple[Term, Term]]:
    """Axes of a fold, each with a static bound from which on no point changes the result."""
    facts, value = Facts([]), loop.value
    for axis in loop.over if loop.mode is Mode.FOLD else ():
        yield from ((axis, end) for test in conjuncts(loop.guard) if (end := facts.reach(test, axis)))
        is_choice = loop.combine is Kind.MAX and value.kind is Kind.WHERE
        if is_choice and axis not in axes_in(value.args[2], loop.guard) and (end := facts.reach(value.args[0], axis)):
            yield axis, add(end, ONE)  # the points from there on are all alike, and a maximum needs only one


class Compiled:
    """Lowered steps, with the body of each loop and the programs for their static terms."""

    def __init__(self, lowered: Lowered) -> None:
        self.lowered, steps = lowered, list(every_step(lowered.steps))
        self.plain = {
            step: replace(step, mode=Mode.ASSIGN, combine=None, over=())
            for step in steps
            if isinstance(step, Loop) and step.mode is Mode.FOLD and step.guard is TRUE and not step.resumes
            if any(part.kind is Kind.WHERE for part in map(extent, step.over))
        }
        """For a fold over what was broadcast, the loop that serves when nothing was."""
        steps += self.plain.values()
        self.descriptions = {step: Description(step, lowered) for step in steps if isinstance(step, Loop)}
        self.results = {result.buffer: result for result in lowered.results}
        self.reaches = {loop: dict(_reaches(loop)) for loop in self.descriptions}
        self.statics = cache(self._statics)

    def _needs(self, step: Step) -> Iterator[Any]:
        for buffer in targets(step):
            yield from self.lowered.buffers[buffer].shape
            yield from self.results[buffer].shape if buffer in self.results else ()
        if isinstance(step, Loop):
            description = self.descriptions[step]
            yield from self._needs(self.plain[step]) if step in self.plain else ()
            yield from (*map(extent, step.axes), *self.reaches.get(step, {}).values())
            for access in description.accesses:
                yield from (term for steps, _ in access.coordinates for term in steps.values())
                yield from access.source.args[1:] if access.source else ()
            for parameter in description.parameters:
                if parameter.term and parameter.dtype:
                    yield self.named(parameter.term, parameter.dtype)
                    yield from [(parameter.term, "float64")] * parameter.is_compared
        elif isinstance(step, Product):
            yield from map(extent, (*step.batch, *step.rows, *step.columns, *step.inner))
            yield step.points
            for factor in (step.left, step.right):
                yield from (term for steps, _ in factor_index(factor) for term in steps.values())
                yield from factor.args[0].args[1:]
        elif isinstance(step, Sort):
            yield step.buckets
        elif isinstance(step, Constant | Assume):
            yield step.value if isinstance(step, Constant) else step.truth
        elif isinstance(step, Each | Repeat):
            yield step.count if isinstance(step, Each) else step.turns.count

    def named(self, term: Term, dtype: DType) -> Any:
        """A real is wanted in some dtype."""
        return (term, VALUES if dtype == self.lowered.dtype else dtype.name) if term.sort is REAL else term

    def _statics(self, steps: tuple[Step, ...]) -> tuple[list[Any], Program]:
        keys = list(dict.fromkeys(key for step in steps for key in self._needs(step)))
        terms: list[Term] = [key[0] if type(key) is tuple else key for key in keys]
        names: list[Any] = [key[1] if type(key) is tuple else None for key in keys]
        return keys, Program(list({free: None for term in terms for free in term.free}), terms, names)


class Planner(ABC):
    """A step is run by the method of its name. A back end adds those for Sort, Rank, Constant, Fetch and Product."""

    def __init__(self, compiled: Compiled) -> None:
        self.compiled, self.lowered = compiled, compiled.lowered
        self.known: dict[Any, Any] = {}
        self.views: dict[Term, Any] = {}
        self.constants: dict[Term, Array] = {}

    @abstractmethod
    def _allocate(self, buffer: Term) -> None:
        """Gives a buffer its view."""

    @abstractmethod
    def _add(self, loop: Loop, nest: Nest) -> None:
        """Appends a loop's nest to `_pending()`."""

    @abstractmethod
    def _pending(self) -> list[Any]:
        """The latest work, which may still be taken back."""

    def _run(self, steps: Sequence[Step]) -> None:
        """Static terms are computed together, up to each step that binds a symbol."""
        ends = [k + 1 for k, step in enumerate(steps) if isinstance(step, Fetch | Repeat)]
        for begin, end in pairwise([0, *ends, len(steps)]):
            if begin < end:
                keys, program = self.compiled.statics(tuple(steps[begin:end]))
                values = program.run(self.lowered.dtype, [self.known[given] for given in program.variables])
                self.known.update(zip(keys, values, strict=True))
            for step in steps[begin:end]:
                for buffer in targets(step):
                    if buffer not in self.views:
                        self._allocate(buffer)
                getattr(self, f"_{type(step).__name__.lower()}")(step)

    def _sizes(self, terms: Sequence[Term]) -> list[int]:
        return [max(self.known[term], 0) for term in terms]

    def view_of(self, source: Term) -> View:
        if source.kind is not Kind.AT:
            found: View = self.views[source]
            return found
        parts, position = self.views[source.args[0]], self.known[source.args[1]]
        return parts[position] if 0 <= position < len(parts) else View([0] * 64, [0] * 64, self.lowered.dtype)

    def place(
        self, source: Term | None, index: Sequence[tuple[dict[Term, Term], bool]], axes: dict[Term, int]
    ) -> Place:
        """`axes` numbers those that have more than one point."""
        known, coordinates = self.known, []
        for steps, is_whole in index:
            moves = {axes[axis]: known[step] for axis, step in steps.items() if axis in axes and known[step]}
            coordinates.append(Coordinate(known[steps[ONE]], moves, is_whole))
        return Place(self.view_of(source) if source else None, coordinates)

    def _loop(self, loop: Loop) -> None:
        sizes = {axis: self.known[axis.payload.extent] for axis in loop.axes}
        for axis, end in self.compiled.reaches.get(loop, {}).items():
            sizes[axis] = min(sizes[axis], self.known[end])
        if any(size <= 0 for axis, size in sizes.items() if loop.mode is not Mode.FOLD or axis not in loop.over):
            return
        if all(sizes[axis] == 1 for axis in loop.over):
            loop = self.compiled.plain.get(loop, loop)
        description, axes = (
            self.compiled.descriptions[loop],
            {a: k for k, a in enumerate(a for a in sizes if sizes[a] != 1)},
        )
        extents, body = [max(sizes[axis], 0) for axis in axes], description.body
        places = [self.place(access.source, access.coordinates, axes) for access in description.accesses]
        if description.accesses[TARGET].is_moved and (words := description.dtype.itemsize // body.sizes[TARGET]) != 1:
            for place, access in zip(places, description.accesses, strict=True):
                place.word_axis = len(extents) if access.is_moved else None
            extents.append(words)
        is_guarded = loop.mode is Mode.UPDATE and (body.guard, body.shift) != (None, None)
        if loop.target and not is_guarded and not places[TARGET].is_inside([n or 1 for n in extents]):
            raise NotCompiled("a loop would write outside its target")
        over = frozenset(axes[axis] for axis in loop.over if axis in axes)
        nest = Nest(loop.mode, 0, extents, places, body.sizes, [], body.lanes, over)
        nest.cost, nest.resumes = description.cost, loop.resumes
        nest.steered = description.steered
        nest.parameters = [self._parameter(each, nest) for each in description.parameters]
        if loop.stop and loop.stop[0] in axes:
            nest.stop = axes[loop.stop[0]], frozenset(axes[axis] for axis in axes_in(loop.stop[1]) if axis in axes)
        if 0 not in extents or (loop.mode is Mode.FOLD and not loop.resumes):
            self._add(loop, nest)

    def _parameter(self, parameter: Parameter, nest: Nest) -> Any:
        term, dtype = parameter.term, parameter.dtype
        if parameter.stride:
            return nest.places[parameter.stride[0]].view, parameter.stride[1]
        if term is None or dtype is None:
            return (1 << 56) // max(nest.volume, 1)
        value = self.known[self.compiled.named(term, dtype)]
        if term.sort is not REAL:
            return value
        if parameter.is_compared and (exact := self.known[term, "float64"]) != float(value):
            if parameter.toward is None:
                raise NotCompiled("a number that is compared does not fit the values' dtype")
            if not (float(value) - exact) * parameter.toward > 0:
                value = np.nextafter(dtype.type(value), dtype.type(parameter.toward))
        text, size = np.array(value, dtype).tobytes(), math.gcd(dtype.itemsize, 8)
        if text != text[:size] * (len(text) // size):
            raise NotCompiled("a constant is wider than a word")
        return int(np.frombuffer(text[:size], f"i{size}")[0])

    def _assume(self, step: Assume) -> None:
        if not self.known[step.truth]:
            raise NotCompiled(step.reason)

    def _turn(self, step: Each, position: int) -> None:
        if position >= _MOST_TURNS:
            raise NotCompiled("a list or a recursion is very long")
        self.known[step.position] = position
        for buffer in step.own:
            self.views.pop(buffer, None)
        self._run(step.steps)

    def _each(self, step: Each) -> None:
        for position in range(self.known[step.count]):
            self._turn(step, position)

    def _repeat(self, step: Repeat) -> None:
        state = self.views[step.first]
        for position in range(self.known[step.turns.count]):
            self.views[step.state], self.known[step.length] = state, state.shape[0]
            nests, before = self._pending(), len(self._pending())
            self._turn(step.turns, position)
            following, added = self.views[step.following], nests[before:]
            if step.settles and following.shape[0] == state.shape[0] and all(_keeps(nest, state) for nest in added):
                del nests[before:]
                break
            state = following
        self.views[step.state], self.known[step.length] = state, state.shape[0]


def _keeps(nest: Nest, state: View) -> bool:
    return is_copy(nest) and nest.places[2].view is state and nest.places[2].index == nest.places[TARGET].index
