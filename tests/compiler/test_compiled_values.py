"""Compiled kernels against the reference: the catalogue, operators that nobody planned for, dtypes and layouts."""

import runpy
from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opsem
from opsem import evaluate, ops
from opsem.spec import (
    Indices,
    Int,
    Real,
    Row,
    SpecError,
    Tensor,
    cast,
    count,
    erf,
    exp,
    max_over,
    offset,
    operator,
    recurse,
    require,
    sum_over,
    tensor,
    where,
)
from opsem.spec.operators import catalogue

pytest.importorskip("numba")

from opsem.compiler.cpu import calling, plans, stages, threads
from opsem.compiler.nests import Segment

ROOT = Path(__file__).parents[2]
cases = runpy.run_path(str(ROOT / "benchmarks" / "kernel_cases.py"))
random_operator = runpy.run_path(str(ROOT / "tests" / "reference" / "test_random_operators.py"))["random_operator"]
rng = np.random.default_rng(0)
TOLERANCES = {"float64": 1e-11, "float32": 2e-4, "float16": 1e-2, "bfloat16": 3e-2}


def compiled(op):
    """With no host and no plan from before, which may have been made for other thresholds."""
    Segment.plan.cache_clear()
    caller = calling.Caller(op)
    return caller.call, caller.why_not


def agrees(op, *args, kernel=None):
    function, why_not = kernel or compiled(op)
    assert why_not(*args) is None
    found, expected = function(*args), evaluate(op, *args)
    assert type(found) is type(expected)
    for a, b in zip(cases["arrays_in"](found), cases["arrays_in"](expected), strict=True):
        assert (a.shape, a.dtype, a.flags.carray) == (b.shape, b.dtype, True)
        if tolerance := TOLERANCES.get(b.dtype.name):
            b = b.astype(float)
            assert_allclose(a.astype(float), b, tolerance, tolerance * np.abs(b[np.isfinite(b)]).max(initial=0))
        else:
            assert_array_equal(a, b)


@pytest.fixture
def small_tasks(monkeypatch):
    """Small inputs take the paths that are meant for large ones."""
    monkeypatch.setattr(calling, "CPU", calling.CPU._replace(small=0))
    monkeypatch.setattr(threads, "count", 3)
    monkeypatch.setattr(plans, "SHARED_WORK", 2000)
    for name, value in ("TASK_POINTS", 64), ("RUN", 20), ("LEAST_TERMS", 4), ("PRODUCT_SIDE", 4):
        monkeypatch.setattr(stages, name, value)


