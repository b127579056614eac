"""What is done with a failure once it is found: it is run again, shrunk, and varied to see what it depends on."""

import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opsem.differential.cases import DEATHS, Case, Flaw, built
from opsem.differential.generating.space import Space
from opsem.differential.judging.oracle import Oracle
from opsem.differential.judging.references import oracle_for
from opsem.differential.judging.trials import Trials, bytes_of, with_other_values
from opsem.differential.judging.typical import sums
from opsem.differential.reporting.causes import Cause, causes
from opsem.differential.reporting.report import Failure
from opsem.differential.reporting.shrinking import OutOfTries, Shrinker
from opsem.differential.running.libraries import flattened
from opsem.differential.running.outcomes import Outcome
from opsem.spec import SpecError

_USUAL_TRIES, _TRIES = 900, {"crash": 24, "hang": 6}
"""For shrinking. A try that ends the worker costs a new one."""
_FEWEST_SCALED, _ALIGNED = 3, 0.9995
"""Errors at this cosine to a result are a scaling. Noise in three elements comes so close once in 4,000 times."""
_REFERENCE_SHARE = 0.15
"""Of the time, for running a reference while the case shrinks, and again for the causes. A network's smallest case
may take a second to judge, and its values are too many to read anyway."""


def investigate(failure: Failure, space: Space, trials: Trials, seconds: float, first: Outcome) -> None:
    """Make its case the simplest that is found, even if this is interrupted, and add its causes.

    `first` is the outcome that has failed.
    """
    found, kind, settings = failure.case, failure.kind, trials.settings
    deadline = time.perf_counter() + seconds
    if trials.runner.is_lost:
        failure.causes.append(Cause("this process cannot call the kernel again: with isolate=True, the check goes on"))
    if trials.runner.is_lost or seconds <= 0:
        return
    if kind == "hang":  # it has had its chance to be slow
        trials.runner.timeout = min(settings.timeout, 2.0)
    primed, repeats = (False, 1) if kind in DEATHS else _how_to_repeat(failure, trials, first)

    def require_time() -> None:
        if time.perf_counter() > deadline or own_time() > own_deadline or trials.runner.is_lost:
            raise OutOfTries

    def run(case: Case) -> Flaw | None:
        require_time()
        return next(filter(None, (trials.flaw_of(case, primed, require_time) for _ in range(repeats))), None)

    def own_time() -> float:
        return time.perf_counter() - trials.report.kernel_seconds

    tries, own_share = _TRIES.get(kind, _USUAL_TRIES), _REFERENCE_SHARE * seconds if space.probed else seconds
    shrinker = Shrinker(space, found, failure.flaw, run, tries)
    try:
        own_deadline, trials.is_hasty = own_time() + own_share, space.probed is not None
        with contextlib.suppress(OutOfTries):
            shrinker.shrink("contiguous" in settings.layouts)
        shrinker.tries, own_deadline = tries // 2, own_time() + own_share
        with contextlib.suppress(OutOfTries):
            failure.causes += causes(shrinker)
    finally:
        failure.case, failure.flaw, trials.is_hasty = shrinker.case, shrinker.flaw, False
    has_matrices = any(each.multiplies_matrices for each in ([space.probed] if space.probed else space.traits))
    is_inexact = (kind, failure.dtype, settings.precision) == ("wrong value", "float32", "standard")
    if has_matrices and is_inexact and _may_be_tf32(found, first, trials):
        failure.causes.append(Cause("it is within the rounding of TF32, the default of tl.dot", 'precision="tf32"'))


def _may_be_tf32(case: Case, outcome: Outcome, trials: Trials) -> bool:
    """A guess costs a whole check. TF32 has to explain this case, and it never scales a whole result up."""
    if trials.runner.is_lost or case.origin is None:
        return False
    recipe = replace(case.origin.recipe, fill="normal", repeats=False)
    seeds = range(1 if sum(map(np.size, flattened(outcome.results))) >= _FEWEST_SCALED else _FEWEST_SCALED)
    drawn = [built(case.op, case.origin.frame, case.origin.sizes, replace(recipe, seed=seed)) for seed in seeds]
    with contextlib.suppress(SpecError):
        oracles = [oracle_for(each, "tf32") for each in drawn if each]
        if _is_scaled_up([(each, trials.call(each.case, each.request(each.case))) for each in oracles]):
            return False
    return trials.verdict(oracle_for(case, "tf32"), outcome).flaw is None


def _is_scaled_up(calls: Sequence[tuple[Oracle, Outcome]]) -> bool:
    squares = products = sizes = 0.0
    for oracle, outcome in calls:
        for actual, centre in zip(() if outcome.flaw else flattened(outcome.results), oracle.centres, strict=False):
            if centre.size and np.shape(actual) == centre.shape:
                own = sums(np.asarray(actual), centre, are_errors=False)
                squares, products, sizes = squares + own.squares[0], products + own.products[0], sizes + own.sizes[0]
    return products > _ALIGNED * math.sqrt(squares * sizes)


def _how_to_repeat(failure: Failure, trials: Trials, first: Outcome) -> tuple[bool, int]:
    """Whether a try needs a call with other values before it, and how often it is made. That may be a cause too."""
    oracle = oracle_for(failure.case, trials.settings.precision)
    outcome = trials.call(failure.case, oracle.request(failure.case))
    is_same = not (first.flaw or outcome.flaw or first.others) and bytes_of(first.results) == bytes_of(outcome.results)
    if failure.kind == "state kept" or not (is_same or trials.verdict(oracle, outcome).flaw):
        failure.causes.append(Cause("it does not fail every time: look for kept state, a race or unset memory"))
        return True, 3
    if failure.kind == "wrong value" and _ignores_values(oracle, outcome, trials):
        failure.causes.append(Cause("the kernel gives the same result for other values of these shapes"))
        return True, 1
    return False, 1


def _ignores_values(oracle: Oracle, outcome: Outcome, trials: Trials) -> bool:
    case = with_other_values(oracle.case)
    try:
        other = oracle_for(case, oracle.precision)
        again = trials.call(case, other.request(case))
        right = [[part.tobytes() for part in each.rounded] for each in (oracle, other)]
    except SpecError:
        return False
    return bytes_of(outcome.results) == bytes_of(again.results) and right[0] != right[1]
