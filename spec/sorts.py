"""Sorts: the types of terms. There is one object for each, so they compare with `is`."""

from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True, eq=False)
class Sort:
    name: str
    parts: tuple[Sort, ...] = ()

    @property
    def element(self) -> Sort:
        """What a sequence or tensor holds, or a function returns."""
        return self.parts[-1]

    @property
    def is_scalar(self) -> bool:
        return not self.parts

    @property
    def is_seq(self) -> bool:
        return self.name == "sequence"

    @property
    def is_tensor(self) -> bool:
        return self.name == "tensor"

    @property
    def is_function(self) -> bool:
        return self.name == "function"

    def __repr__(self) -> str:
        if self.is_function:
            return f"function of ({', '.join(map(str, self.parts[:-1]))}) to {self.element}"
        return f"{self.name} of {self.element}" if self.parts else self.name


BOOL = Sort("Bool")
INT = Sort("Int")
REAL = Sort("Real")


@cache
def seq_of(element: Sort) -> Sort:
    return Sort("sequence", (element,))


@cache
def tensor_of(element: Sort) -> Sort:
    return Sort("tensor", (element,))


@cache
def function_of(*arguments_then_result: Sort) -> Sort:
    return Sort("function", arguments_then_result)


INDEX = seq_of(INT)
