"""A scatter as a sort and a fold. Atomic additions would come in a different order on each run."""

from opsem.compiler.builder import Builder
from opsem.compiler.keys import bucket_size, key_count, member, sorted_by
from opsem.compiler.shorthands import (
    axes_for,
    axes_of,
    both,
    equal,
    extent,
    floordiv,
    less,
    modulo,
    negated,
    static_steps,
    without,
)
from opsem.compiler.steps import Loop, Mode
from opsem.reference.patterns import Grouping, axes_in, new_axis
from opsem.spec.simplify import replace
from opsem.spec.terms import ONE, ZERO


def without_races(builder: Builder, loop: Loop) -> Loop:
    """Each point may have a thread if each axis moves one coordinate of its own by a fixed step: no two then meet."""
    moves = [static_steps(coordinate) or {} for coordinate in loop.index]
    if not all(0 < len(steps) <= 2 for steps in moves) or not axes_in(*loop.index).issuperset(loop.axes):
        return _gathered(builder, loop) if loop.combine else loop
    steps = [step for steps in moves for axis, step in steps.items() if axis is not ONE]
    builder.assume(both(*[negated(equal(step, ZERO)) for step in steps]), "a step is 0")
    return loop


def _gathered(builder: Builder, loop: Loop) -> Loop:
    """The points are sorted by the cell that they go to, and each cell folds those of its bucket.

    Only the axes that move a key are sorted. One that is a coordinate by itself stays as it is.
    """
    assert loop.target
    index, shape = list(loop.index), builder.buffers[loop.target]
    dims = [k for k, at in enumerate(index) if at not in loop.axes or at in axes_in(*index[:k], *index[k + 1 :])]
    keys, cells = tuple(index[k] for k in dims), axes_for([shape[k] for k in dims], *loop.axes)
    for k, cell in zip(dims, cells, strict=True):
        index[k] = cell
    keyed = axes_of(*keys)
    sort, bucket = sorted_by(builder, Grouping(keyed, keys), cells)
    turn, stop = new_axis(key_count(builder, sort), loop.axes + cells), bucket_size(sort, bucket)
    rest, point = member(builder, sort, bucket, turn), {}
    for axis in reversed(keyed):  # the coordinates of a point are the digits of its flat position
        point[axis] = rest if axis is keyed[0] else modulo(rest, extent(axis))
        rest = floordiv(rest, extent(axis))
    value, guard = replace(loop.value, point), both(less(turn, stop), replace(loop.guard, point))
    over = (*without(loop.axes, [*keyed, *index]), turn)
    return Loop(
        Mode.FOLD, (*index, *over), value, loop.target, index, loop.combine, over, guard, None, True, (turn, stop)
    )
