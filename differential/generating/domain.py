"""The part of an operator's domain that a kernel claims, as further requirements."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from opsem.differential.errors import UsageError, known_names
from opsem.differential.operators import probed_of
from opsem.spec import DefinitionError, Expr, Operator, sequence, tensor
from opsem.spec.conditions import Topic, conditions
from opsem.spec.expr import lift
from opsem.spec.parameters import Parameter, signature_of
from opsem.spec.simplify import simplify
from opsem.spec.sorts import BOOL, INDEX, Sort
from opsem.spec.terms import Kind, Term, contains, make, substitute, variable
from opsem.spec.traces import Recorder, Requirement, Trace, recording

if TYPE_CHECKING:
    from opsem.differential.conventions import Convention

_LIST_LENGTHS = (2, 3, 1, 0, 5, 9)


@dataclass(frozen=True)
class Domain:
    convention: Convention
    ranks: Sequence[int] | Mapping[str, Sequence[int]] | None = None
    fixed: Mapping[str, Any] = field(default_factory=dict)
    vary: Sequence[str] = ()
    min_size: int = 0
    max_size: int | None = None
    requires: Callable[..., Any] | None = None
    sizes: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Shapes in which None is any size, and a first `...` any number of axes."""
    keep_equal: bool = False
    """Whether the axes that are equal in a reference's example stay so."""
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The exact shapes of some tensors."""


@dataclass(frozen=True, eq=False)
class Variant:
    """An operator with its options chosen, its fixed arguments put in, and a variable for each item of a list."""

    trace: Trace
    sources: Mapping[str, Any]
    """For each argument of the kernel: its variable, a list of variables, or its value."""
    given: Mapping[Term, Any]
    """The tensors whose elements are fixed."""
    convention: Convention

    @property
    def shortest_list(self) -> float:
        return min([len(source) for source in self.sources.values() if isinstance(source, list)], default=math.inf)

    def also(self, *claims: Expr) -> Variant:
        more = [Requirement(claim.term, "narrowed") for claim in claims]
        return replace(self, trace=replace(self.trace, requirements=[*self.trace.requirements, *more]))

    def arguments(self, values: Mapping[Term, Any]) -> dict[str, Any]:
        def value(source: Any) -> Any:
            if isinstance(source, list):
                return [values[item] for item in source]
            return values[source] if isinstance(source, Term) else source

        return self.convention.built({name: value(source) for name, source in self.sources.items()})


def unnarrowed(trace: Trace) -> Trace:
    """The operator's own trace for the options of a variant's."""
    op: Operator = trace.definition
    return op.trace(tuple(trace.options.get(p.name, p.type and p.type.sort) for p in op.parameters))


def is_tensor(parameter: Parameter) -> bool:
    return parameter.type is not None and parameter.type.sort.is_tensor


def variants(op: Operator, domain: Domain) -> list[Variant]:
    named = {"fixed": domain.fixed, "vary": domain.vary, "shapes": domain.shapes, "sizes": domain.sizes}
    for option, names in {**named, "ranks": domain.ranks if isinstance(domain.ranks, Mapping) else ()}.items():
        known_names(op, option, names)
    values = {p.name: p.default for p in op.parameters if p.keyword_only and p.has_default}
    hidden = set(values) - set(domain.vary) - set(domain.fixed) - set(domain.shapes)
    values = {**{name: values[name] for name in hidden}, **domain.fixed}
    choices = [_choices(op, parameter, values, domain) for parameter in op.parameters]
    traces = [op.trace(chosen) for chosen in itertools.product(*choices)]
    found = []
    for trace in traces:
        lists = [v for v in trace.variables if _is_list(v.sort) and v.payload not in values]
        for lengths in itertools.product(_LIST_LENGTHS, repeat=len(lists)):
            variant = _variant(trace, values, dict(zip(lists, lengths, strict=True)), domain)
            found.append(replace(variant, sources={k: v for k, v in variant.sources.items() if k not in hidden}))
    return found


def _is_list(sort: Sort) -> bool:
    return sort.is_seq and sort is not INDEX


def _choices(op: Operator, parameter: Parameter, values: Mapping[str, Any], domain: Domain) -> list[Any]:
    if parameter.name in values:
        position = op.parameters.index(parameter)
        return [op.variant({parameter.name: values[parameter.name]})[position]]
    if parameter.type and parameter.type.sort.is_function:
        raise UsageError(f"{parameter.name} of {op.name} is a function, and the tester cannot make those up")
    is_needed = parameter.name in domain.shapes or parameter.name in domain.convention.inplace
    return [*([parameter.type.sort] if parameter.type else []), *([] if is_needed else parameter.choices)]


def _variant(trace: Trace, values: Mapping[str, Any], lengths: Mapping[Term, int], domain: Domain) -> Variant:
    sources: dict[str, Any] = dict(trace.options)
    stand_ins: dict[Term, Term] = {}
    slots: list[Term] = []
    given: dict[Term, Any] = {}
    claims: list[Expr] = []
    for symbol in trace.variables:
        name, sort = symbol.payload, symbol.sort
        if symbol in lengths or (name in values and sort.is_seq and sort.element.is_tensor):
            count = lengths[symbol] if symbol in lengths else len(values[name])
            items = sources[name] = [variable(f"{name}[{k}]", sort.element) for k in range(count)]
            stand_ins[symbol] = make(Kind.LIST, sort, tuple(items)) if items else _nothing(symbol)
            slots += items
            if sort.element.is_tensor:
                claims += [Expr(a).rank == Expr(b).rank for a, b in itertools.pairwise(items)]
                given.update(zip(items, map(np.asarray, values.get(name, ())), strict=False))
        elif name in values and not sort.is_tensor:
            value = values[name]
            sources[name] = tuple(value) if sort.is_seq and isinstance(value, list) else value
            try:
                stand_ins[symbol] = lift(value, sort)
            except DefinitionError as error:
                raise UsageError(f"fixed: {name}={value!r} does not fit: {error}") from None
        else:
            sources[name] = symbol
            slots.append(symbol)
            if name in values:
                given[symbol] = np.asarray(values[name])
    claims += [Expr(symbol).shape == list(array.shape) for symbol, array in given.items()]
    claims += _narrowing(trace, domain, slots)
    recorded: list[Requirement] = []
    if domain.requires is not None:
        claims += _predicate(trace, domain.requires, recorded)
    # A structure that the user has named replaces the one that was guessed.
    restated = {needed.label for needed in recorded} if probed_of(trace.definition) else ()
    kept = [needed for needed in trace.requirements if needed.label not in restated]
    ordered = {parameter.name: sources[parameter.name] for parameter in trace.definition.parameters}
    if not stand_ins and not claims:
        return Variant(trace, ordered, given, domain.convention.for_trace(trace))
    needed = [*kept, *[Requirement(claim.term, "narrowed") for claim in claims]]
    narrowed = replace(
        trace,
        variables=tuple(slots),
        requirements=[replace(r, condition=substitute(r.condition, stand_ins)) for r in needed],
        results=tuple(substitute(result, stand_ins) for result in trace.results),
    )
    return Variant(narrowed, ordered, given, domain.convention.for_trace(trace))


def _nothing(symbol: Term) -> Term:
    """An empty list of this sort. A LIST with no items has none to show for a read that is never made."""
    return sequence(0, lambda _: tensor([], lambda _: 0.0) if symbol.sort.element.is_tensor else 0.0).term


def _narrowing(trace: Trace, domain: Domain, slots: list[Term]) -> Iterator[Expr]:
    symbols = {symbol.payload: Expr(symbol) for symbol in trace.variables}
    results = [Expr(result) for result in trace.results if result.sort.is_tensor]
    for name, shape in domain.shapes.items():
        yield symbols[name].shape == list(shape)
    for name, pattern in domain.sizes.items():
        yield from _matching(symbols[name], pattern) if name in symbols else ()
    for receiver, k in zip(domain.convention.inplace, domain.convention.kept(trace), strict=False):
        if receiver is not None:
            if not (trace.results[k].sort.is_tensor and receiver in symbols and symbols[receiver].term.sort.is_tensor):
                raise UsageError(f"inplace: {receiver} and the result that it receives must both be tensors")
            yield symbols[receiver].shape == Expr(trace.results[k]).shape
    yield from (symbols[a].shape == symbols[b].shape for a, b in domain.convention.alike)
    if domain.min_size or domain.max_size is not None:
        for whole in (*[Expr(slot) for slot in slots if slot.sort.is_tensor], *results):
            if not _reads(simplify(whole.shape.term)):
                yield whole.shape >= domain.min_size
                if domain.max_size is not None:
                    yield whole.shape <= domain.max_size
    if domain.keep_equal and (probed := probed_of(trace.definition)):
        for axes in probed.description.equal_axes():
            sizes = [
                size
                for axis in axes
                if axis.name in symbols and (size := probed.description.size(axis, symbols)) is not None
            ]
            yield from (
                symbols[axis.name].rank == probed.description.ranks[axis.name]
                for axis in axes
                if axis.position == 0 and axis.name in symbols
            )
            yield from (a == b for a, b in itertools.pairwise(sizes))


def _matching(given: Expr, pattern: Any) -> Iterator[Expr]:
    is_open = isinstance(pattern, list | tuple) and tuple(pattern[:1]) == (...,)
    sizes = pattern[is_open:] if isinstance(pattern, list | tuple) else [...]
    if not given.term.sort.is_tensor or not all(size is None or type(size) is int for size in sizes):
        raise UsageError(f"sizes: it takes a tensor's name and a shape such as (..., None, 64), not {pattern!r}")
    yield given.rank >= len(sizes) if is_open else given.rank == len(sizes)
    yield from (given.shape[k - len(sizes)] == size for k, size in enumerate(sizes) if size is not None)


def _predicate(trace: Trace, requires: Callable[..., Any], recorded: list[Requirement]) -> Iterator[Expr]:
    symbols = {**{symbol.payload: Expr(symbol) for symbol in trace.variables}, **trace.options}
    names = list(signature_of(requires).parameters)
    assert isinstance(trace.definition, Operator)
    known_names(trace.definition, "requires", names)
    with recording(Recorder(trace, recorded)):
        result = requires(*[symbols[name] for name in names])
    for claim in (*[needed.condition for needed in recorded], *([] if result is None else [lift(result, BOOL)])):
        # What a predicate speaks of has to exist: x.shape[-1] needs an axis.
        yield from (Expr(c.claim) for c in conditions(claim) if c.topic is not Topic.REALS and not _reads(c.claim))
        yield Expr(claim)


def _reads(claim: Term) -> bool:
    return contains(claim, Kind.READ)
