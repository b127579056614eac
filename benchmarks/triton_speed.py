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

NAMES = ("softmax", "relu_squared", "rms_norm", "add_rms_norm", "layer_norm", "kl_div", "tvd", "jsd")
"""Those that the interpreter runs with no patch, and that take rows of any width."""
SHAPES = ((8, 64), (128, 512), (1024, 2048))


def seconds_of_each():
    """Triton reads TRITON_INTERPRET as a kernel is defined, so each side has a process of its own."""
    import torch
    from liger_cases import cases

    import opsem

    running = contextlib.nullcontext if os.environ.get("TRITON_INTERPRET") else opsem.emulate
    found = {}
    for name in NAMES:
        case = cases()[name]
        for rows, width in SHAPES:
            times = []
            for _ in range(2 if rows > 128 else 4):
                given = [torch.randn((rows, width)[-x.ndim :]) for x in case.example]
                began = time.process_time()
                with running():
                    case.kernel(*given)
                times.append(time.process_time() - began)
            found[f"{name} {rows} x {width}"] = min(times)
    return found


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
