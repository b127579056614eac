"""Seeded random terms in the public language, and random values for their variables."""

import itertools
import os
import random
from fractions import Fraction

from opsem.proofs.core.exact import Lazy, listed
from opsem.spec import (
    Index,
    Int,
    Real,
    Shape,
    Tensor,
    cast,
    definition,
    exists,
    exp,
    flatten,
    for_all,
    log,
    max_over,
    maximum,
    minimum,
    numel,
    product_over,
    recurse,
    sequence,
    setd,
    sin,
    sqrt,
    sum_over,
    tanh,
    tensor,
    where,
)


def seeds(count):
    """OPSEM_FUZZ=20 tries twenty times as many."""
    return range(count * int(os.environ.get("OPSEM_FUZZ", "1")))


class Writer:
    """Each binder's body may mention every variable round it, which is how a capture would show."""

    def __init__(self, seed, x, s, t, a, b, p):
        self.random, self.x, self.s, self.t, self.p = random.Random(seed), x, s, t, p
        self.integers, self.indices, self.reals = [a, b], [], [p]

    def one_of(self, *makers):
        return self.random.choice(makers)()

    def bound(self, body):
        def within(*variables):
            scopes = [{"Int": self.integers, "Real": self.reals}.get(v.term.sort.name, self.indices) for v in variables]
            for scope, variable in zip(scopes, variables, strict=True):
                scope.append(variable)
            value = body()
            for scope in scopes:
                scope.pop()
            return value

        return within

    def count(self):
        k = self.random.choice(self.integers)
        return self.one_of(lambda: k, lambda: k + 1, lambda: self.s.len, lambda: self.x.rank, lambda: 0 * k + 2)

    def domain(self):
        return self.one_of(
            self.count, self.count, self.count, lambda: self.x.shape, lambda: self.s, lambda: [self.count(), 2]
        )

    def fold(self, folds, body):
        return self.random.choice(folds)(self.domain(), self.bound(body))

    def index(self, depth):
        known = self.random.choice([*self.indices, *self.indices, 0 * self.x.shape, self.t])
        if depth <= 0 or self.random.random() < 0.5:
            return known
        return self.one_of(
            lambda: known % self.x.shape,
            lambda: self.x.shape - 1 - known,
            lambda: known[1:],
            lambda: setd(known, 0, self.integer(depth - 1)),
            lambda: sequence(self.x.rank, self.bound(lambda: self.integer(depth - 1))),
            lambda: where(self.truth(depth - 1), known, self.s),
        )

    def integer(self, depth):
        if depth <= 0 or self.random.random() < 0.2:
            k = self.random.choice([*self.integers, self.integers[-1]])
            return self.one_of(lambda: k, lambda: k, lambda: k, lambda: 0 * k + self.random.randint(-3, 3), self.count)
        m, n = self.integer(depth - 1), self.integer(depth - 1)
        index = self.index(depth - 1)
        return self.one_of(
            lambda: m + n,
            lambda: m - n,
            lambda: m * n,
            lambda: m // n,
            lambda: m % n,
            lambda: m // self.random.choice([-2, 3]),
            lambda: m % self.random.choice([-3, 2]),
            lambda: self.random.choice([maximum, minimum])(abs(m), n),
            lambda: where(self.truth(depth - 1), m, n),
            lambda: index[m],
            lambda: where((0 <= m) & (m < index.len), index[m], n),
            lambda: cast(self.one_of(lambda: cast(100 * m, "uint8"), lambda: cast(self.p, "int8")), "int64") % 7,
            lambda: self.one_of(lambda: numel(self.s), lambda: flatten(self.x.shape, index)),
            lambda: self.fold([sum_over, product_over, max_over], lambda: self.integer(depth - 1)),
            lambda: recurse(self.count(), m, self.bound(lambda: self.integer(depth - 1))),
        )

    def read(self, depth):
        i, x = self.index(depth), self.x
        return self.one_of(lambda: x[i], lambda: where((i.len == x.rank) & (0 <= i) & (i < x.shape), x[i], self.p))

    def real(self, depth, smooth=True):
        if depth <= 0 or self.random.random() < 0.1:
            return self.one_of(
                lambda: self.random.choice(self.reals),
                lambda: self.read(1),
                lambda: self.read(0),
                lambda: self.integer(1) * self.random.choice([1.0, 0.5, -2.0]),
            )
        u, v = self.real(depth - 1, smooth), self.real(depth - 1, smooth)

        def body():
            return self.real(depth - 1, smooth)

        curved = [
            lambda: exp(u) * v,
            lambda: self.random.choice([log, sqrt])(self.one_of(lambda: u, lambda: exp(u) * v, lambda: u * u + 1)),
            lambda: self.random.choice([sin, tanh])(u),
        ]
        return self.one_of(
            lambda: u + v,
            lambda: u - v,
            lambda: u * v,
            lambda: u / v,
            lambda: (u * v + u) / self.random.choice([u, 1 / u, u * v]),
            lambda: self.one_of(lambda: maximum(u, v), lambda: minimum(u, v), lambda: abs(u)),
            lambda: where(self.truth(depth - 1, smooth), u, v),
            lambda: self.fold([sum_over], body),
            lambda: u * self.fold([sum_over], body),
            lambda: self.fold([product_over, max_over], body),
            lambda: tensor(self.x.shape, self.bound(body))[self.index(1)],
            *curved * smooth,
        )

    def truth(self, depth, smooth=False):
        m, n = self.random.choice([self.integers[-1], self.integer(depth - 1)]), self.integer(depth - 1)
        plain = [lambda: m == n, lambda: m < n, lambda: m >= n, lambda: m > self.random.randint(-1, 1)]
        if depth <= 0:
            return self.one_of(*plain)
        return self.one_of(
            *plain,
            lambda: self.real(depth - 1, smooth) < self.real(depth - 1, smooth),
            lambda: self.truth(depth - 1) & self.truth(depth - 1),
            lambda: ~self.truth(depth - 1) | self.truth(depth - 1),
            lambda: self.index(depth - 1) == self.index(depth - 1),
            lambda: self.index(depth - 1) <= self.x.shape,
            lambda: self.fold([for_all, exists], lambda: self.truth(depth - 1)),
        )


def written(seed, write, kind=definition):
    """A definition whose body is `write(writer)`."""

    def drawn(x: Tensor, s: Shape, t: Index, a: Int, b: Int, p: Real):
        return write(Writer(seed, x, s, t, a, b, p))

    return kind(drawn)


def inputs(trace, seed, count):
    """Small values, among them zeros, negative numbers and empty shapes."""
    draw = random.Random(seed)
    for _ in range(count):
        rank = draw.choice([0, 1, 1, 2, 2])
        shape = tuple(draw.choice([0, 1, 2, 2, 2, 3]) for _ in range(rank))
        entries = {i: Fraction(draw.randint(-6, 6), 4) for i in itertools.product(*map(range, shape))}
        s = [draw.choice([0, 1, 2, 2]) for _ in range(draw.choice([rank, draw.randint(0, 2)]))]
        t = [draw.choice([-1, 0, 0, 1, 1]) for _ in range(draw.choice([rank, rank, 1]))]
        scalars = draw.randint(-3, 3), draw.randint(-2, 3), Fraction(draw.randint(-5, 5), 2)
        values = Lazy(shape, entries.__getitem__), listed(s), listed(t), *scalars
        yield dict(zip(trace.variables, values, strict=True))
