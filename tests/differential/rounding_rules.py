"""The inequalities behind the rules of docs/rounding.md, over the reals.

a and b are exact, and a + da and b + db are what a kernel holds. Rounding multiplies by 1 + d, with |d| ≤ u.
"""

from opsem.spec import Bool, Real, have, maximum, require, theorem, use


def within(*pairs):
    for error, limit in pairs:
        require(abs(error) <= limit)


@theorem
def sizes_multiply(a: Real, b: Real, most_a: Real, most_b: Real) -> Bool:
    within((a, most_a), (b, most_b))
    return abs(a * b) <= most_a * most_b


@theorem
def addition_rule(a: Real, b: Real, da: Real, db: Real, d: Real, ea: Real, eb: Real, u: Real) -> Bool:
    within((da, ea), (db, eb), (d, u))
    use(sizes_multiply(d, a + da + b + db, u, abs(a) + abs(b) + ea + eb))
    have((a + da + b + db) * (1 + d) - (a + b) == da + db + d * (a + da + b + db))
    return abs((a + da + b + db) * (1 + d) - (a + b)) <= ea + eb + u * (abs(a) + abs(b) + ea + eb)


@theorem
def product_rule(a: Real, b: Real, da: Real, db: Real, ea: Real, eb: Real) -> Bool:
    within((da, ea), (db, eb))
    use(sizes_multiply(a, db, abs(a), eb), sizes_multiply(da, b + db, ea, abs(b) + eb))
    have((a + da) * (b + db) - a * b == a * db + da * (b + db))
    return abs((a + da) * (b + db) - a * b) <= abs(a) * eb + ea * (abs(b) + eb)


@theorem
def quotient_rule(q: Real, off: Real, b: Real, da: Real, db: Real, ea: Real, eb: Real) -> Bool:
    """q is the exact quotient, so that the dividend is q·b, and q + off is the kernel's."""
    within((da, ea), (db, eb))
    require((eb < abs(b)) & ((q + off) * (b + db) == q * b + da))
    use(sizes_multiply(q, db, abs(q), eb), sizes_multiply(abs(off), abs(b) - eb, abs(off), abs(b + db)))
    have(off * (b + db) == da - q * db)
    have(abs(off) * abs(b + db) == abs(off * (b + db)))
    return abs(off) * (abs(b) - eb) <= ea + abs(q) * eb


@theorem
def root_rule(root: Real, held: Real, e: Real) -> Bool:
    """Squared, for the roots of a number and of what the kernel holds for it."""
    require((root >= 0) & (held >= 0))
    within((held * held - root * root, e))
    return (held - root) * (held - root) * maximum(root * root, e) <= e * e


@theorem
def maximum_rule(a: Real, b: Real, da: Real, db: Real, ea: Real, eb: Real) -> Bool:
    within((da, ea), (db, eb))
    return abs(maximum(a + da, b + db) - maximum(a, b)) <= maximum(ea, eb)


@theorem
def rounding_rule(exact: Real, error: Real, d: Real, size: Real, e: Real, u: Real) -> Bool:
    """What the rounding of any operation adds to the error that it inherits."""
    within((exact, size), (error, e), (d, u))
    return abs((exact + error) * (1 + d) - exact) <= e + u * (size + e)


@theorem
def accumulation_rule(total: Real, error: Real, d: Real, mass: Real, growth: Real, w: Real) -> Bool:
    """One more level of a sum in any order: `growth` is (1 + w) to the depth so far, and `mass` is Σ|t|."""
    within((total, mass), (error, (growth - 1) * mass), (d, w))
    return abs((total + error) * (1 + d) - total) <= (growth * (1 + w) - 1) * mass
