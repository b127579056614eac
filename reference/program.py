"""Ranked terms as one Python function over NumPy, planned once and run at any size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import Context
from typing import Any

import numpy as np

from opsem.reference.codegen import lists
from opsem.reference.codegen.blocks import Blocks, in_blocks
from opsem.reference.codegen.planner import Planner
from opsem.reference.codegen.source import listed
from opsem.reference.dtypes import INTEGERS, VALUES, DType, is_values, scalar_sort
from opsem.reference.patterns import new_axis, tabulated
from opsem.reference.runtime import numbers
from opsem.reference.tapes import Tape
from opsem.spec.nesting import recursing
from opsem.spec.simplify import at, length
from opsem.spec.sorts import BOOL, INT, REAL
from opsem.spec.terms import Kind, Term, subterms

QUIET = Context()
"""A context without NumPy's warnings. Entering a copy of it is ten times as quick as `errstate`."""
QUIET.run(np.seterr, all="ignore")


class Program:
    """The values of ranked terms. What they share is computed once.

    A tensor or a row comes back as a fresh array, a list of tensors as a list, an index as a tuple, and a scalar
    as Python's. Reals are float64 and not yet rounded, or integers if the value tensors are, unless `dtypes` names
    a dtype for each term. A term that is undefined has some value: `Call.evaluate` is what checks that none is.
    """

    def __init__(
        self,
        variables: Sequence[Term],
        terms: Sequence[Term],
        dtypes: Sequence[str] | None = None,
        blocks: Sequence[Blocks | None] = (),
    ) -> None:
        self.variables, self.terms, self.dtypes = tuple(variables), tuple(terms), dtypes
        self.blocks = dict(zip(terms, blocks, strict=False))
        """Empty unless the program is for large arguments."""
        self._functions: dict[bool, Callable[..., tuple[Any, ...]]] = {}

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

    def run(self, dtype: DType, values: Sequence[Any], kept: dict[Any, Any] | None = None) -> tuple[Any, ...]:
        """The same for the values of a `Call`.

        Runs on the same values may share one `kept`, and with it each sort of their keys.
        """
        on_integers = dtype in INTEGERS
        if on_integers not in self._functions:
            self._functions[on_integers] = self._planned(Planner(self.variables, on_integers, bool(self.blocks)))
        function = self._functions[on_integers]
        function = kept.recording(function) if type(kept) is Tape else function
        return QUIET.copy().run(function, dtype, {} if kept is None else kept, *values)

    def _planned(self, planner: Planner) -> Any:
        parameters, taken = ["D", "M", *planner.names.values()], planner.arrays()
        # Before the test of whether a result is empty, so that the others can use them too.
        stored = Counter(part for term in dict.fromkeys(self.terms) for part in _stored_in(term))
        planner.values(part for part, count in stored.items() if count > 1)
        names: Sequence[str | None] = self.dtypes or [None] * len(self.terms)
        results = [
            _result(planner, term, name, taken, self.blocks.get(term))
            for term, name in zip(self.terms, names, strict=True)
        ]
        planner.write(f"return {listed(results)}")
        planner.constants["N"] = planner.ndim
        return planner.function(parameters)


def _stored_in(term: Term) -> list[Term]:
    """The tensors that it reads and that are computed whole."""
    sources = [part.args[0] for part in subterms([term]) if part.kind is Kind.READ]
    return [tensor for tensor in dict.fromkeys(sources) if tensor.kind is Kind.TENSOR and not tensor.level]


def _result(
    planner: Planner, term: Term, name: str | None, taken: list[str] | None, blocks: Blocks | None = None
) -> str:
    """`taken` names the arrays that it must be apart from, and it joins them. Without these it is a copy."""
    term, sort = planner.spelt_out(term), scalar_sort(term.sort)
    dtype = planner.dtype("D" if name == VALUES else name or {BOOL: "bool", INT: "int64", REAL: planner.work}[sort])
    if blocks:
        return in_blocks(planner, term, dtype, blocks)
    if term.sort.is_scalar:
        return planner.let(f"{planner.rounded(term, dtype)}.item()") if sort is REAL else planner.value(term)
    if term.kind is Kind.LIST and term.sort.element is not REAL:
        items = listed(_result(planner, item, name, taken) for item in term.args)
        return planner.let(f"list({items})" if term.sort.element.parts else items)
    if term.sort.is_seq and term.sort.element.parts:

        def deferred(more: Sequence[Term], tensor: Term) -> str:
            program = planner.constant(Program([*planner.variables, *more], [tensor], [name] if name else None))
            given = ", ".join(planner.names[symbol] for symbol in planner.variables)
            return f"(lambda *more: {program}.run(D, [*[{given}], *more], M)[0])"

        return lists.parts(planner, term, dtype, lambda part: _result(planner, part, name, None), deferred)
    if term.sort.is_seq:
        axis = new_axis(length(term), ())
        term = tabulated([axis], at(term, axis))
        if sort is not REAL:
            return planner.let(f"tuple({planner.value(term)}.tolist())")
    array = planner.tensor(term, dtype) if term.kind is Kind.TENSOR and name else planner.value(term)
    result = planner.variable(f"fresh({array}, {dtype}, {None if taken is None else listed(taken)})")
    if taken is not None:
        taken.append(result)
    return result
