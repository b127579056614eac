"""An imported operator: one translation for each choice of the arguments that are not tensors."""

from __future__ import annotations

import inspect
import math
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
from opsem.differential.dtypes import is_half
from opsem.differential.generating.solver import formula
from opsem.differential.judging.references import HasReference
from opsem.differential.operators import ImportedOperator
from opsem.frontends.torch import dry_runs, surrogates
from opsem.frontends.torch.comparison import Comparison, as_array
from opsem.frontends.torch.domains import Widened, widened
from opsem.frontends.torch.modules import Following, buffers_kept, is_neutral
from opsem.frontends.torch.oracle import TorchOracle
from opsem.frontends.torch.references import Reference
from opsem.frontends.torch.rules.indexing import IMPLIED
from opsem.frontends.torch.rules.orders import RANKED
from opsem.frontends.torch.state import State
from opsem.frontends.torch.tracing import Wrapped, exported, quietly, refusal
from opsem.frontends.torch.translation import Translation, name_of_dtype, parameter_for
from opsem.reference.dtypes import Array
from opsem.spec import DefinitionError, Expr, Gradient
from opsem.spec.expr import lift
from opsem.spec.nesting import recursing
from opsem.spec.parameters import Parameter
from opsem.spec.simplify import rewrite, simplify
from opsem.spec.sorts import INT
from opsem.spec.terms import Term, substitute, variable
from opsem.spec.traces import Requirement, Trace
from opsem.spec.words import FLOAT_DTYPES

_BATCH = 13
"""Stands in for a batch of one while tracing."""
_MOST_VARIED = 3
"""Each argument that is varied unasked doubles the traces."""
_LONGEST_SORT = 256
"""The longest axis that gets a bound beside a sort, as that compares every pair of elements."""


class Weight:
    """The default of a parameter that the reference holds. Like a list, it takes the dtype of the other arguments."""

    def __init__(self, tensor: Any) -> None:
        self.array = as_array(tensor).copy()

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.array(self.array, dtype, copy=copy)

    def __repr__(self) -> str:
        return "as imported"


class Option(Parameter):
    """A Python value, which tracing puts into the formula. Any other of its type is traced when it is first given."""

    def is_choice(self, value: Any) -> bool:
        kinds = {type(choice) for choice in self.choices}
        return type(value) in kinds or (type(value) is int and float in kinds)


@dataclass(frozen=True)
class _Variant:
    comparison: Comparison
    requirements: list[Requirement]

    @property
    def translation(self) -> Translation:
        return self.comparison.translation

    @cached_property
    def widened(self) -> Widened:
        return widened(self.comparison, self.requirements)


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        if not value.numel() or value.is_complex() or value.is_sparse:
            raise DefinitionError(f"the example of {name} is empty, complex or sparse: pass a dense one with entries")
        return value.detach() if value.is_meta else value.detach().cpu().contiguous()
    if isinstance(value, np.ndarray | np.generic):
        return _plain(name, torch.as_tensor(value) if value.ndim else value.item())
    if isinstance(value, list | tuple) and all(isinstance(entry, int | float) for entry in value):
        return tuple(value)
    if value is None or isinstance(value, int | float | str):
        return value
    raise DefinitionError(
        f"the example of {name} is a {type(value).__name__}, but an argument is a tensor, a number, a string, None "
        "or a tuple of numbers: wrap the reference in a lambda that takes only those"
    )


def _named(name: str, function: Callable[..., Any], values: Sequence[Any]) -> dict[str, Any]:
    """A function written in C, or one that takes *args, gets the names x, x1, x2."""
    names: list[str] = []
    with suppress(ValueError):
        signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
        try:
            signature.bind(*values)
        except TypeError as error:
            raise DefinitionError(f"the {len(values)} example arguments do not fit {name}: {error}") from None
        names = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names += [f"x{k or ''}" for k in range(len(names), len(values))]
    return {key: _plain(key, value) for key, value in zip(names, values, strict=False)}


def _with_a_batch(tensors: Mapping[str, Any]) -> dict[str, tuple[int, ...]] | None:
    """A first axis of 1 is a batch of one in the first tensor, and in those beside it that have no other 1."""
    shapes = {name: tuple(x.shape) for name, x in tensors.items()}
    first = next(iter(shapes))
    batched = [k for k, shape in shapes.items() if shape[:1] == (1,) and (k == first or min(shape[1:], default=1) > 1)]
    return shapes | {name: (_BATCH, *shapes[name][1:]) for name in batched} if first in batched else None


