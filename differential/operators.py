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
    device: Any = None

    @property
    @abstractmethod
    def domain(self) -> str:
        """The arguments that the trace holds for, in a line."""

    @property
    @abstractmethod
    def for_checks(self) -> ImportedOperator:
        """The same reference, for all the arguments that it takes, and with no formula that takes long to plan."""

    @property
    @abstractmethod
    def example_shapes(self) -> dict[str, tuple[int, ...]]: ...

    @property
    @abstractmethod
    def gaps(self) -> list[str]:
        """What no case of it can cover."""

    @property
    @abstractmethod
    def multiplies_matrices(self) -> bool: ...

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


def for_checks(op: Operator) -> Operator:
    forward = forward_of(op)
    if not isinstance(forward, ImportedOperator):
        return op
    return forward.for_checks if op is forward else forward.for_checks.gradient


def gaps_of(op: Operator) -> list[str]:
    forward = forward_of(op)
    return forward.gaps if isinstance(forward, ImportedOperator) else []


def device_of(op: Operator) -> Any:
    """Where a reference's example or weights are, unless that is the CPU."""
    forward = forward_of(op)
    return forward.device if isinstance(forward, ImportedOperator) else None


def cotangent_names(op: Definition) -> list[str]:
    """The parameters that take a gradient's `dy`."""
    count = len(op.parameters) - len(op.of.parameters) if isinstance(op, Gradient) else 0
    return [parameter.name for parameter in op.parameters[:count]]


def parameter_name(variable: Term) -> str:
    """The variable for an item of a list is named as in xs[2]."""
    return str(variable.payload).partition("[")[0]
