"""A linear layer whose result is cut into runs of columns becomes several."""

import re

import numpy as np
import onnx
import pytest

from support import Text, cli, random
from support.training import with_weights

CONSTANTS = """<int64[1] zero = {0}, int64[1] four = {4}, int64[1] back = {-6}, int64[1] end = {99},
    int64[1] last = {-1}, int64[1] two = {2}, int64[2] sizes = {4, 6}>"""
CUTS = {
    "slices": ("a = Slice(y, zero, four, last)  c = Slice(y, back, end, last)", np.s_[:4], np.s_[4:], True),
    "split": ("a, c = Split <axis = -1> (y, sizes)", np.s_[:4], np.s_[4:], True),
    "overlapping": ("a = Slice(y, zero, back, two)  c = Slice(y, two, end, two)", np.s_[:4], np.s_[2:], None),
    "strided": ("a = Slice(y, zero, end, last, two)  c = Slice(y, four, end, last)", np.s_[::2], np.s_[4:], False),
    "also whole": ("a = Slice(y, zero, four, last)  c = Identity(y)", np.s_[:4], np.s_[:], False),
}


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize("name", CUTS)
def test_cuts(name, is_constant, tmp_path):
    nodes, first, second, is_split = CUTS[name]
    x, weights = random(2, 5, 3), {"w": random(3, 10), "b": random(10)}
    inputs = "float[2, 5, 3] x" + ("" if is_constant else ", float[3, 10] w, float[10] b")
    text = f"g ({inputs}) => (float[] a, float[] c) {CONSTANTS} {{ p = MatMul(x, w)  y = Add(b, p)  {nodes} }}"
    model = with_weights(text, **(weights if is_constant else {}))
    y = x.astype(float) @ weights["w"] + weights["b"]
    Text(model, x=x, **({} if is_constant else weights)).check(y[..., first], y[..., second])
    if is_split is not None:
        onnx.save(model, tmp_path / "model.onnx")
        report = cli("bench", tmp_path / "model.onnx", "--seconds", 0.01).stdout
        assert re.search(r"FusedMatMul +x(\d)", report)[1] == ("2" if is_split else "1")
