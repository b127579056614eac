"""Loops over blocks, with a state of one part or of several."""

import math

from kernel_claims.formulas import (
    by_softmax,
    ceil_div,
    sum_of,
    tiled,
    weighted_mean,
)
from opsem import ops
from opsem.spec import (
    Bool,
    Nat,
    Real,
    Row,
    Tensor,
    exp,
    log,
    max_over,
    maximum,
    minimum,
    product_over,
    recurse,
    require,
    sequence,
    sqrt,
    sum_over,
    tensor,
    theorem,
    where,
)


def online_step(s, v):
    def step(k, state):
        top = maximum(state[0], s[k])
        old, new = exp(state[0] - top), exp(s[k] - top)
        return [top, state[1] * old + new, state[2] * old + new * v[k]]

    return step


@theorem
def flash_row(s: Tensor, v: Tensor) -> Bool:
    n, wanted = weighted_mean(s, v)
    last = recurse(n, [s[0], 0.0, 0.0], online_step(s, v))
    return last[2] / last[1] == wanted


@theorem
def flash_row_from_minus_infinity(s: Tensor, v: Tensor) -> Bool:
    n, wanted = weighted_mean(s, v)
    last = recurse(n, [-math.inf, 0.0, 0.0], online_step(s, v))
    return last[2] / last[1] == wanted


@theorem
def flash_row_normalised_at_each_step(s: Tensor, v: Tensor) -> Bool:
    n, wanted = weighted_mean(s, v)

    def step(k, state):
        top = maximum(state[0], s[k])
        mass = state[1] * exp(state[0] - top) + exp(s[k] - top)
        return [top, mass, (state[2] * state[1] * exp(state[0] - top) + exp(s[k] - top) * v[k]) / mass]

    return recurse(n, [s[0], 0.0, 0.0], step)[2] == wanted


@theorem
def flash_row_after_its_first_key(s: Tensor, v: Tensor) -> Bool:
    n, wanted = weighted_mean(s, v)
    last = recurse(n - 1, [s[0], 1.0, v[0]], lambda k, state: online_step(s, v)(k + 1, state))
    return last[2] / last[1] == wanted


def block_step(score, value, size, n=None):
    def step(t, state):
        def lane(j, term, other):
            return term(t * size + j) if n is None else where(t * size + j < n, term(t * size + j), other)

        top = maximum(state[0], max_over(size, lambda j: lane(j, score, -math.inf)))
        old = exp(state[0] - top)
        mass = sum_over(size, lambda j: exp(lane(j, score, -math.inf) - top))
        part = sum_over(size, lambda j: exp(lane(j, score, -math.inf) - top) * lane(j, value, 0.0))
        return [top, state[1] * old + mass, state[2] * old + part]

    return step


@theorem
def flash_in_blocks(s: Tensor, v: Tensor, blocks: Nat, size: Nat) -> Bool:
    n, wanted = weighted_mean(s, v)
    require(n == blocks * size)
    last = recurse(blocks, [s[0], 0.0, 0.0], block_step(s.__getitem__, v.__getitem__, size))
    return last[2] / last[1] == wanted


@theorem
def flash_in_masked_blocks(s: Tensor, v: Tensor, size: Nat) -> Bool:
    n, wanted = weighted_mean(s, v)
    require(size >= 1)
    last = recurse(ceil_div(n, size), [-math.inf, 0.0, 0.0], block_step(s.__getitem__, v.__getitem__, size, n))
    return last[2] / last[1] == wanted


@theorem
def flash_is_attention(q: Tensor, k: Tensor, v: Tensor, scale: Real) -> Bool:
    (m, d), (n, _), (_, e) = q.dims(2), k.dims(2), v.dims(2)
    require((k.shape[1] == d) & (v.shape[0] == n) & (n >= 1))

    def entry(i):
        s = sequence(n, lambda t: sum_over(d, lambda c: q[i[0], c] * k[t, c]) * scale)
        last = recurse(n, [s[0], 0.0, 0.0], online_step(s, sequence(n, lambda t: v[t, i[1]])))
        return last[2] / last[1]

    return tensor([m, e], entry) == ops.attention(q, k, v, False, scale=scale)


