"""Faults caught and false alarms: opsem, beside one shape with allclose and a hand-written Hypothesis test.

    python benchmarks/caught.py [SEEDS] [FAMILY ...]

The kernels are those of tests/differential/corpus/, which has a file for each family. Both rivals are given the
reference for their expected values, and PyTorch's default tolerances. They cover the operators of the basic family that
have a hand-written generator.
"""

import sys
import time
import warnings
from pathlib import Path

import numpy as np
from handwritten import GENERATORS, agrees, hypothesis_finds, one_shape

import opsem
from opsem.differential.dtypes import dtype_named

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "differential"))
from corpus import CORRECT, FAULTY


def by_opsem(entry, seed):
    options = {"seed": seed, "save": None, "raise_exception": False, **entry.options}
    report = opsem.check(entry.op, entry.kernel, entry.dtype, **options)
    is_flagged = not report.ok if entry in CORRECT else bool(report.failures)  # "undecided" counts against us twice
    if is_flagged == (entry in CORRECT):
        print(f"  {'flagged' if is_flagged else 'missed'}: {entry.op.name}, {entry.name}, {entry.dtype}, seed {seed}")
    return is_flagged


def by_allclose(entry, seed):
    return not agrees(entry.op, entry.kernel, one_shape(entry.op.name, dtype_named(entry.dtype), seed))


def by_hypothesis(entry, seed):
    return hypothesis_finds(entry.op, entry.kernel, dtype_named(entry.dtype), seed, shrink=False)


def row(name, flags, entries, seeds):
    began = time.process_time()
    (faulty, caught), (correct, alarms) = [
        (len(kernels) * seeds, sum(flags(entry, seed) for entry in kernels for seed in range(seeds)))
        for kernels in entries
    ]
    each = (time.process_time() - began) / (faulty + correct)
    print(f"{name:<28} caught {caught}/{faulty} ({caught / faulty:.1%}), false alarms {alarms}/{correct}, {each:.2f} s")


def main(seeds, families):
    warnings.simplefilter("ignore")
    np.seterr(all="ignore")
    for family in families or dict.fromkeys(entry.family for entry in FAULTY):
        own = [[e for e in entries if e.family == family] for entries in (FAULTY, CORRECT)]
        if family == "basics":
            # Hypothesis has no strategy for bfloat16, and the rivals know no out=, no precision and no predicate.
            shared = [
                [e for e in part if e.op.name in GENERATORS and not e.options and e.dtype != "bfloat16"] for part in own
            ]
            row("one shape, allclose", by_allclose, shared, seeds)
            row("hand-written Hypothesis", by_hypothesis, shared, seeds)
            row("opsem, the same kernels", by_opsem, shared, seeds)
            own = [[e for e in entries if e not in part] for entries, part in zip(own, shared, strict=True)]
        row(f"opsem, {'the other ' * (family == 'basics')}{family}", by_opsem, own, seeds)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1, sys.argv[2:])
