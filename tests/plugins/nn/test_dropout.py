import numpy as np
import pytest
from onnx import numpy_helper

import tenon
from support import Const, Op, assert_close, parse, random


@pytest.mark.parametrize("flag", [None, False, Const(False)])
def test_inference_keeps_everything(flag):
    x = random(3, 4)
    Op("Dropout", x, 0.5, flag).check(x, np.ones((3, 4), bool), wrt=[0])


def test_old_opsets():
    x = random(3, 4)
    Op("Dropout", x, opset=6, is_test=1).check(x)
    Op("Dropout", x, opset=7).check_values(x, np.ones_like(x))
    Op("Dropout", x, opset=10).check(x, np.ones((3, 4), bool))


@pytest.mark.parametrize(
    ("opset", "attributes", "share"), [(6, "is_test = 1,", 0), (6, "", 0.25), (7, "", 0.25), (11, "", 0.25)]
)
def test_old_opsets_drop_in_training_steps_only(opset, attributes, share):
    ones = np.ones(4000, np.float32)
    model = parse(
        f"g (float[4000] x) => (float[4000] y) {{ h = Mul(x, w)  y = Dropout <{attributes} ratio = 0.25> (h) }}", opset
    )
    model.graph.initializer.append(numpy_helper.from_array(ones, "w"))
    trainer = tenon.TrainingSession(model, loss={"type": "mse", "output": "y", "target": "t"}, optimizer="sgd")
    assert (trainer.gradients({"x": ones, "t": 0 * ones})["w"] == 0).mean() == pytest.approx(share, abs=0.03)
    assert_close(trainer.run(None, {"x": ones}), [ones])


def test_training_drops_the_ratio_whatever_the_threads():
    x = random(200, 200)
    case = Op("Dropout", x, 0.25, True, outputs=2)
    y, mask = case.run(threads=1)
    assert abs(mask.mean() - 0.75) < 0.01
    assert_close(y, x * mask / 0.75)
    assert_close(case.run(threads=3), [y, mask], 0)
    assert (Op("Dropout", x, 0.25, True, outputs=2, seed=7).run()[1] != mask).any()


@pytest.mark.parametrize("outputs", [1, 2])
def test_the_gradient_uses_the_forward_mask(outputs):
    x = random(50)
    case = Op("Dropout", x, 0.5, True, outputs=outputs)
    backward = tenon.InferenceSession(tenon.grad(case.model, ["y0"], ["x0"]))
    y, dx = backward.run(["y0", "x0.grad"], case.feed | {"y0.grad": x})
    assert 0 < np.count_nonzero(y) < 50
    assert_close(dx, y)


def test_refuses_a_ratio_of_one():
    Op("Dropout", random(3), 1.0, True).refuses("ratio is 1")
