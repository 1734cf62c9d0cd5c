"""Fine-tunes one classifier in PyTorch and in Tenon."""

import pytest
import torch

import tenon


def assert_same_fine_tuning(module, model, batches, **adamw):
    """`model` is `module` in ONNX, with the output `logits`. Each batch has its inputs and `label`."""
    loss = {"type": "cross_entropy", "output": "logits", "target": "label"}
    trainer = tenon.TrainingSession(model, loss=loss, optimizer={"type": "adamw"} | adamw)
    optimizer = torch.optim.AdamW(module.parameters(), **adamw)
    expected = []
    for batch in batches:
        inputs = {name: torch.from_numpy(array) for name, array in batch.items()}
        label = inputs.pop("label")
        value = torch.nn.functional.cross_entropy(module(**inputs), label)
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        expected.append(value.item())
    assert [trainer.step(batch) for batch in batches] == pytest.approx(expected, rel=1e-3)
    return trainer
