"""One call of a launcher on CPU tensors, with its kernels run on NumPy."""

import contextlib
import operator
import sys
import time
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch

from opsem.frontends.triton import device, ir
from opsem.frontends.triton.findings import Finding, Unsupported
from opsem.frontends.triton.launches import GRID_LIMITS, Launches, Variant, three_axes
from opsem.frontends.triton.lowering import lowerer_of
from opsem.frontends.triton.running.kernels import Kernel
from opsem.frontends.triton.running.memory import Memory

_ALLOCATORS = frozenset(
    {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty, torch.Tensor.new_empty_strided}
)
_KERNELS: WeakKeyDictionary[Any, dict[ir.Op, Kernel]] = WeakKeyDictionary()


class Emulation(Launches):
    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.memory = Memory()
        self.kernels: dict[Kernel, None] = {}
        """Those that have been launched."""
        self.stop: Finding | Unsupported | None = None
        """It is kept here too, as a launcher may catch it."""
        self.wrap: str | None = None
        self.compiling = 0.0
        """In seconds."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self.caught(), device.OnCpu(self._observe):
            yield

    def _observe(self, function: Any, args: tuple[Any, ...], result: Any) -> None:
        if function in _ALLOCATORS and result.is_cpu and result.numel():
            caller = sys._getframe(2)
            where = f"{caller.f_code.co_filename}:{caller.f_lineno}"
            self.memory.allocated(result, f"memory that was never written, from {function.__name__} (at {where})")
        elif function is torch.Tensor.data_ptr:
            self.memory.exposed.append(args[0])

    def launch(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any], grid: Any) -> None:
        try:
            with torch._C.DisableTorchFunction():
                self._launch(function, args, keywords, grid)
        except (Finding, Unsupported) as stop:
            self.stop = self.stop or stop
            raise

    def _launch(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any], grid: Any) -> None:
        began = time.perf_counter()
        lowerer, known = lowerer_of(function), _KERNELS.setdefault(function, {})
        bound = lowerer.bind(args, keywords)
        lowered = lowerer.lower(function, bound)
        kernel = known.get(lowered) or known.setdefault(lowered, Kernel(lowered))
        self.kernels[kernel] = None
        self.compiling += time.perf_counter() - began
        sizes = [operator.index(size) for size in three_axes(grid, bound.arguments)]
        if min(sizes) <= 0:
            return
        if any(map(operator.gt, sizes, GRID_LIMITS, strict=True)):
            where = lowered.location
            raise Finding(
                "launch", f"{kernel.name} (at {where}) has the grid {tuple(sizes)}, and CUDA allows {GRID_LIMITS}"
            )
        launch = kernel.launch([*bound.passed()], sizes, self.memory, self.variant.is_reversed)
        self.wrap = self.wrap or launch.wrap


def emulate(config: int = 0, tuning: bool = False, reverse: bool = False) -> contextlib.AbstractContextManager[None]:
    """Inside it, Triton kernels run on CPU tensors, as they do in `check`. A bad access raises an error.

    Each autotuner picks its configuration number `config`. With `tuning` it first times it, as at a first call. With
    `reverse`, atomics take effect in the opposite order.
    """
    return Emulation(Variant(config, tuning, reverse)).running()
