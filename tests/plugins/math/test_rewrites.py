"""Optimizing a graph changes neither its values nor its gradients, beyond rounding."""

import math
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from support import ROOT, Text, assert_close, random

SMOOTH = ["Neg", "Tanh", "Sigmoid", "Erf", "Softplus", "Gelu", "Swish", "Elu", "Sin", "Softsign"]


class RandomGraph:
    """Grows by steps that rewrites look for, or nearly so. Any value may be read again, or be an output."""

    def __init__(self, seed):
        self.choices = np.random.default_rng(seed)
        self.symbolic = self.chance(0.5)
        self.nodes, self.inputs, self.initializers = [], [], []
        self.feed, self.shapes = {}, {}
        self.values = [self.source([self.size() for _ in range(self.pick([2, 2, 3, 4]))], constant=False)]

    def pick(self, options):
        return options[self.choices.integers(len(options))]

    def chance(self, probability):
        return self.choices.random() < probability

    def size(self):
        return self.pick([1, 2, 3, 3, 8, 19])

    def name(self, shape):
        name = f"v{len(self.shapes)}"
        self.shapes[name] = tuple(shape)
        return name

    def constant(self, value):
        name = self.name(np.shape(value))
        self.initializers.append(numpy_helper.from_array(np.asarray(value, np.float32), name))
        return name

    def source(self, shape, constant=None, scale=1.0):
        value = np.asarray(random(*shape) * np.float32(scale))
        if self.chance(0.6) if constant is None else constant:
            return self.constant(value)
        name = self.name(shape)
        self.feed[name] = value
        # A symbol may stand for 1, and then broadcasts.
        dims = [f"size{size}" if self.symbolic and self.chance(0.8) else size for size in shape]
        self.inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, dims))
        return name

    def node(self, op, *inputs, shape=None, **attributes):
        name = self.name(np.broadcast_shapes(*map(self.shapes.get, inputs)) if shape is None else shape)
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        if op != "Less":
            self.values.append(name)
        return name

    def either_order(self, op, a, b):
        return self.node(op, *self.pick([(a, b), (b, a)]))

    def number(self, value):
        return self.constant(np.full(self.pick([(), (), (), (1,), (1, 1, 1)]), value))

    def partner(self, x):
        """Something that broadcasts against x."""
        shape = self.shapes[x]
        if self.chance(0.4):
            return self.pick([value for value in self.values if self.shapes[value] == shape])
        wider = [self.pick([2, 3]) if size == 1 else size for size in shape]
        return self.source(self.pick([shape, shape[-1:], shape[-1:], (1, shape[-1]), (*shape[:-1], 1), (), wider]))

    def transposed(self, x):
        shape = self.shapes[x]
        perm = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        if self.chance(0.3):
            perm = self.choices.permutation(len(shape)).tolist()
        return self.node("Transpose", x, shape=[shape[axis] for axis in perm], perm=perm)

    def product(self, x):
        *batch, m, k = self.shapes[x]
        n, scale = self.size(), 1 / math.sqrt(k)
        if not batch and self.chance(0.4):
            operands = self.source((n, k), scale=scale), self.source(self.pick([(n,), (m, n), (m, 1)]))
            return self.node("Gemm", x, *operands, shape=(m, n), transB=1, alpha=self.pick([1.0, 0.5]))
        w = self.source((*self.pick([[], [], batch]), k, n), scale=scale)
        return self.node("MatMul", x, w, shape=(*batch, m, n))

    def gram(self, x):
        *batch, m, k = self.shapes[x]
        flipped = self.node("Transpose", x, shape=(*batch, k, m), perm=[*range(len(batch)), len(batch) + 1, len(batch)])
        return self.node("Div", self.node("MatMul", flipped, x, shape=(*batch, k, k)), self.number(m))

    def gelu(self, x):
        # Some are off by a constant, or gate another value, and must not be taken for Gelu.
        inner = x if self.chance(0.8) else self.partner(x)
        if self.chance(0.5):
            curve = self.node("Erf", self.node("Div", inner, self.number(self.pick([math.sqrt(2)] * 4 + [1.4]))))
        else:
            cube = self.node("Pow", inner, self.number(3))
            cubic = self.either_order("Mul", cube, self.number(self.pick([0.044715] * 4 + [0.05])))
            total = self.either_order("Add", inner, cubic)
            curve = self.node("Tanh", self.either_order("Mul", total, self.number(math.sqrt(2 / math.pi))))
        factors = [x, self.either_order("Add", curve, self.number(1)), self.number(self.pick([0.5] * 4 + [0.6]))]
        self.choices.shuffle(factors)
        return self.either_order("Mul", self.node("Mul", *factors[:2]), factors[2])

    def step(self):
        x = self.values[-1] if self.chance(0.8) else self.pick([v for v in self.values if len(self.shapes[v]) > 1])
        self.pick(
            [
                lambda: self.product(x),
                lambda: self.either_order("Add", self.product(x), self.partner(self.values[-1])),
                lambda: self.gram(self.node("Tanh", x)),
                lambda: self.transposed(x),
                lambda: self.gelu(x),
                lambda: self.node(self.pick(SMOOTH), x),
                lambda: self.node("Relu", x),
                lambda: self.either_order("Mul", x, self.node("Sigmoid", x)),
                lambda: self.either_order(self.pick(["Add", "Add", "Sub", "Mul"]), x, self.partner(x)),
                lambda: self.node(self.pick(["Mul", "Div"]), x, self.number(self.pick([-2, 0.7, 1]))),
                lambda: self.node("Pow", self.node("Tanh", x), self.number(self.pick([1, 2, 3, 4]))),
                lambda: self.node("Clip", x, self.constant(-0.37), self.constant(0.81)),
                lambda: self.node("Where", self.node("Less", x, self.constant(0.13)), x, self.partner(x)),
            ]
        )()

    def case(self):
        for _ in range(self.pick([3, 6, 12])):
            self.step()
        computed = [node.output[0] for node in self.nodes if node.op_type != "Less"]
        names = dict.fromkeys([computed[-1], *(self.pick(computed) for _ in range(self.pick([0, 1, 2])))])
        outputs = [helper.make_empty_tensor_value_info(name) for name in names]
        graph = helper.make_graph(self.nodes, "random", self.inputs, outputs, self.initializers)
        return Text(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 26)]), **self.feed)


