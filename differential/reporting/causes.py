"""What a shrunk failure depends on, found by changing one thing at a time, and the argument that would narrow it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from opsem.differential.cases import Case
from opsem.differential.dtypes import is_float
from opsem.differential.generating.fills import OVERLAPPING
from opsem.differential.generating.frames import Frame
from opsem.differential.operators import ProbedOperator
from opsem.differential.probing.probes import Axis
from opsem.differential.reporting.shrinking import Shrinker
from opsem.differential.running.layouts import LAYOUTS
from opsem.spec.terms import Term


@dataclass(frozen=True)
class Cause:
    text: str
    narrowing: str | None = None
    """The argument of `check` that leaves such cases out. It is only a guess until a check has passed with it."""
    is_in: Callable[[Case], bool] = lambda _: True
    """Whether another case has the same feature."""


def causes(shrinker: Shrinker) -> Iterator[Cause]:
    is_explained = False
    for experiment in (_calling, _layouts, _example, _values, _sizes):
        for cause in experiment(shrinker):
            is_explained = is_explained or bool(cause.narrowing)
            yield cause
    if not is_explained:
        yield from _frames(shrinker)


def _passes(shrinker: Shrinker, cases: Iterable[Case | None]) -> bool:
    """Whether there is such a case, and none of them fails."""
    found = [case for case in cases if case is not None]
    return bool(found) and not any(map(shrinker.flaw_of, found))


def _calling(shrinker: Shrinker) -> Iterator[Cause]:
    flaw = shrinker.flaw
    if flaw.kind == "input changed":
        name = flaw.result
        yield Cause(f"the kernel writes to {name}", f'inplace="{name}" or overwrites=["{name}"]')
    if flaw.kind == "wrong dtype":
        name = flaw.result.partition("]")[0] + "]" if shrinker.origin.frame.variant.trace.is_tuple else "out"
        yield Cause(f"the kernel gives {flaw.actual}", f'dtype_of={{"{name}": "{flaw.actual}"}}')
    if flaw.kind == "hang":
        yield Cause("it may only be slow: the limit is timeout=")


def _layouts(shrinker: Shrinker) -> Iterator[Cause]:
    case = shrinker.case
    if OVERLAPPING in case.layouts.values() and _passes(shrinker, [replace(case, layouts={})]):
        name = next(name for name, layout in case.layouts.items() if layout == OVERLAPPING)
        others = [layout for layout in LAYOUTS if layout != OVERLAPPING]
        yield Cause(
            f"passes when {name} is no view of {case.convention.written[0]}",
            f"layouts={others}",
            lambda c: OVERLAPPING in c.layouts.values(),
        )
    elif case.layouts and _passes(shrinker, [replace(case, layouts={})]):
        names = " and ".join(name.rstrip("=") for name in case.layouts)
        verb = "is" if len(case.layouts) == 1 else "are"
        yield Cause(f"passes when {names} {verb} contiguous", 'layouts=["contiguous"]', lambda c: bool(c.layouts))


def _example(shrinker: Shrinker) -> Iterator[Cause]:
    """In what the case departs from a reference's example, as far as that matters."""
    op = shrinker.space.probed
    if op is not None and not op.is_strict:
        yield from _example_sizes(shrinker, op)
        yield from _example_values(shrinker, op)


def _passes_when_small(shrinker: Shrinker, frame: Frame, **recipe: str) -> bool:
    sizes = shrinker.space.sized(frame, {}, (2, 3, 4), 1000, shrinker.origin.recipe.dtype, shrinker.random)
    return _passes(shrinker, [None if sizes is None else shrinker.variation(frame, sizes, None, **recipe)])


