"""One program of a launch with no memory behind it, to see whether its offsets wrap."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import torch

from opsem.frontends.triton.findings import Finding, Unsupported
from opsem.frontends.triton.flow import ACCESSES
from opsem.frontends.triton.ir import Op
from opsem.frontends.triton.running.accesses import Launch
from opsem.frontends.triton.running.kernels import Kernel
from opsem.frontends.triton.running.memory import Memory
from opsem.frontends.triton.running.tiles import Array, Tile, dtype_of


def run_dry(
    function: Op, arguments: Sequence[tuple[str, Any]], grid: Sequence[int], program: Sequence[int], most_accesses: int
) -> None:
    """Raises Finding at the first access after a wrap. Every load gives zeros."""
    accesses = count()

    def access(launch: Launch, programs: Array, op: Op, *tiles: Tile) -> list[Tile]:
        if launch.wrap:
            raise Finding("overflow", launch.wrap)
        if next(accesses) > most_accesses:
            raise Unsupported("a long loop")
        return [Tile(np.zeros((1,) * (1 + len(value.type.shape)), dtype_of(value.type))) for value in op.results]

    kernel = Kernel(function, dict.fromkeys(ACCESSES, access))
    addresses = [(name, 0 if isinstance(value, torch.Tensor) else value) for name, value in arguments]
    launch = Launch(kernel.name, kernel.flow, addresses, grid, Memory(), is_reversed=False)
    kernel.run(launch, addresses, [np.array([np.ravel_multi_index(program, grid, order="F") + 1])])
