"""Each definition of the theory, on concrete values, against plain Python and NumPy."""

import itertools
import math
import operator
import pkgutil
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from opsem import SpecError, evaluate
from opsem.cli import main
from opsem.manual import names
from opsem.spec import Indices, Nat, Row, definition, exists, for_all, implies, max_over, sequence, where
from opsem.spec.theory import flat_kernels, layers
from opsem.spec.theory.flat_kernels import applied
from opsem.spec.theory.index_maps import bmap, drop_map, strided, window

RNG = np.random.default_rng(0)
SHAPES = [(), (3,), (2, 0), (2, 1, 3), (4, 3, 2)]
FULL = [s for s in SHAPES if 0 not in s]
AXES = [(s, k) for s in SHAPES for k in range(len(s) + 2)]
PAIRS = list(itertools.product([(), (1,), (3,), (0,), (2, 1), (2, 3)], repeat=2))
TRIPLES = [(a, b, o) for a, b in PAIRS for o in [(), (3,), (0,), (1, 3), (2, 3)]]
SIZES = list(itertools.product(range(4), repeat=3))
PERMUTATIONS = [(), *itertools.permutations(range(3))]
STRETCHED = [((), ()), ((), (2, 3)), ((3,), (2, 3)), ((2, 1), (2, 3)), ((4, 1, 2), (2, 4, 3, 2))]
BOXES = [((), ()), ((2,), (5,)), ((2, 1, 2), (4, 3, 2))]


def cells(*shape):
    """Small whole numbers, none 0, so that sums in any order are exact."""
    return RNG.choice([-4.0, -3.0, -2.0, -1.0, 1.0, 2.0, 3.0, 4.0], shape)


def numbered(shape):
    return np.arange(math.prod(shape)).reshape(shape)


