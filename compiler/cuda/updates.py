"""A scatter as a sort and a fold. Atomic additions would come in a different order on each run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace as changed

from opsem.compiler.integers import add, extent, greatest, row_major, static_steps, times
from opsem.compiler.keys import bucket_size
from opsem.compiler.steps import Assume, Buffer, Each, Loop, Lowered, Mode, Repeat, Sort, Step
from opsem.reference.dtypes import INT64
from opsem.reference.patterns import axes_in, conjuncts, in_order, new_axis, read
from opsem.spec.simplify import inside, op, replace
from opsem.spec.sorts import INT, tensor_of
from opsem.spec.terms import ONE, TRUE, ZERO, Kind, Term, const, variable


def without_updates(lowered: Lowered) -> Lowered:
    rewriter = _Rewriter(lowered)
    steps = list(rewriter.steps(lowered.steps))
    return changed(lowered, steps=steps, buffers=rewriter.buffers, dtypes=rewriter.dtypes)


def _one_to_one(loop: Loop) -> list[Step]:
    """A sum needs no sort if each axis moves one coordinate of its own by a fixed step. No two points then meet."""
    coordinates = [static_steps(at) for at in loop.index]
    if loop.combine is not Kind.SUM or loop.guard is not TRUE or not loop.target or None in coordinates:
        return []
    moves = [{axis: step for axis, step in each.items() if axis is not ONE} for each in coordinates if each]
    steps = {axis: step for each in moves for axis, step in each.items()}
    if any(len(each) > 1 for each in moves) or steps.keys() != set(loop.axes):
        return []
    are_apart = op(Kind.AND, TRUE, *[op(Kind.NOT, op(Kind.EQ, step, ZERO)) for step in steps.values()])
    total = op(Kind.ADD, read(loop.target, loop.index), loop.value)
    return [Assume(are_apart, "a step is 0"), Loop(Mode.ASSIGN, loop.axes, total, loop.target, loop.index)]


class _Rewriter:
    def __init__(self, lowered: Lowered) -> None:
        self.buffers, self.dtypes = dict(lowered.buffers), dict(lowered.dtypes)

    def _buffer(self, *shape: Term) -> Term:
        name = variable(f"sorted{len(self.buffers)}", tensor_of(INT))
        self.buffers[name], self.dtypes[name] = Buffer(shape, INT64), INT64
        return name

    def steps(self, steps: Sequence[Step]) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, Loop) and step.mode is Mode.UPDATE:
                yield from _one_to_one(step) or self._gathered(step)
            elif isinstance(step, Repeat):
                yield changed(step, turns=self._each(step.turns))
            else:
                yield self._each(step) if isinstance(step, Each) else step

    def _each(self, step: Each) -> Each:
        known = len(self.buffers)
        steps = list(self.steps(step.steps))
        return changed(step, steps=steps, own=[*step.own, *list(self.buffers)[known:]])

    def _gathered(self, loop: Loop) -> Iterator[Step]:
        """Only the axes that move a key are sorted. One that is a coordinate by itself stays as it is."""
        assert loop.target
        index, shape = list(loop.index), self.buffers[loop.target].shape
        dims = [k for k, at in enumerate(index) if at not in loop.axes or at in axes_in(*index[:k], *index[k + 1 :])]
        keys, sizes = [index[k] for k in dims], [greatest(shape[k], ZERO) for k in dims]
        keyed = tuple(in_order(axes_in(*keys)))
        extents = [greatest(extent(axis), ZERO) for axis in keyed]

        # The points are sorted by the cell that they go to. Those that are left out get the bucket after the last.
        early = [part for part in conjuncts(loop.guard) if axes_in(part).issubset(keyed)]
        passes, cells = op(Kind.AND, TRUE, *early, *map(inside, keys, sizes)), times(*sizes)
        sort = Sort(self._buffer(*extents), cells, self._buffer(add(cells, const(3))))
        sort.order = self._buffer(times(*extents))
        yield Loop(Mode.ASSIGN, keyed, op(Kind.WHERE, passes, row_major(keys, sizes), cells), sort.keys, keyed)
        yield sort

        # Each cell then folds the points of its bucket, whose coordinates are the digits of their flat positions.
        for k, size in zip(dims, sizes, strict=True):
            index[k] = new_axis(size, [*loop.axes, *[index[j] for j in dims if j < k]])
        bucket, turn = row_major([index[k] for k in dims], sizes), new_axis(times(*extents), [*loop.axes, *index])
        rest, point = read(sort.order, [add(read(sort.starts, [bucket]), turn)]), {}
        for axis, size in reversed(list(zip(keyed, extents, strict=True))):
            point[axis] = rest if axis is keyed[0] else op(Kind.MOD, rest, size)
            rest = op(Kind.FLOORDIV, rest, size)
        over, stop = (*[axis for axis in loop.axes if axis not in (*keyed, *index)], turn), bucket_size(sort, bucket)
        late = [replace(part, point) for part in conjuncts(loop.guard) if part not in early]
        guard, value = op(Kind.AND, op(Kind.LT, turn, stop), *late), replace(loop.value, point)
        fold = changed(loop, mode=Mode.FOLD, axes=(*index, *over), index=tuple(index), over=over)
        yield changed(fold, value=value, guard=guard, resumes=True, stop=(turn, stop))
