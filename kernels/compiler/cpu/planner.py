"""Walks the steps with the sizes of one call, and collects their nests."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise, takewhile
from types import MappingProxyType
from typing import Any

import numpy as np

from opsem.kernels.compiler.cpu import jit, products, runtime
from opsem.kernels.compiler.cpu.bodies import Description, Parameter, copier, merger, word_size
from opsem.kernels.compiler.cpu.nests import Coordinate, Nest, Place, View, row_major_strides, temporary
from opsem.kernels.compiler.cpu.plans import Action, Branch, Stage, opened
from opsem.kernels.compiler.cpu.records import FIRST_SLOT, NULL_SLOT, TARGET, Gives, Text
from opsem.kernels.compiler.cpu.staging import is_copy
from opsem.kernels.compiler.facts import extent
from opsem.kernels.compiler.steps import (
    Assume,
    Constant,
    Each,
    Fetch,
    Loop,
    Lowered,
    Mode,
    NotCompiled,
    Packing,
    Product,
    Rank,
    Repeat,
    Result,
    Sort,
    Step,
    every_step,
)
from opsem.reference import Program
from opsem.reference.dtypes import VALUES, Array, DType
from opsem.spec.patterns import axes_in
from opsem.spec.sorts import REAL
from opsem.spec.terms import ONE, TRUE, Kind, Term

_MOST_TURNS = 1 << 14


def _targets(step: Step) -> list[Term]:
    """The buffers that must be there before a step runs."""
    if isinstance(step, Sort):
        return [buffer for buffer in (step.starts, step.order, step.places) if buffer]
    if isinstance(step, Each):
        return [buffer for inner in step.steps for buffer in _targets(inner) if buffer not in step.own]
    return [step.target] if isinstance(step, Loop | Product | Rank) and step.target else []


class Compiled:
    """Lowered steps with all their machine code, and the programs for their static terms."""

    plain: Mapping[Loop, Loop] = MappingProxyType({})
    """For a fold over what was broadcast, the loop that serves when nothing was."""

    def __init__(self, lowered: Lowered) -> None:
        self.lowered, steps = lowered, list(every_step(lowered.steps))
        if any(isinstance(step, Fetch) and step not in lowered.steps for step in steps):
            raise NotCompiled("a size that depends on data changes within a list or a recursion")
        self.plain = {
            step: replace(step, mode=Mode.ASSIGN, combine=None, over=())
            for step in steps
            if isinstance(step, Loop) and step.mode is Mode.FOLD and step.guard is TRUE and not step.resumes
            if any(part.kind is Kind.WHERE for part in map(extent, step.over))
        }
        steps += self.plain.values()
        self.descriptions = {step: Description(step, lowered) for step in steps if isinstance(step, Loop)}
        self.kernels = {loop: jit.kernel(each.body) for loop, each in self.descriptions.items()}
        self.mergers = {
            loop: jit.kernel(body) for loop, each in self.descriptions.items() if (body := merger(each.body))
        }
        for dtype in lowered.dtypes.values():  # some sizes need it, and no new size may compile anything
            jit.kernel(copier(word_size(dtype)))
        self.results = {result.buffer: result for result in lowered.results}
        checks = [k for k, step in enumerate(lowered.steps) if isinstance(step, Loop) and step.mode is Mode.CHECK]
        self.unchecked = {buffer for step in lowered.steps[: max(checks, default=0)] for buffer in _targets(step)}
        """The buffers that are written before the last check, and so must not be a caller's `out`."""
        self.statics = cache(self._statics)

    def _needs(self, step: Step) -> Iterator[Any]:
        for buffer in _targets(step):
            yield from self.lowered.buffers[buffer].shape
            yield from self.results[buffer].shape if buffer in self.results else ()
        if isinstance(step, Loop):
            description = self.descriptions[step]
            yield from self._needs(self.plain[step]) if step in self.plain else ()
            yield from map(extent, step.axes)
            for access in description.accesses:
                yield from (term for steps, _ in access.coordinates for term in steps.values())
                yield from access.source.args[1:] if access.source else ()
            for parameter in description.parameters:
                if parameter.term and parameter.dtype:
                    yield self.named(parameter.term, parameter.dtype)
                    yield from [(parameter.term, "float64")] * parameter.is_compared
        elif isinstance(step, Product):
            yield from products.needs(step)
        elif not isinstance(step, Rank | Fetch):
            field = {Sort: "buckets", Constant: "value", Assume: "truth", Each: "count"}.get(type(step))
            yield getattr(step, field) if field else step.turns.count  # type: ignore[union-attr]

    def named(self, term: Term, dtype: DType) -> Any:
        """A real is wanted in some dtype."""
        return (term, VALUES if dtype == self.lowered.dtype else dtype.name) if term.sort is REAL else term

    def _statics(self, steps: tuple[Step, ...]) -> tuple[list[Any], Program]:
        keys = list(dict.fromkeys(key for step in steps for key in self._needs(step)))
        terms: list[Term] = [key[0] if type(key) is tuple else key for key in keys]
        names: list[Any] = [key[1] if type(key) is tuple else None for key in keys]
        return keys, Program(list({free: None for term in terms for free in term.free}), terms, names)


