"""Each elementwise operation in each dtype against PyTorch, and random kernels against Triton's own interpreter."""

import os
import runpy
import subprocess
import sys
from random import Random

import pytest

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

import opsem  # noqa: E402

HEADER = """import triton
import triton.language as tl
from triton.language.extra import libdevice
"""
KERNEL = """
@triton.jit
def {name}(xs, ys, out):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    x, y = tl.load(xs + at), tl.load(ys + at)
{body}
"""
LANES = 256
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 1.5, 2.5, -2.5, 1e-6, 3e4, -7e4, 1e30, torch.inf, -torch.inf, torch.nan]


def source(name, lines, results):
    stores = [f"tl.store(out + {k * LANES} + at, {text})" for k, text in enumerate(results)]
    return KERNEL.format(name=name, body="\n".join(f"    {line}" for line in [*lines, *stores]))


def compare(folder, table, x, y, dtype, **tolerances):
    """`table` has a function of PyTorch's for each expression."""
    (folder / "kernel.py").write_text(HEADER + source("kernel", [], table))
    out = torch.empty(len(table), LANES, dtype=dtype)
    with opsem.emulate():
        runpy.run_path(str(folder / "kernel.py"))["kernel"][(LANES // 64,)](x, y, out)
    found = dict(zip(table, out.double() if dtype.is_floating_point else out, strict=True))
    wanted = {text: function(x, y).to(dtype).to(found[text].dtype) for text, function in table.items()}
    torch.testing.assert_close(found, wanted, equal_nan=True, **({"rtol": 0, "atol": 0} | tolerances))


def floats(dtype):
    """Every pair of edges, and ordinary numbers."""
    torch.manual_seed(0)
    pairs = torch.cartesian_prod(torch.tensor(EDGES), torch.tensor(EDGES))
    return torch.cat([pairs, torch.randn(LANES - len(pairs), 2) * 3]).to(dtype).T.contiguous()


def integers(dtype):
    torch.manual_seed(0)
    limits = torch.iinfo(dtype)
    x, y = torch.randint(limits.min, limits.max, (2, LANES), dtype=dtype)
    x[:4], y[:100] = torch.tensor([limits.min, limits.max, 0, 1]), y[:100] // (limits.max // 9)
    return x, y + (y == 0) + 3 * (y == -1).to(dtype) * dtype.is_signed


COMPARISONS = {f"x {sign} y": eval(f"lambda x, y: x {sign} y") for sign in ("<", "<=", ">", ">=", "==", "!=")}
ARITHMETIC = {"x + y": torch.add, "x - y": torch.sub, "x * y": torch.mul, "x * y - x": lambda x, y: x * y - x}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_floats_round_after_each_operation(tmp_path, dtype):
    table = {
        "x / y": torch.div,
        "x % y": torch.fmod,
        "-x": lambda x, y: -x,
        "tl.abs(x)": lambda x, y: x.abs(),
        "tl.maximum(x, y)": torch.fmax,
        "tl.minimum(x, y)": torch.fmin,
        "tl.maximum(x, y, tl.PropagateNan.ALL)": torch.maximum,
        "tl.minimum(x, y, tl.PropagateNan.ALL)": torch.minimum,
        "tl.clamp(x, -1, 2, tl.PropagateNan.ALL)": lambda x, y: x.clamp(-1, 2),
        "tl.clamp(x, -1, 2)": lambda x, y: x.nan_to_num(-1).clamp(-1, 2),
        "tl.where(x < y, x, y)": lambda x, y: torch.where(x < y, x, y),
        "~(x < y)": lambda x, y: ~(x < y),
    }
    compare(tmp_path, ARITHMETIC | COMPARISONS | table, *floats(dtype), dtype)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64])
