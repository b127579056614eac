"""Compiles the kernels that cuda_checks.py has listed with NVIDIA's compiler. It needs no GPU."""

import pickle
import re
import sys
from types import SimpleNamespace

from numba import cuda
from numba.cuda import dispatcher

from opsem.compiler.cuda import jit, kernels

CAPABILITY = (9, 0)
dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=CAPABILITY)  # all it asks of the device


def check(kernel):
    exec(kernel.source, scope := {**jit.SCOPE, "__name__": __name__})
    text, _ = cuda.compile_ptx(scope["kernel"], kernel.signature(), cc=CAPABILITY)
    names = set(re.findall(r"[a-z]+", kernel.source))
    assert "atom." not in text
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
print(len(listed))
