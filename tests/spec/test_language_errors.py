"""Each way to misuse the language gives a DefinitionError that says what to write instead."""

import math
import re
from collections.abc import Callable
from typing import Literal

import numpy as np
import pytest

from opsem import ops
from opsem.spec import (
    Bool,
    DefinitionError,
    Indices,
    Int,
    Shape,
    Tensor,
    cast,
    definition,
    for_all,
    gradient,
    have,
    induction,
    operator,
    recurse,
    require,
    sum_over,
    tensor,
    theorem,
    use,
    where,
)

BODIES = [
    (lambda x, s, n: x if n > 0 else -x, "write where(condition, a, b)"),
    (lambda x, s, n: require(n > 0 and n < 3), "(p) & (q)"),
    (lambda x, s, n: require(0 < n < 3), "a < b < c"),
    (lambda x, s, n: max(n, 1), "maximum(a, b)"),
    (lambda x, s, n: sum(x[k] for k in range(n)), "sum_over(n, lambda k: ...)"),
    (lambda x, s, n: math.exp(x[0]), "use exp and its kin from opsem.spec"),
    (lambda x, s, n: [*s], "x.dims(rank)"),
    (lambda x, s, n: len(s), "write s.len, or x.rank"),
    (lambda x, s, n: s.shape, "only a tensor has a shape and a rank"),
    (lambda x, s, n: x.len, "a tensor has .rank"),
    (lambda x, s, n: x[1:], "a tensor cannot be sliced"),
    (lambda x, s, n: s[::2], "a slice takes no step"),
    (lambda x, s, n: n(1), "`n` is an Int, so it cannot take 1 arguments"),
    (lambda x, s, n: x[0] ** 0.5, "write sqrt(x)"),
    (lambda x, s, n: x + "one", "a str has no meaning in a definition"),
    (lambda x, s, n: s[x[0]], "expected an Int, but `x[0]` is a Real"),
    (lambda x, s, n: sum_over(x, lambda i: 1), "expected a count or a shape to range over"),
    (lambda x, s, n: tensor(s, lambda i: i), "each element must be Bool or Int or Real"),
    (lambda x, s, n: (n > 0) + 1, "write where(condition, 1, 0)"),
    (lambda x, s, n: x[0] // 2, "and shifts take integers"),
    (lambda x, s, n: x + ops.flip(x, 0), "write ops.add(x, y)"),
    (lambda x, s, n: x == s, "these cannot be compared"),
    (lambda x, s, n: require((n > 0) & n), "put each comparison in brackets"),
    (lambda x, s, n: require(n > 0 & n < 5), "(p) & (q)"),
    (lambda x, s, n: tensor(s, lambda i: require(i < s)), "require cannot be used under a binder"),
    (lambda x, s, n: for_all(Tensor, lambda t: True), "make it a parameter"),
    (lambda x, s, n: recurse(n, x, lambda k, previous: previous), "recurse carries a scalar or a sequence"),
    (lambda x, s, n: cast(x, "float8"), "cast takes the name of a dtype"),
    (lambda x, s, n: cast([s, s], "int32"), "cast takes numbers"),
    (lambda x, s, n: np.exp(n), "NumPy needs the value of `n`"),
    (lambda x, s, n: None, "returns nothing"),
    (lambda x, s, n: (), "returns an empty tuple"),
    (lambda x, s, n: s, "must return tensors"),
    (lambda x, s, n: ops.tile(x), "tile(x, reps): missing a required argument"),
    (lambda x, s, n: ops.tile(s, x), "argument x of tile"),
    (lambda x, s, n: ops.cross_entropy(x, x, reduction="max"), "must be 'mean' or 'sum' or 'none', not 'max'"),
    (lambda x, s, n: have(n == n), "have is a step of a proof, so it belongs in a @theorem"),
]


def fails(found, message):
    with pytest.raises(DefinitionError, match=re.escape(message)):
        found.traces()


@pytest.mark.parametrize(("body", "message"), BODIES, ids=[message for _, message in BODIES])
def test_a_wrong_body(body, message):
    @operator
    def wrong(x: Tensor, s: Shape, n: Int) -> Tensor:
        return body(x, s, n)

    fails(wrong, message)
    fails(wrong, message)  # a failed run leaves nothing behind


def test_wrong_parameters():
    def unknown(x: Tenser): ...  # noqa: F821

    def of_tensors(f: Callable[[Tensor], Tensor]): ...

    def two_types(x: Tensor | Int): ...

    fails(operator(lambda x: x), "parameter x of <lambda> needs one annotation from opsem.spec")
    fails(operator(lambda *xs: xs), "takes *xs")
    fails(operator(unknown), "an annotation of unknown cannot be read")
    fails(operator(of_tensors), "parameter f of of_tensors needs one annotation")
    fails(operator(two_types), "parameter x of two_types needs one annotation")


def test_a_function_is_not_a_value():
    @definition
    def passes_back(f: Callable[[Int], Int]):
        return f

    fails(passes_back, "a function can only be applied or passed on")


def test_words_outside_a_definition():
    with pytest.raises(DefinitionError, match=re.escape("write opsem.evaluate(tile, ...)")):
        ops.tile([1.0], (2,))
    with pytest.raises(DefinitionError, match="require only works inside a definition"):
        require(True)


def test_a_variable_that_escapes_its_binder():
    @operator
    def leaky(x: Tensor) -> Tensor:
        seen = []
        tensor(x.shape, lambda i: seen.append(i) or 0.0)
        return x[seen[0]]

    fails(leaky, "leaky uses `i`, which is not one of its parameters")


def test_python_recursion():
    @definition
    def factorial(n: Int) -> Int:
        return where(n <= 0, 1, n * factorial(n - 1))

    fails(factorial, "factorial calls itself: write recurse(")


def test_wrong_gradients():
    @operator
    def scale(x: Tensor, by: Int, mode: Literal["a", "b"]) -> Tensor:
        return x * by

    @gradient(scale)
    def without_dy(x: Tensor, by: Int, mode: Literal["a", "b"]) -> Tensor:
        return x

    @gradient(scale)
    def too_many(dy: Tensor, x: Tensor, by: Int, mode: Literal["a", "b"]) -> Tensor:
        return dy, dy

    @operator
    def flags(rows: Indices) -> Tensor:
        return cast(rows, "float32")

    @operator
    def iterate(x: Tensor, n: Int) -> Tensor:
        return recurse(n, x[0], lambda k, previous: previous * previous)

    fails(without_dy, "without_dy must take dy and then what scale takes")
    fails(too_many, "must return one float gradient for each of: x")
    fails(flags.gradient, "flags has no gradient")
    fails(iterate.gradient, "write one with @gradient")
    with pytest.raises(DefinitionError, match=re.escape("write @gradient(operator)")):
        gradient(lambda dy, x: dy)


def test_wrong_theorems():
    @theorem
    def pair(n: Int) -> Bool:
        return n == n, n <= n

    @theorem
    def liar(n: Int) -> Bool:
        return ~liar(n)

    @theorem
    def twice(n: Int) -> Bool:
        induction(n)
        induction(n)
        return n == n

    @theorem
    def chicken(n: Int) -> Bool:
        use(egg(n))
        return n < n

    @theorem
    def egg(n: Int) -> Bool:
        use(chicken(n))
        return n < n

    fails(pair, "join its claims with &")
    fails(liar, "can only mention itself inside use(...)")
    fails(twice, "has two inductions")
    fails(chicken, "rest on each other")
