"""The identities that fast kernels rest on."""

from opsem.proofs.theorems.positions import is_in
from opsem.spec import (
    Bool,
    Index,
    Int,
    Nat,
    Real,
    Row,
    Tensor,
    axis_of,
    broadcastable,
    exp,
    have,
    implies,
    induction,
    max_over,
    maximum,
    remove,
    require,
    sequence,
    setd,
    sum_over,
    tensor,
    theorem,
    unfolding,
    use,
)
from opsem.spec.operators.linear import matmul
from opsem.spec.operators.reductions import cumsum, sum_axis
from opsem.spec.operators.softmax import softmax
from opsem.spec.operators.splits import split_every
from opsem.spec.theory.shapes import nonempty_axis
from opsem.spec.theory.streams import online_mass, online_peak, welford_mean, welford_squares


def _line(x: Tensor, a: Int, i: Index) -> Row:
    return sequence(x.shape[a], lambda k: x[setd(i, a, k)])


@theorem
def softmax_shift(x: Tensor, shift: Tensor, axis: Int) -> Bool:
    """Softmax ignores a shift, which may differ from line to line."""
    a = nonempty_axis(x, axis)
    require(shift.shape == remove(x.shape, a))
    return softmax(tensor(x.shape, lambda i: x[i] + shift[remove(i, a)]), axis) == softmax(x, axis)


@theorem
def softmax_sums_to_one(x: Tensor, axis: Int) -> Bool:
    """Each line of a softmax sums to 1."""
    return sum_axis(softmax(x, axis), axis) == tensor(remove(x.shape, nonempty_axis(x, axis)), lambda _: 1.0)


@theorem
def online_peak_is_maximum(row: Row, n: Nat) -> Bool:
    """The shift is an element, and no element so far is above it. So no exponential overflows."""
    require((1 <= n) & (n <= row.len))
    unfolding(online_peak)
    induction(n)
    use(implies(n >= 2, online_peak_is_maximum(row, n - 1)))
    have(online_peak(row, 0) == row[0])
    have(online_peak(row, n) == maximum(online_peak(row, n - 1), row[n - 1]))
    return online_peak(row, n) == max_over(n, lambda k: row[k])


@theorem
def online_mass_step(row: Row, n: Nat) -> Bool:
    """Without the shifts, a step adds one exponential."""
    require(n < row.len)
    unfolding(online_mass)
    old, new = online_peak(row, n), online_peak(row, n + 1)
    mass, stepped = online_mass(row, n), online_mass(row, n) * exp(old - new) + exp(row[n] - new)
    have(online_mass(row, n + 1) == stepped)
    have(stepped * exp(new) == mass * exp(old) + exp(row[n]))
    return online_mass(row, n + 1) * exp(new) == mass * exp(old) + exp(row[n])


@theorem
def online_mass_sum(row: Row, n: Nat) -> Bool:
    """At every step, the denominator is the sum of the exponentials so far, under the present shift."""
    require((row.len >= 1) & (n <= row.len))
    induction(n)
    unfolding(online_mass)
    use(implies(n >= 1, online_mass_step(row, n - 1) & online_mass_sum(row, n - 1)))
    return online_mass(row, n) * exp(online_peak(row, n)) == sum_over(n, lambda k: exp(row[k]))


@theorem
def online_softmax(x: Tensor, axis: Int, i: Index) -> Bool:
    """The online recurrence gives softmax."""
    a = nonempty_axis(x, axis)
    require(is_in(i, x.shape))
    row = _line(x, a, i)
    use(online_mass_sum(row, row.len))
    return softmax(x, axis)[i] == exp(x[i] - online_peak(row, row.len)) / online_mass(row, row.len)


