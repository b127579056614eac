"""One run of some programs, written down as the NumPy calls that it makes on its data.

All that follows from the arguments' forms (shape, strides and dtype) is done while recording, and leaves only
constants. The data is seen through `Traced` stand-ins. Whenever one gives up something of the data, such as a truth
or a form, a guard is written that tests it again. So a replay that passes its guards does what the programs would
have done. The runtime's functions are traced through, with a stand-in for `np`; one that cannot be is called whole.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import FunctionType
from typing import Any, NoReturn

import numpy as np

from opsem.reference.codegen.source import RUNTIME, Source, listed, temporaries
from opsem.reference.dtypes import FLOAT64, Array
from opsem.reference.runtime.groups import Groups

MISSED = object()
"""What a replay gives if a guard fails."""

_MOST_LINES, _MOST_BYTES, _CODE_BYTES = 2000, 1 << 20, 1 << 15

# NumPy's functions, methods and attributes by name. The result of any other may have a form that data decides.
_LOOKS = {"shape", "ndim", "size", "dtype", "strides", "itemsize", "flags", "result_type", "may_share_memory"}
_VIEWS = {"asarray", "astype", "reshape", "ravel", "transpose", "swapaxes", "moveaxis", "broadcast_to", "flip", "view"}
_VIEWS |= {"getitem", "strided"}
_NEW = {"empty", "zeros", "full"}
_FIRM = {*_VIEWS, *_NEW, "array", "copy", "take", "where", "clip", "tile", "concatenate", "ravel_multi_index", "einsum"}
_FIRM |= {"all", "any", "max", "min", "sum", "cumsum", "argmax", "count_nonzero", "operator"}

_OPAQUE = {"strided", "span", "magnitude", "is_within", "thin_product"}
"""The runtime's functions that are one call in a replay: their insides are quicker as they are, or use threads."""


class Untraceable(Exception):
    """The run needs something of the data that no guard can stand for."""


class Traced:
    """A value that depends on data. It is firm if its form does not."""

    def __init__(self, tape: Tape, name: str, value: Any, is_firm: bool, owner: Traced | None = None) -> None:
        self.tape, self.name, self.value, self.is_firm, self.owner = tape, name, value, is_firm, owner
        self.is_lent: bool = owner is not None and owner.is_lent
        """Whether it came from a call that was not traced, so that other data may put it in other memory."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(found := getattr(self.value, name)):
            return partial(self.tape.call, name if hasattr(self.value, "dtype") else "whole", name, self)
        return found if self.is_firm and name in _LOOKS else self.tape.call("operator", getattr, self, name)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise Untraceable

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        if method != "__call__":
            return self.tape.call("operator", getattr(ufunc, method), *args, **options)
        if options.get("dtype") is FLOAT64 and all(map(_is_float64, args)):
            del options["dtype"]  # it would only cost time
        return self.tape.call("operator", ufunc, *args, **options)

    def __bool__(self) -> bool:
        self.tape.guard(self.name if self.value else f"not {self.name}")
        return bool(self.value)

    def __len__(self) -> int:
        if not self.is_firm:
            if not isinstance(self.value, tuple | list):
                raise Untraceable
            self.tape.guard(f"len({self.name}) == {len(self.value)}")
        return len(self.value)

    def __iter__(self) -> Iterator[Any]:
        return iter([self[k] for k in range(len(self))])

    def __getitem__(self, index: Any) -> Any:
        is_mask = any(each.is_firm and each.dtype == bool for each in _traced_in(index))
        return self.tape.call("mask" if is_mask else "getitem", operator.getitem, self, index)


def _operator(name: str, order: int = 1) -> Callable[..., Any]:
    function = getattr(operator, f"__{name}__")
    return lambda *args: args[0].tape.call("operator", function, *args[::order])


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    setattr(Traced, f"__{_name}__", _operator(_name))
    setattr(Traced, f"__r{_name}__", _operator(_name, -1))
for _name in ("neg", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge", "setitem", "iadd", "imul", "itruediv"):
    setattr(Traced, f"__{_name}__", _operator(_name))


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_mapped(function, each) for each in value])
    return {k: _mapped(function, each) for k, each in value.items()} if type(value) is dict else function(value)


def _traced_in(value: Any) -> list[Traced]:
    leaves: list[Any] = []
    _mapped(leaves.append, value)
    return [leaf for leaf in leaves if type(leaf) is Traced]


def _bare(value: Any) -> Any:
    return _mapped(lambda leaf: leaf.value if type(leaf) is Traced else leaf, value)


def _is_plain_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject


def _is_float64(value: Any) -> bool:
    return (type(value) is not Traced or value.is_firm) and getattr(value, "dtype", None) is FLOAT64


def _as_array(operand: Any, other: Any) -> Any:
    """A number beside an array of its own dtype as an array too, which a ufunc takes sooner."""
    if type(other) is not Traced or not other.is_firm or type(other.value) is not np.ndarray:
        return operand
    is_number = type(operand) in (int, float, np.float64)
    return array if is_number and (array := np.array(operand)).dtype == other.dtype else operand


def _is_view(value: Any, of: Any) -> bool:
    return type(value) is type(of) is np.ndarray and np.may_share_memory(value, of)


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


class _NumPy:
    """What `np` means while recording."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def __getattr__(self, name: str) -> Any:
        found = getattr(np, name)
        if name != "broadcast" and (isinstance(found, type | np.ufunc) or not callable(found)):
            return found

        def recorded(*args: Any, **options: Any) -> Any:
            traced = _traced_in((args, options))
            if not traced and not (name in _NEW and args[0] != ()):  # a new array may be filled with data later
                return found(*args, **options)
            if (name in _LOOKS or name == "broadcast") and all(each.is_firm for each in traced):
                return found(*_bare(args)) or (name == "may_share_memory" and any(each.is_lent for each in traced))
            return self._tape.call(name, found, *args, **options)

        return recorded


