"""What trains, and the options that shape a step's graph."""

import numpy as np
import onnx
import pytest

import tenon
from support import assert_close, in_bf16, random
from support.training import CROSS_ENTROPY, LINEAR, reference, samples, with_weights

MSE = {"type": "mse", "output": "y", "target": "t"}
SGD = {"type": "sgd", "lr": 0.1}


def linear(**options):
    weights = {"w": random(5, 3), "b": random(3)}
    settings = {"loss": CROSS_ENTROPY, "optimizer": SGD} | options
    return tenon.TrainingSession(with_weights(LINEAR, **weights), **settings), weights


def test_settings_factors_and_masks_are_no_weights():
    text = """g (float[N, 3] x) => (float[N, 3] y) {
        a = Mul(x, weight)   b = Div(a, factor)   c = Add(b, one_bias)   d = Add(c, scalar)
        e = Add(d, mask)     f = Softmax(e)       y = BatchNormalization(f, gain, shift, mean, variance)
    }"""
    ones = {name: np.ones(3, np.float32) for name in ("weight", "gain", "shift", "mean", "variance", "unused")}
    others = {"factor": random(1), "one_bias": random(1), "scalar": random(), "mask": np.float32([0, 0, -np.inf])}
    trainer = tenon.TrainingSession(with_weights(text, **ones, **others), loss=MSE, optimizer=SGD)
    assert sorted(trainer.weights()) == ["gain", "one_bias", "shift", "weight"]


def test_freeze_wins_over_trainable_and_patterns_must_match():
    assert list(linear(trainable=["w", "b"], freeze=["b*"])[0].weights()) == ["w"]
    with pytest.raises(tenon.Error, match="'bias' matches no weight"):
        linear(trainable=["bias"])


def test_groups_change_the_optimizers_settings_by_pattern():
    trainer, weights = linear(optimizer=SGD | {"weight_decay": 0.5, "groups": {"b": {"weight_decay": 0, "lr": 0.3}}})
    batch = samples(4)
    _, _, gradients = reference(weights, **batch)
    trainer.step(batch)
    assert_close(trainer.weights()["w"], weights["w"] - 0.1 * (gradients["w"] + 0.5 * weights["w"]))
    assert_close(trainer.weights()["b"], weights["b"] - 0.3 * gradients["b"])


@pytest.mark.parametrize(
    "init, mean, deviation",
    [
        ({"type": "uniform", "low": 1, "high": 3}, 2, 2 / 12**0.5),
        ({"type": "normal", "mean": -1, "std": 0.5}, -1, 0.5),
        ({"type": "xavier"}, 0, (2 / (50 + 200)) ** 0.5),
        ({"type": "kaiming"}, 0, (2 / 200) ** 0.5),
        ({"type": "constant", "value": 4}, 4, 0),
    ],
)
def test_init_makes_a_weight_of_an_input(init, mean, deviation):
    model = with_weights("g (float[N, 50] x, float[50, 200] w) => (float[N, 200] y) { y = MatMul(x, w) }")
    w = tenon.TrainingSession(model, loss=MSE, optimizer=SGD, init={"w": init}).weights()["w"]
    assert w.mean() == pytest.approx(mean, abs=0.04 * deviation) and w.std() == pytest.approx(deviation, rel=0.03)


def test_float16_weights_keep_updates_that_are_below_their_precision():
    model = with_weights("g (float16[N, 2] x) => (float16[N, 2] y) { y = Mul(x, w) }", w=np.ones(2, np.float16))
    trainer = tenon.TrainingSession(model, loss=MSE, optimizer={"type": "sgd", "lr": 1e-4})
    for _ in range(100):
        trainer.step({"x": np.ones((1, 2), np.float16), "t": np.zeros((1, 2), np.float16)})
    assert_close(trainer.weights()["w"], np.full(2, (1 - 1e-4) ** 100), 5e-4)


def test_bf16_rounds_the_operands_of_products_and_keeps_float32_weights():
    trainer, weights = linear(precision="bf16")
    x = random(4, 5)
    assert_close(trainer.run(None, {"x": x})[0], in_bf16(x) @ in_bf16(weights["w"]) + weights["b"])
    assert_close(trainer.weights()["w"], weights["w"], 0)


@pytest.mark.parametrize("mode, marks", [("auto", {}), ("marked", {2: 1, 5: 1}), ("marked", {1: 2, 6: 2})])
def test_recomputation_changes_no_number_even_with_dropout(mode, marks):
    layers = " ".join(
        f"p{i} = MatMul(h{i}, w{i}) a{i} = Tanh(p{i}) h{i + 1} = Dropout(a{i}, ratio, on)" for i in range(8)
    )
    text = f"g (float[N, 6] h0) => (float[N, 6] y) <float ratio = {{0.2}}, bool on = {{1}}> {{ {layers} y = Neg(h8) }}"
    model = with_weights(text, **{f"w{i}": random(6, 6) for i in range(8)})
    for layer, mark in marks.items():
        annotation = onnx.helper.make_attribute("__recompute_output_in_backward_pass", mark)
        model.graph.node[3 * layer + 1].attribute.append(annotation)
    trainers = [tenon.TrainingSession(model, loss=MSE, optimizer=SGD, recompute=each) for each in ("none", mode)]
    for _ in range(3):
        batch = {"h0": random(5, 6), "t": random(5, 6)}
        assert trainers[0].step(batch) == trainers[1].step(batch)
    assert_close(trainers[1].weights()["w0"], trainers[0].weights()["w0"], 0)
