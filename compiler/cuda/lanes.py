"""What the lanes of a row compute together, through shared memory and in an order that never changes.

Every thread of a block must make the same calls. `own` is a thread's place in the block, and `pitch` is how far it is
from there to the next lane's. The number of lanes is a power of 2.
"""

from functools import cache
from typing import Any

from numpy import uint64

from opsem.compiler.cuda.jit import cuda, function
from opsem.compiler.cuda.scalars import combined, defined


@cache
def lane_functions(combine: str, kind: str) -> dict[str, Any]:
    combination = function(defined("both", f"def both(a, b): return {combined(combine, kind, 'a', 'b')}"))

    def total_of_lanes(value: Any, shared: Any, own: Any, pitch: Any, lane: Any, lanes: Any) -> Any:
        """Only the first lane gets it."""
        shared[own], gap = value, lanes >> uint64(1)
        while gap > uint64(0):
            cuda.syncthreads()
            if lane < gap:
                shared[own] = value = combination(value, shared[own + gap * pitch])
            gap >>= uint64(1)
        return value

    def scan_lanes(value: Any, shared: Any, own: Any, pitch: Any, lane: Any, lanes: Any) -> None:
        """Leaves at each lane's place the total of the lanes up to it."""
        cuda.syncthreads()  # the last totals may still be read
        shared[own], gap = value, uint64(1)
        while gap < lanes:
            cuda.syncthreads()
            if lane >= gap:
                value = combination(shared[own - gap * pitch], value)
            cuda.syncthreads()
            shared[own] = value
            gap += gap
        cuda.syncthreads()

    return {"total_of_lanes": function(total_of_lanes), "scan_lanes": function(scan_lanes)}
