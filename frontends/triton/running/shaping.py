"""The operations that move values between the lanes of one program, and matrix products."""

from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from opsem.frontends.triton.findings import Unsupported
from opsem.frontends.triton.ir import Op
from opsem.frontends.triton.running.tiles import Array, Tile, dtype_of, jointly, spread, undefined_in, unsigned, widened

type Rule = Callable[..., Tile | Sequence[Tile]]
"""From the operation and its operands."""


def whole(op: Op, tiles: Sequence[Tile]) -> list[Tile]:
    """The operands, with every lane written out and equally many programs."""
    arrays = [array for tile in tiles for array in (tile.data, tile.undefined) if array is not None]
    programs = max(map(len, arrays))
    return [tile.spread((programs, *value.type.shape)) for tile, value in zip(tiles, op.operands, strict=False)]


def _reshape(op: Op, tile: Tile) -> Tile:
    old, new = op.operands[0].type.shape, op.type.shape
    if [size for size in old if size > 1] != [size for size in new if size > 1]:
        return whole(op, [tile])[0].map(lambda array: array.reshape(-1, *new))

    def with_new_axes(array: Array) -> Array:
        lengths = (length for length, size in zip(array.shape[1:], old, strict=True) if size > 1)
        return array.reshape(len(array), *[next(lengths) if size > 1 else 1 for size in new])

    return tile.map(with_new_axes)


def _splat(op: Op, tile: Tile) -> Tile:
    return tile.map(lambda array: array.reshape(-1, *[1] * len(op.type.shape)))


def _transpose(op: Op, tile: Tile) -> Tile:
    order = [0, *[axis + 1 for axis in op.numbers("order")]]
    return tile.map(lambda array: array.transpose(order))


def _split(op: Op, tile: Tile) -> list[Tile]:
    return [tile.map(lambda array: array[..., 0]), tile.map(lambda array: array[..., -1])]


def _gather(op: Op, *tiles: Tile) -> Tile:
    source, index = whole(op, tiles)
    axis = op.number("axis") + 1
    places = index.data % source.data.shape[axis]  # a GPU takes some lane or other for an index out of range
    taken = source.map(lambda array: np.take_along_axis(array, places, axis))
    return Tile(taken.data, undefined_in([taken, index]))


def _histogram(op: Op, *tiles: Tile) -> Tile:
    values, *masks = whole(op, tiles)
    (bins,), programs = op.type.shape, len(values.data)
    is_asked = masks[0].data if masks else np.True_
    is_counted = is_asked & (values.data >= 0) & (values.data < bins)
    keys = values.data + bins * np.arange(programs)[:, None]
    counts = np.bincount(keys[is_counted], minlength=programs * bins).reshape(programs, bins).astype(dtype_of(op.type))
    marks = undefined_in([Tile(values.data, None if values.undefined is None else values.undefined * is_asked), *masks])
    return Tile(counts, None if marks is None else marks.max(1, keepdims=True))


def _to_tf32(array: Array) -> Array:
    """Tensor cores ignore the last 13 bits. A NaN may have no others."""
    return np.where(np.isnan(array), array, (unsigned(array) & 0xFFFFE000).view(np.float32))


def _to_two_halves(array: Array) -> Array:
    high = widened(array.astype(ml_dtypes.bfloat16))
    return np.where(np.isfinite(high), high + widened((array - high).astype(ml_dtypes.bfloat16)), array)


_INPUT_PRECISIONS = {0: _to_tf32, 3: _to_two_halves}
"""For "tf32" and "bf16x3". The others keep about all of a float32."""


def _accumulated(op: Op, left: Array, right: Array, tiles: Sequence[Tile]) -> Tile:
    """`tiles` are the left factor, the right one, the accumulator and whatever else the result depends on."""
    if not op.type.is_float:  # float64 holds every such sum exactly
        product = (left.astype(np.float64) @ right.astype(np.float64)).astype(np.int64)
    else:
        product = left @ right
    total = (product + widened(tiles[2].data)).astype(dtype_of(op.type), copy=False)
    axes: list[int | tuple[int, ...]] = [-1, -2, (), (-1, -2), (-1, -2)]
    marks = [
        tile.undefined.max(axis, keepdims=True)
        for tile, axis in zip(tiles, axes, strict=False)
        if tile.undefined is not None
    ]
    return Tile(total, undefined_in(Tile(total, mark) for mark in marks))


def _dot(op: Op, *tiles: Tile) -> Tile:
    factors = []
    for tile, value in zip(tiles[:2], op.operands, strict=False):
        factor = widened(tile.data)
        if value.type.element == "f32":
            factor = _INPUT_PRECISIONS.get(int(op.properties.get("inputPrecision", 2)), np.asarray)(factor)
        factors.append(spread(factor, (len(factor), *value.type.shape)))
    return _accumulated(op, factors[0], factors[1], tiles)


_SCALED_FORMATS = {0: ml_dtypes.float8_e4m3fn, 1: ml_dtypes.float8_e5m2, 5: ml_dtypes.bfloat16, 6: np.float16}
_E2M1 = 4


def _decoded(array: Array, encoding: int, scales: Array | None) -> Array:
    """A factor of `tl.dot_scaled`, whose last axis is the one that is summed over."""
    if encoding == _E2M1:  # two in a byte, the low half first
        halves = np.stack([unsigned(array) & 15, unsigned(array) >> 4], -1)
        values: Array = halves.view(ml_dtypes.float4_e2m1fn).reshape(*array.shape[:-1], -1).astype(np.float32)
    else:
        values = array.view(_SCALED_FORMATS[encoding]).astype(np.float32)
    if scales is None:
        return values
    factors = scales.view(ml_dtypes.float8_e8m0fnu) if scales.dtype.kind == "i" else scales
    return values * np.repeat(factors.astype(np.float32), values.shape[-1] // scales.shape[-1], -1)


def _scaled_dot(op: Op, *tiles: Tile) -> Tile:
    if "false" in (op.properties.get("lhs_k_pack"), op.properties.get("rhs_k_pack")):
        raise Unsupported("tl.dot_scaled, packed along another axis than the summed one")
    left, right, _, *scales = [tile.data for tile in whole(op, tiles)]
    has_left, has_right = op.numbers("operandSegmentSizes")[3:]
    left = _decoded(left, op.number("a_elem_type"), scales[0] if has_left else None)
    right = _decoded(right.mT, op.number("b_elem_type"), scales[-1] if has_right else None).mT
    return _accumulated(op, left, right, tiles)


RULES: dict[str, Rule] = {
    "tt.splat": _splat,
    "tt.unsplat": lambda op, tile: tile.map(lambda array: array.reshape(-1)),
    "tt.broadcast": lambda op, tile: tile,
    "tt.expand_dims": _reshape,
    "tt.reshape": _reshape,
    "tt.trans": _transpose,
    "tt.cat": lambda op, *tiles: jointly(lambda *arrays: np.concatenate(arrays, 1), whole(op, tiles)),
    "tt.join": lambda op, *tiles: jointly(lambda *arrays: np.stack(arrays, -1), whole(op, tiles)),
    "tt.split": _split,
    "tt.gather": _gather,
    "tt.histogram": _histogram,
    "tt.dot": _dot,
    "tt.dot_scaled": _scaled_dot,
}
