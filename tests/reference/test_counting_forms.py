"""Counts, stable orders and searches as users may spell them: the exact meaning, without a quadratic grid."""

import os
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opsem import evaluate, ops
from opsem.proofs.core.exact import Lazy, exact
from opsem.reference.interpreter import reductions
from opsem.spec import (
    Indices,
    Tensor,
    cast,
    count,
    exists,
    for_all,
    max_over,
    minimum,
    operator,
    product_over,
    sequence,
    sum_over,
    tensor,
    where,
)
from opsem.spec.errors import TooLarge


class Data:
    """n values x, keys z and lengths w, and a matrix of keys m with two rows."""

    def __init__(self, x, z, w, m):
        self.x, self.z, self.w, self.m = x, z, w, m
        self.n = x.dims(1)[0]

    def each(self, entry):
        return tensor([self.n], lambda i: entry(i[0]))

    def rows(self, entry):
        return tensor([2, self.n], lambda i: entry(i[0], i[1]))

    def parts(self, size, entry):
        return sequence(self.n, lambda s: tensor([size(s)], lambda i: entry(s, i[0])))

    def count(self, holds):
        return count(self.n, holds)

    def total(self, holds, value):
        return sum_over(self.n, lambda j: where(holds(j), value(j), 0))

    def seen(self, key, m):
        return count(m, lambda j: self.z[j] == key)

    def size(self, key):
        return self.seen(key, self.n)

    def nth(self, key, p):
        return self.count(lambda k: self.seen(key, k + 1) <= p)

    def offset(self, s):
        return sum_over(s, lambda t: self.w[t])

    def segment(self, q):
        return self.count(lambda s: self.offset(s + 1) <= q)

    def holds(self, s, q):
        return (self.offset(s) <= q) & (q < self.offset(s + 1))

    def within(self, k):
        return minimum(k, self.n - 1)


