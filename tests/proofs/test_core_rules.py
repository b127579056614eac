"""Every fact that a rule makes from random arguments is true on random values."""

import contextlib
from fractions import Fraction

import pytest
from core_model import Model, TooLarge
from core_terms import inputs, seeds, written

from opsem.proofs.attempts import attempt
from opsem.proofs.core import calculus, facts, sums
from opsem.proofs.core.derivatives import Derivative
from opsem.proofs.core.exact import Lazy, points
from opsem.proofs.core.facts import RuleError, equal, normal, pruned
from opsem.proofs.core.kinks import kinks
from opsem.proofs.core.sums import Expander, Monomial, SumLoop
from opsem.proofs.core.theorems import call_congruence, call_length
from opsem.spec import (
    Expr,
    cos,
    erf,
    exp,
    flatten,
    for_all,
    log,
    max_over,
    product_over,
    recurse,
    sequence,
    sin,
    sqrt,
    sum_over,
    tanh,
    unflatten,
    where,
)
from opsem.spec.conditions import conditions
from opsem.spec.simplify import inside, simplify
from opsem.spec.sorts import INDEX, INT
from opsem.spec.terms import Kind, apply, conjuncts, const, make, subterms


def each_of(kinds, rule):
    return lambda term, *_: [rule(part) for part in subterms([term]) if part.kind in kinds and not part.level]


def two_folds(folds):
    def write(w):
        fold, domain, u = w.random.choice(folds), w.domain(), w.real(0)
        other = w.random.choice([domain, domain, w.domain()])
        body = w.bound(lambda: w.real(1))
        return fold(domain, body), fold(other, w.bound(lambda: where(w.truth(0), u, w.real(1))))

    return write


def paired(rule):
    return lambda a, b: [rule(a, b)] if a.kind is b.kind and a.args else []


def instances(claim, k, i):
    def at_point(part):
        return facts.for_all_elim(part, k if part.args[0].sort is INT else i)

    return each_of([Kind.ALL], at_point)(claim)


def instances_at_witnesses(claim):
    closed = each_of([Kind.ALL], lambda part: part)(claim)
    return [facts.for_all_elim(a, facts.witness(b)) for a in closed for b in closed if a.args[0].sort is b.args[0].sort]


def call_facts(position, other, index):
    made = [call_length(attempt(index.payload[0]), index)] if index.kind is Kind.CALL else []
    is_folded = position.kind is other.kind is Kind.CALL
    return made + ([call_congruence(attempt(position.payload[0]), position, other)] if is_folded else [])


def quantified(w):
    return w.fold([for_all], lambda: w.truth(2)) & w.fold([for_all], lambda: w.read(1) < w.real(1))


def identities(w):
    u, v = w.real(1), w.real(1)
    return w.random.choice([(u * v / v, u), (u / v * v, u), ((u + v) / u, 1 + v / u), (u / (u * v), 1 / v), (u, v)])


def two_values(w):
    function = w.random.choice([exp, log, sqrt, tanh, erf, sin])
    return function(w.real(1)), function(w.real(1))


RULES = {
    "expansion": (lambda w: w.real(3), lambda term: [sums.expansion(term)[1]]),
    "integer expansion": (lambda w: w.integer(3), lambda term: [sums.expansion(term)[1]]),
    "unfolding": (
        lambda w: (
            w.fold([sum_over, product_over], lambda: w.real(1))
            + recurse(w.count(), flatten(w.s, w.t), w.bound(lambda: w.integer(2)))
        ),
        lambda term: [
            facts.unfolding(part)
            for part in subterms([term])
            if not part.level and (part.kind is Kind.CALL or (part.kind in UNFOLDED and part.args[0].sort is INT))
        ],
    ),
    "congruence of folds": (two_folds([sum_over, product_over, max_over]), paired(facts.congruence)),
    "congruence of reads": (lambda w: (w.x[w.index(2)], w.x[w.index(2)]), paired(facts.congruence)),
    "congruence of calls": (
        lambda w: (flatten(w.s, w.index(1)), flatten(w.x.shape, w.index(1)), unflatten(w.s, w.integer(1))),
        call_facts,
    ),
    "extreme": (lambda w: w.fold([max_over], lambda: w.real(2)), each_of([Kind.MAX], facts.extreme)),
    "sum_sign": (lambda w: w.fold([sum_over], lambda: w.real(2)), each_of([Kind.SUM], facts.sum_sign)),
    "sum_order": (two_folds([sum_over]), paired(facts.sum_order)),
    "instances": (lambda w: (quantified(w), w.integer(1), w.index(2)), instances),
    "instances at witnesses": (quantified, instances_at_witnesses),
    "witnesses": (quantified, each_of([Kind.ALL], facts.fails_at_witness)),
    "induction": (
        lambda w: for_all(w.count(), w.bound(lambda: w.truth(2))),
        each_of([Kind.ALL], facts.holds_before_witness),
    ),
    "increasing functions": (two_values, paired(calculus.same_order)),
    "rewriting": (lambda w: (w.integers[0], w.integer(1), w.truth(3)), lambda *terms: [facts.rewriting(*terms)]),
    "identity": (identities, lambda a, b: filter(None, [calculus.identity(a, b)])),
}
UNFOLDED = (Kind.SUM, Kind.PRODUCT, Kind.RECURSE)


