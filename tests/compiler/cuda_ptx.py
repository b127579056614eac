"""Compiles the kernels that cuda_checks.py has listed, and the sort's, with NVIDIA's compiler. It needs no GPU."""

import pickle
import re
import sys
from types import SimpleNamespace

from numba.cuda import dispatcher

from opsem.compiler.cuda import jit, kernels, sorting

CAPABILITY = (9, 0)
dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=CAPABILITY)  # all it asks of the device


def ptx(kernel):
    text = kernel.ptx(CAPABILITY)
    parameters = re.search(r"\.entry [\w$]+\((.*?)\)", text, re.S)[1]
    assert re.findall(r"\.param \.(\w+)", parameters) == ["u64"] * len(kernel.types), "a launch passes one word each"
    assert "atom." not in text
    return text


def check_stages(stages):
    kernel = kernels.kernel(stages)
    text, names = ptx(kernel), {each.name for stage in stages for each in stage.body.instructions}
    if names.isdisjoint({"exp", "log", "sin", "cos", "tanh", "erf"}):
        assert "fma." not in text, "a product was fused with a sum"
    if names.isdisjoint({"FLOORDIV", "MOD"}):
        assert not re.search(r"(div|rem)\.[su]", text), "an index is divided"
    is_narrow = all(stage.body.work != "float64" for stage in stages) and names.isdisjoint({"CAST", "sin", "cos"})
    if is_narrow and not any(name.startswith("failed") for name in kernel.types):
        assert ".f64" not in text, "Numba has widened something to float64"


def features(stage):
    body = stage.body
    options = [each is None for each in (body.guard, body.stop, body.limit)]
    lines = {(each.name, each.sort, body.work * (each.sort == "number")) for each in body.instructions}
    loads = {each.detail[1] for each in body.instructions if each.name == "load"}
    return {(body.mode, body.combine, *options), (body.target,), bool(stage.steady), *lines, *loads}


with open(sys.argv[1], "rb") as file:
    listed = pickle.load(file)
seen = set()
for stages in listed:
    if not seen >= (found := set().union(*map(features, stages))):  # each takes a third of a second
        seen |= found
        check_stages(stages)
check_stages((listed[0][0]._replace(is_huge=True),))
for kernel in [each for each in vars(sorting).values() if isinstance(each, jit.Kernel)]:
    ptx(kernel)

name, cubin = kernel.machine_code(CAPABILITY)
assert cubin.startswith(b"\x7fELF") and name.encode() in cubin
jit.Kernel.ptx = None  # so that only the disk can give it again
assert kernel.machine_code(CAPABILITY) == (name, cubin)
print(len(listed))
