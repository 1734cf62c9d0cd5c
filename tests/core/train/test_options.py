"""What a step trains: refused steps, ties, stops, targets and carried state."""

import numpy as np
import onnx
import pytest
import torch

import tenon
from support import assert_close, random
from support.training import weights_of, with_weights

MSE = {"type": "mse", "output": "y", "target": "t"}
SGD = {"type": "sgd", "lr": 0.5}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    assert_close([found[name] for name in expected], list(expected.values()))


@pytest.mark.parametrize("options", [{}, {"clip_grad_norm": 1}, {"accumulate": 2}, {"device": "opencl"}])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_refused_step_changes_no_weight_statistic_or_moment(options, poison):
    text = """g (float[N, 4] x, float[N, 4] z) => (y) {
        n, m, v = BatchNormalization <training_mode = 1> (x, s, b, mean, variance)
        p = MatMul(z, w)  a = Tanh(p)  y = Add(n, a) }"""
    model = with_weights(text, s=random(4), b=random(4), mean=random(4), variance=random(4) ** 2, w=random(4, 4))
    batches = [{"x": random(8, 4), "z": random(8, 4), "t": random(8, 4)} for _ in range(4)]
    plain, tried = (tenon.TrainingSession(model, loss=MSE, optimizer="adam", **options) for _ in range(2))
    for batch in batches:
        bad = batch | {"z": batch["z"].copy()}
        bad["z"][0, 0] = poison  # with infinity, the loss stays finite
        with pytest.raises(tenon.Error, match="the loss is NaN" if np.isnan(poison) else "a gradient is not"):
            tried.step(bad)
        assert tried.step(batch) == plain.step(batch)
    feed = {"x": batches[0]["x"], "z": batches[0]["z"]}
    assert np.array_equal(tried.run(None, feed), plain.run(None, feed))


LANGUAGE = "g (int64[N] i) => (y) { rows = Gather(table, i)  h = Tanh(rows)  y = MatMul(h, head) }"


def tied_step(table, batch):
    weight = torch.tensor(table, requires_grad=True)
    torch.nn.functional.mse_loss(weight[batch["i"]].tanh() @ weight.T, torch.tensor(batch["t"])).backward()
    return table - 0.5 * weight.grad.numpy()


@pytest.mark.parametrize("options", [{}, {"trainable": ["head"]}, {"trainable": ["table"]}])
@pytest.mark.parametrize("transposed", [True, False])
def test_a_table_that_is_stored_twice_is_one_weight(tmp_path, options, transposed):
    table, batch = random(40, 6), {"i": np.array([1, 1, 39]), "t": random(3, 40)}
    text = LANGUAGE if transposed else LANGUAGE.replace("MatMul", "Gemm <transB = 1>")
    model = with_weights(text, table=table, head=table.T.copy() if transposed else table)
    trainer = tenon.TrainingSession(model, loss=MSE, optimizer=SGD, **options)
    trainer.step(batch)
    after = tied_step(table, batch)
    assert_same(trainer.weights(), {"table": after})
    trainer.save(tmp_path / "m.onnx")
    assert_same(weights_of(tmp_path / "m.onnx"), {"table": after, "head": after.T if transposed else after})


def test_copies_that_trained_apart_go_on_apart(tmp_path):
    table, batch = random(40, 6), {"i": np.array([1, 1, 39]), "t": random(3, 40)}
    model = with_weights(LANGUAGE, table=table, head=table.T.copy())
    apart, resumed, given = (
        tenon.TrainingSession(model, loss=MSE, optimizer="adam", tie_weights=tie) for tie in (False, True, True)
    )
    apart.step(batch)
    apart.save_checkpoint(tmp_path / "c.safetensors")
    resumed.load_checkpoint(tmp_path / "c.safetensors")
    given.set_weights({"head": 2 * table.T})
    assert_same(given.weights(), {"table": 2 * table})
    given.set_weights(apart.weights())
    assert given.step(batch) == resumed.step(batch) == apart.step(batch)
    assert_same(resumed.weights(), apart.weights())


def test_a_teachers_equal_table_is_not_tied():
    table = random(9, 6)
    text = "g (int64[N] i) => (y) { a = Gather(student, i)  b = Gather(teacher, i)  y = Sub(a, b) }"
    trainer = tenon.TrainingSession(with_weights(text, student=table, teacher=table), loss=MSE)
    assert trainer.weights().keys() == {"student", "teacher"}


