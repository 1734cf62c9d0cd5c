"""Weights go back and forth under PyTorch's names and in its layouts."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import tenon
from support import assert_close, random
from support.training import CROSS_ENTROPY


class Tagger(torch.nn.Module):
    def __init__(self, recurrent):
        super().__init__()
        self.inner = torch.nn.Linear(4, 6)
        self.layer = recurrent(6, 5, bidirectional=True, batch_first=True) if recurrent else None
        self.out = torch.nn.Linear(10 if recurrent else 6, 3)

    def forward(self, x):
        x = self.inner(x).tanh()
        return self.out((self.layer(x)[0] if self.layer else x).mean(1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("recurrent, dynamo", [(None, True), (torch.nn.LSTM, False), (torch.nn.GRU, False)])
def test_both_ways(recurrent, dynamo, tmp_path):
    torch.manual_seed(0)
    module, other = Tagger(recurrent).eval(), Tagger(recurrent).eval()
    batch = {"x": random(2, 7, 4), "label": np.array([0, 2])}
    x = torch.from_numpy(batch["x"])
    torch.onnx.export(module, (x,), tmp_path / "model.onnx", input_names=["x"], output_names=["y"], dynamo=dynamo)
    trainer = tenon.TrainingSession(tmp_path / "model.onnx", loss=CROSS_ENTROPY, optimizer={"type": "sgd", "lr": 0.5})

    weights = trainer.weights("framework")
    assert weights.keys() == module.state_dict().keys()
    for name, parameter in module.state_dict().items():
        assert_close(weights[name], parameter.numpy(), 0)

    trainer.set_weights({name: parameter.numpy() for name, parameter in other.state_dict().items()})
    assert_close(trainer.run(["y"], {"x": batch["x"]})[0], other(x).detach().numpy())

    trainer.step(batch)
    trainer.save(tmp_path / "model.safetensors")
    module.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_close(trainer.run(["y"], {"x": batch["x"]})[0], module(x).detach().numpy())
