"""The example packs of the first release, built with its headers. `git archive a515115 sdk/include sdk/examples` made
the archive."""

import shutil

import numpy as np
import pytest

from support import ROOT, Op, Text, assert_close, random
from support.packs import check_pack, compile_pack
from support.training import cut, reference, weights_of

pytestmark = pytest.mark.unsanitized("test_examples.py runs the same packs there")


@pytest.fixture
def released(tmp_path):
    """Builds an example, and gives the pack once it has passed the checker."""
    shutil.unpack_archive(ROOT / "tests/sdk/v1/sdk-a515115.tar.xz", tmp_path)

    def build(name):
        (source,) = (tmp_path / "sdk/examples" / name).glob("*.cpp")
        pack = compile_pack(source.parent, "g++", "-std=c++17", source, include=tmp_path / "sdk/include", name=name)
        report = check_pack(pack)
        assert "version 1.0 of" in report["pack"] and report["not_checked"] == []
        return pack

    return build


def test_cube(released):
    x, dy = random(3, 4), random(3, 4)
    cube = Op("com.acme.Cube", x, scale=2.0, options={"plugins": [released("cube")]})
    cube.check_values(2 * x**3)
    assert_close(cube.gradients(dy)[0], 6 * x**2 * dy)


def test_override(released):
    x = random(5, 3, 3)
    Op("Det", x, fixed=True, options={"plugins": [released("override")]}).check_values(np.linalg.det(x.astype(float)))


def test_fusion(released):
    model = "g (float[N, 9] a) => (float[N, 9] y) { b = Sin(a)  d = Sub(a, b)  y = Mul(d, d) }"
    a = random(4, 9)
    Text(model, a=a, options={"plugins": [released("fusion")]}).check_values((a - np.sin(a)) ** 2)


def test_device(released):
    a, b = random(4, 9), random(4, 9)
    options = {"plugins": [released("device")], "device": "toy", "fallback": "error"}
    Op("Add", a, b, fixed=True, options=options).check_values(a + b)


def test_optimizer(released, project):
    project.train("--plugins", released("optimizer"), "train.optimizer={type: lion, lr: 0.01}", "train.steps=1")
    gradients = reference(project.weights, **next(iter(cut(project.samples, 4))))[2]
    for name, trained in weights_of(project.output / "model.onnx").items():
        assert_close(trained, project.weights[name] - 0.01 * np.sign(gradients[name]))
