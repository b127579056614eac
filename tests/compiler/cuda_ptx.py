"""Compiles the kernels that cuda_checks.py has listed with NVIDIA's compiler. It needs no GPU."""

import pickle
import re
import sys
from types import SimpleNamespace

from numba.cuda import dispatcher

from opsem.compiler.cuda import jit, kernels

CAPABILITY = (9, 0)
dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=CAPABILITY)  # all it asks of the device


def ptx(kernel):
    text = kernel.ptx(CAPABILITY)
    parameters = re.search(r"\.entry [\w$]+\((.*?)\)", text, re.S)[1]
    assert re.findall(r"\.param \.(\w+)", parameters) == ["u64"] * len(kernel.types), "a launch passes one word each"
    assert "atom." not in text
    return text


def check(kernel):
    text, names = ptx(kernel), set(re.findall(r"[a-z]+", kernel.source))
    if names.isdisjoint({"exp", "log", "sin", "cos", "tanh", "erf"}):
        assert "fma." not in text, "a product was fused with a sum"
    if "float64" not in kernel.source and "2.0" not in kernel.source and names.isdisjoint({"sin", "cos"}):
        assert ".f64" not in text, "Numba has widened something to float64"


with open(sys.argv[1], "rb") as file:
    listed = [kernels.kernel(*key) for key in pickle.load(file)]
seen = set()
for kernel in listed:
    features = set(re.findall(r"[a-zA-Z_]+(?:8|16|32|64)?(?=\()|[-+/%&|^<>=!]+", kernel.source))
    if not seen >= features:  # each takes a third of a second
        seen |= features
        check(kernel)

name, cubin = kernel.machine_code(CAPABILITY)
assert cubin.startswith(b"\x7fELF") and name.encode() in cubin
jit.Kernel.ptx = None  # so that only the disk can give it again
assert kernel.machine_code(CAPABILITY) == (name, cubin)
print(len(listed))
