"""An imported operator's reference is what its user calls right, even where it overflows or rounds badly itself."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from opsem.differential.cases import Case
from opsem.differential.harness import Harness, Outcome
from opsem.differential.judge import Expectation, Verdict
from opsem.differential.libraries import Autograd, flattened
from opsem.spec import Gradient

GAP = "cases in which the reference itself is beyond the bound, and the kernel is no further off"


def is_excused(harness: Harness, case: Case, expectation: Expectation, outcome: Outcome, verdict: Verdict) -> bool:
    """Whether the reference fails this case too, and is at least half as far off at each entry that is wrong."""
    kernel, is_gradient = harness.kernel, isinstance(case.op, Gradient)
    reference: Any = getattr(case.op.of if isinstance(case.op, Gradient) else case.op, "as_kernel", None)
    if reference is None or not verdict.flaw or verdict.flaw.kind != "wrong value":
        return False
    if (harness.library, expectation.precision, is_gradient) != ("torch", "standard", isinstance(kernel, Autograd)):
        return False
    if isinstance(kernel, Autograd):
        reference = replace(kernel, kernel=reference, receivers=())
    theirs = Harness(reference, harness.keywords, harness.indices, "torch")(expectation.request(case))
    flaw = theirs.flaw or expectation.judge(theirs.results).flaw
    if flaw is None or flaw.kind != "wrong value":
        return False
    mended = []
    for given, own, right in zip(*map(flattened, (outcome.results, theirs.results, expectation.rounded)), strict=True):
        a, b, exact = (array.astype(np.float64) for array in (given, own, right))
        is_no_worse = (a == b) | (np.isnan(a) & np.isnan(b)) | (np.abs(a - exact) <= 2 * np.abs(b - exact))
        mended.append(np.where(is_no_worse, right, given))
    return expectation.judge(mended if type(expectation.slots) is tuple else mended[0]).flaw is None
