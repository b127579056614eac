"""`evaluate`. A call that keeps coming with the same forms and scalars is recorded, and from then on replayed."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from typing import Any

import numpy as np

from opsem.reference.calls import Call
from opsem.reference.tapes import MISSED, Tape, Untraceable
from opsem.spec.definitions import Definition

PATIENCE = 16
"""Recording costs about as much as this many calls."""

_MOST_KINDS, _MOST_BYTES, _LONGEST = 1 << 12, 1 << 26, 128

_QUIET = Context()  # NumPy keeps its error state in the context, and entering one is far cheaper than `errstate`
_QUIET.run(np.seterr, all="ignore")


@dataclass(slots=True)
class _Kind:
    calls: int = 0
    """Those that were not replayed."""
    replay: Callable[..., Any] | None = None
    bytes: int = 0


_kinds: dict[Hashable, _Kind] = {}


def evaluate(definition: Definition, /, *args: Any, **options: Any) -> Any:
    """Run an operator, a gradient, a theorem or any other definition on NumPy values.

    Raises SpecError if the arguments break a requirement or have the wrong type.
    """
    kind, given = None, (*args, *options.values()) if options else args
    try:
        key: Any = definition, *options
        for value in given:
            key += ((value.shape, value.strides, value.dtype) if type(value) is np.ndarray else _form(value),)
        if (kind := _kinds.get(key)) is None:
            if len(_kinds) >= _MOST_KINDS:
                _kinds.clear()
            kind = _kinds[key] = _Kind()
        elif kind.replay and (result := _QUIET.copy().run(kind.replay, *given)) is not MISSED:
            return result
    except Exception:  # if the arguments are at fault, the call below says how
        pass
    call = Call(definition, *args, **options)
    result = call.evaluate()
    if kind:
        kind.calls += 1
        if kind.calls in (PATIENCE, 2 * PATIENCE) and sum([k.bytes for k in _kinds.copy().values()]) < _MOST_BYTES:
            _record(kind, call, [*list(definition.signature.parameters)[: len(args)], *options], given)
    return result


def _form(value: Any) -> Any:
    """All of an argument but the entries of its arrays. Equal forms have one type, so 1, 1.0 and True differ."""
    kind = type(value)
    if kind is int:
        return value
    if kind in (tuple, list) and len(value) <= _LONGEST:
        if (types := set(map(type, value))) <= {int}:
            return kind, *value
        if types == {np.ndarray}:
            return kind, *[(part.shape, part.strides, part.dtype) for part in value]
    if kind is float or kind is bool or value is None or (kind is str and len(value) <= _LONGEST):
        return kind, struct.pack("d", value) if kind is float else value
    if isinstance(value, np.number):
        return kind, value.tobytes()
    raise Untraceable


@np.errstate(all="ignore")
def _record(kind: _Kind, call: Call, names: list[str], given: tuple[Any, ...]) -> None:
    """The first recording takes short lists of lengths for constants, as shapes are. A second one does not."""
    tape = Tape()

    def stand_in(expression: str, argument: Any, value: Any, is_fixed: bool = False) -> Any:
        if type(value) is list and type(argument) in (tuple, list):
            return [stand_in(f"{expression}[{k}]", *pair) for k, pair in enumerate(zip(argument, value, strict=True))]
        if type(argument) is not np.ndarray:
            if type(argument) in (tuple, list) and np.ndarray in map(type, argument):
                raise Untraceable
            return value
        if type(value) is not np.ndarray or not (value.dtype.kind in "biufV" and argument.dtype <= value.dtype):
            raise Untraceable
        if is_fixed and value.size <= _LONGEST:
            tape.guard(f"{expression}.tobytes() == {tape.source.constant(argument.tobytes())}")
            return value.copy("K")
        return tape.given(expression, argument).astype(value.dtype, copy=False)

    values = {variable.payload: value for variable, value in zip(call.trace.variables, call.values, strict=True)}
    fixed = {variable.payload for variable in call.plan.lengths if kind.calls == PATIENCE}
    with suppress(Exception):  # it stays an ordinary call
        for k, name in enumerate(names):
            if name in values or type(given[k]) is np.ndarray:
                values[name] = stand_in(f"a{k}", given[k], values.get(name), name in fixed)
        result = call.recorded(tape, list(values.values()))
        kind.replay, kind.bytes = tape.replay([f"a{k}" for k in range(len(given))], result), tape.bytes
    tape.clear()
