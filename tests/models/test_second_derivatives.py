"""Losses that hold a model's own derivatives train as they do in PyTorch."""

import io

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import tenon
from support import assert_close, parse, random

pytestmark = pytest.mark.filterwarnings("ignore")


def exported(module, x):
    """With the parameters' own names and shapes, which folding would change."""
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    file = io.BytesIO()
    torch.onnx.export(
        module,
        (torch.from_numpy(x),),
        file,
        input_names=["x"],
        output_names=["y"],
        dynamic_axes={"x": [0]},
        dynamo=False,
        do_constant_folding=False,
        training=torch.onnx.TrainingMode.PRESERVE,
    )
    return onnx.load_from_string(file.getvalue())


def with_derivative(model, of):
    """Adds the derivative by x of the sum of `of`, if the new input `of`.grad is all ones."""
    return onnx.load_from_string(tenon.grad(model, [of], ["x"]))


def derivative(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def assert_same_gradients(model, nodes, feed, module, loss):
    """`nodes` compute `loss` from the model's outputs."""
    model.graph.node.extend(parse(f"g () => () {{ {nodes} }}").graph.node)
    model.graph.output.append(onnx.helper.make_tensor_value_info("loss", onnx.TensorProto.FLOAT, []))
    found = tenon.TrainingSession(model, loss={"output": "loss"}, optimizer="sgd").gradients(feed)
    loss.backward()
    expected = {name: p.grad.numpy() for name, p in module.named_parameters() if p.grad is not None}
    scale = max(np.abs(gradient).max() for gradient in expected.values())
    for name, gradient in expected.items():
        assert_close(found.get(name, np.zeros(gradient.shape)) / scale, gradient / scale, 1e-4, name)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.GELU, nn.SiLU])
def test_a_physics_informed_loss(activation):
    """The residual of the steady Burgers equation, u u' = u''. Its gradient is a third derivative."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(1, 12), activation(), nn.Linear(12, 12), activation(), nn.Linear(12, 1))
    x = random(9, 1)
    model = with_derivative(with_derivative(exported(module, x), "y"), "x.grad")
    nodes = """flow = Mul(y, "x.grad")  residual = Sub(flow, "x.grad2")  squares = Mul(residual, residual)
        loss = ReduceMean <keepdims = 0> (squares)"""
    feed = {"x": x, "y.grad": np.ones_like(x), "x.grad.grad": np.ones_like(x)}

    points = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    u = module.double()(points)
    slope = derivative(u, points)
    assert_same_gradients(model, nodes, feed, module, (u * slope - derivative(slope, points)).square().mean())


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.layers, self.head = cell(4, 5, num_layers=2, bidirectional=True, batch_first=True), nn.Linear(10, 1)

    def forward(self, x):
        return self.head(self.layers(x)[0]).tanh().mean(1)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project, self.head = nn.LayerNorm(4), nn.Linear(4, 24), nn.Linear(4, 1)

    def forward(self, x):
        q, k, v = self.project(self.norm(x)).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        seen = torch.ones(6, 6, dtype=torch.bool).tril(-1)
        return self.head(functional.scaled_dot_product_attention(q, k, v, seen)).tanh().mean((1, 2))


def convolutional():
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(
            nn.Upsample(scale_factor=1.5, mode="bilinear"),
            nn.Conv2d(4, 4, 2, groups=2),
            nn.InstanceNorm2d(4, affine=True),
        ),
        *(nn.ELU(), nn.ConvTranspose2d(4, 2, 2, stride=2), nn.AvgPool2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(18, 1)),
    )


CRITICS = {
    "lstm": (lambda: Recurrent(nn.LSTM), (3, 6, 4)),
    "gru": (lambda: Recurrent(nn.GRU), (3, 6, 4)),
    "rnn": (lambda: Recurrent(nn.RNN), (3, 6, 4)),
    "attention": (Attending, (3, 6, 4)),
    "convolutional": (convolutional, (3, 2, 8, 8)),
}


@pytest.mark.parametrize("critic", CRITICS)
def test_a_gradient_penalty(critic):
    torch.manual_seed(0)
    make, shape = CRITICS[critic]
    module, x = make(), random(*shape)
    model = with_derivative(exported(module, x), "y")
    nodes = """rows = Flatten("x.grad")  last = Constant <value = int64[1] {1}> ()  norms = ReduceL2(rows, last)
        one = Constant <value = float {1}> ()  excess = Sub(norms, one)  squares = Mul(excess, excess)
        scores = Add(squares, y)  loss = ReduceMean <keepdims = 0> (scores)"""

    samples = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        y = module.double()(samples)
    penalty = (derivative(y, samples).flatten(1).norm(dim=1) - 1).square().mean()
    assert_same_gradients(model, nodes, {"x": x, "y.grad": np.ones((3, 1), np.float32)}, module, y.mean() + penalty)
