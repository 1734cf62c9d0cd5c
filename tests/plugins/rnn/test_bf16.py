"""Recurrent layers with `precision: bf16`, against their equations in PyTorch with products that round."""

import numpy as np
import pytest
import torch

import tenon
from support import assert_close, random
from support.training import with_weights

GATES = {"GRU": 3, "LSTM": 4}
STEPS, INPUTS = 5, 9


class RoundedProduct(torch.autograd.Function):
    @staticmethod
    def forward(context, a, b):
        a, b = a.bfloat16().double(), b.bfloat16().double()
        context.save_for_backward(a, b)
        return a @ b

    @staticmethod
    def backward(context, gradient):
        a, b = context.saved_tensors
        gradient = gradient.bfloat16().double()
        return gradient @ b.T, a.T @ gradient


def reference(op, weights, target, product):
    """Y, and the gradients of its squared error."""
    x, w, r, b = leaves = [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in weights.values()]
    w, r, b = w[0].chunk(GATES[op]), r[0].chunk(GATES[op]), b.reshape(2, GATES[op], -1).sum(0)
    h = c = torch.zeros(target.shape[2:], dtype=torch.float64)
    states = []
    for x_t in x:

        def gate(i, state, x_t=x_t):
            return product(x_t, w[i].T) + product(state, r[i].T) + b[i]

        if op == "GRU":
            update = gate(0, h).sigmoid()
            h = (1 - update) * gate(2, gate(1, h).sigmoid() * h).tanh() + update * h
        else:
            c = gate(2, h).sigmoid() * c + gate(0, h).sigmoid() * gate(3, h).tanh()
            h = gate(1, h).sigmoid() * c.tanh()
        states.append(h)
    y = torch.stack(states)[:, None]
    gradients = torch.autograd.grad((y - torch.tensor(target)).square().mean(), leaves)
    return [value.detach().numpy() for value in (y, *gradients)]


def layer(op, batch, hidden):
    rows = GATES[op] * hidden
    shapes = {"w": (1, rows, INPUTS), "r": (1, rows, hidden), "b": (1, 2 * rows)}
    weights = {"x": random(STEPS, batch, INPUTS)} | {name: random(*s) / hidden**0.5 for name, s in shapes.items()}
    shape = [STEPS, 1, batch, hidden]
    text = f"g (float{shape} zero) => (float{shape} y) {{ states = {op}(x, w, r, b)  y = Add(states, zero) }}"
    return with_weights(text, **weights), weights, {"zero": np.zeros(shape, np.float32), "t": random(*shape)}


def results(model, batch, **options):
    settings = {"loss": {"type": "mse", "output": "y", "target": "t"}, "optimizer": {"type": "sgd", "lr": 0.1}}
    gradients = tenon.TrainingSession(model, precision="bf16", **settings, **options).gradients(batch)
    y = tenon.InferenceSession(model, precision="bf16", **options).run(None, {"zero": batch["zero"]})
    return y + [gradients[name] for name in "xwrb"]


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("batch, hidden", [(1, 131), (19, 35)])
def test_vector_products_round_their_operands(op, batch, hidden):
    model, weights, batch = layer(op, batch, hidden)
    rounded = reference(op, weights, batch["t"], RoundedProduct.apply)
    exact = reference(op, weights, batch["t"], torch.matmul)
    for optimize in (False, True):
        for got, wanted, unrounded in zip(results(model, batch, optimize=optimize), rounded, exact, strict=True):
            # A value near a tie may round the other way, so single elements can differ.
            assert np.linalg.norm(got - wanted) < 0.25 * np.linalg.norm(unrounded - wanted)


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("batch, hidden", [(150, 16), (1, 400)])
def test_threads_and_recomputation_change_no_bit(op, batch, hidden):
    model, _, batch = layer(op, batch, hidden)
    shared = results(model, batch, threads=3, options={"rnn": {"recompute": "full"}})
    assert_close(shared, results(model, batch, threads=1), 0)
