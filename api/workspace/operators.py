"""Caffe2's operators. Each only arranges its inputs for the catalogue's operators, which do the work.

A function's positional parameters are the operator's inputs, and its keyword parameters the attributes.
"""

import inspect
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opsem import ops
from opsem.reference.calls import evaluate
from opsem.reference.dtypes import Array
from opsem.spec import Indices, Int, SpecError, operator, require, tensor
from opsem.workspace import devices
from opsem.workspace.devices import Blob, OnDevice, device_of, moved


@dataclass(frozen=True)
class Adapter:
    function: Callable[..., Any]
    outputs: int | None = 1
    """None for one for each input and shard. The function then gets `shards`."""
    in_place: bool | None = None
    """Whether the output has to be the first input, or must not be."""
    is_copy: bool = False
    """Whether its inputs may be on any device."""
    why_more_inputs: str = ""

    def require_names(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        signature = inspect.signature(self.function)
        taken = [each for each in signature.parameters.values() if each.kind is not each.KEYWORD_ONLY]
        try:
            signature.replace(parameters=taken).bind(*inputs)
        except TypeError:
            forms = [
                f"{p.name}..." if p.kind is p.VAR_POSITIONAL else p.name if p.default is p.empty else f"[{p.name}]"
                for p in taken
            ]
            reason = self.why_more_inputs * (len(inputs) < len(taken))
            raise SpecError(f"its inputs are ({', '.join(forms)}), but it was given {len(inputs)}{reason}") from None
        if self.outputs is None and (not outputs or len(outputs) % len(inputs)):
            raise SpecError(
                f"each shard has {len(inputs)} outputs, one for each input, but it was given {len(outputs)}"
            )
        if self.outputs not in (None, len(outputs)):
            raise SpecError(f"it has {self.outputs} output{'s' * (self.outputs != 1)}, but was given {len(outputs)}")
        if self.in_place not in (None, outputs[0] == inputs[0]):
            must = "must run in place, with" if self.in_place else "cannot run in place, with"
            raise SpecError(f"it {must} {inputs[0]!r} as its output")


def _attribute(name: str, value: Any) -> int:
    if value is None:
        raise SpecError(f"{name} is missing: give it as an attribute or as an input")
    if not isinstance(value, numbers.Integral | np.bool_):
        raise SpecError(f"the attribute {name} must be an integer, not {value!r}")
    return int(value)


def _integers(name: str, array: Array) -> Array:
    if array.dtype.kind not in "iu":
        raise SpecError(f"{name} must hold integers, not {array.dtype}")
    return array


def _only_integer(name: str, array: Array) -> int:
    if array.size != 1:
        raise SpecError(f"{name} must hold one integer, but has shape {array.shape}")
    return int(_integers(name, array).item())


def _tiling(x: Array, inputs: Sequence[Array | None], attributes: Sequence[Any]) -> tuple[int, int, list[int]]:
    """The number of tiles, the axis, and the count for every axis. An input wins over an attribute."""
    found = []
    for name, given, attribute in zip(("tiles", "axis"), inputs, attributes, strict=True):
        if given is not None and given.shape != (1,):
            raise SpecError(f"the input for {name} must have shape (1,), not {given.shape}")
        found.append(_attribute(name, attribute) if given is None else _only_integer(name, given))
    tiles, axis = found
    if tiles < 0:
        raise SpecError(f"tiles must not be negative, but is {tiles}")
    if not -x.ndim <= axis < x.ndim:
        raise SpecError(f"there is no axis {axis} in a tensor of shape {x.shape}")
    return tiles, axis, [tiles if k == axis % x.ndim else 1 for k in range(x.ndim)]


def _tile(
    X: Array, tiles_input: Array | None = None, axis_input: Array | None = None, *, tiles: Any = None, axis: Any = None
) -> list[Array]:
    return [evaluate(ops.tile, X, _tiling(X, (tiles_input, axis_input), (tiles, axis))[2])]


def _tile_gradient(
    dY: Array, tiles_input: Array | None = None, axis_input: Array | None = None, *, tiles: Any = None, axis: Any = None
) -> list[Array]:
    tiles, axis, reps = _tiling(dY, (tiles_input, axis_input), (tiles, axis))
    shape = [size // max(count, 1) for size, count in zip(dY.shape, reps, strict=True)]
    if shape[axis] * tiles != dY.shape[axis]:
        raise SpecError(f"tiles must divide the axis, but it is {tiles} and axis {axis} has size {dY.shape[axis]}")
    return [evaluate(ops.tile_grad, dY, _stand_in(shape, dY), reps)]


def _stand_in(shape: Sequence[int], like: Array) -> Array:
    """For an input of which a gradient needs only the shape."""
    return np.broadcast_to(np.zeros((), like.dtype), shape)


@operator
def packed_keys(keys: Indices, shards: Int) -> Indices:
    """Each key's number within its shard."""
    require(shards >= 1, "there is a shard")
    return tensor(keys.shape, lambda i: keys[i] // shards)


def _columns(keys: Array, data: Sequence[Array], shards: int, pack_first_input: Any) -> list[Array]:
    """What is dealt to the shards, with a row for each key: the keys and then the data."""
    for k, values in enumerate(data):
        if values.shape[: keys.ndim] != keys.shape:
            raise SpecError(
                f"data input {k} has shape {values.shape}, which does not start with the keys' {keys.shape}"
            )
    first, *rest = [each.reshape(keys.size, *each.shape[keys.ndim :]) for each in (_integers("keys", keys), *data)]
    if _attribute("pack_first_input", pack_first_input):
        first = evaluate(packed_keys, first, shards).astype(keys.dtype)
    return [first, *rest]


def _partition(keys: Array, *data: Array, pack_first_input: Any = 0, shards: int) -> list[Array]:
    columns = _columns(keys, data, shards, pack_first_input)
    if not data:
        return [*evaluate(ops.partition, keys.reshape(-1), columns[0], shards)]
    dealt = evaluate(ops.partition, keys.reshape(-1), np.arange(keys.size), shards)  # row numbers, to sort only once
    return [column.take(rows, 0) for rows in dealt for column in columns]


def _lengths_partition(
    lengths: Array, keys: Array, *data: Array, pack_first_input: Any = 0, shards: int
) -> list[Array]:
    columns = _columns(keys, data, shards, pack_first_input)
    outputs: list[Array] = []
    for counts, rows in zip(*evaluate(ops.lengths_partition, lengths, keys, np.arange(keys.size), shards), strict=True):
        outputs += [counts.astype(lengths.dtype), *[column.take(rows, 0) for column in columns]]
    return outputs


def _gather_by_key(keys: Array, part: Array, *parts: Array) -> list[Array]:
    return [evaluate(ops.gather_by_key, keys, [part, *parts])]


def _copy_rows(X: Array, indices: Array, row: Array) -> list[Array]:
    return [evaluate(ops.copy_rows_to_tensor, X, indices, row)]


def _copy_rows_gradient(dY: Array, indices: Array) -> list[Array]:
    return [*evaluate(ops.copy_rows_to_tensor_grad, dY, dY, indices, _stand_in(dY.shape[1:], dY))]


def _one_hot(indices: Array, index_size: Array) -> list[Array]:
    if indices.ndim != 1:
        raise SpecError(f"the indices must be a vector, but have shape {indices.shape}")
    return [evaluate(ops.one_hot, indices, _only_integer("index_size", index_size))]


def _table(x: Array, lengths: Array, entries: Array) -> tuple[Array, Array, Array]:
    if not x.ndim:
        raise SpecError("X must have an axis for the batch, but has rank 0")
    return x.reshape(len(x), math.prod(x.shape[1:])), lengths.reshape(-1), entries.reshape(-1)


def _batch_one_hot(X: Array, lengths: Array, values: Array) -> list[Array]:
    return [evaluate(ops.batch_one_hot, *_table(_integers("X", X), lengths, values))]


def _batch_bucket_one_hot(X: Array, lengths: Array, boundaries: Array) -> list[Array]:
    return [evaluate(ops.batch_bucket_one_hot, *_table(X, lengths, boundaries)).astype(np.float32, copy=False)]


def _segment_one_hot(lengths: Array, indices: Array, index_size: Array) -> list[Array]:
    if (depth := _only_integer("index_size", index_size)) < 1:
        raise SpecError(f"index_size must be positive, but is {depth}")
    return [evaluate(ops.segment_one_hot, lengths, indices, depth)]


def _copy_on_device_like(X: Blob, like: Blob) -> list[Blob]:
    if isinstance(X, OnDevice) or isinstance(like, OnDevice):
        return [moved(X, device_of(like))]
    return [evaluate(ops.identity, X)]


def _copy(X: Blob) -> list[Blob]:
    return _copy_on_device_like(X, X)


def _copy_to_gpu(X: Blob, *, device_option: Any = "cuda") -> list[Blob]:
    if isinstance(X, OnDevice):
        raise SpecError(f"its input must be on the CPU, but is on {X.device}")
    return [moved(X, devices.gpu(str(device_option)))]


def _copy_to_cpu(X: Blob) -> list[Blob]:
    if not isinstance(X, OnDevice):
        raise SpecError("its input must be on a GPU, but is on the CPU")
    return [moved(X, "cpu")]


OPERATORS = {
    "Tile": Adapter(_tile),
    "TileGradient": Adapter(_tile_gradient),
    "Partition": Adapter(_partition, outputs=None),
    "LengthsPartition": Adapter(_lengths_partition, outputs=None),
    "GatherByKey": Adapter(_gather_by_key),
    "CopyRowsToTensor": Adapter(_copy_rows, in_place=True),
    "CopyRowsToTensorGradient": Adapter(
        _copy_rows_gradient,
        outputs=2,
        why_more_inputs=". Caffe2's form without the indices is not the adjoint: it leaves a gradient in the rows "
        "that were overwritten, and gives the row none. The outputs here are (dX, d_row)",
    ),
    "OneHot": Adapter(_one_hot),
    "BatchOneHot": Adapter(_batch_one_hot),
    "BatchBucketOneHot": Adapter(_batch_bucket_one_hot),
    "SegmentOneHot": Adapter(_segment_one_hot),
    "Identity": Adapter(_copy, is_copy=True),
    "Copy": Adapter(_copy, in_place=False, is_copy=True),
    "CopyOnDeviceLike": Adapter(_copy_on_device_like, is_copy=True),
    "CopyCPUToGPU": Adapter(_copy_to_gpu, is_copy=True),
    "CopyGPUToCPU": Adapter(_copy_to_cpu, is_copy=True),
}
