"""Whole kernels on NumPy, against PyTorch: loops, branches, reductions, atomics and the ways of launching."""

import pytest

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

import torch.nn.functional as F  # noqa: E402
import triton.language as tl  # noqa: E402
import triton_kernels as right  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

import opsem  # noqa: E402


@pytest.fixture(autouse=True)
def emulated():
    torch.manual_seed(0)
    with opsem.emulate():
        yield


def randn(*shapes):
    return [torch.randn(shape) for shape in shapes]


USUAL = {
    "add": (torch.add, [(3, 100)] * 2),
    "softmax": (lambda x: x.softmax(1), [(5, 37)]),
    "online_softmax": (lambda x: x.softmax(1), [(5, 77)]),
    "rms_norm": (lambda x, w: F.rms_norm(x, w.shape, w, 1e-5), [(5, 77), (77,)]),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), [(5, 77), (77,), (77,)]),
    "matmul": (torch.matmul, [(85, 37), (37, 70)]),
    "causal_attention": (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), [(3, 50, 16)] * 3),
}


@pytest.mark.parametrize("name", USUAL)
def test_a_usual_kernel(name):
    reference, shapes = USUAL[name]
    args = randn(*shapes)
    torch.testing.assert_close(getattr(right, name)(*args), reference(*args))


def test_more_programs_than_one_batch_holds():
    x, y = randn(200_001, 200_001)
    assert torch.equal(right.add(x, y), x + y)


@triton.jit
def _halved_or_tripled(n):
    if n % 2 == 0:
        return n // 2
    return 3 * n + 1


@triton.jit
def _collatz(x, out):
    n = tl.load(x + tl.program_id(0))
    if n < 1:
        tl.store(out + tl.program_id(0), -1)
        return
    steps = 0
    while n != 1:
        n = _halved_or_tripled(n)
        steps += 1
    for k in range(steps, 0, -3):
        if k % 2:
            steps += 1000
    tl.store(out + tl.program_id(0), steps)


def test_programs_that_part_ways_in_loops_branches_and_calls():
    def expected(n, steps=0):
        while n > 1:
            n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
        return steps + 1000 * sum(k % 2 for k in range(steps, 0, -3)) if n == 1 else -1

    x = torch.arange(-2, 30, dtype=torch.int32)
    out = torch.empty_like(x)
    _collatz[(len(x),)](x, out)
    assert out.tolist() == [*map(expected, x.tolist())]


@triton.jit
def _then(gain, level, next_gain, next_level):
    return gain * next_gain, level * next_gain + next_level


@triton.jit
def _across_lanes(x, out, HOW: tl.constexpr):
    at = tl.program_id(0) * 128 + tl.arange(0, 8)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tile = tl.load(x + at)
    if HOW == "cumsum":
        tile = tl.cumsum(tile, 0, reverse=True)
    elif HOW == "recurrence":
        tile = tl.associative_scan((tile, tile + 1), 1, _then)[1]
    elif HOW == "argmax":
        tile += tl.argmax(tile, 1)[:, None]
    elif HOW == "sort":
        tile = tl.sort(tile, 1)
    elif HOW == "flip":
        tile = tl.flip(tile, 1)
    elif HOW == "swap":
        even, odd = tl.split(tile.reshape(8, 8, 2))
        tile = tl.join(odd, even).reshape(8, 16)
    elif HOW == "gather":
        tile = tl.gather(tile, at * 3 % 16, 1)
    elif HOW == "histogram":
        tile += tl.histogram((tile.reshape(128) * 4).to(tl.int32), 16)[None, :]
    elif HOW == "permute":
        tile = tile.reshape(2, 4, 16).permute(2, 0, 1).reshape(8, 16)
    tl.store(out + at, tile)


def recurrence(x):
    levels = [x[..., 0] + 1]
    for k in range(1, 16):
        levels.append(levels[-1] * x[..., k] + x[..., k] + 1)
    return torch.stack(levels, -1)


def histogram(x):
    bins = (x.flatten(1) * 4).int()
    return x + (bins[:, :, None] == torch.arange(16)).sum(1)[:, None]


