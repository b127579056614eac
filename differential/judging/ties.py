"""A gradient at a tie, where each element may be any subgradient but their total is fixed."""

import numpy as np

from opsem.differential.cases import Flaw
from opsem.differential.dtypes import Array
from opsem.differential.judging.expectation import Expectation
from opsem.reference.bounds.units import unit_roundoff
from opsem.spec.terms import Kind

_STEPS = 4
"""The roundings that sharing may add: a count, its reciprocal, a product and a cast."""


def unshared(expectation: Expectation, arrays: list[Array], values: list[Array], bounds: list[Array]) -> Flaw | None:
    """Elements that tie may share their gradient in any way, but moving them together has one derivative."""
    inputs = [expectation.case.arguments[name] for name in expectation.traits.tied]
    together = np.concatenate([x.astype(np.float64).ravel() for x in inputs])
    if expectation.case.holds(lambda x: ~np.isfinite(x)) or len(np.unique(together)) == len(together):
        return None
    usual = expectation.units
    sure = expectation.bounded(usual, False)[1]
    given = dict(zip(expectation.call.trace.variables, expectation.call.values, strict=True))
    thresholds = [t.payload if t.kind is Kind.CONST else given[t] for t in expectation.traits.thresholds]
    at_tie = [
        ~(wide <= tight) & ~np.isin(x, np.array(thresholds).astype(x.dtype))
        for wide, tight, x in zip(bounds, sure, inputs, strict=True)
    ]

    def gathered(parts: list[Array]) -> Array:
        return np.concatenate([part[mask].astype(np.float64) for part, mask in zip(parts, at_tie, strict=True)])

    levels, which = np.unique(gathered(inputs), return_inverse=True)
    actual, expected = gathered(arrays), gathered(values)
    unit = _STEPS * (usual.operation + usual.result) + len(which) * unit_roundoff("float64")  # the sums below round too
    slack = _STEPS * gathered(sure) + unit * (np.abs(actual) + np.abs(expected))
    actual, expected, slack = (np.bincount(which, part) for part in (actual, expected, slack))
    for level in np.flatnonzero((np.abs(actual - expected) > slack) | (np.isnan(actual) & (slack < 1e30)))[:1]:
        message = (
            f"the elements that tie at {levels[level]:g} may share their gradient in any way, "
            f"but it has to add up to {expected[level]:.7g}, not {actual[level]:.7g}"
        )
        return Flaw("wrong value", message, "out", None, expected[level], actual[level], slack[level])
    return None
