"""Windows that slide over images, whose axes are batch, channel, height and width."""

from collections.abc import Callable

from opsem.spec import Index, Int, Real, Shape, Tensor, max_over, operator, require, sum_over, tensor
from opsem.spec.operators.windows import pad


def _slid(
    x: Tensor, channels: Int, size: list[Int], stride: Shape, element: Callable[[Index, Int, Int], Real]
) -> Tensor:
    """`element` takes the index of a result, and the row and column where its window starts."""
    n, _, height, width = x.dims(4)
    require(stride.len == 2, "one stride for the height and one for the width")
    require(stride >= 1, "the strides are positive")
    require((size[0] >= 1) & (size[1] >= 1), "the window is not empty")
    require((size[0] <= height) & (size[1] <= width), "the window fits in the image")
    places = (height - size[0]) // stride[0] + 1, (width - size[1]) // stride[1] + 1
    return tensor([n, channels, *places], lambda i: element(i, i[2] * stride[0], i[3] * stride[1]))


@operator
def conv2d(x: Tensor, w: Tensor, stride: Shape, padding: Shape) -> Tensor:
    """For each filter in w, its dot product with each window of x, which is padded with zeros on both sides.

    It is the layer of a convolutional network. The filters are not flipped.

    Args:
        x: the images, as [batch, channels, height, width].
        w: the filters, as [filters, channels, height, width].
        stride: the step from one window to the next, down and across.
        padding: the rows of zeros above and below, and the columns of zeros on each side.

    Returns:
        out: each filter's response at each window, as [batch, filters, height, width].

    Example:
        conv2d(x=[[[[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]]]], w=[[[[1, 2], [3, -1]]]],
               stride=[2, 2], padding=[1, 1])
    """
    (_, channels, _, _), (filters, taken, *size) = x.dims(4), w.dims(4)
    require(taken == channels, "a filter has the channels of x")
    require(padding.len == 2, "one padding for the height and one for the width")
    margin = [0, 0, padding[0], padding[1]]
    padded = pad(x, margin, margin, [0, 0, 0, 0], 0)

    def response(i: Index, top: Int, left: Int) -> Real:
        return sum_over(
            [channels, *size], lambda t: padded[i[0], t[0], top + t[1], left + t[2]] * w[i[1], t[0], t[1], t[2]]
        )

    return _slid(padded, filters, size, stride, response)


def _pooled(x: Tensor, size: Shape, stride: Shape, fold: Callable[..., Real]) -> Tensor:
    _, channels, _, _ = x.dims(4)
    require(size.len == 2, "the window has a height and a width")
    window = [size[0], size[1]]
    return _slid(
        x, channels, window, stride, lambda i, top, left: fold(window, lambda t: x[i[0], i[1], top + t[0], left + t[1]])
    )


@operator
def max_pool2d(x: Tensor, size: Shape, stride: Shape) -> Tensor:
    """The maximum of each window. A NaN wins, and equal maxima share the gradient.

    It shrinks an image and keeps its strongest responses.

    Args:
        x: the images, as [batch, channels, height, width].
        size: the height and width of a window.
        stride: the step from one window to the next, down and across.

    Returns:
        out: the maximum of each window of each channel.

    Example:
        max_pool2d(x=[[[[1, 5, 2, 0], [3, 4, 8, 6], [7, 0, 1, 2], [2, 3, 4, 9]]]], size=[2, 2], stride=[2, 2])
    """
    return _pooled(x, size, stride, max_over)


@operator
def avg_pool2d(x: Tensor, size: Shape, stride: Shape) -> Tensor:
    """The mean of each window.

    It shrinks and smooths an image.

    Args:
        x: the images, as [batch, channels, height, width].
        size: the height and width of a window.
        stride: the step from one window to the next, down and across.

    Returns:
        out: the mean of each window of each channel.

    Example:
        avg_pool2d(x=[[[[1, 5, 2, 0], [3, 4, 8, 6], [7, 0, 1, 2], [2, 3, 4, 9]]]], size=[2, 2], stride=[2, 2])
    """
    return _pooled(x, size, stride, sum_over) / (size[0] * size[1])


conv2d_grad, max_pool2d_grad, avg_pool2d_grad = conv2d.gradient, max_pool2d.gradient, avg_pool2d.gradient
