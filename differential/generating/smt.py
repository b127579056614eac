"""Z3, for the constraints that do not solve directly. The translation is the prover's."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import z3

from opsem.proofs.core.smt import Overdue
from opsem.proofs.counterexamples.models import Models, exactly
from opsem.spec.simplify import rewrite
from opsem.spec.sorts import BOOL, REAL
from opsem.spec.terms import Term, const

_HUGE = 1e300
"""Stands for infinity, which Z3's reals lack."""
_SMALL = 64
"""An unknown that cannot have its preference stays below this, or twice that, so that the case stays cheap."""


def nearest(constraints: Sequence[Term], preferences: Mapping[Term, Any]) -> dict[Term, Any] | bool | None:
    """Values that meet these soft constraints, the first ones first. False if there are none, None if not known."""
    finite = {const(math.inf): const(_HUGE), const(-math.inf): const(-_HUGE), const(math.nan): const(-_HUGE)}
    models = Models([rewrite(constraint, finite) for constraint in constraints], list(preferences), z3.Context())
    preferences = {unknown: preference for unknown, preference in preferences.items() if abs(preference) < _HUGE}
    limits = {
        unknown: max(_SMALL, 2 * abs(preference))
        for unknown, preference in preferences.items()
        if unknown.sort is not BOOL
    }
    try:
        if models.solver.check() == z3.unsat:
            return False
        found = models.near([(unknown, -limit, limit) for unknown, limit in limits.items()], exactly(preferences))
    except Overdue:
        return None
    return found and {unknown: float(value) if unknown.sort is REAL else value for unknown, value in found.items()}