FORMS = {
    "earlier": lambda d: d.each(lambda k: d.seen(d.z[k], k)),
    "earlier or same": lambda d: d.each(lambda k: d.seen(d.z[k], k + 1)),
    "earlier by guard": lambda d: d.each(lambda k: d.count(lambda j: (k > j) & (d.z[k] % 3 == d.z[j] % 3))),
    "earlier of fewer": lambda d: d.each(lambda k: count(d.n - 3, lambda j: (j < k) & (d.z[j] == d.z[k]))),
    "later": lambda d: d.each(lambda k: d.count(lambda j: (j > k) & (d.z[j] - d.z[k] == 0))),
    "earlier on two keys": lambda d: d.each(lambda k: count(k, lambda j: (d.z[j] == d.z[k]) & (d.w[j] == d.w[k]))),
    "earlier and masked": lambda d: d.each(lambda k: count(k, lambda j: (d.z[j] == d.z[k]) & (d.x[j] > 0))),
    "earlier in a row": lambda d: d.rows(lambda r, k: count(k, lambda j: d.m[r, j] == d.m[r, k])),
    "huge keys": lambda d: d.each(lambda k: count(k, lambda j: d.z[j] * 2**70 == d.w[k] * 2**70)),
    "sparse keys": lambda d: d.each(lambda k: d.count(lambda j: d.z[j] * 10**9 == (d.z[k] + 1) * 10**9)),
    "sum of casts": lambda d: d.each(lambda k: sum_over(k, lambda j: cast(d.z[j] == d.z[k], "int64"))),
    "product of marks": lambda d: d.each(
        lambda k: sum_over(d.n, lambda j: where(j < k, 1, 0) * where(d.z[j] == d.z[k], 1, 0) * d.w[j])
    ),
    "up to an offset": lambda d: d.rows(lambda s, g: d.seen(s, minimum(d.offset(g), d.n))),
    "in a segment": lambda d: d.rows(lambda s, g: count(d.w[g], lambda t: d.z[d.within(d.offset(g) + t)] == s)),
    "running by key": lambda d: d.each(lambda k: d.total(lambda j: (j <= k) & (d.z[j] == d.z[k]), lambda j: d.x[j])),
    "running rows by key": lambda d: d.rows(
        lambda r, k: d.total(lambda j: (j <= k) & (d.z[j] == d.z[k]), lambda j: d.x[j] * d.m[r, j])
    ),
    "running product": lambda d: d.each(
        lambda k: product_over(k, lambda j: where(d.z[j] == d.z[k], where(d.x[j] < 0, -1.0, 1.0), 1.0))
    ),
    "previous": lambda d: d.each(lambda k: max_over(d.n, lambda j: where((j < k) & (d.z[j] == d.z[k]), j, -1))),
    "is first": lambda d: d.each(lambda k: for_all(k, lambda j: d.z[j] != d.z[k])),
    "nth": lambda d: d.rows(lambda s, p: d.nth(s, p - 1)),
    "nth of own key": lambda d: d.each(lambda k: d.nth(d.z[k], d.w[k])),
    "nth by strict prefix": lambda d: d.rows(lambda s, p: d.count(lambda k: p + 1 > d.seen(s, k))),
    "nth by guard": lambda d: d.rows(
        lambda r, p: d.count(lambda k: d.count(lambda j: (j <= k) & (d.m[r, j] == d.z[0])) < p)
    ),
    "nth that holds": lambda d: d.rows(lambda r, p: d.count(lambda k: count(k + 1, lambda j: d.m[r, j] > 1) <= p)),
    "segment": lambda d: d.each(d.segment),
    "segment by maximum": lambda d: d.each(lambda q: max_over(d.n, lambda s: where(d.offset(s) <= q, s, 0))),
    "segment by range": lambda d: d.each(lambda q: d.total(lambda s: d.holds(s, q), lambda s: d.x[s] * q)),
    "in a range": lambda d: d.each(lambda q: exists(d.n, lambda s: (d.z[s] <= q) & (q < d.z[s] + d.w[s]))),
    "unsorted": lambda d: d.each(lambda q: d.count(lambda j: d.z[j] >= q - d.w[q])),
    "smaller": lambda d: d.each(lambda k: d.count(lambda j: d.x[j] < d.x[k])),
    "not smaller": lambda d: d.each(lambda k: d.count(lambda j: d.x[j] >= d.x[k] + 1)),
    "larger in a row": lambda d: d.rows(lambda r, k: d.count(lambda j: d.m[r, j] * 1.0 > d.x[k])),
    "place in a sort": lambda d: d.each(
        lambda k: d.count(lambda j: (d.x[j] < d.x[k]) | ((d.x[k] == d.x[j]) & (j < k)))
    ),
    "between values": lambda d: d.each(lambda k: d.count(lambda j: (d.x[k] <= d.x[j]) & (d.x[j] < 2 * d.x[k]))),
    "between keys": lambda d: d.each(lambda k: d.count(lambda j: (d.w[k] < d.z[j]) & (d.z[j] <= k))),
    "all but one": lambda d: d.each(lambda k: d.total(lambda j: j != k, lambda j: d.x[j])),
    "pairs": lambda d: tensor([1], lambda _: sum_over(d.n, lambda k: d.seen(d.z[k], k))),
    "ties by key": lambda d: d.each(lambda s: d.count(lambda j: where(d.z[j] == s, d.x[j], -1) == d.x[s])),
    "smaller in a segment": lambda d: d.rows(
        lambda r, s: count(d.w[s], lambda t: d.x[d.within(d.offset(s) + t)] < d.m[r, s])
    ),
    "sum of smaller": lambda d: d.each(lambda k: d.total(lambda j: d.x[j] <= d.x[k], lambda j: d.x[j])),
    "equal values": lambda d: d.each(lambda k: d.count(lambda j: d.x[j] == d.x[k] - 1)),
    "is listed": lambda d: d.each(lambda r: max_over(d.n, lambda k: where(r == d.z[k], 1, 0))),
    "multi-hot": lambda d: d.rows(lambda c, s: exists(d.w[s], lambda t: d.z[d.within(d.offset(s) + t)] == c)),
    "marked": lambda d: d.rows(lambda r, c: where(exists(d.n, lambda j: (d.w[j] == r) & (d.z[j] == c)), 2.0, -1.0)),
    "one-hot in segments": lambda d: d.rows(
        lambda r, q: where(d.m[r, d.within(s := d.segment(q))] == q - d.offset(s), 1.0, 0.0)
    ),
    "segment sums": lambda d: d.rows(
        lambda r, s: sum_over(d.w[s], lambda t: d.x[d.within(d.offset(s) + t)] * d.m[r, 0])
    ),
    "segment maxima": lambda d: d.each(
        lambda s: where(d.w[s] > 0, max_over(d.w[s], lambda t: d.z[d.within(d.offset(s) + t)]), 9)
    ),
    "segments of any length": lambda d: d.each(
        lambda s: sum_over(d.w[s] - 1, lambda t: (sum_over(s, lambda u: d.w[u] - 1) + t) ** 2)
    ),
    "partition": lambda d: d.parts(d.size, lambda s, p: d.x[d.nth(s, p)]),
    "partition by sum": lambda d: d.parts(
        d.size, lambda s, p: d.total(lambda k: (d.z[k] == s) & (d.seen(s, k) == p), lambda k: d.x[k])
    ),
    "sums by shard": lambda d: d.parts(lambda _: 2, lambda s, r: d.total(lambda k: d.z[k] == s, lambda k: d.m[r, k])),
    "split": lambda d: d.parts(lambda s: d.w[s], lambda s, t: d.x[d.within(d.offset(s) + t)]),
}


