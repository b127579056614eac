"""Neither a kernel's refusals nor the default clock may hide its faults."""

import time

import psutil
import pytest

import opsem
from opsem.differential.running.blame import is_refusal
from opsem.differential.running.memory import free_memory

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def checked(reference, kernel, *example, **options):
    options = {"effort": "quick", "layouts": ["contiguous"], "save": None, "raise_exception": False, **options}
    return opsem.check(reference, kernel, example=example, **options)


def softmax(x):
    return x.softmax(-1)


def rms(x, columns=None):
    return x * torch.rsqrt(x[..., :columns].pow(2).sum(-1, keepdim=True) / x.shape[-1] + 1e-6)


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


def hides_a_crash():
    try:
        return torch.ones(0)[-1]
    except IndexError:
        raise ValueError("the launch failed") from None


@pytest.mark.parametrize(
    ("kernel", "refuses"),
    [
        *[(kernel, True) for kernel in (unpacks_a_shape, exceeds_a_limit, misses_a_table)],
        *[(kernel, False) for kernel in (unpacks_nothing, wraps_a_crash, handles_a_crash, hides_a_crash)],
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


@pytest.mark.parametrize(
    ("reference", "faulty", "is_telling"),
    [
        (softmax, lambda x: x.exp() / x.exp().sum(-1, keepdim=True), lambda x: not (abs(x) < 80).all()),
        (lambda x: rms(x), lambda x: rms(x, 8192), lambda x: x.shape[-1] > 8192),
    ],
    ids=["large values", "long rows"],
)
def test_a_slow_kernel_still_gets_the_hard_cases(reference, faulty, is_telling, monkeypatch):
    clock, calls = time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + len(calls))

    def kernel(x):  # each call takes a second
        calls.append(x.shape)
        return faulty(x)

    failure = checked(reference, kernel, torch.randn(4, 16), effort="standard", ranks=[2]).failures[0]
    assert failure.kind == "wrong value" and is_telling(failure.args[0])


@pytest.mark.parametrize(("sizes", "wrong"), [((64, 80, 96, 128, 256), 96), ((64, 128, 256), 256), ((64, 80), 80)])
def test_each_size_on_a_kernels_list_is_tried(sizes, wrong):
    def kernel(x):
        assert x.shape[-1] in sizes
        return x.relu() * (x.shape[-1] != wrong)

    report = checked(torch.relu, kernel, torch.randn(4, 64), ranks=[2])
    assert report.failures[0].args[0].shape[-1] == wrong and f"in {sizes}" in str(report)


def test_a_kernel_may_limit_lengths():
    def pooled(x, lengths):
        return torch.stack([x[b, : int(n)].sum(0) for b, n in enumerate(lengths)])

    def kernel(x, lengths):
        assert (lengths <= 7).all()
        return pooled(x, lengths)

    report = checked(pooled, kernel, torch.randn(3, 8), torch.tensor([2, 7, 5]), max_size=40)
    assert report.ok and "lengths from 0 to minimum(b, 7)" in str(report)


@pytest.mark.skipif(not psutil.LINUX, reason="only there is memory rationed")
def test_a_kernel_that_wants_too_much_memory_for_a_long_axis_gets_an_error():
    def greedy(x):
        if x.shape[-1] >= 1 << 14:
            torch.empty(int(0.9 * free_memory()), dtype=torch.uint8)  # Linux would grant it
        return x.relu()

    report = checked(torch.relu, greedy, torch.randn(8), effort="standard", ranks=[1])
    assert report.ok and "can't allocate memory" in report.refusals()[0]
    assert psutil.Process().rlimit(psutil.RLIMIT_DATA)[0] == psutil.RLIM_INFINITY


def test_too_much_memory_for_a_short_axis_is_a_fault():
    report = checked(torch.relu, lambda x: x.relu() if len(x) != 1 else torch.empty(1 << 50), torch.randn(8))
    assert "can't allocate memory" in report.failures[0].message


def test_an_axis_of_blocks_gets_an_odd_count_beside_another_long_axis():
    def in_pairs(x):
        assert x.shape[1] % 64 == 0 and x.shape[1]
        return x.sum(1) if len(x) <= 64 else x[:, : max(64, x.shape[1] // 128 * 128)].sum(1)

    (x,) = checked(lambda x: x.sum(1), in_pairs, torch.randn(4, 128), ranks=[2], max_failures=1).failures[0].args
    assert len(x) > 64 and x.shape[1] % 128 == 64
