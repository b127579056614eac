"""From the arguments of a call to the host function that serves it."""

import struct
from collections.abc import Sequence
from typing import Any

from opsem.compiler.host import Host, Target, leaves
from opsem.compiler.lowering import lower
from opsem.compiler.steps import NotCompiled
from opsem.reference.calls import Call
from opsem.reference.dtypes import DType, is_values
from opsem.spec import SpecError
from opsem.spec.nesting import recursing
from opsem.spec.terms import Term

type Args = tuple[Any, ...]
type Options = dict[str, Any]

DECLINED = NotCompiled, SpecError, ArithmeticError, MemoryError, ValueError, struct.error
"""The reference then knows the error, or else the result. The last four come from a size that is far too large,
or from a scalar that Python's floats refuse."""
_hosts: dict[Any, Any] = {}
"""For each kind of call its host function, or the reason why there is none."""


def reason_of(error: Exception) -> str:
    return "an integer does not fit 64 bits" if isinstance(error, struct.error) else str(error)


class Unchecked(Call):
    """A call whose arguments have been converted. The host and the kernels check its requirements."""

    def _check_valid(self) -> None:
        pass


def host(call: Call, values: Sequence[Any], target: Target) -> Any:
    """`values` are those of the call, as the target holds them."""
    dtypes = tuple(
        (given, next((array.dtype for array in leaves(value)), call.dtype))
        for given, value in zip(call.trace.variables, values, strict=True)
        if given.sort.is_tensor or is_values(given)
    )
    key = target, call.trace, call.layout, call.dtype, dtypes
    if key not in _hosts:
        _hosts[key] = _made(call, dict(dtypes), target)
    if isinstance(_hosts[key], str):
        raise NotCompiled(_hosts[key])
    return _hosts[key]


@recursing
def _made(call: Call, dtypes: dict[Term, DType], target: Target) -> Any:
    try:
        return Host(call.trace, lower(call, dtypes, target.update), target).function()
    except (NotCompiled, RecursionError) as reason:
        return str(reason)


def in_order(call: Call, values: Sequence[Any]) -> list[Any]:
    """One for each parameter, as a host takes them."""
    named = {given.payload: value for given, value in zip(call.trace.variables, values, strict=True)}
    return [named.get(parameter.name) for parameter in call.trace.definition.parameters]
