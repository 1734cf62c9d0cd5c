"""Measures the CPU time from a large graph's file to its first result, and to its first training step."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import onnx

from support.large_graphs import GRAPHS

# isort: split
import tenon

X = np.ones((1, 2), np.float32)
TRAINING = {"loss": {"type": "mse", "output": "y", "target": "t"}, "optimizer": "sgd"}


def forward(file):
    tenon.InferenceSession(file, threads=1).run(None, {"x": X})


def backward(file):
    tenon.TrainingSession(file, threads=1, **TRAINING).step({"x": X, "t": X})


def seconds(work, file):
    """Includes freeing the session."""
    start = time.process_time()
    work(file)
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", default=list(GRAPHS))
    parser.add_argument("--nodes", nargs="+", type=int, default=[10_000, 100_000])
    options = parser.parse_args()
    print(f"seconds for {options.nodes} nodes, forward and then with the backward pass")
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder) / f"{count}.onnx" for count in options.nodes]
        for name in options.graphs:
            for count, file in zip(options.nodes, files, strict=True):
                onnx.save(GRAPHS[name](count), file)
            times = (f"{seconds(work, file):8.2f}" for work in (forward, backward) for file in files)
            print(f"{name:12}", *times, flush=True)


if __name__ == "__main__":
    main()
