"""Tree sums. Unless a law says otherwise, nothing is assumed of the addition."""

from opsem.proofs.theorems.arithmetic import growth_step, power_of_one, power_step
from opsem.spec import (
    Bool,
    Int,
    Nat,
    Real,
    Row,
    Tensor,
    for_all,
    have,
    implies,
    induction,
    maximum,
    minimum,
    require,
    rounded,
    sequence,
    sum_over,
    tensor,
    theorem,
    unfolding,
    use,
    where,
)
from opsem.spec.operators.reductions import tree_sum
from opsem.spec.theorems import Lemma, Restatement, trigger
from opsem.spec.theory.trees import Addition, bal, balanced, blocks, left_to_right, passes, pw, spass, tree


@theorem
def pw_step(p: Nat) -> Bool:
    """Each power of two doubles the one before."""
    unfolding(pw)
    return pw(p) == where(p == 0, 1, 2 * pw(p - 1))


@Lemma
def pw_grows(p: Nat) -> Bool:
    """2ᵖ exceeds p."""
    trigger(pw(p))
    induction(p)
    use(pw_step(p), pw_grows(p - 1))
    return pw(p) > p


@theorem
def passes_step(add: Addition, r: Nat, row: Row) -> Bool:
    """One pass more."""
    unfolding(passes)
    return passes(add, r, row) == where(r == 0, row, spass(add, passes(add, r - 1, row)))


@Lemma
def passes_length(add: Addition, r: Nat, row: Row) -> Bool:
    """r passes leave ⌈n / 2ʳ⌉ cells."""
    trigger(passes(add, r, row))
    induction(r)
    use(passes_step(add, r, row), pw_step(r), passes_length(add, r - 1, row))
    left = passes(add, r, row).len
    return (left >= 0) & ((left >= 1) == (row.len >= 1)) & ((left - 1) * pw(r) < row.len) & (row.len <= left * pw(r))


@theorem
def balanced_step(add: Addition, p: Nat, row: Row) -> Bool:
    """One level more."""
    unfolding(balanced)
    half, whole = balanced(add, p - 1, row), balanced(add, p, row)
    halves = for_all(whole.len, lambda i: whole[i] == add(half[i], half[i + pw(p - 1)]))
    return where(p == 0, whole == row, (whole.len == maximum(half.len - pw(p - 1), 0)) & halves)


@Lemma
def balanced_length(add: Addition, p: Nat, row: Row) -> Bool:
    """A balanced tree starts at each cell that has 2ᵖ cells from it on."""
    trigger(balanced(add, p, row))
    induction(p)
    use(balanced_step(add, p, row), pw_step(p), balanced_length(add, p - 1, row))
    return balanced(add, p, row).len == maximum(row.len - pw(p) + 1, 0)


@theorem
def bal_halves(add: Addition, p: Nat, i: Nat, row: Row) -> Bool:
    """A balanced tree is a cell, or the sum of the trees of its halves."""
    require(i + pw(p) <= row.len)
    use(balanced_step(add, p, row), pw_step(p))
    halves = add(bal(add, p - 1, i, row), bal(add, p - 1, i + pw(p - 1), row))
    return bal(add, p, i, row) == where(p == 0, row[i], halves)


@theorem
def passes_cell(add: Addition, p: Nat, b: Nat, row: Row) -> Bool:
    """After p passes, cell b is the balanced tree of block b, if that block is whole."""
    require((b + 1) * pw(p) <= row.len)
    induction(p)
    use(pw_step(p), passes_step(add, p, row), bal_halves(add, p, b * pw(p), row))
    use(passes_cell(add, p - 1, 2 * b, row), passes_cell(add, p - 1, 2 * b + 1, row))
    have((b < passes(add, p, row).len) & implies(p >= 1, 2 * b + 1 < passes(add, p - 1, row).len))
    halves = [passes(add, p - 1, row)[2 * b + k] for k in range(2)]
    have(implies(p >= 1, passes(add, p, row)[b] == add(*halves)))
    have(implies(p >= 1, b * pw(p) == 2 * b * pw(p - 1)))
    return passes(add, p, row)[b] == bal(add, p, b * pw(p), row)


