"""How much a check tries at each effort."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    frames: int
    top_rank: int
    rounds: int
    """How many times each fill is tried on small tensors."""
    layouts: int
    """How many more layouts each small case is tried in."""
    dims: int
    """How many axes get every size."""
    powers: range
    """The powers of two among those sizes."""
    long: Sequence[tuple[int, int]]
    """A size, and how many fills each of those axes gets just past it."""
    blocks: int
    """How many cases have several long axes."""
    budget: int
    """The most elements of such a case."""
    own_fills: int
    """How many fills each of the user's own shapes gets."""
    longest_call: float
    """The seconds that a call may be expected to take, where the check has no time budget."""
    example: int
    """The most that the example's own shapes may cost, in elements."""
    patience: float
    """With no time budget: the seconds for the further cases of a reference (half as many for a single pass), for new
    shapes that have to be compiled, and for looking into a failure."""
    emulating: float = 15.0
    """With no time budget: the seconds for the further cases of each pass, where Triton kernels run on NumPy."""
    starts_wide: bool = True
    """Whether every fill and each empty axis come early, for a run that may be cut short."""
    tries_huge: bool = False
    """Whether there are cases of more than 2³¹ elements."""


EFFORTS = {
    "quick": Effort(
        frames=6, top_rank=3, rounds=2, layouts=5, dims=2, powers=range(4, 9), long=[(64, 8), (4096, 2)],
        blocks=1, budget=1 << 12, own_fills=3, longest_call=3.0,
        example=1 << 24, patience=15.0, starts_wide=False,
    ),
    "standard": Effort(
        frames=26, top_rank=6, rounds=3, layouts=1, dims=8, powers=range(3, 13),
        long=[(64, 24), (1024, 8), (4096, 6), (65536, 2)], blocks=18, budget=1 << 16, own_fills=10, longest_call=10.0,
        example=1 << 26, patience=60.0,
    ),
    "thorough": Effort(
        frames=90, top_rank=8, rounds=20, layouts=3, dims=24, powers=range(3, 18),
        long=[(64, 48), (1024, 24), (8192, 18), (1 << 17, 8)], blocks=80, budget=1 << 20, own_fills=30,
        longest_call=200.0, example=1 << 31, patience=600.0, emulating=300.0, tries_huge=True,
    ),
}  # fmt: skip
