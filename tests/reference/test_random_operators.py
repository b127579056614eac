"""Seeded random operators against the exact interpreter: the same elements, or both find it undefined."""

import os
import random
from fractions import Fraction

import numpy as np
import pytest

from opsem.proofs.core.exact import Lazy, Undefined, exact
from opsem.reference.calls import evaluate
from opsem.spec import (
    Indices,
    Int,
    SpecError,
    Tensor,
    count,
    for_all,
    max_over,
    maximum,
    operator,
    product_over,
    recurse,
    sequence,
    sum_over,
    tensor,
    where,
)


class Writer:
    """Draws one element of an operator on a matrix x, a vector y, a vector of integers z and an integer c."""

    def __init__(self, seed, x, y, z, c):
        self.random, self.x, self.y, self.z, self.c = random.Random(seed), x, y, z, c
        self.sizes = [*x.dims(2), *y.dims(1), *z.dims(1)]

    def one_of(self, *makers):
        return self.random.choice(makers)()

    def integer(self, scope, depth=1):
        if not depth or self.random.random() < 0.45:
            return self.random.choice([*scope, *scope, *scope, self.c, self.c * 0 + 1])
        a, b = self.integer(scope, depth - 1), self.integer(scope, depth - 1)
        return self.one_of(
            lambda: a + b,
            lambda: a - b,
            lambda: 2 * a + b,
            lambda: self.random.choice(self.sizes) - 1 - a,
            lambda: a // 2,
            lambda: a * b,
            lambda: a % (self.c + 2),
            lambda: where(self.c == 1, 0, a),
            lambda: self.read(self.z, [a], 0),
            lambda: self.read(self.z, [a], 0),
        )

    def truth(self, scope):
        a, b = self.random.choice([scope[-1], self.integer(scope)]), self.integer(scope)
        return self.one_of(
            lambda: a == b,
            lambda: b == self.random.choice(scope),
            lambda: a < b,
            lambda: b <= a,
            lambda: (a - self.c) % (self.c + 2) == 0,
            lambda: self.truth(scope) & self.truth(scope),
            lambda: (b <= a) & (a < b + self.c),
            lambda: ~(a < b) | self.truth(scope),
            lambda: self.read(self.y, [a], 0) > 0,
            lambda: for_all(self.domain(scope), lambda k: self.integer([*scope, k]) != a),
        )

    def read(self, x, index, otherwise):
        wrapped = [k % x.shape[axis] for axis, k in enumerate(index)]
        style = self.random.random()
        if style < 0.4:
            return where(x.shape >= 1, x[wrapped], otherwise)
        return x[index] if style < 0.45 else where((x.shape > index) & (x.shape * 0 <= index), x[index], otherwise)

    def domain(self, scope):
        return self.random.choice(self.sizes) if self.random.random() < 0.7 else self.integer(scope)

    def real(self, scope, depth):
        if not depth:
            return self.one_of(
                lambda: self.read(self.x, [self.integer(scope), self.integer(scope)], 0),
                lambda: self.read(self.y, [self.integer(scope)], 1),
            )

        def part(*more):
            return self.real([*scope, *more], depth - 1)

        def guarded(*more):
            return where(self.truth([*scope, *more]), part(*more), 0)

        def keyed(*inner):
            key = self.one_of(
                lambda: self.read(self.z, [inner[0]], 0),
                lambda: 2 * inner[0] + self.integer([*inner, scope[0]]),
                lambda: inner[0] // 2,
            )
            wanted = self.one_of(lambda: scope[-1], lambda: self.read(self.z, [scope[-1]], 0), lambda: 2 * scope[-1])
            return where(key == wanted, self.real(self.random.choice([scope, scope[:1]]) + list(inner), depth - 1), 0)

        def product(k):
            a, b = self.read(self.x, [scope[0], k], 0), self.read(self.x, [k + self.integer([k]), scope[-1]], 0)
            return where(self.truth([*scope, k]), a * b, 0)

        def steps():
            return maximum(self.integer(scope), 0)

        return self.one_of(
            lambda: part() + part(),
            lambda: part() * self.integer(scope) - count(self.domain(scope), lambda k: self.truth([*scope, k])),
            lambda: where(self.truth(scope), part(), part()),
            guarded,
            lambda: sum_over(self.domain(scope), part),
            lambda: sum_over(self.domain(scope), guarded),
            lambda: sum_over(self.domain(scope), guarded),
            lambda: sum_over(self.domain(scope), lambda k: sum_over(self.domain([k]), lambda m: guarded(k, m))),
            lambda: sum_over(self.domain(scope), lambda k: where(self.truth([*scope, k]), part(k) * part(k), 0)),
            lambda: sum_over(self.domain(scope), keyed),
            lambda: sum_over(self.random.choice(self.sizes), keyed),
            lambda: sum_over(self.random.sample(self.sizes, 2), lambda k: keyed(k[0], k[1])),
            lambda: sum_over(self.domain(scope), product),
            lambda: sum_over(self.read(self.z, [scope[0]], 0) ** 2 - 3, part),
            lambda: max_over(maximum(self.domain(scope), 1), part),
            lambda: product_over(self.c + 1, lambda k: where(self.truth([*scope, k]), self.real([*scope, k], 0), 1)),
            lambda: recurse(steps(), self.real(scope, 0), lambda k, total: self.real([*scope, k], 0) - total),
            lambda: recurse(
                steps(),
                sequence(steps() + 1, lambda k: 1.0 * (k * k - scope[0])),  # exact skips the elements that go unread
                lambda _, row: sequence((row.len + 1) // 2, lambda k: row[2 * k] - row[row.len - 1]),
            )[0],
        )


def random_operator(seed):
    @operator
    def drawn(x: Tensor, y: Tensor, z: Indices, c: Int) -> Tensor:
        writer = Writer(seed, x, y, z, c)
        return tensor(writer.random.sample(writer.sizes, 2), lambda i: writer.real([i[0], i[1]], 1 + seed % 2))

    return drawn


def lazy(array, number):
    return Lazy(array.shape, lambda index: number(int(array[index])))


@pytest.mark.parametrize("seed", range(int(os.environ.get("OPSEM_RANDOM_OPERATORS", "40"))))
def test_random_operator_has_its_exact_meaning(seed, as_if_large):
    if seed % 4 < 2:
        as_if_large()
    drawn, rng = random_operator(seed), np.random.default_rng(seed)
    trace = drawn.trace()
    for turn in range(4):
        m, n, p, q = rng.integers(turn > 0, 5, size=4)
        dtype = "int64" if seed % 3 == 0 else "float64"
        x, y = rng.integers(-3, 4, size=(n, m)).astype(dtype).T, rng.integers(-3, 4, size=p).astype(dtype)
        z, c = rng.integers(-1, 5, size=q), int(rng.integers(3))
        values = dict(zip(trace.variables, [lazy(x, Fraction), lazy(y, Fraction), lazy(z, int), c], strict=True))
        try:
            meaning = exact(trace.results[0], values, steps=10**7)
            expected = np.array(list(meaning), dtype).reshape(meaning.extent)
        except Undefined:
            with pytest.raises(SpecError, match="undefined"):
                evaluate(drawn, x, y, z, c)
        else:
            np.testing.assert_array_equal(evaluate(drawn, x, y, z, c), expected, strict=True)
