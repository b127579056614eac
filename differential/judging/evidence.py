"""What the passing cases of one operator and dtype show together: a bias that no single one does, and that the judges
would have caught a wrong kernel.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from opsem.differential.cases import Case, Flaw, Verdict
from opsem.differential.dtypes import Array, converted, is_float, limits, peak
from opsem.differential.judging.comparison import BY_SIMULATION, compared, named
from opsem.differential.judging.oracle import Oracle
from opsem.differential.judging.typical import MARGIN, biased, share, sums
from opsem.differential.running.harness import slots_in
from opsem.reference.bounds.simulation import typical
from opsem.reference.bounds.units import unit_roundoff

_WON, _LOST, _CERTAIN = math.log(1.8), math.log(0.2), math.log(1e7)
"""A sign test, as a bet that each case is biased. A right kernel wins at most half, so its stake cannot be expected to
grow, and the chance that it grows 10⁷-fold is at most 10⁻⁷. That takes 28 wins in a row."""
_SHARP = 1.5
"""A resolution within this factor of the bias that is always allowed needs no further cases."""
_COARSEST, _COARSEST_UNITS = 0.01, 16
"""A resolution beyond both 1% and 16 units of rounding is no evidence."""
_SPOILT_RUNS, _FEW_RUNS = 16, 4
"""The most runs for a spoilt result, and for a costly one if they will do. So a resolution errs on the coarse side."""
_FIRST_TRIES, _STRIDE, _LAST_TRY = 6, 8, 192
"""A way to spoil a result is tried on the first cases, and then on one in eight."""
_GROWTH = 3
"""A resolution is measured again once a result has this many times the elements."""
_LARGE_RESULT = 1 << 20
"""With more elements, judging a spoilt result takes most of a second."""
_GREATEST_FACTOR = 0.9
"""A result that is scaled down by more than this would vanish, or change its sign."""
_ORACLE_NOISE = 1000
"""A change has to be this many times the oracle's own rounding error."""
_NOTHING = 1e-9
"""A value below this share of the rounding error is 0 but for float64's own rounding."""


class _Bet(NamedTuple):
    case: Case | None
    """Only kept if its slope is not explained."""
    slope: float
    low: float
    high: float
    """What rounding explains."""


class _Pool:
    """The slopes of one result over the cases."""

    def __init__(self) -> None:
        self.bets: list[_Bet] = []

    def run(self, shift: float = 0.0) -> list[_Bet]:
        """The cases that show a bias, if some do, when the kernel's results are scaled by 1 + shift."""
        for sign in (1, -1):
            stake, start = 0.0, 0
            for end, bet in enumerate(self.bets, 1):
                is_won = bet.slope + shift > bet.high if sign > 0 else bet.slope + shift < bet.low
                stake += _WON if is_won else _LOST
                if stake <= 0:
                    stake, start = 0.0, end
                elif stake >= _CERTAIN:
                    return self.bets[start:end]
        return []


def _least(is_caught: Callable[[float], bool], low: float, high: float) -> float:
    """The least relative error, to within a fifth, that is caught with either sign. Infinite if `high` is not."""

    def both(error: float) -> bool:
        return is_caught(error) and is_caught(-error)

    if not both(high):
        return math.inf
    while high > 1.2 * low:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if both(middle) else (middle, high)
    return high


def _first_of_few(is_caught: Callable[[float], bool], low: float, high: float) -> float:
    """The same to within a factor of 4. In a large result an error costs far more to catch than to pass."""
    errors = [low * 4**k for k in range(math.ceil(math.log(high / low, 4)))]
    return next((error for error in (*errors, high) if is_caught(error) and is_caught(-error)), math.inf)


