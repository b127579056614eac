"""One-hot encodings."""

from opsem.spec import Indices, Int, Tensor, cast, join, operator, require, tensor


@operator
def one_hot(indices: Indices, depth: Int) -> Tensor:
    """A new last axis of float32 zeros, with a 1 at each index."""
    require(depth >= 0, "the depth is not negative")
    require((0 <= indices) & (indices < depth), "each index is below the depth")
    return tensor(join(indices.shape, depth), lambda i: cast(indices[i[:-1]] == i[-1], "float32"))
