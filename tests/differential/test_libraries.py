"""Real libraries: their arrays, their autograd, and the faults that they are known to have."""

from contextlib import closing

import numpy as np
import own_operators as own
import pytest

import opsem
from opsem import ops
from opsem.checking import library_checks
from opsem.differential import UsageError, laid_out
from opsem.differential.dtypes import dtype_named
from opsem.differential.running.isolation import Runner
from opsem.differential.running.layouts import LAYOUTS


def reports(library, *only, **options):
    pytest.importorskip(library)
    with closing(Runner()) as runner:
        return [checker.run() for checker in library_checks(library, only, {"save": None, **options}, runner)]


def test_every_binding_of_numpy_passes_in_float32():
    found = reports("numpy", effort="quick", max_size=40)
    assert len(found) > 20 and [report for report in found if not report.ok] == []


@pytest.mark.slow
def test_the_bindings_of_torch_and_their_gradients_pass_on_the_first_cases():
    found = reports("torch", effort="quick", max_size=40, seconds=0.2)
    assert len(found) > 20
    for report in [report for report in found if report.failures]:  # its attention gives 0 for a NaN in a query
        assert report.operator.endswith("attention") and "should be nan, but is 0.0" in report.failures[0].message


@pytest.mark.slow
def test_the_bindings_of_jax_pass_on_a_few_cases():
    found = reports("jax", effort="quick", seconds=1e-9)
    assert len(found) > 20 and [report for report in found if report.failures] == []


def test_the_bindings_of_onnx_runtime_agree_on_ordinary_input():
    found = reports("onnxruntime", effort="quick", ranks=[1, 2], min_size=1, finite=True, layouts=["contiguous"])
    assert {report.operator for report in found if report.failures} <= {"where"}  # it loses the sign of -0


def test_a_dtype_that_a_library_lacks_is_not_a_finding():
    assert [report.status for report in reports("torch", ops.add, dtypes=["uint16"])] == ["unsupported"]


@pytest.mark.parametrize(
    ("library", "op", "dtype", "size"),
    [
        ("onnxruntime", ops.sum_axis, "int64", 1),
        ("onnxruntime", ops.max_axis, "float32", 2),
        ("numpy", ops.sum_axis, "float16", None),
        ("torch", ops.log_softmax, "float16", 65520),
    ],
)
def test_a_known_fault_is_found(library, op, dtype, size):
    (report,) = reports(library, op, dtypes=[dtype])
    if report.ok and library != "numpy":
        pytest.skip(f"this build of {library} does not have the fault")
    assert report.failures[0].kind == "wrong value" and size in (None, report.failures[0].args[0].size)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
def test_torch_gets_each_layout_as_it_is(dtype):
    pytest.importorskip("torch")
    x = np.broadcast_to(np.arange(6).reshape(2, 1, 3) % 4, (2, 2, 1, 3)).astype(dtype_named(dtype))
    for layout in LAYOUTS.keys() - {"reversed"}:
        ours, theirs = laid_out(x, layout), laid_out(x, layout, "torch")
        assert theirs.stride() == tuple(stride // x.itemsize for stride in ours.strides)
        assert theirs.float().tolist() == x.astype(float).tolist() and theirs.storage_offset() == 3 * (
            layout == "offset"
        )


def test_torch_kernels_may_write_to_out_or_in_place():
    torch = pytest.importorskip("torch")
    assert opsem.check(ops.mul, torch.mul, library="torch", effort="quick", out=True).ok
    assert opsem.check(ops.mul, torch.Tensor.mul_, library="torch", effort="quick", inplace="x").ok
    with pytest.raises(AssertionError, match='inplace="x"'):
        opsem.check(own.relu, torch.relu_, library="torch")


def test_a_missing_device_is_one_line():
    torch = pytest.importorskip("torch")
    with pytest.raises(UsageError, match="cannot use 'cuda:99'"):
        opsem.check(ops.add, torch.add, library="torch", device="cuda:99")


def test_a_wrong_backward_is_found_in_torch():
    torch = pytest.importorskip("torch")

    class Forgetful(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := torch.sigmoid(x))
            return y

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.saved_tensors[0]

    assert opsem.check(own.sigmoid, torch.sigmoid, library="torch", effort="quick", gradients=True).ok
    with pytest.raises(AssertionError, match="wrong value in sigmoid_grad"):
        opsem.check(own.sigmoid, Forgetful.apply, library="torch", effort="quick", gradients=True)


def test_a_wrong_backward_is_found_in_jax():
    jax = pytest.importorskip("jax")
    options = {"library": "jax", "effort": "quick", "gradients": True, "max_size": 2, "dtypes": ["float64"]}
    assert opsem.check(ops.dot, jax.numpy.dot, **options).ok
    with pytest.raises(AssertionError, match="wrong value in dot_grad"):
        opsem.check(ops.dot, lambda x, y: x @ jax.lax.stop_gradient(y), **options)


def test_a_backward_pass_that_decided_nothing_is_not_a_pass():
    torch = pytest.importorskip("torch")
    options = {"library": "torch", "effort": "quick", "gradients": True, "raise_exception": False}
    report = opsem.check(ops.sum_axis, torch.sum, max_size=0, ranks=[1], **options)
    assert report.status == "undecided" and "for sum_axis_grad in float32" in str(report)
    assert "not covered: the backward pass" in str(opsem.check(ops.add, torch.add, "int32", **options))
