"""Checks Liger's launchers on the emulator, forward and backward, each in one call for each dtype.

python benchmarks/liger_checks.py [--dtype bfloat16] [--verbose] [NAME ...]
"""

import argparse
import statistics
import time
from collections import Counter

import torch
from liger_cases import cases

import opsem


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dtype", action="append")
    parser.add_argument("--verbose", action="store_true")
    asked, seconds, statuses = parser.parse_args(), [], Counter()
    for dtype in asked.dtype or ["float32", "bfloat16"]:
        for name, case in cases(getattr(torch, dtype)).items():
            if asked.names and name not in asked.names:
                continue
            began = time.process_time()
            options = {"gradients": True, **case.options, "save": None, "raise_exception": False}
            report = opsem.check(case.reference, case.kernel, example=case.example, **options)
            seconds.append(time.process_time() - began)
            statuses[report.status] += 1
            print(f"{name}, {dtype}: {report.status}, {report.cases} cases, {seconds[-1]:.1f} s", flush=True)
            details = [report] if asked.verbose else [failure.message for failure in report.failures]
            for line in details or report.undecided:
                print(f"  {line}")
    print(dict(statuses), f"CPU time: median {statistics.median(seconds):.1f} s, at most {max(seconds):.1f} s")


if __name__ == "__main__":
    main()
