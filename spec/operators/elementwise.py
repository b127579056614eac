"""Functions of each element on its own."""

from opsem.spec import Index, Real, Tensor, gradient, operator, pi, primitives, require, tensor, where
from opsem.spec.theory.broadcasting import broadcasting


def _logistic(value: Real) -> Real:
    return 1 / (1 + primitives.exp(-value))


def _normal_share(value: Real) -> Real:
    return 0.5 * (1 + primitives.erf(value / primitives.sqrt(2)))


@operator
def maximum(x: Tensor, y: Tensor) -> Tensor:
    """The larger of x and y, element by element. Both broadcast, a NaN wins, and equal elements share the gradient.

    It clamps from below.

    Args:
        x, y: the values to compare.

    Returns:
        out: the larger of each pair.

    Example:
        maximum(x=[[1], [4]], y=[0, 2, 5])
    """
    return broadcasting(primitives.maximum, x, y)


@operator
def relu(x: Tensor) -> Tensor:
    """The larger of each element and 0.

    It is the cheapest activation.

    Args:
        x: the values.

    Returns:
        out: x, with 0 for each negative element.

    Example:
        relu(x=[[-2, -1, 0], [0.5, 1, 3]])
    """
    return primitives.maximum(x, 0)


@gradient(relu)
def relu_grad(dy: Tensor, x: Tensor) -> Tensor:
    """dy where x is positive."""
    return tensor(x.shape, lambda j: where(x[j] > 0, dy[j], 0))


@operator
def exp(x: Tensor) -> Tensor:
    """e to the power of each element.

    It turns logarithms of probabilities back into probabilities.

    Args:
        x: the exponents.

    Returns:
        out: the exponentials.

    Example:
        exp(x=[[-2, -1, 0], [0.5, 1, 3]])
    """
    return primitives.exp(x)


@operator
def log(x: Tensor) -> Tensor:
    """The natural logarithm of each element: -inf at 0, and NaN below.

    It turns products of probabilities into sums.

    Args:
        x: the values.

    Returns:
        out: the logarithms.

    Example:
        log(x=[[0, 0.5, 1], [2, 10, 100]])
    """
    return primitives.log(x)


@operator
def sqrt(x: Tensor) -> Tensor:
    """The square root of each element, and NaN below 0.

    It gives a norm from a sum of squares.

    Args:
        x: the values.

    Returns:
        out: the square roots.

    Example:
        sqrt(x=[[0, 0.25, 1], [2, 4, 9]])
    """
    return primitives.sqrt(x)


@operator
def rsqrt(x: Tensor) -> Tensor:
    """1 over the square root of each element.

    It is the factor by which a normalisation or an optimiser scales.

    Args:
        x: the values.

    Returns:
        out: the reciprocals of the square roots.

    Example:
        rsqrt(x=[[0.01, 0.25, 1], [2, 4, 16]])
    """
    return 1 / primitives.sqrt(x)


@operator
def sin(x: Tensor) -> Tensor:
    """The sine of each element, in radians.

    With cos it makes the tables of a positional encoding.

    Args:
        x: the angles, in radians.

    Returns:
        out: the sines.

    Example:
        sin(x=[[-2, -1, 0], [0.5, 1, 3]])
    """
    return primitives.sin(x)


@operator
def cos(x: Tensor) -> Tensor:
    """The cosine of each element, in radians.

    With sin it makes the tables of a positional encoding.

    Args:
        x: the angles, in radians.

    Returns:
        out: the cosines.

    Example:
        cos(x=[[-2, -1, 0], [0.5, 1, 3]])
    """
    return primitives.cos(x)


@operator
def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent of each element.

    It squeezes a state or a logit into (-1, 1).

    Args:
        x: the values.

    Returns:
        out: the hyperbolic tangents.

    Example:
        tanh(x=[[-2, -1, 0], [0.5, 1, 3]])
    """
    return primitives.tanh(x)


@operator
def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(-x)), element by element.

    It turns a logit into a probability or a gate.

    Args:
        x: the logits.

    Returns:
        out: the probabilities.

    Example:
        sigmoid(x=[[-2, -1, 0], [0.5, 1, 3]])
    """
    return _logistic(x)


@gradient(sigmoid)
def sigmoid_grad(dy: Tensor, x: Tensor) -> Tensor:
    """dy · y · (1 - y), where y is the sigmoid. Unlike the derived formula, this cannot overflow."""
    return tensor(x.shape, lambda j: dy[j] * (_logistic(x[j]) * (1 - _logistic(x[j]))))


@operator
def gelu(x: Tensor) -> Tensor:
    """Each element times the share of the normal distribution below it. This is the erf form, not the tanh one.

    It is the activation of most transformers.

    Args:
        x: the values.

    Returns:
        out: the activations.

    Example:
        gelu(x=[[-2, -1, 0], [0.5, 1, 3]])
    """
    return tensor(x.shape, lambda i: x[i] * _normal_share(x[i]))


@gradient(gelu)
def gelu_grad(dy: Tensor, x: Tensor) -> Tensor:
    """dy times the normal distribution's share below x, plus x times its density there."""

    def density(j: Index) -> Real:
        return primitives.exp(-0.5 * x[j] * x[j]) / (primitives.sqrt(2) * primitives.sqrt(pi))

    return tensor(x.shape, lambda j: dy[j] * (_normal_share(x[j]) + x[j] * density(j)))


@operator
def silu(x: Tensor) -> Tensor:
    """Each element times its sigmoid.

    It is a smooth activation, also called swish.

    Args:
        x: the values.

    Returns:
        out: the activations.

    Example:
        silu(x=[[-2, -1, 0], [0.5, 1, 3]])
    """
    return tensor(x.shape, lambda i: x[i] * _logistic(x[i]))


@gradient(silu)
def silu_grad(dy: Tensor, x: Tensor) -> Tensor:
    """dy · s · (1 + x · (1 - s)), where s is the sigmoid."""
    return tensor(x.shape, lambda j: dy[j] * (_logistic(x[j]) * (1 + x[j] * (1 - _logistic(x[j])))))


@operator
def swiglu(a: Tensor, b: Tensor) -> Tensor:
    """silu(a) · b, element by element.

    It is the gate in a transformer's feed-forward layer.

    Args:
        a: the gate, which goes through silu.
        b: the values that it gates.

    Returns:
        out: the gated values.

    Example:
        swiglu(a=[-2, 0, 1, 3], b=[1, 2, 3, -1])
    """
    require(a.shape == b.shape, "the shapes are equal")
    return tensor(a.shape, lambda i: silu(a)[i] * b[i])


@gradient(swiglu)
def swiglu_grad(dy: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """dy · b goes through silu to a, and dy · silu(a) goes to b."""
    return silu_grad(tensor(a.shape, lambda j: dy[j] * b[j]), a), swiglu(a, dy)


maximum_grad, exp_grad, log_grad, sqrt_grad = maximum.gradient, exp.gradient, log.gradient, sqrt.gradient
rsqrt_grad, sin_grad, cos_grad, tanh_grad = rsqrt.gradient, sin.gradient, cos.gradient, tanh.gradient
