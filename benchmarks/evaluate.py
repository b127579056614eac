"""opsem.evaluate against plain NumPy, as ratios of CPU time from one run.

python benchmarks/evaluate.py [float32|float64] [names...]
"""

import os
import statistics
import sys
import time

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np

from opsem import evaluate, ops


def softmax(x, axis):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def cross_entropy(x, labels):
    shifted = x - x.max(1, keepdims=True)
    return np.mean(np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(x)), labels])


def cross_entropy_grad(dy, x, labels):
    p = softmax(x, 1)
    p[np.arange(len(x)), labels] -= 1
    return p * (dy / len(x))


def max_axis_grad(dy, x, axis):
    ties = x == x.max(axis, keepdims=True)
    return ties * np.expand_dims(dy / ties.sum(axis, x.dtype), axis)


def gather_rows_grad(dy, x, rows):
    dx = np.zeros_like(x)
    np.add.at(dx, rows, dy)
    return dx


def one_hot(indices, depth):
    out = np.zeros((len(indices), depth), np.float32)
    out[np.arange(len(indices)), indices] = 1
    return out


def assigned(out, where, values):
    out[where] = values
    return out


def tree_sum(x):
    while len(x) > 1:
        pairs = x[:-1:2] + x[1::2]
        x = np.append(pairs, x[-1]) if len(x) % 2 else pairs
    return x[0]


def cases(n, dtype):
    """For each name: the arguments, and what a NumPy user would write. The tensors have about n² entries."""
    rng, h = np.random.default_rng(0), n // 2

    def real(*shape):
        return rng.standard_normal(shape).astype(dtype)

    x, y, v, half, rows = real(n, n), real(n, n), real(n), real(h, h), rng.integers(n, size=n)
    a, b, spaced = real(4, h, h), real(h, h), np.s_[1::2, 1::2]
    return {
        "add": ((x, v), np.add),
        "mul": ((x, y), np.multiply),
        "div": ((x, v[:, None]), np.divide),
        "where": ((x > 0, x, y), np.where),
        "add_grad": ((y, x, v), lambda dy, x, v: (dy.copy(), dy.sum(0))),
        "mul_grad": ((y, x, v), lambda dy, x, v: (dy * v, (dy * x).sum(0))),
        "broadcast_to": ((v, (n, n)), lambda v, shape: np.broadcast_to(v, shape).copy()),
        "sum_to": ((x, (1, n)), lambda x, _: x.sum(0, keepdims=True)),
        "sum_axis": ((x, 1), np.sum),
        "mean_axis": ((x, 0), np.mean),
        "max_axis": ((x, 1), np.max),
        "max_axis_grad": ((v, x, 1), max_axis_grad),
        "tree_sum": ((x.ravel(),), tree_sum),
        "tile": ((half, (2, 2)), np.tile),
        "tile_grad": ((y, half, (2, 2)), lambda dy, *_: dy.reshape(2, h, 2, h).sum((0, 2))),
        "reshape": ((x, (h, 2, n)), lambda x, shape: x.reshape(shape).copy()),
        "permute": ((x, (1, 0)), lambda x, _: x.T.copy()),
        "flip": ((x, 1), lambda x, axis: np.flip(x, axis).copy()),
        "window": ((x, (1, 1), (n - 1, n - 1)), lambda x, *_: x[1:, 1:].copy()),
        "place": ((x, half, (1, 1)), lambda x, u, _: assigned(x.copy(), np.s_[1 : h + 1, 1 : h + 1], u)),
        "concat": ((x, y, 1), lambda x, y, axis: np.concatenate([x, y], axis)),
        "pad": (
            (half, (1, 1), (0, 0), (1, 1), 2.0),
            lambda x, *_: assigned(np.full((n, n), 2.0, dtype), spaced, x),
        ),
        "strided_slice": ((x, (1, 1), (n, n), (2, 2)), lambda x, *_: x[spaced].copy()),
        "strided_slice_grad": (
            (half, x, (1, 1), (n, n), (2, 2)),
            lambda dy, x, *_: assigned(np.zeros_like(x), spaced, dy),
        ),
        "gather_rows": ((x, rows), lambda x, rows: x[rows]),
        "gather_rows_grad": ((y, x, rows), gather_rows_grad),
        "one_hot": ((rows, n), one_hot),
        "dot": ((x.ravel(), y.ravel()), np.dot),
        "mv": ((x, v), np.matmul),
        "mv_grad": ((v, x, v), lambda dy, w, x: (np.outer(dy, x), dy @ w)),
        "matmul": ((a, b), np.matmul),
        "matmul_grad": ((a, a, b), lambda dy, a, b: (dy @ b.T, (a.mT @ dy).sum(0))),
        "mse": ((x, y), lambda x, y: np.mean((x - y) ** 2)),
        "softmax": ((x, 1), softmax),
        "cross_entropy": ((x, rows), cross_entropy),
        "cross_entropy_grad": ((real(), x, rows), cross_entropy_grad),
    }


def seconds(function, args, calls):
    times = []
    for _ in range(6):
        start = time.process_time()
        for _ in range(calls):
            function(*args)
        times.append((time.process_time() - start) / calls)
    return min(times)


def main(dtype="float32", *names):
    small, large, ratios, delays = cases(4, dtype), cases(2000, dtype), [], []
    print(f"{'':20}{'small, µs':>10}{'large, ms':>11}{'NumPy, ms':>11}{'ratio':>7}")
    for name in names or large:
        op, (args, plain) = getattr(ops, name), large[name]
        ours, theirs = seconds(evaluate, (op, *args), 1), seconds(plain, args, 1)
        ratios.append(ours / theirs)
        delays.append(seconds(evaluate, (op, *small[name][0]), 50) * 1e6)
        print(f"{name:20}{delays[-1]:10.0f}{ours * 1e3:11.1f}{theirs * 1e3:11.1f}{ratios[-1]:7.1f}")
    print(f"large: geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.1f}")
    print(f"small: median {statistics.median(delays):.0f} µs, worst {max(delays):.0f} µs")


if __name__ == "__main__":
    main(*sys.argv[1:])
