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
