"""Trying a reference in another process first, on sizes that its author never thought of and that may end a process."""

from __future__ import annotations

import io
import os
import pickle
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor
from functools import cache, cached_property, lru_cache
from typing import Any

import cloudpickle
import torch

from opsem.differential.running.processes import Child
from opsem.frontends.torch.tracing import Wrapped
from opsem.frontends.torch.widening import Widening, handed
from opsem.reference.dtypes import Array

_IDLE, _HUNG = 120.0, 120.0
"""The seconds after which the process leaves with nothing to do, and after which a try has hung."""
_SENT_WHOLE = 1 << 12
"""The elements of a float tensor that is worth sending. Whether a reference ends its process depends on sizes."""
_lock = threading.Lock()


def _prepare() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the run that counts prints the same
    os.dup2(1, 2)
    torch.set_num_threads(1)


@cache
def _child() -> Child:
    return Child(_prepare, idle=_IDLE)


def start() -> None:
    """It imports PyTorch while the reference is traced."""
    with _lock:
        _child().submit(bool)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, thing: Any) -> Any:
        if not isinstance(thing, torch.Tensor):
            return super().reducer_override(thing)
        is_sent = not thing.is_meta and (thing.numel() <= _SENT_WHOLE or not thing.is_floating_point())
        return _tensor, (thing.detach().tolist() if is_sent else 1, tuple(thing.shape), thing.dtype)


def _tensor(values: Any, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    made = torch.tensor(values).to(dtype)
    return made.reshape(shape) if made.ndim else made.expand(shape)


class DryRunner:
    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self._function, self._arguments = function, arguments
        self._known: dict[tuple[tuple[int, ...], ...], bool] = {}

    @cached_property
    def _sent(self) -> bytes | None:
        blanks = [torch.empty(0, dtype=x.dtype) if isinstance(x, torch.Tensor) else x for x in self._arguments]
        try:
            _Pickler(stream := io.BytesIO()).dump((self._function, blanks))
        except Exception:  # it holds a lock or a file, say, and so can only be run here
            return None
        return stream.getvalue()

    def survives(self, arrays: Sequence[Array]) -> bool:
        """Whether the reference returns or raises for these tensors."""
        shapes = tuple(array.shape for array in arrays)
        if self._sent is not None and shapes not in self._known:
            with _lock:
                try:
                    _child().submit(_try, self._sent, arrays).result(_HUNG)
                except (BrokenExecutor, TimeoutError):
                    _child().shutdown()
                    self._known[shapes] = False
        return self._known.setdefault(shapes, True)


_received = lru_cache(maxsize=2)(pickle.loads)


def _try(sent: bytes, arrays: Sequence[Array]) -> None:
    try:
        function, blanks = _received(sent)
        dtypes = [x.dtype for x in blanks if isinstance(x, torch.Tensor)]
        module, tensors = Wrapped(function, blanks), [*map(handed, arrays, dtypes)]
        with torch.no_grad(), Widening().running():
            module(*tensors)
    except Exception:  # the run that counts meets it too, and says what it is
        pass
