"""The results of a run as JUnit XML, and as a page with a table of operators against libraries and dtypes."""

import re
from collections import Counter
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from opsem.differential.runs.results import Result

_STYLE = """
:root { color-scheme: light dark; font-family: system-ui, sans-serif }
body { margin: 1rem }
table { border-collapse: collapse }
th, td { border: 1px solid #8886; padding: .2rem .6rem; text-align: center }
tbody th { text-align: left; font-weight: normal; font-family: monospace }
thead { position: sticky; top: 0; background: Canvas }
td a { color: inherit }
td.passed { background: #2a53 }
td.failed, td.undecided { background: #e336; font-weight: bold }
td.interrupted { background: #fb04 }
pre { white-space: pre-wrap; overflow-wrap: anywhere; padding: .6rem; border: 1px solid #8886 }
pre:target { outline: 3px solid #48f }
"""


def _text(value: object) -> str:
    return re.sub(r"[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]", "\ufffd", str(value))  # not in XML


def _add(parent: Element, tag: str, text: str | None = None, /, **attributes: object) -> Element:
    element = SubElement(parent, tag, {name: _text(value) for name, value in attributes.items()})
    element.text = text and _text(text)
    return element


def tally(results: Sequence[Result]) -> str:
    counts = Counter(result.status for result in results)
    return ", ".join(f"{count} {status}" for status, count in counts.items()) or "nothing was checked"


def junit(results: Sequence[Result]) -> bytes:
    tags = {"failed": "failure", "undecided": "failure", "interrupted": "error", "unsupported": "skipped"}
    found = [tags.get(result.status) for result in results]
    counts = {"failures": found.count("failure"), "errors": found.count("error"), "skipped": found.count("skipped")}
    root, seconds = Element("testsuites"), sum(result.report["seconds"] for result in results)
    suite = _add(root, "testsuite", tests=len(found), **counts, name="opsem", time=f"{seconds:.3f}")
    for result, tag in zip(results, found, strict=True):
        report, dtypes = result.report, result.dtypes
        name = f"{report['operator']}[{','.join(dtypes)}]"
        test = _add(suite, "testcase", classname=report["kernel"], name=name, time=f"{report['seconds']:.3f}")
        message = report["failures"][0]["message"] if report["failures"] else result.status
        _add(test, tag or "system-out", result.text, **({"message": message} if tag else {}))
    return bytes(tostring(root, "utf-8", xml_declaration=True))


def html(results: Sequence[Result]) -> bytes:
    """One file with no script. Each cell links to its report."""
    cells: dict[str, dict[tuple[str, str], tuple[int, str]]] = {}
    columns: dict[str, dict[str, None]] = {}
    for number, result in enumerate(results):
        for dtype, status in result.dtypes.items():
            cells.setdefault(result.report["operator"], {})[result.report["kernel"], dtype] = number, status
            columns.setdefault(result.report["kernel"], {})[dtype] = None
    keys = [(library, dtype) for library, dtypes in columns.items() for dtype in dtypes]
    page = Element("html", lang="en")
    head, body = _add(page, "head"), _add(page, "body")
    _add(head, "meta", charset="utf-8")
    _add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add(head, "title", f"opsem check: {tally(results)}")
    _add(head, "style", _STYLE)
    _add(body, "h1", f"opsem check: {tally(results)}")
    _add(body, "p", "A cell is empty where the library has no such kernel, or the operator does not take the dtype.")
    top = _add(table := _add(body, "table"), "thead")
    upper, lower, rows = _add(top, "tr"), _add(top, "tr"), _add(table, "tbody")
    _add(upper, "th", "operator", rowspan=2)
    for library, dtypes in columns.items():
        _add(upper, "th", library, colspan=len(dtypes))
    for _, dtype in keys:
        _add(lower, "th", dtype, scope="col")
    for operator, found in sorted(cells.items()):
        _add(row := _add(rows, "tr"), "th", operator, scope="row")
        for key in keys:
            cell = _add(row, "td")
            if key in found:
                cell.set("class", found[key][1])
                _add(cell, "a", found[key][1], href=f"#check-{found[key][0]}")
    _add(body, "h2", "Reports")
    for number, result in sorted(enumerate(results), key=lambda pair: pair[1].status != "failed"):
        _add(body, "pre", result.text, id=f"check-{number}")
    return b"<!doctype html>\n" + bytes(tostring(page, "utf-8", method="html"))
