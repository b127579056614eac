"""Laws that say what each definition computes. Without them, a wrong formula that stays in bounds would pass."""

from opsem.spec import (
    Bool,
    Indices,
    Int,
    Nat,
    Real,
    Row,
    Shape,
    Tensor,
    axis_of,
    bc_shape,
    broadcastable,
    exp,
    for_all,
    insert,
    is_permutation,
    log,
    maximum,
    remove,
    require,
    sequence,
    setd,
    tensor,
    theorem,
    where,
)
from opsem.spec.operators.broadcast import add, broadcast_to, div, mul, sub
from opsem.spec.operators.layout import flip
from opsem.spec.operators.linear import dot, frob, matmul, mv, outer
from opsem.spec.operators.losses import cross_entropy, mse
from opsem.spec.operators.one_hot import one_hot
from opsem.spec.operators.reductions import max_axis, mean_axis, sum_axis, sum_axis_keep
from opsem.spec.operators.rows import gather_rows
from opsem.spec.operators.softmax import log_softmax, logsumexp, softmax
from opsem.spec.operators.windows import pad, place
from opsem.spec.theory import shapes
from opsem.spec.theory.broadcasting import bc_rank
from opsem.spec.theory.flat_kernels import Slope, ew_div, grad2_l, zeros
from opsem.spec.theory.layers import dotn, madd, vscale
from opsem.spec.theory.shapes import nonempty_axis


def _filled(shape: Shape | list[Int], value: Real | float) -> Tensor:
    return tensor(shape, lambda _: value)


def _require_labels(logits: Tensor, labels: Indices) -> Int:
    n, classes = logits.dims(2)
    require((classes >= 1) & (labels.shape == [n]))
    require((0 <= labels) & (labels < classes))
    return n


@theorem
def sub_add(x: Tensor, y: Tensor) -> Bool:
    """sub undoes add."""
    require(broadcastable(x.shape, y.shape))
    return sub(add(x, y), y) == broadcast_to(x, bc_shape(x.shape, y.shape))


@theorem
def add_self(x: Tensor) -> Bool:
    """Adding x to itself doubles it."""
    return add(x, x) == 2 * x


@theorem
def div_mul(x: Tensor, y: Tensor) -> Bool:
    """div undoes mul."""
    require(x.shape == y.shape)
    require(for_all(y.shape, lambda i: y[i] != 0))
    return div(mul(x, y), y) == x


@theorem
def flip_flip(x: Tensor, axis: Int) -> Bool:
    """Flipping twice changes nothing."""
    axis_of(x, axis)
    return flip(flip(x, axis), axis) == x


@theorem
def flip_last(x: Tensor) -> Bool:
    """Axis -1 is the last, and axis -rank the first."""
    require(x.rank >= 1)
    return (flip(x, -1) == flip(x, x.rank - 1)) & (flip(x, -x.rank) == flip(x, 0))


@theorem
def mv_outer(g: Tensor, x: Tensor, y: Tensor) -> Bool:
    """(g ⊗ x)·y is g times the dot product of x and y."""
    require((g.rank == 1) & (x.rank == 1) & (y.shape == x.shape))
    return mv(outer(g, x), y) == g * dot(x, y)[()]


@theorem
def frob_outer(w: Tensor, g: Tensor, x: Tensor) -> Bool:
    """Pairing w with g ⊗ x is g·(w·x)."""
    m, n = w.dims(2)
    require((g.shape == [m]) & (x.shape == [n]))
    return frob(w, outer(g, x)) == dot(g, mv(w, x))


@theorem
def mv_matmul(a: Tensor, b: Tensor, x: Tensor) -> Bool:
    """A product of matrices applies one and then the other."""
    (_, k), (rows, n) = a.dims(2), b.dims(2)
    require((rows == k) & (x.shape == [n]))
    return mv(matmul(a, b), x) == mv(a, mv(b, x))


@theorem
def mean_axis_constant(shape: Shape, axis: Int, value: Real) -> Bool:
    """The mean of equal elements is that element."""
    x = _filled(shape, value)
    return mean_axis(x, axis) == _filled(remove(shape, nonempty_axis(x, axis)), value)


@theorem
def max_axis_bounds(x: Tensor, axis: Int, k: Nat) -> Bool:
    """No element is above its line's maximum."""
    a = axis_of(x, axis)
    require(k < x.shape[a])
    top = max_axis(x, axis)
    return for_all(remove(x.shape, a), lambda i: x[insert(i, a, k)] <= top[i])


@theorem
def softmax_unshifted(x: Tensor, axis: Int) -> Bool:
    """Softmax is exp(x) over its sum along the axis."""
    a = nonempty_axis(x, axis)
    mass = sum_axis_keep(exp(x), axis)
    return softmax(x, axis) == tensor(x.shape, lambda i: exp(x[i]) / mass[setd(i, a, 0)])


@theorem
def exp_log_softmax(x: Tensor, axis: Int) -> Bool:
    """log_softmax is the logarithm of softmax."""
    nonempty_axis(x, axis)
    return exp(log_softmax(x, axis)) == softmax(x, axis)


