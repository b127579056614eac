"""Compiles the kernels that cuda_checks.py has listed, and the sort's, with NVIDIA's compiler. It needs no GPU."""

import inspect
import pickle
import sys
from types import SimpleNamespace

from numba import cuda
from numba.cuda import dispatcher, types

from opsem.kernels.cuda import kernels, sorting
from opsem.kernels.cuda.scalars import stored_as

CAPABILITY = (8, 0)
dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=CAPABILITY)  # all it asks of the device


def vector(kind):
    return getattr(types, stored_as(kind))[::1]


def words(count):
    return types.UniTuple(types.uint64, count)


def ptx(code, *signature):
    text, _ = cuda.compile_ptx(code.py_func, signature, cc=CAPABILITY)
    assert ".entry" in text and "atom." not in text
    return text


def loop(body, depth):
    kernel, forms = kernels.kernel(body, depth), len(body.sizes)
    count = body.parameters + len(kernels.Header._fields) + forms + (forms + 1) * (1 + depth * (1 + bool(body.combine)))
    kinds = [*kernel.arrays.values(), *[kernel.kind] * bool(kernel.kind), *["int64"] * kernel.can_fail]
    text, names = ptx(kernel.code, words(count), *map(vector, kinds)), {each.name for each in body.instructions}
    if names.isdisjoint({"exp", "log", "sin", "cos", "tanh", "erf"}):
        assert "fma." not in text, "a product was fused with a sum"
    if body.work != "float64" and not kernel.can_fail and names.isdisjoint({"CAST", "sin", "cos"}):
        assert ".f64" not in text, "Numba has widened something to float64"


def features(body):
    options = [each is None for each in (body.guard, body.stop, body.limit)]
    lines = {(each.name, each.sort, body.work * (each.sort == "number")) for each in body.instructions}
    loads = {each.detail[1] for each in body.instructions if each.name == "load"}
    return {(body.mode, body.combine, body.target, *options), *lines, *loads}


with open(sys.argv[1], "rb") as file:
    listed = pickle.load(file)
seen = set()
for key in listed:
    if len(key) == 3:
        ptx(kernels.table_kernel(*key), words(2), vector(key[1]), vector(key[1]))
    elif not features(key[0]) <= seen:  # each takes a quarter of a second
        seen |= features(key[0])
        loop(*key)
for code in (sorting.begin, sorting.tally, sorting.deal, sorting.find_starts, sorting.find_places, sorting.rank):
    parameters = inspect.signature(code.py_func).parameters.values()
    ptx(code, *[types.int64 if each.annotation is int else vector("int64") for each in parameters])
print(len(listed))
