"""Which oracle a case gets: its operator's term, or the reference that the operator was imported from."""

from abc import ABC, abstractmethod

from opsem.differential.cases import Case
from opsem.differential.judging.expectation import Expectation
from opsem.differential.judging.oracle import Oracle
from opsem.differential.operators import forward_of


class ReferenceOracle(Oracle):
    """It runs a user's own code in float64."""

    @property
    @abstractmethod
    def formula(self) -> Expectation | None:
        """The imported formula, if it fits the case and comes quickly."""


class HasReference(ABC):
    @abstractmethod
    def oracle(self, case: Case, precision: str) -> ReferenceOracle:
        """For a case of this operator or of its gradient. Raises `Refused` if the reference does not take it."""


def oracle_for(case: Case, precision: str) -> Oracle:
    """Raises SpecError if the arguments are not valid."""
    forward = forward_of(case.op)
    return forward.oracle(case, precision) if isinstance(forward, HasReference) else Expectation(case, precision)


def formula_of(oracle: Oracle) -> Expectation | None:
    """What bounds each element's error, if anything does."""
    assert isinstance(oracle, Expectation | ReferenceOracle)
    return oracle.formula
