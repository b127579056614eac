"""The site, as a browser shows it."""

import re
import shutil
from html.parser import HTMLParser
from os import environ
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from opsem import ops
from opsem.manual import description, theory_pages

pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning", "ignore::DeprecationWarning")

WIDTHS = 1280, 390
SCRIPT = "<script>window.ran = 1</script> <img src=x onerror='window.ran = 1'> [a](javascript:ran=1)"
LONG = "a_name_that_is_wider_than_a_phone_and_has_no_space_to_break_at"
MINE = f'''
from typing import Literal
from opsem import ops

@operator
def scaled(x: Tensor, by: Literal[{SCRIPT!r}, "}}\\\\href{{x}}{{y}}"] = {SCRIPT!r}) -> Tensor:
    """{SCRIPT}

    % kept
    ```{{raw}} html
    {SCRIPT}
    ```
    """
    require(x.rank >= 1, {SCRIPT + chr(10) * 2 + SCRIPT!r})
    return x / 2

@operator
def fused(x: Tensor, y: Tensor) -> Tensor:
    """A zebra of a sum."""
    return scaled(ops.add(x, y))

@operator
def {LONG}({LONG}_x: Tensor) -> Tensor:
    x = {LONG}_x
    return tensor(x.shape, lambda i: sqrt(abs(x[i] + 1e-6) / (1 + x[i] ** 2)) * sum_over(x.shape, lambda j: x[j]))

@theorem
def scaling_does_nothing(x: Tensor) -> Bool:
    require(x.rank == 1)
    return scaled(x) == x
'''


CUT_OFF = """html => {
    document.querySelector("article").innerHTML = html;
    document.querySelectorAll("details").forEach(fold => fold.open = true);
    const faults = document.documentElement.scrollWidth > innerWidth ? ["the page"] : [];
    const isOutside = (a, b) => a.left < b.left - 1 || a.right > b.right + 1;
    const article = document.querySelector("article").getBoundingClientRect();
    for (const piece of document.querySelectorAll("math, .word")) {
        const box = piece.closest(".formulas, td").getBoundingClientRect();
        if (isOutside(piece.getBoundingClientRect(), box) || isOutside(box, article) || piece.scrollWidth > box.width)
            faults.push(piece.closest(".formula").title);
    }
    for (const box of document.querySelectorAll("article :is(pre, .formulas, .picture, .listing)"))
        if (box.scrollWidth > box.clientWidth + 1 || isOutside(box.getBoundingClientRect(), article))
            faults.push(box.textContent.slice(0, 80));
    for (const label of document.querySelectorAll(".picture text")) {
        const cell = label.matches("rect + text:not(.name)") ? label.previousSibling : label.ownerSVGElement;
        const box = label.getBoundingClientRect();
        if (isOutside(box, cell.getBoundingClientRect()) || box.height < 8)
            faults.push("picture: " + label.textContent);
    }
    return faults;
}"""


