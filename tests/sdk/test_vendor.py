"""What a vendor builds on: kernels and rewrites for any op, the promised internal ops, and other packs."""

import json
import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import tenon
from support import ROOT, Const, Op, assert_close, cli, parse, random
from support.packs import compile_pack, example_pack, pack_of_tests

VENDOR = {"plugins": [pack_of_tests("vendor")]}
IMAGE, CHANNELS = np.ones((2, 4, 7, 6), np.float32), np.ones(4, np.float32)
FILTERS = np.ones((4, 4, 3, 3), np.float32)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.mark.parametrize("opset", [13, 26])
@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "shape"),
    [
        ("Conv", [IMAGE, Const(FILTERS)], {"strides": [2, 1]}, (2, 4, 3, 4)),
        ("ConvTranspose", [IMAGE, FILTERS], {}, (2, 4, 9, 8)),
        ("Gemm", [IMAGE[0, 0], IMAGE[0, 0]], {"transB": 1}, (7, 7)),
        ("BatchNormalization", [IMAGE, *[Const(CHANNELS)] * 4], {}, IMAGE.shape),
        ("MaxPool", [IMAGE], {"kernel_shape": [2, 3]}, (2, 4, 6, 4)),
        ("AveragePool", [IMAGE], {"kernel_shape": [2, 3], "auto_pad": "SAME_UPPER"}, IMAGE.shape),
        ("LayerNormalization", [IMAGE, IMAGE[0, 0, 0]], {}, IMAGE.shape),
        ("InstanceNormalization", [IMAGE, CHANNELS, CHANNELS], {}, IMAGE.shape),
        ("DepthToSpace", [IMAGE], {"blocksize": 2}, (2, 1, 14, 12)),
    ],
)
def test_a_kernel_for_an_op_that_only_has_an_expansion(op, inputs, attributes, shape, opset):
    np.testing.assert_array_equal(
        Op(op, *inputs, opset=opset, options=VENDOR, **attributes).run()[0], np.full(shape, 7)
    )


def test_its_shapes_follow_sizes_and_values_that_change():
    model = parse("g (float[N, M] x, int64[2] size) => (float[A, B] y) { z = CenterCropPad(x, size) y = Relu(z) }")
    session = tenon.InferenceSession(model, **VENDOR)
    for given, size in [((3, 4), (2, 5)), ((3, 4), (6, 1)), ((1, 9), (6, 1))]:
        (y,) = session.run(None, {"x": random(*given), "size": np.int64(size)})
        np.testing.assert_array_equal(y, np.full(size, 7))


def test_its_operands_are_checked_before_it_runs():
    model = parse("g (float[N, K] a, float[L, M] b) => (float[N, M] y) { y = Gemm(a, b) }")
    with pytest.raises(tenon.Error, match=r"Gemm.*\[2, 3\].*\[4, 5\]"):
        tenon.InferenceSession(model, **VENDOR).run(None, {"a": random(2, 3), "b": random(4, 5)})


def test_its_gradient_comes_from_the_expansion():
    a, b, dy = random(2, 3), random(3, 4), random(2, 4)
    assert_close(Op("Gemm", a, b, options=VENDOR).gradients(dy)[0], dy @ b.T)


@pytest.mark.parametrize("kind", ["float", "float16"])
def test_a_rewrite_of_such_ops(kind):
    model = parse(f"g ({kind}[N] x) => ({kind}[N] y, {kind}[N] z) {{ m = Mish(x) y = Selu(m) z = Selu(x) }}")
    x = random(9, dtype=np.float32 if kind == "float" else np.float16)
    y, z = tenon.InferenceSession(model, **VENDOR).run(None, {"x": x})
    np.testing.assert_array_equal(y, np.sign(x))
    assert_close(z, 1.050700987 * np.where(x > 0, x, 1.673263242 * np.expm1(x.astype(float))))


