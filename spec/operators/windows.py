"""Taking boxes out of a tensor, and putting them in."""

from opsem.spec import Int, Real, Shape, Tensor, axis_of, gradient, maximum, operator, require, setd, tensor, where


@operator
def window(x: Tensor, start: Shape, size: Shape) -> Tensor:
    """The box of the given size whose first element is x[start].

    It crops an image, or takes one block of a matrix.

    Args:
        x: the tensor to read.
        start: the index of the box's first element.
        size: the shape of the box.

    Returns:
        out: the box.

    Example:
        window(x=[[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]], start=[1, 1], size=[2, 2])
    """
    require((start.len == x.rank) & (size.len == x.rank), "one start and one size for each axis")
    require(start + size <= x.shape, "the window lies inside x")
    return tensor(size, lambda i: x[start + i])


@operator
def place(x: Tensor, update: Tensor, start: Shape) -> Tensor:
    """A copy of x in which the box that begins at start is overwritten.

    It writes a block back, as when new keys join a cache.

    Args:
        x: the tensor to start from.
        update: the values to write.
        start: the index at which the update's first element goes.

    Returns:
        out: x, with the box overwritten.

    Example:
        place(x=[[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]], update=[[-1, -2], [-3, -4]], start=[1, 2])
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

    Args:
        x: the first part.
        y: the second part.
        axis: the axis to join along. A negative one counts from the last.

    Returns:
        out: the two parts, joined.

    Example:
        concat(x=[[1, 2, 3], [4, 5, 6]], y=[[7], [8]], axis=1)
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

    It downsamples, or separates interleaved elements.

    Args:
        x: the tensor to read.
        start: the first position on each axis.
        stop: the position before which each axis ends.
        step: the distance between positions on each axis.

    Returns:
        out: the elements that were read.

    Example:
        strided_slice(x=[[1, 2, 3, 4, 5], [6, 7, 8, 9, 10], [11, 12, 13, 14, 15]],
                      start=[1, 0], stop=[3, 5], step=[1, 2])
    """
    require((start.len == x.rank) & (stop.len == x.rank) & (step.len == x.rank), "one of each for each axis")
    require((start <= stop) & (stop <= x.shape), "the slice lies inside x")
    require(step >= 1, "the steps are positive")
    return tensor((stop - start + step - 1) // step, lambda i: x[start + i * step])


strided_slice_grad = strided_slice.gradient


@operator
def pad(x: Tensor, before: Shape, after: Shape, between: Shape, value: Real) -> Tensor:
    """x with copies of a value before, after and between its elements, on every axis.

    It gives an image its border, a sequence a common length, or a transposed convolution its gaps.

    Args:
        x: the tensor to pad.
        before: the number of copies before the first element, on each axis.
        after: the number after the last element.
        between: the number between neighbours.
        value: what to pad with.

    Returns:
        out: x, padded.

    Example:
        pad(x=[[1, 2], [3, 4]], before=[1, 0], after=[0, 2], between=[0, 1], value=0)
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
    """dy at the places of the original elements."""
    return tensor(x.shape, lambda j: dy[before + j * (between + 1)])
