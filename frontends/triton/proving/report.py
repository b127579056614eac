"""What `verify` found, as an object, as text and as JSON."""

import textwrap
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

_MEANINGS = {
    "bounds": "every access stays in its tensor",
    "races": "no two programs or lanes write one element, or read what another writes",
    "coverage": "every element of the result is written",
    "overflow": "no index wraps",
    "value": "the result equals the reference's over the reals",
}
_WORST_FIRST = ("refuted", "unknown", "proved")


@dataclass
class GoalReport:
    name: str
    status: str
    """"proved", "refuted" or "unknown"."""
    reason: str = ""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Of the arguments that refute it."""
    layouts: dict[str, str] = field(default_factory=dict)
    """Of those that are not contiguous."""
    saved: Path | None = None

    def __str__(self) -> str:
        lines = [f"{self.name:9} {self.status:8} {self.reason or _MEANINGS[self.name]}"]
        if self.shapes:
            layouts = {name: f", {layout}" for name, layout in self.layouts.items()}
            lines.append(
                "smallest found: " + "; ".join(f"{k} {shape}{layouts.get(k, '')}" for k, shape in self.shapes.items())
            )
        if self.layouts:
            lines.append('if the launcher is only meant for contiguous tensors, pass layouts=["contiguous"]')
        if self.saved:
            lines.append(f"saved: opsem replay {self.saved}")
        return f"\n{' ' * 19}".join(lines)

    def as_json(self) -> dict[str, Any]:
        shapes = {name: [*shape] for name, shape in self.shapes.items()}
        saved = self.saved and str(self.saved)
        return {"status": self.status, "reason": self.reason, "shapes": shapes, "layouts": self.layouts, "saved": saved}


@dataclass
class Verification:
    launcher: str
    reference: str | None
    goals: dict[str, GoalReport] = field(default_factory=dict)
    domain: list[str] = field(default_factory=list)
    fixed: dict[str, int] = field(default_factory=dict)
    """The sizes that are held at the example's, as a kernel is compiled for each of their values."""
    assumptions: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    """Inputs on which the launcher raises an error. Nothing is proved of them."""
    paths: int = 0
    theorems: int = 0
    runs: int = 0
    """On NumPy, in which nothing was wrong."""
    seconds: float = 0.0

    @property
    def status(self) -> str:
        statuses = {goal.status for goal in self.goals.values()}
        return "refuted" if "refuted" in statuses else "proved" if statuses == {"proved"} else "unknown"

    @property
    def ok(self) -> bool:
        return self.status == "proved"

    def __bool__(self) -> bool:
        return self.ok

    def take(self, part: Verification, label: str) -> None:
        """Each goal is as good as it is in the worst of the parts."""
        for name, goal in part.goals.items():
            known = self.goals.get(name)
            if known is None or _WORST_FIRST.index(goal.status) < _WORST_FIRST.index(known.status):
                self.goals[name] = replace(goal, reason=f"{label}, {goal.reason}") if label and goal.reason else goal
        self.domain += [f"{label}: {line}" if label else line for line in part.domain if line not in self.domain]
        self.assumptions += [line for line in part.assumptions if line not in self.assumptions]
        self.refusals += [line for line in part.refusals if line not in self.refusals]
        self.fixed |= part.fixed
        self.paths += part.paths
        self.theorems += part.theorems
        self.runs += part.runs

    @property
    def headline(self) -> str:
        subject = self.launcher if self.reference is None else f"{self.launcher} as {self.reference}"
        paths = f"{self.paths} path{'s' * (self.paths != 1)}"
        counts = f"{paths}, {self.theorems} theorems, {self.runs} runs, {self.seconds:.1f} s"
        where = " and ".join(f"{size} is {value}" for size, value in self.fixed.items())
        return f"{subject}: {self.status}{f' where {where}' if where and self.ok else ''} ({counts})"

    def __str__(self) -> str:
        lines = [*map(str, self.goals.values())]
        for title, items in (("for", self.domain), ("assuming", self.assumptions), ("it refuses", self.refusals)):
            lines += [f"{title}:", *[f"  {item}" for item in items]] if items else []
        return self.headline + "\n" + textwrap.indent("\n".join(lines), "  ")

    __repr__ = __str__

    def as_json(self) -> dict[str, Any]:
        goals = {name: goal.as_json() for name, goal in self.goals.items()}
        return {**vars(self), "status": self.status, "ok": self.ok, "goals": goals}
