"""The Builder's examples train a model that is right on new data, in Tenon and in ONNX Runtime."""

import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import tenon
from support import BUILD, ROOT, assert_close, cli, random

COMMANDS = {
    "cpp": [BUILD / "bin" / "lstm_classifier"],
    "python": [sys.executable, ROOT / "examples" / "builder" / "lstm_classifier.py"],
}


@pytest.mark.parametrize("language", COMMANDS)
def test_example_trains_and_saves(language, tmp_path):
    saved, standard = tmp_path / "trained.onnx", tmp_path / "standard.onnx"
    subprocess.run([*COMMANDS[language], saved], check=True, env=os.environ | {"PYTHONPATH": str(BUILD / "python")})
    onnx.checker.check_model(saved)
    assert [(node.domain, node.op_type) for node in onnx.load(saved).graph.node] == [
        ("ai.graphcore", name) for name in ("LSTM", "Call", "Nll")
    ]

    x = random(8, 500, 1)
    feed = {"x": x, "label": (x[:4].sum((0, 2)) > x[4:].sum((0, 2))).astype(np.int32)}
    scores, loss = tenon.InferenceSession(saved).run(None, feed)
    assert (scores.argmax(1) == feed["label"]).mean() > 0.9

    cli("convert", saved, "--standard", "-o", standard)
    assert_close([scores, loss], onnxruntime.InferenceSession(standard).run(None, feed), 1e-4)
