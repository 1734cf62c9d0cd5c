"""A small classifier with its data and session file, and the same training in NumPy."""

import json

import numpy as np
import onnx
import yaml

from support.command import cli
from support.ops import parse, random

LINEAR = "g (float[N, 5] x) => (float[N, 3] y) { y = Gemm(x, w, b) }"
WITH_DROPOUT = """g (float[N, 5] x) => (float[N, 3] y) <float ratio = {0.3}, bool on = {1}> {
    kept = Dropout(x, ratio, on)
    y = Gemm(kept, w, b)
}"""
CROSS_ENTROPY = {"type": "cross_entropy", "output": "y", "target": "label"}


def samples(count):
    x = random(count, 5)
    return {"x": x, "label": x[:, :3].argmax(axis=1)}


def with_weights(text, **weights):
    model = parse(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def weights_of(file):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(file).graph.initializer}


def reference(weights, x, label):
    """LINEAR's mean cross-entropy, its accuracy and its gradients, in float64."""
    logits = x.astype(float) @ weights["w"] + weights["b"]
    probabilities = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    slopes = (probabilities - np.eye(3)[label]) / len(x)
    loss = -np.log(probabilities[np.arange(len(x)), label]).mean()
    return loss, (logits.argmax(axis=1) == label).mean(), {"w": x.T @ slopes, "b": slopes.sum(axis=0)}


def reference_sgd(weights, steps, rates):
    """Each step is a list of batches. Returns the losses and the final weights."""
    losses = []
    for batches, rate in zip(steps, rates, strict=True):
        results = [reference(weights, **batch) for batch in batches]
        losses.append(np.mean([loss for loss, _, _ in results]))
        weights = {k: w - rate * np.mean([grads[k] for _, _, grads in results], axis=0) for k, w in weights.items()}
    return losses, weights


def cut(arrays, size):
    return [{name: array[i : i + size] for name, array in arrays.items()} for i in range(0, len(arrays["x"]), size)]


class Project:
    """A folder with model.onnx, train.npz (22 samples), validation.npz (9) and session.yaml."""

    def __init__(self, folder, text=LINEAR):
        self.folder, self.file, self.output = folder, folder / "session.yaml", folder / "out"
        self.weights = {"w": random(5, 3), "b": random(3)}
        self.model = with_weights(text, **self.weights)
        self.samples, self.validation = samples(22), samples(9)
        onnx.save(self.model, folder / "model.onnx")
        np.savez(folder / "train.npz", **self.samples)
        np.savez(folder / "validation.npz", **self.validation)
        settings = {
            "model": "model.onnx",
            "threads": 1,
            "data": {"train": "train.npz", "validation": "validation.npz", "batch_size": 4, "shuffle": False},
            "train": {"loss": CROSS_ENTROPY, "optimizer": {"type": "sgd", "lr": 0.1}, "metrics": ["accuracy"]},
            "output": "out",
        }
        self.file.write_text(yaml.safe_dump(settings, sort_keys=False))

    def arguments(self, command, *more):
        """Of `more`, each "KEY=VALUE" goes to --set."""
        return [command, self.file, *(f"--set={each}" if "=" in str(each) else each for each in more)]

    def train(self, *more, **options):
        return cli(*self.arguments("train", *more), **options)

    def logged(self, key, output=None):
        lines = ((output or self.output) / "metrics.jsonl").read_text().splitlines()
        return [record[key] for record in map(json.loads, lines) if key in record]

    def checkpoints(self):
        return sorted(int(file.stem.removeprefix("step-")) for file in self.output.glob("checkpoints/*.safetensors"))
