"""Time and peak memory of opsem.evaluate on large arguments. Most of these definitions are quadratic as written.

python benchmarks/scaling.py
"""

import time
import tracemalloc

import numpy as np
from peers_numpy import gather_rows_grad

from opsem import evaluate, ops


def partition(keys, values, shards):
    ids = keys % shards
    return np.split(values[ids.astype(np.uint16).argsort(kind="stable")], np.bincount(ids).cumsum()[:-1])


def cumsum(x, axis):
    return x.cumsum(axis)


def softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def matmul(a, b):
    return a @ b


def seconds(function, *args):
    times = []
    for _ in range(3):
        start = time.process_time()
        function(*args)
        times.append(time.process_time() - start)
    return min(times)


def row(label, plain, *args):
    op = getattr(ops, plain.__name__)
    ours = seconds(evaluate, op, *args)
    tracemalloc.start()
    evaluate(op, *args)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    given = sum(arg.nbytes for arg in args if isinstance(arg, np.ndarray))
    print(f"| `{op.name}`, {label} | {ours:.2f} | {ours / seconds(plain, *args):.1f} | {peak / given:.1f} |")


def main():
    rng = np.random.default_rng(0)
    keys, values = rng.integers(2**60, size=10**7), rng.random(10**7, np.float32)
    print("| Case | Seconds | Time over NumPy's | Peak memory over the arguments' |\n|---|---|---|---|")
    row("10⁷ keys into 1,000 shards", partition, keys, values, 1000)
    keys[rng.random(len(keys)) < 0.9] = 7
    row("the same with 90% in one shard", partition, keys, values, 1000)
    x = rng.random((10**6, 16), np.float32)
    row("10⁶ rows of 16", gather_rows_grad, x.copy(), x, rng.integers(len(x), size=len(x)))
    row("10⁷ elements", cumsum, values, 0)
    row("10⁴ rows of 1,000", softmax, values.reshape(-1, 1000), 1)
    row("2,000 by 2,000", matmul, *rng.random((2, 2000, 2000), np.float32))
    small = [rng.random((4, columns), np.float32) for columns in range(1, 51)]
    each = seconds(lambda: [evaluate(ops.softmax, x, 1) for x in small * 10]) / 500
    print(f"\nA small softmax takes {each * 1e6:.0f} µs.")


if __name__ == "__main__":
    main()
