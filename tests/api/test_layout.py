"""The names that users import stay where the manual says they are, and no files import each other in a circle."""

import ast
import graphlib
import pkgutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DOCUMENTED = [
    "opsem.reference:Call",
    "opsem.reference:Program",
    "opsem.reference:TooLarge",
    "opsem.reference:accepted_dtypes",
    "opsem.reference:result_dtypes",
]


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_documented_name_can_be_imported(name):
    assert callable(pkgutil.resolve_name(name))


def modules():
    """Each file of the source, by the name that it is imported as."""
    for folder in ("api", "compiler", "differential", "frontends", "manual", "proofs", "reference", "spec"):
        for path in (ROOT / folder).rglob("*.py"):
            parts = path.relative_to(ROOT).with_suffix("").parts
            yield ".".join(["opsem", *parts]).replace("opsem.api", "opsem").removesuffix(".__init__"), path


def imported_by(path, known):
    """Inside functions too, and only for types."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            inner = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in known else node.module for name in inner)


def test_no_files_import_each_other_in_a_circle():
    known = dict(modules())
    # The package itself imports nothing until a name is used.
    graph = {name: {*imported_by(path, known)} & known.keys() - {name, "opsem"} for name, path in known.items()}
    assert len([*graphlib.TopologicalSorter(graph).static_order()]) == len(known)
