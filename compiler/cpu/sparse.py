"""Results that are one constant nearly everywhere. Filling them and then writing the exceptions tests far fewer points.

The exceptions are written by an UPDATE with no `combine`, which replaces what the target holds.
"""

from __future__ import annotations

from dataclasses import replace as changed

from opsem.compiler.bodies import constants_cast
from opsem.compiler.integers import extent
from opsem.compiler.steps import Loop, Lowered, Mode, is_static, reads_data
from opsem.reference.patterns import conjuncts, is_equation, read
from opsem.spec.simplify import inside, op, replace
from opsem.spec.terms import FALSE, TRUE, Kind


def with_scatters(lowered: Lowered) -> Lowered:
    steps = [each for step in lowered.steps for each in (_keyed(step) if isinstance(step, Loop) else [step])]
    return _without_marks(changed(lowered, steps=steps))


def _keyed(loop: Loop) -> list[Loop]:
    """For a map `where(key == axis, value, constant)`."""
    choice = constants_cast(loop.value)
    if loop.mode is not Mode.ASSIGN or choice.kind is not Kind.WHERE or not is_static(choice.args[2]):
        return [loop]
    tests = list(conjuncts(choice.args[0]))
    for test in filter(is_equation, tests):
        for axis, key in (test.args, test.args[::-1]):
            if axis in loop.axes and axis not in key.free and reads_data(key):
                guard = op(Kind.AND, inside(key, extent(axis)), *[each for each in tests if each is not test])
                value, guard, *index = (replace(term, {axis: key}) for term in (choice.args[1], guard, *loop.index))
                axes = tuple(each for each in loop.axes if each is not axis)
                exceptions = Loop(Mode.UPDATE, axes, value, loop.target, tuple(index), guard=guard)
                return [changed(loop, value=choice.args[2]), exceptions]
    return [loop]


def _without_marks(lowered: Lowered) -> Lowered:
    """A last step that picks one of two constants by a scattered ∃ needs no table of truths."""
    loops = [step for step in lowered.steps[-3:] if isinstance(step, Loop)]
    if len(loops) < 3 or len(lowered.results) > 1:
        return lowered
    (fill, marks, last), choice = loops, constants_cast(loops[2].value)
    if not (fill.target and last.target and choice.kind is Kind.WHERE and all(map(is_static, choice.args[1:]))):
        return lowered
    target, table = lowered.buffers[last.target], lowered.buffers[fill.target]
    is_marked = (fill.value, marks.mode, marks.target, marks.value) == (TRUE, Mode.UPDATE, fill.target, FALSE)
    is_whole = last.index == last.axes and target.shape == table.shape == tuple(map(extent, last.axes))
    if not (is_marked and is_whole and fill.mode is last.mode is Mode.ASSIGN):
        return lowered
    unmarked = read(fill.target, last.axes)
    for test, (usual, other) in (unmarked, choice.args[1:]), (op(Kind.NOT, unmarked), choice.args[:0:-1]):
        if choice.args[0] is test:
            exceptions = changed(marks, target=last.target, value=other, combine=None)
            return changed(lowered, steps=[*lowered.steps[:-3], changed(last, value=usual), exceptions])
    return lowered