ACROSS_LANES = {
    "cumsum": lambda x: x.flip(1).cumsum(1).flip(1),
    "recurrence": recurrence,
    "argmax": lambda x: x + x.argmax(2, keepdim=True),
    "sort": lambda x: x.sort(2).values,
    "flip": lambda x: x.flip(2),
    "swap": lambda x: x.view(3, 8, 8, 2).flip(3).view(3, 8, 16),
    "gather": lambda x: x[..., torch.arange(16) * 3 % 16],
    "histogram": histogram,
    "permute": lambda x: x.view(3, 2, 4, 16).permute(0, 3, 1, 2).reshape(3, 8, 16),
}


@pytest.mark.parametrize("how", ACROSS_LANES)
def test_an_operation_across_lanes(how):
    x, out = torch.randn(3, 8, 16), torch.empty(3, 8, 16)
    _across_lanes[(3,)](x, out, how)
    torch.testing.assert_close(out, ACROSS_LANES[how](x))


@triton.jit
def _dot(a, b, out, PRECISION: tl.constexpr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at), input_precision=PRECISION))


@pytest.mark.parametrize(
    ("precision", "kept"), [(None, 10), ("tf32", 10), ("bf16x3", 15), ("tf32x3", 23), ("ieee", 23)]
)
def test_a_product_keeps_the_bits_of_its_precision(precision, kept):
    a, out = torch.full((32, 32), 2 - 2.0**-23) / 3, torch.empty(32, 32)
    _dot[(1,)](a, torch.eye(32), out, precision)
    error = float(((out - a) / a).abs().max())
    assert 2.0 ** -(kept + 4) < error < 2.0**-kept if kept < 23 else error == 0


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16, torch.float16])
def test_a_product_of_narrow_factors_is_summed_in_32_bits(dtype):
    a, b = [(x * 30).clamp(-127, 127).to(dtype) for x in randn((32, 32), (32, 32))]
    out = torch.empty(32, 32, dtype=torch.float64)
    _dot[(1,)](a, b, out, None)
    torch.testing.assert_close(out, a.double() @ b.double(), rtol=0, atol=0.01)


@triton.jit
def _scaled_dot(a, scales, b, out):
    rows, inner = tl.arange(0, 16)[:, None], tl.arange(0, 64)
    packed = tl.load(a + rows * 32 + tl.arange(0, 32)[None, :])
    exponents = tl.load(scales + rows * 2 + tl.arange(0, 2)[None, :])
    right = tl.load(b + inner[:, None] * 16 + tl.arange(0, 16)[None, :])
    tl.store(out + rows * 16 + tl.arange(0, 16)[None, :], tl.dot_scaled(packed, exponents, "e2m1", right, None, "bf16"))


def test_a_product_of_scaled_four_bit_floats():
    a, scales = torch.randint(256, (16, 32), dtype=torch.uint8), torch.randint(125, 130, (16, 2), dtype=torch.uint8)
    b, out = torch.randn(64, 16).bfloat16(), torch.empty(16, 16)
    _scaled_dot[(1,)](a, scales, b, out)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([sizes, -sizes])[torch.stack([a & 15, a >> 4], -1).flatten(1).long()]
    torch.testing.assert_close(out, values * (2.0 ** (scales - 127.0)).repeat_interleave(32, 1) @ b.float())


@triton.jit
def _by_key(x, keys, sums, tops, counts, tickets):
    at = tl.program_id(0) * 16 + tl.arange(0, 16)
    key, value = tl.load(keys + at), tl.load(x + at)
    tl.atomic_add(sums + key, value)
    tl.atomic_max(tops + key, value)
    tl.store(tickets + at, tl.atomic_add(counts + key, 1))


@pytest.mark.parametrize("reverse", [False, True])
def test_atomics_on_one_cell_take_turns(reverse):
    x, keys = torch.randn(64) - 1, torch.randint(5, (64,))
    sums, tops, counts, tickets = (
        torch.zeros(5),
        torch.full((5,), -torch.inf),
        torch.zeros(5).int(),
        torch.empty(64).int(),
    )
    with opsem.emulate(reverse=reverse):
        _by_key[(4,)](x, keys, sums, tops, counts, tickets)
    for key in range(5):
        own = keys == key
        torch.testing.assert_close(sums[key], x[own].sum())
        assert tops[key] == x[own].max()
        assert tickets[own].tolist() == sorted(range(counts[key]), reverse=reverse)


