"""References that take long to run, or whose weights are many."""

import itertools

import numpy as np
import pytest

import opsem

torch = pytest.importorskip("torch")

from opsem.frontends.torch import counting, from_example  # noqa: E402
from opsem.frontends.torch.grouped import convolved, is_grouped  # noqa: E402

CONVOLUTION = torch.ops.aten.convolution.default


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_grouped_convolution_gives_what_pytorch_gives(rank):
    torch.manual_seed(rank)
    lengths, groups = (2, 3, 1)[:rank], 48
    for inputs, outputs, step, pad, gap in itertools.product((1, 2), (1, 3), (1, 2), (0, 2), (1, 2)):
        x = torch.randn(2, groups * inputs, *(5, 6, 4)[:rank], dtype=torch.float64)
        x[0, 0] = torch.inf
        weight = torch.randn(groups * outputs, inputs, *lengths, dtype=torch.float64)
        bias = torch.randn(groups * outputs, dtype=torch.float64) if pad else None
        args = x, weight, bias, [step, 1, 2][:rank], [pad, 1, 0][:rank], [gap] * rank, False, [0] * rank, groups
        assert is_grouped(CONVOLUTION, args)
        torch.testing.assert_close(convolved(*args), CONVOLUTION(*args), equal_nan=True)


@pytest.mark.parametrize("shape", [(2, 64, 2), (2, 65, 5), (0, 64, 5)])
def test_a_grouped_convolution_that_does_not_fit_is_left_to_pytorch(shape):
    args = torch.ones(shape), torch.ones(64, 1, 3), None, [1], [0], [1], False, [0], 64
    assert not is_grouped(CONVOLUTION, args)


def test_a_grouped_convolution_keeps_its_channels_last():
    def reference(x, w):
        return torch.conv2d(x.permute(0, 3, 1, 2), w, groups=32).permute(0, 2, 3, 1).view(-1, 32)

    op = from_example(reference, [torch.rand(2, 4, 5, 32), torch.rand(32, 1, 2, 2)], {})
    assert op.survey.usual.shapes == [(24, 32)]


def pooled(x):
    return torch.nn.functional.max_pool2d(x.tanh().relu_(), 8).flatten(1) @ torch.ones(3 * 16, 2)


def masked(x):
    positive = x.tanh()[x.tanh() > 0]
    return x.sum(-1) + positive.max()


def factored(x, y):
    return torch.linalg.cholesky((x.tanh() ** 2).sum() * torch.eye(2)).sum() + x @ y


def routed(x):
    scores = x.tanh() @ torch.eye(11)[:, :2]
    counts = torch.zeros_like(scores).scatter_(1, scores.argmax(1, keepdim=True), 1.0).sum(0).long().tolist()
    return torch.cat(x.split(counts))


def decoded(x):
    return torch.nn.functional.conv_transpose1d(x.tanh(), torch.ones(5, 2, 3))


@pytest.mark.parametrize(
    ("reference", "shapes"),
    [
        (pooled, [(2, 3, 32, 32)]),
        (masked, [(9, 11)]),
        (factored, [(9, 11), (11, 5)]),
        (routed, [(9, 11)]),
        (decoded, [(2, 5, 9)]),
    ],
)
def test_leaving_out_costly_operations_changes_no_domain(reference, shapes, monkeypatch):
    torch.manual_seed(0)
    example = [torch.rand(shape) for shape in shapes]
    usual = from_example(reference, example, {})
    account = usual.account()
    monkeypatch.setattr(counting, "_WORTH_SKIPPING", 0)
    monkeypatch.setattr(counting, "_COSTLY_OPERAND", 8)
    lazy = from_example(reference, example, {})
    assert lazy.account() == account
    np.testing.assert_array_equal(lazy.survey.usual.results[0], usual.survey.usual.results[0])


def test_an_axis_that_cannot_be_doubled_still_counts_in_the_cost():
    op = from_example(pooled, [torch.rand(2, 3, 32, 32)], {})
    assert op.cost({"x": (2, 3, 39, 39)}) > 1.3 * op.cost({"x": (2, 3, 32, 32)})


def test_a_failure_that_repeats_bit_for_bit_is_not_called_a_race():
    report = opsem.check(
        torch.tanh, lambda x: x.tanh() * 1.001, example=[torch.rand(3, 4)], raise_exception=False, max_failures=1
    )
    (failure,) = report.failures
    assert failure.kind == "wrong value" and "every time" not in str(report)


def test_a_sum_of_millions_of_terms_is_not_allowed_an_error_of_percents():
    def mean_square(x):
        return (x * x).mean()

    def too_large(x):
        return mean_square(x) * (1.002 if x.numel() > 1 << 20 else 1)

    def by_blocks(x):
        squares = torch.nn.functional.pad((x * x).flatten(), (0, -x.numel() % 256))
        return torch.tensor(np.cumsum(np.append(np.float32(0), squares.view(-1, 256).sum(1)))[-1] / x.numel())

    options = {"example": [torch.rand(2048, 2048)], "effort": "quick", "finite": True, "raise_exception": False}
    failure = opsem.check(mean_square, too_large, max_failures=1, **options).failures[0]
    assert failure.kind == "wrong value" and failure.case.arguments["x"].size > 1 << 20
    assert opsem.check(mean_square, by_blocks, **options).ok


def test_a_result_of_one_number_does_not_make_large_cases_seem_costly():
    op = from_example(lambda x: (x * x).mean(), [torch.rand(8, 8)], {})
    assert op.cost({"x": (2048, 2048)}) <= 2048 * 2048


def test_a_large_example_gets_positive_values_where_others_decide_nothing():
    def mean_log(x):
        return x.log().mean()

    report = opsem.check(mean_log, mean_log, example=[torch.rand(2100, 2100)], effort="quick")
    assert "tried the example's shapes: x (2100, 2100)" in str(report)
