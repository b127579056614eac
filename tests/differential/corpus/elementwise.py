"""Activations and other functions of one element."""

import math

import numpy as np

from corpus.entries import FLOATS, HALVES, correct, faulty, widened
from corpus.parts import erf, sum_to, tanh_gelu
from opsem import ops

THREE = "float32 float16 bfloat16"


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def two_sided(x):
    small = np.exp(-abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def share(x):
    return 0.5 + 0.5 * erf(x * math.sqrt(0.5))


def density(x):
    return np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def tanh_gelu_grad(dy, x):
    t = np.tanh(0.7978845608028654 * (x + 0.044715 * x**3))
    return dy * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * 0.7978845608028654 * (1 + 0.134145 * x * x))


def from_bits(x):
    """The estimate that games use, after one of Newton's steps."""
    guess = np.asarray(0x5F3759DF - (x.view(np.int32) >> 1)).view(np.float32)
    return np.where((x > 1e-30) & (x < 1e30), guess * (1.5 - 0.5 * x * guess * guess), 1 / np.sqrt(x))


def shared(at_tie):
    def kernel(dy, x, y):
        to_x = np.where(x == y, at_tie[0], x > y).astype(dy.dtype)
        to_y = np.where(x == y, at_tie[1], y > x).astype(dy.dtype)
        return sum_to(dy * to_x, x.shape), sum_to(dy * to_y, y.shape)

    return widened(kernel)


def swiglu_grad(inner=1):
    return widened(lambda dy, a, b: (dy * b * (s := sigmoid(a)) * (1 + inner * a * (1 - s)), dy * a * s))


faulty("tanh form", ops.gelu, "float32 float64", tanh_gelu)
faulty("sigmoid form", ops.gelu, "float32 float16", widened(lambda x: x * sigmoid(1.702 * x)))
faulty("root of 2 in four digits", ops.gelu, "float32", lambda x: 0.5 * x * (1 + erf(x * 0.7071)))
faulty("tanh form", ops.gelu_grad, "float32", tanh_gelu_grad)
faulty("no density", ops.gelu_grad, "bfloat16", widened(lambda dy, x: dy * share(x)))
faulty("overflows", ops.sigmoid, THREE, widened(lambda x: np.exp(x) / (1 + np.exp(x))))
faulty("clamps at 8", ops.sigmoid, "float32", lambda x: sigmoid(x.clip(-8, 8)))
faulty("from x, not y", ops.sigmoid_grad, "float32", lambda dy, x: dy * x * (1 - x))
faulty("overflows", ops.sigmoid_grad, "float32", lambda dy, x: dy * np.exp(-x) / (1 + np.exp(-x)) ** 2)
faulty("overflows", ops.silu, "float32 bfloat16", widened(lambda x: x * np.exp(x) / (1 + np.exp(x))))
faulty("hard form", ops.silu, HALVES, widened(lambda x: x * (x / 6 + 0.5).clip(0, 1)))
faulty("overflows", ops.tanh, THREE, widened(lambda x: (np.exp(2 * x) - 1) / (np.exp(2 * x) + 1)))
faulty("saturates at 5", ops.tanh, "float32", lambda x: np.where(abs(x) > 5, np.sign(x), np.tanh(x)))
faulty("not squared", ops.tanh_grad, "float16", widened(lambda dy, x: dy * (1 - abs(np.tanh(x)))))
faulty("clamps at 80", ops.exp, "float32", lambda x: np.exp(np.minimum(x, 80)))
faulty("log₂e in five digits", ops.exp, "float32", lambda x: np.exp2(x * 1.4427))
faulty("adds an epsilon", ops.log, "float32", lambda x: np.log(x + 1e-12))
faulty("of the magnitude", ops.log, "bfloat16", widened(lambda x: np.log(abs(x))))
faulty("by the reciprocal, NaN at 0", ops.sqrt, "float32", lambda x: x * (1 / np.sqrt(x)))
faulty("no half", ops.sqrt_grad, "bfloat16", widened(lambda dy, x: dy / np.sqrt(x)))
faulty("one of Newton's steps", ops.rsqrt, "float32", from_bits)
faulty("reduces in float32", ops.sin, "float32", lambda x: np.sin(x - np.rint(x / math.tau) * math.tau))
faulty("as a shifted sine", ops.cos, "float32", lambda x: np.sin(x + math.pi / 2))
faulty("sign lost", ops.cos_grad, "float16", widened(lambda dy, x: dy * np.sin(x)))
faulty("NaN becomes 0", ops.relu, THREE, lambda x: np.fmax(x, x.dtype.type(0)))
faulty("by a product", ops.relu, "float32", lambda x: x * (x > 0))
faulty("mask from dy", ops.relu_grad, "float32", lambda dy, x: dy * (dy > 0))
faulty("NaN on one side", ops.maximum, "float32", lambda x, y: np.where(x > y, x, y))
faulty("both ties get it all", ops.maximum_grad, "float32 bfloat16", shared((1, 1)))
faulty("no tie gets any", ops.maximum_grad, "float32", shared((0, 0)))
faulty("gate on the other", ops.swiglu, "bfloat16", widened(lambda a, b: a * b * sigmoid(b)))
faulty("gate's slope lost", ops.swiglu_grad, THREE, swiglu_grad(0))

correct("erf last", ops.gelu, THREE, widened(lambda x: x * share(x)), max_size=300)
correct("as written", ops.gelu_grad, THREE, widened(lambda dy, x: dy * (share(x) + x * density(x))), max_size=300)
correct("two-sided", ops.sigmoid, FLOATS, widened(two_sided))
correct("from both sides", ops.sigmoid_grad, "float32", lambda dy, x: dy * two_sided(x) * two_sided(-x))
correct("by a quotient", ops.silu, FLOATS, widened(lambda x: x / (1 + np.exp(-x))))
correct("by tanh", ops.silu, THREE, widened(lambda x: x / 2 + x / 2 * np.tanh(x / 2)))
correct("from the output", ops.silu_grad, THREE, widened(lambda dy, x: dy * ((s := sigmoid(x)) + x * s * (1 - s))))
correct("by sigmoid", ops.tanh, THREE, widened(lambda x: 2 * sigmoid(2 * x) - 1))
correct("from the output", ops.tanh_grad, FLOATS, lambda dy, x: dy * (x.dtype.type(1) - np.tanh(x) * np.tanh(x)))
correct("base 2", ops.exp, THREE, widened(lambda x: np.exp2(x * math.log2(math.e))))
correct("base 2", ops.log, THREE, widened(lambda x: np.log2(x) * math.log(2)))
correct("root of the reciprocal", ops.rsqrt, "float32", lambda x: 1 / np.sqrt(x))
correct("from the output", ops.rsqrt_grad, THREE, widened(lambda dy, x: -0.5 * dy * (1 / np.sqrt(x)) ** 3))
correct("first of the ties", ops.maximum_grad, "float32 bfloat16", shared((1, 0)))
correct("gate in half", ops.swiglu, HALVES, lambda a, b: widened(lambda a: a * sigmoid(a))(a) * b)
correct("as written", ops.swiglu_grad, THREE, swiglu_grad())
