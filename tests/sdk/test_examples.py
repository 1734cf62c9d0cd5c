"""The vendors' examples, each built as a project of its own."""

import json
import re
import shutil

import numpy as np
import onnx
import pytest

from support import ROOT, Op, Text, assert_close, cli, parse, random
from support.packs import check_pack, compile_pack, example_pack
from support.training import Project, cut, reference, weights_of

CUBED = """<ir_version: 10, opset_import: ["": 18, "com.acme": 1]>
g (float[N, 5] x) => (float[N, 3] y) {
    linear = Gemm(x, w, b)
    y = com.acme.Cube <scale = 0.1> (linear)
}"""


def test_the_example_is_short():
    assert len((ROOT / "sdk/examples/cube/cube.cpp").read_text().splitlines()) < 40


def test_its_values_and_gradient():
    x, dy = random(3, 4), random(3, 4)
    cube = Op("com.acme.Cube", x, scale=2.0, options={"plugins": [example_pack("cube")]})
    cube.check_values(2 * x**3)
    np.testing.assert_allclose(cube.gradients(dy)[0], 6 * x**2 * dy, rtol=1e-5)


def test_a_model_that_uses_it_trains_once_the_file_is_dropped_in(tmp_path):
    project = Project(tmp_path, CUBED)
    folder = tmp_path / "packs"
    folder.mkdir()
    assert "Cube (com.acme" in project.train("--plugins", folder, status=1).stderr

    shutil.copy(example_pack("cube") / "acme.so", folder)
    project.train("--plugins", folder, "train.epochs=20", "train.optimizer.lr=0.05")
    x, label = project.samples["x"][:4].astype(float), project.samples["label"][:4]
    logits = 0.1 * (x @ project.weights["w"] + project.weights["b"]) ** 3
    losses = project.logged("loss")
    assert losses[0] == pytest.approx(np.mean(np.log(np.exp(logits).sum(1)) - logits[range(4), label]), rel=1e-5)
    assert np.mean(losses[-6:]) < 0.8 * np.mean(losses[:6])


@pytest.mark.parametrize("name", sorted(folder.name for folder in (ROOT / "sdk/examples").iterdir()))
def test_each_passes_the_check(name):
    (pack,) = example_pack(name).glob("*.so")
    assert check_pack(pack)["not_checked"] == []


def test_the_tutorial_shows_the_example():
    tutorial = (ROOT / "docs/writing-a-pack.md").read_text()
    assert all(file.read_text() in tutorial for file in (ROOT / "sdk/examples/cube").iterdir())


def code_in(page):
    return re.findall(r"```cpp\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def test_the_tutorial_of_rewrites_shows_the_example():
    source = (ROOT / "sdk/examples/fusion/squared_difference.cpp").read_text()
    assert [code in source for code in code_in("writing-a-rewrite.md")] == [True] * 4


def test_the_pack_in_the_reference(tmp_path):
    (tmp_path / "median.cpp").write_text(code_in("sdk.md")[0])
    pack = compile_pack(tmp_path, "g++", tmp_path / "median.cpp")
    x, options = random(3, 7), {"plugins": [pack]}
    Op("com.acme.Median", x, options=options).check_values(np.median(x, 1), np.argsort(x)[:, 3])
    Op("com.acme.Median", x, [5, 5, 5], options=options).check_values(np.median(x[:, :5], 1))
    assert check_pack(pack)["not_checked"] == []


def ops_that_run(tmp_path, text, pack):
    """By the profile of a run."""
    onnx.save(parse(text), tmp_path / "model.onnx")
    cli("bench", tmp_path / "model.onnx", "--plugins", pack, "--seconds=0.01", "--profile", tmp_path / "trace.json")
    return {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}


@pytest.mark.parametrize(("size", "pack"), [(3, "small_det"), (4, "math")])
def test_a_kernel_overrides_the_first_party_one(tmp_path, size, pack):
    model = f"g (float[N, {size}, {size}] x) => (float[N] y) {{ y = Det(x) }}"
    x = random(5, size, size)
    Text(model, x=x, options={"plugins": [example_pack("override")]}).check(np.linalg.det(x.astype(float)))
    onnx.save(parse(model), tmp_path / "model.onnx")
    report = json.loads(cli("inspect", tmp_path / "model.onnx", "--json", "--plugins", example_pack("override")).stdout)
    assert report["nodes"][0]["pack"] == pack


def test_a_fusion(tmp_path):
    model = "g (float[N, 9] a) => (float[N, 9] y) { b = Sin(a)  d = Sub(a, b)  y = Mul(d, d) }"
    a = random(4, 9)
    Text(model, a=a, options={"plugins": [example_pack("fusion")]}).check((a - np.sin(a)) ** 2)
    assert "com.acme.SquaredDifference" in ops_that_run(tmp_path, model, example_pack("fusion"))


def test_an_optimizer(project):
    settings = "train.optimizer={type: lion, lr: 0.01, weight_decay: 0.1}"
    project.train("--plugins", example_pack("optimizer"), settings)
    weights, momenta = project.weights, {"w": 0, "b": 0}
    for batch in cut(project.samples, 4):
        gradients = reference(weights, **batch)[2]
        weights = {k: w - 0.01 * (np.sign(0.9 * momenta[k] + 0.1 * gradients[k]) + 0.1 * w) for k, w in weights.items()}
        momenta = {k: 0.99 * m + 0.01 * gradients[k] for k, m in momenta.items()}
    for name, trained in weights_of(project.output / "model.onnx").items():
        assert_close(trained, weights[name])
