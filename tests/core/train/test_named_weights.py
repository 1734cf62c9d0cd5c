"""A name in `trainable` that is spelt out in full makes a weight of any float initializer."""

import numpy as np
import pytest

import tenon
from support import assert_close, random
from support.training import with_weights

SETTINGS = {"loss": {"type": "mse", "output": "y", "target": "t"}, "optimizer": {"type": "sgd", "lr": 0.25}}
SCALED = "g (float[N] x) => (float[N] y) { scaled = Mul(x, temperature)   y = Add(scaled, b) }"


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_factor_trains_if_it_is_named_and_no_pattern_does_that(shape, tmp_path):
    model = with_weights(SCALED, temperature=np.ones(shape, np.float32), b=np.zeros(1, np.float32))
    assert list(tenon.TrainingSession(model, trainable=["*"], **SETTINGS).weights()) == ["b"]
    with pytest.raises(tenon.Error, match="matches no weight"):
        tenon.TrainingSession(model, trainable=["temp*"], **SETTINGS)

    trainer = tenon.TrainingSession(model, trainable=["*", "temperature"], **SETTINGS)
    trainer.step({"x": np.float32([1]), "t": np.float32([3])})
    assert_close(trainer.weights()["temperature"], np.full(shape, 2, np.float32))
    trainer.save(tmp_path / "saved.onnx")
    assert_close(tenon.InferenceSession(tmp_path / "saved.onnx").run(None, {"x": np.float32([2])})[0], [5.0])


def test_freeze_still_wins():
    model = with_weights(SCALED, temperature=random(), b=random(1))
    trainer = tenon.TrainingSession(model, trainable=["temperature", "b"], freeze=["temp*"], **SETTINGS)
    assert list(trainer.weights()) == ["b"]


def test_a_recurrent_ops_initial_state_can_be_learned():
    text = """g (float[1, 1, 2] x) => (float[1, 1, 3] y) <int64[3] sizes = {1, 1, 3}> {
        h = Expand(start, sizes)
        all, y = RNN <hidden_size = 3> (x, w, r, , , h)
    }"""
    start, w, r, x, t = random(3), random(1, 3, 2), random(1, 3, 3), random(1, 1, 2), random(1, 1, 3)
    model = with_weights(text, start=start, w=w, r=r)
    assert sorted(tenon.TrainingSession(model, **SETTINGS).weights()) == ["r", "w"]
    gradient = tenon.TrainingSession(model, trainable=["start"], **SETTINGS).gradients({"x": x, "t": t})["start"]
    y = np.tanh(w[0] @ x[0, 0] + r[0] @ start)
    assert_close(gradient, (2 * (y - t[0, 0]) / 3 * (1 - y**2)) @ r[0])
