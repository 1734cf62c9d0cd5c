"""Calls, side effects, and what lasts from one run or step to the next."""

import numpy as np
import onnx
import pytest
import torch

import tenon
from support import Op, Text, assert_close, cli, parse, random


def trainer(text):
    return tenon.TrainingSession(parse(text), loss={"output": "loss"}, optimizer={"type": "sgd", "lr": 0.1})


def saved_initializers(session, folder):
    session.save(folder / "saved.onnx")
    return {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(folder / "saved.onnx").graph.initializer}


def test_nested_calls_read_and_shadow_outer_values():
    x, w = random(2, 3), random(3)
    model = """g (float[N, 3] x, float[3] w) => (float[N, 3] y, float[N, 3] z) {
        y, z = ai.graphcore.Call <callee = outer (a) => (b, a) {
            t = Tanh(a)
            b = ai.graphcore.Call <callee = inner (x) => (c) { c = Mul(x, w) }> (t)
        }> (x) }"""
    Text(model, x=x, w=w).check(np.tanh(x) * w, x)


def test_abort():
    model = "g (float[1] x, int32 c) => (float[1] y) { = ai.graphcore.Abort(c) y = Neg(x) }"
    Text(model, x=[1.0], c=np.int32(0)).check_values([-1])
    Text(model, x=[1.0], c=np.int32(2)).refuses("Abort", "2")
    Text("g (float[1] x) => (float[1] y) { = ai.graphcore.Abort() y = Neg(x) }", x=[1.0]).refuses("Abort")


def test_updates_read_the_values_from_before_the_run():
    session = tenon.InferenceSession(
        parse("""g (int64 x) => (int64 sum) <int64 a = {0}, int64 b = {1}> {
            sum = Add(a, b)
            ignored = ai.graphcore.CopyVarUpdate(b, sum)
            also_ignored = ai.graphcore.CopyVarUpdate(a, b) }""")
    )
    assert [int(session.run(None, {"x": 0})[0]) for _ in range(5)] == [1, 2, 3, 5, 8]


def test_the_optimizer_leaves_an_updated_variable_alone(tmp_path):
    session = trainer("""g (float[2] x) => (float loss) <float[2] w = {1, 1}, float[2] total = {1, 2}> {
        sum = Add(total, x)
        ignored = ai.graphcore.CopyVarUpdate(total, sum)
        product = Mul(w, total)
        loss = ReduceSum <keepdims = 0> (product) }""")
    for _ in range(2):
        session.step({"x": np.ones(2, np.float32)})
    saved = saved_initializers(session, tmp_path)
    assert_close([saved["total"], saved["w"]], [[3, 4], [0.7, 0.5]])


def test_running_statistics_pass_through_detach(tmp_path):
    session = trainer("""g (float[N, 2] x) => (float loss)
        <float[2] scale = {1, 1}, float[2] bias = {0, 0}, float[2] mean = {0, 0}, float[2] var = {1, 1}> {
        m = ai.graphcore.Detach(mean)
        v = ai.graphcore.Detach(var)
        y, a, b, c, d = ai.graphcore.BatchNormalization(x, scale, bias, m, v)
        loss = ai.graphcore.L1 <lambda = 1.0> (y) }""")
    norm = torch.nn.BatchNorm1d(2)
    optimizer = torch.optim.SGD(norm.parameters(), 0.1)
    for x in random(3, 5, 2):
        session.step({"x": x})
        optimizer.zero_grad()
        norm(torch.tensor(x)).abs().mean().backward()
        optimizer.step()
    saved = saved_initializers(session, tmp_path)
    expected = [part.detach().numpy() for part in (norm.weight, norm.running_mean, norm.running_var)]
    assert_close([saved["scale"], saved["mean"], saved["var"]], expected)
    assert_close(session.run(None, {"x": x}), [norm.eval()(torch.tensor(x)).abs().mean().item()])


def test_shaped_dropout_shares_its_mask_and_acts_only_in_training():
    b = tenon.Builder()
    kept = b.ShapedDropout(b.weight("w", np.ones((400, 3), np.float32)), shape=[400, 1], ratio=0.25)
    b.output(b.ReduceSum(kept, keepdims=False, outputs="loss"))
    session = tenon.TrainingSession(b, loss={"output": "loss"}, optimizer={"type": "sgd", "lr": 1})
    assert_close(session.run(None, {}), [1200])
    masks = []
    for _ in range(2):
        before = session.weights()["w"]
        loss = session.step({})
        masks.append(before - session.weights()["w"])
        assert loss == pytest.approx((before * masks[-1]).sum(), abs=0.01)
        dropped = masks[-1][:, :1] == 0
        assert_close(masks[-1], np.broadcast_to(np.where(dropped, 0, 4 / 3), (400, 3)))
        assert 0.15 < dropped.mean() < 0.35
    assert not np.allclose(*masks)


@pytest.mark.parametrize(
    ("x", "attributes", "options"),
    [
        (np.arange(-3, 21).reshape(2, 3, 4), {}, {}),
        (np.arange(2000).reshape(40, 50), {"edgeItems": 2}, {"edgeitems": 2}),
        (np.arange(40), {"maxLineWidth": 30, "separator": ord(",")}, {"max_line_width": 30, "separator": ","}),
        (np.array([0.5, -12.25], np.float32), {"digits": 3}, {"precision": 3}),
        (np.array([1e-9, 3], np.float32), {"digits": 2}, {"precision": 2}),
        (np.array([True, False]), {}, {}),
    ],
)
def test_print_tensor_lays_out_as_numpy(capfd, x, attributes, options):
    assert_close(Op("ai.graphcore.PrintTensor", x, **attributes).run(), [x])
    assert (
        capfd.readouterr().err == f"x0: {x.dtype}{list(x.shape)}\n{np.array2string(x, floatmode='fixed', **options)}\n"
    )


@pytest.mark.parametrize("print_gradient", [0, 1])
def test_print_tensor_prints_the_gradient(capfd, print_gradient):
    case = Op("ai.graphcore.PrintTensor", [1.5], title="h", floatFormat=3, print_gradient=print_gradient)
    assert_close(case.gradients(np.array([2.5], np.float32)), [[2.5]])
    assert capfd.readouterr().err == "h: float32[1]\n[1.5]\n" + print_gradient * "h_gradient: float32[1]\n[2.5]\n"


@pytest.mark.parametrize(("outputs", "name", "inputs"), [("", "Abort", "x"), ("unused", "CopyVarUpdate", "v, x")])
def test_side_effects_have_no_standard_form(outputs, name, inputs, tmp_path):
    node = f"{outputs} = ai.graphcore.{name}({inputs})"
    onnx.save(parse(f"g (float x) => (float y) <float v = {{0}}> {{ {node} y = Neg(x) }}"), tmp_path / "model.onnx")
    error = cli("convert", tmp_path / "model.onnx", "--standard", "-o", tmp_path / "out.onnx", status=1).stderr
    assert name in error