@theorem
def passes_are_blocks(add: Addition, p: Nat, k: Nat, row: Row) -> Bool:
    """p passes over k·2ᵖ cells are the k blocks."""
    require(row.len == k * pw(p))
    have(passes(add, p, row).len == k)
    use(for_all(k, lambda b: passes_cell(add, p, b, row)))
    return passes(add, p, row) == blocks(add, p, k, 0, row)


@theorem
def passes_add(add: Addition, p: Nat, q: Nat, row: Row) -> Bool:
    """p passes and then q passes are p + q passes."""
    induction(q)
    use(passes_step(add, q, passes(add, p, row)), passes_step(add, p + q, row), passes_add(add, p, q - 1, row))
    return passes(add, q, passes(add, p, row)) == passes(add, p + q, row)


@theorem
def passes_leave_one(add: Addition, r: Nat, more: Nat, row: Row) -> Bool:
    """⌈log₂ n⌉ passes leave one cell, and more passes change nothing."""
    require((1 <= row.len) & (row.len <= pw(r)))
    induction(more)
    have(passes(add, r, row).len == 1)
    use(passes_step(add, r + more, row), passes_leave_one(add, r, more - 1, row))
    return (passes(add, r, row).len == 1) & (passes(add, r + more, row) == passes(add, r, row))


@theorem
def tree_is_passes(add: Addition, r: Nat, row: Row) -> Bool:
    """Any number of passes that leaves one cell gives the tree."""
    require((1 <= row.len) & (row.len <= pw(r)))
    use(passes_leave_one(add, r, row.len - r, row), passes_leave_one(add, row.len, r - row.len, row))
    return tree(add, row) == passes(add, r, row)[0]


def _block(row: Row, first: Int, last: Int, size: Int | int) -> Row:
    """The cells of the blocks from `first` up to `last`. The final block of a row may be short."""
    return row[first * size : minimum(last * size, row.len)]


@theorem
def passes_are_local(add: Addition, p: Nat, first: Nat, last: Nat, row: Row) -> Bool:
    """p passes never add across the edge of a block of 2ᵖ cells."""
    require((first < last) & (first * pw(p) < row.len))
    induction(p)
    have((0 <= first * pw(p)) & (first * pw(p) < last * pw(p)) & (first < passes(add, p, row).len))
    part = _block(row, first, last, pw(p))
    use(pw_step(p), passes_step(add, p, row), passes_step(add, p, part))
    use(passes_are_local(add, p - 1, 2 * first, 2 * last, row))
    have(implies(p >= 1, (first * pw(p) == 2 * first * pw(p - 1)) & (last * pw(p) == 2 * last * pw(p - 1))))
    have(implies(p >= 1, passes(add, p - 1, part) == _block(passes(add, p - 1, row), 2 * first, 2 * last, 1)))
    ours, theirs = passes(add, p, part), passes(add, p, row)
    have(ours.len == minimum(last, theirs.len) - first)
    ours_before, theirs_before = passes(add, p - 1, part), passes(add, p - 1, row)

    def same_pair(k: Int) -> Bool:
        paired = 2 * k + 1 < ours_before.len
        second = implies(paired, ours_before[2 * k + 1] == theirs_before[2 * (first + k) + 1])
        is_whole = paired == (2 * (first + k) + 1 < theirs_before.len)
        return (ours_before[2 * k] == theirs_before[2 * (first + k)]) & is_whole & second

    have(implies(p >= 1, for_all(ours.len, same_pair)))
    return ours == _block(theirs, first, last, 1)