def _example_sizes(shrinker: Shrinker, op: ProbedOperator) -> Iterator[Cause]:
    domain, origin, case = op.description, shrinker.origin, shrinker.case
    frame, slots = origin.frame, {slot.payload: slot for slot in (*origin.frame.tensors, *origin.frame.scalars)}
    # With another choice of options, the ranks may vary where the example's do not.
    other_ranks = [name for name, x in case.tensors() if domain.ranks.get(name, x.ndim) != x.ndim]
    if other_ranks:
        name = other_ranks[0]
        usual = [
            each
            for each in shrinker.space.frames
            if any(s.payload == name and len(each.sizes[s]) == domain.ranks[name] for s in each.tensors)
        ]
        if usual and _passes_when_small(shrinker, usual[0]) and not _passes_when_small(shrinker, frame):
            rank = domain.ranks[name]
            yield Cause(
                f"passes when {name} has the example's rank",
                f'ranks={{"{name}": [{rank}]}}',
                lambda c: c.arguments[name].ndim != rank,
            )
        return

    def dim(axis: Axis) -> Term | None:
        if (slot := slots.get(axis.name)) is None or (axis.position is None and slot.sort.is_tensor):
            return None
        return frame.solver.leader[slot if axis.position is None else frame.sizes[slot][axis.position]]

    def passes(changes: dict[Term, int]) -> bool:
        is_changed = any(origin.sizes[each] != size for each, size in changes.items())
        return is_changed and _passes(shrinker, shrinker.resizings(changes))

    groups = [[each for each in map(dim, axes) if each is not None] for axes in domain.equal_axes()]
    if passes({each: max(origin.sizes[other] for other in dims) for dims in groups for each in dims}):
        yield Cause("passes when the axes that are equal in the example are equal", "keep_equal=True")
        return
    for axis in dict.fromkeys(domain.leader.values()):
        size, own = domain.example[axis], dim(axis)
        is_special = size == 1 or axis.position is None or shrinker.flaw.kind == "exception"
        if is_special and own in frame.dims and own is not None and origin.sizes[own] and passes({own: size}):
            shape = tuple(size if k == axis.position else None for k in range(domain.ranks.get(axis.name, 0)))
            narrowing = f'sizes={{"{axis.name}": {shape}}}' if shape else f'fixed={{"{axis.name}": {size}}}'
            yield Cause(f"passes when {axis} is {size}, as in the example", narrowing)


def _example_values(shrinker: Shrinker, op: ProbedOperator) -> Iterator[Cause]:
    case, recipe = shrinker.case, shrinker.origin.recipe

    def passes(name: str, change: Callable[[np.ndarray], np.ndarray]) -> bool:
        return _passes(shrinker, [case.with_tensors(lambda key, x: np.asarray(change(x)) if key == name else x)])

    for name, x in case.tensors():
        given = op.example.get(name)
        if given is None or x.dtype.kind == "b" or not op.has_values:
            continue
        if (x < 0).any() and given.min() >= 0 and passes(name, np.abs if is_float(x.dtype) else lambda x: x.clip(0)):
            yield Cause(
                f"passes when {name} is not negative, as in the example", f"requires=lambda {name}: {name} >= 0"
            )
        elif (x > 0).any() and given.max() <= 0 and is_float(x.dtype) and passes(name, lambda x: -np.abs(x)):
            yield Cause(
                f"passes when {name} is not positive, as in the example", f"requires=lambda {name}: {name} <= 0"
            )
    usual = next((op.example[name].dtype for name, x in case.tensors() if x.dtype == recipe.index_dtype), None)
    if usual not in (None, recipe.index_dtype):
        wider = case.with_tensors(lambda _, x: x.astype(usual) if x.dtype == recipe.index_dtype else x)
        if _passes(shrinker, [wider]):
            yield Cause(f"passes when the indices are {usual}", f'index_dtypes=["{usual}"]')


def _values(shrinker: Shrinker) -> Iterator[Cause]:
    case = shrinker.case
    if case.holds(_is_special):
        if _passes(shrinker, [case.with_floats(lambda x: np.where(_is_special(x), 1, x))]):
            has_nan = case.holds(np.isnan)
            test = np.isnan if has_nan else np.isinf
            yield Cause(f"passes without {'NaN' if has_nan else 'infinities'}", "finite=True", lambda c: c.holds(test))
    elif case.holds(_is_large) and _passes(shrinker, [case.with_floats(lambda x: np.where(_is_large(x), 1, x))]):
        name = next(name for name, array in case.tensors() if _is_large(array).any())
        narrowing = f"requires=lambda {name}: abs({name}) <= 20"
        yield Cause("passes when no value is beyond ±20", narrowing, lambda c: c.holds(_is_large))