@theorem
def online_logsumexp(x: Tensor) -> Bool:
    (n,) = x.dims(1)
    require(n >= 1)
    last = recurse(n, [x[0], 0.0, 0.0], online_step(x, x))
    return last[0] + log(last[1]) == ops.logsumexp(x, 0)[()]


@theorem
def online_softmax_in_blocks(x: Tensor, size: Nat) -> Bool:
    (n,) = x.dims(1)
    require((n >= 1) & (size >= 1))
    last = recurse(ceil_div(n, size), [-math.inf, 0.0, 0.0], block_step(x.__getitem__, x.__getitem__, size, n))
    return tensor([n], lambda i: exp(x[i] - last[0]) / last[1]) == ops.softmax(x, 0)


def in_lanes(n, size, term):
    """A total for each lane, added up at the end."""

    def lane(j):
        return recurse(ceil_div(n, size), 0.0, lambda t, acc: acc + where(t * size + j < n, term(t * size + j), 0.0))

    return sum_over(size, lane)


@theorem
def layer_norm_in_blocks(x: Tensor, w: Tensor, b: Tensor, eps: Real, size: Nat) -> Bool:
    (rows, n), _, _ = x.dims(2), w.dims(1), b.dims(1)
    require((w.shape[0] == n) & (b.shape[0] == n) & (n >= 1) & (size >= 1) & (eps > 0))

    def entry(i):
        mean = in_lanes(n, size, lambda k: x[i[0], k]) / n
        variance = in_lanes(n, size, lambda k: (x[i[0], k] - mean) * (x[i[0], k] - mean)) / n
        return (x[i] - mean) * (1 / sqrt(variance + eps)) * w[i[1]] + b[i[1]]

    return tensor([rows, n], entry) == ops.layer_norm(x, w, b, eps)


@theorem
def rms_norm_in_blocks_of_128(x: Tensor, w: Tensor, eps: Real) -> Bool:
    (rows, n), _ = x.dims(2), w.dims(1)
    require((w.shape[0] == n) & (n >= 1) & (eps > 0))

    def entry(i):
        return x[i] / sqrt(in_lanes(n, 128, lambda k: x[i[0], k] * x[i[0], k]) / n + eps) * w[i[1]]

    return tensor([rows, n], entry) == ops.rms_norm(x, w, eps)


@theorem
def tiled_matmul(a: Tensor, b: Tensor, size: Nat) -> Bool:
    return tiled(a, b, size, lambda n: ceil_div(n, size)) == ops.matmul(a, b)


@theorem
def maximum_in_blocks(x: Tensor, size: Nat) -> Bool:
    (n,) = x.dims(1)
    require((n >= 1) & (size >= 1))
    last = recurse(ceil_div(n, size), [-math.inf, 0.0, 0.0], block_step(x.__getitem__, x.__getitem__, size, n))
    return last[0] == ops.max_axis(x, 0)[()]


@theorem
def running_mean(x: Tensor) -> Bool:
    (n,) = x.dims(1)
    require(n >= 1)
    return recurse(n, 0.0, lambda k, mean: mean + (x[k] - mean) / (k + 1)) == ops.mean_axis(x, 0)[()]


@theorem
def kahan_sum(x: Tensor) -> Bool:
    (n,) = x.dims(1)

    def step(k, state):
        y = x[k] - state[1]
        return [state[0] + y, (state[0] + y - state[0]) - y]

    return recurse(n, [0.0, 0.0], step)[0] == ops.sum_axis(x, 0)[()]


@theorem
def flash_rows(s: Row, v: Row) -> Bool:
    require((s.len == v.len) & (s.len >= 1))

    def step(k, state):
        m = maximum(state[0], s[k])
        return [m, exp(state[0] - m) * state[1] + exp(s[k] - m), exp(state[0] - m) * state[2] + v[k] * exp(s[k] - m)]

    state = recurse(s.len, [s[0], 0.0, 0.0], step)
    return state[2] / state[1] == sum_over(s.len, lambda k: exp(s[k]) * v[k]) / sum_over(s.len, lambda k: exp(s[k]))