class Evidence:
    """Results go by their names, and the tensors of a list count as one."""

    def __init__(self) -> None:
        self._pools: dict[str, _Pool] = defaultdict(_Pool)
        self._expected: set[str] = set()
        self._caught: dict[str, set[str]] = defaultdict(set)
        self._tries: Counter[tuple[str, str]] = Counter()
        """For each result and each way to spoil it, on how many cases that way changed it."""
        self._resolutions: dict[str, float] = {}
        self._tested_on: Counter[str] = Counter()
        """The most elements on which each resolution has been measured."""
        self._limits: dict[str, tuple[float, float]] = {}
        """A resolution that is sharp, and one that is no evidence."""
        self._has_cheap_cases = False
        self.pooled: list[Case] = []
        """The cases in which the last flaw showed."""

    def note(self, oracle: Oracle, verdict: Verdict) -> Flaw | None:
        """Take in a case that has passed."""
        names = [*_names(oracle)]
        self._expected.update(_results(oracle))
        self._has_cheap_cases |= not oracle.is_costly
        if verdict.is_repeat or not _is_decided(verdict) or (oracle.is_costly and self._suffices()):
            return None
        slots = slots_in(oracle.slots)
        for name in dict.fromkeys(names):
            own = [k for k, each in enumerate(names) if each == name and 0 not in slots[k].shape]
            if own:
                self._test(oracle, name, own)
        flaws = [
            self._pool(oracle, name, k, slope, way)
            for way, slopes in {"": verdict.slopes, **verdict.other_slopes}.items()
            for k, (name, slope) in enumerate(zip(names, slopes, strict=False))
        ]
        return next(filter(None, flaws), None)

    def _suffices(self) -> bool:
        return next(self.lacks(), None) is None

    def _pool(self, oracle: Oracle, name: str, k: int, slope: float, way: str) -> Flaw | None:
        if not oracle.case.is_ordinary or oracle.is_large or oracle.are_discrete[k] or not typical(oracle.centres[k]):
            return None
        low, high = -oracle.bias, oracle.bias
        if abs(slope) > high or not self._is_sharp(name):
            centre = oracle.centres[k]
            runs = [sums(run[k], centre, are_errors=True).slopes[0] for run in oracle.leanings]
            is_noisy = not abs(runs[0] - runs[1]) <= oracle.bias
            if is_noisy or np.nanmax(np.abs(centre)) * oracle.bias < oracle.units.underflow:
                return None  # chance would decide this bet
            low, high = low + min(0, *runs, sum(runs)), high + max(0, *runs, sum(runs))
        pool = self._pools[way + name]
        pool.bets.append(_Bet(None if low <= slope <= high else oracle.case, slope, low, high))
        if low <= slope <= high or not (bets := pool.run()):
            return None
        self.pooled, pool.bets = [bet.case for bet in bets if bet.case and bet.slope * slope > 0], []
        allowed = float(np.median([bet.high if slope > 0 else -bet.low for bet in bets]))
        message = biased(name, float(np.median([bet.slope for bet in bets])), allowed)
        message = ", ".join(filter(None, [way, f"over {len(bets)} cases", message]))
        return Flaw("wrong value", message, name, is_typical=True)

    def _test(self, oracle: Oracle, name: str, own: Sequence[int]) -> None:
        """Hand the judges the right results, with this one spoilt."""

        def is_caught(spoil: Callable[[Array], Array], runs: int = _SPOILT_RUNS) -> bool:
            arrays = [*oracle.rounded]
            for k in own:
                arrays[k] = converted(
                    spoil(oracle.values[k] if is_float(arrays[k].dtype) else arrays[k]), arrays[k].dtype
                )
            return compared(oracle, named(oracle, arrays), runs).flaw is not None

        for way, spoil in _SPOILS.items():
            is_settled = way in self._caught[name] or (way == "ones" and self._caught[name])
            if "neighbour" in way and not oracle.case.is_ordinary:  # only extremes may tell some results' rows apart
                continue
            if is_settled or self._tries[name, way] >= _LAST_TRY or not any(_is_changed(oracle, k, spoil) for k in own):
                continue
            self._tries[name, way] += 1
            is_due = self._tries[name, way] <= _FIRST_TRIES or self._tries[name, way] % _STRIDE == 0
            if is_due and is_caught(spoil):
                self._caught[name].add(way)
        size = sum(oracle.rounded[k].size for k in own)
        dtype = oracle.rounded[own[0]].dtype
        is_lacking = oracle.is_costly and self._resolutions.get(name) == math.inf
        if not is_float(dtype) or self._is_sharp(name) or (size <= _GROWTH * self._tested_on[name] and not is_lacking):
            return
        is_usable = oracle.case.is_ordinary or not self._tested_on[name]
        if is_usable and any(_is_changed(oracle, k, np.zeros_like) for k in own):
            unit = float(limits(dtype).eps) / 2
            coarsest = max(_COARSEST, _COARSEST_UNITS * max(unit, oracle.bias / 2, oracle.units.accumulator))
            self._limits[name], self._tested_on[name] = (_SHARP * oracle.bias, coarsest), size
            known = self._resolutions.get(name, math.inf)
            low, high = min(unit, oracle.bias) / 2, min(known, coarsest, _GREATEST_FACTOR)

            def least(runs: int) -> float:
                search, start = (_first_of_few, _SHARP * oracle.bias) if size > _LARGE_RESULT else (_least, low)
                return search(lambda error: is_caught(lambda x: x * (1 + error), runs), start, high)

            rough = least(_FEW_RUNS) if oracle.is_costly else math.inf
            self._resolutions[name] = min(known, rough if rough < math.inf else least(_SPOILT_RUNS))

    def _is_sharp(self, name: str) -> bool:
        return name in self._limits and self._resolutions[name] <= self._limits[name][0]

    def _resolution(self, name: str) -> float:
        pool, (sharp, coarsest) = self._pools[name], self._limits[name]
        if not self._is_sharp(name):
            pooled = _least(lambda error: bool(pool.run(error)), sharp / _SHARP, min(coarsest, _GREATEST_FACTOR))
            self._resolutions[name] = min(self._resolutions[name], pooled)
        return self._resolutions[name]

    @property
    def resolution(self) -> float:
        """The least relative error that would have failed, in the result where that is greatest. 0 for integers."""
        return max(map(self._resolution, self._limits), default=0.0)

    @property
    def wants_more(self) -> bool:
        """Whether further ordinary cases could make the resolution finer."""
        is_coarse = any(self._resolution(name) > sharp for name, (sharp, _) in self._limits.items())
        return is_coarse and self._has_cheap_cases

    def lacks(self) -> Iterator[str]:
        """Why these cases are no pass."""
        if not any(self._caught.values()) and not self._tries:
            yield "no element could be decided"
            return
        for name in sorted(self._expected):
            tried = [way for way in _SPOILS if self._tries[name, way] and way != "ones"] or ["ones"]
            if missed := [way for way in tried if way not in self._caught[name]]:
                yield f"{missed[0]} in place of {name} would have passed too"
            elif name in self._limits and self._resolution(name) == math.inf:
                yield f"an error of {share(self._limits[name][1])} in {name} would have passed too"


