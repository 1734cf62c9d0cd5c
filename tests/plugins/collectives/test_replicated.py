"""Starting MPI takes longer than any op, so each run holds many nodes."""

import numpy as np
import onnx
import pytest
from onnx import helper

from support import Op, assert_close, cli, random
from support.command import TENON
from support.mpi import mpirun

REPLICAS = 4
ADD, MEAN, MUL, MIN, MAX, AND, OR, SQUARE_ADD, LOCAL = range(9)
REDUCTIONS = {
    ADD: lambda xs: xs.sum(axis=0, dtype=xs.dtype),
    MEAN: lambda xs: xs.mean(axis=0).astype(xs.dtype),
    MUL: lambda xs: xs.prod(axis=0, dtype=xs.dtype),
    MIN: lambda xs: xs.min(axis=0),
    MAX: lambda xs: xs.max(axis=0),
    AND: lambda xs: xs.all(axis=0),
    OR: lambda xs: xs.any(axis=0),
    SQUARE_ADD: lambda xs: (xs * xs).sum(axis=0, dtype=xs.dtype),
}
GROUPS = [
    ({}, [[0, 1, 2, 3]]),
    ({"__collectiveCommGroup": [1, 2]}, [[0, 1], [2, 3]]),
    ({"__collectiveCommGroup": [2, 2]}, [[0, 2], [1, 3]]),
    ({"__collectiveCommGroup": [3, 0]}, [[0], [1], [2], [3]]),
    ({"__collectiveReplicaGrouping": [4, 2, 2]}, [[0, 2], [1, 3]]),
]


def reduced(xs, operator, index):
    return xs[index] if operator == LOCAL else REDUCTIONS[operator](xs)


def share(x, index, size):
    return np.pad(x.ravel(), (0, -x.size % size)).reshape(size, -1)[index]


def by_rank(groups, xs, f):
    """f takes the group's arrays and a member's index."""
    return [f(xs[group], group.index(rank)) for rank in range(REPLICAS) for group in groups if rank in group]


class Graph:
    """Arrays have the ranks along axis 0."""

    def __init__(self, folder):
        self.folder, self.file = folder, folder / "model.onnx"
        self.nodes, self.inputs, self.outputs, self.expected = [], {}, [], {}

    def input(self, xs):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = np.asarray(xs)
        return name

    def add(self, op, inputs, expected, **attributes):
        domain, _, op_type = op.rpartition(".")
        outputs = [] if expected is None else [f"y{len(self.nodes)}"]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, domain=domain, **attributes))
        self.outputs += outputs
        self.expected |= dict.fromkeys(outputs, expected)
        return outputs[0] if outputs else None

    def save(self):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(xs.dtype), xs.shape[1:])
            for name, xs in self.inputs.items()
        ]
        graph = helper.make_graph(self.nodes, "g", inputs, list(map(helper.make_empty_tensor_value_info, self.outputs)))
        opsets = [helper.make_opsetid(*each) for each in [("", 21), ("ai.graphcore", 1), ("ai.tenon", 1)]]
        onnx.save(helper.make_model(graph, opset_imports=opsets), self.file)

    def check(self):
        for rank in range(REPLICAS):
            np.savez(self.folder / f"in{rank}.npz", **{name: xs[rank] for name, xs in self.inputs.items()})
        mpirun(REPLICAS, TENON, "run", self.file, "-i", "in{rank}.npz", "-o", "out{rank}.npz", cwd=self.folder)
        for rank in range(REPLICAS):
            got = np.load(self.folder / f"out{rank}.npz")
            for name, expected in self.expected.items():
                assert_close(got[name], expected[rank], name=f"{name} on replica {rank}")


def test_values(tmp_path):
    graph = Graph(tmp_path)
    numeric = [ADD, MEAN, MUL, MIN, MAX, SQUARE_ADD, LOCAL]
    arrays = [
        (random(REPLICAS, 3, 5), numeric),
        (random(REPLICAS, dtype=np.float64), [ADD, MIN]),
        (random(REPLICAS, 0, 2), [ADD]),
        (random(REPLICAS, 7, dtype=np.float16), [MAX]),
        (random(REPLICAS, 2, dtype=np.int32, low=-9, high=9), numeric),
        (random(REPLICAS, 8, dtype=np.uint32, low=0, high=2**32), [MIN, MAX, SQUARE_ADD]),
        (random(REPLICAS, 9) > 0, [AND, OR, LOCAL]),
    ]
    for xs, operators in arrays:
        x = graph.input(xs)
        for attributes, groups in GROUPS:
            size = len(groups[0])
            graph.add(
                "ai.graphcore.ReplicatedAllGather", [x], by_rank(groups, xs, lambda g, _: g.ravel()), **attributes
            )
            last = by_rank(groups, xs, lambda g, _: g[-1])
            graph.add("ai.tenon.Broadcast", [x], last, root=size - 1, **attributes)
            for operator in operators:
                given = attributes | {"__collectiveOperator": operator}
                whole = by_rank(groups, xs, lambda g, i, operator=operator: reduced(g, operator, i))
                indices = by_rank(groups, xs, lambda _, i: i)
                shares = [share(y, i, size) for y, i in zip(whole, indices, strict=True)]
                graph.add("ai.graphcore.ReplicatedAllReduce", [x], whole, **given)
                graph.add("ai.graphcore.ReplicatedReduceScatter", [x], shares, **given)
    graph.save()
    graph.check()


