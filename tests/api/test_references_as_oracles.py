"""Kernels beside PyTorch references that no worst-case bound can judge."""

import copy
from operator import attrgetter

import numpy as np
import pytest

import opsem
from opsem.differential.cases import Case
from opsem.differential.errors import UsageError
from opsem.differential.judging.agreement import _is_alike
from opsem.differential.judging.comparison import judge
from opsem.differential.judging.references import oracle_for
from opsem.frontends.torch import from_example

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.usefixtures("unshrunk")

LEAST_BIAS = {"bfloat16": 4 * 2.0**-8, "float32": 1e-5}


def check(op, kernel, dtype="float32", **options):
    return opsem.check(op, kernel, dtype, "torch", "quick", raise_exception=False, save=None, **options)


def why(report):
    assert report.failures and report.failures[0].kind == "wrong value", report
    return report.failures[0].message


@pytest.fixture(scope="module")
def mlp():
    torch.manual_seed(0)
    layers = [layer for _ in range(6) for layer in (nn.Linear(48, 48), nn.GELU())]
    module = nn.Sequential(*layers).requires_grad_(False)
    for linear in layers[::2]:
        nn.init.kaiming_normal_(linear.weight)
    return module, opsem.from_torch(module, torch.randn(4, 48))


@pytest.mark.usefixtures("unshrunk")
@pytest.mark.parametrize("dtype", LEAST_BIAS)
@pytest.mark.slow
def test_a_deep_network_is_judged(mlp, dtype):
    module, op = copy.deepcopy(mlp[0]).to(getattr(torch, dtype)), mlp[1]
    fused = check(op, lambda x: mlp[0](x.float()).to(x.dtype), dtype)
    assert fused.ok and fused.resolution <= LEAST_BIAS[dtype] and "the example's shapes: input (4, 48)" in str(fused)
    assert dtype == "float32" or check(op, module, dtype).ok
    assert "but is 0" in why(check(op, torch.zeros_like, dtype))
    assert why(check(op, module[:10], dtype))
    assert why(check(op, lambda x: (module(x).float() * (1 + LEAST_BIAS[dtype])).to(x.dtype), dtype))


def test_a_cast_deep_inside_a_network_fails(mlp):
    module, op = mlp
    assert "where rounding explains" in why(check(op, lambda x: module[5:](module[:5](x).half().float())))


def test_a_bias_in_a_backward_pass_fails():
    def reference(x, w):
        return F.silu(F.layer_norm(x, x.shape[-1:]) @ w)

    def kernel(x, w):
        return reference(x.detach() + (x - x.detach()) * (1 + 2e-5), w)

    op = opsem.from_torch(reference, (torch.randn(4, 8), torch.randn(8, 6)))
    report = check(op, kernel, gradients=True, finite=True, min_size=2, max_size=40)
    assert why(report) and report.failures[0].case.op.name == "reference_grad"


def test_a_function_is_judged_as_itself_and_not_as_its_formula():
    op = opsem.from_torch(lambda x: torch.expm1(x), torch.randn(4, 8))
    assert check(op, torch.expm1).ok
    assert "should be" in why(check(op, lambda x: x.exp() - 1))


def quantised(x):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-6) / 127
    return (x / scale).round().to(torch.int8), scale


def test_an_integer_that_comes_from_rounding_is_judged():
    def by_reciprocal(x, rounded=torch.round):
        scale = quantised(x)[1]
        return rounded(x * (1 / scale)).to(torch.int8), scale

    op = opsem.from_torch(quantised, torch.randn(4, 8))
    assert check(op, by_reciprocal).ok
    assert why(check(op, lambda x: by_reciprocal(x, torch.zeros_like))).startswith("out[0]")
    assert why(check(op, lambda x: by_reciprocal(x, torch.trunc))).startswith("out[0]")


def test_a_float8_that_is_cut_and_not_rounded_fails():
    def cut(x):
        kept = ((2 * x).clamp(-448, 448).view(torch.int32) & ~0xFFFFF).view(torch.float32)
        return kept.to(torch.float8_e4m3fn)

    op = opsem.from_torch(lambda x: (2 * x).clamp(-448, 448).to(torch.float8_e4m3fn), torch.randn(4, 8))
    assert check(op, lambda x: (x + x).clamp(-448, 448).to(torch.float8_e4m3fn)).ok
    assert "should be" in why(check(op, cut, finite=True))


