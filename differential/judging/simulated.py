"""A kernel's results beside simulated ones, with as few runs as will settle it.

A result passes as soon as the runs explain it, which takes none or one for most. It fails only once so many have not
that no further run would.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from opsem.differential.cases import Flaw
from opsem.differential.dtypes import Array
from opsem.differential.judging.elements import GAIN, Outliers
from opsem.differential.judging.flaws import wrong_element
from opsem.differential.judging.oracle import Oracle
from opsem.differential.judging.typical import Typical

_LEEWAY = {1: None, 2: None, 4: 64.0, 8: 7.0, 16: 2.5, 32: 1.4, 64: 1.0}
"""After so many runs, how much further an error has to be to fail at once.

With these, a normal error of the simulated size fails about once in 10⁹ times at each stage.
"""
ALL_RUNS = max(_LEEWAY)
_BOUNDARY_RUNS = 32
"""The runs with a gain that an element gets to cross a boundary. One that is near it crosses in about half of them."""
_COSTLY = 1 << 21
"""From this cost on, runs take so long that a typical error is reported before any wrong element is known."""


class Simulated:
    """`among` has, for each result, the elements that may fail singly. None stands for all of them."""

    def __init__(self, oracle: Oracle, arrays: Mapping[str, Array], among: Sequence[Array | None]) -> None:
        self.oracle, self.arrays, self.among = oracle, arrays, among
        self.outliers = [Outliers(oracle, k, actual) for k, actual in enumerate(arrays.values())]
        self.typical = [
            Typical(oracle, k, each.actual) if oracle.case.is_ordinary and not each.is_close else None
            for k, each in enumerate(self.outliers)
        ]
        self._natural = self._amplified = self._shaken = 0
        self._has_flipped = False
        """Whether a run on extreme values has changed a sign, as when it crosses a saturated gate's step."""

    def flaw(self, most_runs: int = ALL_RUNS) -> Flaw | None:
        for count, leeway in _LEEWAY.items():
            if count > most_runs or self.is_explained:
                break
            if leeway and self._is_smooth_and_costly:
                self._run(count, 1)  # one run with a gain shows what may overflow, and others judge only elements
                if flaw := self._first_flaw(leeway, by_elements=False):
                    return flaw
            self._run(count, count if count > 2 else 0)
            if leeway and (self.oracle.may_jump or self._has_flipped) and self._first_flaw(leeway):
                self._run(count, _BOUNDARY_RUNS)
            if leeway and (flaw := self._first_flaw(leeway)):
                return flaw
        return None

    @property
    def _is_smooth_and_costly(self) -> bool:
        oracle = self.oracle
        return oracle.cost > _COSTLY and oracle.case.is_ordinary and not oracle.may_jump

    @property
    def is_explained(self) -> bool:
        return self._first_flaw(1.0) is None

    def _run(self, natural: int, amplified: int) -> None:
        for number in range(self._natural, natural):
            for outliers, typical, moved in zip(
                self.outliers, self.typical, self.oracle.deviations(number), strict=True
            ):
                outliers.note(moved, 1.0)
                if typical:
                    typical.note(moved)
        self._natural = max(self._natural, natural)
        self._shake(2 if natural > 1 else 0)
        while self._amplified < min(amplified, _BOUNDARY_RUNS) and any(each.left(None).any() for each in self.outliers):
            for outliers, moved in zip(self.outliers, self.oracle.deviations(self._amplified, GAIN), strict=True):
                outliers.note(moved, GAIN)
                self._has_flipped |= not self.oracle.case.is_ordinary and outliers.is_flipped_by(moved)
            self._amplified += 1
            self._shake(self._amplified)
        self._leave_out_jumps()

    def _shake(self, count: int) -> None:
        while self._shaken < count and self.oracle.is_gradient and self.oracle.may_jump:
            for outliers, marks in zip(self.outliers, self.oracle.kinks(self._shaken), strict=True):
                outliers.note_kinks(marks)
            self._shaken += 1

    def _leave_out_jumps(self) -> None:
        for outliers, typical in zip(self.outliers, self.typical, strict=True):
            jumps = outliers.jumps()
            if typical:
                typical.leave_out(jumps)

    def _first_flaw(self, leeway: float, by_elements: bool = True) -> Flaw | None:
        for k, (name, actual) in enumerate(self.arrays.items()):
            outliers, typical, value = self.outliers[k], self.typical[k], self.oracle.values[k]
            if by_elements and (left := outliers.left(self.among[k], leeway)).any():
                first, count = int(np.argmax(left)), int(outliers.left(self.among[k]).sum())
                return wrong_element(name, value, actual, outliers.places[first], count, outliers.allowed()[first])
            complaint = typical.complaint(name, leeway) if typical else None
            if complaint:
                return Flaw("wrong value", complaint, name, is_typical=True)
        return None

    def slopes(self) -> list[float]:
        """For each result, the relative error that its elements share."""
        return [float(typical.own.slopes[0]) if typical else 0.0 for typical in self.typical]
