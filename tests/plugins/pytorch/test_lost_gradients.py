"""Exporters drop `detach` and `no_grad`. Training warns where the file still shows them."""

import re

import pytest
import torch
from torch import nn

import tenon
from support import assert_close, random

SETTINGS = {"loss": {"type": "mse", "output": "y", "target": "t"}, "optimizer": "sgd"}
pytestmark = pytest.mark.filterwarnings("ignore")


class Stopped(nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher, self.trunk, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        with torch.no_grad():
            taught = self.teacher(x).tanh()
            harmless = x.cos()
        return self.head(self.trunk(x).sigmoid().detach()) * taught + harmless + x.sin().detach()


class StraightThrough(nn.Linear):
    def forward(self, x):
        h = super().forward(x)
        return h + (h.round() - h).detach()


def export(module, file, **options):
    torch.onnx.export(module.eval(), (torch.randn(2, 4),), file, input_names=["x"], output_names=["y"], **options)
    return file


def warned_values(capfd, file, **settings):
    capfd.readouterr()
    tenon.TrainingSession(file, **SETTINGS, **settings)
    return re.findall(r"'([^']+)', from (?:torch\.)?(\w+)", capfd.readouterr().err)


@pytest.mark.parametrize("optimize, detached", [(True, "sigmoid"), (False, "detach")])
def test_only_the_stops_that_guarded_a_weight_are_named(tmp_path, capfd, optimize, detached):
    file = export(Stopped(), tmp_path / "model.onnx", dynamo=True, optimize=optimize, verbose=False)
    assert warned_values(capfd, file) == [("tanh", "no_grad"), (detached, "detach")]
    assert warned_values(capfd, file, freeze=["teacher.*"]) == [(detached, "detach")]
    assert warned_values(capfd, file, trainable=["head.*"]) == []


def test_a_straight_through_estimator_shows_in_a_traced_file(tmp_path, capfd):
    file = export(StraightThrough(4, 4), tmp_path / "model.onnx", dynamo=False)
    assert warned_values(capfd, file) == [("/Sub_output_0", "detach")]


class Shared(nn.Module):
    """Reads one value both through `detach` and directly."""

    def __init__(self):
        super().__init__()
        self.trunk, self.head = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        h = self.trunk(x)
        return self.head(h.detach()) * h


@pytest.mark.parametrize(
    "kind, options, stops",
    [
        (Stopped, {"dynamo": True, "verbose": False}, ["tanh", "sigmoid"]),
        (Shared, {"dynamo": True, "verbose": False, "optimize": False}, ["detach*"]),
        (lambda: StraightThrough(4, 4), {"dynamo": False}, ["/Sub_output_0"]),
    ],
)
def test_the_remedy_ends_the_warning_and_gives_pytorchs_gradients(tmp_path, capfd, kind, options, stops):
    module = kind()
    file = export(module, tmp_path / "model.onnx", **options)
    assert warned_values(capfd, file, stop_gradient=stops) == []
    x, t = random(2, 4), random(2, 4)
    nn.functional.mse_loss(module(torch.from_numpy(x)), torch.from_numpy(t)).backward()
    expected = {name: each.grad.numpy() for name, each in module.named_parameters() if each.grad is not None}
    gradients = tenon.TrainingSession(file, stop_gradient=stops, **SETTINGS).gradients({"x": x, "t": t})
    assert gradients.keys() == expected.keys()
    for name, gradient in gradients.items():
        assert_close(gradient, expected[name], 1e-4)
