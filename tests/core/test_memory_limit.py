"""`memory_limit`: the results of a session without one, in the memory that it allows."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

import tenon
from support import assert_close, parse, random
from support.command import BUILD, cli
from support.training import Project, weights_of, with_weights

WIDTH = 160  # a layer's weight is 100 KiB, and so counts as large
DEVICES = ["cpu", pytest.param("opencl", marks=pytest.mark.unsanitized("its driver is slow there"))]
MSE = {"type": "mse", "output": "y", "target": "t"}


def layers(count, width=WIDTH, annotation=lambda i: ""):
    """Each layer but the first two also reads the one before last."""
    lines = []
    for i in range(count):
        lines.append(f"p{i} = MatMul {annotation(i)} (h{i}, w{i})  q{i} = Add(p{i}, b{i})  t{i} = Tanh(q{i})")
        lines.append(f"h{i + 1} = Add(t{i}, h{i - 1})" if i > 1 else f"h{i + 1} = Identity(t{i})")
    text = f"g (float[N, {width}] h0) => (float[N, {width}] y) {{ {' '.join(lines)} y = Identity(h{count}) }}"
    weights = {f"w{i}": random(width, width) / np.float32(width**0.5) for i in range(count)}
    return with_weights(text, **weights, **{f"b{i}": random(width) for i in range(count)})


def batch_of(rows):
    return {"h0": random(rows, WIDTH), "t": random(rows, WIDTH)}


def least_limit(attempt):
    with pytest.raises(tenon.Error, match=r"memory_limit is 1KiB, but .*\(.*\) alone needs") as refusal:
        attempt("1KiB")
    return re.search(r"the least limit that would do is (\d+[KM]iB)", str(refusal.value))[1]


def in_kib(limit):
    return int(limit[:-3]) * (1024 if limit.endswith("MiB") else 1)


def assert_same_training(limited, free, batches):
    for batch in batches:
        assert limited.step(batch) == pytest.approx(free.step(batch), rel=1e-6)
    for name, weight in free.weights().items():
        assert_close(limited.weights()[name], weight)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("extra", [{}, {"clip_grad_norm": 0.1}])
def test_training_gives_the_same_numbers_at_every_limit_that_is_accepted(device, extra):
    model, batches = layers(12), [batch_of(256) for _ in range(3)]

    def session(limit):
        return tenon.TrainingSession(model, loss=MSE, optimizer="adam", device=device, memory_limit=limit, **extra)

    least = in_kib(least_limit(lambda limit: session(limit).step(batches[0])))
    # Without parking, the twelve layers' activations alone would be more.
    assert least < 12 * 256 * WIDTH * 4 / 1024
    for limit in (least, 2 * least, 100 * least):
        assert_same_training(session(f"{limit}KiB"), session(None), batches)
    with pytest.raises(tenon.Error, match="the least limit"):
        session(f"{least - 1}KiB").step(batches[0])


@pytest.mark.parametrize("device", DEVICES)
def test_inference_gives_the_same_numbers_at_the_least_limit(device):
    model, x = layers(6), random(300, WIDTH)

    def run(limit):
        return tenon.InferenceSession(model, device=device, memory_limit=limit).run(None, {"h0": x})[0]

    np.testing.assert_array_equal(run(least_limit(run)), run(None))


@pytest.mark.parametrize("device", DEVICES)
def test_accumulating_and_evaluating_share_the_limit(device):
    model = layers(4)
    limited, free = (
        tenon.TrainingSession(model, loss=MSE, optimizer="adam", device=device, memory_limit=limit)
        for limit in ("2MiB", None)
    )
    for rows in (128, 40, 200):
        first, second = batch_of(rows), batch_of(rows)
        assert limited.accumulate(first) == pytest.approx(free.accumulate(first), rel=1e-6)
        assert_same_training(limited, free, [second])
        assert limited.evaluate(first)["val_loss"] == pytest.approx(free.evaluate(first)["val_loss"], rel=1e-6)


@pytest.mark.parametrize("device", DEVICES)
def test_a_gradient_that_is_not_finite_changes_no_weight(device):
    text = f"""g (float[N, {WIDTH}] h0) => (float[N, {WIDTH}] y) {{
        p = MatMul(h0, first)  a = Abs(p)  r = Sqrt(a)  y = MatMul(r, last)
    }}"""
    weights = {"first": random(WIDTH, WIDTH), "last": random(WIDTH, WIDTH)}
    session = tenon.TrainingSession(
        with_weights(text, **weights), loss=MSE, optimizer="adam", device=device, memory_limit="4MiB"
    )
    batch = batch_of(8)
    batch["h0"][0] = 0  # the root's slope is infinite there, but only for the first weight
    with pytest.raises(tenon.Error, match="a gradient is not"):
        session.step(batch)
    for name, weight in weights.items():
        np.testing.assert_array_equal(session.weights()[name], weight)


def test_resuming_under_a_limit_gives_the_weights_of_a_run_without_one(tmp_path):
    project = Project(tmp_path)
    text = "g (float[N, 5] x) => (float[N, 3] y) { a = MatMul(x, u)  b = MatMul(a, v)  c = Tanh(b)  y = MatMul(c, w) }"
    weights = {"u": random(5, WIDTH), "v": random(WIDTH, WIDTH) / WIDTH, "w": random(WIDTH, 3)}
    onnx.save(with_weights(text, **weights), tmp_path / "model.onnx")
    common = ["train.optimizer.type=adam", "train.checkpoint.every=3"]
    project.train(*common, "train.steps=6", f"output={tmp_path / 'free'}")
    project.train(*common, "train.steps=3", "memory_limit=1MiB")
    project.train(*common, "train.steps=6", "memory_limit=1MiB", "--resume")
    for name, weight in weights_of(tmp_path / "free" / "model.onnx").items():
        np.testing.assert_array_equal(weights_of(project.output / "model.onnx")[name], weight)


CAPPED = """
import resource, sys
import numpy as np
import tenon

used = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmData"))
resource.setrlimit(resource.RLIMIT_DATA, (used * 1024 + (64 << 20),) * 2)
loss = {"type": "mse", "output": "y", "target": "t"}
session = tenon.TrainingSession(sys.argv[1], loss=loss, optimizer="adam", threads=1, memory_limit=sys.argv[2] or None)
for _ in range(2):
    session.step({"h0": np.ones((16, 1024), "f"), "t": np.ones((16, 1024), "f")})
session.save(sys.argv[1] + ".trained")
"""


@pytest.mark.unsanitized("the sanitizer cannot start under a limit on memory")
def test_a_model_trains_and_is_saved_under_a_cap_that_its_weights_exceed(tmp_path):
    file = tmp_path / "model.onnx"
    onnx.save(layers(18, width=1024), file)

    def train(limit):
        environment = os.environ | {"PYTHONPATH": str(BUILD / "python")}
        return subprocess.run(
            [sys.executable, "-c", CAPPED, file, limit], env=environment, capture_output=True, text=True
        )

    assert "out of memory" in train("").stderr
    done = train("16MiB")
    assert done.returncode == 0, done.stderr
    assert not np.array_equal(weights_of(f"{file}.trained")["w0"], weights_of(file)["w0"])


def test_a_folder_without_room_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    with pytest.raises(tenon.Error, match="cannot keep .* in '.*absent'.*set TMPDIR"):
        tenon.TrainingSession(layers(1), loss=MSE, optimizer="sgd", memory_limit="1MiB")


@pytest.mark.parametrize("limit", ["lots", "-1GiB", "0", "2Gi", "1e30GB", "nan"])
def test_a_limit_that_is_no_size_is_refused(limit):
    with pytest.raises(tenon.Error, match="memory_limit.*expected a size"):
        tenon.InferenceSession(layers(1), memory_limit=limit)


def least_for_inference(model, rows, **options):
    feeds = {"h0": random(rows, WIDTH)}
    return in_kib(
        least_limit(lambda limit: tenon.InferenceSession(model, memory_limit=limit, **options).run(None, feeds))
    )


@pytest.mark.unsanitized("OpenCL's driver is slow there")
def test_the_model_s_own_phases_decide_what_a_device_holds():
    """The first weight is used again at the end. Within one phase it stays on the device meanwhile."""

    def model(phases):
        names = ["a", "b", "c", "a"]
        nodes = [f"h{i + 1} = MatMul <__execution_phase = {phases[i]}> (h{i}, {names[i]})" for i in range(4)]
        text = f"g (float[N, {WIDTH}] h0) => (float[N, {WIDTH}] h4) {{ {' '.join(nodes)} }}"
        return with_weights(text, **{name: random(WIDTH, WIDTH) for name in "abc"})

    assert 100 <= least_for_inference(model([0, 1, 2, 3]), 1, device="opencl") < 200
    assert least_for_inference(model([0, 0, 0, 0]), 1, device="opencl") >= 200


def test_an_output_s_location_decides_whether_it_is_inside_the_limit():
    def model(location):
        """Eight values that are made at the start are all needed at the end."""
        made = [f"v{i} = MatMul <__output_tensor_location = [{location}]> (h0, w{i})" for i in range(8)]
        summed = [f"s{i + 1} = MatMul <__output_tensor_location = [{location}]> (v{i}, s{i})" for i in range(8)]
        text = f"g (float[N, {WIDTH}] h0) => (float[N, {WIDTH}] s8) {{ {' '.join(made + summed)} }}"
        return with_weights(text, s0=random(WIDTH, WIDTH), **{f"w{i}": random(WIDTH, WIDTH) for i in range(8)})

    assert least_for_inference(model(0), WIDTH) >= 800
    assert least_for_inference(model(1), WIDTH) < 400


@pytest.mark.parametrize("mode", ["input_channels", "reducing_dim", "output_channels"])
def test_a_serialized_product_has_the_same_values_and_gradients(mode):
    annotation = f'<__serialize_matmul_mode = "{mode}", __serialize_matmul_factor = 3>'
    model = layers(2, annotation=lambda i: annotation)
    plain = onnx.ModelProto.FromString(model.SerializeToString())
    for node in plain.graph.node:
        del node.attribute[:]
    sessions = [tenon.TrainingSession(each, loss=MSE, optimizer={"type": "sgd", "lr": 0.1}) for each in (model, plain)]
    assert_same_training(*sessions, [batch_of(7), batch_of(2)])


@pytest.mark.unsanitized("OpenCL's driver is slow there")
@pytest.mark.parametrize("mode", ["reducing_dim", "output_channels"])
def test_a_serialized_product_brings_its_weight_in_by_parts(mode):
    def model(factor):
        annotation = f'<__serialize_matmul_mode = "{mode}", __serialize_matmul_factor = {factor}>'
        text = f"g (float[N, {WIDTH}] h0) => (float[N, 1024] y) {{ y = MatMul {annotation} (h0, w) }}"
        return with_weights(text, w=random(WIDTH, 1024))

    assert least_for_inference(model(1), 1, device="opencl") >= 640
    assert least_for_inference(model(4), 1, device="opencl") < 200


@pytest.mark.parametrize("priority, order", [(0.0, ["Sin", "Cos"]), (1.0, ["Cos", "Sin"])])
def test_a_higher_priority_runs_earlier(tmp_path, priority, order):
    model = parse(
        f"g (float[9] x) => (float[9] a, float[9] b) {{ a = Sin(x)  b = Cos <__schedule_priority = {priority}> (x) }}"
    )
    onnx.save(model, tmp_path / "model.onnx")
    cli(
        "bench",
        tmp_path / "model.onnx",
        "--seconds",
        0.01,
        "--set=optimize=false",
        "--profile",
        tmp_path / "trace.json",
    )
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events[:2]] == order
