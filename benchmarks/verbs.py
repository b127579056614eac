"""The CPU time of every verb, from the command line and from Python, on a small and a large input.

python benchmarks/verbs.py
"""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

FILE = """
import numpy as np
import opsem
from opsem import ops, workspace
from opsem.spec import *

@operator
def small(x: Tensor) -> Tensor:
    return tensor(x.shape, lambda i: x[i] * tanh(x[i]))

@operator
def large(x: Tensor) -> Tensor:
    for _ in range(6):
        x = ops.add(small(ops.softmax(x, -1)), x)
    return x

def small_kernel(x):
    return x * np.tanh(x)

def large_kernel(x):
    for _ in range(6):
        e = np.exp(x - x.max(-1, keepdims=True))
        x = small_kernel(e / e.sum(-1, keepdims=True)) + x
    return x

def wrong(x):
    return x

def imported(layers):
    import torch

    net = torch.nn.Sequential(*[m for _ in range(layers) for m in (torch.nn.Linear(7, 7), torch.nn.GELU())])
    return opsem.from_torch(net, (torch.ones(3, 7),))

def partitioned(x):
    workspace.FeedBlob("keys", np.arange(len(x)) * 7)
    workspace.FeedBlob("x", x)
    workspace.RunOperatorOnce(workspace.CreateOperator("Partition", ["keys", "x"], [*"abcdef"]))

small_x, large_x = np.ones((3, 7), "float32"), np.ones((1500, 700), "float32")
small_layers, large_layers = 1, 20
"""
TRITON_FILE = """
import sys
sys.path.append({folder!r})
import triton_kernels

kernel = triton_kernels.{name}
reference, example = triton_kernels.references()[{name!r}]

def get_inputs():
    return example
"""
TRITON_KERNELS = {"small": "softmax", "large": "causal_attention"}
TESTS = Path(__file__).resolve().parents[1] / "tests" / "triton"
# In each call, @ stands for small or large.
VERBS = {
    "list": ("list mine.py", None),
    "show": ("show mine.py:@", None),
    "shape": ("shape mine.py:@ n,7", "opsem.shape(@, 'n,7')"),
    "prove": ("prove mine.py:@", "opsem.prove(@)"),
    "check": ("check mine.py:@ mine.py:@_kernel --effort quick", "opsem.check(@, @_kernel, effort='quick')"),
    "check, Triton": (
        "check @_triton.py:reference @_triton.py:kernel --effort quick --min-size 1",
        "from @_triton import *; opsem.check(reference, kernel, example=example, effort='quick', min_size=1)",
    ),
    "verify": (
        "verify @_triton.py:reference @_triton.py:kernel --max-size 1000 --layout contiguous",
        "from @_triton import *; opsem.verify(reference, kernel, example=example, max_size=1000, layouts='contiguous')",
    ),
    "replay": ("replay saved-@/*", None),
    "export": ("export mine.py:@ --out cases-@ --effort quick", None),
    "docs": ("docs mine.py --out site", None),
    "evaluate": (None, "opsem.evaluate(@, @_x)"),
    "compile": (None, "opsem.compile(@)(@_x)"),
    "from_torch": (None, "imported(@_layers)"),
    "workspace": (None, "partitioned(@_x)"),
}
TWICE = """
import time
from mine import *
{0}
cold = time.process_time()
{0}
print(cold, time.process_time() - cold)
"""


def run(*command):
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run(command, capture_output=True, text=True)
    must_fail = any(word in command[-1] for word in ("mine.py:wrong", "replay"))
    if done.returncode != must_fail:
        sys.exit(done.stdout + done.stderr)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, done.stdout


def typed(line):
    return f"{run('sh', '-c', f'{sys.executable} -m opsem.cli {line}')[0]:.2f}"


def called(call):
    cold, warm = map(float, run(sys.executable, "-c", TWICE.format(call))[1].split())
    return f"{cold:.2f}, {warm:.2g}"


def main():
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ |= {"OMP_NUM_THREADS": "1", "OPSEM_CACHE_DIR": "cache"}
    Path("mine.py").write_text(FILE)
    sizes = "small", "large"
    for size in sizes:
        Path(f"{size}_triton.py").write_text(TRITON_FILE.format(folder=str(TESTS), name=TRITON_KERNELS[size]))
        typed(f"check mine.py:{size} mine.py:wrong --effort quick --max-failures 1 --save saved-{size}")
    print("| Verb | Command, small | Command, large | Python, small | Python, large |\n|---|---|---|---|---|")
    print(f"| `--help` | {typed('--help')} | | | |")
    for verb, calls in VERBS.items():
        cells = [
            timed(call.replace("@", size)) if call and ("@" in call or size == "large") else ""
            for timed, call in zip((typed, called), calls, strict=True)
            for size in sizes
        ]
        print(f"| `{verb}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