@theorem
def logsumexp_unshifted(x: Tensor, axis: Int) -> Bool:
    """The shift that guards against overflow changes nothing."""
    nonempty_axis(x, axis)
    return logsumexp(x, axis) == log(sum_axis(exp(x), axis))


@theorem
def mse_offset(x: Tensor, c: Real) -> Bool:
    """An error of c in every element gives c²."""
    require(x.shape >= 1)
    return mse(x + c, x)[()] == c * c


@theorem
def cross_entropy_rows(logits: Tensor, labels: Indices) -> Bool:
    """A row's loss is its logsumexp less its label's logit."""
    n = _require_labels(logits, labels)
    totals = logsumexp(logits, 1)
    expected = tensor([n], lambda i: totals[i] - logits[i[0], labels[i]])
    return cross_entropy(logits, labels, reduction="none") == expected


@theorem
def cross_entropy_reductions(logits: Tensor, labels: Indices) -> Bool:
    """The sum and the mean are those of the rows' losses."""
    require(_require_labels(logits, labels) >= 1)
    rows = cross_entropy(logits, labels, reduction="none")
    summed = cross_entropy(logits, labels, reduction="sum") == sum_axis(rows, 0)
    return summed & (cross_entropy(logits, labels) == mean_axis(rows, 0))


@theorem
def cross_entropy_ignored(logits: Tensor, label: Int) -> Bool:
    """An ignored row has no loss, whatever its label is."""
    n, classes = logits.dims(2)
    require(classes >= 1)
    return cross_entropy(logits, _filled([n], label), ignore_index=label, reduction="none") == _filled([n], 0.0)


@theorem
def one_hot_sums_to_one(indices: Indices, depth: Nat) -> Bool:
    """Each row of a one-hot encoding sums to 1."""
    require((0 <= indices) & (indices < depth))
    return sum_axis(one_hot(indices, depth), -1) == _filled(indices.shape, 1.0)


@theorem
def gather_rows_one_hot(x: Tensor, rows: Indices) -> Bool:
    """Gathering rows is multiplying by their one-hot encoding."""
    n, _ = x.dims(2)
    require((rows.rank == 1) & (0 <= rows) & (rows < n))
    return gather_rows(x, rows) == matmul(one_hot(rows, n), x)


@theorem
def gather_rows_all(x: Tensor) -> Bool:
    """Gathering every row in order changes nothing."""
    require(x.rank >= 1)
    return gather_rows(x, tensor([x.shape[0]], lambda i: i[0])) == x


@theorem
def pad_nothing(x: Tensor, value: Real) -> Bool:
    """Padding by nothing changes nothing."""
    return pad(x, 0 * x.shape, 0 * x.shape, 0 * x.shape, value) == x


@theorem
def pad_is_place(x: Tensor, before: Shape, after: Shape, value: Real) -> Bool:
    """Padding the edges is placing x in a larger constant."""
    require((before.len == x.rank) & (after.len == x.rank))
    return pad(x, before, after, 0 * x.shape, value) == place(_filled(before + x.shape + after, value), x, before)


@theorem
def dotn_vscale(c: Real, a: Row, b: Row) -> Bool:
    """Scaling a row scales its dot products."""
    return dotn(vscale(c, a), b) == c * dotn(a, b)


@theorem
def madd_is_add(a: Tensor, b: Tensor) -> Bool:
    """On matrices of one shape, no padding is needed."""
    require((a.rank == 2) & (b.shape == a.shape))
    return madd(a, b) == add(a, b)


@theorem
def madd_zeros(a: Tensor, m: Nat, n: Nat) -> Bool:
    """Adding zeros of any shape, on either side, only pads."""
    require(a.rank == 2)
    nothing, shape = _filled([m, n], 0.0), maximum(a.shape, [m, n])
    padded = tensor(shape, lambda i: where(i < a.shape, a[i], 0))
    return (madd(a, nothing) == padded) & (madd(nothing, a) == padded)


@theorem
def ew_div_vscale(c: Real, a: Row) -> Bool:
    """Dividing each cell undoes scaling."""
    require(c != 0)
    return ew_div(vscale(c, a), c) == a


@theorem
def grad2_l_identity(f: Slope, dz: Row, x: Row, y: Row) -> Bool:
    """Where nothing is broadcast, each cell gets just its own term."""
    require((x.len == dz.len) & (y.len == dz.len))
    same = [lambda j: j] * 3
    return grad2_l(f, zeros(dz.len), dz, x, y, *same) == sequence(dz.len, lambda j: f(dz[j], x[j], y[j]))


@theorem
def is_permutation_reversal(n: Nat) -> Bool:
    """There are permutations of every length, so the laws that assume one say something."""
    return is_permutation(sequence(n, lambda k: n - 1 - k))


@theorem
def pad_rank(a: Shape, b: Shape, o: Shape) -> Bool:
    """Shapes padded to each other's rank both get the rank of their broadcast."""
    return bc_rank(a, b, o) == ((o.len == shapes.pad(a, b.len).len) & (o.len == shapes.pad(b, a.len).len))
