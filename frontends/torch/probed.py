"""A PyTorch reference as an operator for checks. Probing gives its domain, and it is its own oracle."""

import copy
import math
import operator
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
import torch

from opsem.differential.cases import Case
from opsem.differential.dtypes import is_float, is_half
from opsem.differential.errors import UsageError
from opsem.differential.judging.references import HasReference
from opsem.differential.operators import ProbedOperator
from opsem.differential.probing.description import Description
from opsem.differential.probing.probes import Axis, is_integers
from opsem.differential.probing.surveys import Refusal, Survey
from opsem.differential.probing.switches import limiting_value, modes, off_value, other_branch
from opsem.differential.probing.wording import Wording
from opsem.differential.reporting.snippets import name_of as name_of_function
from opsem.differential.running.libraries import Adapter
from opsem.frontends.torch import spare
from opsem.frontends.torch.calls import Flattened, Form
from opsem.frontends.torch.hard_cases import HardCases
from opsem.frontends.torch.modules import Following, is_neutral
from opsem.frontends.torch.oracle import TorchOracle
from opsem.frontends.torch.references import Reference, as_arrays
from opsem.frontends.torch.rounding import Family, family_of, name_of
from opsem.frontends.torch.rules.values import Value, sort_of
from opsem.frontends.torch.signatures import parameter_for, typed
from opsem.frontends.torch.state import State
from opsem.frontends.torch.widening import as_array, name_of_dtype
from opsem.spec import Expr, Int, Operator, exp, join, maximum, require, sequence, sqrt, sum_over, tensor
from opsem.spec.expr import lift
from opsem.spec.parameters import Parameter, type_of
from opsem.spec.traces import Recorder, Trace, recording

MOST_VARIED = 3
"""Each flag or float that is varied doubles the variants."""
_AXIS_NAMES = ("dim", "axis")
_NAMES_ONE_OF_SEVERAL_AXES = re.compile(r"(dims?|axis|axes|perm)_?\d")
_SAVED_WHOLE = 256
"""The most integers of an example's tensor that a saved case lists. No more are needed to run the reference."""


class Weight:
    """The default of a parameter that the reference holds. Like a list, it takes the dtype of the other arguments."""

    def __init__(self, tensor: Any) -> None:
        self.array = as_array(tensor)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray[Any, Any]:
        return np.array(self.array, dtype, copy=copy)

    def __repr__(self) -> str:
        return "as imported"


class Option(Parameter):
    """A Python value that each variant fixes. Any other of its type makes a variant when it is first given."""

    def is_choice(self, value: Any) -> bool:
        kinds = {type(choice) for choice in self.choices}
        return type(value) in kinds or (type(value) is int and float in kinds)


def other_value(value: Any) -> Any:
    """For a flag or a float, so that a kernel cannot ignore it."""
    return not value if type(value) is bool else value / 2 if math.isfinite(value) else value


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)


def require_choices(also: Mapping[str, Any], example: Mapping[str, Any], error: type[Exception]) -> None:
    for name, values in also.items():
        if name not in example or not isinstance(values, list | tuple):
            raise error(f"also: it takes a list for any of {', '.join(example)}, not {name}={values!r}")
        is_tensor = isinstance(example[name], torch.Tensor)
        if any(isinstance(v, torch.Tensor) or (is_tensor and v is not None) for v in values):
            raise error(f"also: for an optional tensor, put it in the example and write {name!r}: [None]")


