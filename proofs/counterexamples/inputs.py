"""An argument on its way from a symbol to a value: it gets a rank, then sizes, then entries."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any
from zlib import crc32

from opsem.proofs.core.exact import Lazy, Undecided, listed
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
    """How many entries a sized argument has."""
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


def made_up(style: int, whole: Term, sort: Sort, place: Sequence[Any], flat: int) -> Any:
    return _invented(sort, style, str(whole.digest), flat)


def value_of(value: Term, entry: Callable[..., Any]) -> Any:
    """A ranked and sized argument, as the exact reference takes it."""
    if value.kind is Kind.CONST:
        return value.payload
    if value.kind is Kind.LIST:
        return listed(value_of(item, entry) for item in value.args)
    if value.kind is Kind.TENSOR:
        shape, cell = tuple(map(_number, value.args[0].args)), value.args[1].body
        return Lazy(shape, lambda i: entry(cell.args[0], cell.sort, i, _flat(i, shape)))
    if value.kind is Kind.SEQ:
        cell = value.args[1].body
        return Lazy(_number(value.args[0]), lambda k: entry(cell.args[0], cell.sort, (k,), k))
    if value.sort.is_function:
        return Table(value, entry)
    return entry(value, value.sort, (), 1)


class Table:
    """A made-up function, which remembers where it was asked so that it can be shown."""

    def __init__(self, function: Term, entry: Callable[..., Any]) -> None:
        self.function, self.entry = function, entry
        self.asked: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        key = tuple(tuple(value) if isinstance(value, Lazy) else value for value in arguments)
        if any(not isinstance(part, int | Fraction | tuple) for part in key):
            raise Undecided("a made-up function is asked at an inexact number")
        noise, sort = crc32(repr(key).encode()) % 97, self.function.sort.element
        if key not in self.asked:
            if sort.is_seq:
                size = next((len(part) for part in key if isinstance(part, tuple)), 1)
                self.asked[key] = listed(_invented(sort.element, 1, repr(key), k) for k in range(size))
            else:
                self.asked[key] = self.entry(self.function, sort, key, noise)
        return self.asked[key]

    def __repr__(self) -> str:
        def shown(value: Any) -> str:
            return f"[{', '.join(map(shown, value))}]" if isinstance(value, tuple | Lazy) else str(value)

        cases = [f"({', '.join(map(shown, key))}) ↦ {shown(value)}" for key, value in self.asked.items()]
        return "{" + ", ".join(cases) + "}"


def _invented(sort: Sort, style: int, name: str, position: int) -> Any:
    """In style 0 entries count up from 1, and in style 2 they are often equal or 0. In any other they are scattered."""
    noise = crc32(f"{style}{name}{position}".encode())
    if sort is REAL:
        return Fraction({0: position + 1, 2: noise % 3 - 1}.get(style, noise % 19 - 9 or 10))
    return style == 0 or bool(noise & 4) if sort is BOOL else noise % (style + 1)


def _flat(index: Sequence[int], shape: Sequence[int]) -> int:
    return sum(k * math.prod(shape[axis + 1 :]) for axis, k in enumerate(index))
