"""Single elements of a result, beside the errors that simulated kernels make in them."""

from functools import cached_property

import numpy as np

from opsem.differential.dtypes import Array, is_float, is_float8, limits, peak
from opsem.differential.judging.expectation import Expectation
from opsem.differential.judging.oracle import Oracle
from opsem.reference.bounds.simulation import typical

GAIN = 6.0
"""An element may be off by this many times the greatest simulated error, or as much as a run with this gain is."""
_JUMP = 8 * GAIN
"""An element that moves this much further in a run with a gain has crossed a boundary."""
_SAVED_RUNS, _SAVED_LARGE_RUNS = 8, 2
"""The runs behind the bounds that a saved case gives, where no formula does. In a large case the typical error counts
for each element."""
_POSITIONS = np.int32, np.int64
"""The dtypes of results that may be indices."""
_CHUNK = 1 << 14
"""So many elements stay in the cache. In a large result they also vouch for each other, which saves runs."""


class Outliers:
    """The elements of result `k` that no run so far explains. Each array has one value for each of `places`."""

    def __init__(self, oracle: Oracle, k: int, actual: Array) -> None:
        self.oracle, self.k, self.actual = oracle, k, actual
        self.is_close = True
        """Whether every element is so close that no test of this result can fail."""
        self._jumps = np.zeros(actual.shape, bool)
        self.places = self._differing() if oracle.are_discrete[k] else self._distant()
        if len(self.places):
            self.is_close = False
            self._measure()

    def _differing(self) -> Array:
        self._floor = np.zeros(1)
        return np.flatnonzero(self.actual != self.oracle.rounded[self.k])

    def _distant(self) -> Array:
        oracle, places, floors = self.oracle, [np.zeros(0, np.intp)], [np.zeros(0)]
        given, centres = self.actual.reshape(-1), oracle.centres[self.k].reshape(-1)
        for start in range(0, len(given), _CHUNK):
            centre = centres[start : start + _CHUNK]
            gap = np.abs(given[start : start + _CHUNK].astype(np.float64) - centre)
            floor = np.abs(centre) * (oracle.bias / 2) + oracle.units.underflow
            if not (gap - floor).max() <= 0:
                self.is_close = False
                floor = GAIN * (floor + oracle.bias / 2 * typical(centre) if oracle.is_large else floor)
                (beyond,) = np.nonzero(~(gap - floor <= 0))
                places.append(start + beyond)
                floors.append(floor[beyond])
        self._floor = np.concatenate(floors)
        return np.concatenate(places)

    def _at(self, array: Array) -> Array:
        return np.asarray(np.take(array, self.places))

    def _measure(self) -> None:
        oracle, dtype = self.oracle, self.actual.dtype
        given, centre = self._at(self.actual).astype(np.float64), self._at(oracle.centres[self.k])
        self._error = np.nan_to_num(np.abs(given - centre), nan=np.inf, posinf=np.inf)
        if not is_float(dtype):
            self._error = np.maximum(self._error, 1)  # large neighbours are one float
        self._floor = np.where(np.isfinite(centre), self._floor, 0)
        self._natural, self._amplified = np.zeros((2, len(self.places)))
        self._is_open = np.zeros(len(self.places), bool)
        if (unjudged := oracle.open_elements(self.k)) is not None:
            self._is_open |= self._at(unjudged)
        if is_float(dtype) and not np.isfinite(self._error + self._overflow(given)).all():
            self._is_open |= self._is_allowed(given, self._at(oracle.values[self.k]).astype(np.float64))

    def _overflow(self, given: Array) -> Array:
        """Infinite where an 8-bit float has saturated, which is judged as an overflow is."""
        dtype = self.actual.dtype
        return np.where(is_float8(dtype) & (np.abs(given) == float(limits(dtype).max)), np.inf, 0)

    def _is_allowed(self, given: Array, value: Array) -> Array:
        """The rules for what is not finite."""
        oracle, limit = self.oracle, float(limits(self.actual.dtype).max)
        allowed = (given == value) | (np.isnan(given) & (~np.isfinite(value) | oracle.may_spread_nan))
        if (np.isnan(given) & ~allowed).any() and (reached := oracle.may_be_nan(self.k)) is not None:
            allowed |= np.isnan(given) & self._at(reached)
        overflows = np.abs(value) * (1 + GAIN * oracle.bias) >= limit
        if is_float8(self.actual.dtype):  # some conversions saturate, and some give NaN
            overflows &= np.abs(value) != limit  # a value that was clamped to the limit stays there
            allowed |= overflows & np.isnan(given)
        allowed |= overflows & (given == np.copysign(np.inf, value))
        lost = np.isnan(value) & ~np.isnan(given)
        if lost.any():  # right kernels differ where a formula meets ∞ - ∞ or 0·∞
            is_counted = oracle.case.holds(np.isnan) and not oracle.is_gradient
            allowed |= lost & ~self._at(oracle.counted_nan[self.k]) if is_counted else lost
        return np.asarray(allowed)

    def note(self, deviations: Array, gain: float) -> None:
        if not len(self.places):
            return
        moved, centre = np.abs(self._at(deviations)), self._at(self.oracle.centres[self.k])
        self._is_open |= ~np.isfinite(moved) & ~np.isnan(centre)
        moved = np.nan_to_num(moved, posinf=0)
        if self.oracle.is_large:
            moved = np.maximum(moved, self._nearby(deviations))
        so_far = self._amplified if gain > 1 else self._natural
        np.maximum(so_far, moved, out=so_far)

    def is_flipped_by(self, deviations: Array) -> bool:
        """Whether some element has moved further than the greatest is from 0."""
        return bool(peak(deviations) > peak(self.oracle.centres[self.k]) > 0)

    def note_kinks(self, marks: Array) -> None:
        self._jumps |= marks
        if len(self.places):  # any subgradient will do, but none is NaN
            self._is_open |= self._at(marks) & np.isfinite(self._error)

    def _nearby(self, deviations: Array) -> Array:
        """The errors round each element, scaled up where the element is greater than those round it."""
        if self.oracle.are_discrete[self.k]:
            furthest = np.nan_to_num(np.abs(deviations)).max()
            if self.actual.dtype in _POSITIONS:  # how far a tie moves one row's index says nothing of another row
                furthest = 0 if self.oracle.has_free_choices else min(furthest, 1)
            return np.asarray(furthest)
        return np.asarray(self._typical_round(deviations) * self._prominence)

    @cached_property
    def _prominence(self) -> Array:
        centre = self.oracle.centres[self.k]
        return np.asarray(np.fmax(1, np.nan_to_num(np.abs(self._at(centre)) / self._typical_round(centre), posinf=0)))

    def _typical_round(self, array: Array) -> Array:
        """That of each place's chunk. The places are in order."""
        flat = array.reshape(-1)
        starts = np.arange(0, len(flat) + _CHUNK, _CHUNK)
        counts = np.diff(np.searchsorted(self.places, starts))
        sizes = [typical(flat[start : start + _CHUNK]) for start in starts[:-1][counts > 0]]
        return np.repeat(sizes, counts[counts > 0])

    def allowed(self, leeway: float = 1.0) -> Array:
        """An integer may take another value only if some run does. `leeway` allows for runs that are yet to come."""
        if self.oracle.are_discrete[self.k]:
            return np.asarray(np.maximum(self._natural, self._amplified))
        return np.asarray(self._floor + leeway * np.maximum(GAIN * self._natural, self._amplified))

    def left(self, among: Array | None, leeway: float = 1.0) -> Array:
        """Which of `places` are still not explained. `among` has a boolean for each element of the result."""
        if not len(self.places):
            return np.zeros(0, bool)
        found = ~self._is_open & (self._error > self.allowed(leeway))
        return np.asarray(found if among is None else found & self._at(among))

    def jumps(self) -> Array:
        """Which elements are open, or so near a boundary that they say nothing of typical error."""
        if not len(self.places):
            return self._jumps
        is_beyond = self._error > self._floor + GAIN * self._natural
        has_jumped = is_beyond & (self._amplified > _JUMP * self._natural) & self.oracle.may_jump
        if self.oracle.has_free_choices and self.actual.dtype in _POSITIONS:  # no position is nearer
            self._is_open |= np.maximum(self._natural, self._amplified) > 0
        elif self.oracle.has_free_choices:
            self._is_open |= has_jumped & (self._amplified > self._floor)
        found = self._jumps.copy()
        found.flat[self.places[self._is_open | has_jumped]] = True
        return found

    def undecided(self) -> Array:
        """The places of those that passed only since they are open."""
        if not len(self.places):
            return self.places
        given, centre = self._at(self.actual).astype(np.float64), self._at(self.oracle.centres[self.k])
        return np.asarray(self.places[self._is_open & (given != centre)])


def as_saved(oracle: Oracle) -> dict[str, list[Array]]:
    """Each tensor of the result, in order. A bound is on the distance from the exact value."""
    if oracle.is_exact:
        return {"expected": oracle.rounded}
    if isinstance(oracle, Expectation) and oracle.formula:
        bounds = oracle.usual_bounds[1]
    else:
        bounds = [GAIN * (oracle.bias * np.abs(centre) + oracle.units.underflow) for centre in oracle.centres]
        for number in range(_SAVED_LARGE_RUNS if oracle.is_large else _SAVED_RUNS):
            for k, moved in enumerate(oracle.deviations(number)):
                errors = np.maximum(np.abs(moved), typical(moved)) if oracle.is_large else np.abs(moved)
                bounds[k] = np.maximum(bounds[k], GAIN * errors)
    return {"expected": oracle.rounded, "exact": oracle.values, "bounds": [*map(np.asarray, bounds)]}