def test_no_first_party_pack_makes_every_session_pay_for_that(tmp_path):
    onnx.save(parse("g (float[3] x) => (float[3] y) { y = Selu(x) }"), tmp_path / "model.onnx")
    for plugins in ([], ["--plugins", *VENDOR["plugins"]]):
        done = cli(
            "bench", tmp_path / "model.onnx", "--seconds=0.01", *plugins, env=os.environ | {"SPDLOG_LEVEL": "debug"}
        )
        assert ("nodes are held" in done.stderr) == bool(plugins)


def test_a_rewrite_of_an_op_that_nobody_defines_is_reported():
    notes = json.loads(cli("packs", "--json", "--plugins", *VENDOR["plugins"]).stdout)["notes"]
    assert "pack vendor has the rewrite 'misspelt' of Celu2, which no pack defines" in notes
    assert json.loads(cli("packs", "--json").stdout)["notes"] == []


def test_inspect_shows_where_the_work_is_done(tmp_path):
    model = parse("""g (float[N, 4] x) => (float[N, 4] y) {
        sum = Sum(x, x)
        shifted = Selu(sum)
        y = Mul(shifted, shifted)
    }""")
    onnx.save(model, tmp_path / "model.onnx")
    done = cli("inspect", tmp_path / "model.onnx", "--json", "--device=toy", "--plugins", example_pack("device"))
    assert [node["device"] for node in json.loads(done.stdout)["nodes"]] == ["toy", "cpu", "toy"]


def test_a_pack_is_not_used_without_those_that_it_relies_on(tmp_path):
    source = tmp_path / "pack.cpp"
    source.write_text("""#include <cstdlib>
    #include <tenon/pack.hpp>
    TENON_OPS(pack) {
      pack.relies_on(std::getenv("OTHER"), std::getenv("LEAST"));
      pack.op("com.acme", "Same", 1).type("T", tenon::floats).input("x", "T").output("y", "T");
    }""")
    pack = compile_pack(tmp_path, "g++", source)
    for needs, problem in [
        ({"OTHER": "nn"}, None),
        ({"OTHER": "nn", "LEAST": "0.0.12"}, None),
        ({"OTHER": "nn", "LEAST": "0.10"}, "relies on the pack nn in version 0.10 or later, but that is 0.1.0"),
        ({"OTHER": "absent"}, "pack acme is not used: it relies on the pack absent, which is missing"),
    ]:
        done = cli("ops", "--plugins", pack, env=os.environ | needs)
        assert ("Same" in done.stdout) == (problem is None)
        assert problem in done.stderr if problem else done.stderr == ""


PROMISED = json.loads((Path(__file__).parent / "v1.1" / "internal_ops.json").read_text())


def test_the_promised_ops_are_as_they_were_published():
    today = {
        op["name"]: op
        for op in json.loads(cli("ops", "--json").stdout)
        if op["domain"] == "ai.tenon" and op["since"] == 1
    }
    for name, promised in PROMISED.items():
        assert signature(today[name]) == promised, name
    assert set(re.findall(r"^\| `(\w+)`", (ROOT / "docs/internal-ops.md").read_text(), re.M)) == set(PROMISED)


def signature(op):
    operands = [" ".join([operand["name"], *operand["traits"]]) for operand in op["inputs"]]
    results = [" ".join([operand["name"], *operand["traits"]]) for operand in op["outputs"]]
    attributes = [
        f"{attribute['name']}: {attribute['type']} = {attribute['default']}" for attribute in op["attributes"]
    ]
    return f"({', '.join(operands)}) -> ({', '.join(results)}) <{', '.join(attributes)}>"


def test_the_gpu_packs_need_no_other_internal_op():
    only_for_speed = {"Chain", "StartBucket", "FinishBucket", "JoinShards"}
    sources = "".join(file.read_text() for file in (ROOT / "plugins/gpu").rglob("*.cpp"))
    assert set() < set(re.findall(r'"ai\.tenon\.(\w+)"', sources)) <= set(PROMISED) | only_for_speed
