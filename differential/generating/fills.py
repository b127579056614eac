"""The values that tensors are filled with. Each fill is aimed at a kind of fault, and none knows an operator."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from opsem.differential.dtypes import Array, DType, Shape, bits, converted, is_float, is_float8, is_half, limits


@dataclass(frozen=True)
class Blank:
    """A tensor that is to be filled."""

    rng: Generator
    shape: Shape
    dtype: DType
    position: int
    """Which of the call's value tensors this is."""
    turn: int = 0
    """How many cases of this fill and these shapes have come before."""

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


type Filler = Callable[[Blank], Array]


def _normal(b: Blank) -> Array:
    if is_float(b.dtype):
        return b.normal()
    return np.asarray(b.rng.integers(0 if b.dtype.kind == "u" else -50, 100, b.shape))


def _rescaled(filler: Filler) -> Filler:
    """By a factor that differs from tensor to tensor. At one scale, a long sum would round alike in every case."""

    def fill(b: Blank) -> Array:
        values = np.asarray(filler(b))
        if is_float(b.dtype):
            values *= 2 ** b.rng.uniform(-1, 1)
        return values

    return fill


def teeth(dtype: DType) -> int:
    """How many equal terms a sum may have, for the loss of one to stand well clear of the dtype's rounding."""
    return min(256, max(1, round(1 / (16 * float(limits(dtype).eps)))))


def _comb(b: Blank, tooth: float, gap: float) -> Array:
    """Each line along the longest axis has a few teeth. Over the lines and the turns, each place gets one."""
    period = math.ceil(b.length / teeth(b.dtype))
    comb = np.full(b.shape, gap, np.float32)
    lines = np.moveaxis(np.atleast_1d(comb), int(np.argmax(b.shape or [0])), -1)
    count = math.prod(lines.shape[:-1])
    phases = (np.arange(count) + b.turn * count) % period
    line, number = np.nonzero(phases[:, None] + period * np.arange(teeth(b.dtype)) < b.length)
    places = b.length - 1 - phases[line] - period * number
    heights = tooth * (1 + b.position) + b.rng.uniform(0, 0.25, len(places))
    lines[(*np.unravel_index(line, lines.shape[:-1]), places) if lines.ndim > 1 else places] = heights
    return comb


def _positive(b: Blank) -> Array:
    return np.asarray(0.5 + abs(b.normal()))


def _small_integers(b: Blank) -> Array:
    return b.among(1, 2, 3) if b.dtype.kind == "u" else b.among(-3, -2, -1, 1, 2, 3)


def _counting(b: Blank) -> Array:
    return (np.arange(b.size) % 251 + 1 + b.position).reshape(b.shape)


def _sparse(b: Blank, width: int) -> Array:
    lines = np.zeros(b.shape)
    if b.size:
        along = np.moveaxis(np.atleast_1d(lines), int(np.argmax(b.shape or [0])), -1)
        places = b.edges()
        along[..., places] = b.rng.integers(1, 1 << width, (*along.shape[:-1], len(places)))
    return lines