@theorem
def passes_cell_is_tree(add: Addition, p: Nat, b: Nat, row: Row) -> Bool:
    """After p passes, cell b is the tree of block b, be it whole or short."""
    require(b * pw(p) < row.len)
    have((0 <= b * pw(p)) & (b < passes(add, p, row).len))
    use(passes_are_local(add, p, b, b + 1, row), tree_is_passes(add, p, _block(row, b, b + 1, pw(p))))
    return passes(add, p, row)[b] == tree(add, _block(row, b, b + 1, pw(p)))


@theorem
def tree_after_passes(add: Addition, p: Nat, row: Row) -> Bool:
    """Passes keep the tree."""
    require(row.len >= 1)
    left = passes(add, p, row)
    use(passes_add(add, p, row.len, row), tree_is_passes(add, row.len, left), tree_is_passes(add, p + row.len, row))
    have(left.len <= row.len)
    return tree(add, left) == tree(add, row)


@theorem
def tree_of_blocks(add: Addition, p: Nat, row: Row) -> Bool:
    """Summing blocks of 2ᵖ cells, and then their sums, is the same tree as summing the row."""
    require(row.len >= 1)
    count = (row.len + pw(p) - 1) // pw(p)
    have(passes(add, p, row).len == count)
    have(for_all(count, lambda b: (0 <= b * pw(p)) & (b * pw(p) < row.len)))
    sums = sequence(count, lambda b: tree(add, _block(row, b, b + 1, pw(p))))
    use(tree_after_passes(add, p, row), for_all(count, lambda b: passes_cell_is_tree(add, p, b, row)))
    have(sums == passes(add, p, row))
    return tree(add, sums) == tree(add, row)


@theorem
def left_to_right_step(add: Addition, n: Nat, row: Row) -> Bool:
    """One cell more."""
    require((1 <= n) & (n <= row.len))
    unfolding(left_to_right)
    return left_to_right(add, n, row) == where(n == 1, row[0], add(left_to_right(add, n - 1, row), row[n - 1]))


@theorem
def spass_keeps_cells(add: Addition, k: Nat, row: Row) -> Bool:
    """A pass keeps every cell, once and in order: it changes no associative sum, such as lists joined."""
    require(
        for_all(
            Real, lambda a: for_all(Real, lambda b: for_all(Real, lambda c: add(add(a, b), c) == add(a, add(b, c))))
        )
    )
    require((1 <= k) & (k <= spass(add, row).len))
    induction(k)
    cells = minimum(2 * k, row.len)
    so_far, a, b = left_to_right(add, 2 * k - 2, row), row[2 * k - 2], row[2 * k - 1]
    have(implies((k >= 2) & (2 * k <= row.len), add(add(so_far, a), b) == add(so_far, add(a, b))))
    use(spass_keeps_cells(add, k - 1, row), left_to_right_step(add, k, spass(add, row)))
    use(left_to_right_step(add, cells, row), left_to_right_step(add, 2 * k - 1, row))
    return left_to_right(add, k, spass(add, row)) == left_to_right(add, cells, row)


def _total(row: Row, n: Int | int | None = None) -> Real:
    return sum_over(row.len if n is None else n, lambda k: row[k])


def _mass(row: Row, n: Int | None = None) -> Real:
    return sum_over(row.len if n is None else n, lambda k: abs(row[k]))


def _require_accuracy(add: Addition, u: Real) -> None:
    within = for_all(Real, lambda a: for_all(Real, lambda b: abs(add(a, b) - (a + b)) <= u * abs(a + b)))
    require((u >= 0) & within, "each addition has relative error at most u")


@theorem
def addition_error(add: Addition, u: Real, a: Real, b: Real) -> Bool:
    """The error of one addition, in terms of its operands."""
    _require_accuracy(add, u)
    have(u * abs(a + b) <= u * abs(a) + u * abs(b))
    return abs(add(a, b) - (a + b)) <= u * abs(a) + u * abs(b)


