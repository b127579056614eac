"""Memory and launches. All that differs between a GPU and Numba's simulator is in this file."""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from opsem.kernels.compiler.nests import View, row_major_strides
from opsem.reference.dtypes import Array, DType
from opsem.spec import SpecError
from opsem.spec.errors import not_installed

try:
    import numba_cuda  # noqa: F401  (Numba's own CUDA target, which this replaces, is not enough)
    from numba import cuda as _cuda
except ModuleNotFoundError as error:
    raise ImportError(not_installed(error.name, "cuda")) from None

cuda: Any = _cuda
IS_SIMULATED = bool(cuda.config.ENABLE_CUDASIM)
BYTE = np.dtype(np.uint8)
_FUNCTIONS = ("exp", "log", "sqrt", "sin", "cos", "tanh")
_THREADS, _FEWEST_BLOCKS, _MOST_BLOCKS = 256, 128, 1 << 16
SIMULATED_THREADS = 3


def function(python: Callable[..., Any]) -> Any:
    """One that kernels call."""
    return python if IS_SIMULATED else cuda.jit(device=True)(python)


def kernel(python: Callable[..., Any]) -> Any:
    """Its threads never wait for each other, and its result does not depend on how many there are."""
    return cuda.jit(python)


def _libraries() -> dict[str, Any]:
    """The real functions, and products that are never fused with a sum."""
    if IS_SIMULATED:  # Python's own raise where a GPU gives a NaN or an infinity
        found = {name: getattr(np, name) for name in _FUNCTIONS} | {"erf": math.erf}
        return found | {"times_float32": np.multiply, "times_float64": np.multiply}
    found = {name: getattr(math, name) for name in (*_FUNCTIONS, "erf")}
    return found | {"times_float32": cuda.libdevice.fmul_rn, "times_float64": cuda.libdevice.dmul_rn}


LIBRARY = _libraries()


class Block(NamedTuple):
    """The address of a view's first entry, and what keeps its memory alive."""

    address: int
    owner: Any


def window(block: Block, offset: int, shape: Sequence[int], dtype: DType, strides: Sequence[int] | None = None) -> Any:
    """Some of a block as Numba's device array."""
    shape, strides = tuple(shape), tuple(strides or row_major_strides([n or 1 for n in shape], dtype.itemsize))
    interface = {"data": (block.address + offset, False), "shape": shape, "strides": strides, "version": 3}
    if not IS_SIMULATED:
        return cuda.from_cuda_array_interface({**interface, "typestr": dtype}, block.owner, sync=False)
    memory = SimpleNamespace(__array_interface__={**interface, "typestr": f"|V{dtype.itemsize}"}, owner=block.owner)
    return cuda.devicearray.FakeCUDAArray(np.asarray(memory).view(dtype))


class Home:
    """Whose arrays a call takes and gives. These are Numba's, and it takes any with the CUDA array interface."""

    stream: Any = 0
    multiplies = False

    def opened(self, array: Any) -> tuple[View, Block]:
        is_numbas = hasattr(array, "__cuda_ndarray__")
        if not is_numbas:
            cuda.as_cuda_array(array)  # waits for the stream that makes it
        elif array.stream:
            array.stream.synchronize()
        found = array.__array_interface__ if IS_SIMULATED else array.__cuda_array_interface__
        dtype = array.dtype if isinstance(getattr(array, "dtype", None), np.dtype) else np.dtype(found["typestr"])
        # Numba's interface calls an array contiguous even if it repeats along an axis.
        shape, strides = tuple(found["shape"]), array.strides if is_numbas else found.get("strides")
        strides = tuple(strides or row_major_strides(shape, dtype.itemsize))
        return View(shape, strides, dtype), Block(found["data"][0], array)

    @contextmanager
    def entered(self) -> Iterator[None]:
        yield
        cuda.synchronize()  # the results name no stream to wait for

    def allocated(self, size: int) -> Block:
        return self.opened(cuda.device_array(max(size, 8), BYTE))[1]

    def handed(
        self, block: Block, offset: int, shape: Sequence[int], dtype: DType, strides: Sequence[int] | None = None
    ) -> Any:
        """Some of a block as one of this home's arrays."""
        return window(block, offset, shape, dtype, strides)

    def launch(self, code: Any, items: int, *arguments: Any) -> None:
        if IS_SIMULATED:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # NumPy's, of wrapping and NaN
                code[1, SIMULATED_THREADS](*arguments)
        else:  # Numba warns of fewer blocks, and idle ones cost next to nothing
            blocks = min(max(-(-items // _THREADS), _FEWEST_BLOCKS), _MOST_BLOCKS)
            code[blocks, _THREADS, self.stream](*arguments)

    def uploaded(self, array: Array) -> Block:
        """In row-major order."""
        block, text = self.allocated(array.nbytes), np.frombuffer(bytearray(array.tobytes()), BYTE)
        if text.size:
            window(block, 0, text.shape, BYTE).copy_to_device(text, stream=self.stream)
            self._wait()
        return block

    def downloaded(self, view: View, block: Block) -> Array:
        low, size = view.reach()
        if not size:
            return np.empty(view.shape, view.dtype)
        text = window(block, low, [size], BYTE).copy_to_host(stream=self.stream)
        self._wait()
        return np.ndarray(view.shape, view.dtype, text, -low, view.strides)

    def copy(self, source: Any, target: Any) -> None:
        """From a result, to an array of its shape and dtype."""
        (view, block), (other, place) = self.opened(source), self.opened(target)
        if any(a != b for n, a, b in zip(view.shape, view.strides, other.strides, strict=True) if n > 1 and view.size):
            raise SpecError("out must be contiguous, unless it is a PyTorch tensor")
        if view.size:
            window(place, 0, [view.size], BYTE).copy_to_device(window(block, 0, [view.size], BYTE))

    def _wait(self) -> None:
        if self.stream:
            self.stream.synchronize()


class Torch(Home):
    """PyTorch's tensors, from its allocator and on its current stream."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self.torch, self.device = sys.modules["torch"], tensors[0].device
        if others := {str(tensor.device) for tensor in tensors} - {str(self.device)}:
            raise SpecError(f"the tensors must be on one device, not on {self.device} and {min(others)}")
        self.multiplies = getattr(self.torch.backends.cuda.matmul, "fp32_precision", None) in ("none", "ieee")

    def opened(self, array: Any) -> tuple[View, Block]:
        array = array.detach().resolve_conj().resolve_neg()
        dtype = np.dtype(str(array.dtype).removeprefix("torch."))
        strides = tuple(stride * dtype.itemsize for stride in array.stride())
        return View(tuple(array.shape), strides, dtype), Block(array.data_ptr(), array)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with cuda.gpus[self.device.index or 0]:
            handle = 0 if IS_SIMULATED else self.torch.cuda.current_stream(self.device).cuda_stream
            self.stream = cuda.external_stream(handle) if handle else 0
            yield

    def copy(self, source: Any, target: Any) -> None:
        target.detach().copy_(source)

    def allocated(self, size: int) -> Block:
        owner = self.torch.empty(-(-max(size, 1) // 16) * 16, dtype=self.torch.uint8, device=self.device)
        return Block(owner.data_ptr(), owner)

    def handed(
        self, block: Block, offset: int, shape: Sequence[int], dtype: DType, strides: Sequence[int] | None = None
    ) -> Any:
        entries, size = block.owner.view(getattr(self.torch, dtype.name)), dtype.itemsize
        steps = [step // size for step in strides or row_major_strides([n or 1 for n in shape], size)]
        return entries.as_strided(shape, steps, entries.storage_offset() + offset // size)