def assert_same(optimized, plain):
    for got, wanted in zip(optimized, plain, strict=True):
        assert_close(got, wanted, 2e-5 * max(1, np.abs(wanted).max()))


@pytest.mark.parametrize("seed", range(300))
def test_random_graphs(seed, capfd):
    case = RandomGraph(seed).case()
    plain = case.run(optimize=False)
    assert_same(case.run(optimize=True), plain)
    seeds = [random(*y.shape) for y in plain]
    assert_same(*(case.gradients(*seeds, wrt=list(case.feed), optimize=optimize) for optimize in (True, False)))
    log = capfd.readouterr().err
    assert "does not end" not in log
    sys.stderr.write(log)  # for the next test


def test_the_random_graphs_reach_the_rewrites():
    command = [sys.executable, "-m", "pytest", "-qs", "-p", "no:cacheprovider", f"{__file__}::test_random_graphs"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"SPDLOG_LEVEL": "debug"}, capture_output=True, text=True)
    applied = set(re.findall("rewrite (.*?) at ", done.stderr))
    absorbed = ["addition", "factor", "divisor", "Relu", "Sigmoid", "Tanh", "Gelu", "Swish"]
    others = [
        "transposed operand",
        "transposed product",
        "packed weights",
        "elementwise chains",
        "Gelu and Swish",
        "small powers",
        "factor of one",
    ]
    assert not {*others, *(f"{name} into product" for name in absorbed)} - applied


@pytest.mark.parametrize("shape", [(2, 3, 3), (2, 1, 1)])
def test_operands_that_are_both_read_transposed(shape):
    dims = list(shape)
    model = f"""g (float{dims} a, float{dims} b) => (float{dims} y, float{dims} flipped_a, float{dims} flipped_b) {{
        flipped_a = Transpose <perm = [0, 2, 1]> (a)
        flipped_b = Transpose <perm = [0, 2, 1]> (b)
        y = Mul(flipped_a, b)
    }}"""
    a, b = random(*shape), random(*shape)
    Text(model, a=a, b=b).check(a.swapaxes(1, 2) * b, None, None)
