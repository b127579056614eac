"""A check's time: what compiling takes is not counted, each pass gets a share, and no one call may take much of it."""

import math
import time
from collections.abc import Hashable
from dataclasses import dataclass

from opsem.differential.cases import Case
from opsem.differential.efforts import EFFORTS
from opsem.differential.generating.frames import Frame
from opsem.differential.generating.solver import Values
from opsem.differential.settings import Settings
from opsem.spec.terms import Term

_BRISK = 0.002
"""A kernel that has answered this fast then gets every case, so that they follow from the seed alone."""
_COMPILING, _SLOWER = 0.02, 3
"""A call has compiled something if it takes 20 ms more than three times as long as another of the same shapes."""
_START_UP = 3
"""So many calls of the first shapes may be slow, as when a kernel is compiled and then tuned."""
_SHRINKING = 1.15
"""A failure that is found at the last moment may stretch the budget this far."""
_EMULATED_CALLS = 60
"""On the emulator a long loop takes one turn at a time. A further case may be expected to take 1/60 of its pass."""
_NEEDED = 30
"""With no budget, a case that no check may pass without may take this many times as long as another."""
_NEEDED_SHARE = 0.3
"""Past this much of a pass's time, further values at the same sizes would leave none for the other cases."""
_HARD_SHARE = 0.25
"""With no budget, making and judging the hard cases gets this much of a pass's time, however late it is."""


@dataclass
class _Shapes:
    """The calls with one set of sizes."""

    sizes: dict[Term, int]
    charged: list[float]
    """The seconds of each that count against the budget."""
    own: float
    """The least that making such a case and judging it has taken."""


