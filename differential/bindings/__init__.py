"""Other libraries' kernels under our operators' names. Each entry of a module's `KERNELS` only calls the library.

A module's `ARRAYS` is the library whose arrays its kernels take, and `UNSUPPORTED` matches the error with which it
declines a dtype. If the library uses TF32 on a GPU unless told not to, `without_tf32` tells it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

LIBRARIES = ("numpy", "torch", "jax", "onnxruntime")


@dataclass(frozen=True)
class Narrowed:
    """A kernel for which the library's own convention is narrower than ours. docs/findings.md lists each."""

    kernel: Callable[..., Any]
    reason: str
    options: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of `check` that leave the rest out."""


Kernels = dict[str, Callable[..., Any] | Narrowed]


def box(start: Any, stop: Any, step: Any = None) -> tuple[Any, ...]:
    """An index that slices every axis. The ellipsis keeps a tensor of rank 0 a tensor."""
    return (*map(slice, start, stop, step or [1] * len(start)), ...)


def ends(start: Any, size: Any) -> list[int]:
    return [a + b for a, b in zip(start, size, strict=True)]