def _beacons(b: Blank) -> Array:
    """Zeros but for a few places, each of which outweighs all those before it."""
    places = np.unique([*b.rng.choice(b.edges(), 2), b.rng.integers(b.length // 2, b.length), b.length - 1])
    return b.marked(np.zeros(b.shape), places, 4.0 ** np.arange(len(places)) / 4)


def _masked(b: Blank) -> Array:
    if b.rng.random() < 0.5:
        return np.where(b.rng.random(b.shape) < 0.4, -np.inf, b.normal())
    return _masked_start(b, b.pick(0, 1, 1, 2))


def _masked_start(b: Blank, left: int = 2) -> Array:
    """All but the last few, so that a whole first block is masked."""
    return b.marked(b.normal(), np.arange(max(1, b.length - left)), -np.inf)


def _ramp(b: Blank, first: float, last: float) -> Array:
    along = [-1 if axis == np.argmax(b.shape) else 1 for axis in range(len(b.shape))]
    return np.asarray(b.normal(0.1) + np.linspace(first, last, b.length).reshape(along))


def _rising(b: Blank) -> Array:
    """Smaller where the other axes are longer, so that a product of two such tensors stays near 1."""
    across = sorted((1, 1, *b.shape))[-2] if b.length > 128 else b.length
    return np.asarray(_ramp(b, *((-2, 2) if b.length > 128 else (1, 1))) / max(across, 1) ** 0.25)


def _repeated(b: Blank) -> Array:
    """The same along the longest axis, so that sums over it grow whatever is done across it."""
    across = [1 if axis == np.argmax(b.shape) else size for axis, size in enumerate(b.shape)]
    return np.array(np.broadcast_to(b.rng.uniform(0.5, 2, across), b.shape))


def _wide(b: Blank) -> Array:
    span = min(limits(b.dtype).maxexp // 3, 24)
    return np.asarray(b.normal() * 2.0 ** b.rng.integers(-span, span, b.shape))


def _any_bits(b: Blank) -> Array:
    array = np.frombuffer(bytearray(b.rng.bytes(b.size * b.dtype.itemsize)), b.dtype).reshape(b.shape)
    if is_float(b.dtype):  # hardware may quieten a signalling NaN in passing
        bits(array)[np.isnan(array)] |= 1 << (limits(b.dtype).nmant - 1)
    return array


def _specials(b: Blank) -> Array:
    info = limits(b.dtype)
    return b.among(-0.0, -0.0, 0.0, np.nan, np.inf, -np.inf, info.max, info.smallest_subnormal, 1.0)


def _integer_limits(b: Blank) -> Array:
    info = limits(b.dtype)
    beyond = [sign * (2**p + 1) for p in (8, 11, 24, 31, 32, 53) for sign in (1, -1)]
    return b.among(*[v for v in (info.min, info.max, info.max - 1, 0, 1, 1, *beyond) if info.min <= v <= info.max])


def _close_integers(b: Blank) -> Array:
    """Large neighbours, which a float cannot tell apart."""
    return np.asarray(b.rng.integers(0, 4, b.shape) + (1 << (8 * b.dtype.itemsize * 7 // 8 - 1)))


def _one(value: float, place: str) -> Filler:
    def fill(b: Blank) -> Array:
        where = {"first": 0, "last": b.length - 1, "inside": int(b.rng.integers(b.length))}[place]
        return b.marked(b.normal(), [where], value)

    return fill


def _scattered_nan(b: Blank) -> Array:
    """So few that some results read none, and so many that some lie just past what those read."""
    return np.where(b.rng.random(b.shape) < (0.1, 0.03, 0.25)[b.turn % 3], np.nan, b.normal())


def _offset(b: Blank) -> Array:
    return b.normal(1, 2.0 ** (limits(b.dtype).nmant * b.pick(0.45, 0.55, 0.6)))


def _flat(b: Blank) -> Array:
    """Far from 0, and the same along the last and the longest axis, or a step apart here and there."""
    across = [1 if axis in (len(b.shape) - 1, np.argmax(b.shape)) else size for axis, size in enumerate(b.shape)]
    least = b.pick(512, 4096) if b.dtype == np.float16 else 8192
    steps = b.rng.random(b.shape) < b.pick(0, 0, 0.1)
    return np.asarray(b.rng.uniform(least, 2 * least, across) * (1 + steps * float(limits(b.dtype).eps)))


def _tiny(b: Blank) -> Array:
    """Their squares underflow, or nearly do."""
    return b.normal(math.sqrt(limits(b.dtype).tiny) * b.pick(1e-2, 1, 1e6 if b.dtype.itemsize > 2 else 1))


def _huge(b: Blank) -> Array:
    """Their squares overflow."""
    return b.normal(8 * math.sqrt(limits(b.dtype).max))


def _extremes(b: Blank) -> Array:
    """An infinity beside the finite values that kernels put in its place."""
    greatest, sign = float(limits(b.dtype).max), b.pick(-1, -1, 1)
    return b.among(*[sign * value for value in (np.inf, greatest, greatest / 64, greatest / 128)])


@dataclass(frozen=True)
class Fill:
    lead: Filler
    """For the one tensor that the case is about."""
    rest: Filler | None = None
    """For the others, if they are not filled in the same way."""
    kinds: str = "f"
    """f for floats, i for integers."""
    is_finite: bool = True
    reaches_dy: bool = False
    """A gradient is linear in dy, so its size shows nothing, and only decides where equal formulas underflow."""
    is_ordinary: bool = False
    """Whether its floats are random and of modest size, so that rounding errors are typical."""
    is_reserved: bool = False
    """Whether it only comes in steps that are made for it."""
    is_shared: bool = False
    """Whether the tensors that have the shape of the one that it is about are filled like that one."""


UNREAD, OVERLAPPING, HUGE_INTEGERS, EXTREMES = "unread", "overlapping", "huge integers", "extremes"
"""Only references get these, and complete the first three themselves."""
SLOW_DECAY = "slow decay"
"""A reference completes this one too."""
MASKED_START = "masked start"
"""As under left padding. A mask of booleans starts with a long run of each value in turn."""
SCATTERED_NAN = "scattered nan"

FILLS: dict[str, Fill] = {
    "normal": Fill(_rescaled(_normal), kinds="fi", is_ordinary=True),
    "counting": Fill(_counting, kinds="fi"),
    "integers": Fill(_small_integers, kinds="fi"),
    "equal": Fill(lambda b: np.full(b.shape, 1 + b.position % 2), kinds="fi"),
    "ties": Fill(lambda b: b.among(0, 1, 2) if b.dtype.kind == "u" else b.among(-1, -0.0, 0, 1, 2), kinds="fi"),
    "negative": Fill(_rescaled(lambda b: -1 - abs(_normal(b))), kinds="fi", is_ordinary=True),
    "positive": Fill(_rescaled(_positive), is_ordinary=True),
    "fractions": Fill(lambda b: b.rng.uniform(0.02, 0.98, b.shape), is_ordinary=True, is_reserved=True),
    # A sum of the elements, or of their exponentials, has only the teeth for its terms.
    **{
        name: Fill(partial(_comb, tooth=tooth, gap=gap), _positive, is_ordinary=True, is_reserved=True, is_shared=True)
        for name, tooth, gap in (("comb", 1, 0), ("comb of logits", 0, -16))
    },
    "sparse": Fill(lambda b: _sparse(b, 2), lambda b: b.among(1, 2), reaches_dy=True),
    "sparse and wide": Fill(
        lambda b: _sparse(b, max(limits(b.dtype).nmant - 6, 3)), lambda b: b.among(-1, 1), reaches_dy=True
    ),
    "beacons": Fill(_beacons, lambda b: b.normal(0.5)),
    "spikes": Fill(lambda b: b.marked(b.normal(), [b.pick(-1, b.pick(*b.edges()))], b.pick(16, 150, 900)), _normal),
    "moderate": Fill(lambda b: b.normal(b.pick(3, 8))),
    "spread": Fill(lambda b: b.normal(b.pick(15, 30)), _normal),
    "large": Fill(lambda b: b.normal(b.pick(100, 1000)), _normal),
    "far below": Fill(lambda b: b.normal(3, -b.pick(120, 1200)), _normal),
    "very far below": Fill(lambda b: b.normal(3, -1.1e4 if is_half(b.dtype) else -b.pick(3e4, 2e5)), _normal),
    "far above": Fill(lambda b: b.normal(3, b.pick(100, 1000)), _normal),
    "ramp": Fill(lambda b: _ramp(b, -(end := b.pick(-120, -8, 8, 120)), end), _normal),
    # Nothing cancels in these two, so an error stands out even beside the bound of half precision.
    "rising": Fill(_rising, reaches_dy=True),
    "repeated": Fill(_repeated, reaches_dy=True),
    "flat": Fill(_flat, _normal, is_reserved=True),
    "offset": Fill(_offset),
    "offset alone": Fill(_offset, _normal),
    "small": Fill(lambda b: b.normal(b.pick(3e-2, 3e-3, 1e-4)), _normal),
    "tiny": Fill(_tiny, _normal),
    "wide": Fill(_wide, _normal),
    "huge": Fill(_huge, _normal),
    "all huge": Fill(_huge),
    "near the limit": Fill(lambda b: b.rng.uniform(-1, 1, b.shape) * float(limits(b.dtype).max), _normal),
    "zeros": Fill(lambda b: b.among(0.0, -0.0), _normal),
    "masked": Fill(_masked, _normal, is_finite=False),
    MASKED_START: Fill(_masked_start, _normal, is_finite=False, is_reserved=True),
    "infinities": Fill(lambda b: b.among(np.inf, -np.inf, 0.0, -0.0, 1, -2), is_finite=False),
    **{
        f"{value} {place}": Fill(_one(value, place), _normal, is_finite=False)
        for value in (np.nan, np.inf, -np.inf)
        for place in ("first", "last", "inside")
    },
    "several nan": Fill(
        lambda b: b.marked(b.normal(), b.edges()[1:], np.nan), lambda b: b.among(0, 0, 1), is_finite=False
    ),
    SCATTERED_NAN: Fill(_scattered_nan, _normal, is_finite=False, is_reserved=True),
    EXTREMES: Fill(_extremes, _normal, is_finite=False, is_reserved=True),
    UNREAD: Fill(_normal, is_finite=False, is_reserved=True),
    **dict.fromkeys((OVERLAPPING, HUGE_INTEGERS), Fill(_normal, is_reserved=True)),
    SLOW_DECAY: Fill(_positive, is_ordinary=True, is_reserved=True),
    "any bits": Fill(_any_bits, kinds="fi", is_finite=False),
    "specials": Fill(_specials, is_finite=False),
    "limits": Fill(_integer_limits, kinds="i"),
    "close integers": Fill(_close_integers, kinds="i"),
}

_TRUE_SHARE = {"equal": 1.0, "limits": 0.02}


VAST = 1 << 22
"""In the fill "vast", a tensor of more elements than this is left nearly all zeros, which take no memory."""


def mark_vast(zeros: Array) -> Array:
    """With small whole numbers at its ends, and round positions 2³⁰ and 2³¹."""
    flat, span = zeros.reshape(-1), 1 << 17
    for k, start in enumerate((0, 2**30 - span // 2, 2**31 - span // 2, flat.size - span)):
        part = flat[start : start + span]
        part[:] = (np.arange(len(part)) + 5 * k) % (13 + 6 * k) % (2 if zeros.dtype.kind == "b" else 8)
    return zeros


def filled(fill: str, blank: Blank, leads: bool, dtype: DType | None = None) -> Array:
    """In `dtype`, if that is not the one whose range the values keep to."""
    if fill == "vast" and blank.size > VAST:
        return mark_vast(np.zeros(blank.shape, blank.dtype))
    if fill == "vast":
        return filled("counting", blank, leads)
    if blank.dtype.kind == "b" and fill == MASKED_START:
        return np.asarray(np.isfinite(_masked_start(blank)) ^ bool(blank.turn % 2))
    if blank.dtype.kind == "b":
        return np.asarray(blank.rng.random(blank.shape) < _TRUE_SHARE.get(fill, 0.5))
    found = FILLS[fill if ("f" if is_float(blank.dtype) else "i") in FILLS[fill].kinds else "normal"]
    filler, dtype = found.lead if leads or found.rest is None else found.rest, dtype or blank.dtype
    array = np.asarray(filler(blank))
    return converted(array, dtype) if is_float8(dtype) else array.astype(dtype, copy=False)


_RARELY_SO_LONG = 1 << 15
"""A check may have just one case with an axis this long, so one of its indices must be at the far end."""


def _uniform(rng: Generator, shape: Shape, low: Any, high: Any) -> Array:
    return np.asarray(rng.integers(low, high, shape, endpoint=True))


def _ends(rng: Generator, shape: Shape, low: Any, high: Any) -> Array:
    chance = np.array(rng.random(shape))
    if chance.size and np.max(high) >= _RARELY_SO_LONG:
        chance.flat[chance.argmin()] = 0
    near = np.where(chance < 0.25, high, np.maximum(high - rng.integers(32, size=shape), low))
    return np.where(chance < 0.5, near, np.where(chance < 0.65, low, _uniform(rng, shape, low, high)))


def _rare(rng: Generator, shape: Shape, low: Any, high: Any) -> Array:
    """The least, but for about three in each line: one expert gets most tokens, or long runs have no boundary."""
    is_other = rng.random(shape) < min(0.25, 3 / max((1, *shape[-1:])))
    return np.where(is_other, _uniform(rng, shape, np.minimum(low + 1, high), high), low)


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
    "rare": _rare,
    # Where any number will do, only small ones meet each other, or the sizes that they are compared with.
    "small": lambda rng, shape, low, high: np.asarray(np.clip(rng.integers(-2, 12, shape), low, high)),
}
"""Integers between two limits, each a number or an array."""
