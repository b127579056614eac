"""How a kernel is really called: a dtype for each tensor, results left in arguments, arguments that the user builds."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from opsem.differential.dtypes import DType, converted, dtype_named, is_float
from opsem.differential.errors import UsageError, known_names
from opsem.differential.running.libraries import Autograd, laid_out, library_named
from opsem.reference.dtypes import VALUES, dtype_name, result_dtypes, scalar_sort
from opsem.spec import Gradient, Operator
from opsem.spec.adjoints import differentiable_inputs, holds_reals
from opsem.spec.simplify import simplify
from opsem.spec.sorts import INT, REAL
from opsem.spec.traces import Trace

if TYPE_CHECKING:
    from opsem.differential.settings import Settings

RESULT = "out"
"""Names the results in `dtype_of`, as `out[1]` names one of them."""


@dataclass(frozen=True, eq=False)
class Convention:
    dtypes: Mapping[str, DType] = field(default_factory=dict)
    """For the arguments and results that do not have the dtype of the check."""
    inplace: Sequence[str | None] = ()
    """For each result, the argument that receives it."""
    overwrites: Sequence[str] = ()
    no_grad: Sequence[str] = ()
    alike: Sequence[tuple[str, str]] = ()
    """Arguments that have to have one shape."""
    build: Mapping[str | None, Callable[..., Any]] = field(default_factory=dict)
    """Each function gives the argument that it is filed under, or under None a dict of arguments."""
    library: str = "numpy"

    @property
    def written(self) -> list[str]:
        return [*filter(None, self.inplace), *self.overwrites]

    def kept(self, trace: Trace) -> tuple[int, ...]:
        """Which results the kernel gives."""
        owners = _owners(trace) if self.no_grad else [None] * len(trace.results)
        return tuple(k for k, owner in enumerate(owners) if owner not in self.no_grad)

    def result_dtypes(self, trace: Trace, dtype: DType) -> tuple[DType, ...]:
        """Unless it is named, a result has the dtype of its receiver, and a gradient that of its input."""
        usual, owners, found = result_dtypes(trace, dtype), _owners(trace), []
        for position, k in enumerate(self.kept(trace)):
            names = [f"{RESULT}[{position}]", *self.inplace[position : position + 1], RESULT, owners[k]]
            named = [self.dtypes[name] for name in names if name and name in self.dtypes]
            is_free = dtype_name(simplify(trace.results[k])) == VALUES and not is_float(dtype)
            fits = [each for each in named if is_float(each) == is_float(usual[k]) or is_free]
            if named and not fits and (names[0] in self.dtypes or len(usual) == 1):
                raise UsageError(f"dtype_of: {trace} gives {usual[k]} here, which cannot be compared with {named[0]}")
            found.append(fits[0] if fits else usual[k])
        return tuple(found)

    @cached_property
    def _takes(self) -> dict[str | None, list[str]]:
        return {name: list(inspect.signature(builder).parameters) for name, builder in self.build.items()}

    def built(self, drawn: dict[str, Any]) -> dict[str, Any]:
        """With what the user's functions make of the arguments that were drawn. Each sees the work of those before."""
        arguments = dict(drawn)
        for name, builder in self.build.items():
            if name is not None and arguments.get(name) is None:
                continue
            given = {key: self._handed(arguments[key]) for key in self._takes[name] if key in arguments}
            try:
                made = builder(**given)
                for key, value in (made if name is None else {name: made}).items():
                    arguments[key] = self._taken(value, drawn[key])
            except Exception as error:
                shapes = ", ".join(f"{key}: {getattr(value, 'shape', value)}" for key, value in drawn.items())
                raise UsageError(f"build: {type(error).__name__}: {error}\n  given: {shapes}") from error
        return arguments

    def _handed(self, value: Any) -> Any:
        if type(value) is list:
            return [*map(self._handed, value)]
        return laid_out(value, library=self.library) if type(value) is np.ndarray else value

    def _taken(self, value: Any, drawn: Any) -> Any:
        if type(drawn) is list and drawn:
            return [self._taken(item, drawn[0]) for item in value]
        if type(drawn) is not np.ndarray or value is None:
            return value
        array = library_named(self.library).taken(value)
        return converted(np.array(value if array is None else array, order="C"), drawn.dtype)


PLAIN = Convention()


