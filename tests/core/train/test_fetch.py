"""Values and gradients from a training step, and changing the optimizer between steps."""

import numpy as np
import pytest
import torch

import tenon
from support import assert_close, random
from support.training import with_weights

NET = """g (float[N, 5] x, float[N] other) => (float[N, 3] y, float[N] aside) {
    p = MatMul(x, w)   h = Tanh(p)   q = MatMul(h, frozen)   y = Add(q, b)
    aside = Neg(other)   flat = Flatten<axis = 0>(w)
}"""
MSE = {"type": "mse", "output": "y", "target": "t"}


def network(**options):
    weights = {"w": random(5, 4), "frozen": random(4, 3), "b": random(3)}
    settings = {"loss": MSE, "optimizer": {"type": "sgd", "lr": 0.1}, "freeze": ["frozen"]} | options
    tensors = {name: torch.tensor(array, requires_grad=True) for name, array in weights.items()}
    return tenon.TrainingSession(with_weights(NET, **weights), **settings), tensors


def backward(weights, batch):
    v = weights | {"x": torch.tensor(batch["x"], requires_grad=True)}
    v["p"] = v["x"] @ v["w"]
    v["h"] = v["p"].tanh()
    v["y"] = v["h"] @ v["frozen"] + v["b"]
    for value in v.values():
        value.retain_grad()
    loss = torch.nn.functional.mse_loss(v["y"], torch.tensor(batch["t"]))
    loss.backward()
    values = {name: value.detach().numpy().copy() for name, value in v.items()}
    return loss.item(), values | {f"{name}.grad": value.grad.numpy() for name, value in v.items()}


@pytest.mark.parametrize("accumulate_by", ["batches", "targets"])
@pytest.mark.parametrize("method", ["step", "accumulate", "dry_step"])
def test_a_step_gives_values_and_gradients_from_before_its_update(method, accumulate_by):
    trainer, weights = network(accumulate_by=accumulate_by)
    batch = {"x": random(6, 5), "t": random(6, 3), "other": random(6)}
    loss, expected = backward(weights, batch)
    expected |= {"aside": -batch["other"], "other.grad": np.zeros(6), "flat": expected["w"].reshape(1, -1)}
    found_loss, found = getattr(trainer, method)(batch, fetch=list(expected))
    assert found_loss == pytest.approx(loss, rel=1e-5) and found.keys() == expected.keys()
    assert_close(trainer.weights()["w"], expected["w"] - (0.1 if method == "step" else 0) * expected["w.grad"])
    trainer.step(batch)
    for name, value in expected.items():
        assert_close(found[name], value)


def test_run_gives_inner_values_and_unknown_names_are_refused():
    trainer, weights = network()
    batch = {"x": random(6, 5), "t": random(6, 3)}
    assert_close(trainer.run(["h"], {"x": batch["x"]})[0], backward(weights, batch)[1]["h"])
    with pytest.raises(tenon.Error, match="'hh' is not a value of the model"):
        trainer.step(batch, fetch=["hh.grad"])
    assert trainer.steps_done == 0


def test_set_optimizer_keeps_the_state():
    trainer, weights = network(optimizer={"type": "sgd", "lr": 0.1, "momentum": 0.9})
    optimizer = torch.optim.SGD([{"params": weights["w"]}, {"params": weights["b"]}], 0.1, 0.9)
    for rate, bias in [(0.1, {}), (0.05, {}), (0.05, {"lr": 0.2, "momentum": 0.5}), (0.3, {"lr": 0, "momentum": 0.5})]:
        shared = {"lr": rate, "momentum": 0.9}
        trainer.set_optimizer({"type": "sgd", "groups": {"b": bias}} | shared)
        optimizer.param_groups[0].update(shared)
        optimizer.param_groups[1].update(shared | bias)
        batch = {"x": random(6, 5), "t": random(6, 3)}
        trainer.step(batch)
        optimizer.zero_grad()
        backward(weights, batch)
        optimizer.step()
    for name, found in trainer.weights().items():
        assert_close(found, weights[name].detach().numpy())
    with pytest.raises(tenon.Error, match="the type cannot change"):
        trainer.set_optimizer("adam")
