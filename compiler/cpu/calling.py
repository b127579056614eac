"""A compiled operator on NumPy's arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opsem.compiler import calling
from opsem.compiler.calling import DECLINED, Args, Options, Unchecked, in_order, reason_of
from opsem.compiler.cpu.segments import CPU
from opsem.compiler.host import leaves
from opsem.reference.calls import Call
from opsem.spec import Operator, SpecError
from opsem.spec.parameters import Parameter
from opsem.spec.ranked import picks_axes
from opsem.spec.sorts import INDEX, INT, tensor_of

_NO_KEY = KeyError, AttributeError, TypeError
"""From arguments of a kind that has not been seen, or that must be converted."""


def _key_part(parameter: Parameter, name: str, picks_axes: bool) -> str:
    """An expression for all that decides how an argument is taken."""
    sort = parameter.type and parameter.type.sort
    if sort is INDEX:
        part = f"tuple(map(type, {name})), {name if picks_axes else None}"
    elif sort and sort.is_seq and sort.element.is_tensor:
        part = f"frozenset([(type(part), part.dtype, part.ndim) for part in {name}])"
    elif sort and sort.parts:
        part = f"{name}.dtype, {name}.ndim"
    else:
        part = name if picks_axes or not sort else "None"
    if sort and parameter.choices:
        part = f"{name} if type({name}) in choice_types and {name} in choices else ({part})"
    return f"type({name}), {part}"


def _is_same(given: Any, value: Any) -> bool:
    """Whether an argument needed no conversion, and no other with its key will."""
    if type(given) in (list, tuple):
        return type(given) is type(value) and all(map(_is_same, given, value, strict=True))
    return given is value and type(given) in (np.ndarray, int, float, bool)


def _is_apart(out: Any, value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return not np.may_share_memory(out, value)
    return isinstance(value, int | float | str | None) or callable(value)


class Caller:
    """`call` is the operator. If its arguments need no conversion, it finds their host by one look-up."""

    def __init__(self, op: Operator) -> None:
        self.op, self.takes_out = op, "out" not in op.signature.parameters
        self._positional = sum(not parameter.keyword_only for parameter in op.parameters)
        self._count = self._positional if self._positional == len(op.parameters) else None
        self._known = self._keyed(frozenset())

    def _keyed(self, picking: frozenset[str]) -> tuple[Any, Any, frozenset[str]]:
        """The function that gives a call's key, and an empty table of hosts, if these parameters pick axes."""
        names = {f"a{k}": parameter for k, parameter in enumerate(self.op.parameters)}
        parts = [_key_part(parameter, name, parameter.name in picking) for name, parameter in names.items()]
        choices = [choice for parameter in self.op.parameters for choice in parameter.choices]
        scope = {"choices": choices, "choice_types": set(map(type, choices))}
        return eval(f"lambda {', '.join(names)}: ({', '.join(parts)})", scope), {}, picking

    def call(self, /, *args: Any, **options: Any) -> Any:
        if options or len(args) != self._count:
            return self._with_options(args, options)
        key, hosts, _ = self._known
        try:
            host = hosts[key(*args)]
        except _NO_KEY:
            host = None
        if host is None:
            return self.converting(args, options, None)
        try:
            return host(*args)
        except DECLINED:
            pass
        return Call(self.op, *args).evaluate()

    def _bound(self, args: Args, options: Options) -> list[Any]:
        """One argument for each parameter, or none if they do not match."""
        named = dict(options)
        rest = [named.pop(parameter.name, parameter.default) for parameter in self.op.parameters[len(args) :]]
        return [] if named or len(args) > self._positional else [*args, *rest]

    def _with_options(self, args: Args, options: Options) -> Any:
        out = options.pop("out", None) if self.takes_out else None
        given, (key, hosts, _) = self._bound(args, options), self._known
        try:
            host = hosts[key(*given)] if out is None or type(out) is np.ndarray else None
        except _NO_KEY:
            host = None
        return self._run(host, given, args, options, out) if host else self.converting(args, options, out)

    def converting(self, args: Args, options: Options, out: Any) -> Any:
        call = Unchecked(self.op, *args, **options)
        try:
            host, values = self._host(call, self._bound(args, options))
        except DECLINED:
            host, values = None, []
        return self._run(host, values, args, options, out)

    def _host(self, call: Call, given: list[Any]) -> tuple[Any, list[Any]]:
        named, values = dict(zip(self.op.signature.parameters, given, strict=True)), list(call.values)
        for k, variable in enumerate(call.trace.variables):
            array = named[variable.payload]
            if variable.sort is tensor_of(INT) and type(array) is np.ndarray and array.dtype.isnative:
                values[k] = array if array.dtype.kind in "iu" else values[k]  # narrow indices are read as they are
        host = calling.host(call, values, CPU)
        if all(_is_same(named[each.payload], value) for each, value in zip(call.trace.variables, values, strict=True)):
            key, hosts, picking = self._known
            if not picking >= (more := {each.payload for each in picks_axes(call.trace)}):
                key, hosts, _ = self._known = self._keyed(picking | more)
            if all(type(named[name]) is type(choice) for name, choice in call.trace.options.items()):
                hosts[key(*given)] = host
        return host, in_order(call, values)

    def _run(self, host: Any, values: list[Any], args: Args, options: Options, out: Any) -> Any:
        is_open = type(out) is np.ndarray and out.flags.carray
        is_direct = is_open and all(_is_apart(out, each) for each in leaves([args, *options.values()]))
        try:
            result = host and host(*values, out if is_direct else None)
        except DECLINED:
            result = None
        if result is None:
            result = Call(self.op, *args, **options).evaluate()
        if out is None or result is out:
            return result
        for place, array in list(self._paired(out, result)):
            place[...] = array
        return out

    def _paired(self, out: Any, result: Any) -> Iterator[tuple[Any, Any]]:
        if isinstance(result, list | tuple):
            if not isinstance(out, list | tuple) or len(out) != len(result):
                raise SpecError(f"{self.op.name}: out must be a {type(result).__name__} of {len(result)} arrays")
            yield from (pair for parts in zip(out, result, strict=True) for pair in self._paired(*parts))
            return
        is_writable = isinstance(out, np.ndarray) and out.flags.writeable
        if not is_writable or (out.shape, out.dtype) != (result.shape, result.dtype):
            wanted = f"a writable NumPy array of {result.dtype} with shape {result.shape}"
            raise SpecError(f"{self.op.name}: out must be {wanted}")
        yield out, result

    def why_not(self, /, *args: Any, **options: Any) -> str | None:
        call = Call(self.op, *args, **options)
        try:
            host, values = self._host(call, self._bound(args, options))
            host(*values)
        except DECLINED as error:
            return reason_of(error)
        return None
