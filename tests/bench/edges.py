"""Measures how a training step of a graph network grows with its edges, on 50,000 nodes."""

import json
import subprocess
import tempfile
import warnings
from pathlib import Path

import networks
import numpy as np
import torch
from recompute import SESSION, TENON

NODES, WIDTH = 50_000, 64


def main():
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        folder, x = Path(scratch), torch.randn(NODES, WIDTH)
        np.savez(folder / "batch.npz", x=x.numpy(), label=np.zeros(NODES, np.int64))
        (folder / "session.yaml").write_text(SESSION)
        for millions in (1, 2, 4, 8):
            network = networks.Gcn(NODES, millions * 1_000_000, WIDTH, 16)
            torch.onnx.export(network, (x,), folder / "model.onnx", dynamo=False, input_names=["x"], output_names=["y"])
            result = json.loads(subprocess.check_output([TENON, "bench", folder / "session.yaml", "--json"]))
            print(f"{millions} million edges: {result['median_ms']:.0f} ms a step")


if __name__ == "__main__":
    main()
