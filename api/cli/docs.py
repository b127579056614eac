"""`opsem docs`."""

import gc
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import click

from opsem.cli import WrongCall
from opsem.cli.output import echo_json, json_option, progress
from opsem.cli.prove import no_collections
from opsem.loading import definitions_in, users_code
from opsem.manual import caffe2, folder, names, notation, pages, site, theory_pages
from opsem.manual.blocks import Addresses, Block, Heading, Picture, Target, markdown
from opsem.manual.description import Description, describe
from opsem.manual.operator_page import operator_page
from opsem.spec import Claim, Definition, DefinitionError, Operator
from opsem.spec.errors import not_installed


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
        operators = _operators(found, place)
        described, written = _operator_pages(operators, found, place)
        homes = _homes(operators, described)
        page_changes = folder.page_changes(out, _markdown_files(written, homes), source)
        site_changes = {}
        if with_site:
            theory = _theory_pages(found, operators, homes, place)
            files = site.build("opsem" if place is None else source, written, theory, homes, with_guide=place is None)
            site_changes = folder.site_changes(out, files, source)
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


def _in_turn[T](named: Mapping[str, T], doing: str) -> Iterator[tuple[str, T]]:
    """The items, under a progress bar."""
    with progress(len(named), doing) as show:
        for done, (name, item) in enumerate(named.items()):
            show(done, name)
            yield name, item
            gc.collect(0)  # only what this item left behind, which over the catalogue adds up to gigabytes


def _operators(found: Mapping[str, Definition], place: str | None) -> dict[str, Operator]:
    public = {name: definition for name, definition in found.items() if name.isidentifier() and name[0] != "_"}
    operators = {name: each for name, each in public.items() if isinstance(each, Operator) and each.noun == "operator"}
    if not operators:
        raise WrongCall(f"{place} defines no @operator")
    if len({"readme", *map(str.casefold, operators)}) <= len(operators):
        raise WrongCall("two pages would share a file: names must differ in more than case, and none may be README")
    return operators


def _operator_pages(
    operators: Mapping[str, Operator], found: Mapping[str, Definition], place: str | None
) -> tuple[dict[str, Description], site.Pages]:
    theorems = [each for name, each in found.items() if isinstance(each, Claim) and name[0] != "_"]
    described = {}
    written: dict[str, Sequence[Block]] = {}
    for name, operator in _in_turn(operators, "Describing"):
        with users_code(operator, only=DefinitionError):
            described[name] = describe(operator, name)
            written[name] = operator_page(described[name], operator, theorems)
    return described, {**written, "README": [*pages.index(described), *(caffe2.names() if place is None else [])]}


def _homes(operators: Mapping[str, Operator], described: Mapping[str, Description]) -> Addresses:
    homes: dict[Target, str] = {}
    for name, operator in operators.items():
        homes[name] = homes[operator] = f"{name}.md"
        if described[name].gradient:
            homes[operator.gradient] = f"{name}.md#gradient"
    return homes


def _markdown_files(written: site.Pages, homes: Addresses) -> dict[str, str]:
    files = {}
    for name, page in written.items():
        headings = [block for block in page if isinstance(block, Heading)]
        # These are the anchors that a git host makes.
        here = {each.target: "#" + each.title.lower().replace(".", "") for each in headings if each.target}
        files[f"{name}.md"] = markdown(page, {notation.LINK.target: "README.md#notation", **here, **homes})
        files |= {block.path: block.svg for block in page if isinstance(block, Picture)}
    return files


def _theory_pages(
    found: Mapping[str, Definition], operators: Mapping[str, Operator], homes: Addresses, place: str | None
) -> site.Pages:
    own = {name: each for name, each in found.items() if each not in homes and name[0] != "_"}
    own = {**names.theory(), **own} if place is None else own
    for _, definition in _in_turn(own, "Proving"):
        with users_code(definition, only=DefinitionError):
            theory_pages.described(definition)  # it is cached
    gradients = [operator.gradient for operator in operators.values() if operator.gradient in homes]
    return theory_pages.theory_pages([*own.values()], operators, gradients, is_built_in=place is None)


def _source(place: str) -> str:
    """The same for a file and for its name as a module."""
    return Path(place).stem if place.endswith(".py") else place.rpartition(".")[2]
