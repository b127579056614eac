"""A nest as one launch. Each point of the levels that are kept has a thread, which loops over the others."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from opsem.compiler.bodies import Body
from opsem.compiler.cuda import jit
from opsem.compiler.loops import For, Variant, under, written
from opsem.compiler.nests import SizedNest, points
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
    lines = [*[f"at{k} = start{k}" for k in operands], *[f"length{k} = U(size{k})" for k in arrays]]
    for level in range(first, levels):
        is_last = level == levels - 1
        lines.append("digit = rest" if is_last else f"rest, digit = rest // U(extent{level}), rest % U(extent{level})")
        lines += [f"at{k} = moved(at{k}, digit, step{level}_{k})" for k in operands]
    lines += written(variant)
    lines.append("if failed: failure[0] = 1")
    thread = f"rest = U(cuda.blockIdx.x) * U({jit.THREADS}) + U(cuda.threadIdx.x)"
    header = f"def kernel({', '.join([*numbers, *[f'array{k}' for k in arrays]])}, failure)"
    source = "\n".join(under(header, [thread, *under("if rest < U(threads)", lines)]))
    return jit.Kernel(source, len(numbers), (*arrays.values(), "uint8"))


def launch(nest: SizedNest, reaches: Sequence[tuple[int, int]], stream: Any) -> Callable[..., None]:
    """It serves any buffers with these reaches. The last of them is where a failure is noted."""
    body, levels = nest.body, sorted(nest.merged(), key=lambda level: (not level.role.stops, not level.role.is_over))
    over = [level for level in levels if level.role.is_over]
    steps = tuple(None if any(level.steps[k] for level in over) else 0 for k in range(len(nest.slots)))
    loops = tuple(For(steps, True, stops=level.role.stops, hints="") for level in over)
    code = kernel(Variant(body, loops, frozenset(range(len(steps))), nest.resumes), len(levels))
    starts, lengths, threads = list(nest.starts), [], points(levels[len(over) :])
    for k, slot in enumerate(nest.slots):
        if slot >= 0:
            starts[k] -= reaches[slot][0] // body.operands[k].size
            lengths.append(reaches[slot][1] // body.operands[k].size)
    words = [threads, *starts, *lengths, *nest.words]
    for level in levels:
        words += level.extent, *level.steps
    if len(words + lengths) >= _MOST_WORDS or threads > _MOST_BLOCKS * jit.THREADS:
        raise NotCompiled("a launch is beyond CUDA's limits")
    blocks, slots = -(-threads // jit.THREADS), [slot for slot in nest.slots if slot >= 0]
    return lambda buffers: code.launch(blocks, stream, words, [buffers[slot].memory() for slot in (*slots, -1)])
