"""Operators from outside the catalogue: right, and in memory that follows their arithmetic."""

import math
import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

from opsem import evaluate, ops
from opsem.reference.calls import Call
from opsem.reference.program import Program
from opsem.spec import (
    Index,
    Indices,
    Int,
    Shape,
    SpecError,
    Tensor,
    Tensors,
    cast,
    count,
    definition,
    erf,
    exp,
    for_all,
    max_over,
    numel,
    operator,
    recurse,
    require,
    sequence,
    setd,
    sum_over,
    tensor,
    theorem,
    where,
)
from opsem.spec.errors import TooLarge
from opsem.spec.theory import broadcasting, shapes, trees

rng = np.random.default_rng(0)
N = 20_000


def within(megabytes, definition, *args):
    """The result, which must not take more memory than this. A grid of N² elements would take 400 MB."""
    evaluate(definition, *args)
    tracemalloc.start()
    try:
        result = evaluate(definition, *args)
        assert tracemalloc.get_traced_memory()[1] < megabytes * 2**20
    finally:
        tracemalloc.stop()
    return result


@operator
def cumsum(x: Tensor) -> Tensor:
    return tensor(x.shape, lambda i: sum_over(i[0] + 1, lambda t: x[setd(i, 0, t)]))


@operator
def running_max(x: Tensor) -> Tensor:
    return tensor(x.shape, lambda i: max_over(i[0] + 1, lambda t: x[t]))


def test_running_folds():
    x = rng.standard_normal((N, 2))
    assert_allclose(within(8, cumsum, x), x.cumsum(0))
    assert_allclose(within(8, cumsum.gradient, x, x), x[::-1].cumsum(0)[::-1])
    assert_array_equal(within(8, running_max, x[:, 0]), np.maximum.accumulate(x[:, 0]))


@operator
def conv(x: Tensor, w: Tensor, stride: Int, padding: Int) -> Tensor:
    (channels, n), (filters, _, width) = x.dims(2), w.dims(3)

    def term(i, k):
        p = i[1] * stride + k[1] - padding
        return where((0 <= p) & (p < n), x[k[0], p] * w[i[0], k[0], k[1]], 0)

    length = (n + 2 * padding - width) // stride + 1
    return tensor([filters, length], lambda i: sum_over([channels, width], lambda k: term(i, k)))


@pytest.mark.parametrize("stride", [1, 2])
def test_convolution_and_its_gradient(stride):
    x, w = rng.standard_normal((16, 4000)), rng.standard_normal((32, 16, 3))
    windows = sliding_window_view(np.pad(x, [(0, 0), (1, 1)]), 3, 1)[:, ::stride]
    y = within(16, conv, x, w, stride, 1)
    assert_allclose(y, np.einsum("cpk,fck->fp", windows, w), atol=1e-10)
    dx, dw = within(16, conv.gradient, y, x, w, stride, 1)
    assert_allclose(dw, np.einsum("cpk,fp->fck", windows, y), atol=1e-7)
    assert_allclose((dx * x).sum(), (y * y).sum())


@operator
def causal_product(a: Tensor, b: Tensor) -> Tensor:
    (n, _), (_, d) = a.dims(2), b.dims(2)
    return tensor([n, d], lambda i: sum_over(i[0] + 1, lambda t: a[i[0], t] * b[t, i[1]]))


def test_a_masked_product_never_meets_what_is_masked():
    a, b = rng.standard_normal((2, 200, 200))
    expected = np.tril(a) @ b
    a[0, 1] = np.nan
    assert_allclose(within(4, causal_product, a, b), expected, atol=1e-10)
    b[-1] = np.inf
    assert_allclose(within(16, causal_product, a, b)[:-1], expected[:-1], atol=1e-10)


@pytest.mark.parametrize("n", [2, 600])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_zero_times_infinity_is_nan_in_a_product(n, dtype):
    w, x = np.ones((n, n), dtype), np.zeros(n, dtype)
    w[1, 1] = np.inf
    assert np.flatnonzero(np.isnan(evaluate(ops.mv, w, x))).tolist() == [1]
    assert np.flatnonzero(np.isnan(evaluate(ops.mtv, w, x))).tolist() == [1]
    assert np.isnan(evaluate(ops.matmul, np.zeros_like(w), w)).sum() == n


