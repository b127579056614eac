"""CUDA's libdevice, by the names of its functions. Each is as exact as NumPy's or PyTorch's, even a "fast" one."""

import re
from collections.abc import Callable, Container
from functools import reduce

import numpy as np
import torch

from opsem.frontends.triton.findings import Unsupported
from opsem.frontends.triton.running.tiles import Array, DType, unsigned

type Function = Callable[..., Array]


def to_integer(whole: Array, dtype: DType) -> Array:
    """A float with no fraction, saturated, and 0 for a NaN."""
    limits = np.iinfo(dtype)
    is_high = whole >= 2.0 ** limits.max.bit_length()
    inside = np.where(is_high | np.isnan(whole), 0, np.maximum(whole, limits.min)).astype(dtype)
    return np.where(is_high, dtype.type(limits.max), inside)


def high_product(a: Array, b: Array) -> Array:
    wide = object if a.itemsize == 8 else f"{a.dtype.kind}8"
    return (a.astype(wide) * b.astype(wide) >> 8 * a.itemsize).astype(a.dtype)  # type: ignore[no-any-return]


def _in_float64(function: Function) -> Function:
    return lambda x, *more: function(*[array.astype(np.float64) for array in (x, *more)]).astype(x.dtype)


def _special(name: str) -> Function:
    return _in_float64(lambda x: getattr(torch.special, name)(torch.from_numpy(x)).numpy())


def _rounded_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.asarray(whole + np.copysign(np.abs(x - whole) >= 0.5, x))


def _norm(*arrays: Array) -> Array:
    return reduce(np.hypot, arrays)


def _leading_zeros(x: Array) -> Array:
    bits = unsigned(x)
    for shift in (1, 2, 4, 8, 16, 32):
        bits = bits | bits >> shift
    return np.bitwise_count(~bits)


_NUMPYS = (
    "sin cos tan sinh cosh tanh asin acos atan atan2 asinh acosh atanh exp exp2 expm1 log log2 log10 log1p sqrt cbrt"
)
_NUMPYS += " hypot floor ceil trunc rint fmod copysign nextafter ldexp abs isnan isinf signbit"
_SPECIAL = {"lgamma": "gammaln", "normcdf": "ndtr", "normcdfinv": "ndtri", "cyl_bessel_i0": "i0", "cyl_bessel_i1": "i1"}
_SPECIAL |= {name: name for name in ("erf", "erfc", "erfcx", "erfinv")}

FUNCTIONS: dict[str, Function] = {
    **{name: getattr(np, name) for name in _NUMPYS.split()},
    **{name: _special(theirs) for name, theirs in _SPECIAL.items()},
    **dict.fromkeys(["fabs", "llabs"], np.abs),
    **dict.fromkeys(["isnand"], np.isnan),
    **dict.fromkeys(["isinfd"], np.isinf),
    **dict.fromkeys(["signbitd"], np.signbit),
    **dict.fromkeys(["finite", "isfinited"], np.isfinite),
    **dict.fromkeys(["pow", "powi"], _in_float64(np.power)),
    **dict.fromkeys(["fadd", "dadd"], np.add),
    **dict.fromkeys(["fsub", "dsub"], np.subtract),
    **dict.fromkeys(["fmul", "dmul"], np.multiply),
    **dict.fromkeys(["fdiv", "ddiv", "fdivide"], np.divide),
    **dict.fromkeys(["frcp", "drcp"], np.reciprocal),
    **dict.fromkeys(["fsqrt", "dsqrt"], np.sqrt),
    **dict.fromkeys(["rsqrt", "frsqrt"], _in_float64(lambda x: 1 / np.sqrt(x))),
    **dict.fromkeys(["norm3d", "norm4d"], _norm),
    **dict.fromkeys(["rhypot", "rnorm3d", "rnorm4d"], lambda *arrays: 1 / _norm(*arrays)),
    **dict.fromkeys(["popc", "popcll"], lambda x: np.bitwise_count(unsigned(x))),
    **dict.fromkeys(["clz", "clzll"], _leading_zeros),
    **dict.fromkeys(["ffs", "ffsll"], lambda x: np.where(x == 0, 0, np.bitwise_count(unsigned(x ^ (x - 1))))),
    **dict.fromkeys(["mulhi", "mul64hi"], high_product),
    **dict.fromkeys(["umulhi", "umul64hi"], lambda a, b: high_product(unsigned(a), unsigned(b))),
    **dict.fromkeys(["float_as_int", "float_as_uint", "double_as_longlong"], unsigned),
    **dict.fromkeys(["int_as_float", "uint_as_float", "longlong_as_double"], lambda x: x.view(f"f{x.itemsize}")),
    **dict.fromkeys(["double2float", "int2float", "int2double", "ll2float", "ll2double"], lambda x: x),
    **dict.fromkeys(["uint2float", "uint2double", "ull2float", "ull2double"], unsigned),
    "fma": _in_float64(lambda a, b, c: a * b + c),
    "exp10": _in_float64(lambda x: 10**x),
    "rcbrt": _in_float64(lambda x: 1 / np.cbrt(x)),
    "sinpi": _in_float64(lambda x: np.sin(np.pi * np.fmod(x, 2)) * (x != np.rint(x))),
    "cospi": _in_float64(lambda x: np.cos(np.pi * np.fmod(x, 2)) * (np.abs(np.fmod(x, 1)) != 0.5)),
    "fdim": lambda a, b: np.maximum(a - b, 0),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "scalbn": np.ldexp,
    "nearbyint": np.rint,
    "round": _rounded_away,
    "llrint": lambda x: to_integer(np.rint(x), np.dtype(np.int64)),
    "llround": lambda x: to_integer(_rounded_away(x), np.dtype(np.int64)),
}
_ROUNDINGS = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}
_INTEGERS = {"int": np.int32, "uint": np.uint32, "ll": np.int64, "ull": np.uint64}


def base_name(symbol: str, known: Container[str]) -> str:
    name = symbol.removeprefix("__nv_").removeprefix("fast_").removesuffix("_rn")
    return name if name in known else name.removesuffix("f")  # the float32 form of most has that letter


def library_function(symbol: str) -> Function:
    if conversion := re.fullmatch(r"__nv_(?:float|double)2(u?int|u?ll)_(r.)", symbol):
        return lambda x: to_integer(_ROUNDINGS[conversion[2]](x), np.dtype(_INTEGERS[conversion[1]]))
    if (name := base_name(symbol, FUNCTIONS)) not in FUNCTIONS:
        raise Unsupported(f"the library function {symbol}")
    return FUNCTIONS[name]
