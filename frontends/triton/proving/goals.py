"""The five goals, and the reasons why each is not proved."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from opsem.frontends.triton.findings import Unsupported
from opsem.spec.terms import Term

SAFETY = ("bounds", "races", "coverage", "overflow")
GOALS = (*SAFETY, "value")
UPDATES = "updates"
"""Coverage of a result that is left in an argument. A proved value excuses it: the reference leaves the rest too."""


class Obstacle(NamedTuple):
    """Why a goal is not proved."""

    reason: str
    facts: Sequence[Term] = ()
    """These hold of any counterexample to the claim."""
    programs: Sequence[Term] = ()
    launch: int = 0
    config: int = 0
    block: int = 1
    elements: Sequence[Term] = ()
    """How many each tensor has."""


@dataclass
class Progress:
    """Of all the paths so far."""

    wanted: set[str]
    obstacles: dict[str, list[Obstacle]] = field(default_factory=dict)
    assumptions: dict[str, None] = field(default_factory=dict)

    def is_open(self, goal: str) -> bool:
        """Overflow is followed to the end, to find the smallest case."""
        return goal in self.wanted and (goal not in self.obstacles or goal == "overflow")

    def leave_open(self, goal: str, obstacle: Obstacle) -> None:
        self.obstacles.setdefault(goal, []).append(obstacle)

    def assume(self, what: str) -> None:
        self.assumptions[what] = None

    @contextmanager
    def modelling(self, *goals: str) -> Iterator[None]:
        try:
            yield
        except Unsupported as error:
            for goal in goals:
                self.leave_open(goal, Obstacle(f"not modelled: {error}"))
