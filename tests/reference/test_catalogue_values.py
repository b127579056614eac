"""Every catalogue operator and gradient against PyTorch or NumPy, at every small rank and size."""

import math
import random

import numpy as np
import pytest

from opsem import ops
from opsem.reference import Call, accepted_dtypes, evaluate, result_dtypes

torch = pytest.importorskip("torch")


class Draw:
    def __init__(self, seed, large):
        self.random, self.rng, self.large = random.Random(seed), np.random.default_rng(seed), large

    def size(self, least=0):
        return self.random.randint(33, 45) if self.large else self.random.choice([0, 1, 1, 2, 3, 4][least:])

    def shape(self, least_rank=0, least=0):
        return tuple(self.size(least) for _ in range(2 if self.large else self.random.randint(least_rank, 3)))

    def array(self, shape):
        x = np.asarray(self.rng.standard_normal(shape))
        layout = self.random.randrange(4) if x.ndim else 0
        if layout == 1:
            return np.asfortranarray(x)
        return np.flip(x) if layout == 2 else np.repeat(x, 2, -1)[..., ::2] if layout == 3 else x

    def thinned(self, shape):
        return tuple(self.random.choice([n, n, 1]) for n in shape[self.random.randint(0, len(shape)) :])

    def below(self, sizes):
        return tuple(self.random.randint(0, n) for n in sizes)

    def with_axis(self, least=0):
        shape = self.shape(1, least)
        return self.array(shape), self.random.randrange(-len(shape), len(shape))

    def pair(self):
        shape = self.shape()
        return self.array(self.thinned(shape)), self.array(self.thinned(shape))


def box(start, size):
    return tuple(slice(a, a + n) for a, n in zip(start, size, strict=True))


def place(x, update, start):
    out = x.clone()
    out[box(start, update.shape)] = update
    return out


def pad(x, before, after, between, value):
    inner = [n + max(n - 1, 0) * gap for n, gap in zip(x.shape, between, strict=True)]
    out = torch.full([sum(parts) for parts in zip(before, inner, after, strict=True)], value, dtype=x.dtype)
    out[tuple(slice(a, a + n, gap + 1) for a, n, gap in zip(before, inner, between, strict=True))] = x
    return out


def tree_sum(x):
    cells = list(x)
    while len(cells) > 1:
        cells = [sum(cells[k : k + 2]) for k in range(0, len(cells), 2)]
    return cells[0]


def windowed(d):
    shape = d.shape()
    start = d.below(shape)
    return d.array(shape), start, d.below(np.subtract(shape, start).tolist())


def sliced(d):
    x, start, size = windowed(d)
    return x, start, tuple(np.add(start, size).tolist()), tuple(d.random.randint(1, 3) for _ in start)


def concatenated(d):
    x, axis = d.with_axis()
    shape = list(x.shape)
    shape[axis] = d.size()
    return x, d.array(shape), axis


def multiplied(d):
    batch, (m, k, n) = d.shape()[: 1 if d.large else 2], (d.size() for _ in range(3))
    return d.array((*d.thinned(batch), m, k)), d.array((*d.thinned(batch), k, n))


def two(d, shape):
    return d.array(shape), d.array(shape)


def along(function, least=0):
    return function, lambda d: d.with_axis(least)


def small(d, x):
    return d.below([2] * x.ndim)


CASES = {
    "add": (torch.add, Draw.pair),
    "sub": (torch.sub, Draw.pair),
    "mul": (torch.mul, Draw.pair),
    "div": (torch.div, Draw.pair),
    "where": (torch.where, lambda d: (d.array(d.thinned(s := d.shape())) > 0, d.array(d.thinned(s)), d.array(s))),
    "broadcast_to": (torch.broadcast_to, lambda d: (d.array(d.thinned(s := d.shape())), s)),
    "sum_to": (torch.Tensor.sum_to_size, lambda d: (d.array(s := d.shape()), d.thinned(s))),
    "reshape": (torch.reshape, lambda d: (d.array(s := d.shape()), d.random.choice([s[::-1], (math.prod(s), 1)]))),
    "permute": (torch.permute, lambda d: (d.array(s := d.shape()), d.random.sample(range(len(s)), len(s)))),
    "flip": along(lambda x, axis: x.flip(axis)),
    "mv": (torch.mv, lambda d: (d.array((d.size(), n := d.size())), d.array(n))),
    "mtv": (lambda w, g: w.T @ g, lambda d: (d.array((m := d.size(), d.size())), d.array(m))),
    "outer": (torch.outer, lambda d: (d.array(d.size()), d.array(d.size()))),
    "dot": (torch.dot, lambda d: two(d, d.size())),
    "frob": (lambda a, b: (a * b).sum(), lambda d: two(d, (d.size(), d.size()))),
    "matmul": (torch.matmul, multiplied),
    "mse": (lambda x, y: ((x - y) ** 2).mean(), lambda d: two(d, d.shape())),
    "cross_entropy": (
        torch.nn.functional.cross_entropy,
        lambda d: (d.array((n := d.size(), c := d.size(1))), d.rng.integers(c, size=n)),
    ),
    "one_hot": (
        lambda i, depth: (i[..., None] == torch.arange(depth)).float(),
        lambda d: (np.asarray(d.rng.integers(n := d.size(1), size=d.shape())), n),
    ),
    "sum_axis": along(torch.sum),
    "sum_axis_keep": along(lambda x, axis: x.sum(axis, keepdim=True)),
    "mean_axis": along(torch.mean),
    "max_axis": along(torch.amax, 1),
    "softmax": along(torch.softmax, 1),
    "log_softmax": along(torch.log_softmax, 1),
    "logsumexp": along(torch.logsumexp, 1),
    "tree_sum": (tree_sum, lambda d: (d.array(d.size(1) + d.size()),)),
    "gather_rows": (lambda x, r: x[r], lambda d: (d.array(s := d.shape(1, 1)), d.rng.integers(s[0], size=d.size()))),
    "tile": (torch.tile, lambda d: (x := d.array(d.shape()), small(d, x))),
    "window": (lambda x, start, size: x[box(start, size)], windowed),
    "place": (place, lambda d: ((w := windowed(d))[0], d.array(w[2]), w[1])),
    "concat": (lambda x, y, axis: torch.cat([x, y], axis), concatenated),
    "strided_slice": (lambda x, *bounds: x[tuple(map(slice, *bounds))], sliced),
    "pad": (pad, lambda d: (x := d.array(d.shape()), small(d, x), small(d, x), small(d, x), 1.5)),
}


