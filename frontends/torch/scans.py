"""A reference goes over time step by step. A kernel may scan it by chunks, which errs in ways of its own."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from opsem.differential.cases import Case
from opsem.differential.dtypes import Array, is_float, is_half, peak
from opsem.frontends.torch.rounding import change_floats
from opsem.reference.bounds.simulation import Simulation, typical

_CHUNK = 128
"""The steps in a running sum: on average, in the longest chunks that scans use."""
_USUAL = 0.9
"""The quantile that stands for a result's magnitude. Many elements may have decayed, and a few may be huge."""
_EXPONENTIALS = torch.ops.aten.exp.default, torch.ops.aten.exp2.default


class Scan:
    """One simulated run of a loop of so many steps."""

    def __init__(self, steps: int) -> None:
        self._steps, self._decay, self._turn = min(steps, _CHUNK), 0.0, 0

    def arguments(self, simulation: Simulation, function: Any, args: list[Any]) -> list[Any]:
        is_real_exponential = function in _EXPONENTIALS and args[0].is_floating_point()
        if not simulation.number or not is_real_exponential or (args[0] > 0).any():
            return args
        logarithms = args[0].numpy()
        self._decay = max(self._decay, typical(logarithms) if simulation.is_ordinary else peak(logarithms))
        self._turn += 1
        return [torch.asarray(simulation.decay(logarithms, self._decay * self._steps, self._turn))]

    def result(self, simulation: Simulation, function: Any, args: list[Any], result: Any) -> Any:
        """What one step multiplies, a chunk takes in a product of matrices."""
        is_product = function is torch.ops.aten.mul.Tensor and all(isinstance(x, torch.Tensor) for x in args)
        if not is_product or simulation.precision != "tf32":
            return result
        return change_floats(lambda x: simulation.total(simulation.summand(x, 1, True), 1, True), result)

    def decay_gradient(self, simulation: Simulation, x: Array, products: list[Array]) -> Array:
        """A kernel takes it as a running sum, of differences between these: each argument times its gradient."""
        units, error = simulation.units, 0.0
        for each in products:
            terms = self._steps * each.size / max(x.size, 1)
            # Products of several factors have long tails, but a half's unit of the greatest would hide every fault.
            error = max(error, math.sqrt(terms) * max(units.operation * typical(each), units.function * peak(each)))
        return np.asarray(simulation.rounded(x, "difference", 0.0, error))


def regrouped(simulation: Simulation, values: Array) -> Array:
    """A result. Where the steps cancel exactly, as they may on whole numbers, a chunk's leave a trace."""
    if simulation.is_ordinary or not is_float(values.dtype):
        return values
    sizes = np.abs(values[np.isfinite(values)])
    usual = float(np.quantile(sizes, _USUAL)) if sizes.size else 0.0
    return np.asarray(simulation.rounded(values, "trace", 0.0, simulation.units.function * usual))


def with_operands_rounded(case: Case, steps: Collection[str], simulation: Simulation) -> Case:
    """Tensor cores take the scaled `steps` as halves again, though they add up the state in float32."""

    def rounded(name: str, x: Array) -> Array:
        return simulation.in_format(x.dtype.name).step(x) if name in steps and is_half(x.dtype) else x

    return case.with_tensors(rounded)


def whole_sequences(marks: Array, axis: int, lengths: Array) -> Array:
    """Every step of each sequence in which some step is marked."""
    lengths = lengths[lengths > 0]
    return (
        np.logical_or.reduceat(marks, lengths.cumsum() - lengths, axis).repeat(lengths, axis) if marks.size else marks
    )


def later_steps(marks: Array, axis: int, lengths: Array) -> Array:
    """The marked steps, and those after them in their sequences."""
    sequences = np.split(marks, lengths.cumsum()[:-1], axis)
    return np.concatenate([np.logical_or.accumulate(each, axis) for each in sequences], axis)
