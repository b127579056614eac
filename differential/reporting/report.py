"""What a check found and what it covered, as an object, as text and as JSON."""

import math
import textwrap
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from opsem.differential.cases import Case, Flaw, Verdict
from opsem.differential.judging.evidence import Evidence
from opsem.differential.judging.typical import share
from opsem.differential.reporting.causes import Cause
from opsem.differential.running.outcomes import Emulated


@dataclass
class Failure:
    case: Case
    flaw: Flaw
    dtype: str
    causes: list[Cause] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    """Arguments of `check` with which the kernel has passed."""
    unconfirmed: list[str] = field(default_factory=list)
    """Failing those, arguments that cure this case, but with which no check has come to a verdict."""
    call: str = ""
    """The whole check with either, to paste."""
    pooled: list[Case] = field(default_factory=list)
    """For a flaw that only shows over many cases: all of them."""
    snippet: str = ""
    """Python that runs the case."""
    saved: Path | None = None
    unsaved: str | None = None
    """Why it could not be saved."""

    @property
    def args(self) -> tuple[Any, ...]:
        """The kernel's arguments as NumPy values, laid out in memory as they were."""
        return self.case.laid_out().args

    @property
    def options(self) -> dict[str, Any]:
        return self.case.laid_out().options

    @property
    def kind(self) -> str:
        return self.flaw.kind

    @property
    def message(self) -> str:
        return self.flaw.message

    def arguments(self) -> list[str]:
        layouts = self.case.layouts
        lines = [f"{name} = {_shown(value, layouts.get(name))}" for name, value in self.case.arguments.items()]
        return lines + [f"{name} is {layout}" for name, layout in layouts.items() if name not in self.case.arguments]

    def __str__(self) -> str:
        lines = [f"{self.kind} in {self.case.op.name} ({self.dtype}): {self.message}"]
        lines.append("the last of them:" if self.pooled else "smallest failing input:")
        lines += [textwrap.indent(line, "  ") for line in self.arguments()]
        if self.causes:
            lines += ["what it depends on:", *[f"  {cause.text}" for cause in self.causes]]
        if self.advice or self.unconfirmed:
            advised = (
                f"pass {', '.join(self.advice)}"
                if self.advice
                else f"try {', '.join(self.unconfirmed)} (not checked to the end)"
            )
            lines.append(f"if the kernel is not meant for this, {advised}" + ":" * bool(self.call))
            lines += [textwrap.indent(self.call, "  ")] * bool(self.call)
        if self.snippet:
            lines += ["to reproduce it:", textwrap.indent(self.snippet, "  ")]
        if self.saved or self.unsaved:
            lines.append(f"saved: opsem replay {self.saved}" if self.saved else f"not saved: {self.unsaved}")
        return lines[0] + "\n" + textwrap.indent("\n".join(lines[1:]), "  ")

    def as_json(self) -> dict[str, Any]:
        flaw = self.flaw
        entry = {name: _plain(getattr(flaw, name)) for name in ("result", "index", "expected", "actual", "bound")}
        return {
            "operator": self.case.op.name,
            "kind": flaw.kind,
            "dtype": self.dtype,
            "message": flaw.message,
            **(entry if flaw.kind == "wrong value" or flaw.index is not None else {}),
            "arguments": self.arguments(),
            "depends_on": [cause.text for cause in self.causes],
            "narrow_with": self.advice,
            "snippet": self.snippet,
            "saved": self.saved and str(self.saved),
        }


