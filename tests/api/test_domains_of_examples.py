"""What an example has only by chance does not narrow a check, and a right kernel still passes."""

from itertools import pairwise

import pytest

import opsem
from opsem.frontends.torch import from_example

torch = pytest.importorskip("torch")
randn, tensor = torch.randn, torch.tensor


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def account(reference, *example):
    return "\n".join(from_example(reference, example, {}).account()) + "\n"


def failing_arguments(reference, kernel, *example):
    options = {"effort": "quick", "max_size": 12, "layouts": ["contiguous"], "max_failures": 1, "save": None}
    report = opsem.check(reference, kernel, example=example, raise_exception=False, **options)
    assert report.status == "failed" and report.failures[0].kind == "wrong value", report
    return report.failures[0].args


def attention(q, k, v, cu_q, cu_k):
    out = torch.zeros_like(q)
    for (a, b), (c, d) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        hidden = torch.ones(b - a, d - c).triu(d - c - (b - a) + 1).bool()
        out[a:b] = (q[a:b] @ k[c:d].T).masked_fill(hidden, -torch.inf).softmax(-1) @ v[c:d]
    return out


def test_equal_offsets_vary_apart_unless_they_share_their_longest():
    example = randn(9, 4), randn(9, 4), randn(9, 4), tensor([0, 2, 7, 9]), tensor([0, 2, 7, 9])
    found = account(attention, *example)
    assert (
        "q[a, b], k[c, b], v[c, b]" in found
        and "add up to c, some of them empty, no shorter than those of cu_q" in found
    )
    found = account(lambda q, k, v, cu_q, cu_k, max_seqlen: attention(q, k, v, cu_q, cu_k), *example, 5)
    assert "as in cu_q" in found


def capped(x, cap):
    return cap * torch.tanh(x / cap) if cap > 0 else x


def windowed(x, window):
    behind = torch.arange(len(x))[:, None] - torch.arange(len(x))
    return ((behind >= 0) & ((behind <= window) | (window < 0))).to(x.dtype) @ x


@pytest.mark.parametrize(
    ("reference", "value", "shown"),
    [
        (capped, 30.0, "cap=30.0 or 15.0 or 0.0)"),
        (capped, -1.0, "cap=-1.0 or -0.5 or 1.0)"),
        (lambda x, t: x / (t or 1.0), 2.0, "t=2.0 or 1.0 or 0.0)"),
        (lambda x, eps: x / (x.abs() + eps), 0.5, "eps=0.5 or 0.25)"),
        (windowed, 2, "window or -1)"),
        (lambda x, n: x.roll(n, 0), 2, ", n)"),
        (lambda x, n: x[n], 2, ", n)"),
    ],
)
def test_an_off_value_is_tried_only_where_the_reference_has_one(reference, value, shown):
    assert shown in account(reference, randn(5, 4), value)


def test_a_limit_that_is_off_in_the_example_is_switched_on():
    assert failing_arguments(windowed, lambda x, window: windowed(x, -1), randn(5, 4), -1)[1] >= 0


def routed(x, ids):
    return sum(x * (ids == e) * (e + 1) for e in range(8))


@pytest.mark.parametrize(
    ("reference", "integers", "shown"),
    [
        (lambda x, packed: x * (packed >> 4 & 15), tensor([3, 90, 17], dtype=torch.int8), "from -128 to 127\n"),
        (lambda x, positions: x * positions.cos(), tensor([3, 40, 17]), "from 0 to 32768\n"),
        (lambda x, y: x * y.sqrt(), tensor([3, 40, 17]), "from 0 to 32768\n"),
        (lambda x, y: x * y.clamp(max=50), tensor([3, 40, 17]), "from -32769 to 32768\n"),
        (lambda x, y: y.div(-1, rounding_mode="trunc"), tensor([3, 40, 17]).int(), "from -2147483647\n"),
        (routed, tensor([0, 5, 2]), "indices below 8, or -1\n"),
    ],
)
def test_the_range_of_integers(reference, integers, shown):
    assert shown in account(reference, randn(3), integers)


TOKENS = tensor([[1, 5, 7], [5, 2, 8]])


def summed(x, idx):
    return torch.zeros_like(x).index_add(0, idx, x)


def truncated(x, lengths, max_tokens):
    return (x * (torch.arange(x.shape[1]) < lengths.clamp(max=max_tokens)[:, None])).sum(1)


def rotary(x, cos):
    return torch.cat([x[:, : cos.shape[1]] * cos, x[:, cos.shape[1] :]], 1)


@pytest.mark.parametrize(
    ("reference", "example", "shown"),
    [
        (lambda x, i, y: x.scatter_add(1, i, y), (randn(2, 9), TOKENS, randn(2, 3)), "i: indices below"),
        (lambda x, i, y: x.scatter_add_(1, i, y), (randn(2, 9), TOKENS, randn(2, 3)), "i: indices below"),
        (lambda x, i, y: x.scatter(1, i, y), (randn(2, 9), TOKENS, randn(2, 3)), "distinct in each row"),
        (summed, (randn(4), tensor([2, 0, 3, 1])), "idx: indices below"),
        (summed, (randn(4), tensor([0, 0, 1, 3])), "idx: indices below"),
        (summed, (randn(6), tensor([0, 0, 1, 2, 2, 5])), "idx: sorted indices"),
        (lambda x, i: x.index_copy(0, i, x), (randn(4), tensor([2, 0, 3, 1])), "i: distinct slots"),
        (truncated, (randn(3, 30), tensor([3, 9, 5]), 10), "lengths from 0 to b\n"),
        (rotary, (randn(5, 8), randn(5, 8)), "(x[a..., b], cos[a..., c])"),
    ],
)
def test_a_coincidence_is_no_requirement(reference, example, shown):
    assert shown in account(reference, *example)
