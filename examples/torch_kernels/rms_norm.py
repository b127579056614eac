"""RMSNorm with a `1 + w` weight, whose backward pass overwrites `dy`."""

import torch

import opsem


def reference(x, weight):
    h = x.float()
    return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + weight.float())).to(x.dtype)


class RMSNorm(torch.autograd.Function):
    offset_in_backward = 1

    @staticmethod
    def forward(ctx, x, weight):
        h = x.float()
        scale = ((h * h).sum(-1, keepdim=True) / x.shape[-1] + 1e-6).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        return (h * scale * (1 + weight.float())).to(x.dtype)

    @classmethod
    def backward(cls, ctx, dy):
        x, weight, scale = ctx.saved_tensors
        unit = x.float() * scale
        to_weight = (dy.float() * unit).sum(0).to(weight.dtype)
        to_unit = dy.float() * (cls.offset_in_backward + weight.float())
        return dy.copy_((to_unit - unit * (to_unit * unit).mean(-1, keepdim=True)) * scale), to_weight


class Faulty(RMSNorm):
    """Its backward pass forgets the 1."""

    offset_in_backward = 0


kernel, faulty = RMSNorm.apply, Faulty.apply
example = (torch.randn(4, 8), torch.randn(8))


def check(kernel, **options):
    return opsem.check(
        reference, kernel, example=example, dtypes=["float32", "bfloat16"], gradients=True, overwrites=["dy"], **options
    )


if __name__ == "__main__":
    print(check(kernel), check(faulty, raise_exception=False, save=None), sep="\n\n")
