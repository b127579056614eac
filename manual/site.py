"""The manual as a site, built by Sphinx. It needs no server and no network."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from importlib import resources
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

from opsem.manual import mathml
from opsem.manual.blocks import (
    Addresses,
    Block,
    Folded,
    Heading,
    Lines,
    Link,
    Picture,
    Sentence,
    Table,
    Target,
    Text,
    escaped,
)
from opsem.spec.display.typesetting import Formula

type Pages = Mapping[str, Sequence[Block]]

_SETTINGS = {
    "extensions": ["myst_parser"],
    "myst_heading_anchors": 3,
    "smartquotes": False,
    "suppress_warnings": ["misc.highlighting_failure"],
    "html_theme": "furo",
    "html_static_path": ["_static"],
    "html_css_files": ["site.css"],
    "html_copy_source": False,
    "html_use_index": False,
    "html_show_copyright": False,
    "html_show_search_summary": False,  # it fetches each page, which a browser forbids on file://
}
_ROOT = Path(__file__).resolve().parents[1]
"""It holds README.md and docs/: the checkout, or else the package, into which pyproject.toml copies them."""
_LINK = re.compile(r"(?s)```.*?```|`[^`\n]*`(?!\]\()|\[([^][]*)\]\(([\w./-]+)(#[\w-]*)?\)")
"""A relative link in Markdown, or code, which holds none."""


def can_build() -> bool:
    return all(map(find_spec, ("sphinx", "furo", "myst_parser")))


def typeset(formula: Formula, addresses: Addresses) -> str:
    links = {name: addresses[called] for name, called in formula.calls.items() if called in addresses}
    written = mathml.Typesetter(links).wrapped(formula.row)
    return f'<span class="formula" title="{mathml.text(formula)}">{written}</span>'


def _breakable(text: str) -> str:
    """A long name may break after an underscore."""
    return re.sub(r"\w{13,}", lambda name: name[0].replace("_", "_<wbr>"), mathml.text(text))


def _inline(text: Text, addresses: Addresses) -> str:
    if isinstance(text, Link):
        words = _breakable(text.text)
        return f'<a href="{mathml.text(addresses[text.target])}">{words}</a>' if text.target in addresses else words
    if isinstance(text, str):
        return typeset(text, addresses) if isinstance(text, Formula) else _breakable(text)
    return "".join(_inline(part, addresses) for part in text)


def _lines(block: Lines, addresses: Addresses) -> str:
    if not any(isinstance(line, Formula) for _, line in block.rows):
        from pygments import formatters, highlight, lexers

        coloured = highlight(block.text, lexers.get_lexer_by_name(block.language), formatters.HtmlFormatter())
        return f'<div class="highlight-text">{"&#10;".join(coloured.strip().splitlines())}</div>'
    rows = []
    for lead, line in block.rows:
        words = f'<span class="lead">{mathml.text(lead.strip())}</span>' if lead else ""
        shown = typeset(line, addresses) if isinstance(line, Formula) else f"<code>{mathml.text(line)}</code>"
        rows.append(f"<div>{words}{shown}</div>")
    return f'<div class="formulas">{"".join(rows)}</div>'


def _anchor(heading: Heading) -> str:
    """Sphinx's own would not tell `a_b` from `A_b`."""
    return f"def-{heading.title}"


def _html(block: Block, addresses: Addresses) -> str:
    """Sphinx's Markdown has directives and roles, so all but the headings goes round it."""
    match block:
        case Heading(title, level, target):
            place = f'<div id="{mathml.text(_anchor(block))}"></div>\n\n' if target else ""
            return f"{place}{'#' * level} {escaped(title)}"
        case Sentence(parts):
            return f"<p>{_inline(parts, addresses)}</p>"
        case Lines(title=title):
            return f"<p>{mathml.text(title)}</p>" * bool(title) + _lines(block, addresses)
        case Table(head, rows):
            top = "".join(f'<th class="head">{mathml.text(title)}</th>' for title in head)
            cells = ["".join(f"<td>{_inline(cell, addresses)}</td>" for cell in row) for row in rows]
            body = "".join(f"<tr>{row}</tr>" for row in cells)
            table = f'<table class="docutils"><thead><tr>{top}</tr></thead><tbody>{body}</tbody></table>'
            return f'<div class="table-wrapper listing">{table}</div>'
        case Picture(_, caption, svg):
            hint = " Point at an output cell to see where it comes from." * ('class="out' in svg)
            return f'<p>{mathml.text(caption + hint)}</p><div class="picture">{svg}</div>'
        case Folded(title, blocks):
            inside = "".join(_html(inner, addresses) for inner in blocks)
            return f"<details><summary>{mathml.text(title)}</summary>{inside}</details>"
    return "".join(f"<p>{mathml.text(paragraph)}</p>" for paragraph in str(block).split("\n\n"))


