"""A definition applied to values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from opsem.reference import arguments, runtime
from opsem.reference.blame import Blame
from opsem.reference.blocks import Blocks, blocks_for, possible_blocks
from opsem.reference.dtypes import FLOATS, VALUES, Array, DType, accepted_dtypes, default_dtype, dtype_name, is_values
from opsem.reference.plans import plan, takes_with
from opsem.reference.program import Program
from opsem.reference.runtime.numbers import NotFinite, integers
from opsem.reference.runtime.tensors import TooLarge
from opsem.reference.tapes import Tape
from opsem.spec.adjoints import float_results
from opsem.spec.definitions import Definition
from opsem.spec.errors import DefinitionError, SpecError
from opsem.spec.gradients import Gradient
from opsem.spec.ranked import picks_axes
from opsem.spec.simplify import MOST_AXES, simplify
from opsem.spec.sorts import INDEX, REAL
from opsem.spec.traces import Trace


def _cast_cotangents(trace: Trace) -> list[int]:
    """Which of a gradient's arguments have the dtype of a result that is cast, and not that of the values."""
    results = float_results(trace.definition.forward(trace)[0]) if isinstance(trace.definition, Gradient) else []
    return [k for k, result in enumerate(results) if result.sort.is_tensor and dtype_name(simplify(result)) != VALUES]


