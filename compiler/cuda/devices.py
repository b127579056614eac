"""Memory on a GPU: as Numba's arrays or PyTorch's, each with its own allocator and stream."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from opsem.compiler.cuda.jit import IS_SIMULATED, core, cuda
from opsem.compiler.nests import View, row_major_strides
from opsem.reference.dtypes import Array, DType
from opsem.spec import SpecError

_BYTE = np.dtype(np.uint8)


class Allocation(NamedTuple):
    """The address of a view's first entry, and what keeps its memory alive."""

    address: int
    owner: Any


def _strides(shape: Sequence[int], dtype: DType) -> list[int]:
    return row_major_strides([size or 1 for size in shape], dtype.itemsize)


class Device:
    """The current GPU. It takes any array with the CUDA array interface, and gives Numba's."""

    def __init__(self, stream: int = 0, has_blas: bool = False) -> None:
        self.has_blas = has_blas
        self.stream = None if IS_SIMULATED else core.Stream.from_handle(stream)
        self._copy_stream: Any = cuda.external_stream(stream) if stream else 0

    @contextmanager
    def entered(self) -> Iterator[None]:
        cuda.synchronize()  # not every array names the stream that fills it
        try:
            yield
        finally:
            cuda.synchronize()  # and the results name none

    def opened(self, array: Any) -> tuple[View, Allocation]:
        found = array.__array_interface__ if IS_SIMULATED else array.__cuda_array_interface__
        if found.get("mask") is not None:
            raise SpecError("an array on the GPU has a mask")
        # The interface has no name for bfloat16, and Numba's calls an array contiguous even if it repeats on an axis.
        dtype = array.dtype if isinstance(getattr(array, "dtype", None), np.dtype) else np.dtype(found["typestr"])
        strides = array.strides if hasattr(array, "__cuda_ndarray__") else found.get("strides")
        view = View(tuple(found["shape"]), tuple(strides or _strides(found["shape"], dtype)), dtype)
        return view, Allocation(found["data"][0], array)

    def allocated(self, size: int) -> Allocation:
        return self.opened(cuda.device_array(max(size, 1), _BYTE))[1]

    def array(
        self, memory: Allocation, offset: int, shape: Sequence[int], dtype: DType, strides: Sequence[int] | None = None
    ) -> Any:
        """Some of an allocation, as one of the caller's arrays."""
        shape, strides = tuple(shape), tuple(strides or _strides(shape, dtype))
        interface = {"data": (memory.address + offset, False), "shape": shape, "strides": strides, "version": 3}
        if not IS_SIMULATED:
            return cuda.from_cuda_array_interface({**interface, "typestr": dtype}, memory.owner, sync=False)
        host = SimpleNamespace(__array_interface__={**interface, "typestr": f"|V{dtype.itemsize}"}, owner=memory.owner)
        return cuda.devicearray.FakeCUDAArray(np.asarray(host).view(dtype))

    def _bytes(self, memory: Allocation, offset: int, size: int) -> Any:
        return Device.array(self, memory, offset, [size], _BYTE)

    def uploaded(self, array: Array) -> Allocation:
        """In row-major order."""
        memory, text = self.allocated(array.nbytes), np.ascontiguousarray(array).reshape(-1).view(_BYTE)
        if text.size:
            self._bytes(memory, 0, text.size).copy_to_device(text, stream=self._copy_stream)
            self._wait()
        return memory

    def downloaded(self, view: View, memory: Allocation) -> Array:
        low, size = view.reach()
        if not size:
            return np.empty(view.shape, view.dtype)
        text = self._bytes(memory, low, size).copy_to_host(stream=self._copy_stream)
        self._wait()
        return np.ndarray(view.shape, view.dtype, text, -low, view.strides)

    def _wait(self) -> None:
        if self._copy_stream:  # a copy on the default stream waits by itself
            self._copy_stream.synchronize()

    def can_receive(self, view: View) -> bool:
        wanted = _strides(view.shape, view.dtype)
        return not view.size or all(n == 1 or a == b for n, a, b in zip(view.shape, view.strides, wanted, strict=True))

    def copy(self, result: Any, target: Any) -> None:
        """To an array of the same shape and dtype, which `can_receive` it."""
        (view, source), (_, memory) = self.opened(result), self.opened(target)
        if view.size:
            self._bytes(memory, 0, view.size).copy_to_device(self._bytes(source, 0, view.size))


class TorchDevice(Device):
    """One of PyTorch's GPUs and a stream on it. Its allocator reuses memory in the order of that stream."""

    def __init__(self, place: Any, stream: int, has_blas: bool) -> None:
        self.torch, self.place, self._context = sys.modules["torch"], place, cuda.gpus[place.index or 0]
        with self._context:
            super().__init__(stream, has_blas)

    def entered(self) -> Any:
        return self._context

    def opened(self, array: Any) -> tuple[View, Allocation]:
        if array.is_conj() or array.is_neg():
            array = array.detach().resolve_conj().resolve_neg()
        dtype = _numpy_dtype(array.dtype)
        strides = tuple([stride * dtype.itemsize for stride in array.stride()])
        return View(tuple(array.shape), strides, dtype), Allocation(array.data_ptr(), array)

    def allocated(self, size: int) -> Allocation:
        """The size is rounded up, so that the bytes can be viewed as any dtype."""
        owner = self.torch.empty(size // 16 * 16 + 16, dtype=self.torch.uint8, device=self.place)
        return Allocation(owner.data_ptr(), owner)

    def array(
        self, memory: Allocation, offset: int, shape: Sequence[int], dtype: DType, strides: Sequence[int] | None = None
    ) -> Any:
        entries = memory.owner.detach().view(_torch_dtype(dtype))
        steps = [stride // dtype.itemsize for stride in strides or _strides(shape, dtype)]
        return entries.as_strided(shape, steps, entries.storage_offset() + offset // dtype.itemsize)

    def can_receive(self, view: View) -> bool:
        return all(stride or size < 2 for size, stride in zip(view.shape, view.strides, strict=True)) or not view.size

    def copy(self, result: Any, target: Any) -> None:
        target.detach().copy_(result)


@cache
def _numpy_dtype(dtype: Any) -> DType:
    return np.dtype(str(dtype).removeprefix("torch."))


@cache
def _torch_dtype(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


_torch_device = lru_cache(maxsize=256)(TorchDevice)


@cache
def _numba_device(number: int) -> Device:
    return Device()


def device_of(arrays: Sequence[Any]) -> Device:
    """Where a call with these arrays runs. It is one object for as long as the GPU and the stream are the same."""
    if not arrays or not all(hasattr(array, "is_cuda") for array in arrays):
        return _numba_device(0 if IS_SIMULATED else cuda.get_current_device().id)
    torch, place = sys.modules["torch"], arrays[0].device
    if others := [array.device for array in arrays if array.device != place]:
        raise SpecError(f"the tensors must be on one device, not on {place} and {others[0]}")
    stream = 0 if IS_SIMULATED else torch.cuda.current_stream(place).cuda_stream
    is_exact = getattr(torch.backends.cuda.matmul, "fp32_precision", None) in ("none", "ieee")  # and so not TF32
    return _torch_device(place, stream, is_exact)