@pytest.mark.parametrize(("turn", "name"), [*enumerate(catalogue())], ids=[*catalogue()])
def test_each_operator_runs_as_loops(turn, name, request):
    """Both paths run the same steps, so each operator takes one of them: compiling is what takes the time."""
    shapes, layouts, is_planned = cases["SHAPES"], [*cases["LAYOUTS"]], turn % 4 in (1, 2)
    if is_planned:
        request.getfixturevalue("small_tasks")
    shape, layout = shapes[turn % len(shapes)], layouts[turn % len(layouts)]
    case = cases["Case"](name, 4000 if is_planned else 100, shape, "float32", layout, turn // 2)
    agrees(case.op, *cases["on_arrays"](lambda x: case.viewed(case.stored(x)), case.arguments()))


@pytest.mark.parametrize(
    ("dtype", "turn"), [("float64", 0), ("float16", 1), ("bfloat16", 0), ("int8", 1), ("uint64", 0)]
)
@pytest.mark.parametrize("name", ["mul", "sum_axis", "max_axis", "cumsum", "scatter_add"])
def test_arithmetic_in_each_dtype(name, dtype, turn, small_tasks):
    case = cases["Case"](name, 3000, ["tall", "odd"][turn], "int64" if "int" in dtype else dtype, turn=turn)
    args = list(case.arguments())
    for k, given in enumerate(case.op.trace().variables):
        args[k] = args[k].astype(dtype) if given.payload in ("x", "y", "updates") else args[k]
    agrees(case.op, *args)


@pytest.mark.parametrize("dtype", ["bool", "float16", "float32", "complex128", "U3", "S5", "datetime64[s]"])
def test_moving_keeps_every_bit(dtype):
    raw = rng.integers(2 if dtype == "bool" else 256, size=(37, 21 * np.dtype(dtype).itemsize), dtype=np.uint8)
    x, rows = raw.view(dtype), rng.integers(37, size=50)
    for op, args, expected in [
        (ops.permute, (x, (1, 0)), x.T),
        (ops.tile, (x[::-1, ::2], (2, 3)), np.tile(x[::-1, ::2], (2, 3))),
        (ops.gather_rows, (x[:, :3], rows), x[rows, :3]),
    ]:
        function, why_not = compiled(op)
        assert why_not(*args) is None
        assert (found := function(*args)).dtype == x.dtype
        assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", ["float32", "float16", ml_dtypes.bfloat16])
def test_a_tree_sum_keeps_its_bits(dtype):
    function, why_not = compiled(ops.tree_sum)
    for n in (1, 2, 7, 1000, 300_001):
        x = rng.standard_normal(n).astype(dtype)
        assert why_not(x) is None
        assert function(x).tobytes() == evaluate(ops.tree_sum, x).tobytes()


@pytest.mark.parametrize(("dtype", "blas_side"), [("float32", 512), ("float64", 2)])
def test_products_at_the_edges_of_tiles_and_blocks(dtype, blas_side, small_tasks, monkeypatch):
    monkeypatch.setattr(plans, "BLAS_SIDE", blas_side)
    function, _ = compiled(ops.matmul)
    for m, k, n in (9, 300, 17), (200, 5, 64), (3, 2100, 3), (2, 7, 99), (65, 257, 49):
        a, b = (rng.integers(-3, 4, size=shape).astype(dtype) for shape in [(m, k), (k, n)])
        layouts = [[x, np.asfortranarray(x), np.repeat(x, 2, 1)[:, ::2], x[::-1].copy()[::-1]] for x in (a, b)]
        for left, right in zip(layouts[0], layouts[1][1:] + layouts[1][:1], strict=True):
            assert_array_equal(function(left, right), a @ b, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "float64", "complex128"])
def test_the_exceptions_of_a_sparse_result_keep_their_bits(dtype):
    function, _ = compiled(ops.weighted_one_hot)
    weights = np.array([-0.0, np.nan, 3, -np.inf], dtype)
    for depth in 3, 50, 5000:
        args = np.array([depth - 1, 0, 1, 1]), weights, depth
        assert function(*args).tobytes() == evaluate(ops.weighted_one_hot, *args).tobytes()
        assert (function(*args, out=np.ones((4, depth), dtype)) == 1).sum() == 0