@operator
def histogram(keys: Indices, bins: Int) -> Tensor:
    return tensor([bins], lambda b: count(keys.shape, lambda i: keys[i] == b[0]))


@operator
def segment_softmax(x: Tensor, ids: Indices) -> Tensor:
    def total(i):
        return sum_over(x.shape[0], lambda t: where(ids[t] == ids[i], exp(x[t]), 0))

    return tensor(x.shape, lambda i: exp(x[i]) / total(i))


@operator
def segment_sum(x: Tensor, lengths: Indices) -> Tensor:
    require((lengths >= 0) & (sum_over(lengths.shape, lambda i: lengths[i]) == x.shape[0]), "the lengths add up")
    return tensor(lengths.shape, lambda s: sum_over(lengths[s], lambda k: x[sum_over(s[0], lambda t: lengths[t]) + k]))


def test_scatters_and_joins():
    x, keys = rng.standard_normal(N), rng.integers(N, size=N)
    assert_array_equal(within(8, histogram, keys - 1, N), np.bincount(keys, minlength=N + 1)[1:], strict=True)
    assert_allclose(within(8, segment_softmax, x, keys), np.exp(x) / np.bincount(keys, np.exp(x))[keys])
    assert_allclose(within(8, ops.gather_rows_grad, x, x, keys), np.bincount(keys, x, N))


