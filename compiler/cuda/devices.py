"""Memory on a GPU: as Numba's arrays or PyTorch's, each with its own allocator and stream."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np

from opsem.compiler.cuda.jit import IS_SIMULATED, cuda
from opsem.compiler.nests import BYTE, Ints, reach_of, viewed
from opsem.reference.dtypes import Array, DType
from opsem.reference.runtime.tensors import room
from opsem.spec import SpecError


def _strides(shape: Ints, dtype: DType) -> tuple[int, ...]:
    return tuple(math.prod([size or 1 for size in shape[k + 1 :]]) * dtype.itemsize for k in range(len(shape)))


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array on the device, as the host function sees one. It lies `offset` bytes into the array `owner`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    address: int
    owner: Any
    offset: int = 0

    def view(self, offset: int, shape: Ints, strides: Ints, dtype: DType) -> Buffer:
        return Buffer(tuple(shape), tuple(strides), dtype, self.address + offset, self.owner, self.offset + offset)

    def __getitem__(self, index: Any) -> Buffer:
        """x[a:b] or x[k, ...], for the parts of a list."""
        if isinstance(index, slice):
            shape = index.stop - index.start, *self.shape[1:]
            return self.view(index.start * self.strides[0], shape, self.strides, self.dtype)
        return self.view(index[0] * self.strides[0], self.shape[1:], self.strides[1:], self.dtype)

    def memory(self) -> Buffer:
        """The bytes from its lowest to its highest."""
        low, length = reach_of(zip(self.shape, self.strides, strict=True), self.dtype.itemsize)
        return self.view(low, [length], [1], BYTE)


class Device:
    """The current GPU. It takes any array with the CUDA array interface, and gives Numba's."""

    library: Any = np
    """What sorts. NumPy does so on the host."""

    def __init__(self, stream: int = 0, has_blas: bool = False) -> None:
        self.has_blas = has_blas
        self.stream: Any = cuda.external_stream(stream) if stream else 0

    @contextmanager
    def entered(self) -> Iterator[None]:
        cuda.synchronize()  # not every array names the stream that fills it
        try:
            yield
        finally:
            cuda.synchronize()  # and the results name none

    def opened(self, array: Any) -> Buffer:
        found = array.__array_interface__ if IS_SIMULATED else array.__cuda_array_interface__
        if found.get("mask") is not None:
            raise SpecError("an array on the GPU has a mask")
        # The interface has no name for bfloat16, and Numba's calls an array contiguous even if it repeats on an axis.
        dtype = array.dtype if isinstance(getattr(array, "dtype", None), np.dtype) else np.dtype(found["typestr"])
        strides = array.strides if hasattr(array, "__cuda_ndarray__") else found.get("strides")
        return Buffer(
            tuple(found["shape"]), tuple(strides or _strides(found["shape"], dtype)), dtype, found["data"][0], array
        )

    def _allocated(self, size: int) -> Any:
        return cuda.device_array(max(size, 1), BYTE)

    def empty(self, shape: Ints, dtype: DType) -> Buffer:
        room(tuple(shape), dtype)
        memory = self.opened(self._allocated(math.prod(shape) * dtype.itemsize))
        return memory.view(0, shape, _strides(shape, dtype), dtype)

    def array(self, buffer: Buffer) -> Any:
        """As one of the caller's arrays."""
        if IS_SIMULATED:
            return cuda.devicearray.FakeCUDAArray(
                viewed(buffer.address, buffer.shape, buffer.strides, buffer.dtype, buffer)
            )
        interface = {"data": (buffer.address, False), "shape": buffer.shape, "strides": buffer.strides, "version": 3}
        return cuda.from_cuda_array_interface({**interface, "typestr": buffer.dtype}, buffer.owner, sync=False)

    def uploaded(self, array: Array) -> Buffer:
        """In row-major order."""
        buffer = self.empty(array.shape, array.dtype)
        Device.receive(self, buffer, array)
        return buffer

    def downloaded(self, buffer: Buffer) -> Array:
        memory = buffer.memory()
        if not memory.shape[0]:
            return np.empty(buffer.shape, buffer.dtype)
        text = Device.array(self, memory).copy_to_host(stream=self.stream)
        self._wait()
        return np.ndarray(buffer.shape, buffer.dtype, text, buffer.address - memory.address, buffer.strides)

    def _wait(self) -> None:
        if self.stream:  # a copy on the default stream waits by itself
            self.stream.synchronize()

    def lent(self, buffer: Buffer) -> Any:
        """As an array of the `library`."""
        return self.downloaded(buffer)

    def receive(self, buffer: Buffer, array: Any) -> None:
        """Fills a row-major buffer from an array of the `library`."""
        if array.size:
            text = np.ascontiguousarray(array).reshape(-1).view(BYTE)
            Device.array(self, buffer.memory()).copy_to_device(text, stream=self.stream)
            self._wait()

    def can_receive(self, buffer: Buffer) -> bool:
        sides = zip(buffer.shape, buffer.strides, _strides(buffer.shape, buffer.dtype), strict=True)
        return 0 in buffer.shape or all(size == 1 or stride == wanted for size, stride, wanted in sides)

    def copy(self, result: Buffer, target: Buffer) -> None:
        """To an array of the same shape and dtype, which `can_receive` it."""
        if 0 not in result.shape:
            self.array(target.memory()).copy_to_device(self.array(result.memory()))

    def sort(self, keys: Buffer, buckets: int, starts: Buffer, order: Buffer | None, places: Buffer | None) -> None:
        """As `steps.Sort` says."""
        library, cells = self.library, self.lent(keys).reshape(-1)
        cells = library.where((cells < 0) | (cells > buckets), buckets, cells)
        stable = library.argsort(cells, stable=True)
        firsts = library.searchsorted(cells[stable], library.arange(buckets + 3, device=cells.device))
        self.receive(starts, firsts)
        if order:
            self.receive(order, stable)
        if places:
            self.receive(places, library.argsort(stable) - firsts[cells])