def uses(fact, trace, seed):
    """Fails if the fact is false on some input. Counts the inputs that meet its hypotheses."""
    met = 0
    for values in inputs(trace, seed, 6):
        with contextlib.suppress(TooLarge):
            model = Model(values)
            if all(map(model, fact.hypotheses)):
                assert model(fact.claim), seed
                met += 1
    return met


@pytest.mark.parametrize("name", RULES)
def test_a_rule_makes_true_facts(name):
    (write, rule), met = RULES[name], 0
    for seed in seeds(15 if name == "identity" else 60):
        trace = written(seed, write).trace()
        with contextlib.suppress(RuleError):
            met += sum(uses(fact, trace, seed) for fact in rule(*map(normal, trace.results)))
    assert met > 30


def is_defined(term, model):
    return all(model(simplify(condition.claim)) for condition in conditions(term))


def edges(w):
    """Tests of a position against the ends of its range, in a sum and in a sequence."""
    n = w.one_of(w.count, lambda: w.s.len)

    def element(k):
        side, end = w.random.choice([k, -k, 2 * k, n - k]), w.random.choice([0, n, -n]) + w.random.randint(-1, 1)
        return where(w.random.choice([side < end, side <= end, side == end, side > end]), 1, 2)

    return sum_over(n, element) + w.one_of(lambda: flatten(w.s, sequence(n, element)), lambda: 0) * w.p


def idle_divisors(w):
    """A divisor or a logarithm under a loop or a guard that may never reach it, beside what would cancel it."""
    n, m, u = w.count(), w.count(), w.real(0)

    def idle(value):
        return w.one_of(
            lambda: sum_over(w.random.choice([n, m, n - 1, [n, m]]), lambda _: value),
            lambda: where(w.random.choice([n >= 1, u > 0]), value, w.real(0)),
        )

    def part():
        return w.random.choice([u / n, u / m, 1 / u, n, m, u, log(u), log(u) / n, -log(u), 1 / (n * m)])

    value = w.one_of(lambda: idle(part()), lambda: idle(idle(part()) * part())) * w.one_of(
        lambda: 1.0, lambda: idle(part())
    )
    return w.random.choice([value, exp(value), exp(value) * part()])


def cancelling_sums(w):
    """A sum that is divided by itself, under its own loop or outside it, and a logarithm of a reciprocal."""
    n, u, term = w.count(), w.real(0), w.bound(lambda: where(w.truth(0), w.real(0), 0.0))
    whole = sum_over(n, term)

    def element(k):
        return Expr(apply(whole.term.args[1], k.term))

    within, outside = sum_over(n, lambda k: element(k) / whole), whole * (u / whole)
    return w.random.choice([within, outside, log(exp(u) / whole)]) * w.random.choice([2.0, u])


def angles(w):
    u, v = w.real(1), where(w.truth(0), w.real(0), w.real(0))
    return w.random.choice([sin, cos])(w.random.choice([u + v, u - 2 * v, -v]))


