"""The memory of PyTorch's tensors as a kernel sees it, and which of it has never been given a value."""

import ctypes
from functools import cached_property
from typing import Any

import numpy as np
import torch

from opsem.differential.running.layouts import poison
from opsem.frontends.triton.running.tiles import UNSIGNED, Array

_MOST_WATCHED = 1 << 28
"""Bytes. A larger allocation is left untouched, as its user may count on its pages never being there."""
_MOST_REASONS = 255
"""A reason's number is one byte."""


class Storage:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self._storage = tensor, tensor.untyped_storage()
        self.address, size = self._storage.data_ptr(), self._storage.nbytes()
        self.bytes: Array = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.address))
        self.undefined: Array | None = None
        """For each byte, 0 or the number of the reason why it has no value. Such a byte holds `self.poison`."""
        self.poison = poison(
            np.dtype(float if tensor.is_floating_point() else bool if tensor.dtype == torch.bool else int)
        )
        self._version = self._writes()

    def _writes(self) -> int | None:
        """How often PyTorch has written to it, if it counts that."""
        return None if self.tensor.is_inference() else int(self.tensor._version)

    def is_moved(self) -> bool:
        return (self._storage.data_ptr(), self._storage.nbytes()) != (self.address, len(self.bytes))

    def cells(self, size: int, of: Array | None = None) -> Array:
        """The bytes, or another array with an element for each, in units of this many."""
        array = self.bytes if of is None else of
        return array[: len(array) // size * size].view(UNSIGNED[size])

    def marks(self, size: int) -> Array:
        if self.undefined is None:
            self.undefined = np.zeros(len(self.bytes), np.uint8)
        return self.cells(size, self.undefined)

    def catch_up(self) -> None:
        """With what PyTorch has written since the last launch."""
        if self.undefined is None:
            return
        size, version = self.tensor.element_size(), self._writes()
        could_be_chance = size < 4 and (size == 1 or not self.tensor.is_floating_point())
        if could_be_chance and (version is None or version != self._version):
            self.undefined = None
        else:
            self.marks(size)[self.cells(size) != repeated(self.poison, size)] = 0
        if self.undefined is not None and not self.undefined.any():
            self.undefined = None


def repeated(byte: Any, size: int) -> Any:
    """In every byte of a cell."""
    return byte * UNSIGNED[size].type(int.from_bytes(b"\1" * size))


class Buffer:
    """A tensor that a kernel may point into."""

    def __init__(self, name: str, tensor: torch.Tensor, storage: Storage) -> None:
        self.name, self.storage = name, storage
        self.shape, self.strides, self.itemsize = tuple(tensor.shape), tensor.stride(), tensor.element_size()
        self.start = tensor.data_ptr()
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        self.end = self.start + (span * self.itemsize if tensor.numel() else 0)

    @cached_property
    def _own(self) -> Array | None:
        """Which cells between its ends are its elements. None if all are."""
        reach = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride > reach:
                own = np.zeros((self.end - self.start) // self.itemsize, bool)
                np.ndarray(self.shape, bool, own, 0, self.strides)[...] = True
                return own
            reach += (size - 1) * stride
        return None

    def holds_all(self, addresses: Array, size: int) -> bool:
        if addresses.min() < self.start or addresses.max() > self.end - size:
            return False
        return (self._own is None and size == self.itemsize) or bool(self.holds(addresses, size).all())

    def holds(self, addresses: Array, size: int) -> Array:
        inside: Array = (self.start <= addresses) & (addresses <= self.end - size) & (addresses % size == 0)
        if inside.any() and self._own is not None:
            for byte in {0, size - min(size, self.itemsize)}:
                inside &= self._own.take((addresses + (byte - self.start)) // self.itemsize, mode="clip")
        return inside

    def __str__(self) -> str:
        return f"{self.name}, which has shape {self.shape} and strides {self.strides}"


class Memory:
    """What is known of it during one call of a launcher."""

    def __init__(self) -> None:
        self._storages: dict[int, Storage] = {}
        self.exposed: list[torch.Tensor] = []
        """Tensors whose address the launcher has asked for, as for a table of pointers."""
        self.reasons: list[str] = [""]
        """Why a lane or a byte may have no value, by number."""
        self.last_stored_undefined: str | None = None

    def reason(self, text: str) -> int:
        if text not in self.reasons and len(self.reasons) <= _MOST_REASONS:
            self.reasons.append(text)
        return self.reasons.index(text) if text in self.reasons else _MOST_REASONS

    def storage_of(self, tensor: torch.Tensor) -> Storage:
        address = tensor.untyped_storage().data_ptr()
        if address not in self._storages or self._storages[address].is_moved():
            self._storages[address] = Storage(tensor)
        return self._storages[address]

    def allocated(self, tensor: torch.Tensor, reason: str) -> None:
        storage = self.storage_of(tensor)
        if len(storage.bytes) <= _MOST_WATCHED:
            storage.bytes.fill(storage.poison)
            storage.marks(1).fill(self.reason(reason))

    def why_undefined(self, tensor: torch.Tensor) -> str | None:
        """Of the first of its elements that has no value."""
        storage, size = self.storage_of(tensor), tensor.element_size()
        storage.catch_up()
        if storage.undefined is None or not tensor.numel():
            return None
        steps = [stride * size for stride in tensor.stride()]
        marks = np.ndarray(tensor.shape, np.uint8, storage.undefined, tensor.data_ptr() - storage.address, steps)
        return self.reasons[marks.flat[np.argmax(marks != 0)]] or None
