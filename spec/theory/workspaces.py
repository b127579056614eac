"""A workspace as the list of its feeds since the last reset: a name and a tensor for each."""

from opsem.spec.definitions import definition
from opsem.spec.parameters import Bool, Index, Int, Tensor, Tensors
from opsem.spec.primitives import exists, max_over, require, sequence, where
from opsem.spec.theory.shapes import join


@definition
def feed(names: Index, blobs: Tensors, name: Int, blob: Tensor) -> tuple[Index, Tensors]:
    """The workspace after one more feed."""
    require(blobs.len == names.len, "one tensor for each name")
    return join(names, name), sequence(blobs.len + 1, lambda k: where(k < blobs.len, blobs[k], blob))


@definition
def reset(names: Index, blobs: Tensors) -> tuple[Index, Tensors]:
    """The workspace after a reset."""
    return names[:0], blobs[:0]


@definition
def has_blob(names: Index, name: Int) -> Bool:
    """The name has been fed."""
    return exists(names.len, lambda k: names[k] == name)


@definition
def fetch(names: Index, blobs: Tensors, name: Int) -> Tensor:
    """The tensor under a name."""
    require(blobs.len == names.len, "one tensor for each name")
    require(has_blob(names, name), "the name has been fed")
    return blobs[max_over(names.len, lambda k: where(names[k] == name, k, 0))]