def test_messages_pass_round_a_ring_and_along_a_chain(tmp_path):
    graph = Graph(tmp_path)
    xs = random(REPLICAS, 100_000)  # too large to be sent before it is received
    x = graph.input(xs)
    graph.add("ai.tenon.ReplicaIndex", [], np.arange(REPLICAS))
    graph.add("ai.tenon.Send", [x, graph.input([1, 2, 3, 0])], None)
    graph.add("ai.tenon.Receive", [x, graph.input([3, 0, 1, 2])], xs[[3, 0, 1, 2]])
    graph.add("ai.tenon.Send", [x, graph.input([-1, 0, 1, 2])], None)
    graph.add("ai.tenon.Receive", [x, graph.input([1, 2, 3, -1])], xs[[1, 2, 3, 3]])
    graph.save()
    graph.check()


def test_gradients_of_a_graph_that_was_saved_without_mpirun(tmp_path):
    graph = Graph(tmp_path)
    gradients, expected = {}, {}

    def add(op, y_shape, groups, rule, **attributes):
        x = graph.input(random(REPLICAS, 3, 3))
        y = graph.add(op, [x], [], **attributes)
        gradients[f"{y}.grad"] = random(REPLICAS, *y_shape)
        expected[f"{x}.grad"] = [dx.reshape(3, 3) for dx in by_rank(groups, gradients[f"{y}.grad"], rule)]

    for attributes, groups in GROUPS:
        size = len(groups[0])
        for operator in (ADD, MEAN, LOCAL):
            given = attributes | {"__collectiveOperator": operator}
            divisor = size if operator == MEAN else 1
            add("ai.graphcore.ReplicatedAllReduce", [3, 3], groups, lambda g, i, o=operator: reduced(g, o, i), **given)
            rule = lambda g, _, divisor=divisor: g.ravel()[:9] / divisor  # noqa: E731
            add("ai.graphcore.ReplicatedReduceScatter", [-(-9 // size)], groups, rule, **given)
        add("ai.graphcore.ReplicatedAllGather", [9 * size], groups, lambda g, i: share(g[i], i, len(g)), **attributes)
        add("ai.tenon.Broadcast", [3, 3], groups, lambda g, i: g.sum(axis=0) * (i == 0), **attributes)
    graph.save()
    cli("grad", graph.file, "--of", ",".join(graph.outputs), "--wrt", ",".join(graph.inputs), "-o", graph.file)
    graph.inputs |= gradients
    graph.expected = expected
    graph.check()


def test_one_replica():
    x = random(2, 3)
    Op("ai.graphcore.ReplicatedAllReduce", x, __collectiveOperator=MEAN).check(x)
    Op("ai.graphcore.ReplicatedReduceScatter", x).check(x.ravel())
    Op("ai.graphcore.ReplicatedAllGather", x).check(x.ravel())


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ({"__collectiveOperator": 9}, "must be from 0 to 8"),
        ({"__collectiveOperator": AND}, "LogicalAnd takes bool"),
        ({"__collectiveCommGroup": [1, 2]}, "groups of 2"),
        ({"__collectiveCommGroup": [2, 0]}, "must be positive"),
        ({"__collectiveCommGroup": [4, 1]}, "a type from 0 to 3"),
        ({"__collectiveReplicaGrouping": [2, 1, 2]}, "is for 2 replicas, but this run has 1"),
        ({"__collectiveReplicaGrouping": [4, 3, 1]}, "a multiple of stride * size"),
        ({"__collectiveReplicaGrouping": [1, 1, 1], "__collectiveCommGroup": [0, 0]}, "only one"),
    ],
)
def test_bad_attributes(attributes, words):
    Op("ai.graphcore.ReplicatedAllReduce", random(3), **attributes).refuses(words)


def test_bad_peers_and_roots():
    Op("ai.tenon.Broadcast", random(3), root=1).refuses("root is 1")
    Op("ai.tenon.Receive", random(3), 1).refuses("the peer is 1")
    Op("ai.tenon.Receive", random(3), 0).refuses("no peer with the rank 0")


def test_replicas_whose_shapes_differ_say_so(tmp_path):
    (tmp_path / "m.onnxtxt").write_text(
        '<ir_version: 8, opset_import: ["ai.graphcore" : 1]>'
        "g (float[N] x) => (float[N] y) { y = ai.graphcore.ReplicatedAllReduce(x) }"
    )
    for rank in range(2):
        np.save(tmp_path / f"x{rank}.npy", random(3 + rank))
    done = mpirun(2, TENON, "run", "m.onnxtxt", "-i", "x=x{rank}.npy", status=1, cwd=tmp_path)
    assert "replica 1 is at ReplicatedAllReduce of float32[4]" in done.stderr
