"""Sessions on a device, through the example one, which has Add, Mul and Reshape."""

import numpy as np
import pytest

import tenon
from support import assert_close, parse, random
from support.packs import example_pack

MIXED = """g (float[N, 4] x) => (float[N, 4] y, float[M] flat) <float[4] w = {1, 2, 3, 4}> {
    square = Mul(x, x)
    twice = Add(square, square)
    shifted = Sub(twice, w)
    y = Mul(shifted, shifted)
    any = Constant <value = int64[1] {-1}> ()
    flat = Reshape(twice, any)
}"""


def on_toy(**options):
    return {"plugins": [example_pack("device")], "device": "toy"} | options


def test_values_cross_between_the_device_and_the_cpu():
    session = tenon.InferenceSession(parse(MIXED), **on_toy())
    # From its second run on, a plan is replayed; a larger batch moves the arena under the earlier plans.
    for batch in (2, 2, 2, 5, 2, 2, 0, 5, 5):
        x = random(batch, 4)
        y, flat = session.run(None, {"x": x})
        assert_close(y, (2 * x * x - np.float32([1, 2, 3, 4])) ** 2)
        assert_close(flat, 2 * (x * x).ravel())


def test_fallback_error_names_the_op_without_a_kernel():
    with pytest.raises(tenon.Error, match="Sub.*no kernel on the device toy"):
        tenon.InferenceSession(parse(MIXED), **on_toy(fallback="error"))


def test_an_absent_device_says_why():
    with pytest.raises(tenon.Error, match="'toy:3'.*only toy:0"):
        tenon.InferenceSession(parse(MIXED), **on_toy(device="toy:3"))


def test_a_loop_body_runs_on_the_device():
    model = parse("""g (float[3] x, int64 n) => (float[3] y) {
        y = Loop(n, , x) <body = b (int64 i, bool go, float[3] v) => (bool on, float[3] next) {
            on = Identity(go)
            next = Mul(v, x)
        }>
    }""")
    x = random(3)
    assert_close(tenon.InferenceSession(model, **on_toy()).run(None, {"x": x, "n": np.int64(4)})[0], x**5)


def test_training_gives_the_numbers_of_the_cpu():
    model = parse("g (float[2, 2] x) => (float[2, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { p = Mul(x, w) y = Add(p, w) }")
    settings = {"loss": {"type": "mse", "output": "y", "target": "t"}, "optimizer": {"type": "adam", "lr": 0.1}}
    trainers = [tenon.TrainingSession(model, **settings, **options) for options in ({}, on_toy())]
    for _ in range(4):
        batch = {"x": random(2, 2), "t": random(2, 2)}
        assert trainers[1].step(batch) == pytest.approx(trainers[0].step(batch), rel=1e-6)
    assert_close(trainers[1].weights()["w"], trainers[0].weights()["w"])