@operator
def error_function(x: Tensor) -> Tensor:
    return erf(x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", [ops.exp, ops.log, ops.sin, ops.cos, ops.tanh, error_function], ids=lambda op: op.name)
def test_functions_are_within_three_units_in_the_last_place(op, dtype):
    edges = [0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 1e-310, -103, 88.7, 89, -745, 709.7, 1e12]
    x = np.concatenate([*[rng.standard_normal(3000) * 10.0**k for k in (-5, 0, 1, 2, 4, 7)], edges]).astype(dtype)
    info = np.finfo(dtype)
    function, why_not = compiled(op)
    assert why_not(x) is None
    for values in (x, np.array([1e30, -1e20], dtype)):
        assert_allclose(function(values), evaluate(op, values), 3 * info.eps, 2 * info.smallest_subnormal)


@operator
def roll(x: Tensor, shift: Int) -> Tensor:
    return tensor(x.shape, lambda i: x[i[0], (i[1] - shift) % x.shape[1]])


@operator
def segment_sum(x: Tensor, lengths: Indices) -> Tensor:
    require((lengths >= 0) & (sum_over(lengths.shape, lambda i: lengths[i]) == x.shape[0]), "the lengths add up")
    cuts = opsem.spec.entries_of(lengths)
    return tensor(lengths.shape, lambda s: sum_over(lengths[s], lambda k: x[offset(cuts, s[0]) + k]))


@operator
def segment_softmax(x: Tensor, ids: Indices) -> Tensor:
    return tensor(x.shape, lambda i: exp(x[i]) / sum_over(x.shape[0], lambda t: where(ids[t] == ids[i], exp(x[t]), 0)))


@operator
def histogram(keys: Indices, bins: Int) -> Tensor:
    return tensor([bins], lambda b: count(keys.shape, lambda i: keys[i] == b[0]))


@operator
def running_peak(x: Tensor) -> Tensor:
    return tensor(x.shape, lambda i: max_over(i[0] + 1, lambda t: x[t]))


@operator
def horner(x: Tensor, coefficients: Row) -> Tensor:
    return tensor(x.shape, lambda i: recurse(coefficients.len, 0.0, lambda k, total: total * x[i] + coefficients[k]))


@operator
def smoothed(x: Tensor) -> Tensor:
    return tensor(x.shape, lambda i: recurse(i[0], x[0, i[1]], lambda k, mean: 0.9 * mean + 0.1 * x[k + 1, i[1]]))


@operator
def mapped(x: Tensor, f: Callable[[Real], Real]) -> Tensor:
    return tensor(x.shape, lambda i: f(x[i]))


@operator
def quantised(x: Tensor) -> Tensor:
    return tensor(x.shape, lambda i: cast(x[i] * 100, "int8"))


@operator
def heads_apart(x: Tensor, heads: Int) -> Tensor:
    rows, width = x.dims(2)
    require(heads >= 1, "there is a head")
    return ops.softmax(ops.permute(ops.reshape(x * 2, [rows, heads, width // heads]), [1, 0, 2]), -1)


def test_operators_from_outside_the_catalogue():
    """At this length, one that took quadratic time would not finish."""
    x, keys = rng.standard_normal(n := 300_000), rng.integers(-5, 1000, size=n)
    agrees(roll, x.reshape(300, -1), -1234)
    agrees(segment_sum, x, np.r_[rng.multinomial(n // 2, np.full(n // 3, 3 / n)), n // 2])
    agrees(segment_softmax, x, keys)
    agrees(histogram, keys, 900)
    agrees(running_peak, x)
    agrees(horner, x, x[:5])
    agrees(smoothed, x[:6000].reshape(-1, 20))
    agrees(mapped, x, lambda value: value * value)
    agrees(quantised, x.astype("float32"))
    agrees(heads_apart, x.reshape(-1, 60), 4)


def counting(holds):
    @operator
    def counts(x: Tensor, keys: Tensor, lengths: Indices) -> Indices:
        rows, width = keys.dims(2)
        require((x.dims(2)[0] == rows) & (lengths.dims(1)[0] == rows), "each row has keys and a length")
        require(lengths <= width, "the lengths fit")
        return tensor(x.shape, lambda i: count(lengths[i[:1]], lambda t: holds(keys[i[0], t], x[i])))

    return counts


@pytest.mark.parametrize("holds", [lambda k, x: k >= x, lambda k, x: ~(k > x)])
def test_a_count_of_sorted_keys_is_a_binary_search(holds):
    kernel = compiled(op := counting(holds))
    x, lengths = rng.integers(-12, 12, (6, 40)).astype(float), np.array([64, 63, 33, 1, 0, -1])
    keys = np.sort(rng.integers(-9, 9, (6, 64))).astype(float)
    x[:, :3], keys[0, 0], keys[1, -2:] = (np.nan, np.inf, -np.inf), -np.inf, (np.inf, np.nan)
    agrees(op, x, keys, lengths, kernel=kernel)
    for place, spoiler in ((0, -1), -20), ((1, 31), np.nan), ((2, 0), 20), ((3, 0), np.nan):
        spoilt = keys.copy()
        spoilt[place] = spoiler
        agrees(op, x, spoilt, lengths, kernel=kernel)
    # A scan of so many would be left to `evaluate`.
    x = rng.standard_normal((1, n := 20_000))
    agrees(op, x, np.sort(x), np.array([n]), kernel=kernel)


def test_a_mask_over_more_keys_than_queries(small_tasks, monkeypatch):
    kernel, (q, k, v) = compiled(ops.attention), (rng.standard_normal((2, n, 8)) for n in (9, 500, 500))
    agrees(ops.attention, q, k, v, True, kernel=kernel)
    monkeypatch.setattr(plans, "BLAS_SIDE", 2)
    agrees(ops.attention_grad, q, q, k, v, True)
    v[1, 9, 0] = np.inf  # which its weight of 0 turns into NaN
    assert_allclose(kernel[0](q, k, v, True), evaluate(ops.attention, q, k, v, True))


@operator
def ruled(x: Tensor) -> Tensor:
    """Its fills come both before and after its copies, and some overwrite them."""
    return tensor(x.shape, lambda i: where(i[0] % 2 == 0, where(i[1] % 3 == 0, 7.0, x[i]), 7.0))


def test_boxes_that_overwrite_each_other_keep_their_order(small_tasks):
    x = rng.standard_normal((50, 4))
    agrees(ops.pad, x, (1, 1), (0, 1), (1, 1), 2.0)
    agrees(ruled, x)


@pytest.mark.parametrize("seed", range(4))
def test_random_operators(seed, request):
    if seed % 2:
        request.getfixturevalue("small_tasks")
    op, draw = random_operator(seed), np.random.default_rng(seed)
    function, _ = compiled(op)
    for most in (2, 5, 20):
        (m, n, p, q), dtype = draw.integers(most > 2, most, size=4), "float64" if seed % 3 else "int64"
        x, y = draw.integers(-3, 4, size=(n, m)).astype(dtype).T, draw.integers(-3, 4, size=p).astype(dtype)
        args = x, y, draw.integers(-1, 5, size=q), int(draw.integers(3))
        try:
            expected = evaluate(op, *args)
        except SpecError:
            with pytest.raises(SpecError, match="undefined"):
                function(*args)
        else:
            assert_allclose(function(*args), expected, 1e-9, strict=True)


@operator
def blurred(x: Tensor, weights: Tensor, step: Int, margin: Int) -> Tensor:
    """Each filter slides over x, which goes on with ones."""
    (length,), (filters, width) = x.dims(1), weights.dims(2)
    require((step >= 1) & (margin >= 0) & (width <= length + 2 * margin), "a window fits")

    def at(position):
        return where((0 <= position) & (position < length), x[position], 1.0)

    windows = (length + 2 * margin - width) // step + 1
    return tensor(
        [filters, windows], lambda i: sum_over(width, lambda k: weights[i[0], k] * at(i[1] * step + k - margin))
    )


def test_windows_that_reach_past_the_edges():
    kernel = compiled(blurred)
    for length, width, step, margin in (50, 3, 1, 1), (50, 2, 7, 9), (0, 2, 1, 3), (5, 0, 2, 0), (9000, 5, 2, 2):
        agrees(blurred, rng.standard_normal(length), rng.standard_normal((4, width)), step, margin, kernel=kernel)
    far = np.ones(4), np.ones((2, 1)), 1 << 40, 1 << 40
    assert kernel[1](*far) == "the windows are far apart"
    assert kernel[0](*far).tolist() == [[1, 1, 1]] * 2


@operator
def product_over_two_axes(a: Tensor, b: Tensor) -> Tensor:
    (rows, *inner), (*_, columns) = a.dims(3), b.dims(3)
    require(b.shape[:2] == a.shape[1:], "the inner axes agree")
    return tensor([rows, columns], lambda i: sum_over(inner, lambda k: a[i[0], k[0], k[1]] * b[k[0], k[1], i[1]]))


def test_a_vector_that_steps_back_adds_no_term_twice(monkeypatch):
    """The inner axes cannot be merged, so the tiles add to what the result holds."""
    monkeypatch.setattr(calling, "CPU", calling.CPU._replace(small=0))
    function, _ = compiled(product_over_two_axes)
    a = rng.integers(-3, 4, (13, 3, 6)).astype("float32")[:, :, :5]
    for columns in 5, 9, 17, 25, 33, 65:
        b = rng.integers(-3, 4, (3, 5, columns)).astype("float32")
        assert_array_equal(function(a, b), np.tensordot(a, b))
