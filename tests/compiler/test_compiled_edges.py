"""Calls on which a compiled kernel could most easily differ from `evaluate`."""

import array

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opsem
from opsem import SpecError, evaluate, ops
from opsem.spec import (
    Indices,
    Real,
    Tensor,
    Tensors,
    cast,
    count,
    for_all,
    operator,
    recurse,
    require,
    sum_over,
    tensor,
    where,
)

pytest.importorskip("numba")


def agrees(op, *args):
    kernel = opsem.compile(op)
    assert_array_equal(kernel(*args), evaluate(op, *args), strict=True)
    assert kernel.why_not(*args) is None


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_a_cast_to_float8_rounds_to_even_and_saturates(dtype):
    @operator
    def stored(x: Tensor) -> Tensor:
        return cast(x, dtype)

    values = np.sort(np.arange(256, dtype=np.uint8).view(dtype).astype(float))
    ties = (values[1:] + values[:-1]) / 2
    x = np.concatenate([values, ties, ties * (1 + 1e-12), ties * (1 - 1e-12), [1e300, -np.inf, -1e-300]])
    x = np.append(x[x == x], np.nan)
    assert opsem.compile(stored).why_not(x) is None
    assert_array_equal(opsem.compile(stored)(x).view("uint8"), evaluate(stored, x).view("uint8"))
    with np.errstate(all="ignore"):
        assert_array_equal(evaluate(stored, ties[np.isfinite(ties)]), ties[np.isfinite(ties)].astype(dtype))
    assert float(evaluate(stored, 1e300)) == values[np.isfinite(values)].max()


def test_a_shift_by_data_is_exact_however_far_it_goes():
    @operator
    def shifted(x: Indices, places: Indices) -> Indices:
        require(x.shape == places.shape)
        return tensor(x.shape, lambda i: x[i] >> places[i])

    x = np.array([-(2**62) - 1, 2**62, -7, 7])
    agrees(shifted, x, np.array([62, 62, 0, 1]))
    assert opsem.compile(shifted)(x, np.array([63, 70, 1, 1])).tolist() == [-1, 0, -4, 3]
    with pytest.raises(SpecError, match="undefined"):
        opsem.compile(shifted)(x, np.array([0, 0, 0, -1]))


def test_a_parameter_may_have_any_name():
    @operator
    def decayed(x: Tensor, fetched: Tensor, state: Real) -> Tensor:
        (n,) = x.dims(1)
        return tensor([n], lambda i: recurse(i[0] + 1, 0.0, lambda k, p: p * state + x[k] * fetched[()]))

    agrees(decayed, np.arange(4.0), np.array(3.0), 0.5)


def test_a_guarded_read_of_a_part_that_the_list_lacks():
    @operator
    def plus_third(parts: Tensors, y: Tensor) -> Tensor:
        require(for_all(parts.len, lambda k: parts[k].rank == 0), "the parts are scalars")
        return tensor(y.shape, lambda i: y[i] + where(parts.len > 2, parts[2][()], 0))

    for length in 2, 3:
        agrees(plus_third, [np.ones(())] * length, np.ones(5))


def test_a_new_string_does_not_get_the_plan_of_one_that_is_gone():
    for k in range(10, 100):
        assert opsem.compile(ops.pad)(["xx"], (1,), (0,), (0,), str(k))[0] == f"{k}"


def test_out_may_overlap_an_argument_that_is_no_numpy_array():
    x = array.array("d", range(10_000))
    assert_array_equal(opsem.compile(ops.flip)(x, 0, out=np.frombuffer(x)), np.arange(10_000)[::-1])


@operator
def by_rank(x: Tensor) -> Tensor:
    (n,) = x.dims(1)
    return tensor([n], lambda i: x[count(n, lambda k: x[k] <= x[i]) - 1])


@operator
def first(x: Tensor) -> Tensor:
    (n,) = x.dims(1)
    return tensor([n], lambda i: x[where(x[i] + 1 > x[i], 0, n)])


