"""How many references import, and how many of them pass as their own kernel.

python benchmarks/from_torch.py [first|second|third|NAME ...] [--dtypes float32 float16] [--gradients] [--prove]
"""

import argparse
import copy
import time
from collections import Counter

import torch
import torch_references

import opsem

SETS = {name.lower(): each for name, each in vars(torch_references).items() if name.isupper() and type(each) is dict}


def outcomes(make, options):
    """Each step with its verdict and, unless all is well, the reason."""
    torch.manual_seed(0)
    reference, arguments = make()
    try:
        op = opsem.from_torch(reference, arguments)
    except opsem.DefinitionError as error:
        yield "import", "refused", error
        return
    yield "import", "ok", None
    for dtype in options.dtypes:
        is_module = isinstance(reference, torch.nn.Module)
        kernel = copy.deepcopy(reference).to(getattr(torch, dtype)) if is_module else reference
        more = {"gradients": options.gradients, "effort": options.effort, "save": None, "raise_exception": False}
        try:
            report = opsem.check(op, kernel, dtype, "torch", **more)
            errs_too = any("the reference itself" in gap for gap in report.gaps)
            status = f"{report.status} where the reference errs too" if errs_too else report.status
            status = "not in PyTorch" if "not implemented for" in str(report) else status
            yield dtype, status, str(report).partition("to reproduce")[0] if status.startswith("failed") else None
        except (ValueError, opsem.DefinitionError) as error:
            yield dtype, "not run", error
    if options.prove:
        yield "prove", opsem.prove(op, raise_exception=False).status, None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*SETS])
    parser.add_argument("--dtypes", nargs="*", default=[])
    parser.add_argument("--effort", default="standard")
    parser.add_argument("--gradients", action="store_true")
    parser.add_argument("--prove", action="store_true")
    options = parser.parse_args()
    for title, references in SETS.items():
        counts = Counter()
        for name in [name for name in references if {name, title} & {*options.names}]:
            began, steps, reasons = time.process_time(), [], []
            for step, verdict, reason in outcomes(references[name], options):
                steps.append(f"{step} {verdict} {time.process_time() - began:.1f} s")
                began = time.process_time()
                counts[f"{step} {verdict}"] += 1
                reasons += [str(reason)] * bool(reason)
            print(f"{name:<26}{', '.join(steps)}", *reasons, sep="\n", flush=True)
        if counts:
            print(f"{title}: {', '.join(f'{count} {outcome}' for outcome, count in counts.items())}")


if __name__ == "__main__":
    main()