def test_no_gradient_passes_a_stopped_value():
    text = """g (float[N, 3] x) => (y) {
        h = MatMul(x, shared)  teacher_p = MatMul(h, own)  teacher_y = Tanh(teacher_p)  y = Mul(h, teacher_y) }"""
    shared, own, batch = random(3, 3), random(3, 3), {"x": random(5, 3), "t": random(5, 3)}
    model = with_weights(text, shared=shared, own=own)
    weight = torch.tensor(shared, requires_grad=True)
    h = torch.tensor(batch["x"]) @ weight
    torch.nn.functional.mse_loss(h * (h @ torch.tensor(own)).tanh().detach(), torch.tensor(batch["t"])).backward()
    found = tenon.TrainingSession(model, loss=MSE, stop_gradient=["teacher_*"]).gradients(batch)
    assert_same(found, {"shared": weight.grad.numpy()})
    with pytest.raises(tenon.Error, match="the pattern 'techer_y' matches no value; did you mean 'teacher_y'"):
        tenon.TrainingSession(model, loss=MSE, stop_gradient=["techer_y"])


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_accumulating_by_targets_equals_one_large_batch(reduction):
    w, x, label = random(3, 4), random(9, 3), np.array([0, 1, -100, 2, 3, 1, -100, -100, 2])
    loss = {"type": "cross_entropy", "output": "y", "target": "label", "reduction": reduction}
    model = with_weights("g (float[N, 3] x) => (y) { y = MatMul(x, w) }", w=w)
    trainer = tenon.TrainingSession(model, loss=loss, optimizer=SGD, accumulate=4, accumulate_by="targets")
    losses = [trainer.step({"x": x[part], "label": label[part]}) for part in np.split(np.arange(9), [1, 6, 8])]
    weight = torch.tensor(w, requires_grad=True)
    expected = torch.nn.functional.cross_entropy(torch.tensor(x) @ weight, torch.tensor(label), reduction=reduction)
    expected.backward()
    assert losses[-1] == pytest.approx(expected.item(), rel=1e-5)
    assert_same(trainer.weights(), {"w": w - 0.5 * weight.grad.numpy()})


RECURRENT = """g (float[N, 3] x, float[N, 3] h) => (y, next) {
    p = MatMul(h, w)  s = Add(p, x)  next = Tanh(s)  y = Neg(next) }"""


def test_state_is_carried_through_an_epoch_and_a_checkpoint_and_validation_has_its_own(tmp_path):
    w, data = random(3, 3), {"x": random(11, 3), "t": random(11, 3)}
    weight = torch.tensor(w, requires_grad=True)

    def one_pass(trains):
        h, total = torch.zeros(4, 3), 0
        for x, t in zip(*(torch.tensor(array).split(4) for array in data.values()), strict=True):
            h = (h[: len(x)].detach() @ weight + x).tanh()
            loss = torch.nn.functional.mse_loss(-h, t)
            total += loss.item() * len(x) / 11
            if trains:
                weight.data -= 0.5 * torch.autograd.grad(loss, weight)[0]
        return total

    one_pass(True), one_pass(True)
    settings = {"loss": MSE, "optimizer": SGD, "state": {"h": "next"}, "batch_size": 4, "shuffle": False}
    settings |= {"validate_every": 2, "output": tmp_path}
    for steps in (4, 6):
        trainer = tenon.TrainingSession(with_weights(RECURRENT, w=w), **settings)
        log = trainer.fit(data, data, steps=steps, resume=steps > 4, progress=False)
    assert_same(trainer.weights(), {"w": weight.detach().numpy()})
    assert log[-1]["val_loss"] == pytest.approx(one_pass(False), rel=1e-4)


def test_a_checkpoint_from_before_a_name_was_recovered_still_opens(tmp_path):
    model = with_weights("g (float[N, 3] x) => (y) { p = MatMul(x, w)  y = Add(p, b) }")
    names = {"w": "onnx::MatMul_7", "b": "fc.bias"}
    for node in model.graph.node:
        node.name, node.input[1] = f"/fc/{node.op_type}", names[node.input[1]]
    values = {"onnx::MatMul_7": random(3, 3), "fc.bias": random(3)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in values.items())
    model.producer_name, batch = "pytorch", {"x": random(4, 3), "t": random(4, 3)}
    before, now = (tenon.TrainingSession(model, loss=MSE, optimizer="adam", trainable=[p]) for p in ("fc.bias", "fc.*"))
    before.step(batch)
    before.save_checkpoint(tmp_path / "c.safetensors")
    now.load_checkpoint(tmp_path / "c.safetensors")
    assert_same(now.weights(), values | before.weights())
    assert now.step(batch) == before.step(batch)


def test_weights_that_overflow_are_not_saved(tmp_path):
    model = with_weights("g (float[N, 3] x) => (y) { y = MatMul(x, w) }", w=random(3, 3))
    trainer = tenon.TrainingSession(model, loss=MSE, optimizer={"type": "sgd", "lr": 1e38})
    trainer.step({"x": 1e3 * random(4, 3), "t": random(4, 3)})
    with pytest.raises(tenon.Error, match="is not finite, so nothing is saved"):
        trainer.save(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
