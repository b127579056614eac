"""What is done with a failure once it is found: it is run again, shrunk, and varied to see what it depends on."""

from __future__ import annotations

import contextlib
import time

import numpy as np

from opsem.differential.cases import DEATHS, Case, Flaw
from opsem.differential.generating.space import Space
from opsem.differential.judging.expectation import Expectation
from opsem.differential.judging.trials import Trials, with_other_values
from opsem.differential.reporting.causes import Cause, causes
from opsem.differential.reporting.report import Failure
from opsem.differential.reporting.shrinking import OutOfTries, Shrinker
from opsem.differential.running.harness import Outcome
from opsem.differential.running.libraries import flattened
from opsem.spec import SpecError

_USUAL_TRIES, _TRIES = 900, {"crash": 24, "hang": 6}
"""For shrinking. A try that ends the worker costs a new one."""


def investigate(failure: Failure, space: Space, trials: Trials, deadline: float) -> None:
    """Make its case the simplest that is found, even if this is interrupted, and add its causes."""
    found, kind, settings = failure.case, failure.kind, trials.settings
    if kind == "hang":  # it has had its chance to be slow
        trials.runner.timeout = min(settings.timeout, 2.0)
    primed, repeats = (False, 1) if kind in DEATHS else _how_to_repeat(failure, trials)

    def run(case: Case) -> Flaw | None:
        if time.perf_counter() > deadline:
            raise OutOfTries
        return next(filter(None, (trials.flaw_of(case, primed) for _ in range(repeats))), None)

    tries = _TRIES.get(kind, _USUAL_TRIES)
    shrinker = Shrinker(space, found, failure.flaw, run, tries)
    try:
        with contextlib.suppress(OutOfTries):
            shrinker.shrink("contiguous" in settings.layouts)
        shrinker.tries = tries // 2
        with contextlib.suppress(OutOfTries):
            failure.causes += causes(shrinker)
    finally:
        failure.case, failure.flaw = shrinker.case, shrinker.flaw
    may_be_tf32 = (kind, failure.dtype, settings.precision) == ("wrong value", "float32", "standard")
    if may_be_tf32 and not any(trials.flaw_of(case, precision="tf32") for case in (found, failure.case)):
        failure.causes.append(Cause("the error is no more than products in TF32 would give", 'precision="tf32"'))


def _how_to_repeat(failure: Failure, trials: Trials) -> tuple[bool, int]:
    """Whether a try needs a call with other values before it, and how often it is made. That may be a cause too."""
    expectation = Expectation(failure.case, trials.settings.precision)
    outcome = trials.call(expectation.request(failure.case))
    if trials.verdict(expectation, outcome).flaw is None or failure.kind == "state kept":
        failure.causes.append(Cause("it does not fail every time: look for kept state, a race or unset memory"))
        return True, 3
    if failure.kind == "wrong value" and _ignores_values(expectation, outcome, trials):
        failure.causes.append(Cause("the kernel gives the same result for other values of these shapes"))
        return True, 1
    return False, 1


def _ignores_values(expectation: Expectation, outcome: Outcome, trials: Trials) -> bool:
    case = with_other_values(expectation.case)
    try:
        other = Expectation(case)
        outcomes = outcome, trials.call(other.request(case))
        right = [[part.tobytes() for part in each.rounded] for each in (expectation, other)]
    except SpecError:
        return False
    given = [[np.asarray(part).tobytes() for part in flattened(each.results)] for each in outcomes]
    return given[0] == given[1] and right[0] != right[1]
