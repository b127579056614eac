"""What a kernel keeps as it reads a row once: the running state of online softmax, and of Welford's variance."""

from opsem.spec.definitions import abstraction
from opsem.spec.parameters import Nat, Real, Row
from opsem.spec.primitives import exp, maximum, recurse, require


@abstraction
def online_peak(row: Row, n: Nat) -> Real:
    """The shift after n elements: the largest so far. It starts as the first element."""
    require((row.len >= 1) & (n <= row.len), "the row is not empty, and has that many elements")
    return recurse(n, row[0], lambda k, peak: maximum(peak, row[k]))


@abstraction
def online_mass(row: Row, n: Nat) -> Real:
    """The denominator after n elements. Each step scales the old one to the new shift, and adds the new element."""
    require((row.len >= 1) & (n <= row.len), "the row is not empty, and has that many elements")

    def step(k: Nat, mass: Real) -> Real:
        old, new = online_peak(row, k), online_peak(row, k + 1)
        return mass * exp(old - new) + exp(row[k] - new)

    return recurse(n, 0.0, step)


@abstraction
def welford_mean(row: Row, n: Nat) -> Real:
    """The mean after n elements. Each element moves it by its share of the difference."""
    require(n <= row.len, "the row has that many elements")
    return recurse(n, 0.0, lambda k, mean: mean + (row[k] - mean) / (k + 1))


@abstraction
def welford_squares(row: Row, n: Nat) -> Real:
    """The sum of squares after n elements. Each adds its difference from the old mean times that from the new."""
    require(n <= row.len, "the row has that many elements")
    return recurse(
        n, 0.0, lambda k, sofar: sofar + (row[k] - welford_mean(row, k)) * (row[k] - welford_mean(row, k + 1))
    )
