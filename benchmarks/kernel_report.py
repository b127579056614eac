"""The tables and the plot of benchmarks/kernels.py. A speed is the other's time over ours, so above 1 is a win."""

import math
import re
from statistics import geometric_mean

from kernel_timing import INTERFACES, PEERS

NEAR_BANDWIDTH = 0.85


def best_peer(row):
    return min(((row["seconds"][name], name) for name in PEERS if name in row["seconds"]), default=(None, None))


def speed(row, interface):
    """compile is measured against the fastest peer, and evaluate against NumPy. None if either was not timed."""
    theirs = best_peer(row)[0] if interface == "compile" else row["seconds"].get("numpy")
    return theirs / row["seconds"][interface] if theirs and interface in row["seconds"] else None


def bandwidth_share(results, row, seconds):
    return (row["read"] / results["reading"] + row["written"] / results["writing"]) / seconds


def duration(seconds):
    return f"{seconds * 1e6:.3g} µs" if seconds < 0.999e-3 else f"{seconds * 1e3:.4g} ms"


def power(size):
    exponent = str(round(math.log10(size))).translate(str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹"))
    return f"10{exponent}" if size == 10 ** round(math.log10(size)) else f"{size:,}"


def kind(row):
    return row["dtype"] + f", {row['layout']}" * (row["layout"] != "contiguous")


def progress(row):
    times = [f"{name} {duration(seconds)}" for name, seconds in row["seconds"].items()]
    speeds = [f"{name} {found:.3g}×" for name in INTERFACES if (found := speed(row, name))]
    faults = [f"\n    {name}: {fault}" for name, fault in row["faults"].items()]
    return f"{row['name']}({row['arguments']}) {kind(row)}: {', '.join(times)} | {', '.join(speeds)}{''.join(faults)}"


def _table(title, heads, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in [heads, ["---"] * len(heads), *rows]]
    return [f"### {title}", "\n".join(lines)] if rows else []


def _by_size(rows):
    return {size: [row for row in rows if row["size"] == size] for size in sorted({row["size"] for row in rows})}


def _summary(title, groups, limit):
    lines = [
        [
            label,
            str(len(speeds)),
            *[f"{figure:.3g}×" for figure in (geometric_mean(speeds), min(speeds), max(speeds))],
            str(sum(each < limit for each in speeds)),
        ]
        for label, speeds in groups.items()
        if speeds
    ]
    return _table(title, ["Cases", "Count", "Geometric mean", "Worst", "Best", f"Below {limit}×"], lines)


def _compiled(results, rows):
    def speeds(chosen):
        return [speed(row, "compile") for row in chosen]

    groups = {f"{power(size)} elements": speeds(chosen) for size, chosen in _by_size(rows).items()}
    groups["**all**"] = speeds(rows)
    for layout in sorted({row["layout"] for row in rows}):
        groups[f"{layout} arguments"] = speeds(row for row in rows if row["layout"] == layout)
    groups["matrix products"] = speeds(row for row in rows if row["is_contraction"])
    large = [row for row in rows if row["size"] >= 10**7]
    bound = [row for row in large if bandwidth_share(results, row, best_peer(row)[0]) >= NEAR_BANDWIDTH]
    groups["10⁷, with a peer at memory bandwidth"] = speeds(bound)
    return _summary("Speed of compile over the fastest peer's", groups, 0.8)


def _worst(results, rows, interface, count):
    def line(row):
        seconds, peer = best_peer(row) if interface == "compile" else (row["seconds"]["numpy"], "numpy")
        ours = row["seconds"][interface]
        share = f"{bandwidth_share(results, row, ours):.0%}" if row["size"] >= 10**7 else ""
        times = [duration(ours), f"{duration(seconds)}, {peer}", share]
        return [f"{speed(row, interface):.2g}×", f"`{row['name']}`", row["arguments"], kind(row), *times]

    groups = [sorted(each, key=lambda row: speed(row, interface)) for each in _by_size(rows).values()]
    worst = [row for each in reversed(groups) for row in each[: math.ceil(count / len(groups))]]
    heads = ["Speed", "Operator", "Arguments", "Kind", "Ours", "Peer", "Our share of bandwidth"]
    return _table(f"The worst cases of {interface}, at each size", heads, [*map(line, worst)])


def markdown(results, count):
    rows, versions = results["rows"], ", ".join(f"{name} {number}" for name, number in results["versions"].items())
    compiled, evaluated = [[row for row in rows if speed(row, name)] for name in ("compile", "evaluate")]
    sizes = {power(size): [speed(row, "evaluate") for row in each] for size, each in _by_size(evaluated).items()}
    faults = [
        [name, f"`{row['name']}`", row["arguments"], kind(row), fault.replace("|", "/")]
        for row in rows
        for name, fault in row["faults"].items()
    ]
    return "\n\n".join(
        [
            f"{len(rows)} cases of {len({row['name'] for row in rows})} operators and gradients, with seed "
            f"{results['seed']}, took {results['seconds']:.0f} s on {results['hardware']} ({versions}).\n"
            f"Memory is read at {results['reading'] / 1e9:.1f} GB/s, and a new array is filled at "
            f"{results['writing'] / 1e9:.1f} GB/s.",
            *_compiled(results, compiled),
            *_worst(results, compiled, "compile", count),
            *_worst(results, evaluated, "evaluate", count),
            *_summary("Speed of evaluate over NumPy's", sizes, 0.1),
            *_table("Not timed", ["Kernel", "Operator", "Arguments", "Kind", "Why"], faults),
        ]
    )


def rewrite(page, text):
    figures = f"<!-- figures -->\n{text}\n\n![The speed of each case]({page.stem}.svg)\n<!-- end -->"
    new, count = re.subn(r"<!-- figures -->.*<!-- end -->", lambda _: figures, page.read_text("utf-8"), flags=re.S)
    if not count:
        raise SystemExit(f"{page} has no lines <!-- figures --> and <!-- end --> to write between")
    page.write_text(new, "utf-8")


def plot(results, path):
    """A line for each operator, the slowest at the top. Losses lie on the shaded side."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    titles = {"compile": "compile: speed over the fastest peer's", "evaluate": "evaluate: speed over NumPy's"}
    panels = {name: rows for name in titles if (rows := [row for row in results["rows"] if speed(row, name)])}
    height = 1.5 + 0.16 * len({row["name"].removesuffix("_grad") for row in results["rows"]})
    figure = Figure((6 * len(panels), height), layout="constrained")
    for axes, (interface, rows) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        speeds = {}
        for row in rows:
            speeds.setdefault(row["name"].removesuffix("_grad"), []).append(speed(row, interface))
        names = sorted(speeds, key=lambda name: -geometric_mean(speeds[name]))
        for (size, chosen), colour in zip(_by_size(rows).items(), mpl.color_sequences["tab10"], strict=False):
            for is_gradient, marker in [(False, "o"), (True, "x")]:
                own = [row for row in chosen if row["name"].endswith("_grad") == is_gradient]
                lines = [names.index(row["name"].removesuffix("_grad")) for row in own]
                label = power(size) + " gradient" * is_gradient
                axes.plot([speed(row, interface) for row in own], lines, marker, color=colour, ms=4, label=label)
        axes.set(xscale="log", title=titles[interface], ylim=(-1, len(names)))
        axes.set_yticks(range(len(names)), names, fontsize=7)
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.tick_params(top=True, labeltop=True)
        axes.axvspan(min(axes.get_xlim()[0], 1), 1, color="tab:red", alpha=0.08, lw=0)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6, fontsize=8)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