def defined(form):
    @operator
    def formed(x: Tensor, z: Indices, w: Indices, m: Indices):
        z.dims(1), w.dims(1), m.dims(2)
        return FORMS[form](Data(x, z, w, m))

    return formed


def drawn(rng, n, keys):
    x = rng.integers(-3, 4, n).astype(float)
    return x, rng.integers(-1, keys, n), rng.integers(3, size=n), rng.integers(keys, size=(n, 2)).T


def as_lazy(array):
    return Lazy(array.shape, lambda i: (Fraction if array.dtype == float else int)(array[i]))


def spelt_out(value):
    if not isinstance(value, Lazy):
        return value
    entries = list(map(spelt_out, value))
    return np.reshape(entries, value.extent).tolist() if isinstance(value.extent, tuple) else entries


@pytest.mark.parametrize("form", FORMS)
def test_a_form_has_its_exact_meaning(form, as_if_large):
    formed, rng = defined(form), np.random.default_rng(len(form))
    for turn, n in enumerate([0, 1, 5, 9, 7, 6, 5] * int(os.environ.get("OPSEM_RANDOM_OPERATORS", "1"))):
        if turn >= 4:
            as_if_large()
        args = drawn(rng, n, keys=[2, 5][turn % 2])
        lazy = map(as_lazy, args)
        meaning = exact(formed.trace().results[0], dict(zip(formed.trace().variables, lazy, strict=True)), 10**7)
        for x in (args[0], args[0].astype("int32")):
            assert [part.tolist() for part in evaluate(formed, x, *args[1:])] == spelt_out(meaning)


