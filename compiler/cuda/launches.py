"""A kernel with the arguments of one call, in which each buffer still lacks its address."""

from __future__ import annotations

from collections.abc import Mapping

from opsem.compiler.cuda.devices import Allocation, Device
from opsem.compiler.cuda.jit import Kernel
from opsem.compiler.nests import View, temporary
from opsem.compiler.steps import NotCompiled
from opsem.reference.dtypes import INT64

_MOST_WORDS, _MOST_BLOCKS = 4095, 2**31 - 1
"""CUDA's limits on the arguments of a kernel and on the x of a grid."""

FAILED = temporary([1], INT64)
"""It is 0 until a kernel finds that a check fails."""


class Memory(dict[View, Allocation]):
    """The buffers of one call. Each is allocated when it is first used."""

    def __init__(self, device: Device, given: Mapping[View, Allocation]) -> None:
        super().__init__(given)
        self.device = device

    def __missing__(self, view: View) -> Allocation:
        self[view] = self.device.allocated(view.size)
        return self[view]


class Launch:
    def __init__(
        self, kernel: Kernel, grid: tuple[int, ...], block: tuple[int, ...], arguments: Mapping[str, int | View]
    ) -> None:
        """A view is passed as the address of its lowest entry. Arguments that the kernel lacks are left out."""
        if len(kernel.types) > _MOST_WORDS or grid[0] > _MOST_BLOCKS:
            raise NotCompiled("a launch is beyond CUDA's limits")
        self.words, self.views, sizes = [0] * len(kernel.types), list[tuple[int, View]](), {}
        for position, name in enumerate(kernel.types):
            if isinstance(argument := arguments[name], View):
                self.words[position], sizes[name] = argument.reach()
                self.views += [(position, argument)] if sizes[name] else []
            else:
                self.words[position] = (argument + 2**63) % 2**64 - 2**63
        self.start = kernel.starter(grid, block, sizes)
        self.can_fail = any(view is FAILED for _, view in self.views)

    def __call__(self, memory: Memory) -> None:
        words = self.words.copy()
        for position, view in self.views:
            words[position] += memory[view].address
        self.start(memory.device.stream, words)