def test_a_nan_that_the_reference_discards_must_not_reach_the_result():
    op = opsem.from_torch(lambda x, m: torch.where(m, x, 0).sum(-1), (torch.randn(4, 8), torch.rand(4, 8) < 0.5))
    assert check(op, lambda x, m: x.masked_fill(~m, 0).sum(-1)).ok
    assert "but is nan" in why(check(op, lambda x, m: (x * m).sum(-1)))


def test_ties_of_topk_may_come_in_any_order_but_each_only_once():
    def last_first(x):
        values, places = x.flip(-1).sort(dim=-1, descending=True, stable=True)
        return values[:, :2], x.shape[-1] - 1 - places[:, :2]

    def by_value(x):
        values = x.topk(2).values
        return values, (x[:, None, :] == values[:, :, None]).int().argmax(-1)

    op = opsem.from_torch(lambda x: tuple(x.topk(2)), torch.randn(4, 8))
    assert check(op, last_first).ok
    assert why(check(op, by_value, finite=True)).startswith("out[1]")


def test_a_parity_that_only_tracing_needs_is_no_limit():
    def evens_only(x):
        return x[:, : x.shape[1] // 2 * 2 : 2] * 2

    op = opsem.from_torch(lambda x: x[:, ::2] * 2, torch.randn(4, 8))
    failure = check(op, evens_only).failures[0]
    assert failure.kind == "wrong shape" and failure.args[0].shape[1] % 2 == 1


def test_compiled_code_is_what_runs_at_every_shape():
    def wrong_backend(graph, inputs):
        return lambda *args: [y + (y.shape[-1] > 500) for y in graph(*args)]

    op = opsem.from_torch(lambda x: x.sin(), torch.randn(4, 8))
    kernel = torch.compile(lambda x: x.sin(), backend=wrong_backend, dynamic=False)
    assert check(op, kernel).failures[0].args[0].shape[-1] > 500


def test_a_report_names_weights_that_a_kernel_could_leave_out():
    module = nn.LayerNorm(8).requires_grad_(False)
    report = check(opsem.from_torch(module, torch.randn(4, 8)), module)
    assert any("weights of all ones or zeros (weight, bias)" in gap for gap in report.gaps)


def test_a_module_without_values_on_the_cpu_is_imported():
    op = opsem.from_torch(nn.Linear(8, 4, device="meta"), torch.empty(2, 8, device="meta"))
    assert opsem.evaluate(op, torch.ones(3, 8).numpy()).shape == (3, 4)


def test_the_device_of_the_example_sets_the_library_and_the_device():
    op = opsem.from_torch(torch.sin, torch.randn(4, 8))
    op.device = torch.device("cpu", 0)  # stands in for a GPU
    assert opsem.check(op, torch.sin, effort="quick").device == "cpu:0"


def test_a_float32_result_is_judged_in_float32_beside_a_half():
    def reference(master, step):
        new = 0.999 * master - 0.001 * step.float()
        return new, new.bfloat16()

    op = opsem.from_torch(reference, (torch.randn(4, 8), torch.randn(4, 8).bfloat16()))
    assert check(op, lambda master, step: (new := master.lerp(-step.float(), 0.001), new.bfloat16()), finite=True).ok
    assert why(check(op, lambda master, step: reference(master / 0.999, step))).startswith("out[0]")


def test_angles_that_the_reference_keeps_in_float32_must_be_that_accurate():
    def rotated(x, kept=torch.float32):
        angles = torch.arange(len(x))[:, None] * 0.9 ** torch.arange(x.shape[1]).float()
        return x * angles.to(kept).cos().to(x.dtype)

    op = opsem.from_torch(lambda x: rotated(x), torch.randn(4, 8).bfloat16())
    assert check(op, lambda x: rotated(x.float()).bfloat16(), "bfloat16").ok
    assert why(check(op, lambda x: rotated(x, torch.bfloat16), "bfloat16"))


def test_an_example_may_have_ties():
    op = opsem.from_torch(lambda x: x.topk(2).indices, torch.ones(4, 8))
    assert opsem.evaluate(op, [[1.0, 3.0, 2.0]]).tolist() == [[1, 2]]


def test_a_bias_in_one_number_shows_over_many_cases():
    op = opsem.from_torch(lambda z, y: F.cross_entropy(z, y), (torch.randn(6, 10), torch.arange(6)))
    report = check(op, lambda z, y: (F.cross_entropy(z.float(), y) * (1 + 2**-6)).to(z.dtype), "bfloat16")
    assert why(report).startswith("over ") and "too large" in why(report)


def chaotic_in_small_batches(x):
    """As a deep network with batch norms is."""
    gain = 1 + 64 / x.shape[0] ** 2
    for _ in range(16):
        x = (gain * x).sin()
    return x


def test_a_long_axis_is_tried_again_beside_the_examples_sizes():
    def drops_columns(x):
        return chaotic_in_small_batches(x) * (torch.arange(x.shape[1]) < 900)

    options = {"example": [torch.randn(64, 8)], "effort": "quick", "save": None, "raise_exception": False}
    assert opsem.check(chaotic_in_small_batches, chaotic_in_small_batches, **options).ok
    assert "but is" in why(opsem.check(chaotic_in_small_batches, drops_columns, **options))


def test_a_network_in_which_the_input_fades_passes_and_is_called_constant():
    def fading(x):
        return (x * 1e-9).sum(-1, keepdim=True) + torch.arange(1.0, 9.0).sqrt()

    report = opsem.check(fading, fading, example=[torch.randn(4, 8)], effort="quick", save=None)
    assert "does not depend on its inputs" in str(report)


def test_a_wide_layer_may_add_its_terms_one_by_one():
    weight = torch.randn(2048, 160, generator=torch.Generator().manual_seed(0))

    def layer(x):
        return x @ weight

    def one_by_one(x):
        total = x.new_zeros(len(x), 160)
        for k, row in enumerate(weight):
            total += x[:, k, None] * row
        return total

    options = {"example": [torch.randn(4, 2048)], "effort": "quick", "ranks": [2], "save": None}
    assert opsem.check(layer, one_by_one, **options).ok
    assert why(opsem.check(layer, lambda x: x[:, 1:] @ weight[1:], raise_exception=False, **options))


def test_exact_ties_in_a_large_float8_result_may_go_either_way():
    def quantised(x, scale_of=lambda peak: peak / 448):
        scale = scale_of(x.float().abs().amax(-1, keepdim=True)).clamp(min=1e-12)
        return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale

    def by_reciprocal(x):
        return quantised(x, lambda peak: peak * (1 / 448))

    def too_small_when_tall(x):
        return quantised(x, lambda peak: peak / (440 if len(x) > 60_000 else 448))[0], quantised(x)[1]

    example = [torch.randn(4, 32).bfloat16()]
    options = {"example": example, "shapes": [(65_551, 32)], "max_size": 8, "effort": "quick", "save": None}
    assert opsem.check(lambda x: quantised(x), by_reciprocal, **options).ok
    assert why(opsem.check(lambda x: quantised(x), too_small_when_tall, raise_exception=False, **options))


def winograd(x, w, points=(0.0, 1.0, -1.0, 2.0, -2.0)):
    """Tiles of 4 × 4 results, by interpolation at the points and at infinity."""

    def powers(count):
        return torch.tensor([[p**k for k in range(count)] for p in points] + [[0.0] * (count - 1) + [1.0]])

    a, g, b = powers(4).T, powers(3), powers(6).double().inverse().T.float()
    height, width = x.shape[2] - 2, x.shape[3] - 2
    tiles = F.pad(x, (0, -width % 4, 0, -height % 4)).unfold(2, 6, 4).unfold(3, 6, 4)
    y = a @ torch.einsum("nchwij,ocij->nohwij", b @ tiles @ b.T, g @ w @ g.T) @ a.T
    return y.transpose(3, 4).flatten(4).flatten(2, 3)[..., :height, :width]


def test_fast_precision_admits_winograds_method_and_no_bias():
    def convolved(x, w):
        return F.conv2d(x, w)

    options = {"example": [torch.randn(2, 4, 10, 12), torch.randn(5, 4, 3, 3)], "sizes": {"w": (None, None, 3, 3)}}
    options |= {"ranks": [4], "min_size": 1, "precision": "fast", "effort": "quick", "save": None}
    assert opsem.check(convolved, winograd, **options).ok
    assert why(opsem.check(convolved, lambda x, w: winograd(x, w) * 1.001, raise_exception=False, **options))


def test_a_scaling_of_a_large_result_is_not_taken_for_noise():
    def noisy(x):
        return (x + 1024) - 1024

    def too_large_when_large(x):
        return x * (1.00003 if x.numel() > 500_000 else 1)

    options = {"example": [torch.randn(4, 8)], "shapes": [(800, 800)], "max_size": 8, "effort": "quick", "save": None}
    assert opsem.check(noisy, torch.clone, **options).ok
    assert "too large" in why(opsem.check(noisy, too_large_when_large, raise_exception=False, **options))


def test_a_small_integer_result_of_a_large_case_is_judged():
    def rounded_sums(x):
        return (x.sum(-1) * 4).round().int()

    def one_more_when_large(x):
        return rounded_sums(x) + (rounded_sums(x) > 0).int() * (x.numel() > 500_000)

    options = {"example": [torch.randn(4, 8)], "shapes": [(1000, 1000)], "max_size": 8, "effort": "quick", "save": None}
    assert opsem.check(rounded_sums, rounded_sums, **options).ok
    assert why(opsem.check(rounded_sums, one_more_when_large, raise_exception=False, **options))


def test_an_infinite_element_does_not_make_a_result_constant():
    def masked(x):
        return x.masked_fill(torch.arange(x.shape[-1]) == 0, -torch.inf)

    report = opsem.check(masked, masked, example=[torch.randn(4, 8)], max_size=8, effort="quick", save=None)
    assert "does not depend" not in str(report)


def small_check(reference, kernel, *example, **options):
    options = {"max_size": 9, "ranks": [1, 2], "save": None, "raise_exception": False, **options}
    return opsem.check(reference, kernel, example=example, **options)


def with_backward(forward, backward):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(context, dy):
            return backward(dy, *context.saved_tensors)

    return lambda x: Kernel.apply(x)


@pytest.mark.parametrize(
    ("forward", "right", "wrong", "message"),
    [
        (lambda x: x.clamp(-30, 30) * 2, lambda dy, x: dy * 2 * (x.abs() <= 30), lambda dy, x: dy * 2, "should be 0.0"),
        (
            lambda x: x.logsumexp(-1, keepdim=True),
            lambda dy, x: dy * (x - x.logsumexp(-1, keepdim=True)).exp(),
            lambda dy, x: dy * x.exp() / x.exp().sum(-1, keepdim=True),
            "but is ",
        ),
    ],
)
def test_a_backward_pass_is_judged_on_large_values(forward, right, wrong, message):
    assert small_check(forward, with_backward(forward, right), torch.randn(4, 8), gradients=True).ok
    report = small_check(forward, with_backward(forward, wrong), torch.randn(4, 8), gradients=True)
    assert message in why(report) and np.abs(report.failures[0].case.args[-1]).max() > 30


def test_an_overflow_of_float16_that_the_reference_avoids_must_not_be_silent():
    def normed(x, squared=lambda x: x.float() ** 2):
        return (x.float() * torch.rsqrt(squared(x).float().mean(-1, keepdim=True) + 1e-3)).half()

    x = torch.randn(4, 8).half()
    assert small_check(normed, normed, x).ok
    assert "0.0: off by" in why(small_check(normed, lambda x: normed(x, torch.square), x))
    assert small_check(lambda x: normed(x, torch.square), normed, x).ok


def test_a_tie_in_one_row_of_a_large_case_frees_no_other_row():
    def greedy(x):
        return (x + 1).argmax(-1)

    def skips_the_tail(x):
        return greedy(x[..., :8192])

    options = {"shapes": [(128, 8700)], "effort": "quick", "ranks": [2]}
    assert small_check(greedy, greedy, torch.randn(4, 8).bfloat16(), **options).ok
    assert "should be 8" in why(small_check(greedy, skips_the_tail, torch.randn(4, 8).bfloat16(), **options))


@pytest.mark.parametrize("power", [1, 0.5])
def test_equal_elements_may_have_the_variance_of_two_passes(power):
    def reference(x):
        return (x.var if power == 1 else x.std)(-1, correction=0)

    def two_passes(x):
        return ((x - x.mean(-1, keepdim=True)) ** 2).mean(-1) ** power

    def one_pass(x):
        return ((x**2).mean(-1) - x.mean(-1) ** 2).abs() ** power

    assert small_check(reference, two_passes, torch.randn(4, 8), finite=True).ok
    assert why(small_check(reference, one_pass, torch.randn(4, 8), finite=True))


def test_weights_under_other_names_get_their_gradients_checked_and_missing_ones_are_named():
    class Scale(nn.Module):
        def __init__(self, name, share=1.0):
            super().__init__()
            self.name, self.share = name, share
            self.register_parameter(name, nn.Parameter(torch.linspace(1, 2, 8)))

        def forward(self, x):
            weight = getattr(self, self.name)
            return x * (weight.detach() + self.share * (weight - weight.detach()))

    x, options = torch.randn(4, 8), {"gradients": True, "effort": "quick"}
    assert "gradients of weights" not in str(small_check(Scale("weight"), Scale("gamma"), x, **options))
    assert "out[1]" in why(small_check(Scale("weight"), Scale("gamma", 2.0), x, **options))
    report = small_check(Scale("weight"), Scale("weight").forward, x, **options)
    assert report.ok and "not covered: the gradients of weights (weight)" in str(report)


def test_a_split_into_more_parts_than_memory_holds_is_refused():
    def sums(x, counts):
        return torch.stack([part.sum(0) for part in x.split(counts.tolist())])

    example = torch.randn(9, 2), torch.tensor([2, 3, 4])
    with pytest.raises(UsageError, match="more than 4,096 parts"):
        small_check(sums, sums, *example, effort="quick", shapes=[{"counts": (5000,)}])


def test_where_the_reference_itself_errs_on_extreme_values_a_kernel_may_err_as_far_in_other_elements():
    right, theirs = np.float32([1, 1, 1, 1]), np.float32([-1, 1, 1, 1])
    given = np.float32([1, -1, 9, np.nan])
    assert _is_alike(given, theirs, right, is_ordinary=False).tolist() == [True, True, False, False]
    assert not _is_alike(given, theirs, right, is_ordinary=True).any()


def test_a_large_example_with_axes_in_proportion_is_probed_at_small_sizes():
    def upsampled_sum(x, y):
        return x.repeat_interleave(2, -1).repeat_interleave(2, -2).repeat_interleave(2, -3) + y

    op = from_example(upsampled_sum, (torch.rand(4, 3, 16, 16, 16), torch.rand(4, 3, 32, 32, 32)), {})
    prober = op.survey.prober
    assert prober.elements(prober.base) < 2**16 and op.domain.count("== 2 * ") == 3


@pytest.mark.parametrize(
    ("operation", "others"),
    [
        ("native_layer_norm.default", [[8], None, None, 1e-5]),
        ("native_group_norm.default", [None, None, 3, 4, 8, 2, 1e-5]),
        ("var.default", []),
        ("std.dim", [[1], False]),
        ("var_mean.default", [False]),
        ("std_mean.correction", [[1]]),
    ],
)
@np.errstate(all="ignore")  # as in a check
def test_each_way_to_a_variance_is_simulated_with_small_errors(operation, others):
    from opsem.frontends.torch.rounding import simulated
    from opsem.reference.bounds.simulation import Simulation

    function, args = attrgetter(operation)(torch.ops.aten), [torch.linspace(0, 9, 96).double().view(3, 4, 8), *others]
    found, exact = simulated(Simulation("float32", "standard", 1), function, args, {}), function(*args)
    for a, b in zip(*[each if isinstance(each, tuple) else [each] for each in (found, exact)], strict=True):
        assert a.shape == b.shape and 0 < (a - b).abs().max() < 1e-4


def test_a_tie_after_a_scaling_by_a_power_of_two_has_to_round_as_the_reference_does():
    def away_from_zero(x):
        return x.sign() * (x.abs().double() + 0.5).floor()

    def quantiser(rounded):
        return lambda x: rounded((x.float() * 4).clamp(-100, 100)).to(torch.int8)

    x, reference = torch.randn(4, 8).bfloat16(), quantiser(torch.round)
    assert small_check(reference, lambda x: reference(x.float() / 0.5 / 2), x, effort="quick").ok
    failure = small_check(reference, quantiser(away_from_zero), x, effort="quick").failures[0]
    assert (failure.case.args[0].astype(float) * 4 % 1 == 0.5).any()


def test_the_logarithm_of_a_sum_has_only_absolute_accuracy():
    def merged(a, b):
        peak = torch.maximum(a, b).nan_to_num(0, 0, 0)
        return peak + ((a - peak).exp() + (b - peak).exp()).log()

    pair = torch.randn(2, 4, 8)
    assert small_check(torch.logaddexp, merged, *pair, effort="quick").ok
    assert "inf" in why(small_check(torch.logaddexp, lambda a, b: (a.exp() + b.exp()).log(), *pair, effort="quick"))


def test_a_comparison_that_guards_against_nan_has_to():
    def are_finite(x):
        return (x.abs() < torch.inf).all(-1)

    report = small_check(are_finite, lambda x: ~(x.abs() >= torch.inf).any(-1), torch.randn(4, 8), effort="quick")
    assert "should be False" in why(report)


def flaw_of(reference, result, **arguments):
    arguments = {name: np.array(x, np.float32) for name, x in arguments.items()}
    op = from_example(reference, [torch.randn([3] * x.ndim) for x in arguments.values()], {})
    oracle = oracle_for(Case(op, arguments, dtype=np.dtype("float32")), "standard")
    return judge(oracle, np.array(result, np.float32)).flaw


def test_an_infinite_product_of_matrices_may_give_nan_only_in_what_depends_on_it():
    def reference(x, y, z):
        return (x @ y).tanh() + z.exp()

    given = {"x": [[np.inf], [0]], "y": [[1]], "z": [[0], [-np.inf]]}
    assert flaw_of(reference, [[np.nan], [0]], **given) is None
    assert "out[1, 0] should be 0" in flaw_of(reference, [[np.nan], [np.nan]], **given).message


def test_a_masked_logit_that_is_scaled_excuses_no_nan():
    flaw = flaw_of(lambda x, scale: (x * scale).softmax(-1), [np.nan] * 2, x=[-np.inf, 0], scale=[2, 2])
    assert "out[0] should be 0" in flaw.message


@pytest.mark.parametrize("is_boolean", [False, True])
def test_a_whole_first_block_is_masked(is_boolean):
    def reference(x, mask):
        return (x.masked_fill(mask, -torch.inf) if is_boolean else x + mask).softmax(-1)

    def online(x, mask):
        is_hidden = mask if is_boolean else mask == -torch.inf
        return reference(x, mask).masked_fill(is_hidden[:, :256].all(-1, keepdim=True) & (x.shape[1] > 256), torch.nan)

    x, mask = torch.randn(2, 4, 8)
    report = small_check(
        reference, online, x, mask > 1 if is_boolean else mask, effort="quick", ranks=[2], max_size=400
    )
    assert "but is nan" in why(report)


def test_a_square_that_overflows_in_the_reference_may_give_nan_in_its_own_row():
    def reference(x, w):
        return (x * x.square().mean(-1, keepdim=True).rsqrt() * w).sum(-1)

    given = {"x": [[0, 3e38], [1, 1]], "w": [2, 2]}
    assert flaw_of(reference, [np.nan, 4], **given) is None
    assert "out[1] should be 4" in flaw_of(reference, [np.nan] * 2, **given).message
