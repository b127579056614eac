"""Faults caught and false alarms: opsem, beside one shape with allclose and a hand-written Hypothesis test.

    python benchmarks/caught.py [SEEDS]

The kernels are those of tests/differential/corpus.py. Both rivals are given the reference for their expected values,
and PyTorch's default tolerances. They cover the operators that have a hand-written generator below.
"""

import sys
import time
import warnings
from pathlib import Path

import numpy as np
from handwritten import GENERATORS, agrees, hypothesis_finds, one_shape

import opsem
from opsem.differential.fills import dtype_named

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "differential"))
from corpus import CORRECT, FAULTY


def by_opsem(entry, seed):
    options = {"seed": seed, "save": None, "raise_exception": False, **entry.options}
    return not opsem.check(entry.op, entry.kernel, entry.dtype, **options).ok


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


def main(seeds):
    warnings.simplefilter("ignore")
    np.seterr(all="ignore")
    # Hypothesis has no strategy for bfloat16, and the rivals know no out=, no precision and no predicate.
    shared = [
        [e for e in entries if e.op.name in GENERATORS and not e.options and e.dtype != "bfloat16"]
        for entries in (FAULTY, CORRECT)
    ]
    row("one shape, allclose", by_allclose, shared, seeds)
    row("hand-written Hypothesis", by_hypothesis, shared, seeds)
    row("opsem, the same kernels", by_opsem, shared, seeds)
    rest = [[e for e in entries if e not in part] for entries, part in zip((FAULTY, CORRECT), shared, strict=True)]
    row("opsem, the other kernels", by_opsem, rest, seeds)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1)