def _is_special(array: np.ndarray) -> np.ndarray:
    return np.asarray(~np.isfinite(array))


def _is_large(array: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(array.astype(np.float64)) > 20)


def _longest(case: Case) -> int:
    return max([abs(case.origin.sizes[dim]) for dim in case.origin.frame.dims], default=0) if case.origin else 0


def _is_empty(case: Case) -> bool:
    return case.origin is not None and any(case.origin.sizes[dim] == 0 for dim in case.origin.frame.dims)


def _sizes(shrinker: Shrinker) -> Iterator[Cause]:
    origin = shrinker.origin

    def passes_at(dim: Term, *sizes: int) -> bool:
        for size in sizes:
            cases = [c for c in shrinker.resizings({dim: size}) if c and c.origin and c.origin.sizes[dim] == size]
            if not _passes(shrinker, cases):
                return False
        return True

    for dim in origin.frame.dims:
        size, (slot,) = origin.sizes[dim], dim.free
        if size == 0 and passes_at(dim, 1, 2):
            narrowing = "min_size=1" if slot.sort.is_tensor else f"requires=lambda {slot}: {slot} >= 1"
            yield Cause(f"passes when {dim} is not 0", narrowing, _is_empty)
        elif size > 2 and passes_at(dim, size - 1):
            narrowing = f"max_size={size - 1}" if size > 8 and slot.sort.is_tensor else ""
            yield Cause(f"first fails when {dim} is {size}", narrowing, lambda c, n=size: _longest(c) >= n)  # type: ignore[misc]
        if slot.sort.is_tensor and size % 128 and origin.frame.cost(origin.sizes) < 2000 and "[" not in slot.payload:
            block = 128 * (size // 128 + 1)
            if passes_at(dim, block, block + 256):
                steps = (2, 4, 8, 16, 32, 64, 128)
                step = next((m for m in steps if size % m and passes_at(dim, block + m, (size // m + 1) * m)), None)
                if step and not passes_at(dim, block + 1):
                    axis = dim.args[1].payload - len(origin.frame.sizes[slot])
                    narrowing = f"requires=lambda {slot}: {slot}.shape[{axis}] % {step} == 0"
                    yield Cause(f"passes when {dim} is a multiple of {step}", narrowing)


def _frames(shrinker: Shrinker) -> Iterator[Cause]:
    """Whether it is a matter of the rank, or of an axis."""
    own, passes = shrinker.origin.frame, partial(_passes_when_small, shrinker, fill="normal")
    if passes(own):
        return
    verdicts = {frame: passes(frame) for frame in shrinker.space.frames if frame.rank <= max(3, own.rank)}
    for slot, value in own.fixed.items():
        values = [frame.fixed.get(slot) for frame in verdicts]
        good = [v for v in dict.fromkeys(values) if all(ok for f, ok in verdicts.items() if f.fixed.get(slot) == v)]
        good = [v for v in good if v is not None and values.count(v) > 1]
        if good and value not in good:
            narrowing = f'fixed={{"{slot}": {good[0]}}}'
            yield Cause(f"passes when {slot} is {' or '.join(map(str, good))}", narrowing, _outside(slot, good))
            return
    ranks = sorted({f.rank for f in verdicts} - {f.rank for f, ok in verdicts.items() if not ok} - {own.rank})
    if ranks and ranks[-1] > min(1, own.rank):
        text = f"passes at rank {' or '.join(map(str, ranks))}"
        yield Cause(text, f"ranks={ranks}", lambda c: c.origin is not None and c.origin.frame.rank not in ranks)


def _outside(slot: Term, good: list[object]) -> Callable[[Case], bool]:
    return lambda case: case.arguments.get(slot.payload) not in good
