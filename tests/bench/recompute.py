"""Measures what `recompute: auto` does to a training step of a 12-layer transformer: its memory and its time."""

import json
import subprocess
import tempfile
import warnings
from pathlib import Path

import networks
import numpy as np
import torch

TENON = Path(__file__).resolve().parents[2] / "build/bin/tenon"
SESSION = """model: model.onnx
data: {train: batch.npz}
train: {loss: {type: cross_entropy, output: y, target: label}, optimizer: {type: sgd}}
"""


def bench(folder, batch, mode):
    np.savez(folder / "batch.npz", x=np.zeros((batch, 128), np.int64), label=np.zeros(batch, np.int64))
    command = [TENON, "bench", folder / "session.yaml", "--set", f"train.recompute={mode}", "--json"]
    return json.loads(subprocess.check_output(command))


def main():
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        folder = Path(scratch)
        network = networks.Encoder(vocabulary=1000, width=128, heads=4, depth=12, classes=10)
        names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch"}}}
        torch.onnx.export(network, (torch.randint(1000, (2, 128)),), folder / "model.onnx", dynamo=False, **names)
        (folder / "session.yaml").write_text(SESSION)
        for mode in ("none", "auto"):
            # What a second 16 samples add to the process's peak is their activations.
            half, whole = bench(folder, 16, mode), bench(folder, 32, mode)
            activations = 2 * (whole["peak_memory_mib"] - half["peak_memory_mib"])
            print(f"{mode}: {activations:.0f} MiB of activations, {whole['median_ms']:.0f} ms a step")


if __name__ == "__main__":
    main()
