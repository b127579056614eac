"""`verify` proves right launchers, refutes faulty ones with a run, and says "unknown" of what it does not model."""

import math
import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
import triton_kernels  # noqa: E402

import opsem  # noqa: E402
from opsem import ops  # noqa: E402
from opsem.differential.structures import indices  # noqa: E402

MODEST = {"max_size": 1000, "layouts": ["contiguous"]}
REFERENCES = triton_kernels.references()


def verified(reference, kernel, *example, **options):
    return opsem.verify(reference, kernel, example=example, save=None, raise_exception=False, **options)


def statuses(proof):
    return {name: goal.status for name, goal in proof.goals.items()}


@pytest.mark.parametrize("name", REFERENCES)
def test_the_usual_styles_are_proved(name):
    reference, example = REFERENCES[name]
    proof = verified(reference, getattr(triton_kernels, name), *example, **MODEST)
    assert statuses(proof) == dict.fromkeys(["bounds", "races", "coverage", "overflow", "value"], "proved"), proof
    assert proof.runs > 0


def test_with_no_reference_there_are_four_goals_and_the_assumptions_are_printed():
    proof = verified(None, triton_kernels.softmax, torch.randn(3, 5), **MODEST)
    assert statuses(proof) == dict.fromkeys(["bounds", "races", "coverage", "overflow"], "proved")
    assert "x: float32[m, n]" in str(proof)
    assert "no two arguments share memory" in str(proof)


def test_a_launcher_may_round_up_to_a_power_of_two_by_itself():
    def softmax(x):
        out, width = x.new_empty(x.shape), x.shape[1]
        triton_kernels._softmax[(len(x),)](x, out, width, *x.stride(), 1 << (width - 1).bit_length())
        return out

    assert verified(None, softmax, torch.randn(3, 5), **MODEST).ok


def test_an_operator_can_be_the_reference():
    assert verified(ops.softmax, lambda x, axis: triton_kernels.online_softmax(x), torch.randn(3, 5), -1, **MODEST).ok


def test_an_overflow_comes_with_the_smallest_shape_and_does_not_hide_the_other_goals():
    reference, example = REFERENCES["online_softmax"]
    proof = verified(reference, triton_kernels.online_softmax, *example)
    assert [name for name, status in statuses(proof).items() if status != "proved"] == ["overflow"]
    assert "triton_kernels.py:" in proof.goals["overflow"].reason
    assert 2**31 - 64 <= math.prod(proof.goals["overflow"].shapes["x"]) <= 2**31 + 2**13
    assert "for the other goals, that no index wraps" in proof.assumptions


FAULTS = {
    "a mask": ("add", "inside = at < n", "inside = at <= n", "bounds", "outside x"),
    "a grid": ("add", "triton.cdiv(x.numel(), 128)", "x.numel() // 128", "coverage", "never written"),
    "a filler": ("softmax", 'other=-float("inf")).to', "other=0.0).to", "value", "should be"),
    "a rescale": ("online_softmax", "total * tl.exp(top - higher)", "total", "value", "should be"),
    "a stride": ("matmul", "right += 16 * bk", "right += 16 * bn", "value", "should be"),
    "one configuration": ("matmul", '"COLUMNS": 16, "GROUP": 2', '"COLUMNS": 16, "GROUP": -2', "bounds", "GROUP"),
    "a row for all": ("cross_entropy", "tl.store(losses + row,", "tl.store(losses,", "races", "program"),
}  # fmt: skip


