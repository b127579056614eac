"""Tactics are not trusted: whatever they hand to a rule, it gives a true fact or none."""

import dataclasses
import math
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from opsem.proofs.attempts import Available, attempt
from opsem.proofs.core.facts import Fact, RuleError, decide, for_all_elim, for_all_intro, within, witness
from opsem.proofs.core.sums import Monomial, SumLoop, reindexing
from opsem.proofs.core.theorems import Stuck, Theorem, establish, specialisation
from opsem.proofs.tactics.auto import Auto
from opsem.spec import Expr, Index, Nat, Real, Tensor, definition, gradient, operator, require, theorem
from opsem.spec.simplify import at, call, lam, length, op, over, sequence
from opsem.spec.sorts import BOOL, INDEX, INT, REAL
from opsem.spec.terms import FALSE, ONE, TRUE, ZERO, Kind, const, make, variable
from opsem.spec.traces import Step

ROOT = Path(__file__).resolve().parents[2]
FORGED = SimpleNamespace(claim=FALSE, hypotheses=(), queries=(), lemmas=())


@theorem
def length_is_natural(s: Index):
    return s.len >= 0


@theorem
def is_negative(n: Nat):
    return n < 0


def establish_with(trace, tactic=None, restate=lambda _: None, induction=None):
    available = Available(trace)
    return establish(trace, tactic or Auto(available), available.theorem, restate, induction)


def cited(claim, *arguments):
    return Step(make(Kind.CALL, BOOL, arguments, (claim.trace(), 0)), cited=True)


def test_only_the_core_names_the_seal():
    layers = ("api", "differential", "kernels", "proofs", "reference", "spec")
    files = [file for layer in layers for file in (ROOT / layer).rglob("*.py")]
    naming = {file.parent for file in files if re.search(r"\bSEAL\b", file.read_text(encoding="utf-8"))}
    assert naming == {ROOT / "proofs" / "core"}


def test_facts_and_theorems_cannot_be_made_or_changed_outside():
    with pytest.raises(RuleError):
        Fact(object(), FALSE)
    with pytest.raises(RuleError):
        Theorem(object(), is_negative.trace(), (), (), ())
    with pytest.raises(dataclasses.FrozenInstanceError):
        decide((), TRUE).claim = FALSE
    with pytest.raises((TypeError, ValueError)):
        dataclasses.replace(decide((), TRUE), claim=FALSE)


def test_a_lookalike_is_no_fact():
    with pytest.raises(RuleError):
        decide((), FALSE, [FORGED])
    with pytest.raises(RuleError):
        for_all_intro(op(Kind.EVERY, lam(INT, lambda _: FALSE)), FORGED)
    with pytest.raises(RuleError):
        establish_with(is_negative.trace(), lambda _, goal, __: SimpleNamespace(**{**vars(FORGED), "claim": goal}))
    with pytest.raises(RuleError):
        specialisation(SimpleNamespace(trace=is_negative.trace()), {is_negative.trace().variables[0]: ZERO})


def test_hypotheses_from_an_iterator_are_not_lost():
    assert decide(iter([FALSE]), FALSE, [decide([FALSE], FALSE)]).hypotheses == (FALSE,)


@pytest.mark.parametrize("tactic", [lambda _, goal, __: decide([goal], goal), lambda *_: decide((), TRUE)])
def test_a_tactic_must_show_the_goal_from_what_is_known(tactic):
    with pytest.raises(RuleError):
        establish_with(is_negative.trace(), tactic)


def test_a_constant_that_is_not_a_number_gives_no_contradiction():
    claim = op(Kind.EVERY, lam(REAL, lambda a: op(Kind.EQ, a, a)))
    reflexive = for_all_intro(claim, decide((), call(claim.args[0], witness(claim))))
    with pytest.raises(ValueError, match="not a real number"):
        decide((), FALSE, [reflexive, for_all_elim(claim, const(math.nan))])


def test_an_induction_goes_down_the_integers():
    @theorem
    def is_zero(a: Real):
        require(a >= 0)
        return a == 0

    (a,) = is_zero.trace().variables
    with pytest.raises(RuleError):
        establish_with(is_zero.trace(), induction=(a, cited(is_zero, (Expr(a) / 2).term)))


def test_an_added_step_cannot_pass_off_a_witness_as_well_formed():
    natural = op(Kind.EVERY, lam(INDEX, lambda s: op(Kind.LE, ZERO, length(s))))
    with pytest.raises(RuleError):
        establish_with(is_negative.trace(), induction=(ZERO, cited(length_is_natural, witness(natural))))


def test_only_a_theorem_restates_an_operator():
    @operator
    def doubled(x: Tensor):
        return 2 * x

    @gradient(doubled)
    def doubled_grad(dy: Tensor, x: Tensor):
        return 3 * dy

    @definition
    def is_tripled(x: Tensor):
        return doubled(x) == 3 * x

    assert isinstance(attempt(is_tripled.trace()), Theorem)
    with pytest.raises((RuleError, Stuck)):
        establish_with(doubled_grad.trace(), restate=lambda _: is_tripled.trace())


def test_a_map_cannot_hold_a_witness_that_depends_on_a_loop():
    """A witness is chosen once, so under the loop it would not be 0 past the ends of each shorter shape."""
    old, rank = SumLoop.over(ONE), SumLoop.over(ONE)
    index = SumLoop.over(sequence(rank.variable, lambda _: const(2)))
    claim = over(Kind.ALL, sequence(old.variable, lambda _: const(2)), lambda i: op(Kind.EQ, at(i, ZERO), ZERO))
    assert within(claim, witness(claim)) is not TRUE
    backward = op(Kind.ADD, at(index.point, ZERO), const(-1))
    with pytest.raises(RuleError):
        reindexing(Monomial(loops=(old,)), [rank, index], [old.variable, witness(claim)], [backward])


def test_a_map_cannot_capture_a_free_variable():
    old, k = SumLoop.over(variable("n", INT)), variable("k", INT)
    summand = Monomial(loops=(old,), guards=(op(Kind.LT, old.variable, k),))
    with pytest.raises(RuleError):
        reindexing(summand, [SumLoop(k, old.domain)], [old.variable], [k])
