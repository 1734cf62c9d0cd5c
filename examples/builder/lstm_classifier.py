"""Builds a classifier from the fused LSTM, a called subgraph and Nll, trains it and saves it.

It learns whether the first half of a sequence has a greater sum than the second.
"""

import sys

import numpy as np
from numpy.typing import NDArray

import tenon

LENGTH, HIDDEN, CLASSES, BATCH_SIZE = 8, 16, 2, 64
random = np.random.default_rng(0)


def normal(*shape: int, deviation: float) -> NDArray[np.float32]:
    return random.normal(0, deviation, shape).astype(np.float32)


def build() -> tenon.Builder:
    b = tenon.Builder(name="lstm_classifier")
    x = b.input("x", np.float32, [LENGTH, "batch", 1])
    label = b.input("label", np.int32, ["batch"])

    gates = b.weight("gates", normal(4, 1 + HIDDEN, HIDDEN, deviation=0.2))
    bias = b.weight("bias", np.zeros((4, HIDDEN), np.float32))
    last = b.domain("ai.graphcore").LSTM(x, gates, bias, output_full_sequence=False)

    head = b.subgraph("head")
    with b.name_scope("head"):
        features = head.input("features")
        weight = head.weight("weight", normal(HIDDEN, CLASSES, deviation=0.2))
        head.output(head.Softmax(head.MatMul(features, weight)))

    scores = b.Call(last, callee=head, outputs="scores")
    b.output(scores)
    b.output(b.Nll(scores, label, reduction="Mean", outputs="loss"))
    return b


def main(path: str = "lstm_classifier.onnx") -> None:
    session = tenon.TrainingSession(build(), loss={"output": "loss"}, optimizer={"type": "adam", "lr": 0.02})
    for step in range(1, 1001):
        x = normal(LENGTH, BATCH_SIZE, 1, deviation=1)
        first, second = np.split(x[..., 0], 2)
        loss = session.step({"x": x, "label": (first.sum(0) > second.sum(0)).astype(np.int32)})
        if step % 200 == 0:
            print(f"step {step}: loss {loss:.3f}")
    session.save(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
