"""A nest as one launch. Each point of the levels that are kept has a thread, which loops over the others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from opsem.compiler.bodies import Body
from opsem.compiler.cuda import jit
from opsem.compiler.cuda.devices import Buffer
from opsem.compiler.loops import For, Variant, under, written
from opsem.compiler.nests import Nest, points
from opsem.compiler.steps import Mode, NotCompiled

_MOST_WORDS, _MOST_BLOCKS = 4095, 2**31 - 1
"""CUDA's limits on the arguments of a kernel and on the x of a grid."""


def can_fail(body: Body) -> bool:
    return body.mode is Mode.CHECK or any(each.name == "failed" for each in body.statements)


@cache
def kernel(variant: Variant, levels: int) -> jit.Kernel:
    """The levels beyond the variant's loops are the threads'."""
    body, operands, first = variant.body, range(len(variant.body.operands)), len(variant.loops)
    arrays = {k: each.type for k, each in enumerate(body.operands) if each.type}
    numbers = ["threads", *[f"start{k}" for k in operands], *[f"size{k}" for k in arrays]]
    numbers += [f"word{k}" for k in range(body.words)]
    for level in range(levels):
        numbers += [f"extent{level}", *[f"step{level}_{k}" for k in operands]]
    types = {**dict.fromkeys(numbers, "int64"), **{f"array{k}": f"{name}*" for k, name in arrays.items()}}
    lines = [*[f"at{k} = start{k}" for k in operands], *[f"length{k} = U(size{k})" for k in arrays]]
    for level in range(first, levels):
        is_last = level == levels - 1
        lines.append("digit = rest" if is_last else f"rest, digit = rest // U(extent{level}), rest % U(extent{level})")
        lines += [f"at{k} = moved(at{k}, digit, step{level}_{k})" for k in operands]
    lines += written(variant)
    if can_fail(body):
        types["failure"] = "int64*"
        lines.append("if failed: failure[0] = 1")
    thread = f"rest = U(cuda.blockIdx.x) * U({jit.THREADS}) + U(cuda.threadIdx.x)"
    source = "\n".join(under(f"def kernel({', '.join(types)})", [thread, *under("if rest < U(threads)", lines)]))
    scope = {**jit.SCOPE, "__name__": __name__}
    exec(compile(source, "<opsem kernel>", "exec"), scope)
    return jit.Kernel(scope["kernel"], types, source)


def launch(nest: Nest, buffers: Sequence[Buffer], stream: object) -> Callable[[Sequence[Buffer]], None]:
    """It serves any buffers with these shapes and strides. The last of them is where a failure is noted."""
    body, levels = nest.body, sorted(nest.merged(), key=lambda level: (not level.role.stops, not level.role.is_over))
    over = [level for level in levels if level.role.is_over]
    steps = tuple(None if any(level.steps[k] for level in over) else 0 for k in range(len(nest.slots)))
    loops = tuple(For(steps, True, stops=level.role.stops) for level in over)
    code = kernel(Variant(body, loops, frozenset(range(len(steps))), nest.resumes), len(levels))
    starts, lengths, arrays, sizes = list(nest.starts), [], [], {}
    for k, slot in enumerate(nest.slots):
        if slot >= 0:
            memory, unit = buffers[slot].memory(), np.dtype(body.operands[k].type).itemsize
            starts[k] += (buffers[slot].address - memory.address) // unit
            lengths.append(memory.shape[0] // unit)
            arrays.append((slot, memory.address - buffers[slot].address))
            sizes[f"array{k}"] = memory.shape[0]
    arrays += [(-1, 0)] * can_fail(body)
    threads = points(levels[len(over) :])
    words = [
        threads,
        *starts,
        *lengths,
        *nest.words,
        *[word for level in levels for word in (level.extent, *level.steps)],
    ]
    if len(code.types) > _MOST_WORDS or threads > _MOST_BLOCKS * jit.THREADS or max(map(abs, words)) > 2**63:
        raise NotCompiled("a launch is beyond CUDA's limits")
    start = code.starter(-(-threads // jit.THREADS), {**sizes, "failure": 8})
    return lambda buffers: start(stream, [*words, *[buffers[slot].address + low for slot, low in arrays]])
