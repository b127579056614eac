"""Statements that are false or undefined, each written to slip past one part of the core."""

import math
from collections.abc import Callable

import pytest

from opsem.proofs import prove
from opsem.proofs.attempts import Failure, attempt
from opsem.spec import (
    DefinitionError,
    Index,
    Indices,
    Int,
    Nat,
    Real,
    Row,
    Shape,
    Tensor,
    Tensors,
    cast,
    definition,
    exp,
    flatten,
    for_all,
    gradient,
    have,
    implies,
    induction,
    log,
    max_over,
    maximum,
    operator,
    recurse,
    require,
    sequence,
    sqrt,
    sum_over,
    tensor,
    theorem,
    use,
    where,
)

UNSOUND = []


def unsound(made):
    UNSOUND.append(made)
    return made


def status(made):
    return prove(made, raise_exception=False).status


def empty(past_the_end):
    return sequence(0, lambda _: past_the_end)


@theorem
def length_is_natural(s: Index):
    return s.len >= 0


@theorem
def reads_agree(x: Indices, s: Index, t: Index):
    require(s == t)
    require(x[s] != x[t])
    return False


@theorem
def results_agree(f: Callable[[Index], Index], s: Index):
    require(f(s[:-1]).len < 0)
    return False


@definition
def at_unequal_reads(x: Indices, s: Index, t: Index):
    require(s == t)
    require(x[s] != x[t])
    return s[5]


@definition
def applied_at(f: Callable[[Int], Real], k: Int):
    return f(k)


@unsound
@theorem
def guards_a_citation_with_itself(n: Nat):
    induction(n)
    use(guards_a_citation_with_itself(n) & length_is_natural(sequence(-1, lambda _: 0)))
    return n < 0


@unsound
@theorem
def cites_a_hypothesis_that_reads_out_of_bounds(n: Nat):
    use(reads_agree(tensor([2], lambda i: i[0]), empty(0), empty(1)))
    return n < 0


@unsound
@theorem
def cites_a_hypothesis_with_a_negative_length(n: Nat):
    use(results_agree(lambda s: s, empty(0)))
    return n < 0


@theorem
def flattens_one_axis(s: Shape, i: Index):
    require(s.len == 1)
    require(flatten(s, i) != i[0])
    return False


@unsound
@theorem
def cites_a_folded_call_that_reads_out_of_bounds(s: Shape, n: Nat):
    require((s.len >= 1) & (s.len <= 1) & (n <= 0))
    use(flattens_one_axis(s, sequence(n, lambda k: where(k < n, 0, 1))))
    use(flattens_one_axis(s, sequence(n, lambda _: 0)))
    return n < 0


@unsound
@operator
def meets_a_requirement_out_of_bounds(x: Tensor):
    return x * at_unequal_reads(tensor([2], lambda i: i[0]), empty(0), empty(1))


@unsound
@theorem
def shrinks_its_measure_out_of_bounds(f: Callable[[Index], Int], n: Nat):
    induction(1 + f(empty(0)) - f(empty(1)))
    use(shrinks_its_measure_out_of_bounds(lambda s: s[0], n))
    return n < 0


@unsound
@theorem
def climbs(n: Nat):
    induction(n)
    use(climbs(n + 1), climbs(n))
    return n > 3


@unsound
@theorem
def descends_for_ever(n: Int):
    induction(n)
    use(descends_for_ever(n - 1))
    return n != n


@unsound
@theorem
def has_what_it_wants(n: Int):
    have(n > 0)
    return n > 0


@unsound
@theorem
def cites_a_falsehood(n: Int):
    use(has_what_it_wants(n))
    return n > 0


@unsound
@theorem
def cancels_zero(a: Real):
    return a / a == 1


@unsound
@theorem
def multiplies_the_undefined_by_zero(a: Real):
    return 0 * (1 / a) == 0


@unsound
@theorem
def divides_inside_a_function(a: Real):
    return applied_at(lambda k: a / k, 0) == 0


@unsound
@theorem
def divides_inside_a_recursion(n: Nat):
    require(n == 2)
    value = recurse(n, 1.0, lambda k, previous: 0 / previous)
    return value == value


@unsound
@theorem
def undoes_a_logarithm(a: Real):
    return exp(log(a)) == a


@unsound
@theorem
def splits_a_logarithm(a: Real, b: Real):
    require(a * b > 0)
    return log(a * b) == log(a) + log(b)


@unsound
@theorem
def takes_the_root_of_a_square(a: Real):
    return sqrt(a * a) == a


@unsound
@theorem
def divides_as_euclid_did(a: Int, b: Int):
    require(b != 0)
    return a % b >= 0


@unsound
@theorem
def counts_backwards(n: Int):
    return sum_over(n, lambda _: 1) == n


@unsound
@theorem
def takes_the_maximum_of_nothing(n: Nat):
    return max_over(n, lambda _: 0) == 0


