"""Kernels are called as they really are: with several dtypes, in place, and on arguments that the user builds."""

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

import opsem
from opsem import ops
from opsem.cli import main
from opsem.differential import UsageError
from opsem.spec import Real, Tensor, maximum, minimum, operator, tensor

E4M3 = ml_dtypes.float8_e4m3fn


def report_of(op, kernel, *dtypes, **options):
    return opsem.check(op, kernel, dtypes or "float32", effort="quick", raise_exception=False, **options)


def normed(x, weight, eps):
    x = x.astype(np.float32)
    return x / np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps) * weight.astype(np.float32)


def to_e4m3(x):
    return np.clip(x, -448, 448).astype(E4M3)


@operator
def add_norm(x: Tensor, residual: Tensor, weight: Tensor | None, eps: Real) -> tuple[Tensor, Tensor]:
    total = ops.add(x, residual)
    return ops.rms_norm(total, tensor([total.shape[-1]], lambda _: 1.0) if weight is None else weight, eps), total


@operator
def clamped(x: Tensor) -> Tensor:
    return maximum(minimum(x * 3, 448), -448)


def test_each_argument_has_its_own_dtype():
    seen = set()

    def kernel(x, weight, eps):
        seen.add((x.dtype.name, weight.dtype.name))
        return normed(x, weight.astype(x.dtype), eps).astype(x.dtype)

    assert report_of(ops.rms_norm, kernel, "bfloat16", dtype_of={"weight": "float32"}).ok
    assert seen == {("bfloat16", "float32")}


def test_an_eight_bit_result_is_rounded_to_nearest():
    def truncating(*args):
        return to_e4m3((normed(*args).view(np.uint32) & np.uint32(0xFFF00000)).view(np.float32))

    options = {"dtype_of": {"out": E4M3}}
    assert report_of(ops.rms_norm, lambda *args: to_e4m3(normed(*args)), "bfloat16", **options).ok
    assert report_of(ops.rms_norm, truncating, "bfloat16", **options).failures[0].kind == "wrong value"


def test_an_eight_bit_result_may_overflow_either_way_unless_it_is_clamped():
    options = {"dtype_of": {"out": E4M3}, "finite": True}
    assert report_of(ops.add, lambda x, y: np.asarray(x + y).astype(E4M3), **options).ok
    assert report_of(clamped, lambda x: to_e4m3(x * 3), **options).ok
    assert not report_of(clamped, lambda x: np.asarray(x * 3).astype(E4M3), **options).ok


def test_narrow_operands_and_a_wide_result():
    def wide(dtype):
        return lambda a, b: a.astype(dtype) @ b.astype(dtype)

    assert report_of(ops.matmul, wide(np.float32), dtype_of={"a": E4M3, "b": E4M3}).ok
    assert report_of(ops.matmul, wide(np.float32), dtype_of={"b": "int8"}).ok
    assert report_of(ops.matmul, wide(np.int32), "int8", dtype_of={"out": "int32"}).entries["bits"]
    assert not report_of(ops.matmul, lambda a, b: (a @ b).astype(np.int32), "int8", dtype_of={"out": "int32"}).ok


def test_a_wrong_dtype_says_how_to_allow_it():
    def kernel(x, axis):
        return x.argmax(axis).astype(np.int32)

    assert 'dtype_of={"out": "int32"}' in str(report_of(ops.argmax, kernel))
    assert report_of(ops.argmax, kernel, dtype_of={"out": "int32"}).ok


def fused(x, residual, weight, eps):
    residual += x
    x[...] = normed(residual, np.ones(1) if weight is None else weight, eps)


def forgetful(x, residual, weight, eps):
    fused(x, residual.copy(), weight, eps)


def test_a_kernel_may_return_nothing_and_write_two_arguments():
    assert report_of(add_norm, fused, "bfloat16", inplace=["x", "residual"], dtype_of={"residual": "float32"}).ok
    assert report_of(add_norm, forgetful, inplace=["x", "residual"]).failures[0].flaw.result == "out[1]"


def test_a_kernel_returns_the_results_that_it_leaves_in_no_argument():
    def kernel(x, residual, weight, eps):
        fused(x := x.copy(), residual, weight, eps)
        return x

    assert report_of(
        add_norm, kernel, inplace=[None, "residual"], requires=lambda x, residual: x.shape == residual.shape
    ).ok


def test_such_a_failure_is_replayed_and_its_snippet_runs(capsys):
    options = {"inplace": ["x", "residual"], "dtype_of": {"residual": "float32", "weight": E4M3}}
    failure = report_of(add_norm, forgetful, "bfloat16", fixed={"eps": 0.5}, **options).failures[0]
    assert CliRunner().invoke(main, ["replay", str(failure.saved)]).exit_code == 1
    assert CliRunner().invoke(main, ["replay", str(failure.saved), f"{__file__}:fused"]).exit_code == 0
    exec(failure.snippet, scope := {})
    assert (scope["actual"][1] != scope["expected"][1]).any()


def test_built_arguments_and_fixed_sizes_reach_the_kernel():
    def kernel(x, cos, sin):
        assert x.shape[-1] == 16 and x.ndim == 3 and np.allclose(cos**2 + sin**2, 1)
        return opsem.evaluate(ops.rope, x, cos, sin)

    def tables(cos):
        angles = np.arange(cos.size).reshape(cos.shape)
        return {"cos": np.cos(angles), "sin": np.sin(angles)}

    assert report_of(ops.rope, kernel, build=tables, sizes={"x": (None, None, 16)}).ok


def test_a_backward_kernel_may_leave_out_a_gradient():
    def kernel(dy, x, y):
        dy *= y
        return dy, None

    assert report_of(ops.mul_grad, kernel, no_grad="y", inplace="dy", requires=lambda x, y: x.shape == y.shape).ok


def test_a_backward_pass_may_destroy_dy_and_keeps_each_dtype():
    torch = pytest.importorskip("torch")

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x.clone(), weight)
            ctx.mark_dirty(x)
            return x.copy_(x.float() * weight)

        @staticmethod
        def backward(ctx, dy):
            x, weight = ctx.saved_tensors
            to_weight = (dy.float() * x.float()).sum_to_size(weight.shape)
            return dy.copy_(dy.float() * weight), to_weight

    options = {"library": "torch", "gradients": True, "inplace": "x", "dtype_of": {"y": torch.float32}, "finite": True}
    assert report_of(ops.mul, Scale.apply, "bfloat16", overwrites="dy", **options).ok
    assert report_of(ops.mul, Scale.apply, "bfloat16", **options).failures[0].message == "dy was changed by the call"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype_of": {"wieght": "float32"}}, "no parameter 'wieght'"),
        ({"dtype_of": {"eps": "float32"}}, "eps cannot be a tensor"),
        ({"dtype_of": {"out": "float8"}}, "did you mean float"),
        ({"dtype_of": {"out": "int8"}}, "cannot be compared with int8"),
        ({"dtype_of": "float32"}, "takes a dict"),
        ({"inplace": ["x", "weight"]}, "one argument for each result"),
        ({"sizes": {"x": 64}}, "such as"),
        ({"build": {"weight": lambda weight: weight[1:]}}, "not valid for rms_norm"),
        ({"build": {"weight": lambda x: 1 / 0}}, "build: ZeroDivisionError"),
        ({"overwrites": "dy"}, "no parameter 'dy'"),
    ],
)
def test_a_wrong_convention_names_its_cause(options, message):
    with pytest.raises(UsageError, match=message):
        opsem.check(ops.rms_norm, normed, **options)
