"""An imported operator: one translation for each choice of the arguments that are not tensors."""

import string
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from opsem.differential.cases import Case
from opsem.differential.generating.solver import formula
from opsem.differential.operators import ImportedOperator
from opsem.frontends.torch import spare
from opsem.frontends.torch.calls import Form, named
from opsem.frontends.torch.comparison import Comparison
from opsem.frontends.torch.probed import MOST_VARIED, Option, Probed, Weight, other_value, require_choices
from opsem.frontends.torch.references import Reference
from opsem.frontends.torch.signatures import parameter_for
from opsem.frontends.torch.state import State
from opsem.frontends.torch.tracing import Wrapped, exported, quietly, refusal
from opsem.frontends.torch.translation import Translation
from opsem.frontends.torch.widening import name_of_dtype
from opsem.spec import DefinitionError, Expr, Gradient, Operator
from opsem.spec.expr import lift
from opsem.spec.nesting import recursing
from opsem.spec.parameters import Parameter
from opsem.spec.primitives import FLOAT_DTYPES
from opsem.spec.simplify import rewrite
from opsem.spec.sorts import INT
from opsem.spec.terms import substitute, variable
from opsem.spec.traces import Requirement, Trace

_BATCH = 13
"""Stands in for a batch of one while tracing."""
_LONGEST_SORT = 256
"""The longest axis that gets a bound beside a sort, as that compares every pair of elements."""


@dataclass(frozen=True)
class _Variant:
    comparison: Comparison
    requirements: list[Requirement]

    @property
    def translation(self) -> Translation:
        return self.comparison.translation


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        if not value.numel() or value.is_complex() or value.is_sparse:
            raise DefinitionError(f"the example of {name} is empty, complex or sparse: pass a dense one with elements")
        return value.detach() if value.is_meta else value.detach().cpu().contiguous()
    if isinstance(value, np.ndarray | np.generic):
        return _plain(name, torch.as_tensor(value) if value.ndim else value.item())
    if isinstance(value, list | tuple) and all(isinstance(element, int | float) for element in value):
        return tuple(value)
    if value is None or isinstance(value, int | float | str):
        return value
    raise DefinitionError(
        f"the example of {name} is a {type(value).__name__}, but an argument is a tensor, a number, a string, None "
        "or a tuple of numbers: wrap the reference in a lambda that takes only those"
    )


def _named(name: str, function: Callable[..., Any], values: Sequence[Any]) -> dict[str, Any]:
    try:
        return {key: _plain(key, value) for key, value in named(function, values, {}).items()}
    except TypeError as error:
        raise DefinitionError(f"the {len(values)} example arguments do not fit {name}: {error}") from None


def _with_a_batch(tensors: Mapping[str, Any]) -> dict[str, tuple[int, ...]] | None:
    """A first axis of 1 is a batch of one in the first tensor, and in those beside it that have no other 1."""
    shapes = {name: tuple(x.shape) for name, x in tensors.items()}
    first = next(iter(shapes))
    batched = [k for k, shape in shapes.items() if shape[:1] == (1,) and (k == first or min(shape[1:], default=1) > 1)]
    return shapes | {name: (_BATCH, *shapes[name][1:]) for name in batched} if first in batched else None


