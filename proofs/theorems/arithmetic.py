"""Integers: multiples, digits and partial sums."""

from opsem.spec import Bool, Int, Nat, Real, Shape, exp, implies, induction, log, require, sum_over, theorem, use, where


@theorem
def multiple_order(c: Int, d: Int) -> Bool:
    """How c·d compares with d. The prover turns to this wherever unknowns are multiplied."""
    positive = implies(c >= 1, c * d >= d) & implies(c <= -1, c * d <= -d)
    negative = implies(c >= 1, c * d <= d) & implies(c <= -1, c * d >= -d)
    exact = implies((c == 0) | (d == 0), c * d == 0) & implies(c == 1, c * d == d) & implies(c == -1, c * d == -d)
    return implies(d >= 0, positive) & implies(d <= 0, negative) & exact


@theorem
def multiple_at_least(c: Int, d: Int) -> Bool:
    """A positive multiple of a natural is no less than it."""
    require((c >= 1) & (d >= 0))
    return c * d >= d


@theorem
def quotient_unique(j: Int, d: Int, q: Int) -> Bool:
    """What leaves a remainder in range is the quotient."""
    require((0 <= j - q * d) & (j - q * d < d))
    return (j // d == q) & (j % d == j - q * d)


@theorem
def quotient_inside(j: Int, d: Int, n: Int) -> Bool:
    """The quotient of a natural is a natural, and is below n if the natural is below n·d."""
    require((j >= 0) & (d >= 1))
    return (j // d >= 0) & implies(j < n * d, j // d < n)


@theorem
def product_sign(a: Real, b: Real) -> Bool:
    """Products and quotients keep a sign."""
    require((a >= 0) & (b >= 0))
    return (a * b >= 0) & implies(b > 0, (a / b >= 0) & implies(a > 0, (a * b > 0) & (a / b > 0)))


@theorem
def square_sign(a: Real) -> Bool:
    """A square is not negative."""
    return a * a >= 0


@theorem
def log_undoes_exp(a: Real) -> Bool:
    """The logarithm undoes the exponential."""
    return log(exp(a)) == a


@theorem
def remainder_digits(j: Int, n: Int, m: Int) -> Bool:
    """A remainder by m·n has two digits."""
    require((n >= 1) & (m >= 1))
    return j % (m * n) == j // n % m * n + j % n


@theorem
def prefix_sum_bound(terms: Shape, k: Nat) -> Bool:
    """A partial sum of naturals lies between 0 and the whole sum."""
    require(k < terms.len)
    induction(terms.len + k)
    use(implies(k >= 1, prefix_sum_bound(terms, k - 1)), prefix_sum_bound(terms[:-1], k))
    so_far = sum_over(k, lambda m: terms[m])
    return (0 <= so_far) & (so_far + terms[k] <= sum_over(terms.len, lambda m: terms[m]))


@theorem
def power_step(base: Real, n: Nat) -> Bool:
    """One factor more."""
    return base**n == where(n == 0, 1, base ** (n - 1) * base)


@theorem
def power_of_one(one: Real, n: Nat) -> Bool:
    """Every power of 1 is 1."""
    require(one == 1)
    return one**n == 1


@theorem
def growth_step(u: Real, value: Real, start: Real, factor: Real, next_factor: Real) -> Bool:
    """What is within a factor of its start, and grows by a share u, is within 1 + u times that factor."""
    require((u >= 0) & (value <= factor * start) & (next_factor == factor * (1 + u)))
    return u * value <= next_factor * start - factor * start


@theorem
def clear_divisor(a: Real, b: Real, d: Real) -> Bool:
    """Multiplying by a divisor keeps 0, and by a positive one keeps the sign."""
    require(d != 0)
    return ((a + b / d == 0) == (a * d + b == 0)) & implies(d > 0, (a + b / d >= 0) == (a * d + b >= 0))
