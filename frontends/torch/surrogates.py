"""A short formula in place of a long one. It is never evaluated: it only tells the generator of cases which shapes the
results have, which arguments they depend on, and what a case costs.
"""

from __future__ import annotations

import math
import operator
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache, reduce
from typing import Any

import torch
from torch.fx import Node

from opsem.frontends.torch.rounding import Family, family_of
from opsem.frontends.torch.rules.values import Value, sort_of
from opsem.frontends.torch.translation import Translation, typed
from opsem.spec import Expr, exp, sum_over
from opsem.spec.expr import lift
from opsem.spec.simplify import simplify
from opsem.spec.sorts import REAL
from opsem.spec.terms import Term

_MOST_SUMS, _MOST_OPERATIONS = 6, 120
"""The time to plan a formula's bound grows quickly with the sums in it, and beyond a few the bound says nothing."""
_PRODUCTS = re.compile(r"aten\.(linear|matmul|b?mm|mv|einsum|bilinear|convolution|scaled_dot_product_attention)\.")
_PRODUCTS_AN_ENTRY = 48
"""So many terms of a matrix product cost as much as one element of any other operation."""
_SHARING = 4
"""About so many operations of a formula cost as much as the generator reckons for one."""


def _operations(translation: Translation) -> list[Node]:
    nodes = [node for node in translation.program.graph.nodes if node in translation.needed]
    return [node for node in nodes if isinstance(node.target, torch._ops.OpOverload) and not node.target.is_view]


def multiplies_matrices(translation: Translation) -> bool:
    return any(_PRODUCTS.match(str(node.target)) for node in _operations(translation))


@cache
def is_short(translation: Translation, is_gradient: bool) -> bool:
    """A gradient has about twice the sums of its operator."""
    operations = _operations(translation)
    families = [(node, family_of(node.target)) for node in operations]
    sums = sum(1 + 2 * ("attention" in str(node.target)) for node, family in families if family in _SUMMING)
    return len(operations) <= _MOST_OPERATIONS and sums * (1 + is_gradient / 2) <= _MOST_SUMS


_SUMMING = (Family.PRODUCT, Family.SOFTMAX, Family.OTHER)


def _sizes(translation: Translation, node: Node) -> Iterator[Any]:
    """How many elements an operation computes."""

    def shape(each: Any) -> list[Any]:
        made = each.meta["val"]
        return [*map(translation.sizes.of, (made[0] if isinstance(made, list | tuple) else made).shape)]

    if not isinstance(node.meta.get("val"), torch.Tensor | list | tuple):
        return
    yield (size := math.prod(shape(node)))
    name = str(node.target)
    if "attention" in name:
        yield math.prod(shape(node)[:-1]) * shape(node.args[1])[-2]
    elif "convolution" in name:
        yield size * math.prod(shape(node.args[1])[1:]) // _PRODUCTS_AN_ENTRY
    elif _PRODUCTS.match(name) and isinstance(node.args[0], Node) and shape(node.args[0]):
        yield size * shape(node.args[0])[-1] // _PRODUCTS_AN_ENTRY


def surrogate(translation: Translation) -> list[Term]:
    """For each result, over the variables of the translation's trace."""
    read = {name for node, name in translation.inputs.items() if node in translation.needed}
    floats = [given for given in translation.trace().variables if given.payload in read and given.sort.element is REAL]
    ranks = {name: x.ndim for name, x in {**translation.examples, **translation.weights}.items()}
    firsts = [Expr(given)[[0] * ranks[given.payload]] for given in floats] or [Expr(lift(1.0))]
    while len(firsts) > 1:  # as a tree, which is not deep
        firsts = [reduce(operator.add, firsts[k : k + 2]) for k in range(0, len(firsts), 2)]
    sizes = Counter(simplify(lift(size)) for node in _operations(translation) for size in _sizes(translation, node))
    sums = [sum_over(Expr(size) * math.ceil(count / _SHARING), lambda _: firsts[0]) for size, count in sizes.items()]
    entry = exp(reduce(operator.add, sums, firsts[0]))
    results = []
    for node, fixed in zip(translation.outputs, translation.casts, strict=True):
        made = node.meta["val"]
        value = Value([*map(translation.sizes.of, made.shape)], lambda _: entry).to(sort_of(made.dtype))
        results.append(typed(value, made.dtype, fixed).term)
    return results
