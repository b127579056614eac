"""From a case that fails to the simplest one that fails in the same way: layouts, sizes, ranks, then values."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

from opsem.differential.cases import Case, Flaw, Origin, built
from opsem.differential.dtypes import Array, bits, is_float
from opsem.differential.generating.frames import Frame, is_axis
from opsem.differential.generating.solver import Values
from opsem.differential.generating.space import Space
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import Term

_RUNGS = [1, 2, 3, *[(1 << power) + more for power in range(2, 31) for more in (0, 1)]]
"""The sizes that are tried first, in rising order."""
_FEW = 12
"""The elements of a tensor this small are simplified one by one."""


class OutOfTries(Exception):
    pass


class Shrinker:
    def __init__(self, space: Space, case: Case, flaw: Flaw, run: Callable[[Case], Flaw | None], tries: int) -> None:
        self.space, self.case, self.flaw, self._run, self.tries = space, case, flaw, run, tries
        self.random = Random(0)
        self._is_plain = False
        """Whether the recipe alone gives failing values, so that there are none to keep."""

    @property
    def origin(self) -> Origin:
        assert self.case.origin is not None
        return self.case.origin

    def flaw_of(self, case: Case | None) -> Flaw | None:
        """How a case fails, if it does. It counts as a try."""
        if case is None:
            return None
        if self.tries <= 0:
            raise OutOfTries
        self.tries -= 1
        return self._run(case)

    def variation(self, frame: Frame, sizes: Values, values: Values | None = None, **recipe: Any) -> Case | None:
        case = built(self.case.op, frame, sizes, replace(self.origin.recipe, **recipe), values)
        return case and replace(case, layouts=self.case.layouts)

    def _adopts(self, case: Case | None) -> bool:
        flaw = self.flaw_of(case)
        if case is None or flaw is None or flaw.symptom != self.flaw.symptom:
            return False
        self.case, self.flaw = case, flaw
        return True

    def shrink(self, may_be_contiguous: bool) -> None:
        if may_be_contiguous and self.case.layouts and not self._adopts(replace(self.case, layouts={})):
            for name in [*self.case.layouts] if len(self.case.layouts) > 1 else ():
                self._adopts(replace(self.case, layouts={k: v for k, v in self.case.layouts.items() if k != name}))
        origin = self.origin
        if not origin.frame.rules.constraints:
            self._is_plain = self._adopts(self.variation(origin.frame, origin.sizes, fill="equal"))
        for dim in origin.frame.dims if sum(origin.sizes[dim] == 0 for dim in origin.frame.dims) > 1 else ():
            if self.origin.sizes[dim] == 0:  # keep only the zeros that matter
                any(map(self._adopts, self.resizings({dim: 1})))
        self._sizes()
        while self._lower_rank():
            self._sizes()
        self._values()
        if self._sizes():
            self._values()

    def _weight(self, sizes: Values, frame: Frame) -> int:
        return sum(abs(sizes[dim]) for dim in frame.dims)

    def resizings(self, changes: Mapping[Term, int], frame: Frame | None = None) -> Iterator[Case | None]:
        """The case with other sizes: its start, its end, its middle, and values drawn anew."""
        origin = self.origin
        frame = frame or origin.frame
        preferences = {unknown: origin.sizes.get(unknown, 1) for unknown in frame.solver.unknowns} | dict(changes)
        sizes = frame.solver.solve(preferences, self.random, [*changes])
        if sizes is not None:
            for share in () if self._is_plain else (0, 1, 0.5)[: 2 + (frame.cost(sizes) < 100)]:
                yield self.variation(frame, sizes, frame.resized(sizes, origin.recipe, origin.values, share))
            yield self.variation(frame, sizes)

    def _smaller(self, dims: list[Term], size: int) -> bool:
        frame, weight = self.origin.frame, self._weight(self.origin.sizes, self.origin.frame)
        cases = self.resizings(dict.fromkeys(dims, size))
        return any(c and c.origin and self._weight(c.origin.sizes, frame) < weight and self._adopts(c) for c in cases)

    def _sizes(self) -> bool:
        frame, start = self.origin.frame, self.case
        for _ in range(3):
            before = self.case
            if sum(self.origin.sizes[dim] > 1 for dim in frame.dims) > 2:
                self._smaller([dim for dim in frame.dims if self.origin.sizes[dim] > 1], 1)
            for dim in sorted(frame.dims, key=self.origin.sizes.__getitem__):
                twins = [other for other in frame.dims if self.origin.sizes[other] == self.origin.sizes[dim]]
                if len(twins) > 1 and self.origin.sizes[dim] > 8:
                    self._descend(twins)
                self._descend([dim])
            if self.case is before:
                break
        return self.case is not start

    def _descend(self, dims: list[Term]) -> None:
        def size() -> int:
            return int(self.origin.sizes[dims[0]])

        is_count = not is_axis(dims[0])
        passing = 0
        for rung in [*[0] * is_count, *_RUNGS]:
            if rung >= abs(size()) or self._smaller(dims, rung):
                break
            passing = rung if rung % 2 else passing
        # Halve the gap. Keeping to odd or to even sizes steps over the multiples at which a tail is empty.
        while size() - passing > 2:
            middle = (size() + passing) // 2
            middle += (middle - size()) % 2 * (1 if middle + 1 < size() else -1)
            if middle <= passing or not self._smaller(dims, middle):
                passing = max(middle, passing + 1)
        if size() > 5:
            self._smaller(dims, size() - 1)

    def _lower_rank(self) -> bool:
        old, sizes = self.origin.frame, self.origin.sizes

        def order(frame: Frame) -> int:
            return sum(map(len, frame.sizes.values())) + len(frame.sizes)

        for frame in sorted(self.space.below(old), key=order):
            if order(frame) < order(old) and not self._is_below_example(frame):
                preferences: dict[Term, int] = {}
                shapes = {slot.payload: list(old.shape(slot, sizes)) for slot in old.sizes}
                for slot, unknowns in frame.sizes.items():
                    shape = shapes.get(slot.payload, [])
                    while len(shape) > len(unknowns):
                        shape.remove(min(shape, key=lambda size: size or np.inf))
                    preferences |= {u: size for u, size in zip(unknowns, shape, strict=False) if u in frame.dims}
                cases = self.resizings(preferences, frame)
                if any(
                    c and c.origin and frame.cost(c.origin.sizes) <= old.cost(sizes) and self._adopts(c) for c in cases
                ):
                    return True
        return False

    def _is_below_example(self, frame: Frame) -> bool:
        """A kernel need not take such ranks, so a failure there would read as a false alarm."""
        ranks = self.space.probed.description.ranks if self.space.probed else {}
        return any(len(frame.sizes[slot]) < ranks.get(slot.payload, 0) for slot in frame.tensors)

    def _with(self, slot: Term, array: Array) -> bool:
        origin = self.origin
        if array.tobytes() == origin.values[slot].tobytes():
            return True
        case = self.variation(origin.frame, origin.sizes, origin.values | {slot: array})
        is_kept = case is not None and case.origin is not None and case.origin.values[slot] is array
        if is_kept and self._adopts(case):
            self._is_plain = False
        return self.case is case

    def _values(self) -> None:
        frame = self.origin.frame
        for dim in (unknown for unknown in frame.solver.unknowns if unknown.sort is REAL):
            if self.origin.sizes[dim] != 1:
                self._adopts(next(self.resizings({dim: type(self.origin.sizes[dim])(1)}), None))
        for slot in frame.tensors:
            if slot not in frame.variant.given and self.origin.values[slot].size:
                self._simplify(slot)

    def _simplify(self, slot: Term) -> None:
        def current() -> Array:
            return np.array(self.origin.values[slot])

        array = current()
        counting = (np.arange(array.size) + (slot.sort.element is not INT)).reshape(array.shape).astype(array.dtype)
        wholes = [np.zeros_like(array), np.ones_like(array)][:: 1 if slot.sort.element is INT else -1]
        if any(self._with(slot, simple) for simple in (*wholes, counting)):
            return
        if is_float(array.dtype):
            self._with(slot, np.asarray(np.rint(array) + array.dtype.type(0)))
        for background in wholes[::-1] if array.size > _FEW else ():
            spans, left = [(0, array.size // 2), (array.size // 2, array.size)], 6 * array.size.bit_length()
            while spans and (left := left - 1):
                (start, stop), trial = spans.pop(0), current()
                trial.flat[start:stop] = background.flat[0]
                if not self._with(slot, trial) and stop - start > 1:
                    spans += [(start, (start + stop) // 2), ((start + stop) // 2, stop)]
            if not spans:
                break
        unusual = np.flatnonzero((bits(current()) != bits(wholes[0])) & (bits(current()) != bits(wholes[1])))
        for place in unusual if len(unusual) <= _FEW else ():
            for simpler in _simpler(current().flat[place]):
                trial = current()
                trial.flat[place] = simpler
                if self._with(slot, trial):
                    break


def _simpler(value: Any) -> list[Any]:
    if not is_float(value.dtype):
        return [0, 1, *[2**p + 1 for p in (8, 11, 24, 53) if 2**p < value]]
    number = float(value)
    return [0, 1, -1, *[float(f"{number:.{digits}g}") for digits in (1, 2, 4)]]
