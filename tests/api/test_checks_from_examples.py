"""`opsem.check(reference, kernel, example=...)`. benchmarks/reported.py has more faults, from public bug reports."""

import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pytest

import opsem
from opsem.differential import structures
from opsem.differential.running.pacing import Pace
from opsem.frontends.torch import from_example

if TYPE_CHECKING:
    from torch import Tensor

torch = pytest.importorskip("torch")
F, randn = torch.nn.functional, torch.randn


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def checked(reference, kernel, example, **options):
    options = {"effort": "quick", "max_size": 40, "save": None, "raise_exception": False, **options}
    return opsem.check(reference, kernel, example=example, **options)


def failure_of(reference, kernel, example, **options):
    report = checked(reference, kernel, example, **options)
    assert report.status == "failed", report
    return report.failures[0]


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def paged_decode(q, k_cache, v_cache, table, lengths):
    rows = []
    for b in range(len(q)):
        k, v = (cache[table[b]].flatten(0, 1)[: int(lengths[b])] for cache in (k_cache, v_cache))
        rows.append((k @ q[b]).softmax(0) @ v)
    return torch.stack(rows)


def varlen(q, k, cu_q, cu_k, is_causal):
    out = []
    for (a, b), (c, d) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        hidden = torch.ones(b - a, d - c).triu(d - c - (b - a) + 1).bool() & is_causal
        out.append((q[a:b] @ k[c:d].T).masked_fill(hidden, -torch.inf).softmax(-1) @ k[c:d])
    return torch.cat(out)


def write_cache(cache, key, slots):
    live = slots >= 0
    cache[slots[live]] = key[live]


def mix(x, experts, ids):
    out = torch.zeros_like(x)
    for e, weight in enumerate(experts):
        tokens, _ = torch.where(ids == e)
        out.index_add_(0, tokens, x[tokens] * weight)
    return out


def grouped(x, w, group_sizes):
    return torch.cat([part @ weight for part, weight in zip(x.split(group_sizes.tolist()), w, strict=False)])


def unpacked(x, packed, scales):
    fields = (packed[:, None] >> 4 * torch.arange(8)[:, None]) & 15
    return x @ (fields.flatten(0, 1) * scales.repeat_interleave(32, 0))


def last_taps(state, weight):
    return (F.pad(state, (0, 1))[..., -weight.shape[1] :] * weight).sum(-1)


def grouped_heads(q, k, v):
    return F.scaled_dot_product_attention(q[:, None], k, v, enable_gqa=True)[:, 0]


def counted(ids, num_experts):
    return torch.bincount(ids, minlength=num_experts)


def gated(o, r, w):
    return o + (r * w).reshape(o.shape)


PAGED = randn(3, 8), randn(10, 4, 8), randn(10, 4, 8), ints([4, 1], [7, 0], [2, 9]), ints(6, 3, 8)
VARLEN = randn(9, 4), randn(14, 4), ints(0, 2, 5, 9), ints(0, 3, 8, 14)
CACHE = randn(12, 4), randn(3, 4), torch.tensor([7, 2, 9])
EXPERTS = randn(7, 4), randn(5, 4), torch.tensor([[0, 1], [4, 2], [1, 3], [2, 0], [1, 4], [3, 0], [0, 2]])


@pytest.mark.parametrize(
    ("reference", "example", "lines"),
    [
        (paged_decode, PAGED, ["v_cache[c, d, e]", "table: indices below c", "lengths: lengths from 0 to"]),
        (lambda *xs: varlen(*xs, True), VARLEN, ["add up to c, some of them empty, no shorter than those of x2\n"]),
        (lambda *xs: varlen(*xs, False), VARLEN, ["add up to c, some of them empty\n"]),
        (write_cache, CACHE, ["slots: distinct slots below a, or -1", "the dtype of slots: int64, int32"]),
        (mix, EXPERTS, ["ids: indices, distinct in each row, below c, or -1"]),
        (grouped, (randn(10, 8), randn(3, 8, 6), ints(2, 5, 3)), ["w[c, b, d], group_sizes[c])\n", "add up to a"]),
        (unpacked, (randn(4, 64), torch.randint(2**31, (8, 6)), randn(2, 6)), ["b == 8 * c, b == 32 * e"]),
        (last_taps, (randn(8, 3), randn(8, 4)), ["with c <= b + 1\n"]),
        (grouped_heads, (randn(12, 8), randn(4, 5, 8), randn(4, 5, 8)), ["k[c, d, b], v[c, d, e]) with a % c == 0"]),
        (counted, (torch.tensor([3, 1, 3, 0, 5]), 8), ["ids: indices below num_experts"]),
        (gated, (randn(2, 24), randn(2, 3, 8), randn(3, 8)), ["r[a..., c, d], w[c, d]) with b == "]),
        (lambda x, dim: x.cumsum(dim), (randn(4, 8), -1), ["dim=-1 or 1 or 0"]),
        (lambda x, y: x @ y, (randn(4, 4), randn(4, 4)), ["x[a..., b], y[b, c]", "the rank of x, from 1 to 4"]),
        (lambda x: x.softmax(-1).sum(-1), (randn(4, 4),), ["does not depend on its inputs"]),
    ],
)
def test_the_domain_that_is_found(reference, example, lines):
    account = "\n".join(from_example(reference, example, {}).account()) + "\n"
    assert all(line in account for line in lines), account