class Planner:
    def __init__(self, compiled: Compiled, values: Sequence[Any], is_tuple: bool, out: Array | None = None) -> None:
        self.compiled, self.lowered, self.is_tuple, self.has_out = compiled, compiled.lowered, is_tuple, out is not None
        self.known: dict[Any, Any] = {}
        self.views: dict[Term, Any] = {}
        self.pieces: dict[Term, list[int]] = {r.buffer: [] for r in self.lowered.results if r.packing is Packing.PIECES}
        self.constants: dict[Term, Array] = {}
        slots = iter(range(FIRST_SLOT, 1 << 62))

        def view(array: Array) -> View:
            return View(array.shape, array.strides, array.dtype, next(slots))

        def outline(array: Array) -> Array:
            """Its shape without its memory, which a plan must not keep."""
            return np.ndarray(array.shape, bool, b"\0", 0, (0,) * array.ndim)

        for given, value in zip(self.lowered.variables, values, strict=True):
            self.known[given] = value
            if type(value) is np.ndarray:
                self.views[given], self.known[given] = view(value), outline(value)
            elif type(value) is list:
                self.views[given], self.known[given] = [*map(view, value)], [*map(outline, value)]
        self.out = None if out is None else (next(slots), out.shape, out.dtype)
        self.stage = Stage(next(slots))

    def plan(self, start: int = 0) -> Text:
        """For the steps from here on. Those after a size that depends on data are planned when it is known."""
        steps, results = self.lowered.steps, self.lowered.results
        constants = {step.target for step in steps if isinstance(step, Constant)}
        waits = (k for k, step in enumerate(steps) if isinstance(step, Fetch) and step.source not in constants)
        stop = next((k for k in waits if k >= start), len(steps))
        self._run(steps[start:stop])
        if stop < len(steps):
            return self.stage.finished(self.has_out, self._branch(stop))
        if not self.is_tuple and results[0].packing is Packing.PIECES:
            gives, slots = Gives.LIST, self.pieces[results[0].buffer]
        else:
            gives = Gives.TUPLE if self.is_tuple else Gives.ONE
            slots = [self.views[result.buffer].slot if result.packing is Packing.WHOLE else -1 for result in results]
        first = self.stage.first_slot
        if len(self.stage.work) == 1 and slots == list(range(first, first + len(slots))):
            return self.stage.finished(self.has_out, (gives, len(slots)))
        endings = [self._ending(result) for result in results]
        ending = (lambda arrays: tuple([each(arrays) for each in endings])) if self.is_tuple else endings[0]
        return self.stage.finished(self.has_out, ending)

    def _branch(self, start: int) -> Branch:
        fetches = list(takewhile(lambda step: isinstance(step, Fetch), self.lowered.steps[start:]))
        fetched = [step for step in fetches if isinstance(step, Fetch) and step.source not in self.constants]

        def planned(sizes: list[Array]) -> Text:
            other = copy.copy(self)
            other.known = self.known | dict(zip([step.symbol for step in fetched], sizes, strict=True))
            other.views, other.constants, other.stage = dict(self.views), dict(self.constants), Stage(self.stage.slots)
            other.pieces = {buffer: list(slots) for buffer, slots in self.pieces.items()}
            other._run(fetches)
            return other.plan(start + len(fetches))

        return Branch([self.views[step.source] for step in fetched], planned)

    def _ending(self, result: Result) -> Action:
        if result.packing is Packing.PIECES:
            places = [slot - FIRST_SLOT for slot in self.pieces[result.buffer]]
            return lambda arrays: [arrays[k] for k in places]
        k = self.views[result.buffer].slot - FIRST_SLOT
        if result.packing is Packing.WHOLE:
            return lambda arrays: arrays[k]
        if result.sort is None:
            count = max(self.known[result.shape[0]], 0)
            return lambda arrays: [arrays[k][p, ...] for p in range(count)]
        view = self.views[result.sort.starts]
        starts = opened(view, [view.shape[0] - 2], view.strides)
        return lambda arrays: [arrays[k][a:b] for a, b in pairwise(starts(arrays).tolist())]

    def _run(self, steps: Sequence[Step]) -> None:
        """Static terms are computed together, up to each step that binds a symbol."""
        ends = [k + 1 for k, step in enumerate(steps) if isinstance(step, Fetch | Repeat)]
        for begin, end in pairwise([0, *ends, len(steps)]):
            if begin < end:
                keys, program = self.compiled.statics(tuple(steps[begin:end]))
                values = program.run(self.lowered.dtype, [self.known[given] for given in program.variables])
                self.known.update(zip(keys, values, strict=True))
            for step in steps[begin:end]:
                for buffer in _targets(step):
                    if buffer not in self.views:
                        self._allocate(buffer)
                getattr(self, f"_{type(step).__name__.lower()}")(step)

    def _sizes(self, terms: Sequence[Term]) -> list[int]:
        return [max(self.known[term], 0) for term in terms]

    def _allocate(self, buffer: Term) -> None:
        dtype, result = self.lowered.dtypes[buffer], self.compiled.results.get(buffer)
        view = self.views[buffer] = temporary(self._sizes(self.lowered.buffers[buffer].shape), dtype)
        if result is None:
            self.stage.temporaries.append(view)
            return
        shape = self._sizes(result.shape)
        if math.prod(shape) != math.prod(view.shape):
            raise NotCompiled("a size is negative")
        out = (
            None
            if self.is_tuple or result.packing is not Packing.WHOLE or buffer in self.compiled.unchecked
            else self.out
        )
        view.slot = out[0] if out and out[1:] == (tuple(shape), dtype) else self.stage.make(shape, dtype)
        self.pieces.get(buffer, []).append(view.slot)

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
        nest = Nest(loop.mode, self.compiled.kernels[loop], extents, places, body.sizes, [], body.lanes, over)
        nest.cost, nest.merger, nest.resumes = description.cost, self.compiled.mergers.get(loop), loop.resumes
        nest.steered = description.steered
        nest.parameters = [self._parameter(each, nest) for each in description.parameters]
        if loop.stop and loop.stop[0] in axes:
            nest.stop = axes[loop.stop[0]], frozenset(axes[axis] for axis in axes_in(loop.stop[1]) if axis in axes)
        if 0 not in extents or loop.mode is Mode.FOLD:
            self.stage.add(nest)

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

    def _whole(self, name: str, buffers: Sequence[Term | None], parameters: list[int], count: int) -> None:
        places = [Place(self.views[buffer] if buffer else None, ()) for buffer in buffers]
        self.stage.add(Nest(None, runtime.address(name), [count], places, [8] * len(places), parameters, cost=8))

    def _sort(self, sort: Sort) -> None:
        keys = self.views[sort.keys]
        count, stride = math.prod(keys.shape), keys.strides[0] if len(keys.shape) == 1 else 8
        if self.known[sort.buckets] < 0:
            raise NotCompiled("a size is negative")
        parameters = [count, stride, self.known[sort.buckets], bool(sort.order), bool(sort.places)]
        self._whole("sort", [sort.keys, sort.starts, sort.order, sort.places], parameters, count)

    def _rank(self, rank: Rank) -> None:
        count = math.prod(self.views[rank.target].shape)
        self._whole("rank", [rank.target, rank.buckets, rank.bounds, rank.sort.starts, rank.sort.order], [count], count)

    def _constant(self, step: Constant) -> None:
        array = self.constants[step.target] = np.ascontiguousarray(self.known[step.value], np.int64)
        strides = row_major_strides(array.shape, 8)
        self.views[step.target] = View(array.shape, strides, array.dtype, NULL_SLOT, array.ctypes.data)
        self.stage.kept.append(array)

    def _fetch(self, step: Fetch) -> None:
        if step.source in self.constants:
            self.known[step.symbol] = self.constants[step.source]

    def _assume(self, step: Assume) -> None:
        if not self.known[step.truth]:
            raise NotCompiled(step.reason)

    def _product(self, step: Product) -> None:
        if products.is_small(step, self.known):
            self._run(step.loops)
        else:
            self._run(step.before)
            self.stage.add(products.action(step, self))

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
            nests, before = self.stage.work[-1], len(self.stage.work[-1])  # type: ignore[arg-type]
            self._turn(step.turns, position)
            following, added = self.views[step.following], nests[before:]  # type: ignore[index]
            if step.settles and following.shape[0] == state.shape[0] and all(_keeps(nest, state) for nest in added):
                del nests[before:]  # type: ignore[union-attr]
                break
            state = following
        self.views[step.state], self.known[step.length] = state, state.shape[0]


def _keeps(nest: Nest, state: View) -> bool:
    return is_copy(nest) and nest.places[2].view is state and nest.places[2].index == nest.places[TARGET].index
