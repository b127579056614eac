"""`opsem.from_torch`. benchmarks/from_torch.py has the long lists of references."""

import math
import pickle
import runpy
import textwrap
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import opsem

torch = pytest.importorskip("torch")
F, nn, randn = torch.nn.functional, torch.nn, torch.randn
ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def checked(op, kernel, *dtypes, **options):
    options = {"effort": "quick", "save": None, "raise_exception": False, "library": "torch", **options}
    return opsem.check(op, kernel, *dtypes, **options)


def each(*functions):
    """Many operations in one reference, since each trace has a fixed cost."""
    return lambda *args: tuple(function(*args) for function in functions)


def written(x, rows, places):
    shifted, rows_set, masked = torch.zeros_like(x), x.clone(), x.clone()
    shifted[:, 1::2] = x[:, : x.shape[1] // 2]
    rows_set[torch.arange(len(x)), places[:, 0]] = 0.5
    masked[x < 0] = 3
    masked = masked.index_fill(0, rows, 2.0)
    return shifted, rows_set, masked, x.scatter(1, places, 2.0), x.scatter_add(1, places, x), x.index_add(0, rows, x)


FAMILIES = {
    "entrywise": lambda: (
        each(
            *[F.mish, F.selu, F.hardswish, F.softplus, F.gelu, F.silu, F.relu6, F.logsigmoid, torch.sinh, torch.asinh],
            *[torch.floor, torch.ceil, torch.round, torch.sign, torch.tan, torch.expm1, torch.erfc, torch.exp2],
            lambda x: F.gelu(x, approximate="tanh") + x.abs() ** 1.5 + 2**x + x.abs().pow(x) + x**-2,
            lambda x: x % 0.75 + x.fmod(0.5) + x.clamp(-0.5, 0.25) + torch.atanh(x.tanh() / 2) + (x * 9).long() // 2,
            lambda x: ((x > 0) ^ (x.abs() < 1)) | x.isnan(),
        ),
        [randn(3, 4)],
    ),
    "views": lambda: (
        each(
            lambda x: x.permute(2, 0, 1).reshape(-1, x.shape[1]),
            lambda x: x.view(x.shape[0], x.shape[1], 2, -1).transpose(1, 2).flatten(2),
            lambda x: torch.cat([x[:, -2:], x.flip(1), x[:, :1]], 1).roll(1, 2),
            lambda x: F.pad(x, (2, -1, 0, 1), value=0.5).repeat(2, 1, 1)[-1].diagonal(1),
            lambda x: F.interpolate(x, scale_factor=3).unfold(2, 2, 3).tril(),
            lambda x: F.pad(x, (1, 1), mode="reflect"),
        ),
        [randn(2, 3, 6)],
    ),
    "reductions": lambda: (
        each(
            lambda x: x.std((0, 2)) + x.prod(2).sum(0) + x.norm(3, (0, 2)) + x.logsumexp((0, 2)) + x.amin((0, 2)),
            lambda x: x.cumsum(1) + x.cumprod(2) + x.cummax(1)[0] + x.logcumsumexp(0) + x.softmax(1),
            lambda x: x.min(1).indices + x.argmax() + (x > 0).any(1) + (x > 0).sum(1),
            lambda x: x.sort(-1, descending=True).values[..., 0] + x.median(-1).values,
            lambda x: F.layer_norm(x, x.shape[1:]) + F.rms_norm(x, x.shape[2:], eps=0.1) + F.group_norm(x, 2),
            lambda x: F.instance_norm(x) + F.batch_norm(x, None, None, training=True),
        ),
        [randn(2, 4, 3)],
    ),
    "windows": lambda: (
        each(
            lambda x, w: F.conv2d(x, w, stride=(2, 1), padding=1, dilation=(1, 2), groups=2),
            lambda x, w: F.conv_transpose2d(x, w, stride=2, padding=1, output_padding=1, groups=2),
            lambda x, w: F.conv2d(x[:, :2], w, padding=1),
            lambda x, w: F.max_pool2d(x, 3, 2, 1, ceil_mode=True) + F.avg_pool2d(x, 3, 2, 1, True, False),
            lambda x, w: F.adaptive_avg_pool2d(x, (3, 2)) + F.adaptive_max_pool2d(x, (3, 2)),
        ),
        [randn(2, 4, 6, 7), randn(4, 2, 2, 3)],
    ),
    "products": lambda: (
        each(
            lambda q, k, mask: torch.einsum("...qd,...kd", q, k).mT + q @ k[0, 0].T,
            lambda q, k, mask: F.scaled_dot_product_attention(q, k, k, is_causal=True, scale=0.5),
            lambda q, k, mask: F.scaled_dot_product_attention(q, k, k, mask),
            lambda q, k, mask: torch.cdist(q, k) + (q @ k[0, 0, 0])[..., None],
        ),
        [randn(2, 2, 3, 4), randn(2, 2, 5, 4), randn(3, 5) > 0],
    ),
    "reads": lambda: (
        each(
            lambda x, labels: x[labels[0]] + F.embedding(labels[0], x) + x.index_select(0, labels[0]),
            lambda x, labels: x.gather(0, labels) * F.one_hot(labels, len(x)).sum(-1),
            lambda x, labels: F.cross_entropy(x.T, labels[0], label_smoothing=0.25),
        ),
        [randn(5, 3), torch.tensor([[4, 0, 2], [1, 1, 3]])],
    ),
    "merging writes": lambda: (
        each(
            *[
                partial(
                    lambda x, places, **how: x.scatter_reduce(1, places, x * 2, **how), reduce=how, include_self=own
                )
                for how in ("sum", "prod", "mean", "amax", "amin")
                for own in (True, False)
            ],
            lambda x, places: x.index_reduce(1, places[0], -x, "amax"),
        ),
        [randn(3, 4), torch.randint(4, (3, 4))],
    ),
    "bags": lambda: (
        each(
            lambda x, rows, offsets: F.embedding_bag(rows, x, offsets, padding_idx=1),
            lambda x, rows, offsets: F.embedding_bag(rows, x, offsets, mode="max"),
            lambda x, rows, offsets: F.embedding_bag(rows, x, offsets, mode="sum", per_sample_weights=x[rows, 0]),
        ),
        [randn(4, 3), torch.tensor([1, 3, 3, 0, 1, 2]), torch.tensor([0, 1, 3, 3])],
    ),
    "writes": lambda: (written, [randn(3, 4), torch.tensor([2, 0, 2]), torch.randint(4, (3, 4))]),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_rules_give_what_pytorch_gives(family):
    reference, example = FAMILIES[family]()
    op = opsem.from_torch(reference, example)
    larger = [x.double() * 1.5 if x.is_floating_point() else x for x in example]
    for ours, theirs in zip(opsem.evaluate(op, *larger), reference(*larger), strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("reference", "example", "others"),
    [
        (lambda x, y: (x[len(x) - len(y) :], y[len(y) - len(x) // 2 :]), [(6,), (4,)], [(9,), (7,)]),
        (lambda x: F.interpolate(x, size=7, mode="linear"), [(2, 3, 5)], [(1, 2, 11)]),
        (lambda x: F.interpolate(x, scale_factor=0.7), [(2, 3, 5)], [(1, 2, 11)]),
    ],
)
def test_positions_that_are_computed_from_sizes(reference, example, others):
    op, given = opsem.from_torch(reference, [*map(randn, example)]), [randn(shape).double() for shape in others]
    ours, theirs = opsem.evaluate(op, *given), reference(*given)
    for mine, right in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine, right, rtol=1e-6)


def test_infinities_and_zeros_give_what_pytorch_gives():
    reference = each(torch.remainder, torch.fmod, torch.floor_divide, torch.pow)
    values = torch.tensor([-math.inf, -2, -1, -0.5, 0, 0.5, 1, 3, math.inf, math.nan], dtype=torch.float64)
    given = torch.cartesian_prod(values, values).T
    found = opsem.evaluate(opsem.from_torch(reference, [torch.rand(3), torch.rand(3)]), *given)
    np.testing.assert_allclose(found, reference(*given))


def test_a_query_whose_keys_are_all_masked_by_adding_gives_zeros():
    def reference(q, k, mask):
        return F.scaled_dot_product_attention(q, k, k, mask)

    given = randn(2, 3, 4), randn(2, 5, 4), torch.zeros(3, 5).index_fill(0, torch.tensor(1), -math.inf)
    np.testing.assert_allclose(opsem.evaluate(opsem.from_torch(reference, given), *given), reference(*given), atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_default_eps_of_rms_norm_goes_by_the_dtype(dtype):
    module, x = nn.RMSNorm(4, dtype=dtype), randn(3, 4, dtype=dtype) * 1e-4
    np.testing.assert_allclose(opsem.evaluate(opsem.from_torch(module, x), x), module(x).detach(), rtol=1e-5)


def rms_norm(x, weight, eps):
    h = x.float()
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


@pytest.fixture(scope="module")
def norm():
    return opsem.from_torch(rms_norm, (randn(4, 4), randn(4), 0.25))


@pytest.mark.slow
def test_an_import_is_an_ordinary_operator(norm):
    assert repr(norm) == "<operator rms_norm(x[a, b], weight[b], eps=0.25 or 0.125)>"
    assert checked(norm, rms_norm, ["float32", "float16", "bfloat16"], gradients=True).ok
    assert opsem.prove(norm).scope == "all"
    x, weight = randn(3, 7), randn(7)
    for op in (norm, pickle.loads(pickle.dumps(norm))):
        np.testing.assert_allclose(opsem.evaluate(op, x, weight, 2), rms_norm(x, weight, 2), rtol=1e-5)
    pytest.importorskip("numba")
    compiled = opsem.compile(norm)(x.numpy(), weight.numpy(), 0.25)
    np.testing.assert_allclose(compiled, rms_norm(x, weight, 0.25), rtol=1e-5)


@pytest.mark.parametrize(
    "faulty",
    [
        lambda x, weight, eps: rms_norm(x, weight, 0.25),
        lambda x, weight, eps: rms_norm(x, weight, eps).squeeze(0),
        lambda x, weight, eps: rms_norm(x, weight, eps) + 0 * x.max(),
        lambda x, weight, eps: rms_norm(x, weight[: len(x)] if len(x) > 1 else weight, eps),
        lambda x, weight, eps: rms_norm(x.half(), weight, eps),
    ],
    ids=["ignores a scalar", "one row", "empty", "square only", "hidden cast"],
)
def test_faults_that_the_example_hides(norm, faulty):
    assert checked(norm, faulty, finite=True).status == "failed"


def branching(x):
    return x * 2 if x.shape[0] > 2 else x


@pytest.mark.parametrize(
    ("reference", "shapes", "domain"),
    [
        (lambda x, y: x * y, [(1, 5), (1, 5)], "(x[a, b], y[a, b])"),
        (lambda x, y: x * y, [(1, 2, 3), (1, 2, 1)], "(x[a, b, c], y[1, b, 1])"),
        (lambda x, y: x * y, [(4, 5), (1, 5)], "(x[a, b], y[1, b])"),
        (lambda x: x.amax(1) / math.sqrt(x.size(1)), [(4, 4)], "(x[a, b]) with b >= 1"),
        (lambda x: x.squeeze(), [(4,)], "(x[a]) with a >= 2"),
        (lambda x: x[:, :5], [(2, 8)], "(x[a, b]) with b >= 5"),
        (lambda x, y: x.flatten() * y.flatten(), [(2, 3), (2, 3)], "(x[a, b], y[c, d]) with a == c, b == d"),
        (branching, [(3,)], "(x[a]) with a > 2"),
        (lambda x: x[:7], [(6,)], "(x[a]) with a < 7"),
        (lambda x, y: x[: len(y)], [(4,), (5,)], "(x[a], y[b]) with a < b"),
        (lambda x: x.chunk(2), [(6,)], "(x[a]) with a >= 2"),
        (lambda x: F.max_pool1d(x, 2), [(2, 3, 6)], "(x[a, b, c]) with b >= 1, c >= 2"),
    ],
)
def test_the_sizes_that_are_inferred(reference, shapes, domain):
    assert opsem.from_torch(reference, [*map(randn, shapes)]).domain.endswith(domain)


def test_indices_are_valid_and_some_are_ignored():
    def loss(logits, labels):
        return F.cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1), reduction="sum")

    op = opsem.from_torch(loss, (randn(2, 3, 5), torch.randint(5, (2, 3))))
    report = checked(op, loss)
    assert report.ok and report.layouts == {"contiguous"}
    assert -100 in checked(op, lambda logits, labels: loss(logits, labels.clamp(min=0))).failures[0].args[1]


def test_a_result_may_have_a_dtype_of_its_own():
    def reference(x):
        return x.float().sum(-1), x.sum(-1), x.clamp(-9, 9).nan_to_num().to(torch.int8)

    op = opsem.from_torch(reference, randn(2, 3))
    assert [x.dtype.name for x in opsem.evaluate(op, randn(2, 3).half())] == ["float32", "float16", "int8"]
    assert checked(op, reference, ["float32", "bfloat16"]).ok


def test_an_argument_that_is_changed_is_a_result():
    def reference(x, residual):
        residual += x
        return residual.relu()

    example = randn(2, 3), torch.ones(2, 3)
    op = opsem.from_torch(reference, example)
    assert (example[1] == 1).all()
    assert checked(op, reference).ok
    assert checked(op, lambda x, residual: (x + residual).relu()).failures[0].flaw.result == "out[1]"


@pytest.mark.slow
def test_a_module_keeps_its_weights_and_is_left_as_it_was():
    module = nn.Sequential(nn.Conv1d(2, 64, 3, groups=2), nn.BatchNorm1d(64))
    op = opsem.from_torch(module, randn(2, 2, 5))
    assert module[1].num_batches_tracked == 0 and (module[1].running_mean == 0).all()
    assert checked(op, module).ok
    linear = nn.Linear(3, 2)
    op = opsem.from_torch(linear, randn(2, 3))
    assert checked(op, linear, gradients=True).ok
    assert not checked(op, nn.Linear(3, 2)).ok
    assert checked(op, linear.half(), "float16").ok


def test_a_kernel_may_overflow_only_as_its_reference_does():
    def reference(x):
        return x.sum(-1) / x.shape[-1]

    op, shapes = opsem.from_torch(reference, randn(2, 3).half()), {"shapes": [(1, 70_000)], "effort": "standard"}
    report = checked(op, reference, **shapes)
    assert report.ok and any("the reference itself is beyond the bound" in gap for gap in report.gaps)
    assert not checked(opsem.from_torch(lambda x: x.mean(-1), randn(2, 3).half()), reference, **shapes).ok


def special(x):
    return torch.lgamma(x * 2)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Untraceable(nn.Module):
    def forward(self, x):
        return x + torch.compiler.is_exporting() * 1e-3


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (special, rf"lgamma is not supported\n  at .*:{special.__code__.co_firstlineno + 1}: return torch.lgamma"),
        (nn.Dropout(), r"random.*\.eval\(\)"),
        (lambda x: x if x.sum() > 0 else -x, r"branches on a tensor's values.*\n  at .*test_from_torch.py"),
        (lambda x: x[x > 0], "index"),
        (lambda x: x @ x, "cannot export"),
        (Counting(), "each call changes calls"),
        (Untraceable(), "differs from the reference in float64"),
        (lambda x, y: x, "do not fit"),
        (nn.ReLU, "constructed"),
    ],
)
def test_what_is_refused(reference, message):
    with pytest.raises(opsem.DefinitionError, match=message):
        opsem.from_torch(reference, [randn(2, 3)])


def test_a_gradient_that_is_not_the_derivative_is_refused():
    op = opsem.from_torch(lambda x: x + (x.round() - x).detach(), randn(3))
    with pytest.raises(opsem.DefinitionError, match="detach"):
        checked(op, torch.round, gradients=True)


PAIR = """
    import torch

    class Model(torch.nn.Module):
        def __init__(self, width):
            super().__init__()
            self.linear, self.norm = torch.nn.Linear(width, width), torch.nn.LayerNorm(width)
            self.dropout = torch.nn.Dropout()

        def forward(self, x):
            return self.dropout(self.norm(self.linear(x)))

    class ModelNew(Model):
        def __init__(self, width):
            torch.rand(1)  # so that the seed alone gives it other weights
            super().__init__(width)

    class Unbiased(Model):
        def forward(self, x):
            return self.norm(self.linear(x)) - self.norm.bias

    def get_inputs():
        return [torch.rand(1 << 34, 8)]

    def get_init_inputs():
        return [8]
"""


@pytest.mark.slow
def test_a_kernelbench_pair(cli, write):
    write("pair.py", PAIR)
    assert cli("check", "pair.py", "--effort", "quick", "--dtype", "bfloat16").exit_code == 0
    result = cli("check", "pair.py:Model", "pair.py:Unbiased", "--effort", "quick", "--max-failures", "1")
    assert result.exit_code == 1 and "Unbiased as Model: failed" in result.output
    assert "x.shape[1] == 8" in cli("show", "pair.py:Model").output


def test_a_module_that_would_fill_the_memory_is_refused(cli, write, monkeypatch):
    monkeypatch.setattr("opsem.frontends.torch.constructing.whole_memory", lambda: 100)
    write("heavy.py", PAIR)
    result = cli("check", "heavy.py")
    assert result.exit_code == 2 and "weights or more" in result.stderr and "get_init_inputs()" in result.stderr


HEAVY = """
    import torch

    batch, inputs, widths = 4, 1024, [2048]

    class Model(torch.nn.Linear):
        def __init__(self, inputs, widths):
            super().__init__(inputs, widths[0])

    class ModelNew(Model):
        def forward(self, x):
            return super().forward(x) - self.bias

    def get_inputs():
        return [torch.rand(batch, inputs)]

    def get_init_inputs():
        return [inputs, widths]
"""


def test_a_file_whose_weights_would_fill_the_memory_gets_smaller_sizes(write, monkeypatch, tmp_path):
    from opsem.cli.targets import definition_named
    from opsem.loading import object_at

    monkeypatch.setattr("opsem.frontends.torch.constructing.whole_memory", lambda: 32e6)
    monkeypatch.chdir(tmp_path)
    write("wide.py", HEAVY)
    write("copied.py", HEAVY)
    op = definition_named("copied.py:ModelNew<-wide.py:Model", {}, probes=True)
    report = opsem.check(op, object_at("wide.py:Model->copied.py:ModelNew"), raise_exception=False, max_failures=1)
    assert report.failures[0].kind == "wrong value"
    assert any(gap.endswith("tried inputs = 512, widths = [1024]") for gap in report.gaps)
    assert object_at("copied.py:widths") == [1024]
    right = opsem.check(op, op.reference, raise_exception=False, effort="quick")
    assert right.status == "undecided" and "smaller sizes" in right.undecided[-1]


def test_a_reference_whose_file_never_names_torch(cli, write):
    write("inputs.py", "import torch\ndef get_inputs(): return [torch.randn(4, 8)]")
    write("mine.py", "from inputs import get_inputs\ndef f(x): return x.relu()\ndef g(x): return x.abs()")
    result = cli("check", "mine.py:f", "mine.py:g", "--effort", "quick", "--max-failures", "1")
    assert result.exit_code == 1 and "wrong value" in result.output


@pytest.mark.slow
def test_functions_on_the_command_line(cli, write):
    write("mine.py", "import torch\ndef f(x, w, eps): return x * w + eps\ndef g(x, w, eps): return x * w[:9] + eps")
    result = cli("check", "mine.py:f", "mine.py:g")
    assert result.exit_code == 2 and "get_inputs()" in result.stderr
    result = cli("check", "mine.py:f", "mine.py:g", "--shape", "x=4x8 w=8", "--fix", "eps=0.5", "--max-failures", "1")
    assert result.exit_code == 1 and "first fails when x.shape[1] is 10" in result.output
    assert cli("replay", str(next(Path("opsem-failures").iterdir()))).exit_code == 1


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/torch_kernels/*.py")), ids=lambda file: file.stem)
@pytest.mark.usefixtures("unshrunk")
@pytest.mark.slow
def test_each_example_passes_and_catches_its_fault(file):
    example = runpy.run_path(str(file))
    options = {"effort": "quick", "max_size": 100, "save": None, "raise_exception": False}
    assert example["check"](example["kernel"], **options).ok
    assert example["check"](example["faulty"], max_failures=1, **options).status == "failed"


def test_the_manual_lists_the_supported_operations():
    from opsem.frontends.torch.rules import RULES

    names = sorted({name.partition(".")[0] for name in RULES}, key=lambda name: name.lstrip("_"))
    listed = textwrap.fill(", ".join(f"`{name}`" for name in names), 120)
    assert f"\n\n{listed}\n\n" in (ROOT / "docs/from-torch.md").read_text("utf-8"), f"list these:\n{listed}"


def test_the_readme_shows_the_real_counterexample(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.chdir(tmp_path)
    code, _, shown = (ROOT / "README.md").read_text("utf-8").partition("```python\n")[2].split("```")[:3]
    Path("readme.py").write_text(code.replace('other=-float("inf")', "other=0.0"), "utf-8")  # Triton reads the source
    with pytest.raises(AssertionError) as failure:
        runpy.run_path("readme.py")
    assert all(line.strip() in str(failure.value) for line in shown.splitlines()[1:]), failure.value