def _plain(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    return value if not isinstance(value, float) else float(value) if np.isfinite(value) else str(value)


def _shown(value: Any, layout: str | None) -> str:
    if type(value) is list:
        return "[" + ", ".join(_shown(item, layout) for item in value) + "]"
    if type(value) is not np.ndarray:
        return repr(value)
    text = np.array2string(value, separator=", ", threshold=24, edgeitems=3, formatter={"all": str})
    return f"{' '.join(text.split())}  ({value.dtype}, shape {value.shape}{f', {layout}' if layout else ''})"


@dataclass
class Report:
    operator: str
    kernel: str
    seed: int
    precision: str
    device: str | None = None
    cases: int = 0
    """How many times the kernel was called."""
    failures: list[Failure] = field(default_factory=list)
    entries: Counter[str] = field(default_factory=Counter)
    """How many elements were compared by "bits", "exactly", "within a bound" and so on, or left "undecided"."""
    worst: float = 0.0
    """The greatest error among the elements that passed, as a share of its bound."""
    fused: bool | None = None
    """In half precision, whether the kernel also kept to the bound of precision="fused"."""
    ranks: set[int] = field(default_factory=set)
    sizes: set[int] = field(default_factory=set)
    most_entries: int = 0
    layouts: set[str] = field(default_factory=set)
    dtypes: Counter[str] = field(default_factory=Counter)
    """For each dtype that was tried, how many elements were decided."""
    undecided: list[str] = field(default_factory=list)
    """What evidence a pass would still need."""
    resolution: float | None = None
    """The least relative error that would have failed if all elements shared it: in the result, dtype and direction
    where that is greatest. 0 if all results are integers, and None unless some cases have passed."""
    largest: tuple[str, tuple[int, ...]] | None = None
    """The argument with the most elements, and its shape."""
    example: str | None = None
    """What was tried for the shapes of a reference's example."""
    domain: list[str] = field(default_factory=list)
    """For a reference: what was varied, and what was not."""
    refused: dict[str, list[Any]] = field(default_factory=dict)
    """By their kind: how many cases the kernel has declined on purpose, its first error, and that case."""
    gaps: list[str] = field(default_factory=list)
    """What was not covered, and why."""
    emulated: dict[str, None] = field(default_factory=dict)
    """The Triton kernels that were run on NumPy."""
    ways: set[str] = field(default_factory=set)
    """In which their calls have gone: configurations, and orders of atomics."""
    overflow: str | None = None
    """From which shape an int32 offset of theirs wraps. No case is that large, so it is no failure."""
    unmodelled: str | None = None
    """What one of them does that cannot be run so."""
    interrupted: bool = False
    is_supported: bool = True
    seconds: float = 0.0
    kernel_seconds: float = 0.0

    @property
    def status(self) -> str:
        if self.failures or self.interrupted:
            return "failed" if self.failures else "interrupted"
        if not self.is_supported:
            return "unsupported"
        return "passed" if self.dtypes and all(self.dtypes.values()) and not self.undecided else "undecided"

    @property
    def ok(self) -> bool:
        return self.status == "passed"

    def __bool__(self) -> bool:
        return self.ok

    def note(self, case: Case, dtype: str, verdict: Verdict, size: int) -> None:
        for name, array in case.tensors():
            self.ranks.add(array.ndim)
            self.sizes.update(array.shape)
            self.layouts.add(case.layouts.get(name, "contiguous"))
            size = max(size, array.size)
            if self.largest is None or array.size > math.prod(self.largest[1]):
                self.largest = name, array.shape
        self.most_entries, self.worst = max(self.most_entries, size), max(self.worst, verdict.worst)
        for how, count in verdict.entries.items():
            self.entries[how] += count
            self.dtypes[dtype] += count * (how != "undecided")

    def note_refusal(self, case: Case, flaw: Flaw) -> None:
        shapes = [f"{name} {x.shape} {case.layouts.get(name, '')}".strip() for name, x in case.tensors()]
        key = flaw.symptom + flaw.message.rpartition("(at ")[2]
        self.refused.setdefault(key, [0, " ".join(flaw.message.split()), ", ".join(shapes)])[0] += 1

    def refusals(self) -> list[str]:
        return [f"{count:,} cases, such as {case}: {error}" for count, error, case in self.refused.values()]

    def note_emulated(self, emulated: Emulated) -> None:
        self.emulated |= dict.fromkeys(emulated.kernels)
        self.ways.add(emulated.options)
        self.gaps += [gap for gap in emulated.gaps if gap not in self.gaps]

    def cannot_run(self, what: str) -> None:
        if self.unmodelled is None:
            self.unmodelled = what
            self.undecided.append(f"this needs a GPU: {what}")

    def weigh(self, evidence: Evidence, subject: str) -> None:
        """Take in what the passing cases of one operator and dtype have shown."""
        self.resolution = max(self.resolution or 0.0, evidence.resolution)
        self.undecided += [f"{reason} for {subject}" for reason in evidence.lacks()]

    @property
    def headline(self) -> str:
        return f"{self.kernel} as {self.operator}: {self.status} ({self.cases:,} cases, {self.seconds:.2f} s)"

    def evidence(self) -> list[str]:
        """What a reader has to know before trusting the verdict."""
        parts = [f"on {self.device}"] if self.device else []
        if self.resolution is not None and not self.failures:
            finest = "none" if self.resolution == math.inf else share(self.resolution) if self.resolution else "exact"
            parts.insert(0, f"resolution {finest}")
        parts += [f"largest shape {self.largest[0]} {self.largest[1]}"] if self.largest else []
        lines = [*filter(None, ["; ".join(parts), self.example, self.overflow and f"overflow: {self.overflow}"])]
        return lines + [f"not a pass, as {reason}" for reason in self.undecided if self.status == "undecided"]

    def coverage(self) -> list[str]:
        compared = [f"{count:,} {how.replace('bits', 'bit for bit')}" for how, count in self.entries.items() if count]
        lines = [
            f"covered: {', '.join(self.dtypes) or 'nothing'}; seed {self.seed}; ranks {_span(self.ranks)}; "
            f"{len(self.sizes)} sizes, {_span(self.sizes)}; up to {self.most_entries:,} elements",
            f"layouts: {', '.join(sorted(self.layouts)) or 'none'}",
            f"elements: {', '.join(sorted(compared, key=lambda text: 'undecided' in text)) or 'none'}",
        ]
        if self.emulated:
            ways = f", in {len(self.ways)} ways (configurations, tuning, orders of atomics)" * (len(self.ways) > 1)
            lines.append(f"Triton kernels run on NumPy{ways}: {', '.join(self.emulated)}")
        if self.entries["within a bound"]:
            fused = {None: "", True: '; it also meets precision="fused"', False: '; it does not meet precision="fused"'}
            lines.append(f"worst passing element: {self.worst:.2f} of its {self.precision} bound{fused[self.fused]}")
        lines += [*self.domain, *[f"refused by the kernel: {refusal}" for refusal in self.refusals()]]
        return lines + [f"not covered: {gap}" for gap in self.gaps]

    def __str__(self) -> str:
        lines = [*self.evidence(), *map(str, self.failures), *self.coverage()]
        return self.headline + "\n" + textwrap.indent("\n".join(lines), "  ")

    __repr__ = __str__

    def as_json(self) -> dict[str, Any]:
        names = ("operator", "kernel", "status", "ok", "cases", "seed", "precision", "worst", "fused", "seconds")
        covered = {name: sorted(getattr(self, name)) for name in ("dtypes", "ranks", "sizes", "layouts")}
        return {
            **{name: getattr(self, name) for name in names},
            "device": self.device,
            "resolution": _plain(self.resolution),
            "largest_shape": self.largest and [*self.largest[1]],
            "example": self.example,
            "emulated_kernels": [*self.emulated],
            "overflow": self.overflow,
            "undecided": self.undecided if self.status == "undecided" else [],
            "failures": [failure.as_json() for failure in self.failures],
            "entries": dict(self.entries),
            "covered": covered,
            "domain": self.domain,
            "refused": self.refusals(),
            "not_covered": self.gaps,
        }


def _span(numbers: set[int]) -> str:
    ends = sorted({min(numbers), max(numbers)}) if numbers else []
    return " to ".join(f"{end:,}" for end in ends) or "none"
