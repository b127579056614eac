"""Elementwise operations, as functions of arrays. Where the IR leaves a choice, NVIDIA's is taken."""

import ast
import re
from collections.abc import Callable

import numpy as np

from opsem.differential.dtypes import limits
from opsem.frontends.triton.ir import Op
from opsem.frontends.triton.running.libdevice import FUNCTIONS, high_product, library_function, to_integer
from opsem.frontends.triton.running.tiles import UNSIGNED, Array, DType, dtype_of, unsigned, widened

type Function = Callable[..., Array]


def _quotient(a: Array, b: Array) -> Array:
    """Rounded towards zero."""
    return (a - np.fmod(a, b)) // b  # type: ignore[no-any-return]


_FLOAT: dict[str, Function] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "arith.remf": np.fmod,
    "arith.negf": np.negative,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "math.absf": np.abs,
    "tt.approx_divf": np.divide,
    "tt.precise_divf": np.divide,
    "tt.precise_sqrt": np.sqrt,
    **{f"math.{name}": function for name, function in FUNCTIONS.items()},
}
_SIGNED: dict[str, Function] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.divsi": _quotient,
    "arith.remsi": np.fmod,
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "math.absi": np.abs,
}
_UNSIGNED: dict[str, Function] = {
    "arith.divui": np.floor_divide,
    "arith.remui": np.remainder,
    "arith.maxui": np.maximum,
    "arith.minui": np.minimum,
    "arith.shrui": np.right_shift,
    "tt.mulhiui": high_product,
}
_BITWISE: dict[str, Function] = {"arith.andi": np.bitwise_and, "arith.ori": np.bitwise_or, "arith.xori": np.bitwise_xor}
_ORDERS = (np.less, np.less_equal, np.greater, np.greater_equal)


def _signed(array: Array) -> Array:
    """With one bit, true is -1."""
    return -array.astype(np.int8) if array.dtype == bool else array


def _cut_to(dtype: DType, array: Array) -> Array:
    return (array & 1 if dtype.kind == "b" else array).astype(dtype, copy=False)


def _compare_integers(op: Op) -> Function:
    predicate = op.number("predicate")  # eq, ne, then the four orders signed, and again unsigned
    if predicate < 2:
        return (np.equal, np.not_equal)[predicate]
    order, read = _ORDERS[(predicate - 2) % 4], _signed if predicate < 6 else unsigned
    return lambda a, b: order(read(a), read(b))


def _compare_floats(op: Op) -> Function:
    # From 0 to 7: false, ==, >, >=, <, <=, != and "is ordered", all false for a NaN. The others negate one of these.
    ordered: list[Function] = [lambda a, b: (a < b) & (a > b), np.equal, np.greater, np.greater_equal]
    ordered += [np.less, np.less_equal, lambda a, b: (a < b) | (a > b), lambda a, b: (a == a) & (b == b)]
    predicate = op.number("predicate")
    if predicate < 8:
        return lambda a, b: ordered[predicate](widened(a), widened(b))
    negated = ordered[{8: 6, 9: 5, 10: 4, 11: 3, 12: 2, 13: 1, 14: 7, 15: 0}[predicate]]
    return lambda a, b: ~negated(widened(a), widened(b))


def _convert_floats(op: Op) -> Function:
    dtype, is_truncated = dtype_of(op.type), op.properties.get("rounding") == "0"

    def convert(array: Array) -> Array:
        wide = widened(array)
        if dtype.itemsize == 1:  # float8 saturates, even from an infinity
            largest = float(limits(dtype).max)
            wide = np.clip(wide, -largest, largest)
        nearest = wide.astype(dtype)
        if not is_truncated:
            return nearest
        is_beyond = np.abs(widened(nearest)) > np.abs(wide)
        return (unsigned(nearest) - is_beyond).view(dtype)

    return convert