class Pace:
    def __init__(self, settings: Settings, is_patient: bool = True) -> None:
        """Unless it `is_patient`, the cases that a pass can do without are on a clock even with no budget."""
        self._effort, self._budget = EFFORTS[settings.effort], settings.seconds or math.inf
        self._passes, self._is_emulated = len(settings.dtypes) * (1 + settings.gradients), False
        patience = self._effort.patience / 2 if self._passes == 1 else self._effort.patience
        self.limit = settings.seconds or (math.inf if is_patient else patience)
        self._share = self.limit / self._passes
        self.longest_call = self._share / 12 if settings.seconds else self._effort.longest_call
        self.batch = min(1.0, self._budget / 20)
        """The most seconds of calls that are sent to a worker at once."""
        self.began, self._uncounted, self._end, self._part_end = time.perf_counter(), 0.0, 0.0, 0.0
        self.start_pass()
        self._end = 0.0

    @property
    def spent(self) -> float:
        return time.perf_counter() - self.began - self._uncounted

    @property
    def position(self) -> float:
        """The part of its time that the pass at hand has used."""
        return 0.0 if self.limit == math.inf else 1 - (self._end - self.spent) / self._share

    def leave_out(self, seconds: float) -> None:
        self._uncounted += seconds

    def start_pass(self) -> None:
        """Each dtype and the gradient is one. It also gets the time that others left."""
        self._end += self._share
        self._seen: dict[Hashable, _Shapes] = {}
        self._fastest, self._compiled, self._compiles = math.inf, 0.0, 0
        self._is_settled, self._waits = True, False
        self._last: dict[Term, int] = {}
        self.skipped = 0

    def emulates(self, compiling: float) -> None:
        """The last call ran on the emulator, which says how long it has spent on compiling."""
        self.leave_out(compiling)
        if compiling > _COMPILING:
            self._compiles, self._compiled = self._compiles + 1, self._compiled + compiling
        if not self._is_emulated and self._budget == math.inf:
            self._share = min(self._share, self._effort.emulating)
            self._end, self.limit = self.spent + self._share, self._share * self._passes
            self.longest_call = self._share / _EMULATED_CALLS
        self._is_emulated = True

    def give_back(self) -> None:
        """The pass at hand will start again."""
        self._end -= self._share

    def start_part(self, left: int, is_hard: bool = False) -> None:
        """Of the cases that the pass can do without. `left` parts share what time it still has.

        Unless the user has set a budget, a kernel cannot escape the hard cases by being slow.
        """
        self._part_end = self.spent + (self._end - self.spent) / left
        self._waits = is_hard and self._budget == math.inf
        if self._waits:
            self._part_end = max(self._part_end, self.spent + _HARD_SHARE * self._share)

    def is_late(self, is_needed: bool) -> bool:
        if is_needed:  # the next call may show that the last one was compiling
            return self._is_settled and self.spent >= self._budget
        return self.spent >= self._part_end

    def is_behind(self) -> bool:
        """Whether the needed cases have had their share of a clock of our own, and so should be as few as will do."""
        return self._budget == math.inf and not self._is_emulated and self.position > _NEEDED_SHARE

    def time_to_investigate(self) -> float:
        return min(self._effort.patience / 2, _SHRINKING * self._budget - self.spent)

    def reuses_shapes(self) -> bool:
        """Whether each new shape is compiled, and that has taken long enough."""
        patience = self._effort.emulating if self._is_emulated else self._effort.patience
        return self._compiles >= _START_UP and self._compiled >= min(self._budget, patience)

    def took(self, case: Case, seconds: float, own: float) -> None:
        """`seconds` are the kernel's, and `own` ours."""
        if self._waits:
            self._part_end += seconds
        if case.origin is None:
            return
        sizes = {dim: abs(case.origin.sizes[dim]) for dim in case.origin.frame.dims}
        shapes = self._seen.setdefault(tuple(array.shape for _, array in case.tensors()), _Shapes(sizes, [], own))
        shapes.own, self._last = min(shapes.own, own), sizes
        # Once a kernel is known to compile for each shape, a first call needs no second to show it.
        is_new = not shapes.charged and self._compiles >= _START_UP and not self._is_emulated
        shapes.charged.append(seconds)
        steady = min(*shapes.charged, self._expected(sizes, is_hopeful=False) if is_new else math.inf)
        for k, charged in enumerate(shapes.charged):
            if charged > _SLOWER * steady + _COMPILING and not self._is_emulated:
                shapes.charged[k], self._compiles = steady, self._compiles + 1
                self._compiled += charged - steady
                self.leave_out(charged - steady)
        is_repeated = len(shapes.charged) >= (_START_UP if len(self._seen) == 1 else 2)
        self._is_settled = self._is_emulated or steady < _COMPILING or is_repeated
        if all(array.size for _, array in case.tensors()):  # with nothing to do, a kernel shows nothing of its speed
            self._fastest = min(self._fastest, steady)
        else:
            shapes.sizes = {}

    def _expected(self, wanted: dict[Term, int], is_hopeful: bool, enough: float = 0.0) -> float:
        """The least that some earlier call says of this one, if time grows with every size.

        So an axis that a kernel has shown to be cheap, as a vectorised one is, goes on growing after the others stop.
        """
        least = math.inf
        for shapes in reversed(self._seen.values()):
            growth = math.prod([max(1, size / (shapes.sizes.get(dim) or 1)) for dim, size in wanted.items()])
            seconds = min(shapes.charged)
            growing = max(seconds - self._fastest, 0 if is_hopeful else seconds / 4)
            # With no budget, the effort already limits what a needed case costs us.
            own = shapes.own if enough and not (is_hopeful and self._budget == math.inf) else 0.0
            if (least := min(least, seconds + (growing + own / 4) * (growth - 1))) <= enough:
                break
        return least

    def allows(self, frame: Frame, sizes: Values, is_needed: bool) -> bool:
        if not self._seen or (self.limit == math.inf and self._fastest < _BRISK):
            return True
        if not is_needed:
            most = max(self.longest_call, 3 * min(min(shapes.charged) for shapes in self._seen.values()))
        else:
            left = _SHRINKING * self._budget - self.spent
            most = _NEEDED * self._effort.longest_call if self._budget == math.inf else left
        wanted = {dim: abs(sizes[dim]) for dim in frame.dims}
        is_again = not self._is_settled and wanted == self._last
        is_allowed = is_again or self._expected(wanted, is_needed, max(most, 1e-9)) <= most
        self.skipped += not is_allowed
        return is_allowed
