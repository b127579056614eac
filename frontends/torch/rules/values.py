"""What a node of a traced graph stands for, and the table of rules that say so. Every rank is a number here."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import torch

from opsem.spec import Expr, cast, max_over, tensor
from opsem.spec import where as choose
from opsem.spec.expr import lift
from opsem.spec.simplify import simplify
from opsem.spec.sorts import BOOL, INT, REAL, Sort
from opsem.spec.terms import Kind, Term, subterms, variable

Number = Any
"""A Python number, or an Expr that is a scalar."""
type Point = list[Number]
type Element = Callable[[Point], Number]

RULES: dict[str, Callable[..., Any]] = {}
"""By the name of an ATen operation, or of one overload. A rule takes a Result, and then the operation's arguments."""


class Unsupported(Exception):
    """A rule does not cover these arguments. The text ends the sentence "... is not supported"."""


def rule[Rule: Callable[..., Any]](names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def sort_of(dtype: torch.dtype) -> Sort:
    return REAL if dtype.is_floating_point else BOOL if dtype is torch.bool else INT


def tidy(number: Number) -> Number:
    """A size or a coordinate in its simplest form, which is a Python number if it is known."""
    if not isinstance(number, Expr) or reads(number.term):
        return number
    term = simplify(number.term)
    return term.payload if term.kind is Kind.CONST else Expr(term)


def reads(term: Term) -> list[Term]:
    return [part for part in subterms([term], lambda part: part.kind is not Kind.SHAPE) if part.kind is Kind.READ]


def same(a: Number, b: Number) -> bool:
    return lift(tidy(a)) is lift(tidy(b))


def same_shape(a: Sequence[Number], b: Sequence[Number]) -> bool:
    return len(a) == len(b) and all(map(same, a, b, strict=True))


def product(sizes: Sequence[Number]) -> Number:
    return tidy(math.prod(sizes))


def every(claims: Sequence[Number]) -> Number:
    kept = [claim for claim in claims if claim is not True]
    return reduce(lambda a, b: a & b, kept) if kept else True


def where(condition: Number, a: Number, b: Number) -> Number:
    return (a if condition else b) if isinstance(condition, bool) else choose(condition, a, b)


def min_over(domain: Any, value: Callable[[Expr], Any]) -> Number:
    return -max_over(domain, lambda k: -value(k))


def converted(number: Number, sort: Sort) -> Expr:
    """As PyTorch converts between booleans, integers and floats."""
    value = Expr(lift(number))
    if value.term.sort is sort:
        return value
    if sort is BOOL:
        return value != 0
    if value.term.sort is BOOL:
        return Expr(lift(where(tidy(value), *((1.0, 0.0) if sort is REAL else (1, 0)))))
    return Expr(lift(value, REAL)) if sort is REAL else cast(value, "int64")


def with_axis(point: Sequence[Number], axis: int, *instead: Number) -> Point:
    return [*point[:axis], *instead, *point[axis + 1 :]]


def listed(point: Expr, count: int) -> Point:
    return [point[k] for k in range(count)]


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor. Its element is written out in whatever reads it, unless it is `stored`."""

    shape: Point
    element: Element
    whole: Expr | None = None
    reshapes: Value | None = None
    """A value with the same row-major sequence of elements."""
    below: Number | None = None
    """If its elements are positions on an axis, as those of a sort or an argmax are: the length of that axis."""

    @staticmethod
    def of(whole: Expr, shape: Sequence[Number]) -> Value:
        return Value([*shape], whole.__getitem__, whole)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def __getitem__(self, point: Sequence[Number]) -> Expr:
        """A longer index broadcasts, as does an axis of size 1."""
        own = zip(self.shape, point[len(point) - self.rank :], strict=True)
        return Expr(lift(self.element([0 if same(size, 1) else tidy(k) for size, k in own])))

    @cached_property
    def sample(self) -> Term:
        """The element at an index that is not known."""
        return self[[Expr(variable("k", INT)) for _ in self.shape]].term

    @property
    def is_uniform(self) -> bool:
        """Whether the element does not depend on its index."""
        return self.sample is self[[0] * self.rank].term

    @cached_property
    def tensor(self) -> Expr:
        return tensor(self.shape, lambda i: self[listed(i, self.rank)]) if self.whole is None else self.whole

    def stored(self) -> Value:
        return Value(self.shape, self.tensor.__getitem__, self.tensor, self.reshapes, self.below)

    def map(self, change: Callable[[Expr], Number]) -> Value:
        return Value(self.shape, lambda i: change(self[i]))

    def to(self, sort: Sort) -> Value:
        return self if self.sample.sort is sort else self.map(lambda element: converted(element, sort))

    def called(self, op: Callable[..., Expr], *more: Any, shape: Sequence[Number] | None = None, **named: Any) -> Value:
        """An operator of the catalogue, with this as its first argument."""
        arguments = [each.tensor if isinstance(each, Value) else each for each in more]
        return Value.of(op(self.tensor, *arguments, **named), self.shape if shape is None else shape)


def as_value(operand: Value | Number) -> Value:
    return operand if isinstance(operand, Value) else Value([], lambda _: operand)


def broadcast(shapes: Sequence[Sequence[Number]]) -> Point:
    """Tracing has made the sizes that meet equal, unless they are the number 1."""
    rank = max(map(len, shapes))
    columns = zip(*[[1] * (rank - len(shape)) + [*shape] for shape in shapes], strict=True)
    return [next((size for size in column if not same(size, 1)), 1) for column in columns]


def pointwise(function: Callable[..., Number], *operands: Value | Number) -> Value:
    values = [*map(as_value, operands)]
    return Value(broadcast([value.shape for value in values]), lambda i: function(*[value[i] for value in values]))


@dataclass(frozen=True)
class Result:
    """What tracing says of a node, or of the first tensor that it gives."""

    shape: Point
    dtype: torch.dtype
    shapes: Sequence[Point]
    """Those of all its tensors."""
    signed: frozenset[Term]
    """The integer tensors whose example has a negative element."""
    example: Mapping[Term, int]
    """The size that each axis of the arguments was traced at."""

    @property
    def sort(self) -> Sort:
        return sort_of(self.dtype)

    def of(self, element: Element) -> Value:
        return Value(self.shape, element)
