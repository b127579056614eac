"""From Python to kernels that run: on a GPU by way of the cache on disk, or else on Numba's simulator.

Every argument of a kernel is one 64-bit word, a number or an address. So a launch needs none of Numba's dispatching.
"""

from __future__ import annotations

import ctypes
import inspect
import math
import re
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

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

WARP, THREADS, BLOCKS = (2, 4, 4) if IS_SIMULATED else (32, 256, 2048)
"""The threads of a warp and of a block, and the blocks that keep a large GPU busy.

They decide the order of a sum, so they are the same on every GPU. The simulator has a thread of the host for each.
"""

Start = Callable[[Any, Sequence[int]], None]
"""Queues a kernel on a stream, with these words as its arguments."""


def function(python: Callable[..., Any]) -> Any:
    """One that kernels call. The simulator's wrapper is slow, and only one that uses `cuda` needs it."""
    if IS_SIMULATED:
        return cuda.jit(device=True)(python) if "cuda" in python.__code__.co_names else python
    return cuda.jit(device=True, forceinline=True)(python)


@dataclass(frozen=True, eq=False)
class Kernel:
    python: Callable[..., None]
    types: Mapping[str, str]
    """For each parameter in order: "int64", "uint64", or for an address the dtype of its entries and a star."""
    source: str
    """All that its code depends on, beside this package."""

    def starter(self, grid: tuple[int, ...], block: tuple[int, ...], sizes: Mapping[str, int]) -> Start:
        """For the current device. `sizes` has the bytes at each address, to which the simulator holds the kernel."""
        if IS_SIMULATED:
            return lambda stream, words: _simulate(self, grid, block, sizes, words)
        code = _loaded(self, tuple(cuda.get_current_device().compute_capability))
        config = core.LaunchConfig(grid=grid, block=block)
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

        key = self.source, dict(self.types), capability, source_digest(Path(__file__).parent), _versions()
        name, _, cubin = cached(repr(key), compiled).partition(b"\0")
        return name.decode(), cubin


def on_indices(python: Callable[..., None]) -> Kernel:
    """A kernel whose parameters are int64: numbers if they are annotated as `int`, and otherwise arrays."""
    parameters = inspect.signature(python, eval_str=True).parameters.items()
    types = {name: "int64" if parameter.annotation is int else "int64*" for name, parameter in parameters}
    return Kernel(python, types, python.__name__)


@cache
def _versions() -> list[str]:
    return [version(name) for name in ("numba", "numba-cuda", "cuda-bindings")]


@cache
def _loaded(kernel: Kernel, capability: tuple[int, int]) -> Any:
    name, cubin = kernel.machine_code(capability)
    return core.ObjectCode.from_cubin(cubin).get_kernel(name)


def _simulate(kernel: Kernel, grid: Any, block: Any, sizes: Mapping[str, int], words: Sequence[int]) -> None:
    def argument(name: str, word: int) -> Any:
        if name not in sizes:
            return np.int64(word).astype(kernel.types[name])
        memory = memoryview((ctypes.c_char * sizes[name]).from_address(word))
        return cuda.devicearray.FakeCUDAArray(np.frombuffer(memory, kernel.types[name].rstrip("*")))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)  # the simulator spins for a whole interval at each barrier
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # NumPy's, of wrapping and NaN
            cuda.jit(kernel.python)[grid, block](*map(argument, kernel.types, words))
    finally:
        sys.setswitchinterval(interval)


def _conversion(instruction: str, constraints: str, given: str, wanted: str) -> Any:
    """One PTX instruction. Numba's own float16 needs C++ sources to be compiled and linked."""
    from llvmlite import ir
    from numba.cuda.extending import intrinsic

    def written(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        form = ir.FunctionType(context.get_value_type(signature.return_type), [arguments[0].type])
        return builder.call(ir.InlineAsm(form, f"{instruction} $0, $1;", constraints), arguments)

    return intrinsic(lambda context, x: (getattr(cuda.types, wanted)(getattr(cuda.types, given)), written))


REAL_FUNCTIONS = ("exp", "log", "sqrt", "sin", "cos", "tanh", "erf")
LIBRARY: dict[str, Any]
"""What differs between a GPU and the simulator in a kernel. The products are never fused with a sum."""
if IS_SIMULATED:  # Python's own functions raise where a GPU gives a NaN or an infinity
    LIBRARY = {
        **{name: math.erf if name == "erf" else getattr(np, name) for name in REAL_FUNCTIONS},
        "times_float32": np.multiply,
        "times_float64": np.multiply,
        "upper_product": lambda a, b: int(a) * int(b) >> 64,
        "lower_half": lambda word: np.uint32(int(word) % 2**32),
        "from_float16": lambda bits: np.float32(np.uint16(bits).view(np.float16)),
        "to_float16": lambda x: np.float16(x).view(np.uint16),
    }
else:
    LIBRARY = {
        **{name: getattr(math, name) for name in REAL_FUNCTIONS},
        "times_float32": cuda.libdevice.fmul_rn,
        "times_float64": cuda.libdevice.dmul_rn,
        "upper_product": cuda.libdevice.umul64hi,
        "lower_half": _conversion("cvt.u32.u64", "=r,l", "uint64", "uint32"),  # a cast would leave the work in 64 bits
        "from_float16": _conversion("cvt.f32.f16", "=f,h", "uint16", "float32"),
        "to_float16": _conversion("cvt.rn.f16.f32", "=h,f", "float32", "uint16"),
    }
