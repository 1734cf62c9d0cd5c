"""The vendor's example, built as a project of its own and dropped into a folder."""

import shutil

import numpy as np
import pytest

from support import ROOT, Op, random
from support.packs import example_pack
from support.training import Project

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
