"""`@definition`: a Python function that becomes terms by being run once on symbols."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from functools import cached_property
from threading import get_ident
from typing import Any, cast

from opsem.spec.errors import DefinitionError
from opsem.spec.expr import Expr, first_order, lift
from opsem.spec.nesting import MOST_DEPTH, depth, recursing, too_deep
from opsem.spec.parameters import Parameter, parameters_of, well_formed
from opsem.spec.sorts import REAL, Sort
from opsem.spec.terms import Kind, Term, make, substitute, variable
from opsem.spec.traces import Recorder, Requirement, Trace, current_recorder, record, recording

type Variant = tuple[Any, ...]
"""For each parameter, its Sort or else the Python value that was chosen for it."""


class Definition:
    """A named function in the term language. Calling it inside another definition gives a term."""

    noun = "definition"
    most_depth: float = MOST_DEPTH
    inherits_requirements = True
    """Whether it takes on the requirements of what it calls. Otherwise they are goals."""
    is_computed_whole = False
    """Whether a call needs its requirements even under a binder that ranges over nothing."""

    def __init__(self, function: Callable[..., Any], opaque: bool = False) -> None:
        self.function = function
        self.name: str = function.__name__
        self.__doc__ = inspect.getdoc(function) or ""
        self.opaque = opaque
        self._traces: dict[Variant, Trace] = {}
        self._unfinished: dict[tuple[int, Variant], Trace] = {}
        """By thread: a definition that calls itself finds its own trace, and no other thread does."""

    @property
    def doc(self) -> str:
        return self.__doc__ or ""

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return parameters_of(self.function)

    @cached_property
    def signature(self) -> inspect.Signature:
        kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
        return inspect.Signature(
            [inspect.Parameter(p.name, kinds[p.keyword_only], default=p.default) for p in self.parameters]
        )

    def variant(self, arguments: Mapping[str, Any]) -> Variant:
        """The variant for these arguments. A parameter that is left out has its default."""
        chosen = []
        for parameter in self.parameters:
            value = arguments.get(parameter.name, parameter.default)
            if parameter.is_choice(value):
                chosen.append(value)
            elif parameter.type is not None:
                chosen.append(parameter.type.sort)
            elif value is inspect.Parameter.empty:
                chosen.append(parameter.choices[0])
            else:
                choices = " or ".join(map(repr, parameter.choices))
                raise DefinitionError(f"{parameter.name} of {self.name} must be {choices}, not {value!r}")
        return tuple(chosen)

    def traces(self) -> list[Trace]:
        """One for each choice of options."""
        each = [[*([p.type.sort] if p.type else []), *p.choices] for p in self.parameters]
        return [self.trace(variant) for variant in itertools.product(*each)]

    def trace(self, variant: Variant | None = None) -> Trace:
        variant = self.variant({}) if variant is None else variant
        if (key := (get_ident(), variant)) in self._unfinished:
            return self._unfinished[key]
        if variant not in self._traces:
            chosen = list(zip([parameter.name for parameter in self.parameters], variant, strict=True))
            options = {name: value for name, value in chosen if not isinstance(value, Sort)}
            variables = tuple(variable(name, sort) for name, sort in chosen if isinstance(sort, Sort))
            trace = self._unfinished[key] = Trace(self, options, variables)
            try:
                recursing(self._fill)(trace)
            except RecursionError:
                raise too_deep(self.name) from None
            finally:
                del self._unfinished[key]
            self._traces.setdefault(variant, trace)
        return self._traces[variant]

    def _fill(self, trace: Trace) -> None:
        symbols = {symbol.payload: Expr(symbol) for symbol in trace.variables}
        for parameter in self.parameters:
            if parameter.type and parameter.name in symbols:
                label = (
                    f"{parameter.name} is a {parameter.type.name}"
                    + ", which is never negative" * parameter.type.natural
                )
                inherent = [fact.term for fact in well_formed(symbols[parameter.name])]
                for fact in parameter.type.facts(symbols[parameter.name]):
                    trace.requirements.append(Requirement(fact.term, label, True, fact.term in inherent))
        result = self._run(trace, {**symbols, **trace.options})
        if result is None:
            raise DefinitionError(f"{self.name} returns nothing")
        trace.is_tuple = isinstance(result, tuple)
        with recording(Recorder(trace, trace.promises)):
            trace.results = tuple(self._result(part) for part in (result if trace.is_tuple else [result]))
        if not trace.results:
            raise DefinitionError(f"{self.name} returns an empty tuple")
        trace.depth = depth(trace.results)
        if trace.depth > self.most_depth:
            raise too_deep(self.name)
        terms = [*trace.results, *[r.condition for r in (*trace.requirements, *trace.promises)]]
        for term in (*terms, *[step.claim for step in trace.steps]):
            for stray in term.free.difference(trace.variables):
                raise DefinitionError(f"{self.name} uses `{stray}`, which is not one of its parameters")

    def _run(self, trace: Trace, arguments: Mapping[str, Any]) -> Any:
        with recording(Recorder(trace, trace.requirements)):
            return self._call_function(arguments)

    def _call_function(self, arguments: Mapping[str, Any]) -> Any:
        positional = [arguments[p.name] for p in self.parameters if not p.keyword_only]
        return self.function(*positional, **{p.name: arguments[p.name] for p in self.parameters if p.keyword_only})

    def _result(self, value: Any) -> Term:
        return first_order(lift(value))

    def written_gradient(self) -> Definition | None:
        return None

    def meaning(self, trace: Trace, which: int) -> Term:
        return trace.results[which]

    def needs(self, trace: Trace) -> list[Requirement]:
        """What a caller has to establish."""
        return [needed for needed in trace.requirements if not needed.inherent]

    def __call__(self, *positional: Any, **named: Any) -> Expr:
        recorder = current_recorder()
        if recorder is None:
            raise DefinitionError(
                f"{self.name} can only be called inside another definition. "
                f"To run it on values, write opsem.evaluate({self.name}, ...)"
            )
        try:
            bound = self.signature.bind(*positional, **named)
        except TypeError as error:
            raise DefinitionError(f"{self.name}{self.signature}: {error}") from None
        bound.apply_defaults()
        variant, arguments = list(self.variant(bound.arguments)), []
        for position, (name, value) in enumerate(bound.arguments.items()):
            if isinstance(variant[position], Sort):
                try:
                    arguments.append(_argument(value, variant[position]))
                except DefinitionError as error:
                    raise DefinitionError(f"argument {name} of {self.name}: {error}") from None
                variant[position] = arguments[-1].sort
        return self._called(self.trace(tuple(variant)), tuple(arguments), recorder)

    def _called(self, trace: Trace, arguments: tuple[Term, ...], caller: Recorder) -> Expr:
        if not trace.results:
            raise DefinitionError(f"{self.name} calls itself: write recurse(n, start, lambda k, previous: ...)")
        if caller.trace.definition.inherits_requirements and (self.is_computed_whole or not caller.binders):
            values = trace.at(arguments)
            for needed in trace.requirements:
                condition = substitute(needed.condition, values)
                if not needed.implicit and condition.free.issubset(caller.trace.variables):
                    record(Requirement(condition, f"{self.name}: {needed.label}"), caller)
        results = [
            Expr(make(Kind.CALL, result.sort, arguments, (trace, which))) for which, result in enumerate(trace.results)
        ]
        # To a type checker an Expr unpacks as a tuple does.
        return cast(Expr, tuple(results)) if trace.is_tuple else results[0]

    def __repr__(self) -> str:
        return f"<{self.noun} {self.name}>"


def _argument(value: Any, sort: Sort) -> Term:
    """A Tensor parameter also takes a tensor of integers or booleans, which stay what they are."""
    if isinstance(value, Expr) and sort.is_tensor and value.term.sort.is_tensor and sort.element is REAL:
        return value.term
    if sort.is_seq and isinstance(value, list | tuple) and not value and sort.element.is_scalar:
        return make(Kind.LIST, sort)
    return lift(value, sort)


def definition(function: Callable[..., Any]) -> Definition:
    """Name any other function: of shapes, indices, numbers or rows."""
    return Definition(function)


def abstraction(function: Callable[..., Any]) -> Definition:
    """A definition that proofs keep folded while the rank is unknown, so that lemmas about it can match."""
    return Definition(function, opaque=True)