@theorem
def prefix_step(k: Nat, row: Row) -> Bool:
    """One term more."""
    require(k < row.len)
    return (_total(row, k + 1) == _total(row, k) + row[k]) & (_mass(row, k + 1) == _mass(row, k) + abs(row[k]))


@theorem
def equal_rows(a: Row, b: Row) -> Bool:
    """Equal rows have equal sums."""
    return implies(a == b, (_total(a) == _total(b)) & (_mass(a) == _mass(b)))


@theorem
def spass_error(add: Addition, u: Real, k: Nat, row: Row) -> Bool:
    """What the first k cells of one pass lose, and how much they grow."""
    _require_accuracy(add, u)
    require(k <= spass(add, row).len)
    induction(k)
    after, cells, last = spass(add, row), minimum(2 * k, row.len), 2 * k - 2
    use(spass_error(add, u, k - 1, row), prefix_step(k - 1, after), prefix_step(last, row), prefix_step(last + 1, row))
    use(implies((k >= 1) & (2 * k <= row.len), addition_error(add, u, row[last], row[last + 1])))
    second = where(2 * k <= row.len, u * abs(row[last + 1]), 0)
    have(implies(k >= 1, u * _mass(row, cells) == u * _mass(row, last) + u * abs(row[last]) + second))
    have(implies(k >= 1, u * abs(row[last]) >= 0))
    lost = abs(_total(after, k) - _total(row, cells)) <= u * _mass(row, cells)
    return lost & (_mass(after, k) <= _mass(row, cells) + u * _mass(row, cells))


@theorem
def passes_error(add: Addition, u: Real, d: Nat, row: Row) -> Bool:
    """What d passes lose, and how much they grow."""
    _require_accuracy(add, u)
    induction(d)
    after, before = passes(add, d, row), passes(add, d - 1, row)
    use(passes_step(add, d, row), passes_error(add, u, d - 1, row))
    use(implies(d >= 1, spass_error(add, u, spass(add, before).len, before)))
    use(equal_rows(after, row), implies(d >= 1, equal_rows(after, spass(add, before))))
    use(
        power_step(1 + u, d),
        implies(d >= 1, growth_step(u, _mass(before), _mass(row), (1 + u) ** (d - 1), (1 + u) ** d)),
    )
    have(implies(d == 0, (1 + u) ** d * _mass(row) == _mass(row)))
    grown = (1 + u) ** d * _mass(row)
    return (abs(_total(after) - _total(row)) <= grown - _mass(row)) & (_mass(after) <= grown)


@theorem
def tree_error(add: Addition, u: Real, d: Nat, row: Row) -> Bool:
    """A tree of depth d is off by at most ((1 + u)ᵈ - 1)·Σ|x|."""
    _require_accuracy(add, u)
    require((1 <= row.len) & (row.len <= pw(d)))
    use(passes_error(add, u, d, row), tree_is_passes(add, d, row), passes_leave_one(add, d, 0, row))
    have(_total(passes(add, d, row)) == _total(passes(add, d, row), 1))
    return abs(tree(add, row) - _total(row)) <= ((1 + u) ** d - 1) * _mass(row)


@theorem
def tree_is_sum(add: Addition, row: Row) -> Bool:
    """With an exact addition, the tree is the plain sum."""
    require(for_all(Real, lambda a: for_all(Real, lambda b: add(a, b) == a + b)) & (row.len >= 1))
    use(tree_error(add, 0, row.len, row), power_of_one(1, row.len))
    return tree(add, row) == _total(row)


@Restatement
def tree_sum_is_sum(x: Tensor) -> Bool:
    """Over the reals, tree_sum is the sum."""
    (n,) = x.dims(1)
    require(n >= 1)
    use(tree_is_sum(lambda a, b: rounded(a + b), sequence(n, lambda k: x[k])))
    return tree_sum(x) == tensor([], lambda _: sum_over(n, lambda k: x[k]))
