"""A backward pass on hard values. Its formula may cancel quite unlike autograd's, so only gross errors count."""

from collections.abc import Mapping

import numpy as np

from opsem.differential.cases import Flaw
from opsem.differential.dtypes import Array, peak
from opsem.differential.judging.oracle import Oracle
from opsem.differential.judging.simulated import Simulated
from opsem.differential.operators import cotangent_names

_MODERATE = 2.0**20
"""Six factors up to this, or down to its reciprocal, stay within float32. So no order of them overflows."""
_GROSS = 0.05
"""Of the greatest element of the gradient, or of what comes back from the results. bfloat16 rounds at 0.004."""
_STEADY, _RUNS = 0.25, 4
"""If one of so many simulated kernels errs by this share of a gross error, a right one may err by any amount.

So it is with huge logits, where the rounding of a saved logsumexp goes through `exp`.
"""


def _is_immoderate(x: Array) -> Array:
    size = np.abs(x.astype(np.float64))
    return np.asarray(~(size <= _MODERATE) | ((size > 0) & (size < 1 / _MODERATE)))


def gross_flaw(oracle: Oracle, arrays: Mapping[str, Array], most_runs: int) -> Flaw | None:
    """As when a backward pass forgets a clamp, or takes `exp` of a logit as it is."""
    case = oracle.case
    if case.holds(_is_immoderate):
        return None
    returning = [peak(case.arguments[name]) for name in cotangent_names(case.op)]
    among = []
    for k, (actual, centre) in enumerate(zip(arrays.values(), oracle.centres, strict=True)):
        gross, is_finite = _GROSS * max(peak(centre), *returning), np.isfinite(actual)
        is_far = is_finite & (np.abs(actual.astype(np.float64) - centre) > gross)
        if is_far.any() and any(peak(oracle.deviations(run)[k]) > _STEADY * gross for run in range(_RUNS)):
            is_far = np.zeros_like(is_far)
        is_lost = ~is_finite & (oracle.format != "float16")
        among.append(np.asarray(np.isfinite(centre) & (is_far | is_lost)))
    return Simulated(oracle, arrays, among).flaw(most_runs) if any(each.any() for each in among) else None
