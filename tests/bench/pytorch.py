"""Runs a workload in PyTorch: plainly for the reference results, or tuned as a contender."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from workloads import Tensors, Workload

Step = Callable[[Tensors], Sequence[Any]]


def _loss(kind: str, logits: Tensor, batch: Tensors) -> Tensor:
    if kind == "ctc":
        return F.ctc_loss(
            logits.transpose(0, 1).log_softmax(2), batch["label"], batch["input_lengths"], batch["target_lengths"]
        )
    if logits.dim() == 3:  # classes last is both the layout in memory and the faster kernel
        return F.cross_entropy(logits.transpose(1, 2).flatten(0, 1), batch["label"].flatten())
    return F.cross_entropy(logits, batch["label"])


def _optimizer(settings: dict[str, Any], network: nn.Module) -> torch.optim.Optimizer:
    if settings["type"] == "adagrad":  # the fused kernel takes no sparse gradients
        return torch.optim.Adagrad(network.parameters(), lr=settings["lr"])
    return torch.optim.Adam(network.parameters(), lr=settings["lr"], fused=True)


def tune(network: nn.Module) -> nn.Module:
    """Folds batch normalisation for inference, and puts channels last."""
    for block in list(network.modules()):
        if isinstance(block, nn.Sequential) and isinstance(block[-1], nn.BatchNorm2d) and not network.training:
            block[0] = fuse_conv_bn_eval(block[0], block.pop(1))
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def make_step(workload: Workload, network: nn.Module, compiled: bool = False) -> Step:
    """For inference, the caller turns gradients off, once, so that no call pays for it."""

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        if not compiled:
            return function
        return torch.compile(function, dynamic=workload.dynamic_axes is not None)

    if workload.loss:
        kind, optimizer = workload.loss["type"], _optimizer(workload.optimizer, network)
        objective = wrap(lambda batch: _loss(kind, network(batch["x"]), batch))

        def train(batch: Tensors) -> Sequence[Any]:
            optimizer.zero_grad()
            loss = objective(batch)
            loss.backward()
            optimizer.step()
            return [loss.item()]

        return train

    forward = wrap(network)

    def differentiate(inputs: Tensors) -> Sequence[Any]:
        variable = inputs[str(workload.wrt)].requires_grad_()
        loss = forward(*inputs.values())
        return [loss.detach(), *torch.autograd.grad(loss, variable)]

    def infer(inputs: Tensors) -> Sequence[Any]:
        outputs = forward(*inputs.values())
        return outputs if isinstance(outputs, tuple) else [outputs]

    return differentiate if workload.wrt else infer
