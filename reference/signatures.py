"""From the arguments of a call to a trace, a value for each of its variables, and their ranks."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import numpy as np

from opsem.reference import arguments
from opsem.reference.dtypes import VALUES, Array, DType, accepted_dtypes, default_dtype, dtype_name, is_values
from opsem.reference.plans import takes_with
from opsem.spec.adjoints import float_results
from opsem.spec.definitions import Definition
from opsem.spec.errors import DefinitionError, SpecError
from opsem.spec.gradients import Gradient
from opsem.spec.ranked import Layout, picks_axes
from opsem.spec.simplify import MOST_AXES, simplify
from opsem.spec.sorts import INDEX, REAL
from opsem.spec.terms import Term
from opsem.spec.traces import Trace


def bound(definition: Definition, args: tuple[Any, ...], options: Mapping[str, Any]) -> tuple[Signature, list[Any]]:
    """The signature of the trace that the options choose, and the arguments in the order of its variables."""
    plain = _without_options(definition)
    if plain and not options and len(args) == len(plain.trace.variables):
        return plain, list(args)
    try:
        given = definition.signature.bind(*args, **options)
        given.apply_defaults()
        named = {name: v.item() if isinstance(v, np.bool_ | np.str_) else v for name, v in given.arguments.items()}
        variant = definition.variant(named)
    except DefinitionError as error:
        raise SpecError(str(error)) from None
    except TypeError as error:
        raise SpecError(f"{error}; the parameters are {definition.signature}") from None
    trace = definition.trace(variant)
    return _signature(trace), [given.arguments[variable.payload] for variable in trace.variables]


@lru_cache(maxsize=1 << 10)
def _without_options(definition: Definition) -> Signature | None:
    has_options = any(parameter.choices or parameter.keyword_only for parameter in definition.parameters)
    return None if has_options else _signature(definition.trace())


class Signature:
    """How one trace takes its arguments."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self._takes, self._dtype = trace, accepted_dtypes(trace), default_dtype(trace)
        numbered, apart = list(enumerate(trace.variables)), _cast_cotangents(trace)
        converters = [arguments.floats if k in apart else arguments.CONVERTERS.get(v.sort) for k, v in numbered]
        self._plain = [(k, v.payload, converter) for k, v in numbered if (converter := converters[k])]
        self._functions = [(k, v) for k, v in numbered if v.sort.is_function]
        self._tensors = [(k, v.payload) for k, v in numbered if is_values(v) and k not in apart]
        self._reals = [(k, v.payload) for k, v in numbered if v.sort is REAL]
        self._fixers = [(k, fixer) for k, v in numbered if (fixer := _fixer(v, v in picks_axes(trace)))]

    def convert(self, values: list[Any]) -> DType:
        """Replace each argument by its value, and give the dtype of the value tensors."""
        for k, name, converter in self._plain:
            values[k] = converter(name, values[k])
        for k, given in self._functions:
            values[k] = arguments.function(self.trace, given, values[k])
        dtype = self._convert_tensors(values)
        for k, name in self._reals:
            values[k] = arguments.real(name, values[k], dtype)
        return dtype

    def _convert_tensors(self, values: list[Any]) -> DType:
        lists = {k for k, _ in self._tensors if self.trace.variables[k].sort.element.is_tensor}
        names: list[str] = []
        tensors: list[Any] = []
        for k, name in self._tensors:
            names += [f"{name}[{p}]" for p in range(len(values[k]))] if k in lists else [name]
            tensors += values[k] if k in lists else [values[k]]
        if not tensors:
            return self._dtype
        functions = tuple((given, values[k]) for k, given in self._functions)
        takes = takes_with(self.trace, functions) if functions else self._takes
        arrays, dtype = arguments.value_tensors(names, tensors, takes, [values[k] for k, _ in self._reals])
        if dtype.kind in "US":  # a string to pad with is not cut short
            texts = [np.array(text) for k, n in self._reals if (text := arguments.real(n, values[k], dtype))]
            dtype = np.result_type(dtype, *[text.dtype for text in texts if text.dtype.kind == dtype.kind])
            arrays = [array.astype(dtype, copy=False) for array in arrays]
        remaining = iter(arrays)
        for k, _ in self._tensors:
            values[k] = [next(remaining) for _ in values[k]] if k in lists else next(remaining)
        return dtype

    def layout(self, values: Sequence[Any]) -> Layout:
        layout = [None] * len(values)
        for k, fixer in self._fixers:
            layout[k] = fixer(values[k])
        return tuple(layout)


_signature = lru_cache(maxsize=1 << 10)(Signature)


def _cast_cotangents(trace: Trace) -> list[int]:
    """Which of a gradient's arguments have the dtype of a result that is cast, and not that of the values."""
    results = float_results(trace.definition.forward(trace)[0]) if isinstance(trace.definition, Gradient) else []
    return [k for k, result in enumerate(results) if result.sort.is_tensor and dtype_name(simplify(result)) != VALUES]


def _fixer(given: Term, picks: bool) -> Callable[[Any], Any] | None:
    """What gives a variable's entry of the layout, from its value."""
    if given.sort.is_tensor:
        return attrgetter("ndim")
    if picks or given.sort.is_function:
        return lambda value: value
    if given.sort is INDEX:
        return lambda index: len(index) if len(index) <= MOST_AXES else None
    if given.sort.is_seq:
        return partial(_rank_of_parts if given.sort.element.is_tensor else _check_row, given)
    return None


def _rank_of_parts(given: Term, parts: list[Array]) -> int:
    ranks = {part.ndim for part in parts} or {1}
    if len(ranks) > 1:
        raise SpecError(f"the tensors of {given} must have one rank, not {sorted(ranks)}")
    return ranks.pop()


def _check_row(given: Term, row: Array) -> None:
    if row.ndim != 1:
        raise SpecError(f"{given} must be a row of numbers, not an array of shape {row.shape}")