class Imported(ImportedOperator, HasReference):
    def __init__(self, reference: Callable[..., Any], given: Any, also: Mapping[str, Sequence[Any]]) -> None:
        if isinstance(reference, type) or not callable(reference):
            raise DefinitionError(f"from_torch takes a function or a module that is constructed, not {reference!r:.60}")
        super().__init__(self._run)
        dry_runs.start()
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
        for name, values in self.also.items():
            if name not in choices or not isinstance(values, list | tuple):
                raise DefinitionError(f"also: it takes a list for any of {', '.join(choices)}, not {name}={values!r}")
            if any(isinstance(v, torch.Tensor) or (name in self.tensors and v is not None) for v in values):
                raise DefinitionError(f"also: for an optional tensor, put it in the example and write {name!r}: [None]")
            choices[name] += [_plain(name, value) for value in values]
            for value in choices[name]:
                self._variant({name: value})
        free = [(k, v) for k, v in self.examples.items() if type(v) in (bool, float) and k not in self.also]
        for name, value in free[:_MOST_VARIED]:  # or a kernel that ignores one would pass
            other = not value if type(value) is bool else value / 2 if math.isfinite(value) else value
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
        dry_runner = dry_runs.DryRunner(self.reference, [*arguments.values()])
        comparison = Comparison(Reference(module, self._state, translation, dry_runner))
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
        stated = [needed for needed in self._requirements(variant) if not needed.implicit]
        trace.requirements += [Requirement(substitute(needed.condition, ours), needed.label) for needed in stated]
        results = [Expr(substitute(result, ours)) for result in self._results(variant)]
        return tuple(results) if theirs.is_tuple else results[0]

    def _requirements(self, variant: _Variant) -> Sequence[Requirement]:
        return [*variant.translation.trace().requirements, *variant.requirements]

    def _results(self, variant: _Variant) -> Sequence[Term]:
        return variant.translation.trace().results

    @cached_property
    def for_checks(self) -> ImportedOperator:
        return _Checked(self)

    @property
    def example_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(x.shape) for name, x in self.tensors.items()}

    @property
    def multiplies_matrices(self) -> bool:
        return surrogates.multiplies_matrices(self._first.translation)

    @property
    def gaps(self) -> list[str]:
        weights = self._first.translation.weights
        if neutral := [name for name, x in weights.items() if is_neutral(x) and "constant" not in name]:
            listed = ", ".join(neutral[:4]) + f" and {len(neutral) - 4} more" * (len(neutral) > 4)
            unseen = [f"a kernel that leaves out weights of all ones or zeros ({listed}): give them other values first"]
        return [f"other arguments than {self.for_checks.domain}", *(unseen if neutral else [])]

    def oracle(self, case: Case, precision: str) -> TorchOracle:
        options = {name: case.arguments[name] for name in self.examples}
        variant = self._variant({name: value for name, value in options.items() if not isinstance(value, np.ndarray)})
        is_gradient = isinstance(case.op, Gradient)
        bounding = None
        is_long_sort = variant.translation.sorts and any(
            max(x.shape, default=0) > _LONGEST_SORT for _, x in case.tensors()
        )
        if surrogates.is_short(variant.translation, is_gradient) and not is_long_sort:
            bounding = self._whole.gradient if is_gradient else self._whole
        return TorchOracle(case, precision, variant.comparison.reference, bounding)

    @property
    def _whole(self) -> Imported:
        """The operator that has the formula and all that it requires."""
        return self

    @cached_property
    def _slopes(self) -> dict[str, bool | None]:
        return self._first.comparison.slopes()

    @property
    def gradient(self) -> Gradient:
        for name in [name for name, agrees in self._slopes.items() if agrees is False]:
            reason = f"for {name}, autograd does not give the derivative of the formula, as with detach()"
            raise refusal(f"the gradient of {self.name}", reason, "")
        return super().gradient

    def as_kernel(self, *args: Any) -> Any:
        """The reference, returning every result and changing nothing."""
        given = dict(zip(self.examples, args, strict=True))
        tensors = {name: x for name, x in given.items() if isinstance(x, torch.Tensor)}
        variant = self._variant({name: value for name, value in given.items() if name not in tensors})
        module, translation = variant.comparison.reference.module, variant.translation
        tensors |= {name: tensors[name].clone() for name in translation.changed}
        with buffers_kept(module):
            results = translation.results_of(Following(module), tensors)
        return tuple(results) if translation.is_tuple else results[0]

    def example_for(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The options from which the command line can import the reference again, to replay these arguments."""
        tensors = {name: x for name, x in self.tensors.items() if arguments[name] is not None}
        return {
            "shapes": [{name: [*x.shape] for name, x in tensors.items()}],
            "dtype_of": {name: name_of_dtype(x.dtype) for name, x in tensors.items()},
            "fixed": {name: arguments[name] for name in self.examples if name not in tensors},
            "library": "torch",
        }

    @cached_property
    def domain(self) -> str:
        return self._described(self._first.requirements, [])

    @recursing
    def _described(self, requirements: Sequence[Requirement], freed: Sequence[Sequence[Term]]) -> str:
        """The arguments in a line. Sizes that have to agree have one letter."""
        translation, letters = self._first.translation, iter(string.ascii_letters)
        names = (letter for letter in letters if letter not in self.examples)
        sizes = {axis: variable(next(names), INT) for axis in sorted(translation.least, key=[*translation.axes].index)}
        for axes in freed:
            sizes |= dict.fromkeys(axes, variable(next(names), INT))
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

        claims = [str(rewrite(needed.condition, sizes)) for needed in requirements]
        claims = [claim for claim in claims if claim != "True"]
        arguments = ", ".join(shown(parameter) for parameter in self.parameters if not parameter.keyword_only)
        return f"{self.name}({arguments})" + f" with {', '.join(claims)}" * bool(claims)

    def __repr__(self) -> str:
        return f"<operator {self.domain}>"

    def usual_options(self, asked: Mapping[str, Any], is_gradient: bool) -> dict[str, Any]:
        usual = {"dtypes": [name_of_dtype(self.dtype)], "library": "torch", **self._usual_cases()}
        if self.device is not None and asked.get("library", "torch") == "torch":
            usual["device"] = str(self.device)
        first, dtype_of = self._first.translation, self._own_dtypes(asked)
        if not is_gradient:
            results = [name_of_dtype(node.meta["val"].dtype) for node in first.outputs]
            dtype_of |= {f"out[{k}]": dtype for k, dtype in enumerate(results) if "float8" in dtype}
            usual["overwrites"] = [name for name in first.changed if name not in first.left]
            usual["inplace"] = [*[None] * (len(results) - len(first.left)), *first.left] if first.left else []
        passed = (*asked.get("vary", ()), *asked.get("fixed", ()))
        no_grad = [p.name for p in self.parameters if p.keyword_only and p.name not in passed]
        if is_gradient or asked.get("gradients"):
            no_grad += [name for name, agrees in self._slopes.items() if agrees is None]
        joined = {
            "dtype_of": dtype_of | dict(asked.get("dtype_of", {})),
            "no_grad": [*asked.get("no_grad", ()), *no_grad],
        }
        return {**usual, **asked, **joined}

    def _own_dtypes(self, asked: Mapping[str, Any]) -> dict[str, str]:
        """The tensors that do not take the dtype under test."""
        main, weights = name_of_dtype(self.dtype), self._first.translation.weights
        given = {name: name_of_dtype(x.dtype) for name, x in self.tensors.items()}
        own = {name: dtype for name, dtype in given.items() if dtype not in (main, "int64", "bool")}
        if any(map(is_half, asked.get("dtypes", [main]))):  # the kernel may or may not have rounded its weights
            own |= {name: "float32" for name, weight in weights.items() if weight.dtype is torch.float32}
        return {} if "index_dtypes" in asked and all("int" in dtype for dtype in own.values()) else own

    def _usual_cases(self) -> dict[str, Any]:
        """The limits that the reference sets on layout."""
        return {} if self._takes_any_layout else {"layouts": ["contiguous"]}

    @cached_property
    def _takes_any_layout(self) -> bool:
        return self._first.comparison.takes_any_layout()


class _Checked(Imported):
    """An import as checks see it: for every size that its reference takes, and with a surrogate for a long formula."""

    def __init__(self, whole: Imported) -> None:
        vars(self).update(vars(whole))
        vars(self).pop("domain", None)
        self._traces, self._unfinished, self._gradient, self._of = {}, {}, None, whole

    @property
    def _whole(self) -> Imported:
        return self._of

    @property
    def for_checks(self) -> ImportedOperator:
        return self

    @cached_property
    def domain(self) -> str:
        return self._described(*self._first.widened)

    def _requirements(self, variant: _Variant) -> Sequence[Requirement]:
        own, wider = variant.translation.trace().requirements, variant.widened
        kept = [
            needed
            for needed in own
            if needed.label not in (RANKED, IMPLIED) and not wider.frees(simplify(needed.condition))
        ]
        return [*kept, *wider.requirements]

    def _results(self, variant: _Variant) -> Sequence[Term]:
        translation = variant.translation
        is_whole = surrogates.is_short(translation, is_gradient=True) and not translation.sorts
        return translation.trace().results if is_whole else surrogates.surrogate(translation)