@theorem
def split_k_matmul(a: Tensor, b: Tensor, size: Int) -> Bool:
    """The products of slices of the inner axis add up to the matrix product. The last slice may be shorter."""
    require((a.rank >= 2) & (b.rank >= 2) & (size >= 1))
    require((a.shape[-1] == b.shape[-2]) & broadcastable(a.shape[:-2], b.shape[:-2]))
    columns, rows = split_every(a, size, -1), split_every(b, size, -2)
    whole = matmul(a, b)
    return whole == tensor(whole.shape, lambda i: sum_over(columns.len, lambda s: matmul(columns[s], rows[s])[i]))


@theorem
def welford_algebra(n: Nat, x: Real, old: Real, new: Real) -> Bool:
    """What Welford's update does to n·mean, and to n·mean²."""
    require(new == old + (x - old) / (n + 1))
    have((n + 1) * new == n * old + x)
    return ((n + 1) * new == n * old + x) & ((x - old) * (x - new) + (n + 1) * new * new == n * old * old + x**2)


@theorem
def welford_step(row: Row, n: Nat) -> Bool:
    """One element more."""
    require(n < row.len)
    unfolding(welford_mean, welford_squares)
    old, new = welford_mean(row, n), welford_mean(row, n + 1)
    have(welford_squares(row, n + 1) == welford_squares(row, n) + (row[n] - old) * (row[n] - new))
    have(new == old + (row[n] - old) / (n + 1))
    use(welford_algebra(n, row[n], old, new))
    squares = welford_squares(row, n + 1) + (n + 1) * new * new == welford_squares(row, n) + n * old * old + row[n] ** 2
    return ((n + 1) * new == n * old + row[n]) & squares


@theorem
def welford_sums(row: Row, n: Nat) -> Bool:
    """At every step, the state holds the sum of the elements so far, and that of their squares."""
    require(n <= row.len)
    induction(n)
    use(implies(n >= 1, welford_step(row, n - 1) & welford_sums(row, n - 1)))
    unfolding(welford_squares)
    mean = welford_mean(row, n)
    squares = welford_squares(row, n) + n * mean * mean
    return (n * mean == sum_over(n, lambda k: row[k])) & (squares == sum_over(n, lambda k: row[k] * row[k]))


@theorem
def variance_from_sums(n: Int, total: Real, squares: Real, mean: Real, spread: Real) -> Bool:
    """The mean and the variance, from the sum of some elements and that of their squares."""
    require((n >= 1) & (n * mean == total) & (spread + n * mean * mean == squares))
    have(mean == total / n)
    return (mean == total / n) & (spread / n == squares / n - (total / n) ** 2)


@theorem
def variance_one_pass(row: Row) -> Bool:
    """Over the reals, the variance is the mean square less the squared mean. In floats that cancels badly."""
    n = row.len
    require(n >= 1)
    mean = sum_over(n, lambda k: row[k]) / n
    return sum_over(n, lambda k: (row[k] - mean) ** 2) / n == sum_over(n, lambda k: row[k] ** 2) / n - mean**2


@theorem
def welford_variance(row: Row) -> Bool:
    """Welford's update gives the mean and the variance."""
    n = row.len
    require(n >= 1)
    total, squares = sum_over(n, lambda k: row[k]), sum_over(n, lambda k: row[k] ** 2)
    mean, spread = welford_mean(row, n), welford_squares(row, n)
    use(welford_sums(row, n), variance_from_sums(n, total, squares, mean, spread), variance_one_pass(row))
    variance = sum_over(n, lambda k: (row[k] - total / n) ** 2) / n
    have(spread / n == variance)
    return (mean == total / n) & (spread / n == variance)


@theorem
def blocked_cumsum(x: Tensor, axis: Int, size: Int) -> Bool:
    """The totals of the earlier blocks, plus the running sum within a block, give the running sum."""
    a = axis_of(x, axis)
    require(size >= 1)

    def element(i: Index) -> Real:
        def block(b: Int, n: Int) -> Real:
            return sum_over(n, lambda t: x[setd(i, a, b * size + t)])

        return sum_over(i[a] // size, lambda b: block(b, size)) + block(i[a] // size, i[a] % size + 1)

    return cumsum(x, axis) == tensor(x.shape, element)
