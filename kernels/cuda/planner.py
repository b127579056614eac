"""The walk over the steps, with its nests launched on a device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from opsem.kernels.compiler import planning
from opsem.kernels.compiler.bodies import Parameter
from opsem.kernels.compiler.facts import extent, static_steps
from opsem.kernels.compiler.nests import Nest, View, temporary
from opsem.kernels.compiler.steps import Constant, Fetch, Loop, NotCompiled, Packing, Product, Rank, Result, Sort
from opsem.kernels.cuda import sorting
from opsem.kernels.cuda.device import Block, Home, window
from opsem.kernels.cuda.launches import FAILED, Launch, Launcher, on_indices, sorted_by
from opsem.reference.dtypes import INT64, Array, DType
from opsem.reference.runtime.tensors import room
from opsem.spec.terms import Term


class Memory:
    """The blocks of one call. Each is allocated when it is first used."""

    def __init__(self, home: Home, blocks: dict[View, Block]) -> None:
        self.home, self.blocks, self.vectors = home, blocks, dict[tuple[View, DType], Any]()

    def __getitem__(self, view: View) -> Block:
        if view not in self.blocks:
            self.blocks[view] = (
                self.home.uploaded(np.zeros(1, INT64)) if view is FAILED else self.home.allocated(view.size)
            )
        return self.blocks[view]

    def _vector(self, view: View, dtype: DType) -> Any:
        if (view, dtype) not in self.vectors:
            low, size = view.reach()
            block = self[view] if size else self.home.allocated(8)  # an empty tensor may have no address
            self.vectors[view, dtype] = window(block, low, [size // dtype.itemsize or 1], dtype)
        return self.vectors[view, dtype]

    def do(self, work: Launch | Action) -> None:
        if not isinstance(work, Launch):
            work(self)
        elif work.items:
            self.home.launch(work.code, work.items, *work.scalars, *[self._vector(*each) for each in work.arrays])

    def check(self) -> None:
        if FAILED in self.blocks and self.home.downloaded(FAILED, self[FAILED])[0]:
            raise NotCompiled("the data breaks a requirement, or is beyond 64-bit integers or what the loops assume")


Action = Callable[[Memory], Any]


class Planner(planning.Planner):
    """It runs the steps as it goes. Unless a size depends on data, `tape` then serves every call of these shapes."""

    def __init__(
        self, compiled: planning.Compiled, outlines: Sequence[Any], views: dict[Term, Any], memory: Memory
    ) -> None:
        super().__init__(compiled)
        self.known = dict(zip(self.lowered.variables, outlines, strict=True))
        self.views, self.memory = dict(views), memory
        self.pending: list[Any] = []
        self.loops: dict[Nest, Loop] = {}
        self.made: dict[Term, list[tuple[View, list[int]]]] = {buffer: [] for buffer in compiled.results}
        self.tape: list[Launch | Action] = []
        self.has_fetched = False

    def endings(self) -> list[Action]:
        """Runs the steps, and gives what hands over each result."""
        self._run(self.lowered.steps)
        self._flush()
        return [self._handed(result) for result in self.lowered.results]

    def _flush(self) -> None:
        done = len(self.tape)
        for each in self.pending:
            self.tape += self._launcher(each).launches() if isinstance(each, Nest) else [each]
        self.pending.clear()
        for work in self.tape[done:]:
            self.memory.do(work)

    def _launcher(self, nest: Nest) -> Launcher:
        description = self.compiled.descriptions[loop := self.loops[nest]]
        has_words = bool(loop.target) and description.dtype.itemsize != description.body.sizes[0]
        return Launcher(nest, description.body, len(loop.axes) + has_words)

    def _add(self, loop: Loop, nest: Nest) -> None:
        self.loops[nest] = loop
        self.pending.append(nest)

    def _pending(self) -> list[Any]:
        return self.pending

    def _downloaded(self, buffer: Term) -> Array:
        self._flush()
        self.memory.check()
        self.has_fetched = True
        return self.memory.home.downloaded(view := self.views[buffer], self.memory[view])

    def _handed(self, result: Result) -> Action:
        made, dtype = self.made[result.buffer], self.lowered.dtypes[result.buffer]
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
            arrays = [memory.home.handed(memory[view], offset, shape, dtype) for view, offset, shape in pieces]
            return arrays[0] if result.packing is Packing.WHOLE else arrays

        return handed

    def _allocate(self, buffer: Term) -> None:
        shape, dtype = self._sizes(self.lowered.buffers[buffer].shape), self.lowered.dtypes[buffer]
        room(tuple(shape), dtype)
        view = self.views[buffer] = temporary(shape, dtype)
        if result := self.compiled.results.get(buffer):
            if math.prod(wanted := self._sizes(result.shape)) != math.prod(shape):
                raise NotCompiled("a size is negative")
            self.made[buffer].append((view, wanted))

    def _parameter(self, parameter: Parameter, nest: Nest) -> Any:
        if parameter == Parameter():  # the limit on a sum's terms need not count the entries
            return (1 << 56) // max(math.prod(nest.extents[axis] for axis in nest.over), 1)
        return super()._parameter(parameter, nest)

    def _sort(self, sort: Sort) -> None:
        if (buckets := self.known[sort.buckets]) < 0:
            raise NotCompiled("a size is negative")
        order, places = [self.views[buffer] if buffer else None for buffer in (sort.order, sort.places)]
        self.pending += sorted_by(self.views[sort.keys], buckets, self.views[sort.starts], order, places)

    def _rank(self, rank: Rank) -> None:
        views = [
            self.views[each]
            for each in (rank.buckets, rank.bounds, rank.sort.starts, rank.sort.order, rank.target)
            if each
        ]
        self.pending.append(on_indices(sorting.rank, count := math.prod(views[-1].shape), [count], *views))

    def _constant(self, step: Constant) -> None:
        array = self.constants[step.target] = np.asarray(self.known[step.value], INT64)
        view = self.views[step.target] = temporary(array.shape, INT64)
        self.pending.append(lambda memory: memory.blocks.update({view: memory.home.uploaded(array)}))

    def _fetch(self, step: Fetch) -> None:
        is_known = step.source in self.constants
        self.known[step.symbol] = self.constants[step.source] if is_known else self._downloaded(step.source)

    def _product(self, step: Product) -> None:
        """By PyTorch's BLAS where there is one, since Numba has none."""
        groups = (step.rows, step.inner), (step.inner, step.columns)
        if self.memory.home.multiplies and all(
            self.known[extent(a)] > 0 for a in (*step.batch, *sum(groups[0], step.columns))
        ):
            self._run(step.before)
            left, right = map(self._matrices, (step.left, step.right), [step.batch] * 2, groups)
            if left and right:
                view = self.views[step.target]
                shape = [*view.shape[: len(step.batch)], self._count(step.rows), self._count(step.columns)]

                def multiply(memory: Any) -> None:
                    target = memory.home.handed(memory[view], 0, shape, view.dtype)
                    memory.home.torch.matmul(left(memory), right(memory), out=target)

                self.pending.append(multiply)
                return
        self._run(step.loops)

    def _count(self, axes: Sequence[Term]) -> int:
        return math.prod(self.known[extent(axis)] for axis in axes)

    def _matrices(self, factor: Term, batch: Sequence[Term], sides: Sequence[Sequence[Term]]) -> Action | None:
        axes = [*batch, *sides[0], *sides[1]]
        extents, index = (
            [self.known[extent(axis)] for axis in axes],
            [static_steps(at) or {} for at in factor.args[1].args],
        )
        place = self.place(factor.args[0], [(steps, True) for steps in index], {axis: k for k, axis in enumerate(axes)})
        view, (start, strides) = place.view, place.flat(len(axes), 0)
        if not view or not place.is_inside(extents) or min(strides) < 0:
            return None
        shape = [*extents[: len(batch)], *map(self._count, sides)]
        return lambda memory: memory.home.handed(memory[view], start, extents, view.dtype, strides).reshape(shape)
