"""How kernels are tested without opsem: one shape with allclose, or Hypothesis with a strategy for each operator."""

import numpy as np
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import opsem

TOLERANCES = {"float16": (1e-3, 1e-5), "float32": (1.3e-6, 1e-5), "float64": (1e-7, 1e-7)}


def values(dtype, shape):
    elements = npst.from_dtype(dtype, min_value=-100, max_value=100) if dtype.kind == "f" else None
    return npst.arrays(dtype, shape, elements=elements)


@st.composite
def along_an_axis(draw, dtype):
    x = draw(values(dtype, npst.array_shapes(max_dims=4, max_side=8)))
    return x, draw(st.integers(-x.ndim, x.ndim - 1))


@st.composite
def broadcast_pair(draw, dtype):
    shapes = draw(npst.mutually_broadcastable_shapes(num_shapes=2, max_dims=4, max_side=8)).input_shapes
    return tuple(draw(values(dtype, shape)) for shape in shapes)


@st.composite
def with_counts(draw, dtype):
    x = draw(values(dtype, npst.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5)))
    return x, draw(st.tuples(*[st.integers(0, 3)] * x.ndim))


@st.composite
def with_rows(draw, dtype):
    x = draw(values(dtype, npst.array_shapes(max_dims=3, max_side=8)))
    return x, draw(npst.arrays(np.int64, st.integers(0, 8), elements=st.integers(0, len(x) - 1)))


def matrices(rank):
    @st.composite
    def pair(draw, dtype):
        m, k, n = (draw(st.integers(0, 16)) for _ in range(3))
        return draw(values(dtype, (m, k))), draw(values(dtype, (k, n)[:rank]))

    return pair


_AXIS = along_an_axis, lambda fill: (fill(64, 128), -1)
_PAIR = broadcast_pair, lambda fill: (fill(64, 128), fill(64, 128))
GENERATORS = {
    **dict.fromkeys(["sum_axis", "mean_axis", "max_axis", "flip", "softmax", "log_softmax", "logsumexp"], _AXIS),
    **dict.fromkeys(["add", "sub", "mul", "div"], _PAIR),
    "tile": (with_counts, lambda fill: (fill(64, 128), (2, 3))),
    "gather_rows": (with_rows, lambda fill: (fill(64, 128), np.arange(0, 64, 3))),
    "mv": (matrices(1), lambda fill: (fill(64, 128), fill(128))),
    "matmul": (matrices(2), lambda fill: (fill(64, 128), fill(128, 32))),
}
"""For each operator, a strategy and one typical call."""


def one_shape(name, dtype, number):
    rng = np.random.default_rng(number)

    def fill(*shape):
        return (rng.standard_normal(shape) if dtype.kind == "f" else rng.integers(0, 100, shape) % 99).astype(dtype)

    return GENERATORS[name][1](fill)


def agrees(op, kernel, args, reference=None):
    expected = reference(*args) if reference else opsem.evaluate(op, *args)
    try:
        actual = np.asarray(kernel(*args))
    except Exception:
        return False
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    return np.allclose(actual, expected, *TOLERANCES[expected.dtype.name], equal_nan=True)


def hypothesis_finds(op, kernel, dtype, number, shrink=True, reference=None, examples=100):
    phases = [Phase.generate, *[Phase.shrink] * shrink]

    @seed(number)
    @settings(
        max_examples=examples, deadline=None, database=None, phases=phases, suppress_health_check=list(HealthCheck)
    )
    @given(GENERATORS[op.name][0](dtype))
    def test(args):
        assert agrees(op, kernel, args, reference)

    try:
        test()
    except AssertionError, ExceptionGroup:
        return True
    return False
