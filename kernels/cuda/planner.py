"""The walk over the steps of one call, with its nests launched on a device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from opsem.kernels.compiler import planning
from opsem.kernels.compiler.bodies import TARGET, Parameter
from opsem.kernels.compiler.facts import extent
from opsem.kernels.compiler.nests import Nest, View, temporary
from opsem.kernels.compiler.steps import Constant, Fetch, Loop, NotCompiled, Packing, Product, Rank, Result, Sort
from opsem.kernels.cuda import sorting
from opsem.kernels.cuda.devices import Allocation
from opsem.kernels.cuda.kernels import Stage
from opsem.kernels.cuda.launches import FAILED, Launch, Memory
from opsem.kernels.cuda.schedule import Job, launches
from opsem.reference.dtypes import INT64, Array
from opsem.reference.runtime.tensors import room
from opsem.spec.terms import Term

Action = Callable[[Memory], Any]


class Plan(NamedTuple):
    """What a call did, which another with the same shapes, strides and scalars can repeat."""

    inputs: list[View]
    constants: dict[View, Allocation]
    """FAILED is among them if a kernel may set it. Once one has, the plan is of no more use."""
    actions: list[Action]
    results: list[Action]


def check(memory: Memory) -> None:
    """It waits for the kernels, if any of them can fail."""
    if FAILED in memory and memory.device.downloaded(FAILED, memory[FAILED])[0]:
        raise NotCompiled("the data breaks a requirement, or is beyond 64-bit integers or what the loops assume")


class Planner(planning.Planner):
    """It runs the steps as it goes, since a size may depend on data."""

    def __init__(
        self, compiled: planning.Compiled, outlines: Sequence[Any], views: dict[Term, Any], memory: Memory
    ) -> None:
        super().__init__(compiled)
        self.known = dict(zip(self.lowered.variables, outlines, strict=True))
        self.views, self.memory = dict(views), memory
        self.plan = Plan(list(memory), {}, [], [])
        self.has_fetched = False
        self._nests: list[Nest] = []
        self._stages: dict[Nest, Stage] = {}
        self._made: dict[Term, list[tuple[View, list[int]]]] = {buffer: [] for buffer in compiled.results}

    def run(self) -> Plan:
        self._run(self.lowered.steps)
        self._do([])
        self.plan.results.extend(map(self._handed, self.lowered.results))
        return self.plan

    def _do(self, actions: Iterable[Action]) -> None:
        """After the nests that are waiting."""
        jobs = [Job(self._stages[nest], nest) for nest in self._nests]
        self._nests.clear()
        for action in [*launches(jobs), *actions]:
            if isinstance(action, Launch) and action.can_fail and FAILED not in self.memory:
                self._upload(FAILED, np.zeros(1, INT64))
            self.plan.actions.append(action)
            action(self.memory)

    def _upload(self, view: View, array: Array) -> None:
        self.memory[view] = self.plan.constants[view] = self.memory.device.uploaded(array)

    def _add(self, loop: Loop, nest: Nest) -> None:
        description = self.compiled.descriptions[loop]
        has_words = bool(loop.target) and description.dtype.itemsize != description.body.sizes[TARGET]
        rows, turns = len(loop.axes) - len(loop.over) + has_words, max(len(loop.over) - 1, 0)
        self._stages[nest] = Stage(description.body, rows, turns)
        self._nests.append(nest)

    def _pending(self) -> list[Nest]:
        return self._nests

    def _downloaded(self, buffer: Term) -> Array:
        self._do([])
        check(self.memory)
        self.has_fetched = True
        view = self.views[buffer]
        return self.memory.device.downloaded(view, self.memory[view])

    def _handed(self, result: Result) -> Action:
        made, dtype = self._made[result.buffer], self.lowered.dtypes[result.buffer]
        pieces = [(view, 0, shape) for view, shape in made]
        if result.packing in (Packing.STACKED, Packing.CUT):
            ((view, (count, *row)),) = made
            size = math.prod(row) * dtype.itemsize
            if result.sort:
                starts = self._downloaded(result.sort.starts)[:-2].tolist()
                pieces = [(view, start * size, [end - start, *row]) for start, end in pairwise(starts)]
            else:
                pieces = [(view, k * size, row) for k in range(count)]

        def handed(memory: Memory) -> Any:
            arrays = [memory.device.array(memory[view], offset, shape, dtype) for view, offset, shape in pieces]
            return arrays[0] if result.packing is Packing.WHOLE else arrays

        return handed

    def _allocate(self, buffer: Term) -> None:
        shape, dtype = self._sizes(self.lowered.buffers[buffer].shape), self.lowered.dtypes[buffer]
        room(tuple(shape), dtype)
        view = self.views[buffer] = temporary(shape, dtype)
        if result := self.compiled.results.get(buffer):
            if math.prod(wanted := self._sizes(result.shape)) != math.prod(shape):
                raise NotCompiled("a size is negative")
            self._made[buffer].append((view, wanted))

    def _parameter(self, parameter: Parameter, nest: Nest) -> Any:
        if parameter == Parameter():  # the limit on a sum's terms need not count the entries
            return (1 << 56) // max(math.prod(nest.extents[axis] for axis in nest.over), 1)
        return super()._parameter(parameter, nest)

    def _sort(self, sort: Sort) -> None:
        if (buckets := self.known[sort.buckets]) < 0:
            raise NotCompiled("a size is negative")
        order, places = [self.views[buffer] if buffer else None for buffer in (sort.order, sort.places)]
        self._do(sorting.sort(self.views[sort.keys], buckets, self.views[sort.starts], order, places))

    def _rank(self, rank: Rank) -> None:
        assert rank.sort.order
        buffers = rank.buckets, rank.bounds, rank.sort.starts, rank.sort.order, rank.target
        self._do(sorting.rank(*[self.views[buffer] for buffer in buffers]))

    def _constant(self, step: Constant) -> None:
        array = self.constants[step.target] = np.asarray(self.known[step.value], INT64)
        view = self.views[step.target] = temporary(array.shape, INT64)
        self._upload(view, array)

    def _fetch(self, step: Fetch) -> None:
        is_known = step.source in self.constants
        self.known[step.symbol] = self.constants[step.source] if is_known else self._downloaded(step.source)

    def _product(self, step: Product) -> None:
        """By PyTorch's BLAS where there is one, since Numba has none."""
        if not (self.memory.device.has_blas and self._count((*step.batch, *step.rows, *step.inner, *step.columns))):
            self._run(step.loops)
            return
        self._run(step.before)
        left = self._matrices(step.left, step.batch, step.rows, step.inner)
        right = self._matrices(step.right, step.batch, step.inner, step.columns)
        if not (left and right):
            self._run(step.loops)
            return
        view = self.views[step.target]
        shape = [*view.shape[: len(step.batch)], self._count(step.rows), self._count(step.columns)]

        def multiply(memory: Any) -> None:
            target = memory.device.array(memory[view], 0, shape, view.dtype)
            memory.device.torch.matmul(left(memory), right(memory), out=target)

        self._do([multiply])

    def _count(self, axes: Sequence[Term]) -> int:
        return math.prod(self._sizes([*map(extent, axes)]))

    def _matrices(self, factor: Term, batch: Sequence[Term], *sides: Sequence[Term]) -> Action | None:
        """None if PyTorch has no such view."""
        axes = [*batch, *sides[0], *sides[1]]
        extents = self._sizes([*map(extent, axes)])
        place = self.place(factor.args[0], planning.factor_index(factor), {axis: k for k, axis in enumerate(axes)})
        view, (start, strides) = place.view, place.flat(len(axes), 0)
        if not view or not place.is_inside(extents) or min(strides) < 0:
            return None
        shape = [*extents[: len(batch)], *map(self._count, sides)]
        return lambda memory: memory.device.array(memory[view], start, extents, view.dtype, strides).reshape(shape)
