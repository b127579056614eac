"""Operators with their sums written in place, and the gradients derived from them: as written, but not quadratic."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opsem import evaluate, ops
from opsem.reference.calls import Call
from opsem.reference.interpreter import reductions
from opsem.spec import (
    Indices,
    SpecError,
    Tensor,
    entries_of,
    exp,
    gradient,
    max_over,
    nth,
    occurrences,
    offset,
    operator,
    product_over,
    require,
    segment_of,
    sequence,
    sqrt,
    sum_over,
    tensor,
    where,
)

rng = np.random.default_rng(0)


def real(*shape):
    return rng.standard_normal(shape)


def skewed(count, total):
    """Lengths of which the first is half the total, and some are 0."""
    return np.bincount(rng.integers(count, size=total) * (np.arange(total) % 2), minlength=count)


@operator
def group_norm(x: Tensor) -> Tensor:
    rows, n = x.dims(2)
    require(rows % 2 == 0)

    def average(r, f):
        return sum_over([2, n], lambda t: f(x[r // 2 * 2 + t[0], t[1]])) / (2 * n)

    def mean(r):
        return average(r, lambda v: v)

    return tensor(x.shape, lambda i: (x[i] - mean(i[0])) / sqrt(average(i[0], lambda v: (v - mean(i[0])) ** 2) + 1e-5))


@operator
def causal_attention(q: Tensor, v: Tensor) -> Tensor:
    _, width = q.dims(2)
    require(v.shape == q.shape)

    def score(i, j):
        return sum_over(width, lambda c: q[i, c] * v[j, c])

    def weight(i, j):
        return exp(score(i, j) - max_over(i + 1, lambda t: score(i, t)))

    def total(i):
        return sum_over(i + 1, lambda j: weight(i, j))

    return tensor(q.shape, lambda i: sum_over(i[0] + 1, lambda j: weight(i[0], j) * v[j, i[1]] / total(i[0])))


@operator
def sparse_product(values: Tensor, columns: Indices, lengths: Indices, x: Tensor) -> Tensor:
    cuts = entries_of(lengths)

    def term(q):
        return values[q] * x[columns[q]]

    return tensor([cuts.len], lambda i: sum_over(cuts[i[0]], lambda t: term(offset(cuts, i[0]) + t)))


@operator
def segment_softmax(x: Tensor, lengths: Indices) -> Tensor:
    cuts = entries_of(lengths)

    def total(s):
        return sum_over(cuts[s], lambda t: exp(x[offset(cuts, s) + t]))

    return tensor(x.shape, lambda i: exp(x[i]) / total(segment_of(cuts, i[0])))


@operator
def segment_max(x: Tensor, ids: Indices) -> Tensor:
    return tensor(x.shape, lambda i: max_over(x.shape[0], lambda k: where(ids[k] == i[0], x[k], -9.0)))


@operator
def product(x: Tensor) -> Tensor:
    return product_over(x.dims(1)[0], lambda k: 1 + x[k] / 100)


@operator
def hashed_parts(keys: Indices, x: Tensor):
    ids = entries_of(keys) * 31 // 7 % x.dims(1)[0]
    return sequence(ids.len, lambda s: tensor([occurrences(ids, s, ids.len)], lambda i: x[nth(ids, s, i[0])]))


CASES = {
    group_norm: lambda n: (real(4, n // 4),),
    causal_attention: lambda n: (real(n // 30, 30) / 5, real(n // 30, 30)),
    sparse_product: lambda n: (real(n), rng.integers(n, size=n), skewed(n, n), real(n)),
    segment_softmax: lambda n: (real(n), skewed(n, n)),
    segment_max: lambda n: (real(n), rng.integers(n, size=n)),
    product: lambda n: (real(n),),
    hashed_parts: lambda n: (rng.integers(n, size=n) * (np.arange(n) % 2), real(n)),
}
every_case = pytest.mark.parametrize("op", CASES, ids=lambda op: op.name)


def as_written(definition, *args):
    call = Call(definition, *args)
    with np.errstate(all="ignore"):
        return call.run(call.plan.results)


def flat(results):
    return np.concatenate(results, axis=None) if isinstance(results, list | tuple) else results.ravel()


@every_case
@pytest.mark.parametrize("odd", [0.5, np.inf])
def test_rearranging_keeps_the_values(op, odd):
    args = CASES[op](120)
    next(arg for arg in args if arg.dtype == float).flat[-1] = odd
    (y,) = as_written(op, *args)
    dy = [real(*part.shape) for part in y] if isinstance(y, list) else real(*y.shape)
    assert_allclose(flat(evaluate(op, *args)), flat(y), atol=1e-12)
    assert_allclose(flat(evaluate(op.gradient, dy, *args)), flat(as_written(op.gradient, dy, *args)), atol=1e-11)


@every_case
def test_no_grid_is_quadratic(op, monkeypatch):
    n = 6000
    small, args = CASES[op](300), CASES[op](n)
    evaluate(op.gradient, evaluate(op, *small), *small)
    monkeypatch.setattr(reductions, "PIECE", n * n)
    tracemalloc.start()
    try:
        evaluate(op.gradient, evaluate(op, *args), *args)
        assert tracemalloc.get_traced_memory()[1] < n * n // 2
    finally:
        tracemalloc.stop()


def test_a_huge_integer_beside_a_ragged_sum_gets_no_table():
    @operator
    def scaled(x: Tensor, lengths: Indices, scales: Indices):
        _, cuts, (n,) = x.dims(1), entries_of(lengths), scales.dims(1)
        return tensor([n, cuts.len], lambda i: sum_over(cuts[i[1]], lambda t: x[offset(cuts, i[1]) + t] * scales[i[0]]))

    assert evaluate(scaled, np.ones(301), [1, 300], [0, 10**12]).tolist() == [[0, 0], [1e12, 3e14]]


def test_a_factor_that_is_infinite_stays_in_its_sum():
    @operator
    def scaled(x: Tensor, scale: Tensor) -> Tensor:
        return tensor(scale.shape, lambda i: sum_over(x.shape[0], lambda k: x[k] * scale[i]))

    assert_array_equal(evaluate(scaled, np.arange(1000.0), [2, np.inf]), [999000, np.nan])


def test_a_derived_gradient_is_undefined_with_its_operator_or_a_written_gradient():
    @operator
    def shifted(x: Tensor) -> Tensor:
        return tensor(x.shape, lambda i: x[i + 1])

    @operator
    def copied(x: Tensor) -> Tensor:
        return ops.identity(x)

    @gradient(copied)
    def copied_grad(dy: Tensor, x: Tensor) -> Tensor:
        return shifted(dy)

    @operator
    def twice(x: Tensor) -> Tensor:
        return 2 * copied(x)

    for op in (shifted, twice):
        with pytest.raises(SpecError, match="undefined"):
            evaluate(op.gradient, [1.0], [1.0])
