"""Every operator and gradient through opsem.compile or opsem.evaluate, beside NumPy, PyTorch and jitted JAX.

    python benchmarks/kernels.py                                    the whole default run
    python benchmarks/kernels.py 'tile*' add --size 1e7 --seed 3    some of it, on other shapes
    python benchmarks/kernels.py 'sum_*' --shape tall wide --dtype float16 --layout transposed
    python benchmarks/kernels.py --interface evaluate --peer numpy --one-core

docs/performance.md has the method.
"""

import argparse
import fnmatch
import itertools
import json
import os
import random
import sys
import time
import zlib
from dataclasses import replace
from pathlib import Path

os.environ.pop("OPENBLAS_CORETYPE", None)  # these two would hold NumPy to older instructions and a smaller cache
os.environ.pop("OPENBLAS_L2_SIZE", None)
if "--one-core" in sys.argv:  # before any library counts the cores
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[os.getpid() % len(os.sched_getaffinity(0))]])

import kernel_report
from kernel_cases import ARGUMENTS, DTYPES, LAYOUTS, SHAPES, Case
from kernel_timing import INTERFACES, PEERS, Timer

from opsem import ops

SIZES = (10**5, 10**6, 10**7)
OTHER_KINDS = [
    ("float64", "contiguous"),
    ("float32", "transposed"),
    ("float16", "contiguous"),
    ("int32", "contiguous"),
    ("float32", "strided"),
    ("bfloat16", "contiguous"),
    ("int64", "transposed"),
]


def variants(name, given):
    """Each combination of what was asked for. Unasked, two for each operator, which rotate through the catalogue."""
    if given.shape or given.dtype or given.layout:
        kinds = itertools.product(given.shape or SHAPES, given.dtype or DTYPES[:1], given.layout or ["contiguous"])
        cases = [Case(name, 0, *kind, given.seed + turn, given.seed) for kind in kinds for turn in range(2)]
        return [case for case in cases if case.is_possible]
    shape, kind, turn, *_ = zlib.crc32(f"{name} {given.seed}".encode()).to_bytes(4)
    plain = Case(name, 0, SHAPES[shape % len(SHAPES)], turn=turn, seed=given.seed)
    others = [
        Case(name, 0, SHAPES[(shape + 2) % len(SHAPES)], *OTHER_KINDS[k % len(OTHER_KINDS)], turn + 1, given.seed)
        for k in range(kind, kind + len(OTHER_KINDS))
    ]
    return [plain, next(case for case in others if case.is_possible)]


def options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("operators", nargs="*", default=["*"], help="names or patterns; a gradient is NAME_grad")
    add("--size", nargs="+", type=lambda text: int(float(text)), default=SIZES, help="elements, as in 1e4")
    add("--interface", nargs="+", choices=INTERFACES, default=["compile"])
    add("--peer", nargs="+", choices=PEERS, default=PEERS)
    add("--shape", nargs="+", choices=SHAPES)
    add("--dtype", nargs="+", choices=DTYPES)
    add("--layout", nargs="+", choices=LAYOUTS)
    add("--seed", type=int, default=0, help="other sizes, and other pairings of operator, shape, dtype and layout")
    add("--sample", type=int, metavar="N", help="only so many of the cases, which the seed picks")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="on cuda, compile runs beside PyTorch alone")
    add("--one-core", action="store_true", help="one thread and CPU time, for a machine that is busy")
    add("--once", action="store_true", help="one call each: it compares the results, and its times mean little")
    add("--worst", type=int, default=20, metavar="N", help="how many cases to list for each interface")
    add("--json", type=Path, metavar="FILE", help="also write every time there")
    add("--load", type=Path, metavar="FILE", help="report on such a file, and run nothing")
    add("--plot", type=Path, metavar="FILE", help="also draw the ratios, as .svg or .png")
    add("--page", type=Path, metavar="FILE", help="rewrite the figures in this page, and the plot beside it")
    given = parser.parse_args()
    for pattern in given.operators:
        if not fnmatch.filter(ops.__all__, pattern):
            parser.error(f"no operator matches {pattern!r}")
    if given.device == "cuda":
        given.interface, given.peer = ["compile"], ["torch"]
    return given


def run(given):
    start, names = time.perf_counter(), [n for p in given.operators for n in fnmatch.filter(ops.__all__, p)]
    if missing := [name for name in names if name.removesuffix("_grad") not in ARGUMENTS]:
        sys.exit(f"benchmarks/kernel_cases.py has no arguments for {', '.join(missing)}")
    kinds = [case for name in dict.fromkeys(names) for case in variants(name, given)]
    cases = [replace(case, size=size) for case, size in itertools.product(kinds, sorted(given.size))]
    if given.sample:
        chosen = random.Random(given.seed).sample(cases, min(given.sample, len(cases)))
        cases = sorted(chosen, key=cases.index)
    timer, rows = Timer(given.interface, given.peer, given.device, given.one_core, given.once), []
    for case in cases:
        if row := timer.measured(case):
            rows.append(row)
            print(kernel_report.progress(row), file=sys.stderr, flush=True)
    return {**timer.machine(), "rows": rows, "seed": given.seed, "seconds": time.perf_counter() - start}


def main():
    given = options()
    results = json.loads(given.load.read_text()) if given.load else run(given)
    if given.json:
        given.json.write_text(json.dumps(results))
    print(text := kernel_report.markdown(results, given.worst))
    if given.page:
        kernel_report.rewrite(given.page, text)
    if plot := given.plot or (given.page and given.page.with_suffix(".svg")):
        kernel_report.plot(results, plot)
    sys.exit(any(name in row["faults"] for row in results["rows"] for name in INTERFACES))


if __name__ == "__main__":
    main()