def _owners(trace: Trace) -> list[str | None]:
    """For each result of a gradient, the input that it belongs to."""
    if not isinstance(trace.definition, Gradient):
        return [None] * len(trace.results)
    forward, ours = trace.definition.forward(trace)
    return [ours[given].payload for given in differentiable_inputs(forward)]


def _cotangents(op: Operator) -> list[str]:
    count = len(op.parameters) - len(op.of.parameters) if isinstance(op, Gradient) else 0
    return [parameter.name for parameter in op.parameters[:count]]


def convention(op: Operator, settings: Settings, is_autograd: bool = False) -> Convention:
    """With `is_autograd`, `op` is a gradient and the settings speak of the kernel of its operator."""
    called = op.of if is_autograd and isinstance(op, Gradient) else op
    widest = op.gradient if settings.gradients and not is_autograd else op
    own = [parameter.name for parameter in op.parameters]

    def spelt_out(name: str) -> list[str]:
        is_alias = name == "dy" and name not in [parameter.name for parameter in called.parameters]
        return (_cotangents(widest) if is_alias else []) or [name]

    count = max(len(trace.results) for trace in called.traces()) if settings.inplace or settings.dtype_of else 0
    results = [RESULT, *[f"{RESULT}[{k}]" for k in range(count)]]
    dtypes = {each: dtype_named(dtype) for name, dtype in settings.dtype_of.items() for each in spelt_out(name)}
    overwrites = [each for name in settings.overwrites for each in spelt_out(name)]
    build: dict[Any, Callable[..., Any]] = {None: settings.build} if callable(settings.build) else {**settings.build}
    known_names(widest, "dtype_of", [name for name in dtypes if name not in results], results)
    known_names(widest, "overwrites", overwrites)
    known_names(widest, "no_grad", settings.no_grad)
    known_names(widest, "build", filter(None, build))
    known_names(called, "inplace", filter(None, settings.inplace))
    for builder in build.values():
        parameters = inspect.signature(builder).parameters.values()
        known_names(widest, "build", [p.name for p in parameters if p.default is p.empty])
    if len(settings.inplace) > count:
        raise UsageError(f"inplace: it names one argument for each result, and {called.name} has {count}")
    for parameter in widest.parameters:
        if parameter.name in dtypes:
            sort = parameter.type.sort if parameter.type else None
            holds = scalar_sort(sort) if sort and (sort.is_tensor or (sort.is_seq and sort.element.is_tensor)) else None
            if holds is not REAL and not (holds is INT and dtypes[parameter.name].kind in "iu"):
                raise UsageError(f"dtype_of: {parameter.name} cannot be a tensor of {dtypes[parameter.name]}")
    if called is op:
        overwrites = [name for name in overwrites if name in own]
        return Convention(dtypes, settings.inplace, overwrites, settings.no_grad, (), build, settings.library)
    floats = [k for k, result in enumerate(called.trace().results) if holds_reals(result.sort)]
    alike = []
    for dy, k in zip(_cotangents(op), floats, strict=True):  # dy is like the result that it belongs to
        receiver = [*filter(None, settings.inplace[k : k + 1])]
        alike += [(dy, name) for name in receiver]
        for name in [name for name in (dy, results[1:][k] if count else "", *receiver, RESULT) if name in dtypes][:1]:
            dtypes[dy] = dtypes[name]
    dtypes = {name: dtype for name, dtype in dtypes.items() if name in own}
    overwrites += filter(None, settings.inplace)
    return Convention(dtypes, (), overwrites, settings.no_grad, alike, build, settings.library)


def autograd(op: Operator, kernel: Callable[..., Any], library: str, settings: Settings) -> Autograd:
    names = {given.payload for trace in op.traces() for given in differentiable_inputs(trace)} - {*settings.no_grad}
    if not names:
        raise UsageError(f"gradients: {op.name} has none, as its results vary with no float input")
    keys: dict[str | None, Any] = {p.name: p.name if p.keyword_only else k for k, p in enumerate(op.parameters)}
    inputs = tuple(key for name, key in keys.items() if name in names)
    written = tuple(key for name, key in keys.items() if name in (*settings.inplace, *settings.overwrites))
    results = op.trace().results
    floats = tuple(k for k, result in enumerate(results) if holds_reals(result.sort))
    receivers = (*map(keys.get, settings.inplace), *[None] * len(results))[: len(results) * bool(settings.inplace)]
    return Autograd(kernel, library, inputs, floats if op.trace().is_tuple else None, written, receivers)
