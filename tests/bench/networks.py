"""The networks behind the workloads, in plain PyTorch.

Where the fastest PyTorch spelling has no useful export, `forward` holds a second spelling for the exporter.
Where the exporter has none at all, `ONNX` holds the model as text.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.onnx import is_in_onnx_export


class Sequence(nn.Module):
    """A recurrent layer over [time, batch, features], from a zero state."""

    def __init__(self, rnn: nn.RNNBase) -> None:
        super().__init__()
        self.rnn = rnn

    def forward(self, x: Tensor) -> Tensor:
        return self.rnn(x)[0]


class RaggedSequence(Sequence):
    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:  # type: ignore[override]
        return pad_packed_sequence(self.rnn(pack_padded_sequence(x, lengths))[0])[0]


class StreamingLstm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.rnn = nn.LSTM(width, width)

    def forward(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        return self.rnn(x, (h, c))[1]


class StreamingGru(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.rnn = nn.GRU(width, width)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        return self.rnn(x, h)[1]


class RowClassifier(nn.Module):
    """Reads an image row by row and classifies it from the last state."""

    def __init__(self, cell: type[nn.LSTM | nn.GRU]) -> None:
        super().__init__()
        self.rnn = cell(28, 128, batch_first=True)
        self.head = nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        state = self.rnn(x)[1]
        return self.head((state[0] if isinstance(state, tuple) else state)[0])


class CharModel(nn.Module):
    """Gives logits as [batch, classes, time], the layout that cross-entropy takes."""

    def __init__(self, alphabet: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(alphabet, 64)
        self.rnn = nn.LSTM(64, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, alphabet)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.rnn(self.embed(x))[0]).transpose(1, 2)


class Transcriber(nn.Module):
    def __init__(self, features: int, width: int, classes: int) -> None:
        super().__init__()
        self.rnn = nn.LSTM(features, width, bidirectional=True, batch_first=True)
        self.head = nn.Linear(2 * width, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.rnn(x)[0])


class CtcLoss(nn.Module):
    ONNX = """
        <ir_version: 8, opset_import: ["": 18, "ai.graphcore": 1]>
        ctc (float[T, B, C] logits, int64[B, L] label, int64[B] input_lengths, int64[B] target_lengths)
            => (float loss) {
            log_probs = LogSoftmax <axis = 2> (logits)
            label_u32 = Cast <to = 12> (label)
            input_u32 = Cast <to = 12> (input_lengths)
            target_u32 = Cast <to = 12> (target_lengths)
            loss, unused = ai.graphcore.Ctc <reduction = "Mean", blank = 0>
                (log_probs, label_u32, input_u32, target_u32)
        }"""

    def forward(self, logits: Tensor, label: Tensor, input_lengths: Tensor, target_lengths: Tensor) -> Tensor:
        return F.ctc_loss(logits.log_softmax(2), label, input_lengths, target_lengths)


class CrossEntropy(nn.Module):
    def forward(self, logits: Tensor, label: Tensor) -> Tensor:
        return F.cross_entropy(logits, label)


def _scatter(values: Tensor, index: Tensor, rows: int, reduction: str) -> Tensor:
    out = values.new_full((rows, values.shape[1]), 0 if reduction == "sum" else -torch.inf)
    return out.scatter_reduce_(0, index.expand_as(values), values, "sum" if reduction == "sum" else "amax")


class _ScatterNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, index: Tensor, rows: int, reduction: str, standard: bool) -> Tensor:
        return _scatter(values, index, rows, reduction)

    @staticmethod
    def symbolic(graph: Any, values: Any, index: Any, rows: int, reduction: str, standard: bool) -> Any:
        shape = [rows, values.type().varyingSizes()[1]]
        if not standard:
            out = graph.op(
                "ai.graphcore::ScatterReduce",
                values,
                index,
                axis_i=0,
                axis_size_i=rows,
                reduction_s=reduction,
                enable_index_broadcast_i=1,
            )
            return out.setType(values.type().with_sizes(shape))
        start = graph.op(
            "ConstantOfShape",
            graph.op("Constant", value_t=torch.tensor(shape)),
            value_t=torch.tensor([0.0 if reduction == "sum" else -torch.inf]),
        )
        return graph.op(
            "ScatterElements",
            start,
            graph.op("Expand", index, graph.op("Shape", values)),
            values,
            axis_i=0,
            reduction_s="add" if reduction == "sum" else reduction,
        )


class Scatter(nn.Module):
    """Reduces values [edges, features] into `rows` rows by index [edges, 1]. `standard` picks the export."""

    def __init__(self, rows: int, reduction: str, standard: bool = False) -> None:
        super().__init__()
        self.rows, self.reduction, self.standard = rows, reduction, standard

    def forward(self, values: Tensor, index: Tensor) -> Tensor:
        if is_in_onnx_export():
            return _ScatterNode.apply(values, index, self.rows, self.reduction, self.standard)
        return _scatter(values, index, self.rows, self.reduction)


class _SymmetricProduct(torch.autograd.Function):
    """A symmetric matrix is its own transpose, which spares the backward pass a conversion."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, x: Tensor) -> Tensor:
        ctx.matrix = matrix
        # The same product as `matrix @ x`, from a kernel that is several times faster.
        return F.embedding_bag(
            matrix.col_indices(),
            x.detach(),
            matrix.crow_indices(),
            mode="sum",
            per_sample_weights=matrix.values(),
            include_last_offset=True,
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:  # type: ignore[override]
        return None, _SymmetricProduct.apply(ctx.matrix, grad.contiguous())


class Gcn(nn.Module):
    """Two graph convolutions on a fixed, random, undirected graph, which is exported as constants."""

    def __init__(self, nodes: int, edges: int, width: int, classes: int) -> None:
        super().__init__()
        pairs = torch.randint(nodes, (2, (edges - nodes) // 2))
        pairs = torch.cat([pairs, pairs.flip(0), torch.arange(nodes).expand(2, -1)], dim=1)
        keys = (pairs[0] * nodes + pairs[1]).unique()
        target, self.source = keys // nodes, keys % nodes
        degree = target.bincount()
        weight = (degree[target] * degree[self.source]).rsqrt()
        self.matrix = torch.sparse_csr_tensor(F.pad(degree.cumsum(0), (1, 0)), self.source, weight)
        self.target, self.weight = target[:, None], weight[:, None]
        self.scatter = Scatter(nodes, "sum")
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, classes)

    def spread(self, x: Tensor) -> Tensor:
        if is_in_onnx_export():
            return self.scatter(x.index_select(0, self.source) * self.weight, self.target)
        return _SymmetricProduct.apply(self.matrix, x)

    def forward(self, x: Tensor) -> Tensor:
        return self.spread(self.second(self.spread(self.first(x)).relu_()))


class BagClassifier(nn.Module):
    def __init__(self, rows: int, width: int, classes: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.rand(rows, width).sub_(0.5))
        self.head = nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        if is_in_onnx_export():
            return self.head(F.embedding(x, self.table).sum(1))
        return self.head(F.embedding_bag(x, self.table, mode="sum", sparse=True))


def mlp(*widths: int) -> nn.Module:
    layers: list[nn.Module] = []
    for given, made in pairwise(widths):
        layers += [nn.Linear(given, made), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


def _conv(given: int, made: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(given, made, size, stride, size // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(conv.weight)  # keeps the signal alive through deep, untrained stacks
    return nn.Sequential(conv, nn.BatchNorm2d(made))


class _Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


def _pooled_head(width: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)]


def resnet18() -> nn.Module:
    layers = [_conv(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    for given, made in pairwise(widths):
        stride = made // given
        body = nn.Sequential(_conv(given, made, 3, stride), nn.ReLU(inplace=True), _conv(made, made, 3))
        shortcut = nn.Identity() if stride == 1 else _conv(given, made, 1, stride)
        layers += [_Residual(body, shortcut), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, *_pooled_head(512, 1000))


def mobilenet_v2() -> nn.Module:
    layers = [_conv(3, 32, 3, 2), nn.ReLU6(inplace=True)]
    given = 32
    for made, blocks, first_stride in [
        (16, 1, 1),
        (24, 2, 2),
        (32, 3, 2),
        (64, 4, 2),
        (96, 3, 1),
        (160, 3, 2),
        (320, 1, 1),
    ]:
        for block in range(blocks):
            inner = given if made == 16 else 6 * given
            widen = [] if inner == given else [_conv(given, inner, 1), nn.ReLU6(inplace=True)]
            body = nn.Sequential(
                *widen,
                _conv(inner, inner, 3, 1 if block else first_stride, groups=inner),
                nn.ReLU6(inplace=True),
                _conv(inner, made, 1),
            )
            layers.append(_Residual(body, nn.Identity()) if block else body)
            given = made
    return nn.Sequential(*layers, _conv(320, 1280, 1), nn.ReLU6(inplace=True), *_pooled_head(1280, 1000))


def small_cnn() -> nn.Module:
    return nn.Sequential(
        _conv(1, 32, 3),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        _conv(32, 64, 3),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        mlp(64 * 7 * 7, 128, 10),
    )


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_shape = (heads, width // heads)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        batch, time, width = x.shape
        q, k, v = (
            project(x).view(batch, time, *self.head_shape).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        if is_in_onnx_export():
            mixed = (q @ k.transpose(2, 3) / self.head_shape[1] ** 0.5).softmax(3) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v)
        return self.out(mixed.transpose(1, 2).reshape(batch, time, width))


class Encoder(nn.Module):
    """A BERT-style encoder; with `classes`, it classifies the mean of its tokens."""

    def __init__(self, vocabulary: int, width: int, heads: int, depth: int, classes: int = 0) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(128, width)
        layers: list[nn.Module] = [nn.LayerNorm(width)]
        for _ in range(depth):
            feed_forward = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            layers += [
                _Residual(Attention(width, heads), nn.Identity()),
                nn.LayerNorm(width),
                _Residual(feed_forward, nn.Identity()),
                nn.LayerNorm(width),
            ]
        self.layers = nn.Sequential(*layers)
        self.head = nn.Linear(width, classes) if classes else None

    def forward(self, x: Tensor) -> Tensor:
        y = self.layers(self.words(x) + self.positions(torch.arange(x.shape[1])))
        return y if self.head is None else self.head(y.mean(1))
