"""Check KernelBench's problems from the command line: each as its own kernel, and with a result that is 0.1% too large.

python benchmarks/kernelbench.py path/to/KernelBench [--sample 30] [--seed 0] [--only NAME...]
"""

import argparse
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LONGEST = 120
"""The seconds after which a check is stopped."""
KERNEL = """
import runpy

class ModelNew(runpy.run_path({problem!r})["Model"]):
    def forward(self, *args):
        return super().forward(*args){ending}
"""


def cpu_seconds():
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def checked(problem, ending):
    """The verdict, and the seconds of CPU time in all the processes and on the clock."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.py").write_text(KERNEL.format(problem=str(problem), ending=ending))
        command = [sys.executable, "-m", "opsem.cli", "check", problem, "kernel.py", "--json", "--max-failures", "1"]
        cpu, clock = cpu_seconds(), time.perf_counter()
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False, timeout=LONGEST)
        except subprocess.TimeoutExpired:
            return "stopped", cpu_seconds() - cpu, LONGEST
        seconds = cpu_seconds() - cpu, time.perf_counter() - clock
    if not done.stdout:
        return f"error ({done.stderr.strip()[-300:]})", *seconds
    (report,) = json.loads(done.stdout)["checks"]
    reasons = report["undecided"] + [failure["message"] for failure in report["failures"] if not ending]
    reasons += ["made smaller"] * any("file's own sizes" in gap for gap in report["not_covered"])
    reasons += ["constant"] * any("does not depend" in line for line in report["domain"])
    return report["status"] + "".join(f" ({reason})" for reason in reasons), *seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sample", type=int, help="so many, drawn at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="*", help="those whose paths hold one of these, such as level2/14_")
    given = parser.parse_args()
    problems = sorted(given.folder.resolve().glob("level[123]/*.py"))
    random.Random(given.seed).shuffle(problems)
    problems = [path for path in problems if not given.only or any(name in str(path) for name in given.only)]
    right, times = 0, []
    for problem in problems[: given.sample]:
        both = checked(problem, ""), checked(problem, " * 1.001")
        right += both[0][0].startswith("passed") and both[1][0].startswith("failed")
        times.append(both[0][2])
        shown = "; ".join(f"{verdict} in {clock:.1f} s ({cpu:.0f} s of CPU)" for verdict, cpu, clock in both)
        print(f"{problem.parent.name}/{problem.stem}: {shown}", flush=True)
    print(f"{right} of {len(times)} pass as their own kernel, and fail when too large")
    print(f"The first check takes: median {statistics.median(times):.1f} s, at most {max(times):.1f} s")


if __name__ == "__main__":
    main()
