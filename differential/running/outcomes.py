"""What one call of a kernel gave."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opsem.differential.cases import Flaw

UNSUPPORTED = "unsupported"
"""The kind of a flaw that is ours: the kernel does something that cannot be run here."""


class Emulated(NamedTuple):
    """Of a call whose Triton kernels were run on NumPy."""

    kernels: tuple[str, ...]
    way: str
    """What sets it apart from the other ways in which the call may go, such as an autotuner's choice."""
    options: str
    """The arguments with which `opsem.emulate` goes that way."""
    undefined: str | None
    """Why some of its results may have no value."""
    wrap: str | None
    """An offset that has wrapped."""
    gaps: tuple[str, ...]
    compiling: float
    """The seconds that Triton's compiler took. They are not among the outcome's."""

    def explained(self, flaw: Flaw) -> Flaw:
        kind, message = flaw.kind, flaw.message
        could_be_poison = not isinstance(flaw.actual, float) or np.isnan(flaw.actual)
        if kind == "wrong value" and self.wrap:
            kind, message = "overflow", f"{self.wrap}; then {message}"
        elif kind == "wrong value" and self.undefined and could_be_poison and not flaw.is_typical:
            kind, message = "undefined value", f"{message}; {self.undefined}"
        return replace(
            flaw, kind=kind, message=f"{self.way}, {message}" if self.way else message, emulation=self.options
        )


class Outcome(NamedTuple):
    results: Any = None
    """As the kernel gave them, with NumPy's arrays for its own and a description for anything else."""
    flaw: Flaw | None = None
    seconds: float = 0.0
    is_fatal: bool = False
    """Whether the device is lost to this process."""
    emulated: Emulated | None = None
    others: tuple[Outcome, ...] = ()
    """Of the same call, gone other ways."""