def steps(array):
    return tuple(stride // array.itemsize for stride in array.strides)


def broadcast(a, b):
    try:
        return np.broadcast_shapes(a, b)
    except ValueError:
        return None


def broadcast_steps(a, o):
    return steps(np.broadcast_to(numbered(a), o))


def padded(x, shape):
    return np.pad(x, [(0, max(size - own, 0)) for own, size in zip(x.shape, shape, strict=True)])


def padded_sum(a, b):
    return padded(a, b.shape) + padded(b, a.shape)


def prefix_dot(a, b):
    return sum(map(operator.mul, a, b, strict=False))


def written(g, x, m, combine):
    g = g.copy()
    for j, value in enumerate(x):
        g[m(j)] = combine(g[m(j)], value)
    return g


def lopsided(a, b):
    """Neither associative nor commutative, so the value tells one tree from another."""
    return 2 * a + 3 * b


def halves(row):
    """The tree from the top: the left side is the largest power of two that leaves a right side."""
    if len(row) == 1:
        return row[0]
    cut = 1 << (len(row) - 1).bit_length() - 1
    return lopsided(halves(row[:cut]), halves(row[cut:]))


def block_trees(row, size):
    return np.array([halves(row[k : k + size]) for k in range(0, len(row), size)])


def slope(dz, x, y):
    return dz * x - y


def summed_to(x, shape):
    places = np.broadcast_to(numbered(shape), x.shape).ravel()
    return np.bincount(places, x.ravel(), math.prod(shape))


ROWS = [cells(n) for n in (0, 1, 2, 5, 8, 11)]
ROW_PAIRS = list(itertools.product(ROWS[:4], repeat=2))
MAPS = [lambda j: j, lambda j: 7 - j, lambda j: j % 2, lambda j: 3 * j % 8, lambda j: j * j % 5, lambda j: 4]
WRITES = [(cells(8), x, m) for x in ROWS[:5] for m in MAPS]
SCALARS = [(3.0, 5.0, -2.0)]
A, B, C, D = (cells(3) for _ in range(4))
MATRICES = [(cells(m, n), cells(n), cells(m)) for m, n in [(3, 3), (2, 4), (4, 2), (0, 2)]]
TWO_LAYERS = (
    lambda x: layers.vscale(2.0, x),
    lambda dy, x: dy * x,
    lambda x: x * x,
    lambda dy, x: dy - x,
)

# For each name: the arguments to try, and what the result must be.
LENGTHS, FED = (2, 0, 3, 0, 1), ((1, 2, 1), [B, C, D])
PREFIXES = [(row, n) for row in [cells(5)] for n in range(1, 6)]
TALL, WIDE = cells(2, 4, 3), cells(2, 3, 4)


def near(value):
    return pytest.approx(value, rel=1e-12, abs=1e-14)


def seen_shares(x, ahead):
    weights = np.tril(np.exp(x), ahead)
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


CASES = {
    "rank": (zip(SHAPES), len),
    "numel": (zip([*SHAPES, (2**40, 2**40)]), math.prod),
    "at1": (AXES, lambda s, k: (*s, 1, 1)[k]),
    "remove": (AXES, lambda s, k: s[:k] + s[k + 1 :]),
    "insert": ([(s, k, 9) for s, k in AXES if k <= len(s)], lambda s, k, v: (*s[:k], v, *s[k:])),
    "setd": ([(s, k, 9) for s, k in AXES], lambda s, k, v: (*s[:k], v, *s[k + 1 :])[: len(s)]),
    "append": (PAIRS, operator.add),
    "ones_then": ([(k, s) for s, k in AXES], lambda n, s: (1,) * n + s),
    "shapes.pad": (AXES, lambda s, r: np.array(np.empty(s), ndmin=r).shape),
    "inner": (AXES, lambda s, k: math.prod(s[k + 1 :])),
    "flatten": ([(s, i) for s in FULL for i in np.ndindex(s)], lambda s, i: numbered(s)[i]),
    "unflatten": ([(s, j) for s in FULL for j in range(math.prod(s))], lambda s, j: np.unravel_index(j, s)),
    "is_permutation": (zip([*PERMUTATIONS, (0, 0), (1, 2), (-1, 0)]), lambda p: sorted(p) == list(range(len(p)))),
    "inverse": (zip(PERMUTATIONS), lambda p: tuple(np.argsort(p))),
    "compose": ([((5, 6, 7), p) for p in PERMUTATIONS], lambda s, p: tuple(s[k] for k in p)),
    "from_front": ([(k, 3) for k in range(-3, 3)], operator.mod),
    "bc_pair": (SIZES, lambda x, y, z: z == x and y in (x, 1)),
    "bc_dim": (SIZES, lambda x, y, z: broadcast((x,), (y,)) == (z,)),
    "bc_eq": (TRIPLES, lambda a, b, o: len(a) == len(b) and broadcast(a, b) == o),
    "bc_rank": (TRIPLES, lambda a, b, o: len(o) == max(len(a), len(b))),
    "bc_ok": (TRIPLES, lambda a, b, o: broadcast(a, b) == o),
    "stretches": (PAIRS, lambda a, o: broadcast(a, o) == o),
    "aligned": ([(s, 3) for s in SHAPES], lambda s, r: (1, 1, 1, *s)[-r:]),
    "broadcastable": (PAIRS, lambda a, b: broadcast(a, b) is not None),
    "bc_shape": ([pair for pair in PAIRS if broadcast(*pair) is not None], broadcast),
    "bc_index": ([((4, 1, 2), (1, 3, 2, 1))], lambda a, i: (3, 0, 1)),
    "strided": ([(7, (2, 3), (-3, 1))], lambda *parts: parts),
    "imap": ([(7, (2, 3), (-4, 2), j) for j in range(6)], lambda *m: [7, 9, 11, 3, 5, 7][m[-1]]),
    "stride_of": ([(s, k) for s, k in AXES if s in FULL], lambda s, k: (*broadcast_steps(s, s), 0, 0)[k]),
    "axes": (STRETCHED, lambda a, o: (o, broadcast_steps(a, o))),
    "bmap": (STRETCHED, lambda a, o: (0, o, broadcast_steps(a, o))),
    "drop_map": (
        [((4, 3, 2), k, j) for k in range(3) for j in range(24)],
        lambda s, k, j: numbered(np.delete(s, k))[tuple(np.delete(np.unravel_index(j, s), k))],
    ),
    "win_axes": (BOXES, lambda o, st: (o, steps(numbered(st)))),
    "index_maps.window": ([(*box, 2) for box in BOXES], lambda o, st, base: (base, o, steps(numbered(st)))),
    "zeros": ([(0,), (3,)], np.zeros),
    "of_mat": ([(cells(*s).T,) for s in SHAPES], np.ravel),
    "to_mat": ([(cells(math.prod(s)), s) for s in SHAPES], np.reshape),
    "gather_l": ([(g, m, len(x)) for g, x, m in WRITES], lambda x, m, n: x[[m(j) for j in range(n)]]),
    "gather2_l": (
        [(lopsided, cells(8), cells(8), *maps, 6) for maps in itertools.pairwise(MAPS)],
        lambda f, x, y, mx, my, n: np.array([f(x[mx(j)], y[my(j)]) for j in range(n)]),
    ),
    "scatter_l": (WRITES, lambda g, x, m: written(g, x, m, operator.add)),
    "place_l": (WRITES, lambda g, x, m: written(g, x, m, lambda old, new: new)),
    "grad2_l": (
        [(slope, cells(8), cells(6), cells(8), cells(8), *MAPS[k : k + 3]) for k in range(4)],
        lambda f, g, dz, x, y, mg, mx, my: written(
            g, [f(d, x[mx(j)], y[my(j)]) for j, d in enumerate(dz)], mg, operator.add
        ),
    ),
    "map2": ([(lopsided, cells(*a), cells(*o)) for a, o in STRETCHED], lambda f, x, y: f(x, y)),
    "grad2": (
        [(slope, s, cells(*o), cells(*a), cells(*o)) for a, o in [*STRETCHED[:4], ((1,), (0,))] for s in (a, o)],
        lambda f, shape, dz, x, y: summed_to(f(dz, x, y), shape),
    ),
    "ewc_l": ([(lopsided, row, 5.0) for row in ROWS], lambda f, a, c: f(a, c)),
    "ew_div": ([(row, 3.0) for row in ROWS], operator.truediv),
    "d_id": (SCALARS, lambda *_: 3.0),
    "d_neg": (SCALARS, lambda *_: -3.0),
    "d_mul_a": (SCALARS, lambda *_: -6.0),
    "d_mul_b": (SCALARS, lambda *_: 15.0),
    "d_div_a": (SCALARS, lambda *_: -1.5),
    "d_div_b": ([*SCALARS, (1.0, 2.0**600, 2.0**600)], lambda dz, x, y: -3.75 if y == -2 else -(2.0**-600)),
    "pw": ([(0,), (5,), (70,)], lambda p: 1 << p),
    "spass": ([(lopsided, row) for row in ROWS], lambda add, row: block_trees(row, 2)),
    "passes": ([(lopsided, r, row) for r in range(6) for row in ROWS], lambda add, r, row: block_trees(row, 2**r)),
    "tree": ([(lopsided, row) for row in ROWS[1:]], lambda add, row: halves(row)),
    "balanced": (
        [(lopsided, p, row) for p in range(4) for row in ROWS],
        lambda add, p, row: np.array([halves(row[i : i + 2**p]) for i in range(len(row) - 2**p + 1)]),
    ),
    "bal": (
        [(lopsided, p, i, ROWS[-1]) for p in range(4) for i in (0, 3)],
        lambda add, p, i, row: halves(row[i : i + 2**p]),
    ),
    "blocks": (
        [(lopsided, p, k, lo, ROWS[-1]) for p in range(3) for k in range(3) for lo in (0, 3)],
        lambda add, p, k, lo, row: block_trees(row[lo : lo + k * 2**p], 2**p),
    ),
    "left_to_right": (
        [(lopsided, n, ROWS[-1]) for n in (1, 2, 11)],
        lambda add, n, row: list(itertools.accumulate(row, add))[n - 1],
    ),
    "dotn": (ROW_PAIRS, prefix_dot),
    "pdot": ([(*pair, A, B) for pair in ROW_PAIRS], lambda a, b, c, d: prefix_dot(a, c) + prefix_dot(b, d)),
    "vadd": (ROW_PAIRS, padded_sum),
    "vscale": ([(2.5, row) for row in ROWS], operator.mul),
    "madd": (itertools.product([w for w, _, _ in MATRICES], repeat=2), padded_sum),
    "lin_fwd": ([(w, x) for w, x, _ in MATRICES], lambda w, x: (w @ x, x)),
    "lin_bwd": (
        [(*case, cells(3, 3)) for case in MATRICES],
        lambda w, x, dy, dw: (w.T @ dy, padded_sum(dw, np.outer(dy, x))),
    ),
    "dupv": (zip(ROWS), lambda x: (x, x)),
    "add_fwd": (ROW_PAIRS, padded_sum),
    "LinL": (MATRICES, lambda w, x, dy: (w @ x, w.T @ dy, np.outer(dy, x))),
    "SeqL": ([(*TWO_LAYERS, A, B)], lambda *_: (4 * A * A, (B - 2 * A) * A)),
    "ForkL": ([(*TWO_LAYERS, A, B, C)], lambda *_: (2 * A, A * A, B * A + C - A)),
    "BothL": ([(*TWO_LAYERS, A, B, C, D)], lambda *_: (2 * A, B * B, C * A, D - B)),
    "AddL": ([(*pair, C) for pair in ROW_PAIRS], lambda a, b, dy: (padded_sum(a, b), dy, dy)),
    "ResL": (MATRICES, lambda w, x, dy: (padded_sum(x, w @ x), padded_sum(dy, w.T @ dy), np.outer(dy, x))),
    "offset": ([(LENGTHS, s) for s in range(6)], lambda lengths, s: sum(lengths[:s])),
    "segment_of": ([(LENGTHS, q) for q in range(6)], lambda lengths, q: np.repeat(range(5), lengths)[q]),
    "sequence_at": ([((0, 2, 2, 5), q) for q in range(5)], lambda starts, q: [0, 0, 2, 2, 2][q]),
    "occurrences": (list(itertools.product([LENGTHS], range(4), range(6))), lambda keys, key, m: keys[:m].count(key)),
    "nth": (
        [(LENGTHS, 0, 0), (LENGTHS, 0, 1), (LENGTHS, 3, 0)],
        lambda keys, k, p: np.flatnonzero(np.equal(keys, k))[p],
    ),
    "end_to_end": ([([cells(2, n) for n in LENGTHS], 1), ([cells(1, 2)], 0)], np.concatenate),
    "feed": ([(*FED, 4, A)], lambda keys, blobs, key, blob: ((*keys, key), [*blobs, blob])),
    "reset": ([FED], lambda *_: ((), [])),
    "has_blob": ([(FED[0], key) for key in range(4)], operator.contains),
    "fetch": ([(*FED, 1), (*FED, 2)], lambda keys, blobs, key: dict(zip(keys, blobs, strict=True))[key]),
    "online_peak": (PREFIXES, lambda row, n: max(row[:n])),
    "online_mass": (PREFIXES, lambda row, n: near(np.exp(row[:n] - max(row[:n])).sum())),
    "welford_mean": (PREFIXES, lambda row, n: near(row[:n].mean())),
    "welford_squares": (PREFIXES, lambda row, n: near(n * row[:n].var())),
    "transposed": ([(TALL,)], lambda x: x.mT),
    "transposed_grad": ([(WIDE, TALL)], lambda dy, x: dy.mT),
    "bmm": ([(TALL, WIDE)], np.matmul),
    "bmm_grad": ([(cells(2, 4, 4), TALL, WIDE)], lambda dy, a, b: (dy @ b.mT, a.mT @ dy)),
    "repeat_each": ([(TALL, 0, 6), (TALL, 2, 0)], lambda x, a, size: np.repeat(x, size // x.shape[a], a)),
    "repeat_each_grad": ([(cells(6, 4, 3), TALL, 0, 6)], lambda dy, *_: dy.reshape(2, 3, 4, 3).sum(1)),
    "causal_softmax": ([(TALL, -1), (WIDE, 0), (WIDE, 9)], lambda x, ahead: near(seen_shares(x, ahead))),
    "causal_softmax_grad": (
        [(cells(2, 4, 3), TALL, -1)],
        lambda dy, x, ahead: near((y := seen_shares(x, ahead)) * (dy - (dy * y).sum(-1, keepdims=True))),
    ),
}


def same(found, wanted):
    if isinstance(wanted, tuple):
        return isinstance(found, tuple) and len(found) == len(wanted) and all(map(same, found, wanted, strict=True))
    if isinstance(wanted, list):
        return same(tuple(found), tuple(wanted))
    return wanted == found if isinstance(wanted, type(near(0)) | type(near(TALL))) else np.array_equal(found, wanted)


def test_every_definition_has_cases():
    assert set(CASES) == set(names.theory())


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    cases, expected = CASES[name]
    cases = list(cases)
    assert cases
    for arguments in cases:
        found, wanted = evaluate(names.theory()[name], *arguments), expected(*arguments)
        assert same(found, wanted), (arguments, found, wanted)


@pytest.mark.parametrize("name", CASES)
def test_shown(name):
    result = CliRunner().invoke(main, ["show", name], catch_exceptions=False)
    assert result.exit_code == 0
    assert names.theory()[name].doc.splitlines()[0][:20] in result.output
    assert re.search(r"^Formula\n  \S.* [=⇔] ", result.output, re.MULTILINE)


N = 10**5
BOX, WHOLE = (50, 40, 50), (60, 60, 60)
POSITIONS = np.arange(N)
LARGE_MAPS = {
    "strided": (lambda j: 2 * j + 1, 2 * POSITIONS + 1),
    "constant": (lambda j: 3, np.full(N, 3)),
    "squares": (lambda j: j * j % N, POSITIONS**2 % N),
    "branches": (lambda j: where(j < 500, j, j - 7), np.where(POSITIONS < 500, POSITIONS, POSITIONS - 7)),
    "reversed": (applied(evaluate(strided, N - 1, (N,), (-1,))), POSITIONS[::-1]),
    "bmap": (applied(evaluate(bmap, (50, 1, 50), BOX)), np.broadcast_to(numbered((50, 1, 50)), BOX).ravel()),
    "window": (applied(evaluate(window, BOX, WHOLE, 61)), numbered(WHOLE)[:50, 1:41, 1:51].ravel()),
    "drop_map": (lambda j: drop_map(BOX, 0, j), np.tile(np.arange(2000), 50)),
}


@pytest.mark.parametrize("kind", LARGE_MAPS)
def test_flat_kernels_on_large_buffers(kind):
    """Comparing every position with every cell would be 10¹⁰ steps for each kernel."""
    m, places = LARGE_MAPS[kind]
    g, x = cells(math.prod(WHOLE)), cells(N)
    reached, from_back = np.unique(places[::-1], return_index=True)
    placed = g.copy()
    placed[reached] = x[::-1][from_back]
    for kernel, arguments, wanted in [
        (flat_kernels.gather_l, (g, m, N), g[places]),
        (flat_kernels.gather2_l, (lopsided, g, x, m, lambda j: j, N), lopsided(g[places], x)),
        (flat_kernels.scatter_l, (g, x, m), g + np.bincount(places, x, g.size)),
        (flat_kernels.place_l, (g, x, m), placed),
        (
            flat_kernels.grad2_l,
            (slope, g, x, g, x, m, m, lambda j: j),
            g + np.bincount(places, slope(x, g[places], x), g.size),
        ),
    ]:
        tracemalloc.start()
        try:
            found, peak = evaluate(kernel, *arguments), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert same(found, wanted), kernel
        assert peak < 20 * (g.nbytes + x.nbytes), kernel


@pytest.mark.parametrize("kernel", [flat_kernels.scatter_l, flat_kernels.place_l], ids=["scatter", "place"])
@pytest.mark.parametrize("m", [lambda j: j - 1, lambda j: 2 * j], ids=["below", "above"])
def test_a_map_that_leaves_its_buffer_is_refused(kernel, m):
    with pytest.raises(SpecError, match="the map stays inside g"):
        evaluate(kernel, cells(4), cells(3), m)


def test_a_map_that_indexes_an_array_is_refused():
    with pytest.raises(SpecError, match=r"m must .* run on symbols.* To index an array, pass it to a definition"):
        evaluate(flat_kernels.gather_l, cells(4), lambda j: POSITIONS[j], 2)


KEYS = {
    "equal": lambda key, j, p: key == p,
    "grouped": lambda key, j, p: key == p // 2,
    "and more": lambda key, j, p: (key == p) & (j % 3 != p % 2),
    "two keys": lambda key, j, p: (key == p) & (j % 2 == p % 2),
    "constant": lambda key, j, p: p == 2,
    "position": lambda key, j, p: j == 2 * p - 1,
}


@pytest.mark.parametrize("kind", KEYS)
def test_maxima_and_claims_under_an_equality(kind):
    """The form of place_l, with values on either side of the one that the other points have."""
    holds, huge = KEYS[kind], -(2**70)

    @definition
    def folds(keys: Indices, x: Row, n: Nat):
        def hit(j, p):
            return holds(keys[j], j, p)

        keys.dims(1)
        return (
            sequence(n, lambda p: max_over(x.len, lambda j: where(hit(j, p), x[j], 0.5))),
            sequence(n, lambda p: max_over(x.len, lambda j: where(~hit(j, p), p - 2, j - 3))),
            sequence(n, lambda p: max_over(x.len, lambda j: where(hit(j, p), huge + j, huge + p))),
            sequence(n, lambda p: max_over(p % x.len + 1, lambda j: where(hit(j, p), -j, -1))),
            sequence(n, lambda p: exists(x.len, lambda j: hit(j, p))),
            sequence(n, lambda p: for_all(x.len, lambda j: implies(hit(j, p), x[j] > 0))),
        )

    for keys in [[0], [1, 1], [2, 2, 2], [0, -1, 9, 0, 3], *RNG.integers(0, 5, (8, 7)).tolist()]:
        x = cells(len(keys))
        hits = [[holds(key, j, p) for j, key in enumerate(keys)] for p in range(5)]
        wanted = (
            np.where(hits, x, 0.5).max(1),
            tuple(max(j - 3 if hit else p - 2 for j, hit in enumerate(row)) for p, row in enumerate(hits)),
            tuple(max(huge + (j if hit else p) for j, hit in enumerate(row)) for p, row in enumerate(hits)),
            tuple(max(-j if row[j] else -1 for j in range(p % len(keys) + 1)) for p, row in enumerate(hits)),
            tuple(map(any, hits)),
            tuple(all(x[row] > 0) for row in hits),
        )
        found = evaluate(folds, keys, x, 5)
        assert same(found, wanted), (keys, x, found, wanted)


def test_each_name_in_the_manual_exists():
    page = (Path(__file__).parents[2] / "docs" / "theory.md").read_text("utf-8")
    _, mapping, laws = re.split(r"^## (?:Names|Laws)$", page, flags=re.MULTILINE)

    def quoted(text):
        return re.findall(r"`(.+?)`", text)

    ours = []
    for theirs, own, note in re.findall(r"^\|(.+)\|(.+)\|(.+)\|$", mapping, re.MULTILINE):
        ours += quoted(theirs if own == " the same " else own) + quoted(note)
    assert len(ours) > 60
    for name in ours:
        if "." in name:
            pkgutil.resolve_name(name if name.startswith("opsem.") else f"opsem.spec.theory.{name}")
        else:
            assert name in names.theory() or name in names.catalogue()
    assert len(quoted(laws)) > 50
    assert set(quoted(laws)) <= set(names.theorems())