@pytest.mark.parametrize("form", FORMS)
def test_a_form_builds_no_quadratic_grid(form, monkeypatch):
    n = 3000
    x, z, w, m = drawn(np.random.default_rng(0), n, keys=n)
    z[::2], w[0] = 1, n  # one long shard, and one long segment
    formed = defined(form)
    evaluate(formed, x[:3], z[:3], w[:3] % 2, m[:, :3])
    monkeypatch.setattr(reductions, "PIECE", n * n)
    tracemalloc.start()
    try:
        evaluate(formed, x, z, w, m)
        assert tracemalloc.get_traced_memory()[1] < n * n // 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_nan_is_neither_below_nor_above_nor_equal(dtype):
    x = np.array([np.nan, 1, -np.inf, 1, np.inf, -0.0, 0, np.nan, 2]).astype(dtype)
    _, z, w, m = drawn(np.random.default_rng(0), len(x), 3)
    point, other = x.astype(float)[:, None], x.astype(float)
    assert_array_equal(evaluate(defined("smaller"), x, z, w, m), (other < point).sum(1))
    assert_array_equal(evaluate(defined("not smaller"), x, z, w, m), (other >= point + 1).sum(1))
    assert_array_equal(evaluate(defined("between values"), x, z, w, m), ((point <= other) & (other < 2 * point)).sum(1))
    assert_array_equal(evaluate(defined("equal values"), x, z, w, m), (other == point - 1).sum(1))
    assert_array_equal(evaluate(defined("larger in a row"), x, z, w, m), (m[:, None] > point).sum(2))


@pytest.mark.parametrize("own", [0, 1])
def test_nan_is_no_repeat_of_itself_or_of_another(own):
    @operator
    def repeats(x: Tensor):
        return tensor(x.dims(1), lambda i: count(i[0] + own, lambda j: x[j] == x[i[0]]))

    x = np.array([np.nan, 1, np.nan, 1, 0, -0.0, np.nan])
    assert_array_equal(evaluate(repeats, x), np.tril(x[:, None] == x, own - 1).sum(1))


def test_a_sum_by_key_keeps_one_keys_infinity_from_the_others():
    x, z = np.array([np.inf, 1, 2, 3]), np.array([0, 1, 0, 1])
    assert evaluate(defined("running by key"), x, z, z, [z, z]).tolist() == [np.inf, 1, np.inf, 4]


def test_the_least_int64_is_a_maximum_like_any_other():
    @operator
    def maxima(z: Indices, keys: Indices):
        (n,), _ = z.dims(1), keys.dims(1)
        by_key = tensor([n], lambda i: max_over(n, lambda k: where(keys[k] == i[0], z[k], -(2**63))))
        return by_key, tensor([n], lambda i: max_over(minimum(2, n - i[0]), lambda k: z[i[0] + k]))

    for found in evaluate(maxima, [5, -(2**63), -(2**63)], [0, 1, 2]):
        assert found.tolist() == [5, -(2**63), -(2**63)]


@pytest.mark.parametrize("shards", [3, 300, 70_000])
def test_partition_is_a_stable_sort(shards):
    keys = np.random.default_rng(0).integers(-(2**62), 2**62, 5000)
    parts = evaluate(ops.partition, keys, keys, shards)
    assert_array_equal(np.concatenate(parts), keys[np.argsort(keys % shards, kind="stable")])
    assert_array_equal(evaluate(ops.gather_by_key, keys, parts), keys)


@pytest.mark.parametrize(
    ("name", "args", "size"),
    [
        ("partition", ([1], [1.0], 10**12), "a list of 1,000,000,000,000 parts"),
        ("lengths_partition", ([1], [1], [1.0], 10**12), "a list of 1,000,000,000,000 parts"),
        ("split_equal", ([], 10**12, 0), "a list of 1,000,000,000,000 parts"),
        ("split_every", (np.broadcast_to(1.0, (1000, 10**9)), 1, 0), "1,000 parts needs at least 8,000,000,"),
        ("one_hot", ([1], 10**12), "4,000,000,000,000 bytes"),
        ("segment_one_hot", ([1], [1], 10**12), "4,000,000,000,000 bytes"),
        ("padded_segment_one_hot", ([1], [10**12 - 1], 2), "8,000,000,000,000 bytes"),
    ],
)
def test_a_huge_result_is_refused_with_its_size(name, args, size):
    with pytest.raises(TooLarge, match=size):
        evaluate(getattr(ops, name), *args)