@triton.jit
def _sum_under_a_lock(x, total, lock):
    row = tl.load(x + tl.program_id(0) * 8 + tl.arange(0, 8))
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + tl.arange(0, 8), tl.load(total + tl.arange(0, 8)) + row)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@triton.jit
def _summed_by_the_last(x, parts, total, count):
    tl.store(parts + tl.program_id(0), tl.sum(tl.load(x + tl.program_id(0) * 8 + tl.arange(0, 8))))
    if tl.atomic_add(count, 1) == 3:
        tl.store(total, tl.sum(tl.load(parts + tl.arange(0, 4))))


def test_programs_that_order_themselves_by_atomics_do_not_race():
    x, total = torch.randn(4, 8), torch.zeros(8)
    _sum_under_a_lock[(4,)](x, total, torch.zeros(1).int())
    torch.testing.assert_close(total, x.sum(0))
    _summed_by_the_last[(4,)](x, torch.empty(4), total, torch.zeros(1).int())
    torch.testing.assert_close(total[0], x.sum())


@triton.jit
def _doubled_tiles(source, out, rows, columns):
    target = tl.make_tensor_descriptor(out, [rows, columns], [columns, 1], [16, 16])
    corner = [tl.program_id(0) * 16, tl.program_id(1) * 16]
    target.store(corner, source.load(corner) * 2)


def test_descriptors_stop_at_the_edges():
    x, out = torch.randn(20, 36), torch.empty(20, 36)
    _doubled_tiles[(2, 3)](TensorDescriptor.from_tensor(x, [16, 16]), out, 20, 36)
    assert torch.equal(out, 2 * x)


@triton.jit
def _by_table(table, pair, out):
    source = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    other = pair[0] if tl.program_id(0) == 0 else pair[1]
    tl.store(out + tl.program_id(0), tl.load(source + 1) + tl.load(other))


def test_pointers_from_a_table_a_tuple_and_a_choice():
    a, b, out = torch.randn(2), torch.randn(2), torch.empty(2)
    _by_table[(2,)](torch.tensor([b.data_ptr(), a.data_ptr()]), (a, b), out)
    assert torch.equal(out, torch.stack([b[1] + a[0], a[1] + b[0]]))


@triton.jit
def _random(bits, normal, seed):
    at = tl.arange(0, 4096)
    tl.store(bits + at, tl.randint(seed, at))
    tl.store(normal + at, tl.randn(seed, at))


def test_random_numbers_are_philox():
    bits, normal = torch.empty(4096, dtype=torch.int32), torch.empty(4096)
    _random[(1,)](bits, normal, 0)
    assert bits[0] == 0x6627E8D5  # Philox4x32-10 of a zero key and counter, from Random123's known answers
    assert abs(normal.mean()) < 0.05 and abs(normal.std() - 1) < 0.05


def test_a_launcher_may_ask_about_its_gpu_forward_and_backward():
    def launcher(x):
        assert torch.utils._triton.has_triton()
        assert x.is_cuda and torch.cuda.get_device_capability(x.device) >= (8, 0)
        with torch.cuda.device(x.device):
            steps = torch.cuda.get_device_properties(x.device).multi_processor_count
            return right.add(x.cuda(), torch.full(x.shape, 1.0, device="cuda").to("cuda:0") * (steps > 0))

    class Both(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, x: launcher(x))

    x = torch.randn(5, requires_grad=True)
    assert torch.equal(torch.autograd.grad(Both.apply(x), x, x)[0], x + 1)


def test_every_configuration_can_be_chosen():
    a, b = randn((40, 20), (20, 40))
    for config in range(2):
        with opsem.emulate(config=config):
            torch.testing.assert_close(right.matmul(a, b), a @ b)
        assert right._matmul.best_config is right._matmul.configs[config]
