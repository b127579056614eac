"""The calls that a proof speaks of: the example's ranks and dtypes, at every size that the reference takes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from opsem.differential.errors import UsageError
from opsem.differential.settings import Settings
from opsem.frontends.torch.rules.values import sort_of
from opsem.frontends.triton.proving.symbols import applied, at_least, function_named, packed, symbol
from opsem.frontends.triton.proving.wrappers import OUT
from opsem.spec import Expr, Operator, tensor
from opsem.spec.expr import lift
from opsem.spec.parameters import signature_of
from opsem.spec.simplify import entries, op, replace, rewrite, simplify
from opsem.spec.sorts import BOOL, INT
from opsem.spec.terms import FALSE, ONE, TRUE, ZERO, Kind, Term, conjuncts, const
from opsem.spec.traces import Recorder, Trace, recording

type Sizes = Mapping[Term, int]
"""A value for each unknown."""


@dataclass(frozen=True)
class Input:
    name: str
    example: torch.Tensor
    sizes: list[Term]
    strides: list[Term]

    @property
    def function(self) -> Term:
        """From an index to the element there."""
        return function_named(self.name, sort_of(self.example.dtype), len(self.sizes))

    @cached_property
    def whole(self) -> Term:
        rank = len(self.sizes)
        element = lambda i: Expr(applied(self.function, [i[axis].term for axis in range(rank)]))  # noqa: E731
        return simplify(tensor([*map(Expr, self.sizes)], element).term)


def _own_sizes(name: str, example: torch.Tensor) -> list[Term]:
    return [symbol(f"{name}.shape[{axis}]") for axis in range(example.ndim)]


class CallDomain:
    """Sizes are at least 1. With no operator, sizes that are equal in the example stay equal, and 1 stays 1."""

    def __init__(
        self,
        example: Mapping[str, Any],
        operator: Operator | None,
        narrowing: Settings,
        pinned: Sequence[Term] = (),
    ) -> None:
        """The `pinned` sizes keep the example's value."""
        self.example, self.operator, self.narrowing, self.pinned = example, operator, narrowing, pinned
        self.is_contiguous = set(narrowing.layouts) <= {"contiguous", "offset"}
        tensors = {name: x for name, x in example.items() if isinstance(x, torch.Tensor)}
        traced = {k: size for name, x in tensors.items() for k, size in zip(_own_sizes(name, x), x.shape, strict=True)}
        self.inputs = {name: Input(name, x, _own_sizes(name, x), []) for name, x in tensors.items()}
        claims = conjuncts(*self._requirements(), *[op(Kind.EQ, size, const(traced[size])) for size in pinned])
        if operator is None or narrowing.keep_equal:
            first = {size: own for own, size in reversed(traced.items())} | {1: ONE}
            claims += tuple(op(Kind.EQ, own, first[size]) for own, size in traced.items())
        same = unified(claims, [*traced])
        for name, x in tensors.items():
            sizes = [same.get(size, size) for size in _own_sizes(name, x)]
            strides = packed(sizes) if self.is_contiguous else [symbol(f"{name}.stride({k})") for k in range(x.ndim)]
            self.inputs[name] = Input(name, x, sizes, strides)
        self.sizes = {size: value for size, value in traced.items() if size not in same}
        """Each that is free, with the example's value."""
        self.strides = {} if self.is_contiguous else dict(self._example_strides())
        self.stated = [claim for claim in conjuncts(*[replace(c, same) for c in claims]) if not _is_idle(claim)]
        if FALSE in self.stated:
            raise UsageError("the example is not among the inputs that the reference and the options allow")

    def _example_strides(self) -> Iterator[tuple[Term, int]]:
        for given in self.inputs.values():
            usual = torch.empty(given.example.shape, device="meta").stride()
            yield from zip(given.strides, usual, strict=True)

    @cached_property
    def facts(self) -> tuple[Term, ...]:
        least = [at_least(size, ONE) for size in self.sizes] + [at_least(stride, ZERO) for stride in self.strides]
        return conjuncts(*least, *self.stated)

    @property
    def _arguments(self) -> dict[str, Any]:
        """By the operator's names for them, with an `Input` for each tensor."""
        assert self.operator is not None
        given = [self.inputs.get(name, value) for name, value in self.example.items()]
        return dict(zip([parameter.name for parameter in self.operator.parameters], given, strict=False))

    @cached_property
    def trace(self) -> Trace:
        assert self.operator is not None
        return self.operator.trace(self.operator.variant(self._arguments))

    def _at_inputs(self, term: Term) -> Term:
        """A term of the operator's. A parameter that the example lacks, such as a module's weight, stays unknown."""
        assert self.operator is not None
        values, defaults = {}, self.operator.signature.parameters
        for given in self.trace.variables:
            value = self._arguments.get(given.payload, defaults[given.payload].default)
            if isinstance(value, Input):
                values[given] = value.whole
            elif isinstance(value, int | float | list | tuple):
                values[given] = simplify(lift(value, given.sort))
        return replace(simplify(term), values)

    @cached_property
    def _results(self) -> list[Term]:
        return [self._at_inputs(result) for result in self.trace.results]

    def results(self, facts: Sequence[Term]) -> list[Term]:
        """The operator's, with one name for the sizes that these facts make equal."""
        return [replace(result, unified(facts, [*self.sizes])) for result in self._results]

    def _requirements(self) -> Iterator[Term]:
        if self.operator is not None:
            claims = conjuncts(*[self._at_inputs(needed.condition) for needed in self.trace.requirements])
            yield from (claim for claim in claims if claim.free.isdisjoint(self.trace.variables))
        narrowing = self.narrowing
        if narrowing.out:
            wanted = shape_of(self._at_inputs(self.trace.results[0]))
            yield from (op(Kind.EQ, *pair) for pair in zip(self.inputs[OUT].sizes, wanted, strict=True))
        for size in [size for given in self.inputs.values() for size in given.sizes]:
            yield at_least(size, const(max(narrowing.min_size, 1)))
            yield TRUE if narrowing.max_size is None else at_least(const(narrowing.max_size), size)
        for name, pattern in (narrowing.sizes or {}).items():
            if name not in self.inputs:
                raise UsageError(f"sizes: there is no tensor {name!r}; there are {', '.join(self.inputs)}")
            pairs = zip(self.inputs[name].sizes[::-1], pattern[::-1], strict=False)
            yield from (op(Kind.EQ, size, const(wanted)) for size, wanted in pairs if type(wanted) is int)
        if narrowing.requires is not None:
            yield from self._asked(narrowing.requires)

    def _asked(self, requires: Callable[..., Any]) -> Iterator[Term]:
        names = [*signature_of(requires).parameters]
        for name in [name for name in names if name not in self.example]:
            raise UsageError(f"requires: there is no parameter {name!r}; there are {', '.join(self.example)}")
        trace = Trace(Operator(requires), {}, ())
        with recording(Recorder(trace, trace.requirements)):
            result = requires(*[Expr(self.inputs[k].whole) if k in self.inputs else self.example[k] for k in names])
        yield from (simplify(needed.condition) for needed in trace.requirements)
        yield TRUE if result is None else simplify(lift(result, BOOL))

    def with_pinned(self, more: Sequence[Term]) -> CallDomain:
        return CallDomain(self.example, self.operator, self.narrowing, [*self.pinned, *more])

    def shapes_at(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        return {name: tuple(value_at(size, sizes) for size in given.sizes) for name, given in self.inputs.items()}

    def blanks_at(self, sizes: Sizes, is_filled: bool) -> list[Any]:
        """Arguments with these sizes and strides: all zeros, or with no memory."""
        made = {}
        for name, given in self.inputs.items():
            shape, strides = ([value_at(term, sizes) for term in terms] for terms in (given.sizes, given.strides))
            span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            cells = torch.zeros(span, dtype=given.example.dtype, device="cpu" if is_filled else "meta")
            made[name] = cells.as_strided(shape, strides).requires_grad_(given.example.requires_grad)
        return [made.get(name, value) for name, value in self.example.items()]

    def described(self) -> list[str]:
        """In lines for the report, with a letter for each size."""
        letters = {size: symbol(letter) for size, letter in zip(self.sizes, _letters(self.example), strict=False)}

        def shown(name: str, value: Any) -> str:
            if name not in self.inputs:
                return f"{name}={value!r}"
            shape = ", ".join(str(replace(size, letters)) for size in self.inputs[name].sizes)
            return f"{name}: {str(value.dtype).removeprefix('torch.')}[{shape}]"

        strides = "contiguous" if self.is_contiguous else "with any strides"
        lines = [f"{', '.join(shown(*each) for each in self.example.items())}; {strides}, and every size from 1"]
        lines += [f"required: {rewrite(claim, letters)}" for claim in self.stated]
        return lines


def value_at(term: Term, sizes: Sizes) -> int:
    return int(replace(term, {unknown: const(value) for unknown, value in sizes.items()}).payload)


def shape_of(whole: Term) -> list[Term]:
    return entries(op(Kind.SHAPE, whole)) or []


def _letters(taken: Mapping[str, Any]) -> Iterator[str]:
    return (f"{letter}{k or ''}" for k in range(100) for letter in "mnpqrstuvw" if f"{letter}{k or ''}" not in taken)


def _is_idle(claim: Term) -> bool:
    """Whether it says no more of a size than that it is positive."""
    is_floor = claim.kind is Kind.LE and claim.args[0] in (ZERO, ONE)
    return is_floor and claim.args[1].kind is Kind.VAR and ".shape" in claim.args[1].payload


def unified(claims: Sequence[Term], sizes: list[Term]) -> dict[Term, Term]:
    """Each size that has to be a number or an earlier size, with that."""
    same: dict[Term, Term] = {}
    for claim in claims:
        now = replace(claim, same)
        sides = now.args if now.kind is Kind.EQ and now.args[0].sort is INT else ()
        if sides and all(side in sizes or side.kind is Kind.CONST for side in sides):
            first, second = sorted(sides, key=lambda side: sizes.index(side) if side in sizes else -1)
            same = {size: replace(value, {second: first}) for size, value in same.items()} | {second: first}
    return same
