"""`opsem.workspace`, against recordings of the Caffe2 in the torch 1.8.1 wheel and against what they leave out."""

import json
from pathlib import Path
from random import Random

import ml_dtypes
import numpy as np
import pytest

import opsem
from opsem import workspace as ws
from opsem.spec.theory import workspaces as model
from opsem.workspace import devices

RECORDED = [json.loads(line) for line in Path(__file__).with_name("caffe2_cases.jsonl").read_text().splitlines()]
ONLY_A_DTYPE = {"bool", "float16", "float64", "uint32", "int32 indices", "int64 lengths"}
"""The notes of the recordings that Caffe2 refused for a dtype that opsem takes."""
A = np.array


@pytest.fixture(autouse=True)
def empty():
    ws.ResetWorkspace()


def state():
    return {name: bits(ws.FetchBlob(name)) for name in ws.Blobs()}


def bits(array):
    return array.dtype, array.shape, array.tolist() if array.dtype.hasobject else array.tobytes()


def run(name, *inputs, outputs=1, **attrs):
    given, names = [f"in{k}" for k in range(len(inputs))], [f"out{k}" for k in range(outputs)]
    names = given[:1] if name == "CopyRowsToTensor" else names
    for each, array in zip([*names, *given], [*[A([7.0])] * len(names), *inputs], strict=True):
        ws.FeedBlob(each, array)
    before = state()
    try:
        assert ws.RunOperatorOnce(ws.CreateOperator(name, given, names, **attrs)) is True
    except ws.WorkspaceError:
        assert state() == before
        raise
    assert all(state()[each] == before[each] for each in given if each not in names)
    return [*map(ws.FetchBlob, names)]


def replayed(case):
    inputs = [A(each["data"], each["dtype"]).reshape(each["shape"]) for each in case["inputs"]]
    if case["op"] == "FeedFetch":
        return [ws.FeedBlob("x", *inputs) and ws.FetchBlob("x")]
    if case["op"] == "GatherByKeyGradient":
        return run("Partition", *inputs, outputs=2 * case["num_outputs"])[1::2]
    return run(case["op"], *inputs, outputs=case["num_outputs"], **case["attrs"])


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: f"{case['op']}-{case['note']}")
def test_a_recording(case):
    if case["op"] == "CopyRowsToTensorGradient":
        with pytest.raises(RuntimeError, match="not the adjoint"):
            replayed(case)
    elif case.get("error") and case["note"] in ONLY_A_DTYPE:
        assert replayed(case)
    elif case.get("quirk") and case["op"] == "Tile":
        assert replayed(case)[0].shape[0] == case["inputs"][0]["shape"][0]  # the axis attribute is obeyed
    elif case.get("error") or case.get("quirk"):
        with pytest.raises(RuntimeError):
            replayed(case)
    else:
        expected = [A(each["data"], each["dtype"]).reshape(each["shape"]) for each in case["outputs"]]
        assert [*map(bits, replayed(case))] == [*map(bits, expected)]


