"""Runs of the launcher on NumPy. Each refutation is one, and each proof is compared with some."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from opsem.differential.cases import Flaw
from opsem.differential.dtypes import Array, bits, is_float, limits
from opsem.differential.judging.flaws import first_wrong
from opsem.differential.running.blame import described
from opsem.differential.running.libraries import laid_out, library_named
from opsem.differential.running.outcomes import UNSUPPORTED, Outcome
from opsem.frontends.triton.checking import ways
from opsem.frontends.triton.emulation import Emulation

_GOALS = {"out of bounds": "bounds", "race": "races", "overflow": "overflow"}
_LEAST_SHARE, _UNITS, _ABSOLUTE_UNITS = 1e-4, 16, 64
"""A proof is about reals, so only an error that no rounding explains refutes one: this share of the result's greatest
element, or so many units of the coarsest format that was used, and so many more units of the inputs' size, 1."""


class Violation(NamedTuple):
    goal: str
    message: str


@dataclass(frozen=True)
class SampleRun:
    arguments: Mapping[str, Any]
    layouts: Mapping[str, str]
    expected: Sequence[Array] | None = None
    """The reference's results, if there is one."""
    inplace: Sequence[str | None] = ()
    overwrites: Sequence[str] = ()
    requires_grad: Sequence[str] = ()

    def tensors(self) -> dict[str, Any]:
        return {
            name: laid_out(value, self.layouts.get(name, "contiguous"), "torch").requires_grad_(
                name in self.requires_grad
            )
            if isinstance(value, np.ndarray)
            else value
            for name, value in self.arguments.items()
        }

    def fault(self, launcher: Callable[..., Any]) -> Violation | None:
        """An error that the launcher raises is a fault of no goal, and so is what cannot be run."""
        for emulation, outcome in ways(partial(self._call, launcher)):
            assert outcome.emulated is not None
            if flaw := outcome.flaw or self._flaw(outcome, emulation):
                flaw = outcome.emulated.explained(flaw)
                return Violation(self._goal(flaw), flaw.message)
        return None

    def _call(self, launcher: Callable[..., Any], run: Callable[[Callable[[], Any]], Any]) -> Outcome:
        given = self.tensors()
        try:
            returned = run(partial(launcher, *given.values()))
        except Exception as error:
            return Outcome(flaw=Flaw("exception", described(error)))
        after = {name: as_array(x) for name, x in given.items() if isinstance(x, torch.Tensor)}
        return Outcome(([as_array(x) for x in tree_leaves(returned) if isinstance(x, torch.Tensor)], after))

    def _goal(self, flaw: Flaw) -> str:
        if flaw.kind in ("exception", "launch", UNSUPPORTED):
            return flaw.kind
        if flaw.kind == "undefined value" and ("an address" in flaw.message or "a mask (" in flaw.message):
            return "bounds"
        is_unwritten = "never written" in flaw.message or self.expected is None
        return _GOALS.get(flaw.kind, "coverage" if is_unwritten else "value")

    def _flaw(self, outcome: Outcome, emulation: Emulation) -> Flaw | None:
        returned, after = outcome.results
        assert outcome.emulated is not None
        reason = outcome.emulated.undefined or ""
        for number, array in enumerate(returned):
            is_poison = is_float(array.dtype) and (~bits(array) == 0).any()
            if is_poison or (reason.startswith("it comes") and not is_float(array.dtype)):
                name = "the result" if len(returned) == 1 else f"result {number}"
                cause = reason or "it comes from memory that was never written"
                return Flaw("undefined value", f"an element of {name} has no value; {cause}")
        if self.expected is None:
            return None
        for name in after.keys() - {*self.inplace, *self.overwrites}:
            if after[name].tobytes() != self.arguments[name].tobytes():
                return Flaw(
                    "input changed", f"{name} was changed by the call: if that is meant, name it in overwrites="
                )
        pairs = in_order(returned, after, self.inplace, len(self.expected))
        if pairs is None or any(x.shape != self.expected[k].shape for k, x in pairs):
            shapes = [x.shape for _, x in pairs or enumerate(returned)], [x.shape for x in self.expected]
            return Flaw("wrong shape", f"the results have the shapes {shapes[0]}, and the reference's {shapes[1]}")
        dtypes = [x.dtype for x in (*returned, *after.values()) if is_float(x.dtype)]
        unit = max(
            [float(limits(dtype).eps) / 2 for dtype in dtypes] + [k.unit for k in emulation.kernels], default=0.0
        )
        names = ["out"] if len(self.expected) == 1 else [f"out[{k}]" for k in range(len(self.expected))]
        return next(filter(None, (_gross_error(unit, names[k], self.expected[k], x) for k, x in pairs)), None)


def as_array(tensor: Any) -> Array:
    return np.array(library_named("torch").taken(tensor))


def in_order(
    returned: Sequence[Any], given: Mapping[str, Any], inplace: Sequence[str | None], count: int
) -> list[tuple[int, Any]] | None:
    """Each tensor with the number of the result that it must be. One in an argument need not be returned."""
    receivers = [*inplace, *[None] * count][:count]
    numbers = [k for k in range(count) if receivers[k] is None or len(returned) == count]
    if len(returned) != len(numbers):
        return None
    return [*zip(numbers, returned, strict=True), *[(k, given[name]) for k, name in enumerate(receivers) if name]]


def _gross_error(unit: float, name: str, expected: Array, actual: Array) -> Flaw | None:
    wanted = expected.astype(np.float64)
    is_real = np.isfinite(wanted)
    if is_float(actual.dtype):
        is_real &= np.abs(wanted) < float(limits(actual.dtype).max) / 2
        allowed = max(_LEAST_SHARE, _UNITS * unit) * np.abs(wanted).max(initial=0, where=is_real)
        allowed += min(_ABSOLUTE_UNITS * unit, _UNITS * unit + _LEAST_SHARE)
    else:
        allowed = float(_UNITS * unit > _LEAST_SHARE)  # a coarse float may round to the next integer
    with np.errstate(invalid="ignore"):
        return first_wrong(name, is_real & ~(np.abs(actual.astype(np.float64) - wanted) <= allowed), expected, actual)
