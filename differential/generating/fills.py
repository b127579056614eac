"""The values that tensors are filled with. Each fill is aimed at a kind of fault, and none knows an operator."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

from opsem.differential.dtypes import Array, DType, Shape, bits, converted, is_float, is_float8, limits


@dataclass(frozen=True)
class Canvas:
    rng: Generator
    shape: Shape
    dtype: DType
    position: int
    """Which of the call's value tensors this is."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def normal(self, scale: float = 1.0, offset: float = 0.0) -> Array:
        precision = np.float64 if self.dtype.itemsize == 8 else np.float32
        return np.asarray(self.rng.standard_normal(self.shape, precision) * scale + offset)

    def pick(self, *values: Any) -> Any:
        return values[self.rng.integers(len(values))]

    def among(self, *values: Any) -> Array:
        table = np.array(values, np.float64 if is_float(self.dtype) else object).astype(self.dtype)
        return np.asarray(table[self.rng.integers(len(values), size=self.shape, dtype=np.uint8)])

    def marked(self, array: Array, places: Array | list[int], value: Any) -> Array:
        """With a value at these places of the longest axis: in every line along it, or in one."""
        if self.size:
            lines = np.moveaxis(np.atleast_1d(array), int(np.argmax(self.shape or [0])), -1)
            one = tuple(self.pick(0, size - 1, self.rng.integers(size)) for size in lines.shape[:-1])
            (lines[one] if self.rng.random() < 0.5 else lines)[..., places] = value
        return array

    @property
    def length(self) -> int:
        return max((1, *self.shape))

    def edges(self) -> Array:
        """The ends of the longest axis, both sides of some powers of two, and a few other places."""
        n = self.length
        powers = 2 ** np.arange(1, n.bit_length())
        anywhere = np.concatenate([powers, powers - 1, n // powers * powers, self.rng.integers(n, size=8)])
        return np.unique(np.append(self.rng.choice(anywhere, min(n // 3, 12)) % n, [0, n - 1]))


Painter = Callable[[Canvas], Array]


def _normal(c: Canvas) -> Array:
    if is_float(c.dtype):
        return c.normal()
    return np.asarray(c.rng.integers(0 if c.dtype.kind == "u" else -50, 100, c.shape))


def _small_integers(c: Canvas) -> Array:
    return c.among(1, 2, 3) if c.dtype.kind == "u" else c.among(-3, -2, -1, 1, 2, 3)


def _counting(c: Canvas) -> Array:
    return (np.arange(c.size) % 251 + 1 + c.position).reshape(c.shape)


def _sparse(c: Canvas, width: int) -> Array:
    lines = np.zeros(c.shape)
    if c.size:
        along = np.moveaxis(np.atleast_1d(lines), int(np.argmax(c.shape or [0])), -1)
        places = c.edges()
        along[..., places] = c.rng.integers(1, 1 << width, (*along.shape[:-1], len(places)))
    return lines


def _beacons(c: Canvas) -> Array:
    """Zeros but for a few places, each of which outweighs all those before it."""
    places = np.unique([*c.rng.choice(c.edges(), 2), c.rng.integers(c.length // 2, c.length), c.length - 1])
    return c.marked(np.zeros(c.shape), places, 4.0 ** np.arange(len(places)) / 4)


def _masked(c: Canvas) -> Array:
    values = c.normal()
    if c.rng.random() < 0.5:
        return np.where(c.rng.random(c.shape) < 0.4, -np.inf, values)
    # All but the last few, so that a whole first block is masked.
    return c.marked(values, np.arange(max(1, c.length - c.pick(0, 1, 1, 2))), -np.inf)


def _ramp(c: Canvas, first: float, last: float) -> Array:
    along = [-1 if axis == np.argmax(c.shape) else 1 for axis in range(len(c.shape))]
    return np.asarray(c.normal(0.1) + np.linspace(first, last, c.length).reshape(along))


def _rising(c: Canvas) -> Array:
    """Smaller where the other axes are longer, so that a product of two such tensors stays near 1."""
    across = sorted((1, 1, *c.shape))[-2] if c.length > 128 else c.length
    return np.asarray(_ramp(c, *((-2, 2) if c.length > 128 else (1, 1))) / max(across, 1) ** 0.25)


def _repeated(c: Canvas) -> Array:
    """The same along the longest axis, so that sums over it grow whatever is done across it."""
    across = [1 if axis == np.argmax(c.shape) else size for axis, size in enumerate(c.shape)]
    return np.array(np.broadcast_to(c.rng.uniform(0.5, 2, across), c.shape))


def _wide(c: Canvas) -> Array:
    span = min(limits(c.dtype).maxexp // 3, 24)
    return np.asarray(c.normal() * 2.0 ** c.rng.integers(-span, span, c.shape))


def _any_bits(c: Canvas) -> Array:
    array = np.frombuffer(bytearray(c.rng.bytes(c.size * c.dtype.itemsize)), c.dtype).reshape(c.shape)
    if is_float(c.dtype):  # hardware may quieten a signalling NaN in passing
        bits(array)[np.isnan(array)] |= 1 << (limits(c.dtype).nmant - 1)
    return array


def _specials(c: Canvas) -> Array:
    info = limits(c.dtype)
    return c.among(-0.0, -0.0, 0.0, np.nan, np.inf, -np.inf, info.max, info.smallest_subnormal, 1.0)


def _integer_limits(c: Canvas) -> Array:
    info = limits(c.dtype)
    beyond = [sign * (2**p + 1) for p in (8, 11, 24, 31, 32, 53) for sign in (1, -1)]
    return c.among(*[v for v in (info.min, info.max, info.max - 1, 0, 1, 1, *beyond) if info.min <= v <= info.max])


def _close_integers(c: Canvas) -> Array:
    """Large neighbours, which a float cannot tell apart."""
    return np.asarray(c.rng.integers(0, 4, c.shape) + (1 << (8 * c.dtype.itemsize * 7 // 8 - 1)))


def _one(value: float, place: str) -> Painter:
    def paint(c: Canvas) -> Array:
        where = {"first": 0, "last": c.length - 1, "inside": int(c.rng.integers(c.length))}[place]
        return c.marked(c.normal(), [where], value)

    return paint


def _offset(c: Canvas) -> Array:
    return c.normal(1, 2.0 ** (limits(c.dtype).nmant * c.pick(0.45, 0.55, 0.6)))


def _huge(c: Canvas) -> Array:
    """Their squares overflow."""
    return c.normal(8 * math.sqrt(limits(c.dtype).max))


@dataclass(frozen=True)
class Fill:
    lead: Painter
    """For the one tensor that the case is about."""
    rest: Painter | None = None
    """For the others, if they are not filled in the same way."""
    kinds: str = "f"
    """f for floats, i for integers."""
    is_finite: bool = True
    reaches_dy: bool = False
    """A gradient is linear in dy, so its size shows nothing, and only decides where equal formulas underflow."""


FILLS: dict[str, Fill] = {
    "normal": Fill(_normal, kinds="fi"),
    "counting": Fill(_counting, kinds="fi"),
    "integers": Fill(_small_integers, kinds="fi"),
    "equal": Fill(lambda c: np.full(c.shape, 1 + c.position % 2), kinds="fi"),
    "ties": Fill(lambda c: c.among(0, 1, 2) if c.dtype.kind == "u" else c.among(-1, -0.0, 0, 1, 2), kinds="fi"),
    "negative": Fill(lambda c: -1 - abs(_normal(c)), kinds="fi"),
    "positive": Fill(lambda c: 0.5 + abs(c.normal())),
    "sparse": Fill(lambda c: _sparse(c, 2), lambda c: c.among(1, 2), reaches_dy=True),
    "sparse and wide": Fill(
        lambda c: _sparse(c, max(limits(c.dtype).nmant - 6, 3)), lambda c: c.among(-1, 1), reaches_dy=True
    ),
    "beacons": Fill(_beacons, lambda c: c.normal(0.5)),
    "spikes": Fill(lambda c: c.marked(c.normal(), [c.pick(-1, c.pick(*c.edges()))], c.pick(16, 150, 900)), _normal),
    "moderate": Fill(lambda c: c.normal(c.pick(3, 8))),
    "spread": Fill(lambda c: c.normal(c.pick(15, 30)), _normal),
    "large": Fill(lambda c: c.normal(c.pick(100, 1000)), _normal),
    "far below": Fill(lambda c: c.normal(3, -c.pick(120, 1200)), _normal),
    "very far below": Fill(lambda c: c.normal(3, -1.1e4 if c.dtype.itemsize == 2 else -c.pick(3e4, 2e5)), _normal),
    "far above": Fill(lambda c: c.normal(3, c.pick(100, 1000)), _normal),
    "ramp": Fill(lambda c: _ramp(c, -(end := c.pick(-120, -8, 8, 120)), end), _normal),
    # Nothing cancels in these two, so an error stands out even beside the bound of half precision.
    "rising": Fill(_rising, reaches_dy=True),
    "repeated": Fill(_repeated, reaches_dy=True),
    "offset": Fill(_offset),
    "offset alone": Fill(_offset, _normal),
    "small": Fill(lambda c: c.normal(c.pick(3e-2, 3e-3, 1e-4)), _normal),
    "tiny": Fill(
        lambda c: c.normal(math.sqrt(limits(c.dtype).tiny) * c.pick(1e-2, 1, 1e6 ** (c.dtype.itemsize > 2))), _normal
    ),
    "wide": Fill(_wide, _normal),
    "huge": Fill(_huge, _normal),
    "all huge": Fill(_huge),
    "near the limit": Fill(lambda c: c.rng.uniform(-1, 1, c.shape) * float(limits(c.dtype).max), _normal),
    "zeros": Fill(lambda c: c.among(0.0, -0.0), _normal),
    "masked": Fill(_masked, _normal, is_finite=False),
    "infinities": Fill(lambda c: c.among(np.inf, -np.inf, 0.0, -0.0, 1, -2), is_finite=False),
    **{
        f"{value} {place}": Fill(_one(value, place), _normal, is_finite=False)
        for value in (np.nan, np.inf, -np.inf)
        for place in ("first", "last", "inside")
    },
    "several nan": Fill(
        lambda c: c.marked(c.normal(), c.edges()[1:], np.nan), lambda c: c.among(0, 0, 1), is_finite=False
    ),
    "any bits": Fill(_any_bits, kinds="fi", is_finite=False),
    "specials": Fill(_specials, is_finite=False),
    "limits": Fill(_integer_limits, kinds="i"),
    "close integers": Fill(_close_integers, kinds="i"),
}

_TRUE_SHARE = {"equal": 1.0, "limits": 0.02}


VAST = 1 << 22
"""In the fill "vast", a tensor of more entries than this is left nearly all zeros, which take no memory."""


def mark_vast(zeros: Array) -> Array:
    flat, span = zeros.reshape(-1), 1 << 17
    for k, start in enumerate((0, 2**30 - span // 2, 2**31 - span // 2, flat.size - span)):
        part = flat[start : start + span]
        part[:] = (np.arange(len(part)) + 5 * k) % (13 + 6 * k) % (2 if zeros.dtype.kind == "b" else 8)
    return zeros


def painted(fill: str, canvas: Canvas, leads: bool, dtype: DType | None = None) -> Array:
    """In `dtype`, if that is not the one whose range the values keep to."""
    if fill == "vast":
        return (
            mark_vast(np.zeros(canvas.shape, canvas.dtype))
            if canvas.size > VAST
            else painted("counting", canvas, leads)
        )
    if canvas.dtype.kind == "b":
        return np.asarray(canvas.rng.random(canvas.shape) < _TRUE_SHARE.get(fill, 0.5))
    found = FILLS[fill if ("f" if is_float(canvas.dtype) else "i") in FILLS[fill].kinds else "normal"]
    painter, dtype = found.lead if leads or found.rest is None else found.rest, dtype or canvas.dtype
    array = np.asarray(painter(canvas))
    return converted(array, dtype) if is_float8(dtype) else array.astype(dtype, copy=False)


def _uniform(rng: Generator, shape: Shape, low: Any, high: Any) -> Array:
    return np.asarray(rng.integers(low, high, shape, endpoint=True))


def _ends(rng: Generator, shape: Shape, low: Any, high: Any) -> Array:
    chance = rng.random(shape)
    near = np.where(chance < 0.25, high, np.maximum(high - rng.integers(32, size=shape), low))
    return np.where(chance < 0.5, near, np.where(chance < 0.65, low, _uniform(rng, shape, low, high)))


def _in_turn(shape: Shape, low: Any, high: Any) -> Array:
    return np.asarray(np.arange(math.prod(shape)).reshape(shape) % (high - low + 1))


INDEX_STYLES: dict[str, Callable[[Generator, Shape, Any, Any], Array]] = {
    "uniform": _uniform,
    "ends": _ends,
    "equal": lambda rng, shape, low, high: np.full(
        shape, np.clip(_ends(rng, (), np.min(low), np.max(high)), low, high)
    ),
    "ascending": lambda rng, shape, low, high: low + _in_turn(shape, low, high),
    "shuffled": lambda rng, shape, low, high: np.minimum(low + rng.permuted(_in_turn(shape, low, high)[None])[0], high),
    "descending": lambda rng, shape, low, high: high - _in_turn(shape, low, high),
}
"""Integers between two limits, each a number or an array."""
