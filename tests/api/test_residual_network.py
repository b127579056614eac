"""The example network learns, and its layers' backward passes give PyTorch's gradients."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import opsem

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "residual_network.py")


def test_the_loss_falls(capsys):
    runpy.run_path(EXAMPLE, run_name="__main__")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) >= 5
    assert losses[-1] < losses[0] / 10


def test_gradients_equal_autograd():
    torch = pytest.importorskip("torch")
    example, rng = runpy.run_path(EXAMPLE), np.random.default_rng(1)
    for x, target in zip(*example["samples"](rng, 5), strict=True):
        weights = example["initial_weights"](rng)
        embed, mix, hidden, head = leaves = [torch.tensor(weight, requires_grad=True) for weight in weights]
        h = embed @ torch.tensor(x)
        h = torch.tanh(h + mix @ h)
        loss = (head @ (h + torch.tanh(hidden @ h)) - torch.tensor(target)).square().sum() / 2
        wanted = [loss.detach(), *torch.autograd.grad(loss, leaves)]
        found = opsem.evaluate(example["loss_and_gradients"], *weights, x, target)
        for ours, theirs in zip(found, wanted, strict=True):
            np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-12, atol=1e-14, strict=True)