class TorchDevice(Device):
    """One of PyTorch's GPUs and a stream on it. Its allocator reuses memory in the order of that stream."""

    def __init__(self, place: Any, stream: int, has_blas: bool) -> None:
        self.library, self.place, self._context = sys.modules["torch"], place, cuda.gpus[place.index or 0]
        with self._context:
            super().__init__(stream, has_blas)

    def entered(self) -> Any:
        return self._context

    def opened(self, array: Any) -> Buffer:
        array = array.detach().resolve_conj().resolve_neg()
        dtype = np.dtype(str(array.dtype).removeprefix("torch."))
        strides = tuple([stride * dtype.itemsize for stride in array.stride()])
        return Buffer(tuple(array.shape), strides, dtype, array.data_ptr(), array)

    def _allocated(self, size: int) -> Any:
        """The size is rounded up, so that the bytes can be viewed as any dtype."""
        return self.library.empty(size // 16 * 16 + 16, dtype=self.library.uint8, device=self.place)

    def array(self, buffer: Buffer) -> Any:
        elements, size = buffer.owner.view(getattr(self.library, buffer.dtype.name)), buffer.dtype.itemsize
        steps = [stride // size for stride in buffer.strides]
        return elements.as_strided(buffer.shape, steps, elements.storage_offset() + buffer.offset // size)

    def lent(self, buffer: Buffer) -> Any:
        return self.array(buffer)

    def receive(self, buffer: Buffer, array: Any) -> None:
        self.array(buffer).copy_(array.reshape(buffer.shape))

    def can_receive(self, buffer: Buffer) -> bool:
        return 0 in buffer.shape or all(
            stride or size < 2 for size, stride in zip(buffer.shape, buffer.strides, strict=True)
        )

    def copy(self, result: Buffer, target: Buffer) -> None:
        target.owner.copy_(self.array(result))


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
