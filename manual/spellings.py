"""How the libraries spell an operator: by its binding, or else by an idiom.

The bindings are read as source, so no library need be installed.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources

from opsem.differential import bindings
from opsem.manual.idioms import IDIOMS

_TITLES = {"numpy": "NumPy", "torch": "PyTorch", "jax": "JAX", "onnxruntime": "ONNX"}


@dataclass(frozen=True)
class Spelling:
    library: str
    code: list[str]
    """It is empty if the library has no reasonable spelling."""
    narrowing: str = ""


@cache
def _defined(module: str) -> dict[str, ast.AST]:
    """Each function and constant of a file."""
    found: dict[str, ast.AST] = {}
    for line in ast.parse((resources.files(bindings) / f"{module}.py").read_bytes()).body:
        match line:
            case ast.FunctionDef(name=name):
                found[name] = line
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                found[name] = value
    return found


class _Inliner(ast.NodeTransformer):
    """Puts values for names, and the body of each one-line helper for its call."""

    def __init__(self, defined: Mapping[str, ast.AST], values: Mapping[str, ast.expr]) -> None:
        self.defined, self.values = defined, values

    def of(self, expression: ast.AST) -> ast.expr:
        found: ast.expr = self.visit(copy.deepcopy(expression))
        return found

    def visit_Name(self, node: ast.Name) -> ast.AST:
        known = self.defined.get(node.id)
        return self.values.get(node.id) or (self.of(known) if isinstance(known, ast.expr) else node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        match self.defined.get(node.func.id, node.func) if isinstance(node.func, ast.Name) else node.func, node.args:
            case ast.Name("getattr"), [owner, ast.Constant(str(name))]:
                return ast.Attribute(owner, name)
            case ast.Attribute(ast.Constant(str(text)), "title"), []:
                return ast.Constant(text.title())
            case ast.Call(ast.Name("partial"), [function, *first], named), rest:
                return self.visit_Call(ast.Call(function, [*first, *rest], [*named, *node.keywords]))
            case ast.FunctionDef(name="_run"), [ast.Constant(str(name)), *inputs]:  # a model of one ONNX node
                return ast.Call(ast.Name(name), inputs, node.keywords)
            case ast.Lambda(takes, body) | ast.FunctionDef(args=takes, body=[ast.Return(ast.expr() as body)]), given:
                names = [parameter.arg for parameter in takes.args]
                values = dict(zip(names[::-1], takes.defaults[::-1], strict=False))
                values |= dict(zip(names, given, strict=False)) | {str(k.arg): k.value for k in node.keywords}
                return _Inliner(self.defined, values).of(body)
        return node


def _entries(library: str) -> Iterator[tuple[str, ast.expr]]:
    defined = _defined(library)
    table = defined["KERNELS"]
    assert isinstance(table, ast.Dict)
    for key, value in zip(table.keys, table.values, strict=True):
        if isinstance(value, ast.DictComp):
            (loop,) = value.generators
            for name in ast.literal_eval(_Inliner(defined, {}).of(loop.iter)):
                yield name, _Inliner(defined, {ast.unparse(loop.target): ast.Constant(name)}).of(value.value)
        elif key:
            yield ast.literal_eval(key), _Inliner(defined, {}).of(value)


@cache
def _kernels(library: str) -> dict[str, ast.expr]:
    return dict(_entries(library))


def _source(function: ast.FunctionDef) -> list[str]:
    """Without its annotations and docstring."""
    plain = copy.deepcopy(function)
    plain.returns, plain.body = None, plain.body[bool(ast.get_docstring(plain)) :]
    for parameter in ast.walk(plain.args):
        if isinstance(parameter, ast.arg):
            parameter.annotation = None
    return [*ast.unparse(plain).splitlines(), ""]


def _bound(kernel: ast.expr, library: str, parameters: Sequence[str]) -> Spelling:
    """A call of a binding, after the helpers that it needs."""
    narrowing, defined = "", {**_defined("__init__"), **_defined(library)}
    match kernel:
        case ast.Call(ast.Name("Narrowed"), [inner, ast.Constant(str(reason)), *_]):
            kernel, narrowing = inner, reason
    call = _Inliner(_defined(library), {}).visit_Call(ast.Call(kernel, [*map(ast.Name, parameters)], []))
    shown = [call]
    for code in shown:  # grows as it goes
        used = [defined.get(part.id) for part in ast.walk(code) if isinstance(part, ast.Name)]
        shown += [h for h in dict.fromkeys(used) if isinstance(h, ast.FunctionDef) and h not in shown]
    helpers = [line for helper in shown[::-1] if isinstance(helper, ast.FunctionDef) for line in _source(helper)]
    return Spelling(_TITLES.get(library, library), [*helpers, ast.unparse(call)], narrowing)


def spellings(name: str, parameters: Sequence[str]) -> Iterator[Spelling]:
    """One for each library. `parameters` are the operator's positional ones."""
    for library in bindings.LIBRARIES:
        if kernel := _kernels(library).get(name):
            yield _bound(kernel, library, parameters)
        elif idiom := IDIOMS.get((name, library)):
            yield Spelling(_TITLES.get(library, library), idiom.code.splitlines(), idiom.narrowing)
        else:
            yield Spelling(_TITLES.get(library, library), [])
