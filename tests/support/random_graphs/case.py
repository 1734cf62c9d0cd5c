"""A graph with its inputs, and the ONNX model of it."""

import dataclasses

import numpy as np
import onnx
from onnx import helper, numpy_helper

from support.random_graphs.interpreter import Body, names_read

WORLDS = 3


@dataclasses.dataclass
class Case:
    opset: int
    real: type  # what the float64 arrays stand for
    threads: int
    training: dict  # settings that must not change a step
    form: str  # how the file is written
    nodes: list = dataclasses.field(default_factory=list)
    inputs: dict = dataclasses.field(default_factory=dict)  # name: an array per world
    declared: dict = dataclasses.field(default_factory=dict)  # name: sizes, symbols and Nones
    constants: dict = dataclasses.field(default_factory=dict)
    variables: list = dataclasses.field(default_factory=list)  # the inputs and constants to differentiate by
    outputs: list = dataclasses.field(default_factory=list)
    worlds: tuple = tuple(range(WORLDS))

    def start(self, world):
        return self.constants | {name: arrays[world] for name, arrays in self.inputs.items()}

    def narrow(self, x):
        return np.array(x, self.real if x.dtype == float else x.dtype, order="C")

    def feed(self, world):
        return {name: self.narrow(arrays[world]) for name, arrays in self.inputs.items()}

    def info(self, name, x, sizes=None):
        dtype = helper.np_dtype_to_tensor_dtype(self.narrow(np.zeros((), x.dtype)).dtype)
        return helper.make_tensor_value_info(name, dtype, [None] * x.ndim if sizes is None else sizes)

    def proto(self, node):
        def attribute(value):
            if isinstance(value, Body):
                inputs, outputs = ([self.info(*item) for item in items] for items in (value.inputs, value.outputs))
                return helper.make_graph([self.proto(inner) for inner in value.nodes], "body", inputs, outputs)
            return numpy_helper.from_array(self.narrow(value)) if isinstance(value, np.ndarray) else value

        return helper.make_node(*node[:3], **{key: attribute(value) for key, value in node.attributes.items()})

    def model(self, values):
        """`values` gives the outputs' types and ranks."""
        graph = helper.make_graph(
            [self.proto(node) for node in self.nodes],
            "random",
            [self.info(name, arrays[0], self.declared[name]) for name, arrays in self.inputs.items()],
            [self.info(name, values[name]) for name in self.outputs],
            [numpy_helper.from_array(self.narrow(x), name) for name, x in self.constants.items()],
        )
        if self.form == "initializers as inputs":
            graph.input.extend(self.info(name, x, x.shape) for name, x in self.constants.items())
        if self.form == "no ranks":
            for value in (*graph.input[::2], *graph.output):
                value.type.tensor_type.ClearField("shape")
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=11)
        return onnx.shape_inference.infer_shapes(model) if self.form == "inferred shapes" else model

    def pruned(self):
        needed, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                nodes.insert(0, node)
                needed.update(names_read(node))
        return dataclasses.replace(
            self,
            nodes=nodes,
            inputs={name: x for name, x in self.inputs.items() if name in needed},
            constants={name: x for name, x in self.constants.items() if name in needed},
            variables=[name for name in self.variables if name in needed],
        )
