"""One imagined right kernel: float64 arithmetic, with an error of the kernel's size after each operation.

The error is a sawtooth of the value, as that of real rounding is, on a grid that each run shifts at random. So equal
values stay equal, close ones err alike, and a run needs no random numbers for its elements.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from random import Random
from typing import Any

import numpy as np

from opsem.reference.bounds.units import (
    FAST_FUNCTIONS,
    FAST_TRANSFORM,
    FUNCTIONS,
    TRUNCATION,
    Allowance,
    Units,
    finfo,
    units,
)
from opsem.reference.dtypes import FLOAT64, Array

_SPREAD = 0.75
"""An error that is uniform within this share of the unit roundoff has the root mean square of real rounding."""
_FINEST = 2.0**-51
"""A smaller relative error would vanish in float64."""
_APART = 2.0**-44
"""Several hundred steps of float64, so that two random factors within it are seldom the same."""
_ABSORBED = 2.0**58
"""A value so many times as great as an error is not changed by it in float64, even with a gain."""
_LEAST = 1e-280
"""It parts zeros, and is far below what any narrower float holds."""
_HEADROOM = 4
"""A formula that is equal to ours may hold values this much greater."""
_ALIKE = 1 / 8
"""Even on random data, this share of a sum's errors may add up: its terms may saturate, or come from a short table."""
_RECOMPUTED = 16
"""What two ways to a sum of products differ by, in the accumulator's unit and of the typical such sum."""
_FEW = 16
"""Fewer elements than this may all be small by chance, and so understate what is typical."""
_MOST_LOST = 0.5
"""However long a sum, its relative error stays below this, so that it keeps its sign."""
_CHUNK = 1 << 14
"""So many elements stay in the cache."""

NARROWER = {"float16": "bfloat16", "bfloat16": "float8_e4m3fn"}
"""The next format down. A cast to it costs so little that only the direction of the errors shows it."""
NUDGE = 2.0**-12
"""The share of that cast's error that a run applies: too little to change what later casts do."""


class Undefined(Exception):
    """A run has met something on which right kernels differ freely."""


