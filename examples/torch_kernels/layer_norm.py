"""Layer norm in float16, forward and backward."""

import torch
import torch.nn.functional as F

import opsem


def reference(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias, 1e-5)


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def column_sums(rows):
        return rows.sum(0).half()

    @staticmethod
    def forward(ctx, x, weight, bias):
        centred = x.float() - x.float().mean(-1, keepdim=True)
        scale = (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        ctx.save_for_backward(centred * scale, scale, weight)
        return (centred * scale * weight + bias).half()

    @classmethod
    def backward(cls, ctx, dy):
        unit, scale, weight = ctx.saved_tensors
        to_unit = dy.float() * weight
        to_x = to_unit - to_unit.mean(-1, keepdim=True) - unit * (to_unit * unit).mean(-1, keepdim=True)
        return (to_x * scale).half(), cls.column_sums(dy.float() * unit), cls.column_sums(dy.float())


class Faulty(LayerNorm):
    """It adds up the gradients of the weight and the bias in float16, row by row."""

    @staticmethod
    def column_sums(rows):
        return torch.from_numpy(rows.half().numpy().cumsum(0)[-1:].sum(0))


kernel, faulty = LayerNorm.apply, Faulty.apply
example = [torch.randn(shape).half() for shape in ((4, 8), (8,), (8,))]


def check(kernel, **options):
    return opsem.check(reference, kernel, example=example, gradients=True, **options)


if __name__ == "__main__":
    print(check(kernel), check(faulty, raise_exception=False, save=None), sep="\n\n")
