"""Backward passes are adjoints, and every combinator keeps them so."""

from collections.abc import Callable

from opsem.spec import Bool, Row, Tensor, for_all, require, theorem, use
from opsem.spec.operators.linear import dot, frob, mtv, mv, outer
from opsem.spec.theory.layers import AddL, Back, BothL, ForkL, Forward, LinL, ResL, SeqL, dotn, in_sequence, pdot, vadd


def _require_adjoint(f: Forward, back: Back) -> None:
    law = for_all(Row, lambda x: for_all(Row, lambda dy: dotn(dy, f(x)) == dotn(back(dy, x), x)))
    require(law, f"{back} is the adjoint of {f}")


@theorem
def mv_adjoint(w: Tensor, x: Tensor, dy: Tensor) -> Bool:
    """dy·(W·x) = (Wᵀ·dy)·x = frob(dy ⊗ x, W)"""
    m, n = w.dims(2)
    require((x.shape == [n]) & (dy.shape == [m]))
    return (dot(dy, mv(w, x)) == dot(mtv(w, dy), x)) & (dot(dy, mv(w, x)) == frob(outer(dy, x), w))


@theorem
def dotn_vadd(a: Row, b: Row, c: Row) -> Bool:
    """The dot product is additive, whatever the lengths."""
    return (dotn(vadd(a, b), c) == dotn(a, c) + dotn(b, c)) & (dotn(c, vadd(a, b)) == dotn(c, a) + dotn(c, b))


@theorem
def lin_adjoint(w: Tensor, x: Row, dy: Row) -> Bool:
    """A linear layer's backward pass is the adjoint, to its input and to its weight."""
    require(w.shape == [dy.len, x.len])
    y, dx, dw = LinL(w, x, dy)
    return (dotn(dy, y) == dotn(dx, x)) & (dotn(dy, y) == frob(dw, w))


@theorem
def seq_adjoint(f: Forward, f_back: Back, g: Forward, g_back: Back, x: Row, dy: Row) -> Bool:
    """Layers in sequence."""
    _require_adjoint(f, f_back)
    _require_adjoint(g, g_back)
    y, dx = SeqL(f, f_back, g, g_back, x, dy)
    return dotn(dy, y) == dotn(dx, x)


@theorem
def fork_adjoint(f: Forward, f_back: Back, g: Forward, g_back: Back, x: Row, da: Row, db: Row) -> Bool:
    """Two layers on one input."""
    _require_adjoint(f, f_back)
    _require_adjoint(g, g_back)
    use(dotn_vadd(f_back(da, x), g_back(db, x), x))
    a, b, dx = ForkL(f, f_back, g, g_back, x, da, db)
    return pdot(da, db, a, b) == dotn(dx, x)


@theorem
def both_adjoint(f: Forward, f_back: Back, g: Forward, g_back: Back, a: Row, b: Row, da: Row, db: Row) -> Bool:
    """Two layers on a pair."""
    _require_adjoint(f, f_back)
    _require_adjoint(g, g_back)
    fa, gb, to_a, to_b = BothL(f, f_back, g, g_back, a, b, da, db)
    return pdot(da, db, fa, gb) == pdot(to_a, to_b, a, b)


@theorem
def add_adjoint(a: Row, b: Row, dy: Row) -> Bool:
    """The sum of a pair."""
    y, da, db = AddL(a, b, dy)
    return dotn(dy, y) == pdot(da, db, a, b)


@theorem
def res_adjoint(w: Tensor, x: Row, dy: Row) -> Bool:
    """A residual layer, to its input and to its weight."""
    require(w.shape == [dy.len, x.len])
    y, dx, dw = ResL(w, x, dy)
    return (dotn(dy, y) == dotn(dx, x)) & (dotn(dy, y) == dotn(dy, x) + frob(dw, w))


@theorem
def seq_through_pair_adjoint(
    f: Forward,
    g: Forward,
    split_back: Callable[[Row, Row, Row], Row],
    h: Back,
    to_a: Callable[[Row, Row, Row], Row],
    to_b: Callable[[Row, Row, Row], Row],
    x: Row,
    dy: Row,
) -> Bool:
    """Any layer that gives a pair, and then any layer that takes one."""

    def for_any(law: Callable[[Row, Row, Row], Bool]) -> Bool:
        return for_all(Row, lambda u: for_all(Row, lambda v: for_all(Row, lambda w: law(u, v, w))))

    require(
        for_any(lambda x, da, db: pdot(da, db, f(x), g(x)) == dotn(split_back(da, db, x), x)),
        "the first has its adjoint",
    )
    require(
        for_any(lambda a, b, dy: dotn(dy, h(a, b)) == pdot(to_a(dy, a, b), to_b(dy, a, b), a, b)),
        "the second has its adjoint",
    )
    y, backward = in_sequence(
        lambda x: ((f(x), g(x)), lambda d: (split_back(d[0], d[1], x), [])),
        lambda pair: (h(*pair), lambda dy: ((to_a(dy, *pair), to_b(dy, *pair)), [])),
    )(x)
    return dotn(dy, y) == dotn(backward(dy)[0], x)
