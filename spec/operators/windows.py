"""Taking boxes out of a tensor, and putting them in."""

from opsem.spec import Int, Real, Shape, Tensor, axis_of, gradient, maximum, operator, require, setd, tensor, where


@operator
def window(x: Tensor, start: Shape, size: Shape) -> Tensor:
    """The box of the given size whose first entry is x[start].

    It crops an image, or takes one block of a matrix.
    """
    require((start.len == x.rank) & (size.len == x.rank), "one start and one size for each axis")
    require(start + size <= x.shape, "the window lies inside x")
    return tensor(size, lambda i: x[start + i])


@operator
def place(x: Tensor, update: Tensor, start: Shape) -> Tensor:
    """A copy of x in which the box that begins at start is overwritten.

    It writes a block back, as when new keys join a cache.
    """
    require((start.len == x.rank) & (update.rank == x.rank), "the update and the start have the axes of x")
    require(start + update.shape <= x.shape, "the window lies inside x")
    return tensor(x.shape, lambda i: where((start <= i) & (i < start + update.shape), update[i - start], x[i]))


@gradient(window)
def window_grad(dy: Tensor, x: Tensor, start: Shape, size: Shape) -> Tensor:
    """dy in the window, and zeros round it."""
    return place(tensor(x.shape, lambda _: 0.0), dy, start)


@gradient(place)
def place_grad(dy: Tensor, x: Tensor, update: Tensor, start: Shape) -> tuple[Tensor, Tensor]:
    """dy outside the window goes to x, and dy inside it to the update."""
    return place(dy, tensor(update.shape, lambda _: 0.0), start), window(dy, start, update.shape)


@operator
def concat(x: Tensor, y: Tensor, axis: Int) -> Tensor:
    """x and then y, along one axis.

    It joins features, batches or the parts of a sequence.
    """
    a = axis_of(x, axis)
    require(setd(x.shape, a, 0) == setd(y.shape, a, 0), "the other axes agree")
    n = x.shape[a]
    return tensor(setd(x.shape, a, n + y.shape[a]), lambda i: where(i[a] < n, x[i], y[setd(i, a, i[a] - n)]))


@gradient(concat)
def concat_grad(dy: Tensor, x: Tensor, y: Tensor, axis: Int) -> tuple[Tensor, Tensor]:
    """dy, cut where x ends."""
    a = axis_of(x, axis)
    return tensor(x.shape, lambda j: dy[j]), tensor(y.shape, lambda j: dy[setd(j, a, j[a] + x.shape[a])])


@operator
def strided_slice(x: Tensor, start: Shape, stop: Shape, step: Shape) -> Tensor:
    """x[start:stop:step] on every axis.

    It downsamples, or separates interleaved entries.
    """
    require((start.len == x.rank) & (stop.len == x.rank) & (step.len == x.rank), "one of each for each axis")
    require((start <= stop) & (stop <= x.shape), "the slice lies inside x")
    require(step >= 1, "the steps are positive")
    return tensor((stop - start + step - 1) // step, lambda i: x[start + i * step])


strided_slice_grad = strided_slice.gradient


@operator
def pad(x: Tensor, before: Shape, after: Shape, between: Shape, value: Real) -> Tensor:
    """x with copies of a value before, after and between its entries, on every axis.

    It gives an image its border, a sequence a common length, or a transposed convolution its gaps.
    """
    require((before.len == x.rank) & (after.len == x.rank) & (between.len == x.rank), "one of each for each axis")
    step = between + 1
    return tensor(
        before + x.shape + maximum(x.shape - 1, 0) * between + after,
        lambda i: where(
            (before <= i) & ((i - before) % step == 0) & ((i - before) // step < x.shape),
            x[(i - before) // step],
            value,
        ),
    )


@gradient(pad)
def pad_grad(dy: Tensor, x: Tensor, before: Shape, after: Shape, between: Shape, value: Real) -> Tensor:
    """dy at the places of the original entries."""
    return tensor(x.shape, lambda j: dy[before + j * (between + 1)])
