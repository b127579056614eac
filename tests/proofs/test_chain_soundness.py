"""Wrong gradients of compositions are not proved, and what the simplifier and the conditions drop changes nothing."""

import itertools
import operator as python
import random
from fractions import Fraction

import numpy as np
import pytest
from core_terms import seeds

from opsem import evaluate
from opsem.proofs.attempts import Failure, attempt
from opsem.proofs.core.derivatives import Derivative
from opsem.proofs.core.exact import Lazy, Undefined, exact, listed
from opsem.proofs.core.facts import normal
from opsem.spec import (
    Expr,
    Index,
    Int,
    Real,
    Tensor,
    Tensors,
    definition,
    gradient,
    log,
    max_over,
    maximum,
    minimum,
    operator,
    require,
    sum_over,
    tensor,
    where,
)
from opsem.spec.conditions import conditions
from opsem.spec.expr import lift
from opsem.spec.gradients import self_contained
from opsem.spec.simplify import simplify
from opsem.spec.sorts import INDEX, INT
from opsem.spec.terms import Kind, subterms, variable

WRONG, RIGHT = [], []


def wrong(made):
    WRONG.append(made)
    return made


def right(made):
    RIGHT.append(made)
    return made


def entrywise(like, element):
    return tensor(like.shape, element)


@operator
def square(x: Tensor):
    return entrywise(x, lambda i: x[i] * x[i])


@gradient(square)
def square_grad(dy: Tensor, x: Tensor):
    return entrywise(x, lambda j: 2 * x[j] * dy[j])


@operator
def product(a: Tensor, b: Tensor):
    require(a.shape == b.shape)
    return entrywise(a, lambda i: a[i] * b[i])


@gradient(product)
def product_grad(dy: Tensor, a: Tensor, b: Tensor):
    return product(dy, b), product(dy, a)


@operator
def fourth(x: Tensor):
    return square(square(x))


@right
@gradient(fourth)
def fourth_grad(dy: Tensor, x: Tensor):
    return square_grad(square_grad(dy, square(x)), x)


@wrong
@gradient(fourth)
def names_a_wrong_weight(dy: Tensor, x: Tensor):
    return square_grad(square_grad(2 * dy, square(x)), x)


@wrong
@gradient(fourth)
def takes_the_slope_at_another_tensor(dy: Tensor, x: Tensor):
    return square_grad(square_grad(dy, x), x)


@operator
def product_of_two_shared(x: Tensor):
    return product(square(x), square(x + 1))


@wrong
@gradient(product_of_two_shared)
def confuses_two_shared_tensors(dy: Tensor, x: Tensor):
    first, second = square_grad(product(dy, square(x)), x), square_grad(product(dy, square(x + 1)), x + 1)
    return entrywise(x, lambda j: first[j] + second[j])


@operator
def used_twice(x: Tensor):
    return product(square(x), square(x))


@wrong
@gradient(used_twice)
def follows_one_use(dy: Tensor, x: Tensor):
    return square_grad(product_grad(dy, square(x), square(x))[0], x)


@operator
def squared_if(x: Tensor, k: Int):
    return entrywise(x, lambda i: where(k > 0, square(x)[i], x[i]))


@right
@gradient(squared_if)
def squared_if_grad(dy: Tensor, x: Tensor, k: Int):
    return entrywise(x, lambda j: where(k > 0, square_grad(dy, x)[j], dy[j]))


@wrong
@gradient(squared_if)
def forgets_the_guard(dy: Tensor, x: Tensor, k: Int):
    return square_grad(dy, x)


@operator
def repeated(x: Tensor, k: Int):
    return entrywise(x, lambda i: sum_over(k, lambda _: square(x)[i]))


@wrong
@gradient(repeated)
def counts_a_negative_range(dy: Tensor, x: Tensor, k: Int):
    return square_grad(dy * k, x)


@operator
def scaled(x: Tensor, factor: Real):
    return x * factor


@gradient(scaled)
def scaled_grad(dy: Tensor, x: Tensor, factor: Real):
    return dy * factor


@operator
def scaled_by_its_first(x: Tensor):
    require(x.shape == [2])
    return scaled(x, x[0])


@wrong
@gradient(scaled_by_its_first)
def ignores_a_scalar_argument(dy: Tensor, x: Tensor):
    return scaled_grad(dy, x, x[0])