@torch.library.custom_op("opsem_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def step(weights, state):
    for weight, grad in zip(weights, state["grads"], strict=True):
        weight.sub_(grad * state["rate"])


@pytest.mark.parametrize(
    ("reference", "faulty", "example"),
    [
        (lambda x: x[x > 0], lambda x: x[x >= 0], randn(4, 8)),
        (lambda x: x.view(torch.int32) >> 16, lambda x: x.bfloat16().view(torch.int16).int(), randn(4, 8)),
        (lambda x: x.to(torch.float8_e5m2).float() * 3, lambda x: x * 3, randn(4, 8)),
        (lambda x: doubled(x).sin(), lambda x: doubled(x.half().float()).sin(), randn(4, 8)),
        (
            step,
            lambda weights, state: step(weights, {**state, "rate": 0.5}),
            ([randn(3), randn(5)], {"grads": [randn(3), randn(5)], "rate": 0.5}),
        ),
        (lambda x, *, n: {"sum": x + n}, lambda x, *, n: {"sum": x + int(float(n))}, {"x": torch.arange(5), "n": 7}),
    ],
    ids=["mask", "bit cast", "float8", "custom operator", "lists and dicts", "keywords and a large integer"],
)
def test_a_reference_of_any_form(reference, faulty, example):
    options = {"layouts": ["contiguous"], "max_size": 8}
    assert checked(reference, reference, example, **options).ok
    assert failure_of(reference, faulty, example, **options).kind in ("wrong value", "wrong shape")


def test_a_random_reference_is_refused():
    with pytest.raises(ValueError, match="the reference is random"):
        checked(F.dropout, F.dropout, (randn(4, 8), 0.1))


def test_a_loop_over_time_is_checked_at_other_lengths():
    def reference(x):
        totals = [x[0]]
        for row in x[1:]:
            totals.append(totals[-1] + row)
        return torch.stack(totals)

    failure = failure_of(reference, lambda x: torch.cat([part.cumsum(0) for part in x.split(8)]), randn(4, 3))
    assert len(failure.args[0]) == 9 and failure.advice == ["max_size=8"]


@pytest.mark.usefixtures("unshrunk")
def test_a_view_of_one_argument_leaves_the_layouts_of_the_others_free():
    def reference(x, y):
        return x.view(-1).view(x.shape) + y

    failure = failure_of(reference, lambda x, y: x + y.as_strided(x.shape, x.stride()), (randn(4, 3), randn(4, 3)))
    assert [*failure.case.layouts] == ["y"]


def test_a_kernel_may_refuse_a_broadcast_tensor():
    def kernel(x):
        assert x.is_contiguous()
        return x + x

    report = checked(lambda x: 2 * x, kernel, randn(4, 3), layouts=["contiguous", "broadcast"], max_size=8)
    assert report.ok and "broadcast: AssertionError" in str(report)


def test_an_option_that_there_is_no_time_to_confirm_is_still_offered(monkeypatch):
    seconds = iter([15.0, 0.0])  # for the causes, and for the advice
    monkeypatch.setattr(Pace, "time_to_investigate", lambda self: next(seconds))
    failure = failure_of(lambda x: x + 1, lambda x: (x + 1).double(), randn(4))
    assert not failure.advice and 'try dtype_of={"out": "float64"} (not checked to the end):' in str(failure)
    assert failure.call.endswith('dtype_of={"out": "float64"})')


def test_nan_in_a_slot_that_nobody_should_read():
    def kernel(q, k_cache, v_cache, table, lengths):
        k, v = k_cache[table].flatten(1, 2), v_cache[table].flatten(1, 2)
        scores = (k @ q[..., None]).masked_fill((torch.arange(k.shape[1]) >= lengths[:, None])[..., None], -torch.inf)
        return (scores.softmax(1).nan_to_num() * v).sum(1)

    failure = failure_of(paged_decode, kernel, PAGED, max_size=10, seconds=8)
    assert np.isnan(failure.flaw.actual) and not np.isfinite(failure.args[2]).all()


def test_many_sequences_are_not_all_empty():
    def reference(q, k, cu_q, cu_k):
        ends = zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True)
        return torch.cat([(q[a:b] @ k[c:d].T).logsumexp(-1) for (a, b), (c, d) in ends])

    assert checked(reference, reference, VARLEN, max_size=38, layouts=["contiguous"], finite=True).ok


