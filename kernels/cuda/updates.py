"""A scatter as a sort and a fold. Atomic additions would come in a different order on each run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace as changed

from opsem.kernels.compiler.facts import add, extent, greatest, row_major, times
from opsem.kernels.compiler.keys import bucket_size
from opsem.kernels.compiler.steps import Buffer, Each, Loop, Lowered, Mode, Product, Repeat, Sort, Step
from opsem.reference.dtypes import INT64
from opsem.spec.patterns import axes_in, conjuncts, in_order, new_axis, read
from opsem.spec.simplify import inside, op, replace
from opsem.spec.sorts import INT, tensor_of
from opsem.spec.terms import TRUE, ZERO, Kind, Term, const, variable


def without_updates(lowered: Lowered) -> Lowered:
    buffers, dtypes = dict(lowered.buffers), dict(lowered.dtypes)

    def buffer(*shape: Term) -> Term:
        name = variable(f"sorted{len(buffers)}", tensor_of(INT))
        buffers[name], dtypes[name] = Buffer(shape, INT64), INT64
        return name

    def each(step: Each) -> Each:
        known = len(buffers)
        return changed(step, steps=list(visited(step.steps)), own=[*step.own, *list(buffers)[known:]])

    def visited(steps: Sequence[Step]) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, Loop) and step.mode is Mode.UPDATE:
                yield from gathered(step)
            elif isinstance(step, Product):
                yield changed(step, before=list(visited(step.before)), loops=list(visited(step.loops)))
            elif isinstance(step, Repeat):
                yield changed(step, turns=each(step.turns))
            else:
                yield each(step) if isinstance(step, Each) else step

    def gathered(loop: Loop) -> Iterator[Step]:
        """Only the axes that move a key are sorted. One that is a coordinate by itself stays as it is."""
        assert loop.target
        index, shape = list(loop.index), buffers[loop.target].shape
        dims = [k for k, at in enumerate(index) if at not in loop.axes or at in axes_in(*index[:k], *index[k + 1 :])]
        keys, sizes = [index[k] for k in dims], [greatest(shape[k], ZERO) for k in dims]
        keyed = tuple(in_order(axes_in(*keys)))
        extents = [greatest(extent(axis), ZERO) for axis in keyed]
        early = [part for part in conjuncts(loop.guard) if axes_in(part).issubset(keyed)]
        passes = op(Kind.AND, TRUE, *early, *map(inside, keys, sizes))
        sort = Sort(buffer(*extents), cells := times(*sizes), buffer(add(cells, const(3))))
        sort.order = buffer(times(*extents))
        yield Loop(Mode.ASSIGN, keyed, op(Kind.WHERE, passes, row_major(keys, sizes), cells), sort.keys, keyed)
        yield sort
        for k, size in zip(dims, sizes, strict=True):
            index[k] = new_axis(size, [*loop.axes, *[index[j] for j in dims if j < k]])
        bucket, turn = row_major([index[k] for k in dims], sizes), new_axis(times(*extents), [*loop.axes, *index])
        rest, point = read(sort.order, [add(read(sort.starts, [bucket]), turn)]), {}
        for axis, size in reversed(list(zip(keyed, extents, strict=True))):
            point[axis], rest = rest if axis is keyed[0] else op(Kind.MOD, rest, size), op(Kind.FLOORDIV, rest, size)
        over, stop = (*[axis for axis in loop.axes if axis not in (*keyed, *index)], turn), bucket_size(sort, bucket)
        late = [replace(part, point) for part in conjuncts(loop.guard) if part not in early]
        guard, value = op(Kind.AND, op(Kind.LT, turn, stop), *late), replace(loop.value, point)
        fold = changed(loop, mode=Mode.FOLD, axes=(*index, *over), index=tuple(index), over=over)
        yield changed(fold, value=value, guard=guard, resumes=True, stop=(turn, stop))

    steps = list(visited(lowered.steps))
    return changed(lowered, steps=steps, buffers=buffers, dtypes=dtypes)
