"""The speed-up of `opsem check --jobs N` over one job, in wall time. It needs a machine that is otherwise idle.

    python benchmarks/jobs.py [N] [WORDS OF opsem check ...]

N is the number of cores unless it is given. One job already has two processes, so it can keep more than one core busy.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

WORDS = ["--library", "numpy", "--dtype", "float32,float64,int64"]


def timed(jobs, words):
    """The wall time, and the findings."""
    with tempfile.TemporaryDirectory() as saved:
        command = [sys.executable, "-m", "opsem.cli", "check", *words, "--jobs", str(jobs), "--fresh", "--json"]
        began = time.perf_counter()
        done = subprocess.run([*command, "--save", saved], stdout=subprocess.PIPE, text=True)
        seconds = time.perf_counter() - began
    checks = json.loads(done.stdout.replace(saved, ""))["checks"]
    return seconds, [check | {"seconds": None} for check in checks]


def main(jobs, words):
    (alone, expected), (split, found) = timed(1, words), timed(jobs, words)
    same = sum(a == b for a, b in zip(expected, found, strict=True))
    print(f"opsem check {' '.join(words)}: {len(found)} checks, {same} with the same report")
    print(f"1 job {alone:.1f} s, {jobs} jobs {split:.1f} s: {alone / split:.2f} times as fast")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else len(os.sched_getaffinity(0)), sys.argv[2:] or WORDS)
