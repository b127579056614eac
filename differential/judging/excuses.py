"""An imported operator's reference is what its user calls right, even where it overflows or rounds badly itself.

That does not reach to its backward pass, which the user did not write.
"""

from __future__ import annotations

import numpy as np

from opsem.differential.cases import Case
from opsem.differential.judging.judge import Expectation, Verdict
from opsem.differential.running.harness import Harness, Outcome
from opsem.differential.running.libraries import flattened

GAP = "cases in which the reference itself is beyond the bound or raises, and the kernel does the same"


def is_excused(harness: Harness, case: Case, expectation: Expectation, outcome: Outcome, verdict: Verdict) -> bool:
    """Whether the reference gives the very same value at each entry that is wrong. A like fault is still a fault."""
    reference = getattr(case.op, "as_kernel", None)
    if reference is None or not verdict.flaw or verdict.flaw.kind not in ("wrong value", "exception"):
        return False
    if (harness.library, expectation.precision) != ("torch", "standard"):
        return False
    theirs = Harness(reference, harness.keywords, harness.indices, "torch")(expectation.request(case))
    flaw = theirs.flaw or expectation.judge(theirs.results).flaw
    if flaw is None or flaw.symptom != verdict.flaw.symptom:
        return False
    if flaw.kind == "exception":  # the sizes are not valid after all, unless PyTorch only lacks the dtype
        return not flaw.message.startswith("NotImplementedError")
    each = zip(*map(flattened, (outcome.results, theirs.results, expectation.rounded)), strict=True)
    mended = [np.where((a == b) | (np.isnan(a) & np.isnan(b)), right, a) for a, b, right in each]
    return expectation.judge(mended if type(expectation.slots) is tuple else mended[0]).flaw is None
