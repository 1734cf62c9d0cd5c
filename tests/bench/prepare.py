"""Turns a workload into an ONNX file, input sets and PyTorch's results, and caches them."""

import hashlib
import os
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from case import Case
from drawn import Block
from networks import Attention
from pytorch import make_step
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from workloads import Tensors, Workload

OPSET = 18
SOURCES = ["case.py", "drawn.py", "networks.py", "prepare.py", "pytorch.py", "workloads.py"]
# A batch that comes back shows what the steps before it learned.
CHECKED_STEPS = [0, 0, 1, 0, 1, 0]


def _arguments(workload: Workload, inputs: Tensors) -> Tensors:
    return {"x": inputs["x"]} if workload.loss else inputs


def _export(workload: Workload, network: nn.Module, inputs: Tensors, path: Path) -> None:
    if text := getattr(network, "ONNX", None):
        onnx.save(onnx.parser.parse_model(text), path)
        return
    arguments = _arguments(workload, inputs)
    # The tracing exporter keeps a recurrent layer as one node, and batch normalisation in training mode.
    torch.onnx.export(
        network,
        tuple(arguments.values()),
        path,
        dynamo=False,
        opset_version=OPSET,
        input_names=list(arguments),
        output_names=list(workload.outputs),
        dynamic_axes=workload.dynamic_axes,
        training=torch.onnx.TrainingMode.PRESERVE,
    )


def _flops(workload: Workload, sets: list[Tensors]) -> float:
    """Training repeats each product for the weights' gradient, and for the input's where it has one."""
    products = 0

    def count(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        nonlocal products
        x = inputs[0].data if isinstance(inputs[0], PackedSequence) else inputs[0]
        inner, first = (3, 2 + x.requires_grad) if workload.loss else (1, 1)
        if isinstance(layer, (nn.Linear, nn.Conv1d, nn.Conv2d)):
            products += first * output.numel() * layer.weight[0].numel()
        elif isinstance(layer, Attention):
            products += inner * 2 * x.numel() * x.shape[1]
        elif isinstance(layer, Block):
            products += inner * (1 if layer.causal else 2) * x.numel() * x.shape[1]
        elif isinstance(layer, nn.RNNBase):
            products += x[..., 0].numel() * sum(
                weight.numel() * (first if "ih_l0" in name else inner)
                for name, weight in layer.named_parameters()
                if "weight" in name
            )

    if workload.name.startswith(("losses/", "sparse/")):
        return 0
    network = workload.build()
    for layer in network.modules():
        layer.register_forward_hook(count)
    for inputs in sets:
        network(*_arguments(workload, inputs).values())
    return 2 * products / len(sets)


def _write(workload: Workload, folder: Path) -> None:
    torch.manual_seed(1)
    sets = [workload.inputs(index) for index in range(workload.sets)]
    for index, inputs in enumerate(sets):
        np.savez(folder / f"inputs-{index}.npz", **{name: value.numpy() for name, value in inputs.items()})
    _export(workload, workload.build(), sets[0], folder / "model.onnx")
    if workload.standard:
        _export(workload, workload.standard(), sets[0], folder / "standard.onnx")

    checked = CHECKED_STEPS if workload.loss else list(range(workload.sets))
    names = ["loss"] if workload.loss else [*workload.outputs, *([f"{workload.wrt}.grad"] if workload.wrt else [])]
    step = make_step(workload, workload.build())
    with torch.set_grad_enabled(bool(workload.loss or workload.wrt)):
        for call, index in enumerate(checked):
            np.savez(
                folder / f"expected-{call}.npz", **dict(zip(names, map(np.asarray, step(sets[index])), strict=True))
            )

    calls_per_sample = workload.sets if workload.dynamic_axes else 1
    Case(
        workload.name,
        folder,
        workload.sets,
        checked,
        calls_per_sample,
        _flops(workload, sets[:calls_per_sample]),
        list(workload.outputs),
        workload.wrt,
        workload.loss,
        workload.optimizer,
    ).save()


def prepare(workload: Workload) -> Case:
    sources = b"".join((Path(__file__).parent / name).read_bytes() for name in SOURCES)
    version = hashlib.sha256(sources + torch.__version__.encode()).hexdigest()[:16]
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tenon-bench" / workload.name
    if not (home / version).exists():
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir(parents=True)
        scratch = Path(tempfile.mkdtemp(dir=home))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _write(workload, scratch)
        scratch.rename(home / version)
    return Case.load(home / version)
