"""Ranked terms as a function of NumPy values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opsem.reference.dtypes import FLOAT64, FLOATS, DType, is_values
from opsem.reference.interpreter.results import result, result_dtype
from opsem.reference.interpreter.rules import RULES
from opsem.reference.interpreter.scope import Scope, planned
from opsem.reference.runtime import numbers
from opsem.spec.nesting import recursing
from opsem.spec.simplify import at, op
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import Kind, Term, const


class Program:
    """The values of ranked terms. What they share is computed once.

    A tensor or a row comes back as a fresh array, a list of tensors as a list, an index as a tuple, and a scalar
    as Python's. Reals are float64 and not yet rounded, or integers if the value tensors are, unless `dtypes` names
    a dtype for each term. A term that is undefined has some value: `Call.evaluate` is what checks that none is.
    """

    def __init__(self, variables: Sequence[Term], terms: Sequence[Term], dtypes: Sequence[str] | None = None) -> None:
        self.variables, self.terms, self.dtypes = tuple(variables), tuple(terms), dtypes

    @recursing
    def __call__(self, *values: Any, dtype: Any = None) -> tuple[Any, ...]:
        """Each term's value. `dtype` is what `rounded` rounds to: by default that of the value tensors."""
        given = list(values)
        for k, (symbol, value) in enumerate(zip(self.variables, values, strict=True)):
            if symbol.sort.is_tensor and symbol.sort.element is INT:
                given[k] = numbers.integers(value)
            elif symbol.sort.is_tensor or is_values(symbol):
                is_list = symbol.sort.element.is_tensor
                arrays = [np.asarray(part) for part in (value if is_list else [value])]
                given[k] = arrays if is_list else arrays[0]
                dtype = arrays[0].dtype if dtype is None and arrays and is_values(symbol) else dtype
        return self.run(np.dtype(dtype), given)

    @np.errstate(all="ignore")
    def run(self, dtype: DType, values: Sequence[Any]) -> tuple[Any, ...]:
        """The same for the values of a `Call`."""
        given = dict(zip(self.variables, values, strict=True))
        for symbol, value in zip(self.variables, values, strict=True):
            if symbol.sort is REAL and dtype in FLOATS:
                given[symbol] = np.array(value, FLOAT64)
            elif symbol.sort.is_tensor:
                given.update(zip(_sizes(symbol, value.ndim), value.shape, strict=True))
        scope = Scope(RULES, dtype, given, self.terms)
        names: Sequence[str | None] = self.dtypes or [None] * len(self.terms)
        pairs = zip(self.terms, names, strict=True)
        return tuple([result(scope, term, result_dtype(scope, term, name)) for term, name in pairs])


@planned
def _sizes(tensor: Term, rank: int) -> list[Term]:
    return [at(op(Kind.SHAPE, tensor), const(k)) for k in range(rank)]
