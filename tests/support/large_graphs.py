"""Graphs of about `count` nodes, each of which is large in another way. All take x, float[N, 2], and give y."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def _model(nodes, weights, **more):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", 2]) for name in "xy")
    initializers = [numpy_helper.from_array(np.float32(value), name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "large", [x], [y], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], **more)


def _node(op, inputs, output, **attributes):
    return helper.make_node(op, inputs, [output], **attributes)


def _through(links, weights, **more):
    """x * w passes through the links, each an op with its further inputs and its attributes."""
    names = [*(f"v{i}" for i in range(len(links))), "y"]
    nodes = [_node("Mul", ["x", "w"], names[0])]
    nodes += [_node(op, [names[i], *others], names[i + 1], **given) for i, (op, others, given) in enumerate(links)]
    return _model(nodes, {"w": [1, 1]} | weights, **more)


def chain(count):
    """y = x * w, through products with one shared matrix, which do not fuse."""
    return _through([("MatMul", ["swap"], {})] * (count // 2 * 2), {"swap": [[0, 1], [1, 0]]})


def elementwise(count):
    """y = x * w for a positive x, through ops that fuse."""
    return _through([("Relu", [], {}), ("Mul", ["w"], {}), ("Abs", [], {}), ("Div", ["w"], {})] * (count // 4), {})


def weights(count):
    """y = x * w, through the sums with a weight of zeros for each node."""
    return _through([("Add", [f"b{i}"], {}) for i in range(count)], {f"b{i}": [0, 0] for i in range(count)})


def functions(count):
    """y = x * w for a positive x, through calls of a local function."""
    relu = helper.make_function("local", "f", ["a"], ["b"], [_node("Relu", ["a"], "b")], [helper.make_opsetid("", 18)])
    return _through([("f", [], {"domain": "local"})] * count, {}, functions=[relu])


def fan(count):
    """y = x * w for a positive x: one value has all the branches for readers, and one node reads them all."""
    branches = range(count // 2)
    nodes = [_node("Mul", ["x", "w"], "root")]
    nodes += [_node("LeakyRelu", ["root"], f"a{i}", alpha=i / count) for i in branches]
    nodes += [_node("Abs", [f"a{i}"], f"b{i}") for i in branches]
    nodes += [_node("Concat", [f"b{i}" for i in branches], "all", axis=1)]
    nodes += [_node("Constant", [], "shape", value_ints=[0, -1, 2]), _node("Reshape", ["all", "shape"], "rows")]
    nodes += [_node("Constant", [], "axes", value_ints=[1]), _node("ReduceMean", ["rows", "axes"], "y", keepdims=0)]
    return _model(nodes, {"w": [1, 1]})


def fan_sum(count):
    """The same, with a Mean of all the branches."""
    nodes = [_node("Mul", ["x", "w"], "root")]
    nodes += [_node("LeakyRelu", ["root"], f"a{i}", alpha=i / count) for i in range(count)]
    return _model([*nodes, _node("Mean", [f"a{i}" for i in range(count)], "y")], {"w": [1, 1]})


GRAPHS = {graph.__name__: graph for graph in (chain, elementwise, weights, functions, fan, fan_sum)}
