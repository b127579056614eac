"""Cross-entropy with ignored labels, smoothing and a choice of reduction. It leaves its gradient in the logits."""

import torch
import torch.nn.functional as F

import opsem

IGNORED = -100


def reference(logits, labels, smoothing, reduction):
    return F.cross_entropy(logits, labels, ignore_index=IGNORED, label_smoothing=smoothing, reduction=reduction)


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def rows_in_the_mean(is_kept):
        return is_kept.sum()

    @classmethod
    def forward(cls, ctx, logits, labels, smoothing, reduction):
        is_kept, places = labels != IGNORED, labels.clamp(min=0)[:, None]
        scores = logits.float().log_softmax(1)
        losses = -(1 - smoothing) * scores.gather(1, places)[:, 0] - smoothing * scores.mean(1)
        wanted = torch.zeros_like(scores).scatter_(1, places, 1 - smoothing) + smoothing / logits.shape[1]
        rows = cls.rows_in_the_mean(is_kept) if reduction == "mean" else 1
        ctx.gradient = logits.detach().copy_(torch.where(is_kept[:, None], (scores.exp() - wanted) / rows, 0))
        losses = torch.where(is_kept, losses, 0)
        return (losses if reduction == "none" else losses.sum() / rows).to(logits.dtype)

    @staticmethod
    def backward(ctx, dy):
        return ctx.gradient * dy[..., None], None, None, None


class Faulty(CrossEntropy):
    """Its mean counts the rows that are ignored."""

    @staticmethod
    def rows_in_the_mean(is_kept):
        return torch.tensor(len(is_kept))


kernel, faulty = CrossEntropy.apply, Faulty.apply
example = torch.randn(4, 8), torch.tensor([1, 7, IGNORED, 0]), 0.1, "mean"
also = {"reduction": ["sum", "none"], "smoothing": []}


def check(kernel, **options):
    return opsem.check(reference, kernel, example=example, also=also, gradients=True, overwrites=["logits"], **options)


if __name__ == "__main__":
    print(check(kernel), check(faulty, raise_exception=False, save=None), sep="\n\n")
