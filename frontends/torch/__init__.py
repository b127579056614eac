"""Operators from the PyTorch references that users already have."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opsem.differential.operators import ImportedOperator
from opsem.differential.running.libraries import imported
from opsem.spec.nesting import recursing


@recursing
def from_torch(
    fn: Callable[..., Any], example_args: Any, also: Mapping[str, Sequence[Any]] | None = None
) -> ImportedOperator:
    """The operator that a PyTorch function or `nn.Module` computes, at the ranks of the example and at any sizes.

    `also` has further values to check for arguments that are not tensors, and `[None]` for a tensor that is optional.
    Raises DefinitionError, with the operation and its line, for what cannot be imported.
    """
    imported("torch", "torch")
    from opsem.frontends.torch.operators import Imported

    return Imported(fn, example_args, also or {})