@pytest.mark.parametrize(("name", "old", "new", "goal", "why"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_kernel_is_refuted(tmp_path, name, old, new, goal, why):
    source = Path(triton_kernels.__file__).read_text("utf-8")
    assert source.count(old) == 1
    (tmp_path / "faulty.py").write_text(source.replace(old, new), "utf-8")
    reference, example = REFERENCES[name]
    proof = verified(reference, runpy.run_path(tmp_path / "faulty.py")[name], *example, **MODEST, effort="quick")
    assert proof.goals[goal].status == "refuted", proof
    assert why in proof.goals[goal].reason
    assert proof.goals["value"].status != "proved"


@triton.jit
def _scaled(x, out, n, BLOCK: tl.constexpr, FACTOR: tl.constexpr, FROM: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, mask=at < n)
    tl.store(out + at, tl.where(at < FROM, values * FACTOR, values), mask=at < n)


def scaled(x, out=None, factor=2.0, wrong_from=1 << 62):
    out = torch.empty_like(x) if out is None else out
    _scaled[(triton.cdiv(len(x), 64),)](x, out, len(x), 64, factor, wrong_from)
    return out


def double(x):
    return 2 * x


@pytest.mark.parametrize("fault", [{"wrong_from": 1 << 30}, {"factor": 2.000001}], ids=["far out", "too small to see"])
def test_a_fault_that_no_run_shows_is_not_proved(fault):
    proof = verified(double, lambda x: scaled(x, **fault), torch.randn(9), layouts=["contiguous"], max_size=2**31 - 1)
    assert statuses(proof) == {**dict.fromkeys(proof.goals, "proved"), "value": "unknown"}


def test_a_size_that_python_needs_as_a_number_gives_no_proof_until_it_is_stated():
    def specialised(x):
        return scaled(x[: int(x.shape[0])])

    proof = verified(double, specialised, torch.randn(9), **MODEST)
    assert set(statuses(proof).values()) == {"unknown"}
    assert "only with x.shape[0] as in the example" in proof.goals["bounds"].reason
    assert verified(double, specialised, torch.randn(9), sizes={"x": (9,)}, **MODEST).ok


@triton.jit
def _whole_rows(x, out, WIDTH: tl.constexpr, STEP: tl.constexpr):
    at = tl.program_id(0) * STEP + tl.arange(0, WIDTH)
    tl.store(out + at, 2 * tl.load(x + at))


def test_a_size_that_a_kernel_is_compiled_for_is_in_the_headline_and_its_other_values_are_run():
    def launcher(x, step=None):
        _whole_rows[(len(x),)](x, out := torch.empty_like(x), x.shape[1], step or x.shape[1])
        return out

    assert "proved where x.shape[1] is 8" in verified(double, launcher, torch.randn(3, 8), **MODEST).headline
    assert verified(double, lambda x: launcher(x, 8), torch.randn(3, 8), **MODEST).goals["bounds"].status == "refuted"


def test_a_launcher_that_ignores_strides_is_refuted_and_the_report_names_the_option():
    proof = verified(double, scaled, torch.randn(9), max_size=1000)
    assert proof.status == "refuted"
    assert 'layouts=["contiguous"]' in str(proof)


def test_several_launches_in_place():
    def quadruple(x):
        scaled(x, scaled(x).new_empty(len(x)))
        scaled(scaled(x), x)

    assert verified(lambda x: 4 * x, quadruple, torch.randn(9), inplace="x", **MODEST).ok
    unannounced = verified(lambda x: 4 * x, lambda x: quadruple(x) or x, torch.randn(9), **MODEST)
    assert "overwrites=" in unannounced.goals["value"].reason


def test_a_result_in_an_argument_has_to_be_covered_unless_the_reference_leaves_a_part_too():
    def all_but_one(x, out):
        if len(x) > 1:
            scaled(x[1:], out[1:])

    pair = torch.randn(9), torch.zeros(9)
    assert verified(None, scaled, *pair, **MODEST).ok
    assert "every element of out is written" in verified(None, all_but_one, *pair, **MODEST).goals["coverage"].reason
    assert verified(None, all_but_one, *pair, overwrites=["out"], **MODEST).ok


def test_the_options_of_check_say_how_it_is_called():
    options = {"out": True, "dtypes": ["float16", "float32"], "ranks": [1], "finite": True, **MODEST}
    proof = verified(double, scaled, torch.randn(9), **options)
    assert proof.ok
    assert "x: float16[m], out: float16[m]" in proof.domain[0]
    assert verified(double, lambda x, out: None, torch.randn(9), **options).goals["value"].status == "refuted"
    assert verified(lambda x, k: k * x, lambda x, k: scaled(x, factor=k), torch.randn(9), fixed={"k": 3.0}, **MODEST).ok


def test_equal_axes_are_a_coincidence_unless_they_are_kept():
    call = lambda x, y: 2 * x, lambda x, y: scaled(x, torch.empty_like(y)), torch.randn(9), torch.randn(9)
    assert verified(*call, **MODEST).goals["bounds"].status == "refuted"
    assert verified(*call, keep_equal=True, **MODEST).ok


@pytest.mark.parametrize(("slope", "status"), [(2.0, "proved"), (3.0, "refuted")])
def test_a_backward_pass(slope, status):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda _, x: scaled(x))
        backward = staticmethod(lambda _, dy: scaled(dy, factor=slope))

    value = verified(double, Double.apply, torch.randn(9), gradients=True, **MODEST).goals["value"]
    assert value.status == status
    assert ("in the backward pass" in value.reason) == (status == "refuted")


@triton.jit
def _rows(table, ids, out, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(table + tl.load(ids + row) * width + columns, mask=columns < width)
    tl.store(out + row * width + columns, values, mask=columns < width)


def rows(table, ids):
    out = table.new_empty(len(ids), table.shape[1])
    _rows[(len(ids),)](table, ids, out, table.shape[1], triton.next_power_of_2(table.shape[1]))
    return out


def test_an_index_from_data_needs_a_requirement():
    example = torch.randn(7, 5), torch.tensor([6, 0, 2])
    assert verified(None, rows, *example, **MODEST).goals["bounds"].status != "proved"

    assert verified(None, rows, *example, requires=lambda table, ids: indices(ids, table.shape[0]), **MODEST).ok


@triton.jit
def _halve(x, out):
    value = tl.load(x + tl.program_id(0))
    while value > 1:
        value /= 2
    tl.store(out + tl.program_id(0), value)


def test_what_is_not_modelled_is_unknown_with_its_line():
    def halve(x):
        _halve[(len(x),)](x, out := torch.empty_like(x))
        return out

    proof = verified(None, halve, torch.randn(4), **MODEST)
    assert proof.goals["bounds"].status == "unknown"
    assert "test_verifying.py:" in proof.goals["bounds"].reason


def test_anything_short_of_a_proof_raises(tmp_path):
    with pytest.raises(AssertionError, match=r"value +refuted"):
        opsem.verify(lambda x: 3 * x, scaled, example=(torch.randn(9),), save=tmp_path, **MODEST)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"example": [3]}, "at least one is a PyTorch tensor"),
        ({"example": [torch.ones(0)]}, "is empty"),
        ({"sizes": {"y": (3,)}}, "there is no tensor 'y'"),
        ({"seconds": 3}, "no option 'seconds'"),
        ({"ranks": [2]}, "a proof is for the example's"),
        ({"inplace": "y"}, "'y' is none of x"),
    ],
)
def test_a_wrong_call_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        opsem.verify(double, scaled, **{"example": [torch.ones(3)], **options})
