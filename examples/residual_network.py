"""Train a small residual network on the reference: python examples/residual_network.py

The network is built from the layer combinators, and its gradients come from their own backward passes.
"""

from functools import reduce

import numpy as np

import opsem
from opsem.spec import Real, Row, Tensor, definition, tanh
from opsem.spec.theory.layers import adder, dotn, fork, identity, in_sequence, linear, residual

INPUTS, WIDTH, OUTPUTS = 3, 12, 2
SHAPES = [(WIDTH, INPUTS), (WIDTH, WIDTH), (WIDTH, WIDTH), (OUTPUTS, WIDTH)]


def squash(x):
    """A layer of our own: its output, and a backward pass that gives dx and no gradient to a weight."""
    y = tanh(x)
    return y, lambda dy: (dy * (1 - y * y), [])


@definition
def loss_and_gradients(
    embed: Tensor, mix: Tensor, hidden: Tensor, head: Tensor, x: Row, target: Row
) -> tuple[Real, Tensor, Tensor, Tensor, Tensor]:
    """Half the squared error on one sample, and its gradient to each weight."""
    block = in_sequence(fork(identity, in_sequence(linear(hidden), squash)), adder)  # h + tanh(hidden·h)
    network = reduce(in_sequence, [linear(embed), residual(mix), squash, block, linear(head)])
    y, backward = network(x)
    error = y - target
    _, gradients = backward(error)
    return dotn(error, error) / 2, *gradients


def initial_weights(rng):
    return [rng.normal(0, 0.5 / np.sqrt(columns), (rows, columns)) for rows, columns in SHAPES]


def samples(rng, count):
    """Points in a cube, with two functions of them that no linear map fits."""
    x = rng.uniform(-1, 1, (count, INPUTS))
    return x, np.stack([np.sin(3 * x[:, 0]), np.tanh(4 * (x[:, 1] - x[:, 2]))], axis=1)


def train(epochs=40, rate=0.05):
    """Stochastic gradient descent. Yields each epoch's mean loss."""
    rng = np.random.default_rng(0)
    weights, (inputs, targets) = initial_weights(rng), samples(rng, 64)
    for _ in range(epochs):
        losses = []
        for k in rng.permutation(len(inputs)):
            loss, *gradients = opsem.evaluate(loss_and_gradients, *weights, inputs[k], targets[k])
            weights = [weight - rate * gradient for weight, gradient in zip(weights, gradients, strict=True)]
            losses.append(loss)
        yield np.mean(losses)


if __name__ == "__main__":
    for epoch, loss in enumerate(train(), 1):
        if epoch == 1 or epoch % 5 == 0:
            print(f"epoch {epoch:2}  loss {loss:.4f}")