def assert_matches(definition, args, expected, **options):
    call = Call(definition, *args, **options)
    found = call.evaluate()
    found = found if isinstance(found, tuple) else (found,)
    assert call.shapes() == tuple(tuple(wanted.shape) for wanted in expected)
    assert result_dtypes(call.trace, call.dtype) == tuple(array.dtype for array in found)
    for array, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(array, wanted.detach().numpy(), rtol=1e-9, atol=1e-11, strict=True)
        assert array.flags.writeable
        assert not any(np.may_share_memory(array, arg) for arg in args if isinstance(arg, np.ndarray))
    return call, found[0]


def assert_agrees(name, function, args, draw, **options):
    given = [torch.tensor(arg.copy()) if isinstance(arg, np.ndarray | np.generic) else arg for arg in args]
    inputs = [x.requires_grad_() for x in given if torch.is_tensor(x) and x.is_floating_point()]
    expected = function(*given, **options)
    call, found = assert_matches(getattr(ops, name), args, [expected], **options)
    if draw.large and found.size:
        points = [tuple(draw.random.randrange(n) for n in found.shape) for _ in range(3)]
        np.testing.assert_allclose(call.entries(points), [found[point] for point in points], rtol=1e-9, atol=1e-11)
    if inputs:
        dy = draw.array(tuple(expected.shape))
        gradients = torch.autograd.grad(expected, inputs, torch.tensor(dy.copy()))
        assert_matches(getattr(ops, f"{name}_grad"), (dy, *args), gradients, **options)


@pytest.mark.parametrize("name", CASES)
def test_operator_and_gradient_agree_with_pytorch(name):
    function, arguments = CASES[name]
    for seed in range(10):
        draw = Draw(seed, large=seed >= 7)
        assert_agrees(name, function, arguments(draw), draw)


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"tree_sum", "one_hot"}))
def test_each_dtype_gives_the_float64_result_rounded(name):
    op, args = getattr(ops, name), CASES[name][1](Draw(9, large=True))
    args = [2 if isinstance(arg, float) else arg for arg in args]

    def converted(values, dtype):
        is_real = [isinstance(value, np.ndarray) and value.dtype.kind == "f" for value in values]
        return [
            np.rint(8 * v).astype(int).astype(dtype) if real else v for v, real in zip(values, is_real, strict=True)
        ]

    for definition, given in [(op, args), (op.gradient, [evaluate(op, *args) * 0 + 1, *args])]:
        given = [np.asarray(value) if isinstance(value, np.generic) else value for value in given]
        wide = evaluate(definition, *converted(given, "float64"))
        for dtype in ("float32", "float16", "bfloat16", "int32"):
            if dtype in accepted_dtypes(definition.trace()):
                found = evaluate(definition, *converted(given, dtype))
                for a, b in zip(found, wide, strict=True) if isinstance(wide, tuple) else [(found, wide)]:
                    assert a.dtype == dtype
                    with np.errstate(over="ignore"):
                        np.testing.assert_array_equal(a.astype(float), b.astype(dtype).astype(float))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_options_choose_the_trace(reduction):
    draw = Draw(0, large=False)
    args = draw.array((4, 3)), np.array([2, -100, 0, 2])
    assert_agrees("cross_entropy", CASES["cross_entropy"][0], args, draw, ignore_index=-100, reduction=reduction)


def test_equal_maxima_share_the_gradient():
    assert evaluate(ops.max_axis_grad, [6.0], [[1.0, 3.0, 3.0]], 1).tolist() == [[0, 3, 3]]