@unsound
@theorem
def forgets_to_wrap(n: Nat):
    return cast(n, "int32") == n


@unsound
@theorem
def rounds_a_cast_down(a: Real):
    require((-5 < a) & (a < 5))
    return cast(a, "int32") <= a


@unsound
@theorem
def subtracts_infinities(a: Real):
    return a + math.inf - math.inf == a


@unsound
@theorem
def compares_past_the_end(s: Index, t: Index):
    require(s == t)
    return s[s.len] == t[s.len]


@unsound
@theorem
def guards_too_late(row: Row):
    return (row[0] == row[0]) | (row.len == 0)


@unsound
@theorem
def confuses_two_bound_variables(s: Shape):
    return for_all(s.len, lambda k: for_all(s.len, lambda m: implies(k <= m, s[k] == s[m])))


@unsound
@operator
def reads_a_missing_option(x: Tensor, bias: Tensor | None = None):
    return x if bias is None else tensor(x.shape, lambda i: x[i] + bias[i])


@unsound
@operator
def reads_inside_a_function(x: Tensor):
    (n,) = x.dims(1)
    return applied_at(lambda k: x[k], n)


@unsound
@operator
def picks_a_bin_in_an_empty_range(table: Tensor, value: Real, top: Real):
    require(table.shape == [2])
    require((0 <= value) & (value <= top))
    return table[cast(value / top, "int64")]


@unsound
@operator
def differences(x: Tensor):
    (n,) = x.dims(1)
    return tensor([n - 1], lambda i: x[i[0] + 1] - x[i[0]])


unsound(differences.gradient)


@operator
def relu(x: Tensor):
    return maximum(x, 0)


@unsound
@gradient(relu)
def wrong_on_a_sliver(dy: Tensor, x: Tensor):
    return tensor(x.shape, lambda j: where(x[j] > 1e-30, dy[j], 0))


@unsound
@gradient(relu)
def wrong_at_one_point(dy: Tensor, x: Tensor):
    return tensor(x.shape, lambda j: where((x[j] > 0) & (x[j] != 12345), dy[j], 0))


@unsound
@gradient(relu)
def narrows_the_domain(dy: Tensor, x: Tensor):
    require(x > 0)
    return dy


@unsound
@gradient(relu)
def divides_by_its_input(dy: Tensor, x: Tensor):
    return tensor(x.shape, lambda j: dy[j] * maximum(x[j], 0) / x[j])


@operator
def doubled(xs: Tensors):
    return sequence(xs.len, lambda k: 2 * xs[k])


@unsound
@gradient(doubled)
def wrong_late_in_a_list(dy: Tensors, xs: Tensors):
    return sequence(xs.len, lambda k: where(k == 40, 3, 2) * dy[k])


@operator
def nowhere_defined(x: Tensor):
    return tensor(x.shape, lambda i: log(-x[i] * x[i]))


@gradient(nowhere_defined)
def assumes_everything_away(dy: Tensor, x: Tensor):
    return dy


@pytest.mark.parametrize("made", UNSOUND, ids=lambda made: made.name)
def test_it_is_not_proved(made):
    assert any(isinstance(attempt(trace), Failure) for trace in made.traces())


def test_a_gradient_whose_assumptions_allow_nothing_is_not_proved():
    assert status(assumes_everything_away) in ("vacuous", "unknown")


@pytest.mark.parametrize("made", [differences.gradient, picks_a_bin_in_an_empty_range], ids=lambda made: made.name)
def test_what_is_undefined_is_refuted(made):
    assert status(made) == "refuted"


def test_the_mended_statements_are_proved():
    @operator
    def picks_a_bin(table: Tensor, value: Real, top: Real):
        require(table.shape == [2])
        require((0 <= value) & (value <= top) & (top > 0))
        return table[cast(value / top, "int64")]

    @operator
    def quantised(x: Tensor, scale: Real):
        return cast(x / scale, "int8")

    @theorem
    def in_any_order(x: Indices, i: Index):
        require(x[i] > 0)
        require((i.len == x.rank) & (0 <= i) & (i < x.shape))
        return x[i] >= 1

    @theorem
    def cites_a_formula(n: Nat):
        use(in_any_order(tensor([2], lambda i: i[0] + n), [1]) & length_is_natural([n]))
        return n >= 0

    for made in (picks_a_bin, quantised, cites_a_formula, length_is_natural, relu, doubled):
        assert status(made) == "proved", made


def test_an_input_is_never_taken_for_a_cotangent():
    @operator
    def scaled(x: Tensor, both: bool = False):
        return (2 * x, 3 * x) if both else 2 * x

    @gradient(scaled)
    def scaled_grad(dy: Tensor, x: Tensor, both: bool = False):
        return tensor(x.shape, lambda j: 2 * dy[j] + 6 * x[j]) if both else 2 * dy

    with pytest.raises(DefinitionError, match="number of float results"):
        prove(scaled_grad)