@theorem
def flash_invariant(s: Row, v: Row, n: Nat) -> Bool:
    require((s.len == v.len) & (s.len >= n) & (n >= 1))

    def step(k, state):
        m = maximum(state[0], s[k])
        return [m, exp(state[0] - m) * state[1] + exp(s[k] - m), exp(state[0] - m) * state[2] + v[k] * exp(s[k] - m)]

    state = recurse(n, [s[0], 0.0, 0.0], step)
    top = max_over(n, lambda k: s[k])
    return (
        (state[0] == top)
        & (state[1] == sum_over(n, lambda k: exp(s[k] - top)))
        & (state[2] == sum_over(n, lambda k: exp(s[k] - top) * v[k]))
    )


@theorem
def flash_by_branch(s: Tensor, v: Tensor) -> Bool:
    n, wanted = by_softmax(s, v)

    def step(k, state):
        return where(
            s[k] > state[0],
            [s[k], state[1] * exp(state[0] - s[k]) + 1, state[2] * exp(state[0] - s[k]) + v[k]],
            [state[0], state[1] + exp(s[k] - state[0]), state[2] + exp(s[k] - state[0]) * v[k]],
        )

    state = recurse(n, [s[0], 0.0, 0.0], step)
    return state[2] / state[1] == wanted


@theorem
def flash_where_max(s: Tensor, v: Tensor) -> Bool:
    n, wanted = by_softmax(s, v)

    def step(k, state):
        m = where(s[k] > state[0], s[k], state[0])
        return [m, exp(state[0] - m) * state[1] + exp(s[k] - m), exp(state[0] - m) * state[2] + v[k] * exp(s[k] - m)]

    state = recurse(n, [-1e30, 0.0, 0.0], step)
    return state[2] * (1 / state[1]) == wanted


@theorem
def flash_with_lse(s: Tensor, v: Tensor) -> Bool:
    n, wanted = by_softmax(s, v)

    def step(k, state):
        lse = log(exp(state[0]) + exp(s[k + 1]))
        return [lse, state[1] * exp(state[0] - lse) + v[k + 1] * exp(s[k + 1] - lse)]

    return recurse(n - 1, [s[0], v[0]], step)[1] == wanted


@theorem
def flash_vector_state(s: Tensor, v: Tensor) -> Bool:
    (n,), (_, d) = s.dims(1), v.dims(2)
    require((v.shape[0] == n) & (n >= 1))

    def step(k, state):
        m = maximum(state[0], s[k])
        a, p = exp(state[0] - m), exp(s[k] - m)
        return sequence(
            d + 2, lambda c: where(c == 0, m, where(c == 1, state[1] * a + p, state[c] * a + p * v[k, c - 2]))
        )

    state = recurse(n, sequence(d + 2, lambda c: where(c == 0, s[0], 0.0)), step)
    return tensor([d], lambda i: state[i[0] + 2] / state[1]) == ops.mtv(v, ops.softmax(s, 0))


@theorem
def causal_flash(q: Tensor, k: Tensor, v: Tensor) -> Bool:
    (n, d), _, (_, e) = q.dims(2), k.dims(2), v.dims(2)
    require((k.shape == q.shape) & (v.shape[0] == n) & (n >= 1) & (d >= 1))

    def entry(i):
        def score(t):
            return sum_over(d, lambda c: q[i[0], c] * k[t, c]) / sqrt(d)

        def step(t, state):
            m = maximum(state[0], score(t))
            return [
                m,
                state[1] * exp(state[0] - m) + exp(score(t) - m),
                state[2] * exp(state[0] - m) + exp(score(t) - m) * v[t, i[1]],
            ]

        state = recurse(i[0] + 1, [score(0), 0.0, 0.0], step)
        return state[2] / state[1]

    return tensor([n, e], entry) == ops.attention(q, k, v, True)