@operator
def times_the_first(x: Tensor, others: Tensors):
    require(others.len == 1)
    require(others[0].shape == x.shape)
    return product(x, others[0])


@gradient(times_the_first)
def times_the_first_grad(dy: Tensor, x: Tensor, others: Tensors):
    return product(dy, others[0]), [product(dy, x)]


@operator
def listed_with_itself(x: Tensor):
    return times_the_first(x, [x])


@wrong
@gradient(listed_with_itself)
def ignores_a_list_argument(dy: Tensor, x: Tensor):
    return times_the_first_grad(dy, x, [x])[0]


@operator
def rectified(x: Tensor):
    return maximum(x, 0)


@right
@gradient(rectified)
def rectified_grad(dy: Tensor, x: Tensor):
    return entrywise(x, lambda j: where(x[j] == 0, 7.0, where(x[j] > 0, dy[j], 0)))


@operator
def rectified_twice(x: Tensor):
    return rectified(rectified(x))


@wrong
@gradient(rectified_twice)
def trusts_a_gradient_on_its_kink(dy: Tensor, x: Tensor):
    return entrywise(x, lambda j: where(x[j] > 0, dy[j], 7.0))


@operator
def logarithm(x: Tensor):
    return log(x)


@right
@gradient(logarithm)
def logarithm_grad(dy: Tensor, x: Tensor):
    return entrywise(x, lambda j: where(x[j] > 0, dy[j] / x[j], 7.0))


@operator
def logarithm_if_positive(x: Tensor):
    return entrywise(x, lambda i: where(x > 0, logarithm(x)[i], 0))


@wrong
@gradient(logarithm_if_positive)
def trusts_a_gradient_beyond_its_assumptions(dy: Tensor, x: Tensor):
    return entrywise(x, lambda j: where(x[j] > 0, where(x > 0, dy[j], 0) / x[j], 7.0))


@operator
def doubled(x: Tensor):
    return 2 * x


@wrong
@gradient(doubled)
def doubled_grad(dy: Tensor, x: Tensor):
    return 3 * dy


@operator
def doubled_square(x: Tensor):
    return doubled(square(x))


wrong(doubled_square.gradient)


@operator
def peak(x: Tensor):
    require(x.shape == [2, 2])
    return max_over(x.shape, lambda i: x[i[0], 0])


@wrong
@gradient(peak)
def counts_each_tie_in_full(dy: Tensor, x: Tensor):
    return entrywise(x, lambda j: where((j[1] == 0) & (x[j] == peak(x)[()]), 2 * dy[()], 0))


@wrong
@self_contained
def states_too_little(a: Tensor, b: Tensor):
    require(a.rank == b.rank)
    return product(a, b)


@definition
def first(s: Index):
    require(s.len >= 1)
    return s[0]


@wrong
@operator
def guards_one_read_of_two(s: Index):
    return tensor([1], lambda _: where(s.len >= 1, first(s), 0) + first(s))


@wrong
@operator
def has_two_guards_for_one_read(s: Index, k: Int):
    return tensor([1], lambda _: where(s.len >= 1, first(s), 0) + where(k >= 1, first(s), 0))


@pytest.mark.parametrize("made", WRONG, ids=lambda made: made.name)
def test_it_is_not_proved(made):
    assert isinstance(attempt(made.trace()), Failure)


@pytest.mark.parametrize("made", RIGHT, ids=lambda made: made.name)
def test_its_right_neighbour_is_proved(made):
    assert not isinstance(attempt(made.trace()), Failure)


STEPS = (
    lambda a, b: square(a),
    lambda a, b: product(a, b),
    lambda a, b: rectified(a - 0.25),
    lambda a, b: scaled(a, b[0]),
    lambda a, b: times_the_first(a, [b]),
    lambda a, b: entrywise(a, lambda i: a[i] - b[a.shape[0] - 1 - i[0]]),
    lambda a, b: entrywise(a, lambda i: where(i[0] >= 1, square(a)[i[0] - 1], b[i])),
    lambda a, b: entrywise(a, lambda i: sum_over(i[0], lambda k: product(a, b)[k])),
)


def composition(seed):
    @operator
    def composed(x: Tensor):
        require(x.dims(1)[0] >= 1)
        draw, made = random.Random(seed), [x]
        for _ in range(3):
            made.append(draw.choice(STEPS)(made[-1], draw.choice(made)))
        return made[-1]

    return composed


