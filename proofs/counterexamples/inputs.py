"""An argument on its way from a symbol to a value: it gets a rank, then sizes, then elements."""

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any
from zlib import crc32

from opsem.proofs.core.exact import Lazy, listed
from opsem.spec.ranked import fixed
from opsem.spec.simplify import (
    at,
    length,
    rewrite,
    sequence,
)
from opsem.spec.sorts import BOOL, INT, REAL, Sort
from opsem.spec.terms import ZERO, Kind, Term, const, make


def with_rank(given: Term, first: int, rank: int | None = None) -> Term:
    """`first` is a value, a rank or a length. Only a list of tensors has a `rank` as well."""
    if rank is None:
        return fixed(given, first, picks=given.sort is INT)
    if not first:
        return sequence(ZERO, lambda k: with_rank(at(given, k), rank))
    return make(Kind.LIST, given.sort, tuple(with_rank(at(given, const(k)), rank) for k in range(first)))


def sizes_of(value: Term) -> list[Term]:
    """The unknown integers of a ranked argument."""
    if value.kind is Kind.LIST:
        return [size for item in value.args for size in sizes_of(item)]
    if value.kind is Kind.TENSOR:
        return list(value.args[0].args)
    if value.kind is Kind.VAR and value.sort.is_seq:
        return [length(value)]
    return [value] if value.sort is INT and value.kind is not Kind.CONST else []


def entry_count(value: Term) -> int:
    """How many elements a sized argument has."""
    if value.kind is Kind.TENSOR:
        return math.prod(map(_number, value.args[0].args))
    return _number(value.args[0]) if value.kind is Kind.SEQ else sum(map(entry_count, value.args))


def _number(term: Term) -> int:
    return int(term.payload)


def with_sizes(value: Term, numbers: Mapping[Term, Term]) -> Term:
    if value.kind is Kind.VAR and value.sort.is_seq:
        return sequence(numbers[length(value)], lambda k: at(value, k))
    return rewrite(value, numbers)


def place_of(cell: Term) -> tuple[Term, tuple[Term, ...]]:
    if cell.kind is Kind.READ:
        return cell.args[0], cell.args[1].args if cell.args[1].kind is Kind.LIST else cell.args[1:]
    return (cell.args[0], cell.args[1:]) if cell.args else (cell, ())


type Fill = Callable[[Term, Sort, Sequence[Any], int], Any]
"""The value of an element, from the whole that holds it, its sort, its place there and its row-major position."""


def _noise(*key: object) -> int:
    return crc32(repr(key).encode()) >> 3


def counting(whole: Term, sort: Sort, place: Sequence[Any], flat: int) -> Any:
    """The easiest to read: reals count up from 1."""
    return Fraction(flat + 1) if sort is REAL else True if sort is BOOL else 0


def masked(whole: Term, sort: Sort, place: Sequence[Any], flat: int) -> Any:
    """The same, but a mask starts with False, and integers count too."""
    return Fraction(flat + 1) if sort is REAL else flat % 2 == 1 if sort is BOOL else flat


def drawn(seed: int, reals: Sequence[Fraction | int], integers: Sequence[int] = (0, 1, 2)) -> Fill:
    def fill(whole: Term, sort: Sort, place: Sequence[Any], flat: int) -> Any:
        noise = _noise(seed, whole.digest, flat)
        if sort is REAL:
            return Fraction(reals[noise % len(reals)])
        return noise % 3 > 0 if sort is BOOL else integers[noise % len(integers)]

    return fill


WHOLE = [k for k in range(-9, 10) if k]
TIED = (-1, 0, 1)
POSITIVE = [Fraction(k, 16) for k in range(1, 64, 2)]
GENERIC = [*POSITIVE, *[-value for value in POSITIVE]]
"""Seldom equal, never whole, and small enough for their exponentials to matter to each other."""
ON_A_CIRCLE = [Fraction(3, 5), Fraction(-4, 5), Fraction(5, 13), Fraction(-12, 13), Fraction(8, 17)]
"""Beside one of these, a requirement such as c² + s² == 1 has a rational solution, which can be run."""


def value_of(value: Term, element: Fill) -> Any:
    """A ranked and sized argument, as the exact interpreter takes it."""
    if value.kind is Kind.CONST:
        return value.payload
    if value.kind is Kind.LIST:
        return listed(value_of(item, element) for item in value.args)
    if value.kind is Kind.TENSOR:
        shape, cell = tuple(map(_number, value.args[0].args)), value.args[1].body
        return Lazy(shape, lambda i: element(cell.args[0], cell.sort, i, _flat(i, shape)))
    if value.kind is Kind.SEQ:
        cell = value.args[1].body
        return Lazy(_number(value.args[0]), lambda k: element(cell.args[0], cell.sort, (k,), k))
    if value.sort.is_function:
        return Table(value, element)
    return element(value, value.sort, (), 1)


class Table:
    """A made-up function, which remembers where it was asked so that it can be shown."""

    def __init__(self, function: Term, element: Fill) -> None:
        self.function, self.element = function, element
        self.asked: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        key = tuple(tuple(value) if isinstance(value, Lazy) else value for value in arguments)
        noise, sort = _noise(key) % 97, self.function.sort.element
        if key not in self.asked:
            if sort.is_seq:
                size = next((len(part) for part in key if isinstance(part, tuple)), 1)
                self.asked[key] = listed(drawn(noise, WHOLE)(self.function, sort.element, key, k) for k in range(size))
            else:
                self.asked[key] = self.element(self.function, sort, key, noise)
        return self.asked[key]

    def __repr__(self) -> str:
        def shown(value: Any) -> str:
            return f"[{', '.join(map(shown, value))}]" if isinstance(value, tuple | Lazy) else str(value)

        cases = [f"({', '.join(map(shown, key))}) ↦ {shown(value)}" for key, value in self.asked.items()]
        return "{" + ", ".join(cases) + "}"


def _flat(index: Sequence[int], shape: Sequence[int]) -> int:
    return sum(k * math.prod(shape[axis + 1 :]) for axis, k in enumerate(index))