class Probed(ProbedOperator, HasReference):
    """`example` has a value for each name of the form, and `also` further values for some.

    `stated` names the arguments that the user's options see to, and with `empties` any axis may be 0.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        form: Form,
        example: Mapping[str, Any],
        also: Mapping[str, Sequence[Any]],
        state: State,
        stated: Collection[str] = (),
        empties: bool = False,
    ) -> None:
        super().__init__(self._run)
        spare.start()
        require_choices(also, example, UsageError)
        self.reference, self.form, self.also, self._stated, self._empties = function, form, also, stated, empties
        self.name = name_of_function(function).replace("<lambda>", "reference")
        self._tensors = {name: x for name, x in example.items() if isinstance(x, torch.Tensor)}
        if not self._tensors:
            raise UsageError(f"example: the arguments of {self.name} hold no tensor")
        places = [x.device for x in self._tensors.values() if x.device.type not in ("cpu", "meta")]
        self.device = next(iter(places), state.device)
        self.example, self._example, self._state = as_arrays(example), example, state
        self.has_values = not any(x.is_meta for x in self._tensors.values())
        self.weights: Mapping[str, torch.Tensor] = {}
        """The reference's own tensors that are keyword parameters."""
        self.unchecked: Sequence[str] = ()
        """Those whose gradients are asked for, but that the kernel has no parameter for."""
        self._refusal: Refusal | None = None
        self._surveys: dict[Any, tuple[Reference, Survey]] = {}

    @cached_property
    def _naturals(self) -> list[str]:
        """A negative one is no size: it names an axis, or stands for none."""
        sizes = [name for name, x in self.example.items() if type(x) is int and x >= 0 and name not in self.also]
        return [name for name in sizes if name not in self._axes]

    @cached_property
    def _integers(self) -> list[str]:
        """Those that vary as sizes do. The others are flags."""
        prober = self.survey.prober
        return [name for name in self._naturals if Axis(name) in prober.given or name in prober.structures]

    @cached_property
    def _switches(self) -> dict[str, int]:
        """The integers of which a negative value stands for no limit, each with a value that sets one."""
        prober, known = self.survey.prober, {*self.also, *self._axes, *self.survey.prober.structures}
        names = [name for name, x in self.example.items() if type(x) is int and name not in (*known, *self._flags)]
        found = {name: limit for name in names if not self.is_strict and (limit := limiting_value(prober, name))}
        return dict([*found.items()][:MOST_VARIED])

    @property
    def _flags(self) -> list[str]:
        return [name for name in self._naturals if name not in self._integers]

    @cached_property
    def _axes(self) -> dict[str, list[int]]:
        """For an integer that names an axis of the first tensor: its other spelling, and the first two and the last.

        Of several, only the first changes, so that no two are ever the same.
        """
        rank = next(iter(self._tensors.values())).ndim
        given = {name: x for name, x in self.example.items() if type(x) is int and -rank <= x < rank}
        spelt = {name: x + rank if x < 0 else x - rank for name, x in given.items() if name not in self.also}
        found = {name: [spelt[name], 0, min(1, rank - 1), -1] for name in spelt if name in _AXIS_NAMES}
        several = [name for name in spelt if _NAMES_ONE_OF_SEVERAL_AXES.fullmatch(name)]
        unused = sorted({*range(rank)} - {given[name] % rank for name in several})
        return found | {name: [] if k else [spelt[name], *unused[:1]] for k, name in enumerate(several)}

    def _surveyed(self, options: Mapping[str, Any]) -> tuple[Reference, Survey]:
        """Flags and floats share one survey. Any other choice may change the domain."""
        own = {name: x for name, x in options.items() if type(x) not in (bool, float) and x is not self.example[name]}
        own = {name: x for name, x in own.items() if x is None or x != self.example[name]}
        if (key := repr(own)) not in self._surveys:
            reference = Reference(self.reference, self.form, {**self._example, **own}, self._state)
            reference.held, widens = self.weights, not self.is_strict
            example = {**self.example, **own}
            switched = [name for name in own if name in self._switches]
            varied = [*(self._integers if own else self._naturals), *switched]
            integers = [name for name in example if name in varied and example[name] >= 0]
            survey = partial(Survey, reference, example, integers, widens, self._empties, self._stated)
            try:
                self._surveys[key] = reference, survey(self._refusal)
            except UsageError:
                if not switched and own.keys().isdisjoint(self._flags if own else ()):
                    raise
                self._surveys[key] = reference, survey(None)  # the kernel refuses these cases, which the report lists
        return self._surveys[key]

    def _variant(self, options: Mapping[str, Any]) -> tuple[Reference, Survey]:
        """An integer that is off in the example is on wherever the options do not fix it."""
        on = {name: limit for name, limit in self._switches.items() if self.example[name] < 0}
        return self._surveyed({**on, **options})

    @property
    def _first(self) -> Reference:
        return self._surveyed({})[0]

    @property
    def survey(self) -> Survey:
        return self._surveyed({})[1]

    @property
    def description(self) -> Description:
        return self.survey.description

    def _choices(self) -> dict[str, list[Any]]:
        choices = {name: [] if name in self._tensors else [value] for name, value in self.example.items()}
        choices |= {name: [*choices[name], *values] for name, values in self.also.items()}
        prober, usual = self.survey.prober, self.survey.usual

        def taken(name: str, values: Sequence[int]) -> list[int]:
            return [x for x in values if prober.accepted(prober.arguments(prober.base, {name: x}))]

        free = [(k, v) for k, v in self.example.items() if type(v) in (bool, float) and k not in self.also]
        for name, value in free[:MOST_VARIED]:
            other = other_value(value) if value or type(value) is bool else 0.25
            arguments = prober.arguments(prober.base, {name: other})
            run = prober.accepted(arguments)
            if run and run.dtypes == usual.dtypes and self._first.is_repeatable(arguments, run):
                choices[name].append(other)
        branches = [(name, other_branch(prober, name)) for name, value in free if type(value) is float]
        for name, other in [pair for pair in branches if pair[1] is not None][:MOST_VARIED]:
            choices[name].append(other)
        for name in self._flags[:MOST_VARIED]:
            choices[name] += taken(name, modes(prober, name))
        choices |= {name: [] for name in self._integers}
        choices |= {name: [off_value(self.example[name])] for name in self._switches}
        for name, others in self._axes.items():
            choices[name] += taken(name, others)
        return choices

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        def parameter(name: str, choices: list[Any]) -> Parameter:
            if name in self._tensors:
                return parameter_for(name, self._tensors[name], choices=tuple(choices))
            if name in self._integers or name in self._switches:
                return Parameter(name, type_of(Int), tuple(choices))
            return Option(name, None, tuple(dict.fromkeys(choices)))

        weights = [parameter_for(name, w, default=Weight(w), keyword_only=True) for name, w in self.weights.items()]
        return (*[parameter(name, choices) for name, choices in self._choices().items()], *weights)

    def _run(self, trace: Trace, arguments: Mapping[str, Any]) -> Any:
        """Its results are never evaluated. They have the shapes and dtypes of the real ones, and a like arithmetic."""
        reference, survey = self._variant(trace.options)
        domain, prober = survey.description, survey.prober
        options = {name: x for name, x in trace.options.items() if x != prober.example[name]}
        with recording(Recorder(trace, trace.requirements)):
            sizes = domain.state(arguments, varies_ranks=not options)
            for name, weight in self.weights.items():
                require(arguments[name].shape == [*weight.shape], "the size is fixed")
            present = {name: x for name, x in {**self._tensors, **self.weights}.items() if name not in trace.options}
            floats = [arguments[name] for name, x in present.items() if x.is_floating_point()]
            summed = [sizes[axis] for axis in survey.axes.classes if axis in survey.axes.mixing and axis in sizes]
            element = self._element(reference, floats, summed)
            given = prober.arguments(prober.base, options)
            results = []
            for own, (dtype, fixed) in zip(survey.result_sizes(**options), _dtypes(reference, given), strict=True):
                shape: Any = [size if isinstance(size, int) else sizes.get(size, 1) for size in own]
                if own[:1] == [domain.batch] and domain.batch not in sizes:
                    shape = join(domain.batch_shape(arguments), shape[1:]) if own[1:] else domain.batch_shape(arguments)
                held = typed(Value([], lambda _: element).to(sort_of(dtype)), dtype, fixed)[[]]
                results.append(tensor(shape, lambda _, held=held: held))  # type: ignore[misc]
        return tuple(results) if reference.is_tuple or len(results) > 1 else results[0]

    def _element(self, reference: Reference, floats: Sequence[Expr], summed: Sequence[Expr]) -> Expr:
        """It tells the generator which sums to make long, and whether one operation may meet the extremes."""
        rounding = {f: n for f, n in reference.functions.items() if family_of(f) not in (Family.EXACT, Family.CAST)}
        has_exp = any(word in name_of(f) for f in rounding for word in ("exp", "softmax", "attention", "entropy"))
        is_single = sum(rounding.values()) < 2 and all(family_of(f) in _SINGLE for f in rounding)
        parts = [x[sequence(x.rank, lambda _: 0)] for x in floats] or [Expr(lift(1.0))]
        while len(parts) > 1:  # as a tree, which is not deep
            parts = [reduce(maximum if is_single else operator.add, parts[k : k + 2]) for k in range(0, len(parts), 2)]
        if is_single:
            return exp(parts[0]) if rounding else abs(parts[0])
        total = reduce(operator.add, [sum_over(size, lambda _: parts[0]) for size in summed], parts[0])
        return total if self._has_probes else exp(total) if has_exp else sqrt(total)

    _has_probes = False
    """Whether sums of whole numbers are judged exactly, which takes a formula."""

    def _bounding(self, case: Case) -> Operator | None:
        return None

    def oracle(self, case: Case, precision: str) -> TorchOracle:
        options = {
            p.name: case.arguments[p.name] for p in self.parameters if p.is_choice(case.arguments.get(p.name, self))
        }
        reference, survey = self._variant(options)
        return TorchOracle(case, precision, reference, self._bounding(case), survey)

    def within(self, refusal: Refusal) -> ProbedOperator | None:
        if self._refusal or self.is_strict:
            return None
        made = copy.copy(self)
        for name in ("_hard", "domain"):
            vars(made).pop(name, None)
        made._traces, made._unfinished, made._gradient, made._surveys, made._refusal = {}, {}, None, {}, refusal
        try:
            made.traces()
        except UsageError:  # it refuses the example, which the check goes on to say
            return None
        return made

    def cost(self, shapes: Mapping[str, Any]) -> float:
        return self.survey.cost(shapes) if shapes.keys() >= self._tensors.keys() else 0.0

    @cached_property
    def _hard(self) -> HardCases:
        return HardCases(self._first, self.survey, self._tensors)

    @property
    def fills(self) -> Sequence[str]:
        return () if self.is_strict else self._hard.fills

    def completed(self, arguments: dict[str, Any], fill: str) -> dict[str, Any]:
        return self._hard.completed(arguments, fill) if fill in self.fills else arguments

    def layouts_for(self, fill: str) -> Mapping[str, str]:
        return {} if self.is_strict else self._hard.layouts(fill)

    @property
    def contiguous(self) -> Sequence[str]:
        viewed = self._hard.contiguous
        return () if self.is_strict or len(viewed) == len(self._tensors) else viewed

    @property
    def operations(self) -> int:
        return sum(family_of(function) is not Family.EXACT for function in self._first.functions.elements())

    @property
    def multiplies_matrices(self) -> bool:
        if self.survey.scans_matrices:
            return True
        return any(family_of(each) is Family.PRODUCT or "attention" in name_of(each) for each in self._first.functions)

    @cached_property
    def domain(self) -> str:
        wording = Wording(self.description, self.example)

        def shown(p: Parameter) -> str:
            if p.name in self._tensors:
                return wording.shape(p.name) + " or None" * len(p.choices)
            if p.type is None:
                return f"{p.name}={' or '.join(map(repr, p.choices))}"
            size = str(wording.sizes.get(Axis(p.name), p.name))
            text = p.name if size == p.name else f"{p.name}={size}"
            return text + "".join(f" or {choice}" for choice in p.choices)

        arguments, claims = ", ".join(shown(p) for p in self.parameters if not p.keyword_only), [*wording.claims()]
        return f"{self.name}({arguments})" + f" with {', '.join(claims)}" * bool(claims)

    def account(self) -> list[str]:
        wording = Wording(self.description, self.example)
        varied = [self.domain, *wording.varied(), *([] if self.is_strict else self._hard.account())]
        fixed = [*wording.fixed(), *[p.name for p in self.parameters if p.type is None and len(p.choices) == 1]]
        if "the ranks" in fixed and any(self._variant(trace.options)[1].description.batch for trace in self.traces()):
            fixed[fixed.index("the ranks")] = "the ranks, with the example's options"
        fixed += [f"the layout of {name}" for name in self.contiguous]
        fixed += ["the weights"] * bool(self._state.tensors)
        lines = [f"varied: {line}" for line in varied] + [f"not varied: {'; '.join(fixed)}"] * bool(fixed)
        return ["the reference's result does not depend on its inputs"] * self.survey.is_constant + lines

    @property
    def gaps(self) -> list[str]:
        found = ["the buffers that the reference writes to, which are put back after each call"] * bool(
            self._first.restless
        )
        if neutral := [name for name, x in self._state.parameters.items() if is_neutral(x)]:
            advice = "give them other values first"
            found.append(f"a kernel that leaves out weights of all ones or zeros ({_listed(neutral)}): {advice}")
        if self.unchecked:
            advice = "make them arguments, or give opsem.check a module that has them"
            found.append(f"the gradients of weights ({_listed(self.unchecked)}): {advice}")
        return found

    def adapted(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        if self.is_strict or isinstance(kernel, Adapter):
            return kernel
        kernel = Following(kernel) if isinstance(kernel, torch.nn.Module) else kernel
        return (
            kernel if self.form.is_flat and self._first.is_flat and not self.weights else Flattened(kernel, self.form)
        )

    @property
    def left(self) -> Sequence[str]:
        return self._first.left

    def as_kernel(self, *args: Any, **weights: Any) -> Any:
        reference, given = self._first, dict(zip(self.form.names, args, strict=True))
        given |= {name: given[name].clone() for name in reference.changed if given[name] is not None}
        like = next((x for x in args if isinstance(x, torch.Tensor) and name_of_dtype(x.dtype) in _MAIN), None)
        moved = {id(x): x.to(like) for x in self._state.tensors if like is not None and x.dtype is reference.dtype}
        copies = {id(x): x.clone() for x in self._state.tensors if id(x) in reference.restless}
        with torch.no_grad():
            results = reference.results(given | weights, copies | moved)
        return tuple(results) if reference.is_tuple else results[0]

    def example_for(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        prober = self.survey.prober
        base = prober.arguments(prober.base)
        tensors = {name: base[name] for name in self._tensors if arguments[name] is not None}
        small = {name: x.tolist() for name, x in tensors.items() if is_integers(x) and x.size <= _SAVED_WHOLE}
        sizes = {name: base[name] for name in self._integers if arguments[name] >= 0}
        return {
            "shapes": [{name: [*x.shape] for name, x in tensors.items()}],
            "dtype_of": {name: name_of_dtype(self._tensors[name].dtype) for name in tensors},
            "fixed": {k: sizes.get(k, arguments[k]) for k in self.example if k not in tensors},
            "library": "torch",
            "values": small,
            "form": None if self.is_strict else repr((self.form.args, self.form.keywords, self.form.kinds)),
        }

    def usual_options(self, asked: Mapping[str, Any], is_gradient: bool) -> dict[str, Any]:
        reference, survey = self._first, self.survey
        usual: dict[str, Any] = {"dtypes": [name_of_dtype(reference.dtype)], "library": "torch"}
        if self._hard.contiguous and not self.contiguous:
            usual["layouts"] = ["contiguous"]
        if self.device is not None and asked.get("library", "torch") == "torch":
            usual["device"] = str(self.device)
        own = {name: name_of_dtype(x.dtype) for name, x in self._tensors.items() if x.dtype is not reference.dtype}
        dtype_of = {name: dtype for name, dtype in own.items() if dtype != "bool"}
        indices = [name for name in own if "int" in own[name]] if "index_dtypes" in asked else self._hard.indices
        dtype_of = {name: dtype for name, dtype in dtype_of.items() if name not in indices}
        if self._hard.indices:
            usual["index_dtypes"] = self._hard.index_dtypes[: 1 if self.is_strict else None]
        if any(
            map(is_half, asked.get("dtypes", usual["dtypes"]))
        ):  # the kernel may or may not have rounded its weights
            dtype_of |= {name: "float32" for name, weight in self.weights.items() if weight.dtype is torch.float32}
        if not is_gradient:
            results = survey.usual.dtypes
            dtype_of |= {f"out[{k}]": dtype for k, dtype in enumerate(results) if "float8" in dtype}
            usual["overwrites"] = [name for name in reference.changed if name not in reference.left]
            usual["inplace"] = (
                [*[None] * (len(results) - len(reference.left)), *reference.left] if reference.left else []
            )
        fixed = {name: self.example[name] for name in self.description.kept} | dict(asked.get("fixed", {}))
        if not self.is_strict:
            fixed = {name: as_array(weight) for name, weight in self.weights.items()} | fixed
        no_grad = [name for name in self.weights if name not in (*asked.get("vary", ()), *fixed)]
        if is_gradient or asked.get("gradients"):
            no_grad += self._without_gradient()
        joined = {
            "dtype_of": dtype_of | dict(asked.get("dtype_of", {})),
            "no_grad": [*asked.get("no_grad", ()), *no_grad],
        }
        return {**usual, **asked, **joined, "fixed": fixed}

    def _without_gradient(self) -> list[str]:
        """Those that autograd gives nothing for. If some of the example's require one, the others too."""
        reference, prober = self._first, self.survey.prober
        floats = [name for name in self._tensors if is_float(self.example[name].dtype)]
        asked = [name for name in floats if self._tensors[name].requires_grad] or floats
        asked = [name for name in asked if self._tensors[name].itemsize > 1]
        given = reference.tensors(prober.arguments(prober.base))
        try:
            found = reference.gradients(given, asked, lambda _, shape: np.ones(shape), reference.plain())
        except RuntimeError as error:
            raise UsageError(f"gradients: autograd fails on the reference: {str(error).strip():.300}") from None
        return [name for name in floats if name not in asked or found[asked.index(name)] is None]


_SINGLE = (Family.ADDITION, Family.SCALING, Family.FUNCTION)
_MAIN = ("float64", "float32", "float16", "bfloat16")


def _dtypes(reference: Reference, arguments: Mapping[str, Any]) -> list[tuple[torch.dtype, str | None]]:
    """For each result, with its name if it stays as it is while the arguments take another."""
    attempt = partial(reference.attempt, arguments, is_lazy=True)
    own, main = attempt().dtypes, name_of_dtype(reference.dtype)
    others = (torch.float16 if reference.dtype is torch.bfloat16 else torch.bfloat16, torch.float64)
    run = next(filter(None, (attempt(dtype=other) for other in others)), None)
    then = run.dtypes if run else [None if name == main else name for name in own]
    return [(getattr(torch, a), a if a == b else None) for a, b in zip(own, then, strict=True)]
