"""Tensors laid out in memory in awkward but valid ways, between guard cells."""

import ctypes
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from opsem.differential.dtypes import Array, DType, Shape, bits, is_float

GUARD = 1024
"""Bytes before and after each tensor."""
_ALIGNMENT = 64
"""As PyTorch's and JAX's own tensors are, so a kernel may count on it. The layout `offset` breaks it."""


def _packed(shape: Shape, order: Sequence[int], step: int = 1, gap: int = 0) -> list[int]:
    """Strides in elements, with the axes in `order` from slowest to fastest."""
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis] = step
        step = step * max(shape[axis], 1) + gap
    return strides


def _rows(shape: Shape, step: int = 1, gap: int = 0) -> list[int]:
    return _packed(shape, range(len(shape)), step, gap)


LAYOUTS: dict[str, Callable[[Shape], list[int]]] = {
    "contiguous": _rows,
    "transposed": lambda shape: _packed(shape, range(len(shape))[::-1]),
    "stepped": lambda shape: _rows(shape, step=2),
    "padded": lambda shape: _rows(shape, gap=3),
    "permuted": lambda shape: _packed(shape, sorted(range(len(shape)), key=lambda axis: axis == 1)),
    "reversed": lambda shape: [-stride for stride in _rows(shape)],
    "offset": _rows,
    "odd": lambda shape: [stride if size != 1 else 7 for size, stride in zip(shape, _rows(shape), strict=True)],
    "broadcast": _rows,
    "overlapping": _rows,
}
"""Beside these strides, `offset` starts three elements into its storage, and `broadcast` has stride 0 on each axis
along which the values repeat. An `overlapping` tensor is a view of the corner of the one that is written."""


def corner_of(whole: Any, shape: Shape) -> Any:
    """The view of its first elements that has this shape and broadcasts to it, or None if there is none."""
    more = len(whole.shape) - len(shape)
    if more < 0 or 0 in whole.shape or any(n not in (1, own) for n, own in zip(shape, whole.shape[more:], strict=True)):
        return None
    return whole[(*[0] * more, *map(slice, shape), ...)]


@lru_cache(maxsize=1 << 12)
def _geometry(layout: str, shape: Shape, repeated: tuple[int, ...]) -> tuple[tuple[int, ...], int, int]:
    """The strides, the place of the first element, and how many cells are spanned."""
    strides = LAYOUTS[layout](tuple(1 if axis in repeated else size for axis, size in enumerate(shape)))
    strides = [0 if axis in repeated else stride for axis, stride in enumerate(strides)]
    reaches = [stride * max(size - 1, 0) for size, stride in zip(shape, strides, strict=True)]
    start = 3 * (layout == "offset") - sum(reach for reach in reaches if reach < 0)
    return tuple(strides), start, start + 1 + sum(reach for reach in reaches if reach > 0)


def _repeated(array: Array) -> tuple[int, ...]:
    raw = bits(array)
    return tuple(axis for axis, size in enumerate(raw.shape) if size > 1 and (raw == raw.take([0], axis)).all())


def poison(dtype: DType) -> int:
    """The byte of memory that nobody should have read: NaN in a float."""
    return 0xFF if is_float(dtype) else 1 if dtype.kind == "b" else 0xA5


def _aligned(raw: Array) -> Array:
    """All but `_ALIGNMENT` of the bytes."""
    start = -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % _ALIGNMENT  # quicker than raw.ctypes
    return raw[start : start - _ALIGNMENT]


class Placed:
    """A tensor in a buffer of its own."""

    def __init__(self, array: Array, layout: str, around: int, is_index: bool = False) -> None:
        """`around` is the byte in every cell that is not the tensor's."""
        self.shape, self.is_index = array.shape, is_index
        repeated = _repeated(array) if layout == "broadcast" else ()
        self.strides, self.start, span = _geometry(layout, array.shape, repeated)
        size = array.itemsize
        self.buffer = _aligned(np.empty(_ALIGNMENT + 2 * GUARD + span * size, np.uint8))
        self.buffer.fill(around)
        steps = [stride * size for stride in self.strides]
        self.view: Array = np.ndarray(array.shape, array.dtype, self.buffer, GUARD + self.start * size, steps)
        self.view[...] = array
        self._before = self.buffer.tobytes()

    @classmethod
    def zeros(cls, shape: Shape, dtype: DType) -> Placed:
        """Contiguous and unwatched, in memory that is not there until it is written."""
        placed = cls(np.zeros((), dtype), "contiguous", 0)
        placed.shape = shape
        placed.strides, _, span = _geometry("contiguous", shape, ())
        placed.buffer = _aligned(np.zeros(_ALIGNMENT + 2 * GUARD + span * dtype.itemsize, np.uint8))
        placed.view = np.ndarray(shape, dtype, placed.buffer, GUARD)
        return placed

    def is_untouched(self) -> bool:
        return self.buffer.tobytes() == self._before

    def has_stray_write(self) -> bool:
        """Whether any cell changed that is not the tensor's."""
        changed = self.buffer != np.frombuffer(self._before, np.uint8)
        own = bits(self.view)
        np.ndarray(own.shape, own.dtype, changed, GUARD + self.start * own.itemsize, own.strides)[...] = 0
        return bool(changed.any())
