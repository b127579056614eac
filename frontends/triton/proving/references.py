"""What a launcher is held to: an operator, a PyTorch function or nothing. It gives terms, and results on numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from opsem.differential.dtypes import Array, is_float
from opsem.differential.errors import UsageError
from opsem.differential.operators import ImportedOperator
from opsem.differential.reporting.snippets import name_of
from opsem.differential.running.libraries import laid_out
from opsem.frontends.torch import from_torch
from opsem.frontends.triton.proving.runs import as_array
from opsem.frontends.triton.proving.wrappers import OUT, Backward
from opsem.reference.calls import Call
from opsem.spec import DefinitionError, Operator
from opsem.spec.adjoints import differentiable_inputs


class Specification:
    def __init__(self, given: Any, inplace: Any, overwrites: Sequence[str]) -> None:
        self.is_given, self.overwrites = given is not None, [*overwrites]
        self.operator: Operator | None = given if isinstance(given, Operator) else None
        self.function: Any = (
            given.reference if isinstance(given, ImportedOperator) else None if self.operator else given
        )
        self.why_no_formula: str | None = None
        self.name = None if given is None else given.name if self.operator else name_of(given)
        self.kept: Sequence[int] | None = None
        """Which of the operator's results the launcher gives, if not all."""
        self._asked = [inplace] if isinstance(inplace, str) else [*(inplace or ())]
        self._has_buffer = False
        self.inplace: list[str | None] = self._asked
        """For each result, the argument that the launcher leaves it in, if any."""

    def find_formula(self, example: Sequence[Any]) -> None:
        if self.is_given and self.operator is None:
            try:
                self.operator = from_torch(self.function, example)
            except DefinitionError as error:
                self.why_no_formula = str(error)

    def buffer_for(self, example: Mapping[str, Any]) -> torch.Tensor:
        """For `out=`. From here on the arguments have it, and the reference does not get it."""
        if self.operator is None or len(self.operator.trace().results) != 1:
            raise UsageError("out: it needs a reference with one result and a formula; or put the buffer in example=")
        arrays = {name: as_array(x) if isinstance(x, torch.Tensor) else x for name, x in example.items()}
        self._has_buffer, self._asked, self.inplace = True, [OUT], [OUT]
        return torch.zeros_like(laid_out(np.asarray(Call(self.operator, *arrays.values()).evaluate()), library="torch"))

    def _own(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: x for name, x in arguments.items() if not (self._has_buffer and name == OUT)}

    def of_gradient(self, backward: Backward, overwrites: Sequence[str]) -> Specification:
        found = Specification(None, None, overwrites)
        found.is_given, found.name, found.why_no_formula = self.is_given, self.name, self.why_no_formula
        found.function = self.function and replace(backward, kernel=self.function)
        if self.operator is not None:
            try:
                found.operator = self.operator.gradient
                given = [each.payload for each in differentiable_inputs(self.operator.trace())]
                found.kept = [given.index(self.operator.parameters[place].name) for place in backward.inputs]
            except (DefinitionError, ValueError) as error:
                found.operator, found.why_no_formula = None, str(error)
        return found

    def learn_names(self, example: Mapping[str, Any]) -> None:
        """A launcher is expected to write in place what its reference does."""
        for name in {*self._asked, *self.overwrites} - {*example, None}:
            raise UsageError(f"inplace and overwrites name arguments, and {name!r} is none of {', '.join(example)}")
        if self.function is not None:
            arrays = {name: as_array(x) if isinstance(x, torch.Tensor) else x for name, x in example.items()}
            try:
                own = self._called(arrays)[1]
            except Exception as error:
                raise UsageError(f"the reference fails on the example: {type(error).__name__}: {error}") from error
            self.inplace = self._asked or own

    def results(self, arguments: Mapping[str, Any]) -> list[Array] | None:
        """In float64, if the reference takes that."""
        wide = {
            k: x.astype(np.float64) if isinstance(x, np.ndarray) and is_float(x.dtype) else x
            for k, x in self._own(arguments).items()
        }
        if self.function is not None:
            try:
                return self._called(wide)[0]
            except RuntimeError:
                return self._called(arguments)[0]
        if self.operator is None:
            return None
        return self.only_kept(tree_leaves(Call(self.operator, *wide.values()).evaluate()))

    def only_kept(self, results: Sequence[Any]) -> list[Any]:
        return [*results] if self.kept is None else [results[k] for k in self.kept]

    def _called(self, arguments: Mapping[str, Any]) -> tuple[list[Array], list[str | None]]:
        """What it returns and then what else it changes, each with the name of the argument that it is."""
        arguments = self._own(arguments)
        given = {k: laid_out(x, library="torch") if isinstance(x, np.ndarray) else x for k, x in arguments.items()}
        with torch.no_grad():
            results = [x for x in tree_leaves(self.function(*given.values())) if isinstance(x, torch.Tensor)]
        changed = {id(x): name for name, x in given.items() if isinstance(x, torch.Tensor) and x._version}
        results += [given[name] for key, name in changed.items() if key not in map(id, results)]
        return [*map(as_array, results)], [changed.get(id(x)) for x in results]
