"""What each release wrote still opens. A folder is named for a release or its pack interface, and never changes."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import tenon
from support import Text, assert_close, cli, random
from support.tables import read_csv
from support.training import weights_of

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/session.yaml"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def inputs(release):
    return {name: array for name, array in np.load(release / "train.npz").items() if name != "label"}


def test_a_checkpoint_resumes_to_what_an_undisturbed_run_gives(release, tmp_path):
    shutil.copytree(release, tmp_path, dirs_exist_ok=True)
    assert (
        "resuming after step 3" in cli("train", "session.yaml", "--resume", "--set=train.steps=7", cwd=tmp_path).stderr
    )
    cli("train", "session.yaml", "--set=train.steps=7", "--set=output=fresh", cwd=tmp_path)

    def outcome(folder):
        losses = [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
        return [np.float32(losses), *weights_of(folder / "model.onnx").values()]

    assert_close(outcome(tmp_path / "out"), outcome(tmp_path / "fresh"))


def test_a_saved_model_runs(release):
    runtimes = (runtime.InferenceSession(release / "out/model.onnx") for runtime in (tenon, onnxruntime))
    assert_close(*(session.run(None, inputs(release)) for session in runtimes))


def test_a_gradient_graph_runs(release):
    names, dy = ["x", "filters", "gain", "w", "r", "table"], random(8, 3)
    today = Text(onnx.load(release / "model.onnx"), **inputs(release))
    today.check_gradient(names)
    stored = tenon.InferenceSession(release / "gradient.onnx")
    found = stored.run([f"{name}.grad" for name in names], inputs(release) | {"y.grad": dy})
    assert_close(found, today.gradients(dy, wrt=names))


def test_a_tuned_run_predicts_and_resumes(release, tmp_path):
    if not (release / "tuned").exists():
        pytest.skip("this release had no tables and no adapters")
    shutil.copytree(release / "tuned", tmp_path, dirs_exist_ok=True)
    x = {"x": random(5, 2)}
    adapted = tenon.InferenceSession(tmp_path / "model.onnx", adapter=tmp_path / "out/adapter")
    assert_close(adapted.run(None, x), onnxruntime.InferenceSession(tmp_path / "out/model.onnx").run(None, x))

    cli("run", "tune.yaml", "-i", "table.csv", "-o", "today.csv", cwd=tmp_path)
    then, today = (read_csv((tmp_path / name).read_text()) for name in ("predictions.csv", "today.csv"))
    for old, new in zip(then, today, strict=True):
        assert new["kind"] == old["kind"]
        assert float(new["kind_probability"]) == pytest.approx(float(old["kind_probability"]), abs=1e-5)

    assert "resuming after step 3" in cli("train", "tune.yaml", "--resume", "--set=train.steps=7", cwd=tmp_path).stderr
    cli("train", "tune.yaml", "--set=train.steps=7", "--set=output=fresh", cwd=tmp_path)
    assert_close(*(list(weights_of(tmp_path / folder / "model.onnx").values()) for folder in ("out", "fresh")))
