"""Random claims that are nearly laws: none is proved if a small input breaks it, or refuted by one that does not."""

import contextlib

from core_model import Model, TooLarge
from core_terms import inputs, seeds, written

from opsem.proofs.attempts import Failure, attempt
from opsem.proofs.deciding import decide
from opsem.spec import exp, for_all, implies, log, max_over, require, sum_over, theorem, where
from opsem.spec.conditions import conditions
from opsem.spec.simplify import simplify
from opsem.spec.work import own_budget

BRIEF = 600_000
"""Most of these claims are false, and the tactic would spend seconds on each."""


def nearly_a_law(w):
    m, n, c, u, v = w.integer(0), w.integer(0), w.count(), w.real(0), w.real(0)
    i, j, x = w.index(1), w.index(1), w.x

    def f(k):
        return k * k * w.p + c

    claim, *helpful = w.one_of(
        lambda: (m * n // n == m, n != 0),
        lambda: ((m % n >= 0) & (m // n * n <= m), n > 0),
        lambda: ((m + c * n) % n == m % n, n != 0),
        lambda: (m // n // c == m // (n * c), n > 0, c > 0),
        lambda: (u * v / v == u, v != 0),
        lambda: (log(exp(u) * v) == u + log(v), v > 0),
        lambda: (sum_over(m, lambda _: u) == m * u, m >= 0),
        lambda: (sum_over(c, lambda k: where(k == m, f(k), 0)) == f(m), m >= 0, m < c),
        lambda: (sum_over(c, f) == sum_over(c, lambda k: f(m - 1 - k)), m == c),
        lambda: (sum_over(m + c, f) == sum_over(m, f) + sum_over(c, lambda k: f(m + k)), m >= 0, c >= 0),
        lambda: (max_over(c, f) >= f(m), m >= 0, m < c),
        lambda: (implies(for_all(c, lambda k: f(k) > 0), sum_over(c, f) > 0), c > 0),
        lambda: (x[i] == x[j], i == j, (i.len == x.rank) & (0 <= i) & (i < x.shape)),
        lambda: (sum_over(x.shape, lambda k: where(k == i, 1, 0)) == 1, i.len == x.rank, (0 <= i) & (i < x.shape)),
    )
    for hypothesis in helpful:
        require(w.one_of(lambda h=hypothesis: h, lambda h=hypothesis: h, lambda: w.truth(0)))
    return claim


def is_broken(trace, values):
    """Whether the hypotheses hold, and something is undefined or the conclusion is false."""
    model, hypotheses = Model(values), [needed.condition for needed in trace.requirements]
    wanted = [condition.claim for part in (*hypotheses, *trace.results) for condition in conditions(part)]
    return all(model(simplify(h)) for h in hypotheses) and not all(
        model(simplify(c)) for c in (*wanted, *trace.results)
    )


def is_undefined_hypothesis(trace, values):
    model = Model(values)
    return not all(model(simplify(c.claim)) for needed in trace.requirements for c in conditions(needed.condition))


def test_what_a_small_input_breaks_is_not_proved():
    proved = broken = 0
    for seed in seeds(60):
        trace = written(seed, nearly_a_law, theorem).trace()
        with own_budget(BRIEF):
            is_proved = not isinstance(attempt(trace), Failure)
        with contextlib.suppress(TooLarge):
            is_false = any(is_broken(trace, values) for values in inputs(trace, seed, 60))
            assert not (is_proved and is_false), seed
            proved, broken = proved + is_proved, broken + is_false
    assert proved > 8
    assert broken > 15


def test_a_counterexample_breaks_the_claim():
    refuted = 0
    for seed in seeds(20):
        trace = written(seed, nearly_a_law, theorem).trace()
        with own_budget(BRIEF):
            found = decide(trace).verdict
        if found.status == "refuted":
            with contextlib.suppress(TooLarge):
                assert is_broken(trace, found.fault.example) or is_undefined_hypothesis(trace, found.fault.example), (
                    seed
                )
                refuted += 1
    assert refuted > 4
