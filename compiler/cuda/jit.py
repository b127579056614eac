"""From Python to kernels that run: on a GPU by way of the cache on disk, or else on Numba's simulator.

Every argument of a kernel is one 64-bit word, a number or an address. So a launch needs none of Numba's dispatching.
"""

from __future__ import annotations

import ctypes
import math
import operator
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy import int64, uint64

from opsem.compiler import scalars
from opsem.compiler.caching import cached, source_digest
from opsem.spec.errors import not_installed

try:
    import numba_cuda  # noqa: F401  (Numba's own CUDA target, which this replaces, is not enough)
    from cuda import core as _core
    from numba import cuda as _cuda
except ModuleNotFoundError as error:
    raise ImportError(not_installed(error.name, "cuda")) from None

cuda: Any = _cuda
core: Any = _core
IS_SIMULATED = bool(cuda.config.ENABLE_CUDASIM)

THREADS = 4 if IS_SIMULATED else 256
"""Of a block. The simulator has a thread of the host for each."""

Start = Callable[[Any, Sequence[int]], None]
"""Queues a kernel on a stream, with these words as its arguments."""


def function(python: Callable[..., Any]) -> Any:
    """One that kernels call."""
    if IS_SIMULATED:
        return python
    return cuda.jit(device=True, forceinline=True)(python)


@dataclass(frozen=True, eq=False)
class Kernel:
    python: Callable[..., None]
    types: Mapping[str, str]
    """For each parameter in order: "int64", or for an address the dtype of its entries and a star."""
    source: str
    """All that its code depends on, beside this package."""

    def starter(self, blocks: int, sizes: Mapping[str, int]) -> Start:
        """For the current device. `sizes` has the bytes at each address, to which the simulator holds the kernel."""
        if IS_SIMULATED:
            return lambda stream, words: _simulate(self, blocks, sizes, words)
        code = _loaded(self, tuple(cuda.get_current_device().compute_capability))
        config = core.LaunchConfig(grid=blocks, block=THREADS)
        return lambda stream, words: core.launch(stream, config, code, *words)

    def ptx(self, capability: tuple[int, int]) -> str:
        plain = {name: getattr(cuda.types, name.rstrip("*")) for name in self.types.values()}
        types = [cuda.types.CPointer(plain[name]) if "*" in name else plain[name] for name in self.types.values()]
        return str(cuda.compile_ptx(self.python, tuple(types), cc=capability, launch_bounds=THREADS)[0])

    def machine_code(self, capability: tuple[int, int]) -> tuple[str, bytes]:
        """Its name and its cubin. A driver that is older than the compiler takes that, and would refuse the PTX."""

        def compiled() -> bytes:
            ptx, options = self.ptx(capability), core.LinkerOptions(arch="sm_{}{}".format(*capability))
            cubin = core.Linker(core.ObjectCode.from_ptx(ptx.encode()), options=options).link("cubin")
            return b"%s\0%s" % (re.findall(r"\.entry ([\w$]+)", ptx)[0].encode(), bytes(cubin.code))

        key = self.source, dict(self.types), capability, source_digest(Path(__file__).parents[1]), _versions()
        name, _, cubin = cached(repr(key), compiled).partition(b"\0")
        return name.decode(), cubin


@cache
def _versions() -> list[str]:
    return [version(name) for name in ("numba", "numba-cuda", "cuda-bindings")]


@cache
def _loaded(kernel: Kernel, capability: tuple[int, int]) -> Any:
    name, cubin = kernel.machine_code(capability)
    return core.ObjectCode.from_cubin(cubin).get_kernel(name)


def _simulate(kernel: Kernel, blocks: int, sizes: Mapping[str, int], words: Sequence[int]) -> None:
    def argument(name: str, word: int) -> Any:
        if name not in sizes:
            return np.int64(word)
        memory = memoryview((ctypes.c_char * sizes[name]).from_address(word))
        return cuda.devicearray.FakeCUDAArray(np.frombuffer(memory, kernel.types[name].rstrip("*")))

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # NumPy's, of wrapping and NaN
        cuda.jit(kernel.python)[blocks, THREADS](*map(argument, kernel.types, words))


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