def _sources(pages: Pages, homes: Addresses) -> dict[str, str | bytes]:
    """`homes` has the places of the operators. Anything else is under the last heading that claims it."""
    places: dict[Target, str] = {}
    for name, page in pages.items():
        claims = [block for block in page if isinstance(block, Heading)]
        places |= {heading.target: f"{name}.html#{quote(_anchor(heading))}" for heading in claims if heading.target}
    places |= homes
    sources: dict[str, str | bytes] = {}
    for name, page in pages.items():
        addresses = {target: "../" * name.count("/") + place for target, place in places.items()}
        sources[f"{name}.md"] = "\n\n".join(_html(block, addresses) for block in page) + "\n"
    return sources


def _contents(caption: str, names: Sequence[str]) -> str:
    return "\n".join(["", "```{toctree}", ":hidden:", f":caption: {caption}", "", *names, "```", ""]) if names else ""


def _guide(files: dict[str, str | bytes]) -> list[str]:
    """Adds the README and the pages of docs/, and the files that they link to. Gives the pages' names, in order."""
    docs, readme = _ROOT / "docs", _ROOT / "README.md"

    def place(path: Path) -> str:
        if path == readme or (path.is_relative_to(docs) and path.suffix == ".md"):
            return "index.md" if path == readme else path.relative_to(docs).as_posix()
        name = f"_files/{path.relative_to(_ROOT).as_posix()}"
        files[name] = path.read_bytes()
        return name

    def relinked(page: Path, link: re.Match[str]) -> str:
        if link[2] is None:
            return link[0]
        path = (page.parent / link[2]).resolve()
        is_made = path.parent == docs / "operators"
        if not (is_made or (path.is_relative_to(_ROOT) and path.is_file())):
            return link[1]  # a wheel has no examples and no tests
        return f"[{link[1]}]({place(path)}{link[3] or ''})"

    for page in (readme, *docs.glob("*.md")):
        files[place(page)] = _LINK.sub(partial(relinked, page), page.read_text("utf-8"))
    index = [line.split("|")[1] for line in str(files["index.md"]).splitlines() if line.startswith("| [")]
    tabled = re.findall(r"\(([\w-]+)\.md\)", "".join(index))  # the order of the README's table of pages
    present = sorted(page.stem for page in docs.glob("*.md"))
    return [name for name in dict.fromkeys([*tabled, *present]) if name in present]


def build(title: str, operators: Pages, theory: Pages, homes: Addresses, with_guide: bool) -> dict[str, bytes]:
    """Each file of the site. `operators` has its index under README, and `homes` their places among Markdown pages."""
    from sphinx.cmd.build import build_main

    index = "operators/README" if with_guide else "index"
    listed = sorted(name for name in operators if name != "README")
    pages = {index: operators["README"], **{f"operators/{name}": operators[name] for name in listed}}
    pages |= {f"theory/{name}": page for name, page in theory.items()}
    homes = {target: f"operators/{home.replace('.md', '.html')}" for target, home in homes.items()}
    files = _sources(pages, homes)
    guide = _guide(files) if with_guide else []
    if with_guide:
        files[f"{index}.md"] = str(files[f"{index}.md"]) + _contents("Operators", listed)
    files["index.md"] = "".join(
        [
            str(files["index.md"]),
            _contents("Guide", guide),
            _contents("Catalogue", [index] if with_guide else [f"operators/{name}" for name in listed]),
            _contents("Theory", [f"theory/{name}" for name in theory]),
        ]
    )
    title = re.sub(r"[^\w.-]", "_", title)
    settings = {**_SETTINGS, "project": title, "html_title": title}
    files["conf.py"] = "".join(f"{name} = {value!r}\n" for name, value in settings.items())
    files["_static/site.css"] = (resources.files(__package__) / "site.css").read_bytes()
    with TemporaryDirectory() as scratch:
        source, out = Path(scratch, "source"), Path(scratch, "out")
        for name, content in files.items():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).write_bytes(content.encode() if isinstance(content, str) else content)
        if build_main(["--quiet", "--doctree-dir", str(Path(scratch, "trees")), str(source), str(out)]):
            raise RuntimeError("Sphinx could not build the site")
        made = sorted(path for path in out.rglob("[!.]*") if path.is_file() and path.suffix not in (".map", ".inv"))
        return {path.relative_to(out).as_posix(): path.read_bytes() for path in made}