def _rolled(axis: int) -> Callable[[Array], Array]:
    return lambda x: np.roll(x, 1, axis) if x.ndim else x


_SPOILS: dict[str, Callable[[Array], Array]] = {
    "zeros": np.zeros_like,
    "ones": np.ones_like,  # for a result that is always 0
    "each element's neighbour": _rolled(-1),
    "each row's neighbour": _rolled(0),
}


def _is_changed(oracle: Oracle, k: int, spoil: Callable[[Array], Array]) -> bool:
    """Whether it gives another result, and not only the same one with other rounding."""
    right = oracle.rounded[k]
    if oracle.is_exact or not is_float(right.dtype):
        return bool(((spoil(right) != right) & (right == right)).any())
    centre = oracle.centres[k]
    change = peak(spoil(centre) - centre)
    if change <= oracle.units.underflow / oracle.bias:
        return False
    if change <= min(MARGIN * oracle.bias, _COARSEST) * peak(centre):  # a deep network's rows may be that alike
        return False
    scale = max(oracle.case.magnitudes(), default=1.0)
    return change > _NOTHING * scale or (oracle.case.is_ordinary and change > _float64_noise(oracle, k))


def _float64_noise(oracle: Oracle, k: int) -> float:
    """What the oracle's own rounding may come to."""
    noise = float(np.nan_to_num(np.abs(oracle.deviations(0)[k]), posinf=0).max())
    return _ORACLE_NOISE * noise * unit_roundoff("float64") / oracle.units.function


def _is_decided(verdict: Verdict) -> bool:
    return any(count for how, count in verdict.entries.items() if how != "undecided")


def is_telling(oracle: Oracle, verdict: Verdict) -> bool:
    """Whether zeros would have failed this case. Only simulation can pass a result that it knows nothing about."""
    if not _is_decided(verdict) or any(verdict.entries.get(how) for how in ("bits", "exactly", "within a bound")):
        return _is_decided(verdict)
    assert verdict.entries[BY_SIMULATION]
    if oracle.is_costly and not oracle.has_deviations:  # a run would double its cost, and the kernel needed none
        return any(np.isfinite(centre).any() for centre in oracle.centres)
    runs = [
        sums(*pair, are_errors=True) for pair in zip(oracle.deviations(0), oracle.centres, strict=True) if pair[1].size
    ]
    is_finite = [np.isfinite(centre).any() for centre in oracle.centres if centre.size]
    return any(
        finite and MARGIN**2 * run.squares[0] <= run.sizes[0] for finite, run in zip(is_finite, runs, strict=True)
    )


def _results(oracle: Oracle) -> list[str]:
    return [f"out[{k}]" for k in range(len(oracle.slots))] if type(oracle.slots) is tuple else ["out"]


def _names(oracle: Oracle) -> Iterator[str]:
    """For each tensor, the result that it belongs to."""
    parts = oracle.slots if type(oracle.slots) is tuple else [oracle.slots]
    for name, part in zip(_results(oracle), parts, strict=True):
        yield from [name] * len(slots_in(part))
