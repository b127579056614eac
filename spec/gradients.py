"""Operators, and their gradients: written with `@gradient`, or derived from the term. Each refers to the other."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from opsem.spec.adjoints import differentiable_inputs, float_results
from opsem.spec.definitions import Definition
from opsem.spec.errors import DefinitionError
from opsem.spec.expr import Expr, describe, lift
from opsem.spec.parameters import Parameter, Tensor, Tensors, parameters_of, type_of
from opsem.spec.primitives import for_all, tensor
from opsem.spec.reverse_mode import adjoints
from opsem.spec.sorts import Sort
from opsem.spec.terms import Kind, Term, make, substitute
from opsem.spec.traces import Recorder, Requirement, Trace, recording


class Operator(Definition):
    """A definition whose results are tensors, or lists of them."""

    noun = "operator"
    is_computed_whole = True
    _gradient: Gradient | None = None
    _is_written = False

    @property
    def gradient(self) -> Gradient:
        """The first gradient that was written for this operator, or else the one derived from its term."""
        if self._gradient is None:
            self._gradient = DerivedGradient(self)
        return self._gradient

    def adopt(self, gradient: Gradient) -> None:
        if self._gradient is None:
            self._gradient, self._is_written = gradient, True

    def written_gradient(self) -> Gradient | None:
        return self._gradient if self._is_written else None

    def _result(self, value: Any) -> Term:
        term = lift(value)
        if term.sort.is_scalar:
            return tensor([], lambda _: value).term
        if not (term.sort.is_tensor or (term.sort.is_seq and term.sort.element.is_tensor)):
            raise DefinitionError(f"{self.name} must return tensors, but {describe(term)}")
        return term


def operator(function: Callable[..., Any]) -> Operator:
    """Define a tensor operator."""
    return Operator(function)


def self_contained(function: Callable[..., Any]) -> Operator:
    """An operator that states all of its requirements itself. Those of what it calls are then goals."""
    made = Operator(function)
    made.inherits_requirements = False
    return made


class Gradient(Operator):
    """`f_grad(dy, *args)`: one `dy` for each float result of `f`, one result for each differentiable input."""

    noun = "gradient"
    most_depth = math.inf  # a derived one is several times as deep as its operator, which has met the limit
    inherits_requirements = False

    def __init__(self, of: Operator, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self.of = of

    @cached_property
    def _cotangents(self) -> tuple[Parameter, ...]:
        results = float_results(self.of.trace())
        names = ["dy"] if len(results) == 1 else [f"dy{k}" for k in range(len(results))]
        taken = {parameter.name for parameter in self.of.parameters}
        return tuple(
            Parameter(name + "_" * (name in taken), type_of(Tensors if result.sort.is_seq else Tensor))
            for name, result in zip(names, results, strict=True)
        )

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        written, expected = parameters_of(self.function), (*self._cotangents, *self.of.parameters)
        if [(p.type, p.choices) for p in written] != [(p.type, p.choices) for p in expected]:
            wanted = ", ".join(f"{p.name}: {p.type.name}" if p.type else p.name for p in expected)
            raise DefinitionError(f"{self.name} must take dy and then what {self.of.name} takes: ({wanted})")
        return written

    def forward(self, trace: Trace) -> tuple[Trace, dict[Term, Term]]:
        """The operator's trace for the same options, and our variable for each of its variables."""
        sorts = {symbol.payload: symbol.sort for symbol in trace.variables}
        shared = self.parameters[len(self._cotangents) :]
        forward = self.of.trace(tuple({**sorts, **trace.options}[p.name] for p in shared))
        return forward, forward.at(trace.variables[len(self._cotangents) :])

    def trace_for(self, forward: Trace, cotangent: Sort) -> Trace:
        """Our trace with the same options as one of the operator's, which has one float result."""
        chosen = {**{given.payload: given.sort for given in forward.variables}, **forward.options}
        return self.trace((cotangent, *[chosen[p.name] for p in self.of.parameters]))

    def at_call(self, call: Term, cotangent: Term) -> list[tuple[Term, Term]]:
        """Each differentiable argument of a call of the operator, with its gradient."""
        forward = call.payload[0]
        arguments = forward.at(call.args)
        trace = self.trace_for(forward, cotangent.sort)
        return [
            (arguments[given], make(Kind.CALL, given.sort, (cotangent, *call.args), (trace, which)))
            for which, given in enumerate(differentiable_inputs(forward))
        ]

    def _run(self, trace: Trace, arguments: Mapping[str, Any]) -> Any:
        forward, ours = self.forward(trace)
        if not differentiable_inputs(forward):
            raise DefinitionError(f"{self.of.name} has no gradient: its results vary with no float input")
        if len(float_results(forward)) > len(self._cotangents):
            raise DefinitionError(f"{self.of.name} has no gradient: an option changes the number of float results")
        for needed in forward.requirements:
            if not needed.implicit:
                trace.requirements.append(Requirement(substitute(needed.condition, ours), needed.label))
        for dy, result in zip(trace.variables, float_results(forward), strict=False):
            fits = same_shape(Expr(dy), Expr(substitute(result, ours)))
            trace.requirements.append(Requirement(fits.term, f"{dy} has the shape of {self.of.name}'s result"))
        with recording(Recorder(trace, trace.promises)):
            return self._body(trace, arguments)

    def _body(self, trace: Trace, arguments: Mapping[str, Any]) -> Any:
        return self._call_function(arguments)

    def _fill(self, trace: Trace) -> None:
        super()._fill(trace)
        inputs = differentiable_inputs(self.forward(trace)[0])
        if [result.sort for result in trace.results] != [given.sort for given in inputs]:
            names = ", ".join(given.payload for given in inputs)
            raise DefinitionError(f"{self.name} must return one float gradient for each of: {names}")


class DerivedGradient(Gradient):
    def __init__(self, of: Operator) -> None:
        super().__init__(of, of.function)
        self.name = f"{of.name}_grad"
        self.__doc__ = f"The gradient of {of.name}, derived from its term."

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return (*self._cotangents, *self.of.parameters)

    def _body(self, trace: Trace, arguments: Mapping[str, Any]) -> Any:
        forward, ours = self.forward(trace)
        results = [substitute(result, ours) for result in float_results(forward)]
        inputs = [ours[given] for given in differentiable_inputs(forward)]
        found = adjoints(list(zip(results, trace.variables, strict=False)), inputs)
        return Expr(found[0]) if len(found) == 1 else tuple(map(Expr, found))


def same_shape(dy: Expr, result: Expr) -> Expr:
    if result.term.sort.is_tensor:
        return dy.shape == result.shape
    return (dy.len == result.len) & for_all(result.len, lambda k: dy[k].shape == result[k].shape)


def gradient(of: Operator) -> Callable[[Callable[..., Any]], Gradient]:
    """Write an operator's gradient. It inherits the requirements, and that `dy` has the result's shape."""
    if not isinstance(of, Operator):
        raise DefinitionError(f"write @gradient(operator), with the operator in brackets, not {of!r}")

    def decorate(function: Callable[..., Any]) -> Gradient:
        written = Gradient(of, function)
        of.adopt(written)
        return written

    return decorate
