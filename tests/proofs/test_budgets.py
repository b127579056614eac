"""Every path of `prove` counts its work, and ends when that is spent."""

import json
import threading

import pytest
import z3
from click.testing import CliRunner

import opsem
from opsem import ops
from opsem.cli import main
from opsem.proofs.core import smt
from opsem.proofs.core.calculus import identity
from opsem.proofs.core.facts import normal
from opsem.proofs.deciding import decide
from opsem.proofs.theorems import library
from opsem.spec import (
    Int,
    Nat,
    Real,
    Tensor,
    cos,
    for_all,
    operator,
    recurse,
    require,
    sin,
    sum_over,
    tensor,
    theorem,
)
from opsem.spec.work import OutOfWork, at_most, own_budget, spend, work_left


@operator
def skips_far_out(x: Tensor):
    x.dims(1)
    return tensor(x.shape, lambda i: x[i[0] + i[0] // 10**12])


@theorem
def far_coordinates_are_small(n: Nat):
    return for_all(n, lambda k: k < 10**15)


@theorem
def sum_of_a_billion(x: Tensor):
    (n,) = x.dims(1)
    require(n >= 10**9)
    return sum_over(n, lambda k: x[k]) == 0


@theorem
def squares_explode(n: Nat):
    require(n >= 200)
    return recurse(n, 3, lambda _, value: value * value) % 7 == 5


@theorem
def no_cube_is_a_sum_of_two(a: Int, b: Int, c: Int):
    require((a > 0) & (b > 0))
    return a**3 + b**3 != c**3


@pytest.mark.parametrize("claim", [skips_far_out, far_coordinates_are_small], ids=lambda claim: claim.name)
def test_a_refutation_at_a_huge_size_is_reported(claim):
    proof = opsem.prove(claim, raise_exception=False)
    assert proof.status == "refuted"
    assert "0" * 12 in str(proof).split("false:")[1]


@pytest.mark.parametrize("claim", [sum_of_a_billion, squares_explode, no_cube_is_a_sum_of_two], ids=lambda c: c.name)
def test_what_cannot_be_run_or_proved_is_unknown(claim):
    assert opsem.prove(claim, effort="quick", raise_exception=False).status == "unknown"


def test_sympy_is_stopped():
    @theorem
    def tangle(a: Real, b: Real):
        return (sin(a + b) + cos(a * b) + sin(a - 2 * b)) ** 9 == cos(7 * a) ** 8 * sin(5 * b)

    sides = normal(tangle.trace().results[0]).args
    with own_budget(200_000) as budget:
        assert identity(*sides) is None
    assert -100 < budget.left < 0


def test_a_query_that_ignores_its_limits_is_left_behind(monkeypatch):
    @theorem
    def square_is_large(a: Real, b: Real):
        require(a * b > 1)
        return a * a + b * b > 2

    released, check = threading.Event(), z3.Solver.check

    def stuck(solver, *assumptions):
        if threading.current_thread() is threading.main_thread():
            return check(solver, *assumptions)
        return released.wait()

    monkeypatch.setattr(z3.Solver, "check", stuck)
    monkeypatch.setattr(smt, "_OVERDUE_SECONDS", 0)
    proof = opsem.prove(square_is_large, raise_exception=False)
    released.set()
    assert (proof.status, proof.finding) == ("unknown", ["Z3 did not stop at its limit"])


def test_a_part_of_a_budget_is_paid_from_the_whole():
    with own_budget(100):
        with at_most(30):
            spend(31)
            pytest.fail("the part was spent")
        assert work_left() == 69
        with pytest.raises(OutOfWork):
            spend(70)


def test_an_effort_has_a_name():
    with pytest.raises(ValueError, match="quick, standard, thorough"):
        opsem.prove(next(iter(library().values())), effort="all")
    result = CliRunner().invoke(main, ["prove", "tile", "--effort", "quick", "--json"])
    assert [(element["status"], element["tested"] > 0) for element in json.loads(result.output)["theorems"]] == [
        ("proved", True)
    ]


def test_a_proof_that_runs_out_of_work_before_any_input_is_found_is_unknown():
    trace = ops.paged_attention.trace()
    for work in (2**k for k in range(8, 17)):
        with own_budget(work):
            assert decide(trace).verdict.status == "unknown"