I32, F32 = (lambda *v: A(v, np.int32)), (lambda *v: A(v, np.float32))
NO_INDEX, ONES = A([], np.int64), np.ones((2, 2), np.float32)


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "expected"),
    [
        ("Partition", [I32(-(2**31), -4)], {"pack_first_input": True}, [I32(), I32(-715827883), I32(-2)]),
        ("Partition", [A([-(2**63)])], {"pack_first_input": 1}, [NO_INDEX, A([-(2**63) // 3]), NO_INDEX]),
        ("Partition", [A([2**64 - 1], "u8")], {"pack_first_input": 1}, [A([], "u8"), A([2**63 - 1], "u8")]),
        ("Partition", [A(3), F32(1, 2)], {}, [NO_INDEX, ONES[:0], A([3]), F32([1, 2])]),
        ("Partition", [np.zeros((2, 0), int), np.zeros((2, 0, 2), "f4")], {}, [NO_INDEX, ONES[:0]]),
        ("TileGradient", [ONES[:0]], {"tiles": 0, "axis": 0}, [ONES[:0]]),
        ("Tile", [ONES, I32(2), I32(-1)], {"tiles": -1, "axis": 9}, [np.ones((2, 4), "f4")]),
        ("OneHot", [NO_INDEX, A(2)], {}, [ONES[:0]]),
        ("OneHot", [NO_INDEX, A([[0]])], {}, [ONES[:0, :0]]),
        ("BatchOneHot", [np.zeros((2, 0), int), I32(), NO_INDEX], {}, [np.zeros((2, 0), int)]),
        ("BatchOneHot", [A([2**53 + 1]), I32(2), A([2**53, 2**53 + 1])], {}, [A([[0, 1]])]),
        ("BatchBucketOneHot", [ONES[:, :0], I32(), F32()], {}, [ONES[:, :0]]),
        (
            "BatchBucketOneHot",
            [F32(np.nan, -np.inf, np.inf, 2), I32(4), F32(1, 2, 2, 3)],
            {},
            [np.eye(5, dtype="f4")[[2, 0, 4, 2]]],
        ),
        ("CopyRowsToTensorGradient", [F32([1], [2], [4]), A([2, 1, 2])], {}, [F32([1], [0], [0]), F32(6)]),
        ("CopyRowsToTensorGradient", [I32([1], [2]), NO_INDEX], {}, [I32([1], [2]), I32(0)]),
        ("Identity", [F32(-0.0, np.nan)], {}, [F32(-0.0, np.nan)]),
    ],
)
def test_what_has_a_meaning_works(name, inputs, attrs, expected):
    assert [*map(bits, run(name, *inputs, outputs=len(expected), **attrs))] == [*map(bits, expected)]


@pytest.mark.parametrize(
    ("name", "inputs", "options", "message"),
    [
        ("Tile", [ONES[:0]], {"tiles": -1, "axis": 0}, "must not be negative"),
        ("Tile", [ONES], {"tiles": 2.0, "axis": 0}, "must be an integer"),
        ("Tile", [ONES, A(2)], {"axis": 0}, r"must have shape \(1,\)"),
        ("Tile", [A(1.0)], {"tiles": 2, "axis": 0}, "no axis 0"),
        ("Tile", [ONES], {"tils": 2, "axis": 0}, "did you mean tiles"),
        ("Tile", [ONES], {"tiles": 2, "axis": 0, "outputs": 2}, "has 1 output"),
        ("Tyle", [ONES], {}, "did you mean Tile"),
        ("TileGradient", [ONES], {"tiles": 0, "axis": 0}, "must divide"),
        ("Partition", [I32(1), F32(1)], {"outputs": 3}, "each shard has 2 outputs"),
        ("Partition", [I32(1)], {"outputs": 0}, "each shard has 1 outputs"),
        ("Partition", [I32(1)], {"shards": 2}, "no attribute 'shards'"),
        ("Partition", [], {}, r"inputs are \(keys, data...\)"),
        ("Partition", [A([True])], {}, "must hold integers"),
        ("LengthsPartition", [I32(-1, 3), I32(0, 1)], {"outputs": 4}, "length"),
        ("GatherByKey", [I32(0, 2), F32(1), F32(2)], {}, "one row for each key of its shard"),
        ("CopyRowsToTensor", [ONES, A([-1]), ONES[0]], {}, "each row is in x"),
        ("CopyRowsToTensor", [ONES, A([10**10]), ONES[0]], {}, "each row is in x"),
        ("CopyRowsToTensorGradient", [ONES, A([2])], {"outputs": 2}, "each row is in x"),
        ("OneHot", [A([2]), A(2)], {}, "below the depth"),
        ("OneHot", [NO_INDEX, A(-1)], {}, "not negative"),
        ("OneHot", [A([0]), A(10**12)], {}, "4,000,000,000,000 bytes"),
        ("SegmentOneHot", [I32(3), A([0]), A(2)], {}, "add up"),
        ("BatchOneHot", [A(1), I32(1), A([1])], {}, "rank 0"),
        ("BatchBucketOneHot", [F32(1), I32(2), F32(2, 1)], {}, "sorted"),
        ("BatchBucketOneHot", [F32(1), I32(1), F32(np.nan)], {}, "NaN"),
        ("CopyGPUToCPU", [ONES], {}, "must be on a GPU"),
    ],
)
def test_what_has_none_is_refused_and_changes_nothing(name, inputs, options, message):
    with pytest.raises(opsem.SpecError, match=message):
        run(name, *inputs, **options)


@pytest.mark.parametrize("words", [A(["a", "bcd", ""]), A([b"a", b"bcd", b""]), A([b"a\0", b"bcd", b""], object)])
def test_strings_are_moved_like_any_data(words):
    keys = A([1, 0, 1])
    assert bits(*run("Tile", words, tiles=2, axis=0)) == bits(np.tile(words, 2))
    parts = run("Partition", keys, words, outputs=4)[1::2]
    assert bits(parts[1]) == bits(words[::2]) and bits(*run("GatherByKey", keys, *parts)) == bits(words)
    assert bits(*run("Copy", words[1, ...])) == bits(words[1, ...])


def test_which_operators_run_in_place():
    def once(name, inputs, outputs, **attrs):
        return ws.RunOperatorOnce(ws.CreateOperator(name, inputs, outputs, **attrs))

    ws.FeedBlob("keys", A([1, 2, 3]))
    assert once("Partition", "keys", ["even", "keys"]) and ws.FetchBlob("keys").tolist() == [1, 3]
    for arguments, message in [
        (("Copy", "keys", "keys"), "cannot run in place"),
        (("CopyRowsToTensor", ["keys"] * 3, "other"), "must run in place"),
        (("Partition", "keys", ["a", "a"]), "would be lost"),
        (("Copy", "kyes", "a"), "did you mean keys"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            once(*arguments)
    assert ws.Blobs() == ["even", "keys"]


@pytest.mark.parametrize("value", [[1, 2], 3, np.float32(1), None, A([[], 1], object), np.ma.masked_array([1])])
def test_feeding_takes_only_arrays_and_strings(value):
    assert ws.FeedBlob("x", "text")
    with pytest.raises(RuntimeError, match="FeedBlob"):
        ws.FeedBlob("x", value)
    assert ws.FetchBlob("x") == "text"


def test_the_workspace_follows_the_model_whose_laws_are_proved():
    random, names, blobs = Random(0), (), []
    for _ in range(400):
        name, action = random.randrange(4), random.random()
        if action < 0.1:
            ws.ResetWorkspace()
            names, blobs = opsem.evaluate(model.reset, names, blobs)
        elif action < 0.6:
            value = A([random.random() for _ in range(random.randrange(3))])
            ws.FeedBlob(str(name), value)
            names, blobs = opsem.evaluate(model.feed, names, blobs, name, value.copy())
            value += 1  # the feed has copied it
        assert ws.Blobs() == [str(k) for k in range(4) if opsem.evaluate(model.has_blob, names, k)]
        assert ws.HasBlob(str(name)) == (name in names)
        if name in names:
            fetched = ws.FetchBlob(str(name))
            assert bits(fetched) == bits(opsem.evaluate(model.fetch, names, blobs, name))
            fetched += 1  # and so has the fetch
        else:
            with pytest.raises(RuntimeError, match="there is no blob"):
                ws.FetchBlob(str(name))


def test_without_a_gpu_the_copy_says_so_in_one_line():
    with pytest.raises(RuntimeError, match="there is no GPU") as caught:
        run("CopyCPUToGPU", ONES, device_option="cuda:99")
    assert "\n" not in str(caught.value)


@pytest.fixture(params=["a real GPU", "PyTorch's own memory"])
def gpu(request, monkeypatch):
    torch = pytest.importorskip("torch")
    if request.param == "PyTorch's own memory":
        monkeypatch.setattr(devices, "gpu", lambda _: "cpu:0")
        return "cpu:0"
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return "cuda:0"


def test_device_copies_keep_every_bit(gpu):
    noise = np.random.default_rng(0).integers(0, 256, 4096, np.uint8)
    arrays = [noise.view(dtype).reshape(4, -1).T for dtype in ("f8", "f4", "f2", ml_dtypes.bfloat16, "u8", "S4")]
    for x in (*arrays, A(-0.0), ONES[:0], A([True])):
        ws.FeedBlob("x", x)
        for name, inputs, device in [
            ("CopyCPUToGPU", ["x"], gpu),
            ("Copy", ["CopyCPUToGPU"], gpu),
            ("CopyGPUToCPU", ["Copy"], "cpu"),
            ("CopyOnDeviceLike", ["Copy", "x"], "cpu"),
            ("CopyOnDeviceLike", ["x", "Copy"], gpu),
        ]:
            ws.RunOperatorOnce(ws.CreateOperator(name, inputs, name))
            assert ws.BlobDevice(name) == device and bits(ws.FetchBlob(name)) == bits(x)
    for name, message in (("Partition", "use CopyGPUToCPU first"), ("CopyCPUToGPU", "must be on the CPU")):
        with pytest.raises(RuntimeError, match=message):
            ws.RunOperatorOnce(ws.CreateOperator(name, "Copy", "y"))