class _Signature:
    """How one trace takes its arguments."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.takes, self.dtype = trace, accepted_dtypes(trace), default_dtype(trace)
        numbered = list(enumerate(trace.variables))
        self.plain = [
            (k, v.payload, arguments.CONVERTERS[v.sort]) for k, v in numbered if v.sort in arguments.CONVERTERS
        ]
        apart = _cast_cotangents(trace)
        self.plain += [(k, trace.variables[k].payload, arguments.floats) for k in apart]
        self.functions = [(k, v) for k, v in numbered if v.sort.is_function]
        self.tensors = [
            (k, v.payload, v.sort.element.is_tensor) for k, v in numbered if is_values(v) and k not in apart
        ]
        self.reals = [(k, v.payload) for k, v in numbered if v.sort is REAL]
        self.picks = picks_axes(trace)

    def convert(self, values: list[Any]) -> DType:
        """Replace each argument by its value, and give the dtype of the value tensors."""
        for k, name, converter in self.plain:
            values[k] = converter(name, values[k])
        for k, given in self.functions:
            values[k] = arguments.function(self.trace, given, values[k])
        names: list[str] = []
        tensors: list[Any] = []
        for k, name, is_list in self.tensors:
            names += [f"{name}[{p}]" for p in range(len(values[k]))] if is_list else [name]
            tensors += values[k] if is_list else [values[k]]
        takes, dtype = self.takes, self.dtype
        if self.functions:
            takes = takes_with(self.trace, tuple((given, values[k]) for k, given in self.functions))
        if tensors:
            arrays, dtype = arguments.value_tensors(names, tensors, takes, [values[k] for k, _ in self.reals])
            if dtype.kind in "US":  # a string to pad with is not cut short
                texts = [np.array(text) for k, n in self.reals if (text := arguments.real(n, values[k], dtype))]
                dtype = np.result_type(dtype, *[text.dtype for text in texts if text.dtype.kind == dtype.kind])
                arrays = [array.astype(dtype, copy=False) for array in arrays]
            remaining = iter(arrays)
            for k, _, is_list in self.tensors:
                values[k] = [next(remaining) for _ in values[k]] if is_list else next(remaining)
        for k, name in self.reals:
            values[k] = arguments.real(name, values[k], dtype)
        return dtype

    def layout(self, values: Sequence[Any]) -> tuple[Any, ...]:
        layout = []
        for given, value in zip(self.trace.variables, values, strict=True):
            sort, fix = given.sort, None
            if sort.name == "tensor":
                fix = value.ndim
            elif given in self.picks or sort.name == "function":
                fix = value
            elif sort is INDEX:
                fix = len(value) if len(value) <= MOST_AXES else None
            elif type(value) is list:
                ranks = {part.ndim for part in value} or {1}
                if len(ranks) > 1:
                    raise SpecError(f"the tensors of {given} must have one rank, not {sorted(ranks)}")
                (fix,) = ranks
            elif sort.parts and value.ndim != 1:
                raise SpecError(f"{given} must be a row of numbers, not an array of shape {value.shape}")
            layout.append(fix)
        return tuple(layout)


_signature = lru_cache(maxsize=1 << 10)(_Signature)


@lru_cache(maxsize=1 << 10)
def _plain_trace(definition: Definition) -> Trace | None:
    """The only trace of a definition that has no options."""
    has_options = any(parameter.choices or parameter.keyword_only for parameter in definition.parameters)
    return None if has_options else definition.trace()


def _bound(definition: Definition, args: tuple[Any, ...], options: Mapping[str, Any]) -> tuple[Trace, list[Any]]:
    trace = _plain_trace(definition)
    if trace and not options and len(args) == len(trace.variables):
        return trace, list(args)
    try:
        bound = definition.signature.bind(*args, **options)
        bound.apply_defaults()
        named = {name: v.item() if isinstance(v, np.bool_ | np.str_) else v for name, v in bound.arguments.items()}
        variant = definition.variant(named)
    except DefinitionError as error:
        raise SpecError(str(error)) from None
    except TypeError as error:
        raise SpecError(f"{error}; the parameters are {definition.signature}") from None
    trace = definition.trace(variant)
    return trace, [bound.arguments[given.payload] for given in trace.variables]


@lru_cache(maxsize=1 << 10)
def _in_blocks(program: Program, blocks: tuple[Blocks | None, ...]) -> Program:
    return Program(program.variables, program.terms, program.dtypes, blocks)


class Call:
    """A definition with arguments that meet its requirements. Making one checks them, and computes nothing else.

    `values` has one value for each of `trace.variables`, and `dtype` is that of the value tensors.
    """

    @np.errstate(all="ignore")
    def __init__(self, definition: Definition, /, *args: Any, **options: Any) -> None:
        if not isinstance(definition, Definition):
            raise SpecError(f"the first argument must be a definition, such as ops.tile, not {definition!r:.60}")
        try:
            self.trace, self.values = _bound(definition, args, options)
            signature = _signature(self.trace)
            self.dtype = signature.convert(self.values)
            self.layout = signature.layout(self.values)
        except SpecError as error:
            raise SpecError(f"{definition.name}: {error}") from error.__cause__
        self.plan = plan(self.trace, self.layout)
        self._kept: dict[Any, Any] = {}
        self._check_valid()

    def _check_valid(self) -> None:
        if not self.run(self.plan.is_valid)[0]:
            self._blame([(f"requirement not met: {r.label}", r.condition, term) for r, term in self.plan.requirements])

    def run(self, program: Program, *more: Any) -> tuple[Any, ...]:
        try:
            return (
                program.run(self.dtype, [*self.values, *more])
                if more
                else program.run(self.dtype, self.values, self._kept)
            )
        except (TooLarge, MemoryError, OverflowError) as error:
            raise TooLarge(f"{self.trace}: {error}") from None
        except ValueError as error:
            if "maximum supported dimension" not in str(error):
                raise
            raise TooLarge(f"{self.trace}: its result and its sums need over {MOST_AXES} axes: merge some") from None

    @np.errstate(all="ignore")
    def evaluate(self) -> Any:
        try:
            results = self.run(self._program())
        except NotFinite:
            results = self.run(self.plan.results)
        self._check_defined()
        self._kept = {}  # a result may be one of these arrays
        return results if self.trace.is_tuple else results[0]

    def recorded(self, tape: Tape, values: list[Any]) -> Any:
        """The checks and the result once more, on stand-ins for the values."""
        again = copy(self)
        again.values, again._kept = values, tape
        again._check_valid()
        return again.evaluate()

    def _program(self) -> Program:
        volume, parts = 0, 0
        for value in self.values:
            if isinstance(value, np.ndarray):
                volume = max(volume, value.size)
            elif type(value) is list:
                volume, parts = max(volume, sum([part.size for part in value])), max(parts, len(value))
        if volume < runtime.tensors.BLOCK // 256:
            return self.plan.results
        program = self.plan.factored if self.dtype in FLOATS else self.plan.results
        if volume < 2 * runtime.tensors.BLOCK:
            return program
        if not any(map(possible_blocks, program.terms)):
            return _in_blocks(program, (None,))
        pairs = zip(program.terms, self.run(self.plan.shapes), strict=True)
        return _in_blocks(program, tuple([blocks_for(result, shape, volume, parts) for result, shape in pairs]))

    @np.errstate(all="ignore")
    def shapes(self) -> tuple[Any, ...]:
        """For each result its shape, or a list of shapes. No entry is computed."""
        self._check_defined()
        return self.run(self.plan.shapes)

    @np.errstate(all="ignore")
    def entries(self, points: Any, which: int = 0, position: int = 0) -> Array:
        """Result number `which` at each index in `points`, without the rest. `position` picks from a list."""
        shape = self.shapes()[which]
        if isinstance(shape, list):
            if not 0 <= position < len(shape):
                raise SpecError(f"{self.trace}: there is no position {position} in a list of {len(shape)}")
            shape = shape[position]
        indices = [arguments.CONVERTERS[INDEX]("an index", point) for point in points]
        for index in indices:
            if len(index) != len(shape) or not all(0 <= k < size for k, size in zip(index, shape, strict=True)):
                raise SpecError(f"{self.trace}: the index {index} is outside the shape {shape}")
        table = integers(indices).reshape(len(indices), len(shape))
        found: Array = self.run(self.plan.entries(which), position, table)[0]
        return found

    def _check_defined(self) -> None:
        if not (self.plan.is_proved or self.run(self.plan.is_surely_defined)[0] or self.run(self.plan.is_defined)[0]):
            self._blame([(f"undefined, since it is false that {c.label}", c.claim, t) for c, t in self.plan.conditions])

    def _blame(self, claims: Sequence[tuple[str, Any, Any]]) -> NoReturn:
        blame = Blame(self.trace.variables, self.values, self.dtype)
        label, stated, term = next(claim for claim in claims if not blame.value(claim[2]))
        formula = "" if label.endswith(str(stated)) else f"\n  needs: {stated}"
        raise SpecError(f"{self.trace}: {label}{formula}\n  given: {blame.explain(stated, term)}")
