"""The plan of one call on the CPU: its nests, with their machine code and the slots of their arrays."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import Any

import numpy as np

from opsem.compiler import planning
from opsem.compiler.bodies import NUMBER, Body, Description, Instruction, word_size
from opsem.compiler.cpu import jit, products, runtime, sharing, sparse
from opsem.compiler.cpu.plans import Action, Branch, Stage, opened
from opsem.compiler.cpu.records import FIRST_SLOT, NULL_SLOT, Gives, Text, merger_lanes
from opsem.compiler.cpu.staging import copier
from opsem.compiler.facts import extent
from opsem.compiler.nests import Nest, Place, View, row_major_strides, temporary
from opsem.compiler.steps import (
    Constant,
    Fetch,
    Loop,
    Lowered,
    Mode,
    NotCompiled,
    Packing,
    Product,
    Rank,
    Result,
    Sort,
    every_step,
)
from opsem.reference.dtypes import Array
from opsem.spec.terms import Kind, Term


def merger(body: Body) -> Body | None:
    """For a fold that may be taken in any order, the fold of a buffer of its partial results."""
    if body.mode != Mode.FOLD.name or body.combine == Kind.RECURSE.name:
        return None
    sort, size = body.instructions[body.value].sort, body.sizes[0]
    load, work = Instruction("load", sort, (), (2, body.target)), body.work if sort == NUMBER else ""
    return Body(body.mode, body.combine, work, "", body.target, merger_lanes(size), (size, 8, size), 0, (load,), 0)


class Compiled(planning.Compiled):
    """With the machine code of every loop."""

    def __init__(self, lowered: Lowered) -> None:
        if any(isinstance(step, Fetch) and step not in lowered.steps for step in every_step(lowered.steps)):
            raise NotCompiled("a size that depends on data changes within a list or a recursion")
        super().__init__(lowered := sparse.without_marks(sharing.with_shared_calls(lowered)))
        steps = list(every_step(lowered.steps))
        self.folds = {step: products.as_fold(step) for step in steps if isinstance(step, Product)}
        self.sparse = {step: found for step in steps if isinstance(step, Loop) and (found := sparse.keyed(step))}
        others = [*self.folds.values(), *[loop for each in self.sparse.values() for loop in each.loops]]
        self.descriptions |= {loop: Description(loop, lowered) for loop in others}
        if self.folds:
            jit.product_kernel(lowered.work.itemsize)
        self.kernels = {loop: jit.kernel(each.body) for loop, each in self.descriptions.items()}
        self.mergers = {
            loop: jit.kernel(body) for loop, each in self.descriptions.items() if (body := merger(each.body))
        }
        for dtype in lowered.dtypes.values():  # some sizes need it, and no new size may compile anything
            jit.kernel(copier(word_size(dtype)))
        checks = [k for k, step in enumerate(lowered.steps) if isinstance(step, Loop) and step.mode is Mode.CHECK]
        self.unchecked = {
            buffer for step in lowered.steps[: max(checks, default=0)] for buffer in planning.targets(step)
        }
        """The buffers that are written before the last check, and so must not be a caller's `out`."""


class Planner(planning.Planner):
    compiled: Compiled

    def __init__(self, compiled: Compiled, values: Sequence[Any], is_tuple: bool, out: Array | None = None) -> None:
        super().__init__(compiled)
        self.is_tuple, self.has_out = is_tuple, out is not None
        self.pieces: dict[Term, list[int]] = {r.buffer: [] for r in self.lowered.results if r.packing is Packing.PIECES}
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

    def _loop(self, loop: Loop) -> None:
        found = self.compiled.sparse.get(loop)
        if found and self.known[extent(found.axis)] >= sparse.LEAST_EXTENT:
            self._run(found.loops)
        else:
            super()._loop(loop)

    def _add(self, loop: Loop, nest: Nest) -> None:
        nest.kernel, nest.merger = self.compiled.kernels[loop], self.compiled.mergers.get(loop)
        nest.is_product = loop in self.compiled.folds.values()
        self.stage.add(nest)

    def _pending(self) -> Any:
        return self.stage.work[-1]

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

    def _product(self, step: Product) -> None:
        if products.is_tiny(step, self.known):
            self._run(step.loops)
        elif products.is_large(step, self.known):
            self._run(step.before)
            self.stage.add(products.by_blas(step, self))
        else:
            self._run([*step.before, self.compiled.folds[step]])
