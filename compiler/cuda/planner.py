"""The walk over the steps of one call, with its nests launched on a device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from opsem.compiler import planning
from opsem.compiler.bodies import TARGET, Parameter
from opsem.compiler.cuda import sorting
from opsem.compiler.cuda.arguments import Arguments
from opsem.compiler.cuda.devices import Allocation
from opsem.compiler.cuda.kernels import Stage
from opsem.compiler.cuda.launches import FAILED, Launch, Memory
from opsem.compiler.cuda.schedule import Job, launches
from opsem.compiler.facts import extent
from opsem.compiler.nests import Nest, View, temporary
from opsem.compiler.steps import Constant, Fetch, Loop, NotCompiled, Packing, Product, Rank, Result, Sort
from opsem.reference.calls import Call
from opsem.reference.dtypes import INT64, Array
from opsem.reference.runtime.tensors import room
from opsem.spec.terms import Term

Action = Callable[[Memory], Any]


class OtherSizes(Exception):
    """A plan was made for other values of the sizes that depend on data."""


class Plan(NamedTuple):
    """What a call did, which another with the same shapes, strides and scalars can repeat."""

    inputs: list[View]
    constants: dict[View, Allocation]
    """FAILED is among them if a kernel may set it. Once one has, the plan is of no more use."""
    actions: list[Action]
    results: Action


def check(memory: Memory) -> None:
    """It waits for the kernels, if any of them can fail."""
    if FAILED in memory and memory.device.downloaded(FAILED, memory[FAILED])[0]:
        raise NotCompiled("the data breaks a requirement, or is beyond 64-bit integers or what the loops assume")


def _downloaded(memory: Memory, view: View) -> Array:
    check(memory)
    return memory.device.downloaded(view, memory[view])


class Planner(planning.Planner):
    """It runs the steps as it goes, since a size may depend on data."""

    def __init__(self, compiled: planning.Compiled, call: Call, views: dict[Term, Any], given: Arguments) -> None:
        super().__init__(compiled)
        self.known = dict(zip(self.lowered.variables, call.values, strict=True))
        self.views, self.is_tuple, self._inputs = dict(views), call.trace.is_tuple, list(given.memory)
        self.memory = Memory(given.memory.device, given.memory | given.uploads)
        self._uploads, self._actions = dict(given.uploads), list[Action]()
        self._nests: list[Nest] = []
        self._stages: dict[Nest, Stage] = {}
        self._made: dict[Term, list[tuple[View, list[int]]]] = {buffer: [] for buffer in compiled.results}

    def run(self) -> Plan:
        self._run(self.lowered.steps)
        self._do([])
        handed = [*map(self._handed, self.lowered.results)]
        results = (lambda memory: tuple([each(memory) for each in handed])) if self.is_tuple else handed[0]
        return Plan(self._inputs, self._uploads, self._actions, results)

    def _do(self, actions: Iterable[Action]) -> None:
        """After the nests that are waiting."""
        jobs = [Job(self._stages[nest], nest) for nest in self._nests]
        self._nests.clear()
        for action in chain[Action](launches(jobs), actions):
            if isinstance(action, Launch) and action.can_fail and FAILED not in self.memory:
                self._upload(FAILED, np.zeros(1, INT64))
            self._actions.append(action)
            action(self.memory)

    def _upload(self, view: View, array: Array) -> None:
        self.memory[view] = self._uploads[view] = self.memory.device.uploaded(array)

    def _add(self, loop: Loop, nest: Nest) -> None:
        description = self.compiled.descriptions[loop]
        has_words = bool(loop.target) and description.dtype.itemsize != description.body.sizes[TARGET]
        rows, turns = len(loop.axes) - len(loop.over) + has_words, max(len(loop.over) - 1, 0)
        self._stages[nest] = Stage(description.body, rows, turns)
        self._nests.append(nest)

    def _pending(self) -> list[Nest]:
        return self._nests

    def _handed(self, result: Result) -> Action:
        made, dtype = self._made[result.buffer], self.lowered.dtypes[result.buffer]
        if result.packing is Packing.WHOLE:
            view, shape = made[0]
            return lambda memory: memory.device.array(memory[view], 0, shape, dtype)
        if result.packing is Packing.PIECES:
            return lambda memory: [memory.device.array(memory[view], 0, shape, dtype) for view, shape in made]
        ((view, (count, *row)),) = made
        size, starts = math.prod(row) * dtype.itemsize, self.views[result.sort.starts] if result.sort else None

        def parts(memory: Memory) -> list[Any]:
            if starts is None:
                return [memory.device.array(memory[view], k * size, row, dtype) for k in range(count)]
            ends = pairwise(memory.device.downloaded(starts, memory[starts])[:-2].tolist())
            return [memory.device.array(memory[view], a * size, [b - a, *row], dtype) for a, b in ends]

        return parts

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
        if step.source in self.constants:
            self.known[step.symbol] = self.constants[step.source]
            return
        self._do([])
        view = self.views[step.source]
        sizes = self.known[step.symbol] = _downloaded(self.memory, view)

        def compare(memory: Memory) -> None:
            if not np.array_equal(_downloaded(memory, view), sizes):
                raise OtherSizes

        self._actions.append(compare)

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
            target = memory.device.array(memory[view], 0, shape, view.dtype, planning.matrix_strides(step, view))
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
