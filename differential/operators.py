"""What the tester asks of an operator beside its term."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from opsem.spec import Gradient, Operator
from opsem.spec.definitions import Definition
from opsem.spec.terms import Term


class ImportedOperator(Operator, ABC):
    """An operator that was traced from a user's PyTorch reference. `opsem.from_torch` makes them."""

    reference: Callable[..., Any]
    target: str | None = None
    """What the command line imported it from."""

    @property
    @abstractmethod
    def domain(self) -> str:
        """The arguments that the trace holds for, in a line."""

    @abstractmethod
    def as_kernel(self, *args: Any) -> Any:
        """Call the reference, which here returns every result and changes no argument."""

    @abstractmethod
    def example_for(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The options with which the command line can import the reference again, to replay these arguments."""

    @abstractmethod
    def usual_options(self, asked: Mapping[str, Any], is_gradient: bool) -> dict[str, Any]:
        """The options of a check: those that were asked for, and what the reference implies for the rest."""


def forward_of(op: Operator) -> Operator:
    return op.of if isinstance(op, Gradient) else op


def gaps_of(op: Operator) -> list[str]:
    """What no case of it can cover."""
    forward = forward_of(op)
    return [f"other arguments than {forward.domain}"] if isinstance(forward, ImportedOperator) else []


def cotangent_names(op: Definition) -> list[str]:
    """The parameters that take a gradient's `dy`."""
    count = len(op.parameters) - len(op.of.parameters) if isinstance(op, Gradient) else 0
    return [parameter.name for parameter in op.parameters[:count]]


def parameter_name(variable: Term) -> str:
    """The variable for an item of a list is named as in xs[2]."""
    return str(variable.payload).partition("[")[0]
