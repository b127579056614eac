"""What the tester asks of an operator beside its term."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opsem.differential.probing.description import Description
from opsem.spec import Gradient, Operator
from opsem.spec.definitions import Definition
from opsem.spec.terms import Term


class ImportedOperator(Operator, ABC):
    """An operator that stands for a user's PyTorch reference."""

    reference: Callable[..., Any]
    target: str | None = None
    """What the command line imported it from."""
    file_gaps: Sequence[str] = ()
    """What the command line had to leave out of that."""
    device: Any = None
    """Where the example or the weights are, unless that is the CPU."""

    @property
    @abstractmethod
    def domain(self) -> str:
        """Its arguments, in a line."""

    @property
    @abstractmethod
    def for_checks(self) -> ProbedOperator: ...


class ProbedOperator(ImportedOperator):
    """A reference as checks see it: its requirements are what probing found, and its results only stand in."""

    is_strict = False
    """Whether it is checked as an operator is: its kernel may refuse nothing, and takes flat arguments."""
    example: Mapping[str, Any]
    """With NumPy's arrays."""
    has_values: bool
    """Whether those hold the example's values, and not only its shapes."""

    @property
    def for_checks(self) -> ProbedOperator:
        return self

    @property
    @abstractmethod
    def description(self) -> Description: ...

    @abstractmethod
    def account(self) -> list[str]:
        """What is varied and what is not, in plain words."""

    @property
    @abstractmethod
    def gaps(self) -> list[str]:
        """What no case of it can cover."""

    @property
    @abstractmethod
    def operations(self) -> int: ...

    @property
    @abstractmethod
    def multiplies_matrices(self) -> bool: ...

    @property
    @abstractmethod
    def left(self) -> Sequence[str]:
        """The arguments in which the reference leaves its last results."""

    @property
    @abstractmethod
    def fills(self) -> Sequence[str]:
        """Those that it has to complete."""

    @abstractmethod
    def completed(self, arguments: dict[str, Any], fill: str) -> dict[str, Any]: ...

    @abstractmethod
    def layouts_for(self, fill: str) -> Mapping[str, str]:
        """For the tensors that are not contiguous even in the plain layout."""

    @property
    @abstractmethod
    def contiguous(self) -> Sequence[str]:
        """The tensors that keep the plain layout while others do not."""

    @abstractmethod
    def cost(self, shapes: Mapping[str, Any]) -> float:
        """In elements, for these shapes of tensors and values of integers."""

    @abstractmethod
    def within(self, refusal: Callable[[Mapping[str, Any]], str | None]) -> ProbedOperator | None:
        """For those of its arguments that a kernel accepts. None if that has been done, or leaves none."""

    @abstractmethod
    def adapted(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        """A kernel that is called as the reference is, as one of our flat parameters and results."""

    @abstractmethod
    def as_kernel(self, *args: Any, **weights: Any) -> Any:
        """Call the reference, which here returns every result and changes no argument."""

    @abstractmethod
    def example_for(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The options with which the command line can load the reference again, to replay these arguments."""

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


def probed_of(op: Operator) -> ProbedOperator | None:
    """If it is a reference, or the gradient of one."""
    forward = forward_of(op)
    return forward.for_checks if isinstance(forward, ImportedOperator) else None


def gaps_of(op: Operator) -> list[str]:
    probed = probed_of(op)
    return [*probed.file_gaps, *probed.gaps] if probed else []


def cotangent_names(op: Definition) -> list[str]:
    """The parameters that take a gradient's `dy`."""
    count = len(op.parameters) - len(op.of.parameters) if isinstance(op, Gradient) else 0
    return [parameter.name for parameter in op.parameters[:count]]


def parameter_name(variable: Term) -> str:
    """The variable for an item of a list is named as in xs[2]."""
    return str(variable.payload).partition("[")[0]
