"""How a kernel is really called: a dtype for each tensor, results left in arguments, arguments that the user builds."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from opsem.differential.dtypes import DType, converted, dtype_named, is_float
from opsem.differential.errors import UsageError, known_names
from opsem.differential.operators import cotangent_names, forward_of
from opsem.differential.running.libraries import Autograd, laid_out, library_named
from opsem.reference.dtypes import VALUES, dtype_name, result_dtypes, scalar_sort
from opsem.spec import Gradient, Operator
from opsem.spec.adjoints import differentiable_inputs, holds_reals
from opsem.spec.parameters import signature_of
from opsem.spec.primitives import FLOAT8_DTYPES
from opsem.spec.simplify import simplify
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import Kind, Term, subterms
from opsem.spec.traces import Trace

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
    device: str | None = None

    @property
    def on_gpu(self) -> bool:
        return self.device is not None and not self.device.startswith("cpu")

    @property
    def written(self) -> list[str]:
        return [*filter(None, self.inplace), *self.overwrites]

    def for_trace(self, trace: Trace) -> Convention:
        """A tensor that is required to equal its own cast has that dtype, unless it is given another."""
        required = {}
        for claim in subterms([needed.condition for needed in trace.requirements], _is_conjunctive):
            for cast, value in itertools.permutations(claim.args) if claim.kind is Kind.EQ else ():
                read = value.args[0] if value.kind is Kind.MATH and value.payload == "finite_or_zero" else value
                if cast.kind is Kind.CAST and cast.payload and _operand(cast) is value and read.kind is Kind.READ:
                    required[read.args[0].payload] = dtype_named(cast.payload)
        return replace(self, dtypes={**required, **self.dtypes}) if required else self

    def kept(self, trace: Trace) -> tuple[int, ...]:
        """Which results the kernel gives."""
        inputs = owners(trace) if self.no_grad else [None] * len(trace.results)
        return tuple(k for k, owner in enumerate(inputs) if owner not in self.no_grad)

    def result_dtypes(self, trace: Trace, dtype: DType) -> tuple[DType, ...]:
        """Unless it is named, a result has the dtype of its receiver, and a gradient that of its input."""
        usual, inputs, found = result_dtypes(trace, dtype), owners(trace), []
        for position, k in enumerate(self.kept(trace)):
            names = [f"{RESULT}[{position}]", *self.inplace[position : position + 1], RESULT, inputs[k]]
            named = [self.dtypes[name] for name in names if name and name in self.dtypes]
            is_free = dtype_name(simplify(trace.results[k])) == VALUES and not is_float(dtype)
            fits = [each for each in named if is_float(each) == is_float(usual[k]) or is_free]
            if named and not fits and (names[0] in self.dtypes or len(usual) == 1):
                raise UsageError(f"dtype_of: {trace} gives {usual[k]} here, which cannot be compared with {named[0]}")
            found.append(fits[0] if fits else usual[k])
        return tuple(found)

    @cached_property
    def _takes(self) -> dict[str | None, list[str]]:
        return {name: list(signature_of(builder).parameters) for name, builder in self.build.items()}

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


def _operand(cast: Term) -> Term:
    """A cast to a float8 is of a minimum of a maximum, as it saturates."""
    return cast.args[0].args[0].args[0] if cast.payload in FLOAT8_DTYPES else cast.args[0]


def _is_conjunctive(claim: Term) -> bool:
    return claim.kind in (Kind.AND, Kind.ALL, Kind.LAMBDA, Kind.EQ)


def owners(trace: Trace) -> list[str | None]:
    """For each result of a gradient, the input that it belongs to."""
    if not isinstance(trace.definition, Gradient):
        return [None] * len(trace.results)
    forward, ours = trace.definition.forward(trace)
    return [ours[given].payload for given in differentiable_inputs(forward)]


def resolved(asked: Convention, op: Operator, with_gradients: bool, is_autograd: bool = False) -> Convention:
    """With `is_autograd`, `op` is a gradient and `asked` speaks of the kernel of its operator."""
    called = forward_of(op) if is_autograd else op
    widest = op.gradient if with_gradients and not is_autograd else op

    def spelt_out(name: str) -> list[str]:
        is_alias = name == "dy" and name not in [parameter.name for parameter in called.parameters]
        return (cotangent_names(widest) if is_alias else []) or [name]

    found = replace(
        asked,
        dtypes={each: dtype for name, dtype in asked.dtypes.items() for each in spelt_out(name)},
        overwrites=[each for name in asked.overwrites for each in spelt_out(name)],
    )
    _require_fit(found, called, widest)
    if called is not op:
        return _backward(found, op)
    own = [parameter.name for parameter in op.parameters]
    return replace(found, overwrites=[name for name in found.overwrites if name in own])


def _require_fit(given: Convention, called: Operator, widest: Operator) -> None:
    """`widest` is the gradient of `called` if that is checked too, since the options may then name its `dy`."""
    count = max(len(trace.results) for trace in called.traces()) if given.inplace or given.dtypes else 0
    results = [RESULT, *[f"{RESULT}[{k}]" for k in range(count)]]
    known_names(widest, "dtype_of", given.dtypes, results)
    known_names(widest, "overwrites", given.overwrites)
    known_names(widest, "no_grad", given.no_grad)
    known_names(widest, "build", filter(None, given.build))
    known_names(called, "inplace", filter(None, given.inplace))
    for builder in given.build.values():
        parameters = signature_of(builder).parameters.values()
        known_names(widest, "build", [p.name for p in parameters if p.default is p.empty])
    if len(given.inplace) > count:
        raise UsageError(f"inplace: it names one argument for each result, and {called.name} has {count}")
    for parameter in widest.parameters:
        if (dtype := given.dtypes.get(parameter.name)) is not None:
            sort = parameter.type.sort if parameter.type else None
            holds = scalar_sort(sort) if sort and (sort.is_tensor or (sort.is_seq and sort.element.is_tensor)) else None
            if holds is not REAL and not (holds is INT and dtype.kind in "iu"):
                raise UsageError(f"dtype_of: {parameter.name} cannot be a tensor of {dtype}")


def _backward(forward: Convention, gradient: Operator) -> Convention:
    """How autograd is called, given how the kernel is. Each `dy` is like the result that it belongs to."""
    dtypes, alike = dict(forward.dtypes), []
    for dy, k in zip(cotangent_names(gradient), _float_results(forward_of(gradient)), strict=True):
        receiver = [*filter(None, forward.inplace[k : k + 1])]
        alike += [(dy, name) for name in receiver]
        if named := [name for name in (dy, f"{RESULT}[{k}]", *receiver, RESULT) if name in dtypes]:
            dtypes[dy] = dtypes[named[0]]
    own = [parameter.name for parameter in gradient.parameters]
    dtypes = {name: dtype for name, dtype in dtypes.items() if name in own}
    return replace(forward, dtypes=dtypes, inplace=(), overwrites=forward.written, alike=alike)


def _float_results(op: Operator) -> tuple[int, ...]:
    return tuple(k for k, result in enumerate(op.trace().results) if holds_reals(result.sort))


def autograd(op: Operator, kernel: Callable[..., Any], asked: Convention) -> Autograd:
    names = {given.payload for trace in op.traces() for given in differentiable_inputs(trace)} - {*asked.no_grad}
    if not names:
        raise UsageError(f"gradients: {op.name} has none, as its results vary with no float input")
    keys: dict[str | None, Any] = {p.name: p.name if p.keyword_only else k for k, p in enumerate(op.parameters)}
    inputs = tuple(key for name, key in keys.items() if name in names)
    written = tuple(key for name, key in keys.items() if name in asked.written)
    count = len(op.trace().results) if asked.inplace else 0
    receivers = (*map(keys.get, asked.inplace), *[None] * count)[:count]
    floats = _float_results(op) if op.trace().is_tuple else None
    return Autograd(kernel, asked.library, inputs, floats, written, receivers)