@pytest.mark.parametrize(
    ("op", "x"), [(by_rank, np.array([1, np.nan])), (first, np.array([1, 1e300])), (first, np.int8([1, 127]))]
)
def test_a_read_that_is_only_in_bounds_over_the_reals_is_checked(op, x):
    agrees(op, np.array([2, 1], x.dtype))
    with pytest.raises(SpecError, match="is in bounds"):
        opsem.compile(op)(x)


def test_a_requirement_is_as_precise_on_a_warm_call():
    @operator
    def budget(x: Tensor) -> Tensor:
        require(sum_over(x.shape, lambda i: x[i]) <= 1, "within the budget")
        return x * 2

    agrees(budget, np.float32([0.5, 0.5]))
    with pytest.raises(SpecError, match="within the budget"):
        opsem.compile(budget)(np.float32([1, 1e-9]))


@operator
def compared(x: Tensor, t: Real) -> Tensor:
    def tests(a):
        return [a < t, a <= t, a > t, a >= t, a == t]

    return tensor(x.shape, lambda i: sum(where(test, 2.0**k, 0.0) for k, test in enumerate(tests(x[i]))))


@pytest.mark.parametrize("t", [0.1, 0.7, -0.1, 0.5, 1e-60, 1e60, -1e60, np.inf, np.nan])
def test_a_threshold_is_not_rounded_to_the_values(t):
    near = np.float32([0.1, 0.7, -0.1, 0.5, 0, np.inf, -np.inf, np.nan])
    agrees(compared, np.concatenate([near, np.nextafter(near, 1), np.nextafter(near, -1)]), t)


def positive_totals(x):
    m, n = x.dims(2)
    totals = tensor([m], lambda i: sum_over(n, lambda k: x[i[0], k]))
    require(for_all(m, lambda r: totals[r] > 0), "each total is positive")
    return totals


@operator
def totals(x: Tensor) -> Tensor:
    return positive_totals(x)


@operator
def shares(x: Tensor) -> Tensor:
    totals = positive_totals(x)
    return tensor(x.shape, lambda i: x[i] / totals[i[0]])


@pytest.mark.parametrize("op", [totals, shares])
def test_out_is_left_alone_if_the_last_row_breaks_a_requirement(op):
    x = np.ones((2000, 256))
    expected = evaluate(op, x)
    out = opsem.compile(op)(x, out=np.empty_like(expected))
    assert_array_equal(out, expected)
    out[...], x[-1] = 0, -1
    with pytest.raises(SpecError, match="each total is positive"):
        opsem.compile(op)(x, out=out)
    assert not out.any()


def test_out_is_left_alone_if_the_result_is_several_arrays():
    x = np.ones(4)
    for op, args, out in [(ops.add_grad, (x, x, x), np.zeros(4)), (ops.split_equal, (x, 2, 0), np.zeros((2, 2)))]:
        with pytest.raises(SpecError, match="out must be a"):
            opsem.compile(op)(*args, out=out)
        assert not out.any()


def test_a_temporary_that_holds_one_column_is_transposed():
    rng = np.random.default_rng(0)
    dy, x = rng.normal(size=(10, 513, 257)).T, rng.normal(size=(10, 257, 513)).transpose(1, 2, 0)
    assert np.allclose(opsem.compile(ops.softmax_grad)(dy, x, 0), evaluate(ops.softmax_grad, dy, x, 0))


def test_an_index_is_compared_exactly():
    @operator
    def at_place(x: Tensor) -> Tensor:
        return tensor(x.shape, lambda i: where(x[i] == i[0] + 2**24, 1.0, 0.0))

    agrees(at_place, np.float32([2**24, 2**24]))


@pytest.mark.parametrize("sizes", [[0, 500, 0, 201, 0], [3, 0, 1, 0, 2]])
def test_long_groups_of_rows_are_multiplied_one_by_one_and_short_ones_together(sizes):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-3, 4, shape).astype("float32") for shape in [(sum(sizes), 150), (5, 150, 130)])
    kernel = opsem.compile(ops.grouped_matmul)
    assert_array_equal(kernel(x, w, sizes), np.einsum("tk,tkn->tn", x, w.repeat(sizes, 0)))
    assert kernel.why_not(x, w, sizes) is None
