"""A file from either of PyTorch's exporters fine-tunes as the module does."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from support import assert_close, random
from support.pytorch import assert_same_fine_tuning

WORDS, LENGTH, WIDTH, HEADS, CLASSES = 30, 6, 16, 2, 3


class Block(nn.Module):
    """With the constants that an exporter stores beside the weights: a mask, an epsilon, an exponent and a scale."""

    def __init__(self):
        super().__init__()
        self.norm, self.gain = nn.LayerNorm(WIDTH), nn.Parameter(torch.ones(WIDTH))
        self.project, self.merge = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
        self.register_buffer("mask", torch.full((LENGTH, LENGTH), -torch.inf).triu(1))

    def forward(self, x):
        q, k, v = self.project(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attention = (q @ k.transpose(2, 3) / (WIDTH / HEADS) ** 0.5 + self.mask).softmax(-1)
        x = x + self.merge((attention @ v).transpose(1, 2).flatten(2))
        return x + self.feed(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens):
        return self.head(self.blocks(self.words(tokens) + self.places).mean(1))


def batch(size):
    tokens = random(size, LENGTH, dtype=np.int64, low=0, high=WORDS)
    return {"tokens": tokens, "label": tokens[:, 0] % CLASSES}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True], ids=["tracing", "dynamo"])
def test_a_transformer(tmp_path, dynamo):
    torch.manual_seed(0)
    module = Classifier().eval()
    # Exporters merge parameters that are equal, as fresh norms are, and then those would train as one.
    for parameter in module.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    free = {"dynamic_shapes": [{0: "batch"}]} if dynamo else {"dynamic_axes": {"tokens": [0], "logits": [0]}}
    example = (torch.from_numpy(batch(2)["tokens"]),)
    file = tmp_path / "model.onnx"
    torch.onnx.export(module, example, file, input_names=["tokens"], output_names=["logits"], dynamo=dynamo, **free)

    trainer = assert_same_fine_tuning(module, file, [batch(size) for size in (8, 8, 3, 1, 8, 8)], lr=0.01, eps=1e-4)
    assert sum(array.size for array in trainer.weights().values()) == sum(p.numel() for p in module.parameters())
    trainer.save(tmp_path / "tuned.onnx")
    tokens = batch(5)["tokens"]
    (logits,) = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(None, {"tokens": tokens})
    assert_close(logits, module(torch.from_numpy(tokens)).detach().numpy(), 1e-3)
