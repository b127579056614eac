"""Rotary embedding that reads half of each table, and overwrites `q` and `k`."""

import torch

import opsem


def reference(q, k, cos, sin):
    def rotated(x):
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1) * sin

    return rotated(q), rotated(k)


def kernel(q, k, cos, sin, kept=torch.clone):
    half = q.shape[-1] // 2
    cos, sin = cos[:, :half], sin[:, :half]
    for x in (q, k):
        first, second = kept(x[..., :half]), x[..., half:]
        x[..., :half] = first * cos - second * sin
        x[..., half:] = second * cos + first * sin


def faulty(q, k, cos, sin):
    """It reads the first half again after it has overwritten it."""
    kernel(q, k, cos, sin, kept=lambda first: first)


def tables(cos):
    """Real ones, whose halves are equal."""
    positions, half = cos.shape[0], cos.shape[1] // 2
    angles = torch.outer(torch.arange(positions), 10_000 ** -(torch.arange(half) / half)).repeat(1, 2)
    return {"cos": angles.cos(), "sin": angles.sin()}


example = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8), torch.randn(5, 8), torch.randn(5, 8)


def check(kernel, **options):
    even = {"requires": lambda q: q.shape[-1] % 2 == 0}
    return opsem.check(reference, kernel, example=example, inplace=["q", "k"], build=tables, **even, **options)


if __name__ == "__main__":
    print(check(kernel), check(faulty, raise_exception=False, save=None), sep="\n\n")
