import gzip
import json

import numpy as np
import onnxruntime
import pytest
import yaml

from support import ROOT, cli

EXAMPLE = ROOT / "configs/fashion_lstm.yaml"


@pytest.mark.unsanitized("its 1,876 steps would take an hour; other tests train the same ops")
def test_the_example_reaches_86_percent_and_onnxruntime_agrees(tmp_path):
    cli("train", EXAMPLE, cwd=tmp_path)
    output = tmp_path / "runs/fashion_lstm"
    accuracy = json.loads((output / "metrics.jsonl").read_text().splitlines()[-1])["val_accuracy"]
    assert accuracy >= 0.86
    assert json.loads(cli("eval", EXAMPLE, "--json", cwd=tmp_path).stdout)["val_accuracy"] == accuracy

    files = yaml.safe_load(EXAMPLE.read_text())["data"]["validation"]
    with gzip.open(files["image"]) as images, gzip.open(files["label"]) as labels:
        image = np.frombuffer(images.read(), np.uint8, offset=16).reshape(-1, 28, 28)
        label = np.frombuffer(labels.read(), np.uint8, offset=8)
    (logits,) = onnxruntime.InferenceSession(output / "model.onnx").run(None, {"image": image})
    # Rounding may decide a near tie the other way.
    assert (logits.argmax(axis=1) == label).mean() == pytest.approx(accuracy, abs=2.5e-4)


@pytest.mark.unsanitized("as the test above")
def test_the_example_reaches_86_percent_in_bf16(tmp_path):
    cli("train", EXAMPLE, "--set", "precision=bf16", cwd=tmp_path)
    last = json.loads((tmp_path / "runs/fashion_lstm/metrics.jsonl").read_text().splitlines()[-1])
    assert last["val_accuracy"] >= 0.86


def last_record(folder):
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])


@pytest.mark.unsanitized("as the test above")
def test_the_forecast_beats_repeating_last_week(tmp_path):
    session, table = ROOT / "configs/forecast.yaml", ROOT / "configs/forecast/load.csv"
    cli("train", session, cwd=tmp_path)
    forecasts = np.loadtxt(
        cli("run", session, "-i", table, cwd=tmp_path).stdout.splitlines(), delimiter=",", skiprows=1
    )
    days = np.lib.stride_tricks.sliding_window_view(np.loadtxt(table, delimiter=",", skiprows=1, usecols=1), 24)
    held_back = np.arange(len(days) - 300, len(days))
    error = np.abs(forecasts[held_back - 168, 1:] - days[held_back]).mean()
    assert error < 0.7 * np.abs(days[held_back - 168] - days[held_back]).mean()


@pytest.mark.unsanitized("as the test above")
def test_the_shapes_are_told_apart(tmp_path):
    cli("train", ROOT / "configs/shapes.yaml", cwd=tmp_path)
    assert last_record(tmp_path / "runs/shapes")["val_accuracy"] >= 0.9


@pytest.mark.unsanitized("as the test above")
def test_lora_teaches_the_tiny_model_to_answer(tmp_path):
    cli("train", ROOT / "configs/capitals.yaml", cwd=tmp_path)
    ask = ["generate", ROOT / "configs/capitals", "--prompt", "What is the capital of Peru?"]
    assert cli(*ask, "--adapter", tmp_path / "runs/capitals/adapter").stdout.split() == ["It", "is", "Lima", "."]
    assert "It is" not in cli(*ask).stdout


def test_the_graph_network_finds_the_communities(tmp_path):
    cli("train", ROOT / "configs/graph_gcn.yaml", cwd=tmp_path)
    assert last_record(tmp_path / "runs/graph_gcn")["val_accuracy"] >= 0.9
