"""What evaluate accepts, what it does with each dtype, and how it refuses."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opsem import SpecError, evaluate, ops
from opsem.reference.dtypes import Takes, accepted_dtypes
from opsem.spec import Indices, Int, Tensor, cast, operator, recurse, require, sequence, tensor, where

pytestmark = pytest.mark.filterwarnings("error")
X = np.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int8", "uint64", "S2", "complex64"])
@pytest.mark.parametrize("n", [3, 128])
def test_moving_data_keeps_every_bit(dtype, n):
    dtype = np.dtype(dtype)
    x = np.frombuffer(np.random.default_rng(0).bytes(n * n * dtype.itemsize), dtype).reshape(n, n).T
    rows = np.arange(n)[::-1]
    padded = np.zeros((2 * n, n), dtype)
    padded[1::2] = x
    for found, expected in [
        (evaluate(ops.tile, x, (2, 1)), np.tile(x, (2, 1))),
        (evaluate(ops.gather_rows, x, rows), x[rows]),
        (evaluate(ops.concat, x, x, 1), np.concatenate([x, x], 1)),
        (evaluate(ops.where, np.eye(n, dtype=bool), x, x.T), np.where(np.eye(n), x, x.T)),
        (evaluate(ops.pad, x, (1, 0), (0, 0), (1, 0), 0), padded),
    ]:
        assert (found.dtype, found.tobytes()) == (dtype, expected.tobytes())


@pytest.mark.parametrize("dtype", ["U", "T", "O"])
def test_strings(dtype):
    x = np.array(["a", "bc"], dtype)
    assert evaluate(ops.tile, x, (2,)).tolist() == ["a", "bc", "a", "bc"]
    assert evaluate(ops.concat, x, ["long"], 0).tolist() == ["a", "bc", "long"]
    assert evaluate(ops.pad, x, (1,), (0,), (0,), "none").tolist() == ["none", "a", "bc"]
    assert evaluate(ops.tile, x[0, ...], ()).tolist() == "a"


def test_accepted_dtypes_come_from_the_term():
    found = [accepted_dtypes(op.trace()) for op in (ops.pad, ops.where, ops.matmul, ops.max_axis, ops.mean_axis)]
    assert found == [Takes.ANYTHING, Takes.ANYTHING, Takes.NUMBERS, Takes.NUMBERS, Takes.FLOATS]


def test_integers_wrap_and_never_pass_through_a_float():
    big = np.array([2**62 + 1, 2**62 + 1])
    assert evaluate(ops.sum_axis, big, 0) == -(2**63) + 2
    assert evaluate(ops.dot, big, [1, 0]) == evaluate(ops.max_axis, big, 0) == 2**62 + 1
    assert evaluate(ops.pad, big, (1,), (0,), (0,), 2**62 + 3)[0] == 2**62 + 3
    assert_array_equal(evaluate(ops.sub, np.uint8([1]), 2), np.uint8([255]), strict=True)
    assert_array_equal(evaluate(ops.tree_sum, np.int8([100, 100, 1])), np.int8(-55), strict=True)


def test_a_constant_is_compared_as_written():
    @operator
    def clipped(x: Tensor) -> Tensor:
        return tensor(x.shape, lambda i: where(x[i] < 300, x[i], 0))

    assert evaluate(clipped, np.int8([100])).tolist() == [100]


@pytest.mark.parametrize(("dtype", "half"), [(ml_dtypes.bfloat16, 2.0**-8), (np.float16, 2.0**-11)])
def test_floats_are_rounded_once(dtype, half):
    # Just above a tie, by less than float32 can hold.
    x, y = np.array([1, half, 2.0**-14], dtype), np.array([1, 1, 2.0**-14], dtype)
    assert float(evaluate(ops.dot, x, y)) == 1 + 2 * half
    assert float(evaluate(ops.dot, -x, y)) == -1 - 2 * half


def test_special_values_raise_no_warning():
    assert_array_equal(evaluate(ops.div, [1, 0, -1], 0), [np.inf, np.nan, -np.inf])
    assert evaluate(ops.mul, np.float16(60000), 2) == np.inf
    assert evaluate(ops.logsumexp, [-np.inf, -np.inf], 0) == -np.inf
    assert np.isnan(evaluate(ops.mean_axis, [], 0))
    assert np.isnan(evaluate(ops.max_axis, np.array([1, np.nan, 2], "bfloat16"), 0))


@pytest.mark.parametrize("x", [X.tolist(), X.astype(">f8"), np.asfortranarray(X), np.broadcast_to(X, X.shape), list(X)])
def test_any_form_of_a_tensor(x):
    assert_array_equal(evaluate(ops.tile, x, np.array([1, 2], "uint8")), np.tile(X, (1, 2)), strict=True)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint64", ">i4"])
def test_any_integer_dtype_indexes(dtype):
    assert evaluate(ops.gather_rows, np.arange(300), np.array([127, 0], dtype)).tolist() == [127, 0]


def test_lists_take_the_dtype_of_the_arrays():
    assert_array_equal(evaluate(ops.add, [0.1], np.float32([0])), np.float32([0.1]), strict=True)
    assert_array_equal(evaluate(ops.pad, [1], [1], [0], [0], 0.5), np.array([0.5, 1]), strict=True)
    assert_array_equal(evaluate(ops.add, [1], 0.5), np.array([1.5]), strict=True)
    assert_array_equal(evaluate(ops.sum_axis, x=[1, 2], axis=np.int8(0)), np.array(3), strict=True)


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    x = torch.tensor([1.0, 2.0], dtype=torch.bfloat16, requires_grad=True)
    assert_array_equal(evaluate(ops.gather_rows, x, torch.tensor([1])), np.array([2], "bfloat16"), strict=True)


def test_results_share_no_memory():
    dy = np.ones(5000)
    dx, dz = evaluate(ops.add_grad, dy, dy, dy)
    assert not any(np.shares_memory(a, b) for a, b in [(dx, dz), (dx, dy), (dz, dy)])


@pytest.mark.parametrize(
    ("op", "args", "message"),
    [
        (ops.tile, (X, (2,)), r"one count for each axis\n.*reps.len == x.rank\n.*x.shape = \(2, 3\), reps = \(2,\)"),
        (ops.tile, (X, (1, -1)), r"reps is a Shape, which is never negative\n.*\n.*reps = \(1, -1\)"),
        (ops.gather_rows, (X, [0, 1] * 10 + [2, 9]), r"each row is in x\n.*\n.*rows\[20\] = 2"),
        (ops.one_hot, ([[0, 1], [-1, 0]], 2), r"indices\[1, 0\] = -1"),
        (ops.one_hot, ([2**64], 2), r"indices\[0\] = 18446744073709551616"),
        (ops.sum_axis, (X, 2), "axis = 2"),
        (ops.sum_axis, (X, 10**30), "the axis is in"),
        (ops.add, (X, [1, 2]), "sizes are equal or 1"),
        (ops.mv, ([1.0], [1.0]), "w has rank 2"),
        (ops.matmul, (X, np.ones((4, 2))), "a has a column for each row of b"),
        (ops.mse, (X, np.ones((3, 3))), "the shapes are equal"),
        (ops.reshape, (X, (2**63, 2, 3)), "element counts"),
        (ops.permute, (X, (0, 0)), "each axis is listed once"),
        (ops.tile_grad, (X, X, (1, 2)), "dy has the shape"),
        (ops.gather_rows, (X, [0.0]), "rows must be a tensor of integers"),
        (ops.gather_rows, (X, [True]), "rows must be a tensor of integers"),
        (ops.where, ([1], [1], [1]), "mask must be a tensor of bool"),
        (ops.sum_axis, (X, True), "axis must be an integer"),
        (ops.sum_axis, (X, 1.0), "axis must be an integer"),
        (ops.tile, (X, 2), "reps must be a sequence of integers"),
        (ops.tile, (X, (1, 2.0)), "each element of reps must be an integer"),
        (ops.add, (X, X.astype("float32")), "x holds float64 and y float32"),
        (ops.add, (np.int8([1]), [300]), "300, which does not fit int8"),
        (ops.add, (np.int8([1]), 0.5), "0.5, which does not fit int8"),
        (ops.add, ([2**63], [-1]), "does not fit"),
        (ops.add, ([True], [True]), "must hold floats or integers, not bool"),
        (ops.div, (np.int8([1]), 2), "must hold floats, not int8"),
        (ops.pad, (np.int8([1]), (1,), (0,), (0,), 0.5), "value must be a whole number"),
        (ops.tile, ([[1], [2, 3]], (1, 1)), "different lengths"),
        (ops.tile, (None, ()), "x must be an array"),
        (ops.tile, (np.ma.array([1]), (1,)), "masked array"),
        (ops.tile, (X,), "missing a required argument: 'reps'"),
        (ops.tile, (X, (1, 1), 3), "too many"),
        ("tile", (X, (1, 1)), "must be a definition"),
    ],
)
def test_bad_arguments(op, args, message):
    with pytest.raises(SpecError, match=message):
        evaluate(op, *args)


def test_a_bad_option():
    with pytest.raises(SpecError, match="'mean' or 'sum' or 'none'"):
        evaluate(ops.cross_entropy, X, [0, 1], reduction="all")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, n: tensor(x.shape, lambda i: x[i + n]), r"in bounds(.|\n)*x\[3\]|first fails at \[2\]"),
        (lambda x, n: tensor(x.shape, lambda i: x[i - n]), "in bounds"),
        (lambda x, n: tensor([3], lambda i: ops.window(x, [0], [3 - n])[i]), "in bounds"),
        (lambda x, n: tensor([3], lambda i: where(n == 0, x[i], x[i[0], 0])), "as long as the rank"),
        (lambda x, n: tensor([3], lambda i: x[i // (1 - n)]), "is not 0"),
        (lambda x, n: tensor([3 - 4 * n], lambda i: x[i]), "not negative"),
        (lambda x, n: recurse(3 + n, sequence(3, lambda k: x[k]), lambda _, row: row[1:]).len * x, "in bounds"),
    ],
)
def test_an_undefined_operator_gives_no_value(body, message):
    @operator
    def faulty(x: Tensor, n: Int) -> Tensor:
        return body(x, n)

    assert evaluate(faulty, [1.0, 2.0, 3.0], 0).shape == (3,)
    with pytest.raises(SpecError, match=message):
        evaluate(faulty, [1.0, 2.0, 3.0], 1)


def test_constants_beside_integers_take_the_dtype_of_what_they_meet():
    @operator
    def scaled(x: Tensor, c: float):
        return tensor(x.shape, lambda i: x[i] * (c * c)), tensor(x.shape, lambda i: cast(x[i], "float64") * (c * c))

    wrapped, wide = evaluate(scaled, np.int8([1, 2]), 2**40 + 3)
    assert_array_equal(wrapped, np.int8([9, 18]), strict=True)
    assert wide.tolist() == [float((2**40 + 3) ** 2), float(2 * (2**40 + 3) ** 2)]


def test_arithmetic_on_a_cast_integer_does_not_wrap():
    @operator
    def pack(high: Indices, low: Indices):
        require(high.shape == low.shape)
        return tensor(high.shape, lambda i: (cast(high[i], "uint8") << 8) | cast(low[i], "uint8"))

    packed = evaluate(pack, [3], [4])
    assert (packed.dtype, packed.tolist()) == (np.int64, [772])
