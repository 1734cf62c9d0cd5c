"""Exporters store equal parameters as one. Training warns, since they would then stay equal."""

import re

import pytest
import torch
from torch import nn

import tenon

SETTINGS = {"loss": {"type": "mse", "output": "y", "target": "t"}, "optimizer": "sgd"}
pytestmark = pytest.mark.filterwarnings("ignore")


def network(second_norm=None):
    norm = nn.LayerNorm(4)
    return nn.Sequential(nn.Linear(4, 4), norm, nn.Linear(4, 4), second_norm or norm).eval()


def warned_weights(capfd, module, folder, export, **settings):
    file = folder / "model.onnx"
    torch.onnx.export(module, (torch.randn(2, 4),), file, input_names=["x"], output_names=["y"], **export)
    capfd.readouterr()
    tenon.TrainingSession(file, **SETTINGS, **settings)
    return sorted(re.findall(r"'([^']+)'", capfd.readouterr().err))


@pytest.mark.parametrize("dynamo", [False, True])
def test_untrained_norms_are_named_if_they_train(dynamo, tmp_path, capfd):
    module, export = network(nn.LayerNorm(4)), {"dynamo": dynamo}
    assert warned_weights(capfd, module, tmp_path, export) == ["1.bias", "1.weight"]
    assert warned_weights(capfd, module, tmp_path, export, freeze=["1.*"]) == []


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_norm_that_is_used_twice_is_not_named(dynamo, tmp_path, capfd):
    assert warned_weights(capfd, network(), tmp_path, {"dynamo": dynamo}) == []


def test_the_remedy_keeps_every_parameter(tmp_path, capfd):
    module = network(nn.LayerNorm(4))
    assert warned_weights(capfd, module, tmp_path, {"dynamo": True, "optimize": False}) == []
    trainer = tenon.TrainingSession(tmp_path / "model.onnx", **SETTINGS)
    assert set(trainer.weights("framework")) == set(module.state_dict())
