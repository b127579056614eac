"""The tester's speed beside a hand-written Hypothesis test of the same kernel.

    python benchmarks/tester_speed.py

Times are CPU time. Each of opsem's is that of the operator's first check in the process, with all its planning.
Hypothesis gets plain NumPy for its expected values.
"""

import statistics
import time
import warnings

import numpy as np
from handwritten import hypothesis_finds

import opsem
from opsem import ops

FLOAT32 = np.dtype("float32")


def softmax(x, axis, shift=True):
    weights = np.exp(x - shift * x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def repeated(x, reps):
    for axis, count in enumerate(reps):
        x = np.repeat(x, count, axis)
    return x


def log_softmax(x, axis):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


RIGHT = {ops.add: np.add, ops.sum_axis: np.sum, ops.softmax: softmax, ops.mv: np.matmul, ops.flip: np.flip}
WRONG = {  # faults that the hand-written tests can find too
    ops.tile: (np.tile, repeated),
    ops.max_axis: (np.max, lambda x, axis: x.max(axis, initial=0)),
    ops.log_softmax: (log_softmax, lambda x, axis: np.log(softmax(x, axis, shift=False))),
    ops.gather_rows: (lambda x, rows: x[rows], lambda x, rows: x[np.sort(rows)]),
    ops.matmul: (np.matmul, lambda a, b: a[..., :4] @ b[..., :4, :]),
}


def timed(function, *args, **options):
    began = time.process_time()
    return function(*args, **options), time.process_time() - began


def main():
    warnings.simplefilter("ignore")
    np.seterr(all="ignore")
    opsem.check(ops.sub, np.subtract, effort="quick")  # imports are not the subject
    hypothesis_finds(ops.sub, np.subtract, FLOAT32, 0, reference=np.subtract)

    print(f"{'cases a second':<28}{'opsem, quick':>14}{'Hypothesis':>12}{'ratio':>8}")
    for op, kernel in RIGHT.items():
        report, ours = timed(opsem.check, op, kernel, effort="quick")
        _, theirs = timed(hypothesis_finds, op, kernel, FLOAT32, 0, reference=kernel, examples=300)
        rates = report.cases / ours, 300 / theirs
        print(f"{op.name:<28}{rates[0]:>14,.0f}{rates[1]:>12,.0f}{rates[0] / rates[1]:>8.1f}")

    print(f"\n{'seconds to a shrunk case':<28}{'opsem':>14}{'Hypothesis':>12}{'ratio':>8}")
    for op, (right, wrong) in WRONG.items():
        report, ours = timed(opsem.check, op, wrong, raise_exception=False, save=None)
        runs = [timed(hypothesis_finds, op, wrong, FLOAT32, seed, reference=right, examples=1000) for seed in range(5)]
        assert report.failures and all(found for found, _ in runs)
        theirs = statistics.median(seconds for _, seconds in runs)
        print(f"{op.name:<28}{ours:>14.3f}{theirs:>12.3f}{ours / theirs:>8.2f}")


if __name__ == "__main__":
    main()
