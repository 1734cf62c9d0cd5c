"""PopART's Builder, over Tenon's."""

import copy
import dataclasses
import os
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

import tenon
from tenon._builder import Group, Retrieval
from tenon._native import Error
from tenon.popart._annotations import Annotating
from tenon.popart._enums import ReplicatedStreamMode
from tenon.popart._opsets import AiGraphcore, AiOnnx
from tenon.popart._tensors import InputSettings, TensorInfo, VariableSettings

DEFAULT_ONNX_OPSET = 10


@dataclasses.dataclass
class _Shared:
    """What a builder and its subgraphs' builders have in common."""

    onnx_opset: int | None
    node_count: int = 0


class Builder(Annotating):
    def __init__(
        self,
        modelProtoOrFilename: bytes | str | os.PathLike[str] | None = None,
        opsets: Mapping[str, int] | None = None,
    ) -> None:
        self._graph = tenon.Builder(modelProtoOrFilename)
        self._shared = _Shared(self._graph.opsets().get(""))
        self._graph.set_opset("", self._shared.onnx_opset or DEFAULT_ONNX_OPSET)
        self._is_subgraph = False
        self._inputs = self._graph.inputs() + self._graph.weights()
        self._stand_ins: ChainMap[str, str] = ChainMap()  # a parent's tensor, and the input that takes its place
        if opsets and "ai.onnx" in opsets:
            self._onnx(opsets["ai.onnx"])

    def _onnx(self, version: int) -> AiOnnx:
        if self._shared.onnx_opset not in (None, version):
            raise Error(f"opset {version} of ai.onnx is asked for, but the model has opset {self._shared.onnx_opset}")
        self._graph.set_opset("", version)
        self._shared.onnx_opset = version
        return AiOnnx(self, version)

    @property
    def aiOnnx(self) -> AiOnnx:
        """The first opset that a program uses is the model's."""
        return self._onnx(self._shared.onnx_opset or DEFAULT_ONNX_OPSET)

    @property
    def aiGraphcore(self) -> AiGraphcore:
        return AiGraphcore(self, 1)

    aiGraphcoreOpset1 = aiGraphcore

    def __getattr__(self, name: str) -> AiOnnx:
        if match := re.fullmatch(r"aiOnnxOpset(6|7|8|9|10|11)", name):
            return self._onnx(int(match[1]))
        raise AttributeError(f"the Builder has no attribute {name!r}")

    def _own(self, id: str) -> str:
        return self._stand_ins.get(id, id)

    def _operands(self, op: str, args: Iterable[str]) -> list[str]:
        if isinstance(args, str) or not all(isinstance(id, str) for id in args):
            raise TypeError(f"the inputs of {op} are {args!r}, but a list of tensor ids is expected")
        return [self._own(id) for id in args]

    def _attributes(self, op: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """With the mark by which the graphcore pack knows a node that follows PopART's rules."""
        self._shared.node_count += 1
        attributes: dict[str, Any] = {"__debug_info_id": self._shared.node_count}
        for key, value in given.items():
            if isinstance(value, Builder):
                value = self._branch(value) if op == "If" else value._graph
            attributes[key] = value.tolist() if isinstance(value, np.ndarray) and key != "value" else value
        return attributes

    def _branch(self, body: "Builder") -> tenon.Builder:
        """A branch takes no inputs, so one that has declared some is called with the tensors that they stand for."""
        declared = body._stand_ins.maps[0]
        if not declared:
            return body._graph
        branch = self._graph.subgraph()
        results = branch.op("ai.graphcore.Call", *self._operands("If", declared), callee=body._graph)
        for result in [results] if isinstance(results, str) else results:
            branch.output(result)
        return branch

    def _add(self, op: str, args: Sequence[str], attributes: Mapping[str, Any], name: Any, count: int = 1) -> list[str]:
        made = self._graph.op(
            op, *self._operands(op, args), name=str(name), outputs=count, **self._attributes(op, attributes)
        )
        return [made] if isinstance(made, str) else list(made)

    def customOp(
        self,
        opName: str,
        opVersion: int,
        domain: str,
        inputs: Sequence[str],
        attributes: Mapping[str, Any],
        numOutputs: int = 1,
        name: str = "",
    ) -> list[str]:
        """The op's pack is needed only by a session."""
        is_standard = domain in ("", "ai.onnx")
        op = opName if is_standard else f"{domain}.{opName}"
        opset = self.aiOnnx.version if is_standard else self._graph.opsets().get(domain, opVersion)
        operands, values = self._operands(op, inputs), self._attributes(op, attributes)
        return self._graph.custom_op(op, opset, operands, values, name=name, outputs=numOutputs)

    def reshape_const(self, aiOnnx: AiOnnx, args: Sequence[str], shape: Iterable[int], debugContext: str = "") -> str:
        sizes = aiOnnx.constant(np.array(list(shape), np.int64))
        return str(aiOnnx.reshape([args[0], sizes], debugContext))

    def checkpointOutput(self, nodeOutputNames: Sequence[str]) -> list[str]:
        return [self._graph.checkpoint(id) for id in self._operands("checkpointOutput", nodeOutputNames)]

    def _declared(self, id: str) -> str:
        self._inputs.append(id)
        return id

    def addInputTensor(self, *arguments: Any, **keywords: Any) -> str:
        """Takes a TensorInfo, or a type and a shape; then perhaps InputSettings; then perhaps a name."""
        order = ("tensorInfo", "dataType", "shape", "settings", "debugContext")
        if unknown := keywords.keys() - set(order):
            raise TypeError(f"addInputTensor has no argument {min(unknown)!r}")
        first, *others = [*arguments, *(keywords[key] for key in order if key in keywords)]
        info = first if isinstance(first, TensorInfo) else TensorInfo(first, others.pop(0))
        settings = others.pop(0) if others and isinstance(others[0], InputSettings) else InputSettings()
        broadcast = settings.replicatedStreamMode() == ReplicatedStreamMode.Broadcast
        name = str(others[0]) if others else ""
        return self._declared(self._graph.input(name, info.dtype, info.shape(), broadcast=broadcast))

    def addUntypedInputTensor(self, debugContext: Any = "") -> str:
        return self._declared(self._graph.input(str(debugContext)))

    def addInputTensorFromParentGraph(self, tensorId: str) -> None:
        """Adds an input, which this graph's ops know by the name of the parent's tensor."""
        if not self._is_subgraph:
            raise Error(f"{tensorId!r} cannot come from a parent graph, since this is no subgraph")
        dtype, shape = self._graph.dtype(self._own(tensorId)), self._graph.shape(self._own(tensorId))
        is_typed = dtype is not None and shape is not None
        self._stand_ins[tensorId] = (
            self._graph.input(tensorId, dtype, shape) if is_typed else self._graph.input(tensorId)
        )
        self._declared(tensorId)

    def addInitializedInputTensor(
        self, initVal: ArrayLike, variableSettings: VariableSettings | str = "", debugContext: Any = ""
    ) -> str:
        """The name may take the place of the settings."""
        if not isinstance(variableSettings, VariableSettings):
            variableSettings, debugContext = VariableSettings(), variableSettings or debugContext
        group = variableSettings.getSharedVariableDomain()
        id = self._graph.weight(
            str(debugContext) or "init_input",
            np.asarray(initVal),
            feedable=True,
            group=get_args(Group)[group.type],
            group_size=group.replicaGroupSize,
            retrieval=get_args(Retrieval)[variableSettings.getRetrievalMode()],
        )
        return self._declared(id)

    def addOutputTensor(self, outputName: str) -> None:
        if self._is_subgraph or outputName not in self._graph.outputs():
            self._graph.output(self._own(outputName))

    def createSubgraphBuilder(self) -> "Builder":
        child = copy.copy(self)
        child._graph = self._graph.subgraph()
        child._is_subgraph = True
        child._inputs = []
        child._stand_ins = self._stand_ins.new_child()
        return child

    def setGraphName(self, name: str) -> None:
        self._graph.set_name(name)

    def nameScope(self, name: str) -> AbstractContextManager[None]:
        return self._graph.name_scope(name)

    def getNameScope(self, name: str = "") -> str:
        scope = self._graph.scope_name()
        return f"{scope}/{name}" if scope else name

    def getInputTensorIds(self) -> list[str]:
        """Weights too."""
        return list(self._inputs)

    def getOutputTensorIds(self) -> list[str]:
        return self._graph.outputs()

    def getValueTensorIds(self) -> list[str]:
        return self._graph.values()

    def getTrainableTensorIds(self) -> list[str]:
        return self._graph.weights()

    def isInitializer(self, id: str) -> bool:
        return id in self._graph.weights()

    def getTensorShape(self, id: str) -> list[int]:
        """A free size is -1."""
        shape = self._graph.shape(self._own(id))
        if shape is None:
            raise Error(f"the shape of {id!r} is not known")
        return [size if isinstance(size, int) else -1 for size in shape]

    def getTensorDtypeString(self, id: str) -> str:
        dtype = self._graph.dtype(self._own(id))
        if dtype is None:
            raise Error(f"the type of {id!r} is not known")
        return dtype.name

    def embedReplicationFactor(self, replicationFactor: int) -> None:
        self._graph.set_metadata("__replicationFactor", str(replicationFactor))

    def getModelProto(self) -> bytes:
        return self._graph.to_bytes()

    def saveModelProto(self, filename: str | os.PathLike[str]) -> None:
        self._graph.save(filename)

    def saveInitializersExternally(self, ids: Sequence[str], filename: str | os.PathLike[str]) -> None:
        """saveModelProto writes the file, beside the model."""
        self._graph.store_externally(ids, os.path.basename(filename))
