"""`opsem export` and `opsem check --results`, with a port that reads and writes only what docs/porting.md gives."""

import json
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file

import opsem
from opsem import ops
from opsem.cli import main
from opsem.differential.saving import fingerprint, load

ROOT = Path(__file__).parents[2]
RESULTS = Path("cases/results.safetensors")
SMALL = ("--effort", "quick", "--max-size", "9")


def port(kernel, change=lambda results: None):
    index, tensors = json.loads(Path("cases/cases.json").read_text()), load_file("cases/tensors.safetensors")

    def value(given):
        if isinstance(given, dict):
            return tensors[given["tensor"]] if "tensor" in given else float(given["real"])
        return [*map(value, given)] if isinstance(given, list) else given

    def flat(found):
        return [leaf for part in found for leaf in flat(part)] if isinstance(found, list | tuple) else [found]

    with np.errstate(all="ignore"):
        results = {
            f"{number}.results.{k}": np.array(result, order="C")
            for number, case in enumerate(index["cases"])
            for k, result in enumerate(flat(kernel(**{name: value(v) for name, v in case["arguments"].items()})))
        }
    change(results)
    save_file(results, RESULTS, metadata={"id": index["id"]})


def softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


@pytest.fixture(scope="module")
def softmax_cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    assert CliRunner().invoke(main, ["export", "softmax", "--out", str(folder), *SMALL]).exit_code == 0
    return folder


@pytest.fixture
def judge(cli, softmax_cases):
    shutil.copytree(softmax_cases, "cases")
    return lambda *more: cli("check", "softmax", "--results", "cases", *more)


def test_a_right_port_passes_although_its_bits_differ(judge):
    port(softmax)
    (check,) = json.loads((result := judge("--json")).stdout)["checks"]
    assert result.exit_code == 0 and check["cases"] > 50 and 0 < check["worst"] < 1


def test_a_port_that_rounds_to_half_precision_fails(judge):
    port(lambda x, axis: softmax(x, axis).astype(np.float16).astype(np.float32))
    result = judge("--junit", "report.xml")
    assert result.exit_code == 1 and "where rounding explains" in result.stdout and "cases fail" in result.stdout
    assert len([*ElementTree.parse("report.xml").iter("failure")]) == 1


def changed(key, change):
    return lambda results: results.update({key: np.array(change(results["0.results.0"]), order="C")})


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        (lambda results: results.pop("7.results.0"), 1, "case 7: there is no 7.results.0, which is float32 of shape"),
        (lambda results: results.clear(), 1, "the first is case 0"),
        (changed("0.results.0", np.ravel), 1, "case 0: out should have shape"),
        (changed("0.results.0", np.float64), 1, "case 0: out should be float32, but is float64"),
        (changed("0.results.0", np.zeros_like), 1, "they may not have been written"),
        (changed("0.results.1", np.copy), 1, "0.results.1 is one too many"),
        (changed("99999.results.0", np.copy), 2, "a key is CASE.results.N"),
        (changed("0.expected.0", np.copy), 2, "a key is CASE.results.N"),
    ],
)
def test_a_fault_in_one_result_is_named(judge, change, status, message):
    port(softmax, change)
    result = judge()
    assert result.exit_code == status and message in result.output


def with_header(change):
    def rewritten(data):
        length = int.from_bytes(data[:8], "little")
        header = json.loads(data[8 : 8 + length])
        change(header)
        text = json.dumps(header).encode()
        return len(text).to_bytes(8, "little") + text + data[8 + length :]

    return rewritten


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:5], "is cut off: it has only 5 bytes"),
        (lambda data: data[:100], "is cut off in its header"),
        (lambda data: data[:-1], "is cut off in "),
        (lambda data: data + b"\0" * 3, "has 3 bytes after its last tensor"),
        (lambda data: bytes(len(data)), "is partly written"),
        (with_header(lambda header: header["0.results.0"].update(shape=[1])), "bytes, but F32 of shape [1] takes 4"),
        (
            with_header(lambda header: header["0.results.0"].update(dtype="float")),
            "gives 0.results.0 the dtype 'float'",
        ),
        (with_header(lambda header: header["0.results.0"].pop("shape")), "is not valid safetensors"),
        (with_header(lambda header: header.pop("0.results.0")), "the tensors before it end at 0"),
        (with_header(lambda header: header.pop("__metadata__")), "does not say which cases it answers"),
    ],
)
def test_a_file_that_is_not_whole_is_named(judge, damage, message):
    port(softmax)
    RESULTS.write_bytes(damage(RESULTS.read_bytes()))
    result = judge()
    assert result.exit_code == 2 and str(RESULTS) in result.stderr and message in result.stderr


