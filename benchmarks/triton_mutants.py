"""Changes the right Triton kernels of the tests, and their launchers, in one place each, and asks `verify`.

python benchmarks/triton_mutants.py [--each N] [--seed S] [NAME ...]

A mutant that is not refuted is run on many more inputs, to see whether it differs from its reference at all.
"""

import argparse
import ast
import copy
import runpy
import sys
import tempfile
from collections import Counter
from pathlib import Path
from random import Random

import torch

import opsem

SOURCE = Path(__file__).parents[1] / "tests" / "triton" / "triton_kernels.py"
SWAPS = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Add,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mod,
    ast.Mod: ast.FloorDiv,
    ast.BitAnd: ast.BitOr,
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
}
KIN = [("am", "ak"), ("bk", "bn"), ("m", "n"), ("ROWS", "COLUMNS"), ("row_step", "width"), ("top", "higher")]
LENGTHS = (1, 2, 3, 15, 16, 17, 31, 33, 64, 70, 129, 150, 300)


def changes(node):
    """What may stand in its place."""
    match node:
        case ast.BinOp():
            yield from (node.left, node.right)  # a dropped stride, offset, mask or rescale
            if type(node.op) in SWAPS:
                yield ast.BinOp(node.left, SWAPS[type(node.op)](), node.right)
        case ast.Compare(ops=[order]) if type(order) in SWAPS:
            yield ast.Compare(node.left, [SWAPS[type(order)]()], node.comparators)
        case ast.AugAssign():
            yield ast.Pass()
        case ast.Constant(value=int() | float()) if not isinstance(node.value, bool):
            yield ast.Constant(node.value + 1)
        case ast.Constant(value="inf"):
            yield ast.Constant("0")
        case ast.Name(ctx=ast.Load()):
            yield from (ast.Name(pair[1 - pair.index(node.id)]) for pair in KIN if node.id in pair)
        case ast.Call(func=ast.Attribute(attr="cdiv")):
            yield ast.BinOp(node.args[0], ast.FloorDiv(), node.args[1])
        case ast.Call(func=ast.Attribute(attr="contiguous")):
            yield node.func.value
        case ast.Call(func=ast.Attribute(attr="store" | "load")) if node.keywords:
            yield ast.Call(node.func, node.args, [])


def mutants(name):
    """The source of each, and what was changed."""
    tree = ast.parse(SOURCE.read_text("utf-8"))
    kernel = "_attention" if name == "causal_attention" else f"_{name}"
    lines = [range(f.lineno, f.end_lineno + 1) for f in tree.body if getattr(f, "name", "") in (name, kernel)]
    for place, node in enumerate(ast.walk(tree)):
        for change in changes(node) if any(getattr(node, "lineno", 0) in own for own in lines) else ():
            other = copy.deepcopy(tree)
            target = [*ast.walk(other)][place]
            target.__class__, target.__dict__ = type(change), vars(change)
            yield ast.unparse(other), f"line {node.lineno}: {ast.unparse(node)} -> {ast.unparse(change)}"


def inputs(name, example, draw):
    """Of other sizes, half of them with gaps between the elements."""
    for number in range(40):
        sizes = {size: draw.choice(LENGTHS) for x in example for size in x.shape}
        if name == "causal_attention":
            sizes |= {16: 16, 2: 2}
        step = 1 + number % 2
        made = [torch.randn([step * sizes[size] for size in x.shape]) for x in example]
        made = [x[(slice(None, None, step),) * x.ndim] for x in made]
        yield made if name != "cross_entropy" else [made[0], torch.randint(sizes[40], (step * sizes[5],))[::step]]


def differs(name, launcher, reference, example):
    """None if it raises an error on every input."""
    has_run = False
    for number, given in enumerate(inputs(name, example, Random(0))):
        try:
            with opsem.emulate(config=number // 2 % 2):
                result = launcher(*given)
        except Exception as error:
            if type(error).__name__ == "Finding":
                return True
            continue
        has_run, expected = True, reference(*given)
        if result.shape != expected.shape or not torch.allclose(result, expected, atol=1e-3, rtol=1e-3):
            return True
    return False if has_run else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--each", type=int, default=20, help="mutants of each kernel")
    parser.add_argument("--seed", type=int, default=0)
    asked, counts = parser.parse_args(), Counter()
    references = runpy.run_path(SOURCE)["references"]()
    with tempfile.TemporaryDirectory() as folder:
        for name in asked.names or references:
            every, (reference, example) = [*mutants(name)], references[name]
            for number, (source, what) in enumerate(Random(asked.seed).sample(every, min(asked.each, len(every)))):
                path = Path(folder, f"{name}{number}.py")
                path.write_text(source, "utf-8")
                launcher = runpy.run_path(path)[name]
                proof = opsem.verify(
                    reference, launcher, example=example, max_size=1000, save=None, raise_exception=False
                )
                # Strides of any size overflow in every one of these kernels, mutated or not.
                statuses = {goal.status for goal in proof.goals.values() if goal.name != "overflow"}
                status = next(own for own in ("refuted", "unknown", "proved") if own in statuses)
                is_wrong = status == "refuted" or differs(name, launcher, reference, example)
                kind = {True: "differs", False: "no difference seen", None: "never runs"}[is_wrong]
                counts[kind, status] += 1
                if status != "refuted" and kind != "never runs":
                    print(f"{name}, {what}: {kind}, {status}", flush=True)
    for (kind, status), count in sorted(counts.items()):
        print(f"{kind}, {status}: {count}")
    sys.exit(1 if counts["differs", "proved"] else 0)


if __name__ == "__main__":
    main()