@dataclass(frozen=True)
class Simulation:
    """Each method takes exact values, and gives what this kernel would hold for them."""

    format: str
    precision: str
    number: int
    """Run 0 is the cheapest. Odd runs also round constants and flush subnormals."""
    is_ordinary: bool = True
    """Whether the data is so random that the errors of a sum cancel. Otherwise they add up."""
    on_gpu: bool = False
    gain: float = 1.0
    """Above 1, the errors are that much larger, and values near the format's limit overflow."""
    is_backward: bool = False
    has_room: bool = False
    """Whether it overflows only where the accumulator does, though it rounds to the format."""

    @cached_property
    def units(self) -> Units[float]:
        return units(self.format, self.precision)

    @property
    def is_odd(self) -> bool:
        return self.number % 2 == 1

    def allowance(self, name: str) -> Allowance:
        """A function that the table lacks is allowed as much as a root."""
        return (FAST_FUNCTIONS if self.precision == "fast" else FUNCTIONS).get(name, FUNCTIONS["sqrt"])

    def constant(self, x: Any) -> Any:
        """A number, a parameter or a count. Its rounding is the same in every call, so it is a bias."""
        if not self.is_odd:
            return x
        rounded = np.asarray(x, FLOAT64).astype("float32" if self.precision == "fused" else self.format).astype(FLOAT64)
        return np.where(np.isfinite(rounded) & (rounded != 0), rounded, x)

    def holds(self, x: Array) -> bool:
        """Whether the format has these very numbers, and none of them may be flushed or is near overflow."""
        size = np.abs(x, dtype=FLOAT64)
        is_in_range = (size == 0) | ((size >= finfo(self.format).tiny) & (size <= self._limit))
        return bool(is_in_range.all() and (size.astype(self.format) == size).all())

    def step(self, x: Any) -> Any:
        """The result of one operation."""
        return self.rounded(x, "step", self.units.operation)

    def stored(self, x: Any) -> Any:
        """A value that is converted to the format."""
        return self.rounded(x, "stored", max(self.units.operation, self.units.result))

    def addend(self, x: Any, position: int) -> Any:
        """A kernel may scale addends before it adds them, or add them in another order."""
        return self.rounded(x, f"addend {position}", self.units.operation)

    def adjoint(self, x: Any, position: int) -> Any:
        """An addend of a backward pass. A kernel may take it from saved results, so equal ones need not cancel."""
        few = 1 + (_FEW / max(np.size(x), 1)) ** 2
        unit = math.hypot(self.units.operation, _RECOMPUTED * few * self.units.function)
        return np.where(x == 0, x, self.rounded(x, f"addend {position}", self.units.operation, unit * typical(x)))

    @property
    def rounds_factors(self) -> bool:
        return self.units.operand > 0

    def factor(self, x: Any) -> Any:
        return self.rounded(x, "factor", self.units.operand)

    def argument(self, x: Any, name: str) -> Any:
        return self.rounded(x, "argument", self.allowance(name).argument * self.units.function)

    def function(self, x: Any, name: str) -> Any:
        """An approximation errs in one direction over a whole range, so runs take turns to lean each way."""
        allowed, unit = self.allowance(name), self.units.function
        relative, absolute, lean = allowed.relative * unit, allowed.absolute * unit, 0.5 if self.is_odd else -0.5
        return self.rounded(x, "function", self.units.operation + relative, absolute, lean * (relative + absolute))

    def logistic(self, x: Any) -> Any:
        """A value that a kernel may take from 1 - y, or from a tanh, with only absolute accuracy."""
        allowed = self.allowance("tanh")
        absolute = self.units.operation + (allowed.absolute + allowed.relative) * self.units.function
        return self.rounded(x, "logistic", 0.0, absolute)

    def summand(self, x: Any, count: Any, is_product: bool) -> Any:
        """A term of a sum, or one of its factors. Erring in each term stands for erring in each partial sum."""
        own = self.units.operation + self.units.summand / 2 if is_product else 0.0
        return self.rounded(x, "summand", math.hypot(own, self._accumulated(count)), self._transformed(x, is_product))

    def total(self, x: Any, count: Any, is_product: bool) -> Any:
        has_tensor_cores = self.on_gpu or self.precision == "tf32" or finfo(self.format).bits < 32
        lost = self.units.summand / 2 if is_product else 0.0
        if is_product and has_tensor_cores:
            lost += TRUNCATION * np.max(count, initial=0) * min(self.units.accumulator, self.units.function)
        relative = math.hypot(self.units.operation, self._accumulated(count))
        return self.rounded(x, "total", relative, self._transformed(x, is_product), -lost)

    def running(self, x: Any, count: Any) -> Any:
        """Partial sums, each of which inherits the error of those before it."""
        shared = self.units.accumulator * math.sqrt(float(np.max(count, initial=0)) / 8)
        return x * (1 + self.gain * min(_MOST_LOST, shared) * (1 if self.is_odd else -1))

    def mass(self, x: Any, peak: Any) -> Any:
        """A sum of exponentials less their peak, which a kernel may keep as its logarithm with the peak added."""
        whole = np.log(x) + peak
        return np.where(np.isfinite(whole), x * np.exp(self.addend(whole, 2) - whole), x) if self.number else x

    def decay(self, x: Any, running: float, turn: int) -> Any:
        """The logarithm of a decay. A scan by chunks takes it as the difference of two running sums of this size."""
        if self.gain > 1 and running > self.units.sum_limit:
            raise Undefined
        # The sums differ where the decays are equal, so these errors depend on the place.
        errors = np.random.default_rng([self.number, turn]).uniform(-_SPREAD, _SPREAD, np.shape(x))
        return x + errors * (self.gain * self.units.function * running)

    def apart(self, x: Any, unit: float = _APART) -> Any:
        """Factors next to 1 that differ where these arguments do, to part results that only rounding has made equal."""
        slope, phase = _grid(self.number, self.gain, "apart", _FINEST)
        return 1 + (np.asarray(x, FLOAT64).view(np.int64) * slope + phase) * 2.0**-63 * unit

    def ranked(self, x: Any, place: Any) -> Any:
        """A computed value in a ranking. Of two that are equal or NaN, a kernel may put either first."""
        factor = self.apart(place)
        return np.where(np.isnan(x), factor, x * factor + (factor - 1) * _LEAST)

    def truncated(self, x: Any) -> Any:
        """A real that becomes an integer. What a NaN or an infinity becomes depends on the hardware."""
        if self.gain > 1 and not np.isfinite(x).all():
            raise Undefined
        return x

    def _accumulated(self, count: Any) -> float:
        half = float(np.max(count, initial=0)) / 2  # the mean partial sum has half of the terms
        growth = math.hypot(math.sqrt(half), _ALIKE * half) if self.is_ordinary else half
        return min(_MOST_LOST, self.units.accumulator * growth)

    def _transformed(self, x: Any, is_product: bool) -> float:
        return FAST_TRANSFORM * self.units.function * typical(x) if self.precision == "fast" and is_product else 0.0

    def rounded(self, x: Any, role: str, relative: float, absolute: float = 0.0, lean: float = 0.0) -> Any:
        """With errors of these units. `lean` is a relative error that every element shares."""
        if not (relative or absolute):
            return x
        relative = relative and max(relative, _FINEST)
        slope, phase = _grid(self.number, self.gain, role, relative or _FINEST)
        scale = self.gain * _SPREAD * 2.0**-63

        def one_chunk(exact: Array) -> Array:
            steps = exact.view(np.int64) * slope
            steps += phase
            error = steps.astype(FLOAT64)
            error *= scale
            found: Array = error * relative
            found += 1 + lean
            found *= exact
            if absolute:
                found += error * absolute
            return self._in_range(found, error) if self.number or self.gain > 1 else found

        return by_chunks(one_chunk, x)

    def _in_range(self, x: Array, error: Array) -> Array:
        tiny, size = self.units.underflow, np.abs(x)
        if ((size < tiny * _ABSORBED) & (size > 0)).any():
            x = np.asarray(x - x.clip(-tiny, tiny) if self.is_odd else x + np.sign(x) * np.abs(error) * tiny)
        is_beyond = self.gain > 1 and (size > self._limit).any()
        return np.where(size > self._limit, x * np.inf, x) if is_beyond else x

    @cached_property
    def _limit(self) -> float:
        own = math.inf if self.has_room or self.precision == "fused" else float(finfo(self.format).max) / _HEADROOM
        return min(own, self.units.sum_limit)

    def in_format(self, format: str) -> Simulation:
        """For a part of the formula that asks for a narrower float than the rest."""
        return replace(self, format=format, precision="standard" if self.precision == "fused" else self.precision)


