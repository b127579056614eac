"""An imported operator's reference is what its user calls right, even where it overflows or rounds badly itself.

That does not reach to its backward pass, which the user did not write.
"""

import numpy as np

from opsem.differential.cases import Case, Flaw
from opsem.differential.dtypes import Array, is_float, peak
from opsem.differential.generating.fills import OVERLAPPING
from opsem.differential.judging.comparison import judge
from opsem.differential.judging.oracle import Oracle
from opsem.differential.operators import ProbedOperator
from opsem.differential.running.harness import Harness
from opsem.differential.running.libraries import flattened
from opsem.differential.running.outcomes import Outcome

_AS_FAR = 2
"""A gate that flips from 1 to -1 moves twice as far as one that stops halfway."""


def agrees_with_reference(harness: Harness, case: Case, oracle: Oracle, outcome: Outcome, flaw: Flaw) -> bool:
    """Whether the reference gives the very same value at each wrong element, or on extreme values errs about as far."""
    if not isinstance(case.op, ProbedOperator) or flaw.kind not in ("wrong value", "exception"):
        return False
    if (harness.library, oracle.precision) != ("torch", "standard") or OVERLAPPING in case.layouts.values():
        return False
    theirs = Harness(case.op.as_kernel, harness.keywords, harness.indices, "torch", harness.device)(
        oracle.request(case)
    )
    if flaw.is_typical and not theirs.flaw:  # such an error is in no single element
        pairs = zip(flattened(outcome.results), flattened(theirs.results), strict=True)
        return all(a.tobytes() == b.tobytes() for a, b in pairs)
    their_flaw = theirs.flaw or judge(oracle, theirs.results).flaw
    if their_flaw is None or their_flaw.symptom != flaw.symptom:
        return False
    if flaw.kind == "exception":  # the sizes are not valid after all, unless PyTorch only lacks the dtype
        return not their_flaw.message.startswith("NotImplementedError")
    each = zip(*map(flattened, (outcome.results, theirs.results, oracle.rounded)), strict=True)
    mended = [np.where(_is_alike(a, b, right, case.is_ordinary), right, a) for a, b, right in each]
    return judge(oracle, mended if type(oracle.slots) is tuple else mended[0]).flaw is None


def _is_alike(given: Array, theirs: Array, right: Array, is_ordinary: bool) -> Array:
    """On extreme values saturated gates act as steps, and two runs of one network then err in other elements."""
    is_same = (given == theirs) | (np.isnan(given) & np.isnan(theirs))
    if is_ordinary or not is_float(right.dtype):
        return np.asarray(is_same)
    error, their_error = (np.abs(x.astype(np.float64) - right.astype(np.float64)) for x in (given, theirs))
    return np.asarray(is_same | (error <= _AS_FAR * peak(their_error)))
