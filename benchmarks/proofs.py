"""How long the whole library takes to prove, from cold: `python benchmarks/proofs.py`.

A theorem's time includes each lemma and definition that it is the first to need.
"""

import json
import os
import statistics
import subprocess
import sys
import time


def run(*names: str) -> tuple[float, list[dict]]:
    command = [sys.executable, "-c", "from opsem.cli import main; main()", "prove", "--json", *names]
    started = time.perf_counter()
    output = subprocess.run(command, capture_output=True, check=True).stdout
    return time.perf_counter() - started, json.loads(output)["theorems"]


def main() -> None:
    wall, theorems = run()
    times = sorted((theorem["seconds"], theorem["name"]) for theorem in theorems)
    seconds = [each for each, _ in times]
    print(f"opsem prove: {len(times)} operators, gradients and theorems in {wall:.1f} s")
    print(f"processor time, over all its processes: {os.times().children_user + os.times().children_system:.0f} s")
    print(f"median {statistics.median(seconds):.3f} s, 90th percentile {statistics.quantiles(seconds, n=10)[-1]:.3f} s")
    print("slowest:", ", ".join(f"{name} {each:.2f} s" for each, name in times[:-4:-1]))
    for name in ("tile", "tile_grad", "reshape_concat"):
        print(f"opsem prove {name}: {run(name)[0]:.2f} s")


if __name__ == "__main__":
    main()