def test_one_long_segment_does_not_pad_the_others():
    lengths = np.array([N, *[1, 0] * (N // 2)])
    x = rng.standard_normal(lengths.sum())
    expected = np.bincount(np.repeat(np.arange(len(lengths)), lengths), x, len(lengths))
    assert_allclose(within(16, segment_sum, x, lengths), expected)


def test_lengths_do_not_wrap():
    with pytest.raises(SpecError, match="the lengths add up"):
        evaluate(segment_sum, [1.0, 2.0, 3.0], [2**63 - 1, 2**63 - 1, 5])


@operator
def distances(a: Tensor, b: Tensor) -> Tensor:
    return tensor([a.shape[0], b.shape[0]], lambda i: sum_over(a.shape[1], lambda k: abs(a[i[0], k] - b[i[1], k])))


def test_a_grid_larger_than_the_inputs_is_built_in_pieces():
    a, b = rng.standard_normal((2, 200, 200))
    assert_allclose(within(12, distances, a, b), [np.abs(row - b).sum(1) for row in a])


@operator
def split(x: Tensor, lengths: Indices) -> Tensors:
    def piece(p):
        start = sum_over(p, lambda t: lengths[t])
        return tensor(setd(x.shape, 0, lengths[p]), lambda i: x[setd(i, 0, start + i[0])])

    return sequence(lengths.shape[0], piece)


@operator
def interleave(parts: Tensors) -> Tensor:
    require(parts.len >= 1, "there is a part")
    require(for_all(parts.len, lambda p: parts[p].shape == [parts[0].shape[0]]), "the parts are alike")
    return tensor([parts.len * parts[0].shape[0]], lambda i: parts[i[0] % parts.len][i[0] // parts.len])


def test_lists_of_tensors():
    x = np.arange(10.0).reshape(5, 2)
    pieces = evaluate(split, x, [2, 0, 3])
    assert [piece.tolist() for piece in pieces] == [x[:2].tolist(), [], x[2:].tolist()]
    assert Call(split, x, [2, 0, 3]).shapes() == ([(2, 2), (0, 2), (3, 2)],)
    assert Call(split, x, [2, 0, 3]).entries([(1, 1)], position=2).tolist() == [7]
    assert_array_equal(evaluate(split.gradient, pieces, x, [2, 0, 3]), x)
    assert evaluate(split, x, []) == []
    assert evaluate(interleave, [["a", "b"], np.array(["cc", "d"])]).tolist() == ["a", "cc", "b", "d"]
    with pytest.raises(SpecError, match="the parts are alike"):
        evaluate(interleave, [[1], [2, 3]])


def strided(sizes, strides, j):
    return sum_over(sizes.len, lambda k: j // shapes.inner(sizes, k) % sizes[k] * strides[k])


@operator
def flat_gather(x: Tensor, sizes: Shape, strides: Index, base: Int) -> Tensor:
    return tensor([numel(sizes)], lambda j: x[base + strided(sizes, strides, j[0])])


def test_flat_kernels():
    x, args = rng.standard_normal(N), ((100, 2, 200), (-200, 0, 1), N - 200)
    y = within(8, flat_gather, x, *args)
    assert_array_equal(y, np.repeat(x.reshape(100, 1, 200)[::-1], 2, 1).ravel())
    assert_array_equal(within(8, flat_gather.gradient, y, x, *args), 2 * x)


@operator
def decay(x: Tensor, rate: float) -> Tensor:
    return tensor(x.shape, lambda i: recurse(i[0] + 1, 0.0, lambda t, h: h * rate + x[setd(i, 0, t)]))


def test_a_scan_runs_once():
    x = rng.standard_normal((3000, 2))
    assert_allclose(within(8, decay, x, 1.0), x.cumsum(0))


def test_tree_sum_rounds_at_each_node_and_stops_when_one_cell_is_left():
    x = cells = rng.standard_normal(2**20).astype("float32")
    while len(cells) > 1:
        cells = cells[::2] + cells[1::2]
    assert within(64, ops.tree_sum, x).tobytes() == cells.tobytes()


@operator
def hashed(keys: Indices) -> Tensor:
    return tensor(keys.shape, lambda i: (keys[i] * keys[i] * 6364136223846793005 + 1) % 1000003)


def test_integers_are_exact_past_64_bits():
    keys = [0, 5, 2**64 - 1]
    assert evaluate(hashed, np.array(keys, "uint64")).tolist() == [
        (k * k * 6364136223846793005 + 1) % 1000003 for k in keys
    ]


@operator
def error_function(x: Tensor) -> Tensor:
    return erf(x)


def test_erf():
    x = np.concatenate([rng.uniform(-7, 7, 5000), 10.0 ** rng.uniform(-30, 0, 500), [0, np.inf, -np.inf, np.nan]])
    assert_allclose(evaluate(error_function, x), list(map(math.erf, x)), rtol=5e-16)
    assert evaluate(error_function, 0.5) == pytest.approx(math.erf(0.5))


@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "exp", "gelu", "sigmoid", "rsqrt"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_element_does_not_depend_on_the_length_of_its_array(name, dtype):
    x, op = (rng.standard_normal(200_000) * 9).astype(dtype), getattr(ops, name)
    call = Call(op, x)
    unrounded = Program(call.trace.variables, call.plan.results.terms)
    for function in (lambda x: evaluate(op, x), lambda x: unrounded(x)[0]):
        assert_array_equal(np.concatenate([function(part) for part in np.split(x[:60], 20)]), function(x)[:60])


def test_temporaries_do_not_pile_up():
    def iterated(value):
        for _ in range(40):
            value = value * value / 4 + value / 2
        return value

    @operator
    def chain(x: Tensor) -> Tensor:
        return tensor(x.shape, lambda i: iterated(x[i]))

    x = rng.random(2**17)  # 1 MiB
    assert_array_equal(within(8, chain, x), iterated(x))


@pytest.mark.parametrize("shape", [(3, 900), (1100, 1200)])
def test_a_large_transpose(shape):
    x = np.arange(math.prod(shape), dtype="int32").reshape(shape)
    assert_array_equal(evaluate(ops.permute, x, (1, 0)), x.T)


@operator
def normalised(x: Tensor) -> tuple[Tensor, Tensor]:
    return cast(x, "float32") / 300, cast(x, "int8")


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float32", "float64", "complex64"])
@pytest.mark.parametrize("shape", [(3, 40, 70), (40, 1), (70,)])
def test_a_large_choice_keeps_every_bit(dtype, shape):
    size = np.dtype(dtype).itemsize
    x, y = rng.integers(2 if dtype == "bool" else 256, size=(2, 3, 70, 40 * size), dtype="uint8").view(dtype).mT
    mask, zero = rng.random(shape) < 0.5, np.zeros((), dtype)
    for pair in [(x, y), (x, zero), (zero, y)]:
        assert evaluate(ops.where, mask, *pair).tobytes() == np.where(mask, *pair).tobytes()


def test_cast_decides_the_dtype():
    scaled, wrapped = evaluate(normalised, np.array([150], "uint8"))
    assert_array_equal(scaled, np.array([0.5], "float32"), strict=True)
    assert_array_equal(wrapped, np.array([-106], "int8"), strict=True)
    assert evaluate(normalised, [-1.9, 257.5])[1].tolist() == [-1, 1]


def test_the_gradient_of_a_cast_takes_dy_in_the_dtype_of_the_result():
    dx = evaluate(normalised.gradient, np.float32([150]), np.float64([1]))
    assert_array_equal(dx, np.float64([0.5]), strict=True)


def test_definitions_give_python_values():
    found = [
        evaluate(shapes.numel, (2**40, 2**40)),
        evaluate(shapes.unflatten, (2, 3), 5),
        evaluate(shapes.pad, [3], 3),
        evaluate(shapes.is_permutation, list(range(100))[::-1]),
        evaluate(broadcasting.bc_ok, (1, 3), (2, 1), (2, 3)),
        evaluate(trees.pw, 70),
        evaluate(trees.tree, lambda a, b: 2 * a + b, [1.0, 2.0, 3.0]),
    ]
    assert repr(found) == repr([2**80, (1, 2), (1, 1, 3), True, True, 2**70, 11.0])


def test_a_definition_can_be_a_function_argument():
    @definition
    def larger(a: float, b: float) -> float:
        return where(a < b, b, a)

    assert evaluate(trees.spass, larger, [1, 5, 4, 2, 3]).tolist() == [5, 4, 3]


def test_a_theorem_gives_its_truth():
    @theorem
    def symmetric(x: Tensor):
        return ops.flip(x, 0) == x

    assert evaluate(symmetric, [1, 2, 1]) is True
    assert evaluate(symmetric, [1, 2, 3]) is False


def test_a_huge_result_is_refused_but_has_a_shape_and_entries():
    call = Call(ops.tile, [[1, 2, 3]], (2**20, 2**30))
    with pytest.raises(TooLarge, match=f"{3 * 2**53:,} bytes"):
        call.evaluate()
    assert call.shapes() == ((2**20, 3 * 2**30),)
    assert call.entries([(5, 2**31), (0, 0)]).tolist() == [3, 1]
    with pytest.raises(SpecError, match="outside the shape"):
        call.entries([(2**20, 0)])


def test_a_huge_guarded_result_is_not_walked_to_check_its_reads():
    call = Call(ops.pad, [1, 2], (2**50,), (0,), (2**40,), 7)
    assert call.entries([(0,), (2**50,), (2**50 + 2**40 + 1,)]).tolist() == [7, 1, 2]


def test_an_empty_result_costs_nothing():
    assert within(1, ops.tile, np.ones((0, 3)), (1, 2**40)).shape == (0, 3 * 2**40)
    assert within(1, ops.one_hot, [], 2**50).shape == (0, 2**50)
    assert within(1, ops.pad, np.ones((0, 2)), (0, 2**40), (0, 0), (0, 7), 1.0).shape == (0, 2**40 + 9)
    assert within(1, ops.mse, *[np.ones((0, 2**40))] * 2).shape == ()


def test_a_program_gives_values_before_rounding():
    x, y = np.float32([1]), np.float32([3])
    call = Call(ops.div, x, y)
    (third,) = Program(call.trace.variables, call.plan.ranked.results)(x, y)
    assert_array_equal(third, np.array([1 / 3]), strict=True)


def test_a_new_size_plans_nothing():
    assert Call(ops.add, np.ones((2, 3)), [1]).plan is Call(ops.add, np.ones((7, 0), "int8"), []).plan
