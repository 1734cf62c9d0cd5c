import signal
import subprocess
import time

import numpy as np
import pytest
import safetensors.numpy

from support import random
from support.command import TENON
from support.training import WITH_DROPOUT, Project

SETTINGS = (
    "data.shuffle=true",
    "train.optimizer={type: adamw, lr: 0.01}",
    "train.schedule={type: cosine, warmup_steps: 5}",
    "train.accumulate=2",
    "train.best=val_loss",
)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, WITH_DROPOUT)


def outcome(project):
    models = [(project.output / name).read_bytes() for name in ("model.onnx", "best.onnx")]
    return models, [project.logged(key) for key in ("step", "loss", "val_loss")]


def undisturbed(project, *more):
    project.train(*SETTINGS, *more)
    result = outcome(project)
    project.output.rename(project.folder / "undisturbed")
    return result


def start_until(project, logged_bytes, *more):
    """Starts a run, and returns when it has logged that much."""
    command = ["env", "--default-signal", TENON, *project.arguments("train", *SETTINGS, *more)]
    process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    log = project.output / "metrics.jsonl"
    while process.poll() is None and not (log.exists() and log.stat().st_size >= logged_bytes):
        time.sleep(0.0002)
    return process


def test_killed_at_random_moments(project):
    more = "train.steps=1500", "train.checkpoint.every=7"
    expected = undisturbed(project, *more)
    size = (project.folder / "undisturbed/metrics.jsonl").stat().st_size
    kills = 0
    for share in [0, *sorted(random(12, low=0, high=0.9))]:
        process = start_until(project, share * size, "--resume", *more)
        time.sleep(float(random(low=0, high=0.002)))
        process.kill()
        kills += process.wait() == -signal.SIGKILL
    project.train(*SETTINGS, "--resume", *more)
    assert kills > 0 and outcome(project) == expected
    assert not list(project.output.rglob("*.partial"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGXCPU])
def test_a_signal_writes_a_checkpoint_first(project, number):
    endless = "train.steps=1000000000", "train.schedule=constant", "train.validate_every=1"
    process = start_until(project, 2000, *endless)
    assert "another run" in project.train(status=1).stderr
    process.send_signal(number)
    assert process.wait() == 128 + number
    step = len(project.logged("loss"))
    assert project.checkpoints() == [step]

    finite = *endless, f"train.steps={step + 5}"
    project.train(*SETTINGS, *finite, "--resume")
    resumed = outcome(project)
    assert undisturbed(project, *finite) == resumed


def test_only_the_newest_are_kept_and_others_can_read_them(project):
    project.train("train.steps=23", "train.checkpoint={every: 5, keep: 3}")
    assert project.checkpoints() == [15, 20, 23]
    with safetensors.safe_open(project.output / "checkpoints/step-23.safetensors", "np") as file:
        assert file.metadata()["tenon_checkpoint"] == "1" and file.metadata()["step"] == "23"
        assert (5, 3) in [file.get_tensor(name).shape for name in file.keys()]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-1],
        lambda content: b"",
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
        lambda content: content.replace(b'"step": "20"', b'"step": "12"'),
    ],
    ids=["cut", "empty", "a bit", "position"],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(project, damage):
    more = "train.steps=20", "train.checkpoint.every=8"
    project.train(*SETTINGS, *more)
    expected = outcome(project)
    newest = project.output / "checkpoints/step-20.safetensors"
    newest.write_bytes(damage(newest.read_bytes()))
    message = project.train(*SETTINGS, *more, "--resume").stderr
    assert "step-20.safetensors is damaged" in message and "after step 16" in message
    assert outcome(project) == expected


def test_a_later_format_is_refused_and_left_alone(project):
    project.train()
    file = project.output / "checkpoints/step-6.safetensors"
    safetensors.numpy.save_file({"w": np.zeros(1)}, file, {"tenon_checkpoint": "2"})
    assert "format 2" in project.train("--resume", status=1).stderr
    assert project.checkpoints() == [6]


@pytest.mark.parametrize("change", ["data.batch_size=5", "seed=3", "train.optimizer.type=adam", "train.steps=2"])
def test_resuming_another_run_is_refused(project, change):
    project.train()
    assert "cannot resume" in project.train("--resume", change, status=1).stderr
    assert len(project.logged("loss")) == 6


@pytest.mark.parametrize(("key", "name"), [("train", "x"), ("train", "label"), ("validation", "x")])
def test_resuming_on_other_data_warns(project, key, name):
    project.train()
    assert "differs" not in project.train("--resume", "train.epochs=2").stderr
    arrays = dict(np.load(project.folder / f"{key}.npz"))
    arrays[name][-1] = (arrays[name][-1] + 1) % 3
    np.savez(project.folder / f"{key}.npz", **arrays)
    message = project.train("--resume", "train.epochs=3").stderr
    assert f"the data differs from that of the checkpoint: '{name}' in data.{key}\n" in message
    assert len(project.logged("loss")) == 18


def test_a_full_disk_loses_no_checkpoint(project):
    project.train("train.steps=1", "data.validation=")
    limit = (project.output / "checkpoints/step-1.safetensors").stat().st_size - 1
    arguments = project.arguments("train", "train.steps=2", "data.validation=", "--resume")
    done = subprocess.run(["prlimit", f"--fsize={limit}", TENON, *arguments], capture_output=True, text=True)
    assert done.returncode == 1 and "cannot write" in done.stderr and "step-2.safetensors" in done.stderr
    assert [file.name for file in (project.output / "checkpoints").iterdir()] == ["step-1.safetensors"]
    assert "after step 1" in project.train("train.steps=2", "--resume").stderr
