"""Networks whose kind and sizes are drawn from BENCH_SEED, so that no tuning can aim at them."""

import math
import os
import random
from collections.abc import Callable, Iterator
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn, randint, randn

SEED = int(os.environ.get("BENCH_SEED", "0"))
CLASSES = 10

Drawn = tuple[str, Callable[[], nn.Module], Callable[[], Tensor]]  # a name, the network, and its input


def _size(draw: random.Random, low: int, high: int) -> int:
    return round(math.exp(draw.uniform(math.log(low), math.log(high))))


class Recurrent(nn.Module):
    def __init__(self, cell: type[nn.LSTM | nn.GRU], given: int, width: int, layers: int, both: bool) -> None:
        super().__init__()
        self.rnn = cell(given, width, layers, batch_first=True, bidirectional=both)
        self.head = nn.Linear(width * (1 + both), CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.rnn(x)[0].mean(1))


def recurrent(draw: random.Random, least_batch: int) -> Drawn:
    cell, layers, both = draw.choice([nn.LSTM, nn.GRU]), draw.choice([1, 1, 2, 3]), draw.random() < 0.3
    given, width, batch = _size(draw, 4, 300), _size(draw, 24, 800), _size(draw, least_batch, 200)
    time = min(_size(draw, 8, 300), max(8, 400_000_000 // (batch * layers * width * (given + width))))
    name = f"{'bi' * both}{cell.__name__.lower()}{layers}-i{given}-h{width}-t{time}-b{batch}"
    return name, partial(Recurrent, cell, given, width, layers, both), partial(randn, batch, time, given)


def _convolutions(rank: int, layers: list[tuple[int, int, int, int, int, bool]], norm: str, gate: type) -> nn.Module:
    conv, batch_norm = (nn.Conv1d, nn.BatchNorm1d) if rank == 1 else (nn.Conv2d, nn.BatchNorm2d)
    stack: list[nn.Module] = []
    for given, made, size, stride, dilation, separable in layers:
        stack += [
            conv(
                given,
                given if separable else made,
                size,
                stride,
                dilation * (size // 2),
                dilation,
                groups=given if separable else 1,
            )
        ]
        stack += [conv(given, made, 1)] if separable else []
        stack += [{"batch": batch_norm, "group": partial(nn.GroupNorm, 4), "none": nn.Identity}[norm](made), gate()]
    pool = nn.AdaptiveAvgPool1d if rank == 1 else nn.AdaptiveAvgPool2d
    return nn.Sequential(*stack, pool(1), nn.Flatten(), nn.Linear(layers[-1][1], CLASSES))


def convolutional(draw: random.Random, least_batch: int) -> Drawn:
    rank, batch, first = draw.choice([1, 2, 2]), _size(draw, least_batch, 4 * least_batch), draw.choice([1, 3, 13])
    extent = [_size(draw, 200, 2000)] if rank == 1 else [_size(draw, 32, 192 // round(batch**0.33)) for _ in "hw"]
    layers, given, made = [], first, 4 * _size(draw, 4, 16)
    for index in range(draw.randint(4, 7)):
        stride = 1 + index % 2
        dilation = draw.choice([1, 1, 2]) if stride == 1 else 1
        layers.append((given, made, draw.choice([3, 3, 5]), stride, dilation, index > 0 and draw.random() < 0.3))
        given, made = made, 4 * round(made * draw.uniform(1, 1.7) / 4)
    norm, gate = draw.choice(["batch", "group", "none"]), draw.choice([nn.ReLU, nn.SiLU, nn.GELU])
    name = f"conv{rank}d{len(layers)}-{'x'.join(map(str, extent))}-c{given}-{norm}-b{batch}"
    return name, partial(_convolutions, rank, layers, norm, gate), partial(randn, batch, first, *extent)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.widen = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 6 * width))
        self.out, self.narrow = nn.Linear(width, width), nn.Linear(3 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.project(x).chunk(3, 2))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=self.causal).transpose(1, 2).flatten(2))
        gate, value = self.widen(x).chunk(2, 2)
        return x + self.narrow(F.silu(gate) * value)


class Transformer(nn.Module):
    def __init__(self, width: int, heads: int, causal: bool) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(1000, width), Block(width, heads, causal), Block(width, heads, causal))
        self.head = nn.Linear(width, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(x).mean(1))


def transformer(draw: random.Random, least_batch: int) -> Drawn:
    heads, causal, time = draw.randint(2, 8), draw.random() < 0.5, _size(draw, 16, 1200)
    width, batch = heads * draw.choice([24, 32, 48, 64]), max(1, min(_size(draw, least_batch, 32), 1500 // time))
    name = f"{'decoder' if causal else 'encoder'}-w{width}-h{heads}-t{time}-b{batch}"
    return name, partial(Transformer, width, heads, causal), partial(randint, 1000, (batch, time))


def networks(training: bool) -> Iterator[Drawn]:
    draw = random.Random(f"{SEED} {training}")
    for kind in (recurrent, convolutional, transformer):
        for _ in range(4):
            name, network, x = kind(draw, 8 if training else 1)
            yield f"{SEED}-{name}", network, x
