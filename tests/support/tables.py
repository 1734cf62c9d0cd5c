"""Session files over tables, and the arrays that a model gets from them."""

import csv
import io
import json

import numpy as np
import onnx
import yaml

from support.command import cli
from support.training import with_weights


def write_csv(file, rows, **dialect):
    with open(file, "w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, **dialect).writerows(rows)


def read_csv(text, **dialect):
    return list(csv.DictReader(io.StringIO(text), **dialect))


class TableProject:
    """A folder with model.onnx and session.yaml. `data` has the keys under `data:`."""

    def __init__(self, folder, text, data, train=None, **weights):
        self.folder, self.file, self.output = folder, folder / "session.yaml", folder / "out"
        onnx.save(with_weights(text, **weights), folder / "model.onnx")
        settings = {"model": "model.onnx", "threads": 2, "data": data, "train": train, "output": "out"}
        self.file.write_text(yaml.safe_dump(settings, sort_keys=False))

    def __call__(self, command, *more, **options):
        """Of `more`, each "KEY=VALUE" goes to --set."""
        words = [f"--set={each}" if "=" in str(each) else each for each in more]
        return cli(command, self.file, *words, cwd=self.folder, **options)

    def logged(self, key, output="out"):
        lines = (self.folder / output / "metrics.jsonl").read_text().splitlines()
        return [record[key] for record in map(json.loads, lines) if key in record]


class Echo(TableProject):
    """Its model returns its inputs, which are given as {name: "float[N, 2]"}."""

    def __init__(self, folder, inputs, **data):
        declared = ", ".join(f"{kind} {name}" for name, kind in inputs.items())
        returned = ", ".join(f"{kind} {name}_out" for name, kind in inputs.items())
        nodes = " ".join(f"{name}_out = Identity({name})" for name in inputs)
        super().__init__(folder, f"g ({declared}) => ({returned}) {{ {nodes} }}", data)

    def arrays(self, table, *more):
        self("run", "-i", table, "-o", "echo.npz", *more)
        with np.load(self.folder / "echo.npz") as arrays:
            return {name.removesuffix("_out"): array for name, array in arrays.items()}

    def error(self, table, *more):
        return self("run", "-i", table, *more, status=1).stderr
