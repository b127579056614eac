"""The emulator against Triton's interpreter, on Liger's launchers: the CPU time of a warm forward call in float32.

python benchmarks/triton_speed.py
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time

import torch
from liger_cases import cases
from triton.runtime.errors import InterpreterError

import opsem

SHAPES = ((8, 64), (64, 512), (512, 2048))


def seconds_of_each():
    """Triton reads TRITON_INTERPRET as a kernel is defined, so each side has a process of its own."""
    running = contextlib.nullcontext if os.environ.get("TRITON_INTERPRET") else opsem.emulate
    found = {}
    for name, case in cases().items():
        if all(x.shape in [(6, 40), (40,), (6,)] for x in case.example):
            with contextlib.suppress(InterpreterError):  # it takes a float argument for Python's, and lacks libdevice
                found |= {f"{name} {m} x {n}": seconds_of(case, m, n, running) for m, n in SHAPES}
    return found


def seconds_of(case, rows, width, running):
    times = []
    for _ in range(2):  # the first compiles
        shapes = [[rows if size == 6 else width for size in x.shape] for x in case.example]
        given = [(40 * torch.rand(shape)).to(x.dtype) for shape, x in zip(shapes, case.example, strict=True)]
        began = time.process_time()
        with running():
            case.kernel(*given)
        times.append(time.process_time() - began)
    return min(times)


def main():
    sides = []
    for more in ({"TRITON_INTERPRET": "1"}, {}):
        output = subprocess.check_output([sys.executable, __file__, "--side"], env=os.environ | more)
        sides.append(json.loads(output))
    ratios = {case: sides[0][case] / sides[1][case] for case in sides[0]}
    for case, ratio in ratios.items():
        print(f"{case}: {1000 * sides[1][case]:.1f} ms, {ratio:.1f} times the interpreter's speed")
    for rows, width in SHAPES:
        own = [ratio for case, ratio in ratios.items() if case.endswith(f" {rows} x {width}")]
        print(f"{rows} x {width}: geometric mean {statistics.geometric_mean(own):.1f}, least {min(own):.1f}")
    print(f"all: geometric mean {statistics.geometric_mean(ratios.values()):.1f}")


if __name__ == "__main__":
    print(json.dumps(seconds_of_each())) if "--side" in sys.argv else main()
