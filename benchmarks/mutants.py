"""Changes the built-in definitions one place at a time, and counts the changes that the proofs reject.

python benchmarks/mutants.py [file or function names...]

A mutant is rejected unless every definition, gradient and theorem that depends on it is still "proved".
A proof that is stuck is slow to give up, so one that takes far longer than it did unchanged is stopped, and
counted apart. Each mutant is tried in a fork, so this needs Linux or macOS.
"""

import ast
import copy
import gc
import importlib
import inspect
import os
import pkgutil
import signal
import sys
import time
import traceback
from collections import Counter
from dataclasses import dataclass
from functools import cache
from types import CodeType, FunctionType, ModuleType

from opsem.proofs import library, prove
from opsem.proofs.attempts import Failure, attempt, attempt_anew
from opsem.spec import Definition, Gradient
from opsem.spec.operators import catalogue, defined_under

OUTCOMES = ("survived", "rejected", "stopped", "ill-formed", "crashed")
SURVIVED, REJECTED, STOPPED, ILL_FORMED, CRASHED = OUTCOMES
GRACE_SECONDS, SLOWDOWN = 0.4, 2

OTHER_OPERATOR = {
    **{ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt, ast.Eq: ast.LtE, ast.NotEq: ast.Eq},
    **{ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult, ast.Pow: ast.Mult},
    **{ast.FloorDiv: ast.Mod, ast.Mod: ast.FloorDiv, ast.BitAnd: ast.BitOr, ast.BitOr: ast.BitAnd},
}
ORDERED = (ast.Sub, ast.Div, ast.FloorDiv, ast.Mod)
BOUNDED = ("sum_over", "product_over", "max_over", "count", "for_all", "sequence", "tensor", "recurse")


def changed(node, **fields):
    other = copy.copy(node)
    vars(other).update(fields)
    return other


def changes(node):
    """Each kind of fault that fits a node, with the faulty node."""
    match node:
        case ast.Compare(comparators=[ast.Constant(str())]) | ast.BinOp(right=ast.Name("bool")):
            pass  # a choice among options, or an annotation
        case ast.Expr(ast.Call(ast.Name("require" | "_require_inside"))):
            yield "dropped requirement", ast.Pass()
        case ast.Constant(value) if type(value) in (int, float):
            yield "off by one", ast.Constant(value + 1)
        case ast.Compare(ops=[relation]) if type(relation) in OTHER_OPERATOR:
            yield "changed operator", changed(node, ops=[OTHER_OPERATOR[type(relation)]()])
        case ast.UnaryOp(ast.USub(), operand) if not isinstance(operand, ast.Constant):
            yield "changed operator", operand
        case ast.BinOp(left, operator, right) if type(operator) in OTHER_OPERATOR:
            yield "changed operator", changed(node, op=OTHER_OPERATOR[type(operator)]())
            if isinstance(operator, ORDERED):
                yield "swapped operands", changed(node, left=right, right=left)
        case ast.Call(ast.Name("where") | ast.Attribute(attr="where"), [test, then, otherwise]):
            yield "swapped operands", changed(node, args=[test, otherwise, then])
        case ast.Call(ast.Name("add" | "f" | "append" | "outer"), [first, second]):
            yield "swapped operands", changed(node, args=[second, first])
        case ast.Call(ast.Name(name), [ast.List([first, *others]), *rest]) if name in BOUNDED:
            yield "off by one", changed(node, args=[ast.List([one_less(first), *others], ast.Load()), *rest])
        case ast.Call(ast.Name(name), [domain, *rest]) if name in BOUNDED:
            yield "off by one", changed(node, args=[one_less(domain), *rest])


def one_less(node):
    return ast.BinOp(node, ast.Sub(), ast.Constant(1))


@dataclass(frozen=True)
class Mutant:
    function: FunctionType
    tree: ast.FunctionDef
    kind: str
    old: ast.AST
    new: ast.AST

    def __str__(self):
        place = f"{self.function.__module__.removeprefix('opsem.spec.')}.{self.function.__name__}"
        return f"{place}:{self.old.lineno}: {ast.unparse(self.old)[:70]}  ->  {ast.unparse(self.new)[:70]}"

    def install(self):
        tree = copy.deepcopy(self.tree, {id(self.old): self.new})
        module = compile(ast.fix_missing_locations(ast.Module([tree], [])), "<mutant>", "exec")
        codes = {code.co_name: code for code in module.co_consts if isinstance(code, CodeType)}
        self.function.__code__ = codes[tree.name]
        for dependent in dependents(self.function):
            dependent._traces.clear()


