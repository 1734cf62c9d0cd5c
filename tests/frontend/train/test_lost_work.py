"""Whatever ends a run, the steps that it has done are kept, and nothing is saved that is not finite."""

import os
import signal
import subprocess

import numpy as np
import onnx
import pytest
import safetensors.numpy

import tenon
from support import assert_close, random
from support.command import TENON
from support.mpi import wait_until
from support.training import CROSS_ENTROPY, Project, cut, reference_sgd, samples, weights_of, with_weights

ENDLESS = "train.steps=1000000000", "data.validation="
LAYOUTS = {"alone": [], "replicas": ["replicas=2"], "sharded": ["replicas=2", "train.shard_optimizer=true"]}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def assert_one_undisturbed_epoch(project):
    losses, weights = reference_sgd(project.weights, [[batch] for batch in cut(project.samples, 4)], [0.1] * 6)
    assert project.logged("loss") == pytest.approx(losses, rel=1e-4)
    assert_close(weights_of(project.output / "model.onnx")["w"], weights["w"], 1e-4)
    assert project.logged("epoch") == [1]


@pytest.fixture
def start(project):
    """Gives a function that starts an endless run, and returns once it has logged a step."""
    processes = []

    def under_way(*settings, launcher=()):
        command = [*launcher, TENON, *project.arguments("train", *ENDLESS, *settings)]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=project.folder)
        processes.append(process)
        wait_until(lambda: process.poll() is not None or logged_bytes(project) > 0)
        return process

    yield under_way
    for process in processes:
        process.kill()


def logged_bytes(project):
    log = project.output / "metrics.jsonl"
    return log.stat().st_size if log.exists() else 0


def goes_on(project, process):
    enough = logged_bytes(project) + 2000
    wait_until(lambda: process.poll() is not None or logged_bytes(project) > enough)
    return process.poll() is None


@each_layout
@pytest.mark.parametrize(("key", "sample", "steps"), [("validation", 0, 6), ("validation", 7, 6), ("train", 15, 3)])
def test_a_bad_label(project, layout, key, sample, steps):
    file = project.folder / f"{key}.npz"
    good = dict(np.load(file))
    np.savez(file, x=good["x"], label=np.where(np.arange(len(good["x"])) == sample, 99, good["label"]))
    assert "99" in project.train(*layout, status=1, timeout=120).stderr
    assert project.checkpoints() == [steps]
    np.savez(file, **good)
    assert f"resuming after step {steps}" in project.train("--resume").stderr
    assert_one_undisturbed_epoch(project)


def test_an_error_in_pythons_fit(project):
    trainer = tenon.TrainingSession(project.model, loss=CROSS_ENTROPY, optimizer={"type": "sgd", "lr": 0.1})
    bad = project.validation | {"label": project.validation["label"] + 3}
    with pytest.raises(tenon.Error, match="data.validation"):
        trainer.fit(project.samples, bad, batch_size=4, shuffle=False, output=project.output, progress=False)
    assert "resuming after step 6" in project.train("--resume").stderr
    assert_one_undisturbed_epoch(project)


@pytest.mark.parametrize("layout", [[], ["replicas=2"]], ids=["alone", "replicas"])
def test_training_goes_on_when_stderr_loses_its_reader(project, layout):
    reader, writer = os.pipe()
    os.close(reader)
    subprocess.run([TENON, *project.arguments("train", *layout)], stderr=writer, timeout=120, check=True)
    os.close(writer)
    assert_one_undisturbed_epoch(project)


def test_progress_does_not_go_to_a_file_that_takes_the_number_of_a_closed_stream(project):
    subprocess.run(["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", TENON, *project.arguments("train")], check=True)
    assert_one_undisturbed_epoch(project)


def test_under_nohup_a_hangup_is_ignored(project, start):
    process = start(launcher=["nohup"])
    process.send_signal(signal.SIGHUP)
    assert goes_on(project, process)


CHANGES = {
    "emptied": lambda file: os.truncate(file, 0),
    "cut within a page": lambda file: os.truncate(file, file.stat().st_size - 8),
    "rewritten": lambda file: file.write_bytes(file.read_bytes()[:-4] + bytes(4)),
}


@pytest.mark.parametrize(
    ("name", "change", "more"),
    [
        *((name, change, []) for name in ("x.npy", "x.safetensors") for change in CHANGES),
        ("x.npy", "emptied", ["replicas=2"]),
        ("x.npy", "emptied", ["threads=2", "data.batch_size=20000"]),
    ],
)
def test_data_that_changes_under_a_run(project, start, name, change, more):
    data = samples(20000)
    np.save(project.folder / "x.npy", data["x"])
    safetensors.numpy.save_file({"x": data["x"]}, project.folder / "x.safetensors")
    np.save(project.folder / "label.npy", data["label"])
    process = start(f"data.train={{x: {name}, label: label.npy}}", *more)
    CHANGES[change](project.folder / name)
    message = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and f"{name} was changed while it was in use" in message
    assert project.checkpoints() == [len(project.logged("loss"))]


@pytest.mark.parametrize("whole", [False, True], ids=["replaced", "taken whole, and emptied"])
def test_changes_that_do_no_harm(project, start, whole):
    for name, array in samples(2000).items():
        np.save(project.folder / name, array)
    process = start("data.train={x: x.npy, label: label.npy}", f"data.batch_size={'' if whole else 4}")
    np.save(project.folder / "new.npy", random(3))
    if whole:
        os.truncate(project.folder / "x.npy", 0)
    else:
        (project.folder / "new.npy").replace(project.folder / "x.npy")
    assert goes_on(project, process)


def assert_all_finite(project):
    saved = [safetensors.numpy.load_file(file) for file in project.output.glob("checkpoints/*")]
    saved += [weights_of(file) for file in project.output.glob("*.onnx")]
    assert all(np.isfinite(array).all() for arrays in saved for array in arrays.values())


def test_a_gradient_that_is_not_finite_evicts_no_checkpoint(tmp_path):
    project = Project(tmp_path, "g (float[N, 5] x) => (float[N, 3] y) { z = Gemm(x, w, b) y = Tanh(z) }")
    project.samples["x"][-1, 0] = -np.inf  # the loss stays finite
    np.savez(project.folder / "train.npz", **project.samples)
    project.train("train.checkpoint={every: 2, keep: 2}", status=1)
    assert {2, 4} <= set(project.checkpoints()) <= {2, 4, 5} and not (project.output / "model.onnx").exists()
    assert_all_finite(project)


@pytest.mark.parametrize("more", [["train.best=val_loss"], ["replicas=2"]], ids=" ".join)
@pytest.mark.parametrize(("dtype", "rate"), [("float", 1e39), ("float16", 1e7)])
def test_an_update_that_overflows_is_not_saved(project, dtype, rate, more):
    weights = {name: array.astype("float32" if dtype == "float" else dtype) for name, array in project.weights.items()}
    model = with_weights(f"g ({dtype}[N, 5] x) => ({dtype}[N, 3] y) {{ y = Gemm(x, w, b) }}", **weights)
    onnx.save(model, project.folder / "model.onnx")
    project.train("train.steps=2", "train.checkpoint.keep=1", *more)
    done = project.train("train.steps=3", f"train.optimizer.lr={rate}", "--resume", *more, status=1, timeout=120)
    assert "is not finite" in done.stderr and project.checkpoints() == [2]
    assert_all_finite(project)
