"""Linear layers, and the ways to combine them.

A layer is a Python function. It takes a row or a pair of rows, and gives its output together with its backward
pass, which remembers what it needs. The backward pass takes the output's gradient, and gives the input's
gradient and one gradient for each weight. The definitions whose names end in L run one combinator on any layers.
"""

from collections.abc import Callable
from typing import Any

from opsem.spec.definitions import definition
from opsem.spec.operators.linear import mtv, mv, outer
from opsem.spec.parameters import Int, Real, Row, Tensor
from opsem.spec.primitives import maximum, minimum, sequence, sum_over, tensor, where

type Backward = Callable[[Any], tuple[Any, list[Tensor]]]
type Layer = Callable[[Any], tuple[Any, Backward]]
type Forward = Callable[[Row], Row]
type Back = Callable[[Row, Row], Row]
"""From the output's gradient and the saved input to the input's gradient."""


def as_vector(row: Row) -> Tensor:
    return tensor([row.len], lambda i: row[i[0]])


def as_row(vector: Tensor) -> Row:
    return sequence(vector.shape[0], lambda k: vector[k])


def _cell(row: Row, k: Int) -> Real:
    return where(k < row.len, row[k], 0)


@definition
def dotn(a: Row, b: Row) -> Real:
    """The dot product of the common prefix."""
    return sum_over(minimum(a.len, b.len), lambda k: a[k] * b[k])


@definition
def pdot(a: Row, b: Row, c: Row, d: Row) -> Real:
    """The dot product of the pairs (a, b) and (c, d)."""
    return dotn(a, c) + dotn(b, d)


@definition
def vadd(a: Row, b: Row) -> Row:
    """a + b, with the shorter padded by zeros."""
    return sequence(maximum(a.len, b.len), lambda k: _cell(a, k) + _cell(b, k))


@definition
def vscale(c: Real, a: Row) -> Row:
    """c · a"""
    return sequence(a.len, lambda k: c * a[k])


@definition
def madd(a: Tensor, b: Tensor) -> Tensor:
    """The sum of two matrices, each padded by zeros to hold the other."""
    shape = maximum(list(a.dims(2)), list(b.dims(2)))
    return tensor(shape, lambda i: where(i < a.shape, a[i], 0) + where(i < b.shape, b[i], 0))


@definition
def lin_fwd(w: Tensor, x: Row) -> tuple[Row, Row]:
    """W·x, and x, which the backward pass needs."""
    return as_row(mv(w, as_vector(x))), x


@definition
def lin_bwd(w: Tensor, saved: Row, dy: Row, dw: Tensor) -> tuple[Row, Tensor]:
    """Wᵀ·dy, and dW + dy ⊗ x."""
    return as_row(mtv(w, as_vector(dy))), madd(dw, outer(as_vector(dy), as_vector(saved)))


@definition
def dupv(x: Row) -> tuple[Row, Row]:
    """The pair (x, x)."""
    return x, x


@definition
def add_fwd(a: Row, b: Row) -> Row:
    """The sum of a pair."""
    return vadd(a, b)


def identity(x: Any) -> tuple[Any, Backward]:
    return x, lambda dy: (dy, [])


def adder(pair: Any) -> tuple[Row, Backward]:
    return add_fwd(*pair), lambda dy: (dupv(dy), [])


def linear(w: Tensor) -> Layer:
    def layer(x: Row) -> tuple[Row, Backward]:
        y, saved = lin_fwd(w, x)

        def backward(dy: Row) -> tuple[Row, list[Tensor]]:
            dx, dw = lin_bwd(w, saved, dy, tensor(w.shape, lambda _: 0.0))
            return dx, [dw]

        return y, backward

    return layer


def in_sequence(first: Layer, second: Layer) -> Layer:
    def layer(x: Any) -> tuple[Any, Backward]:
        middle, first_back = first(x)
        y, second_back = second(middle)

        def backward(dy: Any) -> tuple[Any, list[Tensor]]:
            dmiddle, later = second_back(dy)
            dx, earlier = first_back(dmiddle)
            return dx, earlier + later

        return y, backward

    return layer


def both(left: Layer, right: Layer) -> Layer:
    def layer(pair: Any) -> tuple[Any, Backward]:
        (a, left_back), (b, right_back) = left(pair[0]), right(pair[1])

        def backward(dy: Any) -> tuple[Any, list[Tensor]]:
            (da, of_left), (db, of_right) = left_back(dy[0]), right_back(dy[1])
            return (da, db), of_left + of_right

        return (a, b), backward

    return layer


def fork(left: Layer, right: Layer) -> Layer:
    return in_sequence(lambda x: (dupv(x), lambda dy: (vadd(*dy), [])), both(left, right))


def residual(w: Tensor) -> Layer:
    return in_sequence(fork(identity, linear(w)), adder)


def _layer(forward: Forward, back: Back) -> Layer:
    return lambda x: (forward(x), lambda dy: (back(dy, x), []))


def _run(layer: Layer, x: Any, dy: Any) -> tuple[Any, ...]:
    """The outputs, the gradients to the inputs, and the gradients to the weights."""
    y, backward = layer(x)
    dx, weights = backward(dy)
    return (*(y if isinstance(y, tuple) else [y]), *(dx if isinstance(dx, tuple) else [dx]), *weights)


@definition
def LinL(w: Tensor, x: Row, dy: Row) -> tuple[Row, Row, Tensor]:
    """The layer W·x: its output, dx and dW."""
    return _run(linear(w), x, dy)


@definition
def SeqL(f: Forward, f_back: Back, g: Forward, g_back: Back, x: Row, dy: Row) -> tuple[Row, Row]:
    """The layer f and then the layer g: the output and dx."""
    return _run(in_sequence(_layer(f, f_back), _layer(g, g_back)), x, dy)


@definition
def ForkL(f: Forward, f_back: Back, g: Forward, g_back: Back, x: Row, da: Row, db: Row) -> tuple[Row, Row, Row]:
    """Two layers on one input: the pair of outputs, and dx."""
    return _run(fork(_layer(f, f_back), _layer(g, g_back)), x, (da, db))


@definition
def BothL(
    f: Forward, f_back: Back, g: Forward, g_back: Back, a: Row, b: Row, da: Row, db: Row
) -> tuple[Row, Row, Row, Row]:
    """One layer on each half of a pair: the pair of outputs, and the pair of gradients."""
    return _run(both(_layer(f, f_back), _layer(g, g_back)), (a, b), (da, db))


@definition
def AddL(a: Row, b: Row, dy: Row) -> tuple[Row, Row, Row]:
    """The layer a + b: its output, and the pair of gradients."""
    return _run(adder, (a, b), dy)


@definition
def ResL(w: Tensor, x: Row, dy: Row) -> tuple[Row, Row, Tensor]:
    """The layer x + W·x, as a fork of the identity and W followed by a sum: its output, dx and dW."""
    return _run(residual(w), x, dy)