class Imported(ImportedOperator):
    def __init__(self, reference: Callable[..., Any], given: Any, also: Mapping[str, Sequence[Any]]) -> None:
        if isinstance(reference, type) or not callable(reference):
            raise DefinitionError(f"from_torch takes a function or a module that is constructed, not {reference!r:.60}")
        super().__init__(self._run)
        spare.start()
        self.reference, self.also, self._state = reference, also, State(reference)
        given = given if isinstance(given, list | tuple) else [given]
        places = [x.device for x in given if isinstance(x, torch.Tensor) and x.device.type not in ("cpu", "meta")]
        self.device = next(iter(places), self._state.device)
        """Where the example or the weights are, unless that is the CPU."""
        self.name = getattr(reference, "__name__", type(reference).__name__).replace("<lambda>", "reference")
        self.examples = _named(self.name, reference, given)
        self.tensors = {name: x for name, x in self.examples.items() if isinstance(x, torch.Tensor)}
        if not self.tensors:
            raise DefinitionError(f"the example arguments of {self.name} hold no tensor")
        held = [*Wrapped(reference, ()).parameters()]
        floats = [x.dtype for x in (*self.tensors.values(), *held) if name_of_dtype(x.dtype) in FLOAT_DTYPES]
        self.dtype = next(iter(floats), torch.float32)
        self._variants: dict[tuple[Any, ...], _Variant] = {}
        self._first = self._variant({})
        self.parameters = self._parameters()
        self.__doc__ = f"Imported from PyTorch as {self.domain}."
        self.traces()

    def __reduce__(self) -> tuple[Any, ...]:
        return Imported, (self.reference, [*self.examples.values()], self.also)

    def _parameters(self) -> tuple[Parameter, ...]:
        choices = {name: [] if name in self.tensors else [value] for name, value in self.examples.items()}
        require_choices(self.also, self.examples, DefinitionError)
        for name, values in self.also.items():
            choices[name] += [_plain(name, value) for value in values]
            for value in choices[name]:
                self._variant({name: value})
        free = [(k, v) for k, v in self.examples.items() if type(v) in (bool, float) and k not in self.also]
        for name, value in free[:MOST_VARIED]:  # or a kernel that ignores one would pass
            other = other_value(value)
            with suppress(DefinitionError):
                if self._variant({name: other}).translation.changed == self._first.translation.changed:
                    choices[name].append(other)
        weights = {k: w for variant in self._variants.values() for k, w in variant.translation.weights.items()}
        return (
            *[
                parameter_for(name, self.tensors[name], choices=tuple(values))
                if name in self.tensors
                else Option(name, None, tuple(dict.fromkeys(values)))
                for name, values in choices.items()
            ],
            *[parameter_for(name, w, default=Weight(w), keyword_only=True) for name, w in weights.items()],
        )

    def _variant(self, options: Mapping[str, Any]) -> _Variant:
        arguments = {**self.examples, **options}
        tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
        key = tuple(name in tensors or repr(value) for name, value in arguments.items())
        if key not in self._variants:
            module = Wrapped(self.reference, [*arguments.values()])
            if shapes := _with_a_batch(tensors):
                with suppress(DefinitionError):
                    self._variants[key] = self._traced(module, arguments, shapes)
            if key not in self._variants:
                self._variants[key] = self._traced(module, arguments, {name: x.shape for name, x in tensors.items()})
        return self._variants[key]

    def _traced(self, module: Wrapped, arguments: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> _Variant:
        tensors = {name: arguments[name] for name in shapes}
        with FakeTensorMode():  # the example may not fit in memory
            blanks = [torch.empty(shapes[name], dtype=x.dtype) for name, x in tensors.items()]
        with self._state.in_place():
            translation = Translation(self.name, exported(self.name, module, blanks), tensors, self.dtype)
            translation.casts = self._casts(module, translation)
        reference = Reference(self.reference, Form(tuple(arguments)), arguments, self._state)
        reference.changed, reference.left = translation.changed, translation.left
        reference.restless = [id(x) for x in self._state.tensors if not isinstance(x, torch.nn.Parameter)]
        comparison = Comparison(reference, translation, {k: v for k, v in arguments.items() if k not in tensors})
        requirements = comparison.requirements(tensors)
        claims = [*comparison.frame.solver.constraints, *[needed.condition for needed in requirements]]
        if not all(formula(claim)(comparison.example) for claim in claims):
            raise refusal(self.name, "what was traced does not hold at the sizes of the example", "")
        return _Variant(comparison, requirements)

    def _casts(self, module: Wrapped, translation: Translation) -> list[str | None]:
        """A result's dtype is its own if it stays as it is while the arguments take another."""
        traced = [node.meta["val"].dtype for node in translation.outputs]
        for other in (torch.float16 if self.dtype is torch.bfloat16 else torch.bfloat16, torch.float64):

            def blank(x: Any, other: Any = other) -> Any:
                return torch.empty(x.shape, dtype=other if x.dtype is self.dtype else x.dtype)

            with suppress(Exception), quietly(), FakeTensorMode(allow_non_fake_inputs=True):
                state = {name: blank(x) for name, x in (*module.named_parameters(), *module.named_buffers())}
                given = {name: blank(x) for name, x in translation.examples.items()}
                found = translation.results_of(lambda *xs, s=state: torch.func.functional_call(module, s, xs), given)
                return [name_of_dtype(a) if a is b.dtype else None for a, b in zip(traced, found, strict=True)]
        return [None if dtype is self.dtype else name_of_dtype(dtype) for dtype in traced]

    def _run(self, trace: Trace, arguments: Mapping[str, Any]) -> Any:
        variant = self._variant(trace.options)
        theirs = variant.translation.trace()
        for stray in {given.payload for given in theirs.variables} - arguments.keys():
            raise refusal(self.name, f"with {dict(trace.options)} it reads {stray}: name those values in also=", "")
        ours = {given: arguments[given.payload].term for given in theirs.variables}
        for parameter in self.parameters:
            if isinstance(weight := parameter.default, Weight) and parameter.name not in variant.translation.weights:
                fits = arguments[parameter.name].shape == [*weight.array.shape]
                trace.requirements.append(Requirement(fits.term, "the size is fixed"))
        stated = [needed for needed in (*theirs.requirements, *variant.requirements) if not needed.implicit]
        trace.requirements += [Requirement(substitute(needed.condition, ours), needed.label) for needed in stated]
        results = [Expr(substitute(result, ours)) for result in theirs.results]
        return tuple(results) if theirs.is_tuple else results[0]

    @cached_property
    def for_checks(self) -> Probed:
        return _Checked(self)

    def bounding(self, case: Case) -> Operator | None:
        """This operator or its gradient, if the bound of its formula comes quickly."""
        options = {name: case.arguments[name] for name in self.examples}
        translation = self._variant({k: v for k, v in options.items() if not isinstance(v, np.ndarray)}).translation
        is_gradient = isinstance(case.op, Gradient)
        is_long_sort = translation.sorts and any(max(x.shape, default=0) > _LONGEST_SORT for _, x in case.tensors())
        if is_long_sort or not translation.is_short(is_gradient):
            return None
        return self.gradient if is_gradient else self

    @cached_property
    def _detached(self) -> list[str]:
        return self._first.comparison.detached()

    @property
    def gradient(self) -> Gradient:
        for name in self._detached:
            reason = f"for {name}, autograd does not give the derivative of the formula, as with detach()"
            raise refusal(f"the gradient of {self.name}", reason, "")
        return super().gradient

    @cached_property
    @recursing
    def domain(self) -> str:
        """The arguments in a line. Sizes that have to agree have one letter."""
        translation, letters = self._first.translation, iter(string.ascii_letters)
        names = (letter for letter in letters if letter not in self.examples)
        sizes = {axis: variable(next(names), INT) for axis in sorted(translation.least, key=[*translation.axes].index)}
        symbols = {given.payload: given for given in translation.trace().variables}

        def shown(parameter: Parameter) -> str:
            if parameter.type is None:
                return f"{parameter.name}={' or '.join(map(repr, parameter.choices))}"
            own = [
                Expr(axis) if axis in sizes else size
                for axis, size in translation.axes.items()
                if symbols[parameter.name] in axis.free
            ]
            shape = ", ".join(str(rewrite(lift(size), sizes)) for size in own)
            return f"{parameter.name}[{shape}]" + " or None" * len(parameter.choices)

        claims = [str(rewrite(needed.condition, sizes)) for needed in self._first.requirements]
        claims = [claim for claim in claims if claim != "True"]
        arguments = ", ".join(shown(parameter) for parameter in self.parameters if not parameter.keyword_only)
        return f"{self.name}({arguments})" + f" with {', '.join(claims)}" * bool(claims)

    def __repr__(self) -> str:
        return f"<operator {self.domain}>"


class _Checked(Probed):
    """An import as checks see it. Its ranks and Python integers stay, and its formula bounds single elements."""

    is_strict = True

    def __init__(self, whole: Imported) -> None:
        example = {name: x.detach() if name in whole.tensors else x for name, x in whole.examples.items()}
        super().__init__(whole.reference, Form(tuple(example)), example, whole.also, whole._state, empties=True)
        self._whole, self.target, self.device, self._integers = whole, whole.target, whole.device, []
        self.weights = {k: x for variant in whole._variants.values() for k, x in variant.translation.held_as.items()}
        self.parameters = whole.parameters
        self._has_probes = whole._first.translation.is_short(False) and self._first.is_polynomial()

    def _bounding(self, case: Case) -> Operator | None:
        return self._whole.bounding(case)

    @property
    def gradient(self) -> Gradient:
        self._whole.gradient  # noqa: B018  (it is refused if autograd does not follow the formula)
        return super().gradient
