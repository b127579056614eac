"""A costly function that a fold and some other loop would each compute at every point is computed once, into a buffer.

Those loops usually run a task at a time, so the buffer stays in the cache.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace as changed

from opsem.compiler.builder import canonical
from opsem.compiler.cpu.arithmetic import FUNCTIONS
from opsem.compiler.facts import extent
from opsem.compiler.pieces import mapped, varying_parts
from opsem.compiler.steps import Buffer, Loop, Lowered, Mode, Product, Step
from opsem.reference.patterns import axes_in, read
from opsem.spec.simplify import replace, rewrite
from opsem.spec.sorts import REAL, tensor_of
from opsem.spec.terms import Kind, Term, variable


def _calls(step: Step) -> Iterator[tuple[Term, Term, tuple[Term, ...]]]:
    """Each call, the same with canonical axes, and its own axes in the order of the read that has them all."""
    if isinstance(step, Product):
        yield from (call for each in step.before for call in _calls(each))
    elif isinstance(step, Loop) and not (step.state or step.stop):
        for call in varying_parts(step.value):
            if call.kind is Kind.MATH and call.payload in FUNCTIONS and call.payload != "sqrt":
                indices = (part.args[1].args for part in varying_parts(call) if part.kind is Kind.READ)
                every = (tuple(dict.fromkeys(entry for entry in index if entry in step.axes)) for index in indices)
                if axes := next((axes for axes in every if set(axes) == axes_in(call)), None):
                    yield call, replace(call, dict(zip(axes, canonical(axes), strict=True))), axes


def with_shared_calls(lowered: Lowered) -> Lowered:
    counts = Counter(same for step in lowered.steps for same in {same for _, same, _ in _calls(step)})
    folds = [step for step in lowered.steps if isinstance(step, Loop) and step.mode is Mode.FOLD]
    shared = {same for step in folds for _, same, _ in _calls(step) if counts[same] > 1}
    buffers, tables, steps = dict(lowered.buffers), dict[Term, Term](), list[Step]()

    def reading(step: Step) -> Step:
        if isinstance(step, Product):
            return changed(step, before=[*map(reading, step.before)], loops=[*map(reading, step.loops)])
        reads = {call: read(tables[same], axes) for call, same, axes in _calls(step) if same in tables}
        return mapped(step, lambda term: rewrite(term, reads)) if reads and isinstance(step, Loop) else step

    for step in lowered.steps:
        for _, same, axes in _calls(step):
            if same in shared and same not in tables:
                own, table = tuple(canonical(axes)), variable(f"<shared>{len(tables)}", tensor_of(REAL))
                steps.append(reading(Loop(Mode.ASSIGN, own, same, table, own)))
                tables[same], buffers[table] = table, Buffer(tuple(map(extent, own)), lowered.work)
        steps.append(reading(step))
    dtypes = {**lowered.dtypes, **dict.fromkeys(tables.values(), lowered.work)}
    return changed(lowered, steps=steps, buffers=buffers, dtypes=dtypes)
