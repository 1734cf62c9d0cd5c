"""Gradients through quantization, against PyTorch's fake quantizers and against the same models in floats."""

import ml_dtypes
import numpy as np
import pytest
import torch

import tenon
from support import Text, assert_close, parse, random


def pair(rank, between="", attributes="", **feed):
    dims = ", ".join("?" * rank)
    scale = ", ".join("?" * feed["s"].ndim)
    kind = {"int8": "int8", "uint8": "uint8", "float8_e4m3fn": "float8e4m3fn"}[feed["z"].dtype.name]
    shape = f"[{scale}]" if scale else ""
    return Text(
        f"""g (float[{dims}] x, float{shape} s, {kind}{shape} z) => (float[{dims}] y) <uint8 top = {{127}}> {{
          q = QuantizeLinear {attributes} (x, s, z)  {between or "r = Identity(q)"}
          y = DequantizeLinear {attributes} (r, s, z) }}""",
        **feed,
    )


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize(("between", "top"), [("", 255), ("r = Clip(q, , top)", 127)])
def test_a_pair_has_the_gradients_of_a_learnable_fake_quantizer(between, top, optimize):
    x, s, z, dy = 20 * random(5, 30), random(30, low=0.1, high=0.3), np.full(30, 60, np.uint8), random(5, 30)
    leaves = [torch.tensor(array, requires_grad=True) for array in (x, s)]
    torch._fake_quantize_learnable_per_channel_affine(*leaves, torch.tensor(z).float(), 1, 0, top).backward(
        torch.tensor(dy)
    )
    dx, ds = pair(2, between, x=x, s=s, z=z).gradients(dy, optimize=optimize)
    assert 0.3 < (dx != 0).mean() < 0.9
    assert_close(dx, leaves[0].grad.numpy())
    assert_close(ds, leaves[1].grad.numpy(), 1e-3)


def test_blocks():
    x, s, dy = 20 * random(3, 10), random(3, 3, low=0.1, high=0.3), random(3, 10)
    dx, ds = pair(2, attributes="<block_size = 4>", x=x, s=s, z=np.zeros((3, 3), np.int8)).gradients(dy)
    steps = x / s.repeat(4, 1)[:, :10]
    codes = np.rint(steps).clip(-128, 127)
    inside = codes == np.rint(steps)
    assert_close(dx, dy * inside)
    assert_close(ds, np.add.reduceat(dy * (codes - steps * inside), [0, 4, 8], 1), 1e-3)


def test_small_floats_saturate_too():
    x, dy = np.float32([-500, -3.3, 440, 450]), random(4)
    case = pair(1, x=x, s=np.float32(1), z=np.zeros((), ml_dtypes.float8_e4m3fn))
    assert_close(case.gradients(dy, wrt=["x"])[0], dy * np.float32([0, 1, 1, 0]))


@pytest.mark.parametrize(
    "between",
    [
        "r = Transpose(q)",
        "r = Concat <axis = 1> (q, q)",
        "i = Constant <value = int64[3] {1, 0, 1}> ()  r = Gather(q, i)",
        "r = MaxPool <kernel_shape = [2, 2]> (q)",
    ],
)
def test_the_gradient_follows_codes_that_are_moved(between):
    x = np.random.default_rng(0).permutation(120).reshape(2, 3, 4, 5).astype(np.float32) / 8
    in_floats = Text(f"g (float[2, 3, 4, 5] q) => (float[?, ?, ?, ?] r) {{ {between} }}", q=x)
    dy = random(*in_floats.run()[0].shape)
    case = pair(4, between, x=x, s=np.float32(1 / 8), z=np.uint8(3))
    assert_close(case.gradients(dy, wrt=["x"]), in_floats.gradients(dy))


@pytest.mark.parametrize(
    ("op", "attributes", "filters"),
    [("MatMul", "", (5, 3)), ("Conv", "<pads = [1, 1, 0, 0]>", (3, 2, 2, 2)), ("Conv", "<group = 2>", (4, 1, 2, 2))],
)
@pytest.mark.parametrize("form", ["dynamic", "static"])
def test_integer_products_have_the_gradient_of_float_ones(op, attributes, filters, form):
    x, w = random(2, 2, 4, 5), random(*filters, dtype=np.int8, low=-9, high=9)
    sizes = ", ".join(map(str, filters))
    nodes = {
        "dynamic": f"""q, s, z = DynamicQuantizeLinear(x)  p = {op}Integer {attributes} (q, w, z)
            f = Cast <to = 1> (p)  y = Mul(f, s)""",
        "static": f"""q = QuantizeLinear(x, fine, middle)
            p = QLinear{op} {attributes} (q, fine, middle, w, one, zero, one, middle)
            y = DequantizeLinear(p, one, middle)""",
    }
    case = Text(
        f"""g (float[2, 2, 4, 5] x, int8[{sizes}] w) => (float[?, ?, ?, ?] y)
          <float fine = {{0.05}}, float one = {{1}}, uint8 middle = {{128}}, int8 zero = {{0}}> {{ {nodes[form]} }}""",
        x=x,
        w=w,
    )
    in_floats = Text(
        f"g (float[2, 2, 4, 5] x, float[{sizes}] w) => (float[?, ?, ?, ?] y) {{ y = {op} {attributes} (x, w) }}",
        x=x,
        w=w.astype(np.float32),
    )
    dy = random(*in_floats.run()[0].shape)
    assert_close(case.gradients(dy, wrt=["x"]), in_floats.gradients(dy, wrt=["x"]), 1e-4)


def test_an_index_passes_no_gradient_even_if_it_was_quantized():
    case = Text(
        """g (float[3] x, float[256] table) => (float[3] y) <float s = {0.1}> {
          q = QuantizeLinear(x, s)  i = Cast <to = 7> (q)  y = Gather(table, i) }""",
        x=random(3),
        table=random(256),
    )
    assert_close(case.gradients(random(3), wrt=["x"])[0], np.zeros(3))


def test_a_weight_before_a_pair_trains():
    model = """g (float[2] x) => (float[2] y) <float[2] w = {0.26, 99}, float s = {0.25}> {
        q = QuantizeLinear(w, s)  r = DequantizeLinear(q, s)  y = Mul(x, r) }"""
    trainer = tenon.TrainingSession(parse(model), loss={"type": "mse", "output": "y", "target": "t"}, optimizer="sgd")
    found = trainer.gradients({"x": np.float32([2, 2]), "t": np.float32([0, 0])})
    assert_close(found["w"], np.float32([1, 0]))
