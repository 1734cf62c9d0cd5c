"""Patterns match the names that parameters had in PyTorch, whatever the exporter made of them."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import tenon
from support import assert_close, cli, random
from support.training import with_weights

MSE = {"type": "mse", "output": "y", "target": "t"}
pytestmark = pytest.mark.filterwarnings("ignore")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.norm = nn.Linear(4, 4, bias=False), nn.LayerNorm(4)
        self.feed = nn.Sequential(nn.Sequential(nn.Linear(4, 6), nn.PReLU(6)), nn.Linear(6, 4))

    def forward(self, x):
        return self.feed(self.norm(self.query(self.query(x))))


class Network(nn.Module):
    """The exporter transposes its matrices, reorders its gates, and names no ModuleDict in a node's scope."""

    def __init__(self):
        super().__init__()
        self.trunk = nn.ModuleDict({"layer": nn.ModuleList([Layer(), Layer()]), "rnn": nn.GRU(4, 3, 2)})
        self.head = nn.Linear(3, 2, bias=False)

    def forward(self, x):
        for layer in self.trunk.layer:
            x = layer(x)
        return self.head(self.trunk.rnn(x)[0])


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    module = Network().eval()
    for parameter in module.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    file = tmp_path_factory.mktemp("exported") / "model.onnx"
    torch.onnx.export(module, (torch.randn(2, 6, 4),), file, input_names=["x"], output_names=["y"], dynamo=False)
    return module, file


def aliases(file):
    report = json.loads(cli("inspect", file, "--json").stdout)
    return {each["name"]: each["aliases"] for each in report["initializers"] if each.get("trains")}


def test_every_parameter_of_a_traced_module_is_found(exported):
    module, file = exported
    found = aliases(file)
    assert sum(name.startswith("onnx::") for name in found) >= 10
    known = {alias for name, others in found.items() for alias in (name, *others)}
    # A ModuleDict shows only through a parameter that kept its name, and a GRU has none.
    wanted = {name.replace("trunk.rnn", "rnn") for name, _ in module.named_parameters()}
    assert wanted <= known


def test_a_pattern_trains_a_whole_layer_under_the_files_names(exported):
    module, file = exported
    trainer = tenon.TrainingSession(file, loss=MSE, optimizer="sgd", trainable=["*layer.1*"])
    weights = trainer.weights()
    layer = module.trunk.layer[1]
    assert sorted(each.size for each in weights.values()) == sorted(each.numel() for each in layer.parameters())

    x, t = random(2, 6, 4), random(2, 6, 2)
    nn.functional.mse_loss(module(torch.from_numpy(x)), torch.from_numpy(t)).backward()
    (query,) = (name for name, others in aliases(file).items() if "trunk.layer.1.query.weight" in others)
    assert query.startswith("onnx::MatMul")
    assert_close(trainer.gradients({"x": x, "t": t})[query], layer.query.weight.grad.numpy().T, 1e-4)
    trainer.set_weights({query: weights[query] + 1})
    assert_close(trainer.weights()[query], weights[query] + 1)


def test_names_are_found_behind_a_cast_and_inside_a_body():
    text = """g (float[N, 2] x, bool flag) => (float[N, 2] y) {
        wide = Cast <to = 1> (half)
        h = MatMul(x, wide)
        y = If(flag) <then_branch = yes () => (float[N, 2] a) { a = MatMul(h, inner) },
                      else_branch = no () => (float[N, 2] b) { b = Identity(h) }>
    }"""
    model = with_weights(text, half=random(2, 2, dtype=np.float16), inner=random(2, 2))
    cast, outer, branch = model.graph.node
    inner = branch.attribute[0].g.node[0]
    outer.name, inner.name = "/first/MatMul", "/blocks.3/second/MatMul"
    cast.input[0] = model.graph.initializer[0].name = "onnx::MatMul_1"
    inner.input[1] = model.graph.initializer[1].name = "onnx::MatMul_2"
    for pattern, name in ("first.weight", "onnx::MatMul_1"), ("blocks.3.second.*", "onnx::MatMul_2"):
        assert list(tenon.TrainingSession(model, loss=MSE, optimizer="sgd", trainable=[pattern]).weights()) == [name]
    with pytest.raises(tenon.Error, match="did you mean 'first.weight'"):
        tenon.TrainingSession(model, loss=MSE, optimizer="sgd", trainable=["frist.weight"])
