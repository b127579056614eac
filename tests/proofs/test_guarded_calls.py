"""A call under a guard, or beside a real function, still has to meet its requirements."""

import pytest

import opsem
from opsem.spec import (
    Index,
    Indices,
    Int,
    Mask,
    Nat,
    Real,
    Tensor,
    definition,
    gradient,
    log,
    operator,
    require,
    sequence,
    sqrt,
    tensor,
    where,
)
from opsem.spec.gradients import self_contained

WRONG = []


def wrong(made):
    WRONG.append(made)
    return made


# A callee's gradient says nothing where the callee's requirements fail.
@operator
def times(x: Tensor, k: Nat):
    return x * k


@gradient(times)
def times_grad(dy: Tensor, x: Tensor, k: Nat):
    return tensor(x.shape, lambda j: where(k >= 0, dy[j] * k, 7.0))  # right for every Nat


@operator
def times_or_copy(x: Tensor, k: Int):
    return tensor(x.shape, lambda i: where(k >= 0, times(x, k)[i], x[i]))


@wrong
@gradient(times_or_copy)
def unmet_nat(dy: Tensor, x: Tensor, k: Int):
    return tensor(x.shape, lambda j: where(k >= 0, dy[j] * k, dy[j] + 7.0))  # truth for k < 0: dy


@operator
def pair_doubled(x: Tensor):
    require(x.rank == 2)
    return x * 2


@gradient(pair_doubled)
def pair_doubled_grad(dy: Tensor, x: Tensor):
    return tensor(x.shape, lambda j: 2 * dy[j] + (x.rank - 2) * x[j])


@self_contained
def doubled_if_matrix_too(x: Tensor):
    return tensor(x.shape, lambda i: where(x.rank == 2, pair_doubled(x)[i], x[i]))


@wrong
@gradient(doubled_if_matrix_too)
def unmet_require(dy: Tensor, x: Tensor):
    return tensor(x.shape, lambda j: where(x.rank == 2, 2 * dy[j], dy[j] + (x.rank - 2) * x[j]))


@operator
def beside(x: Tensor, other: Tensor):
    return x * 2


@gradient(beside)
def beside_grad(dy: Tensor, x: Tensor, other: Tensor):
    return tensor(x.shape, lambda j: where(other.shape >= 0, 2 * dy[j], 7.0))


@operator
def beside_or_copy(x: Tensor, k: Int):
    return tensor(x.shape, lambda i: where(k >= 0, beside(x, tensor([k], lambda _: 0.0))[i], x[i]))


@wrong
@gradient(beside_or_copy)
def unmet_inherent(dy: Tensor, x: Tensor, k: Int):
    return tensor(x.shape, lambda j: where(k >= 0, 2 * dy[j], dy[j] + 7.0))


# The same, where a formula meets the requirements by looking out of bounds.
@operator
def never(x: Tensor, m: Indices, s: Index, t: Index):
    require(s == t)
    require(m[s] != m[t])
    return x * 2


@gradient(never)
def never_grad(dy: Tensor, x: Tensor, m: Indices, s: Index, t: Index):
    return dy + 7


@self_contained
def copy_in_the_end(x: Tensor):
    dead = never(x, tensor([2], lambda i: i[0]), sequence(0, lambda _: 0), sequence(0, lambda _: 1))
    return tensor(x.shape, lambda i: where(x.rank < 0, dead[i], x[i]))


@wrong
@gradient(copy_in_the_end)
def met_out_of_bounds(dy: Tensor, x: Tensor):
    return dy + 7


# A condition about reals, which an operator need not meet, must not swallow a call's requirement with the same claim.
@definition
def pick(table: Tensor, t: Real):
    require(table.shape == [1])
    require(t > 0)
    return table[where(t > 0, 0, 5)]


@wrong
@operator
def swallowed_when_equal(x: Tensor, table: Tensor):
    require(table.shape == [1])
    return tensor(x.shape, lambda i: pick(table, x[i]) + log(x[i]))


@wrong
@operator
def swallowed_when_weaker(x: Tensor, table: Tensor):
    require(table.shape == [1])
    return tensor(x.shape, lambda i: log(x[i]) + where(x.rank >= 1, pick(table, x[i]), 0))


@definition
def safe_log(t: Real):
    require(t > 0, "t is positive")
    return log(t)


@wrong
@operator
def swallowed_by_its_own_body(x: Tensor):
    return tensor(x.shape, lambda i: safe_log(x[i]))


# Right, except at a kink that only the mask shows.
@operator
def kept(x: Tensor, keep: Mask):
    require(keep.shape == x.shape)
    return tensor(x.shape, lambda i: where(keep[i], x[i], 0))


@gradient(kept)
def kept_grad(dy: Tensor, x: Tensor, keep: Mask):
    return kept(dy, keep)


@operator
def masked_too(x: Tensor):
    return kept(x, tensor(x.shape, lambda i: x[i] > 0))


# Only its second choice of options assumes anything.
@operator
def rooted_if(x: Tensor, rooted: bool = False):
    return sqrt(abs(x)) if rooted else 2 * x


@pytest.mark.parametrize("made", WRONG, ids=lambda made: made.name)
def test_it_is_refuted(made):
    assert opsem.prove(made, raise_exception=False).status == "refuted"


@pytest.mark.parametrize("made", [masked_too, rooted_if], ids=lambda made: made.name)
def test_the_report_names_the_kink(made):
    assert "crossing" in str(opsem.prove(made.gradient))


def test_evaluate_names_the_requirement():
    with pytest.raises(opsem.SpecError, match="t is positive"):
        opsem.evaluate(swallowed_by_its_own_body, [-1.0])


def test_the_derived_gradient_stays_under_the_guard():
    plain_or_copy = operator(times_or_copy.function)
    assert opsem.prove(plain_or_copy.gradient)
    assert opsem.evaluate(plain_or_copy.gradient, [3.0], [1.0], -1).tolist() == [3]
    assert opsem.evaluate(plain_or_copy.gradient, [3.0], [1.0], 2).tolist() == [6]