def test_a_sentinel_that_the_example_lacks_and_a_structure_that_is_named():
    def kernel(cache, key, slots):
        cache[slots] = key

    assert -1 in failure_of(write_cache, kernel, CACHE).args[2]
    assert checked(write_cache, kernel, CACHE, requires=lambda slots, cache: structures.slots(slots, cache.shape[0])).ok


def test_an_operand_that_is_a_view_of_the_destination():
    def by_columns(x, y):
        for column, operand in zip(x.unbind(-1), y.expand_as(x).unbind(-1), strict=True):
            column.sub_(operand)
        return x

    failure = failure_of(lambda x, y: x.copy_(x - y), by_columns, (randn(4, 6), randn(4, 1)))
    assert failure.causes[0].text == "passes when y is no view of x"


def test_what_a_kernel_refuses_is_listed_and_the_rest_is_checked():
    def kernel(x, fault=None):
        assert x.shape[1] % 8 == 0, "the width must be a multiple of 8"
        return x.relu() * (x.shape[1] != fault)

    report = checked(torch.relu, kernel, randn(4, 8), ranks=[1, 2])
    assert report.ok and 40 in report.sizes and "a multiple of 8" in str(report) and "IndexError" in str(report)
    assert failure_of(torch.relu, lambda x: kernel(x, 40), randn(4, 8), ranks=[2]).args[0].shape[1] == 40
    assert "refuses the example" in failure_of(torch.relu, kernel, randn(4, 9)).message


def test_a_failure_that_narrowing_cures_gives_the_call():
    def reference(x, y):
        return x[:, None] * y

    def kernel(x, y):
        return torch.outer(x, y).reshape(len(x), len(x))

    example = randn(5), randn(5)
    call = failure_of(reference, kernel, example).call
    assert "keep_equal=True" in call and eval(call).ok


RAGGED = """
    import torch

    def totals(x, meta):
        ends = meta["cu_seqlens"].tolist()
        return torch.stack([x[a:b].sum(0) for a, b in zip(ends, ends[1:])])

    def faulty(x, meta):
        ends = meta["cu_seqlens"].tolist()
        return torch.stack([x[a : max(b, a + 1)].sum(0) for a, b in zip(ends, ends[1:])])

    def arguments():
        return torch.randn(9, 1 << 30), {"cu_seqlens": torch.tensor([0, 2, 5, 9])}
"""


def test_the_command_line_and_a_saved_case(cli, write):
    write("ragged.py", RAGGED)
    options = "--example", "ragged.py:arguments", "--effort", "quick", "--max-failures", "1", "--max-size", "9"
    result = cli("check", "ragged.py:totals", "ragged.py:faulty", *options)
    assert result.exit_code == 1 and "meta_cu_seqlens = [0, 0, 1]" in result.output, result.output
    (folder,) = Path("opsem-failures").iterdir()
    assert "wrong value" in cli("replay", str(folder)).output


def test_a_snippet_shows_the_failure(tmp_path, capsys):
    def faulty(weights, state):
        step(weights, {**state, "rate": 1})

    example = [randn(3), randn(5)], {"grads": [randn(3), randn(5)], "rate": 0.5}
    names = {"step": step, "faulty": faulty}
    exec(failure_of(step, faulty, example, save=tmp_path).snippet, names)
    assert not torch.equal(names["expected"][0], names["actual"][0])


def test_a_table_of_references_as_tests(request):
    from opsem.pytest_plugin import kernel_tests

    options = {"example": randn(4), "effort": "quick", "max_size": 4, "save": None}
    made = kernel_tests({torch.relu: torch.abs, torch.neg: (torch.neg, {"dtypes": ["float16"]})}, **options)
    wrong, right = made.pytestmark[0].args[1]
    assert (wrong.id, right.id) == ("relu", "neg-float16")
    made(*right.values, request)
    with pytest.raises(AssertionError, match="wrong value"):
        made(*wrong.values, request)


@pytest.mark.parametrize("isolate", [False, True])
def test_annotations_may_use_names_that_only_a_type_checker_imports(isolate):
    def doubled(x: Tensor) -> Tensor:
        return 2 * x

    def tripled(x: Tensor) -> Tensor:
        return 3 * x

    assert failure_of(doubled, tripled, (randn(3, 4),), isolate=isolate).kind == "wrong value"
    assert tripled.__annotate__ is not None


def test_a_script_with_an_alias_and_a_dataclass_reaches_a_worker(tmp_path):
    script = """if True:
        import dataclasses, threading, torch, opsem

        unrelated = threading.Lock()
        type Matrix = torch.Tensor

        @dataclasses.dataclass
        class Meta:
            w: OnlyForTypeCheckers

        def scaled(x: Matrix, meta):
            return x * meta.w

        example = torch.randn(3), Meta(torch.randn(3))
        opsem.check(scaled, scaled, example=example, isolate=True, effort="quick", max_size=3, ranks=[1])
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
