"""From the arguments of a call to the host function that serves it."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from opsem.compiler.host import Host, Target
from opsem.compiler.lowering import lower
from opsem.compiler.steps import Lowered, NotCompiled, reads_data
from opsem.reference.calls import Call
from opsem.reference.dtypes import DType, is_values
from opsem.reference.patterns import conjuncts
from opsem.reference.program import Program
from opsem.reference.quantifiers import hastened, miniscoped
from opsem.spec import SpecError
from opsem.spec.conditions import definedness
from opsem.spec.nesting import recursing
from opsem.spec.simplify import op
from opsem.spec.terms import TRUE, Kind, Term
from opsem.spec.traces import Trace

DECLINED = NotCompiled, SpecError, OverflowError, MemoryError, ValueError, struct.error
"""The reference then knows the error, or else the result. The last four come from sizes that are far too large."""


def reason_of(error: Exception) -> str:
    return "an integer does not fit 64 bits" if isinstance(error, struct.error) else str(error)


def leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple):
        for each in value:
            yield from leaves(each)
    else:
        yield value


class Unchecked(Call):
    """A call whose arguments have been converted. The host and the kernels check its requirements."""

    def _check_valid(self) -> None:
        pass


def _static(parts: Iterable[Term]) -> Term:
    return op(Kind.AND, TRUE, *[part for part in parts if not reads_data(part)])


class Compiler:
    """The host functions of one operator on one target. `is_proved` says whether a trace always reads in bounds."""

    def __init__(self, is_proved: Callable[[Trace], bool], rewritten: Callable[[Lowered], Lowered]) -> None:
        self.is_proved, self.rewritten = is_proved, rewritten
        self._hosts: dict[Any, Callable[..., Any] | str] = {}

    def host(self, call: Call, values: Sequence[Any], target: Target) -> Callable[..., Any]:
        """`values` are those of the call, as the target holds them."""
        dtypes = {
            given: next((array.dtype for array in leaves(value)), call.dtype)
            for given, value in zip(call.trace.variables, values, strict=True)
            if given.sort.is_tensor or is_values(given)
        }
        key = target, call.trace, call.layout, call.dtype, *dtypes.values()
        if key not in self._hosts:
            self._hosts[key] = self._made(call, dtypes, target)
        host = self._hosts[key]
        if isinstance(host, str):
            raise NotCompiled(host)
        return host

    @recursing
    def _made(self, call: Call, dtypes: dict[Term, DType], target: Target) -> Callable[..., Any] | str:
        """Or the reason why there is none."""
        required = [part for _, term in call.plan.requirements for part in conjuncts(miniscoped(term))]
        needed, verdicts = _static(required), [call.plan.is_proved]
        if not call.run(Program(call.trace.variables, [needed]))[0]:  # the ranks may have no meaning
            raise NotCompiled("the sizes break a requirement")
        if any(dtype.hasobject or not dtype.itemsize for dtype in dtypes.values()):
            return "the elements are Python objects"

        def is_proved() -> bool:
            verdicts.append(self.is_proved(call.trace))
            return verdicts[-1]

        try:
            lowered = self.rewritten(lower(call, dtypes, is_proved))
            if not any(verdicts):
                defined = miniscoped(call.plan.ranked.fix(definedness(call.plan.deciding)), frozenset(required))
                needed = op(Kind.AND, needed, hastened(_static(conjuncts(defined))))
            return Host(call, lowered, target).function(needed)
        except (NotCompiled, RecursionError) as reason:
            return str(reason)


def in_order(call: Call, values: Sequence[Any]) -> list[Any]:
    """One for each parameter, as a host takes them."""
    named = {given.payload: value for given, value in zip(call.trace.variables, values, strict=True)}
    return [named.get(parameter.name) for parameter in call.trace.definition.parameters]