class _Fixed:
    """Groups that no data went into. A replay makes its own only if it has data to look up in them."""

    def __init__(self, tape: Tape, args: tuple[Any, ...]) -> None:
        self._groups, self._traced = Groups(*args), cache(lambda: tape.call("whole", Groups, *args))

    def __getattr__(self, name: str) -> Any:
        if not callable(found := getattr(self._groups, name)):
            return found
        return lambda *args: getattr(self._traced(), name)(*args) if _traced_in(args) else found(*args)


class Tape(dict[Any, Any]):
    """A recording. As a dictionary it is what the programs keep between them.

    If it `fixes_sizes`, each single integer that comes from the data is a constant, under a guard.
    """

    def __init__(self, fixes_sizes: bool) -> None:
        self.fixes_sizes = fixes_sizes
        self.source, self.bytes, self._depth = Source(), _CODE_BYTES, 0
        self._lines: list[str] = []
        self._views: set[str] = set()
        self._scope: dict[str, Any] = {**RUNTIME, "np": _NumPy(self)}
        for name, value in RUNTIME.items():
            if getattr(value, "__module__", "").startswith("opsem.reference.runtime") and callable(value):
                self._scope[name] = partial(self._through, name, value)

    def given(self, expression: str, array: Array) -> Traced:
        return Traced(self, expression if expression.isidentifier() else self._assigned(expression), array, True)

    def recording(self, run: Any) -> Any:
        """A program's function, as one that writes on this tape."""
        return FunctionType(run.__code__, {**run.__globals__, **self._scope})

    def replay(self, parameters: list[str], result: Any) -> Any:
        copied = _mapped(lambda leaf: self.call("copy", "copy", leaf) if type(leaf) is np.ndarray else leaf, result)
        lines = [f"return {self._text(copied)}"]
        used = set(temporaries(lines[0]))
        for line in reversed(self._lines):
            if (name := line.partition(" ")[0]) in used or name not in self._views:
                used.update(temporaries(line))
                lines.append(line)
        for line in reversed(lines):
            self.source.write(line)
        self.source.constants["MISSED"] = MISSED
        return self.source.function(parameters)

    def guard(self, truth: str) -> None:
        self._lines.append(f"if not ({truth}): return MISSED")

    def _assigned(self, expression: str) -> str:
        if len(self._lines) > _MOST_LINES or self.bytes > _MOST_BYTES:
            raise Untraceable
        self._lines.append(f"{(name := self.source.name())} = {expression}")
        return name

    def _text(self, value: Any) -> str:
        if type(value) is Traced:
            return value.name
        if type(value) in (tuple, list):
            return listed(map(self._text, value), "()" if type(value) is tuple else "[]")
        if type(value) is dict:
            return listed([f"{self._text(k)}: {self._text(each)}" for k, each in value.items()], "{}")
        if type(value) is np.ndarray:
            value.flags.writeable = False
            self.bytes += getattr(value.base, "nbytes", value.nbytes)
        return repr(value) if type(value) is int and abs(value) < 2**64 else self.source.constant(value)

    def _through(self, name: str, function: Any, *args: Any) -> Any:
        """A function of the runtime: the calls that it makes if they can be traced, and otherwise one call of it."""
        traced, is_inlined = _traced_in(args), type(function) is FunctionType and name not in _OPAQUE
        if not traced and not (self._depth and is_inlined):  # within another, it may make an array for data
            return _Fixed(self, args) if function is Groups else function(*args)
        if is_inlined and all(each.is_firm for each in traced):
            count, self._depth = len(self._lines), self._depth + 1
            try:
                return FunctionType(function.__code__, self._scope, None, function.__defaults__)(*args)
            except Exception:
                del self._lines[count:]
            finally:
                self._depth -= 1
        return self.call(name if name in _VIEWS else "whole", function, *args)

    def call(self, kind: str, function: Any, *args: Any, **options: Any) -> Any:
        """Make a call and write it down. A function that is a string is a method of the first argument.

        The kind is a name in NumPy, or "operator", or "whole" for a call whose insides are not traced.
        """
        if kind == "operator" and len(args) == 2 and function not in (getattr, operator.setitem):
            args = _as_array(*args), _as_array(*args[::-1])
        texts = [*map(self._text, args), *[f"{key}={self._text(each)}" for key, each in options.items()]]
        callee = f"{texts.pop(0)}.{function}" if type(function) is str else self.source.constant(function)
        values = _bare(args)
        try:
            bare = getattr(values[0], function) if type(function) is str else function
            value = bare(*values[type(function) is str :], **_bare(options))
        except Exception as error:
            raise Untraceable from error
        expression = f"{callee}({', '.join(texts)})"
        from_firm = all(each.is_firm for each in _traced_in((args, options)))
        if _is_plain_array(value) and from_firm and kind in _FIRM:
            is_placed_by_form = not _traced_in((args[1:], options))  # an index from data moves a view
            if kind in _VIEWS and is_placed_by_form and type(args[0]) is Traced and _is_view(value, values[0]):
                return self._view(args[0], value, expression)
            return Traced(self, self._assigned(expression), value, True)
        return self._guarded(kind, self._assigned(expression), value, from_firm)

    def _guarded(self, kind: str, name: str, value: Any, from_firm: bool) -> Any:
        """A result whose type or form may depend on data, after guards for all that the recording will assume of it."""
        if value is None or type(value) is bool:
            self.guard(f"{name} is {value}")
            return value
        if kind == "item" and type(value) is int and self.fixes_sizes:
            self.guard(f"type({name}) is int and {name} == {self._text(value)}")
            return value
        if kind != "operator":
            self.guard(f"type({name}) is {self.source.constant(type(value))}")
        if _is_plain_array(value) and ((from_firm and kind == "whole") or (not value.ndim and kind != "operator")):
            form = self.source.constant((value.shape, value.strides, value.dtype))
            self.guard(f"({name}.shape, {name}.strides, {name}.dtype) == {form}")
            (lent := Traced(self, name, value, True)).is_lent = True
            return lent
        if self._depth and type(value) is not int:
            raise Untraceable
        return Traced(self, name, value, from_firm and type(value) is Groups)

    def _view(self, of: Traced, view: Array, expression: str) -> Traced:
        """Straight from the array that owns the memory, so that the views on the way are never made."""
        owner = of if of.owner is None else of.owner
        base = owner.value
        offset = _address(view) - _address(base)
        if (offset, view.shape, view.strides, view.dtype) == (0, base.shape, base.strides, base.dtype):
            return owner
        if view.flags.c_contiguous and base.flags.c_contiguous and (view.size, view.dtype) == (base.size, base.dtype):
            if view.shape == base.shape:
                return owner
            view, expression = base.reshape(view.shape), f"{owner.name}.reshape({view.shape})"
        elif base.flags.forc:
            texts = map(self._text, (view.shape, view.dtype, owner, offset, view.strides))
            expression = f"{self.source.constant(np.ndarray)}({', '.join(texts)})"
        self._views.add(name := self._assigned(expression))
        return Traced(self, name, view, True, owner)