def test_results_of_an_earlier_export_are_stale(cli, judge):
    port(softmax)
    assert cli("export", "softmax", "--out", "cases", *SMALL).exit_code == 0 and judge().exit_code == 0
    assert cli("export", "softmax", "--out", "cases", *SMALL, "--seed", "1").exit_code == 0
    assert "is stale" in judge().stderr


def test_cases_cannot_be_dropped_but_their_text_may_be_laid_out_anew(judge):
    port(softmax)
    index = json.loads((file := Path("cases/cases.json")).read_text())
    file.write_text(json.dumps(index, indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert judge().exit_code == 0
    file.write_text(json.dumps(index | {"cases": index["cases"][:1]}))
    assert "has changed since the export" in judge().stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("check softmax --results cases", "results.safetensors is missing"),
        ("check softmax --results empty", "empty is empty"),
        ("check softmax --results nowhere", "nowhere does not exist"),
        ("check log_softmax --results cases", "holds cases of softmax, not of log_softmax"),
        ("check --results cases", "takes one operator"),
        ("check softmax --results cases --seed 0", "--seed does not go with --results"),
        ("check mv --results failure", "run `opsem replay`"),
        ("export mv --out failure", "is no export"),
        ("export mv --out cases/cases.json/below", "cannot be written to"),
        ("export softmax --out new --dtype int8", "takes floats"),
    ],
)
def test_a_wrong_call_is_named(cli, judge, words, message):
    Path("empty").mkdir()
    shutil.copytree(ROOT / "tests/api/version_1/mv", "failure")
    result = cli(*words.split())
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize(
    ("name", "dtypes"), [("add_grad", "bfloat16,float64"), ("pad", "bool,float16"), ("lengths_partition", "int8")]
)
def test_every_kind_of_argument_and_result_goes_round(cli, name, dtypes):
    assert cli("export", name, "--out", "cases", "--dtype", dtypes, *SMALL).exit_code == 0
    port(lambda **arguments: opsem.evaluate(getattr(ops, name), **arguments))
    (check,) = json.loads(cli("check", name, "--results", "cases", "--json").stdout)["checks"]
    assert check["ok"] and check["covered"]["dtypes"] == dtypes.split(",")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_each_tensor_may_have_a_dtype_of_its_own(cli):
    dtypes = "x=float8_e4m3fn,y=float16,out=float32"
    assert cli("export", "add", "--out", "cases", *SMALL, "--dtype-of", dtypes).exit_code == 0
    saved = load(Path("cases"))
    sums = [np.add(*case.args, dtype=np.float32) for case in saved.cases(ops.add)]
    assert [x.dtype.name for x in saved.cases(ops.add)[0].args] == ["float8_e4m3fn", "float16"]
    for dtype, status in ((np.float32, 0), (np.float16, 1)):
        results = {f"{k}.results.0": np.array(each, dtype, order="C") for k, each in enumerate(sums)}
        save_file(results, RESULTS, metadata={"id": saved.index["id"]})
        assert cli("check", "add", "--results", "cases").exit_code == status


def test_an_operator_of_ones_own_is_judged_by_todays_definition(cli, write):
    source = "@operator\ndef scale(x: Tensor) -> Tensor:\n    return tensor(x.shape, lambda i: {} * x[i])"
    write("before.py", source.format(2))
    write("after.py", source.format(3))
    assert cli("export", "before.py:scale", "--out", "cases", *SMALL).exit_code == 0
    port(lambda x: x + x)
    assert [cli("check", f"{file}.py:scale", "--results", "cases").exit_code for file in ("before", "after")] == [0, 1]


@pytest.mark.skipif(shutil.which("cc") is None, reason="there is no C compiler")
def test_the_c_example_passes_and_its_fault_is_found(cli):
    assert cli("export", "partition", "--out", "cases", "--effort", "quick", "--dtype", "float32,int8").exit_code == 0
    for flags, status in (([], 0), (["-DTRUNCATING"], 1)):
        subprocess.run(["cc", "-std=c99", *flags, "-o", "partition", ROOT / "examples/c_port/partition.c"], check=True)
        subprocess.run(["./partition", "cases"], check=True)
        result = cli("check", "partition", "--results", "cases")
        assert result.exit_code == status, result.output


@pytest.mark.parametrize(("name", "shape"), [("mv", (1, 257)), ("tile", (2, 2))])
def test_cases_of_format_version_1_still_replay(cli, name, shape):
    folder = ROOT / "tests/api/version_1" / name
    (case,) = load(folder).cases(getattr(ops, name))
    assert case.args[0].shape == shape
    assert cli("replay", str(folder), f"{ROOT}/examples/faulty_kernels.py:faulty_{name}").exit_code == 1


def test_an_export_of_format_version_1_is_still_judged(cli):
    saved = load(folder := ROOT / "tests/api/version_1/dot")
    assert fingerprint(saved.index, saved.tensors) == saved.index["id"]
    assert cli("check", "dot", "--results", str(folder)).exit_code == 0
