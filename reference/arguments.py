"""What a caller passed, as the values that programs take. Anything of the wrong type is refused here."""

import math
import numbers
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from opsem.reference.dtypes import FLOAT8S, FLOAT64, FLOATS, INT64, INTEGERS, Array, DType, Takes
from opsem.reference.runtime.numbers import integers, narrow
from opsem.spec.errors import DefinitionError, SpecError
from opsem.spec.expr import lift
from opsem.spec.primitives import FLOAT8_DTYPES
from opsem.spec.sorts import BOOL, INDEX, INT, REAL, Sort, seq_of, tensor_of
from opsem.spec.terms import Term
from opsem.spec.traces import Recorder, Trace, recording


def _refuse(name: str, wanted: str, value: Any) -> NoReturn:
    found = f"an array of {value.dtype} with shape {value.shape}" if type(value) is np.ndarray else reprlib.repr(value)
    raise SpecError(f"{name} must be {wanted}, not {found}")


def _array(name: str, value: Any) -> Array:
    if type(value) is not np.ndarray:
        if isinstance(value, np.ma.MaskedArray):
            raise SpecError(f"{name} is a masked array, whose mask would be lost: pass {name}.filled(...)")
        given, value = value, _converted(name, value)
        if value.dtype.hasobject and not hasattr(given, "dtype") and not all(type(v) is int for v in value.flat):
            _refuse(name, "an array, a number or nested lists of numbers", given)
    array: Array = value
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _converted(name: str, value: Any) -> Array:
    try:
        if hasattr(value, "detach"):  # a PyTorch tensor, which NumPy reads unless it is bfloat16 or a float8
            value = value.detach().resolve_conj().resolve_neg()
            dtype = str(value.dtype).removeprefix("torch.")
            if dtype in ("bfloat16", *FLOAT8_DTYPES):
                bits = value.new_empty(0).short() if dtype == "bfloat16" else value.new_empty(0).byte()
                return np.asarray(value.view(bits.dtype)).view(dtype)
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        cause = "its lists have different lengths" if "inhomogeneous" in str(error) else error
        raise SpecError(f"{name} is not a tensor: {cause}") from None
    if isinstance(value, list | tuple) and array.dtype == FLOAT64 and array.size and np.abs(array).max() >= 2**63:
        exact = np.array(value, object)  # NumPy reads [2**63, -1] as floats
        return exact if all(type(element) is int for element in exact.flat) else array
    return array


