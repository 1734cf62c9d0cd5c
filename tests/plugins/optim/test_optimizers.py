"""Each optimizer beside torch.optim."""

import numpy as np
import pytest
import torch

import tenon
from support import assert_close, random
from support.training import with_weights

MSE = {"type": "mse", "output": "y", "target": "t"}
SCALE = "g ({0}[N, 37] x) => ({0}[N, 37] y) {{ y = Mul(x, w) }}"
LOOKUP = "g (int64[N, 2] x) => (float[N, 2, 3] y) { y = Gather(w, x) }"


class Lamb(torch.optim.Optimizer):
    def __init__(self, weights, lr=1e-3, betas=(0.9, 0.999), eps=1e-6, weight_decay=0):
        super().__init__(weights, {})
        self.settings, self.mean, self.square, self.count = (lr, *betas, eps, weight_decay), 0, 0, 0

    @torch.no_grad()
    def step(self):
        (w,), (lr, b1, b2, eps, decay) = self.param_groups[0]["params"], self.settings
        self.count += 1
        self.mean, self.square = b1 * self.mean + (1 - b1) * w.grad, b2 * self.square + (1 - b2) * w.grad**2
        u = self.mean / (1 - b1**self.count) / ((self.square / (1 - b2**self.count)).sqrt() + eps) + decay * w
        w -= lr * w.norm() / u.norm() * u


def check(text, forward, w, inputs, name, settings, clip=None):
    options = {"clip_grad_norm": clip} if clip else {}
    trainer = tenon.TrainingSession(with_weights(text, w=w), loss=MSE, optimizer={"type": name} | settings, **options)
    weight = torch.tensor(w.astype(float), requires_grad=True)
    optimizer = (Lamb if name == "Lamb" else getattr(torch.optim, name))([weight], **settings)
    for x in inputs:
        y = forward(torch.tensor(x), weight)
        t = random(*y.shape, dtype=w.dtype)
        optimizer.zero_grad()
        ((y - torch.tensor(t)) ** 2).mean().backward()
        if clip:
            torch.nn.utils.clip_grad_norm_([weight], clip)
        optimizer.step()
        trainer.step({"x": x, "t": t})
    assert np.abs(trainer.weights()["w"] - w).max() > 1e-4
    assert_close(trainer.weights()["w"], weight.detach().numpy(), 2e-6 if w.dtype == np.float32 else 1e-12)


@pytest.mark.parametrize("dtype, spelling", [(np.float32, "float"), (np.float64, "double")])
@pytest.mark.parametrize(
    "name, settings",
    [
        *((name, {}) for name in ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "Lamb")),
        ("SGD", {"lr": 0.5, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.5, "momentum": 0.8, "nesterov": True}),
        ("SGD", {"lr": 0.5, "dampening": 0.3}),
        ("Adam", {"lr": 0.1, "betas": (0.5, 0.6), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}),
        ("AdamW", {"lr": 0.1, "weight_decay": 0.3}),
        ("RMSprop", {"alpha": 0.8, "eps": 1e-3, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
        ("Adagrad", {"lr": 0.1, "lr_decay": 0.2, "initial_accumulator_value": 0.3, "weight_decay": 0.1}),
        ("Adadelta", {"lr": 2.0, "rho": 0.5, "eps": 1e-3, "weight_decay": 0.1}),
        ("Lamb", {"lr": 0.05, "weight_decay": 0.1}),
    ],
)
def test_steps(name, settings, dtype, spelling):
    inputs = [random(4, 37, dtype=dtype) for _ in range(6)]
    check(SCALE.format(spelling), torch.mul, random(37, dtype=dtype), inputs, name, settings)


@pytest.mark.parametrize("clip", [None, 0.05])
@pytest.mark.parametrize(
    "name, settings",
    [("SGD", {"lr": 0.5}), ("Adagrad", {"lr": 0.1}), ("SGD", {"lr": 0.5, "weight_decay": 0.1}), ("Adam", {})],
)
def test_an_embedding_with_repeated_and_negative_rows_gets_the_dense_result(name, settings, clip):
    inputs = [random(8, 2, dtype=np.int64, low=-6, high=6) for _ in range(5)]
    check(LOOKUP, lambda x, w: w[x], random(40, 3), inputs, name, settings, clip)


@pytest.mark.parametrize(
    "settings, word",
    [
        ({"type": "adam", "betas": [0.9, 1.0]}, "betas"),
        ({"type": "adam", "eps": -1}, "eps"),
        ({"type": "sgd", "nesterov": True}, "momentum"),
        ({"type": "sgd", "lr": -0.1}, "negative"),
    ],
)
def test_settings_out_of_range(settings, word):
    with pytest.raises(tenon.Error, match=word):
        trainer = tenon.TrainingSession(with_weights(SCALE.format("float"), w=random(37)), loss=MSE, optimizer=settings)
        trainer.step({"x": random(1, 37), "t": random(1, 37)})