def test_integers_wrap_and_divide_towards_zero(tmp_path, dtype):
    table = {
        "x // y": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
        "x % y": torch.fmod,
        "x & y": torch.bitwise_and,
        "x | y": torch.bitwise_or,
        "x ^ y": torch.bitwise_xor,
        "~x": lambda x, y: ~x,
        "x << (y & 7)": lambda x, y: x << (y & 7),
        "x >> (y & 7)": lambda x, y: x >> (y & 7),
        "tl.abs(x)": lambda x, y: x.abs(),
        "tl.maximum(x, y)": torch.maximum,
        "tl.minimum(x, y)": torch.minimum,
        "x.to(tl.int8)": lambda x, y: x.to(torch.int8),
        "x.to(tl.int1)": lambda x, y: x != 0,
        "(x < y) + (x > 0)": lambda x, y: (x < y) ^ (x > 0),
        "x.to(tl.int64) * 3 >> 1": lambda x, y: x.long() * 3 >> 1,
        "x.to(tl.bfloat16) > 77": lambda x, y: x.bfloat16() > 77,
    }
    compare(tmp_path, ARITHMETIC | COMPARISONS | table, *integers(dtype), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions(tmp_path, dtype):
    own = "exp exp2 log log2 sin cos sqrt rsqrt erf floor ceil sigmoid"
    library = (
        "tanh sinh cosh tan asin acos atan asinh acosh atanh expm1 log1p log10 erfc erfinv lgamma trunc isnan isinf"
    )
    table = {f"tl.{name}(x)": lambda x, y, name=name: getattr(torch, name)(x) for name in own.split()}
    table |= {f"libdevice.{name}(x)": lambda x, y, name=name: getattr(torch, name)(x) for name in library.split()}
    table |= {f"libdevice.{name}(x, y)": getattr(torch, name) for name in ("pow", "atan2", "hypot", "fmod", "copysign")}
    table |= {
        "tl.fma(x, y, x)": lambda x, y: x.double() * y + x,
        "libdevice.rint(x)": lambda x, y: x.round(),
        "libdevice.round(x)": lambda x, y: (x.double().abs() + 0.5).floor() * x.sign(),
        "libdevice.div_rn(x, y)": torch.div,
        "libdevice.normcdf(x)": lambda x, y: torch.special.ndtr(x.double()),
    }
    compare(tmp_path, table, *floats(dtype), dtype, rtol=8 * torch.finfo(dtype).eps, atol=1e-37)


def test_conversions_saturate_as_on_a_gpu(tmp_path):
    def saturated(dtype):
        return lambda x, y: x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype).float()

    table = {
        "x.to(tl.float8e4nv).to(tl.float32)": saturated(torch.float8_e4m3fn),
        "x.to(tl.float8e5).to(tl.float32)": saturated(torch.float8_e5m2),
        "x.to(tl.float16)": lambda x, y: x.half(),
        "x.to(tl.bfloat16)": lambda x, y: x.bfloat16(),
        "x.to(tl.bfloat16, 'rtz')": lambda x, y: (x.view(torch.int32) & -65536).view(torch.float32),
        "x.to(tl.int32)": lambda x, y: x.double().nan_to_num().trunc().clamp(-(2**31), 2**31 - 1),
        "x.to(tl.uint32)": lambda x, y: x.double().nan_to_num().trunc().clamp(0, 2**32 - 1),
        "x.to(tl.int32, bitcast=True)": lambda x, y: x.view(torch.int32),
        "libdevice.float2int_rd(x)": lambda x, y: x.double().nan_to_num().floor().clamp(-(2**31), 2**31 - 1),
    }
    compare(tmp_path, table, *floats(torch.float32), torch.float64)


def test_bits_of_words(tmp_path):
    def each(function):
        return lambda x, y: torch.tensor(
            [function(a % 2**32, b % 2**32) for a, b in zip(x.tolist(), y.tolist(), strict=True)]
        )

    table = {
        "tl.umulhi(x.to(tl.uint32), y.to(tl.uint32))": each(lambda a, b: a * b >> 32),
        "x.to(tl.uint32) // y.to(tl.uint32)": each(lambda a, b: a // b),
        "x.to(tl.uint32) < y.to(tl.uint32)": each(lambda a, b: a < b),
        "libdevice.popc(x)": each(lambda a, b: a.bit_count()),
        "libdevice.clz(y)": each(lambda a, b: 32 - b.bit_length()),
        "libdevice.ffs(x)": each(lambda a, b: (a & -a).bit_length()),
    }
    compare(tmp_path, table, *integers(torch.int32), torch.int64)


STEPS = [
    "x = x * {k} + y",
    "y = y ^ (x >> {k})",
    "x = tl.where(x < y, x // {k}, y % {k})",
    "y += tl.sum(x & 255)",
    "x -= tl.max(y)",
    "y = tl.cumsum(y % 100)",
    "x = tl.sum(tl.reshape(x % 99, [8, 8])[:, :, None] * tl.reshape(y % 9, [8, 1, 8]), 0).T.reshape(64)",
    "y = tl.load(ys + (x & 255), mask=y > x, other={k})",
    "x += tl.argmin(y, 0)",
    "y = ((x % 1000).to(tl.float32) * 0.75).to(tl.int32)",
]
BLOCKS = ["if tl.sum(x & 1) % 2 == 0:", "for _ in range(tl.max(y) & 3):", "for _ in range(tl.program_id(0), {k}, 2):"]
RUN = """import runpy, sys, torch
def results(path):
    torch.manual_seed(0)
    x, y = torch.randint(-2**31, 2**31, (2, 256), dtype=torch.int32)
    kernels = [kernel for name, kernel in runpy.run_path(path).items() if name.startswith("random")]
    out = torch.zeros(len(kernels), 2, 256, dtype=torch.int32)
    for kernel, own in zip(kernels, out):
        kernel[(4,)](x, y, own)
    return out
"""


def random_lines(random, depth):
    for _ in range(random.randint(2, 4)):
        if depth and random.random() < 0.4:
            yield random.choice(BLOCKS).format(k=random.randint(1, 7))
            yield from (f"    {line}" for line in random_lines(random, depth - 1))
        else:
            yield random.choice(STEPS).format(k=random.randint(1, 7))


def test_random_kernels_agree_with_tritons_interpreter(tmp_path):
    """On integers, where the interpreter is sound. It is chosen when Triton is imported, so it has its own process."""
    path, saved = str(tmp_path / "kernels.py"), str(tmp_path / "results.pt")
    kernels = [source(f"random_{seed}", [*random_lines(Random(seed), 2)], "xy") for seed in range(25)]
    (tmp_path / "kernels.py").write_text(HEADER + "".join(kernels))
    script = f"{RUN}torch.save(results({path!r}), {saved!r})"
    subprocess.run(
        [sys.executable, "-W", "ignore", "-c", script], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )
    exec(RUN, names := {})
    with opsem.emulate():
        assert torch.equal(names["results"](path), torch.load(saved))
