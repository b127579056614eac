"""A reference with one choice of the arguments that are not tensors, ready to be run in float64."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from opsem.frontends.torch.dry_runs import DryRunner
from opsem.frontends.torch.state import State
from opsem.frontends.torch.tracing import Wrapped
from opsem.frontends.torch.translation import Translation
from opsem.frontends.torch.widening import Widening, handed, taken
from opsem.reference.dtypes import Array


class Fatal(Exception):
    """The reference ends its process on these arguments."""


class Reference:
    def __init__(self, module: Wrapped, state: State, translation: Translation, dry_runner: DryRunner) -> None:
        self.module, self.state, self.translation, self._dry_runner = module, state, translation, dry_runner
        self._weights: dict[Any, dict[int, torch.Tensor]] = {}

    def weights(self, key: Any = None, change: Callable[[str, Array], Array] | None = None) -> dict[int, torch.Tensor]:
        """In float64, by the ids of the tensors that the reference holds. Those for the last few keys are kept."""
        if key not in self._weights:
            if len(self._weights) > 1:
                del self._weights[next(iter(self._weights))]
            floats = {name: x for name, x in self.translation.held_as.items() if x.is_floating_point()}
            arrays = {name: taken(self.translation.weights[name]) for name in floats}
            arrays = {name: change(name, array) if change else array for name, array in arrays.items()}
            self._weights[key] = {
                id(x): torch.asarray(np.array(arrays[name], np.float64)) for name, x in floats.items()
            }
        return self._weights[key]

    def dry_run(self, arguments: Mapping[str, Array]) -> None:
        if not self._dry_runner.survives([arguments[name] for name in self.translation.examples]):
            raise Fatal("it ends its process, or never returns")

    def tensors(self, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """The arguments in the dtypes of the example, with any weights that are among them."""
        examples = {**self.translation.examples, **self.translation.weights}
        return {name: handed(arguments[name], x.dtype) for name, x in examples.items() if name in arguments}

    def results(self, tensors: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        """Under a `Widening`."""
        translation = self.translation
        weights = {id(x): tensors[name] for name, x in translation.held_as.items() if name in tensors}
        with self.state.in_place(weights):
            # PyTorch lets nothing write to a leaf of its graph.
            own = {
                name: tensors[name].clone() if name in translation.changed else tensors[name]
                for name in translation.examples
            }
            return translation.results_of(self.module, own)

    def values(self, tensors: Mapping[str, torch.Tensor], mode: Widening | None = None) -> list[Array]:
        with torch.no_grad(), (mode or self.plain()).running():
            results = self.results(tensors)
        return [*map(taken, results)]

    def gradients(
        self,
        tensors: Mapping[str, torch.Tensor],
        names: Sequence[str],
        cotangents: Callable[[int, Any], Array],
        mode: Widening,
    ) -> list[Array | None]:
        """For each of `names`, or None where autograd gives nothing. `cotangents` takes a number and a shape."""
        with torch.enable_grad(), mode.running():
            inputs = [tensors[name].requires_grad_() for name in names]
            results = [y for y in self.results(tensors) if y.is_floating_point()]
        given = [handed(cotangents(k, tuple(y.shape)), y.dtype) for k, y in enumerate(results)]
        reached = [k for k, y in enumerate(results) if y.requires_grad]
        if not (reached and inputs):
            return [None] * len(names)
        mode.turn_back()
        with mode.running():
            found = torch.autograd.grad(
                [results[k] for k in reached], inputs, [given[k] for k in reached], allow_unused=True
            )
        return [None if x is None else taken(x) for x in found]

    def plain(self) -> Widening:
        return Widening(self.weights(), self.translation.dtype)
