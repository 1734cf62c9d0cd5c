"""Trains 24 layers of 2048 x 2048 weights with Adam, with and without a memory limit of 256 MiB.

python tests/bench/memory_limit.py [DEVICE [STEPS]]
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

ROOT = Path(__file__).resolve().parents[2]
LAYERS, WIDTH, BATCH = 24, 2048, 256


def write_project(folder):
    chance = np.random.default_rng(0)
    nodes = " ".join(f"p{i} = MatMul(x{i}, w{i})  x{i + 1} = Tanh(p{i})" for i in range(LAYERS))
    signature = f"(float[N, {WIDTH}] x0) => (float[N, {WIDTH}] x{LAYERS})"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {signature} {{ {nodes} }}')
    for i in range(LAYERS):
        weight = chance.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{i}"))
    onnx.save(model, folder / "model.onnx")
    x, y = chance.standard_normal((2, BATCH, WIDTH), np.float32)
    np.savez(folder / "train.npz", x0=x, y=y)
    train = {"loss": {"type": "mse", "output": f"x{LAYERS}", "target": "y"}, "optimizer": {"type": "adam", "lr": 1e-4}}
    (folder / "run.yaml").write_text(
        json.dumps({"model": "model.onnx", "data": {"train": "train.npz"}, "train": train})
    )


def train(folder, *settings):
    """The losses, and the median seconds of a step after the first."""
    with tempfile.TemporaryDirectory(dir=folder) as output:
        options = [f"--set={each}" for each in (*settings, f"output={output}")]
        subprocess.run([ROOT / "build/bin/tenon", "train", folder / "run.yaml", *options], check=True)
        steps = [json.loads(line) for line in (Path(output) / "metrics.jsonl").read_text().splitlines()]
    return [step["loss"] for step in steps], BATCH / statistics.median(step["samples_per_second"] for step in steps[1:])


def main(device="cpu", steps=8):
    with tempfile.TemporaryDirectory() as scratch:
        write_project(Path(scratch))
        settings = f"device={device}", f"train.steps={steps}"
        (losses, free), (limited_losses, limited) = (
            train(Path(scratch), *settings, *more) for more in ([], ["memory_limit=256MiB"])
        )
    verdict = "the same losses" if losses == limited_losses else f"OTHER LOSSES: {losses}, {limited_losses}"
    print(f"{free:.2f} s a step, and {limited:.2f} s under the limit: {limited / free - 1:+.0%}; {verdict}")


if __name__ == "__main__":
    main(*sys.argv[1:])
