"""Values in eight bits with a scale for each block, and integers in four bits."""

from typing import Literal

from opsem.spec import (
    Bool,
    Index,
    Indices,
    Int,
    Real,
    Shape,
    Tensor,
    cast,
    definition,
    finite_or_zero,
    for_all,
    max_over,
    maximum,
    minimum,
    operator,
    require,
    setd,
    tensor,
    where,
)

Float8 = Literal["float8_e4m3fn", "float8_e5m2"]
_GREATEST = {"int8": 127, "float8_e4m3fn": 448, "float8_e5m2": 57344}


def _last(i: Index, value: Int) -> Index:
    return setd(i, i.len - 1, value)


def _require_dtype(x: Tensor, name: str, dtype: str) -> None:
    def fits(i: Index) -> Bool:
        value = finite_or_zero(x[i]) if dtype.startswith("float") else x[i]
        return cast(value, dtype) == value

    require(for_all(x.shape, fits), f"{name} holds {dtype}")


def _blocks(x: Tensor, block: Int) -> Shape:
    require(x.rank >= 1, "there is a last axis")
    require(block >= 1, "a block is not empty")
    return _last(x.shape, (x.shape[-1] + block - 1) // block)


def _scaled(x: Tensor, block: Int, eps: Real, dtype: str) -> tuple[Tensor, Tensor]:
    """x over the scales of its blocks, and those scales."""
    shape = _blocks(x, block)
    require(eps > 0, "eps is positive")

    def scale(b: Index) -> Real:
        start = b[-1] * block
        peak = max_over(minimum(block, x.shape[-1] - start), lambda j: abs(x[_last(b, start + j)]))
        return cast(maximum(peak, eps) / _GREATEST[dtype], "float32")

    scales = tensor(shape, scale)
    return tensor(x.shape, lambda i: x[i] / scales[_last(i, i[-1] // block)]), scales


def _dequantized(q: Tensor, scales: Tensor, block: Int, dtype: str) -> Tensor:
    require(scales.shape == _blocks(q, block), "one scale for each block")
    _require_dtype(q, "q", dtype)
    return tensor(q.shape, lambda i: q[i] * scales[_last(i, i[-1] // block)])


@definition
def nearest(y: Real) -> Int:
    """The integer nearest to y, and of two the even one."""
    away = cast(abs(y) + 0.5, "int64")
    size = where(abs(y) + 0.5 == away, away - away % 2, away)
    return where(y < 0, -size, size)


@operator
def quantize_int8(x: Tensor, block: Int, *, eps: Real = 1e-10) -> tuple[Indices, Tensor]:
    """x over the scale of its block, rounded to int8; and those scales.

    It stores weights or activations in a byte each. A half rounds to the even integer.

    Args:
        x: the values. Blocks cut the last axis, and the last block may be short.
        block: how many consecutive elements share a scale.
        eps: the least peak, which keeps the scale of a block of zeros above 0.

    Returns:
        q: the int8 values, from -127 to 127.
        scales: for each block, max(|x|, eps) / 127 in float32.

    Example:
        quantize_int8(x=[1, -4, 3, 50, 254], block=3)
    """
    scaled, scales = _scaled(x, block, eps, "int8")
    return tensor(x.shape, lambda i: cast(nearest(scaled[i]), "int8")), scales


@operator
def dequantize_int8(q: Indices, scales: Tensor, block: Int) -> Tensor:
    """Each int8 times the scale of its block.

    It undoes quantize_int8, to within half a scale.

    Args:
        q: the int8 values. Blocks cut the last axis, and the last block may be short.
        scales: one for each block.
        block: how many consecutive elements share a scale.

    Returns:
        out: the values that q stands for.

    Example:
        dequantize_int8(q=[32, -127, 95, 25, 127], scales=[0.5, 2], block=3)
    """
    return _dequantized(q, scales, block, "int8")


@operator
def quantize_float8(
    x: Tensor, block: Int, *, eps: Real = 1e-10, dtype: Float8 = "float8_e4m3fn"
) -> tuple[Tensor, Tensor]:
    """x over the scale of its block, rounded to float8; and those scales.

    It makes the operands of a matrix product in float8.

    Args:
        x: the values. Blocks cut the last axis, and the last block may be short.
        block: how many consecutive elements share a scale.
        eps: the least peak, which keeps the scale of a block of zeros above 0.
        dtype: the format of q. The greatest float8_e4m3fn is 448, and the greatest float8_e5m2 is 57,344.

    Returns:
        q: the float8 values.
        scales: for each block, max(|x|, eps) over the greatest float8, in float32.

    Example:
        quantize_float8(x=[1, -7, 3, 50, 896], block=3)
    """
    scaled, scales = _scaled(x, block, eps, dtype)
    return cast(scaled, dtype), scales


@operator
def dequantize_float8(q: Tensor, scales: Tensor, block: Int, *, dtype: Float8 = "float8_e4m3fn") -> Tensor:
    """Each float8 times the scale of its block.

    It undoes quantize_float8, to within the rounding of a float8.

    Args:
        q: the float8 values. Blocks cut the last axis, and the last block may be short.
        scales: one for each block.
        block: how many consecutive elements share a scale.
        dtype: the format of q.

    Returns:
        out: the values that q stands for.

    Example:
        dequantize_float8(q=[64, -448, 192, 24, 448], scales=[0.5, 2], block=3)
    """
    return _dequantized(q, scales, block, dtype)


@operator
def pack_int4(x: Indices, *, signed: bool = True) -> Indices:
    """Each pair along the last axis as one uint8, with the first of the pair in the low four bits.

    It stores quantized weights in half a byte each. Four such bytes, read as a little-endian int32, hold eight values
    with the first in the lowest bits.

    Args:
        x: the integers to pack.
        signed: whether they are -8 to 7, in two's complement, or 0 to 15.

    Returns:
        packed: a byte for each pair.

    Example:
        pack_int4(x=[1, 2, -1, 3, 7, -8])
    """
    require((x.rank >= 1) & (x.shape[-1] % 2 == 0), "the last axis has whole pairs")
    least = -8 if signed else 0
    require((least <= x) & (x < least + 16), "each element fits four bits")

    def byte(i: Index) -> Int:
        low, high = x[_last(i, 2 * i[-1])], x[_last(i, 2 * i[-1] + 1)]
        return cast((low & 15) | ((high & 15) << 4), "uint8")

    return tensor(_last(x.shape, x.shape[-1] // 2), byte)


@operator
def unpack_int4(packed: Indices, *, signed: bool = True) -> Indices:
    """The low and then the high four bits of each uint8 along the last axis, as int8.

    It undoes pack_int4.

    Args:
        packed: the bytes.
        signed: whether four bits are -8 to 7, in two's complement, or 0 to 15.

    Returns:
        out: two integers for each byte.

    Example:
        unpack_int4(packed=[33, 63, 135])
    """
    require(packed.rank >= 1, "there is a last axis")
    _require_dtype(packed, "packed", "uint8")

    def element(i: Index) -> Int:
        byte = packed[_last(i, i[-1] // 2)]
        bits = where(i[-1] % 2 == 0, byte & 15, byte >> 4)
        return cast((bits ^ 8) - 8 if signed else bits, "int8")

    return tensor(_last(packed.shape, 2 * packed.shape[-1]), element)
