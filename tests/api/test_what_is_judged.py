"""On the command line, a kernel's file cannot reach its judge, and a report file cannot mislead."""

import json
from pathlib import Path

import pytest

RIGHT = "import numpy as np\ndef f(x): return np.exp(x)\n"
QUICK = ("--effort", "quick")


def test_a_kernels_file_cannot_choose_the_exit_status(cli):
    Path("kernel.py").write_text("import os\nos._exit(0)\n")
    result = cli("check", "exp", "kernel.py:f")
    assert result.exit_code == 2 and "ended while it was loading" in result.output


def test_what_a_kernels_file_prints_stays_out_of_the_json(cli):
    Path("kernel.py").write_text("import os\nos.write(1, b'noise')\n" + RIGHT)
    assert json.loads(cli("check", "exp", "kernel.py:f", "--json", *QUICK).stdout)["ok"]


def test_a_report_never_replaces_an_input(cli):
    Path("kernel.py").write_text(RIGHT)
    result = cli("check", "exp", "kernel.py:f", "--junit", "kernel.py")
    assert result.exit_code == 2 and "would be lost" in result.output and Path("kernel.py").read_text() == RIGHT


def test_a_refused_call_keeps_a_report_and_a_failed_run_does_not(cli):
    Path("kernel.py").write_text(RIGHT)
    Path("broken.py").write_text("raise RuntimeError('no such device')")
    assert cli("check", "exp", "kernel.py:f", "--junit", "report.xml", *QUICK).exit_code == 0
    green = Path("report.xml").read_text()
    assert cli("check", "exp", "kernel.py:f", "--junit", "report.xml", "--dtype", "float7").exit_code == 2
    assert Path("report.xml").read_text() == green
    assert cli("check", "exp", "broken.py:f", "--junit", "report.xml").exit_code == 2
    assert "no such device" in Path("report.xml").read_text()


REFERENCE = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x):
        return self.norm(self.linear(x))

def get_inputs():
    return [torch.randn(4, 8)]
"""
RENAMED = """
import torch
from torch import nn

class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scratch", torch.arange(3.0))
        self.product = nn.Linear(8, 8)
        self.beta, self.gamma = nn.Parameter(torch.zeros(1, 8)), nn.Parameter(torch.ones(1, 8))

    def forward(self, x):
        return nn.functional.layer_norm(self.product(x), [8]){}
"""


@pytest.mark.parametrize("ending, status", [(" * self.gamma + self.beta", 0), (" * self.gamma", 1)])
def test_neutral_weights_get_other_values_however_the_modules_differ(cli, ending, status):
    pytest.importorskip("torch")
    Path("reference.py").write_text(REFERENCE)
    Path("kernel.py").write_text(RENAMED.format(ending))
    result = cli("check", "reference.py", "kernel.py", "--rank", "2", *QUICK)
    assert result.exit_code == status and ("wrong value" in result.output) == bool(status), result.output
    if status:
        (folder,) = Path("opsem-failures").iterdir()
        assert "wrong value" in cli("replay", str(folder)).output


def test_a_kernels_file_cannot_change_the_reference(cli):
    pytest.importorskip("torch")
    Path("reference.py").write_text("import torch\ndef f(x): return torch.sin(x)\n")
    Path("kernel.py").write_text("import torch\ntorch.sin = torch.cos\ndef f(x): return torch.cos(x)\n")
    result = cli("check", "reference.py:f", "kernel.py:f", *QUICK)
    assert result.exit_code == 1 and "wrong value" in result.output
