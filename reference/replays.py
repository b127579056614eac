"""`evaluate`. A call that keeps coming with the same forms and scalars is recorded, and from then on replayed."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from opsem.reference.calls import Call
from opsem.reference.program import QUIET
from opsem.reference.tapes import MISSED, Tape, Untraceable
from opsem.spec.definitions import Definition

PATIENCE = 16
"""Recording costs about as much as this many calls."""

_MOST_KINDS, _MOST_BYTES, _LONGEST = 1 << 12, 1 << 26, 128

Replay = Callable[..., Any]
"""It tests all that it assumes of its arguments, and gives MISSED for any others."""


@dataclass(slots=True)
class _Kind:
    """The calls of one definition whose arguments have the same forms."""

    ordinary_calls: int = 0
    replay: Replay | None = None
    bytes: int = 0


_kinds: dict[Hashable, _Kind] = {}
_latest: dict[tuple[Definition, int], Replay] = {}
"""The last replay for so many positional arguments. Trying it is quicker than finding a call's kind."""


def evaluate(definition: Definition, /, *args: Any, **options: Any) -> Any:
    """Run an operator, a gradient, a theorem or any other definition on NumPy values.

    Raises SpecError if the arguments break a requirement or have the wrong type.
    """
    kind, given = None, (*args, *options.values()) if options else args
    try:
        latest = None if options else _latest.get((definition, len(args)))
        if latest and (result := QUIET.copy().run(latest, *args)) is not MISSED:
            return result
        kind = _kind((definition, *options, *map(_form, given)))
        if kind.replay not in (None, latest) and (result := QUIET.copy().run(kind.replay, *given)) is not MISSED:
            if not options:
                _latest[definition, len(args)] = kind.replay
            return result
    except Exception:  # if the arguments are at fault, the call below says how
        pass
    call = Call(definition, *args, **options)
    result = call.evaluate()
    if kind:
        kind.ordinary_calls += 1
        if kind.ordinary_calls in (PATIENCE, 2 * PATIENCE):
            _record(kind, call, [*list(definition.signature.parameters)[: len(args)], *options], given)
    return result


def _kind(key: Hashable) -> _Kind:
    if key not in _kinds and len(_kinds) >= _MOST_KINDS:
        _kinds.clear()
        _latest.clear()
    return _kinds.get(key) or _kinds.setdefault(key, _Kind())


def _form(value: Any) -> Any:
    """All of an argument but the entries of its arrays. Equal forms have one type, so 1, 1.0 and True differ."""
    kind = type(value)
    if kind is np.ndarray:
        return value.shape, value.strides, value.dtype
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
        return kind, value.dtype, value.tobytes()
    raise Untraceable


def _record(kind: _Kind, call: Call, names: list[str], given: tuple[Any, ...]) -> None:
    """A kind's first recording takes lengths and sizes that data decides for constants. Its second does not."""
    if sum([each.bytes for each in _kinds.copy().values()]) >= _MOST_BYTES:
        return
    tape, parameters = Tape(fixes_sizes=kind.ordinary_calls == PATIENCE), [f"a{k}" for k in range(len(given))]
    values = {variable.payload: value for variable, value in zip(call.trace.variables, call.values, strict=True)}
    fixed = {variable.payload for variable in call.plan.lengths if tape.fixes_sizes}
    with suppress(Exception):  # it stays an ordinary call
        for parameter, name, argument in zip(parameters, names, given, strict=True):
            tape.guard(_has_form(tape, parameter, argument))
            stand_in = _stand_in(tape, parameter, argument, values.get(name), name in fixed)
            if name in values:
                values[name] = stand_in
        result = call.recorded(tape, list(values.values()))
        kind.replay, kind.bytes = tape.replay(parameters, result), tape.bytes
    tape.clear()


def _has_form(tape: Tape, name: str, argument: Any) -> str:
    constant = tape.source.constant
    if type(argument) is not np.ndarray:
        return f"{constant(_form)}({name}) == {constant(_form(argument))}"
    parts = [f"{name}.{part} == {constant(getattr(argument, part))}" for part in ("shape", "strides", "dtype")]
    return " and ".join([f"type({name}) is {constant(np.ndarray)}", *parts])


def _stand_in(tape: Tape, expression: str, argument: Any, value: Any, is_fixed: bool = False) -> Any:
    """What the recording sees in place of the value that an argument was converted to."""
    is_sequence = type(argument) in (tuple, list)
    if type(value) is list and is_sequence:
        pairs = enumerate(zip(argument, value, strict=True))
        return [_stand_in(tape, f"{expression}[{k}]", *pair) for k, pair in pairs]
    if type(argument) is not np.ndarray:
        if is_sequence and np.ndarray in map(type, argument):
            raise Untraceable
        return value
    if type(value) is not np.ndarray or not (value.dtype.kind in "biufV" and argument.dtype <= value.dtype):
        raise Untraceable
    if is_fixed and value.size <= _LONGEST:
        tape.guard(f"{expression}.tobytes() == {tape.source.constant(argument.tobytes())}")
        return value.copy("K")
    return tape.given(expression, argument).astype(value.dtype, copy=False)
