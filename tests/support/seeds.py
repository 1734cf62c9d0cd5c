"""Keeps what the tests make as the fuzzers' first inputs, in a folder for each fuzzer."""

import hashlib

import numpy as np
import onnx

from support.ops import Case

MOST_BYTES = 8192
MODELS_PER_TEST = 2
FUZZERS = {".json": "tokenizer", ".onnx": "model", ".onnxtxt": "model", ".yaml": "session", ".safetensors": "arrays"}
FUZZERS |= dict.fromkeys(["", ".npy", ".npz", ".pb", ".idx", ".gz"], "arrays")


def _keep(folder, content):
    if len(content) <= MOST_BYTES:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / hashlib.sha1(content).hexdigest()).write_bytes(content)


def _with_inputs(case):
    """In the form that tests/fuzz/model.hpp describes."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    for name, value in case.feed.items():
        if isinstance(value, np.ndarray) and value.nbytes <= MOST_BYTES:
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
            model.graph.initializer[-1].doc_string = "fed"
    return model.SerializeToString()


def keep_models(folder, monkeypatch):
    """Keeps the first models that a test runs."""
    kept, run = set(), Case.run

    def keep_and_run(case, **options):
        if len(kept) < MODELS_PER_TEST and case not in kept:
            kept.add(case)
            _keep(folder / "model", _with_inputs(case))
        return run(case, **options)

    monkeypatch.setattr(Case, "run", keep_and_run)


def keep_files(folder, written):
    for file in written.rglob("*"):
        if file.suffix in FUZZERS and file.is_file() and file.stat().st_size <= MOST_BYTES:
            fuzzer = "checkpoint" if file.parent.name == "checkpoints" else FUZZERS[file.suffix]
            _keep(folder / fuzzer, file.read_bytes())
