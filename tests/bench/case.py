"""A prepared workload as it lies in the cache. Free of PyTorch, so that other contenders never load it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Case:
    name: str
    folder: Path
    sets: int
    checked: list[int]  # the input sets whose results are compared, in the order they run
    calls_per_sample: int  # more than one where the input sets differ in cost
    flops: float  # per call, in matrix products and convolutions; 0 where those are not the work
    outputs: list[str]
    wrt: str | None
    loss: dict[str, Any] | None
    optimizer: dict[str, Any]

    @property
    def model(self) -> Path:
        return self.folder / "model.onnx"

    @property
    def standard_model(self) -> Path:
        rewritten = self.folder / "standard.onnx"
        return rewritten if rewritten.exists() else self.model

    def inputs(self, index: int) -> Arrays:
        with np.load(self.folder / f"inputs-{index}.npz") as arrays:
            return dict(arrays)

    def expected(self, call: int) -> Arrays:
        with np.load(self.folder / f"expected-{call}.npz") as arrays:
            return dict(arrays)

    def save(self) -> None:
        fields = {key: value for key, value in asdict(self).items() if key != "folder"}
        (self.folder / "case.json").write_text(json.dumps(fields))

    @staticmethod
    def load(folder: Path) -> "Case":
        return Case(folder=folder, **json.loads((folder / "case.json").read_text()))
