"""Offsets, lengths, keys and sorted boundaries are built from a user's requirements alone, at any size."""

from random import Random

import numpy as np
import pytest

from opsem import ops
from opsem.differential.generating.schedule import Schedule
from opsem.differential.generating.space import Space
from opsem.differential.settings import Settings
from opsem.reference.calls import Call
from opsem.spec import Indices, Tensor, count, for_all, operator, require, sum_over, tensor


@operator
def span_sums(x: Tensor, starts: Indices, ends: Indices) -> Tensor:
    (n,), (m,) = x.dims(1), starts.dims(1)
    require((ends.shape == [m]) & (starts >= 0) & (ends <= n))
    require(for_all(m, lambda k: starts[k] <= ends[k]))
    return tensor([m], lambda i: sum_over(ends[i] - starts[i], lambda k: x[starts[i] + k]))


@operator
def looked_up(codes: Indices, lengths: Indices, words: Tensor) -> Tensor:
    """Each column of codes has its own part of the words."""
    (rows, columns), (total,) = codes.dims(2), words.dims(1)
    require((lengths.shape == [columns]) & (lengths >= 0) & (codes >= 0))
    require(sum_over(columns, lambda c: lengths[c]) == total)
    require(for_all(codes.shape, lambda i: codes[i] < lengths[i[1]]))
    return tensor([rows, columns], lambda i: words[sum_over(i[1], lambda c: lengths[c]) + codes[i]])


@operator
def row_buckets(x: Tensor, edges: Tensor) -> Tensor:
    (rows, _), (listed, m) = x.dims(2), edges.dims(2)
    require(listed == rows)
    require(for_all(rows, lambda r: for_all(m - 1, lambda k: edges[r, k] < edges[r, k + 1])))
    return tensor(x.shape, lambda i: count(m, lambda k: edges[i[0], k] < x[i]))


def arguments_of(op, dtype="float32"):
    settings = Settings(effort="quick")
    schedule = Schedule(Space(op, settings.domains(op)[0], 0, 6, 3), settings, np.dtype(dtype), Random(0))
    with np.errstate(all="ignore"):
        found = [batch.cases[0].args for batch in schedule]
    assert not schedule.builder.unbuilt and all(Call(op, *args) for args in found)
    return found


@pytest.mark.parametrize(
    ("op", "position"),
    [(span_sums, 1), (looked_up, 0), (row_buckets, 1), (ops.partition, 0), (ops.gather_by_key, 0)],
    ids=lambda value: getattr(value, "name", value),
)
def test_long_arguments_are_built(op, position):
    assert max(args[position].size for args in arguments_of(op)) > 4096


def test_the_parts_of_a_gradient_match_a_short_last_piece():
    assert any(len({piece.shape for piece in dy}) > 1 for dy, *_ in arguments_of(ops.split_every_grad))


def test_boundaries_are_sorted_only_within_their_column():
    assert any((np.diff(edges) < 0).any() for _, _, edges in arguments_of(ops.batch_bucket_one_hot, "int32"))
