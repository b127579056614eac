"""A check's time: each pass gets a share of the budget, and no call of a slow kernel may take much of it."""

from __future__ import annotations

import math
import time

from opsem.differential.cases import Case
from opsem.differential.efforts import EFFORTS
from opsem.differential.settings import Settings
from opsem.spec.terms import Term

_BRISK = 0.002
"""A kernel that has answered this fast then gets every case, so that they follow from the seed alone."""


def _sizes(case: Case) -> dict[Term, int]:
    origin = case.origin
    return {dim: abs(origin.sizes[dim]) for dim in origin.frame.dims} if origin else {}


class Pace:
    def __init__(self, settings: Settings) -> None:
        self.began, self._budget = time.perf_counter(), settings.seconds or math.inf
        self._share = self._budget / (len(settings.dtypes) * (1 + len(settings.shapes)) * (1 + settings.gradients))
        self.longest_call = self._share / 12 if settings.seconds else EFFORTS[settings.effort].longest_call
        self._end = self.began
        self._calls: list[tuple[dict[Term, int], float]] = []
        self._fastest = math.inf
        self.skipped = 0

    def start_pass(self) -> None:
        """Each dtype, each of the user's shapes and the gradient is one. It also gets the time that others left."""
        self._end += self._share
        self._calls, self._fastest, self.skipped = [], math.inf, 0

    def is_late(self) -> bool:
        return time.perf_counter() >= self._end

    def end_of_shrinking(self) -> float:
        """A failure that is found at the last moment is still made smaller."""
        return max(self.began + self._budget, time.perf_counter() + self._budget / 2)

    def took(self, case: Case, seconds: float) -> None:
        if all(array.size for _, array in case.tensors()):  # with nothing to do, a kernel shows nothing of its speed
            self._calls.append((_sizes(case), seconds))
            self._fastest = min(self._fastest, seconds)

    def allows(self, case: Case) -> bool:
        """Whether some earlier call says that this one is short enough, even if its time grows with every size.

        So an axis that a kernel has shown to be cheap, as a vectorised one is, goes on growing after the others stop.
        """
        if self._budget == math.inf and self._fastest < _BRISK:
            return True
        wanted, most = _sizes(case), max(self.longest_call, 3 * self._fastest)
        for sizes, seconds in reversed(self._calls):
            growth = math.prod([max(1, size / (sizes.get(dim) or 1)) for dim, size in wanted.items()])
            if max(seconds - self._fastest, seconds / 4) * growth <= most:
                return True
        self.skipped += bool(self._calls)
        return not self._calls
