"""The manual as a site, built by Sphinx. Formulas are MathML, so the site needs no server and no network."""

from __future__ import annotations

import html
import re
from collections.abc import Mapping, Sequence
from functools import partial
from importlib import resources
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

from opsem.manual.blocks import Block, Lines, Picture, markdown
from opsem.spec.display.typesetting import Formula

Pages = Mapping[str, Sequence[Block]]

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
_BREAKS = frozenset("=+−·⋅∧∨⇒,")
_CHECKOUT = Path(__file__).resolve().parents[1]


def can_build() -> bool:
    return all(map(find_spec, ("sphinx", "furo", "myst_parser", "latex2mathml")))


def mathml(formula: Formula) -> str:
    """In pieces, each ending at a sign, since browsers break no line inside one."""
    from latex2mathml.converter import convert_to_element

    (row,) = convert_to_element(formula.latex, display="block")
    for element in row.iter():
        # The converter's own way of writing its tree out would turn text into markup.
        element.text = html.unescape(element.text or "")
        if element.tag == "mo" and element.text in (".", "∀", "∃", "∂"):
            element.attrib |= {"lspace": "0", "rspace": "0"}
    for before, element in (pair for parent in row.iter() for pair in pairwise(parent)):
        if element.text == "−" and before.tag == "mo" and before.text not in (")", "]"):
            element.set("form", "prefix")
    pieces = [ElementTree.Element("math", displaystyle="true")]
    for element in row:
        pieces[-1].append(element)
        if element.text in _BREAKS and len(pieces[-1]) > 1 and element.get("form") != "prefix":
            ElementTree.SubElement(pieces[-1], "mrow")  # so that the sign is still spaced as one between operands
            pieces.append(ElementTree.Element("math", displaystyle="true"))
    written = "".join(ElementTree.tostring(piece, "unicode") for piece in pieces)
    return f'<span class="formula" title="{_text(formula)}">{written}</span>'


def _text(text: str) -> str:
    """On one line, since a blank line would end a block of HTML and let Markdown in."""
    return "&#10;".join(html.escape(text).splitlines())


def _lines(block: Lines) -> str:
    if any(isinstance(line, Formula) for _, line in block.rows):
        rows = [
            f"<div>{f'<span>{_text(lead.strip())}</span>' * bool(lead)}"
            f"{mathml(line) if isinstance(line, Formula) else f'<code>{_text(line)}</code>'}</div>"
            for lead, line in block.rows
        ]
        body = f'<div class="formulas">{"".join(rows)}</div>'
    else:
        body = f'<div class="highlight-text"><div class="highlight"><pre>{_text(block.text)}</pre></div></div>'
    if block.is_minor:
        return f"<details><summary>{_text(block.title)}</summary>{body}</details>"
    return f"<p>{_text(block.title)}</p>" * bool(block.title) + body


def _source(blocks: Sequence[Block]) -> str:
    """Sphinx's Markdown has directives and roles, so prose goes round it as HTML."""

    def part(block: Block) -> str:
        match block:
            case str():
                return "".join(f"<p>{_text(paragraph)}</p>" for paragraph in block.split("\n\n"))
            case Lines():
                return _lines(block)
            case Picture(_, caption, svg):
                hint = " Point at another output cell to see its own." * ('class="out' in svg)
                return f'<p>{_text(caption + hint)}</p><div class="picture">{svg}</div>'
        return markdown(block)

    return "\n\n".join(map(part, blocks)) + "\n"


def _contents(caption: str, names: Sequence[str]) -> str:
    return "\n".join(["", "```{toctree}", ":hidden:", f":caption: {caption}", "", *names, "```", ""]) if names else ""


def _guide(files: dict[str, str | bytes]) -> list[str]:
    """Adds the README and the pages of docs/, if opsem runs from its checkout, and the files that they link to."""
    docs, readme = _CHECKOUT / "docs", _CHECKOUT / "README.md"
    if not (docs / "architecture.md").is_file():
        return []

    def place(path: Path) -> str:
        if path == readme or (path.is_relative_to(docs) and path.suffix == ".md"):
            return "index.md" if path == readme else path.relative_to(docs).as_posix()
        name = f"_files/{path.relative_to(_CHECKOUT).as_posix()}"
        files[name] = path.read_bytes()
        return name

    def relinked(page: Path, link: re.Match[str]) -> str:
        path = (page.parent / link[2]).resolve()
        if not (path.is_relative_to(_CHECKOUT) and path.exists()):
            return link[0]
        return f"[{link[1]}]({place(path)}{link[3] or ''})" if path.is_file() else link[1]

    for page in (readme, *docs.glob("*.md")):
        text = page.read_text("utf-8")
        files[place(page)] = re.sub(r"\[([^][]*)\]\(([\w./-]+)(#[\w-]*)?\)", partial(relinked, page), text)
    index = [line.split("|")[1] for line in str(files["index.md"]).splitlines() if line.startswith("| [")]
    tabled = re.findall(r"\(([\w-]+)\.md\)", "".join(index))  # the order of the README's table of pages
    return list(dict.fromkeys([*tabled, *sorted(page.stem for page in docs.glob("*.md"))]))


def build(title: str, operators: Pages, theory: Pages, with_guide: bool) -> dict[str, bytes]:
    """Each file of the site. `operators` has its index under README."""
    from sphinx.cmd.build import build_main

    files: dict[str, str | bytes] = {f"operators/{name}.md": _source(page) for name, page in operators.items()}
    files |= {f"theory/{name}.md": _source(page) for name, page in theory.items()}
    guide = _guide(files) if with_guide else []
    listed = sorted(name for name in operators if name != "README")
    if guide:
        files["operators/README.md"] = _source(operators["README"]) + _contents("Operators", listed)
        listed = ["README"]
    else:
        del files["operators/README.md"]
        files["index.md"] = re.sub(r"\]\((\w+\.md)\)", r"](operators/\1)", _source(operators["README"]))
    files["index.md"] = "".join(
        [
            str(files["index.md"]),
            _contents("Guide", guide),
            _contents("Catalogue", [f"operators/{name}" for name in listed]),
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
