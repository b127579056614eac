"""Scans by chunks, beside references that go over time step by step."""

from itertools import accumulate

import numpy as np
import pytest

from opsem.differential.cases import Case
from opsem.differential.generating.fills import SLOW_DECAY
from opsem.differential.judging.comparison import judge
from opsem.differential.judging.references import oracle_for
from opsem.frontends.torch import from_example

torch = pytest.importorskip("torch")

from opsem.frontends.torch.scans import whole_sequences  # noqa: E402
from opsem.frontends.torch.widening import as_array  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # a check does so itself


def stepwise(x, dt, a):
    state, states = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        state = state * (dt[:, t] * a).exp() + dt[:, t] * x[:, t]
        states.append(state)
    return torch.stack(states, 1)


def in_one_chunk(x, dt, a):
    sums = (dt * a).cumsum(1)
    weights = (sums[:, :, None] - sums[:, None]).tril().exp().tril()
    return (weights @ (dt * x)[..., None])[..., 0]


def varied(reference, *example):
    return "\n".join(from_example(reference, example, {}).account())


@pytest.fixture(scope="module")
def op():
    return from_example(stepwise, (torch.randn(2, 4), torch.rand(2, 4), -torch.rand(())), {})


def flaw(op, kernel, x, dt, precision="standard", a=-1.0):
    arguments = {"x": x.numpy(), "dt": dt.numpy(), "a": np.array(a, np.float32)}
    case = Case(op, arguments, dtype=np.dtype("float32"), is_ordinary=bool((x * a).isfinite().all()))
    return judge(oracle_for(case, precision), kernel(x, dt, torch.tensor(a)).numpy()).flaw


def test_a_decay_and_its_step_size_keep_their_signs(op):
    assert op.description.ranges == {"a": (None, 0), "dt": (0, None)}
    assert "a: only up to 0" in "\n".join(op.account())


def test_no_other_sign_of_an_example_narrows_the_domain():
    assert "only" not in varied(lambda x, mask: (x + mask).softmax(-1), torch.rand(2, 4), -torch.rand(2, 4))
    assert "only" not in varied(lambda x, y: (x.exp() * y).sum(-1), -torch.rand(2, 4), torch.rand(2, 4))
    assert "only" not in varied(lambda x: x.cumprod(-1), torch.rand(2, 4))


def test_a_loop_over_a_batch_is_none_over_time(op):
    assert op.survey.time_axes == {"x": -1, "dt": -1}
    by_rows = from_example(lambda x: torch.stack([row.cumsum(0) for row in x]), [torch.randn(3, 4)], {})
    assert by_rows.survey.time_axes == {}


def test_a_chunk_may_subtract_its_running_sums_but_not_keep_them_in_half_precision(op):
    x, dt = torch.randn(8, 100, generator=torch.Generator().manual_seed(0)), torch.full((8, 100), 2.9)
    assert flaw(op, in_one_chunk, x, dt) is None
    in_half = flaw(op, lambda x, dt, a: in_one_chunk(x, dt.half().float(), a), x, dt / 8)
    assert "where rounding explains" in in_half.message


def test_a_nan_may_reach_earlier_steps_but_no_other_sequence(op):
    x, dt = torch.ones(2, 4), torch.ones(2, 4)
    x[0, 3] = torch.nan
    assert flaw(op, in_one_chunk, x, dt) is None
    assert "out[1, 0] should be 1.0, but is nan" in flaw(op, lambda *a: in_one_chunk(*a) + 0 * x.sum(), x, dt).message


def test_an_infinite_decay_may_give_nan_but_no_wrong_number(op):
    x, dt = torch.ones(2, 2, 4)
    assert flaw(op, in_one_chunk, x, dt, a=-np.inf) is None
    assert "should be 1.0, but is 0.0" in flaw(op, lambda x, dt, a: 0 * x, x, dt, a=-np.inf).message


@pytest.mark.parametrize("reference", [stepwise, lambda x, dt, a: (x[:, :, None] * dt[:, None]).sum(1) * a])
def test_tf32_covers_products_that_the_reference_spells_without_matrices(reference):
    def truncated(x, dt, a):
        return reference((x.view(torch.int32) & ~0x1FFF).view(torch.float32), dt, a)

    x, dt = torch.rand(2, 4, 6, generator=torch.Generator().manual_seed(0))
    own = from_example(reference, (x, dt, -torch.rand(())), {})
    assert "where rounding explains" in flaw(own, truncated, x, dt).message
    assert flaw(own, truncated, x, dt, "tf32") is None
    assert "where rounding explains" in flaw(own, lambda *a: truncated(*a) * 1.02, x, dt, "tf32").message