def _float_to_integer(op: Op) -> Function:
    """It saturates, but an 8-bit result is the low half of a 16-bit one."""
    dtype = dtype_of(op.type)
    wide = np.dtype(f"{'i' if op.name.endswith('si') else 'u'}{max(2, dtype.itemsize)}")
    return lambda array: _cut_to(dtype, to_integer(np.trunc(widened(array)), wide))


def _clamp(op: Op) -> Function:
    most, least = (np.maximum, np.minimum) if op.number("propagateNan") else (np.fmax, np.fmin)
    return _in_floats(lambda x, low, high: least(most(x, low), high), dtype_of(op.type))


def _cast(read: Callable[[Array], Array]) -> Callable[[Op], Function]:
    def prepared(op: Op) -> Function:
        dtype = dtype_of(op.type)
        return lambda array: _cut_to(dtype, read(array))

    return prepared


def _bitcast(op: Op) -> Function:
    dtype = dtype_of(op.type)
    return lambda array: array.view(dtype)


def _advance(op: Op) -> Function:
    size = np.int64(dtype_of(op.type._replace(is_pointer=False)).itemsize)
    return lambda address, offset: address + _signed(offset) * size


def _extern(op: Op) -> Function:
    function, dtype = library_function(op.text("symbol")), dtype_of(op.type)
    return lambda *arrays: function(*arrays).astype(dtype, copy=False)


_OTHERS: dict[str, Callable[[Op], Function]] = {
    "arith.cmpi": _compare_integers,
    "arith.cmpf": _compare_floats,
    "arith.extsi": _cast(_signed),
    "arith.extui": _cast(unsigned),
    "arith.trunci": _cast(_signed),
    "arith.sitofp": _cast(_signed),
    "arith.uitofp": _cast(unsigned),
    "arith.extf": _convert_floats,
    "arith.truncf": _convert_floats,
    "arith.fptosi": _float_to_integer,
    "arith.fptoui": _float_to_integer,
    "arith.bitcast": _bitcast,
    "tt.fp_to_fp": _convert_floats,
    "tt.bitcast": _bitcast,
    "tt.ptr_to_int": _bitcast,
    "tt.int_to_ptr": _bitcast,
    "tt.addptr": _advance,
    "tt.clampf": _clamp,
    "tt.extern_elementwise": _extern,
}


def _in_floats(function: Function, dtype: DType) -> Function:
    if dtype.itemsize >= 4:
        return function
    return lambda *arrays: function(*map(widened, arrays)).astype(dtype)


def function_of(op: Op) -> Function | None:
    """None for an operation that is not of this kind."""
    name = op.name
    if name in _OTHERS:
        return _OTHERS[name](op)
    if name in _FLOAT:
        return _in_floats(_FLOAT[name], dtype_of(op.type))
    if name in _BITWISE or (name in _SIGNED and op.type.element != "i1"):
        return _BITWISE.get(name) or _SIGNED[name]
    if name not in _SIGNED and name not in _UNSIGNED:
        return None
    function, read = (_SIGNED[name], _signed) if name in _SIGNED else (_UNSIGNED[name], unsigned)
    dtype = dtype_of(op.type)
    return lambda *arrays: _cut_to(dtype, function(*map(read, arrays)))


def constant(op: Op) -> Array:
    """With an axis for the program."""
    dtype, text = dtype_of(op.type), op.properties["value"].removeprefix("dense<").removesuffix(">")
    if text.startswith('"'):  # the bytes of a long list
        return np.frombuffer(bytes.fromhex(text[3:-1]), dtype).reshape(1, *op.type.shape)
    elements = [_element(word, dtype) for word in re.findall(r"[\w.+-]+", text)]
    shape = op.type.shape if len(elements) > 1 else (1,) * len(op.type.shape)
    return np.array(elements, dtype).reshape(1, *shape)


def _element(word: str, dtype: DType) -> Array:
    if word.startswith("0x"):  # the bits of a float
        return np.array(int(word, 16), UNSIGNED[dtype.itemsize]).view(dtype)
    return np.array(ast.literal_eval(word.capitalize())).astype(dtype)
