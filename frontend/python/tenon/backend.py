"""ONNX's backend interface, as `onnxruntime.backend` has it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import BackendRep

from tenon import Error, InferenceSession, _native
from tenon._sessions import ModelSource


class PreparedModel(BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a mapping by name, a list in the model's order, or the one input's array."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [value.name for value in self.session.get_inputs()]
            if len(values) != len(names):
                raise Error(f"{len(values)} inputs are given; the model takes {len(names)}: {', '.join(names)}")
            inputs = {name: _unpack(value) for name, value in zip(names, values, strict=True)}
        return tuple(self.session.run(None, inputs))


def _unpack(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def supports_device(device: str) -> bool:
    return device.partition(":")[0].lower() in _native.Settings().devices()


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    """Whether the model needs nothing that the device lacks is found out by `prepare`."""
    return supports_device(device)


def prepare(model: ModelSource, device: str = "CPU", **kwargs: Any) -> PreparedModel:
    """Keyword arguments are those of `InferenceSession`."""
    # ONNX's test runner passes its tolerances to the backend too.
    keywords = {key: value for key, value in kwargs.items() if key not in ("rtol", "atol")}
    return PreparedModel(InferenceSession(model, device=device, **keywords))


def run_model(model: ModelSource, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Sequence[Any], device: str = "CPU", outputs_info: Any = None, **kwargs: Any
) -> tuple[Any, ...]:
    """Runs one node at `opset_version`, by default the newest; `inputs` are those that it does not omit."""
    arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
    declared = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in arrays.items()
    ]
    outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
    version = kwargs.pop("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
    graph = onnx.helper.make_graph([node], node.op_type, declared, outputs)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid(node.domain, version)])
    return run_model(model, arrays, device, **kwargs)


run = run_model
