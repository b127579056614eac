"""What judging a call at a production shape costs, beside one float64 run of the reference.

    python benchmarks/large_shapes.py [--dtype bfloat16] [NAME...]

Each figure comes from a process of its own. A call's cost is the CPU time from its return to the next call: judging it,
and making the next case with its oracle. Memory is how far the process's peak rose.
"""

import argparse
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context
from resource import RUSAGE_SELF, getrusage

import torch
from torch.nn import functional

import opsem


def rms_norm(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def attention(q, k, v):
    return torch.softmax(q @ k.mT / q.shape[-1] ** 0.5, -1) @ v


def swiglu(x, gate, up):
    return functional.silu(x @ gate) * (x @ up)


def softmax(x):
    return torch.softmax(x, -1)


REFERENCES = {
    rms_norm: [(4096, 4096), (4096,)],
    softmax: [(512, 32000)],
    attention: [(1, 8, 2048, 64)] * 3,
    swiglu: [(1024, 2048), (2048, 2048), (2048, 2048)],
}


def peak():
    return getrusage(RUSAGE_SELF).ru_maxrss / 2**10


def one_run(reference, dtype):
    """From arguments in the dtype to a result in float64."""
    before, args = peak(), [torch.randn(shape, dtype=getattr(torch, dtype)) for shape in REFERENCES[reference]]
    times = []
    for _ in range(3):
        began = time.process_time()
        reference(*[x.double() for x in args])
        times.append(time.process_time() - began)
    return statistics.median(times), peak() - before


def judged(reference, dtype):
    shapes, calls = REFERENCES[reference], []

    def kernel(*args):
        began = time.process_time()
        result = reference(*[x.float() for x in args]).to(args[0].dtype)
        calls.append((args[0].shape == shapes[0], began, time.process_time()))
        return result

    op = opsem.from_torch(reference, [torch.randn([min(size, 8) for size in shape]) for shape in shapes])
    opsem.check(op, kernel, dtype, "torch", effort="quick", max_size=40)
    before = peak()
    opsem.check(op, kernel, dtype, "torch", effort="quick", shapes=[shapes], seconds=600)
    gaps = [b[1] - a[2] for a, b in pairwise(calls) if a[0] and b[0]]
    return statistics.median(gaps), peak() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    print("| Reference | First shape | One float64 run | A call, in such runs | Memory, in such runs |")
    print("|---|---|---|---|---|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for reference in [each for each in REFERENCES if each.__name__ in options.names or not options.names]:
            run, room = pool.submit(one_run, reference, options.dtype).result()
            call, most = pool.submit(judged, reference, options.dtype).result()
            cells = f"{run:.2f} s, {room:,.0f} MB | {call / run:.1f} | {most / room:.1f}"
            print(f"| {reference.__name__} | {REFERENCES[reference][0]} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