CHANGES = {
    "pruned": (pruned, False),
    "pruned where defined": (lambda term: pruned(term, True), True),
    "tidy": (lambda term: Expander().tidy(term), False),
    "tidy where defined": (lambda term: Expander(defined=True).tidy(term), True),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_of_form_keeps_the_value(name):
    (change, only_where_defined), compared = CHANGES[name], 0
    for seed in seeds(330):
        write = (lambda w: w.real(3), edges, idle_divisors, cancelling_sums, angles)[seed % 5]
        trace = written(seed, write).trace()
        before = normal(trace.results[0])
        with contextlib.suppress(RuleError, TooLarge):
            after = change(before)
            for model in map(Model, inputs(trace, seed, 5) if after is not before else []):
                if not only_where_defined or is_defined(trace.results[0], model):
                    assert model(equal(before, after)), seed
                    compared += 1
    assert compared > 10


def test_multiplying_out_keeps_the_derivative():
    """The law of a gradient multiplies out both before and after it differentiates."""

    def write(w):
        n, total = w.count(), sum_over(w.x.shape, w.x.__getitem__)
        count, curve = w.random.choice([n, n - 1, w.count()]), w.random.choice([sin, exp, tanh])
        return sum_over(count, lambda _: curve(total / w.random.choice([n, count])))

    tidy, steep = Expander(defined=True).tidy, 0
    for seed in seeds(40):
        trace = written(seed, write).trace()
        x, term = trace.variables[0], normal(trace.results[0])
        for values in inputs(trace, seed, 6):
            model = Model(values)
            for place in list(points(values[x].extent))[-1:]:
                derivative = Derivative(x, [make(Kind.LIST, INDEX, tuple(map(const, place)))])
                with contextlib.suppress(TooLarge):
                    if is_defined(trace.results[0], model):
                        assert model(equal(derivative(term), tidy(derivative(tidy(term))))), seed
                        steep += model(derivative(term)) != 0
    assert steep > 10


def summand(w, loops):
    """A monomial over these loops, written by a writer that then forgets them."""
    parts = w.bound(lambda: (w.truth(0), w.real(1)))(*[Expr(loop.point) for loop in loops])
    guard, factor = (normal(part.term) for part in parts)
    return Monomial(Fraction(w.random.randint(1, 3)), tuple(loops), (guard,)[: w.random.randint(0, 1)], ((factor, 1),))


def loop_over(domain):
    return SumLoop.over(normal(domain.term))


def reindexings(w):
    """Maps that are bijections on some inputs and not on others."""
    n, m, c = w.count(), w.count(), w.integer(1)
    one, two, box = loop_over(n), loop_over(m), loop_over(w.x.shape)
    new, newer, flat, other = loop_over(w.count()), loop_over(m), loop_over(n * m), loop_over(w.s)
    k, j, i, u, v, f, o = (Expr(loop.point) for loop in (one, two, box, new, newer, flat, other))
    triangle = loop_over(k)
    return w.random.choice(
        [
            ([one], [new], [k + c], [u - c]),
            ([one], [new], [n - 1 - k], [n - 1 - u]),
            ([one], [new], [k // 2], [2 * u]),
            ([one], [new], [2 * k], [u // 2]),
            ([one], [], [], [c]),
            ([], [new], [c], []),
            ([one, two], [newer, new], [j, k], [u, v]),
            ([one, triangle], [newer, new], [Expr(triangle.point), k], [u, v]),
            ([one, two], [flat], [k * m + j], [f // m, f % m]),
            ([box], [other], [i + w.t], [o - w.t]),
            ([box], [other], [i % w.s], [o]),
            ([box], [], [], [w.index(1)]),
            ([box], [new], [i[0]], [0 * w.x.shape + u]),
        ]
    )


def drawn_fact(seed, draw):
    """`draw` runs inside a definition, since it may call others."""
    made = []
    trace = written(seed, lambda w: made.append(draw(w)) or 0).trace()
    return made[0], trace, seed


def test_reindexing_keeps_a_sum():
    def draw(w):
        old, new, *maps = reindexings(w)
        return sums.reindexing(summand(w, old), new, *[[normal(point.term) for point in each] for each in maps])[1]

    assert sum(uses(*drawn_fact(seed, draw)) for seed in seeds(200)) > 400


def test_cancellation_needs_the_terms_to_cancel():
    def draw(w):
        m = summand(w, [loop_over(w.count()), loop_over(w.x.shape)][: w.random.randint(1, 2)])
        guards = summand(w, m.loops).guards
        return sums.cancellation([m, Monomial(-w.random.choice([m.coefficient, 2]), m.loops, guards, m.powers)])

    assert sum(uses(*drawn_fact(seed, draw)) for seed in seeds(60)) > 100


def test_what_holds_of_any_point_holds_of_all():
    def draw(w):
        loop = loop_over(w.count())
        bound, k = normal(w.integer(1).term), Expr(loop.variable)
        placed = conjuncts(inside(loop.variable, loop.domain))
        assumed = w.random.choice([Expr(loop.domain) <= Expr(bound), k < Expr(bound)])
        fact = facts.decide([*placed, normal(assumed.term)], normal((k < Expr(bound)).term))
        with contextlib.suppress(RuleError):  # it must refuse the second, which is about the point
            return sums.generalised(fact, loop)

    drawn = [drawn_fact(seed, lambda w: [draw(w)]) for seed in seeds(40)]
    assert sum(uses(made[0], trace, seed) for made, trace, seed in drawn if made[0]) > 30


def test_a_derivative_is_the_limit_of_difference_quotients():
    step, steep = Fraction(1, 10**25), 0
    for seed in seeds(80):
        trace = written(seed, lambda w: sum_over(w.x.shape, w.bound(lambda: w.real(3)))).trace()
        x, term = trace.variables[0], normal(trace.results[0])
        for values in inputs(trace, seed, 4):
            whole, model = values[x], Model(values)
            for place in list(points(whole.extent))[-1:]:
                derivative = Derivative(x, [make(Kind.LIST, INDEX, tuple(map(const, place)))])

                def moved(change, whole=whole, place=place, values=values, x=x):
                    return Model(values | {x: Lazy(whole.extent, lambda i: whole[i] + change * (i == place))})

                with contextlib.suppress(TooLarge):
                    if all(is_defined(trace.results[0], moved(change)) for change in (0, step, -step)) and all(
                        model(normal(claim)) for claim in kinks(derivative, term)
                    ):
                        slope = model(derivative(term))
                        for change in (step, -step):
                            assert abs((moved(change)(term) - model(term)) / change - slope) < 1e-9, seed
                        steep += slope != 0
    assert steep > 10
