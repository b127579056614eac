"""Shorthands for the integer terms that every part of the compiler builds."""

from __future__ import annotations

from collections.abc import Iterable

from opsem.compiler.steps import is_static
from opsem.reference.patterns import affine
from opsem.spec.simplify import op
from opsem.spec.terms import ONE, ZERO, Kind, Term


def least(a: Term, b: Term) -> Term:
    return op(Kind.WHERE, op(Kind.LE, a, b), a, b)


def greatest(a: Term, b: Term) -> Term:
    return op(Kind.WHERE, op(Kind.LE, a, b), b, a)


def add(*terms: Term) -> Term:
    return op(Kind.ADD, ZERO, *terms)


def times(*terms: Term) -> Term:
    return op(Kind.MUL, ONE, *terms)


def extent(axis: Term) -> Term:
    found: Term = axis.payload.extent
    return found


def row_major(index: Iterable[Term], shape: Iterable[Term]) -> Term:
    position = ZERO
    for entry, size in zip(index, shape, strict=True):
        position = add(times(position, size), entry)
    return position


def static_steps(term: Term) -> dict[Term, Term] | None:
    """An affine integer whose start and steps the host knows."""
    steps = affine(term)
    return steps if steps and all(map(is_static, steps.values())) else None
