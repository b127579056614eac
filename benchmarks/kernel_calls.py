"""What a compiled kernel's call costs beside its work: a small one with new shapes, and the very first. In CPU time.

python benchmarks/kernel_calls.py small [NAME...]    beside NumPy, on 50 to 1,000 elements
python benchmarks/kernel_calls.py first [NAME...]    each in a new process, with an empty cache and then with that cache
"""

import argparse
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import peers_numpy
from kernel_cases import SHAPES, Case

import opsem
from opsem import ops

BATCHES, CALLS = 3, 20
FIRST = ("add", "softmax", "gather_rows", "layer_norm_grad", "attention_grad", "batch_bucket_one_hot")


def small(name, turn):
    """The seconds of ours and of NumPy's, for the best of some batches. No arguments come twice."""
    kernel, times = opsem.compile(getattr(ops, name)), ([], [])
    for batch in range(BATCHES + 1):  # the first one compiles
        sizes = [50 + 47 * k + batch for k in range(CALLS)]
        cases = [Case(name, size, SHAPES[turn % len(SHAPES)], turn=turn, seed=size) for size in sizes]
        ours = [lambda args=case.arguments(): kernel(*args) for case in cases]  # noqa: B008
        theirs = [peers_numpy.prepared(case, case.arguments()) for case in cases]
        for calls, found in zip((ours, theirs), times, strict=True):
            start = time.process_time()
            for call in calls:
                call()
            found.append((time.process_time() - start) / CALLS)
    return [min(found[1:]) for found in times]


def first(name, size, cache):
    """It includes importing Numba."""
    os.environ["OPSEM_CACHE_DIR"] = cache
    case = Case(name, size)
    args, start = case.arguments(), time.process_time()
    opsem.compile(case.op)(*args)
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["small", "first"])
    parser.add_argument("names", nargs="*")
    given = parser.parse_args()
    if given.what == "small":
        times = {name: small(name, turn) for turn, name in enumerate(given.names or ops.__all__)}
        ratios = {name: ours / theirs for name, (ours, theirs) in times.items()}
        for name in sorted(ratios, key=ratios.get):
            print(f"{name}: {times[name][0] * 1e6:.1f} µs, {ratios[name]:.2f} times NumPy's")
        print(f"geometric mean {statistics.geometric_mean(ratios.values()):.2f}", end="; ")
        print(f"{sum(ratio > 3 for ratio in ratios.values())} of {len(ratios)} take over 3 times as long")
        return
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in given.names or FIRST:
            for size in 10**2, 10**6:
                with tempfile.TemporaryDirectory() as cache:
                    cold, warm = (pool.submit(first, name, size, cache).result() for _ in range(2))
                print(f"{name} on {size:,} elements: {cold:.1f} s, and {warm:.1f} s from the cache", flush=True)


if __name__ == "__main__":
    main()