def _scalar(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value


def _integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    number = _scalar(value)
    if isinstance(number, bool) or not isinstance(number, numbers.Integral):
        _refuse(name, "an integer", value)
    return int(number)


def _boolean(name: str, value: Any) -> bool:
    flag = _scalar(value)
    return flag if isinstance(flag, bool) else _refuse(name, "True or False", value)


def _index(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, tuple | list | range) and getattr(value, "ndim", None) != 1:
        _refuse(name, "a sequence of integers", value)
    return tuple(
        [element if type(element) is int else _integer(f"each element of {name}", element) for element in value]
    )


def _indices(name: str, value: Any) -> Array:
    array = _array(name, value)
    if array.dtype.kind not in "iu" and (hasattr(value, "dtype") or (array.size and array.dtype.kind != "O")):
        _refuse(name, "a tensor of integers", array)
    return integers(array) if array.size else array.astype(INT64)


def _mask(name: str, value: Any) -> Array:
    array = _array(name, value)
    if array.dtype.kind != "b" and (array.size or hasattr(value, "dtype")):
        _refuse(name, "a tensor of bool", array)
    return array.astype(bool, copy=False)


def _tensors(name: str, value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else _refuse(name, "a list of tensors", value)


CONVERTERS: dict[Sort, Callable[[str, Any], Any]] = {
    INT: _integer,
    BOOL: _boolean,
    INDEX: _index,
    tensor_of(INT): _indices,
    tensor_of(BOOL): _mask,
    seq_of(tensor_of(REAL)): _tensors,
}
"""For the sorts whose values do not depend on the dtype."""


def function(trace: Trace, given: Term, value: Any) -> Term:
    """A Python function or a definition, run on symbols."""
    if not callable(value):
        _refuse(given.payload, "a function", value)
    try:
        with recording(Recorder(trace, [], binders=1)):
            return lift(value, given.sort)
    except (DefinitionError, IndexError, TypeError) as error:
        raise SpecError(f"{given.payload} must be a {given.sort} that can run on symbols: {error}") from error


def real(name: str, value: Any, dtype: DType) -> Any:
    """A scalar that meets the value tensors."""
    number = _scalar(value)
    if isinstance(number, {"S": bytes, "U": str, "T": str, "O": object}.get(dtype.kind, ())):
        return number
    if not isinstance(number, numbers.Real) or (isinstance(number, bool) and dtype.kind != "b"):
        _refuse(name, "a number", value)
    if dtype not in INTEGERS:
        return int(number) if isinstance(number, numbers.Integral) else float(number)
    if number % 1 != 0:
        _refuse(name, f"a whole number, since the tensors hold {dtype}", value)
    return math.floor(number)


def value_tensors(
    names: Sequence[str], values: Sequence[Any], takes: Takes, reals: Sequence[Any] = ()
) -> tuple[list[Array], DType]:
    """Arrays of one dtype. Python's lists and scalars take the dtype of the others, as does a float8 among floats."""
    arrays = [_array(name, value) for name, value in zip(names, values, strict=True)]
    typed = [k for k, value in enumerate(values) if _has_dtype(value)]
    if any(arrays[k].dtype in FLOATS for k in typed):
        typed = [k for k in typed if arrays[k].dtype not in FLOAT8S]
    if typed:
        dtype = arrays[typed[0]].dtype
    else:
        found = [array.dtype for array in arrays if array.size] or [FLOAT64]
        dtype = max(found, key=lambda dtype: "biuOfc".find(dtype.kind))
        needs_floats = takes is Takes.FLOATS or any(isinstance(number, float) for number in reals)
        dtype = FLOAT64 if dtype.kind in "iuO" and needs_floats else INT64 if dtype.kind == "O" else dtype
    if dtype.kind in "US":
        dtype = np.result_type(*[array.dtype for array in arrays if array.dtype.kind == dtype.kind])
    for k, array in enumerate(arrays):
        if array.dtype != dtype:
            if k in typed and not (dtype.kind in "US" and array.dtype.kind == dtype.kind):
                raise SpecError(f"{names[typed[0]]} holds {dtype} and {names[k]} {array.dtype}: give them one dtype")
            arrays[k] = _adapted(names[k], array, dtype)
    if dtype not in takes:
        wanted = "floats" if takes is Takes.FLOATS else "floats or integers"
        raise SpecError(f"{names[typed[0] if typed else 0]} must hold {wanted}, not {dtype}")
    return arrays, dtype


def floats(name: str, value: Any) -> Array:
    """A tensor of floats that need not be in the dtype of the others."""
    return value_tensors([name], [value], Takes.FLOATS)[0][0]


def _has_dtype(value: Any) -> bool:
    return _has_dtype(value[0]) if isinstance(value, list | tuple) and value else hasattr(value, "dtype")


@np.errstate(all="ignore")
def _adapted(name: str, array: Array, dtype: DType) -> Array:
    if not array.size or (dtype.kind in "UST" and array.dtype.kind in "US") or dtype.kind == "O":
        return array.astype(dtype)
    if array.dtype in FLOAT8S:
        return array.astype(FLOAT64).astype(dtype)
    if array.dtype.kind in "iuOf" and (dtype in FLOATS or dtype.kind in "iuc"):
        adapted = narrow(array, dtype)
        kept = adapted == array if dtype in INTEGERS else np.isfinite(adapted) == np.isfinite(array.astype(FLOAT64))
        if not kept.all():
            raise SpecError(f"{name} holds {array[~kept].flat[0]}, which does not fit {dtype}")
        return adapted
    raise SpecError(f"{name} holds {array.dtype} and the other tensors {dtype}: give them one dtype")