class Leaning(Simulation):
    """Without the noise of a wide accumulator, which leans neither way and would hide what does."""

    def _accumulated(self, count: Any) -> float:
        return super()._accumulated(count) if self.units.accumulator > self.units.function else 0.0


class Narrowing(Simulation):
    """No rounding, but at every step a little of the error of a cast to the next format down."""

    @property
    def rounds_factors(self) -> bool:
        return True

    def constant(self, x: Any) -> Any:
        return x

    def holds(self, x: Array) -> bool:
        return False

    def running(self, x: Any, count: Any) -> Any:
        return x

    def mass(self, x: Any, peak: Any) -> Any:
        return x

    def rounded(self, x: Any, role: str, relative: float, absolute: float = 0.0, lean: float = 0.0) -> Any:
        held = np.asarray(x).astype(self.format)  # what a right kernel loses here must not count
        error = held.astype(np.float32).astype(NARROWER[self.format]).astype(FLOAT64) - held.astype(FLOAT64)
        return x + NUDGE * np.where(np.isfinite(error), error, 0)

    def in_format(self, format: str) -> Simulation:
        return self


@lru_cache(maxsize=1 << 14)
def _grid(number: int, gain: float, role: str, unit: float) -> tuple[np.int64, np.int64]:
    """A float's bits times the first number wrap round about once in each gap between numbers of that unit."""
    random = Random(f"{number} {gain} {role}")
    slope = int(min(2.0**11 / unit, 2.0**62) * random.uniform(0.7, 1.4)) + random.getrandbits(11)
    return np.int64(random.choice((-1, 1)) * (slope | 1)), np.int64(random.getrandbits(64) - 2**63)


def typical(x: Any) -> float:
    """The root mean square, with 0 for what is not finite."""
    flat = np.asarray(x, FLOAT64).ravel("K")
    total = float(np.einsum("i,i", flat, flat))
    if not math.isfinite(total):
        total = float(np.nan_to_num(np.square(flat[np.isfinite(flat)]).sum()))
    return math.sqrt(total / max(flat.size, 1))


def by_chunks(change: Callable[[Array], Array], x: Any, out: Array | None = None) -> Array:
    """A function of each element, in float64 and with no large temporary. `out` may be `x` itself."""
    x = np.asarray(x)
    if x.size <= _CHUNK:
        found = np.asarray(change(x.astype(FLOAT64, copy=False)))
        if out is not None:
            out[...] = found
        return found
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    access: Any = [["readonly"], ["writeonly", "allocate"]]
    with np.nditer([x, out], flags, access, op_dtypes=[FLOAT64, FLOAT64], buffersize=_CHUNK) as chunks:
        for chunk, changed in chunks:
            changed[...] = change(chunk)
        return np.asarray(chunks.operands[1])
