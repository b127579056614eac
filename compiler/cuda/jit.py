"""From source to kernels that run: on a GPU, or else on Numba's simulator."""

import inspect
import math
import operator
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy import int64, uint64

from opsem.compiler import caching, scalars
from opsem.compiler.nests import BYTE, Ints, viewed
from opsem.spec.errors import not_installed

try:
    import numba_cuda  # noqa: F401  (Numba's own CUDA target, which this replaces, is not enough)
    from numba import cuda as _cuda
except ModuleNotFoundError as error:
    raise ImportError(not_installed(error.name, "cuda")) from None

cuda: Any = _cuda
IS_SIMULATED = bool(cuda.config.ENABLE_CUDASIM)

THREADS = 4 if IS_SIMULATED else 256
"""Of a block. The simulator has a thread of the host for each."""


def function(python: Callable[..., Any]) -> Any:
    """One that kernels call."""
    if IS_SIMULATED:
        return python
    return cuda.jit(device=True, forceinline=True)(python)


class Kernel(NamedTuple):
    source: str
    numbers: int
    pointers: tuple[str, ...]
    """It takes so many int64, and then a pointer to elements of each of these types."""

    def signature(self) -> Any:
        pointers = [cuda.types.CPointer(getattr(cuda.types, name)) for name in self.pointers]
        return (cuda.types.int64,) * self.numbers + tuple(pointers)

    def launch(self, blocks: int, stream: Any, numbers: Ints, memories: Sequence[Any]) -> None:
        """Each memory is a buffer of bytes. The simulator holds the kernel to their lengths."""
        arguments: list[Any] = [*map(int64, numbers)]
        for memory, name in zip(memories, self.pointers, strict=True):
            if IS_SIMULATED:
                array = viewed(memory.address, memory.shape, memory.strides, BYTE)
                arguments.append(cuda.devicearray.FakeCUDAArray(array.view(name)))
            else:
                arguments.append(memory.address)
        with warnings.catch_warnings(action="ignore"):  # Numba's of a small grid, and NumPy's of wrapping and NaN
            _compiled(self, 0 if IS_SIMULATED else cuda.get_current_device().id)[blocks, THREADS, stream](*arguments)


@cache
def _compiled(kernel: Kernel, device: int) -> Any:
    setting = repr([kernel.pointers, *map(inspect.getsource, (scalars, sys.modules[__name__]))])
    compiler = partial(cuda.jit, None if IS_SIMULATED else kernel.signature())
    return caching.compiled(kernel.source, SCOPE, setting, compiler)


def _conversion(instruction: str, constraints: str, given: str, wanted: str) -> Any:
    """One PTX instruction. Numba's own float16 needs C++ sources to be compiled and linked."""
    from llvmlite import ir
    from numba.cuda.extending import intrinsic

    def written(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        form = ir.FunctionType(context.get_value_type(signature.return_type), [arguments[0].type])
        return builder.call(ir.InlineAsm(form, f"{instruction} $0, $1;", constraints), arguments)

    return intrinsic(lambda context, x: (getattr(cuda.types, wanted)(getattr(cuda.types, given)), written))


def _select(test: Any, a: Any, b: Any) -> Any:
    return a if test else b


def _moved(start: Any, count: Any, step: Any) -> Any:
    return int64(uint64(int64(start)) + uint64(int64(count)) * uint64(int64(step)))


def _maximum(a: Any, b: Any) -> Any:
    return a if a > b or a != a else b


if IS_SIMULATED:  # Python's own functions raise where a GPU gives a NaN or an infinity
    _REAL = {name: math.erf if name == "erf" else getattr(np, name) for name in scalars.REAL_FUNCTIONS}
    _OWN = {
        "times_float32": np.multiply,
        "times_float64": np.multiply,
        "from_float16": lambda bits: np.float32(np.uint16(bits).view(np.float16)),
        "to_float16": lambda x: np.float16(x).view(np.uint16),
    }
else:
    _REAL = {name: getattr(math, name) for name in scalars.REAL_FUNCTIONS}
    _OWN = {
        "times_float32": cuda.libdevice.fmul_rn,  # which is never fused with a sum
        "times_float64": cuda.libdevice.dmul_rn,
        "from_float16": _conversion("cvt.f32.f16", "=f,h", "uint16", "float32"),
        "to_float16": _conversion("cvt.rn.f16.f32", "=h,f", "float32", "uint16"),
    }
SCOPE = {
    **scalars.scope(function),
    **_OWN,
    **{f"{name}_float{bits}": each for name, each in _REAL.items() for bits in (32, 64)},
    **{"select": function(_select), "moved": function(_moved), "cuda": cuda},
    **{"reordered_SUM": operator.add, "reordered_PRODUCT": operator.mul, "reordered_MAX": function(_maximum)},
}
