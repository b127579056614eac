"""Check the kernels of bug_reports.py, faulty and mended, with no option but how each is called.

python benchmarks/reported.py [--effort quick] [--show] [NAME...]
"""

import argparse
import time

import torch
from bug_reports import REPORTS

import opsem


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*REPORTS])
    parser.add_argument("--effort", default="standard")
    parser.add_argument("--show", action="store_true", help="print each report")
    given = parser.parse_args()
    right = 0
    for name in given.names:
        _, make, options = REPORTS[name]
        verdicts, began = [], time.process_time()
        for is_faulty in (True, False):
            torch.manual_seed(0)
            reference, kernel, example = make(is_faulty)
            options = {**options, "effort": given.effort, "raise_exception": False, "save": None}
            try:
                report = opsem.check(reference, kernel, example=example, **options)
            except ValueError as error:
                report = error
            verdicts.append(getattr(report, "status", "refused"))
            if given.show:
                print(report)
        right += verdicts == ["failed", "passed"]
        print(
            f"{name:<42}faulty: {verdicts[0]:<11}mended: {verdicts[1]:<11}{time.process_time() - began:5.1f} s",
            flush=True,
        )
    print(f"{right} of {len(given.names)} are caught, and pass once they are mended")


if __name__ == "__main__":
    main()