def test_a_proved_gradient_of_a_random_composition_is_its_difference_quotient():
    proved = 0
    for seed in seeds(8):
        made = composition(seed)
        if not isinstance(attempt(made.gradient.trace()), Failure):
            x, dy = np.random.default_rng(seed).uniform(-1, 1, (2, 3))
            slopes = [dy @ (evaluate(made, x + h) - evaluate(made, x - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
            assert evaluate(made.gradient, dy, x) == pytest.approx(slopes, abs=1e-6), seed
            proved += 1
    assert proved >= 4


A, B, S = variable("a", INT), variable("b", INT), variable("s", INDEX)
RELATIONS = python.lt, python.le, python.eq, python.ne, python.gt, python.ge
GRID = [{A: a, B: b} for a, b in itertools.product(range(-3, 4), (-1, 0, 2))]


def choices(draw, depth, leaves):
    """A tree of choices whose tests often differ by a number or a sign."""
    a, b = Expr(A), Expr(B)
    if depth == 0:
        return draw.choice(leaves) + draw.randint(-2, 2)
    if draw.random() < 0.2:
        return draw.choice((maximum, minimum))(choices(draw, depth - 1, leaves), choices(draw, depth - 1, leaves))
    sides = draw.choice([(a, b), (b, a), (a - b, 0), (2 * a, 2 * b), (a, 0), (-a, 0), (a * b, b), (abs(a), b)])
    left = choices(draw, depth - 1, leaves) if draw.random() < 0.2 else sides[0]
    test = draw.choice(RELATIONS)(left, sides[1] + draw.randint(-2, 2))
    return where(test, choices(draw, depth - 1, leaves), choices(draw, depth - 1, leaves))


def test_one_comparison_decides_another_just_as_their_values_do():
    decided = 0
    for known, test, shift, sign in itertools.product(RELATIONS, RELATIONS, range(-2, 3), (1, -1)):
        inner = where(test(sign * Expr(A), shift), 1, 2)
        term = where(known(Expr(A), 0), inner, where(test(sign * Expr(A), shift), 3, 4)).term
        simple = simplify(term)
        assert all(exact(simple, {A: a}) == exact(term, {A: a}) for a in range(-4, 5)), term
        decided += sum(part.kind is Kind.WHERE for part in subterms([simple])) < 3
    assert decided > 200


def test_a_random_tree_of_choices_keeps_its_value():
    for seed in seeds(200):
        term = choices(random.Random(seed), 3, [Expr(A), Expr(B), Expr(lift(5))]).term
        assert all(exact(simplify(term), values) == exact(term, values) for values in GRID), seed


def holds(claim, values):
    try:
        return exact(claim, values)
    except Undefined:
        return False


def test_the_conditions_that_are_kept_say_just_where_a_term_is_defined():
    def reads(draw, depth):
        a, b, s = Expr(A), Expr(B), Expr(S)
        if depth == 0:
            return draw.choice([s[a], s[b], 6 // a, a])
        one, other, test = reads(draw, depth - 1), reads(draw, depth - 1), draw.choice([a > 0, b < s.len, a == b])
        return draw.choice([one + other, where(test, one, other), sum_over(b, lambda _: one) + other])

    outcomes = []
    for seed in seeds(100):
        term = reads(random.Random(seed), 3).term
        claims = [condition.claim for condition in conditions(term)]
        for values in GRID:
            values = {**values, S: listed([4, 5])}
            outcomes.append(holds((Expr(term) == Expr(term)).term, values))
            assert all(holds(claim, values) for claim in claims) == outcomes[-1], seed
    assert 200 < sum(outcomes) < len(outcomes) - 200


def test_the_slope_of_a_maximum_of_maxima_is_its_difference_quotient():
    @definition
    def highest(x: Tensor):
        rows, columns = x.dims(2)
        return max_over(rows, lambda r: max_over(columns, lambda c: (r + 1) * x[r, c // 2] + x[0, 0]))

    (x,), (term,) = highest.trace().variables, highest.trace().results
    for seed in seeds(5):
        entries = dict(zip(np.ndindex(2, 3), random.Random(seed).sample(range(1, 99, 2), 6), strict=True))

        def at(point=None, entries=entries):
            return {x: Lazy((2, 3), lambda i: entries[i] + Fraction(i == point, 8))}

        for point in entries:
            slope = Derivative(x, [lift(list(point))])(normal(term))
            assert exact(slope, at()) == 8 * (exact(term, at(point)) - exact(term, at()))