@theorem
def flash_two_level(s: Tensor, v: Tensor, size: Nat) -> Bool:
    n, wanted = by_softmax(s, v)
    require(size >= 1)
    require(n % size == 0)

    def step(t, state):
        mb = max_over(size, lambda j: s[t * size + j])
        lb = sum_over(size, lambda j: exp(s[t * size + j] - mb))
        ob = sum_over(size, lambda j: exp(s[t * size + j] - mb) * v[t * size + j])
        m = maximum(state[0], mb)
        mass = exp(state[0] - m) * state[1] + exp(mb - m) * lb
        return [m, mass, (state[1] * exp(state[0] - m) * state[2] + exp(mb - m) * ob) / mass]

    return recurse(n // size, [-math.inf, 0.0, 0.0], step)[2] == wanted


@theorem
def flash_ragged_last_block(s: Tensor, v: Tensor, size: Nat) -> Bool:
    n, wanted = by_softmax(s, v)
    require(size >= 1)

    def step(t, state):
        w = minimum(size, n - t * size)
        m = maximum(state[0], max_over(w, lambda j: s[t * size + j]))
        return [
            m,
            state[1] * exp(state[0] - m) + sum_over(w, lambda j: exp(s[t * size + j] - m)),
            state[2] * exp(state[0] - m) + sum_over(w, lambda j: exp(s[t * size + j] - m) * v[t * size + j]),
        ]

    state = recurse(ceil_div(n, size), [s[0], 0.0, 0.0], step)
    return state[2] / state[1] == wanted


@theorem
def three_recursions(s: Tensor, v: Tensor) -> Bool:
    n, wanted = by_softmax(s, v)

    def top(k):
        return recurse(k, s[0], lambda t, m: maximum(m, s[t]))

    mass = recurse(n, 0.0, lambda t, mass: mass * exp(top(t) - top(t + 1)) + exp(s[t] - top(t + 1)))
    o = recurse(n, 0.0, lambda t, o: o * exp(top(t) - top(t + 1)) + exp(s[t] - top(t + 1)) * v[t])
    return o / mass == wanted


@theorem
def welford(x: Tensor) -> Bool:
    (n,) = x.dims(1)
    require(n >= 1)

    def step(k, state):
        count = state[0] + 1
        mean = state[1] + (x[k] - state[1]) / count
        return [count, mean, state[2] + (x[k] - state[1]) * (x[k] - mean)]

    state = recurse(n, [0.0, 0.0, 0.0], step)
    mu = sum_of(x) / n
    return (state[1] == mu) & (state[2] == sum_over(n, lambda k: (x[k] - mu) ** 2))


@theorem
def linear_attention(q: Tensor, k: Tensor, v: Tensor, t: Nat) -> Bool:
    (n, d), _, _ = q.dims(2), k.dims(2), v.dims(1)
    require((k.shape == q.shape) & (v.shape[0] == n) & (t < n))
    state = recurse(
        t + 1, sequence(d, lambda c: 0.0), lambda j, state: sequence(d, lambda c: state[c] + k[j, c] * v[j])
    )
    return sum_over(d, lambda c: q[t, c] * state[c]) == sum_over(
        t + 1, lambda j: sum_over(d, lambda c: q[t, c] * k[j, c]) * v[j]
    )


@theorem
def gated_scan(a: Tensor, x: Tensor) -> Bool:
    (n,) = x.dims(1)
    require(a.shape == x.shape)

    def run(k):
        return sum_over(k, lambda j: a[j])

    return recurse(n, 0.0, lambda t, h: exp(a[t]) * h + x[t]) == sum_over(n, lambda t: exp(run(n) - run(t + 1)) * x[t])


@theorem
def pointer_loop(x: Tensor, step: Nat, n: Nat) -> Bool:
    (size,) = x.dims(1)
    require((step >= 1) & (n * step <= size))

    def where_at(t):
        return recurse(t, 0, lambda _, p: p + step)

    return recurse(n, 0.0, lambda t, acc: acc + x[where_at(t)]) == sum_over(n, lambda t: x[t * step])


@theorem
def nested_loops_matmul(a: Tensor, b: Tensor, size: Nat) -> Bool:
    (m, n), (_, p) = a.dims(2), b.dims(2)
    require((b.shape[0] == n) & (size >= 1))
    require(n % size == 0)
    return tensor(
        [m, p],
        lambda i: recurse(
            n // size,
            0.0,
            lambda t, acc: recurse(size, acc, lambda j, c: c + a[i[0], t * size + j] * b[t * size + j, i[1]]),
        ),
    ) == ops.matmul(a, b)


@theorem
def softmax_one_block(x: Tensor, size: Nat) -> Bool:
    r, n = x.dims(2)
    require((n >= 1) & (size >= n))

    def entry(i):
        def lane(j):
            return where(j < n, x[i[0], j], -math.inf)

        top = max_over(size, lane)
        return exp(lane(i[1]) - top) / sum_over(size, lambda j: exp(lane(j) - top))

    return tensor([r, n], entry) == ops.softmax(x, 1)


@theorem
def max_per_lane(x: Tensor, size: Nat) -> Bool:
    (n,) = x.dims(1)
    require((n >= 1) & (size >= 1))
    return (
        max_over(
            size,
            lambda j: recurse(
                ceil_div(n, size), x[0], lambda t, m: maximum(m, where(t * size + j < n, x[t * size + j], -math.inf))
            ),
        )
        == ops.max_axis(x, 0)[()]
    )


@theorem
def product_loop(x: Tensor) -> Bool:
    (n,) = x.dims(1)
    return recurse(n, [1.0, 0.0], lambda k, state: [state[0] * x[k], state[1] + x[k]])[0] == product_over(
        n, lambda k: x[k]
    )


@theorem
def flash_two_with_scale(q: Tensor, k: Tensor, v: Tensor, size: Nat, scale: Real) -> Bool:
    (m, d), (n, _), (_, e) = q.dims(2), k.dims(2), v.dims(2)
    require((k.shape[1] == d) & (v.shape[0] == n) & (n >= 1) & (size >= 1))
    require(n % size == 0)

    def entry(i):
        def s(t):
            return scale * sum_over(d, lambda c: q[i[0], c] * k[t, c])

        def step(t, state):
            top = maximum(state[0], max_over(size, lambda j: s(t * size + j)))
            alpha = exp(state[0] - top)
            return [
                top,
                alpha * state[1] + sum_over(size, lambda j: exp(s(t * size + j) - top)),
                alpha * state[2] + sum_over(size, lambda j: exp(s(t * size + j) - top) * v[t * size + j, i[1]]),
            ]

        state = recurse(n // size, [-math.inf, 0.0, 0.0], step)
        return state[2] / state[1]

    return tensor([m, e], entry) == ops.attention(q, k, v, False, scale=scale)


@theorem
def flash_mass_starts_at_one(s: Row, v: Row) -> Bool:
    require((s.len == v.len) & (s.len >= 1))

    def step(k, state):
        top = maximum(state[0], s[k])
        a = exp(state[0] - top)
        p = exp(s[k] - top)
        return [top, state[1] * a + p, state[2] * a + p * v[k]]

    state = recurse(s.len, [-math.inf, 1.0, 0.0], step)
    top = max_over(s.len, lambda k: s[k])
    return state[2] / state[1] == sum_over(s.len, lambda k: exp(s[k] - top) * v[k]) / sum_over(
        s.len, lambda k: exp(s[k] - top)
    )


@theorem
def online_normaliser_by_ratio(s: Row, v: Row) -> Bool:
    require((s.len == v.len) & (s.len >= 1))

    def step(k, state):
        top = maximum(state[0], s[k])
        d = state[1] * exp(state[0] - top) + exp(s[k] - top)
        return [top, d, state[2] * (state[1] * exp(state[0] - top) / d) + exp(s[k] - top) / d * v[k]]

    return recurse(s.len, [s[0], 0.0, 0.0], step)[2] == sum_over(
        s.len, lambda k: exp(s[k]) / sum_over(s.len, lambda j: exp(s[j])) * v[k]
    )
