"""What is false is refuted with a smallest input, and what says nothing is not proved."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import opsem
from opsem import ops
from opsem.spec import (
    Bool,
    DefinitionError,
    Int,
    Nat,
    Real,
    Shape,
    Tensor,
    gradient,
    have,
    induction,
    maximum,
    minimum,
    operator,
    require,
    sum_over,
    tensor,
    theorem,
    use,
    where,
)

FALSE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "false_claims.py"))


def outcome(definition):
    return opsem.prove(definition, raise_exception=False)


def counterexample(definition):
    proof = outcome(definition)
    assert (proof.status, proof.scope) == ("refuted", "none"), proof
    return proof.counterexample


def test_tile_gradient_by_division():
    found = counterexample(FALSE["tile_grad_by_division"])
    assert (found["x"].shape, found["reps"]) == ((1,), (2,))
    assert opsem.evaluate(FALSE["tile_grad_by_division"], **found) != opsem.evaluate(ops.tile_grad, **found)
    assert ops.tile.gradient is ops.tile_grad


def test_gradient_of_overwritten_rows():
    found = counterexample(FALSE["copy_rows_grad_is_dy"])
    assert (found["x"].shape, found["rows"].tolist()) == ((1, 1), [0])
    assert opsem.evaluate(FALSE["copy_rows_grad_is_dy"], **found)[0] != 0


@pytest.mark.parametrize(("name", "shape"), [("first_half_is_every_other", (3, 3)), ("reshape_is_transpose", (2, 2))])
def test_false_rewrites(name, shape):
    found = counterexample(FALSE[name])
    assert found["x"].shape == shape
    assert opsem.evaluate(FALSE[name], **found) is False


def test_left_to_right_differs_from_four_cells_on():
    assert counterexample(FALSE["left_to_right_is_tree"])["row"].shape == (4,)


def test_read_out_of_bounds_is_confirmed_by_the_reference():
    @operator
    def shifted(x: Tensor) -> Tensor:
        return tensor(x.shape, lambda i: x[i + 1])

    found = counterexample(shifted)
    assert found["x"].shape == (1,)
    with pytest.raises(opsem.SpecError, match="in bounds"):
        opsem.evaluate(shifted, **found)
    assert outcome(shifted.gradient).status == "refuted"


def test_negative_size():
    @operator
    def trimmed(x: Tensor, k: Nat) -> Tensor:
        return tensor(x.shape - k, lambda i: x[i])

    assert counterexample(trimmed)["k"] == 1


def test_fails_only_at_rank_nine():
    @theorem
    def claim(x: Tensor) -> Bool:
        return tensor(x.shape, lambda i: where(x.rank == 9, 0, x[i])) == x

    assert counterexample(claim)["x"].shape == (1,) * 9


def test_fails_only_above_a_million():
    @theorem
    def wrapped(x: Tensor) -> Bool:
        (n,) = x.dims(1)
        return tensor([n], lambda i: x[i[0] % 2_000_000]) == x

    @theorem
    def cut_short(x: Tensor) -> Bool:
        (n,) = x.dims(1)
        return sum_over(minimum(n, 1_000_001), lambda k: x[k]) == ops.sum_axis(x, 0)

    assert counterexample(wrapped)["x"].shape == (2_000_001,)
    assert outcome(cut_short).status in ("unknown", "refuted")


def test_gradient_that_is_wrong_only_for_large_values():
    @operator
    def relu(x: Tensor) -> Tensor:
        return maximum(x, 0)

    @gradient(relu)
    def clipped(dy: Tensor, x: Tensor) -> Tensor:
        return tensor(x.shape, lambda j: where((x[j] > 0) & (x[j] < 1000), dy[j], 0))

    assert np.all(counterexample(clipped)["x"] >= 1000)


def test_a_divisor_is_a_goal_of_a_theorem():
    @theorem
    def cancels(a: Real) -> Bool:
        return a / a == 1

    assert counterexample(cancels) == {"a": 0.0}


def test_a_called_operators_requirement_is_a_goal():
    @theorem
    def claim(x: Tensor, reps: Shape) -> Bool:
        return ops.tile(x, reps) == ops.tile(x, reps)

    assert "one count for each axis" in str(outcome(claim))
    assert outcome(claim).status == "refuted"


def test_contradictory_hypotheses_are_vacuous():
    @theorem
    def claim(s: Shape) -> Bool:
        require((s.len >= 1) & (s > 3) & (s < 2))
        return s == 7

    assert outcome(claim).status == "vacuous"
    with pytest.raises(AssertionError, match="vacuous"):
        opsem.prove(claim)


def test_unknown_shows_the_goal_and_what_was_tried():
    @theorem
    def fermat(a: Nat, b: Nat, c: Nat) -> Bool:
        require((a >= 1) & (b >= 1))
        return a**3 + b**3 != c**3

    proof = outcome(fermat)
    assert (proof.status, proof.scope, proof.counterexample) == ("unknown", "none", None)
    assert "stuck at: a" in str(proof)
    assert "tried: " in str(proof)


def test_a_false_step_does_not_refute_a_true_theorem():
    @theorem
    def claim(n: Int) -> Bool:
        have(n >= 0)
        return n * n >= 0

    assert outcome(claim).status == "unknown"
    assert "this step is false" in str(outcome(claim))


def test_a_theorem_cannot_rest_on_itself_or_on_a_false_lemma():
    @theorem
    def circular(n: Nat) -> Bool:
        induction(n)
        use(circular(n))
        return n == 5

    @theorem
    def leaning(n: Nat) -> Bool:
        use(circular(n))
        return n >= 0

    @theorem
    def unmeasured(n: Nat) -> Bool:
        use(unmeasured(n - 1))
        return n == 5

    assert outcome(circular).status == "refuted"
    assert "it uses circular, which is not proved" in str(outcome(leaning))
    with pytest.raises(DefinitionError, match="induction"):
        outcome(unmeasured)


def test_only_definitions_can_be_proved():
    with pytest.raises(TypeError, match="@theorem"):
        opsem.prove(np.tile)
