"""Errors that stay within the worst-case bound, but that rounding does not explain."""

import re

import numpy as np
import pytest
from corpus.entries import widened
from corpus.parts import softmax

import opsem
from opsem import ops
from opsem.spec import Tensor, operator, sin, tensor

LAST_AXIS = {"fixed": {"axis": -1}, "ranks": [2]}
LEAST_BIAS = {"float16": 4 * 2.0**-11, "bfloat16": 4 * 2.0**-8, "float32": 1e-5}


def check(op, kernel, dtype="float32", **options):
    return opsem.check(op, kernel, dtype, **{"effort": "quick", "raise_exception": False, "save": None} | options)


def scaled(kernel, factor):
    return widened(lambda *args: kernel(*args) * np.float32(factor))


def rms_norm(x, weight, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def attention(q, k, v, causal):
    return softmax(q @ k.mT / np.float32(max(q.shape[-1], 1) ** 0.5)) @ v


def softmax_grad(dy, x, axis):
    y = softmax(x)
    return y * (dy - (dy * y).sum(-1, keepdims=True))


KERNELS = {
    ops.softmax: (lambda x, axis: softmax(x), LAST_AXIS),
    ops.softmax_grad: (softmax_grad, LAST_AXIS),
    ops.rms_norm: (rms_norm, {"ranks": {"x": [2]}}),
    ops.attention: (attention, {"fixed": {"causal": False}, "ranks": [2]}),
    ops.matmul: (np.matmul, {"ranks": [2]}),
}


@pytest.mark.usefixtures("unshrunk")
@pytest.mark.parametrize("dtype", LEAST_BIAS)
@pytest.mark.parametrize("op", KERNELS, ids=lambda op: op.name)
def test_a_small_bias_fails_and_the_right_kernel_passes(op, dtype):
    kernel, options = KERNELS[op]
    right = check(op, scaled(kernel, 1), dtype, **options)
    assert right.ok and right.resolution <= LEAST_BIAS[dtype]
    for sign, words in ((1, "too large"), (-1, "too small")):
        failure = check(op, scaled(kernel, 1 + sign * LEAST_BIAS[dtype]), dtype, **options).failures[0]
        assert failure.kind == "wrong value" and (words in failure.message or "should be" in failure.message)


def test_a_bias_in_the_last_block_is_not_averaged_away():
    def kernel(x, weight, eps):
        y = rms_norm(x, weight, eps)
        y[..., 128 * max(1, x.shape[-1] // 128) :] *= 1.04
        return y

    failure = check(ops.rms_norm, widened(kernel), "bfloat16", ranks={"x": [2]}).failures[0]
    assert "too large" in failure.message and failure.args[0].shape[-1] > 128


@pytest.mark.usefixtures("unshrunk")
@pytest.mark.parametrize("dtype, seed", [("bfloat16", 0), ("bfloat16", 1), ("float32", 2)])
def test_one_lost_term_among_4096_fails(dtype, seed):
    lost = np.random.default_rng(seed).integers(4096)

    def kernel(x, weight, eps):
        squares = np.where((np.arange(x.shape[-1]) == lost) & (x.shape[-1] == 4096), 0, x * x)
        return x / np.sqrt(squares.mean(-1, keepdims=True) + eps) * weight

    failure = check(ops.rms_norm, widened(kernel), dtype, ranks={"x": [2]}, seed=seed, effort="standard").failures[0]
    assert failure.kind == "wrong value" and failure.args[0].shape[-1] == 4096


@pytest.mark.usefixtures("unshrunk")
def test_fast_admits_a_coarse_tanh_and_no_more():
    def coarse(x):
        return np.tanh(x).astype(np.float16).astype(x.dtype)

    def off(x):
        return np.tanh(x) * np.float32(1.02)

    assert check(ops.tanh, coarse, min_size=1).failures[0].kind == "wrong value"
    assert check(ops.tanh, lambda x: np.where(abs(x) < 1e-3, x, coarse(x)), precision="fast").ok
    assert check(ops.tanh, off, precision="fast").failures[0].kind == "wrong value"


def test_the_first_lines_give_the_evidence():
    report = check(ops.softmax, scaled(KERNELS[ops.softmax][0], 1), "bfloat16", **LAST_AXIS)
    assert re.fullmatch(r"  resolution [01]\.\d+%; on cpu; largest shape x \(\d+, \d+\)", str(report).splitlines()[1])
    assert report.as_json()["resolution"] == report.resolution


def test_a_result_that_cannot_be_judged_is_undecided_though_another_passes():
    @operator
    def drowned(x: Tensor) -> tuple[Tensor, Tensor]:
        return tensor(x.shape, lambda i: 2 * x[i]), tensor(x.shape, lambda i: (sin(x[i]) + 1e12) - 1e12)

    report = check(drowned, lambda x: (2 * x, np.zeros_like(x)), finite=True)
    assert report.status == "undecided" and "zeros in place of out[1] would have passed too" in str(report)


def test_tf32_is_offered_only_where_it_makes_the_kernel_pass():
    def cut(x):
        return (np.array(x).view(np.uint32) & 0xFFFFE000).view(np.float32)

    def advice(op, kernel, **options):
        return " ".join(check(op, kernel, finite=True, **options).failures[0].advice)

    assert 'precision="tf32"' in advice(ops.matmul, lambda a, b: cut(a) @ cut(b), ranks=[2])
    assert "tf32" not in advice(ops.matmul, lambda a, b: cut(a) @ cut(b) * np.float32(1.05), ranks=[2])
    assert "tf32" not in advice(ops.matmul, lambda a, b: a @ b * np.float32(1.0005), ranks=[2])
    assert "tf32" not in advice(ops.rms_norm, lambda x, weight, eps: rms_norm(cut(x), weight, eps))


def test_a_failure_on_ordinary_input_comes_before_one_on_an_empty_tensor():
    def kernel(x, axis):
        assert x.size
        return softmax(x) * np.float32(1 + (x.shape[-1] > 2000))

    failure = check(ops.softmax, kernel, effort="standard", **LAST_AXIS).failures[0]
    assert failure.kind == "wrong value" and failure.args[0].shape[-1] > 2000


def test_an_exception_is_placed_at_the_line_of_the_kernel():
    def helper(x):
        return np.linalg.inv(x.reshape(-1, 1, 2)[:1])

    failure = check(ops.exp, lambda x: helper(np.resize(x, 2))).failures[0]
    assert f"(at {__file__}:{helper.__code__.co_firstlineno + 1})" in failure.message
