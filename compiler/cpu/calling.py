"""A compiled operator. Only the first call with some shapes, strides and scalars comes through here."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opsem.compiler.cpu import jit, runtime
from opsem.compiler.cpu.planner import Compiled, Planner
from opsem.compiler.cpu.plans import arrays_in
from opsem.compiler.lowering import lower
from opsem.compiler.steps import NotCompiled
from opsem.reference.calls import Call
from opsem.reference.dtypes import Array, DType
from opsem.spec import Operator, SpecError
from opsem.spec.sorts import INT, tensor_of
from opsem.spec.terms import Term
from opsem.spec.traces import Trace

_MOST_PLANS = 1 << 10


def _is_plain(dtype: DType) -> bool:
    """Whether its number and size say all there is to say of it."""
    return dtype.kind in "biufcSU" or dtype.isbuiltin == 2


def _remember(plans: dict[Any, Any], key: Any, plan: Any) -> None:
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans[key] = plan


class Caller:
    """`is_proved` says whether a trace reads in bounds on every valid input."""

    def __init__(self, op: Operator, is_proved: Callable[[Trace], bool]) -> None:
        self.op, self.is_proved = op, is_proved
        self.takes_out = all(parameter.name != "out" for parameter in op.parameters)
        self._as_given: dict[bytes, Any] = {}
        self._with_out: dict[bytes, Any] = {}
        self._as_converted: dict[Any, Any] = {}
        self._compiled: dict[Any, tuple[Compiled, bool] | NotCompiled] = {}
        self.function = runtime.dispatcher(self._as_given, self._call)

    def _call(self, /, *args: Any, **options: Any) -> Any:
        if self.takes_out and "out" in options:
            out = options.pop("out")
            return self.function(*args, **options) if out is None else self._into(out, args, options)
        return self._planned(self._as_given, runtime.key(*args, **options), args, options)

    def _planned(self, plans: dict[bytes, Any], key: bytes | None, args: Any, options: Any, *out: Array) -> Any:
        call = Call(self.op, *args, **options)
        values = self._values(call, args)
        try:
            plan = self._plan(call, values, *out)
        except runtime.DECLINED:
            return call.evaluate()
        given, used = list(arrays_in(args)), list(arrays_in(values))
        is_direct = len(given) == len(used) and all(
            a is b and _is_plain(a.dtype) for a, b in zip(given, used, strict=True)
        )
        if key and is_direct and not any(True for _ in arrays_in([*options.values()])):
            plan.kept += [*options, *[each for each in (*args, *options.values()) if type(each) is str]]
            _remember(plans, key, plan)
        result = runtime.run(plan, *values, *out)
        return call.evaluate() if result is None else result

    def _values(self, call: Call, args: tuple[Any, ...]) -> list[Any]:
        """Narrow indices are read as they are."""
        given, values = dict(zip(self.op.signature.parameters, args, strict=False)), list(call.values)
        for k, variable in enumerate(call.trace.variables):
            array = given.get(variable.payload)
            is_indices = variable.sort is tensor_of(INT) and type(array) is np.ndarray
            if is_indices and array.dtype.kind in "iu" and array.dtype.isnative:  # type: ignore[union-attr]
                values[k] = array
        return values

    @np.errstate(all="ignore")
    def _plan(self, call: Call, values: list[Any], *out: Array) -> Any:
        dtypes = tuple(array.dtype for array in arrays_in(values))
        texts = tuple(value for value in values if type(value) is str)  # kept, as the rest only has their addresses
        rest = runtime.key(*[None if type(value) is Term else value for value in values], *out)
        key = call.trace, call.layout, dtypes, texts, rest
        if (plan := self._as_converted.get(key)) is None:
            with jit.LOCK:
                compiled, is_proved = self._code(call, values)
                if not is_proved:
                    call.shapes()  # which checks that the result is defined
                plan = Planner(compiled, values, call.trace.is_tuple, *out).plan()
            if rest:
                _remember(self._as_converted, key, plan)
        return plan

    def _code(self, call: Call, values: list[Any]) -> tuple[Compiled, bool]:
        dtypes = {
            given: value.dtype if type(value) is np.ndarray else value[0].dtype if value else call.dtype
            for given, value in zip(call.trace.variables, values, strict=True)
            if type(value) in (np.ndarray, list)
        }
        key = call.trace, call.layout, call.dtype, *dtypes.values()
        if key not in self._compiled:
            verdicts: list[bool] = []

            def is_proved() -> bool:
                verdicts.append(self.is_proved(call.trace))
                return verdicts[0]

            try:
                if any(dtype.hasobject or not dtype.itemsize for dtype in dtypes.values()):
                    raise NotCompiled("the entries are Python objects")
                self._compiled[key] = Compiled(lower(call, dtypes, is_proved)), any(verdicts)
            except (NotCompiled, RecursionError) as reason:
                self._compiled[key] = NotCompiled(*reason.args)
        if isinstance(found := self._compiled[key], NotCompiled):
            raise NotCompiled(*found.args)
        return found

    def _into(self, out: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        is_open = type(out) is np.ndarray and out.flags.carray and _is_plain(out.dtype)
        if is_open and all(_is_apart(out, each) for each in (*args, *options.values())):
            key = runtime.key(*args, out, **options)
            result = runtime.run(plan, *args, out) if (plan := self._with_out.get(key)) else None
            result = self._planned(self._with_out, key, args, options, out) if result is None else result
        else:
            result = self.function(*args, **options)
        if result is not out:
            for place, array in list(self._paired(out, result)):
                place[...] = array
        return out

    def _paired(self, out: Any, result: Any) -> Any:
        if isinstance(result, list | tuple):
            if not isinstance(out, list | tuple) or len(out) != len(result):
                raise SpecError(f"{self.op.name}: out must be a {type(result).__name__} of {len(result)} arrays")
            yield from (pair for parts in zip(out, result, strict=True) for pair in self._paired(*parts))
        elif (
            isinstance(out, np.ndarray)
            and out.flags.writeable
            and (out.shape, out.dtype) == (result.shape, result.dtype)
        ):
            yield out, result
        else:
            raise SpecError(
                f"{self.op.name}: out must be a writable NumPy array of {result.dtype} with shape {result.shape}"
            )

    def why_not(self, /, *args: Any, **options: Any) -> str | None:
        call = Call(self.op, *args, **options)
        values = self._values(call, args)
        try:
            result = runtime.run(self._plan(call, values), *values)
        except runtime.DECLINED as reason:
            return str(reason)
        return None if result is not None else "the data is beyond 64-bit integers, or beyond what the loops assume"


def _is_apart(out: Array, value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(_is_apart(out, item) for item in value)
    if isinstance(value, np.ndarray):
        return not np.may_share_memory(out, value)
    return isinstance(value, int | float | str | None) or callable(value)


class Kernel(partial[Any]):
    """It is a `partial` so that a call goes straight to machine code."""

    op: Operator
    why_not: Callable[..., str | None]
    """Why a call with these arguments is left to `evaluate`, or None if it runs as compiled loops."""
    __name__: str

    def __repr__(self) -> str:
        return f"<compiled {self.op.name}>"