@cache
def modules():
    packages = map(importlib.import_module, ("opsem.spec.operators", "opsem.spec.theory"))
    files = [file for package in packages for file in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")]
    return [importlib.import_module(file.name) for file in files]


def mutants():
    for module in modules():
        for tree in ast.parse(inspect.getsource(module)).body:
            if isinstance(tree, ast.FunctionDef):
                made = getattr(module, tree.name)
                for node in (node for statement in tree.body for node in ast.walk(statement)):
                    for kind, new in changes(node):
                        yield Mutant(getattr(made, "function", made), tree, kind, node, new)


def names_in(code):
    return {*code.co_names, *[name for part in code.co_consts if isinstance(part, CodeType) for name in names_in(part)]}


@cache
def mentioned(made):
    if isinstance(made, Definition):
        return [made.function, *([made.of] if isinstance(made, Gradient) else [])]
    names = sorted(names_in(made.__code__))
    found = [made.__globals__.get(name) for name in names]
    found += [getattr(module, name, None) for module in found if isinstance(module, ModuleType) for name in names]
    return [value for value in found if isinstance(value, Definition | FunctionType)]


@cache
def reached(*roots):
    found = list(roots)
    for made in found:
        found += [other for other in dict.fromkeys(mentioned(made)) if other not in found]
    return found


@cache
def provable():
    return (*catalogue().values(), *defined_under("opsem.spec.theory", Definition).values(), *library().values())


@cache
def dependents(function):
    return [made for made in reached(*provable()) if isinstance(made, Definition) and function in reached(made)]


@cache
def unchanged(definition):
    """The seconds that its proof takes, lemmas aside. This also leaves those lemmas proved for the forks."""
    status = prove(definition, raise_exception=False).status
    if status != "proved":
        print(f"left out: {definition.name} is {status} even unchanged", flush=True)
        return None
    started = time.process_time()
    for trace in definition.traces():
        attempt_anew(trace, None)
    return time.process_time() - started


@cache
def lemmas(definition):
    """With the definition itself."""
    used = {lemma.definition for trace in definition.traces() for lemma in attempt(trace).rests_on}
    return frozenset({definition}).union(*map(lemmas, used - {definition}))


def judge(mutant, goals):
    mutant.install()
    for goal, seconds in goals.items():
        signal.setitimer(signal.ITIMER_PROF, GRACE_SECONDS + SLOWDOWN * seconds)
        try:
            traces = goal.traces()
        except Exception:  # the mutant is not even Python that runs
            return ILL_FORMED
        if any(isinstance(attempt(trace), Failure) for trace in traces):
            return REJECTED
    signal.setitimer(signal.ITIMER_PROF, 0)
    # Only now look for inputs, since a mutant may have made some hypotheses contradictory.
    return SURVIVED if all(prove(goal, raise_exception=False).status == "proved" for goal in goals) else REJECTED


def outcome(mutant):
    goals = [goal for goal in provable() if goal in dependents(mutant.function)]
    own = {goal: unchanged(goal) for goal in goals if unchanged(goal) is not None}
    seconds = {goal: sum(own.get(lemma, 0) for lemma in lemmas(goal)) for goal in own}
    # The changed operator is the likeliest to fail. After it, the quickest proofs go first.
    goals = dict(sorted(seconds.items(), key=lambda pair: (pair[0].function is not mutant.function, pair[1])))
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return OUTCOMES[status] if status >= 0 else STOPPED if status == -signal.SIGPROF else CRASHED
    result = CRASHED
    try:
        gc.disable()
        result = judge(mutant, goals)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(OUTCOMES.index(result))


def main(names):
    started, counts = time.perf_counter(), Counter()
    for mutant in mutants():
        if not names or {mutant.function.__name__, mutant.function.__module__.rpartition(".")[2]} & set(names):
            result = outcome(mutant)
            counts[mutant.kind, result] += 1
            if result not in (REJECTED, ILL_FORMED):
                print(f"{result:10} {mutant}", flush=True)
    print(f"\n{'':20}", *[f"{result:>10}" for result in OUTCOMES])
    for kind in sorted({kind for kind, _ in counts}):
        print(f"{kind:20}", *[f"{counts[kind, result]:10}" for result in OUTCOMES])
    print(f"{'all':20}", *[f"{sum(n for (_, r), n in counts.items() if r == result):10}" for result in OUTCOMES])
    print(f"{counts.total()} mutants in {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    main(sys.argv[1:])
