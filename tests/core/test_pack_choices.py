"""The session file's `packs`, on builds of one source that multiply by different factors."""

import subprocess

import numpy as np
import pytest

import tenon
from support import ROOT, Op, Text, cli

SOURCE = """#include <tenon/pack.hpp>
static void times(tenon::Call& call) { *call.out<float>(0) = FACTOR * *call.in<float>(0); }
TENON_OPS(pack) {
  pack.op("com.test", "Times", 1).input("x", tenon::floats).output("y", tenon::DType::float32)
      .shape(tenon::like_input).kernel<float>(times);
  pack.extend("", "Relu", 26).kernel<float>(times);
}"""
BUILDS = [("acme", "1.20.0", 2), ("acme", "1.2.5", 3), ("other", "7", 5)]


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packs")
    (folder / "times.cpp").write_text(SOURCE)
    for name, version, factor in BUILDS:
        command = [
            "g++",
            "-shared",
            "-fPIC",
            f"-I{ROOT}/sdk/include",
            f"-Wl,--version-script={ROOT}/sdk/cmake/pack.map",
        ]
        command += [f'-DTENON_PACK_NAME="{name}"', f'-DTENON_PACK_VERSION="{version}"', f"-DFACTOR={factor}"]
        subprocess.run([*command, "times.cpp", "-o", f"{factor}.so"], cwd=folder, check=True)
    return [folder]


@pytest.mark.parametrize(
    ("packs", "times", "relu"),
    [
        ({}, 2, 2),
        ({"acme": "1.2"}, 3, 3),
        ({"acme": {"version": 1}}, 2, 2),
        ({"other": {"ops": ["com.test.Times"]}}, 5, 2),
        ({"other": {"ops": "Relu"}, "acme": "1.2.5"}, 3, 5),
        ({"math": {"ops": ["Relu"]}}, 2, 1),
    ],
)
def test_versions_and_ops_are_chosen(plugins, packs, times, relu):
    options = {"plugins": plugins, "packs": packs}
    Op("com.test.Times", [1.0], options=options).check_values([times])
    Op("Relu", [1.0], options=options).check_values([relu])


def test_no_fusion_bypasses_an_overriding_kernel(plugins):
    model = """g (float[1, 1] x) => (float[1, 1] y) <float[1, 1] w = {3}> {
        product = MatMul(x, w)
        rectified = Relu(product)
        y = Neg(rectified)
    }"""
    Text(model, x=np.float32([[-1]]), options={"plugins": plugins}).check_values([[6]])


@pytest.mark.parametrize(
    ("packs", "words"),
    [
        ({"acme": "1.3"}, "version 1.3 is wanted, but there is only 1.20.0 in .* and 1.2.5 in"),
        ({"acne": "1"}, "no pack named 'acne'.*did you mean 'acme'"),
        ({"acme": {"ops": ["Gelu"]}}, "the pack has no op 'Gelu'"),
        ({"acme": {"op": ["Relu"]}}, "unknown key 'op'"),
        ({"acme": {"ops": ["Relu"]}, "other": {"ops": ["Relu"]}}, "Relu is already given to the pack acme"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(plugins, packs, words):
    with pytest.raises(tenon.Error, match=words):
        Op("Relu", [1.0], options={"plugins": plugins, "packs": packs}).run()


def test_a_session_file_keeps_a_version_as_it_is_written(plugins, tmp_path):
    (tmp_path / "m.onnxtxt").write_text("""<ir_version: 10, opset_import: ["": 18]>
        g () => (float[1] y) <float[1] x = {7}> { y = Relu(x) }""")
    for version, result in (("1.20", "14"), ("1.2", "21")):
        (tmp_path / "s.yaml").write_text(f"model: m.onnxtxt\nplugins: {plugins[0]}\npacks:\n  acme: {version}\n")
        assert result in cli("run", tmp_path / "s.yaml").stdout
