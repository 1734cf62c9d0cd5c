"""What is measured: each workload is a PyTorch network and a maker of inputs for it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import drawn
import networks
import torch
from torch import Tensor, nn, randint, randn

Tensors = dict[str, Tensor]

CROSS_ENTROPY = {"type": "cross_entropy", "output": "logits", "target": "label"}
CTC = {
    "type": "ctc",
    "output": "logits",
    "target": "label",
    "input_lengths": "input_lengths",
    "target_lengths": "target_lengths",
    "blank": 0,
}
ADAM = {"type": "adam", "lr": 1e-3}


@dataclass(frozen=True)
class Workload:
    """Inference by default; forward and gradient with `wrt`; a training step with `loss`."""

    name: str
    network: Callable[[], nn.Module]
    inputs: Callable[[int], Tensors]  # the n-th input set; in training, the network takes "x" alone
    outputs: tuple[str, ...] = ("y",)
    wrt: str | None = None
    loss: dict[str, Any] | None = None
    optimizer: dict[str, Any] = field(default_factory=lambda: ADAM)
    sets: int = 3
    dynamic_axes: dict[str, dict[int, str]] | None = None
    standard: Callable[[], nn.Module] | None = None  # exports as standard ONNX, where `network` does not
    compiles: bool = True  # whether torch.compile can trace the part that matters
    tolerance: float = 1e-4  # a share of each output's largest value, or of each loss

    def build(self) -> nn.Module:
        torch.manual_seed(0)
        network = self.network()
        for layer in network.modules():
            # An exporter merges equal weights, and a runtime may skip a scale of one.
            if isinstance(layer, (nn.BatchNorm2d, nn.LayerNorm)):
                for values in layer.state_dict().values():
                    if values.is_floating_point():
                        values += 0.2 * torch.rand_like(values) - 0.1
        return network.train(self.loss is not None)


def _normal(**shapes: tuple[int, ...]) -> Callable[[int], Tensors]:
    return lambda _: {name: randn(shape) for name, shape in shapes.items()}


def _labelled(batch: int, *shape: int, classes: int = 10) -> Callable[[int], Tensors]:
    return lambda _: {"x": randn(batch, *shape), "label": randint(classes, (batch,))}


def _transcripts(batch: int, time: int, length: int, classes: int) -> Tensors:
    return {
        "label": randint(1, classes, (batch, length)),
        "input_lengths": torch.full((batch,), time),
        "target_lengths": torch.full((batch,), length),
    }


def _edges(_: int) -> Tensors:
    """Unsorted edges that reach every row, since runtimes differ on the maximum of nothing."""
    index = torch.cat([torch.arange(100_000), randint(100_000, (900_000,))])
    return {"values": randn(1_000_000, 32), "index": index[torch.randperm(1_000_000), None]}


def _sequence(name: str, cell: type[nn.LSTM | nn.GRU], time: int, batch: int, width: int, **more: Any) -> Workload:
    return Workload(
        f"rnn/{name}-t{time}-b{batch}-h{width}",
        lambda: networks.Sequence(cell(width, width, **more)),
        _normal(x=(time, batch, width)),
        compiles=False,
    )


def _scatter(reduction: str) -> Workload:
    return Workload(
        f"sparse/scatter-{reduction}",
        partial(networks.Scatter, 100_000, reduction),
        _edges,
        sets=2,
        standard=partial(networks.Scatter, 100_000, reduction, standard=True),
    )


def _drawn(name: str, network: Callable[[], nn.Module], x: Callable[[], Tensor], training: bool) -> Workload:
    compiles = not any(cell in name for cell in ("lstm", "gru"))
    if not training:
        return Workload(f"drawn/{name}", network, lambda _: {"x": x()}, compiles=compiles)

    def labelled(_: int) -> Tensors:
        batch = x()
        return {"x": batch, "label": randint(drawn.CLASSES, batch.shape[:1])}

    optimizer = {"type": "adam", "lr": 1e-4}
    return _training(f"drawn-train/{name}", network, labelled, optimizer=optimizer, compiles=compiles, tolerance=2e-3)


_training = partial(Workload, outputs=("logits",), loss=CROSS_ENTROPY, sets=8, tolerance=5e-4)
_encoder = partial(networks.Encoder, vocabulary=30522, width=384, heads=12, depth=6)
_STATE = (1, 1, 128)

WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload(
            "rnn/lstm-stream-h128",
            partial(networks.StreamingLstm, 128),
            _normal(x=_STATE, h=_STATE, c=_STATE),
            outputs=("next_h", "next_c"),
            compiles=False,
        ),
        Workload(
            "rnn/gru-stream-h128",
            partial(networks.StreamingGru, 128),
            _normal(x=_STATE, h=_STATE),
            outputs=("next_h",),
            compiles=False,
        ),
        _sequence("lstm", nn.LSTM, 100, 1, 256),
        _sequence("gru", nn.GRU, 100, 1, 256),
        _sequence("bilstm", nn.LSTM, 50, 16, 256, bidirectional=True),
        _sequence("lstm", nn.LSTM, 100, 64, 512),
        _sequence("gru", nn.GRU, 100, 64, 512),
        Workload(
            "rnn/lstm-ragged-b32-h256",
            lambda: networks.RaggedSequence(nn.LSTM(256, 256)),
            lambda _: {"x": randn(100, 32, 256), "lengths": torch.arange(100, 4, -3)},
            compiles=False,
        ),
        _training(
            "rnn-train/lstm-rows", partial(networks.RowClassifier, nn.LSTM), _labelled(64, 28, 28), compiles=False
        ),
        _training("rnn-train/gru-rows", partial(networks.RowClassifier, nn.GRU), _labelled(64, 28, 28), compiles=False),
        _training(
            "rnn-train/char-lstm",
            partial(networks.CharModel, 96, 256),
            lambda _: {"x": randint(96, (32, 64)), "label": randint(96, (32, 64))},
            compiles=False,
        ),
        _training(
            "rnn-train/bilstm-ctc",
            partial(networks.Transcriber, 40, 128, 32),
            lambda _: {"x": randn(16, 100, 40), **_transcripts(16, 100, 20, 32)},
            loss=CTC,
            compiles=False,
        ),
        Workload(
            "losses/ctc",
            networks.CtcLoss,
            lambda _: {"logits": randn(200, 32, 32), **_transcripts(32, 200, 40, 32)},
            outputs=("loss",),
            wrt="logits",
            compiles=False,
            tolerance=2e-3,
        ),
        Workload(
            "losses/cross-entropy-32k",
            networks.CrossEntropy,
            lambda _: {"logits": 3 * randn(512, 32000), "label": randint(32000, (512,))},
            outputs=("loss",),
            wrt="logits",
            sets=2,
        ),
        _scatter("sum"),
        _scatter("max"),
        _training(
            "sparse/gcn-train",
            partial(networks.Gcn, 50_000, 1_000_000, 64, 16),
            _labelled(50_000, 64, classes=16),
            optimizer={"type": "adam", "lr": 0.1},
            sets=2,
            compiles=False,
        ),
        _training(
            "sparse/embedding-train",
            partial(networks.BagClassifier, 1_000_000, 32, 10),
            lambda _: {"x": randint(1_000_000, (1024, 16)), "label": randint(10, (1024,))},
            optimizer={"type": "adagrad", "lr": 0.01},
            sets=32,
            compiles=False,
        ),
        Workload("models/resnet18", networks.resnet18, _normal(x=(1, 3, 224, 224))),
        Workload("models/mobilenet-v2", networks.mobilenet_v2, _normal(x=(1, 3, 224, 224))),
        Workload("models/encoder-s128", _encoder, lambda _: {"x": randint(30522, (1, 128))}),
        Workload(
            "models/encoder-varying",
            _encoder,
            lambda n: {"x": randint(30522, (1, 8 + (n * 7 % 16) * 8 - n % 7))},
            sets=16,
            dynamic_axes={"x": {1: "time"}, "y": {1: "time"}},
        ),
        Workload("models/tiny-mlp", partial(networks.mlp, 16, 64, 64, 4), _normal(x=(1, 16))),
        _training("models-train/mlp", partial(networks.mlp, 784, 512, 256, 10), _labelled(128, 784)),
        _training(
            "models-train/cnn", networks.small_cnn, _labelled(64, 1, 28, 28), optimizer={"type": "adam", "lr": 1e-4}
        ),
        _training(
            "models-train/transformer",
            partial(networks.Encoder, vocabulary=1000, width=128, heads=4, depth=2, classes=10),
            lambda _: {"x": randint(1000, (16, 64)), "label": randint(10, (16,))},
        ),
        *(_drawn(*one, training) for training in (False, True) for one in drawn.networks(training)),
    ]
}