class Links(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.ids, self.targets = {""}, set()
        self.feed(page.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.ids |= {value for name, value in attrs if name == "id"}
        self.targets |= {value for name, value in attrs if name in ("href", "src")}


def broken_links(root):
    pages = {page: Links(page) for page in root.rglob("*.html")}
    for page, links in pages.items():
        for link in map(urlsplit, links.targets):
            target = (page.parent / unquote(link.path)).resolve() if link.path else page
            is_there = unquote(link.fragment) in pages[target].ids if target in pages else target.is_file()
            if link.scheme != "https" and not is_there:
                yield target.relative_to(root).as_posix(), link.fragment


@pytest.fixture
def page():
    pytest.importorskip("sphinx")
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which(environ.get("OPSEM_BROWSER", "chromium"))):
        pytest.skip("chromium is not on PATH, and OPSEM_BROWSER names no other browser")
    with playwright.sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        page, trouble = driver.chromium.launch(executable_path=chromium, args=flags).new_page(offline=True), []
        page.on("pageerror", trouble.append)
        page.on("requestfailed", trouble.append)
        yield page
        assert trouble == []


def cut_off(page, root):
    """All pages have one frame. Putting each article into it takes a fraction of the time of loading the page."""
    page.goto((root / "index.html").as_uri())
    for width in WIDTHS:
        page.set_viewport_size({"width": width, "height": 800})
        for path in sorted(root.rglob("*.html")):
            article = re.search(r"(?s)<article.*?>(.*)</article>", path.read_text("utf-8"))[1]
            yield from [(path.stem, width, fault) for fault in page.evaluate(CUT_OFF, article)]


def test_the_whole_built_in_site(page, cli, tmp_path, monkeypatch, request):
    # The proofs take minutes, and tests/proofs has them. One real verdict, with assumptions, stands for all.
    verdict = description.verdict(ops.max_axis_grad)
    monkeypatch.setattr(description, "verdict", lambda _: verdict)
    request.addfinalizer(theory_pages.described.cache_clear)
    assert cli("docs", "--site", "--out", "site").exit_code == 0
    root = tmp_path / "site"

    def visit(name, query=""):
        page.goto((root / f"{name}.html").as_uri() + query)

    assert set(broken_links(root)) == set()
    guide = {path.stem for path in Path(__file__).parents[2].glob("docs/*.md")}
    assert {f"{name}.html" for name in guide} <= Links(root / "index.html").targets
    assert list(cut_off(page, root)) == []

    visit("operators/softmax")
    above, below = (part.bounding_box() for part in page.locator("mfrac, .frac").first.locator("> *").all())
    assert above["y"] + above["height"] <= below["y"] + 1
    cell = page.locator(".out").first
    assert not cell.locator(".box").is_visible()
    cell.locator("rect").hover()
    assert cell.locator(".box").is_visible()

    visit("operators/add")
    page.locator(".formula a", has_text="bc_index").first.click()
    page.wait_for_url("**/theory/broadcasting.html#def-bc_index")
    assert "bc_index(a=(3, 1), i=(2, 3)) = (2, 0)" in page.inner_text("#bc-index")
    assert page.locator("#bc-index a[href$='operators/add.html']").count() == 1
    for name in ("broadcasting", "shapes", "index_maps", "trees"):
        visit(f"theory/{name}")
        assert page.locator(".picture svg").count() >= 1, name

    visit("operators/lengths_partition", "?highlight=keys")
    marked = page.locator(".picture rect.highlighted").first
    assert marked.evaluate("box => getComputedStyle(box).fill") != "rgb(0, 0, 0)"
    visit("search", "?q=install")
    page.locator("ul.search a[href^='index.html']").first.wait_for()


def test_a_users_site(page, cli, write, tmp_path):
    write("mine.py", MINE)
    assert cli("docs", "mine.py", "--out", "mine").exit_code == 0
    root = tmp_path / "mine"
    assert set(broken_links(root)) == set()
    assert list(cut_off(page, root)) == []
    assert page.evaluate(CUT_OFF, f'<div class="formulas"><p class="formula"><math><mi>{LONG}</mi></math></p></div>')

    for name in ("index", "operators/fused", "theory/theory", "operators/scaled"):
        page.goto((root / f"{name}.html").as_uri())
        assert page.evaluate("window.ran") is None
        assert page.locator("article script, article img, article [href^='javascript']").count() == 0
    assert all(text in page.inner_text("article") for text in (SCRIPT, "% kept", "```{raw} html"))
    assert "Status: refuted." in page.text_content("#theorems")

    page.goto((root / "search.html").as_uri() + "?q=zebra")
    page.locator("ul.search a", has_text="fused").click()
    assert page.inner_text("h1").startswith("fused")
    assert page.locator(".formula a[href$='built_in.html#def-add']").count() >= 1
    page.locator("article a", has_text="notation").click()
    assert "never negative" in page.inner_text("#notation")
