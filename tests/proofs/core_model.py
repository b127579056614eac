"""What simplified terms mean in the core, written apart from it: everything has a value, defined or not.

Elements out of bounds are noise, so a rule that relies on them gives a false fact. A witness is found by search.
"""

import itertools
import math
import operator
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Any
from zlib import crc32

import mpmath

from opsem.proofs.core.exact import Lazy
from opsem.spec.simplify import simplify
from opsem.spec.sorts import INT, REAL
from opsem.spec.terms import Kind

NEGLIGIBLE = Fraction(1, 10**60)


class TooLarge(Exception):
    pass


@dataclass
class Seq:
    length: int
    at: Any

    def entries(self):
        return tuple(map(self.at, below(self.length)))


@dataclass
class Array:
    shape: Seq
    at: Any


def below(count):
    if count > 40:
        raise TooLarge
    return range(count)


def noise(*key):
    return crc32(repr(key).encode()) % 9 - 3


def index(entries):
    return Seq(len(entries), lambda k: entries[k] if 0 <= k < len(entries) else 0)


def extended(value, name):
    """A value of the exact interpreter, with noise round it."""
    if not isinstance(value, Lazy):
        return value
    if isinstance(value.extent, int):
        return Seq(value.extent, lambda k: value[k] if 0 <= k < value.extent else noise(name, k))
    known = dict(zip(itertools.product(*map(range, value.extent)), value, strict=True))
    shape = extended(Lazy(len(value.extent), value.extent.__getitem__), f"{name}.shape")
    return Array(shape, lambda i: known.get(i.entries(), noise(name, i.entries())))


def points(domain):
    if isinstance(domain, int):
        return below(domain)
    below(math.prod(max(size, 0) for size in domain.entries()))
    return map(index, itertools.product(*map(range, domain.entries())))


def sign(value):
    return 0 if abs(value) < NEGLIGIBLE else 1 if value > 0 else -1


def smooth(name, *x):
    if x and abs(x[0]) > 30 and name not in ("log", "sqrt"):
        raise TooLarge
    if (name == "log" and sign(x[0]) <= 0) or (name == "sqrt" and sign(x[0]) < 0):
        return noise(name)
    with mpmath.workdps(130):
        value = getattr(mpmath, name)(*[mpmath.mpf(v.numerator) / v.denominator if sign(v) else 0 for v in x])
        return Fraction(int(value * 10**120), 10**120)


def cast(term, value):
    if term.sort is REAL:
        return value
    bits = int(term.payload.lstrip("uint"))
    value = math.trunc(value + sign(value) * NEGLIGIBLE) % 2**bits
    return value - 2**bits if term.payload[0] == "i" and value >= 2 ** (bits - 1) else value


def tensor(term, shape, element):
    if any(bound.sort is not INT for bound in term.args[1].variables):
        return Array(shape, element)
    return Array(shape, lambda i: element(*map(i.at, range(shape.length))))


PIECEWISE = {"abs": abs, "maximum": max, "minimum": min}
STRICT = {
    Kind.CONST: lambda t: Fraction(repr(t.payload)) if t.sort is REAL else t.payload,
    Kind.ADD: lambda t, *parts: sum(parts),
    Kind.MUL: lambda t, *parts: math.prod(parts),
    Kind.NEG: lambda t, a: -a,
    Kind.DIV: lambda t, a, b: Fraction(a) / b if sign(b) else 0,
    Kind.FLOORDIV: lambda t, a, b: a // b if b else 0,
    Kind.MOD: lambda t, a, b: a % b if b else a,
    Kind.MATH: lambda t, *x: PIECEWISE[t.payload](*x) if t.payload in PIECEWISE else smooth(t.payload, *x),
    Kind.CAST: cast,
    Kind.EQ: lambda t, a, b: sign(a - b) == 0,
    Kind.LT: lambda t, a, b: sign(a - b) < 0,
    Kind.LE: lambda t, a, b: sign(a - b) <= 0,
    Kind.NOT: lambda t, a: operator.not_(a),
    Kind.LIST: lambda t, *entries: index(entries),
    Kind.SEQ: lambda t, length, element: Seq(length, element),
    Kind.LEN: lambda t, seq: seq.length,
    Kind.AT: lambda t, seq, k: seq.at(k),
    Kind.TENSOR: tensor,
    Kind.SHAPE: lambda t, array: array.shape,
    Kind.READ: lambda t, array, i: array.at(i),
    Kind.SUM: lambda t, domain, f: sum(map(f, points(domain))),
    Kind.PRODUCT: lambda t, domain, f: math.prod(map(f, points(domain))),
    Kind.MAX: lambda t, domain, f: max(map(f, points(domain)), default=0),
    Kind.ALL: lambda t, domain, f: all(map(f, points(domain))),
    Kind.RECURSE: lambda t, count, start, step: reduce(lambda state, k: step(k, state), below(count), start),
}


class Model:
    def __init__(self, values, outer=None):
        self.known = {given: extended(value, given.payload) for given, value in values.items()}
        self.bound, self.outer = frozenset(values), outer

    def __call__(self, term):
        if self.outer and self.bound.isdisjoint(term.free):
            return self.outer(term)
        if term not in self.known:
            self.known[term] = self._value(term, term.kind, term.args)
        return self.known[term]

    def _value(self, term, kind, args):
        if kind is Kind.LAMBDA:
            return lambda *values: Model(dict(zip(term.variables, values, strict=True)), self)(term.body)
        if kind in (Kind.AND, Kind.OR):
            return (all if kind is Kind.AND else any)(map(self, args))
        if kind is Kind.WHERE:
            return self(args[1 if self(args[0]) else 2])
        if kind is Kind.CALL:
            trace, which = term.payload
            return Model(dict(zip(trace.variables, map(self, args), strict=True)))(simplify(trace.meaning(which)))
        if kind is Kind.WITNESS:
            domain, holds = map(self, term.payload.args)
            spare = 7 if isinstance(domain, int) else index((7,) * domain.length)
            return next((point for point in points(domain) if not holds(point)), spare)
        return STRICT[kind](term, *map(self, args))