@pytest.mark.parametrize("reading", [lambda k, state: state.sum(0), lambda k, state: k.float() @ state.float()])
def test_a_float32_state_beside_halves_may_have_rounded_operands_but_has_to_add_them_in_float32(reading):
    def scan(k, v, kept=torch.float32):
        state, read = 0, []
        for t in range(len(k)):
            state = (state + k[t].float()[:, None] * v[t].float()).to(kept)
            read.append(reading(k[t], state))
        return torch.stack(read).bfloat16(), state.float()

    own = from_example(lambda k, v: scan(k, v), (torch.randn(4, 3).bfloat16(), torch.randn(4, 5).bfloat16()), {})
    k, v = torch.rand(2, 100, 4, generator=torch.Generator().manual_seed(0)).bfloat16()
    case = Case(own, {"k": as_array(k), "v": as_array(v)}, dtype=own.example["k"].dtype, is_ordinary=True)
    oracle = oracle_for(case, "standard")
    scaled = (1.3 * k).float().T @ v.float() / 1.3
    assert judge(oracle, (oracle.rounded[0], scaled.numpy())).flaw is None
    assert "out[1]" in judge(oracle, (oracle.rounded[0], scan(k, v, torch.bfloat16)[1].numpy())).flaw.message


def test_a_nan_may_not_reach_another_packed_sequence():
    marks = np.array([[0, 0, 1, 0, 0]], bool)
    assert whole_sequences(marks, -1, np.array([1, 0, 2, 2])).tolist() == [[False, True, True, False, False]]


def test_a_decay_is_also_tried_near_zero(op):
    slow = op.completed({"x": np.ones(2), "dt": np.ones(2), "a": np.array(-1.0)}, SLOW_DECAY)
    assert -0.01 < slow["a"] < 0 and slow["dt"].tolist() == [1, 1]


def test_the_gradient_of_a_decay_may_come_from_differences_of_the_others():
    def reference(x, g):
        state, states = 0, []
        for t in range(len(x)):
            states.append(state := state * g[t].exp() + x[t])
        return torch.stack(states)

    generator = torch.Generator().manual_seed(0)
    dy, x, g = torch.randn(3, 12, 8, generator=generator)
    own = from_example(reference, (x, -g.abs()), {})
    arguments = dict(zip([p.name for p in own.gradient.parameters], [dy.numpy(), *own.example.values()], strict=True))
    oracle = oracle_for(Case(own.gradient, arguments, dtype=np.dtype("float32"), is_ordinary=True), "standard")
    dx, dg = oracle.rounded
    differences = (dy * reference(x, -g.abs())).numpy() - dx * x.numpy()
    by_differences = differences[::-1].cumsum(0)[::-1]
    assert by_differences[0].any() and not dg[0].any()
    assert judge(oracle, (dx, by_differences)).flaw is None
    assert "out[1]" in judge(oracle, (dx, by_differences * np.float32(1.001))).flaw.message


def verdict_on(reference, kernel, example, *args):
    """At one input, which need not be ordinary."""
    own = from_example(reference, example, {})
    case = Case(own, dict(zip(own.example, map(as_array, args), strict=True)), dtype=np.dtype("float32"))
    return judge(oracle_for(case, "standard"), kernel(*args).numpy())


def unguarded_logaddexp(a, b):
    top = torch.maximum(a, b)
    return top + ((a - top).exp() + (b - top).exp()).log()


def test_states_that_cannot_be_reached_are_no_overflow():
    def lattice(x, add=torch.logaddexp):
        is_first = torch.arange(x.shape[1]) == 0
        rows = [x[0].masked_fill(~is_first, -torch.inf)]
        for step in x[1:]:
            rows.append(add(rows[-1], rows[-1].roll(1).masked_fill(is_first, -torch.inf)) + step)
        return torch.stack(rows)

    x = torch.ones(4, 3)
    verdict = verdict_on(lambda x: lattice(x), lambda x: lattice(x, unguarded_logaddexp), [x], x)
    assert "out[2, 2] should be 3.0, but is nan" in verdict.flaw.message


def test_a_masked_step_excuses_no_nan_in_later_ones():
    def running(x, add=torch.logaddexp):
        return torch.stack([*accumulate(x, add)])

    x = torch.tensor([-torch.inf, -torch.inf, 0, 1])
    verdict = verdict_on(lambda x: running(x), lambda x: running(x, unguarded_logaddexp), [torch.randn(5)], x)
    assert "out[2] should be 0.0, but is nan" in verdict.flaw.message


def test_a_causal_mask_excuses_no_nan_from_an_added_padding_mask():
    def weights(scores, bias):
        return (scores + bias).masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf).softmax(-1)

    args = torch.ones(3, 3), torch.tensor([-torch.inf, 0, 0])
    example = torch.randn(4, 4), torch.randn(4)
    assert verdict_on(weights, weights, example, *args).flaw is None
    assert "but is nan" in verdict_on(weights, lambda s, b: weights(s, b) + 0 * b[0], example, *args).flaw.message


def test_an_infinite_gate_excuses_nan_unless_the_example_has_one():
    def gated(x, g):
        state = 0
        return torch.stack([state := state * g[t].exp() + x[t] for t in range(len(x))])

    def chunked(x, g):
        return (g.cumsum(0)[:, None] - g.cumsum(0)).tril().exp().tril() @ x

    x, resetting = torch.ones(4), torch.tensor([-1, -torch.inf, -1, -1])
    assert verdict_on(gated, chunked, (x, -torch.rand(4)), x, resetting).flaw is None
    assert "but is nan" in verdict_on(gated, chunked, (x, resetting), x, resetting).flaw.message
