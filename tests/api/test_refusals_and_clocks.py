"""Neither a kernel's refusals nor the default clock may hide its faults."""

import pytest

import opsem
from opsem.differential.running.blame import is_refusal

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def checked(reference, kernel, *example, **options):
    options = {"effort": "quick", "layouts": ["contiguous"], "save": None, "raise_exception": False, **options}
    return opsem.check(reference, kernel, example=example, **options)


def softmax(x):
    return x.softmax(-1)


def unpacks_a_shape():
    _rows, _columns = torch.ones(2, 3, 4).shape


def unpacks_nothing():
    _rows, _columns = zip(*[], strict=True)


def exceeds_a_limit():
    raise RuntimeError("n = 65537 exceeds the largest block")


def misses_a_table():
    try:
        return {64: "kernel"}[80]
    except KeyError as error:
        raise ValueError("no kernel for this width") from error


def wraps_a_crash():
    try:
        return torch.ones(0)[-1]
    except Exception as error:
        raise ValueError(str(error)) from error


def handles_a_crash():
    try:
        return torch.ones(0)[-1]
    except Exception as error:
        raise ValueError(str(error))  # noqa: B904


@pytest.mark.parametrize(
    ("kernel", "refuses"),
    [
        *[(kernel, True) for kernel in (unpacks_a_shape, exceeds_a_limit, misses_a_table)],
        *[(kernel, False) for kernel in (unpacks_nothing, wraps_a_crash, handles_a_crash)],
    ],
)
def test_a_crash_is_no_refusal(kernel, refuses):
    def error_of_kernel():
        with pytest.raises((ValueError, RuntimeError)) as caught:
            kernel()
        return caught.value

    try:
        raise IndexError("the caller's own, which says nothing of the kernel")
    except IndexError:
        assert is_refusal(error_of_kernel()) == refuses


def test_a_guard_that_fires_on_finite_values_is_a_failure():
    def kernel(x):
        y = x.exp() / x.exp().sum(-1, keepdim=True)
        assert y.isfinite().all(), "NaN in the output"
        return y

    report = checked(softmax, kernel, torch.randn(4, 6), max_size=8, ranks=[2])
    assert "NaN in the output" in report.failures[0].message and not report.failures[0].case.is_degenerate


def test_values_that_have_no_result_may_be_refused():
    def kernel(x):
        assert (x > 0).all(), "x must be positive"
        return x.log()

    report = checked(torch.log, kernel, torch.rand(6) + 1, max_size=8, ranks=[1])
    assert not report.failures and "x must be positive" in report.refusals()[0]
