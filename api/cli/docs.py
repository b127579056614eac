"""`opsem docs`."""

import gc
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import click

from opsem.cli import WrongCall
from opsem.cli.output import echo_json, json_option, progress
from opsem.cli.prove import no_collections
from opsem.loading import definitions_in, users_code
from opsem.manual import caffe2, contents, folder, names, pages, site
from opsem.manual.blocks import Block, Picture, markdown
from opsem.manual.description import describe
from opsem.spec import Claim, Definition, DefinitionError, Operator
from opsem.spec.errors import not_installed

_Item = TypeVar("_Item")


@click.command("docs")
@click.argument("place", metavar="[FILE]", required=False)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default=Path("docs/operators"),
    show_default=True,
    help="The folder to write to.",
)
@click.option(
    "--site/--no-site",
    "with_site",
    default=None,
    help="Insist on the site, or write the Markdown alone. By default the site is built if Sphinx is installed.",
)
@click.option("--check", is_flag=True, help="Write nothing, and exit with 1 if the Markdown is missing or out of date.")
@json_option
def command(place: str | None, out: Path, with_site: bool | None, check: bool, as_json: bool) -> None:
    """Write the manual of the built-in operators, or of those of a file or module: a site, and Markdown pages.

    A file that this command did not write, or that has been edited since, is never changed.
    """
    found = {**names.theorems(), **names.catalogue()} if place is None else definitions_in(place)
    with_site = not check and _builds_site(with_site)
    if not check:
        _require_writable(out)
    source = "opsem.ops" if place is None else _source(place)
    with no_collections():
        written = _operator_pages(found, place)
        page_changes = folder.page_changes(out, _markdown_files(written), source)
        site_changes = folder.site_changes(out, _site_files(found, written, place), source) if with_site else {}
    if not check:
        folder.apply(page_changes | site_changes)

    listed, changed = [str(out / f"{name}.md") for name in written], [*map(str, page_changes)]
    front = str(out / "index.html") if with_site else None
    if as_json:
        echo_json({"pages": listed, "stale" if check else "changed": changed, "site": front})
    elif check and changed:
        click.echo("\n".join(["Out of date:", *changed]))
    else:
        click.echo(f"{len(listed)} pages in {out}, {sum(name.endswith('.md') for name in changed)} changed")
        if front:
            click.echo(f"The site starts at {front}")
    if check and changed:
        raise SystemExit(1)


def _builds_site(asked: bool | None) -> bool:
    if asked is False or site.can_build():
        return asked is not False
    install = not_installed("Sphinx", "docs")
    if asked:
        raise WrongCall(install)
    click.echo(f"Only the Markdown is written, and no site. {install}", err=True)
    return False


def _require_writable(out: Path) -> None:
    """It is better known now than after the proofs."""
    nearest = next(path for path in (out.absolute(), *out.absolute().parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise WrongCall(f"cannot write to {out}: {nearest} is not a folder that you may write in. Choose another --out")


def _in_turn(named: Mapping[str, _Item], doing: str) -> Iterator[tuple[str, _Item]]:
    """The items, under a progress bar."""
    with progress(len(named), doing) as show:
        for done, (name, item) in enumerate(named.items()):
            show(done, name)
            yield name, item
            gc.collect(0)  # only what this item left behind, which over the catalogue adds up to gigabytes


def _markdown_files(written: site.Pages) -> dict[str, str]:
    texts = {f"{name}.md": "\n\n".join(map(markdown, page)) + "\n" for name, page in written.items()}
    return texts | {block.path: block.svg for page in written.values() for block in page if isinstance(block, Picture)}


def _site_files(found: Mapping[str, Definition], written: site.Pages, place: str | None) -> dict[str, bytes]:
    theory = {name: each for name, each in found.items() if not isinstance(each, Operator) and name[0] != "_"}
    theory = {**names.theory(), **theory} if place is None else theory
    for _, definition in _in_turn(theory, "Proving"):
        with users_code(definition, only=DefinitionError):
            contents.section(definition)  # it is cached
    subjects = contents.theory_pages([*theory.values()], is_built_in=place is None)
    return site.build("opsem" if place is None else _source(place), written, subjects, with_guide=place is None)


def _operator_pages(found: Mapping[str, Definition], place: str | None) -> dict[str, Sequence[Block]]:
    public = {name: definition for name, definition in found.items() if name.isidentifier() and name[0] != "_"}
    operators = {name: each for name, each in public.items() if isinstance(each, Operator) and each.noun == "operator"}
    theorems = [each for each in public.values() if isinstance(each, Claim)]
    if not operators:
        raise WrongCall(f"{place} defines no @operator")
    if len({"readme", *map(str.casefold, operators)}) <= len(operators):
        raise WrongCall("two pages would share a file: names must differ in more than case, and none may be README")
    described = {}
    written: dict[str, Sequence[Block]] = {}
    for name, operator in _in_turn(operators, "Describing"):
        with users_code(operator, only=DefinitionError):
            described[name] = describe(operator, name)
            written[name] = contents.operator_page(described[name], operator, theorems, operators)
    return {**written, "README": [*pages.index(described), *(caffe2.names() if place is None else [])]}


def _source(place: str) -> str:
    """The same for a file and for its name as a module."""
    return Path(place).stem if place.endswith(".py") else place.rpartition(".")[2]
