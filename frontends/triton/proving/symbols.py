"""Variables that are the same whenever their names are, so that a claim which comes up again is the same term."""

from collections.abc import Iterable, Sequence
from functools import cache

from opsem.spec.simplify import op
from opsem.spec.sorts import INT, Sort, function_of
from opsem.spec.terms import ONE, ZERO, Kind, Term, variable


@cache
def symbol(name: str, sort: Sort = INT) -> Term:
    return variable(name, sort)


def function_named(name: str, sort: Sort, count: int) -> Term:
    """Of so many integers. Of none, it is just a value."""
    return symbol(name, function_of(*[INT] * count, sort) if count else sort)


def applied(function: Term, arguments: Sequence[Term]) -> Term:
    return op(Kind.APPLY, function, *arguments) if arguments else function


def total(terms: Iterable[Term]) -> Term:
    return op(Kind.ADD, ZERO, *terms)


def product(terms: Iterable[Term]) -> Term:
    return op(Kind.MUL, ONE, *terms)


def offset_of(index: Sequence[Term], strides: Sequence[Term]) -> Term:
    return total(product(pair) for pair in zip(index, strides, strict=True))


def packed(sizes: Sequence[Term]) -> list[Term]:
    """The strides of a contiguous tensor."""
    return [product(sizes[axis + 1 :]) for axis in range(len(sizes))]


def unpacked(position: Term, sizes: Sequence[Term]) -> list[Term]:
    """The index of a contiguous tensor's element."""
    index = [op(Kind.FLOORDIV, position, stride) for stride in packed(sizes)]
    return index[:1] + [op(Kind.MOD, k, size) for k, size in zip(index[1:], sizes[1:], strict=True)]


def at_least(term: Term, least: Term) -> Term:
    return op(Kind.LE, least, term)


def below(term: Term, end: Term) -> Term:
    return op(Kind.LT, term, end)
